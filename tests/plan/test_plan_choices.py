"""What the memory plan chooses where the user has not: the budget, the rows, what layers keep, and the mesh."""

import json
import re
import subprocess
import sys

import jax
import pytest
from launching import flags, free_port
from published_models import GPU_RECIPES, MODELS, config_folder
from running import command, environment, finish, metrics

from benchmarks.agent_batch import agent_episodes, distinct_tokens
from mtgrpo_jax import Trainer
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import Config, MeshConfig, changed, resolve
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.learn.trees import pack
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.attention import backend
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.plan.advice import describe
from mtgrpo_jax.plan.choices import BUDGET, KEEP, OFFLOAD, RECOMPUTE, ROWS, TRIED, settle, unset, value_of
from mtgrpo_jax.plan.machine import Machine, named_machine
from mtgrpo_jax.plan.plan import Plan, settled_config
from mtgrpo_jax.plan.remedies import savings
from mtgrpo_jax.run.worker import HostWorker

GIB = 2**30
EIGHT_B = {"model.name": "Qwen/Qwen3-8B", "rollout.engine": "vllm", "plan.gpus": 8}
ALL_WEIGHTS = EIGHT_B | {"model.lora_rank": 0}
SFT_ALONE = {"train.steps": 0, "eval.enabled": False, "sft.steps": 1}


def architecture(name):
    return Architecture.from_hf(MODELS[name][0])


def planned(settings, **options):
    config = settings if isinstance(settings, Config) else resolve(settings)
    return Plan(config, architecture(config.model.name), named_machine(config), **options)


def values(config):
    return tuple(value_of(config, name) for name in TRIED)


@pytest.mark.parametrize(
    ("limit", "given", "wanted"),
    [
        (10**6, {}, (32768, 512, True)),
        (44_000, {}, (32768, 512, False)),  # 39,600 hold 32,768 + 5,120, and not 3,000 more
        (37_200, {}, (32768, 64, False)),  # 33,480 hold 32,768 + 640
        (37_000, {}, (24576, 512, True)),  # 33,300 do not
        (37_200, {KEEP: True}, (24576, 512, True)),
        (37_200, {ROWS: 1000}, (16384, 1000, True)),
        (37_200, {BUDGET: 5000}, (5000, 512, True)),
        (100, {}, (4096, 16, False)),  # a budget below an episode saves nothing
        (100, {BUDGET: 50_000, ROWS: 600, KEEP: True}, (50_000, 600, True)),
    ],
)
def test_each_unset_value_is_the_largest_that_leaves_a_tenth_free(limit, given, wanted):
    def load(config):
        budget, rows, keep = values(config)
        return (max(budget, 4096) + 10 * rows + 3000 * keep) / limit

    assert values(settle(resolve(given), load, trains=True)) == wanted


@pytest.mark.parametrize(
    ("limit", "given", "is_mixture", "wanted"),
    [
        (150_000, {}, False, (32768, False, False)),
        (80_000, {}, False, (16384, False, False)),  # 72,000 hold four times 16,384
        (60_000, {}, False, (32768, True, False)),  # smaller trees would lose about what they gain
        (80_000, {}, True, (32768, True, False)),
        (80_000, {BUDGET: 32768}, False, (32768, True, False)),
        (50_000, {BUDGET: 8192}, False, (8192, False, False)),
        (150_000, {RECOMPUTE: True}, False, (32768, True, False)),
        (20_000, {}, False, (16384, True, False)),  # smaller trees come before offloading
        (100_000, {BUDGET: 131072}, False, (131072, True, True)),
        (100_000, {BUDGET: 131072, OFFLOAD: False}, False, (131072, True, False)),
    ],
)
def test_layers_keep_as_much_as_is_faster_and_offload_only_if_they_must(limit, given, is_mixture, wanted):
    def load(config):
        model = config.model
        return config.train.budget * (1 + 3 * (not model.recompute) - 0.5 * model.offload_activations) / limit

    config = settle(resolve(given), load, trains=True, is_mixture=is_mixture)
    assert (config.train.budget, config.model.recompute, config.model.offload_activations) == wanted


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_a_gpu_recipe_leaves_the_choice_to_the_plan_which_takes_the_largest_budget_that_it_can(recipe):
    config = load_config(find_config(recipe))
    assert unset(config) == [*TRIED, RECOMPUTE, OFFLOAD]
    plan = planned(config)
    assert not unset(plan.config)
    assert plan.total <= 0.9 * plan.jax_limit
    for larger in (budget for budget in TRIED[BUDGET] if budget > plan.config.train.micro_batch_tokens):
        assert planned(changed(plan.config, {BUDGET: larger, KEEP: False})).total > 0.9 * plan.jax_limit
    assert not plan.spec.offload_activations


def test_default_settings_for_an_h100_keep_the_sharing_of_the_agent_batch():
    plan = planned({"model.name": "Qwen/Qwen3-0.6B"})
    assert values(plan.config) == (32768, 512, True)
    assert f"{BUDGET}=32768, {ROWS}=512, {RECOMPUTE}=false." in describe(plan)
    episodes = [episode for group in agent_episodes(0) for episode in group]
    rows = backend(plan.spec).rows
    batches = pack(episodes, budget=plan.config.train.budget, trees=plan.spec.layout.trees, rows=rows)
    assert sum(batch.trees.tokens.size for batch in batches) <= 1.15 * distinct_tokens(episodes)


def test_a_benchmark_gets_the_cpus_values_on_a_cpu():
    config = resolve({"mesh.fsdp": 2})
    settled = settled_config(config, architecture("Qwen/Qwen3-0.6B"), jax.devices()[:2])
    assert settled == changed(config, {BUDGET: 4096, ROWS: 64, KEEP: True, RECOMPUTE: True, OFFLOAD: False})


@pytest.mark.parametrize(
    ("model", "given", "rows"), [("0.8B", {}, 64), ("4B", {}, 16), ("4B", {ROWS: 100}, 100), ("4B", SFT_ALONE, 64)]
)
def test_a_cpu_decodes_only_as_many_rows_as_it_has_room_for_their_states(model, given, rows):
    settled = settled_config(resolve(given), architecture(f"Qwen/Qwen3.5-{model}"), jax.devices()[:1])
    assert settled.rollout.max_rows == rows


@pytest.mark.parametrize(
    ("model", "devices", "mesh", "wanted"),
    [
        *(("Qwen/Qwen3-8B", count, {}, (count, 1, 1)) for count in (3, 5, 7)),
        ("Qwen/Qwen3-8B", 6, {}, (3, 2, 1)),
        ("Qwen/Qwen3-8B", 24, {}, (3, 8, 1)),
        ("Qwen/Qwen3-8B", 24, {"data": 2, "tensor": 2}, (6, 2, 2)),
        ("Qwen/Qwen3-8B", 7, {"fsdp": 7}, (1, 7, 1)),
        ("Qwen/Qwen2.5-7B-Instruct", 7, {}, (1, 7, 1)),  # 3,584 is 7 x 512
        ("Qwen/Qwen3-14B", 5, {}, (1, 5, 1)),
        ("openai/gpt-oss-20b", 6, {}, (3, 2, 1)),  # 6 divides its width, but not its 32 experts
        ("openai/gpt-oss-20b", 64, {"tensor": 2}, (2, 16, 2)),
    ],
)
def test_fsdp_takes_as_many_devices_as_divide_the_model(model, devices, mesh, wanted):
    layout = make_layout(MeshConfig(**mesh), architecture(model), jax.devices()[:1] * devices)
    assert tuple(layout.mesh.shape[axis] for axis in ("data", "fsdp", "tensor")) == wanted


@pytest.mark.parametrize(
    ("gpus", "hosts", "fsdp", "idle"), [(5, 1, 4, 0), (6, 1, 4, 1), (7, 1, 4, 2), (8, 1, 4, 3), (8, 2, 8, 3)]
)
def test_weights_that_must_be_split_leave_gpus_idle_and_vllm_can_take_those(gpus, hosts, fsdp, idle):
    settings = ALL_WEIGHTS | {"plan.gpus": gpus, "plan.hosts": hosts, "algo.kl_coef": 0.01}
    plan = planned(settings)
    assert (plan.spec.layout.mesh.shape["fsdp"], plan.spec.layout.mesh.size, plan.machine.idle) == (fsdp, fsdp, idle)
    assert plan.fits
    assert plan.trainer.weights == pytest.approx(4 * MODELS["Qwen/Qwen3-8B"][1] / fsdp, rel=0.001)
    advice = re.findall(rf"leaves {idle} on each host idle. To sample there, set vllm.replicas=(\d)", describe(plan))
    assert len(advice) == bool(idle)
    for replicas in advice:
        after = planned(settings | {"vllm.replicas": int(replicas)})
        assert (after.machine.idle, after.total) == (0, plan.total)


@pytest.mark.parametrize(
    ("model", "trainers", "copies", "fsdp"),
    [("Qwen/Qwen3-8B", 7, 7, 1), ("Qwen/Qwen3-8B", 6, 3, 2), ("openai/gpt-oss-120b", 7, 3, 2)],
)
def test_copies_that_fit_comfortably_keep_gpus_at_work(model, trainers, copies, fsdp):
    plan = planned(EIGHT_B | {"model.name": model, "vllm.replicas": 8 - trainers})
    assert f"Mesh: data {copies}, fsdp {fsdp}, tensor 1." in describe(plan)
    assert plan.machine.idle == trainers - copies * fsdp
    assert plan.machine.idle or f"so they hold {copies} copies of the weights" in describe(plan)
    assert plan.config.train.micro_batch_tokens >= 8192


def test_an_fsdp_that_is_set_is_kept_and_named_if_it_splits_nothing():
    plan = planned(ALL_WEIGHTS | {"mesh.fsdp": 7})
    assert plan.refused
    assert "mesh.fsdp=7 does not divide the model's width of 4,096" in describe(plan)
    gain = dict(savings(plan))["mesh.data=1 mesh.fsdp=-1"]
    assert gain == plan.total - planned(changed(plan.config, {"mesh.fsdp": -1})).total > 100 * GIB
    assert "does not divide" not in describe(planned(ALL_WEIGHTS | {"mesh.fsdp": 4, "vllm.replicas": 4}))


def test_only_counted_parts_refuse_a_run_and_sampling_alone_counts_no_optimiser():
    one_gpu = {"model.name": "Qwen/Qwen3-8B"}
    assert planned(one_gpu | {"model.lora_rank": 0}).refused
    sampling = planned(one_gpu | {"model.lora_rank": 0, "plan.gpu": "h200-141"}, trains=False)
    assert sampling.fits and not sampling.refused
    estimated = planned(one_gpu | {BUDGET: 2**18})
    assert not estimated.fits and not estimated.refused


def pretend(monkeypatch, card_gib, devices=8, idle=None):
    """A run plans for such GPUs, and works on the CPU's devices."""
    machine = Machine("GPU", int(card_gib * GIB), devices, 1, False, None, idle)
    monkeypatch.setattr("mtgrpo_jax.plan.machine.found_machine", lambda _: machine)


@pytest.fixture
def workers(monkeypatch):
    made = []

    class Noted(HostWorker):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            made.append(self)

    monkeypatch.setattr("mtgrpo_jax.run.worker.HostWorker", Noted)
    return made


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_looked_for(tmp_path, monkeypatch, capsys):
    pretend(monkeypatch, 0.0001)
    monkeypatch.setattr("mtgrpo_jax.model.files.source.ModelSource.weight_files", lambda _: pytest.fail("looked for"))
    assert main(["train", "--config", "smoke", "--workdir", str(tmp_path), "--config.model.lora_rank=0"]) == 1
    said = capsys.readouterr().err
    assert "Error: This run cannot fit its GPUs." in said
    assert f"GiB  {BUDGET}=2048" in said
    assert "Traceback" not in said


def test_the_command_shows_the_mesh_and_the_choices(tmp_path, capsys):
    settings = ALL_WEIGHTS | {"model.name": config_folder(tmp_path, "Qwen/Qwen3-8B")}
    assert main(["plan", "--config", "qwen3_0_6b", "--config.plan.gpu=h100-80", *flags(settings)]) == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("Trainer, on 4:", "Mesh: data 1, fsdp 4, tensor 1.", f"{BUDGET}="))


@pytest.mark.slow
def test_a_run_uses_what_was_chosen_and_a_resume_chooses_again(tmp_path, monkeypatch, capsys, workers):
    def train(steps):
        settings = flags(SFT_ALONE | {"sft.steps": steps, "sft.batch_size": 1})
        assert main(["train", "--config", "smoke", "--workdir", str(tmp_path), *settings]) == 0
        saved, learner = json.loads((tmp_path / "config.json").read_text()), workers[-1].learner
        assert [saved[section][key] for section, key in (name.split(".") for name in TRIED)] == [None] * 3
        assert f"{BUDGET}={learner.config.train.micro_batch_tokens}" in capsys.readouterr().err
        return learner.config.train.micro_batch_tokens, list(learner.spec.layout.mesh.devices.flat)

    with monkeypatch.context() as gpus:
        pretend(gpus, 80, idle=7)
        assert train(1) == (32768, jax.devices()[:1])
    assert train(2) == (4096, jax.devices())
    assert len(metrics(tmp_path, "sft")) == 2


def test_evaluating_from_python_uses_the_chosen_rows(tmp_path, monkeypatch, caplog, workers):
    settings = {"sft.steps": 0, "train.steps": 0, "eval.max_tasks": 1, "rollout.cache_tokens": 4096}
    settings |= {"rollout.max_turn_tokens": 2}
    pretend(monkeypatch, 80, idle=7)
    model = Trainer(config="smoke", settings=settings, workdir=tmp_path).train()
    caplog.clear()
    model.evaluate(samples=1)
    assert [worker.learner.config.rollout.max_rows for worker in workers] == [512, 512]
    assert f"can: {ROWS}=512." in caplog.text


UNEQUAL_HOSTS = """
import os, sys
from mtgrpo_jax.cli import main
from mtgrpo_jax.plan import machine
card = (80 << 30, 1 << 20)[int(os.environ["MTGRPO_PROCESS_ID"])] + (40 << 20)
machine.found_machine = lambda _: machine.Machine("GPU", card, 3, 2, False, None, 2)
sys.exit(main(["train", *sys.argv[1:]]))
"""


UNEQUAL_KERNELS = """
import dataclasses, os, sys
from mtgrpo_jax.cli import main
from mtgrpo_jax.model import kernel_choice as choice
choice._with_kernels = lambda spec, _: dataclasses.replace(spec, product_kernel=os.environ["MTGRPO_PROCESS_ID"] == "0")
sys.exit(main(["train", *sys.argv[1:]]))
"""


def two_hosts(program, workdir, status=0):
    shared = {"MTGRPO_COORDINATOR": f"127.0.0.1:{free_port()}", "MTGRPO_NUM_PROCESSES": "2"}
    arguments = [sys.executable, "-c", program, *command(workdir, SFT_ALONE)[3:]]
    hosts = [
        subprocess.Popen(
            arguments, env=environment(3, MTGRPO_PROCESS_ID=n, **shared), stderr=subprocess.PIPE, text=True
        )
        for n in "01"
    ]
    try:
        return [finish(host, status, timeout=200) for host in hosts]
    finally:
        hosts[1].kill()


@pytest.mark.slow
def test_hosts_with_different_kernels_stop_with_a_message(tmp_path):
    for said in two_hosts(UNEQUAL_KERNELS, tmp_path, status=1):
        assert "Hosts 0 and 1 can use different kernels" in said


@pytest.mark.slow
def test_hosts_with_unequal_memory_choose_for_the_smallest_and_each_gives_the_mesh_a_device(tmp_path):
    said = two_hosts(UNEQUAL_HOSTS, tmp_path)
    first, second = (int(re.search(rf"Chosen.*{BUDGET}=(\d+)", text)[1]) for text in said)
    assert first == second < 32768
    assert "{'data': 1, 'fsdp': 2, 'context': 1, 'tensor': 1}" in said[0]
    assert len(metrics(tmp_path, "sft")) == 1
