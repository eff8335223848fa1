"""Makes vLLM 0.32.0 keep a small adapter's effect in a 16-bit type, as its `--worker-extension-cls`.

vLLM rounds each base product and then adds LoRA's term. A term below half the spacing of bfloat16 values changes
nothing that way. Here the term comes first, and the base product accumulates onto it in float32, as in the trainer.

A worker imports this module before it builds the model, and the import makes the change.
"""

import torch
from mtgrpo_worker import Mixtures
from vllm.config.lora import LoRAConfig
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

_stock_apply = BaseLinearLayerWithLoRA.apply
_stock_hash = LoRAConfig.compute_hash


class Adapters(Mixtures):
    """vLLM mixes this into each worker."""

    def rounds_once(self) -> bool:
        """Lets a run ask whether a server has this extension."""
        return True


def _apply(layer: BaseLinearLayerWithLoRA, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(layer.base_layer.quant_method, UnquantizedLinearMethod):
        return _stock_apply(layer, x, bias)
    weight = layer.base_layer.weight
    rows = x.flatten(0, -2)
    term = layer._apply_lora_to_output(rows, rows.new_zeros(rows.shape[0], weight.shape[0]))
    output = torch.addmm(term, rows, weight.t()).view(*x.shape[:-1], weight.shape[0])
    # The bias comes last: added to the term, it would round that away.
    return output if bias is None else output + bias


BaseLinearLayerWithLoRA.apply = _apply
# vLLM's cache of compiled models must not give us one that a stock server has left there.
LoRAConfig.compute_hash = lambda config: f"{_stock_hash(config)}-rounds-once"
# Otherwise cuBLAS may round the parts of a split product before it sums them.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
# On a CPU, vLLM would repack each matrix for a kernel of its own, and drop `weight`. A convolution must be repacked.
LinearBase._cpu_skip_gemm_dispatch = property(lambda layer: layer.weight.ndim == 2)
