"""More episodes than the embedded sampler's cache holds, on devices that only draw ids, and by a simulated clock."""

import dataclasses
import random
import time
import types

import numpy as np
import pytest

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.sampling.embedded import admission, burst_programs, bursts, decoding
from mtgrpo_jax.sampling.embedded import sampler as embedded
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

TICK, REPLY, RESULT, NEVER = 0.01, 8, 24, float("inf")


@dataclasses.dataclass
class Player:
    key: EpisodeKey
    ids: list
    turns_left: int
    due: float = 0.0
    request: Request | None = None


class World:
    """Each call of `work` takes one tick. All ids but those of a group's prompt are different."""

    def __init__(self, monkeypatch, *, recurrent, slots, rows, turns):
        self.now = self.longest_idle = 0.0
        self.distinct = self.groups = 0
        self.turns, self.rng = turns, random.Random(0)
        like = types.SimpleNamespace
        clock = like(monotonic=lambda: self.now, perf_counter=time.perf_counter)
        for module, name, value in [
            (admission, "time", clock),
            (admission, "LONGEST_PATIENCE", admission.SHORTEST_PATIENCE),  # else this machine's speed would count
            (bursts, "_NARROWEST", 64),
            (burst_programs, "prefill", lambda *_: None),
            (burst_programs, "decode", self.decode),
            (decoding, "sampling_spec", lambda spec: spec),
            (decoding, "empty_cache", lambda *_: None),
            (embedded, "cache_tokens", lambda *_: slots),
        ]:
            monkeypatch.setattr(module, name, value)
        spec = like(
            architecture=like(recurrent=recurrent), layout=like(on_gpu=True), reads_stacks=False, cache_kernel=False
        )
        self.sampler = embedded.EmbeddedSampler(spec, RolloutConfig(max_rows=rows, max_turns=turns))

    def new_ids(self, count):
        self.distinct += count
        return list(range(self.distinct - count, self.distinct))

    def decode(self, spec, weights, cache, burst):
        drawn = np.full((bursts.STEPS, len(burst.most)), -1)
        for row, count in enumerate(burst.most):
            drawn[:count, row] = self.new_ids(int(count))
        return cache, drawn, np.zeros(drawn.shape)

    def play(self, episodes, tool_seconds, *, branches=False):
        """Returns the computed tokens over the distinct ones. With `branches`, each turn drops the last reply."""
        before, players, idle = (self.sampler.computed_tokens, self.distinct), [], 0.0
        for group in range(self.groups, self.groups + episodes // 8):
            prompt = self.new_ids(60)
            players += [Player(EpisodeKey(0, "grpo", 0, group, n), prompt, self.turns) for n in range(8)]
        self.groups += episodes // 8
        while players := [player for player in players if player.turns_left and player.due < NEVER]:
            for player in players:
                self.move(player, tool_seconds, branches)
            is_waited_for = not self.sampler.work() and any(player.request for player in players)
            idle = idle + TICK if is_waited_for else 0.0
            self.longest_idle = max(self.longest_idle, idle)
            self.now += TICK
            assert self.now < 1000, "it is stuck"
        return (self.sampler.computed_tokens - before[0]) / (self.distinct - before[1])

    def move(self, player, tool_seconds, branches):
        if not player.request and player.due <= self.now:
            if player.turns_left < self.turns:
                player.ids = player.ids[: -REPLY - 2] if branches else player.ids
                player.ids = player.ids + self.new_ids(RESULT)
                player.key = player.key._replace(branch=player.key.branch + branches)
            player.request = Request(player.key, list(player.ids), Sampling(REPLY, 1.0, 1.0, frozenset()))
            self.sampler._inbox.put(player.request)
        elif player.request and player.request.result.done():
            player.ids, player.request = player.request.ids, None
            player.due = self.now + tool_seconds(player.key)
            player.turns_left -= 1
            if not player.turns_left:
                for branch in range(player.key.branch + 1):
                    self.sampler.release(player.key._replace(branch=branch))

    def quick_tools(self, _):
        return self.rng.uniform(0, 0.1)


def test_128_episodes_of_30_turns_keep_their_states_across_tool_calls(monkeypatch):
    world = World(monkeypatch, recurrent=True, slots=2**17, rows=64, turns=30)
    assert world.play(128, world.quick_tools) < 1.01


@pytest.mark.parametrize("recurrent", [False, True])
def test_episodes_that_outgrow_the_slots_take_turns_as_wholes(monkeypatch, recurrent):
    world = World(monkeypatch, recurrent=recurrent, slots=4000, rows=32, turns=15)
    assert world.play(24, world.quick_tools) < 1.2
    assert world.play(24, world.quick_tools) < 1.2, "by the growth of the episodes that have ended"
    assert world.sampler.recomputed_tokens == pytest.approx(world.sampler.computed_tokens - world.distinct, abs=60)


@pytest.mark.parametrize(("recurrent", "slots"), [(True, 2**15), (False, 3000)])
def test_an_agent_that_branches_in_each_turn_does_not_wait_for_its_old_branches(monkeypatch, recurrent, slots):
    world = World(monkeypatch, recurrent=recurrent, slots=slots, rows=16, turns=12)
    # No state lies where a branch leaves its parent, so a recurrent model computes each tool result twice.
    assert world.play(32, world.quick_tools, branches=True) < (1.7 if recurrent else 1.2)
    assert world.longest_idle < 0.2


@pytest.mark.parametrize(("recurrent", "slots"), [(True, 2**15), (False, 600)])
def test_agents_that_never_return_give_up_their_places(monkeypatch, recurrent, slots):
    world = World(monkeypatch, recurrent=recurrent, slots=slots, rows=4, turns=4)
    world.play(32, lambda key: NEVER if key.group < 3 else 0)
    assert 0.5 < world.longest_idle < 1.1


@pytest.mark.parametrize(("recurrent", "slots"), [(True, 2**15), (False, 600)])
def test_slow_tools_overlap_and_what_that_costs_is_counted(monkeypatch, recurrent, slots):
    world = World(monkeypatch, recurrent=recurrent, slots=slots, rows=4, turns=3)
    assert world.play(24, lambda _: 10) > 1.2
    assert world.now < 30, "in two waves it would take 40 s"
    assert world.sampler.recomputed_tokens == world.sampler.computed_tokens - world.distinct
