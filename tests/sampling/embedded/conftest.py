import pytest

from mtgrpo_jax.sampling.embedded import bursts


@pytest.fixture(scope="module")
def few_shapes():
    """Small arguments of few sizes, so that the tests of bursts share their compiled programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bursts, "PREFILL_TOKENS", 200)  # less than a prompt
        patch.setattr(bursts, "_PREFILL_RUNS", 8)
        patch.setattr(bursts, "_NARROWEST", 512)
        yield
