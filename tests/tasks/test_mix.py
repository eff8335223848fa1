"""The order of a mix, and the names of sources."""

import itertools
from fractions import Fraction

import pytest

from mtgrpo_jax import Task
from mtgrpo_jax.tasks import Listed, Mix, TaskStream, fingerprint, open_tasks
from mtgrpo_jax.tasks.mix import sample_of_each
from mtgrpo_jax.tasks.sources import source_names


def mix_of(sizes, weights=()):
    return Mix(
        {name: [Task(str(n), []) for n in range(size)] for name, size in zip("abcdefg", sizes, strict=False)}, weights
    )


def take(mix, positions, seed=0, shuffle=True):
    return [mix[mix.row(position, seed, shuffle)] for position in positions]


def test_the_order_stays_what_saved_runs_rely_on():
    tasks = take(mix_of([4, 2], [3, 1]), range(11), shuffle=False)
    assert " ".join(task.source + task.id for task in tasks) == "a0 a1 b0 a2 a3 a0 b1 a1 a2 a3 b0"


@pytest.mark.parametrize("weights", [[1, 1], [0.7, 0.3], [1, 99], [5, 3, 2], [0.123, 1, 1, 2.5, 1e-2], [1] * 7])
def test_any_position_is_that_of_a_plain_merge_and_shares_hold_in_every_window(weights):
    exact = [Fraction(str(weight)) for weight in weights]
    due = sorted(((2 * draw + 1) / weight, part, draw) for part, weight in enumerate(exact) for draw in range(200))
    mix = mix_of([200] * len(weights), weights)
    rows = [mix.row(position, 0, shuffle=False) for position in range(200)]
    assert rows == [200 * part + draw for _, part, draw in due[:200]]
    for part, weight in enumerate(weights):
        counts = itertools.accumulate((row // 200 == part for row in rows), initial=0)
        ahead = [count - position * weight / sum(weights) for position, count in enumerate(counts)]
        assert max(ahead) - min(ahead) < 2  # the largest error of any window


def test_each_source_goes_through_shuffled_epochs_of_its_own_however_far_the_run_is():
    mix, start = mix_of([10, 10], [2, 1]), 30 * 10**12
    tasks = take(mix, range(start, start + 30))
    a, b = ([task.id for task in tasks if task.source == name] for name in "ab")
    assert sorted(a[:10]) == sorted(a[10:]) == sorted(b) == list("0123456789")
    assert len({tuple(a[:10]), tuple(a[10:]), tuple(b)}) == 3
    assert tasks != take(mix, range(start, start + 30), seed=1)


def test_one_source_has_the_order_and_the_fingerprint_of_earlier_releases():
    tasks = [Task(str(n), [{"role": "user", "content": "Q"}], ["A"]) for n in range(5)]
    mix = Mix({"a": tasks}, [7])
    assert take(mix, range(12), seed=3) == [TaskStream(tasks, 3, True)[n] for n in range(12)]
    assert mix.fingerprint() == fingerprint(list(mix)) == "5-61d4dd213e8e748f"  # from b53f975


def test_the_fingerprint_follows_rows_and_shares_and_not_the_weights_scale():
    assert mix_of([2, 3], [1, 3]).fingerprint() == mix_of([2, 3], [0.25, 0.75]).fingerprint()
    mixes = mix_of([2, 3], [1, 3]), mix_of([2, 3], [1, 2]), mix_of([3, 2], [1, 3]), mix_of([2, 4], [1, 3])
    assert len({mix.fingerprint() for mix in mixes}) == 4


@pytest.mark.parametrize(("most", "wanted"), [(3, "abc"), (6, "aaabcc"), (9, "aaaaabccc"), (99, "aaaaaaaabccc")])
def test_a_limit_is_shared_evenly_and_what_a_small_source_leaves_goes_to_the_others(most, wanted):
    tasks = sample_of_each(mix_of([8, 1, 3]), most)
    assert "".join(task.source for task in tasks) == wanted
    assert tasks == sample_of_each(mix_of([8, 1, 3]), most) and len({(task.source, task.id) for task in tasks}) == len(
        wanted
    )


@pytest.mark.parametrize(
    "names",
    [
        {
            "data/sums.v2.jsonl.gz[:5]": "sums.v2",
            "~/Words.CSV": "Words",
            "folder/": "folder",
            "sets.v1:test": "sets.v1",
        },
        {"openai/gsm8k@v1:main:test": "gsm8k", "hf://datasets/o/n/data/*.parquet": "data", "s/train-*.csv": "train"},
        {"x/a/sums.jsonl": "a/sums", "x/b/sums.csv": "b/sums", "sums.jsonl": "sums", "x/a/words.csv": "words"},
        {"/p/a/test.csv": "p/a/test", "/q/a/test.csv": "q/a/test", "a/test.csv": "a/test"},
        {"d/sums.csv": "sums.csv", "d/sums.jsonl": "sums.jsonl"},
        {"o/gsm8k:main:train": "gsm8k:main:train", "o/gsm8k:main:test[:9]": "gsm8k:main:test"},
        {"data": "data", "data:test": "data:test"},
        {"sums.jsonl": "sums", "./sums.jsonl[:8]": "sums"},
        {"a/*/x.csv": "a/*/x.csv", "a/**/x.csv": "a/**/x.csv"},
    ],
)
def test_a_name_is_the_stem_and_as_little_else_as_tells_sources_apart(names):
    assert source_names(names) == names


def test_a_listed_task_keeps_the_source_that_it_names():
    prompt = [{"role": "user", "content": "Q"}]
    tasks = open_tasks(Listed("A list", [Task("1", prompt, source="mine"), Task("2", prompt), "Q"]), name="train")
    assert [task.source for task in tasks] == ["mine", "train", "train"]
