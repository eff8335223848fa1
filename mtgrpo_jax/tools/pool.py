"""Starts and stops the servers of a run, and hands each episode a session with them."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from mtgrpo_jax.config import EnvConfig, ToolsConfig
from mtgrpo_jax.errors import Problems, RunStopped, UserError
from mtgrpo_jax.system.masking import Masker, is_word, secrets_in_arguments, secrets_in_environment
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER, FolderRules
from mtgrpo_jax.tools import consent
from mtgrpo_jax.tools.catalog import Tool, catalog
from mtgrpo_jax.tools.faults import FaultPatterns
from mtgrpo_jax.tools.given import gather_servers
from mtgrpo_jax.tools.ledger import Ledger
from mtgrpo_jax.tools.limits import check_folder_servers, check_sharing, per_server
from mtgrpo_jax.tools.logs import ServerLog, masking_sdk_client_logs, sdk_servers_log_to
from mtgrpo_jax.tools.server import Server
from mtgrpo_jax.tools.session import SharedTools, ToolSession

logger = logging.getLogger(__name__)

_METRICS = ("calls", "errors", "faults", "retries", "restarts", "cache_hits")


class ToolPool:
    """Reads and checks `config.servers`; `async with` starts the servers. Their masked logs go into `scratch`.

    `mask`, `state`, `restore` and `metrics` may be called from any thread, also before and after the block.
    `given` are further tools: functions, server files and their contents. Secrets in `arguments` are masked too.
    `environment_file` and `environment_tools` are the environment's own, which the user is not asked about.
    The pool also has the run's episode `folders`, if `env` or a server asks for them.
    """

    def __init__(
        self,
        config: ToolsConfig,
        scratch: Path | None = None,
        given: Sequence[Any] = (),
        *,
        arguments: Sequence[str] = (),
        environment_file: str = "",
        environment_tools: Sequence[Any] = (),
        env: EnvConfig | None = None,
    ) -> None:
        env = env or EnvConfig()
        with Problems() as problems:
            with problems.catching():
                patterns = FaultPatterns(config.fault_patterns)
            self.specs, secrets = gather_servers(
                config.servers, given, environment_file=environment_file, environment_tools=environment_tools
            )
            names = [spec.name for spec in self.specs]
            with problems.catching():
                check_sharing(config, names)
            with problems.catching():
                check_folder_servers(config, self.specs, sandbox=env.sandbox)
            with problems.catching():
                rates = per_server("rate_limits", config.rate_limits, names)
            budgets = per_server("budgets", config.budgets, names)

        secrets.update(secrets_in_arguments(arguments), secrets_in_environment(os.environ))
        self._masker = Masker(secrets)
        # A password that is a plain word, such as postgres, is in a schema's enum by chance, and calls need it there.
        self._exact_masker = Masker(secret for secret in secrets if not is_word(secret))

        in_folders = [spec.name for spec in self.specs if spec.uses_folder]
        self.folders: EpisodeFolders | None = None
        if in_folders or env.episode_folder or EPISODE_FOLDER in env.agent_command:
            self.folders = EpisodeFolders(_folder_rules(env))
            self.folders.private.update(Path(file).expanduser() for file in (config.servers, environment_file) if file)
        self._harmless = in_folders if env.sandbox and not env.sandbox_network else []

        stateful = tuple(dict.fromkeys([*config.stateful, *in_folders]))
        self._config = dataclasses.replace(config, servers=config.servers or environment_file, stateful=stateful)
        self._scratch = scratch
        self._logs = contextlib.ExitStack()
        self._ledger = Ledger(names, budgets)
        self._counts = dict.fromkeys(_METRICS, 0)
        self._counts_lock = threading.Lock()
        self._servers = {
            spec.name: Server(
                spec,
                self._config,
                rate=rates.get(spec.name, math.inf),
                ledger=self._ledger,
                patterns=patterns,
                mask=self._masker,
                count=self._count,
                scratch=scratch,
            )
            for spec in self.specs
        }
        self.shared = SharedTools(self._config, self._servers, self._count)
        self.tools: list[Tool] = []  # the withheld ones too
        self.schemas: list[dict[str, Any]] = []  # of those that the model is offered

    async def __aenter__(self) -> Self:
        if self._scratch and self._servers:
            self._scratch.mkdir(parents=True, exist_ok=True)
        self._logs.enter_context(masking_sdk_client_logs(self._masker))
        if any(spec.instance for spec in self.specs):
            self._logs.enter_context(sdk_servers_log_to(ServerLog(self._scratch, "in_process", self._masker)))
        try:
            if self.folders:
                await self.folders.__aenter__()
            listed = await self._start_servers()
            # What can reach nothing but its episode's folder can do no harm.
            allowed = (*self._config.allow, *(f"{name}.*" for name in self._harmless if listed[name]))
            self.tools = catalog(
                listed,
                dataclasses.replace(self._config, allow=allowed),
                self._masker,
                filters={spec.name: spec.filters for spec in self.specs},
                users_servers={spec.name for spec in self.specs if spec.is_users},
                mask_exact=self._exact_masker,
            )
        except BaseException:
            await self.__aexit__()
            raise
        self.shared.set_tools(self.tools)
        self.schemas = [tool.schema for tool in self.shared.offered.values()]
        return self

    async def __aexit__(self, *_: object) -> None:
        if closing := [task for server in self._servers.values() for task in server.close()]:
            await asyncio.wait(closing)
        if self.folders:
            await self.folders.__aexit__()
        self._logs.close()
        try:
            self._ledger.save()
        except RunStopped as error:  # raising it would hide why the run ends
            logger.warning("%s", error)

    def session(self, folder: EpisodeFolder | None = None) -> ToolSession:
        """Returns one episode's tools, for use in `async with`."""
        return ToolSession(self.shared, folder)

    def mask(self, text: str) -> str:
        return self._masker(text)

    def open_question(self) -> str:
        """Returns what the user must still decide before a run may use these tools, or ""."""
        return consent.open_question(self.tools, self.specs, self._config)

    def check_offer(self) -> None:
        """Refuses a run until the user has decided about its tools. The servers must have started."""
        consent.check_offer(self.tools, self.specs, self._config)

    def state(self) -> dict[str, Any]:
        """Returns the number of calls sent to each server, which a checkpoint keeps for `restore`."""
        return self._ledger.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._ledger.restore(state)

    def keep_ledger(self, path: Path) -> None:
        """Counts on from this file, and writes it before each call that has a budget and when the servers close."""
        self._ledger.keep_in(path)

    def metrics(self) -> dict[str, float]:
        """Returns the counts since it was last called."""
        with self._counts_lock:
            counts = self._counts
            self._counts = dict.fromkeys(_METRICS, 0)
        return {f"tools/{name}": float(count) for name, count in counts.items()}

    def _count(self, name: str) -> None:
        with self._counts_lock:
            self._counts[name] += 1

    async def _start_servers(self) -> dict[str, list[Any]]:
        """Returns the tools that each server lists, or raises an error for every server that did not start."""
        starts = (server.start(self.folders) for server in self._servers.values())
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
        listed = {}
        with Problems() as problems:
            for name, outcome in zip(self._servers, outcomes, strict=True):
                if isinstance(outcome, UserError):
                    problems.add(outcome)
                elif isinstance(outcome, BaseException):
                    raise outcome
                else:
                    listed[name] = outcome
        return listed


def _folder_rules(env: EnvConfig) -> FolderRules:
    readable = [Path(path).expanduser().absolute() for path in env.sandbox_readable]
    return FolderRules(mib=env.episode_folder_mib, sandbox=env.sandbox, network=env.sandbox_network, readable=readable)
