"""The agents' endpoint in front of a finished model."""

import asyncio
import dataclasses
import logging
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtgrpo_jax.agents.endpoint.calls import Call, Completion
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.agents.endpoint.server import Endpoint, listen
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, RolloutConfig, changed, flatten, resolve
from mtgrpo_jax.config.saved import read_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import model_source
from mtgrpo_jax.run.model_names import with_model
from mtgrpo_jax.run.start import open_session
from mtgrpo_jax.sampling.protocol import EpisodeKey, Sampler

logger = logging.getLogger(__name__)

CONTEXT_TOKENS, REPLY_TOKENS = 16384, 4096
_CONTEXT, _REPLY = "rollout.max_episode_tokens", "rollout.max_turn_tokens"
_INHERITED = ("seed", "model.dtype", "model.quantise", "rollout.thinking", "rollout.temperature", "rollout.top_p")
SETTINGS = (
    *(_CONTEXT, _REPLY, *_INHERITED, "rollout.max_rows", "rollout.cache_tokens"),
    *("model.name", "model.kernels", "model.yarn_factor", "mesh.data", "mesh.fsdp", "mesh.tensor"),
)
_CACHED_CALLS = 8
_TINY = 1e-5  # a smaller temperature or top_p would overflow or round to 0 in float32


class ServedModel:
    """Each call stands alone, and is sampled as it asks."""

    def __init__(self, config: Config, chat: Chat, sampler: Sampler) -> None:
        self._config = config
        self._chat = chat
        self._sampler = sampler
        self._calls = 0
        self._cached: deque[RecordingModel] = deque()  # the next call of a conversation finds its prefix in their cache

    async def complete(self, call: Call) -> Completion:
        rollout = self._config.rollout
        temperature = rollout.temperature if call.temperature is None else call.temperature
        top_p = rollout.top_p if call.top_p is None else max(call.top_p, _TINY)
        transcript = self._transcript(dataclasses.replace(rollout, top_p=top_p), temperature * (temperature >= _TINY))
        try:
            completion = await transcript.complete(dataclasses.replace(call, temperature=None, top_p=None))
        except BaseException:
            transcript.close()
            raise
        self._cached.append(transcript)
        if len(self._cached) > _CACHED_CALLS:
            self._cached.popleft().close()
        return completion

    async def count_tokens(self, call: Call) -> int:
        return await self._transcript(self._config.rollout, 0.0).count_tokens(call)

    def _transcript(self, rollout: RolloutConfig, temperature: float) -> RecordingModel:
        self._calls += 1
        key = EpisodeKey(self._config.seed, "eval", 0, self._calls, 0)
        return RecordingModel(rollout, self._chat, self._sampler, key, temperature)


def serve(name: str, port: int, overrides: dict[str, Any], announce: Callable[[str], None]) -> None:
    """Serves until it is interrupted. `announce` gets the base URL once requests are taken."""
    listen(port).close()  # a busy port is found before the model loads
    with tempfile.TemporaryDirectory() as scratch:
        config = serving_config(name, overrides, Path(scratch))
        with open_session(config, Path(scratch), for_chat=True) as session:
            run = _run_settings(name)
            chat = session.prompts.chat.with_tools(
                [], expects_tools=bool(run.get("env.agent") or run.get("env.agent_command"))
            )
            model, rollout = ServedModel(config, chat, session.worker.engine.sampler), config.rollout

            async def take_requests() -> None:
                async with Endpoint(name, port=port, default=model) as endpoint:
                    limits = f"{rollout.max_episode_tokens} tokens, and a reply up to {rollout.max_turn_tokens}"
                    logger.info("The context holds %s. Thinking is %s.", limits, "on" if rollout.thinking else "off")
                    announce(endpoint.base_url)
                    await asyncio.Event().wait()

            session.wait_for(take_requests())


def serving_config(name: str, overrides: dict[str, Any], scratch: Path) -> Config:
    """Takes from the model's run only how it was sampled, so none of that run's code is loaded and no server starts."""
    if unused := [each for each in overrides if each not in SETTINGS]:
        raise UserError(f"{unused[0]} has no effect on serving. These have: {', '.join(SETTINGS)}.")
    if not name or Path(name).expanduser().is_file():
        raise UserError(f"{name!r} is not a work folder, a model's folder or a hub name.")
    run = _run_settings(name)
    inherited = resolve({each: run[each] for each in _INHERITED if each in run})
    config = with_model(changed(inherited, {"model.name": locate(name).adapter_base}), name)
    if "model.name" in overrides and not config.model.init_from:
        raise UserError(f"model.name names an adapter's base, and {name} is a whole model.")
    config = resolve(flatten(dataclasses.asdict(config)) | overrides)

    text_config = model_source(config, scratch).text_config
    context = max(min(CONTEXT_TOKENS, text_config.get("max_position_embeddings", CONTEXT_TOKENS)), run.get(_CONTEXT, 0))
    limits = {_CONTEXT: context, _REPLY: max(REPLY_TOKENS, run.get(_REPLY, 0))}
    return changed(config, {each: value for each, value in limits.items() if overrides.get(each) is None})


def _run_settings(name: str) -> dict[str, Any]:
    """Returns the settings of the run that the model came from, if it lies in a work folder."""
    workdir = locate(name).workdir
    return read_config(workdir / "config.json") if workdir else {}
