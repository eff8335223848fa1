"""Plain functions as an MCP server in this process, so that they get the limits and the masking of any tool."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.mcpserver.tools import Tool
from pydantic import ValidationError

from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.system.concurrency import without_blocking
from mtgrpo_jax.tools.faults import ToolFault
from mtgrpo_jax.tools.results import DONE_KEY, FAULT_KEY, STATE_KEY, STOP_KEY, ToolResult
from mtgrpo_jax.tools.session import CALLING_EPISODES


def function_server(name: str, functions: Sequence[Callable[..., Any]]) -> Server:
    """A function's annotations are its schema, and its docstring is its description.

    A parameter annotated as `Episode` is no part of the schema, and gets the episode that makes the call.
    """
    tools = {tool.name: tool for tool in map(_described, functions)}
    if len(tools) < len(functions):
        raise UserError("Two functions in tools have the same name. Rename one.")
    listed = list(map(_listed, tools.values()))

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: Any, params: Any) -> types.CallToolResult:
        # The SDK's own runner hides an exception's text from the model, and cannot abandon a function that hangs.
        tool = tools[params.name]
        try:
            arguments = tool.fn_metadata.validate_arguments(params.arguments or {})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return _result(f"Bad arguments. {'; '.join(faults)}.", is_error=True)
        if tool.context_kwarg:
            if not (episode := CALLING_EPISODES.get((params.meta or {}).get(STATE_KEY))):
                return _result("This tool can be called only in an episode.", is_error=True, meta={FAULT_KEY: True})
            arguments[tool.context_kwarg] = episode
        try:
            value = await without_blocking(functools.partial(tool.fn, **arguments))
            if isinstance(value, ToolResult):
                return _result(str(value.text), is_error=not value.ok, meta={DONE_KEY: bool(value.done)})
            return _result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        except ToolFault as fault:
            return _result(str(fault), is_error=True, meta={FAULT_KEY: True})
        except RunStopped as stop:
            return _result(str(stop), is_error=True, meta={STOP_KEY: True})
        except (Exception, SystemExit) as error:
            return _result(f"{type(error).__name__}: {error}", is_error=True)

    return Server(name, on_list_tools=list_tools, on_call_tool=call_tool)


def take_the_episode(functions: Sequence[Callable[..., Any]]) -> frozenset[str]:
    return frozenset(function.__name__ for function in functions if _episode_parameter(function))


def _episode_parameter(function: Callable[..., Any]) -> str | None:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return next((each.name for each in parameters if each.annotation in (Episode, Episode | None)), None)


def _described(function: Callable[..., Any]) -> Tool:
    if not getattr(function, "__name__", "").isidentifier():
        kind = getattr(function, "__name__", type(function).__name__)  # a partial's repr shows its arguments
        raise UserError(f"The model calls a tool by its name, and a {kind} has none. Write it with def.")
    try:
        return Tool.from_function(function, context_kwarg=_episode_parameter(function), structured_output=False)
    except Exception as error:  # the SDK and pydantic raise many kinds
        cause = str(error).splitlines()[0]
        raise UserError(f"The parameters of the tool {function.__name__} do not fit a JSON schema: {cause}") from error


def _listed(tool: Tool) -> types.Tool:
    may_end = ToolResult.__name__ in str(inspect.signature(tool.fn).return_annotation)
    marks = {DONE_KEY: may_end, FAULT_KEY: False}  # a function tells of a fault by raising ToolFault
    return types.Tool(name=tool.name, description=tool.description, input_schema=tool.parameters, _meta=marks)


def _result(text: str, **marks: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], **marks)
