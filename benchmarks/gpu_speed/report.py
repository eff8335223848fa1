"""A measurement's findings in a few lines. The results file has all of them."""

from collections.abc import Iterator
from typing import Any

_KERNELS_SHOWN = 6
_SETUP = ("attention", "lora", "budget", "computed_tokens", "recompute", "keep_attention", "recomputed_layers")


def lines(name: str, result: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: {result['status']} ({result['seconds']:.0f} s)"
    yield from (f"  {line}" for line in _details(result))


def _details(result: dict[str, Any]) -> Iterator[str]:
    if "card" in result:
        yield f"{result['card']}; " + ", ".join(f"{name} {version}" for name, version in result["libraries"].items())
    if "sides" in result:
        yield from _update(result)
    for batch in [result] if "rows" in result else result.get("batches", []):
        yield (
            f"{batch['rows']} rows: {batch['tokens_per_s']:,.0f} tokens/s, {1e3 * batch['step_s']:.2f} ms a step; "
            f"prefill of {batch['distinct_prompt_tokens']:,} distinct tokens {1e3 * batch['prefill_s']:.0f} ms; "
            f"first round {batch['warm_up_s']:.0f} s"
        )
    if "cache_kernel" in result:
        yield f"cache_kernel: {result['cache_kernel']}; product_kernel: {result['product_kernel']}"
    if "share_of_bandwidth" in result:
        yield (
            f"{result['share_of_bandwidth']:.0%} of the measured {result['bandwidth_gb_per_s']:,.0f} GB/s, or "
            f"{result['share_of_bandwidth_by_row']:.0%} if each row reads the shared prompt for itself"
        )
    for name in ("agent", "row"):
        if layer := result.get(name):
            yield f"{result['ran']}, {name}: {1e3 * layer['layer_s']:.2f} ms for a layer, on {layer['nodes']:,} nodes"
    if "kernels" in result:
        yield f"kernels: {result['kernels_s']:.3g} s" if result["kernels"] else "The profiler saw no kernel."
        for kernel in result["kernels"][:_KERNELS_SHOWN]:
            yield f"{kernel['share']:5.0%} {kernel['name'][:70]} ({kernel['calls']} calls)"
    yield from result.get("notes", [])
    yield from (f"ERROR: {error}" for error in result.get("errors", []))
    if "why" in result:
        yield result["why"]


def _update(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['tokens']:,} tokens, {result['distinct_tokens']:,} distinct, in {result['dtype']}"
    for name, side in result["sides"].items():
        speed = "not timed"
        if "update_s" in side:
            speed = f"{side['update_s']:.3g} s, {side['tokens_per_s']:,.0f} tokens/s"
        if speedup := result.get("speedup_over", {}).get(name):
            speed += f", we are {speedup:.2f} times as fast"
        yield f"{name}: {speed}; first update {side['warm_up_s']:.0f} s, gradient norm {side['first_grad_norm']:.4g}"
        yield "  " + "; ".join(f"{key}: {side[key]}" for key in _SETUP if key in side)
