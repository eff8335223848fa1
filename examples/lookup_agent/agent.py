"""An OpenAI Agents SDK agent that looks up facts about made-up companies.

python examples/lookup_agent/agent.py "How many staff does Amber Air have?"
"""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agents import Agent, FunctionTool, Runner

sys.path.append(str(Path(__file__).resolve().parents[2] / "envs" / "lookup"))  # the companies' data

import lookup_facts


def tool(function: Callable[..., str]) -> FunctionTool:
    """Like the SDK's `function_tool`, but without titles in the schema, which every prompt would pay for."""
    names = list(inspect.signature(function).parameters)
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}

    async def invoke(context: Any, text: str) -> str:
        arguments = json.loads(text)
        if missing := [name for name in names if name not in arguments]:
            return f"Missing arguments: {', '.join(missing)}."
        try:
            return function(*(str(arguments[name]) for name in names))
        except LookupError as error:
            return str(error)

    return FunctionTool(function.__name__, function.__doc__ or "", schema, invoke, strict_json_schema=False)


@tool
def find(company: str) -> str:
    """A company's code."""
    return lookup_facts.find_company(company)


@tool
def get(field: str, code: str) -> str:
    """Its price or staff."""
    return lookup_facts.get_fact(field, code)


agent = Agent(name="lookup", instructions="Use the tools. Answer with a number.", tools=[find, get])

if __name__ == "__main__":
    print(Runner.run_sync(agent, sys.argv[1]).final_output)
