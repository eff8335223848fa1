"""Between the model's text and OpenEnv's JSON: replies as actions, and observations as text."""

import json
import re
from collections.abc import Sequence
from typing import Any

_FENCE = re.compile(r"```[\w+-]*\n(.*?)\n?```", re.DOTALL)


class Actions:
    """The actions of an environment without tools. Where one field is enough, the reply is that field's value."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(self.fields)
        self._only = needed[0] if len(needed) == 1 else None
        self._definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        self._required = {"required": schema["required"]} if "required" in schema else {}

    def instruction(self) -> str:
        if self._only:
            schema = json.dumps(_lean(self.fields[self._only]) | self._definitions, ensure_ascii=False)
            return f"Each of your replies is an action. Write only its {self._only}, which has this schema: {schema}"
        properties = {name: _lean(each) for name, each in self.fields.items()}
        schema = json.dumps({"properties": properties} | self._required | self._definitions, ensure_ascii=False)
        return f"Each of your replies is an action. Write only a JSON object with this schema: {schema}"

    def read(self, reply: str) -> dict[str, Any] | None:
        """None if the reply holds no action. The server checks the values."""
        text = fenced[1] if (fenced := _FENCE.fullmatch(reply)) else reply
        if self._only is None:
            value = _json_at(text, text.find("{"))[0] if "{" in text else None
            return None if value is None else {name: each for name, each in value.items() if name != "metadata"}
        value, end = _json_at(text, 0)
        if end < len(text):
            return {self._only: text}
        if isinstance(value, dict) and self._only in value and value.keys() <= self.fields.keys():
            return value
        return {self._only: text if value is None or _takes_text(self.fields[self._only]) else value}


def observation_text(observation: Any, fields: Sequence[str] = ()) -> str:
    """`metadata` is shown only if it is all that there is, as in the plain `Observation` of many tool environments."""
    if isinstance(observation, dict):
        names = [name for name in fields if name in observation] or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names or observation if observation[name] not in (None, "", {})}
        observation = next(iter(shown.values())) if len(shown) == 1 and _speaks(*shown.items()) else shown or ""
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)


def result_text(result: Any) -> str:
    """A tool's result, which is an MCP result in JSON, or any value if the environment has unwrapped it."""
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    blocks = [block if isinstance(block, dict) else {"text": str(block)} for block in result["content"]]
    if not blocks and result.get("structured_content") is not None:
        return result_text(result["structured_content"])
    return "\n".join(str(block.get("text", f"[{block.get('type')} not shown]")) for block in blocks)


def _speaks(field: tuple[str, Any]) -> bool:
    """Whether a value is clear without its name."""
    return isinstance(field[1], str) or field[0] == "metadata"


def _takes_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" or any(map(_takes_text, schema.get("anyOf", ())))


def _lean(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value and its end, or None and 0 where there is none that a server could take."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None, 0
    return (None, 0) if _is_deep(value, 64) else (value, end)


def _is_deep(value: Any, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _is_deep(item, depth - 1) for item in items)
