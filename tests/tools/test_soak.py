"""Episodes against servers that crash, hang, flood, print rubbish or answer 429 on a tenth of their calls."""

import asyncio
import time
from collections import Counter

import psutil
import pytest
from servers.faulty import FAULTS
from servers.launch import faulty, journal, running, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import SessionLost, ToolFault, ToolPool


@pytest.mark.parametrize(("episodes", "rate"), [(24, 0.3), pytest.param(2000, 0.1, marks=pytest.mark.soak)])
async def test_every_episode_ends_with_right_answers_or_an_error_or_no_score(folder, episodes, rate):
    entries = {
        name: faulty(folder, "--rate", str(rate), "--seed", str(seed), name=name) for seed, name in enumerate("xy")
    }
    config = ToolsConfig(
        servers=server_file(folder, **entries),
        include=("x.add", "y.note"),
        stateful=("y",),
        call_timeout=1,
        max_sessions=8,
    )
    at_once = asyncio.Semaphore(16)

    async def episode(number):
        async with at_once, pool.session() as tools:
            try:
                calls = [("add", {"a": number, "b": 1}), ("add", {"a": number, "b": 2})]
                calls += [("note", {"text": f"n{number}"})] * 2 if number % 4 == 0 else []
                results = [await tools.call(*call) for call in calls]
            except SessionLost:
                return True
            except ToolFault:
                return False
        if not all(result.ok for result in results):  # a failure that the pool could not tell from the model's
            return True
        expected = [str(number + 1), str(number + 2), f"n{number}", f"n{number} n{number}"]
        assert [result.text.split("\n")[0].strip() for result in results] == expected[: len(calls)]
        assert all(len(result.text) < 8100 for result in results)
        return True

    async with ToolPool(config, folder / "logs") as pool:
        started, files = time.monotonic(), psutil.Process().num_fds()
        scored = sum(await asyncio.gather(*map(episode, range(episodes))))
    counts, met = pool.metrics(), Counter(call["fault"] for name in "xy" for call in journal(folder, name))
    print(f"{scored} of {episodes} scored in {time.monotonic() - started:.0f} s", dict(met), counts)
    assert set(met) == {"", *FAULTS} if episodes > 100 else len(met) > 3
    assert counts["tools/faults"] == episodes - scored and scored >= (0.8 if episodes > 100 else 0.25) * episodes
    assert not running(folder) and psutil.Process().num_fds() <= files
    assert len(asyncio.all_tasks()) <= 2  # this test and its deadline
    assert all(log.stat().st_size <= 2**22 for log in (folder / "logs").iterdir())
