"""Finds the files of the teacher that `teacher.name` names. Nothing here loads JAX."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from mtgrpo_jax.config import Config, ModelConfig, changed
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.adapter_files import read_adapter
from mtgrpo_jax.model.files.locate import ModelNotFound, locate
from mtgrpo_jax.model.files.source import ModelSource, model_source


@dataclasses.dataclass(frozen=True)
class TeacherSource:
    base: ModelSource
    adapter: Path | None = None

    def settings(self, config: Config) -> ModelConfig:
        """Returns its model settings. It computes in the policy's type and with the policy's kernels."""
        # LoRA without targets is how a spec says that all weights are frozen.
        rank, alpha, targets = read_adapter(self.adapter) if self.adapter else (1, 1.0, [])
        lora = dataclasses.replace(config.model, lora_rank=rank, lora_alpha=alpha, lora_targets=tuple(targets))
        return dataclasses.replace(lora, quantise=config.teacher.quantise)


def find_teacher(config: Config, scratch: Path) -> TeacherSource | None:
    """Returns None without `teacher.name` or without GRPO steps. A random model is written into `scratch`."""
    if not (config.teacher.name and config.train.runs):
        return None

    def source_of(name: str) -> ModelSource:
        source = model_source(changed(config, {"model.name": name, "model.yarn_factor": 1.0}), scratch / "teacher")
        is_too_short = source.positions < config.rollout.max_episode_tokens
        return source.stretched(config.model.yarn_factor) if is_too_short else source

    found = locate(config.teacher.name)
    with about_the_teacher():
        if found.kind in ("checkpoint", "work folder"):
            raise UserError(f"{config.teacher.name} is a {found.kind}. Give the export/ folder of that run.")
        if found.adapter is None or found.kind == "export":
            return TeacherSource(source_of(found.name))
        read_adapter(found.adapter)  # refuses one that is more than plain LoRA
        base_name = found.name if found.kind == "model" else found.adapter_base or config.model.name
        try:
            return TeacherSource(source_of(base_name), found.adapter)
        except ModelNotFound as error:
            needs = f"The adapter {found.adapter} needs its base_model_name_or_path"
            raise UserError(f"{needs}, but {error.problem}") from error


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """Puts `teacher.name` before the errors of the code that reads a model, which is shared with the policy."""
    try:
        yield
    except UserError as error:
        problem = error.problem if isinstance(error, ModelNotFound) else error
        raise UserError(f"teacher.name: {problem}") from error
