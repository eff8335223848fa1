"""The update as lean as eager PyTorch gets without sharing prefixes.

Rows are packed with no padding, the head runs only where a token was sampled, and a layer is recomputed only if a
row would not fit otherwise.
"""

import gc
import os
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_speed.torch_model import TorchModel
from benchmarks.turns import Update
from mtgrpo_jax.episode import Episode

_MOST_TOKENS = 16384  # in a micro-batch; these fill any card's cores
_HEAD_TOKENS = 1024  # at once
_HEAD_BYTES = 4 * 2**30  # for their logits in three forms, and for the libraries' workspaces
_USABLE = 0.85  # of the memory that is left, as the allocator leaves gaps
_PROBE_TOKENS = 512


def lean_update(
    model: TorchModel, episodes: list[Episode], advantages: list[float], room: int | None = None
) -> tuple[Update, dict[str, Any]]:
    """`room` is the tokens whose activations fit in memory, which is measured if it is not given."""
    room, layers = room or tokens_that_fit(model), len(model.layers)
    longest = max(len(episode.token_ids) for episode in episodes)
    # Recomputing takes the room of one layer, and the inputs of all recomputed layers about that of another.
    recomputed = 0 if longest <= room else min(layers, layers - layers * room // longest + 2)
    model.recompute(recomputed)
    budget = max(longest, min(room, _MOST_TOKENS))
    sampled = sum(len(episode.sampled_positions) for episode in episodes)

    def update() -> float:
        for numbers in micro_batches([len(episode.token_ids) for episode in episodes], budget):
            _accumulate(model, [episodes[n] for n in numbers], [advantages[n] / sampled for n in numbers])
        return model.apply_gradient()

    return update, {"lora": model.lora, "budget": budget, "recomputed_layers": recomputed}


def micro_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """The longest rows first, each into the first micro-batch that has room."""
    batches: list[list[int]] = []
    for number in np.argsort(lengths)[::-1].tolist():
        fitting = (batch for batch in batches if sum(lengths[n] for n in batch) + lengths[number] <= budget)
        if (batch := next(fitting, None)) is None:
            batches.append(batch := [])
        batch.append(number)
    return batches


def _accumulate(model: TorchModel, episodes: list[Episode], weights: list[float]) -> None:
    """The head goes forward and backward a part at a time, so that the logits of all tokens never exist at once."""
    starts = np.cumsum([0] + [len(episode.token_ids) for episode in episodes])
    sampled = [np.array(episode.sampled_positions) for episode in episodes]
    columns = (
        [start + positions - 1 for start, positions in zip(starts, sampled, strict=False)],
        [np.array(episode.token_ids)[positions] for episode, positions in zip(episodes, sampled, strict=True)],
        [np.full(len(positions), weight, np.float32) for weight, positions in zip(weights, sampled, strict=True)],
    )
    places, ids, advantages = (torch.from_numpy(np.concatenate(column)).to(model.device) for column in columns)
    hidden, gradients = model.hidden([episode.token_ids for episode in episodes])[places], []
    for part, own_ids, advantage in zip(
        *(x.split(_HEAD_TOKENS) for x in (hidden.detach(), ids, advantages)), strict=True
    ):
        logprobs = model.logprobs(part.requires_grad_(), own_ids)
        ratio = (logprobs - logprobs.detach()).exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
        gradients += torch.autograd.grad(loss, part)
    hidden.backward(torch.cat(gradients))


def tokens_that_fit(model: TorchModel) -> int:
    """The free memory, over what a short row keeps for the backward pass."""
    kept: dict[int, int] = {}  # bytes, by address

    def count(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # with its graph, it would keep itself alive

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model.hidden([[0] * _PROBE_TOKENS])
    for weight in model.base.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return max(1, int(_USABLE * _free_bytes(model.device) * _PROBE_TOKENS / sum(kept.values())))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] - _HEAD_BYTES
