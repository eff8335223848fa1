"""Our model in transformers, with the same weights and the same adapters."""

import contextlib
import functools
import importlib.util
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.hf_names import hf_names
from mtgrpo_jax.model.spec import ModelSpec, Weights

_PACKED = "packed_sdpa"


class TorchModel:
    """The frozen weights are views of JAX's arrays, so they take no memory. Adapters are float32, as ours are."""

    def __init__(
        self, hf_config: dict[str, Any], spec: ModelSpec, frozen: Weights, adapters: dict[str, np.ndarray], rate: float
    ) -> None:
        if spec.layout.on_gpu and not torch.cuda.is_available():
            raise UserError("This PyTorch does not see the GPU. Install a build for CUDA.")
        self.device, self.dtype = torch.device("cuda" if spec.layout.on_gpu else "cpu"), getattr(torch, spec.dtype.name)
        AttentionInterface.register(_PACKED, _packed_attention)
        with self.device:
            config = AutoConfig.for_model(**hf_config)
            self.base = AutoModelForCausalLM.from_config(config, dtype=self.dtype, attn_implementation=_PACKED)
        self.layers = self.base.requires_grad_(False).train().model.layers
        for name, array in frozen.items():
            tensor = torch.from_dlpack(array)
            parts = [layer.t() for layer in tensor] if name.startswith("layers.") else [tensor]
            for path, part in zip(hf_names(name, len(self.layers)), parts, strict=True):
                self.base.get_parameter(path).data = part

        self.lora = "PEFT" if importlib.util.find_spec("peft") else "plain, as PEFT is not installed"
        self.whole = (_add_peft if self.lora == "PEFT" else _add_plain_lora)(self.base, spec)
        for name, stacked in adapters.items():
            for layer, matrix in zip(self.layers, torch.from_numpy(stacked).to(self.device), strict=True):
                layer.get_parameter(f"{name.removeprefix('layers.')}.default.weight").data.copy_(matrix.T)
        self._trained = [weight for weight in self.base.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, lr=rate, weight_decay=0, fused=True)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def hidden(self, rows: list[list[int]]) -> torch.Tensor:
        """The last hidden states of these rows, laid end to end with no padding."""
        ids = torch.from_numpy(np.concatenate(rows)).to(self.device)
        positions = torch.from_numpy(np.concatenate([np.arange(len(row)) for row in rows])).to(self.device)
        with self.autocast():
            outputs = self.base.model(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, row_lengths=list(map(len, rows))
            )
        return outputs.last_hidden_state[0]

    def logprobs(self, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.base.lm_head(hidden).log_softmax(-1, dtype=torch.float32).gather(-1, ids[:, None])[:, 0]

    def recompute(self, layers: int) -> None:
        for layer in self.layers[:layers]:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def apply_gradient(self) -> float:
        """Gives its norm before clipping. Reading that waits for the device."""
        norm = torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return float(norm)


def _packed_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: None, *, row_lengths: list[int], **options: Any
) -> tuple[torch.Tensor, None]:
    """Causal attention within each row.

    cuDNN's flash attention is the faster on an H100, but builds a kernel for each length. So it takes only long
    rows, where that pays, and FlashAttention-2 takes the others.
    """
    kernels = [SDPBackend.CUDNN_ATTENTION] * (query.is_cuda and min(row_lengths) > 8192) + [SDPBackend.FLASH_ATTENTION]
    # Cut and joined along the tokens with the heads behind them, which is how they lie in memory.
    rows = zip(*(x.transpose(1, 2).split(row_lengths, dim=1) for x in (query, key, value)), strict=True)
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=options["scaling"], enable_gqa=True
    )
    with sdpa_kernel(kernels, set_priority=True):
        outputs = [attend(*(x.transpose(1, 2) for x in row)).transpose(1, 2) for row in rows]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


def _add_peft(model: Any, spec: ModelSpec) -> Any:
    import peft

    lora = peft.LoraConfig(r=spec.lora_rank, lora_alpha=spec.lora_alpha, target_modules=list(spec.lora_targets))  # type: ignore[arg-type]
    wrapped = peft.get_peft_model(model, lora)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # or each input goes to float32, and autocast brings it back
    return wrapped


def _add_plain_lora(model: Any, spec: ModelSpec) -> Any:
    """With PEFT's names for the matrices."""

    def add_adapter(linear: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        return output.add(linear.lora_B.default(linear.lora_A.default(*inputs)), alpha=spec.lora_scale)

    for name, linear in list(model.named_modules()):
        if name.endswith(spec.lora_targets):
            shapes = {"lora_A": (linear.in_features, spec.lora_rank), "lora_B": (spec.lora_rank, linear.out_features)}
            for side, shape in shapes.items():
                matrix = torch.nn.Linear(*shape, bias=False, device=linear.weight.device, dtype=torch.float32)
                linear.add_module(side, torch.nn.ModuleDict({"default": matrix}))
            linear.register_forward_hook(add_adapter)
    return model
