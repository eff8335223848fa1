"""The episode folders of one run: where they are, what their programs may do, and the watch on their size."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.system.concurrency import cancel_all, in_thread
from mtgrpo_jax.system.sandbox.contents import Files, fill
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.packages import with_fetched_program
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER, Confinement, FolderRules, plain_variables
from mtgrpo_jax.system.sandbox.removal import temporary_root

_WATCH_EVERY = 0.5  # seconds
_WATCHING_SHARE = 0.1  # of the time, at most
_TRIAL_SECONDS = 120.0


class EpisodeFolders:
    """`async with` checks that the sandbox works, and at its end removes all folders.

    Before that, add to `private` what no program may read. `example` holds the files for a server's first start.
    """

    def __init__(self, rules: FolderRules) -> None:
        self.rules = rules
        self.private: set[Path] = set()
        self.example: Files = {}
        self.beside_tasks: dict[str, Path] = {}  # the folder of each source's task file
        self.beside_origins: dict[str, Path] = {}  # likewise, of the sources that screened tasks came from
        self._numbers = itertools.count(1)
        self._open: dict[Path, EpisodeFolder] = {}
        self._stack = contextlib.AsyncExitStack()
        self._work: set[asyncio.Future[None]] = set()  # which a cancellation must not cut short

    async def __aenter__(self) -> Self:
        for path in self.rules.readable:
            if not path.exists():
                raise UserError(f"env.sandbox_readable names {path}, which does not exist.")
        self._root = self._stack.enter_context(temporary_root())
        self.private.add(self._root)
        self._stack.push_async_callback(cancel_all, [asyncio.create_task(self._watch())])
        try:
            self._commands = await in_thread(lambda: Confinement(self.rules, self.private, [], plain_variables(), None))
            await self._try_sandbox()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*self._work, return_exceptions=True)
        await asyncio.gather(*map(self.remove, list(self._open.values())))
        await self._stack.aclose()

    async def confine(
        self, command: Sequence[str], variables: Mapping[str, str], cwd: Path | None
    ) -> tuple[list[str], Confinement]:
        """Readies a user's command, and returns what to run in its place. A `cwd` of None is the episode's folder."""

        def ready() -> tuple[list[str], Confinement]:
            outside = {name: value for name, value in variables.items() if EPISODE_FOLDER not in value}
            installed = with_fetched_program(list(command), os.environ | outside, cwd or Path.cwd())
            return installed, Confinement(self.rules, self.private, installed, variables, cwd)

        return await in_thread(ready)

    async def new(self, files: Files) -> EpisodeFolder:
        path = self._root / str(next(self._numbers))
        folder = EpisodeFolder(path, self.rules.mib * 2**20, self._commands)

        def make() -> None:
            path.mkdir()
            fill(path, files)

        making = self._to_its_end(asyncio.create_task(asyncio.to_thread(make)))
        try:
            await making
        except OSError as error:
            raise RunStopped(f"An episode's folder cannot be filled: {error}. TMPDIR says where they lie.") from None
        self._open[path] = folder
        return folder

    def at(self, path: Path) -> EpisodeFolder:
        return self._open[path]

    async def remove(self, folder: EpisodeFolder) -> None:
        if self._open.pop(folder.path, None):
            await self._to_its_end(asyncio.create_task(folder.remove()))

    def _to_its_end(self, task: asyncio.Task[None]) -> asyncio.Future[None]:
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return asyncio.shield(task)

    async def _try_sandbox(self) -> None:
        if not self.rules.sandbox:
            return
        folder = await self.new({})
        try:
            await folder.run("true", {}, "", _TRIAL_SECONDS)
        except RunStopped as error:
            raise UserError(
                f"{str(error).rstrip('.')}.\nIt needs Linux, bubblewrap, and the right to make user namespaces, which "
                "Docker and Ubuntu 24.04 withhold by default (see docs/folders.md).\n--config.env.sandbox=false runs "
                "the model's commands without one, free to reach your files, keys and network."
            ) from None
        await self.remove(folder)

    async def _watch(self) -> None:
        while True:
            started = time.monotonic()
            for folder in [each for each in self._open.values() if each.may_grow]:
                await folder.check_size()
            await asyncio.sleep(max(_WATCH_EVERY, (time.monotonic() - started) / _WATCHING_SHARE))
