"""Files as people and programs save them."""

import copy
import csv
import datetime
import decimal
import functools
import gzip
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from task_files import write_rows

from mtgrpo_jax import Task, UserError
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.errors import SeveralErrors
from mtgrpo_jax.monitor.episode_lines import EpisodeMasker
from mtgrpo_jax.tasks import json_rows, open_conversations, open_tasks

ROWS = [{"question": "Café, or tea?", "answer": "1,200"}, {"question": 'Say\n"no"', "answer": "007"}]
TASKS = [
    Task(f"row-{n}", [{"role": "user", "content": row["question"]}], [row["answer"]]) for n, row in enumerate(ROWS, 1)
]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in ROWS)
BODY = '"Café, or tea?","1,200"\n"Say\n""no""",007\n'
SAVED = {
    "bom.jsonl": f"\ufeff{ONE}\n\ufeff{TWO}",
    "windows.jsonl": f"{ONE}\r\n\r\n  \r\n{TWO}\r\n",
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": f"{ONE}\n{TWO}\n",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "UPPER.JSONL": f"{ONE}\n{TWO}".replace("question", "Question").replace("answer", "ANSWER"),
    "bom.csv": f"\ufeffquestion,answer\n{BODY}",
    "windows.csv": f"question,answer\n{BODY}".replace("\n", "\r\n"),
    "blank.csv": f"\nquestion,answer,,\n,,,\n\n{BODY},\n",
    "title.csv": f'Question\n"Exported 3 May, by hand",\n\n Question , Answer\n{BODY}',
    "fenced.csv": f"```csv\nquestion,answer\n{BODY}```\n",
    "semicolons.csv": 'sep=;\nquestion;answer\nCafé, or tea?;1,200\n"Say\n""no""";007\n',
    "joined.csv": 'question,answer\n"Café, or tea?", "1,200"\nquestion,answer\n"Say\n""no""",007\n',
    "joined_bom.csv": '\ufeffquestion,answer\n"Café, or tea?","1,200"\n\ufeff"Question","Answer",\n"Say\n""no""",007\n',
    "joined_titles.csv": 'Quiz\nquestion,answer\n"Café, or tea?","1,200"\nQuiz\nquestion,answer\n"Say\n""no""",007\n',
    "quoted_title.csv": f'"Columns:\nid,prompt,answer\n"\nquestion,answer\n{BODY}',
    "markdown.csv": '| question | answer |\n|---|:-:|\n| Café, or tea? | 1,200 |\n| "Say\n""no"""| 007 |\n',
    "tabs.csv": 'question\tanswer\nCafé, or tea?\t1,200\n"Say\n""no"""\t007\n',
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, name):
    assert list(open_tasks(saved(tmp_path / name, SAVED[name]))) == TASKS
    assert list(open_tasks(saved(tmp_path / f"{name}.gz", gzip.compress(SAVED[name].encode())))) == TASKS


BROKEN = [
    ("a.jsonl", f'{ONE}\n\n{{"question": "Q"\n{TWO}\n', "line 3: this is not valid JSON"),
    ("a.jsonl", f"{ONE}\n{TWO[:20]}", "line 2: this is not valid JSON: Unterminated string"),
    ("a.jsonl", f"{ONE}\n{{'question': 'Q'}}", "line 2: this is not valid JSON: .*double quotes"),
    ("a.jsonl", f'{ONE}\n"Q"\n', "line 2: a row must be an object"),
    ("a.jsonl", f'{ONE}\n{{"question": {"[" * 100_000}', "line 2: it is nested too deeply"),
    ("a.jsonl", f"{TWO}\n{ONE}".encode("cp1252"), "line 2: this is not UTF-8"),
    ("a.jsonl", "\n", "has no rows"),
    ("a.json", f"[{ONE},\n{TWO}", "line 2: the file ends before its list is closed"),
    ("a.json", json.dumps({"data": [ROWS[0], {"question": ""}]}), "line 1, row 2: the prompt"),
    ("a.csv", "question,answer\n", "has no rows"),
    ("a.csv", f"question,answer\n{BODY}One, two,3\n", "line 5: it has 3 cells, but the header has 2"),
    ("a.csv", 'question,answer\nQ,A\n"Open,A\nQ,A\n', "line 3: its quotes do not pair up"),
    ("a.csv", "Title\nquestion,answer,answer\nQ,A,B\n", "line 2: two columns are named answer"),
    ("a.csv", "question,answer\nQ,A\nanswer,question\nA,Q\n", "line 3: it is a second header"),
    ("a.csv", "question,answer\nQ,A\nprompt,answer\nQ,A\n", "line 3: it is a second header, with other"),
    ("a.csv", "question,answer,level\nQ,A,1\ntopic,question,answer\n", "line 3: it is a second header, with"),
    ("a.csv", "question,answers\nQ,['a' 'b' ... 'z']\n", "line 2: a list in it was shortened"),
    ("a.csv", 'frage,antwort\n"Q\nid;input;output\n",A\n', "line 1: no header names the prompt"),
    ("a.csv", "Q,A\n", "line 1: no header names the prompt's column"),
    ("a.csv", "question,answer\nQ,A\n".encode("utf-16"), "line 1: this is not UTF-8"),
    ("a.csv.gz", gzip.compress(b"question,answer\nQ,A\n")[:-9], "cannot be read"),
    ("a.parquet", "version 1 of a Git LFS pointer", "cannot be read as Parquet"),
    ("a.xlsx", "PK", "not supported. Save it as"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=rf"{re.escape(name)}.*{message}"):
        open_tasks(saved(tmp_path / name, content))


@pytest.mark.parametrize("chunk", range(1, 40, 3))
def test_rows_and_line_numbers_do_not_depend_on_where_a_read_ends(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARS", chunk)
    extra = {"a": [True, None, -1.5e-3], "b": "😀\\"}
    text = json.dumps([{"prompt": "Q" * n, **extra} for n in range(1, 9)], indent=1)
    assert [task.extra for task in open_tasks(saved(tmp_path / "a.json", text))] == [extra] * 8
    line = text[: text.index('"QQQQQQQQ"')].count("\n")
    with pytest.raises(UserError, match=f"line {line}: this is not valid JSON.* on line {line + 1}"):
        open_tasks(saved(tmp_path / "a.json", text.replace('"QQQQQQQQ"', "Q")))


@pytest.mark.parametrize("chunk", [7, 50, 64, 1000])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_json_lines_keep_their_numbers_across_reads(tmp_path, monkeypatch, chunk, gap):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARS", chunk)
    source = saved(tmp_path / "a.jsonl", "".join(f'{{"prompt": "Q", "answer": {n}}}{gap}' for n in range(20)))
    places = [(each.messages[1]["content"], each.place) for each in open_conversations(source)]
    assert places == [(str(n), f"{source}, line {n * len(gap) + 1}") for n in range(20)]


def test_a_row_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 300_000)
    with pytest.raises(UserError, match="line 1: a row is over 300,000 characters"):
        open_tasks(write_rows(tmp_path / "a.jsonl", [{"prompt": "Q" * 1_000_000}]))


def test_csv_cells_may_be_long_and_stay_text(tmp_path):
    [task] = open_tasks(write_rows(tmp_path / "a.csv", [{"prompt": "Q" * 200_000, "answer": "[1, 2]", "zip": "01"}]))
    assert (len(task.messages[0]["content"]), task.answers, task.extra) == (200_000, ["[1, 2]"], {"zip": "01"})


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize("answer_column", ["answer", "note"])
@pytest.mark.parametrize("table", ["id,input,output\n1,2,4", "id;input;output", "| id | input | output |\n|--|--|--|"])
def test_a_table_inside_a_cell_is_text(tmp_path, table, answer_column, suffix):
    prompts = ["First", f"Which row is wrong?\n{table}\nSay.", "Last"]
    rows = [{"n": n, "question": prompt, answer_column: "A"} for n, prompt in enumerate(prompts)]
    assert [task.messages[0]["content"] for task in open_tasks(write_rows(tmp_path / f"a.{suffix}", rows))] == prompts


def test_the_header_is_the_first_line_that_fits_and_lines_above_it_are_mentioned(tmp_path, caplog):
    text = 'question,answer,"Level\n(1-5)"\ninput,output,id\n'
    [task] = open_tasks(saved(tmp_path / "a.csv", f"sep=,\n{text}"))
    assert (task.answers, task.extra, caplog.messages) == (["output"], {"Level\n(1-5)": "id"}, [])
    open_tasks(saved(tmp_path / "a.csv", f"Quiz\n{text}"))
    assert "line 2 is the header, so what stands above it is not read" in caplog.text


def test_what_pandas_writes_of_a_parquet_file_gives_the_same_tasks(tmp_path):
    chat = [{"role": "system", "content": "It's \"so\".\n['a' 'b']"}, {"role": "user", "content": "Wait..."}]
    texts = ["Austen", "Jane's 'name'", "array(", *(f"A rather long alias, number {n}" for n in range(5))]
    for row in (
        {"prompt": chat, "golden_answers": texts},
        {"prompt": "Q", "answers": {"text": texts, "answer_start": [1, 20]}, "info": {"pairs": [["a", "b"], ["c"]]}},
        {"prompt": "Q", "answers": [1, 20], "info": [{"a": [1.5, 2.0], "b": [True]}, {"a": [], "b": []}]},
        {"prompt": "Q", "reward_model": {"ground_truth": {"target": texts}}},
    ):
        source = write_rows(tmp_path / "a.parquet", [row])
        cells = {key: str(column.to_numpy()[0]) for key, column in zip(row, pq.read_table(source).columns, strict=True)}
        assert list(open_tasks(write_rows(tmp_path / "a.csv", [cells]))) == list(open_tasks(source))


@pytest.mark.parametrize("column", ["answer", "target", "output"])
def test_a_tables_answer_stays_as_it_is_written(tmp_path, column):
    cells = ["12.0", "1e-07", "1.10", "007", '["a", "b"]', "['fig', 'pear']", "[]", '{"name": "Bob", "value": 3}']
    tasks = open_tasks(write_rows(tmp_path / "a.csv", [{"prompt": "Q", column: cell} for cell in cells]))
    assert [task.answers for task in tasks] == [[cell] for cell in cells]


def test_a_table_gives_several_answers_under_answers(tmp_path):
    [task] = open_tasks(write_rows(tmp_path / "a.csv", [{"prompt": "Q", "answers": "['fig', 'pear']"}]))
    assert task.answers == ["fig", "pear"]


@pytest.mark.parametrize("rows_before", [0, 60])
def test_an_oversized_cell_is_named(tmp_path, monkeypatch, request, rows_before):
    request.addfinalizer(functools.partial(csv.field_size_limit, csv.field_size_limit(1000)))
    monkeypatch.setattr("mtgrpo_jax.tasks.csv_rows.MAX_ROW_CHARS", 1000)
    (tmp_path / "a.csv").write_text("prompt,answer\n" + "Q,A\n" * rows_before + "Q" * 1001 + ",A\n")
    with pytest.raises(UserError, match=f"line {rows_before + 2}: a cell is over 1,000 characters"):
        open_tasks(str(tmp_path / "a.csv"))


@pytest.mark.parametrize("depth", [100, 101, 499])
def test_a_row_is_refused_unless_a_run_can_copy_and_save_it(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q", "tree": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    if depth > 100:
        with pytest.raises(UserError, match=r"line 1: the row is nested too deeply. The limit is 100"):
            open_tasks(str(tmp_path / "a.jsonl"))
    else:
        [task] = open_tasks(str(tmp_path / "a.jsonl"))
        assert EpisodeMasker().record(Episode(copy.deepcopy(task)))["task_id"] == "row-1"


def test_squad_questions_are_rows(tmp_path):
    question = {"id": "q", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}
    document = {"data": [{"title": "T", "paragraphs": [{"context": "Ann.", "qas": [question]}]}], "version": "1.1"}
    [task] = open_tasks(saved(tmp_path / "a.json", json.dumps(document)))
    assert task == Task("q", [{"role": "user", "content": "Who?"}], ["Ann"], {"title": "T", "context": "Ann."})


def test_parquet_values_become_json_values(tmp_path):
    table = {
        "prompt": pa.array([b"Q", b"Q"]),
        "answer": pa.array([0.1, None], pa.float32()),
        "day": [datetime.date(2024, 5, 3)] * 2,
        "price": [decimal.Decimal("1.50")] * 2,
        "gap": [float("nan")] * 2,
        "kind": pa.array(["k", "k"]).dictionary_encode(),
        "pairs": pa.array([[("a", 1)]] * 2, pa.map_(pa.string(), pa.int8())),
        "info": [{"a": 1}, {"b": 2}],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    task = open_tasks(str(tmp_path / "a.parquet"))[0]
    assert (task.messages[0]["content"], task.answers) == ("Q", ["0.1"])
    assert task.extra == {"day": "2024-05-03", "price": "1.50", "gap": None, "kind": "k", "pairs": {"a": 1},
                          "info": {"a": 1}}  # fmt: skip


def test_threads_read_their_own_rows_after_the_file_is_gone(tmp_path):
    rows = [{"prompt": "Q" * 1000, "answer": n} for n in range(3000)]
    tasks = open_tasks(write_rows(tmp_path / "a.jsonl", rows))
    (tmp_path / "a.jsonl").unlink()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: tasks[n].answers, range(3000))) == [[str(n)] for n in range(3000)]
    tasks[-1].messages.clear()
    assert tasks[-1].messages and tasks[-2:] == [tasks[2998], tasks[2999]]


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    with pytest.raises(UserError, match=r"copy of the rows in .*gone.*Set TMPDIR"):
        open_tasks(write_rows(tmp_path / "a.jsonl", ROWS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [20, 2000])  # less and more than the buffer holds
def test_a_disk_that_fills_up_is_named(tmp_path, count):
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q" * 1000}] * count)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"copy of the rows in .*File too large.*Set TMPDIR"):
            open_tasks(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_all_faulty_rows_are_raised_together_but_a_file_full_of_them_is_not_read_to_its_end(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "Q"}\n{"prompt": ?}\n{"prompt": "R"}\n3\n')
    with pytest.raises(SeveralErrors, match="line 2") as raised:
        open_tasks(str(path))
    assert [str(error).split(": ")[0] for error in raised.value.errors] == [f"{path}, line 2", f"{path}, line 4"]
    path.write_text('{"text": "Q"}\n' * 1000)
    with pytest.raises(SeveralErrors, match="line 1") as raised:
        open_tasks(str(path))
    assert len(raised.value.errors) == 21 and "was not read" in str(raised.value.errors[-1])
