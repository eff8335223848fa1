"""Finds the agent that the settings name, checks it before the model loads, and readies this process for it."""

import inspect
import itertools
import logging
import os
import re
import resource
import shlex
import shutil
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtgrpo_jax.agents.command import PROMPT, CommandAgent, check_allowed, withheld
from mtgrpo_jax.agents.function import FunctionAgent
from mtgrpo_jax.agents.protocol import Agent
from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import load_named
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER
from mtgrpo_jax.system.sandbox.readable import SCRIPTS

logger = logging.getLogger(__name__)

_FUNCTIONS_AT_ONCE, _COMMANDS_AT_ONCE = 512, 16
_FILES_PER_AGENT, _OTHER_FILES = 8, 512  # an agent has both ends of its connections here, and may have an event loop
_TALKATIVE = ("httpx", "httpx2", "openai", "anthropic")  # these log each request or retry at INFO
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_QUOTED = re.compile(r'''\\.|'[^']*'|"(\\.|[^"\\])*"''', re.DOTALL)
_INTERPRETER = re.compile(r"(ba|da|z|k|fi)?sh|python[\d.]*|node|perl|ruby")
_TAKES_CODE = re.compile(r"-[a-z]*c|-e|--eval")


def find_agent(config: EnvConfig, given: Callable[..., Any] | None = None) -> Agent | None:
    """Returns the user's agent, or None if our own loop plays. `given` is the function that `env.agent` names."""
    if not (given or config.agent or config.agent_command):
        return None
    _bypass_proxies()  # before the agent's file is run, since a client reads the variables when it is made
    _quieten_sdks()
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or the Agents SDK uploads every episode to OpenAI
    if config.agent_command:
        return _command_agent(config)
    return FunctionAgent(_function(config.agent, given), _raise_file_limit(config.max_agents or _FUNCTIONS_AT_ONCE))


def _command_agent(config: EnvConfig) -> CommandAgent:
    command = _command(config.agent_command)
    _check_prompt_is_no_code(command)
    check_allowed(config.agent_variables)
    if names := withheld(config.agent_variables):
        logger.info("The agent does not get your %s. env.agent_variables names any that it needs.", ", ".join(names))
    return CommandAgent(command, _raise_file_limit(config.max_agents or _COMMANDS_AT_ONCE), config.agent_variables)


def _function(spec: str, given: Callable[..., Any] | None) -> Callable[..., Any]:
    if given is None and ":" not in spec:
        raise UserError(f"env.agent={spec} is not file.py:function. For a program, set env.agent_command instead.")
    function = load_named(spec, "env.agent") if given is None else given
    if not callable(function) or isinstance(function, type):
        raise UserError(f"env.agent: {spec} is not a function. Name one that takes (task, endpoint) and runs it.")
    try:
        inspect.signature(function).bind("task", "endpoint")
    except TypeError:
        taken = ", ".join(inspect.signature(function).parameters)
        raise UserError(f"env.agent: {spec} must take (task, endpoint), but takes ({taken}).") from None
    return function


def _command(line: str) -> list[str]:
    try:
        program, *arguments = [word.replace("${workspaceFolder}", os.getcwd()) for word in shlex.split(line)] or [""]
    except ValueError as error:
        raise UserError(f"env.agent_command cannot be split into words: {error}.") from None
    no_shell = "It runs without a shell; for one, write sh -c '...'."
    if word := next((word for word in _QUOTED.sub("_", line).split() if word in _SHELL_WORDS), None):
        raise UserError(f"env.agent_command holds {word}, which would be a plain argument. {no_shell}")
    if "=" in program and not shutil.which(program):
        raise UserError(f"env.agent_command starts with a variable. {no_shell}")
    if not shutil.which(program) and EPISODE_FOLDER not in program:
        why = "is not executable" if Path(program).is_file() else "was not found"
        raise UserError(f"env.agent_command: the program {program!r} {why}.")
    script = next(iter(arguments), "")
    if script.endswith(SCRIPTS) and not script.startswith(("-", EPISODE_FOLDER)) and not Path(script).exists():
        raise UserError(f"env.agent_command: {script} does not exist in {Path.cwd()}.")
    return [program, *arguments]


def _check_prompt_is_no_code(command: list[str]) -> None:
    interpreter = ""  # the program whose options the words are, if it runs code
    for option, word in itertools.pairwise(["", *command]):
        if interpreter and _TAKES_CODE.fullmatch(option) and PROMPT in word:
            raise UserError(
                f"env.agent_command has {PROMPT} in the code for {interpreter}, which would run a task's text. "
                f"""Give it as an argument, as in: sh -c 'agent "$1"' sh {PROMPT}"""
            )
        if _INTERPRETER.fullmatch(Path(word).name):
            interpreter = word
        elif word.endswith(SCRIPTS) or option == "-m":
            interpreter = ""


def _bypass_proxies() -> None:
    """HTTP clients send even a request for loopback to the proxy that the environment names."""
    proxies = urllib.request.getproxies_environment()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and exempt != ["*"]:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys([*exempt, "127.0.0.1"]))


def _quieten_sdks() -> None:
    """A level that the user has set on one of their loggers stays."""
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.getLogger(name).level or logging.WARNING)
    logging.getLogger("openai.agents").addFilter(_is_no_refusal)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """The Agents SDK logs an error for each episode that reaches a limit. The endpoint names each cause once."""
    return not record.getMessage().startswith(("Error getting response", "Error streaming response"))


def _raise_file_limit(agents: int) -> int:
    """Raises this process's limit on open files for so many agents. Returns how many it then has room for."""
    wanted = _OTHER_FILES + agents * _FILES_PER_AGENT
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    room = max(1, (allowed - _OTHER_FILES) // _FILES_PER_AGENT)
    if room < agents:
        logger.warning("At most %d agents run at once, since this process may open %d files (ulimit -Hn).", room, hard)
    return room
