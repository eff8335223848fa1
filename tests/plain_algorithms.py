"""Slow, plain versions of the estimators and losses, written from their formulas."""

import statistics

import torch


def n(values, scale=True):
    if len(set(values)) <= 1:
        return [0.0] * len(values)
    return [(x - statistics.mean(values)) / (statistics.stdev(values) + 1e-4 if scale else 1) for x in values]


def advantages(group, kind, scale=True, alpha=1.0):
    """For each scored episode, a value for each sampled token."""
    group = [episode for episode in group if episode.reward is not None]
    totals = [e.reward + (sum(turn.reward for turn in e.turns) if kind == "grpo" else 0) for e in group]
    result = []
    for episode, outcome in zip(group, n(totals, scale), strict=True):
        tokens, last = [], len(episode.turns) - 1
        for k, turn in enumerate(episode.turns):
            value = outcome
            if kind == "turn":
                value = alpha ** (last - k) * outcome
                for later in range(k, last + 1):
                    reached = [other for other in group if len(other.turns) > later]
                    mine = [other is episode for other in reached].index(True)
                    value += alpha ** (later - k) * n([other.turns[later].reward for other in reached], scale)[mine]
            tokens += [value] * (turn.end - turn.start)
        result.append(tokens)
    return result


def gae(episode, values, gamma, lam, per):
    """The sum of discounted TD errors, written out for each token."""
    rewards, turn_of = [], []
    for number, turn in enumerate(episode.turns):
        rewards += [0.0] * (turn.end - turn.start - 1) + [turn.reward]
        turn_of += [number] * (turn.end - turn.start)
    rewards[-1] += episode.reward
    clock = [*(turn_of if per == "turn" else range(len(rewards))), 0]
    values = [*values, 0.0]
    deltas = [r + gamma ** max(clock[t + 1] - clock[t], 0) * values[t + 1] - values[t] for t, r in enumerate(rewards)]
    return [
        sum((gamma * lam) ** (clock[u] - clock[t]) * deltas[u] for u in range(t, len(deltas)))
        for t in range(len(deltas))
    ]


def loss(rows, algo, longest, correct_sampler=False):
    """`rows` has a dict of tensors for each episode: new, old, sampler, reference, entropy, advantage, and GAE's."""
    sums, tokens = [], sum(len(row["new"]) for row in rows)
    for row in rows:
        new, old, advantage = row["new"], row["old"], row["advantage"]
        ratio = (new - old).mean().exp() if algo.loss == "gspo" else (new - old).exp()
        clipped = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high)
        each = -torch.min(ratio * advantage, clipped * advantage)
        if algo.loss == "cispo":
            each = -clipped.detach() * advantage * new
        if correct_sampler:
            each = each * (old - row["sampler"]).exp().clamp(max=2)
            if algo.trust_region:
                p, q = new.exp(), row["sampler"].exp()
                too_far = ((advantage > 0) & (p - q > algo.trust_region)) | (
                    (advantage < 0) & (q - p > algo.trust_region)
                )
                each = each * ~too_far
        each = each + algo.kl_coef * ((row["reference"] - new).exp() - (row["reference"] - new) - 1)
        if "returns" in row:
            near = torch.clamp(row["value"], row["old_value"] - algo.value_clip, row["old_value"] + algo.value_clip)
            each = each + algo.value_coef / 2 * torch.max(
                (row["value"] - row["returns"]) ** 2, (near - row["returns"]) ** 2
            )
        if algo.denominator == "prompt":
            group = [other for other in rows if other["episode"].group == row["episode"].group]
            divisor = len({other["episode"].group for other in rows}) * sum(len(other["new"]) for other in group)
        else:
            divisor = {"token": tokens, "episode": len(rows) * len(new), "constant": len(rows) * longest}[
                algo.denominator
            ]
        sums.append(each.sum() / divisor - algo.entropy_coef * row["entropy"].sum() / tokens)
    return sum(sums)
