"""An ordinary batch of agent episodes, as random ids. With seed 0 it has 192,032 tokens, 88,096 of them distinct."""

import math

import numpy as np

from mtgrpo_jax.episode import Episode, Task, Turn


def agent_episodes(
    seed: int = 0, *, groups: int = 8, size: int = 8, vocab: int = 151936, shrink: int = 1
) -> list[list[Episode]]:
    """Groups of episodes that all start with one tool prompt of 1,536 tokens, and then their group's task of 128.

    An episode has 2 to 6 turns of 60 to 200 sampled tokens, with 100 to 400 tokens of tool results between them.
    `shrink` divides all these lengths. Rewards are 0 and 1 by turns, so every episode has an advantage, and the
    log-probs are those of a uniform sampler.
    """
    rng = np.random.default_rng(seed)

    def ids(count: int) -> list[int]:
        return rng.integers(0, vocab, max(1, count // shrink)).tolist()

    def episode(prompt: list[int], group: int, index: int) -> Episode:
        token_ids, logprobs, turns = list(prompt), [0.0] * len(prompt), []
        for turn in range(rng.integers(2, 7)):
            result = ids(int(rng.integers(100, 400))) if turn else []
            sampled = ids(int(rng.integers(60, 200)))
            token_ids += result + sampled
            logprobs += [0.0] * len(result) + [-math.log(vocab)] * len(sampled)
            turns.append(Turn(len(token_ids) - len(sampled), len(token_ids)))
        return Episode(Task(str(group), []), group, index, [], token_ids, logprobs, turns, reward=float(index % 2))

    tool_prompt, batch = ids(1536), []
    for group in range(groups):
        prompt = tool_prompt + ids(128)
        batch.append([episode(prompt, group, index) for index in range(size)])
    return batch


def distinct_tokens(episodes: list[Episode]) -> int:
    """The nodes of the episodes' prefix tree: a token counts once for all that reach it by the same ids."""
    nodes: dict[tuple[int, int], int] = {}
    for episode in episodes:
        node = -1
        for token in episode.token_ids:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)
