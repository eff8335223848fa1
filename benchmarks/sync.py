"""CPU seconds for a sync of all weights, beside a plain write of the same bytes: `python -m benchmarks.sync`.

The model has float32 weights in the shapes of Qwen3-0.6B, and is sent in bfloat16. No server reads it.
The plain write puts bytes that are ready into a new file, in the same kind of place. The two take turns.

Without a GPU, XLA casts and transposes on the host's cores. So the devices' part is also timed alone, and `host` is
the sync without it. With a GPU, `host` is all of the sync.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.gpu_cases import QWEN3_0_6B
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files.export import model_tensors
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import plan_serving
from mtgrpo_jax.sampling.vllm.snapshots import Snapshots

WARM_UP = 2  # as many syncs as a run makes before its first step


def cpu_seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(workdir: Path, *, layers: int, vocab: int, rounds: int, folder: str) -> dict[str, float]:
    no_kernels = {"model.attention": "blockwise", "model.kernels": False}
    config = resolve({"model.lora_rank": 0, "rollout.engine": "vllm", "vllm.snapshot_dir": folder} | no_kernels)
    architecture = Architecture.from_hf(QWEN3_0_6B | {"num_hidden_layers": layers, "vocab_size": vocab})
    spec = make_spec(config.model, architecture, make_layout(config.mesh, architecture))
    spec = dataclasses.replace(spec, dtype=jnp.dtype("bfloat16"))
    weights = {
        name: jax.device_put(jnp.broadcast_to(jnp.linspace(-1, 1, like.shape[-1]), like.shape), like.sharding)
        for name, like in weight_shapes(spec).items()
    }
    snapshots = Snapshots(config, plan_serving(config, SidecarGpus()), workdir, "benchmark")
    files: list[Path] = []

    def sync() -> None:
        snapshot = snapshots.write(spec, weights, 0)
        snapshots.keep_only(snapshot)
        assert snapshot.weights
        files[:] = snapshot.weights.glob("*.safetensors")

    def devices_alone() -> None:
        for block in model_tensors(spec, weights).blocks:
            jax.block_until_ready(block.compute())

    def write_plainly() -> None:
        with tempfile.TemporaryFile(dir="/dev/shm" if files[0].is_symlink() else files[0].parent) as file:
            file.writelines(ready)

    with contextlib.ExitStack() as stack:
        stack.callback(snapshots.clear)
        for _ in range(WARM_UP):
            sync()
        ready, in_memory = [path.read_bytes() for path in files], files[0].is_symlink()
        times = [[cpu_seconds(work) for work in (sync, devices_alone, write_plainly)] for _ in range(rounds)]
    whole, devices, plain = map(statistics.median, zip(*times, strict=True))
    host = whole if spec.layout.on_gpu else whole - devices
    return {
        "gigabytes": sum(map(len, ready)) / 1e9,
        "in_memory": in_memory,
        "sync": whole,
        "host": host,
        "plain": plain,
        "sync_over_plain": whole / plain,
        "host_over_plain": host / plain,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocab", type=int, default=QWEN3_0_6B["vocab_size"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default="", help="as vllm.snapshot_dir")
    with tempfile.TemporaryDirectory() as workdir:
        found = measure(Path(workdir), **vars(parser.parse_args()))
    print(json.dumps({name: round(value, 3) for name, value in found.items()}, indent=2))


if __name__ == "__main__":
    main()
