"""The tutorial's files and commands work as they are written, and its server only reads."""

import asyncio
import json
import re
import shlex
import shutil
import subprocess
import sys
import time

import openai
import pytest
from running import REPOSITORY, environment, episodes, metrics, read_lines

from mtgrpo_jax import Episode, Task, ToolCall, Turn
from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.system.user_code import load_file
from mtgrpo_jax.tools import ToolPool

EXAMPLE, TEXT = REPOSITORY / "examples" / "sql", (REPOSITORY / "docs" / "tutorial.md").read_text()
FILES = dict(re.findall(r"`(\w+\.(?:py|json))`(?:(?!```).)*?```(?:python|json)\n(.*?)```", TEXT, re.S))
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", TEXT, re.S)
    for line in block.splitlines()
]
TINY = {
    "model.name": "random:qwen3",
    "sft.steps": 1,
    "train.steps": 1,
    "train.groups_per_step": 1,
    "eval.max_tasks": 2,
    "rollout.max_turn_tokens": 8,
    "rollout.max_episode_tokens": 2048,
}
WITHOUT_TOOL_ERROR = FILES["server.py"].replace("raise ToolError(", "raise ValueError(")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As the reader has it once the data is made."""
    folder = tmp_path_factory.mktemp("tutorial")
    for name, code in FILES.items():
        (folder / name).write_text(code)
    shutil.copy(EXAMPLE / "make_data.py", folder)
    assert COMMANDS[0][0] == "python"
    subprocess.run([sys.executable, *COMMANDS[0][1:]], cwd=folder, check=True)
    return folder


def results(folder, *queries):
    async def ask():
        async with ToolPool(ToolsConfig(str(folder / "mcp.json"))) as pool, pool.session() as tools:
            return [await tools.call("query", {"sql": sql}) for sql in queries]

    return asyncio.run(ask())


def test_the_files_are_the_examples():
    assert len(FILES) == 5 and {name: (EXAMPLE / name).read_text() for name in FILES} == FILES


def test_no_table_or_column_is_in_two_splits(folder):
    splits = [read_lines(folder / "data" / f"{split}.jsonl") for split in ("train", "validation", "test")]
    words = [{word for row in rows for word in re.findall(r"\w+", row["prompt"].split("\n")[0])} for rows in splits]
    assert sum(map(len, words)) == len(set.union(*words)) > 60
    assert [len({row["prompt"] for row in rows}) for rows in splits] == [600, 128, 300]


def test_the_server_only_reads_bounds_its_time_and_tells_the_model_its_errors(folder):
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT COUNT(*) FROM r"
    writes = ["DELETE FROM cars", f"ATTACH '{folder}/other.db' AS other", f"VACUUM INTO '{folder}/other.db'"]
    start = time.monotonic()
    *refused, wrong, count = results(
        folder, *writes, endless, "SELECT zeroblob(1e9)", "SELECT wage FROM cars", "SELECT COUNT(*) FROM cars"
    )
    assert not any(result.ok for result in refused) and time.monotonic() - start < 30
    assert "no such column: wage" in wrong.text and count.text == "200" and not (folder / "other.db").exists()


def test_another_exception_does_not_reach_the_model(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    (tmp_path / "server.py").write_text(WITHOUT_TOOL_ERROR)
    (result,) = results(tmp_path, "SELECT wage FROM cars")
    assert not result.ok and "wage" not in result.text


@pytest.mark.parametrize(
    ("queries", "pays"),
    [
        ([], False),
        (["SELECT", "select count(1) from cars"], True),
        (["SELECT COUNT(*) FROM cars", "SELECT"], False),
    ],
)
def test_the_reward_runs_the_last_query(folder, queries, pays):
    turns = [Turn(0, 0, calls=[ToolCall("query", {"sql": sql}, "200", True)]) for sql in queries]
    assert load_file(folder / "rewards.py").right_query(Episode(Task("", [], ["200"]), turns=turns)) == pays


@pytest.mark.slow
def test_the_commands_run_with_a_tiny_model(folder):
    def program(command):
        tiny = [f"--config.{name}={value}" for name, value in TINY.items()] * ("--config" in command)
        return [sys.executable, "-m", "mtgrpo_jax.cli", command[1], *tiny, *command[2:]]

    *steps, serve = COMMANDS[1:]
    for command in steps:
        done = subprocess.run(program(command), cwd=folder, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "gain_interval" in done.stdout and (folder / "runs" / "sql" / "report.html").is_file()
    assert "rewards/right_query" in metrics(folder / "runs" / "sql")[0] and not metrics(folder / "runs" / "sft")

    with subprocess.Popen(
        program([*serve[:-1], "0"]),
        cwd=folder,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+/v1", line)))
            asked = episodes(folder / "runs" / "sql")[0]["messages"][:2]
            reply = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
                model="sql", messages=asked, max_tokens=2
            )
            assert reply.usage.completion_tokens in (1, 2), json.dumps(reply.model_dump())
        finally:
            server.terminate()
