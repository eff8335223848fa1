"""One server, kept on the newest weights. A generation outlives its weight updates and its restarts."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tenacity

from mtgrpo_jax.config import VllmConfig
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.sampling.protocol import EpisodeKey, Generation, Sampling
from mtgrpo_jax.sampling.vllm.client import Client, Sampled, ServerError, ServerFault
from mtgrpo_jax.sampling.vllm.launch import ADAPTER_ADVICE, MIXTURE_ADVICE, Serving
from mtgrpo_jax.sampling.vllm.process import ServerProcess
from mtgrpo_jax.system.concurrency import gather_or_cancel

logger = logging.getLogger(__name__)

_POLL = 0.25  # seconds
_ABORT_ROUNDS = 20
_DYING_SECONDS = 1.0  # a server whose engine has died still looks healthy for a moment
_NOTICE_SECONDS = 30


class Prompt(NamedTuple):
    """The arguments of one call to `generate`."""

    key: EpisodeKey
    ids: list[int]
    sampling: Sampling


@dataclass(frozen=True)
class Snapshot:
    """All that a newly started server needs, to sample as the policy."""

    label: str  # never used twice, by any run: it names the adapter and salts the cache
    version: int
    weights: Path | None  # None: those that the server started with
    adapter: Path | None


class Replica:
    """`server` is a process to start, or the URL of one that the user runs. Methods run on the event loop."""

    def __init__(self, server: ServerProcess | str, config: VllmConfig, serving: Serving) -> None:
        self._config, self._serving = config, serving
        self.process = None if isinstance(server, str) else server
        self._client = Client(server if isinstance(server, str) else server.start(), config.start_timeout)
        self.restarts = 0
        self._restarts_in_a_row = 0
        self._base_name = ""  # empty until the server has answered once
        self._snapshot = Snapshot("", 0, None, None)  # what it should hold
        self._loaded: Snapshot | None = None  # what it holds; None after a start
        self._loading = asyncio.Lock()
        self._ready = asyncio.Event()  # generations wait here while the weights are not right
        self._calls: set[asyncio.Task[Sampled]] = set()
        self._recovery: asyncio.Task[None] | None = None
        self._failure = ""

    @property
    def name(self) -> str:
        return f"vLLM at {self._client.url}"

    async def generate(self, key: EpisodeKey, ids: list[int], sampling: Sampling) -> Generation:
        new: list[int] = []
        logprobs: list[float] = []
        version = 0
        prefills: list[int] = []
        while len(new) < sampling.max_tokens and not (new and new[-1] in sampling.stop_ids):
            while not self._ready.is_set():
                await self._ready.wait()
            if self._failure:
                raise RunStopped(self._failure)
            version = version if new else self._snapshot.version
            rest = dataclasses.replace(sampling, max_tokens=sampling.max_tokens - len(new))
            if part := await self._attempt(Prompt(key, ids + new, rest)):
                if part.cached is not None:  # an interrupted part's last id was sampled, but not computed
                    prefills.append(len(ids) + len(new) - bool(new) - part.cached)
                new += part.ids
                logprobs += part.logprobs
        return Generation(new, logprobs, version, prefilled=sum(prefills) if prefills else None)

    async def update(self, snapshot: Snapshot, probes: Sequence[Prompt]) -> list[Sampled]:
        """Loads new weights, and samples the probes from them ahead of all that waits."""
        async with self._loading:
            if self._failure:
                raise RunStopped(self._failure)
            self._snapshot = snapshot
            results = await self._load(probes)
            self._restarts_in_a_row = 0
            return results

    async def close(self) -> None:
        """Leaves a user's server running and unpaused, without an adapter whose files are about to go."""
        self._fail("The run is over.")
        if self._recovery:
            self._recovery.cancel()
        if not self.process and self._base_name:
            self._client = dataclasses.replace(self._client, patience=5.0)
            with contextlib.suppress(ServerFault, RunStopped):
                await self._client.unload_adapter(self._snapshot.label)
                await self._client.resume()

    async def _attempt(self, prompt: Prompt) -> Sampled | None:
        """Samples once. Returns None if the call was cancelled or the server failed, which starts its recovery."""
        call = asyncio.create_task(self._sample(prompt))
        self._calls.add(call)
        try:
            await asyncio.wait([call])
            return None if call.cancelled() else call.result()
        except ServerFault as fault:
            if self._ready.is_set():  # else a load is under way, and meets the same fault
                self._ready.clear()
                self._recovery = asyncio.create_task(self._recover(fault))
            return None
        finally:
            call.cancel()
            self._calls.discard(call)

    async def _sample(self, prompt: Prompt) -> Sampled:
        snapshot = self._snapshot
        temperature = prompt.sampling.temperature / (self._serving.folded_temperature or 1)
        sampled = await self._client.generate(
            snapshot.label if snapshot.adapter else self._base_name,
            prompt.ids,
            dataclasses.replace(prompt.sampling, temperature=temperature),
            seed=prompt.key.entropy(len(prompt.ids)),
            salt=snapshot.label,
        )
        if sampled.ids and sampled.labels != {snapshot.label}:
            found = ", ".join(sorted(sampled.labels))
            raise ServerFault(f"it sampled from the weights {found}, not {snapshot.label}; does another run use it?")
        if not (sampled.ids or sampled.aborted):
            raise ServerFault("it sampled nothing")
        return sampled

    async def _recover(self, fault: ServerFault) -> None:
        async with self._loading:
            if not self._ready.is_set():  # else an update came first
                with contextlib.suppress(RunStopped):  # `generate` raises it
                    await self._load((), fault)

    async def _load(self, probes: Sequence[Prompt], fault: ServerFault | None = None) -> list[Sampled]:
        """Brings the server to the newest weights, and samples the probes. After a `fault` it restarts it first."""

        async def restart(progress: tenacity.RetryCallState) -> None:
            assert progress.outcome
            await self._restart(progress.outcome.exception())

        # `_restart` ends the retries, by raising once the server has had vllm.max_restarts.
        @tenacity.retry(retry=tenacity.retry_if_exception_type(ServerFault), before_sleep=restart)
        async def send_and_probe() -> list[Sampled]:
            await self._send()
            return await gather_or_cancel(self._sample(probe) for probe in probes)

        self._ready.clear()
        try:
            if fault:
                await self._restart(fault)
            results = await send_and_probe()
        except Exception as error:  # of any kind, or generations would wait for ever
            self._fail(str(error) if isinstance(error, RunStopped) else f"{self.name}: {error!r}")
            raise
        self._ready.set()
        return results

    async def _send(self) -> None:
        client = self._client
        snapshot = self._snapshot
        loaded = self._loaded
        if not loaded:
            await self._wait_until_ready()
        await self._interrupt_calls()
        try:
            if snapshot.weights and not (loaded and loaded.weights == snapshot.weights):
                await client.load_weights(snapshot.weights, self._serving.mixture)
            if snapshot.adapter:
                await client.unload_adapter((loaded or snapshot).label)
                await client.load_adapter(snapshot.label, snapshot.adapter)
        except ServerError as error:
            await asyncio.sleep(_DYING_SECONDS)
            if not await client.is_healthy():
                raise
            folder = (snapshot.adapter or snapshot.weights or Path()).parent
            advice = f"It must serve this model, with room for the LoRA rank, and see {folder} at that path."
            advice += f" {MIXTURE_ADVICE}" if self._serving.mixture and snapshot.weights else ""
            cause = self.process.cause() if self.process else advice
            raise RunStopped(f"{self.name} does not take the weights: {error}. {cause}") from error
        await client.set_label(snapshot.label)
        await client.resume()
        self._loaded = snapshot

    async def _interrupt_calls(self) -> None:
        """Ends the running calls, which return their ids so far. Further rounds catch those still on their way."""
        for _ in range(_ABORT_ROUNDS):
            await self._client.pause()
            if not self._calls or not (await asyncio.wait(self._calls, timeout=_POLL))[1]:
                return
        for call in self._calls:
            call.cancel()

    async def _wait_until_ready(self) -> None:
        started = time.monotonic()
        next_notice = _NOTICE_SECONDS if self.process else 0
        while not await self._client.is_healthy():
            if self.process and (status := self.process.status) is not None:
                if self._base_name or not 0 <= status < 128:  # it has worked before, or was killed
                    raise ServerFault(f"it ended with status {status} while starting")
                raise RunStopped(f"vLLM ended with status {status} while starting. {self.process.cause()}")
            waited = time.monotonic() - started
            if waited > self._config.start_timeout:
                late = f"{self.name} is not ready after vllm.start_timeout={self._config.start_timeout:g} s."
                raise RunStopped(f"{late} {self.process.cause() if self.process else 'Is it running there?'}")
            if waited >= next_notice:
                logger.info("Waiting for %s, for up to %.0f s more.", self.name, self._config.start_timeout - waited)
                next_notice += 4 * _NOTICE_SECONDS
            await asyncio.sleep(_POLL)
        name, context = await self._client.base_model()
        if context < self._serving.context:
            raise RunStopped(
                f"{self.name} takes {context} tokens, but rollout.max_episode_tokens needs {self._serving.context}."
            )
        if self._serving.adapter_rank and await self._client.rounds_adapters_away():
            raise RunStopped(f"{self.name} would round much of a small LoRA update away. {ADAPTER_ADVICE}")
        self._base_name = name

    async def _restart(self, fault: BaseException | None) -> None:
        if self.process:
            await asyncio.sleep(_DYING_SECONDS)  # for its last words
        what = f"{self.name} failed: {fault}. {self.process.cause() if self.process else ''}".strip()
        if self._restarts_in_a_row >= self._config.max_restarts:
            raise RunStopped(f"{what} It has had its vllm.max_restarts={self._config.max_restarts} restarts in a row.")
        logger.warning(
            "%s %s", what, "Restarting it." if self.process else "It gets the weights again once it answers."
        )
        self.restarts += 1
        self._restarts_in_a_row += 1
        self._loaded = None
        for call in self._calls:
            call.cancel()
        if self.process:
            await asyncio.to_thread(self.process.stop)
            self._client = dataclasses.replace(self._client, url=self.process.start())

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        self._ready.set()
