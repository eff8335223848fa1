"""What a run reports as it goes: metrics, the console, TensorBoard, W&B and Weave."""

import math
from collections.abc import Sequence
from typing import Any, Protocol


class Monitor(Protocol):
    """Shows a run somewhere. One that uses the network gets a row in `trackers.TRACKERS` and a process of its own."""

    def write(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]]) -> None:
        """`line` has `step`, `phase`, `timestamp` and the metrics. The episodes are plain data, with secrets masked."""

    def close(self, failed: bool = False) -> None:
        """A tracker is told whether an error or a signal ended the run."""


def metrics_in(line: dict[str, Any]) -> dict[str, float]:
    """Returns the line's finite metrics. `metrics.jsonl` has None in place of the others."""
    names = (name for name in line if name not in ("step", "phase", "timestamp"))
    return {name: line[name] for name in names if line[name] is not None and math.isfinite(line[name])}
