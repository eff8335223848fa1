"""vLLM on the prompts of `decoding.py`. It has no adapter here, which is in its favour."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax

from benchmarks.gpu_speed import Findings, workload
from benchmarks.gpu_speed.decoding import rates
from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.install import find_python, is_cpu_build
from mtgrpo_jax.system.supervisor import tied

_SHARE = 0.75  # of the card, as the embedded sampler has


def measure(*counts: int, small: bool) -> Findings:
    try:
        python = find_python("")
    except UserError:
        raise UserError("vLLM is not installed. `make vllm` installs it.") from None
    on_cpu = is_cpu_build(python)
    if on_cpu != (jax.default_backend() == "cpu"):
        raise UserError("The installed vLLM is not built for the device that JAX uses.")
    from mtgrpo_jax.sampling.vllm.launch import server_environment  # which needs more than the JAX stack

    hf_config, (repeats, tokens) = workload.hf_config("0.6b", small), workload.decoding_rounds(small)
    rounds = [
        [workload.prompts(rows, hf_config["vocab_size"], small, rows + seed) for seed in range(repeats)]
        for rows in counts
    ]
    options = {"dtype": "bfloat16", "gpu_memory_utilization": _SHARE}
    if on_cpu:
        options = {"dtype": "float32", "enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": 2**26}
    options |= {"max_model_len": 4096, "max_num_seqs": max(counts)}
    gpus = SidecarGpus(() if on_cpu else (os.environ["CUDA_VISIBLE_DEVICES"],))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(hf_config | {"architectures": ["Qwen3ForCausalLM"]}))
        (folder / "job.json").write_text(json.dumps({"options": options, "tokens": tokens, "rounds": rounds}))
        command = tied([str(python), str(Path(__file__).with_name("vllm_program.py")), scratch])
        environment = server_environment(Config(), gpus, 0)
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if done.returncode:
            print(done.stdout.decode(errors="replace")[-3000:], flush=True)
            raise RuntimeError(f"vLLM ended with status {done.returncode}. The end of its output is above.")
        found = json.loads((folder / "times.json").read_bytes())
    batches = [rates(own[0], tokens, times) for own, times in zip(rounds, found["times"], strict=True)]
    yield {"version": found["version"], "batches": batches}
