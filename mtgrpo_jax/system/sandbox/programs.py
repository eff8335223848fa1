"""A program that works in episodes' folders: its command, its sandbox, and one run of it to its end."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mtgrpo_jax.episode import CommandResult
from mtgrpo_jax.system.sandbox import launcher
from mtgrpo_jax.system.sandbox.bubblewrap import Launch, Sandbox, SandboxError
from mtgrpo_jax.system.sandbox.installations import PYTHON
from mtgrpo_jax.system.sandbox.readable import ReadablePaths
from mtgrpo_jax.system.supervisor import tied

EPISODE_FOLDER = "${episodeFolder}"
# Python takes a cached module for current if its file has the same size and second, as after a quick fix of one sign.
VARIABLES = {"PYTHONDONTWRITEBYTECODE": "1"}
_GRACE = 1.0  # seconds between SIGTERM and SIGKILL
_SCRATCH_MIB = 256
_ADVICE = " It runs in a sandbox: env.sandbox_readable and env.sandbox_network give it more files and the network."
_KEPT_OUTPUT = 2**19  # bytes of the start of a command's output, and as many of its end


@dataclass(frozen=True)
class FolderRules:
    """The settings `env.episode_folder_mib` and `env.sandbox*`."""

    mib: int
    sandbox: bool
    network: bool
    readable: Sequence[Path]


class Confinement:
    """The limits and the sandbox of one command of the user's, for any episode.

    `command` and `variables` say what it may read, so they must hold nothing that a model or a task wrote.
    """

    def __init__(
        self,
        rules: FolderRules,
        private: Collection[Path],
        command: Sequence[str],
        variables: Mapping[str, str],
        cwd: Path | None,
    ) -> None:
        self._largest_file = rules.mib * 2**20
        self._sandbox: Sandbox | None = None
        self.has_network = rules.network or not rules.sandbox
        self.advice = _ADVICE if rules.sandbox else ""  # for a program that does not start
        if not rules.sandbox:
            return
        paths = ReadablePaths(private, variables)
        paths.add_command([PYTHON, sys.executable, *command], cwd)
        for path in rules.readable:
            paths.allow(path)
        self._sandbox = Sandbox(
            readable={*paths.shown, Path(launcher.__file__)},
            hidden=paths.hidden,
            scratch=[Path(home)] if (home := variables.get("HOME", "")).startswith("/") else [],
            scratch_mib=min(rules.mib, _SCRATCH_MIB),
            network=rules.network,
        )

    @contextlib.contextmanager
    def launch(
        self, command: Sequence[str], folder: Path, cwd: Path, link: socket.socket | None = None, port: int = 0
    ) -> Iterator[Launch]:
        """Gives what runs the command for that folder. `link` and `port` are for the launcher."""
        links = [link.fileno()] if link else []
        numbers = (self._largest_file, link.fileno() if link else -1, port)
        limited = [PYTHON, "-I", "-S", launcher.__file__, *map(str, numbers), *command]
        if not self._sandbox:
            yield Launch(tied(limited, _GRACE), links)
            return
        with self._sandbox.launch(["env", "TMPDIR=/tmp", *limited], cwd, writable=folder) as launch:
            yield Launch(tied(launch.command, _GRACE), launch.fds + links)


def plain_variables() -> dict[str, str]:
    """For the commands of rewards, hooks and function tools. `python` is the trainer's."""
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return {"PATH": search_path, "HOME": os.path.expanduser("~"), "LANG": "C.UTF-8", **VARIABLES}


class Execution:
    """One run of a command in a folder. `start` it, and then wait for its `result`."""

    def __init__(self, process: asyncio.subprocess.Process, link: socket.socket) -> None:
        self.pid = process.pid
        self._process = process
        self._link = link
        self._head, self._tail = bytearray(), bytearray()
        self._left_out = 0

    @classmethod
    async def start(cls, confinement: Confinement, command: Sequence[str], folder: Path, stdin: bytes) -> "Execution":
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile(buffering=0) as source:
            source.write(stdin)
            source.seek(0)
            with confinement.launch(command, folder, folder, theirs) as launch:
                process = await asyncio.create_subprocess_exec(
                    *launch.command,
                    stdin=source,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    env=plain_variables(),
                    cwd=folder,
                    pass_fds=launch.fds,
                    start_new_session=True,
                )
        return cls(process, ours)

    async def result(self, seconds: float) -> CommandResult:
        """Waits until the command and all that it started are gone. Raises `SandboxError` if it never began."""
        reading = asyncio.create_task(self._read())
        with self._link:
            try:
                is_over, _ = await asyncio.wait([reading], timeout=seconds)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    self._process.terminate()
                await asyncio.wait([reading], timeout=10 * _GRACE)
            gap = f"\n[{self._left_out} bytes left out]\n".encode() if self._left_out else b""
            output = (self._head + gap + self._tail).decode(errors="replace")
            if not is_over:
                return CommandResult(f"{output.rstrip()}\n[stopped after {seconds:g} s]".lstrip(), status=None)
            # The mark comes before the command, which therefore cannot pass its own failure off as the sandbox's.
            if self._link.recv(1) != launcher.STARTED:
                raise SandboxError(output.strip() or "it did not start")
        return CommandResult(output, self._process.returncode)

    async def _read(self) -> None:
        assert self._process.stdout
        while data := await self._process.stdout.read(_KEPT_OUTPUT):
            room = _KEPT_OUTPUT - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            self._left_out += max(0, len(self._tail) - _KEPT_OUTPUT)
            del self._tail[:-_KEPT_OUTPUT]
        await self._process.wait()
