"""The rates that are assumed for an H100, and the work that they are applied to."""

from typing import Any, NamedTuple

PRODUCT_FLOPS = {"bf16": 680e12, "tf32": 330e12, "f32": 40e12}  # a second
TREE_KERNEL_FLOPS = 400e12
MEMORY_BYTES, L2_BYTES = 2.8e12, 5.5e12  # a second
LAUNCH_SECONDS = 2e-6


class Workload(NamedTuple):
    """What a program's text does not say, since it depends on the data."""

    visible_pairs: float = 0  # of a query and a key, in a tree
    head_chunks: int = 0  # turns of the loop over a tree's sampled tokens
    spans: Any = None  # the sampler's plan of what the decoded rows read


class Work(NamedTuple):
    """Of one launch."""

    kind: str
    flops: float
    bytes: float
    compute_seconds: float
