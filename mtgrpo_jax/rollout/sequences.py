"""The ids and log-probs of an episode's sequences. Branches share the ids that they start with."""

from mtgrpo_jax.episode import Branch, Turn
from mtgrpo_jax.packed import Packed, common_length
from mtgrpo_jax.sampling.protocol import Generation

_KEPT_LISTS = 2  # enough for an agent and its sub-agent


class Sequences(list[Branch]):
    """The first has plain lists, which become the episode's own. The others are packed.

    The sampler needs all ids as a list with each turn. So those that grew last have one, which is never copied.
    """

    def __init__(self) -> None:
        self._lists: dict[int, list[int]] = {}  # by the sequence's number, the newest last
        self._newest_branch = 0

    def context(self, number: int, parent: Turn | None, new_ids: list[int]) -> list[int]:
        """Returns all the ids before a turn in that sequence: those up to the parent's end, and then the new ones."""
        if parent and parent.sequence == number and number in self._lists:
            ids = self._lists.pop(number)  # it comes back only if the turn is added
        else:
            ids = self._ids(parent.sequence)[: parent.end] if parent else []
        ids += new_ids
        return ids

    def add_turn(self, number: int, parent: Turn | None, context: list[int], sampled: Generation) -> None:
        """Adds what `context` gave for these arguments, and the sampled ids, to the sequence."""
        sequence, start = self[number], len(context)
        context += sampled.ids
        if number == 0:
            sequence.token_ids += context[len(sequence.token_ids) :]
            sequence.logprobs += [0.0] * (start - len(sequence.logprobs)) + sampled.logprobs
        else:
            ids, logprobs = sequence.stored("token_ids"), sequence.stored("logprobs")
            if not (isinstance(ids, Packed) and isinstance(logprobs, Packed)):
                ids, logprobs = self._shared_start(context, parent), Packed("d")
            sequence.token_ids = ids.extended(context[len(ids) :])
            sequence.logprobs = logprobs.padded(start).extended(sampled.logprobs)
            self._newest_branch = number
        self._lists[number] = context
        if len(self._lists) > _KEPT_LISTS:
            del self._lists[next(iter(self._lists))]

    def _ids(self, number: int) -> list[int]:
        return self._lists.get(number) or self[number].token_ids

    def _shared_start(self, ids: list[int], parent: Turn | None) -> Packed:
        """The start of a new branch that the one which it leaves holds already, or else the newest one."""
        other = (parent and parent.sequence) or self._newest_branch
        packed = self[other].stored("token_ids")
        return packed.prefix(common_length(ids, self._ids(other))) if isinstance(packed, Packed) else Packed("i")
