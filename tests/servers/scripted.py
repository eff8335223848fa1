"""Whole episodes against real servers, in which a script stands in for the model."""

import asyncio
import contextlib
import dataclasses
import functools
import json

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config.recipes import find_config, load_config
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.rollout.environment import load_environment
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation
from mtgrpo_jax.tools import ToolPool

tokenizer = functools.cache(byte_tokenizer)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def turns_of(conversation):
    """What the assistant writes in a demonstration."""
    return [
        "".join(
            call(made["function"]["name"], **made["function"]["arguments"]) for made in message.get("tool_calls", ())
        )
        or message["content"]
        for message in conversation.messages
        if message["role"] == "assistant"
    ]


class Speaker:
    """A sampler that says `speak(key, context)`."""

    def __init__(self, speak):
        self.speak = speak

    async def generate(self, key, ids, sampling):
        text = self.speak(key, ids) + tokenizer().eos_token
        sampled = tokenizer().encode(text, add_special_tokens=False)[: sampling.max_tokens]
        return Generation(sampled, [-1.0] * len(sampled), 0)

    def release(self, key):
        pass


def runner_of(config, pool, environment, speak, chat=None):
    chat = chat or Chat(tokenizer(), pool.schemas, thinking=False)
    scorer = Scorer(config.env, environment)
    return EpisodeRunner(
        config.rollout, chat=chat, sampler=Speaker(speak), pool=pool, environment=environment, scorer=scorer
    )


class Stage:
    """A recipe's environment with its servers running."""

    def __init__(self, recipe, loop):
        self.loop = loop
        # A token is a byte here.
        limits = ["max_prompt_tokens=4000", "max_turn_tokens=1500", "max_episode_tokens=16000"]
        self.config = load_config(find_config(recipe), [f"--config.rollout.{limit}" for limit in limits])
        self.environment = load_environment(self.config.env)
        self.pool = ToolPool(self.config.tools, environment_file=self.environment.servers)

    @functools.cached_property
    def chat(self):
        return Chat(tokenizer(), self.pool.schemas, thinking=False)

    def play(self, task, turns, **env):
        """The episode in which the model writes these turns, and then the last one again and again."""
        return self.play_all([(task, turns)], **env)[0]

    def play_all(self, plays, environment=None, **env):
        """All at once. `env` replaces settings of that section."""
        config = dataclasses.replace(self.config, env=dataclasses.replace(self.config.env, **env))
        scripts = [list(turns) for _, turns in plays]

        def speak(key, _):
            script = scripts[key.group]
            return script.pop(0) if len(script) > 1 else script[0]

        runner = runner_of(config, self.pool, environment or load_environment(config.env), speak, self.chat)

        async def together():
            keys = (EpisodeKey(0, "grpo", 0, number, 0) for number in range(len(plays)))
            return await asyncio.gather(*(runner.run(task, next(keys), 1.0) for task, _ in plays))

        return self.loop.run(together())


@contextlib.contextmanager
def open_stage(recipe):
    with asyncio.Runner() as loop:
        stage = Stage(recipe, loop)
        loop.run(stage.pool.__aenter__())
        try:
            yield stage
        finally:
            loop.run(stage.pool.__aexit__())
