"""The host's plan of what the sampler's attention kernel reads."""

import numpy as np
import pytest
from spans_cases import attention_spec, random_paths

from mtgrpo_jax.model import spans
from mtgrpo_jax.model.spans import NO_WINDOW, Span


def planned(spec, paths, rows=None):
    paths = sorted(paths, key=spans.prefix_order)
    return paths, spans.decoding_spans(spec, paths, [len(path) - 1 for path in paths], rows or len(paths))


def columns(plan, window=0):
    return Span(*plan.table[window, : plan.used[window]].T)


def assert_each_token_reads_its_path_once(spec, plan, paths, positions):
    """`paths` and `positions` have an entry for each token."""
    for number, window in enumerate(spans.window_sizes(spec)):
        parts = [{} for _ in paths]
        for span in map(Span._make, plan.table[number, : plan.used[number]].tolist()):
            assert 0 < span.tokens <= spans.tile_tokens(spec) and span.start < span.stop
            for token in range(span.first, span.first + span.tokens):
                assert parts[token].setdefault(span.part, span) is span
        assert np.diff(plan.first_parts[number]).tolist()[: len(paths)] == list(map(len, parts))
        assert plan.first_parts[number, -1] <= plan.table.shape[1]
        for own, path, position in zip(parts, paths, positions, strict=True):
            in_order = [own[part] for part in range(len(own))]
            places = np.concatenate([np.arange(span.start, span.stop) for span in in_order])
            slots = np.concatenate(
                [plan.slots[span.offset + span.start : span.offset + span.stop] for span in in_order]
            )
            seen, first = places > position - window, max(0, position - window + 1)
            assert places[seen].tolist() == list(range(first, len(path)))
            assert slots[seen].tolist() == path[first:].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_random_tries_are_read_whole_in_decoding_and_in_prefill(seed):
    rng = np.random.default_rng(seed)
    heads, kv_heads = [(16, 8), (28, 4), (32, 1), (8, 8)][seed % 4]
    spec = attention_spec(heads, kv_heads, windows=[(), (128, NO_WINDOW), (700,)][seed % 3])
    paths, plan = planned(spec, random_paths(rng, rng.integers(1, 64), rng.choice([20, 200, 1500])), rows=64)
    assert_each_token_reads_its_path_once(spec, plan, paths, [len(path) - 1 for path in paths])

    runs = paths[:4]
    counts = [rng.integers(1, min(len(path), 64) + 1) for path in runs]
    tokens = [(path, n) for path, count in zip(runs, counts, strict=True) for n in range(len(path) - count, len(path))]
    assert_each_token_reads_its_path_once(
        spec, spans.prefill_spans(spec, runs, counts, 256), *zip(*tokens, strict=True)
    )


def test_a_trie_with_a_level_for_each_row_fits_and_still_shares_its_prompt():
    spec, trunk = attention_spec(), np.arange(20_000)
    paths, plan = planned(spec, [np.append(trunk[: 10_000 + 40 * row], 20_000 + row) for row in range(128)])
    assert_each_token_reads_its_path_once(spec, plan, paths, [len(path) - 1 for path in paths])
    assert np.sum(columns(plan).stop - columns(plan).start) < sum(map(len, paths)) / 15


def test_shuffled_uneven_groups_under_two_prompts_list_each_slot_once():
    rng, fresh = np.random.default_rng(0), iter(range(10**6))

    def branch(length):
        return [next(fresh) for _ in range(length)]

    paths = []
    for prompt in (branch(1501), branch(777)):
        for size in (1, 3, 8, 13):
            task, turn = branch(rng.integers(70, 200)), branch(90)
            paths += [np.array(prompt + task + turn * (row > 4) + branch(50), np.int32) for row in range(size)]
    _, plan = planned(attention_spec(), [paths[row] for row in rng.permutation(len(paths))])
    assert sorted(plan.slots) == np.unique(np.concatenate(paths)).tolist()
    assert np.sum(columns(plan).stop - columns(plan).start) == len(plan.slots)


def test_only_a_long_row_is_cut_and_in_a_window_only_its_end_is_read():
    spec, lengths = attention_spec(windows=(128, NO_WINDOW)), [30_000, *[300] * 100]
    _, plan = planned(spec, np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))
    sliding, full = columns(plan, 0), columns(plan, 1)
    assert (sliding.stop - sliding.start).tolist() == [128] * 101
    assert sorted(np.diff(plan.first_parts[1])) == [1] * 100 + [30]
    assert (full.stop - full.start)[0] == max(full.stop - full.start) == 1024  # 60,000 tokens in 64 shares
