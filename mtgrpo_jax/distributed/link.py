"""A socket between host 0 and each other host, for what JAX's service cannot do: check a key, and name a lost host."""

import contextlib
import itertools
import json
import os
import re
import secrets
import socket
import struct
import threading
import time
from collections.abc import Generator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import tenacity

from mtgrpo_jax.distributed.cipher import Cipher, NotAuthentic
from mtgrpo_jax.distributed.hosts import HostRank
from mtgrpo_jax.errors import UserError

# The protocol's version, the key's file and the link's number.
_GREETING = re.compile(rb"mtgrpo 4 (\.hosts-[0-9a-f]{16}) \d+")
_GREETING_SECONDS = 5.0  # that a stranger on the port can hold the others up
_BROKEN = (OSError, EOFError, AuthenticationError, NotAuthentic, AssertionError)  # the last: a malformed challenge


class Link(Connection):  # type: ignore[type-arg]
    """Carries short JSON lists. They are encrypted and numbered, so none can be replayed, on this link or another."""

    cipher: Cipher  # the same on all links of a run; set by `authenticate`

    def __init__(self, line: socket.socket, timeout: float) -> None:
        line.setblocking(True)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _limit_silence(line, timeout)
        super().__init__(os.dup(line.fileno()))
        self.finished = threading.Event()  # set once the other end has sent its last message
        self._sending = threading.Lock()

    def authenticate(self, key: bytes, greeting: bytes, *, leads: bool) -> None:
        """Each end shows that it has the key, host 0 last."""
        for step in (deliver_challenge, answer_challenge) if leads else (answer_challenge, deliver_challenge):
            step(self, key)
        self.cipher = Cipher(key)
        self._sent_names = (f"{greeting.decode()} {leads} {number}" for number in itertools.count())
        self._heard_names = (f"{greeting.decode()} {not leads} {number}" for number in itertools.count())

    def tell(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # the thread that reads reports a broken link
            self.send_bytes(self.cipher.encrypt(next(self._sent_names), json.dumps(message).encode()))

    def hear(self) -> Any:
        return json.loads(self.cipher.decrypt(next(self._heard_names), self.recv_bytes()))


def accept(rank: HostRank, workdir: Path) -> Generator[tuple[Link, Any], None, None]:
    """Yields each process that shows the key, with its introduction, until the time is up.

    The key is a file in the work folder, so showing it also proves that the folder is shared.
    """
    key, path = secrets.token_bytes(32), workdir / f".hosts-{secrets.token_hex(8)}"
    deadline = time.monotonic() + rank.timeout
    with listen(rank.host, rank.port) as listener, contextlib.ExitStack() as stack:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            stack.callback(path.unlink, missing_ok=True)
            file.write(key)
        greetings = (f"mtgrpo 4 {path.name} {number}".encode() for number in itertools.count())
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            with contextlib.suppress(*_BROKEN), listener.accept()[0] as line:
                link = Link(line, _GREETING_SECONDS)
                link.send_bytes(greeting := next(greetings))
                link.authenticate(key, greeting, leads=True)
                _limit_silence(line, rank.timeout)
                yield link, link.hear()


def connect(rank: HostRank, workdir: Path, introduction: list[Any]) -> tuple[Link, str]:
    """Returns the link to host 0, and that host's name."""

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_BROKEN),
        wait=tenacity.wait_fixed(0.2),
        stop=tenacity.stop_after_delay(rank.timeout),
        reraise=True,
    )
    def join() -> tuple[Link, str]:
        with socket.create_connection((rank.host, rank.port), _GREETING_SECONDS) as line:
            link = Link(line, rank.timeout)
        greeting = link.recv_bytes(256)
        link.authenticate(_read_key(rank, workdir, greeting), greeting, leads=False)
        link.tell(*introduction)
        return link, link.hear()[0]

    try:
        return join()
    except _BROKEN as error:
        raise UserError(
            f"Host 0 has not answered at {rank.coordinator} for {rank.timeout:g} seconds: {error}. "
            "Check that it runs, and that MTGRPO_COORDINATOR leads to it."
        ) from error


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if address[0] == "127.0.1.1":  # Debian's stand-in for a machine's own name, which the others cannot reach
            address = ("0.0.0.0", port)
        return socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(
            f"Host 0 cannot listen at {host}:{port}: {error.strerror}. "
            "MTGRPO_COORDINATOR must be its own address and a free port."
        ) from error


def _read_key(rank: HostRank, workdir: Path, greeting: bytes) -> bytes:
    if not (found := _GREETING.fullmatch(greeting)):
        raise UserError(f"What answers at {rank.coordinator} is not this release of mtgrpo_jax. Use another port.")
    try:
        return (workdir / found[1].decode()).read_bytes()
    except OSError as error:
        raise UserError(
            f"Host {rank.number} cannot read a file that host 0 wrote to its work folder ({error}). "
            "All hosts need the same --workdir, on a disk that they share."
        ) from error


def _limit_silence(line: socket.socket, seconds: float) -> None:
    """Set in the kernel, so that it also holds in the middle of a message."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *divmod(round(seconds * 1e6), 10**6)))
