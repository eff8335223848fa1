"""`mtgrpo tasks FILE`: shows what was understood."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator

from mtgrpo_jax.config import DataConfig, resolve, spec_of
from mtgrpo_jax.config.recipes import parse_overrides
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tasks.choices import unseen_choices
from mtgrpo_jax.tasks.loading import open_conversations, open_tasks
from mtgrpo_jax.tasks.mix import Mix
from mtgrpo_jax.tasks.sources import by_name, source_names

logger = logging.getLogger(__name__)

_COLUMNS = ("prompt_column", "answer_column", "id_column")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", help="A file, folder, pattern or hub data set; [:N] takes its first N rows.")
    what.add_argument(
        "--mix", "--config.data.mix", metavar="SOURCE=NUMBER,...", help="Show an epoch of this data.mix, unshuffled."
    )
    for name in _COLUMNS:
        flags = f"--{name.replace('_', '-')}", f"--config.data.{name}"
        parser.add_argument(*flags, default="", metavar="NAME", help=spec_of(f"data.{name}").metadata["help"])
    parser.add_argument(
        "--hidden-columns", "--config.data.hidden_columns", default="", metavar="NAME,...",
        help=spec_of("data.hidden_columns").metadata["help"],
    )  # fmt: skip
    parser.add_argument("--sft", action="store_true", help="Show the conversations that sft.data would read instead.")


def run(args: argparse.Namespace) -> None:
    hidden = tuple(filter(None, args.hidden_columns.split(",")))
    columns = DataConfig(**{name: getattr(args, name) for name in _COLUMNS}, hidden_columns=hidden)
    if args.mix is not None and args.sft:
        raise UserError("--mix is for tasks, and --sft for the conversations of one source. Keep one of them.")
    read = open_conversations if args.sft else open_tasks
    items = read(args.file, columns) if args.mix is None else _epoch(args.mix, columns)
    has_warned = False
    for item in items:
        # A run refuses this, unless its environment or agent shows the choices, which is not known here.
        if isinstance(item, Task) and (problem := unseen_choices(item.extra, item.messages, item.answers, hidden)):
            if not has_warned:
                logger.warning("A run may refuse task %s: %s", item.id, problem)
            has_warned = True
        # Only a mix names sources, so that the same tasks in two files give the same lines.
        left_out = ("used_columns",) if args.mix else ("used_columns", "source")
        fields = {name: value for name, value in vars(item).items() if name not in left_out}
        line = json.dumps(fields, ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def _epoch(text: str, columns: DataConfig) -> Iterator[Task]:
    if not (weights := resolve(parse_overrides([f"--config.data.mix={text}"])).data.weights):
        raise UserError("--mix names no source.")
    sources = by_name("data.mix", weights, source_names(weights))
    mix = Mix({name: open_tasks(source, columns, name=name) for name, source in sources.items()}, [*weights.values()])
    return (mix[mix.row(position, 0, shuffle=False)] for position in range(len(mix)))
