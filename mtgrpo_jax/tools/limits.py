"""The settings that limit each server, and the waits that its rate and its faults call for."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Collection, Mapping, Sequence
from email.utils import parsedate_to_datetime

from mtgrpo_jax.config import ToolsConfig
from mtgrpo_jax.errors import Problems, UserError
from mtgrpo_jax.tools.server_file import ServerSpec

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30.0  # seconds
_ROUNDS_TO_STOP = 3  # of faults, before giving up; two could just straddle a long training step


def check_sharing(config: ToolsConfig, servers: Collection[str]) -> None:
    """Checks the names in tools.stateful and tools.shared."""
    with Problems() as problems:
        for setting in ("stateful", "shared"):
            for name in getattr(config, setting):
                with problems.catching():
                    _check_server_name(setting, name, servers)
        for name in sorted(set(config.stateful) & set(config.shared)):
            problems.add(f"The server {name} is in both tools.stateful and tools.shared. Keep one.")


def check_folder_servers(config: ToolsConfig, specs: Sequence[ServerSpec], *, sandbox: bool) -> None:
    """Checks the servers that name ${episodeFolder}."""
    with Problems() as problems:
        for spec in specs:
            named = f"The server {spec.name} names ${{episodeFolder}}"
            if spec.uses_folder and spec.name in config.shared:
                problems.add(f"{named}, so each episode has its own. Take it out of tools.shared.")
            if spec.uses_folder and spec.url and sandbox:
                problems.add(
                    f"{named}, but one that is reached by a URL cannot be put in the sandbox. "
                    'Give it a "command", or add --config.env.sandbox=false'
                )


def _check_server_name(setting: str, name: str, servers: Collection[str]) -> None:
    if name not in servers:
        known = f"The servers are {', '.join(servers)}." if servers else "tools.servers is not set."
        raise UserError(f"tools.{setting} names {name}, but there is no such server. {known}")


def per_server(setting: str, items: Sequence[str], servers: Collection[str]) -> dict[str, float]:
    """Reads the server=number items of tools.rate_limits or tools.budgets."""
    numbers = {}
    for item in items:
        name, _, text = (part.strip() for part in item.rpartition("="))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not name or not 0 < number < math.inf:
            raise UserError(f"tools.{setting} takes server=number, with a number above 0, not {item!r}.")
        _check_server_name(setting, name, servers)
        if name in numbers:
            raise UserError(f"tools.{setting} names the server {name} twice.")
        numbers[name] = number
    return numbers


def retry_after_seconds(headers: Mapping[str, str]) -> float:
    """Reads a Retry-After header, which holds seconds or a date. Returns 0 if it is missing or unreadable."""
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0


class Throttle:
    """Spaces the calls to one server, and holds all of them back for longer and longer while it fails.

    Calls that were in flight together and then fail count as one round of faults.
    """

    def __init__(self, rate: float, patience: float) -> None:
        self._gap = 1 / rate
        self._patience = patience
        self._turn = asyncio.Lock()
        self._rounds = 0  # since the last answer
        # These are all times.
        self._next_call = self._paused_until = self._first_fault = self._last_round = -math.inf

    async def wait_out_backoff(self) -> None:
        while (seconds := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    async def wait_for_turn(self) -> None:
        async with self._turn:
            while (seconds := max(self._next_call, self._paused_until) - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            self._next_call = time.monotonic() + self._gap

    def answered(self) -> None:
        self._rounds = 0

    def failed(self, started: float, retry_after: float = 0.0) -> None:
        """Notes the fault of a try that began at `started`."""
        now = time.monotonic()
        pause = min(retry_after, self._patience / 2)
        if started > self._last_round:
            if not self._rounds:
                self._first_fault = now
            backoff = min(_FIRST_PAUSE * 2 ** min(self._rounds, 10), _LONGEST_PAUSE, self._patience / _ROUNDS_TO_STOP)
            pause = max(pause, backoff)
            self._rounds += 1
            self._last_round = now
        self._paused_until = max(self._paused_until, now + pause)

    def out_of_patience(self) -> bool:
        return self._rounds >= _ROUNDS_TO_STOP and time.monotonic() - self._first_fault >= self._patience
