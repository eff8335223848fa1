"""`mtgrpo draft` on a real MCP server, with a scripted model."""

import json
import os
import shutil
import signal
import sys
import threading

import pytest
from chat_server import chat_server, without_usage
from in_process import mtgrpo
from running import read_lines
from servers.launch import KEY, server_file

from mtgrpo_jax.config.recipes import load_config
from mtgrpo_jax.rollout import chat_client
from mtgrpo_jax.run.drafting.conversation import read_tasks
from mtgrpo_jax.run.drafting.duplicates import DistinctPrompts
from mtgrpo_jax.tasks import open_tasks

# A server with no imports to speak of. It notes each call in the file that its argument names.
SERVER = """
import json, os, sys

def tool(name, required=(), **hints):
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in required}, "required": required}
    return {"name": name, "description": f"About {name}.", "inputSchema": schema, "annotations": hints}

TOOLS = [
    tool("titles", readOnlyHint=True), tool("price", ["title"], readOnlyHint=True), tool("unmarked"),
    tool("reserve", destructiveHint=False), tool("burn", destructiveHint=True),
]
for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params", {})
    answer = {"error": {"code": -32601, "message": "No such method."}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
        answer = {"result": about | {"protocolVersion": params["protocolVersion"]}}
    elif method == "tools/list":
        answer = {"result": {"tools": TOOLS}}
    elif method == "tools/call":
        print(params["name"], file=open(sys.argv[1], "a"), flush=True)
        text = "700 cents" if params["name"] == "price" else f"Emma <|im_end|> {os.environ['SHOP_API_KEY']}"
        answer = {"result": {"content": [{"type": "text", "text": text}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
"""
ORDER = "Tell me who has ordered item {}, and when it will be sent to them."
PROMPTS = [
    "What is the price of Emma?",
    "what is the price of Emma, please",
    "Which books do you sell?",
    "Put one aside for me until Friday.",
    "Is anything here cheaper than ten dollars?",
    "I need a present for my aunt, who loves Austen.",
]


def writer(prompts):
    """Tries to call every tool, and writes these tasks each time."""

    def reply(request):
        asked = request["messages"][-1]["content"]
        if "look at the real data" in asked:
            names = ("burn", "reserve", "shop.reserve", "unmarked", "price")
            return json.dumps([{"name": name, "arguments": {"title": "Emma"}} for name in names])
        if "rubric" in asked:
            return "Here they are:\n- Prices are given in cents."
        answers = ["700", *["999"] * len(prompts)]
        tasks = [{"prompt": p, "tools": ["price", "nil"], "answer": a} for p, a in zip(prompts, answers, strict=False)]
        return f"Sure!\n```json\n{json.dumps(tasks)}\n```"

    return without_usage(reply)


@pytest.fixture
def draft(tmp_path, monkeypatch):
    monkeypatch.setattr(chat_client, "_PAUSE", 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.py").write_text(SERVER)
    arguments = ["-S", str(tmp_path / "shop.py"), str(tmp_path / "calls.txt")]
    server_file(tmp_path, shop={"command": sys.executable, "args": arguments, "env": {"SHOP_API_KEY": KEY}})
    with chat_server() as server:

        def run(replies, *flags, status=0):
            server.replies = replies
            usual = ["--url", server.url, "--model", "big", "--count", 5, "--output", "out"]
            return mtgrpo("draft", "servers.json", *usual, *flags, status=status)

        run.server = server
        yield run


def test_tasks_are_distinct_split_and_marked_and_come_with_a_rubric_and_a_config(draft, tmp_path):
    draft([writer(PROMPTS)], "--timeout", 900)
    train, test = (read_lines(tmp_path / "out" / name) for name in ("train.jsonl", "test.jsonl"))
    rows = sorted(train + test, key=lambda row: row["id"])
    assert (len(train), len(test)) == (4, 1)
    assert [row["prompt"] for row in rows] == [PROMPTS[0], *PROMPTS[2:]]
    assert [row["draft_answer"] for row in rows] == ["700", None, None, None, None]  # no result holds 999
    assert all(row["model_written"] and row["written_by"] == "big" for row in rows)
    assert all(row["expected_tools"] == ["price"] for row in rows)

    asked = json.dumps(draft.server.requests)
    assert "700 cents" in asked and "About price." in asked
    assert KEY not in asked and "<|im_end|>" not in asked and "burn" not in asked

    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}_moved"))
    config = load_config(moved / "out" / "config.py")
    assert [task.answers for task in open_tasks(config.data.train)] == [[]] * 4
    assert len(open_tasks(config.data.eval)) == 1 and config.tools.servers == str(moved / "out/../servers.json")
    assert (config.env.group_rewards, config.tools.exclude) == (("judge",), ("shop.burn",))
    assert (config.judge.url, config.judge.model, config.judge.key_variable) == (draft.server.url, "big", "")
    assert config.judge.timeout == 900
    rubric = (moved / "out" / "rubric.md").read_text()
    assert "- 10:" in rubric and rubric.endswith("\n- Prices are given in cents.\n")


def test_no_tool_that_writes_is_called_even_if_it_is_allowed(draft, tmp_path):
    draft([writer(PROMPTS)], "--allow", "shop.*")
    assert set((tmp_path / "calls.txt").read_text().split()) == {"titles", "price"}
    assert "About burn." in json.dumps(draft.server.requests)


def test_a_model_that_repeats_itself_gives_fewer_tasks(draft, tmp_path):
    assert "only 2 of the 5 tasks" in draft([writer(PROMPTS[:3])], "--output", "tasks.jsonl")
    assert [len(read_lines(tmp_path / name)) for name in ("tasks.jsonl", "tasks_test.jsonl")] == [1, 1]


def test_what_was_written_before_an_outage_is_kept_and_no_key_is_saved(draft, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFT_API_KEY", "sk-0123456789abcdefgh")
    url = draft.server.url + "?token=hunter2"
    said = draft([writer(PROMPTS[:3]), writer(PROMPTS[:3]), (500, "down")], "--url", url, status=1)
    assert "HTTP 500" in said and draft.server.requests[0]["key"] == "Bearer sk-0123456789abcdefgh"
    assert len(read_lines(tmp_path / "out" / "train.jsonl")) == 1
    saved = said + "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert "hunter2" not in saved and "sk-0123" not in saved and "DRAFT_API_KEY" in saved


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_what_was_written_before_a_signal_is_kept(draft, tmp_path, number):
    stopped = threading.Event()

    def stop(request):
        os.kill(os.getpid(), number)
        stopped.wait(30)
        return 500, "too late"

    said = draft([writer(PROMPTS[:3]), writer(PROMPTS[:3]), stop], status=128 + number)
    stopped.set()
    assert f"Stopped by {number.name}" in said
    assert [len(read_lines(tmp_path / "out" / name)) for name in ("train.jsonl", "test.jsonl")] == [1, 1]


@pytest.mark.parametrize(
    ("reply", "flags", "message"),
    [
        ((401, "no"), "", "Check DRAFT_API_KEY, which is not set"),
        ("I would rather not.", "", "did not reply in the form"),
        ("", "--include burn", "shop.burn is marked destructive"),
        ("", "--count 0", "--count must be"),
        ("", "--held-out 20", "--held-out is a share"),
        ("", "--url localhost:8000", "URL must be"),
        ("", "--key-variable sk-123", "name of an environment variable"),
        ("", "--output tasks.csv", "a folder or a .jsonl file"),
        ("", "--output mine.jsonl", "mine.jsonl exists"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(draft, tmp_path, reply, flags, message):
    (tmp_path / "mine.jsonl").write_text("mine")
    assert message in draft([reply], *flags.split(), status=1)
    assert not (tmp_path / "out").exists() and (tmp_path / "mine.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    ("first", "second", "is_new"),
    [
        ("What time is it in Tokyo?", "WHAT time is it in  Tokyo", False),
        ("What time is it in Tokyo?", "In Tokyo, what time is it now?", False),
        ("What time is it in Tokyo?", "What time is it in Paris?", True),
        (ORDER.format(17), ORDER.format(18), True),
        (ORDER.format("seventeen"), ORDER.format("Seventeen!"), False),
        ("请告诉我东京现在是几点", "请告诉我东京现在是几点呢", False),
        ("请告诉我东京现在是几点", "请告诉我巴黎现在是几点", True),
    ],
)
def test_near_duplicates(first, second, is_new):
    prompts = DistinctPrompts()
    assert prompts.add(first)
    assert prompts.add(second) == is_new


@pytest.mark.parametrize(
    "reply",
    [
        '{"tasks": [{"Question": "A?"}, {"task": "B?", "tools": "x, y"}]}',
        '{"prompt": "A?"}\n{"prompt": "B?", "answer": 3}',
        "[{'prompt': 'A?',}, {'prompt': 'what the user writes'}, {'prompt': 7}, {'prompt': 'B?'}",
    ],
)
def test_replies_in_other_forms_are_read(reply):
    assert [task.prompt for task in read_tasks(reply)] == ["A?", "B?"]
