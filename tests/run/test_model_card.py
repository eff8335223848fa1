"""The export's model card: what it shows, what it never shows, and what it keeps of the base's licence."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard as HubCard
from running import REPOSITORY

from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.model.files import hub
from mtgrpo_jax.model.files.locate import ModelNotFound
from mtgrpo_jax.model.files.source import ModelSource, find_model
from mtgrpo_jax.report.scoring_log import ScoringLog
from mtgrpo_jax.run.model_card import ModelCard

RATES = {0: 0.25, 2: 0.75}
LICENCE = """You shall prominently display “Built with
Quokka” on a related website, and retain this within a “Notice” text file distributed as a part of such
copies: “Quokka is licensed under the Quokka License.”"""


@pytest.fixture
def base(tmp_path):
    (folder := tmp_path / "private_base").mkdir()
    shutil.copy(REPOSITORY / "tests/drawers_model/config.json", folder)
    return folder


@pytest.fixture
def workdir(tmp_path):
    """The records of two SFT steps and three GRPO steps."""
    (folder := tmp_path / "run").mkdir()
    write_config(folder, resolve({"model.name": "acme/tiny"}), str)
    lines = [{"phase": "sft", "step": step} for step in (1, 2)]
    for step, rate in RATES.items():
        lines.append({"phase": "eval", "step": step, "success_rate": rate, "episodes": 40, "unscored": 0})
        ScoringLog(folder).note(step, digest="same", tasks=40, held_out=40)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def written(card, *, whole=True):
    """The card as huggingface_hub reads it, once it has replaced the work folder's export."""
    new, export = card.workdir / "new", card.workdir / "export"
    (new / "adapter").mkdir(parents=True)
    if whole:
        (new / "config.json").touch()
    card.write(new, replaced=export)
    shutil.rmtree(export, ignore_errors=True)
    return HubCard.load(new.rename(export) / "README.md")


def results(card):
    return [result.metric_value for result in card.data.eval_results or ()]


@pytest.mark.parametrize(("steps", "expected"), [((1, 0), []), ((2, 0), [0.25]), ((2, 2), [0.75]), ((2, 3), [])])
def test_a_result_is_shown_only_for_the_weights_that_were_scored(workdir, base, steps, expected):
    card = written(ModelCard.after(workdir, find_model(str(base)), *steps))
    assert results(card) == expected
    assert ("were not evaluated" in card.text) == ("%" not in card.text) == (not expected)


@pytest.mark.parametrize(("digest", "is_compared"), [("same", True), ("other", False)])
def test_the_best_has_its_own_score_beside_one_that_was_scored_alike(workdir, base, digest, is_compared):
    note = {"step": 2, "scoring": digest, "success_rate": 0.9}  # a resume has retaken step 2
    card = written(ModelCard.of_best(workdir, find_model(str(base)), note))
    assert results(card) == [0.9] and "| This model | 90.0% |" in card.text and "chosen as the best" in card.text
    assert ("| After SFT, before GRPO | 25.0% |" in card.text) == is_compared


def test_an_adapter_has_no_result_from_a_quantised_base(workdir, base):
    write_config(workdir, resolve({"model.name": "acme/tiny", "model.quantise": "nf4"}), str)
    card = ModelCard.after(workdir, find_model(str(base)), 2, 2)
    assert results(written(card, whole=False)) == [] and results(written(card)) == [0.75]
    assert results(HubCard.load(workdir / "export/adapter/README.md")) == []


def test_an_earlier_checkpoint_has_the_settings_of_its_time(workdir, base):
    write_config(workdir, resolve({"model.name": "acme/tiny", "optim.learning_rate": 0.5}), str, steps_taken=4)
    earlier, later = (written(ModelCard.after(workdir, find_model(str(base)), 2, step)).text for step in (2, 3))
    assert "`optim.learning_rate` | 2e-05" in earlier and "changed settings" not in earlier
    assert "`optim.learning_rate` | 0.5" in later and "changed settings" in later


def test_no_free_text_of_a_run_reaches_the_card(workdir, base):
    path = workdir / "config.json"
    config = json.loads(path.read_text())
    for section in config.values():
        for name, value in section.items() if isinstance(section, dict) else ():
            if isinstance(value, str | list) and name != "quantise":
                section[name] = "/private text" if isinstance(value, str) else ["/private text"]
    path.write_text(json.dumps(config))
    (base / "README.md").write_text("---\nbase_model: /private/model\nlicense_link: /private/LICENSE\n---\nprivate")
    card = written(ModelCard.after(workdir, find_model(str(base)), 2, 2))
    assert "private" not in card.content and str(workdir.parent) not in card.content
    assert "`rollout.group_size` | 8" in card.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_licence_is_passed_on_from_the_cache_when_the_hub_is_down(workdir, base, monkeypatch, encoding):
    def download(*_, **__):
        raise ModelNotFound("the hub is down")

    monkeypatch.setattr(hub, "download", download)
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: quokka\n---\n", encoding, newline="\r\n")
    (base / "LICENSE.txt").write_text(LICENCE, encoding, newline="\r\n")
    local = find_model(str(base))
    card = written(ModelCard.after(workdir, ModelSource("acme/tiny", base, local.hf_config, local.architecture), 2, 2))
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("acme/tiny", "other", "quokka")
    assert "**Built with Quokka**" in card.text
    for folder in (workdir / "export", workdir / "export/adapter"):
        assert (folder / "LICENSE.txt").read_bytes() == (base / "LICENSE.txt").read_bytes()
        assert (folder / "Notice").read_text() == "Quokka is licensed under the Quokka License.\n"


@pytest.mark.parametrize("text", ["---\n[: not yaml\n---\n", "---\n- a list\n---\n", "no metadata", ""])
def test_a_base_with_a_broken_card_is_exported_all_the_same(workdir, base, text):
    (base / "README.md").write_text(text)
    assert "No licence was found" in written(ModelCard.after(workdir, find_model(str(base)), 2, 2)).text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_next_export_keeps_the_users_additions_and_drops_the_old_result(workdir, base, encoding, newline):
    source = find_model(str(base))
    text = written(ModelCard.after(workdir, source, 2, 2)).content
    edited = text.replace("---\n", "---\nlicense: mit\n", 1) + "\n## Café notes\n"
    (workdir / "export/README.md").write_text(edited, encoding, newline=newline)
    card = written(ModelCard.after(workdir, source, 2, 3))
    assert card.data.license == "mit" and card.text.endswith("## Café notes\n")
    assert results(card) == [] and "75.0%" not in card.content and card.text.count("## Settings") == 1
