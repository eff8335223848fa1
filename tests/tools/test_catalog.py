"""What the model is offered."""

import pytest
from mcp.types import Tool, ToolAnnotations

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.tools.catalog import catalog


def tool(name, description="", schema=None, **hints):
    return Tool(name=name, description=description, input_schema=schema or {}, annotations=ToolAnnotations(**hints))


LISTED = {
    "web": [tool("search"), tool("fetch"), tool("wipe", destructive_hint=True)],
    "chat": [tool("search"), tool("post_message"), tool("wipe", destructive_hint=True)],
}


def offered(listed=LISTED, **settings):
    return [tool.name for tool in catalog(listed, ToolsConfig(**settings), str) if not tool.withheld]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["fetch", "web.search", "chat.search"]),
        ({"include": ("web.*",)}, ["fetch", "search"]),
        ({"include": ("search", "post_message"), "exclude": ("web.search",)}, ["search"]),
        ({"read_only": ("*",), "exclude": ("search",)}, ["fetch"]),
        ({"allow": ("post_message", "web.wipe"), "exclude": ("search",)}, ["fetch", "wipe", "post_message"]),
    ],
)
def test_tools_are_chosen_by_name_and_only_allow_lifts_the_guard(settings, names):
    assert offered(**settings) == names


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"exclude": ("serch",)}, "tools.exclude names serch.*Did you mean search"),
        ({"allow": ("post_*",)}, "by its own name"),
        ({"allow": ("wipe",)}, "Choose from web.wipe, chat.wipe"),
    ],
)
def test_a_name_that_is_unknown_or_too_broad_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        offered(**settings)


def test_a_tool_that_runs_only_as_a_task_is_not_offered(caplog):
    kinds = ["forbidden", "optional", "required"]
    listed = {"a": [Tool(name=kind, input_schema={}, execution={"taskSupport": kind}) for kind in kinds]}
    assert offered(listed) == offered(listed, allow=("required",)) == kinds[:2]
    assert "only as an MCP task" in caplog.text


def test_tools_that_post_are_told_from_those_that_read_posts():
    names = "slack_post_message chat_postMessage conversations_add_message slack_reply_to_thread send-email"
    names += " find_and_send"
    posting = [*map(tool, [*names.split(), "create_issue", "create_post"]), tool("say", "Sends a message to a room.")]
    harmless = ["add", "create_order", "get_post", "list_messages", "postcode", "slack_get_thread_replies"]
    assert offered({"a": [*posting, *map(tool, harmless)]}) == harmless


@pytest.mark.parametrize(
    ("name", "hints", "is_offered"),
    [
        ("merge_pull_request", {"title": "Merge pull request"}, False),
        ("push_files", {"read_only_hint": False}, False),
        ("put", {"idempotent_hint": True}, False),
        ("browse", {"open_world_hint": True}, False),
        ("append", {"destructive_hint": False}, True),
        ("append", {}, True),
        ("send_message", {"destructive_hint": False}, False),
        ("post_search", {"read_only_hint": True}, True),
        ("create_message_preview", {"read_only_hint": True, "destructive_hint": True}, True),
    ],
)
def test_a_tool_with_annotations_is_destructive_unless_they_say_otherwise(name, hints, is_offered):
    listed = {"a": [tool(name, **hints)]}
    assert offered(listed) == [name] * is_offered
    assert offered(listed, allow=(name,)) == [name]


def test_calling_a_whole_server_read_only_does_not_cover_a_tool_that_says_it_destroys():
    tools = catalog(LISTED, ToolsConfig(read_only=("web.*",)), str, users_servers=["web"])
    found = {tool.remote_name: (tool.cached, tool.undecided) for tool in tools if tool.server == "web"}
    assert found == {"fetch": (True, False), "search": (True, False), "wipe": (False, True)}


def test_a_glob_does_not_cache_a_tool_that_says_it_writes_but_its_own_name_does():
    listed = {"fs": [tool("ls"), tool("mkdir", read_only_hint=False, destructive_hint=False)]}

    def cached(*names):
        tools = catalog(listed, ToolsConfig(read_only=names), str, users_servers=["fs"])
        return [tool.name for tool in tools if tool.cached or tool.read_only]

    assert (cached("fs.*"), cached("fs.*", "mkdir")) == (["ls"], ["ls", "mkdir"])


def test_schemas_lose_annotations_but_keep_properties_and_data_called_title():
    book = {"title": "Book", "properties": {"title": {"title": "Title", "type": "string"}}, "required": ["title"]}
    choice = {"anyOf": [{"$ref": "#/$defs/title", "title": "B"}], "default": {"title": "Emma"}}
    schema = {"$schema": "x", "title": "Arguments", "$defs": {"title": book}, "properties": {"properties": choice}}
    (found,) = catalog({"a": [tool("buy", "Buys.\n\n    Now.\n    ", schema)]}, ToolsConfig(), str)
    assert found.schema["function"] == {
        "name": "buy",
        "description": "Buys.\n\nNow.",
        "parameters": {
            "type": "object",
            "properties": {"properties": {"anyOf": [{"$ref": "#/$defs/title"}], "default": {"title": "Emma"}}},
            "$defs": {"title": {"properties": {"title": {"type": "string"}}, "required": ["title"]}},
        },
    }
