"""Repairs a server's answers before the SDK checks them, since it refuses a whole answer for one odd field."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp_types.methods import validate_server_result
from pydantic import ValidationError

_USED_FIELDS = ("name", "description", "annotations", "_meta")


class AnswerRepair:
    """A middleware of the SDK's client. `unusable` says, by name, why a tool was left out of the list."""

    def __init__(self) -> None:
        self.unusable: dict[str, str] = {}

    async def __call__(self, message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        answer = await send(message)
        if message.method == "tools/list" and isinstance(answer.get("tools"), list):
            version, tools = message.context.protocol_version, map(_repaired_tool, answer["tools"])
            return answer | {"tools": [tool for tool in tools if self._is_usable(tool, answer, version)]}
        if message.method == "tools/call" and (data := answer.get("structuredContent")) is not None:
            # Servers leave out the empty list of content, and give a bare list where older protocols need an object.
            data = data if isinstance(data, dict) else {"result": data}
            return answer | {"content": answer.get("content") or [], "structuredContent": data}
        return answer

    def _is_usable(self, tool: dict[str, Any], page: dict[str, Any], version: str) -> bool:
        try:
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except ValidationError as error:
            first = error.errors()[0]
            self.unusable[str(tool.get("name", "(no name)"))] = (
                f"{'.'.join(map(str, first['loc'][2:]))}: {first['msg']}"
            )
            return False
        return True


def _repaired_tool(tool: Any) -> dict[str, Any]:
    """Only the fields that a run uses, so an odd output schema or icon does no harm. No schema means no arguments."""
    tool = tool if isinstance(tool, dict) else {}
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, dict):
        # Go writes an empty list or object as null, and PHP writes an empty object as [].
        empty = [key for key in ("type", "properties", "required") if schema.get(key, "") is None]
        empty += ["properties"] * (schema.get("properties") == [])
        schema = {key: value for key, value in schema.items() if key not in empty}
        schema.setdefault("type", "object")
    return {key: tool[key] for key in _USED_FIELDS if tool.get(key) not in (None, [])} | {"inputSchema": schema}
