"""A server that this run starts, and that cannot outlive it."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.system.supervisor import tied

_GRACE = 5.0  # seconds from SIGTERM to SIGKILL
_ERROR_LINE = re.compile(r"\b(?:\w*(?:Error|Exception)|error): .*|Cannot run .*|No module named .*")
# A socket's path holds 107 bytes. Our folder takes 14 of them, and vLLM names its inner sockets with 37 more.
_LONGEST_PARENT = 56


class ServerProcess:
    """A vLLM process. Its Unix socket is in a private folder, since whoever reaches it can replace the model."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._command, self._environment, self.log = command, environment, log
        self._process: subprocess.Popen[bytes] | None = None
        self._socket_folder: str | None = None
        self._log_start = 0

    def start(self) -> str:
        """Returns the server's URL at once, long before it answers."""
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open("ab") as log:
                self._log_start = log.tell()
                self._socket_folder = _make_private_folder()
                socket = os.path.join(self._socket_folder, "http")
                self._process = subprocess.Popen(
                    tied([*self._command, f"--uds={socket}"], _GRACE),
                    env=self._environment | {"VLLM_RPC_BASE_PATH": self._socket_folder},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise RunStopped(f"vLLM cannot be started: {error}") from error
        return f"unix:{socket}"

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll() if self._process else None

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._process:
            self._process.wait()
        if self._socket_folder:
            shutil.rmtree(self._socket_folder, ignore_errors=True)

    def cause(self) -> str:
        """Returns a sentence with the log's path and its first error since the start. Later errors follow from it."""
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            lines = (line.decode(errors="replace") for line in log)
            found = next((m[0] for line in lines if "WARNING" not in line and (m := _ERROR_LINE.search(line))), "")
        said = found.strip()[:400].removesuffix(".")
        return f"Its log, {self.log}, says: {said}." if found else f"Its log is {self.log}."


def _make_private_folder() -> str:
    """Only this user can enter it. It is on the local disk, since many shared file systems take no sockets."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_PARENT
    return tempfile.mkdtemp(prefix="vllm-", dir=None if is_short else "/tmp")
