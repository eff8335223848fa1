"""Results of the tools in tools.read_only. A group's episodes make the same calls, often at the same moment."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator

from mtgrpo_jax.tools.results import ToolResult

_Key = tuple[str, int, str]


class ResultCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._results: OrderedDict[_Key, ToolResult] = OrderedDict()
        self._in_flight: dict[_Key, asyncio.Event] = {}
        self._versions: Counter[str] = Counter()

    async def get(self, server: str, call: str, fetch: Callable[[], Awaitable[ToolResult]]) -> tuple[ToolResult, bool]:
        """The result, and whether it came from the cache. Errors are not kept."""
        key = (server, self._versions[server], call)
        if key in self._in_flight:  # only once: if that call fails, the rest don't queue up behind each other
            await self._in_flight[key].wait()
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key], True
        done = self._in_flight[key] = asyncio.Event()
        try:
            result = await fetch()
            if result.ok:
                self._results[key] = result
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
            return result, False
        finally:
            self._in_flight.pop(key, None)
            done.set()

    @contextlib.contextmanager
    def writing(self, server: str) -> Iterator[None]:
        """Around a call that may change what the server's other tools return."""
        try:
            yield
        finally:
            self._versions[server] += 1
