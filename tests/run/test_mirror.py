"""The mirror's protocol, on made-up work folders and a store on the disk, with faults put in."""

import itertools
import json
import logging
import random
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from mtgrpo_jax import Trainer, UserError
from mtgrpo_jax.cli import main
from mtgrpo_jax.run import pruning
from mtgrpo_jax.run.mirror import background, layout, writer
from mtgrpo_jax.run.mirror.background import Mirror
from mtgrpo_jax.run.mirror.fetching import NEWEST, fetch_for_reading
from mtgrpo_jax.run.mirror.records import LocalState
from mtgrpo_jax.run.mirror.store import Store, StoreError
from mtgrpo_jax.run.mirror.uploading import Overtaken, Uploader
from mtgrpo_jax.run.mirror.writer import TakenOver, Writer
from mtgrpo_jax.system.files import replace_folder, write_text
from mtgrpo_jax.system.signals import Interrupted


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(writer, "BEAT_SECONDS", 0.003)
    monkeypatch.setattr(background, "_POLL", 0.01)


@pytest.fixture(autouse=True)
def notices_reach_caplog(monkeypatch):
    monkeypatch.setattr(logging.getLogger("mtgrpo_jax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("mtgrpo_jax"), "propagate", True)


class FakeRun:
    """Writes a work folder in the order that a run does. Each file says which step wrote it."""

    def __init__(self, workdir, bucket, keep=2):
        self.workdir, self.bucket, self.keep, self.step = workdir, bucket, keep, 0
        self.url = f"file://{bucket}"
        (workdir / "checkpoints").mkdir(parents=True, exist_ok=True)

    def take_step(self):
        self.step += 1
        self._write_folder("export_best", ["model-1.safetensors", "model-2.safetensors", "adapter/config.json"])
        write_text(self.workdir / "episodes" / f"step_{self.step:06d}.jsonl", f"{self.step}\n")
        with (self.workdir / "metrics.jsonl").open("a") as file:
            file.write(f"{self.step}\n")
        self._write_folder(f"checkpoints/{self.step}", ["manifest/metadata", "trained/d/1", "optimiser/d/1"])
        pruning.prune_checkpoints(self.workdir, self.keep)

    def _write_folder(self, folder, names):
        for name in names:
            (path := self.workdir / ".new" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{self.step}\n")
        replace_folder(self.workdir / ".new", self.workdir / folder)

    def uploader(self):
        store, state = Store(self.url), LocalState.load(self.workdir)
        state.url, state.run = store.name, state.run or self.workdir.name
        claim = Writer(store, state.writer)
        claim.refuse_live_run()
        uploader = Uploader(store, self.workdir, state, claim, keep=self.keep, resumed_step=self.step)
        uploader.compare_with_store()
        return uploader

    def fetched(self, name="fetched"):
        Mirror(self.url, folder := self.workdir.with_name(name)).fetch()
        return folder


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path / "run", tmp_path / "bucket")


@pytest.fixture
def mirrored(run):
    for _ in range(3):
        run.take_step()
    send_all(run.uploader())
    return run


def send_all(uploader):
    uploader.send_progress()
    uploader.send_rest(with_logs=True)


def contents(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in paths.items() if not name.startswith((".", "mirror.json"))}


def resumable_step(folder):
    """The newest checkpoint, having checked that all that it needs is there, and that no folder is mixed."""
    files = contents(folder)
    step = layout.checkpoint_numbers(files)[0]
    lines = list(map(int, files["metrics.jsonl"].split()))
    assert lines == list(range(1, len(lines) + 1)) and len(lines) >= step
    assert all(f"episodes/step_{line:06d}.jsonl" in files for line in lines)
    for part in filter(layout.is_folder, set(map(layout.part_of, files))):
        versions = [int(text) for name, text in files.items() if name.startswith(f"{part}/")]
        assert len(versions) == 3 and len(set(versions)) == 1
    assert int(files["export_best/model-1.safetensors"]) >= lines[-1]
    return step


def before_each_change(monkeypatch, hook):
    """Calls `hook(method, key)` before each request that changes the store, one request at a time."""
    lock = threading.RLock()
    for method in ("write", "upload", "remove"):

        def hooked(store, key, *arguments, method=method, real=getattr(Store, method)):  # noqa: B008
            with lock:
                hook(method, key)
                return real(store, key, *arguments)

        monkeypatch.setattr(Store, method, hooked)


@pytest.mark.parametrize("seed", range(3))
def test_the_mirror_can_be_resumed_before_every_request_while_the_run_goes_on_and_requests_fail(
    mirrored, monkeypatch, seed, caplog
):
    rng, copies, steps = random.Random(seed), itertools.count(), []
    uploader = mirrored.uploader()

    def hook(method, key):
        if "probe" in key or mirrored.step >= 8:
            return
        with mock.patch.object(Writer, "refuse_live_run"):
            steps.append(resumable_step(mirrored.fetched(f"copy{next(copies)}")))
        if rng.random() < 0.1:
            mirrored.take_step()
        if rng.random() < 0.05:
            raise StoreError("store", "down")

    before_each_change(monkeypatch, hook)
    while mirrored.step < 8:
        mirrored.take_step()
        try:
            uploader.compare_with_store()
            send_all(uploader)
        except (StoreError, Overtaken):
            continue
    pruning.prune_checkpoints(mirrored.workdir, 2)
    uploader.compare_with_store()
    send_all(uploader)
    assert steps == sorted(steps) and len(steps) > 10 and "Left out" not in caplog.text
    assert contents(mirrored.bucket) == contents(mirrored.workdir)
    assert not any(path.is_file() for path in mirrored.bucket.glob(".mirror/spare/**/*"))


def test_a_pass_sends_only_what_has_changed_and_lists_nothing(mirrored, monkeypatch):
    uploader, changes = mirrored.uploader(), []
    before_each_change(monkeypatch, lambda *change: changes.append(change))
    monkeypatch.setattr(Store, "sizes", None)
    write_text(mirrored.workdir / "episodes" / "step_000001.jsonl", "1\n")
    send_all(uploader)
    assert changes == []
    write_text(mirrored.workdir / "episodes" / "step_000004.jsonl", "4\n")
    send_all(uploader)
    assert changes == [("upload", "episodes/step_000004.jsonl"), ("write", "mirror.json")]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_checkpoint_outlasts_pruning_while_it_uploads_unless_the_disk_is_short(run, monkeypatch, has_room, caplog):
    def hook(method, key):
        while key.startswith("checkpoints/1/") and run.step < 5:
            run.take_step()

    run.take_step()
    uploader = run.uploader()
    before_each_change(monkeypatch, hook)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(total=2**40, free=2**30 * has_room))
    if has_room:
        uploader.send_progress()
    else:
        with pytest.raises(Overtaken):
            uploader.send_progress()
    assert uploader.index.checkpoints == [1] * has_room and (run.workdir / "checkpoints" / "1").exists() == has_room
    assert ("no room to keep checkpoints/1" in caplog.text) != has_room


def test_only_a_runs_files_are_sent_and_others_in_the_store_are_left_alone(mirrored):
    users = (".env", "servers.json", "servers/credentials.json")
    for name in (*users, "vllm/v3/model.safetensors", "episodes/.step_000004.jsonl.partial"):
        (path := mirrored.workdir / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("private")
    write_text(mirrored.workdir / "servers" / "search.log.1", "a log")
    (mirrored.bucket / "export_best" / "model.gguf").write_text("theirs")
    write_text(mirrored.bucket / "checkpoints" / "9" / "cut_off", "left over")
    (mirrored.workdir / "episodes" / "step_000001.jsonl").unlink()  # to free the disk
    send_all(mirrored.uploader())
    stored = contents(mirrored.bucket)
    assert not {"private", "left over"} & set(stored.values()) and not (mirrored.bucket / ".env").exists()
    assert {"export_best/model.gguf", "episodes/step_000001.jsonl", "servers/search.log.1"} <= stored.keys()


def test_a_store_that_has_lost_objects_gets_them_again(mirrored):
    uploader = mirrored.uploader()
    shutil.rmtree(mirrored.bucket)
    uploader.compare_with_store()
    send_all(uploader)
    assert contents(mirrored.bucket) == contents(mirrored.workdir)


def test_a_damaged_checkpoint_is_left_out_and_the_one_before_is_used(mirrored, caplog):
    (mirrored.bucket / "checkpoints/3/trained/d/1").write_text("9\n")
    assert resumable_step(mirrored.fetched()) == 2 and "damaged in the mirror: checkpoints/3" in caplog.text
    (mirrored.bucket / "checkpoints/2/trained/d/1").unlink()
    with pytest.raises(UserError, match="is damaged: files of checkpoints/2, checkpoints/3"):
        mirrored.fetched("again")


def test_a_folder_that_is_behind_is_updated_and_one_that_is_ahead_is_kept(mirrored):
    behind = mirrored.fetched()
    mirrored.take_step()
    assert resumable_step(mirrored.fetched("run")) == 4
    send_all(mirrored.uploader())
    assert mirrored.fetched() == behind and contents(behind) == contents(mirrored.workdir)


@pytest.fixture
def behind(mirrored):
    """A folder with checkpoints 2 and 3, of a run whose mirror has gone on to 4 and 5."""
    folder = mirrored.fetched()
    mirrored.take_step()
    mirrored.take_step()
    send_all(mirrored.uploader())
    return folder


@pytest.mark.parametrize(
    ("wanted", "left"),
    [(["episodes"], [3, 2]), (["checkpoints/2"], [3, 2]), (["checkpoints/2", NEWEST], [5, 2]), ([NEWEST], [5])],
)
def test_a_reader_removes_a_checkpoint_only_for_a_newer_one_and_never_one_that_it_wants(mirrored, behind, wanted, left):
    fetch_for_reading(mirrored.url, behind, wanted)
    assert layout.checkpoint_numbers(contents(behind)) == left


def test_a_damaged_mirror_costs_a_folder_none_of_its_checkpoints(mirrored, behind):
    shutil.rmtree(mirrored.bucket / "checkpoints")
    with pytest.raises(UserError, match="is damaged"):
        mirrored.fetched()
    assert layout.checkpoint_numbers(contents(behind)) == [3, 2]


def test_a_fetched_export_is_not_mixed_with_the_weights_of_an_earlier_one(mirrored, behind):
    (mirrored.workdir / "export" / "adapter").mkdir(parents=True)
    write_text(mirrored.workdir / "export" / "adapter" / "adapter_model.safetensors", "final")
    send_all(mirrored.uploader())
    for name in ("model.safetensors", "config.json", "model.gguf"):  # as after `mtgrpo export --merge` in mid-run
        write_text(behind / "export" / name, "earlier")
    fetch_for_reading(mirrored.url, behind, ["export"])
    assert contents(behind / "export") == {"adapter/adapter_model.safetensors": "final", "model.gguf": "earlier"}
    write_text(behind / "export" / "model.safetensors", "merged here from the final adapter")
    fetch_for_reading(mirrored.url, behind, ["export"])
    assert (behind / "export" / "model.safetensors").exists()


def test_a_download_that_breaks_off_leaves_no_export_of_two_versions(mirrored, behind, monkeypatch):
    download, first_has_arrived = Store.download, threading.Event()

    def breaking(store, key, target):
        if key.endswith("model-2.safetensors"):
            first_has_arrived.wait(10)
            raise StoreError("store", "down")
        download(store, key, target)
        if key.endswith("model-1.safetensors"):
            first_has_arrived.set()

    monkeypatch.setattr(Store, "download", breaking)
    with pytest.raises(StoreError):
        fetch_for_reading(mirrored.url, behind, ["export_best"])
    assert set(contents(behind / "export_best").values()) == {"5\n"}


def test_a_reader_follows_a_run_that_replaces_files_during_the_download(mirrored, monkeypatch, tmp_path):
    uploader, download, once = mirrored.uploader(), Store.download, threading.Lock()

    def overtaken(store, key, target):
        with once:
            while mirrored.step < 6:
                mirrored.take_step()
                send_all(uploader)
        download(store, key, target)

    monkeypatch.setattr(Store, "download", overtaken)
    fetch_for_reading(mirrored.url, tmp_path / "reader", [NEWEST])
    assert contents(tmp_path / "reader").keys() == {
        *("metrics.jsonl", "checkpoints/6/manifest/metadata", "checkpoints/6/trained/d/1")
    }
    assert [path.name for path in (tmp_path / "reader" / "checkpoints").iterdir()] == ["6"]
    assert contents(mirrored.fetched("reader")) == contents(mirrored.workdir)


def test_hosts_that_share_a_folder_fetch_each_file_once(mirrored, monkeypatch):
    keys, download = [], Store.download
    monkeypatch.setattr(Store, "download", lambda store, key, target: keys.append(key) or download(store, key, target))
    hosts = [threading.Thread(target=mirrored.fetched) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for host in hosts:
            act(host)
    assert sorted(keys) == sorted(contents(mirrored.workdir))


def test_a_run_that_was_taken_for_dead_stops_and_writes_nothing_more(mirrored):
    paused = mirrored.uploader()
    FakeRun(mirrored.fetched(), mirrored.bucket).uploader()
    before = contents(mirrored.bucket)
    mirrored.take_step()
    with pytest.raises(TakenOver, match="now writes to the mirror"):
        send_all(paused)
    assert contents(mirrored.bucket) == before


def test_another_run_or_other_files_are_refused(mirrored, tmp_path):
    other = FakeRun(tmp_path / "other", mirrored.bucket)
    other.take_step()
    with pytest.raises(UserError, match="holds another run than"):
        other.fetched("other")
    write_text(tmp_path / "project" / "config.json", "{}")
    with pytest.raises(UserError, match="is not the work folder of a run"):
        mirrored.fetched("project")
    write_text(tmp_path / "files" / "config.json", "{}")
    with pytest.raises(UserError, match=r"holds other files, such as config\.json"):
        Mirror(str(tmp_path / "files"), tmp_path / "new").fetch()
    with pytest.raises(UserError, match="must lie outside each other"):
        Mirror(str(tmp_path / "new" / "copy"), tmp_path / "new")


@pytest.mark.parametrize("name", ["../x", "/x", "export/../../x", "export//x", "export/a\\b", "rewards.py", ".lock"])
def test_an_index_cannot_name_a_file_outside_a_runs_own(mirrored, name):
    index = json.loads((mirrored.bucket / "mirror.json").read_text())
    index["files"][name] = index["files"]["metrics.jsonl"]
    (mirrored.bucket / "mirror.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="is not a file of a run"):
        mirrored.fetched()
    assert not mirrored.workdir.with_name("fetched").exists()


@pytest.mark.parametrize(("text", "said"), [("", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "Upgrade")])
def test_an_index_that_cannot_be_read_is_named(mirrored, text, said):
    (mirrored.bucket / "mirror.json").write_text(text)
    with pytest.raises(UserError, match=rf"mirror\.json .*{said}"):
        mirrored.fetched()


def test_in_an_outage_only_the_folder_that_wrote_last_starts_and_a_signal_does_not_wait_it_out(
    mirrored, monkeypatch, caplog
):
    monkeypatch.setenv("FSSPEC_FILE_PASSWORD", "hunter22")
    monkeypatch.setattr(background, "_PATIENCE", 0.05)
    down = ConnectionError("hunter22 got no answer from http://me:pw@127.0.0.1/a?Signature=abc")
    monkeypatch.setattr("fsspec.url_to_fs", mock.Mock(side_effect=down))
    with pytest.raises(StoreError, match="cannot be used"):
        mirrored.fetched()
    mirror = Mirror(mirrored.url, mirrored.workdir)
    mirror.fetch()
    signalled = mock.Mock(side_effect=Interrupted(15))
    with pytest.raises(Interrupted), mirror.uploading(keep=2, resumed_step=3, check_signals=signalled):
        mirrored.take_step()
    mirror.close()
    assert "Going on from the work folder" in caplog.text and "is behind the work folder" in caplog.text
    assert "[secret] got no answer from http://[secret]@127.0.0.1/a)" in caplog.text and "hunter22" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("train --config smoke --mirror bucket/run", "must be a URL"),
        ("train --config smoke --mirror=", "must be a URL"),
        ("train --config smoke --mirror nowhere://bucket/run", "no store named nowhere://"),
        ("train --config smoke --mirror memory://me:hunter22@bucket/run", "takes no password"),
        ("report run --mirror memory://bucket/run?token=hunter22", "takes no password"),
        ("report run --mirror memory://bucket/none", "holds no run"),
        ("train --config smoke --workdir s3://bucket/run", "give the URL as --mirror"),
        ("report s3://bucket/run", "give the URL as --mirror"),
        ("serve s3://bucket/run", "give the URL as --mirror"),
    ],
)
def test_a_bad_url_is_refused_at_once(arguments, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    printed = capsys.readouterr().err
    assert said in printed and "hunter22" not in printed and not any(Path().iterdir())


def test_a_trainer_names_mirror_for_a_url_as_its_work_folder():
    with pytest.raises(UserError, match="give the URL as mirror="):
        Trainer("random:qwen3", ["Hi"], workdir="s3://bucket/run")
