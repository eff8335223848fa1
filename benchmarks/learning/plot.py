"""Draws the docs' two plots from benchmarks/learning.json.

python -m benchmarks.learning.plot
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.learning.results import Arm, gain_text, read_results

DOCS = Path(__file__).resolve().parents[2] / "docs"
GREY, BLUE = "#999", "#0072b2"
COLOURS = {"outcome": "#d55e00", "grpo": "#009e73", "turn": BLUE}
PERCENTS = range(0, 101, 25)

Results = dict[Arm, dict[str, Any]]


def plots(results: Results) -> dict[str, str]:
    """The text of each file."""
    by_token = {arm: entry for arm, entry in results.items() if arm.denominator == "token"}
    gains = [entry for arm, entry in by_token.items() if arm.task != "credit" and len(entry["seeds"]) > 1]
    arms = {arm.advantage: entry["training"] for arm, entry in by_token.items() if arm.task == "credit"}
    return {
        "learning.svg": _svg(720, 80 + 40 * len(gains), _gains(gains)),
        "credit.svg": _svg(720, 300, _credit(arms)),
    }


def _svg(width: int, height: int, shapes: Iterator[str]) -> str:
    size = f'width="{width}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _gains(entries: list[dict[str, Any]]) -> Iterator[str]:
    left, top, width, row_height = 170, 50, 380, 20
    rows = [(entry, decoding) for entry in entries for decoding in ("sampled", "greedy") if decoding in entry]
    right, bottom = left + width + 20, top + row_height * len(rows)
    yield f'<text x="{left}" y="25">Test success after SFT (grey) and after GRPO (blue)</text>'
    yield f'<text x="{right}" y="25">Gain (95% interval)</text>'
    for percent in PERCENTS:
        x = left + width * percent // 100
        yield f'<path d="M{x} {top - 12}V{bottom - 5}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{bottom + 12}" text-anchor="middle">{percent}%</text>'
    for row, (entry, decoding) in enumerate(rows):
        score, y = entry[decoding], top + row_height * row
        before, after = (round(left + width * score[when]) for when in ("before", "after"))
        yield f'<text x="10" y="{y + 4}">{entry["task"]}, {decoding}, {len(entry["seeds"])} seeds</text>'
        yield f'<path d="M{before} {y}H{after}" stroke="{BLUE}" stroke-width="2"/>'
        yield f'<circle cx="{before}" cy="{y}" r="5" fill="{GREY}"/>'
        yield f'<circle cx="{after}" cy="{y}" r="4" fill="{BLUE}"/>'
        yield f'<text x="{right}" y="{y + 4}">{gain_text(score)}</text>'


def _credit(arms: dict[str, dict[str, list[float]]]) -> Iterator[str]:
    yield from _curves(arms, "success", "Episodes that succeed", left=50)
    yield from _curves(arms, "calls", "Episodes that search", left=410)
    for number, (advantage, colour) in enumerate(COLOURS.items()):
        x = 230 + 100 * number
        yield f'<path d="M{x} 281h20" stroke="{colour}" stroke-width="2"/><text x="{x + 25}" y="285">{advantage}</text>'


def _curves(arms: dict[str, dict[str, list[float]]], name: str, title: str, *, left: int) -> Iterator[str]:
    top, width, height = 40, 290, 190
    last = max(curves["step"][-1] for curves in arms.values())

    def point(step: float, rate: float) -> tuple[int, int]:
        return round(left + width * step / last), round(top + height * (1 - rate))

    yield f'<text x="{left}" y="22">{title}</text>'
    yield f'<text x="{left + width // 2}" y="265" text-anchor="middle">GRPO step</text>'
    for percent in PERCENTS:
        x, y = point(0, percent / 100)
        yield f'<path d="M{x} {y}h{width}" stroke="#ddd"/><text x="{x - 40}" y="{y + 4}">{percent}%</text>'
    for step in (0, last // 2, last):
        x, y = point(step, 0)
        yield f'<text x="{x}" y="{y + 18}" text-anchor="middle">{step}</text>'
    for advantage, curves in arms.items():
        points = " ".join(f"{x},{y}" for x, y in map(point, curves["step"], curves[name]))
        yield f'<polyline points="{points}" fill="none" stroke="{COLOURS[advantage]}" stroke-width="2"/>'


if __name__ == "__main__":
    for name, text in plots(read_results()).items():
        (DOCS / name).write_text(text)
