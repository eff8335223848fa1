import itertools
import time
from fractions import Fraction

import pytest

from mtgrpo_jax.episode import Episode, Task, ToolCall, Turn
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards import (
    as_number,
    contains,
    exact_match,
    expected_tools,
    final_number,
    numeric,
    well_formed,
)


def episode_of(reply, answers=(), calls=(), tools=(), end_reason="answer"):
    """A call is a tool's name, with ! before it if it failed. A reply of None ends the episode on a call."""
    turns = [Turn(0, 0, calls=[ToolCall(name.lstrip("!"), {}, "", name[0] != "!")]) for name in calls]
    turns += [] if reply is None else [Turn(0, 0, content=reply)]
    task = Task("t", [], list(answers), {"expected_tools": list(tools)})
    return Episode(task, turns=turns, end_reason="max_turns" if reply is None else end_reason)


@pytest.mark.parametrize(
    ("reply", "answer", "exact", "inside"),
    [
        ("The  Eiffel Tower.", "eiffel tower", 1, 1),
        ("**Paris**", "Paris", 1, 1),
        ("U.S.", "US", 1, 1),
        ("Jean-Paul", "Jean Paul", 1, 1),
        ("Cafe\u0301", "CAFÉ", 1, 1),
        ("$1,200.", "1200", 1, 1),
        ("\u22125", "-5", 1, 1),
        ("(A)", "A", 1, 1),
        ("It is Paris, I think", "Paris", 0, 1),
        ("答えは東京です", "東京", 0, 1),
        ("B-52", "52", 0, 1),
        ("Russia", "US", 0, 0),
        ("-5", "5", 0, 0),
        ("1.5", "15", 0, 0),
        ("1.5", "5", 0, 0),
        (".5", "5", 0, 0),
        ("1,200", "200", 0, 0),
        ("C", "C++", 0, 0),
        ("x<1", "x>1", 0, 0),
        ("कम", "काम", 0, 0),
        ("a cat", "A", 0, 0),
        ("A cat, so B.", "A", 0, 0),
        ("I got a B.", "A", 0, 0),
        ("It is a **bat** or a (small) bird", "A", 0, 0),
        ("A, B", "B", 0, 1),
        ("A B", "B", 0, 1),
        ("B. Paris", "A. Paris", 0, 0),
        ("Hepatitis B", "Hepatitis A", 0, 0),
        ("Vitamin", "Vitamin A", 0, 0),
        ("take vitamin a tablets", "Vitamin A", 0, 1),
        ("Once Upon A Time", "once upon a time", 1, 1),
        ("A T-shirt", "T-shirt", 1, 1),
        ("rent-a-car", "Rent a Car", 1, 1),
        ("half a\nloaf of it", "half a loaf", 0, 1),
        ("U.S.A. today", "USA", 0, 1),
        ("", "A", 0, 0),
        ("!", "?", 0, 0),
        ("", "", 0, 0),
    ],
)
def test_text_is_compared_by_whole_normalised_words(reply, answer, exact, inside):
    episode = episode_of(reply, ["something else", answer])
    assert (exact_match(episode), contains(episode)) == (exact, inside)


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("12 times 100 is 1,200.", "1200", 1),
        ("1200.00", "$1,200", 1),
        ("It is 0", "0", 1),
        ("-$3", "-3", 1),
        ("5-3", "3", 1),
        ("0.3333333", "1/3", 1),
        ("\\boxed{\\frac{1}{2}} after 3 steps", "0.5", 1),
        ("4e-2", ".04", 1),
        ("50%", "50", 1),
        ("0.33", "1/3", 0),
        ("3", "-3", 0),
        ("1200 or 1300", "1200", 0),
        ("100000000000000001", "100000000000000000", 0),
        ("1/0", "1", 0),
        ("none", "0", 0),
        pytest.param("9" * 5000, "9", 0, id="many_digits"),
        ("1e999999999", "1", 0),
    ],
)
def test_numeric_reads_the_last_number(reply, answer, reward):
    assert numeric(episode_of(reply, [answer])) == reward


@pytest.mark.parametrize(
    "form",
    [
        *("The right option is {}.", "{} is right.", "Answer: {}", "I pick ({}) here", "It is **{}** for sure"),
        *("Option {} looks best", "{}) Paris", "{}. Paris", "{} (Paris)", "{} - Paris", "{}\nThe reason is plain."),
        *(r"\boxed{{{}}}", "答案是{}选项", "<answer>{}</answer>", "{}, since it is a bat"),
    ],
)
def test_the_choice_a_is_scored_like_any_other(form):
    for said, right in itertools.product("AB", "AB"):
        assert contains(episode_of(form.format(said), [right])) == (said == right)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((form, "3.5") for form in ("3 1/2", r"3\frac{1}{2}", r"3\,\dfrac12", "3½", r"3 \tfrac{ 1 }{ 2 }", "7 / 2")),
        *((form, "-3.5") for form in ("-3 1/2", r"-3\frac{1}{2}", r"-\frac{7}{2}", r"\frac{7}{-2}", r"-\$3.50")),
        *((form, "12500") for form in (r"12,\!500", "12{,}500", r"12\,500", "12 500", "12\u202f500", "12_500")),
        *((form, "12500") for form in (r"1.25 \times 10^{4}", "1.25 x 10^4", r"\frac{25,000}{2}", r"\mathbf{12,500}")),
        (r"-\frac{-1}{2}", "0.5"),
        ("1/2.5", "0.4"),
        ("1/1,000", "0.001"),
        ("1,00,000", "100000"),
        ("1,200 1/2", "1200.5"),
        (r"50\%", "50"),
    ],
)
def test_a_number_is_read_whole_in_a_reply_a_box_and_an_answer(written, value):
    assert as_number(written) == Fraction(value)
    assert final_number(f"After 9 steps it is {written} hours.") == Fraction(value)
    assert final_number(rf"$\boxed{{{written}}}$ for the 13 jars") == Fraction(value)


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (r"\boxed{26 \text{ dollars}} for 13 jars", 26),
        (r"\boxed{\text{26 dollars}} for 13 jars", 26),
        (r"\boxed{26 \text{ for 13 jars}}", 26),
        (r"\boxed{13}, no: \boxed {\textbf{(B) } {26}} for 13", 26),
        (r"\boxed{26\,\text{cm}^{2}}", 26),
        (r"\boxed{26^\circ}", 26),
        (r"\boxed{x_1 = - 26}", -26),
        (r"\boxed{2 \times 13 = 26}", 26),
        (r"\boxed{26} or \boxed{13", 26),
        ("It covers 26 m^2.", 26),
        ("It is **26**.", 26),
        ('{"answer": 26}', 26),
        ("Steps: 3\n1/2", 0.5),
        ("- 26", 26),
    ],
)
def test_units_words_and_braces_around_the_number_do_not_count(reply, value):
    assert final_number(reply) == value


@pytest.mark.parametrize(
    "expression",
    [
        *(r"2\sqrt{3}", r"\sqrt3", "2^{10}", "2^10", "10²", r"3\pi", r"\frac{\pi}{2}", r"\frac{1}{x+2}", "3x^2"),
        *(r"\frac{\sqrt{3}}{2}", r"\sqrt{3}/2", r"0.\overline{3}", r"2\frac{3}{2}", "10:30", "3,5", "1/2/2020"),
    ],
)
def test_a_piece_of_an_expression_is_no_number(expression):
    assert final_number(f"After 9 steps it is {expression}") is None
    assert final_number(rf"\boxed{{{expression}}} after 9 steps") is None


def test_a_box_that_holds_a_sum_is_not_its_last_term():
    assert final_number(r"\boxed{x + 3}") is final_number(r"\boxed{5-3}") is None


@pytest.mark.parametrize("piece", [r"\boxed{", "{", "1 ", "1,", "1", "111 ", r"\frac{1", r"\text{a", "a ", " ", "a"])
def test_a_reply_that_repeats_itself_is_scored_quickly(piece):
    started = time.process_time()
    episode = episode_of(r"\boxed{" + piece * 20_000 + "}", ["7"])
    assert (numeric(episode), contains(episode)) == (0, 0)
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("reply", "calls", "reward"),
    [
        ("42", "a b", 1.0),
        ("42", "!a a b", 0.3 + 0.5 + 0.1 + 0.1 * 2 / 3),
        ("42", "a b !b", 0.3 + 0.5 + 0.1 * 2 / 3),
        ("41 or 42", "a b", 0.75),
        ("41", "a b", 0.5),
        ("42", "", 0.5),
        (None, "a b", 0.3),
        ("41", "!a !b", 0.0),
    ],
)
def test_expected_tools_pays_as_documented(reply, calls, reward):
    assert expected_tools(episode_of(reply, ["42"], calls.split(), "ab")) == pytest.approx(reward)


@pytest.mark.parametrize("answers", [["42"], []])
def test_stalling_repeating_and_failing_all_pay_less_than_finishing(answers):
    best = expected_tools(episode_of("42", answers, "ab", "ab"))
    for calls in itertools.chain(*(itertools.product(["a", "b", "c", "!a", "!"], repeat=n) for n in range(5))):
        finished = expected_tools(episode_of("42", answers, calls, "ab"))
        assert finished < best or sorted(calls) == ["a", "b"]
        assert expected_tools(episode_of(None, answers, calls, "ab")) <= finished
        assert expected_tools(episode_of("42", answers, ("!a", *calls), "ab")) <= finished
        assert expected_tools(episode_of("42", answers, (*calls, *calls[-1:]), "ab")) <= finished


@pytest.mark.parametrize(
    ("episode", "reward"),
    [
        (episode_of("42", calls=["a", "!a"]), 1),
        (episode_of("42", calls=["!"]), 0),
        (episode_of(""), 0),
        (episode_of(None, calls="a"), 0),
        (episode_of("42", end_reason="max_turn_tokens"), 0),
        (episode_of("42</tool_call>"), 0),
    ],
)
def test_format_wants_readable_calls_and_a_finished_reply(episode, reward):
    assert well_formed(episode) == reward


def test_the_default_environments_success_is_a_match_and_without_answers_it_has_no_verdict():
    success = Environment().success
    assert success(episode_of("42.", ["42"], "", "ab")) and not success(episode_of("41", ["42"], "ab", "ab"))
    assert success(episode_of("", [], "ba", "ab")) is success(Episode(Task("t", []), reward=0.1)) is None
