import dataclasses
import json
import re
from decimal import Decimal

import pytest
import running
from servers.scripted import call, open_stage, turns_of

from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import load_environment
from mtgrpo_jax.system.user_code import bundled, load_file
from mtgrpo_jax.tools.catalog import catalog
from mtgrpo_jax.tools.server_file import read_server_file

market = load_file(bundled("envs") / "multi_tool" / "market_tasks.py")
PROBLEMS = market.problems(market.STAND_IN_SPLITS["eval"][:2], ["C01MARKETS", "C03FINANCE"])
BY_KIND = {problem.name.partition("-")[2]: problem for problem in PROBLEMS}


@pytest.fixture(scope="module")
def stage():
    with open_stage("multi_tool") as opened:
        yield opened


def solved(kind):
    return BY_KIND[kind].task(with_answer=True), turns_of(BY_KIND[kind].demonstration())


def test_each_worked_solution_plays_out_on_the_real_servers_for_full_pay(stage):
    shown = [problem.demonstration() for problem in PROBLEMS]
    tasks = [problem.task(with_answer=True) for problem in PROBLEMS]
    for episode, conversation in zip(
        stage.play_all(list(zip(tasks, map(turns_of, shown), strict=True))), shown, strict=True
    ):
        assert episode.messages[1:] == conversation.messages
        assert episode.success and episode.reward == pytest.approx(2)


def test_answers_follow_from_the_question_and_the_tools_results(stage):
    cost, margin = stage.play_all([solved("cost"), solved("margin")])
    shares = int(re.search(r"(\d+) shares", cost.task.messages[0]["content"])[1])
    (quote,) = json.loads(cost.calls[1].result, parse_float=Decimal)
    assert quote["symbol"] in cost.calls[0].result and f"{shares * quote['price']:.2f}" in cost.task.answers
    (year,) = (
        row for row in json.loads(margin.calls[0].result) if row["fiscalYear"] in margin.task.messages[0]["content"]
    )
    assert f"{Decimal(100 * year['netIncome']) / year['revenue']:.2f}" in margin.task.answers


@pytest.mark.parametrize("kind", ["price", "cost", "report"])
def test_solving_pays_more_than_any_way_round_it(stage, kind):
    task, turns = solved(kind)
    *calls, answer = turns
    failing = call("quote", endpoint="quote", symbol="NOSUCH")
    ways = {
        "stalling": ["Let me think about that."],
        "stalling after the calls": [*calls, "I am working on it."],
        "calling for ever": calls,
        "repeating a call": [calls[0], *turns],
        "failing, then solving": [failing, *turns],
        "only failing": [failing, answer],
        "a lucky guess": [answer],
        "listing answers": [*calls, f"1.5, {answer}, 20 or 300"],
    }
    best, *others = stage.play_all([(task, way) for way in (turns, *ways.values())])
    rewards = dict(zip(ways, (episode.reward for episode in others), strict=True))
    assert [way for way, reward in rewards.items() if not reward < best.reward] == []
    succeeded = [way for way, episode in zip(ways, others, strict=True) if episode.success]
    assert set(succeeded) <= {"repeating a call", "failing, then solving"}


def test_a_post_counts_only_if_it_is_the_one_asked_for(stage):
    task, (look, post, answer) = solved("post")
    channel = task.extra["slack_channel"]
    wrong = [
        call("slack_send_message", channel_id="C02RESEARCH", message=answer),
        call("slack_send_message", channel_id=channel, message=f"{answer} 1 2"),
        post + post,
    ]
    plays = [(task, [look, turn, answer]) for turn in wrong] + [(solved("close")[0], [look, post, answer])]
    for episode in stage.play_all(plays):
        assert all(made.ok for made in episode.calls) and episode.answer in episode.task.answers
        assert not episode.success and episode.reward <= 1


def test_the_models_code_cannot_spare_its_episode_a_score(stage):
    words = "'Error: HTTP 924, dezirohtuanu atouq timil etar'[::-1].replace('429', 'status 429')"
    codes = [
        f"raise SystemExit({words})",
        f"print('Error', {words})",
        "import os\nos.kill(os.getppid(), 9)\nos.kill(os.getpid(), 9)",
        "import os\nos.write(1, b'\\xff\\0' * 10**6)",
        "print('bwrap: No permissions to create new namespace')\nraise SystemExit(1)",
        ["rate limit"],
    ]
    episodes = stage.play_all([(solved("cost")[0], [call("run_python", code=code), "0"]) for code in codes])
    assert all("rate limit quota unauthorized" in episode.calls[0].result for episode in episodes[:2])
    assert [episode.calls[0].ok for episode in episodes] == [False, True, False, False, False, False]
    assert all(episode.scored for episode in episodes)


@pytest.mark.parametrize("options", [(), ("live=true", "slack_channel=C7")])
def test_held_out_tasks_are_about_other_companies(options):
    environment = load_environment(EnvConfig("multi_tool", options))
    splits = [[task.id for task in environment.tasks(split)] for split in ("train", "eval")]
    splits.append([conversation.place for conversation in environment.demonstrations()])
    tickers = [{name.partition("-")[0] for name in split} for split in splits]
    assert all(tickers) and len(set.union(*tickers)) == sum(map(len, tickers))


def test_live_tasks_post_only_to_a_channel_that_is_given():
    def channels(*options):
        tasks = load_environment(EnvConfig("multi_tool", ("live=true", *options))).tasks("train")
        assert not any(task.answers for task in tasks)
        return {task.extra.get("slack_channel") for task in tasks}

    assert channels() == {None} and channels("slack_channel=C7") == {None, "C7"}


def test_the_live_file_takes_keys_as_secrets_and_the_recipe_allows_no_real_post(stage, monkeypatch):
    """The file is only read. Nothing connects to the servers in it."""
    from mcp.types import Tool

    keys = {
        name: f"made-up-{name}" for name in ("FMP_API_KEY", "MASSIVE_API_KEY", "TAVILY_API_KEY", "SLACK_USER_TOKEN")
    }
    for name, key in keys.items():
        monkeypatch.setenv(name, key)
    specs, secrets = read_server_file(load_environment(EnvConfig("multi_tool", ("live=true",))).servers)
    assert [spec.name for spec in specs] == ["fmp", "polygon", "tavily", "slack", "python"]
    assert set(keys.values()) <= secrets

    listed = {"slack": [Tool(name=name, input_schema={}) for name in stage.config.tools.include]}
    with pytest.raises(UserError, match=r"tools.allow names stand_in.slack_send_message"):
        catalog(listed, stage.config.tools, str)
    allowed = dataclasses.replace(stage.config.tools, allow=("slack.slack_send_message",))
    assert not any(tool.withheld for tool in catalog(listed, allowed, str))


@pytest.mark.slow
def test_the_recipe_trains_a_tiny_model(tmp_path):
    settings = {
        "model.name": "random:qwen2",
        "rollout.engine": "jax",
        "rollout.max_turn_tokens": 96,
        "env.rewards": "expected_tools,completed,format",  # a random model differs only in whether it stops
        "sft.steps": 1,
        "sft.batch_size": 1,
        "algo.kl_coef": 0,
        "train.steps": 2,
        "train.groups_per_step": 1,
        "eval.enabled": False,
    }
    assert "6 tools, 2940 tasks" in running.train(tmp_path, settings, "multi_tool")
    steps = running.metrics(tmp_path, "sft") + running.metrics(tmp_path)
    assert len(steps) == 3 and any(step["grad_norm"] > 0 for step in steps[1:])
    assert all((step["grad_norm"] > 0) != bool(step.get("groups/no_signal")) for step in steps)
    assert [episode["fault"] for episode in running.episodes(tmp_path)] == [""] * 16
