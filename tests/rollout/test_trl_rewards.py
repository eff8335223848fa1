"""Reward functions with TRL's signature."""

import asyncio
import math
import re

import pytest

from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.episode import Branch, Episode, Task, ToolCall, Turn
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tasks import Listed, open_tasks

ASK = {"role": "user", "content": "How far?"}
ROW = {"prompt": [ASK], "answer": "It is 2 + 16.\n#### 18", "unit": "km", "task": "walk", "id": 7}


def episode_of(answer, row=ROW, thinking=""):
    (task,) = open_tasks(Listed("rows", [row]))
    text = f"<think>{thinking}</think>{answer}" if thinking else answer
    reply = {"role": "assistant", "content": answer} | ({"reasoning_content": thinking} if thinking else {})
    turn = Turn(2, 2 + len(text), text, thinking, answer)
    return Episode(task, messages=[*task.messages, reply], token_ids=[0, 0, *text.encode()], turns=[turn])


def scored(function, *episodes, setting="rewards", **options):
    scorer = Scorer(EnvConfig(**{"rewards": (), setting: ("f",)}), Environment(), {"f": function}, **options)

    async def main():
        for episode in episodes:
            await scorer.score(episode)
        await scorer.score_group(episodes)

    asyncio.run(main())
    return [episode.rewards.get("f") for episode in episodes]


def arguments_of(*episodes, **options):
    seen = {}
    scored(lambda **arguments: seen.update(arguments) or [0] * len(episodes), *episodes, **options)
    return seen


def test_columns_arrive_as_the_file_has_them_and_notes_are_kept():
    def right(completions, answer, unit, task, id, log_extra, **kwargs):
        log_extra("seen", [(task[0], id[0])])
        return [completions[0][0]["content"] == f"{answer[0].split('#### ')[1]} {unit[0]}"]

    episodes = [episode_of("18 km"), episode_of("18 m")]
    assert scored(right, *episodes) == [1, 0]
    assert [(each.success, each.notes["seen"]) for each in episodes] == [(True, ("walk", 7)), (False, ("walk", 7))]


def test_a_group_reward_gets_all_completions_and_may_be_async_or_pass_over_some():
    async def shortest(completion_ids, solution):
        assert solution == ["18"] * 3
        return [len(ids) == min(map(len, completion_ids)) if ids[0] != ord("?") else math.nan for ids in completion_ids]

    episodes = [episode_of("a"), episode_of("bb"), episode_of("??")]
    config = EnvConfig(rewards=("exact_match",), group_rewards=("f",))
    scorer = Scorer(config, Environment(), {"f": shortest})
    for episode in episodes:
        asyncio.run(scorer.score(episode))
    asyncio.run(scorer.score_group(episodes))
    assert [episode.rewards.get("f") for episode in episodes] == [1, 0, None]


@pytest.mark.parametrize("answer", ["18 km", ""])
def test_a_plain_prompt_gives_text_that_functions_for_messages_can_read_too(answer):
    arguments = arguments_of(episode_of(answer, ROW | {"prompt": "How far?"}))
    (completion,) = arguments["completions"]
    assert arguments["prompts"] == ["How far?"] and re.fullmatch(answer, completion)
    assert completion[0]["content"] == completion[-1]["content"] == answer
    assert (completion[0], completion[-1], completion[1:]) == (answer[:1], answer[-1:], answer[1:])


def test_thinking_is_in_the_text_only_without_tools():
    plain, parsed = (arguments_of(episode_of("18", thinking="Hm."), has_tools=has) for has in (False, True))
    assert plain["completions"] == [[{"role": "assistant", "content": "<think>Hm.</think>18"}]]
    assert parsed["completions"] == [[{"role": "assistant", "content": "18", "reasoning_content": "Hm."}]]


def test_a_completion_has_all_turns_and_ends_with_the_final_reply():
    example, call, title, final = ({"role": "assistant", "content": text} for text in ("Shot.", "", "Title.", "18"))
    result = {"role": "tool", "content": "18 km"}
    episode = Episode(
        Task("t", [ASK, example, ASK]),
        messages=[ASK, example, ASK, call, result, final],
        token_ids=[0, 1, 2, 3],
        branches=[Branch([ASK, title], [0, 9])],
        turns=[Turn(1, 2, calls=[ToolCall("f", {}, "18 km", True)]), Turn(1, 2, sequence=1), Turn(3, 4)],
    )
    arguments = arguments_of(episode)
    assert arguments["completions"] == [[title, call, result, final]] and arguments["completion_ids"] == [[9, 1, 2, 3]]


def test_an_episode_that_the_only_function_passes_over_gets_zero_as_in_trl():
    episode = episode_of("18")
    assert scored(lambda completions, **_: [None], episode) == [None] and episode.reward == 0


def test_a_missing_column_is_refused_unless_there_are_several_sources():
    def needs(completions, level, hint=None):
        return [level == [None]]

    episode = episode_of("18")
    assert "needs the column level" in Scorer(EnvConfig(rewards=("f",)), Environment(), {"f": needs}).check(
        episode.task
    )
    assert scored(needs, episode, mixed=True) == [1]


@pytest.mark.parametrize(
    ("function", "setting", "message"),
    [
        (lambda completions, **_: 1.0, "rewards", "not a list of numbers"),
        (lambda completions, **_: None, "rewards", "not a list of numbers"),
        (lambda completions, **_: [1, 2], "rewards", "2 values for 1 episodes"),
        (lambda completions, **_: [1 / 0], "rewards", r"test_trl_rewards.py:\d+: ZeroDivisionError"),
        (lambda completions, **_: [1], "turn_rewards", "Name it in env.rewards"),
    ],
)
def test_a_mistake_is_named(function, setting, message):
    with pytest.raises(UserError, match=message):
        scored(function, episode_of("18"), setting=setting)
