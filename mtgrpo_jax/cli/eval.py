"""`mtgrpo eval`: its arguments and its table."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtgrpo_jax.cli.arguments import add_mirror_argument, add_run_arguments, config_of, trained_folder
from mtgrpo_jax.errors import printable
from mtgrpo_jax.run import model_names
from mtgrpo_jax.system.files import new_folder

_ROWS = {  # a name that ends in / or @ stands for all that start with it
    "success_rate": "{:.1%}",
    "success_interval": "{0[0]:.1%} to {0[1]:.1%}",
    "gain": "{:+.1%}",
    "gain_interval": "{0[0]:+.1%} to {0[1]:+.1%}",
    "gain_in": "{}",
    "pass@": "{:.1%}",
    "reward/mean": "{:.3f}",
    "rewards/": "{:.3f}",
    "turn_rewards/": "{:.3f}",
    "turns/mean": "{:.2f}",
    "tools/error_share": "{:.1%}",
    "end/": "{:.1%}",
    "tasks": "{}",
    "held_out_tasks": "{}",
    "episodes": "{}",
    "unscored": "{}",
    "errors": "{}",
    "unplayed": "{}",
}
_SOURCE_ROWS = {name: _ROWS[name] for name in ("success_rate", "success_interval", "gain", "gain_interval")}
_REWARD_GAIN_ROWS = {"gain": "{:+.3f}", "gain_interval": "{0[0]:+.3f} to {0[1]:+.3f}"}
_SOURCE_ROWS |= {"reward": _ROWS["reward/mean"], "episodes": _ROWS["episodes"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_mirror_argument(parser)
    parser.add_argument("--model", action="append", help=f"{model_names.HELP}. Repeat it to compare with the first.")
    parser.add_argument("--samples", type=int, metavar="K", help="episodes for each task; default: 4, or 1 if greedy")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: evaluations/N in the work folder")
    parser.add_argument("--json", action="store_true", help="print summary.json instead of a table")
    parser.add_argument("--debug", action="store_true", help="print an episode, and errors' tracebacks")


def run(args: argparse.Namespace) -> None:
    from mtgrpo_jax.run.evaluation import evaluate_models, usual_samples

    workdir = trained_folder(args)
    if args.mirror is not None:
        from mtgrpo_jax.run.mirror.fetching import fetch_models

        fetch_models(args.mirror, workdir, args.model or [str(workdir)])
    config = config_of(args, workdir)
    samples, names = usual_samples(config, args.samples), args.model or [model_names.usual_model(config, workdir)]
    folder = new_folder(workdir / "evaluations", args.output)
    summary = evaluate_models(config, names, folder, samples)
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        print(printable("\n".join([*_table(summary["models"]), "", f"Intervals are at 95%. It is all in {folder}."])))


def _table(results: list[dict[str, Any]]) -> Iterator[str]:
    names = dict.fromkeys(name for result in results for name in result)
    rows = [["", *(result["model"] for result in results)]]
    sources = dict.fromkeys(name.rpartition("/")[0] for name in names if name.startswith("sources/"))
    forms = _ROWS | {f"{source}/{name}": form for source in sources for name, form in _SOURCE_ROWS.items()}
    for prefix in ["", *(f"{source}/" for source in sources)]:
        if any(result.get(f"{prefix}gain_in") == "reward/mean" for result in results):
            forms |= {prefix + name: form for name, form in _REWARD_GAIN_ROWS.items()}
    for start, form in forms.items():
        for name in names:
            values = [result.get(name) for result in results]
            is_row = name.startswith(start) if start.endswith(("/", "@")) else name == start
            if is_row and (start != "end/" or any(values)):
                rows.append([name, *("" if value is None else form.format(value) for value in values)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
