"""Budgets, rate, concurrency, the cache and sessions, judged by what reached the server."""

import asyncio
import json
from itertools import pairwise

import pytest
from servers.launch import faulty, journal, running, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.tools import SessionLost, ToolPool


def pool_of(folder, **settings):
    return ToolPool(ToolsConfig(servers=server_file(folder, faulty=faulty(folder)), **settings))


async def test_a_budget_counts_what_was_sent_and_survives_a_resume(folder):
    async with pool_of(folder, budgets=("faulty=5",), read_only=("add",)) as pool, pool.session() as tools:
        for _ in range(3):
            await tools.call("add", {"a": 1, "b": 1, "fault": "429", "times": 1})
    resumed = pool_of(folder, budgets=("faulty=5",))
    resumed.restore(json.loads(json.dumps(pool.state())))
    async with resumed, resumed.session() as tools:
        results = await asyncio.gather(*(tools.call("echo", {"text": "a"}) for _ in range(8)), return_exceptions=True)
    assert len(journal(folder)) == 5
    assert [isinstance(result, RunStopped) and "tools.budgets" in str(result) for result in results].count(True) == 5


async def test_the_ledger_has_a_call_before_it_is_answered_and_no_checkpoint_lowers_it(folder):
    pool, ledger = pool_of(folder, budgets=("faulty=3",)), folder / "calls.json"
    pool.keep_ledger(ledger)
    async with pool, pool.session() as tools:
        await tools.call("echo", {"text": "a"})
        checkpoint = pool.state()
        hanging = asyncio.create_task(tools.call("echo", {"text": "a", "fault": "hang"}))
        while len(journal(folder)) < 2:
            await asyncio.sleep(0.02)
        resumed = pool_of(folder, budgets=("faulty=3",))
        resumed.keep_ledger(ledger)  # all that a kill at this moment would leave
        hanging.cancel()
    resumed.restore(checkpoint)
    async with resumed, resumed.session() as tools:
        await tools.call("echo", {"text": "a"})
        with pytest.raises(RunStopped, match="budget of 3"):
            await tools.call("echo", {"text": "a"})
    assert len(journal(folder)) == 3


async def test_a_checkpoint_without_a_ledger_counts_and_so_do_calls_without_a_budget(folder):
    pool, ledger = pool_of(folder), folder / "calls.json"
    pool.keep_ledger(ledger)
    pool.restore({"format": 1, "calls": {"faulty": 7, "gone": 2}})
    async with pool, pool.session() as tools:
        await tools.call("echo", {"text": "a"})
    assert json.loads(ledger.read_text()) == {"format": 1, "calls": {"faulty": 8, "gone": 2}}


async def test_a_call_that_cannot_be_counted_is_not_sent(folder):
    pool = pool_of(folder, budgets=("faulty=3",))
    pool.keep_ledger(folder / "no" / "such folder" / "calls.json")
    async with pool, pool.session() as tools:
        with pytest.raises(RunStopped, match="cannot be written"):
            await tools.call("echo", {"text": "a"})
    assert not journal(folder)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "calls": {"faulty": "3"}}', '{"format": 2}'])
def test_a_ledger_that_cannot_be_read_is_not_taken_for_no_calls(folder, text):
    (folder / "calls.json").write_text(text)
    with pytest.raises(UserError, match=r"calls.json (cannot be read|has format 2)"):
        pool_of(folder).keep_ledger(folder / "calls.json")


async def test_calls_keep_to_the_rate(folder):
    async with pool_of(folder, rate_limits=("faulty = 20",)) as pool, pool.session() as tools:
        started = asyncio.get_running_loop().time()
        await asyncio.gather(*(tools.call("echo", {"text": "a"}) for _ in range(9)))
    assert all(call["time"] >= started + index / 20 for index, call in enumerate(journal(folder)))


async def test_calls_overlap_up_to_the_limit_and_waiting_is_not_part_of_the_deadline(folder):
    async with pool_of(folder, max_concurrency=2, call_timeout=1.5) as pool, pool.session() as tools:
        await asyncio.gather(*(tools.call("echo", {"text": "a", "sleep": 0.4}) for _ in range(8)))
    times = [call["time"] for call in journal(folder)]
    assert all(later - earlier >= 0.4 for earlier, later in pairwise(times[::2]))
    assert min(later - earlier for earlier, later in pairwise(times)) < 0.4


async def test_a_tool_that_is_only_marked_read_only_is_not_cached(folder):
    async with pool_of(folder) as pool, pool.session() as tools:
        for _ in range(2):
            await tools.call("notes", {})
    assert len(journal(folder)) == 2


async def test_equal_reads_reach_the_server_once_until_a_write(folder):
    async with pool_of(folder, read_only=("add", "notes")) as pool, pool.session() as tools:
        await asyncio.gather(*(tools.call("add", call) for call in [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 4))
        assert len(journal(folder)) == 1 and pool.metrics()["tools/cache_hits"] == 7
        assert (await tools.call("notes", {})).text == ""
        await tools.call("note", {"text": "new"})
        assert (await tools.call("notes", {})).text == "new"


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({}, "abacab"),
        ({"read_only": ("ech*",)}, "abc"),
        ({"read_only": ("echo",), "cache_size": 2}, "abcb"),
        ({"read_only": ("echo",), "cache_size": 0}, "abacab"),
        ({"read_only": ("echo",), "stateful": ("faulty",)}, "abacab"),
    ],
)
async def test_the_cache_keeps_the_last_used_results_of_declared_reads(folder, settings, sent):
    async with pool_of(folder, **settings) as pool, pool.session() as tools:
        for text in "abacab":
            assert (await tools.call("echo", {"text": text})).text == text
    assert "".join(call["arguments"]["text"] for call in journal(folder)) == sent


async def test_a_cancelled_call_strands_neither_its_slot_nor_those_that_wait_for_its_result(folder):
    call = {"a": 1, "b": 2, "fault": "hang", "times": 1}
    async with pool_of(folder, max_concurrency=1, read_only=("add",)) as pool, pool.session() as tools:
        first, second = (asyncio.create_task(tools.call("add", call)) for _ in range(2))
        while not journal(folder):
            await asyncio.sleep(0.02)
        first.cancel()
        assert (await second).text == "3"


async def test_episodes_have_their_own_state_on_a_bounded_number_of_processes(folder):
    async def episode(name):
        async with pool.session() as tools:
            await asyncio.gather(*(tools.call("note", {"text": name}) for _ in range(2)))
            assert len(running(folder)) <= 2 * 2  # each has a supervisor
            return (await tools.call("notes", {})).text

    async with pool_of(folder, stateful=("faulty",), max_sessions=2) as pool:
        assert await asyncio.gather(*map(episode, "abcde")) == ["a a", "b b", "c c", "d d", "e e"]


async def test_an_episode_never_goes_on_with_state_that_a_crash_lost(folder):
    async with pool_of(folder, stateful=("faulty",)) as pool, pool.session() as tools:
        await tools.call("note", {"text": "a"})
        for arguments in ({"fault": "crash", "times": 1}, {}):
            with pytest.raises(SessionLost, match="status 11"):
                await tools.call("notes", arguments)


async def test_episodes_cancelled_at_any_moment_free_their_sessions(folder):
    async def episode(**arguments):
        async with pool.session() as tools:
            return await tools.call("note", {"text": "a", **arguments})

    async with pool_of(folder, stateful=("faulty",), max_sessions=1) as pool:
        for seconds in (0, 0.001, 0.01, 0.1, 0.3, 0.6):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(episode(fault="hang"), seconds)
        assert (await episode()).text == "a"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stateful": ("fault",)}, "tools.stateful names fault, .* The servers are faulty."),
        ({"budgets": ("other=3",)}, "tools.budgets names other"),
        ({"budgets": ("faulty=3", "faulty=4")}, "twice"),
        ({"rate_limits": ("5",)}, "server=number"),
        ({"rate_limits": ("faulty=0",)}, "above 0"),
        ({"rate_limits": ("faulty=nan",)}, "above 0"),
        ({"fault_patterns": ("(",)}, "no regular expression"),
        ({"fault_patterns": ("busy|",)}, "matches every error"),
    ],
)
def test_bad_settings_are_refused_before_any_server_starts(folder, settings, words):
    with pytest.raises(UserError, match=words):
        pool_of(folder, **settings)
