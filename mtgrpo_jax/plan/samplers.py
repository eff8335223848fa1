"""What a sampler holds on each device: the embedded one inside JAX's share, and vLLM inside its own."""

import dataclasses
from typing import NamedTuple

from mtgrpo_jax.config import Config
from mtgrpo_jax.model.cache_attention import PLAIN_BLOCK
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.delta_states import state_shapes
from mtgrpo_jax.model.spans import part_bytes
from mtgrpo_jax.model.spec import ModelSpec
from mtgrpo_jax.plan.activations import activation_bytes, delta_rule_bytes, expert_rows_bytes, largest_shape
from mtgrpo_jax.plan.trainer import GIB, in_compute_type, shard_bytes
from mtgrpo_jax.sampling.embedded.bursts import PREFILL_TOKENS
from mtgrpo_jax.sampling.embedded.decoding import token_bytes
from mtgrpo_jax.sampling.embedded.sampler import cache_tokens
from mtgrpo_jax.sampling.embedded.state_cache import sequences_with_states, state_count

_LOGIT_COPIES = 2  # in float32: the logits, and those scaled by the temperature
_PREFILL_CHUNKS = 96  # its tokens fill 32, and each of its runs may begin another
_VLLM_WORKING = 3 * GIB  # an allowance for its activations, CUDA graphs and buffers
_VLLM_STATES = 2  # for each running episode, with prefix caching
_MXFP4_PADDING = 1.14  # its kernels round the experts' sizes up: by 9% on one GPU, and 14% over two or four


class SamplerBytes(NamedTuple):
    weights: int
    working: int
    cache: int
    cache_tokens: int
    episodes: int  # of the longest kind, that it holds at once. Those that share a prompt need less
    states: int = 0  # the embedded sampler's pool, for recurrent layers

    @property
    def total(self) -> int:
        return self.weights + self.working + self.cache + self.states


def embedded_bytes(config: Config, spec: ModelSpec, jax_limit: int) -> SamplerBytes:
    """It shares the frozen weights. It works between micro-batches, so only what exceeds their activations counts."""
    rollout = config.rollout
    tokens = cache_tokens(spec, rollout, jax_limit)
    trained, _ = spec.split(weight_shapes(spec))
    copy = in_compute_type(spec, shard_bytes(trained)) if rollout.max_staleness or spec.dtype != "float32" else 0
    working = max(0, pass_bytes(spec, rollout.rows) - activation_bytes(spec, largest_shape(config, spec)))
    episodes, states = tokens // rollout.max_episode_tokens, 0
    if spec.architecture.recurrent:
        count = state_count(rollout.rows)
        episodes = min(episodes, sequences_with_states(count, rollout.rows))
        states = shard_bytes(state_shapes(spec, count))
    return SamplerBytes(
        weights=copy,
        working=working if spec.layout.on_gpu else 0,
        cache=tokens * token_bytes(spec),
        cache_tokens=tokens,
        episodes=episodes,
        states=states,
    )


def pass_bytes(spec: ModelSpec, rows: int) -> int:
    """An estimate of the scratch memory of a burst of so many rows, or of a prefill, on a GPU."""
    arch, tensor = spec.architecture, spec.layout.mesh.shape["tensor"]
    logits = rows * arch.vocab * _LOGIT_COPIES * 4
    channels = 2 * arch.hidden + (2 * arch.heads * arch.head_dim + 3 * arch.intermediate) // tensor
    prefill = PREFILL_TOKENS * channels * spec.dtype.itemsize + expert_rows_bytes(spec, PREFILL_TOKENS)
    # The plain form needs half as much without a gradient. The kernel also moves each run's state in and out.
    prefill += int(delta_rule_bytes(spec, _PREFILL_CHUNKS) * (1.5 if spec.delta_kernel else 0.5))
    if spec.cache_kernel:
        prefill += part_bytes(spec, PREFILL_TOKENS, decoding=False)
        return max(logits, part_bytes(spec, rows, decoding=True), prefill)
    gathered = 2 * max(rows, 256) * PLAIN_BLOCK * token_bytes(spec) // arch.attention_layers
    return max(logits, prefill) + gathered


def vllm_bytes(config: Config, spec: ModelSpec, limit: int) -> SamplerBytes:
    """Its cache takes what is left of `limit`, but needs room for an episode. Only MXFP4 reaches it packed."""
    arch, split = spec.architecture, config.vllm.tensor_parallel
    if spec.dtype == "float32":  # it then gets whole weights, with the adapters merged
        spec = dataclasses.replace(spec, lora_rank=0, lora_targets=())
    served = weight_shapes(dataclasses.replace(spec, quantise="none", value_head=False)).values()
    weights = int(sum(x.size * (_MXFP4_PADDING if x.dtype == "uint8" else spec.dtype.itemsize) for x in served) / split)
    per_token = arch.attention_layers * max(1, arch.kv_heads // split) * 2 * arch.head_dim * spec.dtype.itemsize
    if arch.recurrent:  # an episode's states are spread over its tokens
        states = sum(x.size * x.dtype.itemsize for x in state_shapes(spec, _VLLM_STATES))
        per_token += states // split // config.rollout.max_episode_tokens
    tokens = max(config.rollout.max_episode_tokens, (limit - weights - _VLLM_WORKING) // per_token)
    return SamplerBytes(weights, _VLLM_WORKING, tokens * per_token, tokens, tokens // config.rollout.max_episode_tokens)
