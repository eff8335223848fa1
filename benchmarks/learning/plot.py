"""Draws the README's plot of benchmarks/learning.json.

python -m benchmarks.learning.plot > docs/learning.svg
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent.with_suffix(".json")
LEFT, TOP, WIDTH, ROW = 260, 50, 380, 20
BEFORE, AFTER = "#999", "#0072b2"


def gain_text(result: dict[str, Any]) -> str:
    """In points, with the interval."""
    gain, low, high = (100 * share for share in (result["gain"], *result["gain_interval"]))
    return f"{gain:+.1f} ({low:+.1f} to {high:+.1f})"


def svg(runs: list[dict[str, Any]]) -> Iterator[str]:
    right, bottom = LEFT + WIDTH + 20, TOP + ROW * len(runs)
    size = f'width="{right + 150}" height="{bottom + 30}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield f'<text x="{LEFT}" y="25">Test success after SFT (grey) and after GRPO (blue)</text>'
    yield f'<text x="{right}" y="25">Gain (95% interval)</text>'
    for percent in range(0, 101, 25):
        x = LEFT + WIDTH * percent // 100
        yield f'<path d="M{x} {TOP - 12}V{bottom - 5}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{bottom + 12}" text-anchor="middle">{percent}%</text>'
    for row, run in enumerate(runs):
        y, (before, after) = TOP + ROW * row, (round(LEFT + WIDTH * run[when]) for when in ("before", "after"))
        yield f'<text x="10" y="{y + 4}">{run["task"]}, {run["advantage"]}, seed {run["seed"]}, {run["dtype"]}</text>'
        yield f'<path d="M{before} {y}H{after}" stroke="{AFTER}" stroke-width="2"/>'
        yield f'<circle cx="{before}" cy="{y}" r="5" fill="{BEFORE}"/>'
        yield f'<circle cx="{after}" cy="{y}" r="4" fill="{AFTER}"/>'
        yield f'<text x="{right}" y="{y + 4}">{gain_text(run)}</text>'
    yield "</svg>"


if __name__ == "__main__":
    print(*svg(json.loads(RESULTS.read_text())), sep="\n")
