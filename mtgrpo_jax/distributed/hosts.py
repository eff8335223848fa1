"""The hosts of a run. Host 0 leads, and the others follow its commands."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from mtgrpo_jax.distributed.coordination import gather
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.signals import Interrupted, Signals

_VARIABLES = ("MTGRPO_COORDINATOR", "MTGRPO_NUM_PROCESSES", "MTGRPO_PROCESS_ID")
_TIMEOUT, _SHORTEST_TIMEOUT = 90, 3  # seconds


@dataclass(frozen=True)
class HostRank:
    """This process's number among several, and how it reaches process 0."""

    number: int
    count: int
    host: str  # of process 0
    port: int
    timeout: float  # seconds that a host may take to join, or stay silent

    @property
    def coordinator(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def host_rank() -> HostRank | None:
    """Reads this process's rank from the environment. Returns None if the run has only one host."""
    missing = [name for name in _VARIABLES if not os.environ.get(name)]
    if len(missing) == len(_VARIABLES) or os.environ.get("MTGRPO_NUM_PROCESSES") == "1":
        return None
    if missing:
        raise UserError(f"Several hosts need {', '.join(_VARIABLES)}. Not set: {', '.join(missing)}.")
    count, number = _whole_number("MTGRPO_NUM_PROCESSES", least=1), _whole_number("MTGRPO_PROCESS_ID", least=0)
    if number >= count:
        raise UserError(f"MTGRPO_PROCESS_ID={number} must be below MTGRPO_NUM_PROCESSES={count}: it counts from 0.")
    timeout = (
        _whole_number("MTGRPO_HOST_TIMEOUT", _SHORTEST_TIMEOUT) if os.environ.get("MTGRPO_HOST_TIMEOUT") else _TIMEOUT
    )
    with contextlib.suppress(ValueError):
        address = urlsplit("//" + os.environ["MTGRPO_COORDINATOR"])
        if address.hostname and address.port:
            return HostRank(number, count, address.hostname, address.port, timeout)
    raise UserError(f"MTGRPO_COORDINATOR must be host:port, not {os.environ['MTGRPO_COORDINATOR']!r}.")


def _whole_number(name: str, least: int) -> int:
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {text!r}.")
    return int(text)


class HostGroup:
    """The hosts of a run, as one of them sees them. This is a group of one; `leader_follower.py` has larger ones."""

    def __init__(self) -> None:
        self.signals = Signals()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.signals.__exit__()

    def start(self) -> None:
        """Starts JAX on all hosts. The leader calls it once its checks have passed, and the others at once."""

    def command(self, name: str, /, **data: Any) -> contextlib.AbstractContextManager[None]:
        """All hosts run the body, once the leader has sent them `name` and `data`, which is JSON with NumPy arrays."""
        return contextlib.nullcontext()

    def defer_signals(self) -> None:
        """Up to here a signal ends the run at once. From here on there is something to save first."""
        self.signals.__enter__()

    def check_signals(self) -> None:
        """Raises `Interrupted` on all hosts if any has had a signal. All call it at the same point of a step."""
        if number := max(gather(self.signals.received)):
            raise Interrupted(number)
