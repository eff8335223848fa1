"""Times several trainers' forms of one update by turns, so that a slow minute of the machine meets them all."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

Update = Callable[[], float]  # takes one, waits for the device, and gives the gradient's norm


def warm_up(update: Update) -> dict[str, float]:
    """The first update, which compiles. Only now do all sides have the same weights, and so the same gradient."""
    start, norm = time.perf_counter(), update()
    return {"warm_up_s": time.perf_counter() - start, "first_grad_norm": norm}


def by_turns(updates: dict[str, Update], rounds: int, seconds: float = math.inf) -> dict[str, dict[str, Any]]:
    """Each side's median and its single times. No round begins after `seconds`."""
    times, end = {name: list[float]() for name in updates}, time.perf_counter() + seconds
    for _ in range(rounds):
        for name, update in updates.items():
            start = time.perf_counter()
            update()
            times[name].append(time.perf_counter() - start)
        if time.perf_counter() > end:
            break
    return {name: {"update_s": statistics.median(each), "updates_s": each} for name, each in times.items()}
