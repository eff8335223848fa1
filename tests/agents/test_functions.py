"""Agents that are functions: what they are given, how their end is judged, and that none holds up another."""

import asyncio
import dataclasses
import logging
import os
import resource
import subprocess
import sys
import threading
import time
import urllib.error

import pytest
from agent_bench import Scripts, ask, call_text, open_runner, play, play_all
from episode_bench import KEY, QWEN, SECRET, TASK
from running import environment

from mtgrpo_jax import Environment, ToolFault, UserError
from mtgrpo_jax.agents import find_agent, function
from mtgrpo_jax.agents.function import _Call
from mtgrpo_jax.config import EnvConfig, resolve
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker
from mtgrpo_jax.rollout import collector
from mtgrpo_jax.system import concurrency
from mtgrpo_jax.system.masking import Masker

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def plain(task, endpoint):
    return ask(endpoint, task.messages)["content"]


async def awaiting(task, endpoint):
    return await asyncio.to_thread(plain, task, endpoint)


def tasks(*names):
    return [dataclasses.replace(TASK, id=str(name)) for name in names]


@pytest.fixture
def released():
    """An event for hung agents to wait on, which is set after the test."""
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("agent", [plain, awaiting, lambda task, endpoint: awaiting(task, endpoint)])
def test_an_agent_plays_a_scored_episode_and_its_key_dies_with_it(agent):
    async def main():
        seen = []
        async with open_runner(lambda *given: seen.append(given[1]) or agent(*given), sampler) as runner:
            episode = await runner.run(TASK, KEY, 0.7)
            with pytest.raises(urllib.error.HTTPError, match="401"):
                await asyncio.to_thread(ask, seen[0], TASK.messages)
        assert seen[0].base_url.startswith("http://127.0.0.1:") and seen[0].api_key not in repr(seen[0])
        return episode

    sampler = Scripts("hello")
    episode = asyncio.run(main())
    assert (episode.reward, episode.answer, episode.end_reason) == (1, "hello", "answer")
    assert episode.token_ids == sampler.of[KEY].asked[0][0] + sampler.of[KEY].turns[0]
    assert sampler.of[KEY].released == [KEY]


@pytest.mark.parametrize(("returned", "answer"), [(None, "a draft"), ("", ""), ("hello", "hello")])
def test_the_answer_is_what_it_returns_or_else_the_last_reply(returned, answer):
    assert play(lambda *given: plain(*given) and returned, "a draft").answer == answer


def test_it_sees_the_environments_prompt_and_no_answer_and_its_notes_reach_the_rewards(caplog):
    class Noting(Environment):
        system_prompt = "Be brief."

        def prompt(self, task):
            return [{"role": "user", "content": task.messages[0]["content"] + " Now."}]

        async def start(self, episode, tools):
            episode.task.extra["notes"] = ["start"]
            return f"The key is {SECRET}."

        async def reply(self, episode):
            return "And again."

        async def finish(self, episode, tools):
            episode.task.extra["notes"].append(f"finish after {episode.answer}")

        def rewards(self):
            return {"noted": lambda episode: len(episode.task.extra["notes"])}

    def agent(task, endpoint):
        task.extra["notes"].append([task.answers, task.messages])
        return plain(task, endpoint)

    episode = play(agent, "hello", environment=Noting(), env={"rewards": ("exact_match", "noted")})
    seen = [[], [{"role": "user", "content": "Say it. Now."}, {"role": "user", "content": "The key is [secret]."}]]
    assert episode.task.extra["notes"] == ["start", seen, "finish after hello"]
    assert episode.rewards == {"exact_match": 1, "noted": 3} and not TASK.extra
    assert (
        "reply() is never called" in caplog.text and "only SFT shows the model the run's system prompt" in caplog.text
    )


def test_what_a_hook_keeps_in_extra_reaches_the_agent_and_the_hook_sees_its_notes():
    lock, held = threading.Lock(), []

    class Sandboxed(Environment):
        async def start(self, episode, tools):
            episode.task.extra["sandbox"] = lock  # which cannot be copied
            held.append(episode.task.extra)

    def agent(task, endpoint):
        task.extra["entered"] = task.extra["sandbox"].acquire()
        return plain(task, endpoint)

    async def main():
        async with open_runner(agent, Scripts("hello"), environment=Sandboxed()) as runner:
            return await runner.run(TASK, KEY, 0.7)

    assert asyncio.run(main()).success and lock.locked() and held[0]["entered"]


def test_its_key_is_stored_nowhere():
    def agent(task, endpoint):
        task.extra["note"] = text = f"With {endpoint.api_key}."
        return ask(endpoint, [{"role": "user", "content": text}]) and text

    record = EpisodeMasker(Masker([]), QWEN).record(play(agent, "hello"))
    assert record["answer"] == record["extra"]["note"] == record["messages"][0]["content"] == "With [secret]."
    assert "sk-mtgrpo" not in QWEN.decode(record["token_ids"])


def test_a_start_that_changes_the_tasks_messages_is_refused_as_in_our_loop():
    class Changing(Environment):
        async def start(self, episode, tools):
            episode.task.messages.append({"role": "user", "content": "Unseen."})

    with pytest.raises(UserError, match="which the model would never see"):
        play(plain, "hello", environment=Changing())


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt, asyncio.CancelledError, TimeoutError])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_crash_is_scored_once_the_model_has_replied_and_has_a_masked_and_bounded_reason(error, is_async):
    def crashes(task, endpoint):
        raise error(f"{SECRET} {endpoint.api_key} " + "long " * 9999)

    async def crashes_later(task, endpoint):
        await awaiting(task, endpoint)
        crashes(task, endpoint)

    episode = play(crashes_later if is_async else crashes, "hello")
    place = f"{__file__}:{crashes.__code__.co_firstlineno + 1}"
    reason = episode.error if is_async else episode.fault
    assert reason.startswith(f"The agent failed: {place}: {error.__name__}: [secret] [secret] long")
    assert len(reason) <= 1000 and len(episode.turns) == episode.scored == is_async


def endless(task, endpoint):
    messages = list(task.messages)
    while (reply := ask(endpoint, messages, tools=TOOLS)).get("tool_calls"):
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "1 " * 200}]
    raise ValueError("I wanted a call.")


@pytest.mark.parametrize(
    ("turns", "settings", "end"),
    [
        ([call_text("add")] * 2, {"max_turns": 2}, "max_turns"),
        ([call_text("add")], {"max_episode_tokens": 500}, "max_episode_tokens"),
        (["hello " * 20], {"max_turn_tokens": 5}, "error"),
        (["<tool_call>\n{oops\n</tool_call>"], {}, "error"),
        (["hello"], {}, "error"),
    ],
)
def test_a_crash_is_an_error_unless_a_limit_allowed_no_further_call(turns, settings, end):
    episode = play(endless, *turns, **settings)
    assert (episode.end_reason, len(episode.turns)) == (end, len(turns)), episode.fault
    assert (episode.reward, episode.answer, episode.success) == (0, "", False)
    assert " failed: " in (episode.error or episode.notes["agent"])
    assert ("cut off by rollout.max_turn_tokens" in episode.error) == ("max_turn_tokens" in settings)


def test_after_a_reply_a_fault_is_unscored_and_a_hang_is_scored(released):
    def faulty(task, endpoint):
        plain(task, endpoint)
        raise ToolFault("The search is down.")

    assert play(faulty, "hello " * 9, max_turn_tokens=2).fault == "The search is down."
    hung = play(lambda *given: plain(*given) and released.wait(), "hello " * 9, max_turn_tokens=2, episode_timeout=0.5)
    assert "rollout.episode_timeout=0.5" in hung.error and hung.reward == 0


def test_the_reason_names_the_line_at_which_it_hung_or_a_task_of_its_failed(released, monkeypatch):
    def waits(task, endpoint):
        released.wait()

    async def sleeps(task, endpoint):
        await asyncio.sleep(999)

    async def in_a_group(task, endpoint):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(int, "x"))

    async def hang(agent):
        async with open_runner(agent, Scripts(), episode_timeout=1) as runner:
            episode = await runner.run(TASK, KEY, 0.7)
        assert episode.fault.endswith(f"The agent was at {__file__}:{agent.__code__.co_firstlineno + 1}.")

    async def both():
        await asyncio.gather(hang(waits), hang(sleeps))

    # The pause would let a cancelled agent unwind, so the line must be read before it is cancelled.
    place = _Call.place
    monkeypatch.setattr(_Call, "place", lambda call: time.sleep(0.1) or place(call))
    asyncio.run(both())
    assert "ValueError: invalid literal" in play(in_a_group).fault


def test_an_episode_without_a_reply_names_the_likely_cause():
    assert "endpoint.base_url" in play(lambda task, endpoint: "hello").fault
    assert "too many tokens for rollout.max_episode_tokens" in play(plain, max_episode_tokens=4).fault


def test_an_answer_that_is_not_text_and_a_broken_sampler_stop_the_run():
    with pytest.raises(UserError, match=r"test_functions.py:\d+ returned a value of the type dict on task t7"):
        play(lambda task, endpoint: ask(endpoint, task.messages), "hello")

    class Broken(Scripts):
        async def generate(self, *_):
            raise RunStopped("vLLM is gone.")

    with pytest.raises(RunStopped, match="vLLM is gone"):
        play_all(plain, Broken(), [TASK])


def test_a_hung_agent_gives_up_its_slot_and_the_deadline_leaves_out_the_queue(released):
    started = []

    def agent(task, endpoint):
        started.append((task.id, time.monotonic()))
        return released.wait() if task.id == "hangs" else plain(task, endpoint)

    episodes = play_all(agent, Scripts("hello"), tasks("hangs", 1), env={"max_agents": 1}, episode_timeout=1)
    assert [episode.scored for episode in episodes] == [False, True]
    assert dict(started)["1"] - dict(started)["hangs"] > 0.5  # it has waited for the slot


@pytest.mark.parametrize("is_async", [False, True])
def test_as_many_run_at_once_as_the_bound_allows(is_async):
    everyone = threading.Barrier(48)  # more than asyncio's own executor has threads

    def agent(task, endpoint):
        everyone.wait(60)
        return plain(task, endpoint)

    async def with_plain_tool(task, endpoint):
        return await asyncio.to_thread(agent, task, endpoint)

    episodes = play_all(with_plain_tool if is_async else agent, Scripts("hello"), [TASK] * 48, env={"max_agents": 48})
    assert all(episode.success for episode in episodes)


def test_async_agents_share_one_loop_across_sessions_and_may_use_a_blocking_client():
    loops = set()

    async def agent(task, endpoint):
        loops.add(asyncio.get_running_loop())
        return plain(task, endpoint)

    assert all(episode.success for _ in range(2) for episode in play_all(agent, Scripts("hello"), [TASK] * 3))
    assert len(loops) == 1


def test_an_async_agent_that_blocks_for_ever_stalls_no_other(released, monkeypatch, caplog):
    monkeypatch.setattr(function, "BLOCKED_AFTER", 0.2)
    monkeypatch.setattr(concurrency, "_TICK", 0.05)

    async def agent(task, endpoint):
        task.extra["starts"] = task.extra.get("starts", 0) + 1
        await asyncio.sleep(0.01)
        return released.wait() if task.id == "blocks" else await awaiting(task, endpoint)

    episodes = play_all(agent, Scripts("hello", "hello"), tasks("blocks", 1, 2), episode_timeout=2)
    assert "episode_timeout" in episodes[0].fault
    assert [(each.success, len(each.turns), each.task.extra) for each in episodes[1:]] == [(True, 1, {"starts": 1})] * 2
    assert caplog.text.count("blocks the event loop") == 1 and f"agent() at {__file__}" in caplog.text


def test_a_run_of_nothing_but_crashes_stops_early(monkeypatch):
    async def main():
        config = resolve({"tools.fault_patience": 0.01, "rollout.group_size": 2, "train.groups_per_step": 4})
        async with open_runner(lambda task, endpoint: task.extra["query"], Scripts()) as runner:
            asked = {"fits": lambda task: True, "has_signal": lambda group: True}
            await collector.Collector(config, runner, tasks(*range(99)), collector.Cursor(), **asked).batch(0, 1000)

    with pytest.raises(RunStopped, match=r"in 24 of 24 episodes: The agent failed: .* KeyError: 'query'"):
        asyncio.run(main())


def test_loopback_passes_no_proxy_and_the_sdks_log_and_upload_no_requests(monkeypatch):
    monkeypatch.setattr(os, "environ", {"http_proxy": "http://127.0.0.1:9", "NO_PROXY": "intranet"})
    monkeypatch.setattr(logging.getLogger("httpx2"), "level", logging.NOTSET)
    find_agent(EnvConfig(agent="plain"), plain)
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "intranet,127.0.0.1"
    assert urllib.request.proxy_bypass_environment("127.0.0.1:8000")
    assert logging.getLogger("httpx2").level == logging.WARNING
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ("play", "is not file.py:function"),
        ("nowhere.py:play", "nowhere.py does not exist"),
        ("mine.py:plya", "Did you mean play?"),
        ("mine.py:agent", "is not a function"),
        ("mine.py:alone", r"must take \(task, endpoint\), but takes \(task\)"),
    ],
)
def test_a_wrong_function_is_refused_when_it_is_found(spec, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("agent = object()\ndef play(task, endpoint): ...\ndef alone(task): ...")
    with pytest.raises(UserError, match=problem):
        find_agent(EnvConfig(agent=spec))


MANY = """
import asyncio, resource, sys, threading
resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(sys.argv[1])))
from agent_bench import *
from mtgrpo_jax.episode import Task

class Together(Scripts):
    everyone = asyncio.Barrier(int(sys.argv[2]))
    async def generate(self, *request):
        await self.everyone.wait()
        return await super().generate(*request)

async def agent(task, endpoint):
    asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
    return (await asyncio.to_thread(ask, endpoint, task.messages))["content"]

print(sum(episode.success for episode in play_all(agent, Together("hello"), [TASK] * 512)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "at_once"), [(4608, 512), pytest.param(1024, 64, marks=pytest.mark.soak)])
def test_512_agents_get_the_files_that_they_need_and_hung_threads_do_not_block_the_exit(hard, at_once):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= hard
    variables = environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", MANY, str(hard), str(at_once)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.stdout == "512\n", done.stderr
    assert ("At most 64 agents run at once" in done.stderr) == (at_once == 64)
