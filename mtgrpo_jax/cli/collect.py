"""`mtgrpo collect`: the episodes that training would sample, from a model that stays as it is."""

import argparse
import logging
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_run_arguments, config_of, trained_folder
from mtgrpo_jax.config import DataConfig, changed
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.monitor.console import steps_with_bar
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker, as_line
from mtgrpo_jax.run import model_names
from mtgrpo_jax.run.start import open_session
from mtgrpo_jax.system.files import new_folder, writing_to

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--model", help=model_names.HELP)
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: collected/N in the work folder")
    parser.add_argument("--debug", action="store_true", help="print errors' tracebacks")


def run(args: argparse.Namespace) -> None:
    workdir = trained_folder(args)
    config = config_of(args, workdir)
    if not config.train.runs:
        raise UserError(
            "collect samples what the GRPO steps would, and there are none. Set train.steps or train.epochs."
        )
    name = args.model or model_names.usual_model(config, workdir)
    every_task = {"algo.replace_rounds": 0, "data.retire_after": 0, "data.revisit": DataConfig.revisit}
    config = changed(model_names.with_model(config, name), every_task | {"eval.enabled": False})
    folder = new_folder(workdir / "collected", args.output)
    written = {folder / "episodes.jsonl": 0, folder / "successful.jsonl": 0}
    with open_session(config, folder) as session:
        session.scorer.require_success(session.data.tasks, "mtgrpo collect")
        write_config(folder, config, session.pool.mask)
        masker = EpisodeMasker(session.pool.mask, session.tokenizer)
        logger.info("Collecting from %s into %s.", name, folder)
        total = session.data.steps
        for batch in session.batches(steps_with_bar("Collect", 0, total), total):
            episodes = [episode for group in batch.groups for episode in group]
            successful = [episode for episode in episodes if episode.success and not episode.cut_off]
            for path, chosen in zip(written, (episodes, successful), strict=True):
                with writing_to(path), path.open("ab") as file:  # a stop keeps the steps before it
                    file.writelines(as_line(masker.record(episode)) for episode in chosen)
                written[path] += len(chosen)
    for path, count in written.items():
        print(f"{count} in {path}")
