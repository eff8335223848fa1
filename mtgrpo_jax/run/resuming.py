"""Whether a command may go on in a work folder that has a checkpoint."""

from pathlib import Path

from mtgrpo_jax.run.inputs import Inputs
from mtgrpo_jax.run.progress import Progress, check_resumable, identity


def check_resume(saved: Progress, inputs: Inputs, workdir: Path) -> None:
    check_resumable(saved, identity(inputs), inputs.sft_steps)
