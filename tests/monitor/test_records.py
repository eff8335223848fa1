"""What the logs keep when a run goes on from a checkpoint."""

import json

import numpy as np
import pytest
from running import episodes, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.episode import Branch
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.monitor import console
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker
from mtgrpo_jax.monitor.extras import LARGEST_EXTRA, storable
from mtgrpo_jax.monitor.metrics import episode_metrics
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run.progress import Progress


def test_steps_after_the_checkpoint_go_and_more_sft_voids_the_first_evaluation(tmp_path):
    records = Records(tmp_path, Progress({}))
    records.write("sft", 1, {"loss": float("nan")})
    for phase, step in (("eval", 0), ("grpo", 1)):
        records.write(phase, step, {"unscored": 0, "episodes": 1}, [Episode(Task("t", []))])
    records.close()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "pha')

    records = Records(tmp_path, Progress({}, sft_step=1))
    assert [len(metrics(tmp_path, phase)) for phase in ("sft", "eval", "grpo")] == [1, 1, 0]
    assert [path.name for path in tmp_path.glob("*/step_*")] == ["step_000000.jsonl"]
    records.forget_evaluations()
    records.close()
    assert [line["loss"] for line in metrics(tmp_path, "sft")] == [None]
    assert not metrics(tmp_path, "eval")
    assert not list(tmp_path.glob("*/step_*"))


def test_saved_episodes_are_masked_and_those_in_memory_are_not(tmp_path):
    call = {"function": {"name": "login", "arguments": {"password": "123456"}}}
    messages = [{"role": "system", "content": "Use 123456."}, {"role": "assistant", "tool_calls": [call]}]
    episode = Episode(Task("t", []), messages=messages, token_ids=[123456], fault="123456 was refused")
    records = Records(tmp_path, Progress({}), mask=lambda text: text.replace("123456", "[secret]"))
    records.write("eval", 0, {}, [episode])
    records.close()
    (saved,) = episodes(tmp_path, "eval")
    assert saved.pop("token_ids") == [123456]
    assert str(saved).count("[secret]") == 3 and "123456" not in str(saved)
    assert b"123456" not in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert episode.messages[0]["content"] == "Use 123456."


def test_the_log_shows_a_metric_that_is_not_finite_and_tensorboard_leaves_it_out(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(console.logger, "info", lambda text, *values: logged.append(text % values))
    records = Records(tmp_path, Progress({}))
    records.write("sft", 1, {"loss": 1.2345, "grad_norm": float("inf"), "other": 2})
    records.close()
    assert logged == ["sft 1: loss 1.23  grad_norm inf"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["sft/loss", "sft/other"]


def test_tensorboard_has_the_ends_of_a_long_episode_also_after_a_resume(tmp_path):
    def texts():
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        return [events.Tensors(f"episode/{n}")[0].tensor_proto.string_val[0].decode() for n in (0, 1)]

    said = [{"role": "user", "content": f"first {'x' * 100_000} last"}]
    played = [Episode(Task("t", []), messages=said), Episode(Task("t", []), branches=[Branch(said)])]
    records = Records(tmp_path, Progress({}))
    records.write("grpo", 1, {"unscored": 0, "episodes": 2}, played)
    records.close()
    before = texts()
    assert all(len(text) < 41_000 and "first" in text and "left out" in text and "last" in text for text in before)
    Records(tmp_path, Progress({}, grpo_step=1)).close()
    assert texts() == before


@pytest.mark.parametrize("prompt", ["Use hunter2é now", "hunter2é", "a hunter2é b hunter2é"])
def test_the_ids_of_a_secret_are_hidden_too_and_keep_their_positions(tmp_path, prompt):
    tokenizer = byte_tokenizer()
    asked, said = tokenizer.encode(prompt), tokenizer.encode("ok hunter2é!")
    messages, turns = [{"role": "user", "content": prompt}], [Turn(len(asked), len(asked + said))]
    episode = Episode(Task("", []), messages=messages, token_ids=asked + said, turns=turns)
    ids = EpisodeMasker(lambda text: text.replace("hunter2é", "[secret]"), tokenizer).record(episode)["token_ids"]
    assert len(ids) == len(episode.token_ids)
    assert tokenizer.decode(ids[len(asked) :]) == "ok *********!"
    assert not set("hunt2é") & set(tokenizer.decode(ids).replace("now", ""))


def test_branches_the_answer_extra_and_notes_are_masked_too():
    tokenizer, said = byte_tokenizer(), [{"role": "user", "content": "hunter2"}]
    branch, task = Branch(said, tokenizer.encode("a hunter2")), Task("", [], extra={"seen": [{"hunter2": "hunter2"}]})
    episode = Episode(task, branches=[branch], given_answer="hunter2", notes={"judge": {"reason": "hunter2"}})
    record = EpisodeMasker(lambda text: text.replace("hunter2", "[secret]"), tokenizer).record(episode)
    assert str(record).count("[secret]") == 5 and "hunter2" not in str(record)
    assert tokenizer.decode(record["branches"][0]["token_ids"]) == "a *******"


def test_extra_is_stored_as_bounded_json_whatever_a_hook_keeps_there():
    (cycle := []).append(cycle)
    extra = {
        "plain": {"n": 1, "list": (True, None, 0.5)}, 7: {"b", "a"}, "numpy": [np.int64(3), np.ones(2)], "nan": np.nan,
        "object": object(), "cycle": cycle, "rows": list(range(10**6)), "page": "x" * 4100,
        "api_key": "sk-0123456789abcdef", "commit": "0123456789abcdef0123",
    }  # fmt: skip
    assert storable(extra, str) == {
        "plain": {"n": 1, "list": [True, None, 0.5]}, "7": ["a", "b"], "numpy": [3, [1.0, 1.0]], "nan": "nan",
        "object": "[object]", "cycle": "[too large to store]", "rows": "[too large to store]",
        "page": "x" * 4000 + " [100 more characters]", "api_key": "[secret]", "commit": "0123456789abcdef0123",
    }  # fmt: skip
    many = storable({f"k{n}": "x" * 1000 for n in range(100)}, str)
    assert len(json.dumps(many)) < LARGEST_EXTRA + 100 and many["[left out]"] == "85 more values"


def test_the_limits_of_extra_are_characters_of_json_and_a_late_small_value_is_kept():
    extra = {"a_list_with_a_long_name": [1] * 1000, "embedding": [0.123456789] * 1500}
    assert storable(extra, str) == extra | {"embedding": "[too large to store]"}
    stored = storable({f"page{n}": "x" * 3000 for n in range(7)} | {"note": "from a hook"}, str)
    assert (stored["note"], stored["[left out]"]) == ("from a hook", "2 more values")


@pytest.mark.parametrize("note", ["Well done.", {"reason": "Well done."}, {"prompt_tokens": None}])
def test_a_users_own_judge_may_keep_any_notes(note):
    found = episode_metrics([Episode(Task("t", []), reward=1.0, notes={"judge": note})])
    assert found["reward/mean"] == 1 and not [name for name in found if name.startswith("judge/")]
