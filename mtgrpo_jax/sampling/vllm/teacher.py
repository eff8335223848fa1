"""A running vLLM server as the teacher. It scores each sequence of ids as a prompt."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.sampling.vllm.client import Client, ServerFault, checked_url
from mtgrpo_jax.system.concurrency import gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_REQUESTS = 16  # at once: the server holds the logits of every token that it is scoring
_SHORTEST_TIMEOUT, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 0.25, 10.0  # seconds


class ServedTeacher:
    def __init__(self, config: Config) -> None:
        self._patience, self._longest = config.tools.fault_patience, config.rollout.max_episode_tokens
        self._client = Client(checked_url(config.teacher.url, "teacher.url"), max(self._patience, _SHORTEST_TIMEOUT))
        self._model, self._vocab, self._is_down = "", 0, False

    async def check(self, text: str, ids: int) -> list[int]:
        """Refuses a server that cannot score the first `ids` ids. Returns those of `text`."""
        client = Client(self._client.url, _SHORTEST_TIMEOUT)
        try:
            model, context = await client.base_model()
            if context <= self._longest:  # it also samples one token
                raise UserError(
                    f"teacher.url: vLLM at {client.url} takes {context} tokens. "
                    f"Start it with --max-model-len={self._longest + 1}, or lower rollout.max_episode_tokens."
                )
            if (vocab := await client.vocab(model, ids)) < ids:
                raise UserError(f"teacher.url: The policy's tokenizer has {ids} ids, and the teacher only {vocab}.")
            await client.prompt_logprobs(model, [0, 0])
            await client.next_logprobs(model, [0], [0])
            if (tokens := await client.tokenize(model, text)) is None:
                raise UserError(
                    f"teacher.url: vLLM at {client.url} does not tokenise, so its ids may mean other text than the "
                    "policy's. Start it without --skip-tokenizer-init, and let /tokenize through any proxy."
                )
            return tokens
        except ServerFault as fault:
            raise UserError(f"teacher.url: vLLM at {client.url} does not answer: {fault}. Start it first.") from fault

    async def vocab(self, most: int) -> int:
        """How many of the first `most` ids the server takes. No other may be sent to it."""
        self._vocab = self._vocab or await self._patiently(self._client.vocab, most)
        return self._vocab

    async def end_ids(self, candidates: Sequence[int]) -> list[int]:
        """Those of the candidates at which the teacher stops."""
        return list(itertools.compress(candidates, await self._for_each(self._client.stops_at, candidates)))

    async def logprobs(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Of every id of each sequence, with 0 for its first."""
        return await self._for_each_distinct(self._client.prompt_logprobs, sequences)

    async def next_logprobs(self, sequences: Sequence[np.ndarray], candidates: Sequence[int]) -> list[np.ndarray]:
        """Of each candidate, as the id that follows each sequence."""
        request = functools.partial(self._client.next_logprobs, candidates=candidates)
        return await self._for_each_distinct(request, sequences)

    async def _for_each_distinct(
        self, request: Callable[..., Awaitable[list[float]]], sequences: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Equal sequences are sent once."""

        async def ask(model: str, ids: np.ndarray) -> np.ndarray:
            return np.array(await request(model, ids.tolist()), np.float32)

        distinct = {ids.tobytes(): ids for ids in sequences}
        scores = dict(zip(distinct, await self._for_each(ask, distinct.values()), strict=True))
        return [scores[ids.tobytes()] for ids in sequences]

    async def _for_each(self, request: Callable[..., Awaitable[T]], arguments: Iterable[object]) -> list[T]:
        room = asyncio.Semaphore(MOST_REQUESTS)

        async def ask(argument: object) -> T:
            async with room:
                return await self._patiently(request, argument)

        return await gather_or_cancel(map(ask, arguments))

    async def _patiently(self, request: Callable[..., Awaitable[T]], argument: object) -> T:
        deadline, pause = time.monotonic() + self._patience, _FIRST_PAUSE
        while True:
            try:
                self._model = self._model or (await self._client.base_model())[0]
                answer = await request(self._model, argument)
            except ServerFault as fault:
                if time.monotonic() >= deadline:
                    raise RunStopped(
                        f"The teacher at {self._client.url} has failed for tools.fault_patience={self._patience:g} "
                        f"seconds: {fault}."
                    ) from fault
                if not self._is_down:
                    logger.warning("The teacher at %s failed, and is asked again: %s.", self._client.url, fault)
                self._is_down = True
                await asyncio.sleep(min(pause, deadline - time.monotonic()))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._is_down = False
                return answer
