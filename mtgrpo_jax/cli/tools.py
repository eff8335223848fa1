"""`mtgrpo tools FILE`: what a server file offers a model and what that costs, or one call."""

import argparse
import asyncio
import json
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from mtgrpo_jax.cli.server_arguments import add_server_arguments, server_settings
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError, printable
from mtgrpo_jax.tools.catalog import Tool
from mtgrpo_jax.tools.faults import ToolFault
from mtgrpo_jax.tools.pool import ToolPool

_CHARS_PER_TOKEN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="an mcpServers JSON file")
    parser.add_argument("--model", help="hub name or folder whose tokenizer counts tokens; else they are estimated")
    parser.add_argument("--call", nargs=2, metavar=("NAME", "JSON"), help="call a tool and print what a model reads")
    parser.add_argument("--json", action="store_true", help="print the offered schemas, one on a line")
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = resolve(server_settings(args))
    pool = ToolPool(config.tools, env=config.env)
    if args.call:
        print(printable(asyncio.run(_call(pool, args.call[0], _arguments(args.call[1])))))
        return
    count = _token_counter(args.model) if args.model else None
    asyncio.run(_start_and_stop(pool))
    print(printable("\n".join(map(json.dumps, pool.schemas)) if args.json else _listing(pool.tools, count)))
    if question := pool.open_question():
        print(printable(f"\nA run with this file stops at its start, and asks:\n{question}"), file=sys.stderr)


async def _start_and_stop(pool: ToolPool) -> None:
    async with pool:
        pass


async def _call(pool: ToolPool, name: str, arguments: Any) -> str:
    async with pool, pool.session(await pool.folders.new({}) if pool.folders else None) as tools:
        named = [tool.full_name for tool in pool.tools if name in (tool.remote_name, tool.full_name)]
        if len(named) > 1:
            raise UserError(f"Several servers have a tool {name}. Choose from {', '.join(named)}.")
        try:
            result = await tools.call(named[0] if named else name, arguments, hidden=True)
        except ToolFault as fault:
            raise UserError(f"{fault}.") from None
    if not result.ok:
        raise UserError(f"The call failed. A model would read: {printable(result.text)}")
    if result.done:
        print("In training, this result ends the episode.", file=sys.stderr)
    return result.text


def _arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"""--call takes its arguments as JSON, such as '{{"query": "tea"}}': {error}.""") from None


def _token_counter(model: str) -> Callable[[str], int]:
    try:
        local = Path(model).expanduser()
        path = local / "tokenizer.json" if local.is_dir() else hf_hub_download(model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"Cannot load tokenizer.json of {model}: {str(error).strip().splitlines()[0]}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def _listing(tools: list[Tool], count: Callable[[str], int] | None) -> str:
    offered = [tool for tool in tools if not tool.withheld]
    texts = [json.dumps(tool.schema, ensure_ascii=False) for tool in offered]
    costs = [count(text) if count else round(len(text) / _CHARS_PER_TOKEN) for text in texts]
    about = "" if count else "~"
    rows = [("TOOL", "SERVER", "TOKENS", "DESCRIPTION")]
    for tool, cost in zip(offered, costs, strict=True):
        description = ("(read-only) " if tool.read_only else "") + tool.schema["function"]["description"]
        rows.append((tool.name, tool.server, f"{about}{cost}", textwrap.shorten(description, 70, placeholder=" ...")))
    names, servers = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{name:{names}}  {server:{servers}}  {cost:>6}  {text}".rstrip() for name, server, cost, text in rows]
    method = "" if count else f" (an estimate at {_CHARS_PER_TOKEN} characters a token; --model counts them)"
    lines.append(f"\nOffered: {len(offered)}, for {about}{sum(costs)} tokens in every prompt{method}.")
    lines += [f"Withheld: {tool.full_name} {tool.withheld}." for tool in tools if tool.withheld]
    return "\n".join(lines)
