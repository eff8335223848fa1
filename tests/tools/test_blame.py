"""A failed call costs its episode the score only if the server fails for others too."""

import asyncio
import json

import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from servers.launch import faulty, free_port, listening, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import RunStopped, SessionLost, ToolFault, ToolPool, ToolResult

GOOD_READ, GOOD_WRITE = ("add", {"a": 1, "b": 2}), ("note", {"text": "a"})


def pool_of(folder, *flags, **settings):
    return ToolPool(ToolsConfig(servers=server_file(folder, faulty=faulty(folder, *flags)), **settings))


def bad(fault, number=0):
    return "echo", {"text": str(number), "fault": fault}


def replying(reply):
    return "echo", {"text": "", "fault": "reply", "reply": json.dumps(reply)[::-1]}


async def episodes(pool, *calls, **options):
    """Each call's result or fault. They are made at once, each in an episode of its own."""

    async def episode(call):
        async with pool.session() as tools:
            return await tools.call(*call, **options)

    return await asyncio.gather(*map(episode, calls), return_exceptions=True)


def are_mistakes(results):
    return all(isinstance(result, ToolResult) and not result.ok for result in results)


def are_faults(results):
    return all(type(result) is ToolFault for result in results)


@pytest.mark.parametrize("fault", ["hang", "crash", "429"])
@pytest.mark.parametrize(("good", "count"), [(GOOD_READ, 10), (GOOD_WRITE, 4)])
async def test_the_last_calls_of_a_step_are_scored_though_no_other_is_answered_meanwhile(folder, fault, good, count):
    async with pool_of(folder, call_timeout=1) as pool:
        await episodes(pool, good)
        assert are_mistakes(await episodes(pool, *(bad(fault, number) for number in range(count))))
    assert pool.metrics()["tools/faults"] == 0


async def test_episodes_that_hang_in_every_turn_neither_excuse_each_other_nor_stop_the_run(folder):
    async def stubborn(number):
        async with pool.session() as tools:
            return [await tools.call(*bad("hang", f"{number}.{turn}")) for turn in range(3)]

    async with pool_of(folder, call_timeout=1, fault_patience=0.01) as pool:
        others = episodes(pool, ("note", {"text": "a", "sleep": 0.1}))
        *results, _ = await asyncio.gather(*map(stubborn, range(8)), others)
    assert all(map(are_mistakes, results))


@pytest.mark.parametrize("fault", ["hang", "crash", "429"])
async def test_a_server_that_has_answered_nobody_is_at_fault(folder, fault):
    async with pool_of(folder, call_timeout=0.5) as pool:
        assert are_faults(await episodes(pool, *(bad(fault, number) for number in range(3))))


async def test_a_quota_error_before_the_first_success_is_scored_until_other_episodes_get_one_too(folder):
    async with pool_of(folder) as pool:
        assert are_mistakes(await episodes(pool, bad("429")))
        assert are_faults(await episodes(pool, bad("429"), bad("429")))


async def test_a_server_that_begins_to_fail_for_many_is_at_fault(folder):
    async with pool_of(folder) as pool:
        await episodes(pool, GOOD_WRITE)
        assert are_faults(await episodes(pool, *(bad("429", number) for number in range(8))))


async def test_a_server_that_fails_a_call_which_once_worked_is_at_fault(folder):
    async with pool_of(folder) as pool:
        await episodes(pool, GOOD_READ)
        (folder / "faulty.jsonl.down").touch()
        assert are_faults(await episodes(pool, bad("crash")))


async def test_a_tool_whose_quota_is_spent_is_at_fault_though_the_servers_other_tools_work():
    server, quota = MCPServer("web", log_level="WARNING"), [None]

    def search(query: str) -> str:
        if not quota:
            raise ToolError("Quota exceeded")
        return str(quota.pop())

    for name, function in {"search": search, "clock": lambda: "noon"}.items():
        server.add_tool(function, name=name, annotations=ToolAnnotations(read_only_hint=True))
    async with ToolPool(ToolsConfig(retries=0), given=[server]) as pool:
        await episodes(pool, ("search", {"query": "tea"}))
        spent, other = await episodes(pool, ("search", {"query": "coffee"}), ("clock", {}))
    assert are_faults([spent]) and other.ok


async def test_the_same_time_out_in_every_episode_stops_the_run(folder):
    async with pool_of(folder, call_timeout=0.3, fault_patience=0.01) as pool:
        rounds = [await episodes(pool, *[bad("hang")] * 8) for _ in range(3)]
    assert are_mistakes(rounds[0])
    assert any(isinstance(stop, RunStopped) and "tools.call_timeout" in str(stop) for stop in rounds[-1])


async def test_of_the_reads_that_a_crash_met_only_the_guilty_one_fails(folder):
    innocent = [("add", {"a": number, "b": 0, "sleep": 0.2}) for number in range(3)]
    async with pool_of(folder) as pool:
        *others, guilty = await episodes(pool, *innocent, ("add", {"a": 0, "b": 0, "fault": "crash", "sleep": 0.1}))
    assert others == [ToolResult(text) for text in "012"] and are_mistakes([guilty])


async def test_a_call_that_waited_behind_anothers_hang_is_no_mistake(folder):
    async with pool_of(folder, "--serial", call_timeout=1) as pool:
        hung, read, write = await episodes(pool, bad("hang"), GOOD_READ, GOOD_WRITE)
    assert are_mistakes([hung]) and read == ToolResult("3") and are_faults([write])


async def test_a_call_that_waited_behind_a_hang_in_the_episodes_own_session_is_no_fault(folder):
    hang = "add", {"a": 0, "b": 0, "fault": "hang"}
    async with pool_of(folder, "--serial", stateful=("faulty",), call_timeout=0.5) as pool, pool.session() as tools:
        await tools.call(*GOOD_WRITE)
        endings = await asyncio.gather(tools.call(*hang), tools.call(*GOOD_READ), return_exceptions=True)
    assert list(map(type, endings)) == [SessionLost, SessionLost]


async def test_calls_that_waited_behind_their_own_episodes_hang_on_a_shared_server_are_mistakes(folder):
    async with pool_of(folder, "--serial", call_timeout=0.5, retries=0) as pool, pool.session() as tools:
        await tools.call(*GOOD_WRITE)
        hangs = (tools.call("add", {"a": number, "b": 0, "fault": "hang"}) for number in range(3))
        assert are_mistakes(await asyncio.gather(*hangs, return_exceptions=True))


async def test_a_hang_keeps_the_episodes_own_state_and_a_crash_ends_the_episode(folder):
    async with pool_of(folder, stateful=("faulty",), call_timeout=1) as pool, pool.session() as tools:
        await tools.call(*GOOD_WRITE)
        assert not (await tools.call(*bad("hang"))).ok
        assert (await tools.call("notes", {})).text == "a"
        with pytest.raises(SessionLost, match="status 11"):
            await tools.call(*bad("crash"))


async def test_an_environments_call_before_any_of_the_models_is_never_a_mistake(folder):
    async with pool_of(folder, call_timeout=0.5) as pool:
        await episodes(pool, GOOD_READ)
        assert are_faults(await episodes(pool, bad("hang"), hidden=True))


async def test_an_http_status_that_arguments_can_cause_is_scored_and_the_others_are_not(folder):
    port = free_port()
    entry = faulty(folder, "--port", str(port))
    with listening([entry["command"], *entry["args"]], port) as origin:
        servers = server_file(folder, faulty={"url": origin})
        async with ToolPool(ToolsConfig(servers=servers, retries=0)) as pool:
            await episodes(pool, GOOD_READ)
            assert are_mistakes(await episodes(pool, *(replying({"status": code}) for code in (403, 413, 500, 504))))
            assert are_faults(await episodes(pool, *(replying({"status": code}) for code in (401, 502, 503))))
