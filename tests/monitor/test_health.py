"""The warnings name the likely setting, and a healthy run gets none."""

import pytest

from mtgrpo_jax import Episode, Task
from mtgrpo_jax.monitor.health import Health, findings
from mtgrpo_jax.report.scoring_log import ScoringLog

HEALTHY = {
    "episodes": 32,
    "unscored": 0,
    "kl": 0.05,
    "entropy": 0.8,
    "success_rate": 0.4,
    "groups/no_signal": 0.3,
    "end/max_turn_tokens": 0.0,
    "end/max_episode_tokens": 0.0,
}


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"groups/no_signal": 1.0, "success_rate": 0.0}, "env.rewards"),
        ({"groups/no_signal": 1.0, "success_rate": 1.0, "entropy": 0.01}, "data.train"),
        ({"groups/no_signal": 1.0, "end/max_turn_tokens": 0.9}, "rollout.max_turn_tokens"),
        ({"entropy": 0.01}, "algo.entropy_coef"),
        ({"kl": 3.0}, "algo.kl_coef"),
        ({"updates/skipped": 1}, "optim.learning_rate"),
        ({"unscored": 20}, "fault"),
        ({"tools/unseen_results": 3}, "3 tool results held an image"),
        ({"turns/mean": 4.0, "branches/mean": 2.9}, "starts a branch"),
    ],
)
def test_a_warning_names_the_likely_setting(change, setting):
    ((_, message),) = findings([HEALTHY] * 5 + [HEALTHY | change] * 10)
    assert setting in message


def test_a_reward_that_never_pays_is_named_once():
    steps = [HEALTHY | {"rewards/dead": 0.0, "rewards/rare": float(step == 3)} for step in range(11)]
    ((_, message),) = findings(steps[:10])
    assert message.startswith("rewards/dead stayed at 0")
    assert not list(findings(steps[:9])) and not list(findings(steps))


def test_a_healthy_run_and_a_short_lull_get_no_warning():
    assert not list(findings([HEALTHY] * 20 + [HEALTHY | {"groups/no_signal": 1.0}] * 3))
    assert not list(findings([HEALTHY | {"turns/mean": 6.0, "branches/mean": 2.0}] * 20))
    assert not list(findings([HEALTHY | {"turns/mean": 1.0, "branches/mean": 0.0}] * 20))
    assert not list(findings([HEALTHY | {"groups/no_signal": 1.0, "teacher/kl": 0.3}] * 20))


@pytest.mark.parametrize(("now", "episodes", "warns"), [(0.3, 64, True), (0.8, 10_000, False), (0.5, 8, False)])
def test_held_out_success_far_below_its_best_names_the_best_export(tmp_path, caplog, now, episodes, warns):
    (best := tmp_path / "export_best").mkdir()
    (best / "evaluation.json").write_text('{"step": 50, "success_rate": 0.9}')
    Health(best).check_held_out([{"step": 100, "success_rate": now, "episodes": episodes, "unscored": 0}])
    assert bool(caplog.text) == warns
    assert not warns or ("from 90% at step 50 to 30%" in caplog.text and f"{best}/" in caplog.text)


@pytest.mark.parametrize(("digest", "unscored", "warns"), [("old", 0, True), ("new", 0, False), ("old", 40, False)])
def test_other_scoring_or_an_outage_is_no_collapse(tmp_path, caplog, digest, unscored, warns):
    log = ScoringLog(tmp_path)
    log.note(0, digest="old", tasks=64, held_out=64)
    log.note(9, digest=digest, tasks=64, held_out=64)
    first = {"step": 0, "success_rate": 0.9, "episodes": 64}
    last = first | {"step": 9, "success_rate": 0.3, "unscored": unscored}
    Health(tmp_path / "export_best").check_held_out([first, last])
    assert bool(caplog.text) == warns


@pytest.mark.parametrize(("late", "warns"), [({}, True), ({"tasks/retired": 5}, False), ({"success_rate": 0.8}, False)])
def test_a_collapse_in_training_is_seen_between_evaluations(tmp_path, caplog, late, warns):
    steps = [HEALTHY | {"success_rate": 0.9}] * 15 + [HEALTHY | {"success_rate": 0.1} | late] * 10
    Health(tmp_path / "export_best").check(steps, [Episode(Task("", []), group) for group in range(4)])
    assert ("from 90% to 10%" in caplog.text and "export_best/" in caplog.text) == bool(caplog.text) == warns


def test_many_errors_are_named(caplog):
    def episodes(crashed):
        return [Episode(Task("", []), error="The agent ended with status 3." * (n < crashed)) for n in range(32)]

    steps, health = [{"unscored": 0, "episodes": 32}], Health()
    health.check(steps, episodes(2))
    assert not caplog.text
    health.check(steps, episodes(8))
    assert "8 of 32 episodes ended with an error" in caplog.text and "status 3" in caplog.text
