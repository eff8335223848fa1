"""Counts the calls to each server against its budget. The count is kept in a file, so a restart gives no call back."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.old_formats import NewerFormat, stored_format
from mtgrpo_jax.system.files import write_text
from mtgrpo_jax.tools.validation import check_json

FORMAT = 1
_COUNT = {"description": "a whole number", "type": "integer"}
_CALLS = {"description": "an object", "type": "object", "additionalProperties": _COUNT}


class Ledger:
    def __init__(self, servers: Iterable[str], budgets: Mapping[str, float]) -> None:
        self._calls = dict.fromkeys(servers, 0)  # also keeps restored counts of servers that this run does not use
        self._budgets = budgets
        self._path: Path | None = None

    def state(self) -> dict[str, Any]:
        return {"format": FORMAT, "calls": dict(self._calls)}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes over a saved `state`. No count goes down, since a checkpoint may be older than the file."""
        stored_format(state, FORMAT, "The saved tool budget")
        for server, calls in state.get("calls", {}).items():
            self._calls[server] = max(self._calls.get(server, 0), calls)

    def keep_in(self, path: Path) -> None:
        self.restore(read_ledger(path))
        self._path = path

    def check_budget(self, server: str) -> None:
        """Stops the run if the server's budget has no room for another call."""
        budget = self._budgets.get(server, math.inf)
        if self._calls[server] + 1 > budget:
            raise RunStopped(
                f"Server {server} has used its budget of {budget:.0f} calls. Raise tools.budgets to go on."
            )

    def count_call(self, server: str) -> None:
        """Counts a call that is about to be sent. If the server has a budget, the count is saved first."""
        self.check_budget(server)
        self._calls[server] += 1
        if server in self._budgets:
            self.save()

    def save(self) -> None:
        if self._path and any(self._calls.values()):
            try:
                write_text(self._path, json.dumps(self.state()) + "\n")
            except OSError as error:
                raise RunStopped(f"The count of calls cannot be written to {self._path}: {error.strerror}.") from None


def read_ledger(path: Path) -> dict[str, Any]:
    """Returns the state that was saved in the file, or one without calls if there is no file."""
    try:
        state = json.loads(path.read_text(encoding="utf-8-sig"))
        stored_format(state, FORMAT, path)
        check_json('"calls"', state.get("calls"), _CALLS)
    except FileNotFoundError:
        return {"format": FORMAT, "calls": {}}
    except NewerFormat:
        raise
    except (OSError, ValueError, AttributeError, UserError) as error:
        raise UserError(
            f"{path} cannot be read as a count of calls ({error}). Remove it to count on from the last checkpoint."
        ) from None
    return state
