"""Servers that bend the protocol, and results that come in two forms."""

import dataclasses
import json

import pytest
from mcp.server import MCPServer
from servers.launch import faulty, free_port, listening, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.tools import ToolPool, ToolResult


def pool_of(folder, *flags, **settings):
    return ToolPool(ToolsConfig(servers=server_file(folder, odd=faulty(folder, *flags)), **settings), folder / "logs")


@pytest.mark.parametrize(("ending", "stateful"), [("fail", ()), ("leave", ("odd",)), ("answer", ())])
async def test_a_server_that_needs_initialize_first_is_probed_only_once(folder, ending, stateful):
    async with pool_of(folder, "--strict", ending, stateful=stateful) as pool, pool.session() as tools:
        assert await tools.call("add", {"a": 1, "b": 2, "fault": "crash", "times": 1}) == ToolResult("3", True)
    assert (folder / "logs/odd.log").read_text().count("expected initialize") == 1


async def test_an_http_server_that_hangs_up_on_the_probe_starts(folder):
    port = free_port()
    entry = faulty(folder, "--port", str(port), "--strict", "fail")
    with listening([entry["command"], *entry["args"]], port) as origin:
        config = ToolsConfig(servers=server_file(folder, odd={"url": origin}))
        async with ToolPool(config) as pool, pool.session() as tools:
            assert (await tools.call("add", {"a": 1, "b": 2})).text == "3"


async def test_an_odd_schema_costs_at_most_its_own_tool(folder, caplog):
    text = {"properties": {"text": {"type": "string"}}}
    usable = [
        {"name": "u_empty", "inputSchema": {}},
        {"name": "u_go", "inputSchema": {"type": "object", "properties": None, "required": None}},
        {"name": "u_none"},
        {"name": "u_output", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}, "icons": 7},
        {"name": "u_php", "inputSchema": {"type": "object", "properties": []}, "annotations": []},
        {"name": "u_untyped", "inputSchema": text},
    ]
    unusable = [{"name": "list", "inputSchema": {"type": "array"}}, {"name": "str", "inputSchema": "{}"}, 7]
    async with (
        pool_of(folder, "--tools", json.dumps(usable + unusable), allow=("odd.*",)) as pool,
        pool.session() as tools,
    ):
        assert (await tools.call("u_empty", {})).ok
    schemas = {schema["function"]["name"]: schema["function"]["parameters"] for schema in pool.schemas}
    assert list(schemas) == ["add", "echo", "note", "notes", "send_message", *(tool["name"] for tool in usable)]
    assert list(schemas.values())[5:] == [{"type": "object", "properties": {}}] * 5 + [{"type": "object", **text}]
    assert "the tool list is left out, as its schema is not valid MCP (inputSchema.type" in caplog.text
    assert "the tool str is left out" in caplog.text


async def test_structured_content_reaches_the_model_unless_the_text_is_a_copy(folder):
    data, dumped = {"shelves": ["oak", "pine"]}, '{"shelves": ["oak", "pine"]}'
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    async with pool_of(folder) as pool, pool.session() as tools:
        for content, structured, expected in [
            (["2 shelves."], data, f"2 shelves.\n{dumped}"),
            (["oak"], data, f"oak\n{dumped}"),
            ([""], data, dumped),
            ([" \n"], data, dumped),
            (None, data, dumped),
            (["Found:"], ["oak"], 'Found:\n{"result": ["oak"]}'),
            (["2 shelves.", '{"shelves":["oak","pine"]}'], data, '2 shelves.\n{"shelves":["oak","pine"]}'),
            (["A file"], {"content": "A file"}, "A file"),
            (["Done."], {}, "Done."),
            ([image], {"content": [image]}, "[image not shown]"),
            ([{"type": "resource", "resource": {"uri": "a://b/c", "text": ""}}], {}, "[empty file: a://b/c]"),
        ]:
            result = {"structuredContent": structured}
            if content is not None:
                result["content"] = [{"type": "text", "text": each} if type(each) is str else each for each in content]
            reply = json.dumps({"result": result})[::-1]
            assert (await tools.call("echo", {"text": "", "fault": "reply", "reply": reply})).text == expected


@dataclasses.dataclass
class Shelf:
    wood: str
    boards: int


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, "12"),
        (str, ""),
        (bool, True),
        (float, 1.5),
        (list[str], ["oak", "7"]),
        (list[list[int]], [[1, 2], [3]]),
        (dict[str, int], {"a": 1}),
        (Shelf, Shelf("oak", 2)),
        (list[Shelf], [Shelf("oak", 2), Shelf("pine", 3)]),
    ],
)
async def test_the_sdks_two_forms_of_a_result_are_shown_once(kind, value):
    def get():
        return value

    get.__annotations__["return"] = kind
    server = MCPServer("own", log_level=None)
    server.add_tool(get, name="both", structured_output=True)
    server.add_tool(get, name="text", structured_output=False)
    async with ToolPool(ToolsConfig(allow=("both", "text")), given=[server]) as pool, pool.session() as tools:
        assert await tools.call("both", {}) == await tools.call("text", {})
