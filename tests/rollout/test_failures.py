"""Episodes that go wrong: which are scored, where they rank, when a run stops, and what an evaluation counts."""

import asyncio
import collections
import copy
import dataclasses
import itertools

import numpy as np
import pytest
from agent_bench import Scripts, ask, call_text, open_runner
from chat_server import chat_server
from episode_bench import KEY, QWEN, TASK
from servers.launch import faulty, server_file

from mtgrpo_jax import ChatClient, Environment, Episode, Task, ToolFault, Turn
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.learn.advantages import token_advantages
from mtgrpo_jax.learn.gae import advantages_and_returns
from mtgrpo_jax.monitor.metrics import episode_metrics, held_out_metrics
from mtgrpo_jax.rollout.collector import Collector, Cursor, evaluate
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.failures import ErrorWatch, rank_errors_last
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool, ToolResult


def run(work, *turns, settings=None, environment=None, tools=(), **rewards):
    """Awaits `work(config, runner)` with our own loop, in front of a sampler that says `turns`."""
    config, environment = resolve(settings or {}), environment or Environment()

    async def main():
        async with ToolPool(config.tools, given=tools) as pool:
            chat, scorer = Chat(QWEN, pool.schemas, thinking=False), Scorer(config.env, environment, rewards)
            parts = {"chat": chat, "sampler": Scripts(*turns), "pool": pool, "environment": environment}
            return await work(config, EpisodeRunner(config.rollout, scorer=scorer, **parts))

    return asyncio.run(main())


def one_episode(config, runner):
    return runner.run(TASK, KEY, 1.0)


def tasks(count):
    return [dataclasses.replace(TASK, id=str(number)) for number in range(count)]


async def wait(what: str) -> str:
    """Never returns."""
    await asyncio.Event().wait()


def test_a_reward_or_an_episode_that_times_out_after_a_reply_is_scored():
    async def slow(episode):
        await asyncio.Event().wait()

    settings = {"env.rewards": ("exact_match", "slow"), "env.reward_timeout": 0.01}
    late = run(one_episode, "hello", settings=settings, slow=slow)
    hung = run(one_episode, call_text("wait", what="x"), settings={"rollout.episode_timeout": 1.0}, tools=[wait])
    assert "env.reward_timeout" in late.error and "rollout.episode_timeout" in hung.error
    assert [(each.end_reason, each.reward, each.success) for each in (late, hung)] == [("error", 0, False)] * 2


def test_a_function_tools_hang_and_error_are_scored_and_its_stop_ends_the_run():
    def order(number: int) -> str:
        """Shows an order."""
        raise [PermissionError("Unauthorized: not your order"), ToolFault("Down."), RunStopped("No credit.")][number]

    def play(call):
        return run(one_episode, call, "hello", settings={"tools.call_timeout": 0.3}, tools=[wait, order])

    for episode in (play(call_text("wait", what="x")), play(call_text("order", number=0))):
        assert episode.scored and [call.ok for call in episode.calls] == [False]
    assert "Down." in play(call_text("order", number=1)).fault
    with pytest.raises(RunStopped, match="No credit"):
        play(call_text("order", number=2))


def test_a_call_that_kills_the_episodes_own_server_is_scored(tmp_path):
    settings = {"tools.servers": server_file(tmp_path, faulty=faulty(tmp_path)), "tools.stateful": ("faulty",)}
    turns = call_text("note", text="a"), call_text("echo", text="", fault="crash")
    episode = run(one_episode, *turns, settings=settings)
    assert (episode.end_reason, episode.reward, len(episode.turns)) == ("error", 0, 2) and "status 11" in episode.error


@pytest.mark.parametrize(("then", "end"), [("OK", "error"), ((400, {"error": "No credit."}), "fault")])
def test_a_text_that_a_chat_model_refuses_is_scored_if_it_answers_others(then, end):
    with chat_server() as server:
        server.replies, client = ["Fine.", (400, {"error": "Too long."}), then], ChatClient(server.url, "critic")

        async def marks(episode):
            return len(await client.ask([{"role": "user", "content": episode.answer}]))

        episodes = [run(one_episode, "hello", settings={"env.rewards": ("marks",)}, marks=marks) for _ in range(2)]
    assert [episode.end_reason for episode in episodes] == ["answer", end]


def test_a_chat_client_serves_one_event_loop_after_another():
    async def ask_at_once(client):
        return await asyncio.gather(*(client.ask([{"role": "user", "content": "Hi."}]) for _ in range(3)))

    with chat_server() as server:
        server.replies, client = ["Hello."], ChatClient(server.url, "critic", max_concurrency=1)
        assert [asyncio.run(ask_at_once(client)) for _ in range(2)] == [["Hello."] * 3] * 2


def random_group(rng):
    """Two episodes with an error, and three with rewards of either sign."""
    group = []
    for index in range(5):
        turns = [Turn(3 * n, 3 * n + 2, reward=rng.normal(-1) * (index > 1)) for n in range(rng.integers(1, 5))]
        reward, error = (rng.normal(-1), "") if index > 1 else (0.0, "It crashed.")
        group.append(Episode(TASK, index=index, turns=turns, reward=reward, error=error))
    return group


@pytest.mark.parametrize("estimator", ["grpo", "outcome", "turn", "gae"])
def test_no_token_of_an_episode_with_an_error_ranks_above_any_other(estimator):
    algo, rng = resolve({"algo.advantage": estimator}).algo, np.random.default_rng(0)
    for _ in range(50):
        rank_errors_last(group := random_group(rng))
        if estimator == "gae":
            ends = np.cumsum([2 * len(episode.turns) for episode in group])
            advantages = np.split(advantages_and_returns(group, rng.normal(size=ends[-1]), algo)[0], ends[:-1])
        else:
            advantages = token_advantages(group, algo)
        assert max(each.max() for each in advantages[:2]) <= min(each.min() for each in advantages)
        assert group[0].reward <= min(min(episode.reward, episode.total_reward) for episode in group)


def test_an_error_gets_the_lowest_reward_of_its_batch_and_no_group_reward_sees_it():
    async def cost(episode):
        if episode.index == 0:
            await asyncio.Event().wait()
        return -int(episode.task.id)

    def first_batch(config, runner):
        asked = {"fits": lambda task: True, "has_signal": lambda group: True}
        return Collector(config, runner, tasks(2), Cursor(), **asked).batch(0, 9)

    settings = {"env.rewards": ("cost",), "env.group_rewards": ("crowd",), "env.reward_timeout": 0.5}
    settings |= {"train.groups_per_step": 2, "rollout.group_size": 3, "data.shuffle": False}
    batch = run(first_batch, "hello", settings=settings, cost=cost, crowd=lambda group: [-len(group)] * len(group))
    assert [[episode.reward for episode in group] for group in batch.groups] == [[-3, -2, -2], [-3, -3, -3]]
    assert batch.groups[0][0].rewards == {"cost": -1, "crowd": -2}


def test_a_run_whose_agent_always_crashes_stops_at_its_first_step():
    def agent(task, endpoint):
        return str(int(ask(endpoint, task.messages)["content"]))

    async def main():
        config = resolve({"rollout.group_size": 2, "train.groups_per_step": 8})
        async with open_runner(agent, Scripts("hello")) as runner:
            asked = {"fits": lambda task: True, "has_signal": lambda group: True}
            await Collector(config, runner, tasks(99), Cursor(), **asked).batch(0, 1000)

    with pytest.raises(RunStopped, match=r"16 of the last 16 episodes .*test_failures.py:\d+: ValueError"):
        asyncio.run(main())


def batch_of(errors, groups):
    return [[Episode(TASK, error=next(errors)) for _ in range(4)] for _ in range(groups)]


def test_a_run_stops_once_nearly_all_episodes_end_with_one_error():
    def crashes():
        return (f"The agent failed: mine.py:3: ValueError: cannot read {word}." for word in itertools.cycle("abc"))

    nearly_all = itertools.chain([""], crashes())
    with pytest.raises(RunStopped, match=r"31 of the last 32 episodes .* mine.py:3: ValueError: cannot read a"):
        ErrorWatch().check(batch_of(nearly_all, 8), is_last=False)
    with pytest.raises(RunStopped, match="4 of the last 4"):
        ErrorWatch().check(batch_of(crashes(), 1), is_last=True)

    watch, two_kinds = ErrorWatch(), itertools.cycle(["It failed: KeyError: 1", "It ran past its time."])
    for errors in (two_kinds, crashes(), itertools.repeat(""), crashes(), crashes()):
        watch.check(batch_of(errors, 8), is_last=False)
    with pytest.raises(RunStopped, match="96 of the last 96"):
        watch.check(batch_of(crashes(), 8), is_last=False)


def test_an_unscored_held_out_episode_is_tried_again_and_then_counts_as_failed(caplog):
    tries = collections.Counter()

    def flaky(episode):
        tries[episode.task.id] += 1
        if episode.task.id == "0" or (episode.task.id == "1" and tries["1"] == 1):
            raise ToolFault("The grader is down.")
        return -2 if episode.task.id == "2" else 1

    def work(config, runner):
        return evaluate(config, runner, tasks(4), step=0)

    episodes = run(work, "hello", "hello", settings={"env.rewards": ("flaky",)}, flaky=flaky)
    before, metrics = copy.deepcopy(episodes), held_out_metrics(episodes)
    assert tries == {"0": 2, "1": 2, "2": 1, "3": 1} and episodes == before
    assert [metrics[name] for name in ("success_rate", "reward/mean", "unscored", "errors")] == [0.5, -0.5, 1, 0]
    assert "1 of 4 held-out episodes got no score in two tries" in caplog.text and "grader is down" in caplog.text
    of_failed = held_out_metrics(episodes[:1])
    assert of_failed["success_rate"] == 0 and "reward/mean" not in of_failed


def test_an_evaluation_whose_agent_always_crashes_stops_unless_it_is_a_baseline():
    def agent(task, endpoint):
        return str(int(ask(endpoint, task.messages)["content"]))

    async def main(**options):
        async with open_runner(agent, Scripts("hello")) as runner:
            return await evaluate(resolve({}), runner, tasks(3), step=0, **options)

    with pytest.raises(RunStopped, match=r"3 of 3 held-out episodes .*test_failures.py:\d+: ValueError"):
        asyncio.run(main())
    assert held_out_metrics(asyncio.run(main(is_baseline=True)))["success_rate"] == 0


def test_a_long_held_out_prompt_is_played_if_the_episode_has_room_and_else_fails():
    def work(config, runner):
        held_out = [Task(str(n), [{"role": "user", "content": "so " * n}], ["hello"]) for n in (1, 60, 900)]
        return evaluate(config, runner, held_out, step=0)

    episodes = run(work, "hello", settings={"rollout.max_prompt_tokens": 50, "rollout.max_episode_tokens": 500})
    assert [episode.success for episode in episodes] == [True, True, False] and episodes[1].turns[0].start > 50
    assert "too many for rollout.max_episode_tokens" in episodes[2].error
    metrics = held_out_metrics(episodes)
    assert [metrics[name] for name in ("success_rate", "unplayed", "unscored")] == [2 / 3, 1, 0]


def test_the_error_share_counts_a_last_turns_calls_only_if_they_ran():
    def submit(answer: int) -> ToolResult:
        """Ends the episode."""
        return ToolResult("Received.", done=True)

    last_turn = {"rollout.max_turns": 1}
    ran = run(one_episode, call_text("guess") + call_text("submit", answer=1), settings=last_turn, tools=[submit])
    not_run = run(one_episode, call_text("guess"), settings=last_turn, tools=[submit])
    assert episode_metrics([ran, not_run])["tools/error_share"] == 0.5
