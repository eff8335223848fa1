"""Which tasks a collector retires, revisits and brings back, with episodes whose success the test sets."""

import asyncio
import collections
import json
import random
from collections.abc import Sequence

import pytest

from mtgrpo_jax import Episode, Task
from mtgrpo_jax.config import resolve
from mtgrpo_jax.monitor.metrics import batch_metrics
from mtgrpo_jax.rollout.collector import Collector, Cursor
from mtgrpo_jax.rollout.curriculum import LONGEST_SKIP
from mtgrpo_jax.run.progress import Damaged, Progress
from mtgrpo_jax.tasks import Mix

SETTINGS = {"train.groups_per_step": 2, "rollout.group_size": 2, "data.shuffle": False, "data.retire_after": 2}


class Numbered(Sequence):
    def __init__(self, size):
        self._size = size

    def __len__(self):
        return self._size

    def __getitem__(self, index):
        return Task(str(range(self._size)[index]), [])


class Runner:
    """`succeeds(task, key)` is True, False, or None for an unscored episode."""

    def __init__(self, succeeds):
        self._succeeds = succeeds

    async def run(self, task, key, temperature):
        for _ in range(random.randrange(3)):  # groups finish in any order
            await asyncio.sleep(0)
        success = self._succeeds(task, key)
        reward = None if success is None else float(success)
        return Episode(task, key.group, key.number, reward=reward, success=bool(success))

    async def score_group(self, group):
        pass


async def collect(steps, succeeds, tasks, settings, cursor=Cursor(), fits=bool):  # noqa: B008
    def has_signal(group):
        return len({episode.reward for episode in group}) > 1

    collector = Collector(
        resolve(SETTINGS | settings), Runner(succeeds), tasks, cursor, fits=fits, has_signal=has_signal
    )
    return [await collector.batch(step, steps - step) for step in range(steps)]


def run(*arguments, **named):
    return asyncio.run(collect(*arguments, **named))


def ids(batches):
    return " ".join("".join(group[0].task.id for group in batch.groups) for batch in batches)


def saved(cursor):
    return json.dumps(Progress({}, cursor=cursor).record())


def restored(text):
    return Progress.from_record(json.loads(text)).cursor


def test_only_whole_groups_in_a_row_retire_a_task_and_unscored_episodes_prove_nothing():
    outcomes = {  # of each task's groups in turn; further ones fail
        "0": [(True, True), (True, True)],
        "1": [(True, True), (True, False), (True, True), (True, True)],
        "2": [(True, True), (True, None), (True, True)],
        "3": [(True, True), (None, False), (True, True)],
    }

    def succeeds(task, key):
        return [*outcomes[task.id], *[(False, False)] * 9][key.group // 4][key.number]

    batches = run(7, succeeds, Numbered(4), {"data.revisit": 0})
    assert ids(batches) == "01 23 01 23 12 31 33"
    assert [batch.curriculum["tasks/retired"] for batch in batches] == [0, 0, 1, 1, 2, 3, 3]
    assert batches[-1].cursor.skipped == 0


def test_a_share_is_revisited_by_seed_and_a_failed_revisit_brings_the_task_back():
    def revisits(seed, succeeds):
        cursor, settings = Cursor(streaks=bytes([2] * 999 + [0])), {"seed": seed, "train.groups_per_step": 80}
        return run(1, lambda task, key: succeeds, Numbered(1000), settings, cursor)[0]

    passed, failed, other = revisits(0, True), revisits(0, False), revisits(1, True)
    assert 600 < passed.cursor.next < 1000  # 80 at a share of 0.1
    assert ids([passed]) == ids([failed]) != ids([other])
    assert passed.curriculum == {"tasks/retired": 999, "tasks/revisited": 80, "tasks/returned": 0}
    assert failed.curriculum == {"tasks/retired": 919, "tasks/revisited": 80, "tasks/returned": 80}
    assert {row for row in range(999) if not failed.cursor.streaks[row]} == {group[0].group for group in failed.groups}


def test_replaced_groups_count():
    settings = {"algo.replace_rounds": 1, "data.retire_after": 1, "data.revisit": 0}
    first, second = run(2, lambda task, key: task.id == "0" or key.number == 0, Numbered(3), settings)
    assert ([group[0].task.id for group in first.replaced], second.replaced) == (["0"], [])
    assert ids([first, second]) == "12 12"


def test_a_solved_source_gives_its_places_to_the_others_which_keep_their_ratio():
    mix = Mix({name: Numbered(4) for name in ("easy", "hard", "rare")}, [4, 3, 1])
    batches = run(16, lambda task, key: task.source == "easy", mix, {"data.revisit": 0})
    late = collections.Counter(group[0].task.source for batch in batches[8:] for group in batch.groups)
    assert late == {"hard": 12, "rare": 4}
    metrics = batch_metrics(batches[0], 0, resolve().algo)
    assert {name: value for name, value in metrics.items() if name.startswith(("sources/", "tasks/retired"))} == {
        **{"sources/easy/success_rate": 1, "sources/easy/reward": 1, "sources/easy/episodes": 2},
        **{"sources/hard/success_rate": 0, "sources/hard/reward": 0, "sources/hard/episodes": 2},
        **{"sources/rare/episodes": 0, "tasks/retired": 0},
    }


def test_one_source_without_a_curriculum_has_none_of_their_metrics():
    (batch,) = run(1, lambda task, key: True, Mix({"only": Numbered(4)}), {"data.retire_after": 0})
    assert [name for name in batch_metrics(batch, 0, resolve().algo) if name.startswith(("sou", "tasks"))] == [
        "tasks/skipped"
    ]


def test_when_all_are_retired_the_run_goes_on_in_order_with_one_notice(caplog):
    batches = run(5, lambda task, key: True, Numbered(4), {"data.retire_after": 1, "data.revisit": 0})
    assert ids(batches) == "01 23 01 23 01"
    assert caplog.text.count("4 of 4 tasks are retired") == 1


def test_a_task_that_is_too_long_does_not_hold_up_a_run_whose_others_are_retired(caplog):
    settings = {"data.retire_after": 1, "data.revisit": 0}
    batches = run(2, lambda task, key: True, Numbered(3), settings, fits=lambda task: task.id != "2")
    assert "2" not in ids(batches)
    assert "2 of 3 tasks are retired" in caplog.text


def test_a_million_retired_tasks_cost_a_bounded_search_that_lets_the_event_loop_run():
    async def main():
        cursor, settings = Cursor(streaks=bytes([2] * 999_999 + [0])), {"data.revisit": 0, "train.groups_per_step": 1}
        work, turns = asyncio.create_task(collect(1, lambda *_: True, Numbered(10**6), settings, cursor)), 0
        while not work.done():
            turns += 1
            await asyncio.sleep(0)
        assert work.result()[0].cursor.next == LONGEST_SKIP + 1
        assert turns > 20  # a batch with no search takes about ten

    asyncio.run(main())


def mostly_easy(task, key):
    return (key.group + key.number) % (7 if task.source == "easy" else 3) > 0


MIX = Mix({"easy": Numbered(5), "hard": Numbered(7)}, [2, 1])


@pytest.mark.parametrize("more", [{}, {"algo.replace_rounds": 2}])
def test_a_resume_from_any_step_goes_on_as_the_unbroken_run(more):
    settings = {"data.shuffle": True, "data.revisit": 0.5, "train.groups_per_step": 3} | more
    unbroken = run(16, mostly_easy, MIX, settings)
    assert all(any(batch.curriculum[name] for batch in unbroken) for name in unbroken[0].curriculum)
    for step in range(1, 16):  # each cursor is saved only now, long after the collector has moved on
        resumed = run(16 - step, mostly_easy, MIX, settings, restored(saved(unbroken[step - 1].cursor)))
        assert [batch._replace(idle=0) for batch in resumed] == [batch._replace(idle=0) for batch in unbroken[step:]]


def test_with_overlap_a_resume_plays_the_groups_in_flight_and_counts_each_group_once():
    settings = {"rollout.max_staleness": 2, "data.retire_after": 200}
    before = run(9, lambda *_: True, MIX, settings)[:4]
    after = run(5, lambda *_: True, MIX, settings, restored(saved(before[-1].cursor)))
    assert len(before[-1].cursor.pending) == 4
    assert sorted(group[0].group for batch in before + after for group in batch.groups) == list(range(18))
    counts = collections.Counter(MIX.row(position, 0, shuffle=False) for position in range(18))
    assert list(after[-1].cursor.streaks) == [counts[row] for row in range(12)]


def test_a_resume_may_change_the_threshold_or_turn_retiring_off_and_loses_no_streak():
    cursor = Cursor(streaks=bytes([1, 2, 0, 0]))
    assert ids(run(1, lambda *_: False, Numbered(4), {"data.retire_after": 1, "data.revisit": 0}, cursor)) == "23"
    (batch,) = run(1, lambda *_: False, Numbered(4), {"data.retire_after": 0}, cursor)
    assert (ids([batch]), batch.cursor.streaks) == ("01", cursor.streaks)


def test_the_record_of_a_million_tasks_is_small_and_its_damage_is_noticed():
    at_random = random.Random(0).randbytes(10**6).translate(bytes(n % 4 for n in range(256)))
    for streaks, most in ((at_random, 400_000), (bytes(10**6), 2000)):
        text = saved(cursor := Cursor(5, [3], 1, streaks))
        assert len(text) < most
        assert restored(text) == cursor
    with pytest.raises(Damaged, match="curriculum"):
        restored(text.replace("AAAA", "AABA", 1))
