"""One episode's folder. The model's programs work in it, and the user's code reads it from outside the sandbox.

The two take turns. Before the user's code runs, the programs are paused, and whatever could lead that code outside or
block it, such as a symbolic link or a FIFO, goes on a shelf. It all comes back before the programs go on.
"""

import asyncio
import contextlib
import os
import shlex
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from mtgrpo_jax.episode import CommandResult
from mtgrpo_jax.errors import EpisodeError, RunStopped, UserError
from mtgrpo_jax.system.concurrency import cancel_all
from mtgrpo_jax.system.sandbox.bubblewrap import SandboxError
from mtgrpo_jax.system.sandbox.contents import AddedFiles, Shelf, TooLarge, checked_files, survey, unsafe_links
from mtgrpo_jax.system.sandbox.programs import Confinement, Execution
from mtgrpo_jax.system.sandbox.removal import remove
from mtgrpo_jax.system.supervisor import descendants, signal_each

T = TypeVar("T")

_PAUSING_WAIT = 0.005  # seconds
_PAUSING_ROUNDS = 1000  # after which programs that keep starting or waking each other are killed
_LONGEST_ARGUMENT = 2**17 - 1  # bytes, in Linux


class EpisodeFolder:
    """`commands` is the confinement of what `run` is given. `limit` is in bytes."""

    def __init__(self, path: Path, limit: int, commands: Confinement) -> None:
        self.path = path
        self.loop = asyncio.get_running_loop()
        self.problem = ""  # why its episode cannot go on
        self.uses = 0  # how often programs have had it
        self._limit = limit
        self._commands = commands
        self._shelf_path = path.with_name(f"{path.name}.shelf")
        self._shelf = Shelf(self._shelf_path)
        self._shelved: dict[Path, Path] = {}
        self._supervisors: set[int] = set()  # the process ids of the programs that work here
        self._paused: set[int] = set()
        self._is_safe = True
        self._is_removed = False
        self._visitors = 0
        self._turn = asyncio.Lock()
        self._changing = threading.Lock()  # a thread goes on after its caller has been cancelled
        self._deadline: asyncio.Timeout | None = None
        self._runs: set[asyncio.Task[CommandResult]] = set()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def may_grow(self) -> bool:
        """Whether the model has had a hand in it since it was last measured."""
        return not self._is_safe

    @contextlib.contextmanager
    def running(self, supervisor: int) -> Iterator[None]:
        """Notes that what this process starts works in the folder."""
        self._supervisors.add(supervisor)
        try:
            yield
        finally:
            self._supervisors.discard(supervisor)

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Gives the folder to the programs, as for a call to a server."""
        async with self._turn:
            await self._in_thread(self._hand_to_programs)
            try:
                yield
            finally:
                if self._visitors:
                    await self._in_thread(self._make_safe)
        self._raise_problem()

    @contextlib.asynccontextmanager
    async def visited(self) -> AsyncIterator[None]:
        """Gives the folder to the user's code. Raises `EpisodeError` if it has grown too large."""
        self._visitors += 1
        try:
            await self.make_safe()
            self._raise_problem()
            yield
        finally:
            self._visitors -= 1

    async def make_safe(self) -> None:
        async with self._turn:
            if not self._is_safe:
                await self._in_thread(self._make_safe)

    def resume(self) -> None:
        """Lets paused programs go on, so that they can end. The next visit looks through the folder again."""
        signal_each(self._paused.copy(), signal.SIGCONT)
        self._paused.clear()
        self._is_safe = False

    @contextlib.asynccontextmanager
    async def bounded(self) -> AsyncIterator[None]:
        """Ends the block with an `EpisodeError` as soon as the folder is found to be too large."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            if not self.problem:
                raise
        except Exception:
            self._raise_problem()  # the programs were killed, which may look like a fault of theirs
            raise
        finally:
            self._deadline = None
        self._raise_problem()

    async def check_size(self) -> None:
        await self._in_thread(self._check_size)
        if self.problem and self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(
        self, command: str | Sequence[Any], files: Mapping[str, str | bytes], stdin: str, seconds: float
    ) -> CommandResult:
        """See `Episode.run`. If the caller is cancelled the command goes on, so that its files are still removed."""
        if asyncio.get_running_loop() is not self.loop:  # as in a plain reward that calls asyncio.run
            running_there = asyncio.run_coroutine_threadsafe(self.run(command, files, stdin, seconds), self.loop)
            return await asyncio.wrap_future(running_there)
        try:
            added = checked_files(files)
        except UserError as error:
            raise UserError(f"In the files of episode.run(), {error}.") from None
        line = command if isinstance(command, str) else shlex.join(map(str, command))
        encoded = line.encode(errors="backslashreplace")
        if b"\0" in encoded or len(encoded) > _LONGEST_ARGUMENT:
            return CommandResult(f"A command has at most {_LONGEST_ARGUMENT} bytes, and no NUL among them.", status=126)
        shell = "bash" if os.path.exists("/bin/bash") else "sh"
        words = [shell, "-c", os.fsdecode(encoded)]
        running = asyncio.create_task(self._run(words, added, stdin.encode(errors="backslashreplace"), seconds))
        self._runs.add(running)
        running.add_done_callback(self._runs.discard)
        return await asyncio.shield(running)

    async def remove(self) -> None:
        await cancel_all(self._runs)
        await self._in_thread(self._remove)

    async def _run(self, command: list[str], files: dict[str, bytes], stdin: bytes, seconds: float) -> CommandResult:
        """The other programs stay paused, so that they cannot read the added files."""

        def add_files() -> AddedFiles:
            self._make_safe()
            added = AddedFiles(self.path, files, self._shelf)
            self._unshelve()
            return added

        def remove_files(added: AddedFiles) -> None:
            self._make_safe()
            if not self.problem:
                added.remove()
            if files:  # what they displaced may be a link that leads outside from here
                self._is_safe = False
                self._make_safe()

        async with self._turn:
            self._raise_problem()
            added = await self._in_thread(add_files)
            self._raise_problem()
            try:
                execution = await Execution.start(self._commands, command, self.path, stdin)
                with self.running(execution.pid):
                    result = await execution.result(seconds)
            except SandboxError as error:
                self._raise_problem()
                raise RunStopped(f"The sandbox failed: {error}") from None
            finally:
                await self._in_thread(lambda: remove_files(added))
        self._raise_problem()
        return result

    def _raise_problem(self) -> None:
        if self.problem:
            raise EpisodeError(self.problem)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        def alone() -> T:
            with self._changing:
                return function()

        return await asyncio.shield(asyncio.to_thread(alone))

    # The rest runs in those threads.

    def _hand_to_programs(self) -> None:
        self._unshelve()
        self.resume()

    def _unshelve(self) -> None:
        self.uses += 1
        if self._shelved:
            self._make_safe()
            self._shelved = self._shelf.put_back(self._shelved)
        self._is_safe = False

    def _make_safe(self) -> None:
        if self._is_safe or self._is_removed:
            return
        self._pause()
        if self.path.is_symlink() or not self.path.is_dir():  # only without a sandbox can a command do that
            self._empty()
        try:
            found = survey(self.path, self._limit, unlock=True)
        except TooLarge as error:
            self._give_up(error)
        else:
            for path in [*found.special, *unsafe_links(self.path, found.links)]:
                self._shelved[path] = self._shelf.take(path)
        self._is_safe = True

    def _check_size(self) -> None:
        if self._is_removed:
            return
        try:
            try:
                survey(self.path, self._limit)
            except OSError:  # a command has locked a folder, or is changing it
                were_paused = self._paused.copy()
                self._pause()
                survey(self.path, self._limit, unlock=self.path.is_dir())
                signal_each(self._paused - were_paused, signal.SIGCONT)
                self._paused = were_paused
        except TooLarge as error:
            self._give_up(error)

    def _give_up(self, error: TooLarge) -> None:
        self.problem = f"The episode's folder {error}."
        self._kill()
        self._empty()

    def _empty(self) -> None:
        remove(self.path)
        self.path.mkdir(exist_ok=True)

    def _remove(self) -> None:
        self._is_removed = True
        self.problem = self.problem or "The episode's folder has been removed."
        self._kill()
        remove(self.path, self._shelf_path)

    def _pause(self) -> None:
        for _ in range(_PAUSING_ROUNDS):
            states = descendants(self._supervisors.copy())
            # A process that waits in the kernel (D), or that has ended (Z), runs nothing more once it has the signal.
            awake = [pid for pid, state in states.items() if pid not in self._paused or state not in "TtDZX"]
            if not awake:
                return
            signal_each(awake, signal.SIGSTOP)
            self._paused.update(awake)
            time.sleep(_PAUSING_WAIT)
        self._kill()

    def _kill(self) -> None:
        signal_each(descendants(self._supervisors.copy()), signal.SIGKILL)
        self._paused.clear()
