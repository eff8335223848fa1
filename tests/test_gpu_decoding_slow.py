"""Decoding as it is compiled for an H100."""

import json

import pytest
from test_gpu_path import compiled, needs_triton, with_gpu_compiler

pytestmark = [needs_triton, pytest.mark.slow]


def test_a_layer_is_one_cuda_graph_and_nothing_is_sorted_or_written_atomically():
    report = compiled(script="decode_compile.py")
    assert report == {"layer_thunks": ["kCommandBuffer"], "sorts": 0, "unique_scatters": [True, True]}


def test_by_the_estimate_256_rows_read_little_more_than_their_distinct_tokens_and_the_weights(tmp_path):
    name, results = "decode_qwen3_0_6b_256", tmp_path / "estimates.json"
    with_gpu_compiler("-m", "benchmarks.estimate", "--only", name, "--results", results)
    least_gigabytes = (38_400 * 28 * 4096 + 2 * 596e6) / 1e9
    assert least_gigabytes / 2.8 < json.loads(results.read_text())[name]["estimated_ms"] <= 4.5
