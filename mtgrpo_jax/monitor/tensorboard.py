"""TensorBoard's event file: each line of the metrics as scalars, and a few episodes as text."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from mtgrpo_jax.monitor import Monitor, metrics_in
from mtgrpo_jax.monitor.episode_text import transcript
from mtgrpo_jax.system.files import writing_to

SHOWN_EPISODES = 2
_SHOWN_END = 20_000  # characters from each end of an episode; TensorBoard takes a record's checksum in Python


class EventFile(Monitor):
    """A new event file that replaces earlier ones. A resumed run writes its history again, so no step shows twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.mtgrpo"):
            old.unlink()
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.mtgrpo").open("wb", buffering=0))
        with writing_to(self._folder):
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]]) -> None:
        prefix = "" if line["phase"] == "grpo" else f"{line['phase']}/"
        values = [{"tag": prefix + name, "simple_value": value} for name, value in metrics_in(line).items()]
        values += [_text(f"{prefix}episode/{n}", transcript(each)) for n, each in enumerate(episodes[:SHOWN_EPISODES])]
        event = Event(wall_time=line["timestamp"], step=line["step"], summary={"value": values})
        with writing_to(self._folder):
            self._records.write(event.SerializeToString())

    def close(self, failed: bool = False) -> None:
        self._records.close()


def _text(tag: str, text: str) -> dict[str, Any]:
    if (left_out := len(text) - 2 * _SHOWN_END) > 0:
        text = f"{text[:_SHOWN_END]}\n[{left_out:,} characters are left out]\n{text[-_SHOWN_END:]}"
    # TensorBoard renders Markdown. Nothing can close an indented block, so the text stays text.
    block = ("    " + "\n    ".join(text.splitlines())).encode(errors="replace")
    tensor = {"dtype": "DT_STRING", "string_val": [block]}
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
