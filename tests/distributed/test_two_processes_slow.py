"""One run on two processes, from SFT to the export, that is stopped once and loses a process once."""

import re
import shutil
import socket

import jax
import numpy as np
import pytest
from launching import Started, checkpoints, flags, script, wait_until
from running import TWO_TURNS, episodes, metrics
from safetensors.numpy import load_file

from benchmarks.steps import grpo_step, read_groups
from mtgrpo_jax.config.recipes import load_config
from mtgrpo_jax.learn.update import Learner
from mtgrpo_jax.model.files.export import model_tensors
from mtgrpo_jax.model.files.load import load_weights
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.run.checkpoints import CheckpointStore
from mtgrpo_jax.run.worker import restore_learner

pytestmark = pytest.mark.slow

SETTINGS = {"rollout.engine": "vllm", "optim.max_grad_norm": 0, "eval.enabled": "false", "checkpoint.keep": 100}
SFT_STEPS = 150  # after which the tiny model calls its tools


def launch(folder, settings):
    command = [*script("local"), "--processes=2", f"--config={TWO_TURNS}", *flags(SETTINGS | settings)]
    return Started(command, folder, OUTPUT_DIR="run", MODEL_NAME="random:qwen3")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder and output of an SFT run whose second process got SIGTERM."""
    folder = tmp_path_factory.mktemp("two")
    with launch(folder, {"sft.steps": 2 * SFT_STEPS, "train.steps": 0, "checkpoint.every": 0}) as run:
        run.until(f"sft {SFT_STEPS}:")
        run.host(1).terminate()
        return folder, run.finish(143, seconds=120)


@pytest.fixture(scope="module")
def finished(stopped):
    """The work folder after GRPO that lost a process and was resumed, and the output of both starts."""
    folder, _ = stopped
    sft_steps = checkpoints(folder / "run")[0]
    settings = {"sft.steps": sft_steps, "checkpoint.every": 1}
    with launch(folder, settings | {"train.steps": 1000}) as run:
        run.until("grpo 1:")
        wait_until(lambda: sft_steps + 1 in checkpoints(folder / "run"), 120, lambda: run.output)
        run.host(1).kill()
        broken = run.finish(137, seconds=120)
    with launch(folder, settings | {"train.steps": checkpoints(folder / "run")[-1] - sft_steps + 1}) as run:
        return folder / "run", broken, run.finish(0)


def learner_at(workdir, number, scratch):
    """That checkpoint, on one device of this one process."""
    config, source = load_config(workdir / "config.json"), find_model(str(workdir / "random_model"))
    layout = make_layout(config.mesh, source.architecture, jax.devices()[:1])
    spec = make_spec(config.model, source.architecture, layout, value_head=False)
    learner = Learner(config, spec, load_weights(spec, source.weight_files(), seed=config.seed))
    shutil.copytree(workdir / "checkpoints" / str(number), scratch / str(number) / "checkpoints" / str(number))
    assert restore_learner(learner, CheckpointStore(scratch / str(number), 1)).number == number
    return learner


def test_sigterm_on_one_process_saves_the_last_finished_step(stopped):
    folder, output = stopped
    assert checkpoints(folder / "run")[0] == metrics(folder / "run", "sft")[-1]["step"] >= SFT_STEPS
    assert "host 0 ended with status 143" in output and "host 1 ended with status 143" in output


def test_a_run_through_vllm_and_mcp_loses_a_process_resumes_and_exports(finished, tmp_path):
    workdir, broken, resumed = finished
    assert f"[host 0] Error: Host 1 ({socket.gethostname()}) has died" in broken
    last = int(re.search(r"Going on after GRPO step (\d+)", resumed)[1]) + 1
    assert [line["step"] for line in metrics(workdir)] == list(range(1, last + 1))
    assert all(line["sampler_gap/mean"] < 1e-3 for line in metrics(workdir))
    assert {"3", "7"} <= {m["content"] for line in episodes(workdir) for m in line["messages"] if m["role"] == "tool"}
    assert {path.name for path in (workdir / "vllm").glob("*.log")} == {"host0_replica0.log", "host1_replica0.log"}
    learner = learner_at(workdir, checkpoints(workdir)[-1], tmp_path)
    exported = load_file(workdir / "export" / "model.safetensors")
    np.testing.assert_equal(exported, dict(model_tensors(learner.spec, learner.weights)))


def test_two_processes_give_the_gradient_of_one_on_the_same_episodes(finished, tmp_path):
    workdir, before = finished[0], checkpoints(finished[0])[0]
    alone, together = learner_at(workdir, before, tmp_path), learner_at(workdir, before + 1, tmp_path)
    alone.start_grpo()
    learned = grpo_step(alone, read_groups(workdir / "episodes" / "step_000001.jsonl"), 1, 1e-4)
    assert metrics(workdir)[0]["grad_norm"] == pytest.approx(learned["grad_norm"], rel=1e-4)
    # After one step without clipping, Adam's mean is a tenth of the gradient.
    for name, expected in jax.device_get(alone.state.optimiser[0].mu).items():
        error = np.linalg.norm(np.asarray(together.state.optimiser[0].mu[name]) - expected)
        assert error < 1e-4 * np.linalg.norm(expected), name
