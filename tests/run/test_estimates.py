import itertools
import statistics

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from mtgrpo_jax import Episode, Task
from mtgrpo_jax.report.intervals import gain, reward_gain, success
from mtgrpo_jax.run.evaluation import outcomes, pass_at


@pytest.mark.parametrize(("right", "tasks"), [(0, 10), (3, 10), (10, 10), (60, 64), (1, 1)])
def test_one_episode_a_task_gives_wilsons_interval(right, tasks):
    expected = binomtest(right, tasks).proportion_ci(method="wilson")
    assert success({n: [n < right] for n in range(tasks)}) == pytest.approx((right / tasks, *expected), abs=1e-9)


def test_repeating_a_certain_outcome_makes_nothing_surer():
    assert success({n: [n < 3] * 8 for n in range(10)}) == pytest.approx(success({n: [n < 3] for n in range(10)}))


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    tasks = {0: [True, False, False, False, True], 1: [False] * 5, 2: [True] * 4 + [False]}
    for k in (2, 3, 5):
        shares = [statistics.fmean(map(any, itertools.combinations(tasks[n], k))) for n in range(3)]
        assert pass_at(k, tasks) == pytest.approx(statistics.fmean(shares))


@pytest.mark.parametrize(("tasks", "samples", "lift"), [(12, 1, 0.0), (40, 4, 0.0), (40, 4, 0.3), (100, 1, 0.2)])
def test_intervals_hold_the_truth_about_95_times_in_100(tasks, samples, lift):
    rng, mean, held = np.random.default_rng(0), 0.4, []
    for _ in range(400):
        ease = rng.beta(0.4, 0.6, tasks)  # most tasks are nearly always solved, or nearly never
        before, after = (
            dict(enumerate((rng.random((tasks, samples)) < chance[:, None]).tolist()))
            for chance in (ease, ease + lift * (1 - ease))
        )
        rate, difference = success(before), gain(before, after)
        held.append((rate.low <= mean <= rate.high, difference.low <= lift * (1 - mean) <= difference.high))
    assert all(0.92 <= share <= 0.995 for share in np.mean(held, axis=0)), np.mean(held, axis=0)


def test_tasks_with_one_id_stay_apart_and_an_unscored_episode_has_failed():
    def episode(place, right, reward=0.0):
        return Episode(Task("same", [{"role": "user", "content": "Same?"}]), place, reward=reward, success=right)

    before = outcomes([episode(0, False), episode(1, True), episode(1, False, None), episode(2, None)])
    assert before == {0: [False], 1: [True, False]}
    assert gain(before, outcomes([episode(0, True), episode(1, True)])).value == 0.75


def test_the_gain_in_reward_has_students_paired_interval():
    before, after = np.random.default_rng(0).normal(size=(2, 7, 3))
    paired = ttest_rel(after.mean(1), before.mean(1)).confidence_interval()
    found = reward_gain(dict(enumerate(before)), dict(enumerate(after)) | {"new": [9.0]})
    assert found == pytest.approx((after.mean() - before.mean(), *paired))
    assert reward_gain({0: [0.0]}, {0: [1.0]}) is None
