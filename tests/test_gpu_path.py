"""What can be known of the GPU path without a GPU."""

import json
import re
import subprocess
import sys

import pytest
from published_models import GPU_RECIPES, documented
from running import REPOSITORY, environment

# Kernels are never run here, and how well they are optimised changes no buffer.
QUICK_KERNELS = (
    "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations --xla_llvm_disable_expensive_passes"
)
SHARED_KIB = {80: 163, 90: 227}
KERNELS = {
    name
    for path in (REPOSITORY / "mtgrpo_jax" / "model" / "kernels").glob("*.py")
    for name in re.findall(r"@triton.jit\ndef ([a-z]\w+)\([^)]*\bSTEP:", path.read_text())  # helpers take no tiling
}
WITHOUT_PRODUCTS = {"cache_merge", "delta_convolve", "delta_d_convolved", "delta_d_inputs", "delta_decode"}
needs_triton = pytest.mark.skipif(sys.version_info < (3, 12), reason="the Triton kernels need Python 3.12")
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["mcp", "ml_collections", "jaxtyping", "huggingface_hub", "aiohttp"]))
sys.argv[1:] = ["--small", "--only", sys.argv[1]]
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment(**variables)
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def with_gpu_compiler(*arguments):
    variables = {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / '.venv-gpu'}", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return run(*arguments, XLA_FLAGS=QUICK_KERNELS, TRITON_INTERPRET="0", **variables)


def compiled(*arguments, script="gpu_compile.py"):
    return json.loads(with_gpu_compiler(REPOSITORY / "tests" / script, *arguments))


@pytest.mark.slow
def test_gpu_check_passes_small_on_a_cpu_with_only_the_jax_stack():
    printed = run("-c", WITHOUT_EXTRAS, "dense")
    assert printed.count("\nok ") == 6
    assert printed.count("tokens/s") == 4
    assert re.search(r"planned 0\.00\d+ GiB, measured not reported", printed)


@pytest.mark.soak
def test_gpu_check_passes_small_for_every_feature():
    printed = run("-m", "benchmarks.gpu_check", "--small")
    assert printed.count("planned") == 11
    assert printed.endswith("All 11 cases passed.\n")


@needs_triton
@pytest.mark.soak
def test_gpu_check_passes_small_through_the_kernels():
    printed = run("-m", "benchmarks.gpu_check", "--small", "--triton", "--only", "gpt_oss")
    assert printed.count("kernel against plain arithmetic") == 3


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_the_cards_shared_memory(capability):
    lines = run(REPOSITORY / "tests" / "kernel_compile.py", capability, TRITON_INTERPRET="0").splitlines()
    reports = list(map(json.loads, lines))
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["shared"] <= SHARED_KIB[capability] * 1024, report
        if "float32" not in report["case"]:
            if report["kernel"] not in WITHOUT_PRODUCTS:
                assert report["product"] == ("wgmma" if capability == 90 and report["tile"][0] >= 64 else "mma"), report
            assert report["spilled"] <= 64, report
        if report["case"] == "tree 128" and capability == 90:  # both of its loops prefetch
            assert len(report["copies_in_flight"]) == 2 and min(report["copies_in_flight"]) >= 2, report


@needs_triton
@pytest.mark.slow
def test_the_step_and_the_sampler_fit_one_h100_and_the_sampler_stays_on_it():
    report = compiled(1, 16)
    assert {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} <= set(report["cudnn_calls"])
    assert report["kernel_calls"] == {"tree_forward": 1, "tree_d_queries": 1, "tree_d_keys": 1}
    assert report["kernel_calls_without_keeping"]["tree_forward"] == 2
    assert report["triton_products"] == 0
    assert report["adapted_products"] == {"bf16, beta 1": 7 + 6}  # recomputing a layer needs no down_proj
    assert 1.2 < report["step_gib"] <= 5.1
    kept = 28 * 16384 * 16 * (128 * 2 + 4) / 2**30  # each layer's output and log-sum-exp
    assert report["step_keeping_attention_gib"] - report["step_gib"] == pytest.approx(kept, rel=0.3)
    assert report["sampler_scratch_gib"] < report["cache_gib"] / 10  # the cache is updated in place
    assert report["sampler_kernel_calls"] == [{"grouped_forward": 7, "cache_forward": 1, "cache_merge": 1}] * 2
    assert report["sampler_loops_of_unknown_length"] == 0
    assert report["decoding_copies"] == []


@needs_triton
@pytest.mark.slow
def test_the_checks_at_a_runs_start_compile_for_a_gpu_and_call_every_kernel():
    report = compiled("checks")
    assert report["mismatches"] == 0
    assert report["kernel_calls"].keys() == KERNELS


@pytest.mark.slow
def test_without_the_kernels_the_sampler_compiles_and_the_same_search_finds_its_loop_and_its_copies():
    report = compiled("plain")
    assert report["sampler_kernel_calls"] == [{}, {}]
    assert report["sampler_loops_of_unknown_length"] == 2
    assert report["decoding_copies"]
    assert report["sampler_adapted_products"] == [{"bf16, beta 1": 7}] * 2


@needs_triton
@pytest.mark.slow
def test_each_large_product_accumulates_onto_its_adapters_term():
    wanted = {"split": 7, "packed": 7, "experts": 2}
    assert compiled("adapters") == {name: {"bf16, beta 1": count} for name, count in wanted.items()}


@needs_triton
@pytest.mark.slow
def test_eight_cards_gather_weights_and_not_activations():
    report = compiled(8, 16, "a100")
    assert (report["capability"], len(report["kernel_calls"])) == (80, 3)
    assert not {kind for kind, _ in report["collectives"]} & {"all-to-all", "collective-permute"}
    gathered = [shape for kind, shapes in report["collectives"] if kind == "all-gather" for shape in shapes]
    assert any({1024, 3072} <= set(shape) for shape in gathered)
    for _, shapes in report["collectives"]:
        assert not any({16384, 4096, 16384 * 8} & set(shape) for shape in shapes)  # no axis of tokens
        assert not any(151936 in shape and shape.count(1024) + shape.count(128) != 1 for shape in shapes)  # no logits


@needs_triton
@pytest.mark.slow
def test_without_recomputation_no_product_runs_twice_by_the_estimate():
    flags = "--only", "train_qwen3_0_6b", "--config.model.recompute=false"
    tflop = re.search(r"^  products +[\d,]+ +([\d.]+)", with_gpu_compiler("-m", "benchmarks.estimate", *flags), re.M)
    matrices = 28 * 1024 * (2048 + 1024 + 1024 + 2048 + 3 * 3072)
    assert float(tflop[1]) == pytest.approx(2 * 2 * 16384 * matrices / 1e12, rel=0.01)  # forward, and backward to x


def compiled_recipe(recipe, *flags):
    report = compiled(recipe, *flags, script="recipe_compile.py")
    print(recipe, report)
    assert report["compiled_gib"] < report["limit_gib"]
    assert report["vllm_fits"]
    assert abs(report["planned_gib"] / report["compiled_gib"] - 1) < 0.2
    assert report["unpacked"] == []
    assert not {"all-to-all", "collective-permute"} & set(report["collectives"])
    return report


IN_CI = ("gpt_oss_120b_conversation", "qwen2_5_1_5b_full")


@needs_triton
@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.soak) for name in GPU_RECIPES],
)
def test_a_recipe_compiles_for_its_gpus_and_fits_as_planned_and_documented(recipe):
    assert compiled_recipe(recipe)["compiled_gib"] == pytest.approx(documented(recipe)["compiled"], rel=0.1)


@needs_triton
@pytest.mark.slow
def test_qwen3_14b_in_four_bits_trains_2048_tokens_in_20_gib():
    flags = "--config.train.micro_batch_tokens=2048", "--config.rollout.max_episode_tokens=2048"
    assert compiled_recipe("qwen3_14b_math", *flags)["compiled_gib"] < 20


LONG = "--config.plan.gpu=h100-80", "--config.model.lora_rank=16", "--config.rollout.max_episode_tokens=131072"


@needs_triton
@pytest.mark.parametrize(
    ("engine", "gpus"),
    [pytest.param("vllm", 2, marks=pytest.mark.slow), pytest.param("jax", 1, marks=pytest.mark.soak)],
)
def test_one_h100_trains_128k_tokens_of_qwen3_8b_with_lora_by_offloading(engine, gpus):
    flags = "--config.model.name=Qwen/Qwen3-8B", f"--config.rollout.engine={engine}", f"--config.plan.gpus={gpus}"
    report = compiled_recipe("qwen3_0_6b", *LONG, *flags)
    assert report["tokens"] == 131072
    assert report["compiled_on_host_gib"] == pytest.approx(report["planned_on_host_gib"], rel=0.05)
    assert report["compiled_on_host_gib"] > 20


@needs_triton
@pytest.mark.soak
@pytest.mark.parametrize(
    "arguments",
    [
        ("Qwen/Qwen3.5-9B", 1, "--config.rollout.max_episode_tokens=131072"),
        ("Qwen/Qwen3-1.7B", 4, "--config.model.lora_rank=0", "--config.mesh.tensor=2"),
        ("openai/gpt-oss-20b", 2, "--config.mesh.context=2"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_offloading_compiles_for_each_kind_of_model_and_mesh_as_planned(arguments):
    report = compiled(*arguments, script="offload_compile.py")
    assert report["compiled_on_host"] == pytest.approx(report["planned_on_host"], rel=0.02)
    assert report["compiled_on_gpu"] < 1.2 * report["planned_on_gpu"]
