"""Checks the teacher before any weights load. Nothing here loads JAX."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.files.teacher_source import about_the_teacher, find_teacher
from mtgrpo_jax.sampling.vllm.teacher import check_server
from mtgrpo_jax.system.concurrency import BackgroundLoop

_PROBED_IDS = 4096
_ANOTHER_TOKENIZER = (
    "The teacher's tokenizer differs from the policy's: {}. "
    "A teacher scores the policy's own ids, so choose one with the same tokenizer."
)


def check_teacher(config: Config, tokenizer: Any) -> None:
    """Refuses a teacher whose tokenizer is not the policy's `tokenizer`, and a server that cannot teach."""
    if not (config.teacher.is_set and config.train.runs):
        return
    text = _probe_text(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        if teacher := find_teacher(config, Path(scratch)):
            with about_the_teacher():
                teachers_ids = _encode(_checked_tokenizer(teacher.base, tokenizer), text)
        else:
            with contextlib.closing(BackgroundLoop()) as loop:  # the caller's thread may be running a loop of its own
                teachers_ids = loop.submit(check_server(config, text, len(tokenizer))).result()
    if teachers_ids != _encode(tokenizer, text):
        setting = "teacher.name" if teacher else "teacher.url"
        raise UserError(f"{setting}: " + _ANOTHER_TOKENIZER.format("it gives other ids for the same text"))


def _checked_tokenizer(teacher: ModelSource, policys_tokenizer: Any) -> Any:
    """Returns the teacher's tokenizer, if it has the policy's vocabulary."""
    tokenizer = teacher.tokenizer()
    ours, theirs = policys_tokenizer.get_vocab(), tokenizer.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: item[::-1])
        here, there = (f"id {vocab[token]}" if token in vocab else "no id" for vocab in (ours, theirs))
        raise UserError(_ANOTHER_TOKENIZER.format(f"{token!r} has {here} in the policy's and {there} in the teacher's"))
    if max(ours.values()) >= teacher.architecture.vocab:
        raise UserError(f"The tokenizer of {teacher.name} has more ids than the model's {teacher.architecture.vocab}.")
    return tokenizer


def _probe_text(tokenizer: Any) -> str:
    """Returns the text of every added token, and of ids from all over the vocabulary."""
    spread = range(0, len(tokenizer), max(1, len(tokenizer) // _PROBED_IDS))
    return "\n".join(tokenizer.decode([token]) for token in sorted({*spread, *tokenizer.added_tokens_decoder}))


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
