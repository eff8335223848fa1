"""Which groups a step gets, with episodes whose speed and rewards the test sets."""

import asyncio
import random

import pytest

from mtgrpo_jax import Episode, Task
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.rollout import collector as collector_module
from mtgrpo_jax.rollout.collector import Collector, Cursor, evaluate

TASKS = [Task(str(n), []) for n in range(100)]


class Runner:
    def __init__(self, wait, fault=lambda key: ""):
        self.wait, self.fault, self.version, self.started = wait, fault, 0, set()

    async def run(self, task, key, temperature):
        episode = Episode(task, key.group, key.number, policy_version=self.version)
        self.started.add(key.group)
        await self.wait(key.group)
        episode.fault = self.fault(key)
        episode.reward = None if episode.fault else 1.0
        return episode

    async def score_group(self, group):
        pass


async def at_once(group):
    pass


def collector(runner, settings, cursor=Cursor(), fits=lambda task: True, has_signal=lambda group: True):  # noqa: B008
    config = resolve({"train.groups_per_step": 2, "rollout.group_size": 2, "data.shuffle": False} | settings)
    return Collector(config, runner, TASKS, cursor, fits=fits, has_signal=has_signal)


def numbers(groups):
    return [group[0].group for group in groups]


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_staleness_and_the_queue_stay_within_their_bounds(bound):
    async def main():
        rng = random.Random(bound)
        runner = Runner(lambda group: asyncio.sleep(rng.choice([0, 0, 0.001, 0.02])))
        groups, trained, lags = collector(runner, {"rollout.max_staleness": bound}), [], []
        for runner.version in range(20):
            batch = await groups.batch(runner.version, 20 - runner.version)
            assert len(runner.started) - len(trained) <= 2 * (bound + 1)
            assert all([episode.index for episode in group] == [0, 1] for group in batch.groups)
            trained += numbers(batch.groups)
            lags += [runner.version - group[0].policy_version for group in batch.groups]
            assert sorted([*trained, *batch.cursor.pending]) == list(range(batch.cursor.next))
        assert sorted(trained) == sorted(runner.started) == list(range(40))
        assert max(lags) == bound

    asyncio.run(main())


def test_a_slow_group_is_waited_for_only_at_the_bound():
    async def main():
        gate = asyncio.Event()
        groups = collector(Runner(lambda group: at_once(group) if group else gate.wait()), {"rollout.max_staleness": 2})
        assert [numbers((await groups.batch(version, 9)).groups) for version in (0, 1)] == [[1, 2], [3, 4]]
        third = asyncio.create_task(groups.batch(2, 9))
        await asyncio.sleep(0.05)
        assert not third.done()
        gate.set()
        assert numbers((await third).groups) == [0, 5]

    asyncio.run(main())


def test_a_resumed_collector_hands_out_the_pending_tasks_first_and_counts_long_prompts():
    groups = collector(Runner(at_once), {}, Cursor(9, [4], 1), fits=lambda task: task.id not in ("9", "10"))
    batch = asyncio.run(groups.batch(5, 9))
    assert (numbers(batch.groups), batch.cursor) == ([4, 11], Cursor(12, [], 3))


@pytest.mark.parametrize(("rounds", "kept", "replaced"), [(0, [0, 1], []), (1, [0, 2], [1]), (5, [0, 4], [1, 2, 3])])
def test_groups_without_signal_are_replaced_up_to_the_bound(rounds, kept, replaced):
    groups = collector(
        Runner(at_once), {"algo.replace_rounds": rounds}, has_signal=lambda group: group[0].group % 4 == 0
    )
    batch = asyncio.run(groups.batch(0, 9))
    assert (numbers(batch.groups), numbers(batch.replaced)) == (kept, replaced)


def test_with_a_teacher_no_group_is_replaced(caplog):
    groups = collector(Runner(at_once), {"algo.preset": "dapo", "teacher.name": "a/b"}, has_signal=lambda group: False)
    batch = asyncio.run(groups.batch(0, 9))
    assert (numbers(batch.groups), batch.replaced) == ([0, 1], [])
    assert "algo.replace_rounds is not used" in caplog.text


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(collector_module, "_FIRST_PAUSE", 0.001, raising=False)
    monkeypatch.setattr(collector_module, "_PATIENCE_AT_THE_START", 0.05, raising=False)


def judge_is_down(key):
    return f"The judge refused request {key.group}." if key.group or key.number else "It was late."


@pytest.mark.parametrize("settings", [{}, {"rollout.max_staleness": 2}, {"algo.replace_rounds": 3}])
def test_a_run_that_never_gets_a_score_stops_with_the_commonest_fault(short_pauses, settings):
    groups = collector(Runner(at_once, judge_is_down), settings)
    with pytest.raises(RunStopped, match=r"No episode got a score, .* episodes: The judge refused request 0\.$"):
        asyncio.run(groups.batch(0, 9))


@pytest.mark.parametrize("bound", [0, 2])
def test_an_outage_takes_no_step_and_loses_no_task(short_pauses, caplog, bound):
    async def main():
        played = iter(range(1000))
        runner = Runner(at_once, lambda key: "down" * (4 <= next(played) < 36))  # longer than the patience at the start
        groups, trained = collector(runner, {"rollout.max_staleness": bound}), []
        for runner.version in range(12):
            batch = await groups.batch(runner.version, 12 - runner.version)
            assert all(episode.scored for group in batch.groups for episode in group)
            assert runner.version - batch.groups[0][0].policy_version <= bound
            trained += numbers(batch.groups)
            assert sorted([*trained, *batch.cursor.pending]) == list(range(batch.cursor.next))
        assert sorted(trained) == list(range(24))

    asyncio.run(main())
    assert caplog.text.count("takes no step. The commonest fault, in 4 of 4 episodes: down") == 1


def test_an_outage_that_lasts_stops_the_run_and_a_resume_starts_with_its_tasks(short_pauses):
    async def main():
        runner = Runner(at_once, lambda key: "down" * (key.group >= 2))
        groups = collector(runner, {"tools.fault_patience": 0.02})
        saved = (await groups.batch(0, 9)).cursor
        with pytest.raises(RunStopped, match=r"for 0.02 s \(tools.fault_patience\)"):
            await groups.batch(1, 8)
        assert numbers((await collector(Runner(at_once), {}, saved).batch(1, 8)).groups) == [2, 3]

    asyncio.run(main())


def test_tasks_that_always_fail_are_tried_twice_and_do_not_stop_the_run(short_pauses):
    async def main():
        runner = Runner(at_once, lambda key: "hangs" * (key.group < 4))
        groups = collector(runner, {"train.groups_per_step": 1, "tools.fault_patience": 1e-6})
        batches = [await groups.batch(version, 9) for version in range(3)]
        assert [numbers(batch.groups) for batch in batches] == [[4], [5], [6]]
        assert [list(batch.cursor.pending) for batch in batches] == [[0, 1, 2, 3], [], []]

    asyncio.run(main())


def test_replacing_all_groups_does_not_leave_a_batch_without_a_score(short_pauses):
    runner = Runner(at_once, lambda key: "down" * (key.group in (2, 3)))
    batch = asyncio.run(collector(runner, {"algo.replace_rounds": 1}, has_signal=lambda group: False).batch(0, 9))
    assert (numbers(batch.groups), numbers(batch.replaced), batch.cursor.pending) == ([4, 5], [0, 1], [2, 3])


def test_an_evaluation_without_a_score_names_the_commonest_fault(caplog):
    asyncio.run(evaluate(resolve({}), Runner(at_once, judge_is_down), TASKS[:4], step=0))
    assert "in 3 of 4 episodes: The judge refused request 1." in caplog.text
