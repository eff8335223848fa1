"""The Triton kernels, in the interpreter and with a card's tilings, against arithmetic in NumPy or plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtgrpo_jax.model import quantised
from mtgrpo_jax.model.kernels import grouped_product, tree_attention
from mtgrpo_jax.model.kernels.launch import Tiling

H100, A100 = 90, 80
SMALL = tree_attention.Tilings(Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1), Tiling(32, 32, 4, 1))


def random_tree(rng, nodes):
    """Depths in depth-first order, with forks anywhere, several roots and padding; and who is whose ancestor."""
    depths, forks = [0], rng.choice([0.01, 0.03, 0.2])
    for node in range(1, nodes):
        padding = node > 0.9 * nodes
        depths.append(0 if padding else rng.integers(depths[-1] + 1) if rng.random() < forks else depths[-1] + 1)
    ends = [next((later for later in range(n + 1, nodes) if depths[later] <= depths[n]), nodes) for n in range(nodes)]
    ancestors, path = np.zeros((nodes, nodes), bool), []
    for node, depth in enumerate(depths):
        path = [*path[:depth], node]
        ancestors[node, path] = True
    return np.array(ends, np.int32), np.array(depths, np.int32), ancestors


def plain(q, k, v, sinks, seen):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    weights = jnp.exp(jnp.einsum("tqhd,tkhd->thqk", q, k) / np.sqrt(q.shape[-1])) * seen[:, None]
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    return jnp.einsum("thqk,tkhd->tqhd", weights / total, v)


def assert_same_with_gradients(rng, got, wanted, *inputs):
    pull = rng.normal(size=jax.eval_shape(wanted, *inputs).shape).astype(np.float32)

    def results(function):
        out, backward = jax.vjp(function, *inputs)
        return jax.tree.leaves((out, backward(pull)))

    for ours, theirs in zip(*(jax.jit(functools.partial(results, f))() for f in (got, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("seed", "tilings", "trees", "nodes", "heads", "kv_heads", "dim", "has_sinks", "window"),
    [
        *((n, SMALL, 1 + n % 2, 70 + 17 * n, 2, 1, 16, n % 3 > 0, [None, 5, 40, 70][n % 4]) for n in range(8)),
        (8, SMALL, 1, 64, 6, 2, 24, True, 1),
        (9, tree_attention.tilings(H100, 128, "bfloat16"), 1, 500, 1, 1, 128, False, None),
        (10, tree_attention.tilings(A100, 64, "bfloat16"), 1, 384, 2, 1, 64, True, 128),
        (11, tree_attention.tilings(A100, 256, "bfloat16"), 1, 200, 1, 1, 256, False, None),
        (12, tree_attention.tilings(H100, 128, "bfloat16", (1, 2, 1)), 1, 300, 1, 1, 128, False, None),
    ],
)
def test_random_trees_match_plain_attention_in_values_and_gradients(
    seed, tilings, trees, nodes, heads, kv_heads, dim, has_sinks, window
):
    rng = np.random.default_rng(seed)
    ends, depths, seen = map(np.stack, zip(*(random_tree(rng, nodes) for _ in range(trees)), strict=True))
    seen &= depths[:, :, None] - depths[:, None] < (window or nodes)
    q, k, v = (rng.normal(size=(trees, nodes, n, dim)).astype(np.float32) for n in (heads, kv_heads, kv_heads))
    sinks = rng.normal(1, 1, heads).astype(np.float32) if has_sinks else None
    schedule = tree_attention.schedule(tilings, ends, depths, window)

    def kernel(q, k, v, sinks):
        return tree_attention.tree_attention(H100, tilings, q, k, v, schedule, sinks, key_parts=1 + seed % 3)

    assert_same_with_gradients(rng, kernel, functools.partial(plain, seen=seen), q, k, v, sinks)


@pytest.mark.parametrize("window", [None, 3, 50])
def test_a_schedule_lists_every_block_that_is_seen_and_masks_all_that_are_not_seen_whole(window):
    rng, listed, needed, unmasked = np.random.default_rng(0), 0, 0, 0
    for _ in range(20):
        ends, depths, seen = random_tree(rng, 320)
        seen &= depths[:, None] - depths < (window or 320)
        lists = jax.device_get(tree_attention.schedule(SMALL, ends[None], depths[None], window).lists)
        for tiling, ((order,), (bounds,)), matrix in zip(SMALL, lists, (seen, seen, seen.T), strict=True):
            blocks = matrix.reshape(320 // tiling.rows, tiling.rows, -1, tiling.step)
            for own, (_, whole, stop), block in zip(order, bounds, blocks, strict=True):
                assert block[:, own[:whole]].all()
                assert not block[:, own[stop:]].any()
                listed, needed, unmasked = listed + stop, needed + block.any((0, 2)).sum(), unmasked + whole
    assert listed <= (1.5 if window else 1) * needed
    assert unmasked > 0 or window == 3


def stack(rng, storage, shape):
    """Random parts, and the matrices that they stand for."""
    if storage == "none":
        return {"weight": (matrices := rng.normal(size=shape).astype(np.float32))}, matrices
    shapes = quantised.packed_shapes(storage, shape)
    codes = rng.integers(0, 256, shapes["codes"][0]).astype(shapes["codes"][1])
    scales = rng.uniform(*(124, 127) if storage == "mxfp4" else (0.5, 1), shapes["scales"][0]).astype(
        shapes["scales"][1]
    )
    return {"codes": codes, "scales": scales}, quantised.unpack(storage, codes, scales, jnp.float32)


@pytest.mark.parametrize(("storage", "inputs"), [("none", 40), ("nf4", 128), ("nf4", 72), ("int8", 96), ("mxfp4", 96)])
def test_grouped_products_and_their_gradients_with_empty_groups_and_unused_rows(storage, inputs):
    rng, counts = np.random.default_rng(0), np.array([37, 0, 1, 16], np.int32)
    (parts, matrices), groups = stack(rng, storage, (2, 4, inputs, 40)), np.repeat(np.arange(4), counts)
    x, trained = (rng.normal(size=shape).astype(np.float32) for shape in ((64, inputs), (4, inputs, 40)))
    product = grouped_product.Product(H100, storage, 16)

    def kernel(x, trained):
        x = jnp.pad(x[:54], [(0, 10), (0, 0)], constant_values=np.nan)
        frozen = grouped_product.times_frozen(product, x, parts, np.int32(1), counts, None)
        return (frozen + grouped_product.times_trained(product._replace(storage="none"), x, trained, counts))[:54]

    def wanted(x, trained):
        return jnp.einsum("ri,rio->ro", x[:54], (matrices[1] + trained)[groups])

    assert_same_with_gradients(rng, kernel, wanted, x, trained)


@pytest.mark.parametrize(("storage", "rank", "outputs"), [("none", 4, 40), ("int8", 80, 40), ("nf4", 32, 8)])
def test_a_dense_product_reads_its_layer_with_an_adapter_of_any_rank(storage, rank, outputs):
    rng = np.random.default_rng(0)
    parts, matrices = stack(rng, storage, (3, 64, outputs))
    shapes = (35, 64), (3, 64, rank), (3, rank, outputs)
    x, down, up = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)
    product, parts = grouped_product.Product(H100, storage, 35), parts | {"lora_A": down, "lora_B": up}
    got = grouped_product.project(product, x, parts, np.int32(2), None, 1.5)
    np.testing.assert_allclose(got, x @ (matrices[2] + 1.5 * down[2] @ up[2]), atol=1e-4)
