"""Reads a PEFT adapter's folder, and refuses an adapter that is more than plain LoRA on an unchanged base.

Options and tensors are checked against what is known to be harmless, so one that a later PEFT adds is refused too.
"""

import re
from pathlib import Path
from typing import Any, NoReturn

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.tensor_files import TensorFiles
from mtgrpo_jax.system.files import read_json

WEIGHTS = "adapter_model.safetensors"

_HARMLESS_OPTIONS = {
    # These are read or checked below.
    *("peft_type", "r", "lora_alpha", "init_lora_weights", "target_modules"),
    # These only describe the adapter, or how it was trained.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "runtime_config"),
    # What these do shows in the tensors.
    *("exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters", "bias", "ensure_weight_tying"),
    # These do nothing without another option. PEFT ignores fan_in_fan_out for linear layers.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("megatron_core", "fan_in_fan_out"),
}
# The other initialisations, such as PiSSA, OLoRA, CorDA and LoftQ, also rewrite the base's weights.
_HARMLESS_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_LORA_TENSOR = re.compile(
    r"base_model\.model\.(model\.layers\.\d+\.(?:self_attn\.[qkvo]_proj|mlp\.(?:shared_expert\.)?(?:gate|up|down)_proj"
    r"|linear_attn\.(?:in_proj_(?:qkv|z|a|b)|out_proj)"
    r"|mlp\.experts(?:\.base_layer)?))\.lora_[AB]\.weight"
)


def read_adapter(folder: Path) -> tuple[int, float, list[str]]:
    """Returns the adapter's rank, alpha and targets."""
    config = read_json(folder / "adapter_config.json")
    _check_options(folder, config)
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"The adapter {folder} has no {WEIGHTS}. Weights must be in the safetensors format.")
    targets = set()
    for name, in_file in sorted(TensorFiles([folder / WEIGHTS]).names_in_files.items()):
        if not _LORA_TENSOR.fullmatch(name):
            refuse_adapter(folder, f"holds {name}, but only LoRA on attention, MLPs and fused experts can be read")
        module = in_file.removeprefix("base_model.model.").rpartition(".lora_")[0]
        if ".experts" not in module and not _is_targeted(module, config.get("target_modules")):
            raise UserError(f"The adapter {folder} holds {name}, which its target_modules do not name.")
        targets.add("experts" if ".experts" in module else module.rpartition(".")[2])
    if not targets:
        raise UserError(f"The adapter {folder} is empty: its {WEIGHTS} holds no tensors.")
    return config.get("r", 8), config.get("lora_alpha", 8), sorted(targets)  # PEFT's defaults


def refuse_adapter(folder: Path, problem: str) -> NoReturn:
    raise UserError(
        f"The adapter {folder} {problem}. "
        "Merge it with PEFT's merge_and_unload(), and give the saved model in place of the base and its adapter."
    )


def _check_options(folder: Path, config: Any) -> None:
    if not isinstance(config, dict):
        raise UserError(f"{folder / 'adapter_config.json'} must hold a JSON object.")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        refuse_adapter(folder, f"has peft_type={kind}, and only LORA is supported")
    if str(init := config.get("init_lora_weights", True)).lower() not in _HARMLESS_INITS:
        refuse_adapter(folder, f"has init_lora_weights={init}, so it belongs on a base that PEFT has rewritten")
    for option, value in config.items():
        if value and option not in _HARMLESS_OPTIONS:
            refuse_adapter(folder, f"uses {option}, which is not supported")


def _is_targeted(module: str, targets: str | list[str] | None) -> bool:
    """PEFT's rule: a text is a pattern for the whole path, and a list holds ends of paths."""
    if targets is None or targets == "all-linear":
        return True
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, module))
    return any(f".{module}".endswith(f".{target}") for target in targets)
