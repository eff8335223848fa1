"""Running a work folder again loses nothing that it held."""

import json
import shutil

import pytest
import transformers
from in_process import one_device
from running import metrics
from safetensors.numpy import load_file, save_file

from mtgrpo_jax import Trainer, UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.run.workdir import check_usable
from mtgrpo_jax.system.files import write_text, writing_to


@pytest.mark.slow
@one_device()
def test_a_finished_folder_keeps_its_config_and_export_until_it_takes_more_steps(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1+1?", "answer": "2"}\n')
    workdir = tmp_path / "run"
    usual = ["model.name=random:llama", f"sft.data={tmp_path}/rows.jsonl", "train.steps=0", "eval.enabled=false"]

    def train(*settings, status=0):
        flags = [f"--config.{setting}" for setting in (*usual, *settings)]
        assert main(["train", "--workdir", str(workdir), *flags]) == status
        names = ("config.json", "summary.json", "metrics.jsonl", "export/model.safetensors")
        return {name: (workdir / name).read_bytes() for name in names}

    first = train("sft.steps=1")
    assert train("sft.steps=1", "checkpoint.keep=3", "model.dtype=bfloat16") == first
    assert "has taken all its steps" in capsys.readouterr().err
    assert train("sft.steps=1", "sft.learning_rate=0.5", status=1) == first
    assert "before the change of sft.learning_rate" in capsys.readouterr().err
    longer = train("sft.steps=2")
    assert len(metrics(workdir, "sft")) == 2 and all(longer[name] != first[name] for name in first)
    assert (workdir / "config_until_1.json").read_bytes() == first["config.json"]


def test_only_settings_that_took_steps_are_kept(tmp_path):
    for seed, steps_taken in ((1, 0), (2, 0), (2, 3), (3, 5), (4, 5)):
        write_config(tmp_path, resolve({"seed": seed}), str, steps_taken)
    seeds = {path.name: json.loads(path.read_text())["seed"] for path in tmp_path.iterdir()}
    assert seeds == {"config.json": 4, "config_until_5.json": 2}


def test_a_run_reads_its_count_of_tool_calls_before_the_model_loads(tmp_path, capsys):
    (tmp_path / "tool_calls.json").write_text('{"format": 99}')
    assert main(["train", "--config", "smoke", "--workdir", str(tmp_path)]) == 1
    assert "tool_calls.json has format 99" in capsys.readouterr().err


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


OUR_CONFIG = json.dumps({"format": 1, "model": {}, "algo": {}, "checkpoint": {"every": 5}})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": '{"model_type": "qwen3"}', "model.safetensors": ""}, "replace its config.json."),
        ({"export/mine.txt": "a"}, "replace its export."),
        ({"checkpoints/500/model.pt": "a", "train.log": "another program's"}, "replace its checkpoints."),
        ({"config.json": OUR_CONFIG, "metrics.jsonl": "", "eval/step_000000.jsonl": ""}, "metrics.jsonl, eval."),
        ({"config.json": OUR_CONFIG, "train.log": "", "summary.json": '{"grpo_steps": 3}'}, "none of its checkpoints"),
        ({"config.json": OUR_CONFIG, "train.log": "", ".has_checkpoints": ""}, "none of its checkpoints"),
        ({"export/a": "", "checkpoints/200.bak/manifest/metadata": ""}, "replace its checkpoints, export."),
        ({"config.json": OUR_CONFIG, "train.log": "", "episodes/step_000011.jsonl": ""}, "none of its checkpoints"),
    ],
)
def test_a_folder_whose_files_a_run_would_replace_is_refused_untouched(tmp_path, capsys, files, cause):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    assert main(["train", "--config", "smoke", "--workdir", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_run_that_was_killed_before_its_first_checkpoint_may_start_again(tmp_path):
    (tmp_path / "episodes").mkdir()
    for name in ("config.json", "train.log", "episodes/step_000006.jsonl", "tasks.jsonl"):
        (tmp_path / name).write_text(OUR_CONFIG)
    assert check_usable(tmp_path) is None


def test_a_full_disk_names_the_file(tmp_path):
    (tmp_path / ".summary.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space left.*{tmp_path}/summary.json"):
        write_text(tmp_path / "summary.json", "{}")
    with pytest.raises(OSError, match=f"No space left.*{tmp_path}"), writing_to(tmp_path):
        byte_tokenizer().backend_tokenizer.save("/dev/full")


@one_device()
def test_a_lora_run_exports_what_it_trained_and_refuses_other_base_weights(tiny_model, tmp_path, capsys):
    base, workdir = shutil.copytree(tiny_model("qwen3"), tmp_path / "base"), tmp_path / "run"
    (base / "generation_config.json").write_text('{"top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 7}')
    settings = {"sft.steps": 1, "train.steps": 0, "eval.enabled": False, "eval.temperature": 0.7, "rollout.top_p": 0.9}

    def train(steps):
        rows = [{"prompt": "1+1?", "answer": "2"}]
        Trainer(base, sft=rows, settings=settings | {"sft.steps": steps}, workdir=workdir).train()

    train(1)
    for folder in (workdir / "export", workdir / "export" / "adapter"):
        saved = transformers.GenerationConfig.from_pretrained(folder)
        assert (saved.do_sample, saved.temperature, saved.top_p, saved.top_k) == (True, 0.7, 0.9, 0)
        assert not saved.max_new_tokens and saved.repetition_penalty in (None, 1)
        template = transformers.AutoTokenizer.from_pretrained(folder).chat_template
        assert template == (workdir / "export" / "chat_template.jinja").read_text()

    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2}, base / "model.safetensors")
    with pytest.raises(UserError, match="other base weights"):
        train(2)
    assert main(["export", str(workdir)]) == 1
    assert "other base weights" in capsys.readouterr().err
    save_file(tensors, base / "model.safetensors")
    (workdir / "export").rename(elsewhere := tmp_path / "large_disk")
    (workdir / "export").symlink_to(elsewhere)
    (elsewhere / "README.md").write_text("my model card")
    before = (elsewhere / "model.safetensors").read_bytes()
    train(2)
    assert (workdir / "export").is_symlink() and (workdir / ".has_checkpoints").exists()
    assert (elsewhere / "model.safetensors").read_bytes() != before
    assert (elsewhere / "README.md").read_text() == "my model card"
    assert len(metrics(workdir, "sft")) == 2
