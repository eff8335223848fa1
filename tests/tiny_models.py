"""Tiny models built by transformers, the same models in our learner, and episodes to feed both."""

import dataclasses

import jax
import numpy as np
import torch
import transformers

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import resolve
from mtgrpo_jax.learn.step import TrainState
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.files.load import load_weights
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout

torch.set_num_threads(1)  # on several, a process's first cosine can be off by 1e-4: pytorch/pytorch#188792

VOCAB = 320  # beyond the tokenizer's 265, as with Qwen
HYBRID = {
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
FAMILIES = {
    "qwen2": (transformers.Qwen2Config, {"tie_word_embeddings": True}),
    "qwen3": (transformers.Qwen3Config, {"tie_word_embeddings": False, "attention_bias": True}),
    "llama": (
        transformers.LlamaConfig,
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "qwen3_moe": (
        transformers.Qwen3MoeConfig,
        {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "qwen3_5": (transformers.Qwen3_5TextConfig, HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        transformers.Qwen3_5MoeTextConfig,
        HYBRID
        | {
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 128,
        },
    ),
    # Most test episodes are longer than this window, and this limit is often reached.
    "gpt_oss": (
        transformers.GptOssConfig,
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "intermediate_size": 64,
            "sliding_window": 12,
            "swiglu_limit": 1.0,
            "max_position_embeddings": 131072,
        },
    ),
}


def build_model(folder, family, *, shard_size="1GB", multimodal=False, **changes):
    """Biases and norms are random too, so that leaving one out shows. `multimodal` is Qwen3.5's own form."""
    config_class, options = FAMILIES[family]
    tokenizer = byte_tokenizer()
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = config_class(**(sizes | options | changes))
    model = _with_vision(config) if multimodal else transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and (not family.startswith("qwen3_5") or "linear_attn" in name)  # else it is 1 + w
        # With this decay a state lasts for dozens of tokens, so a wrong one shows.
        torch.nn.init.normal_(
            parameter, mean=-3.0 if "A_log" in name else float(is_scale), std=0.5 if "conv1d" in name else 0.1
        )
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return folder


def _with_vision(text):
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": text.hidden_size,
    }
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def torch_model(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.get_input_embeddings().padding_idx = None  # we train that row too
    return model


def torch_logprobs(model, episodes, temperature=1.0):
    """Of each sampled token, one episode at a time."""
    rows = []
    for episode in episodes:
        ids, at = torch.tensor(episode.token_ids), torch.tensor(episode.sampled_positions)
        rows.append((model(ids[None]).logits[0] / temperature).log_softmax(-1)[at - 1, ids[at]])
    return torch.cat(rows)


def make_learner(folder, settings=(), *, devices=1, **spec_changes):
    config = resolve(
        {"model.name": str(folder), "train.micro_batch_tokens": 256, "model.lora_rank": 0} | dict(settings)
    )
    source = find_model(config.model.name).stretched(config.model.yarn_factor)
    layout = make_layout(config.mesh, source.architecture, jax.devices()[:devices])
    spec = make_spec(config.model, source.architecture, layout, value_head=config.algo.advantage == "gae")
    spec = dataclasses.replace(spec, **spec_changes)
    return Learner(config, spec, load_weights(spec, source.weight_files(), seed=config.seed))


def perturb(learner, scale=0.02, seed=0):
    """Moves the trained weights, as training would: the same way on any mesh."""
    rng = np.random.default_rng(seed)
    trained = {
        name: jax.device_put(
            np.asarray(weight) + rng.normal(0, scale, weight.shape).astype(np.float32), weight.sharding
        )
        for name, weight in sorted(learner.state.trained.items())
    }
    learner.state = TrainState(trained, learner.state.optimiser)
    return learner


def random_groups(seed, sizes=(4, 3, 4), longest_turn=9):
    """Episodes that share a system prompt, a question and sometimes whole turns; some are equal or a prefix."""
    rng = np.random.default_rng(seed)

    def tokens(most, least=1):
        return rng.integers(0, VOCAB, rng.integers(least, most + 1)).tolist()

    system, groups = tokens(20, 5), []
    for group, size in enumerate(sizes):
        prompt = system + tokens(8)
        choices = [[(tokens(6), tokens(longest_turn)) for _ in range(2)] for _ in range(3)]
        choices[0][1] = (choices[0][0][0], choices[0][0][1][:-1] + tokens(3))  # branches inside a turn
        groups.append([])
        for index in range(size):
            episode = Episode(Task(str(group), []), group, index, token_ids=list(prompt), reward=float(rng.random()))
            for options in choices[: rng.integers(1, 4)]:
                context, sampled = options[rng.integers(2)]
                if episode.turns:
                    episode.turns[-1].reward = float(rng.integers(2))
                start = len(episode.token_ids) + len(context)
                episode.token_ids += context + sampled
                episode.turns.append(Turn(start, start + len(sampled)))
            episode.logprobs = rng.normal(-6, 0.7, len(episode.token_ids)).tolist()
            groups[-1].append(episode)
    return groups


def awkward_groups(seed):
    """Groups with an unscored episode, of one, with equal rewards, wholly unscored, and two plain ones."""
    mixed, _, equal, lost, *_ = groups = random_groups(seed, sizes=(4, 1, 3, 2, 3, 5))
    for episode in [mixed[1], *lost]:
        episode.reward, episode.end_reason = None, "fault"
    for episode in equal:
        episode.reward = 0.1
        for turn in episode.turns:
            turn.reward = 0.0
    return groups


def flat(groups):
    return [episode for group in groups for episode in group]


def relative_error(got, wanted):
    """Of two dicts of arrays, as one vector."""
    assert got.keys() == wanted.keys()
    norm = np.sqrt(sum(np.sum(np.asarray(x, np.float64) ** 2) for x in wanted.values()))
    assert norm > 0
    return np.sqrt(sum(np.sum((np.asarray(got[k], np.float64) - np.asarray(wanted[k])) ** 2) for k in wanted)) / norm
