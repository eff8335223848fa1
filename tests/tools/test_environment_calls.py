"""What an environment and its own server can do unseen by the model: hidden calls, state and marked faults."""

import json

import pytest
from servers.launch import KEY, faulty, journal, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tools import ToolFault, ToolPool
from mtgrpo_jax.tools.faults import FaultPatterns


def pool_of(folder, **settings):
    return ToolPool(ToolsConfig(servers=server_file(folder, faulty=faulty(folder)), **settings))


async def test_only_a_hidden_call_reaches_a_withheld_tool(folder):
    async with pool_of(folder, exclude=("note",)) as pool, pool.session() as tools:
        for name in ("note", "faulty.note", "send_message"):
            assert not (await tools.call(name, {"text": "no", "hidden": True})).ok
        assert not journal(folder)
        for name in ("note", "faulty.note", "send_message"):
            assert (await tools.call(name, {"text": "yes"}, hidden=True)).ok
        assert (await tools.call("notes", {})).text == "yes yes"


async def test_state_travels_with_one_episodes_calls_and_outlives_a_crash(folder):
    async with (
        pool_of(folder, read_only=("add",)) as pool,
        pool.session() as one,
        pool.session() as other,
        pool.session() as plain,
    ):
        one.set_state("faulty", ["one"])
        other.set_state("faulty", [])
        for tools in (plain, one, other, other):  # the cache would answer all but the first
            await tools.call("add", {"a": 1, "b": 2})
        await one.call("notes", {"fault": "crash", "times": 1})
        assert [tools.state("faulty") for tools in (one, other, plain)] == [["one", "add", "notes"], ["add"] * 2, None]
        assert pool.metrics()["tools/restarts"] == 1
        with pytest.raises(UserError, match=r"no server falty. Did you mean faulty"):
            one.set_state("falty", [])


async def test_a_server_can_mark_a_result_as_its_own_fault(folder):
    result = {"content": [{"type": "text", "text": f"Disk full at {KEY}"}], "_meta": {"mtgrpo/fault": True}}
    async with pool_of(folder) as pool, pool.session() as tools:
        with pytest.raises(ToolFault, match=r"Disk full at \[secret\]"):
            await tools.call("echo", {"text": "", "fault": "reply", "reply": json.dumps({"result": result})[::-1]})


@pytest.mark.parametrize(("kind", "is_fault"), [("NETWORK", True), ("SERVER", True), ("NOT_FOUND", False)])
def test_polygons_outages_are_faults_though_they_come_as_ordinary_results(kind, is_fault):
    assert FaultPatterns(None).match(f"Error [{kind}]: sorry", ok=True, call="call_api{}") == is_fault
