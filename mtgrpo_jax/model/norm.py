"""RMSNorm, in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from mtgrpo_jax.model.array_types import Array
from mtgrpo_jax.model.kernels import cpu_gradients
from mtgrpo_jax.model.linear import parameter
from mtgrpo_jax.model.spec import ModelSpec


class RmsNorm(nnx.Module):
    """Multiplies by `offset + weight`. The offset is by default the architecture's."""

    def __init__(self, spec: ModelSpec, size: int, *, stacked: bool = True, offset: float | None = None) -> None:
        self.spec, self.offset = spec, spec.architecture.norm_offset if offset is None else offset
        self.weight = parameter(spec, (size,), (None,), stacked=stacked)

    def __call__(self, x: Array) -> Array:
        eps = self.spec.architecture.norm_eps
        return normalised(self.spec, eps, x.astype(jnp.float32), self.gains()).astype(x.dtype)

    def gains(self) -> Array:
        weight = self.weight[...].astype(jnp.float32)
        return weight + self.offset if self.offset else weight


def normalised(spec: ModelSpec, eps: float, x: Array, weight: Array) -> Array:
    if not spec.layout.on_gpu:
        return cpu_gradients.normalised(eps, x, weight)
    return x * inverse_rms(eps, x) * weight


def inverse_rms(eps: float, x: Array) -> Array:
    return jax.lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True) + eps)
