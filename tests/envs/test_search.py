"""The search environment as its recipe sets it up: scripted episodes against the real server."""

import asyncio
import itertools
import json
import os
import subprocess
import sys

import pytest
from running import episodes, metrics, train

from mtgrpo_jax import Episode, Task, ToolCall, Turn, UserError
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.learn.advantages import ESTIMATORS
from mtgrpo_jax.rollout.environment import load_environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.system.user_code import bundled, load_file
from mtgrpo_jax.tools import ToolPool

ALGO = load_config(find_config("search")).algo
CORPUS = ["Gold has the symbol Au.", "Australia mines much ore.", "Silver has the symbol Ag.", "Tin is soft."]
TASK = Task("gold", [{"role": "user", "content": "The symbol of gold?"}], ["Au", "aurum"])
CALLS = {
    "hit": {"query": "gold symbol"},
    "hit again": {"query": "Gold, symbol?"},
    "miss": {"query": "tin"},
    "part of a word": {"query": "ore"},
    "guess": {"query": "aurum"},
    "bad": {"words": "aurum"},
    **{f"miss {n}": {"query": f"tin {n}"} for n in range(5)},
}


def recipe(*options):
    return load_config(find_config("search"), [f"--config.env.options={options!r}"])


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "an index"
    load_file(bundled("envs") / "search" / "search_index.py").build(CORPUS, folder)
    return folder


@pytest.fixture(scope="module")
def calls(index):
    """What the server says to each of CALLS. The index is named relative to the current folder, not the server's."""

    async def ask(servers):
        async with ToolPool(ToolsConfig(servers=servers)) as pool, pool.session() as tools:
            assert [tool.name for tool in pool.tools if tool.read_only] == ["search"]
            return {name: await tools.call("search", arguments) for name, arguments in CALLS.items()}

    results = asyncio.run(ask(load_environment(recipe(f"index={os.path.relpath(index)}", "results=2").env).servers))
    return {name: ToolCall("search", CALLS[name], result.text, result.ok) for name, result in results.items()}


@pytest.fixture(scope="module")
def play(index, calls):
    """`play("hit", "miss+bad", reply="Au")` is a scored episode. With no reply, it runs out of turns."""
    config = recipe(f"index={index}").env
    scorer = Scorer(config, load_environment(config))

    def scored(*searches, reply=None):
        turns = [Turn(0, 1, calls=[calls[name] for name in search.split("+")]) for search in searches]
        turns += [] if reply is None else [Turn(0, 1, reply, content=reply)]
        episode = Episode(TASK, turns=turns, end_reason="max_turns" if reply is None else "answer")
        asyncio.run(scorer.score(episode))
        return episode

    return scored


def test_the_server_gives_the_best_passages_and_no_word_of_the_query(calls):
    assert calls["hit"].result == "Gold has the symbol Au.\nSilver has the symbol Ag."
    assert calls["miss"].result == "Tin is soft."
    assert (calls["guess"].result, calls["guess"].ok, calls["bad"].ok) == ("[]", True, False)


def test_the_server_loads_no_jax():
    code = "import server, sys; print([name for name in ('bm25s', 'jax', 'jaxlib') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=bundled("envs") / "search") == b"['bm25s']\n"


@pytest.mark.parametrize(
    ("searches", "turn_rewards"),
    [
        (["hit"], [0.7, 0]),
        (["miss"], [0.2, 0]),
        (["hit+bad"], [0.6, 0]),
        (["part of a word"], [0.2, 0]),
        (["guess"], [0.2, 0]),
        (["bad"], [0, 0]),
        (["hit", "hit", "hit"], [0.7, 0, 0, 0]),
        (["miss", "hit"], [0.2, 0, 0]),
    ],
)
def test_turn_rewards_are_paid_once_and_for_whole_words_of_the_corpus(play, searches, turn_rewards):
    assert [turn.reward for turn in play(*searches, reply="Au").turns] == pytest.approx(turn_rewards)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [("Au", 1.4), ("The aurum.", 1.4), ("It is Au.", 0.4), ("Australia", 0.4), ("Au</tool_call>", 0), ("", 0)],
)
def test_outcome_rewards(play, reply, reward):
    episode = play("hit", reply=reply)
    assert (episode.reward, episode.success) == (pytest.approx(reward), reward == 1.4)


def test_stalling_repeating_and_listing_pay_less_than_solving(play):
    others = {
        "searches until the turns run out": (play("hit", "miss 1", "miss 2", "miss 3"), 0.7),
        "repeats until the turns run out": (play("hit", "hit", "hit", "hit"), 0.7),
        "puts the good search off": (play("miss", "hit", reply="Au"), 1.6),
        "repeats, then solves": (play("hit", "hit again", reply="Au"), 2.0),
        "repeats in one turn": (play("hit+hit", reply="Au"), 2.0),
        "lists a few": (play("hit", reply="Ag, Au, Sn"), 1.1),
        "lists many": (play("hit", reply="H He Li Be B C N O F Ne Ag Au Sn"), 1.0),
        "gives up": (play(reply="I don't know."), 0.4),
    }
    solved = play("hit", reply="Au")
    assert solved.total_reward == pytest.approx(2.1)
    for name, (episode, total) in others.items():
        assert episode.total_reward == pytest.approx(total), name
        for estimator in ("grpo", "turn"):
            better, worse = first_turns([solved, episode], estimator)
            assert better > 0 > worse, (name, estimator)


@pytest.mark.parametrize("name", ["search", "qwen2_5_7b_search"])
def test_a_list_of_guesses_pays_no_more_than_one_wrong_answer(index, name):
    env = load_config(find_config(name), [f"--config.env.options=index={index}"]).env
    scorer = Scorer(env, load_environment(env))
    listed, wrong = (Episode(TASK, turns=[Turn(0, 0, content=reply)]) for reply in ("Ag, Au or Sn", "Ag"))
    for episode in listed, wrong:
        asyncio.run(scorer.score(episode))
    assert listed.reward <= wrong.reward


def first_turns(group, estimator):
    return [turns[0] for turns in ESTIMATORS[estimator](group, ALGO)]


@pytest.mark.parametrize("estimator", ["grpo", "turn"])
@pytest.mark.parametrize("searches", [["hit"], ["miss"], ["miss 1", "miss 2", "hit"]])
def test_searching_beats_answering_at_once_when_all_are_wrong(play, estimator, searches):
    searcher, guesser = play(*searches, reply="Ag"), play(reply="Ag")
    for searchers in range(1, 8):
        advantages = first_turns([searcher] * searchers + [guesser] * (8 - searchers), estimator)
        assert advantages[0] > 0 > advantages[-1]


@pytest.mark.parametrize("estimator", ["grpo", "outcome", "turn"])
def test_right_after_one_search_beats_wrong_after_five_in_any_company(play, estimator):
    right = play("hit", reply="Au")
    wrong = [play(*("hit" if n == lucky else f"miss {n}" for n in range(5)), reply="Ag") for lucky in range(6)]
    company = [right, wrong[0], wrong[5], play(reply="Ag"), play("miss", reply="Au")]
    for late, others in itertools.product(wrong, itertools.combinations_with_replacement(company, 4)):
        of_right, of_wrong, *_ = ESTIMATORS[estimator]([right, late, *others], ALGO)
        assert of_right[0] > of_wrong[0] and of_right[1] > max(0, *of_wrong[1:])


def test_examples_answer_only_what_their_search_found(index, calls, tmp_path):
    rows = [{"question": "gold symbol", "answers": ["aurum", "Au"]}, {"question": "lead symbol", "answers": ["Pb"]}]
    options = f"index={index}", "results=2", f"examples={write(tmp_path / 'questions.jsonl', rows)}"
    (conversation,) = load_environment(recipe(*options).env).demonstrations()
    _, search, result, reply = conversation.messages
    assert search["tool_calls"][0]["function"] == {"name": "search", "arguments": CALLS["hit"]}
    assert (result["content"], reply["content"]) == (calls["hit"].result, "Au")


def test_a_missing_index_names_the_command_that_makes_one(tmp_path):
    with pytest.raises(UserError, match=r"holds no index\. Run mtgrpo index"):
        load_environment(recipe(f"index={tmp_path}").env)
    assert not load_environment(recipe("index=").env).servers


@pytest.mark.slow
def test_the_recipe_trains_a_tiny_model(index, tmp_path):
    rows = [{"question": "gold", "answer": "Au"}, {"question": "silver", "answer": "Ag"}]
    tasks = write(tmp_path / "tasks.jsonl", rows)
    settings = {
        "model.name": "random:qwen3",
        "model.lora_rank": 0,
        "model.recompute": False,
        "data.train": tasks,
        "eval.enabled": False,
        "env.options": f"index={index},examples={tasks}",
        "env.system_prompt": "Go.",  # each byte is a token
        "algo.kl_coef": 0,
        "rollout.engine": "jax",
        "rollout.max_turns": 2,
        "rollout.group_size": 4,
        "rollout.max_turn_tokens": 64,
        "rollout.max_episode_tokens": 512,
        "sft.steps": 60,
        "sft.batch_size": 2,
        "sft.learning_rate": 1e-2,
        "train.steps": 2,
        "train.groups_per_step": 2,
    }
    train(tmp_path / "run", settings, "search")

    steps, played = metrics(tmp_path / "run"), episodes(tmp_path / "run")
    assert len(steps) == 2 and any(step["grad_norm"] > 0 for step in steps)
    found = [episode for episode in played if episode["turn_rewards"][0] == pytest.approx(0.7)]
    assert found and all(episode["messages"][3]["content"] in CORPUS for episode in found)
    assert any(any(episode["advantages"]) for episode in found)
