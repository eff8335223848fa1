"""Each Triton kernel, and cuDNN's attention, against plain float32 arithmetic.

A check takes a spec on one device, and gives the largest relative error of the kernel's results and gradients. Its
inputs are small, with the model's heads, type and packing.
"""

import functools
from collections.abc import Callable

from mtgrpo_jax.model.checks import cache_attention, delta_net, products, tree_attention
from mtgrpo_jax.model.spec import ModelSpec

CHECKS: dict[str, Callable[..., float]] = {
    "tree": tree_attention.tree_error,
    "cudnn": functools.partial(tree_attention.tree_error, attention="cudnn"),
    "chain": tree_attention.chain_error,
    "delta": delta_net.delta_error,
    "cache": cache_attention.cache_error,
    "product": products.product_error,
}
# For each kernel, the parts that are tuned apart. A trial gives a function to time, and its arguments.
TRIALS: dict[str, dict[str, Callable[[ModelSpec], tuple[Callable, tuple]]]] = {
    "tree": tree_attention.TRIALS,
    "delta": delta_net.TRIALS,
    "cache": cache_attention.TRIALS,
    "product": products.TRIALS,
}


def check_arguments(spec: ModelSpec, kernel: str) -> list[tuple]:
    """The further arguments of each check that this kernel needs. `spec` has the run's own mesh."""
    if kernel != "product":
        return [()]
    from mtgrpo_jax.model.checks.product_cases import product_cases

    return [(case,) for case in product_cases(spec)]
