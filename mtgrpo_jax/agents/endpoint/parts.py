"""The parts of a message, as text. A tool's image becomes a note, and one from the user is refused."""

from collections.abc import Iterable

from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.agents.endpoint.history import History
from mtgrpo_jax.tools.results import not_shown

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
}


def text_of(owner: Fields, name: str) -> str:
    """A field that is a string, or a list of parts which are all text."""
    content = owner.get(name, str | list, default="")
    return content if isinstance(content, str) else "\n".join(map(text_of_part, owner.objects(name)))


def text_of_part(part: Fields) -> str:
    kind = part.get("type", str, default="text")
    if kind in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        return part.get("text", str)
    if kind == "refusal":
        return part.get("refusal", str)
    raise part.refusal("type", f"is {kind!r:.60}. Only text is supported, and no images, audio or files.")


def text_of_result(owner: Fields, name: str) -> str:
    content = owner.get(name, str | list, default="")
    return content if isinstance(content, str) else "\n".join(map(_text_of_result_part, owner.objects(name)))


def _text_of_result_part(part: Fields) -> str:
    kind = part.get("type", str, default="text")
    if kind == "tool_reference":
        return f"[tool: {part.get('tool_name', str)}]"
    return not_shown(_MEDIA[kind]) if kind in _MEDIA else text_of_part(part)


def add_message(history: History, role: str, message: Fields) -> None:
    if isinstance(content := message.get("content", str | list, default=""), str) or not content:
        history.say(role, content or "")
    else:
        add_parts(history, role, message.objects("content"))


def add_parts(history: History, role: str, parts: Iterable[Fields]) -> None:
    """Chat completions allow no image in a result, so clients send it in a user's message right after the results."""
    texts = []
    for part in parts:
        kind = part.get("type", str, default="text")
        if kind in _MEDIA and role == "user" and history.follows_results:
            history.extend_result(not_shown(_MEDIA[kind]))
        else:
            texts.append(text_of_part(part))
    if texts:
        history.say(role, "\n".join(texts))
