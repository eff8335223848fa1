"""How hosts exchange values and agree on a failure, through the key-value store of `jax.distributed`.

Hosts meet in numbered rounds. In each, every host writes one key and reads the keys of all. No wait has a time limit:
`distributed/leader_follower.py` notices a host that is lost.

Anyone on the network can read and write the store. So each value is encrypted under the name of its key, and since a
run uses no key twice, a value that is copied to another round, host or chunk is refused.
"""

import contextlib
import io
import json
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from mtgrpo_jax.distributed.cipher import Cipher, NotAuthentic
from mtgrpo_jax.errors import RunStopped, UserError

T = TypeVar("T")

_AGREE_SECONDS = 10.0  # that a host which has failed waits for the others, since they may hang in a collective
_RECOVER_SECONDS = 3600.0  # the same, where the run may survive the failure, as it does a damaged checkpoint
_FOREVER_MS = 10**11
_CHUNK_BYTES = 4 << 20  # gRPC compresses each value on one core, and takes none above 2 GB
_ARRAY = "\0array"  # stands for an array in JSON

store: "Store | None" = None  # set while several hosts run JAX together


class Cause(NamedTuple):
    """Why a host has failed, in the form in which hosts tell each other."""

    message: str
    exit_status: int = 1
    bug_on: int | None = None  # the rank of the host that holds the traceback, if it was no user's error


class HostError(UserError):
    """An error from another host. Its message already names that host."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.message)
        self.cause = cause
        self.exit_status = cause.exit_status


class HostStopped(HostError, RunStopped):
    """A `RunStopped` from another host."""


def on_each_host(action: Callable[[], T]) -> T:
    """All hosts call this at the same point. It returns this host's result, or raises on all if any has failed."""
    with store.agreement() if store else contextlib.nullcontext():
        return action()


def gather(value: Any) -> list[Any]:
    """Every host's value, which must be JSON, in the order of the hosts."""
    return store.exchange("gather", value) if store else [json.loads(json.dumps(value))]


def gpus_are_taken() -> bool:
    """Whether JAX has started on this host's GPUs. Asking does not start it."""
    if not (jax := sys.modules.get("jax")):
        return False
    return jax._src.xla_bridge.backends_are_initialized() and jax.default_backend() != "cpu"  # there is no public way


class Store:
    """`describe` turns an error into a cause that names this host, and `abort` ends all hosts with a cause."""

    def __init__(
        self, cipher: Cipher, describe: Callable[[BaseException], Cause], abort: Callable[[Cause], NoReturn]
    ) -> None:
        from jax._src.distributed import global_state  # JAX has no public way to its store

        self._client: Any = global_state.client
        self._rank, self._count = global_state.process_id, global_state.num_processes
        self._cipher = cipher
        self._describe, self._abort = describe, abort
        self._threads = ThreadPoolExecutor()  # they wait in gRPC, so that the main thread can still handle signals
        self._round = 0
        self.depth = 0  # how many agreements are open
        self.all_failed = False  # whether the last round made all hosts raise, which leaves them in step

    @contextlib.contextmanager
    def agreement(self, *, all_or_none: bool = False) -> Iterator[None]:
        """If the body fails on some hosts only, the others raise too. With `all_or_none` the run ends instead."""
        error: BaseException | None = None
        self.depth += 1
        try:
            yield
        except BaseException as caught:  # also GeneratorExit, if the body is in a generator that is closed early
            error = caught
        self.depth -= 1

        own_cause = self._describe(error) if error else None
        # Only inside another agreement can a caller catch the error and go on, and only after a UserError.
        may_recover = self.depth > 0 and isinstance(error, UserError)
        outcomes = self.exchange("outcome", [own_cause, isinstance(error, RunStopped)], own_cause, may_recover)
        failures = [(Cause(*cause), is_stop) for cause, is_stop in outcomes if cause]
        if not failures:
            return
        cause, is_stop = failures[0]
        if all_or_none and len(failures) < self._count:
            self._abort(cause)
        self.all_failed = True
        raise error or (HostStopped(cause) if is_stop else HostError(cause))

    def broadcast(self, value: Any = None, cause: Cause | None = None) -> Any:
        """Host 0's value, which is JSON with NumPy arrays anywhere in it."""
        key, data = self._key(self._round + 1, 0), b"" if self._rank else _pack(value)
        chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
        keys = [f"{key}/{number}" for number in range(len(chunks))]  # they are deleted with `key`
        list(self._threads.map(self._write, keys, chunks))
        keys = self.exchange("broadcast", keys, cause, self.all_failed)[0]
        return _unpack(b"".join(self._read(keys))) if self._rank else value

    def exchange(self, kind: str, value: Any, cause: Cause | None = None, patient: bool = False) -> list[Any]:
        """Runs one round, and returns every host's value.

        A host that has failed gives a `cause`, with which the run ends unless all hosts join the round in time.
        """
        entry = json.dumps([f"{kind} at depth {self.depth}", cause, value]).encode()
        self._round, self.all_failed = self._round + 1, False
        timer = threading.Timer(_RECOVER_SECONDS if patient else _AGREE_SECONDS, self._abort, [cause])
        if cause:
            timer.start()
        self._write(self._key(self._round, self._rank), entry)
        entries = self._read([self._key(self._round, rank) for rank in range(self._count)])
        timer.cancel()
        points, causes, values = zip(*map(json.loads, entries), strict=True)
        if len(set(points)) > 1:
            known = [Cause(*each) for each in causes if each]
            self._abort(known[0] if known else Cause(f"The hosts are out of step: {', '.join(points)}."))
        self._client.key_value_delete(self._key(self._round - 1, self._rank))  # all have read it, since all are here
        return list(values)

    def _key(self, round_number: int, rank: int) -> str:
        return f"mtgrpo/{round_number}/{rank}"

    def _write(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, self._cipher.encrypt(key, value))

    def _read(self, keys: list[str]) -> list[bytes]:
        def read(key: str) -> bytes:
            return self._cipher.decrypt(key, self._client.blocking_key_value_get_bytes(key, _FOREVER_MS))

        try:
            return list(self._threads.map(read, keys))
        except NotAuthentic as error:
            self._abort(Cause(f"No host of this run wrote {error} in JAX's key-value store. Who else reaches host 0?"))


def _pack(value: Any) -> bytes:
    """One line of JSON, and then its arrays in the .npy format, in the order in which the line mentions them."""

    def set_aside(array: Any) -> Any:
        np.save(arrays, array, allow_pickle=False)
        return {_ARRAY: None}

    arrays = io.BytesIO()
    return json.dumps(value, default=set_aside).encode() + b"\n" + arrays.getvalue()


def _unpack(data: bytes) -> Any:
    file = io.BytesIO(data)
    return json.loads(file.readline(), object_hook=lambda found: np.load(file)[()] if _ARRAY in found else found)
