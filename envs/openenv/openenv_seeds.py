"""Finds out whether a server's `reset` uses its seed. If it does not, tasks that differ by their seed are one task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from openenv_text import observation_text
from openenv_wire import Rejected, Server

from mtgrpo_jax import UserError

_TRIED_SEEDS = 16  # a coin that is tossed for each gives the same side once in 32,768 times
_REPEATS = 4
_NOT_THE_TASK = ("seed", "episode_id")
_ARGUMENTS = "If its reset() needs more arguments for that, add them to env.options, as in reset.size=1000."


class _Start(NamedTuple):
    text: str  # what the model reads
    unseen: Any  # the whole observation and the state, in which a game may keep its secret


async def check_seeding(server: Server, arguments: dict[str, Any], fields: Sequence[str]) -> None:
    """Refuses a server that starts differently for one seed, or alike for all."""

    async def start(seed: int) -> _Start:
        async with server.session() as session:  # a new one each time, as for an episode
            observation = (await session.ask("reset", {"seed": seed} | arguments)).get("observation")
            try:
                state = await session.ask("state")
            except Rejected:
                state = {}
        return _Start(observation_text(observation, fields), _without_ids([observation, state]))

    starts, refusal = dict[int, _Start](), ""
    for seed in range(_TRIED_SEEDS):
        try:
            starts[seed] = await start(seed)
        except Rejected as error:
            refusal = str(error)
        if len({each.text for each in starts.values()}) > 1:
            break
    if not starts:
        raise UserError(f"{server.name} failed to reset: {refusal:.300} {_ARGUMENTS}")

    seed, first = next(iter(starts.items()))
    repeats = [await start(seed) for _ in range(_REPEATS)]
    if any(each.text != first.text for each in repeats):
        raise UserError(
            f"{server.name} ignores the seed: it gave two first observations for one. A group's episodes would be "
            f"compared across different tasks, and no task could be held out. {_ARGUMENTS} If they differ only by an "
            "id or a time, add check_seed=false."
        )
    is_steady = all(each.unseen == first.unseen for each in repeats)
    if not any(each.text != first.text or (is_steady and each.unseen != first.unseen) for each in starts.values()):
        raise UserError(
            f"{server.name} seems to ignore the seed: {len(starts)} seeds gave the same first observation, "
            f"{first.text!r:.80}, so all tasks would be one. {_ARGUMENTS} If the seed decides something that shows "
            "only later, add check_seed=false."
        )


def _without_ids(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_ids(item) for key, item in value.items() if key not in _NOT_THE_TASK}
    return list(map(_without_ids, value)) if isinstance(value, list) else value
