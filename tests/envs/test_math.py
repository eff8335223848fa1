"""The math environment's rewards, as its recipe weighs them, and its SFT examples."""

import asyncio
import json
import random
import sys

import pytest
from running import episodes, metrics, train

from mtgrpo_jax import Episode, Task, Turn, UserError
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.rollout.environment import load_environment
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.system.user_code import bundled, load_file
from mtgrpo_jax.tools import ToolFault


def recipe(*options):
    config = load_config(find_config("math"), [f"--config.env.options={options!r}"])
    environment = load_environment(config.env)
    return environment, Scorer(config.env, environment)


def reply(answer):
    return f"Twelve hundreds.<end_working_out><SOLUTION>{answer}</SOLUTION>"


def scored(text, truth="1200", scorer=None):
    turn = Turn(0, 1, text, content="<start_working_out>" + text)
    episode = Episode(Task("sum", [{"role": "user", "content": "?"}], [truth]), turns=[turn])
    asyncio.run((scorer or recipe()[1]).score(episode))
    return episode


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("text", "parts", "total"),
    [
        (reply("1200"), [3, 1.5, 5, 3.5, 1], 13),
        (reply("1200") + "\n", [3, 1.5, 5, 3.5, 1], 13),
        (reply(" 1200 "), [3, 1.5, 3.5, 3.5, 1], 11.5),
        (reply("1250"), [3, 1.5, 2, -1.5, 1], 5),
        (reply("7"), [3, 1.5, -2.5, -1.5, 1], 0.5),
        (reply("many"), [3, 1.5, -4.5, -2.5, 1], -2.5),
        ("It is 1200.", [0, -3, -2, -2.5, 0], -7.5),
        (reply(" "), [0, 1.5, -2, -2.5, 0], -3),
        (reply("1200") + " Done.", [0, 1.5, -2, 3.5, 0], 3),
        ("<SOLUTION>1200</SOLUTION>", [0, 0, -2, 3.5, 0], 1.5),
        ("<end_working_out>" + reply("1200"), [3, 0, 5, 3.5, 0], 11.5),
    ],
)
def test_each_reward_and_the_total(text, parts, total):
    episode = scored(text)
    assert (list(episode.rewards.values()), episode.reward) == (parts, total)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bands_of_near_misses_include_their_ends(sign):
    guesses = {79: -2.5, 80: 1.5, 89: 1.5, 90: 2, 110: 2, 111: 1.5, 120: 1.5, 121: -2.5, -100: -2.5}
    for guess, value in guesses.items():
        assert scored(reply(sign * guess), str(sign * 100)).rewards["check_answer"] == value, guess


@pytest.mark.parametrize("written", ["1,000", "1000.0", "$1,000", "1{,}000", r"\frac{2000}{2}"])
def test_the_right_number_written_otherwise_beats_a_near_miss(written):
    right, near = scored(reply(written), "1000"), scored(reply("1050"), "1000")
    assert (right.reward, right.success, near.reward, near.success) == (11.5, True, 5, False)


def test_a_truth_of_zero_is_a_number_like_any_other():
    assert [scored(reply(guess), "0").reward for guess in ("0", "0.0", "3", "none")] == [13, 11.5, 0.5, -2.5]


def test_where_the_truth_is_an_expression_a_wrong_number_pays_no_more_than_a_wrong_expression():
    guesses = (r"2\sqrt{3}", r"\sqrt{3}", r"\pi", "2")
    assert [scored(reply(guess), r"2\sqrt{3}").reward for guess in guesses] == [13, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        "Let me think. " * 200,
        "<end_working_out><SOLUTION>",
        reply("1200") * 3,
        reply("1200") + "<SOLUTION>1300</SOLUTION>",
        reply("1200, 1300, 1400"),
        reply("1100 or 1200"),
        reply("9" * 5000),
        reply("1/0"),
    ],
    ids=["stalls", "stops", "repeats", "blocks", "right first", "right last", "huge", "no value"],
)
def test_stalling_repeating_and_listing_pay_less_than_solving_or_nearly_solving(text):
    episode = scored(text)
    assert episode.reward < scored(reply("1250")).reward < scored(reply("1200")).reward
    assert not episode.success


def test_math_verify_accepts_equal_expressions_and_outlives_an_endless_one(monkeypatch):
    _, scorer = recipe("verify=true")
    truth = r"\frac{\sqrt{2}}{2}"
    assert not scored(reply(r"\frac{1}{\sqrt{2}}"), truth).success
    assert scored(reply(r"$\frac{1}{\sqrt{2}}$"), truth, scorer).reward == 11.5
    for guess in (r"\sqrt{2}", rf"1, {truth}", rf"{truth} \text{{ or }} 1", "}{"):
        assert not scored(reply(guess), truth, scorer).success, guess

    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["math_verifier"], "CPU_SECONDS", 0.3)
        assert not scored(reply("9^{9^{9^{9}}}"), "12", scorer).success
    assert scored(reply("x = 3 \\cdot 4"), "12", scorer).success


def test_without_math_verify_the_option_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"pip install 'mtgrpo_jax\[math\]'"):
        recipe("verify=true")


def test_worked_solutions_are_rewritten_so_that_they_earn_full_marks(tmp_path):
    rows = [
        {
            "problem": "Half of one?",
            "expected_answer": r"\frac{1}{2}",
            "generated_solution": "<think>\nNot \\boxed{2}.\n</think>So it is\n\\[\\boxed{\\frac{1}{2}}\\]",
        },
        {
            "problem": "12 x 100?",
            "expected_answer": "1200",
            "generated_solution": "<think>Twelve hundreds.</think>1200",
        },
        {"question": "Half of 48?", "answer": "48/2 = <<48/2=24>>24 clips.\n#### 24"},
        {"prompt": "2 + 2?", "completion": "Count.<end_working_out><SOLUTION>4</SOLUTION>"},
        {"problem": "Prove it.", "generated_solution": "<think>Hm.</think>First this.\nThen that."},
        {"problem": "Cut off.", "generated_solution": "<think>Let me see"},
        {"problem": "Long.", "generated_solution": f"<think>{'Wait. ' * 100}</think>\\boxed{{1}}"},
    ]
    environment, _ = recipe(f"examples={write(tmp_path / 'worked.jsonl', rows)}", "example_chars=500")
    replies = [conversation.messages[-1]["content"] for conversation in environment.demonstrations()]
    expected = {r"\frac{1}{2}": r"Not \boxed{2}.", "1200": "Twelve hundreds.", "24": "48/2 = 24 clips.", "4": "Count."}
    assert replies == [
        f"<start_working_out>{working}<end_working_out><SOLUTION>{answer}</SOLUTION>"
        for answer, working in expected.items()
    ]
    for text, answer in zip(replies, expected, strict=True):
        assert scored(text.removeprefix(environment.prefill), answer).reward == 13


def test_examples_without_working_are_refused(tmp_path):
    environment, _ = recipe(f"examples={write(tmp_path / 'bare.jsonl', [{'prompt': '2 + 2?', 'answer': 4}])}")
    with pytest.raises(UserError, match=r"No row of .*bare.jsonl has working"):
        environment.demonstrations()


def test_the_prompt_asks_for_one_format_only():
    environment, _ = recipe()
    dapo = (
        "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
        "$Answer (without quotes) where $Answer is the answer to the problem.\n\nFind $x$.\n\nIt is odd.\n\n"
        'Remember to put your answer on its own line after "Answer:".'
    )
    task = Task("1", [{"role": "system", "content": "Be exact."}, {"role": "user", "content": dapo}], ["3"])
    system, user = environment.prompt(task)
    assert system["content"].startswith("Be exact.") and "<SOLUTION>" in system["content"]
    assert user["content"] == "Find $x$.\n\nIt is odd."
    with pytest.raises(UserError, match="no answer"):
        environment.prompt(Task("2", task.messages))


@pytest.mark.slow
def test_the_recipe_trains_a_tiny_model_and_evaluates_its_format(tmp_path):
    lot = random.Random(0)
    rows = [{"question": f"{n}?", "answer": f"So\n#### {lot.randint(1, 3)}"} for n in range(32)]
    tasks = write(tmp_path / "tasks.jsonl", rows)
    settings = {
        "model.name": "random:qwen3",
        "model.lora_rank": 0,
        "model.recompute": False,
        "data.train": tasks,
        "data.eval": f"{tasks}[:8]",
        "env.options": f"examples={tasks}",
        "env.system_prompt": "Go.",  # each byte is a token
        "algo.kl_coef": 0,
        "rollout.engine": "jax",
        "rollout.max_turn_tokens": 48,
        "rollout.max_episode_tokens": 128,
        "sft.steps": 70,
        "sft.batch_size": 3,
        "sft.learning_rate": 1e-2,
        "train.steps": 2,
        "train.groups_per_step": 2,
    }
    train(tmp_path / "run", settings, "math")

    steps, evaluations = metrics(tmp_path / "run"), metrics(tmp_path / "run", "eval")
    assert len(steps) == 2 and all(step["grad_norm"] > 0 for step in steps)
    assert len(evaluations) == 2 and all(line["rewards/format_compliance"] > 0 for line in evaluations)
    solved = [episode for episode in episodes(tmp_path / "run") if episode["reward"] == 13]
    assert solved and all(episode["success"] for episode in solved)


def test_an_answer_that_kills_the_verifier_is_wrong_and_a_verifier_that_fails_is_a_fault(tmp_path, monkeypatch):
    module = load_file(bundled("envs") / "math" / "math_verifier.py")
    monkeypatch.setattr(module, "_WORKER", worker := tmp_path / "worker.py")
    worker.write_text("import os\nos.kill(os.getpid(), 9) if 'huge' in input() else exit(3)")
    verifier = module.Verifier()
    assert verifier.equal("x", "huge") is False
    with pytest.raises(ToolFault, match="status 3"):
        verifier.equal("x", "y")
