"""Moves arrays between a device's memory and its host's. Each shard stays with its device, on any number of hosts."""

from typing import Any

import jax
from jax.sharding import NamedSharding

HOST = "pinned_host"


def to_host(arrays: Any) -> Any:
    return jax.device_put(arrays, jax.tree.map(lambda x: x.sharding.with_memory_kind(HOST), arrays))


def to_device(arrays: Any) -> Any:
    """Moves arrays into their devices' memory. Those that are there already are not copied."""
    return jax.device_put(arrays, jax.tree.map(lambda x: on_device(x.sharding), arrays))


def on_device(sharding: NamedSharding) -> NamedSharding:
    return sharding.with_memory_kind("device")
