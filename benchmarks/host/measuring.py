"""What every part shares: the size at which it runs, and how it counts time and memory."""

import contextlib
import dataclasses
import gc
import os
import pkgutil
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

Figures = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Size:
    """One step of a run. `tokens` are those of an episode with 20 tools, prompt included."""

    episodes: int
    turns: int
    tokens: int
    group_size: int = 8


SIZES = {"small": Size(episodes=16, turns=4, tokens=4_000), "real": Size(episodes=512, turns=30, tokens=30_000)}


def run_part(function: str, size: Size, checkout: str) -> Figures:
    """Calls `module:function`. This process and its children take the package from `checkout`."""
    gc.set_threshold(50_000)  # as the commands do
    sys.path.insert(0, checkout)
    os.environ["PYTHONPATH"] = os.pathsep.join([checkout, str(Path(__file__).resolve().parents[2])])
    return pkgutil.resolve_name(function)(size)


@contextlib.contextmanager
def cpu_seconds(figures: Figures, name: str) -> Iterator[None]:
    """Notes the block's CPU time under `name`: that of all threads of this process, and of no child."""
    start = time.process_time()
    yield
    figures[name] = time.process_time() - start


def peak_gb() -> float:
    """The most memory that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
