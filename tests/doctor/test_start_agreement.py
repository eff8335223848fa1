"""Whatever stops a run at its start is found by `doctor`, and by `plan` if the settings and config.json show it."""

import json
import sys

import pytest

from mtgrpo_jax import UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.model.files.random_model import write_random_model
from mtgrpo_jax.run.stage_runner import Scope, Stage
from mtgrpo_jax.run.stages import STAGES

GOOD = '{"prompt": "1+1?", "answer": "2"}\n'
FILES = {
    "good.jsonl": GOOD,
    "broken.jsonl": GOOD + '{"prompt": "2+2?", "answer": \n',
    "columns.jsonl": '{"prompt": "1+1?", "answer": "2", "tests": "x"}\n',
    "dead.json": json.dumps({"mcpServers": {"shop": {"command": sys.executable, "args": ["-c", "exit('no db')"]}}}),
    "mine.py": """from mtgrpo_jax import Environment
class KeepsASet(Environment):
    def state(self): return {1, 2}
    def restore(self, state): pass
def agent(task, endpoint): return "2"
""",
    "damaged/tool_calls.json": '{"format": 1, "calls": ',
    "foreign/metrics.jsonl": "{}\n",
    "newer/checkpoints/1/manifest/metadata": '{"format": 99}',
}
VLLM = f"rollout.engine=vllm vllm.python={sys.executable}"
# Each has its settings, a part of its message, and whether `plan` must find it.
MISTAKES = [
    ("optim.learnig_rate=1", "optim.learning_rate", True),
    ("rollout.group_size=1", "rollout.group_size=1", True),
    ("model.name=./nowhere", "./nowhere", True),
    ("rollout.max_episode_tokens=65536", "rollout.max_episode_tokens=65536 is more than this model's 40960", True),
    (f"{VLLM} rollout.max_episode_tokens=65536", "40960", True),
    (f"{VLLM} vllm.args=--port=1", "--port", True),
    (f"{VLLM} eval.temperature=0.000000001", "eval.temperature", True),
    ("mesh.tensor=3", "tensor=3", True),
    ("teacher.name=./nowhere", "teacher.name", True),
    ("env.name=mine.py:KeepsASet", "state() gave something that is not JSON", False),
    ("--workdir=damaged", "tool_calls.json", False),
    ("--workdir=foreign", "metrics.jsonl", False),
    ("--workdir=newer", "format 99", False),
    ("--workdir=good.jsonl/run", "--workdir", False),
    ("env.name=lookupp", "lookup?", False),
    ("env.rewards=exact_mach", "exact_match?", False),
    ("env.agent_command=no-such-program", "no-such-program", False),
    ("env.agent=mine.py:agent data.train=columns.jsonl data.hidden_columns=test", "data.hidden_columns", False),
    ("data.train=broken.jsonl", "broken.jsonl, line 2", False),
    ("data.eval=good.jsonl", "data.eval", False),
    ("sft.steps=3", "sft.data", False),
    ("tools.servers=dead.json", "no db", False),
    ("rollout.max_prompt_tokens=5", "rollout.max_prompt_tokens", False),
    ("model.init_from=.", "model.init_from", False),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_random_model(folder := tmp_path_factory.mktemp("models") / "qwen3", "qwen3", seed=0)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40960}))
    return folder


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Runs a command from flags alone, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mtgrpo_jax.run.worker.load_weights", lambda *_, **__: pytest.fail("the model was loaded"))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(name, settings=""):
        words = [f"model.name={model}", "data.train=good.jsonl", *settings.split()]
        status = main([name, *(word if word.startswith("--") else f"--config.{word}" for word in words)])
        return status, "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(("settings", "message", "plan_finds_it"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_what_stops_a_run_is_found_by_doctor_and_plan(command, tmp_path, settings, message, plan_finds_it):
    before = contents(tmp_path)
    doctor_status, doctor_said = command("doctor", settings)
    assert contents(tmp_path) == before
    status, said = command("train", settings)
    error = said.rpartition("Error: ")[2].strip()
    assert (status, doctor_status) == (1, 1)
    assert message in error
    assert " ".join(error.split()) in " ".join(doctor_said.split())
    if plan_finds_it:
        status, said = command("plan", settings)
        assert (status, message in said, "It fits" in said) == (1, True, False)


def test_without_a_mistake_doctor_and_plan_pass(command):
    settings = "rollout.max_episode_tokens=40960 rollout.max_rows=1 train.micro_batch_tokens=40960"
    assert command("plan", settings)[0] == 0
    status, said = command("doctor")
    assert status == 0, said


def test_a_stretched_model_has_more_positions(command, model, tmp_path):
    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    (tmp_path / "yarn").mkdir()
    (tmp_path / "yarn" / "config.json").write_text(json.dumps(config))
    assert command("plan", "model.name=./yarn rollout.max_episode_tokens=131072")[0] == 0
    assert "131072 positions" in command("plan", "model.name=./yarn rollout.max_episode_tokens=131073")[1]


@pytest.mark.parametrize(
    ("scope", "commands"),
    [(Scope.MODEL, "train eval doctor plan"), (Scope.EPISODES, "train eval doctor"), (Scope.TRAINING, "train doctor")],
)
def test_a_new_stage_reaches_every_command_of_its_scope(command, scope, commands):
    def check_mood(config):
        raise UserError(f"No mood for seed {config.seed}.")

    STAGES.insert(0, Stage(check_mood, scope))
    try:
        stopped = [name for name in ("train", "eval", "doctor", "plan") if "No mood" in command(name)[1]]
    finally:
        del STAGES[0]
    assert stopped == commands.split()
