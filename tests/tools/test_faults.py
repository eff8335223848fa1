"""A broken server costs an episode its score; a model's mistake is text for the model."""

import asyncio
import json
import time

import pytest
from servers.launch import KEY, faulty, free_port, journal, listening, running, server_file

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import RunStopped, SeveralErrors, UserError
from mtgrpo_jax.tools import ToolFault, ToolPool, ToolResult
from mtgrpo_jax.tools.faults import FaultPatterns

OBJECT = {"type": "object"}


def pool_of(folder, entry=None, **settings):
    servers = server_file(folder, faulty=entry or faulty(folder))
    return ToolPool(ToolsConfig(servers=servers, **settings), folder / "logs")


def replying(reply, **arguments):
    return {"text": "", "fault": "reply", "reply": json.dumps(reply)[::-1], **arguments}


def result(text, error=True):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": error}}


@pytest.mark.parametrize("fault", ["crash", "freeze", "endless"])
async def test_a_read_is_repeated_on_a_new_process(folder, fault):
    timeout = 1 if fault == "freeze" else 60
    async with pool_of(folder, call_timeout=timeout) as pool, pool.session() as tools:
        assert await tools.call("add", {"a": 2, "b": 3, "fault": fault, "times": 1}) == ToolResult("5", True)
    assert len({call["pid"] for call in journal(folder)}) == 2
    counts = pool.metrics()
    assert [counts[f"tools/{name}"] for name in ("calls", "retries", "restarts", "faults")] == [1, 1, 1, 0]
    assert not any(pool.metrics().values())


@pytest.mark.parametrize(("fault", "timeout", "cause"), [("crash", 60, "ended"), ("hang", 0.5, "no result")])
async def test_a_write_that_may_have_happened_is_not_repeated(folder, fault, timeout, cause):
    async with pool_of(folder, call_timeout=timeout) as pool, pool.session() as tools:
        failed = await tools.call("note", {"text": "once", "fault": fault, "times": 1})
        assert not failed.ok and cause in failed.text
        assert len(journal(folder)) == 1
        assert (await tools.call("add", {"a": 1, "b": 1})).text == "2"
    assert pool.metrics()["tools/errors"] == 1


async def test_an_error_from_a_tool_repeats_only_a_read_or_an_idempotent_call_after_growing_pauses(folder):
    put = {"name": "put", "annotations": {"idempotentHint": True, "destructiveHint": False}, "inputSchema": OBJECT}
    entry = faulty(folder, "--tools", json.dumps([put]))
    async with pool_of(folder, entry, allow=("send_message",)) as pool, pool.session() as tools:
        assert await tools.call("add", {"a": 1, "b": 2, "fault": "429", "times": 2}) == ToolResult("3", True)
        assert (await tools.call("put", {"fault": "disk", "times": 1})).ok
        for name, fault, words in [
            ("note", "disk", "Disk quota"),
            ("echo", "429", "429"),
            ("send_message", "429", "429"),
        ]:
            assert words in (await tools.call(name, {"text": name, "fault": fault, "times": 1})).text
    writes = [call["tool"] for call in journal(folder) if call["tool"] != "add"]
    assert writes == ["put", "put", "note", "echo", "send_message"]
    first, second, third, *_ = (call["time"] for call in journal(folder))
    assert second - first >= 0.2 and third - second >= 0.4


async def test_a_write_that_arrived_over_http_is_not_repeated(folder):
    port = free_port()
    entry = faulty(folder, "--port", str(port))
    with listening([entry["command"], *entry["args"]], port) as origin:
        async with pool_of(folder, {"url": origin}) as pool, pool.session() as tools:
            refusal = {"status": 400, "error": {"code": -32600, "message": "App is not enabled"}}
            with pytest.raises(ToolFault, match="HTTP 400 Bad Request: App is not enabled"):
                await tools.call("note", replying(refusal, times=1), hidden=True)
            with pytest.raises(ToolFault, match="ConnectError"):  # of the request that would resume the answer
                await tools.call("note", replying({"stream": True}, times=1))
    assert len(journal(folder)) == 2 and pool.metrics()["tools/retries"] == 0


def test_every_bad_setting_is_reported(folder):
    settings = {"fault_patterns": ("(", "x*", "a{99999999999}"), "stateful": ("b", "c"), "shared": ("d",)}
    with pytest.raises(SeveralErrors) as found:
        ToolPool(ToolsConfig(servers=server_file(folder, a=faulty(folder)), **settings))
    named = sorted(str(error).split()[0] for error in found.value.errors)
    assert named == [*["tools.fault_patterns:"] * 3, "tools.shared", *["tools.stateful"] * 2]


async def test_every_server_that_will_not_start_is_reported(folder):
    servers = server_file(folder, a={"command": "false"}, b={"command": "no-such-program"})
    with pytest.raises(SeveralErrors) as found:
        await ToolPool(ToolsConfig(servers=servers)).__aenter__()
    assert [str(error).split()[1] for error in found.value.errors] == ["a", "b"]


async def test_one_slow_call_does_not_restart_a_server_that_answers_others(folder):
    async with pool_of(folder, call_timeout=1) as pool, pool.session() as tools:
        slow = asyncio.create_task(tools.call("echo", {"text": "", "fault": "hang"}))
        await tools.call("note", {"text": "a", "sleep": 0.1})
        assert not (await slow).ok
        assert (await tools.call("note", {"text": "b"})).text == "a b"


async def test_a_server_that_died_while_idle_costs_no_call(folder):
    async with pool_of(folder, retries=0) as pool, pool.session() as tools:
        next(process for process in running(folder) if "supervisor.py" not in " ".join(process.cmdline())).kill()
        while running(folder):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        assert await tools.call("note", {"text": "a"}) == ToolResult("a", True)


async def test_lasting_faults_stop_the_run_with_the_servers_words(folder):
    async with pool_of(folder, fault_patience=1.5) as pool, pool.session() as tools:
        (folder / "faulty.jsonl.down").touch()
        started = time.monotonic()
        with pytest.raises(RunStopped, match=r"(?s)faulty.*fault_patience.*The database is down"):
            while True:
                with pytest.raises(ToolFault):
                    await tools.call("note", {"text": "a", "fault": "crash"}, hidden=True)
        assert time.monotonic() - started >= 1.5
    log = (folder / "logs/faulty.log").read_text()
    assert "Segmentation fault, with key [secret]" in log and KEY not in log


async def test_two_faults_with_a_long_step_between_them_stop_nothing(folder):
    async with pool_of(folder, fault_patience=0.1, retries=0) as pool, pool.session() as tools:
        for _ in range(2):
            with pytest.raises(ToolFault):
                await tools.call("echo", {"text": "", "fault": "429"}, hidden=True)
            await asyncio.sleep(0.2)


async def test_noise_and_odd_answers_reach_the_model_as_plain_text(folder):
    async with pool_of(folder, max_result_chars=20) as pool, pool.session() as tools:
        assert await tools.call("add", {"a": 1, "b": 2, "fault": "rubbish"}) == ToolResult("3", True)
        flood = await tools.call("add", {"a": 1, "b": 2, "fault": "flood"})
        assert flood.text == "3" + " " * 19 + f"\n[cut: {2**21 - 19} more characters]"
        for reply, expected in [
            ({"result": {"content": []}}, ToolResult("", True)),
            ({"result": {"content": [], "structuredContent": {"é": 1}}}, ToolResult('{"é": 1}', True)),
            (result("half \ud83d", error=False), ToolResult("half ?", True)),
            (result("Read on rate limits", error=False), ToolResult("Read on rate limits", True)),
            (result(f"0123456789{KEY}"), ToolResult("0123456789[secret]", False)),
            ({"error": {"code": -32602, "message": "Bad date"}}, ToolResult("Bad date", False)),
            ({"result": {"content": 7}}, ToolResult("The tool's answer co\n[cut: 16 more characters]", False)),
        ]:
            assert await tools.call("echo", replying(reply)) == expected


async def test_calls_that_no_server_could_take_are_answered_without_one(folder):
    deep = []
    for _ in range(2000):
        deep = [deep]
    async with pool_of(folder) as pool, pool.session() as tools:
        for name, arguments, words in [
            ("ad", {}, "There is no tool ad. Did you mean add?"),
            ("send_message", {"text": "hi"}, "There is no tool send_message."),
            ("add", [1, 2], "JSON object"),
            ("add", {"a": 1}, "Missing arguments: b."),
            ("echo", {"text": "\ud83d"}, "cannot carry"),
            ("echo", {"text": float("nan")}, "cannot carry"),
            ("echo", {"text": deep}, "nested"),
        ]:
            answer = await tools.call(name, arguments)
            assert not answer.ok and words in answer.text
    assert not journal(folder)


async def test_a_users_patterns_replace_the_defaults(folder):
    async with pool_of(folder, fault_patterns=(r"E\d+ busy",)) as pool, pool.session() as tools:
        assert not (await tools.call("echo", {"text": "", "fault": "429"}, hidden=True)).ok
        with pytest.raises(ToolFault, match="E7 busy"):
            await tools.call("echo", replying(result("E7 busy")), hidden=True)
    assert len(journal(folder)) == 2


@pytest.mark.parametrize(
    ("text", "ok", "call", "fault"),
    [
        ("Request failed with status code 429", False, "", True),
        ("Client error '401 Unauthorized' for url", False, "", True),
        ("You exceeded your current quota", False, "", True),
        ("Your API key is invalid.", False, "", True),
        ('{"Error Message": "Invalid API KEY."}', True, "", True),
        ('{"ok":false,"error":"ratelimited"}', True, "", True),
        ("Rate limit exceeded", False, 'search{"limit": 5}', True),
        ("HTTP 429 Too Many Requests", False, 'order{"id": 429}', True),
        ("Error: 429 is no order", False, 'order{"id": 429}', False),
        ("No page on rate limits", False, 'search{"q": "Rate limits"}', False),
        ('File "x.py", line 401: bad quotation', False, "", False),
        ("SyntaxError: invalid token", False, "", False),
        ("The fishing quota of 1983", True, "", False),
    ],
)
def test_default_patterns_tell_refusals_from_mistakes_and_echoes(text, ok, call, fault):
    assert FaultPatterns(None).match(text, ok=ok, call=call) == fault


@pytest.mark.parametrize(
    "text",
    [
        "no such column: quota_year",
        "no such column: quota",
        "no such table: rate_limits",
        "no such column: status_429",
        "Unknown column 'quota_exceeded' in 'field list'",
        'column "unauthorized" does not exist',
        "KeyError: 'throttled'",
        "NOT NULL constraint failed: plans.rate_limit",
        "Cannot open quota.csv: the limit is 5 files",
        "sales_quota must be above its limit",
        "unauthorized_users is a view",
        "Bad value for rate_limit_days",
        "No quota is set for that region",
    ],
)
def test_a_name_in_an_error_is_no_fault(text):
    assert not FaultPatterns(None).match(text, ok=False, call="report{}")


@pytest.mark.parametrize(
    "text",
    [
        "Disk quota exceeded",
        '{"code": "insufficient_quota"}',
        "quotaExceeded",
        "DAILY_QUOTA_EXHAUSTED",
        "Resource has been exhausted (e.g. check quota).",
        "Your monthly quota has been used up",
        "userRateLimitExceeded",
        '{"type": "rate_limit_error"}',
        "openai.RateLimitError",
        "You are being rate-limited.",
        "ThrottlingException",
        "UnauthorizedError",
        'SyntaxError: "Unauthorized" is not valid JSON',
        "KeyError: 'results' in {'detail': 'Quota exceeded'}",
    ],
)
def test_an_errors_code_is_a_fault_however_it_is_spelt(text):
    assert FaultPatterns(None).match(text, ok=False, call="report{}")


async def test_http_statuses_are_faults_and_a_server_that_returns_is_used_again(folder, caplog):
    caplog.set_level("INFO", "httpx2")
    port = free_port()
    entry = faulty(folder, "--port", str(port))
    command = [entry["command"], *entry["args"]]
    pool = pool_of(folder, {"url": f"http://127.0.0.1:{port}/mcp?apiKey=a1b2c3d4"}, retries=1)
    with listening(command, port) as origin:
        with pytest.raises(UserError, match="did not start: it answered HTTP 401"):
            await pool_of(folder, {"url": origin, "headers": {"Authorization": "Bearer wrong-key"}}).__aenter__()
        await pool.__aenter__()
        tools = pool.session()
        assert (await tools.call("note", replying({"status": 429}, times=1))).ok
        first, second = journal(folder)
        assert second["time"] - first["time"] >= 1, "Retry-After"
        with pytest.raises(ToolFault, match="HTTP 502"):
            await tools.call("note", replying({"status": 502}, times=1))
        assert (await tools.call("note", replying({"status": 404}, times=1))).ok, "a lost session is opened anew"
    with pytest.raises(ToolFault, match="ConnectError"):
        await tools.call("note", {"text": "a"})
    with listening(command, port):
        assert (await tools.call("note", {"text": "b"})).text == "b"
        await pool.__aexit__()
    assert "apiKey=[secret]" in caplog.text and "a1b2c3d4" not in caplog.text


@pytest.mark.parametrize(
    ("entry", "timeout", "words"),
    [
        ({"command": "no-such-program"}, 60, "Cannot run no-such-program"),
        (
            {"command": "sh", "args": ["-c", "echo bad key $A_KEY >&2; exit 3"], "env": {"A_KEY": KEY}},
            60,
            r"status 3.\nIts last output:\n  bad key \[secret\]$",
        ),
        ({"command": "sleep", "args": ["600"]}, 0.5, "tools.start_timeout"),
    ],
)
async def test_a_server_that_will_not_start_is_named_and_the_others_are_stopped(folder, entry, timeout, words):
    servers = server_file(folder, bad=entry, good=faulty(folder))
    with pytest.raises(UserError, match=f"(?s)Server bad of .*servers.json.*{words}"):
        await ToolPool(ToolsConfig(servers=servers, start_timeout=timeout)).__aenter__()
    assert not running(folder)
