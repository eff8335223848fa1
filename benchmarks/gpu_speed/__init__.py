"""`make bench-gpu`: how fast are the update, decoding and attention on one GPU, and how fast are others?

The weights are random, at real models' sizes, so it needs no download.
"""

from collections.abc import Iterator
from typing import Any

# What a measurement has found so far. Each item adds to the earlier ones, so one that is cut short keeps them.
Findings = Iterator[dict[str, Any]]
