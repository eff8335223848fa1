"""Draws the quickstart's curve from the work folders of quickstart runs.

python -m benchmarks.quickstart_curve RUN [RUN ...] > docs/quickstart.svg
"""

import json
import sys
from pathlib import Path

LEFT, TOP, WIDTH, HEIGHT = 50, 40, 560, 200
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def main(workdirs: list[Path]) -> None:
    runs = [[json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()] for path in workdirs]
    last = max(line["step"] for run in runs for line in run if line["phase"] == "grpo")

    def place(step: float, rate: float) -> tuple[int, int]:
        return round(LEFT + WIDTH * step / last), round(TOP + HEIGHT * (1 - rate))

    print('<svg xmlns="http://www.w3.org/2000/svg" width="640" height="290" font-family="sans-serif" font-size="12">')
    print('<rect width="640" height="290" fill="white"/>')
    print(f'<text x="{LEFT}" y="22">Success, a colour for each seed. Lines: training batches. Dots: held out.</text>')
    print('<text x="330" y="280" text-anchor="middle">GRPO step</text>')
    for percent in range(0, 101, 25):
        x, y = place(0, percent / 100)
        print(f'<path d="M{x} {y}h{WIDTH}" stroke="#ddd"/><text x="{x - 40}" y="{y + 4}">{percent}%</text>')
    for step in range(0, last + 1, 5):
        x, y = place(step, 0)
        print(f'<text x="{x}" y="{y + 20}" text-anchor="middle">{step}</text>')
    for run, colour in zip(runs, COLOURS, strict=False):
        trained, held_out = (
            [place(line["step"], line["success_rate"]) for line in run if line["phase"] == phase]
            for phase in ("grpo", "eval")
        )
        points = " ".join(f"{x},{y}" for x, y in trained)
        print(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-opacity="0.5" stroke-width="1.5"/>')
        print("".join(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>' for x, y in held_out))
    print("</svg>")


if __name__ == "__main__":
    main([Path(path) for path in sys.argv[1:]])
