"""Each advantage learns a two-turn MCP task, and does not with its sign flipped."""

import subprocess
import sys

import pytest
from running import TWO_TURNS, command, environment, finish, metrics

pytestmark = pytest.mark.slow

FLIPPED = """
import sys
from mtgrpo_jax import cli
from mtgrpo_jax.learn import losses

true = losses.POLICY_LOSSES["clip"]
losses.POLICY_LOSSES["clip"] = lambda ratio, advantage, *limits: true(ratio, -advantage, *limits)
sys.exit(cli.main(["train", *sys.argv[1:]]))
"""


def learns(workdir, settings, program):
    arguments = [sys.executable, *program, *command(workdir, settings | {"train.steps": 28}, TWO_TURNS)[3:]]
    finish(subprocess.Popen(arguments, env=environment(), stderr=subprocess.PIPE, text=True))
    before, after = (line["success_rate"] for line in metrics(workdir, "eval"))
    assert 0.05 < before < 0.45
    return after >= 0.8


@pytest.mark.parametrize("advantage", ["grpo", "outcome", "turn", "gae"])
def test_the_advantage_learns_and_its_opposite_does_not(drawers, tmp_path, advantage):
    settings = drawers | {"algo.advantage": advantage}
    assert learns(tmp_path / "true", settings, ["-m", "mtgrpo_jax.train"])
    assert not learns(tmp_path / "flipped", settings, ["-c", FLIPPED])
