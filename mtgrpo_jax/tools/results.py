"""What the model reads after a call."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

# Keys in MCP's `_meta`, which no model reads or writes.
FAULT_KEY = "mtgrpo/fault"  # true on a result: it is a fault; false on a tool: its text is never taken for one
DONE_KEY = "mtgrpo/done"  # true on a result: it ends the episode; true on a tool: its results may
STOP_KEY = "mtgrpo/stop"  # true on the result of a function tool that raised RunStopped
STATE_KEY = "mtgrpo/state"  # on a call: the episode's state; on its result: the state from now on

_NOT_SHOWN = re.compile(r"^\[\w+ not shown[:\]]", re.MULTILINE)


@dataclass(frozen=True)
class ToolResult:
    """`ok` is false for an unknown tool, bad arguments or the tool's own error. `done` ends the episode."""

    text: str
    ok: bool = True
    _state: Any = field(default=None, repr=False, compare=False)
    done: bool = False


def as_text(result: Any) -> str:
    """An MCP `CallToolResult` as text. What is not text is named, so that the model knows it was there."""
    parts = [_block_text(block) for block in result.content]
    if (data := result.structured_content) is not None and not _is_shown(data, result.content):
        parts = [*filter(str.strip, parts), json.dumps(data, ensure_ascii=False)]
    return "\n".join(parts)


def _is_shown(data: Any, blocks: list[Any]) -> bool:
    """Whether the blocks are a copy of the structured content, as the protocol recommends, and not just a summary."""
    if any(block.type == "text" and _is_copy(block, data) for block in blocks):
        return True
    if not (blocks and isinstance(data, dict) and len(data) <= 1):
        return False
    # The SDKs wrap any other value as {"result": value}, and give each item of a list a block of its own.
    value = next(iter(data.values()), None)
    items = _flat(value)
    is_itemised = len(items) == len(blocks) and all(map(_is_copy, blocks, items))
    return not data or is_itemised or any(_is_copy(block, value) for block in blocks)


def _is_copy(block: Any, value: Any) -> bool:
    if value == block.model_dump(by_alias=True, mode="json", exclude_none=True):
        return True
    try:
        return block.type == "text" and (block.text == value or json.loads(block.text) == value)
    except (ValueError, RecursionError):
        return False


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _block_text(block: Any) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[link: {block.uri}]"
    if block.type == "resource":
        if (text := getattr(block.resource, "text", None)) is None:
            return f"[file not shown: {block.resource.uri}]"
        return text if text.strip() else f"[empty file: {block.resource.uri}]"
    return not_shown(block.type)


def not_shown(kind: str) -> str:
    """The note that stands for a part of a result that is not text, such as an image."""
    return f"[{kind} not shown]"


def has_unseen_part(result: str) -> bool:
    return " not shown" in result and bool(_NOT_SHOWN.search(result))


def cut(text: str, limit: int) -> str:
    # JavaScript servers cut strings inside a surrogate pair, and no tokenizer takes the half that is left.
    kept = text[:limit].encode(errors="replace").decode()
    return kept if len(text) <= limit else f"{kept}\n[cut: {len(text) - limit} more characters]"
