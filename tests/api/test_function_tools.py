import asyncio
import functools
import subprocess
import sys
import threading

import pytest
from mcp.server import MCPServer
from running import REPOSITORY

from mtgrpo_jax import ToolFault, UserError
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import RunStopped, ToolPool, ToolResult


def divide(a: int, b: int = 2) -> dict:
    """Divides.

    Whole numbers only.
    """
    return {"quotient": a // b}


async def echo(text):
    return text


def away() -> str:
    raise ToolFault("the service is down")


def hang() -> str:
    threading.Event().wait(30)


def calls(tools, *requests, **settings):
    async def run():
        async with ToolPool(ToolsConfig(retries=0, **settings), given=tools) as pool, pool.session() as session:
            return pool, [*await asyncio.gather(*(session.call(*each) for each in requests), return_exceptions=True)]

    return asyncio.run(run())


def test_a_function_is_described_by_its_signature_and_its_errors_are_observations(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdefgh")
    requests = [("divide", {"a": 7}), ("divide", {"a": 1, "b": 0}), ("divide", {"a": "x"})]
    pool, (good, zero, wrong, secret) = calls([divide, echo], *requests, ("echo", {"text": "sk-0123456789abcdefgh"}))
    properties = {"a": {"type": "integer"}, "b": {"default": 2, "type": "integer"}}
    assert pool.schemas[0]["function"] == {
        "name": "divide",
        "description": "Divides.\n\nWhole numbers only.",
        "parameters": {"type": "object", "properties": properties, "required": ["a"]},
    }
    assert (good.text, good.ok) == ('{"quotient": 3}', True)
    assert (zero.text.partition(":")[0], zero.ok) == ("ZeroDivisionError", False)
    assert not wrong.ok and "a: Input should be a valid integer" in wrong.text
    assert secret.ok and "0123456789" not in secret.text


def test_a_hang_is_an_error_for_the_model_and_stalls_no_other_call():
    _, (down, hung, other) = calls(
        [away, hang, echo], ("away", {}), ("hang", {}), ("echo", {"text": "hi"}), call_timeout=2
    )
    assert isinstance(down, ToolFault) and "the service is down" in str(down)
    assert hung == ToolResult("The call gave no result in 2 s.", ok=False)
    assert other.text == "hi"


@pytest.mark.parametrize("text", ["Unauthorized: not your order", "HTTP 429 Too Many Requests"])
def test_a_functions_own_error_is_the_models_whatever_its_text(text):
    def order() -> str:
        raise PermissionError(text)

    _, (result,) = calls([order], ("order", {}))
    assert result == ToolResult(f"PermissionError: {text}", ok=False)


def test_a_function_can_stop_the_run():
    def spend() -> str:
        raise RunStopped("The credit is used up.")

    _, (stop,) = calls([spend], ("spend", {}))
    assert isinstance(stop, RunStopped) and str(stop) == "The credit is used up."


def test_an_error_inside_a_functions_task_group_counts_as_the_functions_own():
    async def fail(number):
        raise [RunStopped("No credit."), ToolFault("Down."), KeyError("tea")][number]

    async def look(number: int) -> str:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail(number))

    _, (stop, fault, mistake) = calls([look], *(("look", {"number": number}) for number in range(3)))
    assert (type(stop), type(fault), mistake.text) == (RunStopped, ToolFault, "KeyError: 'tea'")


def test_functions_stand_beside_servers_given_as_a_dict():
    shop = {"command": sys.executable, "args": [REPOSITORY / "tests" / "servers" / "shop.py"]}
    _, results = calls([echo, {"mcpServers": {"shop": shop}}], ("price", {"title": "Emma"}), ("echo", {"text": "hi"}))
    assert [result.text for result in results] == ["700", "hi"]


def test_a_server_object_serves_as_it_is():
    server = MCPServer("own", log_level="WARNING")
    server.add_tool(echo)
    pool, (result,) = calls([server], ("echo", {"text": "hi"}), allow=("own.*",))
    assert (pool.tools[0].full_name, result.text) == ("own.echo", "hi")


SCRIPT = """
import asyncio, logging, pathlib, sys
from mcp.server import MCPServer
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import ToolPool

server = MCPServer("own")

@server.tool()
def look(text: str) -> str:
    raise KeyError(text)

async def main():
    pool = ToolPool(ToolsConfig(allow=("look",)), pathlib.Path(sys.argv[1]), [server])
    async with pool, pool.session() as tools:
        logging.getLogger("absl").info("Saving a checkpoint")
        print((await tools.call("look", {"text": "sk-0123456789abcdefgh"})).ok)

asyncio.run(main())
"""


def test_a_server_object_makes_no_library_talk_and_logs_to_a_masked_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdefgh")
    command = [sys.executable, "-c", SCRIPT, tmp_path]  # pytest's own log handlers would hide what the SDK sets up
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=REPOSITORY)
    assert (done.stdout, done.stderr) == ("False\n", "")
    assert "KeyError: '[secret]'" in (tmp_path / "in_process.log").read_text()


@pytest.mark.parametrize("tool", [[{"env": {"KEY": "hunter22"}}], functools.partial(max, "hunter22")])
def test_a_refusal_does_not_show_what_it_was_given(tool):
    with pytest.raises(UserError) as error:
        ToolPool(ToolsConfig(), given=[tool])
    assert "hunter22" not in str(error.value) and type(tool).__name__ in str(error.value)


@pytest.mark.parametrize(
    ("tools", "message"),
    [([lambda: 1], "Write it with def"), ([echo, echo], "the same name"), ([3], "A tool is a function")],
)
def test_what_is_no_tool_is_refused(tools, message):
    with pytest.raises(UserError, match=message):
        ToolPool(ToolsConfig(), given=tools)
