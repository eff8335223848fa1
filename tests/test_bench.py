"""The side-by-side benchmark: its arithmetic, and a whole run with a tiny model."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from running import REPOSITORY, environment

from benchmarks.versus.figures import needed_gflop
from benchmarks.versus.machine import MKL_UNLOCKER


def test_needed_products_count_each_distinct_token_once():
    model = SimpleNamespace(hidden=4, intermediate=8, heads=2, kv_heads=1, head_dim=2, layers=3, vocab=10)
    episodes = [{"token_ids": ids, "sampled": [0, 0, 1, 1]} for ids in ([1, 2, 3, 4], [1, 2, 5, 6])]
    # The inputs are 1, 2, 3 and 5, at depths 1, 2, 3 and 3. The last three predict a sampled token.
    matrices, adapters = 2 * 4 * 4 + 2 * 4 * 2 + 3 * 4 * 8, 2 * (4 + 4) + 2 * (4 + 2) + 3 * (4 + 8)
    frozen, trained = 3 * 4 * matrices + 3 * 4 * 10, 3 * (4 * adapters + 9 * 2 * 4)
    assert needed_gflop(episodes, model, backward=False, rank=1) * 1e9 == pytest.approx(2 * (frozen + trained))
    assert needed_gflop(episodes, model, backward=True, rank=1) * 1e9 == pytest.approx(2 * (2 * frozen + 3 * trained))


@pytest.mark.slow
def test_the_mkl_in_pytorch_has_a_function_that_the_unlocker_replaces():
    """If MKL renames it, PyTorch multiplies at half its speed on an AMD CPU, and every ratio flatters us."""
    import torch

    if not torch.backends.mkl.is_available():
        pytest.skip("This PyTorch has no MKL.")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    assert any(hasattr(library, name) for name in re.findall(r"(\w+)\(void\)", MKL_UNLOCKER))


@pytest.mark.slow
def test_both_sides_play_the_same_episodes_and_other_results_are_kept(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 1, "long_step_speedup_over_tuned_trl": 7}')
    flags = ["--small", "--workdir", tmp_path, "--sides", "ours", "trl_paged"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.versus.step", *flags], env=environment(), cwd=REPOSITORY, check=True
    )

    text = (tmp_path / "results.json").read_text()
    results = json.loads(text)
    ours, trl = (results["short"]["sides"][name] for name in ("ours", "trl_paged"))
    assert results["long_step_speedup_over_tuned_trl"] == 7
    assert results["step_speedup_over_trl"] is None
    assert results["step_speedup_over_tuned_trl"] == pytest.approx(
        trl["median"]["step_s"] / ours["median"]["step_s"], rel=0.01
    )
    assert results["short"]["from_one_run"]
    assert ours["first_prompts"] == trl["first_prompts"]
    assert ours["median"]["episode_tokens"] == pytest.approx(trl["median"]["episode_tokens"], rel=0.1)
    for side in (ours, trl):
        assert len(side["steps"]) == 3
        assert side["median"]["turns"] > 2
        assert side["mean"]["groups_with_signal"] > 0.5
        assert all(0 < step["sampling_s"] + step["update_s"] <= step["step_s"] * 1.01 for step in side["steps"])
        assert side["peak_gib"] > 0.1
    assert str(tmp_path) not in text and str(REPOSITORY) not in text
