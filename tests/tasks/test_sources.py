"""Patterns, folders and hub data sets. The hub is a stand-in on loopback, and the client is the real one."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from task_files import write_rows

from mtgrpo_jax import UserError
from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.tasks import open_tasks

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/test-*]}
- config_name: other
  data_dir: other
---
"""
SHARDS = ["main/train-00000-of-00002", "main/train-00001-of-00002", "main/test-00000-of-00001", "other/rows"]
COMMIT = "c0ffee" + "0" * 34


def fill(folder, names, suffix):
    for name in names:
        write_rows(folder / f"{name}.{suffix}", [{"id": name, "prompt": "Q"}])
    return folder


@pytest.fixture
def data_set(tmp_path):
    folder = fill(tmp_path / "set", SHARDS, "parquet")
    (folder / "README.md").write_text(CARD)
    return folder


def ids(source, **columns):
    return [task.id for task in open_tasks(str(source), DataConfig(**columns))]


def test_a_pattern_or_folder_joins_files_in_order(tmp_path):
    fill(tmp_path, ["b", "a", ".hidden/c"], "jsonl")
    assert ids(tmp_path / "*.jsonl") == ids(tmp_path) == ["a", "b"]
    assert ids(f"{tmp_path}[:1]") == ["a"]


def test_splits_go_by_file_names_and_held_out_tasks_never_default_to_train(tmp_path, caplog):
    fill(tmp_path, ["train", "contest_train", "dev", "data/test-1"], "csv")
    assert ids(tmp_path) == ["contest_train", "train"]
    assert "train is used" in caplog.text
    assert ids(f"{tmp_path}:validation") + ids(f"{tmp_path}:test") == ["dev", "data/test-1"]
    with pytest.raises(UserError, match=r"several splits.*train, validation, test"):
        ids(tmp_path, eval=str(tmp_path))


SHARD = "-00000-of-00001"
AS_IN_DATASETS = [  # the files of each split; those under None are in no split
    {"train": ["train/math_eval"], "test": ["test/math_eval"]},
    {"train": ["a/train/test_cases", "b/train_2/x"], "validation": ["a/dev/train_times"], None: ["old_train"]},
    {"train": ["train"], "test": ["evaluation", "test1"], "validation": ["x.val"], None: ["contest"]},
    {"train": [f"data/train{SHARD}"], "holdout": [f"data/holdout{SHARD}"], "eval": [f"data/eval{SHARD}"]},
    {name: [f"data/{name}{SHARD}"] for name in ("train", "train_extra", "test", "test_hard")},
    {"seen": [f"data/seen{SHARD}"], "unseen": [f"data/unseen{SHARD}"]},
    {"train": ["a", "latest/b"], None: ["__MACOSX/a", ".cache/a"]},
]
BEYOND_DATASETS = [
    {"train": ["rows"], "test": ["evaluation"]},
    {"train": ["rows"], "holdout": [f"holdout{SHARD}"]},
    {"train": ["rows"], "holdout": [f"data/holdout{SHARD}"]},
    {"train": ["Train"], "test": ["test/a"], "holdout": ["held_out"]},
    {"train": [f"data/train_sft{SHARD}"], "validation": [f"data/dev{SHARD}"]},
]


def laid_out(folder, layout):
    fill(folder, [name for names in layout.values() for name in names], "jsonl")
    return {split: names for split, names in layout.items() if split}


@pytest.mark.parametrize("layout", AS_IN_DATASETS + BEYOND_DATASETS)
def test_each_file_is_in_one_split(tmp_path, layout):
    splits = laid_out(tmp_path, layout)
    assert {split: ids(f"{tmp_path}:{split}") for split in splits} == splits
    if "train" in splits:
        assert ids(tmp_path) == splits["train"]


def splits_in_datasets(folder):
    import datasets

    files = datasets.load_dataset_builder(str(folder), cache_dir=str(folder / ".cache")).config.data_files
    return {str(split): sorted(str(Path(each).relative_to(folder))[:-6] for each in files[split]) for split in files}


@pytest.mark.slow
@pytest.mark.parametrize("layout", AS_IN_DATASETS)
def test_datasets_finds_the_same_splits(tmp_path, layout):
    assert laid_out(tmp_path, layout) == splits_in_datasets(tmp_path)


def with_patterns(folder):
    fill(folder, ["test", "a/test", "a/contest", "a/b/train1", "a/train2", "a/train3/x"], "jsonl")
    card = "configs:\n- config_name: default\n  data_files:\n  - {split: train, path: 'a/**/train[0-9]*'}\n"
    (folder / "README.md").write_text(f"---\n{card}  - {{split: test, path: '**/test.jsonl'}}\n---\n")
    return {"train": ["a/b/train1", "a/train2"], "test": ["a/test", "test"]}


def test_a_cards_patterns_match_whole_names(tmp_path):
    assert with_patterns(tmp_path) == {split: ids(f"{tmp_path}:{split}") for split in ("train", "test")}


@pytest.mark.slow
def test_datasets_reads_those_patterns_alike(tmp_path):
    assert with_patterns(tmp_path) == splits_in_datasets(tmp_path)


def test_the_name_of_a_subsets_folder_is_no_split(tmp_path):
    fill(tmp_path, ["human_eval/train", "human_eval/test"], "jsonl")
    (tmp_path / "README.md").write_text("---\nconfigs:\n- {config_name: a, data_dir: human_eval}\n---\n")
    assert ids(f"{tmp_path}:a:test") == ["human_eval/test"]


@pytest.mark.parametrize(
    "names", [["train", "train_eval"], ["eval/train", "eval/test"], ["train_test/a"], ["train/train", "train/test"]]
)
def test_a_file_that_could_be_in_two_splits_is_refused(tmp_path, names):
    with pytest.raises(UserError, match=r"jsonl could belong to train or test\. Name a file or a pattern"):
        ids(fill(tmp_path, names, "jsonl"))


def test_files_that_are_not_read_and_patterns_that_mix_splits_are_mentioned(tmp_path, caplog):
    fill(tmp_path, ["train", "more", "test"], "jsonl")
    assert ids(tmp_path) == ["train"] and "in no split are not read: more.jsonl" in caplog.text
    assert ids(tmp_path / "t*.jsonl") == ["test", "train"] and "joins files of the splits test, train" in caplog.text


def test_a_card_lists_subsets_and_splits(data_set):
    assert ids(f"{data_set}:main") + ids(f"{data_set}:main:test") + ids(f"{data_set}:other") == SHARDS


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("", "several subsets.*main, other"),
        (":mian:test", "no subset mian"),
        (":main:dev", "no split dev.*train, test"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(data_set, choice, message):
    with pytest.raises(UserError, match=message):
        ids(f"{data_set}{choice}")


def test_the_same_rows_in_two_formats_are_not_read_twice(tmp_path):
    with pytest.raises(UserError, match="several formats"):
        ids(fill(fill(tmp_path, ["train"], "csv"), ["train"], "jsonl"))


@pytest.mark.parametrize("source", ["data/trian.jsonl", "data/train", "date/train.jsonl", "train"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(fill(tmp_path, ["data/train"], "jsonl"))
    monkeypatch.delattr("mtgrpo_jax.tasks.sources.hub_files")
    hint = " Did you mean data/train.jsonl" if source.startswith("data/") else ""
    with pytest.raises(UserError, match=f"There is no file {source}.{hint}"):
        ids(source)


@pytest.fixture
def hub(data_set):
    files = {path.relative_to(data_set).as_posix(): path.read_bytes() for path in data_set.rglob("*.*")}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = unquote(urlsplit(self.path).path), 200, {"X-Repo-Commit": COMMIT}
            if "/acme/sums" not in path or "/revision/v9" in path:
                code = "GatedRepo" if "gated" in path else "RevisionNotFound" if "v9" in path else "RepoNotFound"
                status, headers, body = 404, {"X-Error-Code": code}, b"{}"
            elif "/resolve/" in path:
                body = files[name := path.partition(f"/resolve/{COMMIT}/")[2]]
                server.fetched.add(name)
            elif "/tree/" in path:
                tree = [{"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                        for name, data in files.items()]  # fmt: skip
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "acme/sums", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(status)
            for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


CLIENT = """
import json, sys
from mtgrpo_jax import UserError
from mtgrpo_jax.tasks import open_tasks
for source in sys.argv[1:]:
    try:
        print(json.dumps([task.id for task in open_tasks(source)]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


def test_hub_data_sets_are_fetched_as_needed_and_then_work_offline(hub, tmp_path):
    def load(*sources, **settings):
        """In a new process, because huggingface_hub reads its settings on import."""
        env = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")}
        env = {key: value for key, value in env.items() if not key.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache"), **settings}
        command = [sys.executable, "-c", CLIENT, *sources]
        done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    (first, test, by_path, missing, gated, revision), _ = load(
        "acme/sums:main[:1]",
        "acme/sums@main:main:test",
        "hf://datasets/acme/sums/main/test-*.parquet",
        "acme/missing",
        "acme/gated",
        "acme/sums@v9",
    )
    assert (first, test, by_path) == ([SHARDS[0]], [SHARDS[2]], [SHARDS[2]])
    assert hub.fetched == {"README.md", f"{SHARDS[0]}.parquet", f"{SHARDS[2]}.parquet"}
    assert "no file or hub data set acme/missing" in missing and "is gated" in gated and "no such revision" in revision

    wanted = "acme/sums:main:test", "acme/sums:main[:1]", "acme/sums:main:train", "acme/new"
    (test, first, partly_cached, uncached), _ = load(*wanted, HF_HUB_OFFLINE="1")
    assert (test, first) == ([SHARDS[2]], [SHARDS[0]])
    assert f"its cache lacks {SHARDS[1]}.parquet" in partly_cached and "the hub cannot be reached" in uncached

    next((tmp_path / "cache").rglob("README.md")).unlink()  # a pattern needs no card
    assert load("hf://datasets/acme/sums/main/test-*.parquet", HF_HUB_OFFLINE="1")[0] == [[SHARDS[2]]]
