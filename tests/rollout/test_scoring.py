import asyncio
import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from episode_bench import Bench, Script
from servers.scripted import call

from mtgrpo_jax.config import EnvConfig, ToolsConfig
from mtgrpo_jax.episode import Episode, Task, Turn
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.monitor.metrics import episode_metrics
from mtgrpo_jax.rollout import environment as environment_module
from mtgrpo_jax.rollout.environment import Environment, load_environment
from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.tools import ToolPool

REWARDS = """\
import asyncio, functools, sys, time
import numpy as np

def length(episode): return np.float32(len(episode.answer))
async def judged(episode): return np.bool_(True)
def words(episode, turn): return len(turn.content.split())
def raises(episode):
    return episode.task.extra["level"]
def nan(episode): return float("nan")
def text(episode): return "1.0"
def nothing(episode): pass
def exits(episode): sys.exit(3)
def stops(episode): return next(iter([]))
async def times_out(episode): raise TimeoutError("of its own")
def blocks(episode):
    time.sleep(600 * (episode.task.id == "slow"))
    return 1
async def sleeps(episode):
    await asyncio.sleep(600 * (episode.task.id == "slow"))
    return 1
class Judge:
    async def __call__(self, episode, value=2): return value
judge, bound, number = Judge(), functools.partial(Judge(), value=3), 4
def cancels(episode): raise asyncio.CancelledError
async def awaits_cancelled(episode):
    (request := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await request
class Panic(BaseException): pass
def panics(episode): raise Panic("in Rust")
"""
ENVIRONMENT = """\
from mtgrpo_jax.rollout.environment import Environment

class Shop(Environment):
    system_prompt, servers = "Sell.", "servers.json"

    def __init__(self, city: str, size: int | None = None, rate=0.5, strict: "bool" = False):
        self.options = (city, size, rate, strict)
        self.share = 1 / rate

    def rewards(self):
        return {"share": lambda episode: self.share}
"""


@pytest.fixture(autouse=True)
def user_files(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "envs/shop").mkdir(parents=True)
    (tmp_path / "envs/shop/environment.py").write_text(ENVIRONMENT)
    monkeypatch.setattr(environment_module, "bundled", lambda folder: tmp_path / folder)
    monkeypatch.chdir(tmp_path)


def episode_of(task_id="t7"):
    turns = [Turn(0, 0, content=content) for content in ("one two", "three", "Paris")]
    return Episode(Task(task_id, [], ["paris"]), turns=turns)


def scored(**settings):
    config, episode = EnvConfig(**settings), episode_of()
    asyncio.run(Scorer(config, load_environment(config)).score(episode))
    return episode


def test_rewards_are_stored_by_name_and_summed_by_weight():
    episode = scored(
        rewards=("exact_match", "mine.py:length", "mine.py:judged", "mine.py:judge", "mine.py:bound"),
        reward_weights=(2, -0.1, 1, 0, 1),
        turn_rewards=("mine.py:words",),
        turn_reward_weights=(0.25,),
    )
    assert episode.rewards == {"exact_match": 1, "length": 5, "judged": 1, "judge": 2, "bound": 3}
    assert {type(value) for value in episode.rewards.values()} == {float}
    assert (episode.reward, episode.success) == (5.5, True)
    assert [turn.rewards for turn in episode.turns] == [{"words": 2}, {"words": 1}, {}]
    assert [turn.reward for turn in episode.turns] == [0.5, 0.25, 0]


def test_rewards_with_one_name_stay_apart():
    Path("other.py").write_text("def length(episode): return 9")
    assert scored(rewards=("mine.py:length", "other.py:length")).rewards == {"mine.py:length": 5, "other.py:length": 9}


@pytest.mark.parametrize("rewards", [("exact_match",), ("exact_match", "numeric")])
def test_success_may_name_a_reward(rewards):
    assert not scored(rewards=rewards, success="numeric").success


def test_success_may_name_a_reward_as_the_metrics_do():
    Path("other.py").write_text("def never(episode): return 0")
    assert scored(rewards=("exact_match", "other.py:never")).success
    assert not scored(rewards=("exact_match", "other.py:never"), success="never").success


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("raises", 8, "KeyError: 'level'"),
        ("nan", 9, "it returned nan"),
        ("text", 10, "it returned '1.0'"),
        ("nothing", 11, "it returned None"),
        ("exits", 12, "SystemExit"),
        ("stops", 13, "StopIteration"),
        ("times_out", 14, "TimeoutError: of its own"),
        ("cancels", 24, "CancelledError"),
        ("awaits_cancelled", 27, "CancelledError"),
        ("panics", 29, "Panic: in Rust"),
    ],
)
def test_a_broken_reward_is_named_with_its_line_and_task(name, line, cause):
    with pytest.raises(UserError, match=f"^The reward {name} failed on task t7: .*mine.py:{line}: {cause}"):
        scored(rewards=(f"mine.py:{name}",))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": ("exact_mach",)}, "env.rewards: exact_mach is neither .* Did you mean exact_match"),
        ({"rewards": ("absent.py:f",)}, "env.rewards: absent.py does not exist"),
        ({"success": "mine.py:lenght"}, "env.success: mine.py has no lenght. Did you mean length"),
        ({"rewards": ("mine.py:number",)}, "is not a function"),
        ({"rewards": ("mine.py:words",)}, r"must take \(episode\), but takes \(episode, turn\)"),
        ({"turn_rewards": ("format",)}, r"env.turn_rewards: format must take \(episode, turn\)"),
        ({"rewards": ("format", "format")}, "names format twice"),
        ({"group_rewards": ("mine.py:length",)}, r"must take \(episodes\), but takes \(episode\)"),
        ({"group_rewards": ("exact_match",)}, "env.rewards and env.group_rewards both name exact_match"),
        ({"group_rewards": ("jugde",)}, "nor one of judge. Did you mean judge"),
        ({"rewards": ("judge",)}, "name it in env.group_rewards"),
        ({"name": "shopp"}, "Did you mean shop"),
        ({"name": "mine.py:Judge"}, "not a subclass of Environment"),
        ({"name": "shop"}, "missing a required argument: 'city'"),
        ({"name": "shop", "options": ("city",)}, "not name=value.* a value with a comma"),
        ({"name": "shop", "options": ("town=a",)}, "no option town. Its options are city, size"),
        ({"name": "shop", "options": ("size=big",)}, "size must be a whole number, not 'big'"),
        ({"name": "shop", "options": ("strict=maybe",)}, "strict must be true or false"),
        ({"name": "shop", "options": ("city=a", "rate=0")}, "environment.py:8: ZeroDivisionError"),
        ({"options": ("a=1",)}, "It takes none"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_episode(settings, message):
    config = EnvConfig(**settings)
    with pytest.raises(UserError, match=message):
        Scorer(config, load_environment(config))


@pytest.mark.parametrize("name", ["shop", "envs/shop/environment.py:Shop"])
def test_an_environment_gets_typed_options_and_brings_servers_and_rewards(name, tmp_path):
    options = ("city=007=b", "size=3", "rate=0.25", "strict=False")
    shop = load_environment(EnvConfig(name, options))
    assert shop.options == ("007=b", 3, 0.25, False)
    assert (shop.system_prompt, shop.servers) == ("Sell.", str(tmp_path.resolve() / "envs/shop/servers.json"))
    assert load_environment(EnvConfig(name, options, system_prompt="Buy.")).system_prompt == "Buy."
    assert scored(name=name, options=options, rewards=("share",)).rewards == {"share": 4}


@pytest.mark.parametrize(
    ("settings", "good", "bad", "why"),
    [
        ({"rewards": ("contains",)}, {"answers": ["x"]}, {"answers": [" "]}, "contains needs an answer"),
        ({"rewards": ("numeric",)}, {"answers": ["x", "0"]}, {"answers": ["2 cats"]}, "answer is '2 cats'"),
        ({"rewards": ("format",), "success": "numeric"}, {"answers": ["1"]}, {}, "numeric needs an answer"),
        ({"rewards": ("expected_tools",)}, {"extra": {"expected_tools": ["a"]}}, {}, "list of tool names"),
    ],
)
def test_tasks_that_a_built_in_cannot_score_are_named(settings, good, bad, why):
    scorer = Scorer(EnvConfig(**settings), Environment())
    assert scorer.check(Task("t", [], **good)) is None
    assert why in scorer.check(Task("t", [], **bad))


@pytest.mark.parametrize("name", ["blocks", "sleeps"])
def test_stuck_rewards_meet_their_deadline_and_stall_no_other_episode(name):
    scorer = Scorer(EnvConfig(rewards=(f"mine.py:{name}",), reward_timeout=0.7), Environment())

    async def main():
        stuck = [asyncio.create_task(scorer.score(episode_of("slow"))) for _ in range(40)]  # more than any executor has
        await asyncio.sleep(0.05)
        await scorer.score(quick := episode_of())
        assert quick.reward == 1 and not any(task.done() for task in stuck)
        return await asyncio.gather(*stuck, return_exceptions=True)

    for fault in asyncio.run(main()):
        assert isinstance(fault, EpisodeError) and "env.reward_timeout=0.7" in str(fault)


def test_a_stuck_reward_does_not_hold_up_exit_and_no_jax_is_loaded():
    program = """
import asyncio, sys, time
from mtgrpo_jax.rollout import episodes, user_calls
async def main():
    asyncio.create_task(user_calls.call(time.sleep, 600, what=""))
    await asyncio.sleep(0.05)
asyncio.run(main())
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True, timeout=120)


@pytest.mark.parametrize("line", ["import asyncio; raise asyncio.CancelledError", "exit('no key')"])
def test_a_file_that_aborts_its_import_is_named(line):
    Path("aborts.py").write_text(line)
    with pytest.raises(UserError, match=r"aborts.py:1: (CancelledError|SystemExit: no key)$"):
        scored(rewards=("aborts.py:reward",))


class Ruled(Environment):
    def success(self, episode):
        return episode.answer == "Paris"


PAYING = {
    "full": lambda episode: 1,
    "tenth": lambda episode: 0.1,
    "marks": lambda episodes: [1] * len(episodes),
    "half_said": lambda episode: episode.answer == "Paris" or None,
}


@pytest.mark.parametrize(
    ("settings", "environment", "answers", "successes"),
    [
        ({"rewards": ("full", "tenth")}, Environment, [], [None, None]),
        ({"rewards": ("format",)}, Environment, [], [None, None]),
        ({"rewards": (), "group_rewards": ("marks",)}, Environment, [], [None, None]),
        ({"rewards": ("full",), "reward_weights": (-1.0,)}, Environment, [], [None, None]),
        ({"rewards": ("tenth",), "reward_weights": (10.0,)}, Environment, ["rome"], [False, False]),
        ({"rewards": ("full",), "reward_weights": (0.5,)}, Environment, ["rome"], [True, True]),
        ({"rewards": ("full", "tenth"), "reward_weights": (1.0, 0.0)}, Environment, [], [True, True]),
        ({"rewards": ("full", "tenth")}, Environment, ["rome"], [False, True]),
        ({"rewards": ("full", "tenth"), "success": "half_said"}, Environment, [], [True, False]),
        ({"rewards": ("full",)}, Ruled, ["rome"], [True, False]),
        ({"rewards": ("full",), "success": "exact_match"}, Ruled, ["rome"], [False, True]),
    ],
)
def test_success_goes_by_the_setting_the_environment_a_sole_reward_or_the_answers(
    settings, environment, answers, successes
):
    task = Task("t", [], answers)
    group = play(settings, task=task, environment=environment(), **PAYING)
    assert [episode.success for episode in group] == successes
    assert ("success_rate" in episode_metrics(group)) == (None not in successes)
    scorer = Scorer(EnvConfig(**settings), environment(), PAYING)
    assert scorer.has_success_rule(task) == (None not in successes)


def test_what_needs_success_is_refused_without_a_rule():
    scorer = Scorer(EnvConfig(rewards=("full", "tenth")), Environment(), PAYING)
    scorer.require_success([Task("open", []), Task("closed", [], ["rome"])], "data.retire_after")
    with pytest.raises(UserError, match=r"data.retire_after goes by success.* --config.env.success=NAME"):
        scorer.require_success([Task("open", [])], "data.retire_after")


def play(env, answers=("Paris", "Rome"), task=None, environment=None, mixed=False, **functions):
    """A group with these final replies, scored as in a run. `functions` are rewards that `env` may name."""
    scorer = Scorer(EnvConfig(**env), environment or Environment(), functions, mixed=mixed)
    task = task or Task("t7", [], ["paris"])
    assert scorer.check(task) is None
    group = [Episode(task, turns=[Turn(0, 0, content="Hm."), Turn(0, 0, content=answer)]) for answer in answers]

    async def main():
        for episode in group:
            await scorer.score(episode)
        await scorer.score_group(group)

    asyncio.run(main())
    return group


def paid(group):
    return [(episode.rewards, episode.reward, episode.success) for episode in group]


def test_a_reward_that_gives_none_is_left_out_with_one_notice_each(caplog):
    env = {
        "rewards": ("no_outcome", "exact_match"),
        "reward_weights": (5, 2),
        "turn_rewards": ("no_turn", "mine.py:words"),
        "turn_reward_weights": (5, 3),
        "group_rewards": ("no_group", "second"),
        "group_reward_weights": (5, 4),
    }
    nothing = dict.fromkeys(("no_outcome", "no_turn", "no_group"), lambda *_: None)
    group = play(env, second=lambda episodes: [None, 1], **nothing)
    assert paid(group) == [({"exact_match": 1}, 2, True), ({"exact_match": 0, "second": 1}, 4, False)]
    assert [(turn.rewards, turn.reward) for turn in group[0].turns] == [({"words": 1}, 3), ({}, 0)]
    assert [said.split()[2] for said in caplog.messages] == ["no_turn", "no_outcome", "no_group", "second"]


@pytest.mark.parametrize(
    "env",
    [
        {"rewards": ("none",), "turn_rewards": ("none",)},
        {"rewards": (), "turn_rewards": ("none",)},
        {"rewards": ("exact_match",), "group_rewards": ("none",)},
    ],
)
def test_an_episode_to_which_no_reward_applies_stops_the_run(env):
    with pytest.raises(UserError, match=r"reward none failed on task t: .*returned None, and no other reward applies"):
        play(env, task=Task("t", []), none=lambda *_: None)


@pytest.mark.parametrize("other", ["turn_rewards", "group_rewards"])
def test_one_reward_of_any_kind_is_enough(other):
    functions = {"turn_rewards": lambda episode, turn: 0, "group_rewards": lambda episodes: [0, 0]}
    group = play({"rewards": ("mine.py:nothing",), other: (other,)}, **functions)
    assert [episode.reward for episode in group] == [0, 0]


def test_an_early_answer_does_not_stop_a_run_whose_task_has_only_turn_rewards():
    scorer = Scorer(EnvConfig(rewards=("mine.py:nothing",), turn_rewards=("mine.py:words",)), Environment())
    asyncio.run(scorer.score(episode := Episode(Task("t", []), turns=[Turn(0, 0, content="Done.")])))
    assert episode.reward == 0


def test_without_any_reward_episodes_get_zero_and_success_follows_the_answers():
    assert paid(play({"rewards": ()})) == [({}, 0.0, True), ({}, 0.0, False)]


class Undecided(Environment):
    def success(self, episode):
        return True if episode.answer == "Rome" else None


def test_a_rule_of_success_that_gives_none_hands_over_to_the_next():
    answers, rule = ("Paris", "Rome", "Oslo", "Bern"), lambda episode: 1 if episode.answer == "Oslo" else None
    for rewards in (("format",), ("format", "rule")):
        group = play({"rewards": rewards, "success": "rule"}, answers, environment=Undecided(), rule=rule)
        assert [episode.success for episode in group] == [True, True, True, False]


def test_in_a_mix_each_built_in_scores_the_tasks_that_have_its_column(caplog):
    env = {"rewards": ("exact_match", "expected_tools"), "success": "numeric"}
    words, tools = Task("w", [], ["paris"], source="words"), Task("t", [], [], {"expected_tools": ["a"]}, "tools")
    assert paid(play(env, task=words, mixed=True)) == [({"exact_match": 1}, 1, True), ({"exact_match": 0}, 0, False)]
    assert paid(play(env, ["Done."], tools, mixed=True)) == [({"expected_tools": 0}, 0, None)]

    caplog.clear()
    scorer = Scorer(EnvConfig(rewards=env["rewards"]), Environment(), mixed=True)
    for task in (tools, tools, dataclasses.replace(tools, source="misnamed")):
        assert scorer.check(task) is None
    assert [said.partition(", and")[0] for said in caplog.messages] == [
        f"The reward exact_match is left out for task t of {source}" for source in ("tools", "misnamed")
    ]
    assert "data.answer_column" in caplog.text
    assert "exact_match needs an answer" in scorer.check(Task("neither", []))


def test_a_single_source_that_lacks_its_answers_is_refused_beside_other_rewards():
    scorer = Scorer(EnvConfig(rewards=("exact_match", "mine.py:length")), Environment())
    assert "exact_match needs an answer" in scorer.check(Task("t", []))


def test_group_rewards_are_weighted_and_added_after_the_outcome_and_may_decide_success():
    def behind(episodes):
        return np.array([max(each.reward for each in episodes) - episode.reward for episode in episodes])

    async def shortest(episodes):
        return tuple(len(episode.answer) == min(len(each.answer) for each in episodes) for episode in episodes)

    env = {"group_rewards": ("shortest", "behind"), "group_reward_weights": (0.25, -1), "success": "shortest"}
    group = play(env, behind=behind, shortest=shortest)
    assert paid(group) == [
        ({"exact_match": 1, "shortest": 0, "behind": 0}, 1, False),
        ({"exact_match": 0, "shortest": 1, "behind": 1}, -0.75, True),
    ]
    assert {type(value) for value in group[0].rewards.values()} == {float}


def test_the_environments_rule_of_success_sees_the_group_rewards():
    class Picky(Environment):
        def success(self, episode):
            return episode.rewards["rank"] > 1

    group = play({"group_rewards": ("rank",)}, environment=Picky(), rank=lambda episodes: [1, 2])
    assert [episode.success for episode in group] == [False, True]


def test_a_group_reward_and_an_outcome_reward_with_one_name_stay_apart():
    Path("other.py").write_text("def length(episodes): return [9] * len(episodes)")
    env = {"rewards": ("mine.py:length",), "group_rewards": ("other.py:length",), "success": "other.py:length"}
    assert paid(play(env, ["Rome"])) == [({"mine.py:length": 4, "other.py:length": 9}, 13, True)]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda episodes: [1], "it returned 1 values for 2 episodes"),
        (lambda episodes: [1, float("nan")], "it returned nan, which is not a finite number"),
        (lambda episodes: [1, "2"], "it returned '2', which is not a finite number"),
        (lambda episodes: 0.5, "it returned 0.5, which is not a list"),
        (lambda episodes: {0: 1, 1: 0}, "it returned {0: 1, 1: 0}, which is not a list"),
        (lambda episodes: episodes.reverse() or [0, 1], "it changed the list of episodes"),
        (lambda episodes: episodes[2], "IndexError"),
    ],
)
def test_a_broken_group_reward_is_named_with_its_line_and_task(function, cause):
    with pytest.raises(UserError) as error:
        play({"group_rewards": ("rank",)}, rank=function)
    assert f"The reward rank failed on task t7: {__file__}:{function.__code__.co_firstlineno}: {cause}" in str(
        error.value
    )


def test_a_stuck_group_reward_is_an_error():
    async def rank(episodes):
        await asyncio.sleep(600)

    with pytest.raises(EpisodeError, match=r"rank ran past env.reward_timeout=0.01 s"):
        play({"group_rewards": ("rank",), "reward_timeout": 0.01}, rank=rank)


class Game(Environment):
    async def should_end(self, episode):
        return episode.answer == "I resign." or any(made.result == "mate" for made in episode.calls)


def move(to: str) -> str:
    """Makes a move."""
    if to == "nowhere":
        raise ValueError("There is no such square.")
    return to


def test_a_last_turn_gets_turn_rewards_if_it_ended_the_episode_or_had_its_calls_run():
    env = EnvConfig(rewards=("format",), turn_rewards=("mine.py:one",))
    Path("mine.py").write_text("def one(episode, turn): return 1")
    mate, check, wrong = (call("move", to=to) for to in ("mate", "check", "nowhere"))
    with asyncio.Runner() as loop:
        bench = Bench(loop, loop.run(ToolPool(ToolsConfig(), given=[move]).__aenter__()))

        def ending(environment, last):
            episode = bench.run(Script(check, last), environment, env, max_turns=2)
            return episode.end_reason, [turn.reward for turn in episode.turns], episode.reward

        try:
            assert ending(Game(), mate) == ending(Game(), "I resign.") == ("done", [1, 1], 1)
            assert ending(Game(), check) == ending(Game(), wrong) == ("max_turns", [1, 1], 0)
            assert ending(Game(), "A draw?") == ("answer", [1, 0], 1)
            assert ending(Environment(), mate) == ("max_turns", [1, 0], 0)
        finally:
            loop.run(bench.pool.__aexit__())
