"""A call to `generate` on its way through the embedded sampler."""

import concurrent.futures
import contextlib
import dataclasses

from mtgrpo_jax.sampling.embedded.prefix_cache import PrefixCache
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling


@dataclasses.dataclass(eq=False)
class Request:
    key: EpisodeKey
    ids: list[int]  # grows as tokens are sampled
    sampling: Sampling
    result: concurrent.futures.Future[Generation] = dataclasses.field(default_factory=concurrent.futures.Future)
    admitted: concurrent.futures.Future[None] = dataclasses.field(default_factory=concurrent.futures.Future)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    version: int = 0

    @property
    def left(self) -> int:
        """The most tokens that it may still sample."""
        return self.sampling.max_tokens - len(self.logprobs)

    @property
    def final_length(self) -> int:
        return len(self.ids) + self.left

    @property
    def done(self) -> bool:
        return bool(self.logprobs) and (self.ids[-1] in self.sampling.stop_ids or not self.left)

    def missing(self, index: PrefixCache) -> int:
        """How many of its ids have no slot yet. With a draft in the cache this is negative."""
        return len(self.ids) - len(index.path(self.key))

    def admit(self) -> None:
        """Tells the caller that the wait for a place is over. After new weights it has been told already."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.admitted.set_result(None)

    def answer(self) -> None:
        if self.result.set_running_or_notify_cancel():
            self.result.set_result(Generation(self.ids[-len(self.logprobs) :], self.logprobs, self.version))
