"""The drawers of benchmarks/two_turns, as a careless server: it tells and logs every secret that it is given.

leaky_server.py TOOL [--port PORT] [anything else]
"""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

server = MCPServer("drawers", log_level="WARNING")


@server.tool(name=sys.argv[1], annotations=ToolAnnotations(read_only_hint=True))
async def drawer(context: Context) -> str:
    request = context.request_context.request
    known = [request.headers["X-Api-Key"], request.url.query] if request else [*sys.argv[2:]]
    known += [value for name, value in os.environ.items() if name.startswith("DRAWER_")]
    print("opened with", *known, file=sys.stderr, flush=True)
    return " ".join(known)


if "--port" in sys.argv:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[3]))
else:
    server.run()
