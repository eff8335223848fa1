"""A user's mistake gives a short message with its cause and place, and before the model loads where it can."""

import json
import subprocess
import sys

import psutil
import pytest
from in_process import train
from running import TWO_TURNS, environment, metrics

from mtgrpo_jax import UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import Config, default_config, resolve
from mtgrpo_jax.config.recipes import load_config, parse_overrides
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.run.workdir import locked
from mtgrpo_jax.system.user_code import bundled

FILES = {
    "good.jsonl": '{"prompt": "1+1?", "answer": "2"}\n',
    "broken.jsonl": '{"prompt": "1+1?", "answer": "2"}\n{"prompt": "2+2?", "answer": \n',
    "unanswered.jsonl": '{"prompt": "1+1?"}\n',
    "dead.json": json.dumps(
        {"mcpServers": {"shop": {"command": sys.executable, "args": ["-c", "exit('no database')"]}}}
    ),
    "misspelt.py": "from mtgrpo_jax import *\ndef get_config():\n c = default_config()\n c.optim.learnig_rate = 1\n",
}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.optim.learnig_rate=1", "no setting optim.learnig_rate. Did you mean optim.learning_rate?"),
        (
            "--config misspelt.py",
            "misspelt.py:4: There is no setting learnig_rate here. Did you mean optim.learning_rate",
        ),
        ("--config quikstart", "Did you mean quickstart?"),
        ("--config.train.steps=many", "train.steps must be a whole number, not 'many'"),
        ("--config.model.dtype=float16", "Use bfloat16"),
        ("--config.rollout.temperature=0", "rollout.temperature must be above 0"),
        ("--learning-rate=1", "--learning-rate is not understood"),
        ("--config.model.name=./nowhere", "no folder ./nowhere"),
        ("--config.model.name=", "model.name is not set"),
        ("--config.model.init_from=.", "holds no checkpoint and no PEFT adapter"),
        ("--config.data.train=", "Set data.train"),
        ("--config.data.train=broken.jsonl", "broken.jsonl, line 2"),
        ("--config.data.train=unanswered.jsonl", "The reward exact_match"),
        ("--config.tools.servers=dead.json", "no database"),
        ("--config.env.rewards=exact_mach", "Did you mean exact_match?"),
        ("--config.rollout.max_prompt_tokens=5", "Raise rollout.max_prompt_tokens"),
        ("--config.sft.steps=3", "Set sft.data"),
        ("--config.mesh.tensor=4", "These do: tensor=1"),
        ("--config.train.steps=1 --config.train.epochs=1", "are both set"),
        ("--config.rollout.group_size=1", "gives no signal"),
        ("--config.algo.preset=dapo --config.algo.reference=copy", "does nothing with algo.kl_coef=0"),
        ("--config.algo.preset=dapo --config.algo.advantage=gae", "Set algo.replace_rounds=0"),
        ("--config.algo.critic_warmup=3", "needs the value head"),
        ("--config.algo.minibatches=9", "more than train.groups_per_step"),
        ("--config.env.reward_weights=1,2", "has 2 values, but env.rewards has 1"),
        ("--config.model.lora_rank=0 --config.sft.lora_dropout=0.1", "needs LoRA"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(tmp_path, monkeypatch, capsys, flags, message):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mtgrpo_jax.run.worker.load_weights", lambda *_, **__: pytest.fail("the model was loaded"))
    before = set(psutil.Process().children(recursive=True))
    usual = ["train", "--config.model.name=random:llama", "--config.data.train=good.jsonl"]
    assert main([*usual, *flags.split()]) == 1
    said = capsys.readouterr().err.partition("Error: ")[2]
    assert message in said
    assert len(said) < 500
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_model_that_the_hub_does_not_have_is_named(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["plan", "--config.model.name=nobody/nothing"]) == 1
    said = capsys.readouterr().err
    assert "nobody/nothing is not a folder, and the hub does not give it" in said


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("1 / 0", "ZeroDivisionError"), ("float('nan')", "returned nan")])
def test_a_broken_reward_is_named_and_the_finished_steps_are_saved(drawers, tmp_path, fault, message):
    (tmp_path / "judge.py").write_text(f"def judge(episode):\n    return {fault} if episode.group >= 8 else 0.0\n")
    settings = drawers | {"env.rewards": f"{tmp_path}/judge.py:judge", "eval.enabled": False}
    settings["model.lora_rank"] = 4  # as in the tests of eval, whose programs it then shares
    said = train(tmp_path, settings, TWO_TURNS, status=1)
    assert all(part in said for part in (message, "judge.py:", "task train-"))
    assert message in (tmp_path / "train.log").read_text()
    assert len(metrics(tmp_path)) == 2
    assert (tmp_path / "checkpoints" / "2").is_dir()


def test_flags_alone_describe_a_run_in_the_default_work_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with locked(tmp_path / "runs" / "default"):
        assert main(["train", "--config.model.name=random:llama"]) == 1
    assert "Another run is using runs/default" in capsys.readouterr().err


def test_a_mistake_in_the_data_is_named_before_jax_is_imported(tmp_path):
    script = "import sys; from mtgrpo_jax.cli import main; sys.exit(main() != 1 or 'jax' in sys.modules)"
    flags = ["--config.model.name=random:llama", "--config.data.train=nowhere.jsonl", f"--workdir={tmp_path}"]
    done = subprocess.run([sys.executable, "-c", script, "train", *flags], capture_output=True, env=environment())
    assert (done.returncode, b"nowhere.jsonl" in done.stderr) == (0, True)


def test_two_runs_cannot_share_a_work_folder(tmp_path, capsys):
    with locked(tmp_path):
        assert main(["train", "--config", "smoke", "--workdir", str(tmp_path)]) == 1
    assert "Another run is using" in capsys.readouterr().err


def test_overrides_take_ml_collections_forms():
    flags = ["--config.seed", "3", "--config.rollout.thinking", "--config.env.rewards=('format', 'a.py:f')"]
    flags += [
        "--config.env.reward_weights=(1,0.5)",
        "--config.model.lora_targets=q_proj,v_proj",
        "--config.model.name=7",
    ]
    config = resolve(parse_overrides([*flags, "--config.model.recompute=False", "--config.optim.learning_rate=1"]))
    assert (config.seed, config.rollout.thinking, config.model.recompute, config.model.name) == (3, True, False, "7")
    assert (config.env.rewards, config.env.reward_weights) == (("format", "a.py:f"), (1.0, 0.5))
    assert config.model.lora_targets == ("q_proj", "v_proj")


def test_a_preset_fills_only_what_is_unset():
    assert resolve(default_config()) == Config()
    algo = resolve({"algo": {"preset": "dapo", "clip_high": 0.2}}).algo
    assert (algo.clip_high, algo.kl_coef, algo.drop_cut_off) == (0.2, 0, True)


def test_a_flag_replaces_what_it_contradicts_in_the_file(tmp_path):
    config = load_config(
        bundled("configs") / "smoke.py", ["--config.train.epochs=3", "--config.env.system_prompt=None"]
    )
    assert (config.train.steps, config.train.epochs, config.env.system_prompt) == (None, 3, "")
    write_config(tmp_path, resolve({"algo.clip_low": 0.1}), mask=str)
    algo = load_config(tmp_path / "config.json", ["--config.algo.preset=dapo"]).algo
    assert (algo.clip_low, algo.clip_high) == (0.1, 0.28)


def test_secrets_stay_out_of_the_saved_config(tmp_path):
    secrets = {
        "rollout.engine": "vllm",
        "vllm.urls": ["http://me:hunter2@127.0.0.1:1/?token=hunter2"],
        "vllm.args": ["--api-key", "hunter2", "--hf-token=hunter2", "--max-num-batched-tokens=64"],
        "env.options": ["api_key=hunter2", "db=host=h pwd=hunter2", "sort_key=timestamp"],
    }
    write_config(tmp_path, resolve(secrets), mask=str)
    assert "hunter2" not in (tmp_path / "config.json").read_text()
    assert "--max-num-batched-tokens=64" in (tmp_path / "config.json").read_text()
    assert "sort_key=timestamp" in (tmp_path / "config.json").read_text()
    with pytest.raises(UserError, match="Give it again"):
        load_config(tmp_path / "config.json")


@pytest.mark.parametrize("recipe", sorted(bundled("configs").glob("*.py")), ids=lambda path: path.stem)
def test_every_recipe_is_a_valid_config_that_says_how_to_run_it(recipe):
    assert load_config(recipe).model.name
    assert f"--config {recipe.stem}" in recipe.read_text()


@pytest.mark.parametrize("arguments", [["-c", "import mtgrpo_jax"], ["-m", "mtgrpo_jax.train", "--help"]])
def test_importing_and_help_load_no_jax(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, env=environment(), check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mtgrpo_jax.config" in imported
    assert not {"jax", "torch"} & imported
