"""What a running server's tools become: its file's lists, and what a run asks about them."""

import ast
import json
import shlex

import pytest
from mcp.server import MCPServer
from servers.launch import KEY, faulty, server_file

from mtgrpo_jax import Trainer
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tools import ToolPool

USUAL = ["add", "echo", "note", "notes"]


def marked(name, **hints):
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints}


MERGE, PUSH = marked("merge", title="Merge"), marked("push", readOnlyHint=False)


async def started(folder, tools=(), keys=None, **settings):
    entry = faulty(folder, "--tools", json.dumps(tools)) | (keys or {})
    pool = ToolPool(ToolsConfig(servers=server_file(folder, hub=entry), **settings))
    async with pool:
        return pool


def names(pool):
    return [schema["function"]["name"] for schema in pool.schemas]


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"disabledTools": ["note"]}, ["add", "echo", "notes"]),
        ({"disabled_tools": ["note*"], "tools": ["*"]}, ["add", "echo"]),
        ({"enabledTools": ["add", "send_message"], "disabledTools": []}, ["add"]),
        ({"includeTools": ["add", "echo"], "excludeTools": ["add"]}, ["echo"]),
        ({"tools": ["notes"]}, ["notes"]),
    ],
)
async def test_the_server_files_lists_choose_tools_and_lift_no_guard(folder, keys, offered):
    assert names(await started(folder, keys=keys)) == offered


async def test_a_list_of_the_file_that_is_empty_stale_or_contradicted_says_so(folder, caplog):
    with pytest.raises(UserError, match='add is not in "enabledTools" of the server file'):
        (await started(folder, keys={"enabledTools": []})).check_offer()
    pool = await started(folder, keys={"disabledTools": ["ecko", "add"]}, include=("add", "echo"))
    assert names(pool) == ["echo"]
    assert "names ecko, which it lacks. Did you mean echo?" in caplog.text and "name hub.add, but" in caplog.text


async def test_a_list_for_the_whole_file_holds_for_each_server(folder, caplog):
    document = {"mcpServers": {"hub": faulty(folder)}, "tools": {"exclude": ["hub__note", "echo", "run_shell_command"]}}
    async with ToolPool(ToolsConfig(), given=[document]) as pool:
        assert names(pool) == ["add", "notes"] and "run_shell_command" not in caplog.text


def pasted(question):
    """The settings after pasting the question's last line."""
    tools = load_config(find_config("smoke"), shlex.split(question.splitlines()[-1])).tools
    return {name: getattr(tools, name) for name in ("allow", "stateful", "shared")}


async def test_a_run_asks_once_and_the_printed_line_answers_it(folder):
    tools = [MERGE, PUSH, marked("drop, table"), marked("wipe", destructiveHint=True), marked("left_out")]
    pool = await started(folder, tools, allow=("push",), exclude=("left_out",))
    assert names(pool) == [*USUAL, "push"]
    with pytest.raises(UserError, match="wipe is marked destructive") as refusal:
        pool.check_offer()
    answer = pasted(str(refusal.value))
    assert answer == {"allow": ("push", "hub.drop, table", "hub.merge", "hub.wipe"), "stateful": ("hub",), "shared": ()}
    answered = await started(folder, tools, exclude=("left_out",), **answer)
    answered.check_offer()
    assert [tool.remote_name for tool in answered.tools if tool.withheld] == ["left_out", "send_message"]


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"include": ("add", "notes")}, ""),
        ({"include": ("add", "note")}, "--config.tools.stateful=hub"),
        ({"include": ("merge",)}, "--config.tools.allow=hub.merge --config.tools.stateful=hub"),
        ({"shared": ("hub",)}, "--config.tools.allow=hub.merge"),
        ({"allow": ("hub.*",), "shared": ("hub",)}, ""),
        ({"read_only": ("hub.*",)}, ""),
    ],
)
async def test_only_what_is_undecided_is_asked(folder, settings, line):
    pool = await started(folder, [MERGE], **settings)
    assert pool.open_question().rpartition("\n")[2].strip() == line


async def test_functions_and_an_environments_own_servers_are_not_asked_about(folder):
    def drop_table() -> str:
        return "done"

    own = server_file(folder, hub=faulty(folder, "--tools", json.dumps([marked("plain"), MERGE])))
    async with ToolPool(ToolsConfig(), given=[drop_table], environment_file=own) as pool:
        pool.check_offer()
    assert names(pool) == [*USUAL, "plain", "drop_table"]


def test_a_trainer_stops_for_a_server_object_and_prints_settings_that_share_it(tmp_path):
    server = MCPServer("db", log_level="WARNING")
    server.add_tool(lambda: "done", name="drop_table")
    trainer = Trainer("random:qwen3", [{"prompt": "Hi", "answer": "x"}], tools=[server], workdir=tmp_path)
    with pytest.raises(UserError, match=r"db\.drop_table is not marked") as refusal:
        trainer.train()
    settings = ast.literal_eval(str(refusal.value).partition("settings=")[2].splitlines()[0])
    assert settings == {"tools.allow": ["db.drop_table"], "tools.shared": ["db"]}


def test_a_server_is_not_both_stateful_and_shared(folder):
    with pytest.raises(UserError, match="hub is in both"):
        ToolPool(ToolsConfig(server_file(folder, hub=faulty(folder)), stateful=("hub",), shared=("hub",)))


async def test_a_password_that_is_a_plain_word_leaves_a_schema_callable(folder):
    kind = {"type": "string", "enum": ["postgres", "mysql", KEY], "default": "postgres"}
    schema = {"type": "object", "properties": {"kind": kind, "login": {"default": "postgres"}}}
    env = {"PGPASSWORD": "postgres", "A_KEY": KEY}
    pool = await started(folder, [{"name": "db", "inputSchema": schema}], {"env": env}, include=("db",), allow=("db",))
    assert pool.schemas[0]["function"]["parameters"]["properties"] == {
        "kind": kind | {"enum": ["postgres", "mysql", "[secret]"]},
        "login": {"default": "[secret]"},
    }
