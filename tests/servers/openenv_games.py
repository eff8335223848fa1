"""Real OpenEnv servers, for the Python of .venv-openenv. It prints their ports as JSON, and ends with its input."""

import asyncio
import json
import os
import random
import socket
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator

sessions = {"open": 0, "most": 0}


class Guess(Action):
    number: int

    @field_validator("number")
    @classmethod
    def is_small(cls, number):
        """OpenEnv cannot send such an error, and ends the session."""
        if number > 99:
            raise ValueError("Too large.")
        return number


class Move(Action):
    number: int
    reason: str


class Hint(Observation):
    hint: str
    secret: int | None = None


class Guessing(Environment):
    """The number is the seed's last digit. A miss costs 0.25, and the hit pays 1."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    is_counted = False

    def reset(self, seed=None, leak=False, noisy=False, deck="seeded", opening=""):
        seed = {"seeded": seed, "fixed": 0, "shuffled": random.randrange(10)}[deck]
        if seed == 13:
            raise ValueError("Unlucky.")
        self.number, self.is_counted = seed % 10, True
        sessions["open"] += 1
        sessions["most"] = max(sessions.values())
        hint = opening or f"Guess game {random.random() if noisy else seed}."
        return Hint(hint=hint, secret=self.number if leak else None, metadata={"number": self.number})

    def step(self, action):
        if action.number == -1:
            raise ValueError("No negative numbers.")
        if action.number == -2:
            time.sleep(3)
        if action.number == -3:
            os._exit(1)
        if action.number == self.number:
            return Hint(hint="Right.", reward=1, done=True)
        return Hint(hint="Higher." if action.number < self.number else "Lower.", reward=-0.25)

    def close(self):
        sessions["open"] -= self.is_counted


class Counting(MCPEnvironment):
    """Each `add` pays 0.5. Reaching the seed pays 2, and ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.total = FastMCP("counting"), 0

        @tools.tool
        def add(amount: int) -> int:
            """Adds to the total."""
            if amount < 0:
                raise ValueError("Rate limit exceeded.")
            time.sleep(3 * (amount == 999))
            self.total += amount
            return self.total

        super().__init__(tools)

    def reset(self, seed=None):
        self.goal = seed
        return Observation(metadata={"goal": seed})

    async def step_async(self, action):
        seen = await super().step_async(action)
        if isinstance(action, CallToolAction) and not seen.error:
            seen.done = self.total == self.goal
            seen.reward = 2 if seen.done else 0.5
        return seen

    def _step_impl(self, action, **_):
        raise ValueError("Only tools.")


async def serve():
    apps = {
        "guessing": create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=2),
        "single": create_fastapi_app(Guessing, Move, Hint),
        "impatient": create_fastapi_app(Guessing, Guess, Hint),
        "counting": create_fastapi_app(Counting, CallToolAction, CallToolObservation, max_concurrent_envs=2),
    }
    apps["guessing"].get("/sessions")(lambda: sessions)
    ports, running = {}, []
    for name, app in apps.items():
        listening = socket.create_server(("127.0.0.1", 0))
        pings = {"ws_ping_interval": 0.2, "ws_ping_timeout": 2} if name == "impatient" else {}
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", **pings))
        running.append(asyncio.create_task(server.serve([listening])))
        ports[name] = listening.getsockname()[1]
    print(json.dumps(ports), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


asyncio.run(serve())
