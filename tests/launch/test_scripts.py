"""What the launchers make of their variables and flags, and how they look after their processes."""

import json
import shlex
import signal
import subprocess

import pytest
from launching import AWKWARD, Started, script, wait_until
from running import environment

from mtgrpo_jax.config.recipes import parse_overrides

ALL = {
    "MODEL_NAME": AWKWARD,
    "OUTPUT_DIR": "my run",
    "QUICK_MODE": "True",
    "LEARNING_RATE": "1e-5",
    "NUM_GENERATIONS": "6",
    "NUM_EPISODES": "70",
    "BATCH_SIZE": "3",
    "GRADIENT_ACCUMULATION_STEPS": "4",
    "BETA": "0",
    "USE_LORA": "1",
    "LORA_R": "32",
    "LORA_ALPHA": "64",
    "USE_BF16": "yes",
    "GRADIENT_CHECKPOINTING": "false",
}
BECOME = {
    "model.name": AWKWARD,
    "eval.max_tasks": 16,
    "optim.learning_rate": 1e-5,
    "rollout.group_size": 6,
    "train.steps": 70,
    "train.groups_per_step": 12,
    "algo.kl_coef": 0.0,
    "model.lora_rank": 32,
    "model.lora_alpha": 64.0,
    "model.dtype": "bfloat16",
    "model.recompute": False,
}


def dry_run(folder, name, *arguments, status=0, **variables):
    command = [*script(name), "--dry-run", "--config", "smoke", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return [shlex.split(line) for line in done.stdout.splitlines() if not line.startswith("#")], done.stderr


def settings(words):
    return parse_overrides([word for word in words if word.startswith("--config.")])


@pytest.mark.parametrize("launcher", [["local"], ["ssh", "--hosts=hosts"], ["slurm", "--nodes=2"]])
def test_each_variable_becomes_an_override_and_is_printed(tmp_path, launcher):
    (tmp_path / "hosts").write_text("localhost\n")
    (command,), printed = dry_run(tmp_path, *launcher, "--mirror", "s3://bucket/run", **ALL)
    assert settings(command) == BECOME and {"--workdir=my run", "--mirror=s3://bucket/run"} <= set(command)
    assert "BATCH_SIZE=3 GRADIENT_ACCUMULATION_STEPS=4 -> --config.train.groups_per_step=12" in printed
    assert all(f"{name}=" in printed for name in ALL)
    assert [path.name for path in tmp_path.iterdir()] == ["hosts"]


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({"USE_LORA": "false", "LORA_R": "8", "LORA_ALPHA": "4"}, [], {"model.lora_rank": 0}),
        ({"USE_LORA": "true", "USE_BF16": "0"}, [], {"model.lora_rank": 16, "model.dtype": "float32"}),
        ({"QUICK_MODE": "false", "BETA": ""}, [], {}),
        ({"GRADIENT_ACCUMULATION_STEPS": "4"}, [], {"train.groups_per_step": 4}),
        (
            {"BETA": "1"},
            ["--config.algo.kl_coef", "2", "--config.data.shuffle"],
            {"algo.kl_coef": 2, "data.shuffle": 1},
        ),
    ],
)
def test_variables_and_flags_combine(tmp_path, variables, arguments, expected):
    assert settings(dry_run(tmp_path, "local", *arguments, **variables)[0][0]) == expected


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({"USE_LORA": "maybe"}, [], "USE_LORA must be true or false"),
        ({"USE_LORA": "1", "LORA_R": "0"}, [], "LORA_R=0"),
        ({"BATCH_SIZE": "-2"}, [], "BATCH_SIZE must be a whole number"),
        ({"LEARNING_RATE": "nan"}, [], "LEARNING_RATE must be a number"),
        ({}, ["--dryrun"], "--dryrun is not understood"),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2"}, ["--processes=2"], "cannot divide"),
    ],
)
def test_bad_input_is_named(tmp_path, variables, arguments, message):
    assert message in dry_run(tmp_path, "local", *arguments, status=1, **variables)[1]


def test_local_processes_divide_the_gpus(tmp_path):
    first, second = dry_run(tmp_path, "local", "--processes=2", CUDA_VISIBLE_DEVICES="4,5,6,7")[0]
    assert "CUDA_VISIBLE_DEVICES=4,5" in first and "CUDA_VISIBLE_DEVICES=6,7" in second


def test_a_host_list_is_read_as_it_is_saved_and_aliases_are_resolved(tmp_path):
    (tmp_path / "hosts").write_bytes("\ufeffme@first slots=8\r\n\r\n# spare\r\nsecond  # slow\r\n".encode())
    (tmp_path / "config").write_text("Host first\n  HostName 127.0.0.9\n")
    commands, printed = dry_run(tmp_path, "ssh", "--hosts=hosts", "--ssh=ssh -F config", "--env=KEY", KEY="s3cret")
    for number, command in enumerate(commands):
        place = {"MTGRPO_COORDINATOR=127.0.0.9:29400", "MTGRPO_NUM_PROCESSES=2", f"MTGRPO_PROCESS_ID={number}"}
        assert place <= set(command)
    assert len(commands) == 2 and "s3cret" not in f"{commands}{printed}"


@pytest.mark.parametrize(("text", "message"), [("# none\n", "names no host"), ("a\n-v\n", "line 2"), ("a b", "line 1")])
def test_a_bad_host_list_is_refused(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    assert message in dry_run(tmp_path, "ssh", "--hosts=hosts", status=1)[1]


@pytest.fixture
def waiting(tmp_path):
    """Two local processes whose config file notes their arguments and then waits."""
    (tmp_path / "waits.py").write_text(
        "import json, os, pathlib, sys, time\n"
        "pathlib.Path(os.environ['MTGRPO_PROCESS_ID']).write_text(json.dumps(sys.argv))\n"
        "print('waiting', os.environ['MTGRPO_PROCESS_ID'], flush=True)\n"
        "time.sleep(600)\n"
    )
    with Started([*script("local"), "--processes=2", "--config=waits.py"], tmp_path, MODEL_NAME=AWKWARD) as run:
        run.until("[host 0] waiting 0")
        run.until("[host 1] waiting 1")
        yield run


def test_ctrl_c_reaches_all_processes_and_values_stay_text(waiting, tmp_path):
    assert f"--config.model.name={AWKWARD}" in json.loads((tmp_path / "1").read_text())
    waiting.process.send_signal(signal.SIGINT)
    waiting.finish(130, seconds=30)


def test_a_killed_launcher_leaves_no_process(waiting):
    assert len(waiting.processes()) == 5
    waiting.process.kill()
    wait_until(lambda: not waiting.processes(), 30)


@pytest.mark.slow
def test_the_launcher_ends_a_frozen_process_once_another_has_died(waiting):
    waiting.host(0).suspend()
    waiting.host(1).kill()
    assert "host 1 ended with status 137" in waiting.finish(137, seconds=60)
