"""The embedded sampler as an engine. It reads the trainer's weights where they lie, or a copy of the trained ones."""

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.model.decoder import snapshot
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.sampling.embedded.sampler import EmbeddedSampler
from mtgrpo_jax.sampling.token_counts import TokenMeter


class EmbeddedEngine:
    def __init__(self, spec: ModelSpec, config: RolloutConfig) -> None:
        self._spec = spec
        self.sampler = EmbeddedSampler(spec, config)
        self.work = self.sampler.work
        self.wake = self.sampler.wake
        self._meter = TokenMeter()
        # An update donates the trained weights, so a sampler that runs meanwhile needs its own.
        self._copies = config.max_staleness or spec.dtype != "float32"

    def load(self, weights: Weights, version: int) -> Metrics:
        self.sampler.set_weights({}, version)  # frees the old copy first
        if self._copies:
            weights = weights | snapshot(self._spec, self._spec.split(weights)[0], self._spec.dtype)
        self.sampler.set_weights(weights, version)
        return {}

    def metrics(self) -> Metrics:
        return self._meter.read(computed=self.sampler.computed_tokens, recomputed=self.sampler.recomputed_tokens)
