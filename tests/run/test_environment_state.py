"""An environment's own state in checkpoints."""

import pytest
from running import TWO_TURNS, episodes, metrics

from mtgrpo_jax import Environment, Trainer, UserError
from mtgrpo_jax.rollout.environment import saved_state


class WithData(Environment):
    def __init__(self):
        self.state = {"open": {1, 2}}


class WithMethod(Environment):
    def state(self, episode):
        return episode.turns


@pytest.mark.parametrize("kind", [Environment, WithData, WithMethod])
def test_an_environment_may_use_the_name_state_for_something_else(kind):
    assert saved_state(kind()) is None


def test_a_state_that_could_not_be_restored_is_refused():
    class Forgetful(Environment):
        def state(self):
            return {"level": 3}

    with pytest.raises(UserError, match="only one of state"):
        saved_state(Forgetful())


@pytest.mark.slow
def test_a_stop_in_the_middle_of_a_step_counts_no_episode_twice_and_loses_no_evaluation(drawers, tmp_path):
    failures = [10]  # an evaluation has 1 episode and a step 4, so this is the last one of step 2

    class Counting(Environment):
        played = 0

        async def finish(self, episode, tools):
            self.played += 1
            episode.task.extra["number"] = self.played
            if self.played in failures:
                raise ValueError(failures.pop())

        def state(self):
            return self.played

        def restore(self, state):
            self.played = state

    async def until_the_second_evaluation(line):
        return (line["phase"], line["step"]) != ("eval", 2)

    settings = {"train.steps": 3, "train.groups_per_step": 2, "rollout.group_size": 2, "eval.every": 1}
    trainer = Trainer(
        drawers["model.name"], ["aaaa"], eval_tasks=["bbbb"], environment=Counting, rewards=lambda episode: 1.0,
        turn_rewards=[], callbacks=until_the_second_evaluation, config=TWO_TURNS,
        settings=settings | {"mesh.data": -1, "model.lora_rank": 4}, workdir=tmp_path,
    )  # fmt: skip
    with pytest.raises(UserError, match=r"finish\(\) failed"):
        trainer.train()
    assert trainer.train().summary["grpo_steps"] == 2
    assert [line["step"] for line in metrics(tmp_path, "eval")] == [0, 1, 2]
    played = episodes(tmp_path) + episodes(tmp_path, "eval")
    assert sorted(episode["extra"]["number"] for episode in played) == list(range(1, 12))
