"""An MCP server with one tool."""

import sqlite3

import database
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("sql", log_level="WARNING")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def query(sql: str) -> str:
    """Runs one SQLite SELECT."""
    try:
        return database.run(sql)
    except sqlite3.Error as error:
        raise ToolError(str(error)) from error


if __name__ == "__main__":
    server.run()
