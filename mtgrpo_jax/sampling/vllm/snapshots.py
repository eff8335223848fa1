"""Weights on their way to vLLM: a new folder for each sync, in a place that trainer and servers both see."""

import dataclasses
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.model.files.export import keeps_mxfp4, model_tensors, split_into_files, write_adapter, write_tensors
from mtgrpo_jax.model.files.hf_names import Tensors
from mtgrpo_jax.model.files.lazy_tensors import LazyTensors
from mtgrpo_jax.model.spec import ModelSpec, Weights, is_adapter, is_expert
from mtgrpo_jax.sampling.vllm.launch import Serving
from mtgrpo_jax.sampling.vllm.replica import Snapshot
from mtgrpo_jax.sampling.vllm.shared_memory import SharedMemory


class Snapshots:
    """Writes and removes the folders of weights. All hosts call each method together, but only host 0 writes."""

    def __init__(self, config: Config, serving: Serving, workdir: Path, run_id: str) -> None:
        self._config, self._serving, self._run_id = config, serving, run_id
        self._folder = workdir.resolve() / "vllm" / "snapshots"
        if config.vllm.snapshot_dir:  # named for the work folder, so a resumed run finds what a killed one left
            owner = hashlib.blake2b(bytes(workdir.resolve()), digest_size=8).hexdigest()
            self._folder = Path(config.vllm.snapshot_dir).expanduser().resolve() / f"mtgrpo-{owner}"
        # A user's server may be on another machine, or in another container.
        self._may_use_memory = not (config.vllm.snapshot_dir or config.vllm.urls) and jax.process_count() == 1
        self._memory = SharedMemory()
        self._count = 0
        self._base: Path | None = None  # frozen weights for under the adapters, if the server's own would not do
        self.clear()

    def write(self, spec: ModelSpec, weights: Weights, version: int) -> Snapshot:
        if self._serving.dtype == "bfloat16" and not self._serving.adapter_rank:
            # The merge must do the rounding. A server that rounds a float32 merge drops small updates.
            spec = dataclasses.replace(spec, dtype=jnp.dtype("bfloat16"))
        self._count += 1
        label = f"v{version}-{self._run_id}-{self._count}"
        folder, config = self._folder / label, self._config
        writes: list[Callable[[], None]] = [lambda: self._write_whole(folder, spec, weights)]
        snapshot = Snapshot(label, version, folder, None)
        if self._serving.adapter_rank:
            writes = [lambda: write_adapter(folder, spec, weights, base_name=config.model.name)]
            if not self._base and self._needs_base(spec):
                base = self._base = self._folder / f"base-{self._run_id}"
                frozen = {name: weight for name, weight in weights.items() if not is_adapter(name)}
                writes.append(lambda: self._write_whole(base, spec, frozen))
            snapshot = Snapshot(label, version, self._base, folder)
        self._attempt([self._make_folder, *writes] if self._count == 1 else writes, folder)
        return snapshot

    def keep_only(self, snapshot: Snapshot) -> None:
        if jax.process_index() == 0:
            for folder in set(self._folder.iterdir()) - {snapshot.weights, snapshot.adapter}:
                shutil.rmtree(folder, ignore_errors=True)
        self._memory.keep_only([snapshot.weights])

    def clear(self) -> None:
        if jax.process_index() == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._memory.close()

    def _make_folder(self) -> None:
        """Others can enter a place such as /dev/shm, so there it is private. One that is not ours is refused."""
        if jax.process_index() == 0 and self._config.vllm.snapshot_dir:
            self._folder.mkdir(mode=0o700, parents=True)

    def _needs_base(self, spec: ModelSpec) -> bool:
        """Whether a server that gets adapters must also get the frozen weights."""
        # A user's server may hold another run's weights. A mixture is exempt, since loading one needs our extension.
        may_be_used = self._config.vllm.urls and not self._serving.mixture
        return bool(spec.quantise != "none" or self._serving.folded_temperature or may_be_used)

    def _attempt(self, writes: list[Callable[[], None]], folder: Path) -> None:
        failure = None
        for write in writes:  # each of them even after a failure, since the other processes gather weights in step
            try:
                write()
            except OSError as error:
                failure = failure or error
        if failure:
            shutil.rmtree(folder, ignore_errors=True)  # the checkpoint needs the room
            advice = "Make room, or set vllm.snapshot_dir."
            raise RunStopped(f"The weights for vLLM cannot be written to {self._folder}: {failure}. {advice}")

    def _write_whole(self, folder: Path, spec: ModelSpec, weights: Weights) -> None:
        if temperature := self._serving.folded_temperature:
            offset = spec.architecture.norm_offset
            weights = weights | {
                "norm.weight": (weights["norm.weight"].astype(np.float32) + offset) / temperature - offset
            }
        has_our_experts = self._serving.adapter_rank and spec.storage(experts=True) in ("none", "mxfp4")
        select = _all_but_experts if self._serving.mixture and has_our_experts else _all_unpacked
        tensors = select(spec, weights)
        if spec.architecture.tied_head:
            tensors = tensors.flat_map(_with_head)
        if self._may_use_memory and not self._serving.adapter_rank:  # a base is written only once
            size = sum(blank.nbytes for blank in tensors.blanks().values())
            self._memory.link(folder, split_into_files(tensors), size)
        write_tensors(folder, tensors)


def _all_unpacked(spec: ModelSpec, weights: Weights) -> LazyTensors:
    """vLLM cannot reload MXFP4. Experts come unpacked once they are targets, with or without an adapter to merge."""
    if keeps_mxfp4(spec):
        spec = dataclasses.replace(spec, lora_targets=(*spec.lora_targets, "experts"))
    return model_tensors(spec, weights)


def _all_but_experts(spec: ModelSpec, frozen: Weights) -> LazyTensors:
    """The server has the checkpoint's experts, so nearly all of the model never leaves the trainer's devices."""
    return model_tensors(spec, {name: weight for name, weight in frozen.items() if not is_expert(name)})


def _with_head(name: str, tensor: np.ndarray) -> Tensors:
    """Repeats a tied embedding as the head. A server that has untied its head needs it, and any other skips it."""
    yield name, tensor
    if name.endswith(".embed_tokens.weight"):
        yield "lm_head.weight", tensor
