"""The vLLM sidecar as an engine: each host looks after its own replicas, and process 0 samples on them all."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import resource
import secrets
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import jax

from mtgrpo_jax.config import Config
from mtgrpo_jax.distributed.cipher import Cipher
from mtgrpo_jax.distributed.coordination import gather, on_each_host
from mtgrpo_jax.distributed.hosts import host_rank
from mtgrpo_jax.episode import Metrics
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.model.spec import Weights
from mtgrpo_jax.sampling.token_counts import TokenMeter
from mtgrpo_jax.sampling.vllm.client import checked_url
from mtgrpo_jax.sampling.vllm.forwarder import Forwarder, RemoteReplica, address_towards
from mtgrpo_jax.sampling.vllm.gpus import SidecarGpus
from mtgrpo_jax.sampling.vllm.launch import (
    Serving,
    machine_obstacles,
    plan_serving,
    server_command,
    server_environment,
    write_blank_model,
)
from mtgrpo_jax.sampling.vllm.process import ServerProcess
from mtgrpo_jax.sampling.vllm.replica import Prompt, Replica, Snapshot
from mtgrpo_jax.sampling.vllm.sampler import Generate, VllmSampler
from mtgrpo_jax.sampling.vllm.snapshots import Snapshots
from mtgrpo_jax.sampling.vllm.sync_check import Policy, Probed, SyncCheck
from mtgrpo_jax.system.concurrency import BackgroundLoop, gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL = 0.1  # seconds


class VllmEngine:
    """Starts the servers without waiting for them. Close it before `loop`.

    `check_signals` is called regularly in long waits, and may raise. All hosts make one at the same time.
    """

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        workdir: Path,
        loop: BackgroundLoop,
        *,
        gpus: SidecarGpus,
        policy: Policy,
        check_signals: Callable[[], None] = lambda: None,
    ) -> None:
        self._loop, self._policy, self._check_signals = loop, policy, check_signals
        self._woken = threading.Event()
        self._meter = TokenMeter()
        self._replicas: list[Replica] = []
        self._forwarder: Forwarder | None = None
        serving = plan_serving(config, gpus, source.architecture)
        self._check = SyncCheck(serving, source.architecture.vocab)
        self._snapshots = Snapshots(config, serving, workdir, gather(secrets.token_hex(6))[0])
        try:
            hosts = gather(on_each_host(lambda: self._start(config, source, serving, gpus, workdir)))
        except BaseException:
            self.close()
            raise
        replicas: list[Generate] = [replica.generate for replica in self._replicas]
        for number, host in enumerate(hosts):
            replicas += [
                RemoteReplica(number, url, Cipher(bytes.fromhex(host["key"]))).generate for url in host["urls"]
            ]
        self.sampler = VllmSampler(replicas, groups=config.train.groups_per_step, group_size=config.rollout.group_size)

    def load(self, weights: Weights, version: int) -> Metrics:
        """Generations that are under way keep their ids so far, and go on under the new weights."""
        is_first = not self._check.limit
        gap = self._check.send_and_check(self._policy, weights, functools.partial(self._send, version))
        if is_first:
            logger.info(
                "vLLM follows the trainer's weights: a gap of %.2g, with a limit of %.2g.", gap, self._check.limit
            )
        restarts = sum(gather(sum(replica.restarts for replica in self._replicas)))
        return {"sync/gap": gap, "sync/gap_limit": self._check.limit, "sync/restarts": restarts}

    def metrics(self) -> Metrics:
        """There are none from a user's server that does not report its cached tokens."""
        computed, recomputed = self.sampler.computed_tokens, self.sampler.recomputed_tokens
        return self._meter.read(computed=computed, recomputed=recomputed) if computed else {}

    def work(self, wait: float = 0.0) -> bool:
        if self._woken.wait(wait):
            self._woken.clear()
        return False

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        replicas, self._replicas = self._replicas, []
        processes = [replica.process for replica in replicas if replica.process]
        try:
            if replicas:
                self._loop.finish(self._close(replicas))
        finally:
            for process in processes:
                process.ask_to_stop()
            for process in processes:
                process.stop()
            self._snapshots.clear()

    def _start(self, config: Config, source: ModelSource, serving: Serving, gpus: SidecarGpus, workdir: Path) -> Any:
        """Returns what process 0 needs to reach this host's replicas."""
        host, settings = jax.process_index(), config.vllm
        _allow_many_connections()
        if settings.urls:
            urls = dict.fromkeys(map(checked_url, settings.urls))
            self._replicas += [Replica(url, settings, serving) for url in urls if host == 0]
            return {"urls": []}
        if problems := list(machine_obstacles(config, gpus)):
            raise UserError("\n".join(problems))
        blank = write_blank_model(source, workdir / "vllm" / f"host{host}_model") if serving.unpacks_mxfp4 else None
        command = server_command(config, source, serving, gpus, blank)
        if gpus.names:  # JAX takes its pool at first use, and vLLM would count one that appears while it measures
            jax.block_until_ready([jax.device_put(0, device) for device in jax.local_devices()])
        for number in range(settings.replicas):
            log = workdir / "vllm" / f"host{host}_replica{number}.log"
            process = ServerProcess(command, server_environment(config, gpus, number), log)
            self._replicas.append(Replica(process, settings, serving))
        if host == 0:
            return {"urls": []}
        rank = host_rank()
        assert rank, "only a run on several hosts has a host other than 0"
        address = address_towards(rank.host, rank.port)
        key = secrets.token_bytes(32)
        self._forwarder = Forwarder([replica.generate for replica in self._replicas], Cipher(key))
        return {"urls": self._loop.submit(self._forwarder.start(address)).result(), "key": key.hex()}

    def _send(self, version: int, weights: Weights, probes: list[Prompt]) -> list[Probed]:
        snapshot = on_each_host(lambda: self._snapshots.write(self._policy.spec, weights, version))
        hosts = gather(on_each_host(lambda: self._wait(self._update(snapshot, probes))))
        self._snapshots.keep_only(snapshot)
        return [
            Probed(f"{server} on host {host}" if len(hosts) > 1 else server, ids, logprobs)
            for host, probed in enumerate(hosts)
            for server, ids, logprobs in probed
        ]

    async def _update(self, snapshot: Snapshot, probes: list[Prompt]) -> list[Probed]:
        if self._replicas and not (folder := snapshot.adapter or snapshot.weights or Path()).is_dir():
            raise RunStopped(f"{folder} is not there. All hosts must share the work folder and vllm.snapshot_dir.")
        results = await gather_or_cancel(replica.update(snapshot, probes) for replica in self._replicas)
        return [
            Probed(replica.name, [row.ids for row in rows], [row.logprobs for row in rows])
            for replica, rows in zip(self._replicas, results, strict=True)
        ]

    async def _close(self, replicas: list[Replica]) -> None:
        await asyncio.gather(*(replica.close() for replica in replicas))
        if self._forwarder:
            await self._forwarder.close()

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._loop.submit(coroutine)
        try:
            while not concurrent.futures.wait([future], _POLL).done:
                self._check_signals()
            return future.result()
        finally:
            future.cancel()


def _allow_many_connections() -> None:
    """Each running episode holds one, and the usual soft limit is 1024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
