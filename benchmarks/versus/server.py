"""A workload's tools as an MCP server."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from benchmarks.versus.workloads import WORKLOADS


async def serve(name: str, schemas: list[dict[str, Any]], result: Callable[[str, dict[str, Any]], str]) -> None:
    functions = [schema["function"] for schema in schemas]
    listed = [types.Tool(name=f["name"], description=f["description"], input_schema=f["parameters"]) for f in functions]

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: Any, params: Any) -> types.CallToolResult:
        text = result(params.name, params.arguments or {})
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)])

    server = Server(name, on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[1]]
    asyncio.run(serve(workload.name, workload.schemas(), workload.result))
