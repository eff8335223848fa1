"""The files of a teacher that the trainer holds. Nothing here loads JAX."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from mtgrpo_jax.config import Config, ModelConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.source import ModelSource


@dataclasses.dataclass(frozen=True)
class TeacherSource:
    base: ModelSource
    adapter: Path | None = None
    # The adapter's rank, alpha and targets. LoRA without targets is how a spec says that all weights are frozen.
    lora: tuple[int, float, tuple[str, ...]] = (1, 1.0, ())

    def settings(self, config: Config) -> ModelConfig:
        """It computes in the policy's type and with the policy's kernels."""
        rank, alpha, targets = self.lora
        return dataclasses.replace(
            config.model, lora_rank=rank, lora_alpha=alpha, lora_targets=targets, quantise=config.teacher.quantise
        )


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """Code that reads a model names the policy's settings in its errors. This names the teacher's."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("model.name", "teacher.name").replace("model.quantise", "teacher.quantise")
        raise UserError(text if text.startswith("teacher.") else f"teacher.name: {text}") from error
