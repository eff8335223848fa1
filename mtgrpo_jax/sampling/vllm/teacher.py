"""A running vLLM server as the teacher. It scores each sequence of ids as a prompt."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tenacity

from mtgrpo_jax.config import Config
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.sampling.vllm.client import Client, ServerFault, checked_url
from mtgrpo_jax.system.concurrency import gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_REQUESTS = 16  # at once: the server holds the logits of every token that it is scoring
_SHORTEST_TIMEOUT = 30.0  # seconds


async def check_server(config: Config, text: str, vocab: int) -> list[int]:
    """Refuses a server that cannot score the ids below `vocab`. Returns the server's ids for `text`."""
    client = Client(checked_url(config.teacher.url, "teacher.url"), _SHORTEST_TIMEOUT)
    longest = config.rollout.max_episode_tokens
    try:
        model, context = await client.base_model()
        if context <= longest:  # it also samples one token
            raise UserError(
                f"teacher.url: vLLM at {client.url} takes {context} tokens. "
                f"Start it with --max-model-len={longest + 1}, or lower rollout.max_episode_tokens."
            )
        if (accepted := await client.vocab(model, vocab)) < vocab:
            raise UserError(f"teacher.url: The policy's tokenizer has {vocab} ids, and the teacher only {accepted}.")
        await client.prompt_logprobs(model, [0, 0])
        await client.next_logprobs(model, [0], [0])
        if (ids := await client.tokenize(model, text)) is None:
            raise UserError(
                f"teacher.url: vLLM at {client.url} does not tokenise, so its ids may mean other text than the "
                "policy's. Start it without --skip-tokenizer-init, and let /tokenize through any proxy."
            )
        return ids
    except ServerFault as fault:
        raise UserError(f"teacher.url: vLLM at {client.url} does not answer: {fault}. Start it first.") from fault


class ServedTeacher:
    """The `Teacher` of `teacher.url`. `wait_for` runs a coroutine on the event loop, and returns its result."""

    def __init__(self, config: Config, tokenizer: Any, policys_vocab: int, wait_for: Callable[[Any], Any]) -> None:
        self._patience = config.tools.fault_patience
        self._client = Client(checked_url(config.teacher.url, "teacher.url"), max(self._patience, _SHORTEST_TIMEOUT))
        self._special_ids = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        self._policys_vocab = policys_vocab
        self._wait_for = wait_for
        self._model = ""
        self._is_down = False

    @functools.cached_property
    def vocab(self) -> int:
        return self._ask(self._client.vocab, [self._policys_vocab])[0]

    @functools.cached_property
    def end_ids(self) -> list[int]:
        return list(itertools.compress(self._special_ids, self._ask(self._client.stops_at, self._special_ids)))

    def score(
        self, samples: Sequence[Any], contexts: Sequence[np.ndarray], end_ids: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        of_every_id = self._ask_once_each(self._client.prompt_logprobs, [sample.token_ids for sample in samples])
        logprobs = np.concatenate([each[sample.sampled] for sample, each in zip(samples, of_every_id, strict=True)])
        endings = self._ask_once_each(functools.partial(self._client.next_logprobs, candidates=end_ids), contexts)
        return logprobs, np.array(endings, np.float32)

    def _ask_once_each(self, request: Callable[..., Awaitable[Any]], prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns each prompt's log-probs. Equal prompts are sent once."""
        distinct = {ids.tobytes(): ids.tolist() for ids in prompts}
        answers = dict(zip(distinct, self._ask(request, distinct.values()), strict=True))
        return [np.array(answers[ids.tobytes()], np.float32) for ids in prompts]

    def _ask(self, request: Callable[..., Awaitable[T]], arguments: Iterable[object]) -> list[T]:
        """Returns `request(model, argument)` for each argument. One that fails is sent again."""
        permits = asyncio.Semaphore(MOST_REQUESTS)

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(ServerFault),
            stop=tenacity.stop_after_delay(self._patience),
            wait=tenacity.wait_exponential(0.25, max=10),
            before_sleep=self._warn_once,
            reraise=True,
        )
        async def send(argument: object) -> T:
            self._model = self._model or (await self._client.base_model())[0]
            answer = await request(self._model, argument)
            self._is_down = False
            return answer

        async def send_in_turn(argument: object) -> T:
            async with permits:
                return await send(argument)

        try:
            return self._wait_for(gather_or_cancel(map(send_in_turn, arguments)))
        except ServerFault as fault:
            raise RunStopped(
                f"The teacher at {self._client.url} has failed for tools.fault_patience={self._patience:g} "
                f"seconds: {fault}."
            ) from fault

    def _warn_once(self, attempt: tenacity.RetryCallState) -> None:
        if attempt.outcome and not self._is_down:
            fault = attempt.outcome.exception()
            logger.warning("The teacher at %s failed, and is asked again: %s.", self._client.url, fault)
        self._is_down = True
