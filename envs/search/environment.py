"""Questions with short answers, and a tool that searches the user's corpus."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtgrpo_jax import Conversation, Environment, Episode, Turn, UserError
from mtgrpo_jax.rollout.rewards import mentions, normalise, well_formed
from mtgrpo_jax.tasks import open_tasks

_SHORT_WORDS = 10


def calls_worked(episode: Episode, turn: Turn) -> float:
    """The share of the first turn's calls that worked."""
    return sum(call.ok for call in turn.calls) / len(turn.calls) if _is_paid(episode, turn) else 0.0


def found_answer(episode: Episode, turn: Turn) -> float:
    """1 if a result of the first turn holds an answer. An error doesn't count: it may quote the model's own words."""
    results = (call.result for call in turn.calls if call.ok)
    return float(_is_paid(episode, turn) and any(mentions(result, episode.task.answers) for result in results))


def _is_paid(episode: Episode, turn: Turn) -> bool:
    """Turns are normalised one by one, so a reward that a later turn could earn would be worth putting off."""
    return turn is episode.turns[0] and bool(turn.calls)


def answer_format(episode: Episode) -> float:
    """0.5 for a well-formed episode that ends with a reply; 0.25 more if that is short, and if no call is repeated."""
    limit = max([_SHORT_WORDS, *(len(normalise(answer).split()) for answer in episode.task.answers)])
    is_short = len(normalise(episode.answer).split()) <= limit
    calls = [(call.name, normalise(" ".join(map(str, call.arguments.values())))) for call in episode.calls]
    return well_formed(episode) * (0.5 + 0.25 * is_short + 0.25 * (len(set(calls)) == len(calls)))


class Search(Environment):
    system_prompt = "Search before you answer. Then reply with the answer alone, in a few words."

    def __init__(
        self,
        index: str = "search_index",
        results: int = 3,
        examples: str = "mandarjoshi/trivia_qa:rc.nocontext:train[:2000]",
    ) -> None:
        """An empty `index` leaves the searching to the server of `tools.servers`."""
        if results < 1:
            raise UserError(f"results must be at least 1, not {results}.")
        self._index, self._results, self._examples = Path(index).expanduser().resolve(), results, examples
        if index:
            if not (self._index / "index.json").is_file():
                raise UserError(f"{self._index} holds no index. Run mtgrpo index CORPUS, or set env.options=index=DIR.")
            self.servers = "servers.json"
            os.environ.update(MTGRPO_SEARCH_INDEX=str(self._index), MTGRPO_SEARCH_RESULTS=str(results))  # for that file

    def rewards(self) -> dict[str, Callable[..., Any]]:
        return {"calls_worked": calls_worked, "found_answer": found_answer, "answer_format": answer_format}

    def demonstrations(self) -> list[Conversation]:
        """A search for the question as it stands, then the answer, for each of `examples` where that finds one."""
        if not self.servers:
            return []
        from search_index import Index, NoIndex  # only SFT needs bm25s in the trainer

        try:
            index = Index(self._index)
        except NoIndex as error:
            raise UserError(str(error)) from None
        conversations = []
        for task in open_tasks(self._examples):
            query = task.messages[-1]["content"]
            result = "\n".join(index.search(query, self._results))
            if answer := next((answer for answer in task.answers if mentions(result, [answer])), None):
                call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
                solution: list[dict[str, Any]] = [
                    {"role": "assistant", "content": "", "tool_calls": [call]},
                    {"role": "tool", "name": "search", "content": result},
                    {"role": "assistant", "content": answer},
                ]
                conversations.append(Conversation(task.messages + solution, place=f"{self._examples}, task {task.id}"))
        if not conversations:
            raise UserError(f"No search of {self._index} finds an answer of {self._examples}, so SFT has no examples.")
        return conversations
