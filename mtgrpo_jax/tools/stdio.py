"""A transport for the SDK's client to a server that is a child process.

The SDK's own buffers a line without limit, logs stray output unmasked and doesn't tell when or how the server ended.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from mtgrpo_jax.system.sandbox.bubblewrap import Launch
from mtgrpo_jax.system.supervisor import tied
from mtgrpo_jax.tools.server_file import ServerSpec

MAX_MESSAGE = 32 * 2**20  # bytes
_GRACE = 1.0  # seconds to leave after the end of input, and again after SIGTERM


@contextlib.asynccontextmanager
async def child_transport(
    spec: ServerSpec, on_output: Callable[[str], None], on_end: Callable[[str], None]
) -> AsyncIterator[Any]:
    """`on_output` gets each line that is no message; `on_end` gets the reason when no more messages can come."""
    pipe = asyncio.subprocess.PIPE
    with anyio.CancelScope(shield=True), _launch(spec) as launch:
        process = await asyncio.create_subprocess_exec(
            *launch.command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=get_default_environment() | spec.env,
            cwd=spec.cwd,
            pass_fds=launch.fds,
            limit=MAX_MESSAGE,
            start_new_session=True,
        )
    stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
    assert stdin and stdout and stderr
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage](math.inf)  # the calls in flight are few

    async def read() -> None:
        with to_client, contextlib.suppress(anyio.BrokenResourceError):
            try:
                async for line in stdout:
                    if message := _message(line.decode(errors="replace"), on_output):
                        await to_client.send(message)
            except ValueError:
                on_end(f"it sent a message of over {MAX_MESSAGE // 2**20} MiB")
            else:
                await asyncio.wait([ended], timeout=_GRACE)
                on_end(f"it ended with status {ended.result()}" if ended.done() else "it closed its output")
        while await stdout.read(2**16):  # a full pipe would keep the process from being seen to end
            pass

    async def write() -> None:
        with from_client:
            async for item in from_client:
                # All that wait go in one write, since each write wakes the server's process.
                waiting = from_client.statistics().current_buffer_used
                items = [item, *(from_client.receive_nowait() for _ in range(waiting))]
                lines = (each.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n" for each in items)
                with contextlib.suppress(OSError):  # `read` reports the end
                    stdin.write("".join(lines).encode())
                    await stdin.drain()

    async def log() -> None:
        while not stderr.at_eof():
            with contextlib.suppress(ValueError):  # an endless line is dropped
                on_output((await stderr.readline()).decode(errors="replace"))

    async def wait() -> int:
        with spec.folder.running(process.pid) if spec.folder else contextlib.nullcontext():
            return await process.wait()

    ended = asyncio.create_task(wait())
    reader, writer, logger = (asyncio.create_task(job()) for job in (read, write, log))
    try:
        yield incoming, outgoing
    finally:
        with anyio.CancelScope(shield=True), incoming, outgoing:
            writer.cancel()
            stdin.close()
            incoming.close()
            try:
                await asyncio.wait([ended], timeout=_GRACE)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.terminate()
            await asyncio.wait([ended, reader, logger], timeout=10 * _GRACE)
            for task in (ended, reader, logger):
                task.cancel()


def _launch(spec: ServerSpec) -> contextlib.AbstractContextManager[Launch]:
    if spec.confinement and spec.folder:
        return spec.confinement.launch(spec.command, spec.folder.path, spec.cwd)
    return contextlib.nullcontext(Launch(tied(spec.command, _GRACE), []))


def _message(line: str, on_output: Callable[[str], None]) -> SessionMessage | None:
    start = max(0, line.find('{"'))  # a stray print without a line end comes just before a message
    try:
        message = jsonrpc_message_adapter.validate_python(json.loads(line[start:]), by_name=False)
    except (ValueError, RecursionError):
        on_output(line)
        return None
    on_output(line[:start])
    return SessionMessage(message)
