"""Agents that are programs: their input and output, and that no process outlives its episode."""

import asyncio
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
from agent_bench import Scripts, open_runner, play
from episode_bench import KEY, SECRET, TASK
from running import environment, still_running, wait_until

from mtgrpo_jax import UserError
from mtgrpo_jax.agents import command, find_agent
from mtgrpo_jax.agents.command import withheld
from mtgrpo_jax.config import EnvConfig

ASKS = """
import http.client, json, os, sys
def ask(messages):
    link = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    body = json.dumps({"model": "any", "max_tokens": 99, "messages": messages})
    link.request("POST", "/v1/messages", body, {"X-Api-Key": os.environ["ANTHROPIC_API_KEY"]})
    return json.load(link.getresponse())["content"][0]["text"]
HI = [{"role": "user", "content": "Hi."}]
"""
# A child, and a grandchild that has left its session and ignores SIGTERM.
FAMILY = """sleep 300 & echo $! >> pids; setsid sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 300' &
echo $$ >> pids; while [ $(wc -l < pids) -lt 3 ]; do sleep 0.01; done; echo Thinking >&2; """


def python(code):
    return shlex.join([sys.executable, "-S", "-c", ASKS + code])


def shell(code):
    return shlex.join(["sh", "-c", code])


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_GRACE", 0.3)


def family(folder):
    return list(map(int, path.read_text().split())) if (path := folder / "pids").exists() else []


def test_it_reads_the_task_without_answers_and_gets_our_keys_in_place_of_the_users(monkeypatch):
    theirs = ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_API_BASE", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    for name in (*theirs, "ANTHROPIC_API_URL", "ANTHROPIC_CUSTOM_HEADERS", "OPENAI_PROXY", "CLAUDE_CODE_OAUTH_TOKEN"):
        monkeypatch.setenv(name, "the user's own")
    for name in ("no_proxy", "NO_PROXY"):  # OPENAI_PROXY makes the run set them, so they are put back afterwards
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("SEARCH_API_KEY", "for its tool")
    for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "CLAUDE_CODE_USE_BEDROCK"):
        monkeypatch.setenv(name, "the user's own")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hunter22@db/shop")
    ordinary = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "9", "KEYBOARD": "us", "PATH": os.environ["PATH"]}
    for name, value in ordinary.items():
        monkeypatch.setenv(name, value)
    task = dataclasses.replace(TASK, extra={"solution": "hello", "city": "Zürich"}, source="towns")
    code = "task = json.loads(input()); print(json.dumps([task, ask(task['messages']), dict(os.environ)]))"
    read, reply, variables = json.loads(
        play(python(code), "hello", task=task, env={"agent_variables": ("SEARCH_API_KEY",)}).answer
    )
    assert ordinary.items() <= variables.items() and "DATABASE_URL" not in variables
    assert read == {"id": "t7", "messages": TASK.messages, "extra": {"city": "Zürich"}}
    assert reply == "hello" and "the user's own" not in variables.values()
    assert variables["OPENAI_BASE_URL"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == variables["ANTHROPIC_AUTH_TOKEN"]
    assert (variables["OPENAI_AGENTS_DISABLE_TRACING"], variables["SEARCH_API_KEY"]) == ("1", "for its tool")


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("SERACH_API_KEY", "which is not set. Did you mean SEARCH_API_KEY?"),
        ("OPENAI_API_KEY", "leads the agent to the model that is trained"),
        (f"SEARCH_API_KEY={SECRET}", "and not their values"),
    ],
)
def test_a_variable_that_it_cannot_get_is_refused(monkeypatch, name, problem):
    monkeypatch.setenv("SEARCH_API_KEY", "for its tool")
    with pytest.raises(UserError, match=problem) as refusal:
        find_agent(EnvConfig(agent_command="echo", agent_variables=(name,)))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("then", "end"), [("sys.exit(75)", "fault"), ("sys.exit(74)", "error"), ("os.kill(os.getpid(), 9)", "error")]
)
def test_after_a_reply_only_the_status_75_leaves_it_unscored(then, end):
    assert play(python(f"ask(HI); {then}"), "hello").end_reason == end


def test_it_need_not_read_its_input_nor_print_and_may_log_much():
    task = dataclasses.replace(TASK, extra={"page": "x" * 2**21})
    episode = play(python("sys.stderr.write('log ' * 2**21); ask(HI)"), "hello", task=task)
    assert (episode.answer, episode.reward) == ("hello", 1)


def test_a_flood_on_stdout_ends_it():
    assert play("yes").fault.startswith("The agent printed over 1 MiB on stdout")


def test_a_crash_gives_its_last_output_without_secrets():
    code = f"ask(HI); print('early ' * 9999); sys.exit('{SECRET} ' + os.environ['OPENAI_API_KEY'] + ' is wrong')"
    error = play(python(code), "hello").error
    assert error.startswith("The agent ended with status 1. Its last output:\n")
    assert "[secret] [secret] is wrong" in error and len(error) < 1100
    assert "OPENAI_* or ANTHROPIC_*" in play("echo hello").fault


@pytest.mark.parametrize(("then", "reason"), [("exit 3", "status 3"), ("wait", "rollout.episode_timeout=1")])
def test_no_process_outlives_a_crash_or_a_hang(then, reason, tmp_path):
    fault = play(shell(FAMILY + then), episode_timeout=1 if then == "wait" else 60).fault
    assert reason in fault and fault.endswith("Its last output:\nThinking")
    assert list(map(psutil.pid_exists, family(tmp_path))) == [False] * 3


def test_closing_ends_those_that_run_and_starts_none_that_wait(tmp_path):
    async def main():
        async with open_runner(shell(FAMILY + "wait"), Scripts(), env={"max_agents": 1}) as runner:
            episodes = [asyncio.create_task(runner.run(TASK, KEY, 1.0)) for _ in range(2)]
            while len(family(tmp_path)) < 3:
                await asyncio.sleep(0.01)
            episodes[0].cancel()  # as Ctrl-C does, just before the session closes
        assert list(map(psutil.pid_exists, family(tmp_path))) == [False] * 3

    asyncio.run(main())


@pytest.mark.slow
def test_no_process_outlives_a_trainer_that_is_killed(tmp_path):
    code = f"from agent_bench import play; play({shell(FAMILY + 'wait')!r})"
    variables = environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], env=variables, stderr=subprocess.PIPE) as trainer:
        try:
            wait_until(lambda: time.sleep(0.05) or len(family(tmp_path)) == 3, trainer)
            processes = psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert len(processes) >= 4 and not still_running(processes)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("no-such-program --fast", "'no-such-program' was not found"),
        ("./agent.py", "'./agent.py' is not executable"),
        (f"{sys.executable} agnet.py", "agnet.py does not exist"),
        ("echo 'hello", "No closing quotation"),
        ("echo hello | cat", r"holds \|, which would be a plain argument"),
        ("DEBUG=1 echo", "starts with a variable"),
        (" ", "was not found"),
    ],
)
def test_a_command_that_cannot_run_is_refused_when_it_is_found(line, problem, tmp_path):
    (tmp_path / "agent.py").touch()
    with pytest.raises(UserError, match=problem):
        find_agent(EnvConfig(agent_command=line))
    assert find_agent(EnvConfig(agent_command=f"{sys.executable} agent.py '|' 'a | b'")).limit == 16


def test_a_list_of_folders_is_not_taken_for_a_secret(monkeypatch):
    monkeypatch.setenv("PATH", "/opt/monkey:/missing/bin")
    monkeypatch.setenv("DATABASE", "postgres://me:made-up-Pw17@db/x")
    assert {"PATH", "DATABASE"} & set(withheld(())) == {"DATABASE"}
