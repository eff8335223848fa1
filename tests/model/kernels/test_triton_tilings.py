"""The start-up check launches every form of the product kernel that a published model's run launches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generating import as_if_on_gpu
from published_models import MODELS

from mtgrpo_jax.config import resolve
from mtgrpo_jax.model import checks
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.checks import comparison, products
from mtgrpo_jax.model.decoder import bind, weight_shapes
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.kernels import grouped_product
from mtgrpo_jax.model.sharding import Layout, make_layout
from mtgrpo_jax.sampling.embedded.decoding import sampling_spec


@pytest.fixture
def launched(monkeypatch):
    forms = set()

    def note(kernel, capability, grid, tiling, inputs, outputs, **constants):
        if kernel is grouped_product.grouped_forward:
            given = tuple(each is not None for each in inputs)
            forms.add((tiling, given, outputs[0].dtype, *map(constants.get, ("COLUMNS", "TRANSPOSED", "RANK"))))
        else:
            forms.add((tiling, constants["COLUMNS"]))
        return [jnp.zeros(like.shape, like.dtype) for like in outputs]

    monkeypatch.setattr(grouped_product, "launch", note)
    monkeypatch.setattr(Layout, "capability", 90)
    return forms


def total(spec, rows, trained, frozen):
    tokens = jnp.zeros((1, rows), jnp.int32)
    return bind(spec, trained | frozen)(tokens, tokens, lambda q, k, v, cache, *_: (q, cache))[0].sum()


@pytest.mark.parametrize(
    ("model", "settings", "devices"),
    [
        ("Qwen/Qwen3-0.6B", {"mesh.tensor": 2}, 2),
        ("Qwen/Qwen3-14B", {"model.quantise": "nf4"}, 1),
        ("openai/gpt-oss-20b", {"model.lora_targets": ("q_proj", "experts")}, 1),
    ],
)
def test_the_check_covers_the_tilings_of_the_sampler_and_the_trainer(launched, monkeypatch, model, settings, devices):
    config, architecture = resolve(settings), Architecture.from_hf(MODELS[model][0])
    on_cpu = make_spec(config.model, architecture, make_layout(config.mesh, architecture, jax.devices()[:devices]))
    spec = make_spec(config.model, architecture, as_if_on_gpu(on_cpu).layout)
    weights = spec.split(weight_shapes(spec))
    for rows in (16, 64, 200, 512, 2048):
        jax.eval_shape(functools.partial(total, sampling_spec(spec), rows), *weights)
    if architecture.experts:
        jax.eval_shape(jax.grad(functools.partial(total, spec, 8192)), *weights)
    used = launched.copy()
    launched.clear()

    def trace(spec, kernel, plain, inputs, gradients=True):
        jax.eval_shape(functools.partial(comparison._results, spec, gradients, kernel), *inputs)

    monkeypatch.setattr(comparison, "relative_error", trace)
    monkeypatch.setattr(products, "_stack", functools.cache(products._stack))
    for case in checks.check_arguments(spec, "product"):
        products.product_error(spec, *case)
    assert len(used) >= 4 and used <= launched


def test_the_kernel_adds_an_adapters_term_before_it_rounds():
    """In float16, since the interpreter has no bfloat16. A rank above 64 takes launches of its own."""
    rng, product = np.random.default_rng(0), grouped_product.Product(0, "none", 256)
    x, weight, down = (rng.normal(size=shape).astype(np.float16) for shape in ((256, 64), (1, 64, 256), (1, 64, 128)))
    up = rng.normal(0, 1e-5, (1, 128, 256)).astype(np.float16)
    for rank in (16, 128):
        adapter = {"lora_A": down[..., :rank], "lora_B": up[:, :rank]}
        exact = x.astype(np.float32) @ down[0, :, :rank] @ up[0, :rank]
        base, adapted = (
            grouped_product.project(product, x, {"weight": weight} | more, np.int32(0), None, 1.0)
            for more in ({}, adapter)
        )
        assert np.sum(np.subtract(adapted, base, dtype=np.float32) * exact) / np.sum(exact**2) == pytest.approx(
            1, abs=0.1
        )
