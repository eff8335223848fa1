"""The start-up checks must accept the kernels as a GPU runs them: in bfloat16, with its rounding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from published_models import MODELS

from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.checks import CHECKS
from mtgrpo_jax.model.checks.comparison import tolerance
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout

tl = pytest.importorskip("triton.language")
interpreter = pytest.importorskip("triton.runtime.interpreter")


def widened(data, dtype):
    return (np.ascontiguousarray(data).view(jnp.bfloat16) if dtype == tl.bfloat16 else data).astype(np.float32)


def converted(data, source, target, rounding):
    wide = widened(data, source)
    return wide.astype(jnp.bfloat16).view(np.uint16) if target == tl.bfloat16 else wide


def dot(builder, left, right, total, *options):
    product = widened(left.data, left.dtype.scalar) @ widened(right.data, right.dtype.scalar)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["delta", "tree", "cache"])
def test_a_right_kernel_passes_with_room_to_spare(kernel, monkeypatch):
    """Left alone, the interpreter would cut bfloat16 off without rounding, and multiply its bits as integers."""
    monkeypatch.setattr(interpreter, "_convert_float", converted)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    config, whole = resolve({"model": {"dtype": "bfloat16"}}), Architecture.from_hf(MODELS["Qwen/Qwen3.5-4B"][0])
    recurrent = dataclasses.replace(whole.recurrent, heads=2, key_heads=1)
    few_heads = dataclasses.replace(whole, recurrent=recurrent, heads=4, kv_heads=1)
    spec = make_spec(config.model, few_heads, make_layout(config.mesh, few_heads, jax.devices()[:1]))
    assert 1e-4 < CHECKS[kernel](spec) < tolerance(spec) / 2
