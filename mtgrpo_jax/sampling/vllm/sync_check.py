"""Shows by log-probs that a server samples from the weights that it was sent. vLLM answers 200 either way.

A real update moves log-probs less than bfloat16's rounding does. So the route is proved once, with weights that are
moved far, and after that a sync only has to stay within a limit that the first measurement sets.

A gap is a mean over the probe's tokens. For a mixture it is their median: where two experts nearly tie, rounding picks
the other one, and a few tokens are far off on a healthy server.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.model.decoder import like_weights
from mtgrpo_jax.model.quantised import unpack
from mtgrpo_jax.model.spec import ModelSpec, Weights, is_expert
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling
from mtgrpo_jax.sampling.vllm.launch import Serving
from mtgrpo_jax.sampling.vllm.replica import Prompt

_ROWS, _PROMPT_TOKENS, _SAMPLED_TOKENS = 8, 6, 4
_HEAT = 1.5  # hot, so that even a confident model samples unlikely ids, whose log-probs show every error
_STRENGTHS = (0.2, 0.8, 3.2)  # the change relative to a weight; a stronger one follows if noise hides a weaker
_MARGIN = 2.0  # the weights that were sent must explain the log-probs this many times better than any fault
_LIMIT_OVER_NOISE = 10.0
_FLOAT32_LIMIT, _BFLOAT16_LIMIT = 1e-3, 0.2  # the least limits: noise grows as a model sharpens
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class Probed(NamedTuple):
    """What one server sampled for the probes, row by row."""

    server: str
    ids: list[list[int]]
    logprobs: list[list[float]]


class Policy(NamedTuple):
    """The trainer's side of the comparison."""

    name: str
    spec: ModelSpec
    logprobs: Callable[[ModelSpec, Weights, list[Episode], float], np.ndarray]  # of sampled ids, at a temperature


# Gives weights to every server, and returns what each then samples.
Send = Callable[[Weights, list[Prompt]], list[Probed]]


class SyncCheck:
    """Checks each weight sync. All hosts call it together with the same results, and so reach the same verdict."""

    def __init__(self, serving: Serving, vocab: int) -> None:
        folded = serving.folded_temperature
        hot = _HEAT * (folded or 1)
        self._temperature, self._wrong_temperature = (folded, hot) if folded else (hot, 1.0)
        self._mode = f"{'raw' if folded else 'processed'}_logprobs"
        prompts = np.random.default_rng(0).integers(min(vocab, 1000), size=(_ROWS, _PROMPT_TOKENS)).tolist()
        sampling = Sampling(_SAMPLED_TOKENS, hot, 1.0, frozenset())
        self._probes = [Prompt(EpisodeKey(0, "probe", 0, row, 0), ids, sampling) for row, ids in enumerate(prompts)]
        self.limit = 0.0  # of the gap; 0 until the route is proved

    def send_and_check(self, policy: Policy, weights: Weights, send: Send) -> float:
        """Returns the worst server's gap. The first call also proves the route."""
        if self.limit:
            return self._within_limit(self._gaps(policy, send(weights, self._probes), weights))
        strength, moved_gaps = self._send_moved_weights(policy, weights, send)
        probed = send(weights, self._probes)
        gaps = self._gaps(policy, probed, weights)
        for server, gap in self._gaps(policy, probed, _moved(policy.spec, weights, strength)).items():
            if gap < gaps[server] / _MARGIN:
                raise RunStopped(f"{server} failed the test of the weight sync: it kept its old weights.")
        # Take the smaller gap as the noise. A weight that failed to sync inflates one of them.
        noise = min(max(gaps.values()), max(moved_gaps.values()))
        exact = policy.spec.dtype == "float32" and _LIMIT_OVER_NOISE * noise < _FLOAT32_LIMIT
        self.limit = _FLOAT32_LIMIT if exact else max(_BFLOAT16_LIMIT, _LIMIT_OVER_NOISE * noise)
        if exact:  # in bfloat16, moved weights are a few times noisier than real ones
            self._within_limit(moved_gaps)
        return self._within_limit(gaps)

    def _within_limit(self, gaps: dict[str, float]) -> float:
        for server, gap in gaps.items():
            if not gap <= self.limit:
                raise RunStopped(
                    f"{server} does not sample from the weights that it was sent: its log-probs are {gap:.2g} from the "
                    f"trainer's on average, and the limit is {self.limit:.2g}. It skipped the update or a part of it."
                )
        return max(gaps.values())

    def _send_moved_weights(self, policy: Policy, weights: Weights, send: Send) -> tuple[float, dict[str, float]]:
        """Sends ever more perturbed weights until all servers clearly follow. Returns that strength and the gaps."""
        for strength in _STRENGTHS:
            moved = _moved(policy.spec, weights, strength)
            probed = send(moved, self._probes)
            gaps = self._gaps(policy, probed, moved)
            margin, server, fault = min(
                (fault_gap / max(gaps[server], 1e-9), server, fault)
                for fault, fault_gaps in self._faults(policy, probed, weights, moved).items()
                for server, fault_gap in fault_gaps.items()
            )
            del moved  # before the next copy is made
            if margin > _MARGIN:
                return strength, gaps
            if margin < 1 / _MARGIN:
                raise RunStopped(f"{server} failed the test of the weight sync: {fault}")
        raise RunStopped(
            f"{server} failed the test of the weight sync: its log-probs are {gaps[server]:.2g} from the trainer's on "
            f"average. Does it serve {policy.name}, unquantised, with --logprobs-mode={self._mode}?"
        )

    def _faults(
        self, policy: Policy, probed: list[Probed], old: Weights, moved: Weights
    ) -> dict[str, dict[str, float]]:
        """Returns, for each known fault, the gaps to the log-probs that a server with that fault would give."""
        faults = {"it kept its old weights.": self._gaps(policy, probed, old)}
        wrong_mode = f"its log-probs are at another temperature. Start it with --logprobs-mode={self._mode}."
        faults[wrong_mode] = self._gaps(policy, probed, moved, self._wrong_temperature)
        if not policy.spec.lora_rank:
            stale = moved | {_HEAD: old.get(_HEAD, old[_EMBEDDING])}
            advice = " On a CPU, vLLM needs a tied head untied." if policy.spec.architecture.tied_head else ""
            untied = replace(policy.spec, architecture=replace(policy.spec.architecture, tied_head=False))
            faults[f"it kept its old output head.{advice}"] = self._gaps(policy._replace(spec=untied), probed, stale)
        if experts := {name: old[name] for name in old if is_expert(name) and policy.spec.trains(name)}:
            faults["it kept its old experts."] = self._gaps(policy, probed, moved | experts)
        return faults

    def _gaps(
        self, policy: Policy, probed: list[Probed], weights: Weights, temperature: float | None = None
    ) -> dict[str, float]:
        episodes = [
            Episode(Task("probe", []), group, row, token_ids=prompt + ids, turns=[Turn(len(prompt), len(prompt + ids))])
            for group, one in enumerate(probed)
            for row, ((_, prompt, _), ids) in enumerate(zip(self._probes, one.ids, strict=True))
        ]
        ours = policy.logprobs(policy.spec, weights, episodes, temperature or self._temperature)
        gaps = np.abs(np.reshape([one.logprobs for one in probed], (len(probed), -1)) - ours.reshape(len(probed), -1))
        averages = np.median(gaps, axis=1) if policy.spec.architecture.experts else gaps.mean(axis=1)
        return {one.server: float(average) for one, average in zip(probed, averages, strict=True)}


def _moved(spec: ModelSpec, weights: Weights, strength: float) -> Weights:
    """Returns the weights with random changes. The copy fits where a gradient would: none is alive during a sync."""
    return weights | _move(spec, *spec.split(weights), strength)


@functools.partial(jax.jit, static_argnames="spec")
def _move(spec: ModelSpec, trained: Weights, frozen: Weights, strength: float) -> Weights:
    moved = {}
    for number, (name, weight) in enumerate(trained.items()):
        change = strength * jax.random.uniform(jax.random.key(number), weight.shape, minval=-(3**0.5), maxval=3**0.5)
        if name.endswith(".lora_B"):  # it starts at zero, so it is sized by what it does to the base
            module = name.removesuffix("lora_B")
            reach = spec.lora_scale * spec.lora_rank**0.5 * _rms(trained[module + "lora_A"])
            moved[name] = weight + change * _rms(_base_sample(spec, frozen, module)) / jnp.maximum(reach, 1e-6)
        else:
            moved[name] = weight * (1 + change)
    return like_weights(spec, moved)


def _base_sample(spec: ModelSpec, frozen: Weights, module: str) -> jax.Array:
    """Enough of a frozen matrix to tell its size: of experts only one, and of a packed one a block of each column."""
    storage, middle = spec.storage(experts=is_expert(module)), len(spec.architecture.layer_numbers(module)) // 2
    if storage == "none":
        return frozen[module + "weight"][middle, 0] if is_expert(module) else frozen[module + "weight"]
    return unpack(storage, frozen[module + "codes"][middle, :1], frozen[module + "scales"][middle, :1], jnp.float32)


def _rms(weight: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(jnp.square(weight.astype(jnp.float32))))
