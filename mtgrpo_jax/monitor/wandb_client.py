"""W&B: the metrics of each phase against its own step, and a few episodes as text."""

import contextlib
import html
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from mtgrpo_jax.monitor import Monitor, metrics_in
from mtgrpo_jax.monitor.episode_text import transcript
from mtgrpo_jax.system.files import write_text

RUN_FORMAT = 1

_KEPT = {"id": "WANDB_RUN_ID", "name": "WANDB_NAME", "entity": "WANDB_ENTITY"}  # in run.json, for a resume


def can_log_in() -> bool:
    settings = wandb.setup(wandb.Settings(silent=True)).settings  # or `login` asks the server for the user's name
    return settings.mode in ("offline", "dryrun", "disabled") or wandb.login(prompt=False, verify=False)


class Client(Monitor):
    def __init__(self, run: dict[str, Any]) -> None:
        workdir = Path(run["workdir"])
        folder = workdir / "wandb"
        os.environ.update(WANDB_CACHE_DIR=str(folder / "cache"), WANDB_DATA_DIR=str(folder / "cache"))
        # By default W&B also saves the command line, the console, the code, git's state and SageMaker's parameters.
        settings = wandb.Settings(
            x_disable_meta=True,
            x_save_requirements=False,
            console="off",
            save_code=False,
            disable_code=True,
            disable_git=True,
            sagemaker_disable=True,
            use_dot_wandb=False,
            x_stats_pid=run["pid"],
            init_timeout=3600.0,  # lines wait for a network that comes back
        )
        resume: Any = os.environ.get("WANDB_RESUME") or "allow"
        kept = _identity(folder / "run.json", run["resumed"] and resume != "never")
        self._run = wandb.init(
            project=run["project"],
            entity=kept["entity"],
            id=kept["id"],
            name=kept["name"] or workdir.name,
            dir=workdir,
            config=run["config"],
            allow_val_change=True,
            resume=resume,
            settings=settings,
        )
        self._defined: set[str] = set()
        self.address = f"offline, in {folder}" if self._run.offline else self._run.url or "disabled"

    def write(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]]) -> None:
        phase, axis = line["phase"], f"{line['phase']}/step"
        values = {axis: line["step"]} | {f"{phase}/{name}": value for name, value in metrics_in(line).items()}
        if episodes:
            blocks = (f'<pre style="white-space: pre-wrap">{html.escape(transcript(each))}</pre>' for each in episodes)
            page = '<meta charset="utf-8">' + "<hr>".join(blocks)
            values[f"{phase}/transcripts"] = wandb.Html(page, inject=False, data_is_not_path=True)
        for name in values:
            if name not in self._defined:
                self._run.define_metric(name, step_metric=None if name == axis else axis, hidden=name == axis)
                self._defined.add(name)
        self._run.log(values)

    def close(self, failed: bool = False) -> None:
        self._run.finish(exit_code=int(failed))


def _identity(path: Path, resumed: bool) -> dict[str, Any]:
    """Returns the W&B run's id, name and entity: from the variables, else from before a resume, else new ones."""
    kept = {"format": RUN_FORMAT, "id": secrets.token_hex(6), "name": None, "entity": None}
    with contextlib.suppress(OSError, ValueError, TypeError):
        kept |= json.loads(path.read_text()) if resumed else {}
    kept |= {key: os.environ[variable] for key, variable in _KEPT.items() if os.environ.get(variable)}
    write_text(path, json.dumps(kept) + "\n")
    return kept
