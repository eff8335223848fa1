"""Lets a sandbox without a network reach one port of this machine's loopback."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from mtgrpo_jax.system.concurrency import cancel_all, gather_or_cancel

_MOST_CONNECTIONS = 64  # of one sandbox; each takes two of this process's files
_CHUNK = 2**16  # bytes


@contextlib.asynccontextmanager
async def relay_to(port: int) -> AsyncIterator[socket.socket]:
    """Gives the link over which the sandbox's launcher hands over a listening socket, and serves that one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        serving = asyncio.create_task(_serve(ours, port))
        try:
            yield theirs
        finally:
            await cancel_all([serving])


async def _serve(link: socket.socket, port: int) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(link)
    _, (descriptor,), _, _ = socket.recv_fds(link, 1, 1)
    room = asyncio.Semaphore(_MOST_CONNECTIONS)
    with socket.socket(fileno=descriptor) as listener:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while await room.acquire():
                inside, _ = await loop.sock_accept(listener)
                connections.create_task(_connect(inside, port)).add_done_callback(lambda _: room.release())


async def _connect(inside: socket.socket, port: int) -> None:
    with inside, contextlib.suppress(OSError), socket.socket() as outside:
        for end in (inside, outside):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(outside, ("127.0.0.1", port))
        await gather_or_cancel([_copy(inside, outside), _copy(outside, inside)])


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(target, data)
    target.shutdown(socket.SHUT_WR)
