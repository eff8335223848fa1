"""Gives each episode its folder with a tool session, and readies those of coming episodes ahead."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from mtgrpo_jax.episode import Episode, Task
from mtgrpo_jax.rollout.task_files import files_of
from mtgrpo_jax.system.sandbox.contents import Files
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.tools import ToolPool, ToolSession


class Supplied(NamedTuple):
    folder: EpisodeFolder
    session: ToolSession


class _Ready(NamedTuple):
    files: Files
    making: asyncio.Task[Supplied]


class FolderSupply:
    """A server may read its folder as it starts, as one for git does, so a folder is readied with its task's files.

    Without `starts_servers`, they wait for their first call.
    """

    def __init__(self, pool: ToolPool, folders: EpisodeFolders, *, starts_servers: bool) -> None:
        self._pool = pool
        self._folders = folders
        self._starts_servers = starts_servers
        self._ready: list[_Ready] = []
        self._discarding: set[asyncio.Task[None]] = set()
        self._in_use: dict[int, Supplied] = {}  # by the id of the episode

    def prepare(self, tasks: Iterable[Task]) -> None:
        """Readies a folder for each of these tasks, whose episodes come next."""
        self._discard_ready()
        wanted = [files_of(task, self._folders) for task in tasks]
        self._ready = [_Ready(files, asyncio.create_task(self._make(files))) for files in wanted]

    @contextlib.asynccontextmanager
    async def folder_for(self, episode: Episode) -> AsyncIterator[None]:
        files = files_of(episode.task, self._folders)
        if ready := next((each for each in self._ready if each.files == files), None):
            self._ready.remove(ready)
        else:
            self._discard_ready()  # an evaluation has come between, and needs the room for its own servers
        supplied = await (ready.making if ready else self._make(files))
        self._in_use[id(episode)] = supplied
        episode.folder, episode._commands = supplied.folder.path, supplied.folder
        try:
            yield
        finally:
            episode._commands = None
            del self._in_use[id(episode)]
            await self._remove(supplied)

    def of(self, episode: Episode) -> Supplied:
        return self._in_use[id(episode)]

    async def _make(self, files: Files) -> Supplied:
        folder = await self._folders.new(files)
        session = self._pool.session(folder)
        if self._starts_servers:
            session.start_ahead()
        return Supplied(folder, session)

    async def _remove(self, supplied: Supplied) -> None:
        supplied.session.close()
        await self._folders.remove(supplied.folder)

    def _discard_ready(self) -> None:
        async def discard(making: asyncio.Task[Supplied]) -> None:
            await self._remove(await making)

        for ready in self._ready:
            self._discarding.add(discarding := asyncio.create_task(discard(ready.making)))
            discarding.add_done_callback(self._discarding.discard)
        self._ready = []
