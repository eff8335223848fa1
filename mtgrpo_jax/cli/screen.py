"""`mtgrpo screen`: its arguments, and what it prints."""

import argparse
import collections
import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtgrpo_jax.cli.arguments import add_run_arguments, config_of, trained_folder
from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.run import model_names
from mtgrpo_jax.run.screen_log import ScreenLog, TaskScore
from mtgrpo_jax.run.screened_files import ScreenedFiles, copy_source_rows, screening_folder
from mtgrpo_jax.run.screening import play_tasks
from mtgrpo_jax.run.start import open_session
from mtgrpo_jax.run.workdir import locked

logger = logging.getLogger(__name__)

_BAR_WIDTH = 40  # characters
_MOST_BARS = 10
# These make a run read its training tasks, and no others.
_TRAINING_TASKS_ONLY = {"train.steps": 1, "train.epochs": None, "eval.enabled": False, "data.retire_after": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .jsonl file for the tasks")
    parser.add_argument("--model", help=model_names.HELP)
    parser.add_argument("--samples", type=int, metavar="K", help="episodes for each task; default: rollout.group_size")
    parser.add_argument("--debug", action="store_true", help="print errors' tracebacks")


def run(args: argparse.Namespace) -> None:
    output = args.output.expanduser()
    config, model = _config_and_model(args)
    samples, folder = config.rollout.group_size, screening_folder(output, config)
    source_rows = copy_source_rows(config)
    with locked(folder), open_session(config, folder) as session:
        tasks, log = session.data.tasks, ScreenLog(folder, session.provenance, session.pool.schemas)
        files = ScreenedFiles(tasks, source_rows, samples)
        rows = [row for row in range(len(tasks)) if row not in tasks.held_out]
        logger.info("Screening %d tasks with %s, in %d episodes each.", len(rows), model, samples)
        if log.scores:
            logger.info("Going on after the %d that have been played.", len(log.scores))
        try:
            play_tasks(session, rows, log)
        except (KeyboardInterrupt, UserError):
            if log.scores:
                logger.info("%d tasks have been played. The same command goes on from there.", len(log.scores))
            raise

        scores = [log.scores[row] for row in rows if row in log.scores]
        teaching = [score for score in scores if score.can_teach]
        unsolved = list(filter(_is_unsolved, scores))
        files.write(output, teaching)
        files.write(folder / "unsolved.jsonl", unsolved)
        files.write(folder / "all.jsonl", scores)
        mix = files.write_by_source(folder, teaching, config.data.weights) if config.data.mix else []

    lines = [
        *_spread(scores, samples),
        f"{len(teaching):,} of {len(scores):,} tasks can teach, since their rewards differ. They are in {output}.",
        f"{len(unsolved):,} were never solved. They are in {folder / 'unsolved.jsonl'}.",
        _next_step(output, mix) if teaching else _why_none_teaches(scores, unsolved),
    ]
    print(printable("\n".join(lines)))


def _config_and_model(args: argparse.Namespace) -> tuple[Config, str]:
    workdir = trained_folder(args)
    config = config_of(args, workdir)
    samples = config.rollout.group_size if args.samples is None else args.samples
    if samples < 2:
        raise UserError(f"Rewards can differ only between two or more episodes, so --samples cannot be {samples}.")
    model = args.model or model_names.usual_model(config, workdir)
    sft = config.sft
    has_sft = bool(sft.data or sft.steps or sft.epochs) and 0 not in (sft.steps, sft.epochs)
    if has_sft and not args.model and model == model_names.BASE:
        logger.warning("This screens the model before its SFT. To run SFT first, train with --config.train.steps=0")
    return changed(model_names.with_model(config, model), _TRAINING_TASKS_ONLY | {"rollout.group_size": samples}), model


def _is_unsolved(score: TaskScore) -> bool:
    """Without a rule of success, that is a task whose episodes all earned nothing."""
    return score.best_reward <= 0 if score.successes is None else score.successes == 0


def _spread(scores: Sequence[TaskScore], samples: int) -> Iterator[str]:
    """A chart of the tasks that have a rule of success, and one of the others."""
    if successes := [score.successes for score in scores if score.successes is not None]:
        yield from _chart("Solved", _bars_by_successes(successes, samples))
    if rewards := [score.mean_reward for score in scores if score.successes is None]:
        yield from _chart("Mean reward", _bars_by_reward(rewards))


def _bars_by_successes(successes: Sequence[int], samples: int) -> dict[str, int]:
    """Never and always keep bars of their own. With many samples, the counts between them share bars."""
    width = math.ceil((samples - 1) / (_MOST_BARS - 2))
    between = [range(start, min(start + width, samples)) for start in range(1, samples, width)]
    counts, bars = collections.Counter(successes), {}
    for span in [range(1), *between, range(samples, samples + 1)]:
        label = f"{span[0]}" if len(span) == 1 else f"{span[0]}-{span[-1]}"
        bars[f"{label} of {samples}"] = sum(counts[each] for each in span)
    return bars


def _bars_by_reward(rewards: Sequence[float]) -> dict[str, int]:
    low, high = min(0.0, *rewards), max(1.0, *rewards)
    width = (high - low) / _MOST_BARS
    counts = collections.Counter(min(int(round((reward - low) / width, 9)), _MOST_BARS - 1) for reward in rewards)
    return {f"{low + bar * width:.3g} to {low + (bar + 1) * width:.3g}": counts[bar] for bar in range(_MOST_BARS)}


def _chart(title: str, bars: dict[str, int]) -> Iterator[str]:
    width, highest = max(map(len, [title, *bars])), max(bars.values())
    yield f"{title:>{width}}  {'Tasks':>7}"
    for label, count in bars.items():
        yield f"{label:>{width}}  {count:>7,}  {'#' * math.ceil(count * _BAR_WIDTH / highest)}".rstrip()
    yield ""


def _next_step(output: Path, mix: Sequence[str]) -> str:
    if not mix:
        return f"To train on those that can teach: --config.data.train={shlex.quote(str(output))}"
    value = repr(tuple(mix)) if any("," in entry for entry in mix) else ",".join(mix)
    return f"To train on those that can teach, with the mix's weights: --config.data.mix={shlex.quote(value)}"


def _why_none_teaches(scores: Sequence[TaskScore], unsolved: Sequence[TaskScore]) -> str:
    if 2 * len(unsolved) > len(scores):
        return (
            "This model has nothing to learn from here. Give it easier tasks, rewards for partial work, or SFT first."
        )
    return "This model has nothing to learn from here. Give it harder tasks, or rewards that tell its episodes apart."
