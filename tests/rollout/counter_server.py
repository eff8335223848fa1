"""An MCP server for tests of the episode loop: a lookup, a counter with state, and calls that wait for each other."""

import asyncio

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

server = MCPServer("counter")
reads = ToolAnnotations(read_only_hint=True)
pair = asyncio.Barrier(2)
total = 0


@server.tool(annotations=reads)
async def echo(text: str, times: int = 1) -> str:
    return text * times


@server.tool(annotations=reads)
async def fail(text: str) -> str:
    raise ToolError(text)


@server.tool(annotations=reads)
async def busy() -> str:
    raise ToolError("429 Too Many Requests: rate limit exceeded")


@server.tool(annotations=reads)
async def meet(text: str, delay: float = 0) -> str:
    """Returns only once a second call has come in."""
    await pair.wait()
    await asyncio.sleep(delay)
    return text


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
async def add(amount: int, delay: float = 0) -> str:
    global total
    await asyncio.sleep(delay)
    total += amount
    return str(total)


if __name__ == "__main__":
    server.run()
