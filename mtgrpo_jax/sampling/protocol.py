"""What the episode loop needs from a sampler, and the training loop from the engine around it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mtgrpo_jax.episode import Metrics


class EpisodeKey(NamedTuple):
    """Names one sequence of an episode. With a token's position it decides the randomness of that token."""

    seed: int
    phase: str  # "grpo", "eval" or "probe"
    step: int
    group: int
    number: int  # the episode's index in its group
    branch: int = 0  # 0 is the episode's first sequence

    @property
    def group_key(self) -> "EpisodeKey":
        """The same for all sequences of a group's episodes."""
        return self._replace(number=0, branch=0)

    def entropy(self, position: int = 0) -> int:
        """63 bits that are the same in every process, and unrelated between neighbouring keys."""
        return int.from_bytes(self.digests([position])) >> 1

    def digests(self, positions: Iterable[int]) -> bytes:
        """For each position, the 8 bytes of a hash of `repr((*self, position))`, without a branch of 0."""
        fields = tuple(self) if self.branch else self[:-1]
        start, digests = hashlib.blake2b(repr(fields)[:-1].encode(), digest_size=8), []
        for position in positions:
            (whole := start.copy()).update(b", %d)" % position)
            digests.append(whole.digest())
        return b"".join(digests)


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy, with log-probs at temperature 1
    top_p: float
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Generation:
    ids: list[int]  # with the stop token, if one was sampled
    logprobs: list[float]
    version: int  # of the oldest weights that sampled any of the ids
    # The tokens that a server computed as prompts for this generation, if it says so.
    prefilled: int | None = field(default=None, compare=False)


class Sampler(Protocol):
    """Both methods are called on the event loop. A cancelled `generate` abandons its request."""

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        """Continues `ids` up to a stop token or `sampling.max_tokens`.

        The list stays the caller's, who adds to it afterwards. A sampler that needs it for longer makes a copy.
        """

    def release(self, key: EpisodeKey) -> None:
        """Says that the sequence is over, so its cache may go."""


class Engine(Protocol):
    """A sampler and the way that weights reach it. All hosts call `load` at the same time, and only host 0 samples."""

    @property
    def sampler(self) -> Sampler: ...

    def load(self, weights: dict[str, Any], version: int) -> Metrics:
        """Makes the sampler use these weights from now on."""

    def metrics(self) -> Metrics:
        """Returns the tokens that the sampler has computed since the last call, and those that it computed again."""

    def work(self, wait: float = 0.0) -> bool:
        """Does a little sampling on the calling thread and returns True, or else waits for up to `wait` seconds."""

    def wake(self) -> None:
        """Ends that wait early. Any thread may call it."""
