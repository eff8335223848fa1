"""Runs a model's Python in the sandbox: one process, the standard library, and a scratch folder."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from mtgrpo_jax.system.sandbox.bubblewrap import Launch, Sandbox, SandboxError
from mtgrpo_jax.system.sandbox.installations import PYTHON

_STARTED = b"+"
# The mark comes before the model's code, which therefore cannot pass its own failure off as the sandbox's.
_PRELUDE = f"""
import os, resource, sys
seconds, memory, scratch = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
for name, limit in dict(AS=memory, FSIZE=scratch, NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
code = sys.stdin.read()
os.close(0)
os.write(1, {_STARTED!r})
exec(compile(code, "<code>", "exec"), {{"__name__": "__main__"}})
"""


class Outcome(NamedTuple):
    text: str
    ok: bool


@dataclass(frozen=True)
class PythonRunner:
    """Without `isolated`, the code can do all that its user can, and the limits stop only accidents."""

    isolated: bool = True
    cpu_seconds: int = 5
    seconds: int = 20  # by the clock: far more, so that a busy machine does not cost an episode its score
    memory_mib: int = 256
    scratch_mib: int = 16
    output_bytes: int = 4000

    async def run(self, code: str) -> Outcome:
        """What the code printed, errors included, and whether it ended well."""
        limits = (self.cpu_seconds, self.memory_mib * 2**20, self.scratch_mib * 2**20)
        command = [PYTHON, "-I", "-S", "-B", "-u", "-X", "utf8", "-c", _PRELUDE, *map(str, limits)]
        try:
            with tempfile.TemporaryFile() as source:
                source.write(code.encode(errors="replace"))
                source.seek(0)
                if self.isolated:
                    with self._sandbox().launch(command, Path("/tmp")) as launch:
                        return await self._watch(launch, "/", source)
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                    return await self._watch(Launch(command, []), scratch, source)
        except OSError as error:
            raise SandboxError(str(error)) from error

    def _sandbox(self) -> Sandbox:
        libraries = [Path(root, name) for root in ("/", "/usr", sys.base_prefix) for name in ("lib", "lib64")]
        readable = [*libraries, Path("/etc/ld.so.cache"), Path(PYTHON)]
        return Sandbox(readable, self.scratch_mib, one_process=True)

    async def _watch(self, launch: Launch, folder: str, source: IO[bytes]) -> Outcome:
        process = await asyncio.create_subprocess_exec(
            *launch.command,
            stdin=source,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={},
            cwd=folder,
            pass_fds=launch.fds,
            start_new_session=True,
        )
        assert process.stdout
        output, room, stop = b"", len(_STARTED) + self.output_bytes, ""
        try:
            async with asyncio.timeout(self.seconds):
                while len(output) <= room and (more := await process.stdout.read(room)):
                    output += more
                if len(output) > room:
                    stop = f"it printed more than {self.output_bytes} bytes"
                elif await process.wait() in (128 + signal.SIGXCPU, -signal.SIGXCPU):
                    stop = f"it used {self.cpu_seconds} s of CPU time"
        except TimeoutError:
            stop = f"it ran for {self.seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # without isolation, a daemon may keep the pipe open
                await asyncio.wait_for(process.communicate(), 2)
        if not output.startswith(_STARTED):
            raise SandboxError(output.decode(errors="replace").strip() or "Python did not start")
        text = output[len(_STARTED) : room].decode(errors="replace").rstrip()
        if stop:
            return Outcome(f"{text}\n[stopped: {stop}]".lstrip(), False)
        ok = process.returncode == 0
        return Outcome(text or ("[nothing was printed]" if ok else f"[ended with status {process.returncode}]"), ok)
