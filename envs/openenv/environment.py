"""An OpenEnv server as the environment. Each episode is one of its sessions, and each call or reply is one step."""

import asyncio
import contextlib
import json
import math
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anyio.from_thread import start_blocking_portal
from openenv_seeds import check_seeding
from openenv_text import Actions, observation_text, result_text
from openenv_wire import Rejected, Server, Session

from mtgrpo_jax import Environment, Episode, EpisodeError, Task, ToolFault, Turn, UserError
from mtgrpo_jax.tools import ToolSession

SERVER = "openenv"  # what settings such as tools.exclude call the server of its tools
BEGIN = {"role": "user", "content": "Begin."}  # the prompt of a task that is only a seed, until it has an observation
_REACH_SECONDS = 10.0
_CHECKED_RESETS = 4  # different sets of arguments with which the seed is tried


def step_reward(episode: Episode, turn: Turn) -> float:
    """What a turn's steps earned. The last turn's share is `last_reward`, so the two add up to `total_reward`."""
    earned = zip(episode.turns[:-1], episode.task.extra["step_rewards"], strict=False)
    return next((reward for each, reward in earned if each is turn), 0.0)


def last_reward(episode: Episode) -> float:
    return math.fsum(episode.task.extra["step_rewards"][len(episode.turns) - 1 :])


def total_reward(episode: Episode) -> float:
    return math.fsum(episode.task.extra["step_rewards"])


@dataclass
class _Play:
    episode: Episode
    session: Session
    is_done: bool = False
    lost: str = ""  # how an action has ended the session
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def step(self, action: dict[str, Any]) -> Any:
        """Returns the observation. Raises `Rejected` for an invalid action, and for one that ends the session."""
        async with self.one_at_a_time:
            if self.lost:
                raise Rejected(self.lost)
            if self.session.has_ended:
                raise ToolFault("The OpenEnv server ended the session between two steps.")
            try:
                return self._noted(await self.session.ask("step", action))
            except ToolFault as fault:
                self.lost = str(fault)
                raise Rejected(self.lost) from None
            except asyncio.CancelledError:
                self.lost = "The OpenEnv server gave no answer within tools.call_timeout."
                raise

    def _noted(self, answer: dict[str, Any]) -> Any:
        """Notes the step's reward under the episode's last turn, and returns its observation."""
        reward, earned = answer.get("reward") or 0, self.episode.task.extra["step_rewards"]
        if not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise ToolFault(f"The OpenEnv server gave the reward {reward!r:.60}, which is no finite number.")
        earned += [0.0] * (len(self.episode.turns) - len(earned))
        earned[-1] += reward
        self.is_done = bool(answer.get("done"))
        return answer.get("observation")


class OpenEnv(Environment):
    default_rewards = ("last_reward",)
    default_turn_rewards = ("step_reward",)

    def __init__(
        self,
        url: str = "",
        seeds: int = 1000,
        eval_seeds: int = 64,
        fields: str = "",
        timeout: float = 60.0,
        reset: dict[str, Any] | None = None,
        check_seed: bool = True,
    ) -> None:
        if seeds < 1 or eval_seeds < 0 or not 0 < timeout < math.inf:
            raise UserError("Its options seeds and timeout must be above 0, and eval_seeds at least 0.")
        if "seed" in (reset or {}):
            raise UserError("Its option reset may not hold a seed, which would make all tasks one.")
        self._reset, self._checks_seed = reset or {}, check_seed
        self._server, self._fields = Server(url, timeout), fields.split()
        self._seeds = {"train": range(seeds), "eval": range(seeds, seeds + eval_seeds)}
        self._plays: dict[int, _Play] = {}  # by the id of their episode
        self._checked_resets: list[dict[str, Any]] = []
        self._first_seeds: dict[int, Any] = {}  # by the hash of a task's messages and its other arguments of reset
        self._actions, self._tools = _blocking(self._describe)
        self.system_prompt = "" if self._tools else self._actions.instruction()

    def tasks(self, split: Literal["train", "eval"]) -> list[Task]:
        if self._seeds[split]:
            self._check_seeding(self._reset)
        return [Task(f"seed-{seed}", [dict(BEGIN)], extra={"seed": seed}) for seed in self._seeds[split]]

    def check_task(self, task: Task) -> str | None:
        seed, arguments = task.extra.get("seed"), task.extra.get("reset")
        if seed not in (None, "") and not _is_seed(seed):
            return f"Its seed must be a whole number from 0 up, not {seed!r:.60}."
        if not isinstance(arguments or {}, dict):
            return f"Column reset must hold an object of arguments, not {arguments!r:.60}."
        if _is_seed(seed) and "seed" not in (arguments or {}):
            rest = hash(json.dumps([task.messages, arguments], default=str))
            if self._first_seeds.setdefault(rest, seed) != seed:  # only the seed tells it from an earlier task
                self._check_seeding(self._reset | (arguments or {}))
        return None

    def rewards(self) -> dict[str, Callable[..., Any]]:
        return {"step_reward": step_reward, "last_reward": last_reward, "total_reward": total_reward}

    def success(self, episode: Episode) -> bool:
        return episode.end_reason == "done" and last_reward(episode) >= 1

    def own_tools(self) -> Sequence[Any]:
        """As an MCP server in this process, so that they get the limits and the masking of any tool."""
        if not self._tools:
            return []
        from mcp import types  # the SDK takes seconds to import
        from mcp.server import Server as McpServer

        marks = {"mtgrpo/fault": False}
        listed = [types.Tool.model_validate(tool | {"_meta": marks}) for tool in self._tools]

        async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
            return types.ListToolsResult(tools=listed)

        async def call_tool(context: Any, params: Any) -> types.CallToolResult:
            try:
                text, ok = await self._call((params.meta or {}).get("mtgrpo/state"), params.name, params.arguments)
                is_fault = False
            except ToolFault as fault:
                text, ok, is_fault = str(fault), False, True
            content: list[Any] = [types.TextContent(type="text", text=text)]
            return types.CallToolResult(content=content, is_error=not ok, _meta={"mtgrpo/fault": is_fault})

        return [McpServer(SERVER, on_list_tools=list_tools, on_call_tool=call_tool)]

    @contextlib.asynccontextmanager
    async def open_episode(self, episode: Episode) -> AsyncIterator[None]:
        episode.task.extra["step_rewards"] = []  # for each turn
        async with self._server.session() as session:
            self._plays[id(episode)] = _Play(episode, session)
            try:
                yield
            finally:
                del self._plays[id(episode)]

    async def start(self, episode: Episode, tools: ToolSession) -> str | None:
        if self._tools:
            tools.set_state(SERVER, id(episode))
        arguments = self._reset | _reset_arguments(episode.task)
        try:
            answer = await self._plays[id(episode)].session.ask("reset", arguments)
        except Rejected as error:
            raise ToolFault(f"{self._server.name} failed to reset: {error}") from None
        text = observation_text(answer.get("observation"), self._fields)
        if text and episode.messages[-1] == BEGIN:
            episode.messages[-1]["content"] = text
            return None
        return text

    async def reply(self, episode: Episode) -> str | None:
        if self._tools:
            return None
        if (action := self._actions.read(episode.answer)) is None:
            return "Error: The reply must be a JSON object."
        try:
            return observation_text(await self._plays[id(episode)].step(action), self._fields)
        except Rejected as error:
            return f"Error: {error}"

    async def should_end(self, episode: Episode) -> bool:
        play = self._plays[id(episode)]
        return play.is_done or bool(play.lost)

    async def finish(self, episode: Episode, tools: ToolSession) -> None:
        """An action that lost the session counts against the model, unless the server is down for everyone."""
        play = self._plays[id(episode)]
        async with play.one_at_a_time:  # a call that has timed out may still be on its way to being cancelled
            lost = play.lost
        if lost:
            try:
                await self._server.get("schema", _REACH_SECONDS)
            except ToolFault as fault:
                raise ToolFault(f"{lost} {fault}") from None
            raise EpisodeError(lost)

    async def _describe(self) -> tuple[Actions, list[dict[str, Any]]]:
        schemas = await self._server.get("schema", _REACH_SECONDS)
        if not (isinstance(schemas, dict) and isinstance(schemas.get("action"), dict)):
            raise UserError(f"{self._server.name} describes no action at /schema. Is that its address?")
        kinds = (schemas.get(kind) or {} for kind in ("observation", "reset_observation"))
        known = dict.fromkeys(name for kind in kinds for name in kind.get("properties", ()))
        if unknown := [name for name in self._fields if name not in known]:
            raise UserError(f"Its option fields names {unknown[0]}, but observations have {', '.join(known)}.")
        actions, tools = Actions(schemas["action"]), list[Any]()
        if "tool_name" in actions.fields or actions.fields.keys() <= {"type"}:
            async with self._server.session() as session:
                with contextlib.suppress(Rejected):  # its own kind of action, which only resembles a call
                    answer = await session.ask("step", {"type": "list_tools"})
                    tools = (answer.get("observation") or {}).get("tools") or []
        return actions, tools

    async def _call(self, episode: Any, name: str, arguments: dict[str, Any] | None) -> tuple[str, bool]:
        """The text for the model, and whether the call worked."""
        if episode not in self._plays:
            raise ToolFault("The tools of an OpenEnv server work only inside one of its episodes.")
        try:
            seen = await self._plays[episode].step(
                {"type": "call_tool", "tool_name": name, "arguments": arguments or {}}
            )
        except Rejected as rejection:
            return str(rejection), False
        if not (isinstance(seen, dict) and seen.keys() >= {"result", "error"}):
            return observation_text(seen, self._fields), True
        if not (error := seen["error"]):
            result = seen["result"]
            return result_text(result), not (isinstance(result, dict) and result.get("is_error"))
        if isinstance(error, dict) and error.get("error_type") == "transport_error":
            raise ToolFault(f"{self._server.name} failed: {error.get('message')}")
        return str(error.get("message") if isinstance(error, dict) else error), False

    def _check_seeding(self, arguments: dict[str, Any]) -> None:
        checked = self._checked_resets
        if self._checks_seed and arguments not in checked and len(checked) < _CHECKED_RESETS:
            _blocking(check_seeding, self._server, arguments, self._fields)
            checked.append(arguments)


def _is_seed(value: Any) -> bool:
    """A table may hold 7 as text, and pandas writes it as 7.0."""
    return (text := str(value).strip().removesuffix(".0")).isdecimal() and len(text) < 100


def _reset_arguments(task: Task) -> dict[str, Any]:
    """A task without a seed gets one from its id, so that the episodes of its group start alike."""
    seed = task.extra.get("seed")
    seed = int(str(seed).strip().removesuffix(".0")) if _is_seed(seed) else zlib.crc32(task.id.encode()) >> 1
    return {"seed": seed} | (task.extra.get("reset") or {})


def _blocking(function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    """Asks the server before the run starts, when any failure is the user's to mend."""
    try:
        with start_blocking_portal() as portal:  # in a thread, since a notebook's own has a running loop
            return portal.call(function, *arguments)
    except (ToolFault, Rejected) as error:
        raise UserError(str(error)) from None
