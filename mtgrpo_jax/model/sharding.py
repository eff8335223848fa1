"""The (data, fsdp, context, tensor) mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mtgrpo_jax.config import MeshConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.architecture import Architecture

Axes = tuple[str | None, ...]

MESH_AXES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "trees": ("data", "fsdp", "context"),  # the decoder takes each part of a tree as a tree: see `context.py`
    "whole_trees": ("data", "fsdp"),
    "targets": ("context",),
    "embed": ("fsdp", "context"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("fsdp", "context", "tensor"),
}


@dataclass(frozen=True)
class Layout:
    """Where arrays live. An axis whose size a mesh axis does not divide stays whole along that mesh axis."""

    mesh: Mesh
    # A step has many tokens, so it gathers each layer's weights. A sampler has few, and moves those instead.
    gather_weights: bool = True

    @property
    def trees(self) -> int:
        """Trees in a micro-batch: one for each device that splits the batch."""
        return self._devices(MESH_AXES["whole_trees"])

    @property
    def context(self) -> int:
        """Devices that split the nodes of one tree."""
        return self.mesh.shape["context"]

    @property
    def on_gpu(self) -> bool:
        return self.mesh.devices.flat[0].platform in ("gpu", "cuda")

    @property
    def capability(self) -> int:
        """The GPUs' compute capability, such as 90 for an H100, or 0 on a CPU. A plan's GPUs count as A100s."""
        return round(10 * float(getattr(self.mesh.devices.flat[0], "compute_capability", 8))) if self.on_gpu else 0

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """`axes` names the leading axes; the rest stay whole."""
        spec = [self._mesh_axes(size, axis) for size, axis in zip(shape, axes, strict=False)]
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def _mesh_axes(self, size: int, axis: str | None) -> tuple[str, ...]:
        """What `context` does not divide is still split by the other mesh axes."""
        names = MESH_AXES[axis]
        if self.context == 1 or size % self._devices(names):
            names = tuple(name for name in names if name != "context")
        return () if size % self._devices(names) else names

    def _devices(self, mesh_axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in mesh_axes)

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(array.shape, axes))

    def for_use(self, weight: jax.Array, *axes: str | None) -> jax.Array:
        """A weight as a product needs it: whole along fsdp and context, still split along tensor."""
        if not self.gather_weights:
            return weight
        return self.constrain(weight, *(None if axis == "embed" else axis for axis in axes))

    def shards_in_use(self, size: int, axis: str | None) -> int:
        """The number of devices that split this axis of a weight, in the form that `for_use` gives it."""
        if axis == "embed" and self.gather_weights:
            return 1
        return size // self.sharding((size,), (axis,)).shard_shape((size,))[0]

    def put(self, tree: Any, *axes: str | None) -> Any:
        """Host arrays that every process holds whole, onto the devices."""
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(
                array.shape, self.sharding(array.shape, axes), array.__getitem__
            ),
            tree,
        )

    def fetch(self, array: jax.Array) -> np.ndarray:
        """A whole array on the host. With several processes, all must call it together."""
        if not array.is_fully_addressable:
            array = jax.jit(_same, out_shardings=self.replicated)(array)
        return np.asarray(array)


def _same(array: jax.Array) -> jax.Array:
    return array


def dividing_fsdp(architecture: Architecture, devices: int, tensor: int, context: int = 1) -> int:
    """The largest factor of `devices` that splits the model's width and its experts, together with the other axes."""
    width = architecture.hidden // math.gcd(architecture.hidden, context)
    experts = architecture.experts // math.gcd(architecture.experts, tensor * context)
    return math.gcd(devices, width, experts)


def make_layout(config: MeshConfig, architecture: Architecture, devices: Sequence[Any] | None = None) -> Layout:
    """A mesh of all these devices. `fsdp=-1` on six, with a width of 4,096, gives three copies on two devices each."""
    devices = jax.devices() if devices is None else devices
    # Neighbouring devices share a host, so the axes that talk most come last.
    asked = {"data": config.data, "fsdp": config.fsdp, "context": config.context, "tensor": config.tensor}
    if config.fsdp == -1 and -1 in (config.data, config.context, config.tensor):
        asked["fsdp"] = 1  # fsdp takes the rest only if no other axis asks for it
    fixed = math.prod(size for size in asked.values() if size != -1)
    left_over = max(1, len(devices) // max(fixed, 1))
    sizes = {axis: left_over if size == -1 else size for axis, size in asked.items()}
    splittable = math.gcd(architecture.kv_heads, len(devices))
    if math.prod(sizes.values()) != len(devices) or splittable % sizes["tensor"]:
        tensors = [size for size in range(1, splittable + 1) if splittable % size == 0]
        context, others = "", "data x fsdp"
        if config.context != 1:
            context, others = f", mesh.context={config.context}", "data x fsdp x context"
        options = "; ".join(f"tensor={size} with {others} = {len(devices) // size}" for size in tensors)
        raise UserError(
            f"mesh.data={config.data}, mesh.fsdp={config.fsdp}, mesh.tensor={config.tensor}{context} does not fit "
            f"{len(devices)} device(s) and a model with {architecture.kv_heads} key-value heads. These do: {options}."
        )
    if asked["fsdp"] == -1:
        sizes["fsdp"] = dividing_fsdp(architecture, left_over, sizes["tensor"], sizes["context"])
        sizes["data"] *= left_over // sizes["fsdp"]
    return Layout(Mesh(np.array(devices).reshape(*sizes.values()), tuple(sizes)))
