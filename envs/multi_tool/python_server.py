"""An MCP server that runs the model's Python in a sandbox, and does not start without one."""

import argparse
import asyncio
import dataclasses
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))  # the package, in a checkout that is not installed

from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from mtgrpo_jax import PythonRunner, SandboxError

FAULT = "mtgrpo/fault"


def make_server(runner: PythonRunner) -> MCPServer:
    server = MCPServer("python", log_level="WARNING")

    # The mark turns the fault patterns off, or print("quota") would spare an episode its score.
    @server.tool(annotations=ToolAnnotations(idempotent_hint=True, destructive_hint=False), meta={FAULT: False})
    async def run_python(code: str) -> CallToolResult:
        """Runs Python with the standard library and returns what it prints. Nothing is kept between calls."""
        try:
            text, ok = await runner.run(code)
        except SandboxError as error:
            failure = TextContent(type="text", text=f"The sandbox failed: {error}")
            return CallToolResult(content=[failure], is_error=True, _meta={FAULT: True})
        return CallToolResult(content=[TextContent(type="text", text=text)], is_error=not ok)

    return server


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandbox", choices=("on", "off"), default="on")
    for limit in dataclasses.fields(PythonRunner)[1:]:
        parser.add_argument("--" + limit.name.replace("_", "-"), type=_positive, default=limit.default)
    limits = vars(parser.parse_args())
    runner = PythonRunner(limits.pop("sandbox") == "on", **limits)
    try:
        trial = asyncio.run(runner.run("import decimal, json, math"))
    except SandboxError as error:
        sys.exit(
            f"There is no sandbox for the model's Python: {error}.\n"
            "MTGRPO_SANDBOX=off runs its code without one, free to reach your files, keys and network."
        )
    if not trial.ok:
        sys.exit(f"Python does not work within the sandbox's limits: {trial.text}")
    if not runner.isolated:
        print("The model's Python runs without a sandbox.", file=sys.stderr)
    make_server(runner).run()


if __name__ == "__main__":
    main()
