"""Finds the teacher that the settings name, and checks it before any weights load. Nothing here loads JAX."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.adapter_files import read_adapter
from mtgrpo_jax.model.files.teacher_source import TeacherSource, about_the_teacher
from mtgrpo_jax.run.inputs import model_source
from mtgrpo_jax.run.model_names import holds_model
from mtgrpo_jax.system.concurrency import BackgroundLoop
from mtgrpo_jax.system.files import read_json

_PROBED_IDS = 4096


def find_teacher(config: Config, scratch: Path) -> TeacherSource | None:
    """That of `teacher.name`, unless the run takes no GRPO steps. A random model is written into `scratch`."""
    if not (config.teacher.name and config.train.runs):
        return None
    name, folder = config.teacher.name, Path(config.teacher.name).expanduser()
    with about_the_teacher():
        is_whole = holds_model(folder)
        if (folder / "manifest").is_dir() or ((folder / "metrics.jsonl").is_file() and not is_whole):
            raise UserError(f"{name} is a checkpoint or a work folder. Give the export/ folder of that run.")
        places = [folder] if is_whole else [folder, folder / "adapter"]  # a whole export has its adapter/ merged in
        adapter = next((place for place in places if (place / "adapter_config.json").is_file()), None)
        if adapter is None:
            return TeacherSource(model_source(changed(config, {"model.name": name}), scratch / "teacher"))
        rank, alpha, targets = read_adapter(adapter)
        if not is_whole:
            name = read_json(adapter / "adapter_config.json").get("base_model_name_or_path") or config.model.name
        try:
            base = model_source(changed(config, {"model.name": name}), scratch / "teacher")
        except UserError as error:
            cause = str(error).removeprefix("model.name: ")
            raise UserError(f"The adapter {adapter} needs its base_model_name_or_path, but {cause}") from error
        return TeacherSource(base, adapter, (rank, alpha, tuple(targets)))


def held_teachers_end_ids(config: Config) -> list[int]:
    """The ids at which the model of `teacher.name` stops."""
    with tempfile.TemporaryDirectory() as scratch:
        teacher = find_teacher(config, Path(scratch))
        assert teacher is not None
        with about_the_teacher():
            eos = teacher.base.tokenizer().eos_token_id
            return [*teacher.base.stop_ids, *([] if eos is None else [eos])]


def check_teacher(config: Config, tokenizer: Any) -> None:
    """Refuses a teacher whose tokenizer is not the policy's `tokenizer`, and a server that cannot teach."""
    if not (config.teacher.is_set and config.train.runs):
        return
    text = _probe(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        teacher = find_teacher(config, Path(scratch))
        ids = _check_files(teacher, tokenizer, text) if teacher else _check_server(config, tokenizer, text)
    if ids != _encode(tokenizer, text):
        raise _another_tokenizer("teacher.name" if teacher else "teacher.url", "it gives other ids for the same text")


def _check_files(teacher: TeacherSource, tokenizer: Any, text: str) -> list[int]:
    with about_the_teacher():
        own = teacher.base.tokenizer()
    ours, theirs = tokenizer.get_vocab(), own.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: item[::-1])
        here, there = (f"id {vocab[token]}" if token in vocab else "no id" for vocab in (ours, theirs))
        raise _another_tokenizer("teacher.name", f"{token!r} has {here} in the policy's and {there} in the teacher's")
    if max(ours.values()) >= (vocab := teacher.base.architecture.vocab):
        raise UserError(f"teacher.name: The tokenizer of {teacher.base.name} has more ids than the model's {vocab}.")
    return _encode(own, text)


def _check_server(config: Config, tokenizer: Any, text: str) -> list[int]:
    from mtgrpo_jax.sampling.vllm.teacher import ServedTeacher

    with contextlib.closing(BackgroundLoop()) as loop:  # the caller's thread may be running a loop of its own
        return loop.submit(ServedTeacher(config).check(text, len(tokenizer))).result()


def _probe(tokenizer: Any) -> str:
    """The text of every added token, and of ids from all over the vocabulary."""
    spread = range(0, len(tokenizer), max(1, len(tokenizer) // _PROBED_IDS))
    return "\n".join(tokenizer.decode([token]) for token in sorted({*spread, *tokenizer.added_tokens_decoder}))


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _another_tokenizer(setting: str, evidence: str) -> UserError:
    return UserError(
        f"{setting}: The teacher's tokenizer differs from the policy's: {evidence}. "
        "A teacher scores the policy's own ids, so choose one with the same tokenizer."
    )
