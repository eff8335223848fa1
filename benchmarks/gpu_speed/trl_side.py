"""The update of TRL's AsyncGRPOTrainer, which packs prefix trees too: its batcher, collator, attention, head and loss.

Its loop takes samples from a vLLM server and sends weights back, so a plain loop stands in for that.
"""

import collections
import contextlib
import itertools
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
from datasets import Dataset
from torch.nn.attention.bias import causal_lower_right
from transformers import PreTrainedTokenizerFast
from trl.trainer import async_grpo_trainer as async_grpo

from benchmarks.gpu_speed.torch_model import TorchModel
from benchmarks.turns import Update
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import UserError


class _WithoutServer(async_grpo.AsyncGRPOTrainer):
    def _init_lora_sync(self, model: Any) -> bool:
        """The only place where making the trainer asks the server anything."""
        return True


def trl_update(
    model: TorchModel, episodes: list[Episode], advantages: list[float], budget: int
) -> tuple[Update, dict[str, Any]]:
    """It gets our token budget, and recomputes every layer, which is its default and ours."""
    if model.lora != "PEFT":
        raise UserError("It needs PEFT for LoRA.")
    samples = [_sample(model, *each) for each in zip(episodes, advantages, strict=True)]
    setup = {"attention": _choose_attention(model), "budget": budget}
    trainer = _trainer(model)
    model.recompute(len(model.layers))
    # The batcher gives a tree away only when a sample does not fit it. This one fits none.
    closing = {"input_ids": np.full(budget, -1), "completion_mask": np.zeros(budget), "group_id": -1}
    collate = async_grpo.DataCollatorForRollout(pad_token_id=0)

    def update() -> float:
        trees = async_grpo.TokenBudgetBatcher([*samples, closing], 1, budget, collections.defaultdict(list))  # type: ignore[arg-type]
        batches = [{name: x.to(model.device) for name, x in collate([rows]).items()} for rows in trees]
        setup["computed_tokens"] = sum(batch["input_ids"].numel() for batch in batches)
        trained = sum(batch["global_n_tokens"][0] for batch in batches)
        for batch in batches:
            with model.autocast():
                loss = trainer.compute_loss(model.whole, batch, num_items_in_batch=trained)
            loss.backward()
        return model.apply_gradient()

    return update, setup


def _trainer(model: TorchModel) -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    # It would ask CUDA for the card's name, for a metric that is not read here, and so could not start on a CPU.
    with tempfile.TemporaryDirectory() as unused, mock.patch.object(async_grpo, "get_peak_flops_per_device"):
        arguments = async_grpo.AsyncGRPOConfig(
            unused,
            score_centering=False,  # which leaves the clipped loss that we have
            bf16=model.dtype == torch.bfloat16,
            use_cpu=model.device.type == "cpu",
            report_to="none",
        )
        return _WithoutServer(
            model.whole,
            reward_funcs=lambda **_: [],
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        )


def _sample(model: TorchModel, episode: Episode, advantage: float) -> dict[str, Any]:
    """TRL's ratio is to the sampler's log-probs. They are this model's own here, so that it is 1, as ours is."""
    ids, sampled = np.array(episode.token_ids), np.array(episode.sampled_positions)
    mask, logprobs = np.zeros(len(ids), np.int64), np.zeros(len(ids), np.float32)
    with torch.no_grad():
        hidden = model.hidden([episode.token_ids])
        for part in np.array_split(sampled, 1 + len(sampled) // 1024):
            targets = torch.from_numpy(ids[part]).to(model.device)
            mask[part], logprobs[part] = 1, model.logprobs(hidden[(part - 1).tolist()], targets).cpu().numpy()
    return {
        "input_ids": ids,
        "completion_mask": mask,
        "old_log_probs": logprobs,
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros(len(ids), np.int64),
        "sampler_ids": np.zeros((len(ids), 0), np.int64),
        "sampler_log_probs": np.zeros((len(ids), 0), np.float32),
        "advantage": advantage,
        "group_id": episode.group,
        "metrics": {},
    }


def _choose_attention(model: TorchModel) -> str:
    """TRL fetches FlashAttention-3 from the hub. Where it is not in the hub's cache, SDPA takes its place."""
    with contextlib.suppress(Exception):
        if model.device.type == "cuda" and async_grpo._flash_attn() is not _STAND_IN:
            return "FlashAttention-3"
    async_grpo._flash_attn = lambda *_: _STAND_IN  # type: ignore[assignment]
    return "SDPA, as FlashAttention-3 is not at hand, so TRL itself is faster than this"


def _segment_attention(
    query: Any, key: Any, value: Any, *, cu_seqlens_q: Any, cu_seqlens_k: Any, softmax_scale: float, **_: Any
) -> torch.Tensor:
    """Each segment's queries are the last of its keys, and see all keys up to their own."""
    queries, keys = (
        [end - start for start, end in itertools.pairwise(x.tolist())] for x in (cu_seqlens_q, cu_seqlens_k)
    )
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in (q, k, v)),
            attn_mask=causal_lower_right(len(q), len(k)),
            scale=softmax_scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
        for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    ]
    return torch.cat(outputs)


_STAND_IN = SimpleNamespace(flash_attn_varlen_func=_segment_attention)
