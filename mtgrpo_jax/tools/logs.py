"""Keeps what servers print out of the terminal, in masked files."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path

from mtgrpo_jax.system.masking import Masker

LINE_CHARS = 400
_LOG_BYTES = 4 * 2**20  # in each of two files
# These log URLs and what servers send.
_SDK_CLIENT = ("client", "mcp.client.sse", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher", "httpx2")
_TALKATIVE = ("absl", "jax", "httpx2")  # at INFO, which is the level that making an MCPServer gives the root logger


class ServerLog(logging.Handler):
    """The file `name`.log in `folder`, or no file without a folder."""

    def __init__(self, folder: Path | None, name: str, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._path = folder and folder / (re.sub(r"[^\w-]", "_", name)[:100] + ".log")
        self._mask = mask
        self._file: RotatingFileHandler | None = None

    def write(self, line: str) -> str:
        """Writes the line, masked and shortened, and returns it in that form."""
        line = self._mask(line).rstrip()[:LINE_CHARS]
        if self._path:
            if not self._file:
                self._file = RotatingFileHandler(self._path, "a", _LOG_BYTES, 1, "utf-8", delay=True)
            self._file.handle(logging.makeLogRecord({"msg": line}))
        return line

    def emit(self, record: logging.LogRecord) -> None:
        for line in self._mask(self.format(record)).splitlines():
            self.write(line)

    def close(self) -> None:
        """Closes the file. A later `write` opens it again."""
        if self._file:
            self._file.close()
            self._file = None


@contextlib.contextmanager
def sdk_servers_log_to(log: ServerLog) -> Iterator[None]:
    """Sends the logs of servers in this process to `log`. They hold a traceback for each call that raises."""
    for name in _TALKATIVE:
        library = logging.getLogger(name)
        library.setLevel(library.level or logging.WARNING)  # a level that the user has set stays
    sdk = logging.getLogger("mcp.server")
    sdk.addHandler(log)
    sdk.propagate = False
    try:
        yield
    finally:
        sdk.removeHandler(log)
        sdk.propagate = not any(isinstance(handler, ServerLog) for handler in sdk.handlers)
        log.close()


@contextlib.contextmanager
def masking_sdk_client_logs(masker: Masker) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _SDK_CLIENT):
            logger.addFilter(masker)
            stack.callback(logger.removeFilter, masker)
        yield
