"""TRL itself as the reference for how its reward functions are called."""

from types import SimpleNamespace

import pytest
from rollout.test_trl_rewards import ROW, arguments_of, episode_of, scored

pytestmark = pytest.mark.slow


def test_a_function_gets_the_arguments_that_grpo_trainer_gives_it():
    from trl import GRPOTrainer

    episodes, theirs = [episode_of("18 km"), episode_of("no")], {}
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=True),
        args=SimpleNamespace(report_to=[]),
        state=SimpleNamespace(global_step=0),
        reward_funcs=[lambda **arguments: theirs.update(arguments) or [0, 0]],
        reward_processing_classes=[None],
        reward_func_names=["f"],
        environments=None,
        _log_completion_extra=None,
        _log_metric=None,
    )
    completions, ids = [each.messages[1:] for each in episodes], [each.token_ids[2:] for each in episodes]
    GRPOTrainer._calculate_rewards(trainer, [ROW] * 2, [ROW["prompt"]] * 2, completions, ids)
    loggers = {"log_extra": None, "log_metric": None}
    ours = arguments_of(*episodes, setting="group_rewards")
    assert ours.keys() == theirs.keys() and ours | loggers == theirs


def test_trls_own_rewards_work_as_they_are():
    from trl import rewards

    assert scored(rewards.think_format_reward, episode_of("18", thinking="Hm."), episode_of("18")) == [1, 0]
    overlong = rewards.get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)
    assert scored(overlong, episode_of("x" * 6), episode_of("x" * 8), episode_of("x" * 11)) == [0, -0.5, -1]
    solved = {"problem": "What is a third?", "solution": r"\frac{1}{3}"}
    right, wrong = episode_of(r"\boxed{\frac{2}{6}}", solved), episode_of(r"\boxed{2}", solved)
    assert scored(rewards.accuracy_reward, right, wrong) == [1, 0]
