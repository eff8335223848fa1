"""The benchmark's tools as an MCP server: `python -m benchmarks.host.server TOOLS`."""

import asyncio
import sys

from benchmarks.host import texts
from benchmarks.versus.server import serve

if __name__ == "__main__":
    asyncio.run(serve("texts", texts.tool_schemas(int(sys.argv[1])), lambda _, arguments: texts.result(**arguments)))
