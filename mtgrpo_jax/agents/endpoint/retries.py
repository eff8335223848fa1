"""The calls of one key, kept so that a retried request gets its first try's reply and is no new turn."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from mtgrpo_jax.agents.endpoint.calls import Call, Model, Refusal
from mtgrpo_jax.agents.endpoint.exchange import Answer

KEPT_CALLS = 1024


@dataclass(eq=False)
class _Try:
    digest: bytes
    task: "asyncio.Task[Answer | Exception]"
    waiting: int = 0
    is_delivered: bool = False
    timer: asyncio.TimerHandle | None = None


class Retries:
    """Sampling outlives a client that hangs up, since its retry may follow. With `patience`, for so many seconds."""

    def __init__(self, model: Model, patience: float | None = None) -> None:
        self._model, self._patience = model, patience
        self._recent: deque[_Try] = deque(maxlen=KEPT_CALLS)
        self._running: set[asyncio.Task[Answer | Exception]] = set()

    @contextlib.contextmanager
    def sampling(self, call: Call, digest: bytes, *, is_retry: bool) -> Iterator["asyncio.Task[Answer | Exception]"]:
        """The task that answers the request with this digest. Leaving without an exception counts as delivery.

        Not every client marks its retries, so a request also counts as one if its like was hung up on.
        """
        same = [each for each in self._recent if each.digest == digest and not each.task.cancelled()]
        same = [each for each in same if is_retry or not (each.is_delivered or each.waiting)]
        if same:  # of equal requests, the one to be retried is the latest that nobody has received or waits for
            chosen = min(reversed(same), key=lambda each: (each.is_delivered, each.waiting))
        else:
            self._recent.append(chosen := _Try(digest, asyncio.create_task(self._answer(call))))
            self._running.add(chosen.task)
            chosen.task.add_done_callback(self._running.discard)
        if chosen.timer:
            chosen.timer.cancel()
        chosen.waiting += 1
        try:
            yield chosen.task
            chosen.is_delivered = True
        finally:
            chosen.waiting -= 1
            if self._patience is not None and not (chosen.waiting or chosen.task.done()):
                chosen.timer = asyncio.get_running_loop().call_later(self._patience, chosen.task.cancel)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def _answer(self, call: Call) -> Answer | Exception:
        try:
            return Answer(await self._model.complete(call))
        except Exception as error:
            # A refusal is kept for a retry, but not its frames, which hold the whole request.
            if isinstance(error, Refusal):
                error.__traceback__ = error.__context__ = error.__cause__ = None
            return error
