"""An MCP server with one tool, which runs a shell line in the folder that it is given. It starts in milliseconds."""

import json
import os
import subprocess
import sys

FOLDER = sys.argv[1]
AT_START = " ".join(sorted(os.listdir(FOLDER)))
TOOL = {"name": sys.argv[2], "inputSchema": {"type": "object", "properties": {"line": {"type": "string"}}}}


def run(line):
    variables = os.environ | {"AT_START": AT_START}
    done = subprocess.run(
        ["bash", "-c", "exec 2>&1; " + line],
        cwd=FOLDER,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    return {"content": [{"type": "text", "text": done.stdout.decode().strip()}], "isError": bool(done.returncode)}


for message in map(json.loads, sys.stdin):
    method, given = message["method"], message.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shell", "version": "1"}}
        answer = {"result": {"protocolVersion": given["protocolVersion"], **about}}
    elif method == "tools/list":
        answer = {"result": {"tools": [TOOL]}}
    elif method == "tools/call":
        answer = {"result": run(given["arguments"]["line"])}
    else:
        answer = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
