"""Server files as editors write them and people save them."""

import html
import json
import shlex
import sys

import pytest

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system import masking
from mtgrpo_jax.system.masking import Masker
from mtgrpo_jax.tools import ToolPool
from mtgrpo_jax.tools.server_file import read_server_file

VS_CODE = r"""// For the team
{
  "inputs": [{"type": "promptString", "id": "search-key", "password": true}, {"id": "lang", "default": "en"},],
  "servers": {
    /* runs here, "quoted" // */
    "local": {
      "type": "stdio", "command": "${python}", "envFile": "${workspaceFolder}/local.env",
      "args": ["${configFolder}/s.py", "--port", 8080, "${input:lang}", "a//b /* c */ ,]", "say \"${SEA:-calm}\"",],
      "env": {"DEBUG": true, "RATIO": 1.50, "UNSET": null, "PLACE": "${env:TOWN}"},
    },
    "web": {"type": "http", "url": "https://example.com/mcp", "headers": {"X-Thing": "${input:search-key}"}},
    "old": {"url": "http://localhost:1/sse"},
    "off": {"command": "${NOT_SET_ANYWHERE}", "disabled": true},
  },
}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))


def write(folder, entry):
    (folder / "s.json").write_text(json.dumps({"mcpServers": {"a": entry}}))
    return folder / "s.json"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_vs_code_file_with_comments_inputs_and_env_files(tmp_path, monkeypatch, encoding, newline):
    (tmp_path / ".vscode").mkdir()
    files = {".vscode/mcp.json": VS_CODE, ".env": "INPUT_SEARCH_KEY=opensesame\nTOWN=Bath\n", "local.env": "A='b c'\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    monkeypatch.setenv("TOWN", "Zürich")
    (local, web, old), secrets = read_server_file(tmp_path / ".vscode/mcp.json")
    script = f"{tmp_path}/.vscode/s.py"
    assert local.command == [sys.executable, script, "--port", "8080", "en", "a//b /* c */ ,]", 'say "calm"']
    assert local.env == {"A": "b c", "DEBUG": "true", "RATIO": "1.50", "PLACE": "Zürich"}
    assert local.cwd == tmp_path
    assert (web.transport, web.headers, old.transport) == ("http", {"X-Thing": "opensesame"}, "sse")
    assert "opensesame" in secrets and "opensesame" not in repr(web)


@pytest.mark.parametrize(
    ("entry", "transport"),
    [
        ({"serverUrl": "http://localhost/mcp"}, "http"),
        ({"serverUrl": "http://localhost/sse"}, "sse"),
        ({"httpUrl": "http://localhost/sse"}, "http"),
        ({"url": "http://localhost/events", "transport": "sse"}, "sse"),
        ({"url": "http://localhost/events", "transportType": "sse"}, "sse"),
        ({"url": "http://localhost/sse", "transport": "streamable_http", "type": "http"}, "http"),
        ({"command": "x", "type": "local"}, "stdio"),
    ],
)
def test_each_editors_name_for_the_address_and_the_transport(tmp_path, entry, transport):
    (spec,), _ = read_server_file(write(tmp_path, entry))
    assert spec.transport == transport and (spec.command or spec.url in entry.values())


X = {"command": "x"}


@pytest.mark.parametrize(
    ("document", "names"),
    [
        ({"mcpServers": {"a": X | {"enabled": True}, "b": X | {"enabled": False}, "c": X | {"isActive": False}}}, "a"),
        ({"mcpServers": {"a": X, "b": X}, "mcp": {"excluded": ["b"]}}, "a"),
        ({"mcpServers": {"a": X, "b": X}, "mcp": {"allowed": ["b"]}}, "b"),
        ({"mcpServers": {"a": X, "b": X}, "disabledServers": ["a"]}, "b"),
        ({"mcpServers": {"a": X}, "mcp": {"servers": {"b": X}}}, "ab"),
        ({"mcpServers": {"a": X}, "mcp": {"servers": {}}}, "a"),
        ({"mcp.servers": {"a": X}}, "a"),
    ],
)
def test_the_servers_that_a_file_switches_on(tmp_path, document, names):
    (tmp_path / "s.json").write_text(json.dumps(document))
    assert [spec.name for spec in read_server_file(tmp_path / "s.json")[0]] == list(names)


def test_a_key_without_effect_gets_a_notice(tmp_path, caplog):
    read_server_file(write(tmp_path, X | {"alwaysAllow": ["a"], "description": "Tea", "oauth": {}}))
    assert not caplog.text
    read_server_file(write(tmp_path, X | {"timeout": 5, "hiddenTools": ["a"], "tools": [{}], "headers": {"A": "b"}}))
    assert "no effect: timeout, hiddenTools, tools, headers. tools.call_timeout" in caplog.text


def test_an_entrys_own_env_fills_its_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN_OF_A", "abc-123")
    monkeypatch.setenv("PATH", "/bin")
    env = {"AUTH_HEADER": "Bearer ${TOKEN_OF_A}", "PATH": "/opt:${PATH}"}
    entry = {"command": "npx", "args": ["mcp-remote", "Authorization:${AUTH_HEADER}", "${env:PATH}"], "env": env}
    for _ in range(2):
        (spec,), _ = read_server_file(write(tmp_path, entry))
        assert spec.command[2:] == ["Authorization:Bearer abc-123", "/bin"] and spec.env["PATH"] == "/opt:/bin"
        monkeypatch.setenv("AUTH_HEADER", "Bearer another-servers")


def test_geminis_variables_without_braces(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TOKEN_OF_A", "abc-123")
    (spec,), _ = read_server_file(write(tmp_path, X | {"env": {"A": "$TOKEN_OF_A", "B": "$ESAME"}}))
    assert spec.env == {"A": "abc-123", "B": "$ESAME"}
    assert "env.B looks like $NAME" in caplog.text and "ESAME" not in caplog.text


def test_a_variables_value_is_not_filled_in_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ODD", "${HOME}")
    (spec,), _ = read_server_file(write(tmp_path, {"command": "x", "args": ["${ODD}", "$HOME", "${NO:-${ODD}}"]}))
    assert spec.command == ["x", "${HOME}", "$HOME", "${HOME}"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("npx thing", "must be an object"),
        ({}, 'either a "command" or a "url"'),
        ({"command": "x", "url": "http://localhost"}, "either"),
        ({"Command": "x"}, 'Did you mean "command"'),
        ({"command": "x", "environment": {"A": "b"}}, 'Did you mean "env"'),
        ({"command": "x", "args": "-y thing"}, "must be a list"),
        ({"command": "x", "args": [["-y"]]}, r"args\[0\] must be text"),
        ({"command": "x", "args": ["a\0"]}, r"args\[0\] holds a character"),
        ({"command": "x", "env": ["A=b"]}, "must be an object"),
        ({"command": "x", "env": {"K": "${NOT_SET_ANYWHERE}"}}, "env.K needs the variable NOT_SET_ANYWHERE"),
        ({"command": "x", "args": ["${input:my-key}"]}, "needs the variable INPUT_MY_KEY"),
        ({"command": "${command:pick}"}, "no known kind"),
        ({"command": "x", "cwd": "gone"}, "gone is not a folder"),
        ({"command": "x", "envFile": "gone.env"}, "Cannot read .*gone.env"),
        ({"command": "x", "disabled": "false"}, "true or false"),
        ({"command": "x", "type": "http"}, 'needs a "url"'),
        ({"url": "http://localhost", "type": "ws"}, "stdio, http or sse"),
        ({"command": "x", "enabled": "no"}, '"enabled" must be true or false'),
        ({"command": "x", "Enabled": False}, 'Did you mean "enabled"'),
        ({"command": "x", "disabledTools": "wipe"}, '"disabledTools" must be a list of names'),
        ({"command": "x", "transport": "sse"}, 'needs a "url"'),
        ({"url": "http://localhost", "transport": "websocket"}, '"transport" must be stdio, http or sse'),
        ({"url": "http://localhost", "type": "http", "transport": "sse"}, '"type" and "transport" disagree'),
        ({"url": "http://localhost/a", "httpUrl": "http://localhost/b"}, '"url" and "httpUrl" disagree'),
        ({"server_url": "http://localhost"}, 'Did you mean "serverUrl"'),
        ({"baseUrl": "http://localhost"}, 'Rename "baseUrl" to "url"'),
        ({"url": "localhost:8000"}, "must look like"),
        ({"url": "http://localhost:port"}, "must look like"),
        ({"url": "http://localhost", "headers": {"A": "b\nc: d"}}, "headers.A must be one line"),
    ],
)
def test_a_bad_entry_is_named_with_its_cause(tmp_path, entry, words):
    with pytest.raises(UserError, match=f"s.json, server a: .*{words}"):
        read_server_file(write(tmp_path, entry))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read"),
        (b"", "line 1"),
        (b'/* one\ntwo */ {"mcpServers": {\n"a": {"command": "C:\\Tools"}}}', "line 3, column 21"),
        (b"[]", 'one "mcpServers"'),
        (b'{"mcpServers": {}}', "no server"),
        (b'{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', '"a" twice'),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b"/* " * 200_000, "line 1", id="open comments"),
        pytest.param(b'"' + b'\\"' * 200_000, "line 1", id="open string"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, words):
    if content is not None:
        (tmp_path / "s.json").write_bytes(content)
    with pytest.raises(UserError, match=words) as error:
        read_server_file(tmp_path / "s.json")
    assert "s.json" in str(error.value)


@pytest.mark.parametrize(
    ("entry", "spellings"),
    [
        ({"env": {"FMP_API_KEY": 'a1/b2+c"3'}}, ['a1/b2+c"3', 'a1/b2+c\\"3', "a1%2Fb2%2Bc%223"]),
        ({"env": {"API_KEY_PROD": "abcd-1234-efgh-5678"}}, ["abcd-1234-efgh-5678"]),
        ({"env": {"PGPASSWORD": "marmalade"}}, ["marmalade"]),
        ({"env": {"AWS_SECRET_ACCESS_KEY": "/wJa1rXUtn/K7MDENG"}}, ["/wJa1rXUtn/K7MDENG"]),
        ({"env": {"THING": "9f86d081884c7d659a2feaa0"}}, ["9f86d081884c7d659a2feaa0"]),
        ({"env": {"HEADERS": '{"Authorization": "Bearer ntn_12345"}'}}, ["ntn_12345"]),
        ({"args": ["--api-key", "abc-123", "--token=def-456"]}, ["abc-123", "def-456"]),
        ({"args": ["--header", "Authorization: Bearer abc-123"]}, ["abc-123"]),
        ({"args": ["postgresql://me:p%40ssword@localhost/db"]}, ["p%40ssword", "p@ssword"]),
        ({"args": ["postgresql://me:ab/cd+ef@localhost/db"]}, ["ab/cd+ef", "ab%2Fcd%2Bef", "ab%2fcd%2bef"]),
        ({"args": ["postgresql://me:12/cd#e?f@localhost/db?app=a@b"]}, ["12/cd#e?f"]),
        ({"env": {"URLS": "redis://:a@b/c:d1@one,redis://:second/one@two"}}, ["a@b/c:d1", "second/one"]),
        ({"url": "https://example.com/mcp/?a=b&tavilyApiKey=abc-123"}, ["abc-123"]),
        ({"url": "https://example.com/s/9f86d081884c7d659a2feaa0/mcp"}, ["9f86d081884c7d659a2feaa0"]),
        ({"url": "https://example.com", "headers": {"Authorization": "Bearer abc-123"}}, ["abc-123"]),
    ],
)
def test_secrets_are_masked_wherever_the_file_holds_them(tmp_path, entry, spellings):
    pool = ToolPool(ToolsConfig(servers=str(write(tmp_path, entry if "url" in entry else {"command": "x", **entry}))))
    assert {pool.mask(f"<{spelling}>") for spelling in spellings} == {"<[secret]>"}


@pytest.mark.parametrize("password", ["it's-a\"key", "back\\slash'", "zwölf/1<2&", "tab\there"])
@pytest.mark.parametrize(
    "show",
    [
        repr,
        ascii,
        lambda text: repr(f'"{text}"'),
        lambda text: repr(text.encode()),
        lambda text: json.dumps(repr(text)),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: json.dumps(text).replace("/", "\\/"),
        shlex.quote,
        html.escape,
    ],
)
def test_a_secret_is_masked_however_a_program_prints_it(password, show):
    assert "<<< [secret] >>>" in html.unescape(Masker([password])(show(f"<<< {password} >>>")))


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://me:a/b@host/v1", "https://[secret]@host/v1"),
        ("url=https://t0ken@host/v1,db://me:a@b@host", "url=https://[secret]@host/v1,db://[secret]@host"),
        ("http://localhost:3000/@me https://example.com:80/a?b=c@d https://example.com/a:b@c", None),
    ],
)
def test_a_urls_login_is_masked_and_its_path_is_not(text, masked):
    assert masking.without_url_logins(text) == (masked or text)


def test_a_plain_word_in_another_programs_env_file_is_no_secret(tmp_path, monkeypatch):
    lines = ["POSTGRES_PASSWORD=postgres", "DB=mysql://a:Password@db", "PIN_PASS=123456", "OTHER_PASSWORD=tr0ub4dor"]
    (tmp_path / ".env").write_text("\n".join([*lines, "USED_PASSWORD=marmalade"]))
    monkeypatch.setenv("DATABASE_URL", "postgres://me:x1/y2/z3@db")
    pool = ToolPool(ToolsConfig(servers=str(write(tmp_path, X | {"args": ["${USED_PASSWORD}"]}))))
    assert pool.mask("postgres Password 123456") == "postgres Password 123456"
    assert pool.mask("tr0ub4dor marmalade x1/y2/z3") == "[secret] [secret] [secret]"


def test_the_trainers_own_keys_are_masked_too(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "abcd-1234-efgh-5678")
    assert ToolPool(ToolsConfig()).mask("key abcd-1234-efgh-5678") == "key [secret]"


def test_ordinary_values_are_left_alone(tmp_path):
    env = {
        "DEBUG": "1",
        "USE_AUTH": "true",
        "MAX_TOKENS": "1000000",
        "SORT_KEY": "timestamp",
        "TOKENIZER": "Qwen/Qwen2.5-1.5B-Instruct",
        "MODEL": "some-model-3-5-20241022",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "creds.json"),
        "CACHE": "/data/9f86d081884c7d659a2feaa0",
        "TOKEN_FILE": "token.json",
        "PASSWORD_FILE": "passwords.txt",
        "GIT_AUTHOR_NAME": "Jane Austen",
        "BASE_URL": "https://example.com/search?language=english",
    }
    arguments = ["--no-auth", "server.py", "--timezone", "Europe/London"]
    pool = ToolPool(ToolsConfig(servers=str(write(tmp_path, {"command": "x", "args": arguments, "env": env}))))
    text = " ".join([*env.values(), *arguments])
    assert pool.mask(text) == text
