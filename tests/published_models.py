"""The sizes in the config.json of each model that a recipe names, and its published count of parameters."""

import json
import re
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
GPU_RECIPES = sorted({path.stem for path in (REPOSITORY / "configs").glob("*.py")} - {"quickstart", "smoke"})

_SIZES = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)


def _config(*sizes, **others):
    return dict(zip(_SIZES, sizes, strict=True)) | others


def _gpt_oss(layers, experts):
    return _config(
        *("gpt_oss", 201088, 2880, 2880, layers, 64, 8, 64, False),
        num_local_experts=experts,
        num_experts_per_tok=4,
        attention_bias=True,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * (layers // 2),
        quantization_config={"quant_method": "mxfp4"},
    )


def _qwen3_5(family, hidden, intermediate, layers, heads, kv_heads, value_heads, tied, **others):
    """Its count of parameters is the decoder's, without the vision tower and `mtp`."""
    text = _config(
        *(f"{family}_text", 248320, hidden, intermediate, layers, heads, kv_heads, 256, tied),
        linear_num_value_heads=value_heads,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
    )
    return {"model_type": family, "tie_word_embeddings": tied, "text_config": text | others}


_QWEN3_5_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": (_config("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, True), 1_543_714_304),
    "Qwen/Qwen2.5-7B-Instruct": (_config("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False), 7_615_616_512),
    "Qwen/Qwen3-0.6B": (_config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True), 596_049_920),
    "Qwen/Qwen3-1.7B": (_config("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True), 1_720_574_976),
    "Qwen/Qwen3-4B": (_config("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True), 4_022_468_096),
    "Qwen/Qwen3-8B": (_config("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False), 8_190_735_360),
    "Qwen/Qwen3-14B": (_config("qwen3", 151936, 5120, 17408, 40, 40, 8, 128, False), 14_768_307_200),
    "Qwen/Qwen3-30B-A3B": (
        _config("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, False, **_QWEN3_EXPERTS),
        30_532_122_624,
    ),
    "Qwen/Qwen3.5-0.8B": (_qwen3_5("qwen3_5", 1024, 3584, 24, 8, 2, 16, True), 752_393_024),
    "Qwen/Qwen3.5-4B": (_qwen3_5("qwen3_5", 2560, 9216, 32, 16, 4, 32, True), 4_205_751_296),
    "Qwen/Qwen3.5-9B": (_qwen3_5("qwen3_5", 4096, 12288, 32, 16, 4, 32, False), 8_953_803_264),
    "Qwen/Qwen3.5-35B-A3B": (
        _qwen3_5("qwen3_5_moe", 2048, 0, 40, 16, 2, 32, False, **_QWEN3_5_EXPERTS),
        34_660_610_688,
    ),
    "meta-llama/Llama-3.2-3B-Instruct": (_config("llama", 128256, 3072, 8192, 28, 24, 8, 128, True), 3_212_749_824),
    "openai/gpt-oss-20b": (_gpt_oss(24, 32), 20_914_757_184),
    "openai/gpt-oss-120b": (_gpt_oss(36, 128), 116_829_156_672),
}


def config_folder(folder, name):
    """A model folder that holds nothing but that config."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name][0]))
    return folder


def documented(recipe):
    """The tokens at once and the GiB in a recipe's row of the docs' table."""
    page = (REPOSITORY / "docs" / "models.md").read_text()
    row = re.search(rf"^\| `{recipe}` .* \| ([\d,]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", page, re.MULTILINE)
    figures = (float(figure.replace(",", "")) for figure in row.groups())
    return dict(zip(("tokens", "planned", "compiled", "limit"), figures, strict=True))
