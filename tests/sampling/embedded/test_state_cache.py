"""The embedded sampler under random requests, on simulated devices where a state is the ids that it has read."""

import random
import types

import numpy as np
import pytest

from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.sampling.embedded import admission, burst_programs, bursts, decoding
from mtgrpo_jax.sampling.embedded import sampler as embedded
from mtgrpo_jax.sampling.embedded.request import Request
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampling

LONGEST, STOP = 40, 0


class Devices:
    """Checks that each token is computed from the state and the keys of exactly the ids before it."""

    def __init__(self, rng, states):
        self.rng, self.none, self.states, self.slots = rng, states, {}, {}

    def check(self, path, ids):
        assert [self.slots[slot] for slot in path] == [ids[: n + 1] for n in range(len(ids))]

    def read(self, moves, count):
        targets = moves.targets[:count].tolist()
        assert len(set(targets)) == count
        assert self.none not in targets
        assert (moves.targets[count:] == self.none).all()
        return [() if source == self.none else self.states[source] for source in moves.sources[:count].tolist()]

    def prefill(self, spec, weights, cache, new):
        first = 0
        for run, ids in enumerate(self.read(new.moves, np.count_nonzero(new.counts))):
            for place in range(first, first := first + new.counts[run]):
                assert new.positions[place] == len(ids)
                ids = self.slots[int(new.slots[place])] = (*ids, int(new.tokens[place]))
            self.check(new.paths[run, : len(ids)].tolist(), ids)
            self.states[int(new.moves.targets[run])] = ids

    def decode(self, spec, weights, cache, burst):
        drawn = np.full((bursts.STEPS, len(burst.paths)), -1)
        for row, ids in enumerate(self.read(burst.moves, np.count_nonzero(burst.most))):
            self.check(burst.paths[row, : burst.lengths[row]].tolist(), ids)
            for step in range(burst.most[row]):
                token = drawn[step, row] = self.rng.choice([STOP, 1, 1, 1, 2])
                slot, ids = int(burst.paths[row, len(ids)]), (*ids, token)
                self.slots[slot] = self.states[int(burst.moves.targets[row])] = ids
                if token == STOP:
                    break
        return cache, drawn, np.zeros(drawn.shape)


@pytest.mark.parametrize("seed", range(26, 34))
def test_each_token_starts_from_the_state_of_the_ids_before_it(monkeypatch, seed):
    rng, now = random.Random(seed), 0.0
    rows, slots = rng.choice([1, 3, 6]), rng.choice([LONGEST, 100, 400])
    devices = Devices(rng, rows + rng.choice([1, 8]))
    for module, name, value in [
        (bursts, "PREFILL_TOKENS", rng.choice([3, 50])),
        (bursts, "_PREFILL_RUNS", rng.choice([2, 8])),
        (bursts, "_NARROWEST", 64),
        (admission, "LONGEST_PATIENCE", admission.SHORTEST_PATIENCE),
        (bursts, "STEPS", 3),
        (admission, "time", types.SimpleNamespace(monotonic=lambda: now)),
        (burst_programs, "prefill", devices.prefill),
        (burst_programs, "decode", devices.decode),
        (decoding, "sampling_spec", lambda spec: spec),
        (decoding, "empty_cache", lambda *_: None),
        (embedded, "cache_tokens", lambda *_: slots),
        (embedded, "state_count", lambda _: devices.none),
    ]:
        monkeypatch.setattr(module, name, value)
    like = types.SimpleNamespace
    spec = like(architecture=like(recurrent=True), layout=like(on_gpu=True), reads_stacks=False, cache_kernel=False)
    sampler = embedded.EmbeddedSampler(spec, RolloutConfig(max_rows=rows))
    requests, answered = {}, 0

    def ask(key):
        """Goes on with this episode's ids, or starts from any part of any episode's."""
        ids = requests[key].ids if key in requests else []
        if not ids or len(ids) > LONGEST - 10 or rng.random() < 0.2:
            ids = rng.choice([[], *(request.ids for request in requests.values())])[: rng.randrange(LONGEST - 10)]
        ids = ids + rng.choices([1, 2], k=rng.choice([0, 1, 4]) if ids else 4)
        requests[key] = Request(key, ids, Sampling(rng.randint(1, 6), 1.0, 1.0, frozenset([STOP])))
        sampler._inbox.put(requests[key])

    for _ in range(250):
        now += 0.1
        for key in (EpisodeKey(0, "grpo", 1, 0, *divmod(rng.randrange(10), 2)) for _ in range(rng.randrange(4))):
            if key not in requests or requests[key].result.done():
                ask(key)
            elif rng.random() < 0.1:
                requests[key].result.cancel()
            elif rng.random() < 0.1:
                sampler.release(requests.pop(key).key)
        if rng.random() < 0.01:
            sampler.set_weights({}, 1)
            devices.states.clear()
            devices.slots.clear()
        running = [request for request in requests.values() if not request.result.done()]
        sampler.work()
        for request in running:
            if request.result.done():
                devices.check(sampler._index.path(request.key).tolist(), tuple(request.ids))
                answered += 1
    for _ in range(500):
        now += 0.1
        sampler.work()
    assert not sampler.work()
    assert all(request.result.done() for request in requests.values())
    assert answered > 10
