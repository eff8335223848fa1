"""What a run needs from its servers, and the command line that starts one."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.model.architecture import Architecture, Recurrent
from mtgrpo_jax.model.dtype import AMPERE, compute_dtype
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.hardware import unmet_prerequisites
from mtgrpo_jax.sampling.vllm.install import SERVER_MODULE, find_python

_MOST_RECURRENT_SEQUENCES = 256
_EXTENSION_FOLDER = Path(__file__).parents[2] / "rollout" / "vllm" / "extension"
_MIXTURES = "--worker-extension-cls=mtgrpo_worker.Mixtures"
_ADAPTERS = "--worker-extension-cls=mtgrpo_adapters.Adapters"  # includes the former
MIXTURE_ADVICE = f"A mixture of experts also needs {_MIXTURES} and PYTHONPATH={_EXTENSION_FOLDER}."
ADAPTER_ADVICE = f"Start it with {_ADAPTERS} and PYTHONPATH={_EXTENSION_FOLDER}."

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank allows
_COLDEST, _HOTTEST = 0.01, 2.0  # vLLM raises a lower temperature and refuses a higher one
_SHORTEST_CONTEXT = 32  # room for a probe
_CPU_CACHE_BYTES = 2 * 2**30
_CPU_HEAD_DIMS = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_SET_ELSEWHERE = {
    "--model": "model.name",
    "--host": "vllm.urls, with a server of your own,",
    "--port": "vllm.urls, with a server of your own,",
    "--uds": "vllm.urls, with a server of your own,",
    "--tensor-parallel-size": "vllm.tensor_parallel",
    "-tp": "vllm.tensor_parallel",
    "--gpu-memory-utilization": "vllm.memory_share",
    "--api-key": "VLLM_API_KEY",
}


@dataclass(frozen=True)
class Serving:
    dtype: str
    context: int  # tokens
    adapter_rank: int  # the server's slot for adapters; 0 if it gets whole weights, with any LoRA merged
    # vLLM's tempered log-probs are renormalised over the nucleus, and its raw ones ignore the temperature. So with
    # top_p below 1 it reports raw ones, from weights that give logits already divided by this. Else it is None.
    folded_temperature: float | None
    mixture: bool = False  # its weights load through our worker extension
    unpacks_mxfp4: bool = False  # the checkpoint's experts are packed, but whole weights have them plain


def plan_serving(config: Config, gpus: SidecarGpus, architecture: Architecture | None = None) -> Serving:
    rollout, rank = config.rollout, config.model.lora_rank
    # On a CPU, vLLM is slower in bfloat16 as well as less exact. But its DeltaNet takes nothing else.
    on_cpu = "bfloat16" if architecture and architecture.recurrent else "float32"
    dtype = compute_dtype(config.model.dtype, gpus.capability) if gpus.names else on_cpu
    # vLLM's LoRA kernels take 16-bit types only on a GPU, and copy the adapter for each token on a CPU.
    adapters = rank and (config.vllm.urls or (gpus.names and dtype == "bfloat16"))
    targets = architecture.lora_targets(config.model.lora_targets) if architecture and rank else ()
    if "in_proj_z" in targets and "in_proj_qkv" not in targets:  # vLLM packs the two, and needs the first
        adapters = False
    # vLLM adds an expert's adapter to a rounded product, which loses a small update. But merging would unpack MXFP4.
    if architecture and "experts" in targets and not architecture.mxfp4:
        adapters = False
    folded = rollout.temperature if rollout.top_p < 1 else None
    coldest, hottest = _COLDEST * (folded or 1), _HOTTEST * (folded or 1)
    for name, temperature in (("rollout", rollout.temperature), ("eval", config.eval.temperature)):
        if temperature and not coldest <= temperature <= hottest:
            when = f" with rollout.top_p below 1 and rollout.temperature={folded:g}" if folded else ""
            raise UserError(f"{name}.temperature={temperature:g}: vLLM takes {coldest:g} to {hottest:g}{when}.")
    slot = next((slot for slot in _RANKS if slot >= rank), 0) if adapters else 0
    unpacks_mxfp4 = bool(architecture and architecture.mxfp4 and not slot)
    if unpacks_mxfp4 and config.vllm.urls:
        raise UserError(f"vllm.urls: a server that holds MXFP4 needs a model.lora_rank from 1 to {_RANKS[-1]}.")
    return Serving(
        dtype=dtype,
        context=max(rollout.max_episode_tokens, _SHORTEST_CONTEXT),
        adapter_rank=slot,
        folded_temperature=folded,
        mixture=bool(architecture and architecture.experts),
        unpacks_mxfp4=unpacks_mxfp4,
    )


def write_blank_model(source: ModelSource, folder: Path) -> Path:
    """The model without its packing and its weights. A server starts on it, and the first sync fills it."""
    hf_config = {key: value for key, value in source.hf_config.items() if key != "quantization_config"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(hf_config), encoding="utf-8")
    except OSError as error:
        raise RunStopped(f"vLLM cannot be started: {error}") from error
    return folder


def server_command(
    config: Config, source: ModelSource, serving: Serving, gpus: SidecarGpus, blank_model: Path | None = None
) -> list[str]:
    """Returns the command that starts a server. `ServerProcess` adds the socket."""
    for problem in obstacles(config, source, serving, gpus):
        raise UserError(problem)
    command = [
        *(str(find_python(config.vllm.python)), "-m", SERVER_MODULE),
        f"--model={(blank_model or source.weight_files()[0].parent).absolute()}",
        "--served-model-name=policy",
        f"--dtype={serving.dtype}",
        f"--max-model-len={serving.context}",
        f"--tensor-parallel-size={config.vllm.tensor_parallel}",
        f"--logprobs-mode={'raw' if serving.folded_temperature else 'processed'}_logprobs",
        "--generation-config=vllm",
        "--enable-scale-out",
        "--enable-prompt-tokens-details",
        "--skip-tokenizer-init",
        "--disable-uvicorn-access-log",
    ]
    users_overrides, users_arguments = _split_overrides(config.vllm.args)
    overrides = source.hf_overrides | {"head_dtype": "float32"}  # as the trainer's
    if source.architecture.tied_head and not gpus.names:
        # On a CPU a reload leaves a tied head as it was. So the server has its own, empty until the first sync.
        overrides["tie_word_embeddings"] = False
        command.append(f"--model-loader-extra-config={json.dumps({'enable_weights_track': False})}")
    command.append(f"--hf-overrides={json.dumps(overrides | users_overrides)}")
    if blank_model:
        command.append("--load-format=dummy")
    if serving.adapter_rank:
        command += ["--enable-lora", f"--max-lora-rank={serving.adapter_rank}", _ADAPTERS]
    elif serving.mixture:
        command.append(_MIXTURES)
    if serving.adapter_rank and (serving.mixture or source.architecture.recurrent):
        command += _adapter_options(config, source.architecture)
    if source.architecture.multimodal:
        command.append("--language-model-only")
    if source.architecture.recurrent and gpus.names:  # it does not start with fewer states than its 1,024 sequences
        episodes = config.train.groups_per_step * config.rollout.group_size * (1 + config.rollout.max_staleness)
        command.append(f"--max-num-seqs={min(episodes, _MOST_RECURRENT_SEQUENCES)}")
    device = [f"--gpu-memory-utilization={gpus.memory_share}"] if gpus.names else _cpu_options(config, source, serving)
    return [*command, *device, *users_arguments]


def _split_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The user's --hf-overrides, and the other arguments. vLLM keeps only the last of two, which would drop ours."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--hf-overrides", "--hf_overrides", type=json.loads, default={})
    with contextlib.suppress(argparse.ArgumentError):
        known, others = parser.parse_known_args(arguments)
        is_dotted = any(other.replace("_", "-").startswith("--hf-overrides.") for other in others)
        if isinstance(known.hf_overrides, dict) and not is_dotted:
            return known.hf_overrides, others
    raise UserError("""vllm.args: Give --hf-overrides one JSON object, as in --hf-overrides={"name": 1}.""")


def _adapter_options(config: Config, arch: Architecture) -> list[str]:
    targets = arch.lora_targets(config.model.lora_targets)
    options = ["--lora-target-modules", *targets]  # or it keeps room for an adapter on every expert and convolution
    if "experts" in targets and config.vllm.tensor_parallel > 1:
        options.append("--enable-expert-parallel")  # it would cut a padded expert and its adapter at different places
    return options


def obstacles(config: Config, source: ModelSource, serving: Serving, gpus: SidecarGpus) -> Iterator[str]:
    for argument in config.vllm.args:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag in _SET_ELSEWHERE:
            yield f"vllm.args may not hold {flag}. Set {_SET_ELSEWHERE[flag]} instead."
    if serving.dtype == "bfloat16" and gpus.capability < AMPERE:
        yield (
            f"model.dtype=bfloat16: vLLM needs an A100 or later for it, and its GPU has compute capability "
            f"{gpus.capability}. Use auto or float32."
        )
    arch, hf_config = source.architecture, source.hf_config
    if arch.heads % config.vllm.tensor_parallel:
        yield f"vllm.tensor_parallel={config.vllm.tensor_parallel} does not divide the model's {arch.heads} heads."
    rope = source.rope_config
    # vLLM would load these without a word, and then compute another model or crash.
    if hf_config["model_type"] == "qwen2" and arch.head_dim * arch.heads != arch.hidden:
        yield "vLLM ignores the head_dim of a Qwen2, and this one's is not the usual. Use rollout.engine=jax."
    if hf_config["model_type"] in ("qwen3", "qwen3_moe") and arch.output_bias:
        yield "vLLM drops the o_proj bias of a Qwen3 with attention_bias. Use rollout.engine=jax."
    if hf_config["model_type"] == "gpt_oss":
        for assumption in _broken_gpt_oss_assumptions(source, rope):
            yield f"vLLM runs gpt-oss only with {assumption}. Use rollout.engine=jax."
    if arch.recurrent:
        yield from _recurrent_obstacles(config, arch, arch.recurrent, serving, gpus)
    if not gpus.names and arch.head_dim not in _CPU_HEAD_DIMS:
        yield f"vLLM has no CPU kernel for heads of {arch.head_dim} channels. Use rollout.engine=jax."
    if not gpus.names and arch.experts and (arch.hidden % 32 or arch.intermediate % 32):
        yield "vLLM on a CPU needs experts whose sizes are multiples of 32. Use rollout.engine=jax."


def _recurrent_obstacles(
    config: Config, arch: Architecture, sizes: Recurrent, serving: Serving, gpus: SidecarGpus
) -> Iterator[str]:
    if serving.dtype == "float32":
        yield "vLLM runs DeltaNet in bfloat16 only. Use model.dtype=auto on an A100 or later, or rollout.engine=jax."
    if sizes.key_heads % (width := config.vllm.tensor_parallel):
        yield f"vllm.tensor_parallel={width} does not divide DeltaNet's {sizes.key_heads} key heads."
    if not gpus.names and (sizes.key_dim != sizes.value_dim or sizes.key_dim % 32):
        yield "vLLM on a CPU needs DeltaNet's keys and values of one size, a multiple of 32. Use rollout.engine=jax."
    if arch.output_bias:
        yield "vLLM drops the biases of a Qwen3.5 with attention_bias. Use rollout.engine=jax."


def machine_obstacles(config: Config, gpus: SidecarGpus) -> Iterator[str]:
    """What this host lacks to start a server. The server itself would say so only once the first sync waits for it."""
    if gpus.names:
        python, environment = find_python(config.vllm.python), server_environment(config, gpus, 0)
        yield from unmet_prerequisites(python, environment, gpus.capability)


def _broken_gpt_oss_assumptions(source: ModelSource, rope: dict[str, Any]) -> list[str]:
    """vLLM has these in its code, as the published models have them, and does not read them from the config."""
    arch, slides = source.architecture, [kind == "sliding_attention" for kind in source.hf_config["layer_types"]]
    holds = {
        "rms_norm_eps=1e-5": arch.norm_eps == 1e-5,
        "swiglu_limit=7 and swiglu_alpha=1.702": arch.clamped_swiglu == (1.702, 7),
        "attention_bias and an untied head": arch.qkv_bias and not arch.tied_head,
        "a sliding window in every other layer, from the first": all(slides[::2]) and not any(slides[1::2]),
        "YaRN that names beta_fast and beta_slow": {"beta_fast", "beta_slow"} <= rope.keys(),
    }
    return [assumption for assumption, is_true in holds.items() if not is_true]


def _cpu_options(config: Config, source: ModelSource, serving: Serving) -> list[str]:
    arch = source.architecture
    episode_bytes = serving.context * arch.attention_layers * arch.kv_heads * arch.head_dim * 2 * 4
    if sizes := arch.recurrent:  # an attention layer's blocks are as large as a state, and the last is partly empty
        state = sizes.heads * sizes.key_dim * sizes.value_dim + sizes.conv_width * sizes.channels
        episode_bytes += arch.layers * state * 4
    episodes = config.train.groups_per_step * config.rollout.group_size * (1 + config.rollout.max_staleness)
    options = [
        "--enforce-eager",
        "--no-enable-chunked-prefill",  # a seeded prompt that is split kills the CPU server
        "--block-size=32",  # only whole blocks are reused
        f"--kv-cache-memory-bytes={max(min(episodes * episode_bytes, _CPU_CACHE_BYTES), 2 * episode_bytes)}",
    ]
    if arch.recurrent:
        options.append("--no-enable-prefix-caching")  # it keeps states only where it may split a prompt
    return options


def server_environment(config: Config, gpus: SidecarGpus, replica: int) -> dict[str, str]:
    # The trainer's packages must not shadow vLLM's, and a start without cached bytecode takes three times as long.
    dropped = ("PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    fixed = {
        "PATH": os.pathsep.join([str(find_python(config.vllm.python).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": str(_EXTENSION_FOLDER),
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        # A replica's workers open ports of their own.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    width = config.vllm.tensor_parallel
    if gpus.names:
        fixed["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.names[replica * width : (replica + 1) * width])
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # with top_p below 1, that sampler is compiled with nvcc
    else:
        sharers = config.vllm.replicas * width * (2 if config.rollout.max_staleness else 1)
        defaults |= {
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // sharers)),
            "OMP_WAIT_POLICY": "PASSIVE",  # a thread that spins takes a core from the trainer or the tools
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine is its own worker: one process fewer to start
        }
    return defaults | inherited | fixed
