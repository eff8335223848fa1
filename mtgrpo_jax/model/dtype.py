"""The one rule for the compute type, which the trainer and the vLLM sidecar both follow."""

AMPERE = 8.0  # the compute capability of an A100, the first GPU with bfloat16


def compute_dtype(setting: str, capability: float) -> str:
    """What `model.dtype` means on a GPU of that compute capability. A CPU's is 0."""
    if setting != "auto":
        return setting
    return "bfloat16" if capability >= AMPERE else "float32"
