"""What a command may change in a work folder that has a checkpoint."""

import json
import os
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from starting import started
from task_files import write_rows

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.run.code_digest import code_digest
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.provenance import TRAINING, identity
from mtgrpo_jax.run.results import note_scoring
from mtgrpo_jax.run.resuming import check_resume
from mtgrpo_jax.system.user_code import load_file

CODE = '''
import functools, re
from mtgrpo_jax import Environment

LIMIT, PRICES, PATTERN, SEEN, CALLS = 5, {"a": 1, "b": {"x", "y", "z"}}, re.compile("a+"), [], 0

@functools.cache
def words(text):
    return len(text.split())

class Rule:
    def __init__(self, least):
        self.least, self.asked = least, 0
    def __call__(self, text):
        self.asked += 1
        return len(text) >= self.least

rule = Rule(2)

def brief(episode, scale=1.0):
    """Pays for few words."""
    global CALLS
    CALLS += 1
    SEEN.append(episode)
    return scale * rule(episode) * PRICES["a"] * (words(episode) <= LIMIT or PATTERN.match(episode) is None)

class Game(Environment):
    def __init__(self, level: int = 1):
        self.level = level
    async def reply(self, episode):
        return "Again."
'''


@pytest.fixture
def opened(tmp_path):
    def inputs(changes=None, edit=("", "")):
        (tmp_path / "mine.py").write_text(CODE.replace(*edit))
        settings = {"model.name": "random:qwen3", "train.steps": 2, "sft.steps": 1, "env.name": "mine.py:Game"}
        settings |= {"data.train": "train.jsonl", "data.eval": "test.jsonl", "sft.data": "sft.jsonl"}
        return started(resolve(settings | {"env.rewards": "mine.py:brief"} | (changes or {})), tmp_path).provenance

    for name in ("train", "test", "sft", "other"):
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name, "answer": "A"}])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setattr(sys, "dont_write_bytecode", True)  # an edit within one second would load the cached code
        yield inputs


@pytest.fixture
def finished(opened, tmp_path):
    inputs = opened()
    write_config(tmp_path, inputs.config, str)
    note_scoring(inputs, tmp_path, 2)
    (tmp_path / "summary.json").write_text('{"sft_steps": 1, "grpo_steps": 2}')
    return Progress(json.loads(json.dumps(identity(inputs))), sft_step=1, grpo_step=2)


EDITS = [("<= LIMIT", "< LIMIT"), ("= 5,", "= 6,"), ('"a": 1', '"a": 2'), ("a+", "b+"), (".split()", ".split(',')")]
EDITS += [("Rule(2)", "Rule(3)"), (">= self", "> self"), ("scale=1.0", "scale=2.0")]


@pytest.mark.parametrize(
    ("changes", "edit", "named"),
    [
        *(({}, edit, "the code of the reward brief") for edit in EDITS),
        ({}, ("Again.", "Once more."), "the code of the environment"),
        ({"env.rewards": "exact_match"}, ("", ""), "env.rewards"),
        ({"env.reward_weights": [2]}, ("", ""), "env.reward_weights"),
        ({"env.options": "level=2"}, ("", ""), "env.options"),
        ({"optim.learning_rate": 0.1}, ("", ""), "optim.learning_rate"),
        ({"sft.data": "other.jsonl"}, ("", ""), "sft.data"),
    ],
)
def test_a_finished_run_refuses_a_change_that_more_steps_accept(
    opened, finished, tmp_path, caplog, changes, edit, named
):
    with pytest.raises(UserError, match=f"before the change of {named}"):
        check_resume(finished, opened(changes, edit), tmp_path)
    check_resume(finished, opened(changes | {"train.steps": 3}, edit), tmp_path)
    assert f"with a change of {named}" in caplog.text


def test_a_corrected_row_that_the_fingerprint_does_not_sample_is_a_change(opened, finished, tmp_path):
    rows = [{"prompt": f"Q{n}", "answer": "A"} for n in range(3000)]
    write_rows(tmp_path / "train.jsonl", rows)
    finished.identity = identity(opened())
    check_resume(finished, opened(), tmp_path)
    write_rows(tmp_path / "train.jsonl", [rows[0], rows[1] | {"answer": "B"}, *rows[2:]])
    with pytest.raises(UserError, match=r"before the change of data\.train"):
        check_resume(finished, opened(), tmp_path)


def test_what_does_not_shape_the_model_is_no_change(opened, finished, tmp_path):
    harmless = {"checkpoint.keep": 5, "tools.start_timeout": 9, "env.reward_weights": [1]}
    inputs = opened(
        harmless | {"env.rewards": f"{tmp_path}/mine.py:brief"},
        ('"""Pays for few words."""', "'''Short.'''\n\n    # Why."),
    )
    check_resume(finished, inputs, tmp_path)


def test_a_finished_run_does_not_pass_off_its_scores_for_other_held_out_tasks(opened, finished, tmp_path):
    with pytest.raises(UserError, match="mtgrpo eval"):
        check_resume(finished, opened({"data.eval": "other.jsonl"}), tmp_path)


@pytest.mark.parametrize(
    "constant", ['Decimal("0.1")', "Fraction(1, 3)", "np.float32(1)", "np.array([[1, 5]])", "SimpleNamespace(least=1)"]
)
def test_a_corrected_constant_of_a_librarys_type_is_a_change(constant):
    def digest(source):
        names = {"Decimal": Decimal, "Fraction": Fraction, "np": np, "SimpleNamespace": SimpleNamespace}
        limit = eval(source, names)
        return code_digest(lambda episode: limit)

    assert digest(constant) == digest(constant) != digest(constant.replace("1", "2"))


@pytest.mark.parametrize("change", [{"env.system_prompt": "Be brief."}, {"rollout.max_episode_tokens": 999}])
def test_a_finished_run_of_sft_alone_refuses_a_change_of_what_it_read(opened, tmp_path, change):
    alone = {"train.steps": 0, "eval.enabled": False}
    finished = Progress(identity(opened(alone)), sft_step=1)
    (tmp_path / "summary.json").write_text('{"sft_steps": 1, "grpo_steps": 0}')
    check_resume(finished, opened(alone | {"optim.learning_rate": 0.1}), tmp_path)
    with pytest.raises(UserError, match=f"before the change of {next(iter(change))}"):
        check_resume(finished, opened(alone | change), tmp_path)


def test_a_digest_outlasts_the_functions_own_state_and_its_process(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    brief = load_file(tmp_path / "mine.py").brief
    first = code_digest(brief)
    brief("some words")
    script = "import mine; from mtgrpo_jax.run.code_digest import code_digest; print(code_digest(mine.brief))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    other = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert first == code_digest(brief) == other.stdout.strip()


def test_an_earlier_releases_folder_opens_and_goes_by_its_config(opened, finished, tmp_path):
    del finished.identity[TRAINING]
    (tmp_path / "eval_scoring.json").unlink()
    check_resume(finished, opened({"optim.learning_rate": 0.1}), tmp_path)  # a default may have changed
    with pytest.raises(UserError, match=r"before the change of env\.rewards"):
        check_resume(finished, opened({"env.rewards": "contains"}), tmp_path)


@pytest.mark.parametrize(
    "was",  # the fingerprints that the release gave these two files
    [
        {"data.train": "2-a497da578617bf0e", "sft.data": "3-ca160f2d6bc55e4d"},
        {"data.train": "2-fd6cabf0d41814f0", "sft.data": "3-ca160f2d6bc55e4d"},
    ],
    ids=["996ef2c", "61549c7"],
)
def test_a_run_resumes_on_rows_that_its_release_understood_differently(opened, tmp_path, was):
    tasks = [{"prompt": "Sort.", "answer": "['fig', 'pear']"}, {"prompt": "USB?", "answer": "3.0"}]
    chats = [
        {"prompt": "Q", "completion": "A", "label": label, "functions": [{"name": "f"}]} for label in (True, False, 0)
    ]
    settings = {
        "data.train": write_rows(tmp_path / "old.csv", tasks),
        "sft.data": write_rows(tmp_path / "old.jsonl", chats),
    }
    inputs = opened(settings | {"sft.steps": 5})
    now = identity(inputs)
    assert all(now[name] != was[name] for name in was)
    old = {name: value for name, value in now.items() if name != TRAINING} | was
    for progress in Progress(old, sft_step=1), Progress(old, sft_step=5, grpo_step=1):
        check_resume(progress, inputs, tmp_path)
    write_rows(tmp_path / "old.csv", tasks[:1])
    with pytest.raises(UserError, match=r"the content of data\.train"):
        check_resume(progress, opened(settings), tmp_path)
