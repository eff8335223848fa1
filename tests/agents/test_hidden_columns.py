"""What an agent is not shown of its task, and that the rewards still see it."""

import dataclasses
import json

import pytest
from agent_bench import ask, play
from episode_bench import TASK

from mtgrpo_jax import UserError
from mtgrpo_jax.agents import HiddenColumns
from mtgrpo_jax.config import DataConfig

CHAT = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "hello"}]


@pytest.mark.parametrize(
    ("extra", "settings", "shown"),
    [
        ({"reward_model": {"style": "rule", "ground_truth": "hello"}, "city": "Rome"}, {}, {"city": "Rome"}),
        ({"reward_spec.method": "rule", "Solution": "hello", "output": "hello", "messages": CHAT}, {}, {}),
        ({"extra_info": {"answer": "hello", "index": 3}}, {}, {"extra_info": {"index": 3}}),
        ({"info": json.dumps({"goldAnswer": "hello", "n": 3})}, {}, {"info": '{"n": 3}'}),
        ({"steps": [{"ground_truth": "hello", "n": 3}]}, {}, {"steps": [{"n": 3}]}),
        (
            {"answer_format": "a word", "site": {"target": "a"}},
            {},
            {"answer_format": "a word", "site": {"target": "a"}},
        ),
        ({"key": {"word": "hello", "n": 3}}, {"answer_column": "key.word"}, {"key": {"n": 3}}),
        ({"Unit Tests": "hello", "a": {"b": 1, "c": 2}}, {"hidden_columns": ("unit_tests", "a.b")}, {"a": {"c": 2}}),
    ],
)
def test_the_agent_sees_no_answer_and_the_rewards_see_everything(extra, settings, shown):
    def agent(task, endpoint):
        ask(endpoint, task.messages)
        seen = json.dumps(task.extra)
        task.extra["my_answer"] = "noted"
        return seen

    episode = play(agent, "hello", task=dataclasses.replace(TASK, extra=extra), data=settings)
    assert json.loads(episode.answer) == shown
    assert episode.task.extra == extra | {"my_answer": "noted"}


def test_an_agent_cannot_replace_what_is_hidden():
    task, hidden = (
        dataclasses.replace(TASK, extra={"solution": "a", "info": {"answer": "a"}}),
        HiddenColumns(DataConfig()),
    )
    notes = {"solution": "b", "info": {"answer": "b", "tries": 2}}
    assert hidden.with_notes(task, notes) == {"solution": "a", "info": {"answer": "a", "tries": 2}}


def test_a_misspelt_column_is_refused():
    tasks = [TASK, dataclasses.replace(TASK, extra={"tests": "assert f(1)"})]

    def check(*names, have_all_columns=True):
        HiddenColumns(DataConfig(hidden_columns=names)).check(tasks, have_all_columns=have_all_columns)

    check("tests", "answer", "target")
    check("rubric", have_all_columns=False)
    with pytest.raises(UserError, match="names rubric, which no task has"):
        check("rubric")
    with pytest.raises(UserError, match="Did you mean tests"):
        check("test", have_all_columns=False)
