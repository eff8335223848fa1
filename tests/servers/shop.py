"""A server made with the SDK: `shop.py` for stdio, `shop.py http|sse PORT` for a URL on loopback."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="WARNING")
READS = ToolAnnotations(read_only_hint=True)
basket = []


@server.tool(annotations=READS)
def price(title: str, copies: int = 1) -> int:
    """The price of a book.

    In cents.
    """
    if title != "Emma":
        raise ToolError(f"We have no book called {title}.")
    return 700 * copies


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def add_to_basket(title: str) -> str:
    """Adds a book and lists the basket."""
    basket.append(title)
    return ", ".join(basket)


@server.tool(annotations=READS)
def cover() -> list:
    """A caption and a picture."""
    return ["The cover", Image(data=b"\x89PNG", format="png")]


@server.tool(annotations=READS)
def whoami(context: Context) -> str:
    """Echoes the caller's key, as careless servers do."""
    request = context.request_context.request
    return f"Your key is {request.headers['authorization'] if request else os.environ['SHOP_API_KEY']}."


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def empty_basket() -> str:
    """Empties the basket."""
    basket.clear()
    return "Emptied."


@server.tool()
def post_message(text: str) -> str:
    """Writes to the shop's channel."""
    return f"Posted: {text}"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run({"http": "streamable-http", "sse": "sse"}[sys.argv[1]], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
