import pytest

from mtgrpo_jax.episode import Episode, Task, ToolCall, Turn
from mtgrpo_jax.rollout.matching import matches, mentions
from mtgrpo_jax.rollout.rewards import expected_tools

DIFFERENT = [
    *((r"\frac{1}{2}", r"-\frac{1}{2}"), (r"\sqrt{3}", r"-\sqrt{3}"), ("x", "-x"), ("$5", "-$5"), ("5", "\u20135")),
    *(("√3", "-√3"), ("inf", "-inf"), ("x", "- x"), ("b", "a-b"), ("1, 3", "1-3"), ("B", "B-"), ("AB", "AB-")),
    *(("2/3", "2^3"), ("x/2", "x^2"), ("x*y", "x/y"), ("2*3", "2**3"), ("102", "10²"), ("31/2", "3½"), ("3:4", "3/4")),
    *(("(0,1)", "[0,1]"), ("(0,1]", "[0,1)"), ("{1,2}", "(1,2)"), ("x+1*2", "(x+1)*2"), ("-2^2", "(-2)^2")),
    *(("2^{n}+1", "2^{n+1}"), ("1/2x", "1/(2x)"), ("5", "5!"), ("f(x)", "f'(x)"), ("x = 1", "x != 1"), ("5'", '5"')),
    *(("C", "C#"), ("C++", "C#"), ("F", "F♯"), ("B", "B♭"), ("A", "A*"), ("NET", ".NET"), ("init", "__init__")),
    *(("€5", "$5"), ("5%", "$5"), ("7", "007"), ("7.0", "007"), ("1/2", "01/02"), ("1.2.3", "1.23")),
    *(("Python 3.1", "Python 3.10"), ("pear", "['fig', 'pear']"), ("force", "--force"), ("👍", "👎")),
    *(("sin x cos x", "sin x - cos x"), ("xy 1", "xy - 1"), ("2 ab", "2 - ab")),
]
SAME = [
    *(("3.0", "3"), ("0.50", ".5"), ("1/2", "0.5"), (r"\frac{1}{2}", "0.5"), ("1e3", "1,000"), ("**3.0**.", "3")),
    *(("+5", "5"), ("1e-07", "0.0000001"), ("$5.00", "5"), ("50%", "50"), ("-$5", "-5"), ("007.", "007")),
    *(
        ("x - 1", "x-1"),
        ("x^{2}", "x²"),
        ("$x^2$", "x^2"),
        (r"\(x_{1}\)", "x_1"),
        ("[0, 1]", "[0,1]"),
        ("2\u00d73", "2*3"),
    ),
    *(("**C#**", "c#"), ("F♯", "F#"), ("`ls`", "ls"), ("*Emma*", "Emma"), ("_Emma_", "Emma"), ("'A'", "A")),
    *(('"42"', "42"), ("Paris!", "Paris"), ("- Paris", "Paris"), ("Paris, France", "Paris (France)"), ("B 52", "B-52")),
    *(
        ("O\u2019Neill", "ONeill"),
        ("1939\u20131945", "1939-1945"),
        ("$5 million", "5 million"),
        ("A) Paris", "A. Paris"),
    ),
    *(("Star Wars: A New Hope", "Star Wars - A New Hope"), ('["fig", "pear"]', "['fig', 'pear']"), ("東京。", "東京")),
]


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_what_changes_the_meaning_is_kept(one, other):
    assert not matches(one, [other]) and not matches(other, [one])
    assert matches(one, [one]) and matches(other, [other])
    assert not mentions(f"It is {one} then.", [other])
    assert mentions(f"It is: {other}.", [other]) or other == "- x"


@pytest.mark.parametrize(("one", "other"), SAME)
def test_other_ways_of_writing_an_answer_match(one, other):
    assert matches(one, [other]) and matches(other, [one]) and mentions(one, [other])


@pytest.mark.parametrize("answer", ["[0,100]", "(1,200)", "$(-5,250]$", r"\{10,200\}"])
def test_a_comma_in_a_point_or_interval_groups_no_thousands(answer):
    assert matches(answer.replace(",", ", "), [answer]) and matches(answer, [answer.replace(",", ", ")])
    assert not matches(answer.replace(",", ""), [answer])


@pytest.mark.parametrize(
    ("text", "answer", "is_held"),
    [
        *(("It is -x.", "x", False), ("I use C# here", "C", False), ("I use C++", "C", False), ("2/3", "2", False)),
        *(("It is 2^3", "3", False), (r"It is \frac{1}{2}", "2", False), ("It costs €5", "$5", False)),
        *(
            ("It is 3.0 now", "3", True),
            ("It is 0.5 now", "1/2", True),
            ("x = 5", "5", True),
            ("It is 42!", "42", True),
        ),
        *(("Lincoln (1809\u20131865)", "1865", True), ("London/Paris", "Paris", True), ("It costs 5", "$5", True)),
    ],
)
def test_a_piece_of_an_expression_is_no_mention(text, answer, is_held):
    assert mentions(text, [answer]) == is_held


@pytest.mark.parametrize("end", ["", ", or so)", ") + 1", " and more" * 10 + ")"])
def test_a_bracket_that_starts_no_aside_does_not_hang_the_comparison(end):
    reply = "Twin primes (" + "which divide evenly " * 12 + end
    assert mentions(reply, ["twin primes"]) and not matches(reply, ["twin primes"])


@pytest.mark.parametrize(("guesses", "answer"), [("Rome, Paris or Oslo", "Paris"), ("41, 42 or 43", "42")])
def test_expected_tools_pays_a_list_of_guesses_no_more_than_a_wrong_answer(guesses, answer):
    def reward(reply):
        turns = [Turn(0, 0, calls=[ToolCall("look", {}, "", True)]), Turn(0, 0, content=reply)]
        return expected_tools(Episode(Task("t", [], [answer], {"expected_tools": ["look"]}), turns=turns))

    assert reward(guesses) == reward("Bern") < reward(answer)
