"""jaxtyping's annotations. They only document, so `make gpu-check` also runs where just the JAX stack is installed."""

from typing import TYPE_CHECKING, Annotated

from jax import Array

__all__ = ["Array", "Bool", "Float", "Heads", "Hidden", "Int", "UInt32"]

try:
    from jaxtyping import Bool, Float, Int, UInt32
except ImportError:
    if not TYPE_CHECKING:
        Bool = Float = Int = UInt32 = Annotated

Hidden = Float[Array, "trees nodes channels"]
Heads = Float[Array, "trees nodes heads head_dim"]
