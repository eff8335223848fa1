"""`mtgrpo export`, on a run of a mixture with an int8 base."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from in_process import train
from running import episodes, metrics
from tiny_models import torch_model

from mtgrpo_jax import UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.model.files.source import find_model

SETTINGS = {"model.name": "random:gpt_oss", "model.quantise": "int8", "model.lora_rank": 4, "checkpoint.every": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert "mtgrpo export --merge" in train(
        workdir, SETTINGS | {"optim.name": "adamw_8bit", "algo.entropy_coef": 0.1, "sft.steps": 0}
    )
    return workdir


def gap_to_last_evaluation(folder, workdir):
    episode = episodes(workdir, "eval")[-1]
    ids, at = torch.tensor(episode["token_ids"]), np.flatnonzero(episode["sampled"])
    with torch.no_grad():
        logprobs = torch_model(folder)(ids[None]).logits[0].log_softmax(-1)[at - 1, ids[at]]
    return np.abs(logprobs.numpy() - np.array(episode["logprobs"])[at]).max()


def test_a_quantised_run_exports_the_adapter_and_merge_gives_the_policy_that_sampled(run, tmp_path):
    assert max(line["sampler_gap/mean"] for line in metrics(run)) < 1e-4
    assert (run / "export" / "adapter" / "adapter_model.safetensors").is_file()
    assert not list((run / "export").glob("model*"))
    assert main(["export", str(run), "--merge", "--output", str(tmp_path)]) == 0
    assert gap_to_last_evaluation(tmp_path, run) < 1e-4
    templates = [transformers.AutoTokenizer.from_pretrained(f).chat_template for f in (tmp_path, run / "export")]
    assert templates[0] == templates[1]
    for name in ("generation_config.json", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"):
        assert (tmp_path / name).read_bytes() == (run / "export" / name).read_bytes()


def test_each_card_has_the_result_of_its_own_weights(run, tmp_path):
    def reward_in_card(folder):
        card = ModelCard.load(folder / "README.md")
        assert str(run) not in card.content and str(tmp_path) not in card.content
        return {result.metric_type: result.metric_value for result in card.data.eval_results or ()}.get("reward_mean")

    copy = shutil.copytree(run, tmp_path / "run")
    assert reward_in_card(copy / "export") is None  # an adapter that was scored on another base
    assert main(["export", str(copy), "--merge"]) == main(["export", str(copy), "--best"]) == 0
    best = json.loads((copy / "export_best" / "evaluation.json").read_text())
    assert reward_in_card(copy / "export") == round(metrics(run, "eval")[-1]["reward/mean"], 4)
    assert reward_in_card(copy / "export_best_merged") == round(best["reward/mean"], 4)


def test_a_merged_export_stays_merged_and_one_that_is_not_says_how(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(UserError, match="mtgrpo export --merge"):
        find_model(str(copy / "export"))
    for flags in (["--merge"], []):
        assert main(["export", str(copy), *flags]) == 0
        assert find_model(str(copy / "export")).weight_files()


def test_an_earlier_checkpoint_is_exported_beside_the_last(run):
    earlier = min(int(folder.name) for folder in (run / "checkpoints").iterdir())
    assert main(["export", str(run), "--checkpoint", str(earlier)]) == 0
    last, first = ((run / name / "adapter" / "adapter_model.safetensors") for name in ("export", f"export_{earlier}"))
    assert last.stat().st_size == first.stat().st_size
    assert last.read_bytes() != first.read_bytes()


def test_mistakes_are_named_and_lose_nothing(run, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    broken = shutil.copytree(run, tmp_path / "broken")
    for folder in (broken / "checkpoints").iterdir():
        shutil.rmtree(folder / "trained")
    for arguments, message in (
        ([tmp_path], "has no checkpoint. Give the work folder"),
        ([run, "--checkpoint", 999], "has no checkpoint 999. It has: "),
        ([run, "--output", tmp_path], "is in use"),
        ([broken], "is damaged"),
    ):
        assert main(["export", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (broken / "export" / "adapter").is_dir()
