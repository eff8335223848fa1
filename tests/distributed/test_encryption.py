"""What hosts send each other is unreadable and cannot be forged. `test_hosts.py` runs it between real hosts."""

import socket
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jax._src import distributed

from mtgrpo_jax.distributed import coordination
from mtgrpo_jax.distributed.cipher import Cipher, NotAuthentic
from mtgrpo_jax.distributed.link import Link

KEY = b"k" * 32


class Aborted(Exception):
    pass


def abort(cause):
    raise Aborted(cause)


@pytest.fixture
def follower(monkeypatch):
    """Host 1's store, and the values in it. Host 0 has sent two commands of several chunks, and nothing is deleted."""
    values, theirs = {}, {"mtgrpo/1/1": b'["broadcast at depth 0", null, []]'}
    theirs["mtgrpo/2/1"] = theirs["mtgrpo/1/1"]
    values |= {key: Cipher(KEY).encrypt(key, value) for key, value in theirs.items()}
    client = types.SimpleNamespace(
        key_value_set_bytes=values.__setitem__,
        blocking_key_value_get_bytes=lambda key, _: values[key],
        key_value_delete=lambda _: None,
    )

    def store(rank):
        state = types.SimpleNamespace(client=client, process_id=rank, num_processes=2)
        with monkeypatch.context() as patch:
            patch.setattr(distributed, "global_state", state)
            return coordination.Store(Cipher(KEY), str, abort)

    monkeypatch.setattr(coordination, "_CHUNK_BYTES", 128)
    leader = store(0)
    for step in (1, 2):
        leader.broadcast(["update", {"step": step, "ids": np.frombuffer(b"a secret" * 40, np.uint8)}])
    return store(1), values


def test_commands_arrive_and_no_value_shows_them(follower):
    store, values = follower
    assert [store.broadcast()[1]["step"] for _ in range(2)] == [1, 2]
    assert len(values) > 8
    assert not any(word in value for value in values.values() for word in (b"update", b"secret", b"broadcast"))


@pytest.mark.parametrize(
    ("key", "forge"),
    [
        ("mtgrpo/1/0", lambda values: values["mtgrpo/2/0"]),
        ("mtgrpo/1/0", lambda values: values["mtgrpo/1/1"]),
        ("mtgrpo/1/0/0", lambda values: values["mtgrpo/2/0/0"]),
        ("mtgrpo/1/0/2", lambda values: values["mtgrpo/1/0/3"]),
        ("mtgrpo/1/0/1", lambda values: values["mtgrpo/1/0/1"][:-1]),
        ("mtgrpo/1/0", lambda _: Cipher(b"another run").encrypt("mtgrpo/1/0", b'["broadcast at depth 0", null, []]')),
        ("mtgrpo/1/0", lambda _: b'["broadcast at depth 0", null, []]'),
        ("mtgrpo/1/0", lambda _: b""),
    ],
    ids=["round", "host", "chunk's round", "chunk", "cut", "key", "open", "empty"],
)
def test_a_value_that_its_host_did_not_write_there_ends_the_run(follower, key, forge):
    store, values = follower
    values[key] = forge(values)
    with pytest.raises(Aborted, match=f"No host of this run wrote {key} "):
        store.broadcast()


def test_a_links_message_is_unreadable_and_counts_once_and_one_way():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as line,
        listener.accept()[0] as accepted,
    ):
        leader, other = Link(accepted, 60), Link(line, 60)
    with leader, other, ThreadPoolExecutor() as threads:
        joining = threads.submit(other.authenticate, KEY, b"link 0", leads=False)
        leader.authenticate(KEY, b"link 0", leads=True)
        joining.result()
        leader.tell("command", "start")
        message = other.recv_bytes()
        assert b"start" not in message
        leader.send_bytes(message)
        assert other.hear() == ["command", "start"]
        for sender, receiver in ((leader, other), (other, leader)):
            sender.send_bytes(message)
            with pytest.raises(NotAuthentic):
                receiver.hear()
