"""How hosts join, and how they all stop when one of them cannot go on."""

import contextlib
import re
import signal
import socket
import sys
from multiprocessing.connection import Client
from pathlib import Path

import pytest
from launching import Started, free_port
from running import command

from mtgrpo_jax import UserError
from mtgrpo_jax.distributed.coordination import gather, on_each_host
from mtgrpo_jax.distributed.hosts import host_rank

HOST = Path(__file__).with_name("scripted_host.py")


class Group(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()

    def run(self, command, number, count=2, **variables):
        place = {"COORDINATOR": f"127.0.0.1:{self.port}", "NUM_PROCESSES": str(count), "PROCESS_ID": str(number)}
        variables |= {f"MTGRPO_{name}": value for name, value in place.items()}
        return self.enter_context(Started(command, self.folder, **variables))

    def one(self, number, fault="none", faulty="all", workdir="run", **variables):
        return self.run([sys.executable, HOST, workdir, fault, faulty], number, **variables)

    def all(self, *script, count=2, **variables):
        return [self.one(number, *script, count=count, **variables) for number in range(count)]


@pytest.fixture
def group(tmp_path):
    with Group(tmp_path) as group:
        yield group


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def outputs(hosts, status):
    return [host.finish(status, seconds=60) for host in hosts]


def assert_only_the_last_rounds_are_stored(output, hosts):
    keys, size = map(int, re.search(r"stored: (\d+) keys, (\d+) bytes", output).groups())
    assert 0 < keys <= 2 * hosts and size < 128 * keys


def test_all_hosts_get_each_command_and_leave_no_key_behind(group):
    printed = outputs(group.all(count=3), 0)
    assert all(output.count("step on t1") == 1 for output in printed)
    assert all("gathered [{'host': 0}, {'host': 1}, {'host': 2}]" in output for output in printed)
    assert not list((group.folder / "run").iterdir())
    assert (group.folder / "run").stat().st_mode & 0o777 == 0o700
    assert_only_the_last_rounds_are_stored(printed[0], hosts=3)


@pytest.mark.slow
def test_a_command_carries_100_mib_in_thousands_of_arrays(group):
    printed = outputs(group.all(SAMPLES="6400"), 0)
    assert all("got 100 MiB" in output for output in printed)
    assert_only_the_last_rounds_are_stored(printed[0], hosts=2)


def test_one_host_has_nothing_to_agree_on():
    result = object()
    assert on_each_host(lambda: result) is result
    assert gather(("a", 1)) == [["a", 1]]  # JSON, as between hosts


@pytest.mark.parametrize(
    ("fault", "faulty"),
    [
        ("check", 0),
        ("check", 1),
        ("build", "all"),
        slow("step", 1),
        slow("middle", 0),
        slow("build", 1),
        slow("way", 0),
    ],
)
def test_an_error_on_any_host_ends_all_with_its_cause(group, fault, faulty):
    leader, follower = outputs(group.all(fault, faulty), 1)
    assert f"The {fault} is broken." in leader and "saved" not in leader
    assert (
        f"Error: Host {faulty if faulty != 'all' else 0} ({socket.gethostname()}): The {fault} is broken." in follower
    )


def test_hosts_that_all_fail_a_command_still_save_together(group):
    assert all("saved" in output and "The step is broken." in output for output in outputs(group.all("step"), 1))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kind"), [("sidecar", "HostStopped"), ("reader", "HostError")])
def test_a_failure_inside_on_each_host_is_raised_on_all_and_they_save(group, fault, kind):
    leader, follower = group.all(fault, 1)
    output = leader.finish(1)
    assert f"caught {kind}\nsaved\nError: Host 1 ({socket.gethostname()})" in output
    assert f"The {fault} is broken." in output
    assert "saved" in follower.finish(1, traceback=fault == "reader")


@pytest.mark.slow
def test_all_hosts_survive_damage_that_one_finds_long_before_the_others_have_read(group):
    leader, follower = outputs(group.all("checkpoint", 1), 0)
    assert f"fell back after HostError: Host 1 ({socket.gethostname()}): The checkpoint is broken." in leader
    assert "fell back after UserError: The checkpoint is broken." in follower and "step on t1" in follower


@pytest.mark.slow
def test_a_bug_shows_its_traceback_on_its_own_host_only(group):
    leader, follower = group.all("bug", 1)
    assert "failed with ZeroDivisionError" in leader.finish(1)
    assert "1 / 0" in follower.finish(1, traceback=True)


@pytest.mark.parametrize(("number", "signalled"), [(signal.SIGTERM, [1]), slow(signal.SIGINT, [0, 1])])
def test_a_signal_makes_all_hosts_drop_the_step_and_save(group, number, signalled):
    hosts = group.all("endless")
    hosts[1].until("step on")
    for host in signalled:
        hosts[host].process.send_signal(number)
    assert all("saved" in output and f"Stopped by {number.name}" in output for output in outputs(hosts, 128 + number))


@pytest.mark.slow
def test_a_signal_reaches_the_leader_from_a_host_that_waits_for_a_command(group):
    hosts = group.all("idle")
    hosts[0].until("sampling")
    hosts[1].process.terminate()
    assert all("Error: Stopped by SIGTERM" in output for output in outputs(hosts, 143))


@pytest.mark.slow
def test_a_host_that_waits_for_a_command_names_the_leader_that_dies(group):
    leader, follower = group.all("idle")
    leader.until("sampling")
    leader.process.kill()
    assert f"Error: Host 0 ({socket.gethostname()}) has died" in follower.finish(1, seconds=30)


def test_a_signal_before_training_ends_all_hosts_at_once(group):
    hosts = group.all("slow start")
    hosts[0].until("checking")
    hosts[1].until("has joined")
    hosts[1].process.terminate()
    assert all("Stopped by SIGTERM" in output for output in outputs(hosts, 143))


@pytest.mark.parametrize("victim", [0, slow(2)])
def test_the_others_name_a_host_that_dies(group, victim):
    hosts = group.all("endless", count=3)
    hosts[2].until("step on")
    hosts.pop(victim).process.kill()
    assert all(f"Host {victim} ({socket.gethostname()}) has died" in output for output in outputs(hosts, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_host_inside_a_collective_names_the_one_that_is_lost(group, victim, number):
    hosts = group.all("stall", victim, MTGRPO_HOST_TIMEOUT="8")
    for host in hosts:
        host.until("step on")
    hosts.pop(victim).process.send_signal(number)
    why = "has died" if number == signal.SIGKILL else "has been silent for 8 seconds"
    assert f"Error: Host {victim} ({socket.gethostname()}) {why}" in hosts[0].finish(1, seconds=30)


@pytest.mark.slow
def test_a_download_and_a_rollout_may_outlast_the_limit_on_silence_and_the_services_timeouts(group):
    assert "step on t1" in outputs(group.all("long waits", 1, MTGRPO_HOST_TIMEOUT="5"), 0)[1]


@pytest.mark.slow
def test_a_host_that_never_joins_is_named(group):
    hosts = [group.one(number, count=3, MTGRPO_HOST_TIMEOUT="5") for number in (0, 2)]
    assert all("Host 1 did not join within 5 seconds" in output for output in outputs(hosts, 1))
    assert "Host 0 has not answered at 127.0.0.1" in group.one(1, MTGRPO_HOST_TIMEOUT="3").finish(1)


def test_hosts_with_different_settings_are_refused(group):
    hosts = [group.one(0), group.one(1, SEED="1")]
    assert all("differs from host 0 in seed" in output for output in outputs(hosts, 1))


def test_two_hosts_with_one_number_are_refused(group):
    hosts = [group.one(number, count=3) for number in (0, 1, 1)]
    assert all("Two hosts have MTGRPO_PROCESS_ID=1" in output for output in outputs(hosts, 1))


def test_only_a_process_that_can_read_the_work_folder_joins(group):
    leader = group.one(0)
    assert "on a disk that they share" in group.one(1, workdir="elsewhere").finish(1)
    (key,) = (group.folder / "run").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600
    with Client(("127.0.0.1", group.port)) as stranger:
        stranger.recv_bytes(), stranger.recv_bytes()  # the greeting and the challenge
        stranger.send_bytes(b'[1, "Stranger", {}]')
        assert b"FAILURE" in stranger.recv_bytes()
    assert "step on t1" in outputs([leader, group.one(1)], 0)[1]


def test_the_leaders_checks_of_a_real_run_end_the_follower_too(group):
    settings = {"train.steps": 0, "eval.enabled": "false", "sft.data": "missing.jsonl"}
    hosts = [group.run(command("run", settings), number) for number in range(2)]
    assert all("missing.jsonl" in output for output in outputs(hosts, 1))


def test_several_hosts_refuse_the_embedded_sampler(group):
    assert "Several hosts need rollout.engine=vllm" in group.run(command("run"), 1).finish(1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PROCESS_ID", "", "Not set: MTGRPO_PROCESS_ID"),
        ("PROCESS_ID", "2", "counts from 0"),
        ("NUM_PROCESSES", "two", "MTGRPO_NUM_PROCESSES must be a whole number"),
        ("COORDINATOR", "localhost", "must be host:port"),
        ("COORDINATOR", "localhost:99999", "must be host:port"),
        ("HOST_TIMEOUT", "0", "at least 3"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value, message):
    for key, text in {"COORDINATOR": "[::1]:29400", "NUM_PROCESSES": "2", "PROCESS_ID": "1"}.items():
        monkeypatch.setenv(f"MTGRPO_{key}", text)
    assert host_rank().coordinator == "[::1]:29400" and host_rank().timeout < 120
    monkeypatch.setenv(f"MTGRPO_{name}", value)
    with pytest.raises(UserError, match=message):
        host_rank()
