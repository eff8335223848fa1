"""8-bit Adam against optax's float32 Adam, and what it costs on a mesh."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn import optimiser, step
from mtgrpo_jax.learn.adam_8bit import scale_by_adam_8bit
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout

SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
STEPS, SHAPE = 3000, (2, 256)
NOISE = np.random.default_rng(0).normal(size=(STEPS, *SHAPE)).astype(np.float32)


@jax.jit
def steps_of_both(gradients):
    def steps(adam):
        return jax.lax.scan(lambda state, g: adam.update(g, state)[::-1], adam.init(gradients[0]), gradients)[1]

    return steps(scale_by_adam_8bit()), steps(optax.scale_by_adam())


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x), axis))


@pytest.mark.parametrize("change", [0.1, 1, 3])
def test_steps_follow_adam_when_gradients_differ_widely_and_some_change_in_size(change):
    gradients = (NOISE + 0.1) * np.logspace(-6, -1, SHAPE[1], dtype=np.float32)
    gradients[1000:, :, :-1:2] *= change  # not the largest: the codes must move, by 0.1% a step, under a steady scale
    ours, adam = map(np.asarray, steps_of_both(gradients))
    np.testing.assert_allclose(ours[0], adam[0], rtol=1e-4)
    assert rms(ours - adam) < 0.2 * rms(adam)
    changed = np.s_[-500:, :, :-1:2]
    assert rms(ours[changed]) == pytest.approx(rms(adam[changed]), rel=0.12)
    assert rms(ours.sum(0) - adam.sum(0)) < 0.1 * rms(adam.sum(0))  # the way that each weight has come


def test_no_step_blows_up_beside_a_spike_or_after_zeros():
    gradients = NOISE * 1e-6
    gradients[:5], gradients[:, 0, 1], gradients[100, 0, 0], gradients[200:2900, 1] = 0, 0, 1e6, 0
    ours, adam = map(np.asarray, steps_of_both(gradients))
    assert not ours[:5].any() and not ours[:, 0, 1].any() and not ours[1000:2900, 1].any()
    assert np.abs(ours).max() < 1.5 * np.abs(adam).max()


def spec_and_optim(sizes, settings, devices=1):
    config, architecture = resolve({"optim.name": "adamw_8bit"} | settings), Architecture.from_hf(sizes)
    layout = make_layout(config.mesh, architecture, jax.devices()[:devices])
    return make_spec(config.model, architecture, layout), config.optim


@pytest.mark.parametrize(("rank", "least"), [(0, 134e6), (16, 4e6)])
def test_the_state_takes_two_bytes_a_weight(rank, least):
    state = step.state_shapes(*spec_and_optim(SMOLLM2_135M, {"model.lora_rank": rank}))
    weights = sum(math.prod(x.shape) for x in state.trained.values())
    assert weights > least
    assert 2 < sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state.optimiser)) / weights < 2.02


def test_a_mesh_gathers_nothing_and_gives_the_codes_of_one_device():
    mesh = make_layout(resolve({"mesh.data": 2, "mesh.tensor": 2}).mesh, Architecture.from_hf(SMOLLM2_135M | {
        "num_attention_heads": 6, "num_key_value_heads": 2})).mesh  # fmt: skip
    config, results = resolve({"optim.name": "adamw_8bit"}).optim, []
    axes = {"experts": jax.P(None, "tensor", None, "fsdp"), "lora_A": jax.P(None, "fsdp", None)}
    values = {"experts": NOISE[:9].reshape(2, 4, 8, 72), "lora_A": NOISE[:6].reshape(2, 96, 16)}
    for specs in (axes, dict.fromkeys(axes, jax.P())):
        gradient = {name: jax.device_put(values[name], jax.NamedSharding(mesh, specs[name])) for name in axes}
        shardings = optimiser.state_shardings(config, gradient, jax.NamedSharding(mesh, jax.P()))
        state = jax.device_put(optimiser.direction(config).init(values), shardings)
        update = jax.jit(optimiser.direction(config).update, out_shardings=(None, shardings))
        update = update.lower(gradient, state, gradient).compile()
        assert not any(kind in update.as_text() for kind in ("all-gather", "all-to-all", "collective-permute"))
        assert all(state[0].nu[name].sharding.is_equivalent_to(x.sharding, x.ndim) for name, x in gradient.items())
        for n in range(3):
            other = {name: jax.device_put(np.roll(values[name], n), x.sharding) for name, x in gradient.items()}
            steps, state = update(other, state, gradient)
        results.append(jax.device_get((steps, state)))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_only_matrices_decay():
    matrices = ["layers.mlp.experts.up_proj.weight", "layers.self_attn.q_proj.lora_A"]
    others = ["layers.self_attn.sinks", "layers.mlp.experts.down_proj_bias", "layers.mlp.router.bias", "norm.weight"]
    weights = dict.fromkeys(matrices + others, jnp.ones((2, 4)))
    adamw = optimiser.direction(resolve({"optim.weight_decay": 0.1}).optim)
    steps, _ = adamw.update(optax.tree.zeros_like(weights), adamw.init(weights), weights)
    assert [name for name, x in steps.items() if x.any()] == matrices
