"""How many bytes of Qwen3.5's states a step of decoding moves, read from the program compiled for an H100."""

import pytest
from test_gpu_path import compiled, needs_triton


@needs_triton
@pytest.mark.slow
def test_only_the_kernel_touches_the_states_and_it_updates_them_in_place():
    report = compiled(script="delta_compile.py")
    assert report["operations"] == [["delta_decode", "triton_kernel_call"]]
    assert report["in_place"] == [True]
    assert 1 <= report["times_the_least_bytes"] <= 1.2
    assert report["scratch_share_of_states"] < 0.05
