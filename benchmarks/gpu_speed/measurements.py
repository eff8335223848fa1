"""Every measurement, the most telling first, as the deadline cuts the list from its end."""

from typing import Any, NamedTuple


class Measurement(NamedTuple):
    function: str  # as module:name, since only the worker may import JAX. It takes `small`, and gives `Findings`
    arguments: tuple[Any, ...] = ()
    # JAX takes its share of the card when it starts, and PyTorch gets the rest. With under half of 80 GB the 4B
    # recomputes its layers, so it is also timed alone, with the share and the settings of a real run.
    jax_share: float = 0.75


_UPDATE, _DECODING, _ATTENTION = (
    f"benchmarks.gpu_speed.{name}:measure" for name in ("update", "decoding", "attention")
)

MEASUREMENTS = {
    "machine": Measurement("benchmarks.gpu_speed.card:describe", (), 0.25),
    "agent_0.6b": Measurement(_UPDATE, ("0.6b", "agent"), 0.25),
    "row_0.6b": Measurement(_UPDATE, ("0.6b", "row"), 0.25),
    "row_4b": Measurement(_UPDATE, ("4b", "row"), 0.45),
    "row_alone_4b": Measurement(_UPDATE, ("4b", "row", False)),
    "agent_alone_4b": Measurement(_UPDATE, ("4b", "agent", False)),
    "decoding_64": Measurement(_DECODING, (64,)),
    "attention_triton": Measurement(_ATTENTION, ("triton",)),
    "attention_cudnn": Measurement(_ATTENTION, ("cudnn",)),
    "attention_blockwise": Measurement(_ATTENTION, ("blockwise",)),
    "decoding_256": Measurement(_DECODING, (256,)),
    "agent_4b": Measurement(_UPDATE, ("4b", "agent"), 0.45),
    "vllm": Measurement("benchmarks.gpu_speed.vllm_side:measure", (64, 256), 0.05),
}


def default_names(small: bool) -> list[str]:
    """With --small one tiny model stands for both sizes, so the 4B's measurements would only repeat the others."""
    return [name for name in MEASUREMENTS if not (small and name.endswith("_4b"))]
