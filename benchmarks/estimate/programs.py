"""The programs of a GRPO run, lowered for GPUs that are not at hand, on shapes in place of weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.stages import Lowered

from mtgrpo_jax.config import Config
from mtgrpo_jax.learn import step
from mtgrpo_jax.learn.losses import Targets
from mtgrpo_jax.learn.trees import Shape, empty_trees
from mtgrpo_jax.learn.update import grpo_objective
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.delta_states import Moves, state_shapes
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.sampling.embedded import burst_programs, bursts, decoding
from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.embedded.state_cache import StateCache, state_count
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling


def gpus(kind: str, cards: int) -> Sequence[Any]:
    """Devices to compile for. `kind` is a100 or h100."""
    target = Path(__file__).with_name(f"{kind}.txtpb").read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{cards}").devices


class Programs:
    """Also has the shapes of what stays on a device beside the programs."""

    def __init__(self, config: Config, architecture: Architecture, devices: Sequence[Any]) -> None:
        self.config = config
        layout = make_layout(config.mesh, architecture, devices)
        self.spec = make_spec(config.model, architecture, layout, value_head=config.algo.advantage == "gae")
        self.trained, self.frozen = self.spec.split(weight_shapes(self.spec))
        self.moments = step.state_shapes(self.spec, config.optim).optimiser
        self.narrow = {name: like.update(dtype=self.spec.compute_type(name)) for name, like in self.trained.items()}

    def accumulate(self, shape: Shape) -> Lowered:
        """The gradient of one micro-batch, as a run with vLLM takes it."""
        algo, trees = self.config.algo, self.spec.layout.trees
        objective = grpo_objective(self.config, step=algo.critic_warmup + 1)
        objective = dataclasses.replace(objective, correct_sampler=True, trust_region=algo.trust_region)
        columns = ["weight", "advantage", "sampler_logprobs"]
        columns += ["reference_logprobs"] if algo.kl_coef else []
        columns += ["returns", "old_values"] if self.spec.value_head else []
        zeros: Any = np.zeros((trees, shape.targets), np.float32)
        batch = self._placed((empty_trees(shape, trees), Targets(**dict.fromkeys(columns, zeros))), "trees")
        weights = self.trained, self.trained, self.frozen
        return step.accumulate.lower(self.spec, objective, *weights, *batch, 1.0, np.zeros(2, np.uint32))

    def apply(self) -> Lowered:
        state = step.TrainState(self.trained, self.moments)
        return step.apply.lower(self.spec, self.config.optim, state, self.trained, 1e-5, 1e-5)

    def predict(self, shape: Shape) -> Lowered:
        """As the reference's pass calls it."""
        trees = self._placed(empty_trees(shape, self.spec.layout.trees), "trees")
        return step.predict.lower(self.spec, self.narrow | self.frozen, trees, 1.0)

    def sampler(self, slots: int, rows: int, top_p: float = 1.0) -> tuple[decoding.Cache, Lowered, Lowered]:
        """The embedded sampler's cache, its largest prefill, and its burst of so many rows."""
        spec, weights = decoding.sampling_spec(self.spec), self.narrow | self.frozen
        states = state_count(rows) if spec.architecture.recurrent else 0
        index = StateCache(slots, states) if states else PrefixCache(slots)
        cache = jax.eval_shape(lambda: decoding.empty_cache(spec, slots, states))
        cache = self._placed(cache)._replace(keys_values=self._placed(cache.keys_values, None, None, "heads"))
        cache = cache._replace(states=state_shapes(spec, states) if states else None)
        sampling = Sampling(16, 1.0, top_p, frozenset())
        requests = [Request(EpisodeKey(0, "", 0, 0, n), [0] * bursts.PREFILL_TOKENS, sampling) for n in range(rows)]
        new: Any = bursts.plan_prefill(spec, requests, index)
        if states:  # a prefill's scratch memory grows with its runs
            new = new._replace(moves=Moves(*np.zeros((2, len(new.counts)), np.int32)))
        prefill = burst_programs.prefill.lower(spec, weights, cache, self._placed(new))
        burst = self._placed(_first_burst(spec, requests, index))
        return cache, prefill, burst_programs.decode.lower(spec, weights, cache, burst)

    def burst_reads(self, slots: int, prompts: Sequence[list[int]]) -> Any:
        """How the sampler plans to read the cache, in the first burst after these prompts."""
        index, sampling = PrefixCache(slots), Sampling(bursts.STEPS, 1.0, 1.0, frozenset())
        requests = [Request(EpisodeKey(0, "", 0, 0, n), ids, sampling) for n, ids in enumerate(prompts)]
        return _first_burst(self.spec, requests, index).paths

    def _placed(self, tree: Any, *axes: str | None) -> Any:
        sharding = self.spec.layout.sharding
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(x.shape, axes)), tree)


def _first_burst(spec: ModelSpec, requests: list[Request], index: PrefixCache) -> burst_programs.Burst:
    while bursts.plan_prefill(spec, requests, index):
        pass
    return bursts.plan_burst(spec, requests, index, bursts.GrowingPaths(), len(requests)).burst
