"""The MCP project's reference servers, which install_servers.sh installs."""

import asyncio
import json

import pytest
from servers.launch import server_file, third_party

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import ToolPool, ToolResult

pytestmark = pytest.mark.slow


async def test_three_reference_servers_in_one_pool(folder):
    repo = {"repo_path": str(folder / "repo")}
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    with third_party(folder) as entries:
        config = ToolsConfig(servers=server_file(folder, **entries), stateful=("everything",))
        async with ToolPool(config, folder / "logs") as pool:
            assert [tool.full_name for tool in pool.tools if tool.withheld] == ["git.git_reset"]
            assert "$schema" not in json.dumps(pool.schemas)

            async with pool.session() as tools:
                assert "T21:00:00+09:00" in (await tools.call("convert_time", noon)).text
                assert not (await tools.call("convert_time", noon | {"target_timezone": "Mars/Olympus"})).ok
                assert "Untracked files" in (await tools.call("git_status", repo)).text
                assert (await tools.call("git_add", repo | {"files": ["tea.txt"]})).ok
                assert "new file:   tea.txt" in (await tools.call("git_status", repo)).text
                assert not (await tools.call("git_show", repo | {"revision": "nowhere"})).ok
                assert "[image not shown]" in (await tools.call("get-tiny-image", {})).text
                assert not (await tools.call("get-sum", {"a": "x", "b": 1})).ok

            async def episode(number):
                async with pool.session() as tools:
                    echo = await tools.call("echo", {"message": str(number)})
                    assert echo == ToolResult(f"Echo: {number}", True)
                    return [(await tools.call("toggle-subscriber-updates", {})).text.split()[0] for _ in range(2)]

            # The switch belongs to the HTTP session, so each episode finds it off.
            assert await asyncio.gather(*map(episode, range(4))) == [["Started", "Stopped"]] * 4
            assert pool.metrics()["tools/retries"] == 0
