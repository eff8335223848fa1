"""The rollouts' parts of `make bench-host` run, at their small size."""

import json

import pytest

from benchmarks.host.__main__ import main


@pytest.mark.slow
def test_the_parts_play_whole_episodes_and_their_figures_are_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    parts = ["branching", "branching_agent", "vllm_client", "embedded_sampler"]
    main(["--sizes", "small", "--only", *parts, "--results", str(path := tmp_path / "host.json")])
    figures = {part: entry["small"]["figures"] for part, entry in json.loads(path.read_bytes())["parts"].items()}
    assert list(figures) == parts and all(value > 0 for each in figures.values() for value in each.values())
    assert figures["branching"]["tokens_per_episode"] == pytest.approx(4000, rel=0.1)
    assert figures["branching_agent"]["sequences_per_episode"] == 4
