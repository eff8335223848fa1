"""`top_p` keeps the ids that a sort would keep."""

import jax
import numpy as np
import pytest

from mtgrpo_jax.sampling.embedded.nucleus import nucleus


@pytest.mark.parametrize("scale", [1e-3, 1, 8, 1e4])
@pytest.mark.parametrize("shift", [-50, 0, 30])
def test_the_nucleus_is_that_of_a_sort_in_float64(scale, shift):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(64, 1000)) * scale + shift).astype(np.float32)
    logits[::2] = logits[::2].round()  # ties, and zeros of both signs
    logits[::3, 5:40] = -np.inf
    top_p = np.concatenate([[1e-5, 0.5, 0.9, 0.999], rng.random(60)]).astype(np.float32)
    weights = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    above = np.stack([(row > row[:, None]) @ own / own.sum() for row, own in zip(logits, weights, strict=True)])
    wanted = np.where(above < top_p[:, None], logits, -np.inf)
    np.testing.assert_array_equal(jax.jit(nucleus)(logits, top_p), wanted)


def test_a_row_with_a_top_p_of_one_keeps_even_ids_too_unlikely_to_change_the_sum():
    logits = np.array([[0, -30, -200]] * 2, np.float32)
    assert nucleus(logits, np.array([1, 0.99], np.float32)).tolist() == [[0, -30, -200], [0, -np.inf, -np.inf]]
