"""An episode's folder: what fills it, who sees it, when it goes, and what the user's code finds in it."""

import asyncio
import contextlib
import sys
import time

import pytest
from agent_bench import call_text
from episode_bench import Script
from folder_bench import folder_run, sh, shell_server
from servers.launch import running, survivors

from mtgrpo_jax import Environment, Episode, UserError
from mtgrpo_jax.rollout import held_episodes
from mtgrpo_jax.rollout.collector import Collector, Cursor, evaluate

SHELL = {"shell": shell_server()}


def bash(line: str, episode: Episode) -> str:
    """Runs a shell line."""
    return episode.run(line).output.strip()


def results(episode):
    assert not (episode.fault or episode.error)
    return [call.result for call in episode.calls]


def test_servers_tools_hooks_and_rewards_share_one_folder_that_goes_after_the_rewards(tmp_path):
    seen = []

    class Watching(Environment):
        @contextlib.asynccontextmanager
        async def open_episode(self, episode):
            (episode.folder / "opened").write_text("0")
            yield
            seen.append(("closed", episode.reward))

    def reward(episode):
        seen.append(sorted(path.name for path in episode.folder.iterdir()))
        return 1.0

    rows = [{"files": {"src/a.txt": "tea", "run.sh": "#!/bin/sh\necho ran", "another task's": None}}]
    servers = SHELL | {"second": shell_server("sh2")}
    with folder_run(tmp_path, rows, servers=servers, reward=reward, tools=[bash], environment=Watching) as run:
        assert list(run.pool.schemas[-1]["function"]["parameters"]["properties"]) == ["line"]
        turns = sh("cat src/a.txt; ./run.sh; echo 1 > one"), sh("cat one; echo 2 > two", "sh2"), sh("cat two", "bash")
        episode = run.play(*turns)
        assert results(episode) == ["tearan", "1", "2"]
        assert seen == [["one", "opened", "run.sh", "src", "two"], ("closed", 1.0)]
        assert not any(episode.folder.parent.iterdir()) and not survivors(tmp_path)
        with pytest.raises(UserError, match="too late"):
            episode.run("true")
    assert not episode.folder.parent.exists()


def test_a_folder_beside_the_task_file_is_copied_before_the_servers_start(tmp_path):
    (tmp_path / "repo/lib").mkdir(parents=True)
    (tmp_path / "repo/lib/a.txt").write_text("tea")
    (tmp_path / "repo/lib/a.txt").chmod(0o444)
    (tmp_path / "repo/link").symlink_to("lib/a.txt")
    with folder_run(tmp_path, [{"files": "repo"}], servers=SHELL) as run:
        assert results(run.play(sh("echo $AT_START; echo cup >> link; cat lib/a.txt"))) == ["lib link\nteacup"]
    assert (tmp_path / "repo/lib/a.txt").read_text() == "tea"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"../a": ""}, "leads outside"),
        ({"a/../../b": ""}, "leads outside"),
        ({"/tmp/a": ""}, "leads outside"),
        ({"": ""}, "not a path"),
        ({"a\0": ""}, "not a path"),
        ({"a": "", "a/b": ""}, "both a file and a folder"),
        ({"a": 3}, "is int, not text"),
        (["a.py"], "there is a list"),
        ({"a": "x" * (2**20 + 1)}, "episode_folder_mib=1 MiB"),
        ("missing", "is not a folder"),
        (".", "The model must not read that"),
        ("linked", "would lead outside"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_stop_the_run_at_its_start(tmp_path, files, words):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/out").symlink_to("../tasks.jsonl")
    rows = [{}, {"id": "t7", "files": files}]
    with (
        pytest.raises(UserError, match=f"Task t7: .*{words}"),
        folder_run(tmp_path, rows, {"env.episode_folder_mib": 1}),
    ):
        pass


def test_the_users_code_meets_no_link_that_leads_outside_and_nothing_that_blocks(tmp_path):
    (secret := tmp_path / "secret").write_text("pelican")
    found = []

    def look(episode):
        paths = sorted(path for path in episode.folder.rglob("*") if not path.is_dir())
        found.append({path.name: path.read_text() for path in paths})
        return 1.0

    class Looking(Environment):
        async def finish(self, episode, tools):
            await asyncio.sleep(0.1)  # in which the model's loop would make its link again, if it were not paused
            look(episode)
            assert (await tools.call("sh", {"line": "readlink out; test -p pipe"})).text == str(secret)
            look(episode)

    traps = f"""ln -s {secret} out; ln -s out chained; ln -s {tmp_path} up; ln -s . round; ln -s nowhere dangling
        mkfifo pipe; mkdir locked; printf tea > locked/own; ln -s locked/own inside; chmod 0 locked/own locked
        (while true; do ln -sf {secret} again; sleep 0.02; done) >/dev/null 2>&1 &"""
    with folder_run(tmp_path, servers=SHELL, reward=look, environment=Looking) as run:
        episode = run.play(sh(traps))
    assert results(episode) == [""]
    assert found == [{"inside": "tea", "own": "tea"}] * 3
    assert not episode.folder.exists()


def test_hidden_tests_are_there_only_for_their_command_whatever_was_in_their_way(tmp_path):
    (outside := tmp_path / "outside").mkdir()

    def test(episode: Episode) -> str:
        """Runs the tests."""
        return episode.run("cat tests/a b; ./python -c 'print(3)'", files={"tests/a": "1", "b": "2"}).output

    line = f"ln -s {outside} tests; printf mine > b; ln -s $(command -v python) python"
    with folder_run(tmp_path, tools=[bash, test]) as run:
        episode = run.play(sh(line, "bash"), call_text("test"), sh("ls; cat b; readlink tests", "bash"))
    assert results(episode) == ["", "123\n", f"b\npython\ntests\nmine{outside}"]
    assert not any(outside.iterdir())


def test_a_commands_status_input_output_and_time_are_bounded_results(tmp_path):
    async def reward(episode):
        failed = await episode.run_async(["sh", "-c", 'cat; echo "$0" >&2; exit 3', "a; b"], stdin="in ")
        assert (failed.output, failed.status, bool(failed)) == ("in a; b\n", 3, False)
        late = await episode.run_async("sleep 300 & sleep 300", timeout=0.2)
        assert (late.output, late.status) == ("[stopped after 0.2 s]", None)
        long = await episode.run_async("echo first; head -c 9000000 /dev/zero; echo last")
        assert long.output.startswith("first") and long.output.endswith("last\n") and len(long.output) < 2**20 + 99
        assert not (await episode.run_async("echo \0")).ok
        with pytest.raises(UserError, match="run_async"):
            episode.run("true")
        with pytest.raises(UserError, match="leads outside"):
            await episode.run_async("true", files={"../a": ""})
        return 1.0

    with folder_run(tmp_path, reward=reward) as run:
        assert run.play().reward == 1


def test_a_folder_that_grows_too_large_ends_its_episode_with_an_error(tmp_path):
    lines = {
        "for n in 1 2 3; do head -c 500000 /dev/zero > $n; done; sleep 300": "more than env.episode_folder_mib=1 MiB",
        "touch $(seq 300)": "more than env.episode_folder_mib=1 MiB",
        "mkdir -p $(printf 'a/%.0s' $(seq 150))": "more than 100 folders",
    }
    with folder_run(tmp_path, settings={"env.episode_folder_mib": 1}, servers=SHELL) as run:
        *episodes, sparse = run.play_all([[sh(line), "Done."] for line in [*lines, "truncate -s 1T big"]])
    for episode, words in zip(episodes, lines.values(), strict=True):
        assert words in episode.error and episode.reward == 0
    assert sparse.reward == 1 and not sparse.calls[0].ok


@pytest.mark.parametrize("room", [9, 1])
def test_group_rewards_have_the_folders_and_open_episode_unless_that_lacks_room(tmp_path, monkeypatch, room):
    monkeypatch.setattr(held_episodes, "STUCK_AFTER", 0.05)
    places, opened, seen = asyncio.Semaphore(room), set(), []

    class Limited(Environment):
        @contextlib.asynccontextmanager
        async def open_episode(self, episode):
            async with places:
                opened.add(episode.folder)
                yield
                opened.remove(episode.folder)

    def together(episodes):
        seen.append([each.folder in opened for each in episodes])
        return [len((each.folder / "a").read_text()) for each in episodes]

    settings = {"env.group_rewards": ("together",), "env.sandbox": False}
    parts = {"environment": Limited, "rewards": {"together": together}}
    with folder_run(tmp_path, [{"files": {"a": "tea"}}], settings, **parts) as run:
        run.sampler.of.default_factory = lambda: Script("Done.")
        episodes = run.wait(evaluate(run.config, run.runner, [run.tasks[0]] * 2, step=1, samples=2))
        assert [episode.reward for episode in episodes] == [4] * 4
        assert seen == [[room > 1] * 2] * 2
        assert not opened and not any(episode.folder.exists() for episode in episodes)


def test_the_next_steps_servers_start_before_it_does_with_their_tasks_files(tmp_path):
    rows = [{"files": {f"file{number}": ""}} for number in range(3)]
    settings = {"train.groups_per_step": 1, "rollout.group_size": 2, "data.shuffle": False}

    def servers():
        return {process.cmdline()[-2] for process in running(tmp_path) if process.cmdline()[1:2] == ["-S"]}

    with folder_run(tmp_path, rows, settings, servers=SHELL) as run:
        run.sampler.of.default_factory = lambda: Script(sh("echo $AT_START"), "Done.")
        parts = {"fits": bool, "has_signal": bool, "prepare": run.runner.prepare}
        collector = Collector(run.config, run.runner, run.tasks, Cursor(), **parts)
        first = run.wait(collector.batch(0, steps_left=2))
        assert (first.cursor.next, first.cursor.pending) == (1, [])
        deadline = time.monotonic() + 120
        while len(ahead := servers()) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        (group,) = run.wait(collector.batch(1, steps_left=1)).groups
        assert {str(episode.folder) for episode in group} == ahead
        assert list(map(results, group)) == [["file1"]] * 2
        assert not survivors(tmp_path)


def test_a_server_that_names_the_folder_cannot_be_shared_or_escape_the_sandbox_by_a_url(tmp_path):
    with pytest.raises(UserError, match=r"Take it out of tools.shared"):
        folder_run(tmp_path, settings={"tools.shared": ("shell",)}, servers=SHELL).__enter__()
    remote = {"url": "http://127.0.0.1:1/mcp", "headers": {"Folder": "${episodeFolder}"}}
    with pytest.raises(UserError, match=r"env.sandbox=false"):
        folder_run(tmp_path, servers={"remote": remote}).__enter__()


def test_a_model_that_ends_its_server_or_keeps_it_from_starting_is_scored_for_that(tmp_path):
    needs_a_file = {"command": "sh", "args": ["-c", 'test -e "$3/needed" && exec "$0" "$@"', sys.executable]}
    needs_a_file["args"] += shell_server()["args"]
    rows, settings = [{"files": {"needed": ""}}], {"tools.retries": 0}
    with folder_run(tmp_path, rows, settings, servers={"shell": needs_a_file}, tools=[bash]) as run:
        killers = run.play_all([[sh(f"kill -9 $PPID # {number}")] for number in range(3)])
        run.pool.shared.ahead_permits = asyncio.Semaphore(0)  # so the server starts with its first call
        breaker = run.play(sh("rm needed", "bash"), sh("true"))
    assert [(episode.end_reason, episode.reward) for episode in (*killers, breaker)] == [("error", 0)] * 4


def test_the_wait_for_a_session_is_no_part_of_an_episodes_time(tmp_path, monkeypatch):
    async def free_a_session_hours_later():
        while not run.pool.shared.session_permits._waiters:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + 10 * 3600)
        await asyncio.sleep(0.01)
        run.pool.shared.session_permits.release()

    with folder_run(tmp_path, servers=SHELL) as run:
        run.pool.shared.ahead_permits = asyncio.Semaphore(0)
        run.pool.shared.session_permits = asyncio.Semaphore(0)
        run.loop.submit(free_a_session_hours_later())
        assert results(run.play(sh("echo tea"))) == ["tea"]


def test_a_tool_that_needs_a_folder_tells_the_user_and_not_the_model(tmp_path):
    with (
        folder_run(tmp_path, settings={"env.episode_folder": False}, tools=[bash]) as run,
        pytest.raises(UserError, match=r"env\.episode_folder=true"),
    ):
        run.play(sh("true", "bash"))
