"""`mtgrpo draft`: its arguments, the config that it writes, and what it prints."""

import argparse
import json
import logging
import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtgrpo_jax.cli.server_arguments import add_server_arguments, server_settings
from mtgrpo_jax.config import RolloutConfig, resolve
from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.monitor.console import mask_notices
from mtgrpo_jax.rollout.chat_client import ChatClient
from mtgrpo_jax.rollout.token_estimates import most_tokens
from mtgrpo_jax.run.drafting.conversation import rubric
from mtgrpo_jax.run.drafting.files import DraftFiles, draft_files, write_config, write_tasks
from mtgrpo_jax.run.drafting.writer import ROUNDS_AT_ONCE, TaskWriter, may_call, tools_for_tasks
from mtgrpo_jax.system.concurrency import run_until_signal
from mtgrpo_jax.system.files import write_text
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.pool import ToolPool

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "DRAFT_API_KEY"
_MOST_TASKS = 10_000
_RATE_LIMIT_PATIENCE = 600.0  # seconds
_STUDENT = "Qwen/Qwen3-0.6B"
_TOKENS_BESIDE_SCHEMAS = 1024  # in a prompt: the task, and the chat template's own words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="SERVER_FILE", help="an mcpServers JSON file")
    parser.add_argument("--url", required=True, help="base URL of an OpenAI-compatible server, up to and including /v1")
    parser.add_argument("--model", required=True, help="the model that writes the tasks")
    parser.add_argument("--count", type=int, default=100, metavar="N", help="tasks, with the held-out; default: 100")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR_OR_FILE", help="a folder, or a .jsonl file for the tasks"
    )
    parser.add_argument("--about", default="", metavar="TEXT", help="what users ask for, and names or paths to use")
    parser.add_argument("--held-out", type=float, default=0.2, metavar="SHARE", help="default: 0.2")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the choice of tools and held-out tasks")
    parser.add_argument(
        "--key-variable", default=_KEY_VARIABLE, metavar="NAME", help=f"holds the URL's key; default: {_KEY_VARIABLE}"
    )
    parser.add_argument("--timeout", type=float, default=600.0, metavar="SECONDS", help="for a request; default: 600")
    add_server_arguments(parser)
    parser.add_argument("--debug", action="store_true", help="print errors' tracebacks")


def run(args: argparse.Namespace) -> None:
    _check(args)
    files = draft_files(args.output.expanduser())
    client = ChatClient(
        args.url,
        args.model,
        name="drafting",
        key_variable=args.key_variable,
        timeout=args.timeout,
        max_concurrency=ROUNDS_AT_ONCE,
        stop_if_refused=True,
        rate_limit_patience=_RATE_LIMIT_PATIENCE,
    )
    config = resolve(server_settings(args))
    secrets = [f"url={args.url}", f"api_key={os.environ.get(args.key_variable, '')}"]
    pool = ToolPool(config.tools, arguments=secrets, env=config.env)
    mask_notices(pool.mask)
    run_until_signal(_draft(args, pool, client, files))


def _check(args: argparse.Namespace) -> None:
    if not 1 <= args.count <= _MOST_TASKS:
        raise UserError(f"--count must be from 1 to {_MOST_TASKS:,}, not {args.count}.")
    if not 0 <= args.held_out < 1:
        raise UserError(f"--held-out is a share, from 0 to below 1, and not {args.held_out:g}.")
    if not 0 < args.timeout < math.inf:
        raise UserError(f"--timeout must be above 0, not {args.timeout:g}.")
    if args.key_variable != _KEY_VARIABLE and not os.environ.get(args.key_variable):
        # The name is left out, since it may be the key itself.
        raise UserError("--key-variable must be the name of an environment variable that is set.")


async def _draft(args: argparse.Namespace, pool: ToolPool, client: ChatClient, files: DraftFiles) -> None:
    async with pool, pool.session(await pool.folders.new({}) if pool.folders else None) as session:
        tools = _chosen_tools(pool)
        writer = TaskWriter(client, session, tools, pool.mask(args.about), args.seed)
        criteria = ""
        try:
            await writer.write(args.count)
            if not writer.tasks:
                raise UserError(f"{args.model} wrote no task. Try a stronger model, or say more with --about.")
            criteria = await writer.criteria()
        finally:
            if writer.tasks:  # also after an error or a signal, since they may have cost money
                held_out = write_tasks(files, writer.tasks, args.model, args.held_out, args.seed)
                write_text(files.rubric, rubric(criteria, args.model), private=True)
                write_config(files.config, _run_settings(args, pool, tools, files))
                _mention_shortfalls(writer, tools, args.count)
                print(printable(_summary(writer, held_out, files)))
    print(printable(_next_steps(args, pool, tools, files)))


def _chosen_tools(pool: ToolPool) -> list[Tool]:
    if not (tools := tools_for_tasks(pool.tools)):
        reasons = (f"  {tool.full_name} {tool.withheld}." for tool in pool.tools[:20])
        raise UserError("\n".join(["The servers leave no tool to write tasks for.", *reasons]))
    if left_out := [tool.full_name for tool in _left_out(pool, tools)]:
        logger.info(
            "These may destroy or post, so they get no tasks unless --allow names them: %s.", ", ".join(left_out)
        )
    if readers := [tool.name for tool in tools if may_call(tool)]:
        logger.info("Writing tasks for %d tools. Only these are called: %s.", len(tools), ", ".join(readers))
    if writers := [tool.full_name for tool in tools if not may_call(tool)]:
        flags = shlex.join(f"--exclude={name}" for name in writers)
        logger.info("Tools that may write get tasks too, so training will call them. To leave them out: %s", flags)
    return tools


def _left_out(pool: ToolPool, tools: Sequence[Tool]) -> list[Tool]:
    return [tool for tool in pool.tools if tool.needs_allow and tool not in tools]


def _mention_shortfalls(writer: TaskWriter, tools: Sequence[Tool], count: int) -> None:
    if len(writer.tasks) < count:
        logger.warning("There are only %d of the %d tasks that --count asks for.", len(writer.tasks), count)
    if any(call.ok for call in writer.calls):
        return
    if not any(map(may_call, tools)):
        advice = "No tool is marked read-only. Name those that only read with --read-only."
    else:
        last = f" The last error: {writer.calls[-1].result:.200}" if writer.calls else ""
        advice = f"No call worked. Give the names and paths that the tools need with --about.{last}"
    logger.warning("The model saw no real result, so the tasks may name things that do not exist. %s", advice)


def _run_settings(args: argparse.Namespace, pool: ToolPool, tools: Sequence[Tool], files: DraftFiles) -> dict[str, Any]:
    """The model that wrote the tasks is the judge. Whether episodes may call tools that write is left to the user."""
    settings: dict[str, Any] = {"model.name": _STUDENT, "data.train": files.train}
    if files.held_out.exists():
        settings["data.eval"] = files.held_out
    settings |= server_settings(args) | {"tools.servers": Path(args.file).expanduser()}
    if left_out := _left_out(pool, tools):
        settings["tools.exclude"] = [*(args.exclude or ()), *(tool.full_name for tool in left_out)]
    settings |= {"env.rewards": (), "env.group_rewards": ("judge",), "judge.model": args.model}
    settings |= {"judge.rubric": files.rubric, "judge.timeout": args.timeout}
    if not _url_has_secret(args, pool):
        settings["judge.url"] = args.url
    # An unset variable must not fall back on JUDGE_API_KEY, which may be the key of another server.
    settings["judge.key_variable"] = args.key_variable if os.environ.get(args.key_variable) else ""
    prompt = most_tokens(json.dumps([tool.schema for tool in tools], ensure_ascii=False)) + _TOKENS_BESIDE_SCHEMAS
    if (further := prompt - RolloutConfig.max_prompt_tokens) > 0:
        settings["rollout.max_prompt_tokens"] = prompt
        settings["rollout.max_episode_tokens"] = RolloutConfig.max_episode_tokens + further
    return settings


def _url_has_secret(args: argparse.Namespace, pool: ToolPool) -> bool:
    """A login or a query may hold one, however short."""
    return pool.mask(args.url) != args.url or any(mark in args.url for mark in "@?")


def _summary(writer: TaskWriter, held_out: int, files: DraftFiles) -> str:
    lines = [
        f"{len(writer.tasks) - held_out} training tasks are in {files.train}.",
        *([f"{held_out} held-out tasks are in {files.held_out}."] if held_out else []),
        f"The judge's rubric is in {files.rubric}, and a config for all this in {files.config}.",
        f"Real results seen: {sum(call.ok for call in writer.calls)}. Near-duplicates removed: {writer.duplicates}.",
    ]
    return "\n".join(lines)


def _next_steps(args: argparse.Namespace, pool: ToolPool, tools: Sequence[Tool], files: DraftFiles) -> str:
    screened = shlex.quote(str(files.train.with_stem(f"{files.train.stem}_screened")))
    name = files.config.resolve().parent.name if files.config.name == "config.py" else files.train.stem
    workdir = shlex.quote(f"runs/{name}")  # by default every draft in a folder would train into runs/config
    flags = f"--config {shlex.quote(str(files.config))} --workdir {workdir}"
    flags += " --config.judge.url=URL" * _url_has_secret(args, pool)
    lines = [
        "",
        f"A model wrote the tasks and the rubric, so read them. Set model.name in the config, now {_STUDENT}. Then:",
        f"  mtgrpo screen {flags} --output {screened}",
        f"  mtgrpo train {flags} --config.data.train={screened}",
    ]
    if files.held_out.exists():
        lines.append(f"  mtgrpo eval {flags} --model base --model {workdir}")
    if not all(map(may_call, tools)):
        lines.append("If screen asks about the tools that may write, add the flags that it prints to each command.")
    return "\n".join(lines)
