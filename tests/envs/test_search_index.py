"""Indexing a corpus: the files that it may come in, the scores, and the memory that it takes."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from running import environment

from mtgrpo_jax import UserError
from mtgrpo_jax.system.user_code import bundled, load_file

COMMAND = bundled("envs") / "search" / "search_command.py"
search_command = load_file(COMMAND)
search_index = load_file(COMMAND.with_name("search_index.py"))

ROWS = [{"title": "Café", "text": 'It sells "tea", hot.'}, {"title": "Kiln", "text": "It fires\npots."}]
PASSAGES = ['Café: It sells "tea", hot.', "Kiln: It fires pots."]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SQUAD = {"data": [{"title": row["title"], "paragraphs": [{"context": row["text"], "qas": []}]} for row in ROWS]}


def index(out, *arguments):
    parser = argparse.ArgumentParser()
    search_command.add_arguments(parser)
    search_command.run(parser.parse_args(["--out", str(out), *map(str, arguments)]))
    return (out / "passages.txt").read_text(encoding="utf-8").splitlines()


def made_up(count, words, vocabulary, seed=0):
    """Texts by Zipf's law, less its 33 commonest words, which stand for the stop words."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        ranks = 33 * (vocabulary / 33) ** rng.random(rng.integers(*words, endpoint=True))
        yield "w" + " w".join(map(hex, ranks.astype(int).tolist())).replace("0x", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n") + '{"text": null}\n{"text": " "}'),
        ("a.jsonl.gz", LINES),
        ("list.json", json.dumps(ROWS, indent=2)),
        ("squad.json", json.dumps(SQUAD)),
        ("xquad.json", json.dumps(SQUAD, indent=2)),
        ("flashrag.jsonl", "\n".join(json.dumps({"id": 1, "contents": text}) for text in PASSAGES)),
        ("dpr.tsv.gz", 'id\ttext\ttitle\n1\t"It sells ""tea"", hot."\tCafé\n2\tIt fires pots.\tKiln\n'),
        ("excel.csv", '\ufeffTitle; Text\r\nCafé;"It sells ""tea"", hot."\r\n;\r\nKiln;"It fires\npots."\r\n'),
        ("notes.txt", 'Café: It sells "tea", hot.\r\n\r\n\r\nKiln: It fires\r\npots.'),
        ("a.parquet", ""),
    ],
    ids=lambda value: value[:14],
)
def test_each_kind_of_file_gives_the_same_passages(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert index(tmp_path / "index", tmp_path / name) == PASSAGES
    assert search_index.Index(tmp_path / "index").search("CAFÉ?", 3) == PASSAGES[:1]


def test_a_folder_is_read_in_order_and_long_texts_are_cut_evenly(tmp_path):
    (tmp_path / "corpus" / ".cache").mkdir(parents=True)
    (tmp_path / "corpus" / ".cache" / "old.txt").write_text("hidden")
    (tmp_path / "corpus" / "b.txt").write_text("last")
    (tmp_path / "corpus" / "a.jsonl").write_text('{"title": "T", "body": "1 2 3 4 5 6 7"}')
    found = index(tmp_path / "index", tmp_path / "corpus", "--words", 6, "--column", "Body")
    assert found == ["T: 1 2 3", "T: 4 5 6 7", "last"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode() + b'{"text": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"body": "x"}', "line 1: no column is named text .* --column one of: body"),
        ("a.jsonl", b'{"text": ["x"]}', "line 1: column text must hold text"),
        ("a.jsonl", b"7", "line 1: a row must be text"),
        ("a.json", b"[" * 100_000, "a.json cannot be read"),
        ("a.csv", b"title,text\nA,b\nC,d,e\n", "line 3: it has 3 cells"),
        ("a.txt", "Café".encode("cp1252"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"words " * 100)[:-10], "a.txt.gz cannot be read"),
        ("a.parquet", b"no", "a.parquet cannot be read"),
        ("a.txt", b"?! the", "no word to search for"),
        ("a.csv", b"", "no word to search for"),
        ("a.pdf", b"x", "is not a corpus"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_corpus_gets_a_message_and_leaves_nothing_behind(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        index(tmp_path / "index", tmp_path / name)
    assert os.listdir(tmp_path) == [name]


def test_a_folder_with_files_is_never_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    with pytest.raises(UserError, match="already exists"):
        index(tmp_path, tmp_path / "a.jsonl")
    assert (tmp_path / "a.jsonl").read_text() == LINES


@pytest.mark.parametrize("name", ["scores.npy", "passages.txt", "index.json"])
def test_an_index_that_was_copied_in_part_is_refused(tmp_path, name):
    search_index.build(PASSAGES, tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 3)
    with pytest.raises(search_index.NoIndex, match="Make it anew"):
        search_index.Index(tmp_path)


def test_scores_equal_those_of_an_index_that_bm25s_builds_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(search_index, "CHUNK_PASSAGES", 70)
    texts = [*["?"] * 70, *made_up(300, (1, 60), 3000)]
    search_index.build(texts, tmp_path)
    ours, theirs = search_index.Index(tmp_path), search_index.bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    theirs.index([text.strip("?").split() for text in texts], show_progress=False)
    for query in made_up(50, (5, 12), 3000, seed=1):
        expected = theirs.get_scores(list(set(query.split())))
        np.testing.assert_allclose(ours.scores(query), expected, rtol=1e-5)
        found = [expected[texts.index(text)] for text in ours.search(query, 3)]
        np.testing.assert_allclose(found, np.sort(expected[expected > 0])[::-1][:3], rtol=1e-5)
    assert ours.search("", 3) == ours.search("the unheard", 3) == []


def test_four_times_the_corpus_takes_no_more_memory_to_index_or_open(tmp_path, monkeypatch):
    monkeypatch.setattr(search_index, "CHUNK_PASSAGES", 500)
    peaks = []
    for count in (1000, 4000):
        tracemalloc.start()
        search_index.build(made_up(count, (40, 40), 200), tmp_path / str(count))
        opened = search_index.Index(tmp_path / str(count))
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert opened.search("w21", 1) and held < (tmp_path / str(count) / "scores.npy").stat().st_size
        peaks.append(peak)
    assert peaks[1] < 1.2 * peaks[0]


# A small process starts the command, because ru_maxrss starts at the parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


@pytest.mark.soak
def test_a_million_passages(tmp_path):
    peaks = []
    for count in (100_000, 1_000_000):
        corpus, out = tmp_path / f"{count}.tsv", tmp_path / str(count)
        with corpus.open("w") as file:
            file.write("id\ttext\n")
            file.writelines(f"{n}\t{text}\n" for n, text in enumerate(made_up(count, (65, 65), 5_000_000)))
        command = [sys.executable, "-c", MEASURE, sys.executable, COMMAND, corpus, "--out", out]
        cpu_seconds, peak = map(float, subprocess.check_output(command, env=environment()).split()[-2:])
        peaks.append(peak)

        def private():
            return (memory := psutil.Process().memory_info()).rss - memory.shared

        queries, before, start = list(made_up(200, (8, 8), 5_000_000, seed=1)), private(), time.process_time()
        opened = search_index.Index(out)
        assert all(len(opened.search(query, 3)) == 3 for query in queries)
        seconds, grown = time.process_time() - start, private() - before
        print(
            f"{count:,} passages, {len(np.load(out / 'words.npy', mmap_mode='r')):,} words: "
            f"{cpu_seconds:.0f} CPU s, peak {peaks[-1]:.0f} MiB, "
            f"{sum(file.stat().st_size for file in out.iterdir()) / 2**20:.0f} MiB on disk; "
            f"a search {1000 * seconds / len(queries):.1f} ms, {grown / 2**20:.0f} MiB more private memory"
        )
        assert grown < 32 * 2**20
    assert peaks[1] < peaks[0] + 64
