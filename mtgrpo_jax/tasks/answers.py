"""The answers and expected tools in a cell, in the forms that public data sets give them."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any

from mtgrpo_jax.tasks.columns import BadRow, decoded, kind_of, member
from mtgrpo_jax.tasks.literals import parsed

# TriviaQA has value and aliases, SQuAD text, verl target, SkyRL ground_truth.
_ANSWER_KEYS = ("value", "aliases", "text", "target", "answer", "answers", "ground_truth")
_TOOL_KEYS = ("expected_tools", "success_criteria")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def as_text(value: Any) -> str:
    """A scalar as a model would write it. pandas turns 1200 into 1200.0 when a column has a gap."""
    if type(value) is bool:
        return "true" if value else "false"
    if type(value) is float:
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)


def answers_in(value: Any) -> list[str]:
    if type(value) is str:
        if value.startswith("{") and is_ground_truth(cell := decoded(value)):
            return answers_in(cell)
        text = _after_hashes(value.strip())
        return [text] if text else []
    if type(value) is dict:
        value = [member(value, key) for key in _ANSWER_KEYS]
    if type(value) is list:
        return list(dict.fromkeys(answer for item in value if item is not None for answer in answers_in(item)))
    return [] if value is None else [as_text(value)]


def decoded_answers(cell: Any, column: str) -> Any:
    """What a column of answers or ground truths stored as text. In other columns, such text is itself the answer."""
    if type(cell) is not str or cell.lstrip()[:1] not in ("[", "{", '"'):
        return cell
    if column.endswith("answers"):
        return parsed(cell.strip())
    if not column.endswith("ground_truth"):
        return cell
    with contextlib.suppress(ValueError):
        if cell.startswith('"'):
            return decoded_answers(json.loads(cell), column)
    value = parsed(cell.strip())
    is_wrapped = type(value) is dict and value.keys() & {"answer", "answers", "ground_truth", "target", "aliases"}
    return value if is_wrapped or is_list_of_texts(value) else cell  # `[1, 2]` may be an interval


def is_list_of_texts(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(item) is str for item in value)


def is_ground_truth(cell: Any) -> bool:
    """Other JSON text is itself the answer."""
    return type(cell) is dict and any(key in cell for key in ("target", "aliases", *_TOOL_KEYS))


def _after_hashes(text: str) -> str:
    """GSM8K ends its working with `#### 1,200`."""
    if "####" not in text:
        return text
    _, mark, final = text.rpartition("\n")[2].rpartition("####")
    final = final.strip()
    if not mark or not final:
        return text
    return final.replace(",", "") if _GROUPED_NUMBER.fullmatch(final) else final


def answers_in_reply(reply: str) -> list[str]:
    """The final answer of a worked reply: its tagged or boxed part, else all that follows the thinking."""
    reply = reply.rpartition("</think>")[2]
    if "</answer>" in reply:
        reply = reply.rpartition("</answer>")[0].rpartition("<answer>")[2]
    _, box, rest = reply.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return answers_in(rest[: brace.start()])
    return answers_in(reply)


def tools_in_ground_truth(ground_truth: Any) -> Any:
    """SkyRL names the tools in one of three places."""
    ground_truth = decoded(ground_truth)
    if type(ground_truth) is not dict:
        return None
    criteria = member(ground_truth, "success_criteria")
    return (
        member(ground_truth, "expected_tools")
        or member(criteria, "expected_tools")
        or member(criteria, "must_use_tools")
    )


def tool_names(value: Any) -> list[str]:
    """From a list of names or of objects with a name, or from `search, calculate` in one cell."""
    value = decoded(value)
    if type(value) is str:
        return [name.strip() for name in re.split(r"[,;|\n]", value) if name.strip()]
    if type(value) is not list:
        raise BadRow(f"expected_tools must be a list of names, not {kind_of(value)}.")
    names = [member(item, "name") if type(item) is dict else item for item in value]
    if not all(type(name) is str for name in names):
        raise BadRow("expected_tools must be a list of names, but holds something else.")
    return names
