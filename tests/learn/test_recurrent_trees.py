"""DeltaNet's convolution and rule on packed trees, plain and in Triton, against the token-by-token rule on rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import make_learner

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.learn.trees import pack
from mtgrpo_jax.model.checks.comparison import tolerance
from mtgrpo_jax.model.checks.delta_net import delta_error
from mtgrpo_jax.model.chunks import CHUNK, ChunkCounter
from mtgrpo_jax.model.delta_net import Inputs, tree_recurrence

IDS, LONGEST, ROWS = 12, 200, 12
HEADS, KEY_DIM, VALUE_DIM = 2, 8, 40  # with one key head; the kernels pad both sizes
CHANNELS = 2 * KEY_DIM + HEADS * VALUE_DIM


def forking_episodes(seed, count=ROWS, longest=LONGEST):
    """Each copies a random start of an earlier one. Many branches are shorter than the convolution."""
    rng, rows = np.random.default_rng(seed), [[]]
    for _ in range(count):
        start = rows[rng.integers(len(rows))]
        start = start[: rng.choice([len(start), rng.integers(len(start) + 1), max(0, len(start) - 2)])]
        rows.append((start + rng.integers(IDS, size=rng.choice([2, 2, 3, 9, 70, 130])).tolist())[:longest])
    return [Episode(Task("", []), token_ids=row, turns=[Turn(1, len(row))]) for row in rows[1:]]


def inputs_of(weights, ids, decay):
    x, a, b = jnp.split(weights["table"][ids], [CHANNELS, CHANNELS + HEADS], axis=-1)
    return Inputs(x=x, taps=weights["taps"], g=-decay * jax.nn.softplus(a), log_beta=jax.nn.log_sigmoid(b))


@jax.jit
def on_rows(weights, ids, decay):
    x, taps, g, log_beta = inputs_of(weights, ids, decay)
    x = jnp.pad(x, ((0, 0), (3, 0), (0, 0)))
    convolved = jax.nn.silu(sum(taps[lag] * x[:, 3 - lag : x.shape[1] - lag] for lag in range(4)))
    q, k, v = jnp.split(convolved, [KEY_DIM, 2 * KEY_DIM], axis=-1)
    q, k = (each / jnp.sqrt(jnp.sum(each * each, -1, keepdims=True) + 1e-6) for each in (q, k))

    def token(state, now):
        q, k, v, g, beta = now
        state *= jnp.exp(g)[:, None, None]
        state += jnp.einsum("k,hv->hkv", k, beta[:, None] * (v - jnp.einsum("hkv,k->hv", state, k)))
        return state, jnp.einsum("hkv,k->hv", state, q * KEY_DIM**-0.5)

    rows = q, k, v.reshape(*ids.shape, HEADS, VALUE_DIM), g, jnp.exp(log_beta)
    return jax.vmap(lambda row: jax.lax.scan(token, jnp.zeros((HEADS, KEY_DIM, VALUE_DIM)), row)[1])(rows)


@functools.partial(jax.jit, static_argnums=0)
def on_trees(spec, weights, trees, decay):
    recurrence = tree_recurrence(spec, trees.chunks, trees.visibility.subtree_end)
    inputs = inputs_of(weights, trees.tokens, decay)
    out, _ = recurrence(spec, inputs._replace(x=inputs.x.astype(spec.dtype)), None, 0)
    return out[0, trees.edge_nodes[0, trees.target_edges[0]]].astype(jnp.float32)


def with_sizes(spec, **sizes):
    recurrent = dataclasses.replace(spec.architecture.recurrent, **sizes)
    return dataclasses.replace(spec, architecture=dataclasses.replace(spec.architecture, recurrent=recurrent))


@pytest.fixture(scope="module")
def plain(tiny_model):
    spec = make_learner(tiny_model("qwen3_5")).spec
    return with_sizes(spec, heads=HEADS, key_heads=1, key_dim=KEY_DIM, value_dim=VALUE_DIM)


def largest_error(spec, episodes, seed=0, decay=0.05, gate_bias=0.0):
    """Of the outputs, and of the gradients of x, of each gate and of the taps."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(IDS, CHANNELS + 2 * HEADS)) + gate_bias * (
        np.arange(CHANNELS + 2 * HEADS) >= CHANNELS + HEADS
    )
    weights = {
        "table": jnp.array(table, spec.dtype).astype(jnp.float32),
        "taps": jnp.array(rng.normal(size=(4, CHANNELS))),
    }
    lengths = np.array([len(episode.token_ids) for episode in episodes])
    longest = max(LONGEST, *lengths)
    ids = np.array([episode.token_ids + [0] * (longest - len(episode.token_ids)) for episode in episodes])
    is_input = np.arange(longest) < lengths[:, None] - 1
    pull = rng.normal(size=(is_input.sum(), HEADS, VALUE_DIM)).astype(np.float32)

    def parts(gradient):
        return [*np.split(np.asarray(gradient["table"]), [CHANNELS, CHANNELS + HEADS], axis=1), gradient["taps"]]

    wanted, backward = jax.vjp(lambda weights: on_rows(weights, ids, decay), weights)
    spread = np.zeros(wanted.shape, np.float32)
    spread[is_input] = pull
    got, gradients = np.zeros_like(pull), []
    for batch in pack(episodes, budget=256, trees=1, rows=False, chunks=True):
        trees, (places,) = batch.trees, batch.places
        out, back = jax.vjp(functools.partial(on_trees, spec, trees=trees, decay=decay), weights)
        got[places[places >= 0]] = np.asarray(out)[places >= 0]
        gradients.append(parts(back(np.where(places[:, None, None] >= 0, pull[places], 0))[0]))
    summed = map(sum, zip(*gradients, strict=True))
    pairs = zip([got, *summed], [np.asarray(wanted)[is_input], *parts(backward(spread)[0])], strict=True)
    return np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6))
def test_a_tree_gives_the_outputs_and_gradients_of_unshared_rows(plain, seed):
    assert largest_error(plain, forking_episodes(seed), seed) < 1e-4


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 9))])
def test_the_kernels_do_so_too(plain, seed):
    spec = dataclasses.replace(plain, delta_kernel=True, variants=(("delta", (seed + 1) % 3),))
    assert largest_error(spec, forking_episodes(seed), seed) < 1e-4


@pytest.fixture
def bfloat16(plain, monkeypatch):
    """Triton's interpreter holds bfloat16 as integers. With these patches it rounds and multiplies as a GPU does."""
    from triton.language import bfloat16, float32
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    real_cast, real_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(x):
        return TensorHandle(x.data.view(jnp.bfloat16).astype(np.float32), float32) if x.dtype.scalar == bfloat16 else x

    def cast(builder, x, to):
        if to.scalar == bfloat16:
            return TensorHandle(widened(x).data.astype(jnp.bfloat16).view(np.uint16), bfloat16)
        return real_cast(builder, widened(x), to)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda builder, a, b, *rest: real_dot(builder, widened(a), widened(b), *rest)
    )
    return dataclasses.replace(plain, delta_kernel=True, dtype=jnp.dtype("bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decay", "gate_bias"), [(0.05, 0.0), (1e-4, 6.0), (8.0, -14.0)], ids=["usual", "no decay", "tiny beta"]
)
def test_the_kernels_are_sound_in_bfloat16(bfloat16, decay, gate_bias):
    """One branch repeats a token, so its keys are equal, which is the hardest case for the triangular inverse."""
    start = np.random.default_rng(0).integers(IDS, size=90).tolist()
    rows = start + [3] * 80, start[:70] + start[:40], [*start[:30], 5, 6, 7]
    episodes = [Episode(Task("", []), token_ids=row, turns=[Turn(1, len(row))]) for row in rows]
    assert 1e-4 < largest_error(bfloat16, episodes, decay=decay, gate_bias=gate_bias) < tolerance(bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", pytest.param("bfloat16", marks=pytest.mark.soak)])
def test_the_start_up_check_passes_with_heads_of_the_real_size(request, form):
    """It covers a prefill and decoding too, with rows that share a state which one of them overwrites."""
    spec = with_sizes(request.getfixturevalue(form), key_dim=128, value_dim=128)
    assert delta_error(spec) < tolerance(spec)


@pytest.mark.parametrize("seed", range(20))
def test_the_packer_counts_the_chunks_that_it_then_cuts(seed):
    episodes = forking_episodes(seed, count=40)
    batch = pack(episodes, budget=4096, trees=1, rows=False, chunks=True)[0]
    trees, nodes = batch.trees, batch.nodes
    counter, depths = ChunkCounter(), trees.positions[0, :nodes]
    for branch in np.split(depths, np.flatnonzero(np.diff(depths) != 1) + 1):
        counter = counter.after(branch[0], branch[-1] + 1)
    assert counter.total == np.count_nonzero(trees.chunks.nodes[0, :, 0] < nodes)
    assert sorted(trees.chunks.nodes[trees.chunks.nodes < nodes]) == list(range(nodes))


def test_chunks_stay_in_proportion_to_nodes_however_often_a_tree_forks():
    spine = [1] * 600  # each branch leaves it one node nearer to the root, so each would need a chunk of its own
    episodes = [Episode(Task("", []), token_ids=[*spine[:n], 2, 3], turns=[Turn(n, n + 2)]) for n in range(300, 600)]
    batches = pack(episodes, budget=1024, trees=1, rows=False, chunks=True)
    assert sum(np.count_nonzero(batch.places >= 0) for batch in batches) == 600
    for batch in batches:
        assert batch.trees.chunks.nodes.size <= 2 * batch.trees.tokens.size + CHUNK
