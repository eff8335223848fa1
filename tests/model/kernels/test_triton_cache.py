"""The sampler's attention kernel, in the interpreter and with a card's tilings, against NumPy and the plain form."""

import dataclasses

import jax
import numpy as np
import pytest
from spans_cases import attention_spec, random_paths

from mtgrpo_jax.model import spans
from mtgrpo_jax.model.cache_attention import PLAIN_BLOCK, cache_reader
from mtgrpo_jax.model.checks import cache_attention as check
from mtgrpo_jax.model.checks import comparison, products
from mtgrpo_jax.model.kernels import cache_attention as kernel
from mtgrpo_jax.model.sharding import Layout
from mtgrpo_jax.model.spans import NO_WINDOW


def attention(q, keys_values, sinks):
    """Of one token, in float64."""
    k, v = np.split(np.repeat(keys_values.astype(float), len(q) // keys_values.shape[1], axis=1), 2, axis=-1)
    weights = np.exp(np.einsum("hd,khd->hk", q, k) / np.sqrt(q.shape[-1]))
    return np.einsum("hk,khd->hd", weights, v) / (weights.sum(1) + (0 if sinks is None else np.exp(sinks)))[:, None]


@pytest.mark.parametrize(
    ("seed", "prefill", "heads", "kv_heads", "windows", "has_sinks", "dtype", "variant"),
    [
        (0, False, 4, 1, (), False, "float32", 0),
        (1, False, 6, 2, (NO_WINDOW, 50), True, "float16", 0),  # the interpreter has no bfloat16
        (7, False, 7, 1, (20, NO_WINDOW), True, "float32", 0),
        (3, False, 8, 1, (), False, "float16", 2),
        (4, True, 6, 2, (NO_WINDOW, 7), True, "float32", 0),
        (5, True, 4, 1, (), False, "float16", 1),
    ],
)
def test_new_tokens_read_their_own_paths_of_the_cache(
    monkeypatch, seed, prefill, heads, kv_heads, windows, has_sinks, dtype, variant
):
    monkeypatch.setattr(Layout, "capability", 90)
    monkeypatch.setattr(spans, "_PROGRAMS", 8)  # so that programs take several spans
    rng = np.random.default_rng(seed)
    spec = dataclasses.replace(attention_spec(heads, kv_heads, 24, windows, variant), dtype=np.dtype(dtype))
    paths = sorted(random_paths(rng, 3 if prefill else 12, 150 if prefill else 70), key=spans.prefix_order)
    if prefill:
        size, counts = 32, np.minimum([1, 25, 4], list(map(len, paths)))
        tokens = [(path, len(path) - n) for path, count in zip(paths, counts, strict=True) for n in range(count, 0, -1)]
        plan = spans.prefill_spans(spec, paths, counts, size)
    else:  # one row has stopped
        size, counts = 14, None
        tokens = [(path, -1 if row == 3 else len(path) - 1) for row, path in enumerate(paths)]
        plan = spans.decoding_spans(spec, paths, [len(path) - 1 for path in paths], size)
        assert plan.table[-1, :, 1].max() * heads // kv_heads > 16  # both tiles are used
    stored, q = (rng.normal(size=shape).astype(dtype) for shape in ((2, 840, kv_heads, 48), (size, heads, 24)))
    sinks = rng.normal(2, 1, heads).astype(np.float32) if has_sinks else None

    wanted, positions = np.zeros(q.shape), np.full(size, -1, np.int32)
    for number, (path, position) in enumerate(tokens):
        positions[number], seen = position, path[: position + 1][-(windows[1] if windows else NO_WINDOW) :]
        wanted[number] = attention(q[number], stored[1, seen], sinks) if len(seen) else 0
    table = np.stack([np.resize(paths[row % len(paths)], 4 * PLAIN_BLOCK) for row in range(3 if prefill else size)])
    attend = jax.jit(lambda reads, positions: cache_reader(spec, reads, positions, counts)(q, stored, 1, sinks))
    for reads in (plan, table):
        np.testing.assert_allclose(attend(reads, positions), wanted, atol=1e-4 if dtype == "float32" else 4e-3)


@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 8), (8, 8), (64, 8), (16, 2)])
def test_the_start_up_check_has_spans_for_both_tiles_and_tokens_with_many_parts(monkeypatch, heads, kv_heads):
    """Prefill and decoding have one tiling at every size, so these are all the ways through the kernels."""
    plans = []
    monkeypatch.setattr(kernel, "cache_attention", lambda *arguments: arguments[4])
    monkeypatch.setattr(
        check, "cache_reader", lambda spec, plan, *a: plans.append(plan) or cache_reader(spec, plan, *a)
    )
    monkeypatch.setattr(comparison, "relative_error", lambda spec, run, plain, x, **_: jax.eval_shape(run, *x))
    check.cache_error(attention_spec(heads, kv_heads, 16))
    for plan in plans:
        rows = plan.table[0, : plan.used[0], 1] * heads // kv_heads
        assert rows.min() <= kernel.narrow_rows(heads // kv_heads) < rows.max()
    assert len(plans) == 2 and max(np.diff(plan.first_parts[0]).max() for plan in plans) > kernel._MERGING.step


@pytest.mark.parametrize("name", ["cache", "product"])
def test_a_trial_gives_the_same_results_with_each_variant(monkeypatch, name):
    monkeypatch.setattr(Layout, "capability", 90)
    for size, value in {"ROWS": 8, "GROUP": 4, "LAYERS": 1, "PROMPT": 64, "TASK": 32, "OWN": 5}.items():
        monkeypatch.setattr(check, f"_TRIAL_{size}", value)
    monkeypatch.setattr(products, "_TRIAL_ROWS", 16)
    monkeypatch.setattr(products, "_TRIAL_BYTES", 1)
    spec = dataclasses.replace(attention_spec(4, 1, 16, (7, NO_WINDOW)), dtype=np.dtype("float16"))
    trial, results = (check.TRIALS | products.TRIALS)[name], []
    for variant in range(3):
        function, arguments = trial(dataclasses.replace(spec, variants=((name, variant),)))
        results.append(np.asarray(jax.jit(function)(*arguments), np.float32))
    assert np.isfinite(results).all() and np.std(results[0]) > 0.1
    np.testing.assert_allclose(results[1:], results[:1] * 2, atol=2e-3, rtol=2e-3)
