"""Whole runs against servers that others wrote, and whole episodes against servers that misbehave."""

import asyncio
import json
import re
import time
from collections import Counter

import psutil
import pytest
import running
from servers import launch
from servers.faulty import FAULTS
from servers.scripted import call, runner_of, tokenizer

from mtgrpo_jax import Environment, Task
from mtgrpo_jax.config import ToolsConfig, resolve
from mtgrpo_jax.rollout.collector import Collector, Cursor
from mtgrpo_jax.tools import ToolPool

CALLS = {"get_current_time": {"timezone": "UTC"}, "git_status": {"repo_path": "repo"}, "echo": {"message": "tea"}}
RESULTS = {"get_current_time": '"datetime"', "git_status": "On branch", "echo": "Echo: tea"}


async def demonstrations(servers):
    """The three calls with real results, since a tiny model is lost after any others, and then either answer."""
    async with ToolPool(ToolsConfig(servers, max_result_chars=50)) as pool, pool.session() as tools:
        results = [{"role": "tool", "content": (await tools.call(*each)).text} for each in CALLS.items()]
    calling = {"role": "assistant", "content": "\n".join(call(name, **arguments) for name, arguments in CALLS.items())}
    start = [{"role": "user", "content": "Go."}, calling, *results]
    return "\n".join(json.dumps({"messages": [*start, {"role": "assistant", "content": answer}]}) for answer in "12")


@pytest.mark.slow
def test_a_run_trains_against_three_reference_servers(tmp_path):
    """SFT teaches a tiny model the calls and a coin toss for an answer, so GRPO has something to learn."""
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Go.", "answer": "1", "expected_tools": list(CALLS)}))
    (tmp_path / "plain.py").write_text("from mtgrpo_jax import default_config as get_config\n")
    with launch.third_party(tmp_path) as entries:
        servers = launch.server_file(tmp_path, **entries)
        (tmp_path / "sft.jsonl").write_text(asyncio.run(demonstrations(servers)))
        settings = {
            "model.name": "random:qwen3",
            "model.lora_rank": 0,
            "model.recompute": False,
            "data.train": tmp_path / "tasks.jsonl",
            "tools.servers": servers,
            "tools.max_result_chars": 50,
            "tools.include": ",".join(CALLS),
            "tools.stateful": "everything",
            "env.rewards": "expected_tools",
            "rollout.max_turns": 2,
            "rollout.max_turn_tokens": 256,
            "rollout.temperature": 0.5,
            "sft.data": tmp_path / "sft.jsonl",
            "sft.steps": 90,
            "sft.batch_size": 2,
            "sft.learning_rate": 1e-2,
            "train.steps": 2,
            "train.groups_per_step": 1,
        }
        running.train(tmp_path / "run", settings, tmp_path / "plain.py")
    assert not launch.survivors(tmp_path)

    episodes, steps = running.episodes(tmp_path / "run"), running.metrics(tmp_path / "run")
    answered = [message for episode in episodes for message in episode["messages"] if message["role"] == "tool"]
    reached = Counter(m["name"] for m in answered if m["name"] in RESULTS and RESULTS[m["name"]] in m["content"])
    print(dict(reached), [(step["reward/mean"], step["grad_norm"]) for step in steps])
    assert len(episodes) == 16 and all(reached[name] >= 8 for name in CALLS)
    assert [step["unscored"] for step in steps] == [0, 0] and any(step["grad_norm"] > 0 for step in steps)


def speak(key, ids):
    """Adds, has a note taken of the sum, and answers with the note: a wrong result anywhere makes the answer wrong."""
    context = tokenizer().decode(ids[-600:])
    results = re.findall(r"<tool_response>\n(.*?)\n</tool_response>", context, re.S)
    if not results:
        return call("add", a=int(re.findall(r"Add (\d+)", context)[-1]), b=1)
    read = results[-1].split("\n[cut")[0].strip()
    return call("note", text=read) if len(results) == 1 and key.number == 0 else read


@pytest.mark.parametrize(("episodes", "rate"), [(20, 0.3), pytest.param(2000, 0.1, marks=pytest.mark.soak)])
def test_no_fault_hangs_an_episode_or_gives_it_a_wrong_result(tmp_path, episodes, rate):
    entries = {
        name: launch.faulty(tmp_path, "--rate", str(rate), "--seed", str(seed), name=name)
        for seed, name in enumerate("xy")
    }
    tools = {"servers": launch.server_file(tmp_path, **entries), "include": ("x.add", "y.note"), "stateful": ("y",)}
    config = resolve(
        {
            "tools": tools | {"call_timeout": 1, "max_result_chars": 50},
            "rollout": {"group_size": 4, "max_staleness": 1},
            "train": {"groups_per_step": 5},
        }
    )
    tasks = [Task(str(n), [{"role": "user", "content": f"Add {n} and 1."}], [str(n + 1)]) for n in range(episodes // 4)]

    async def collect():
        played = []
        async with ToolPool(config.tools, tmp_path / "logs") as pool:
            runner = runner_of(config, pool, Environment(), speak)
            collector = Collector(config, runner, tasks, Cursor(), fits=bool, has_signal=bool)
            for version in range(steps := episodes // 20):
                batch = await collector.batch(version, steps - version)
                played += [episode for group in batch.groups for episode in group]
        assert len(asyncio.all_tasks()) <= 2  # this one and its deadline
        return played, pool.metrics()

    started, files = time.monotonic(), psutil.Process().num_fds()
    played, counts = asyncio.run(asyncio.wait_for(collect(), 60 + episodes / 2))
    assert not launch.survivors(tmp_path) and psutil.Process().num_fds() <= files

    rewards = Counter(episode.reward for episode in played)
    met = Counter(made["fault"] for name in "xy" for made in launch.journal(tmp_path, name))
    print(f"{dict(rewards)} in {time.monotonic() - started:.0f} s", dict(met), counts)
    assert Counter(episode.task.id for episode in played) == {task.id: 4 for task in tasks}
    assert rewards[1.0] and rewards[None] == counts["tools/faults"]
    undisturbed = [each for each in played if each.end_reason == "answer" and all(made.ok for made in each.calls)]
    assert {episode.reward for episode in undisturbed} == {1.0}
    assert all(bool(episode.fault) == (episode.reward is None) for episode in played)
    assert (set(met) == {"", *FAULTS} and rewards[1.0] > 0.8 * episodes) if episodes > 100 else len(met) > 3
