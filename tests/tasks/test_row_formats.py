"""Rows of each shape give the tasks that their authors meant."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_files import FORMATS, SHAPES, write_rows

from mtgrpo_jax import UserError
from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.tasks import open_tasks, row_formats
from mtgrpo_jax.tasks.columns import BadRow


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def read(tmp_path):
    def read(*rows, suffix="jsonl", check=None, **columns):
        return open_tasks(write_rows(tmp_path / f"tasks.{suffix}", rows), DataConfig(**columns), check)

    return read


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["shape"][:30])
def test_every_sample_gives_its_task_in_every_format(read, shape, suffix):
    [task] = read(shape["row"], suffix=suffix)
    assert (task.messages, task.answers) == (shape["messages"], shape["answers"])
    assert task.extra.get("expected_tools") == (["calculate"] if "SkyRL" in shape["shape"] else None)
    assert json.loads(json.dumps(task.extra, allow_nan=False)) == task.extra


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["shape"][:30])
def test_samples_survive_pandas_csv_and_parquet_with_json_text(tmp_path, shape):
    as_text = {key: json.dumps(cell) if isinstance(cell, list | dict) else cell for key, cell in shape["row"].items()}
    for source in write_rows(tmp_path / "a.csv", [shape["row"]], repr), write_rows(tmp_path / "a.parquet", [as_text]):
        [task] = open_tasks(source)
        assert (task.messages, task.answers) == (shape["messages"], shape["answers"])


def test_shapes_mix_in_one_file_and_a_cut_recording_is_mentioned_once(read, caplog):
    tasks = read(*(shape["row"] for shape in SHAPES))
    assert [task.answers for task in tasks] == [shape["answers"] for shape in SHAPES]
    [notice] = caplog.messages
    assert "line 3 and 2 more" in notice and "cut before the first reply" in notice


def test_ids_are_the_rows_own_or_its_position_and_repeats_are_kept(read):
    plain = {"prompt": "Q", "answer": "A", "level": 2}
    tasks = read(plain, plain, plain | {"id": 0}, plain | {"task_metadata": {"task_id": "t"}}, plain | {"id": None})
    assert [task.id for task in tasks] == ["row-1", "row-2", "0", "t", "row-5"]
    assert tasks[0].extra == tasks[2].extra == {"level": 2}


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"answer": 0}, ["0"]),
        ({"answer": False}, ["false"]),
        ({"answer": 1200.0}, ["1200"]),
        ({"answer": 1e-7}, ["0.0000001"]),
        ({"answer": float("nan")}, []),
        ({"answer": "[1, 2]"}, ["[1, 2]"]),
        ({"answer": '{"a": 1}'}, ['{"a": 1}']),
        ({"answer": "1,200"}, ["1,200"]),
        ({"answer": "So.\n#### 3,5"}, ["3,5"]),
        ({"answer": "#### Title\nText"}, ["#### Title\nText"]),
        ({"answers": "[1, 2]"}, ["1", "2"]),
        ({"answers": {"text": ["a", "b", "a"], "answer_start": [1, 2, 3]}}, ["a", "b"]),
        ({"answers": "['a' 'b']"}, ["a", "b"]),
        ({"reward_model": {"ground_truth": '["216"]'}}, ["216"]),
        ({"reward_model": json.dumps({"ground_truth": '["a", "b"]'})}, ["a", "b"]),
        ({"reward_spec": {"ground_truth": "['a', 'b']"}}, ["a", "b"]),
        ({"ground_truth": '"216"'}, ["216"]),
        ({"ground_truth": '{"answer": "216"}'}, ["216"]),
        ({"ground_truth": '"Emma" by Austen'}, ['"Emma" by Austen']),
        ({"ground_truth": "[1, 2]"}, ["[1, 2]"]),
        ({"ground_truth": '{"name": "Bob", "value": 3}'}, ['{"name": "Bob", "value": 3}']),
        ({"answer": "7", "solution": "Long working."}, ["7"]),
        ({"solution": "So $\\boxed{\\frac{1}{2}}$."}, ["\\frac{1}{2}"]),
        ({"completion": [say("assistant", "<think>Hm.</think> <answer>7</answer>")]}, ["7"]),
    ],
)
def test_answers(read, row, answers):
    assert read({"prompt": "Q"} | row)[0].answers == answers


def test_an_answer_that_is_not_understood_still_reaches_the_rewards(read):
    [task] = read({"prompt": "Q", "answer": {"x": 1}})
    assert (task.answers, task.extra) == ([], {"answer": {"x": 1}})


def test_a_list_as_text_is_mentioned_whether_it_is_decoded_or_not(read, caplog):
    tasks = read({"prompt": "Q", "answer": '["a", "b"]'}, {"prompt": "Q", "ground_truth": '["a", "b"]'})
    assert [task.answers for task in tasks] == [['["a", "b"]'], ["a", "b"]]
    assert "line 1: column answer holds a list as text, which is one answer" in caplog.text
    assert "line 2: the text in ground_truth is decoded" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "columns",
    [
        {"context": "Lima"},
        {"history": "Lima"},
    ],
)
def test_context_that_the_model_would_not_see_is_mentioned(read, caplog, suffix, columns):
    read({"question": "Oslo or Lima?", "answer": "B"} | columns, suffix=suffix)
    assert not caplog.messages
    [task] = read({"question": "Which?", "answer": "B"} | columns, suffix=suffix)
    assert task.extra == columns
    assert all(f"the model does not see column {key}." in caplog.text for key in columns)


def test_a_prefilled_reply_is_no_answer(read):
    assert read({"prompt": [say("user", "Q"), say("assistant", "Let me think.")]})[0].answers == []


def test_a_finished_conversation_is_cut_after_the_last_thing_that_the_user_said(read):
    context = [say("user", "Hello"), say("assistant", "Hi."), say("user", "Q")]
    call = say("assistant", '<tool_call>{"name": "f", "arguments": {}}</tool_call>')
    [task] = read({"messages": [*context, call, say("user", "f says 7"), say("assistant", "7")]})
    assert (task.messages, task.answers) == (context, ["7"])


def test_alpaca_and_sharegpt(read):
    alpaca, sharegpt = read(
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    )
    assert (alpaca.messages, alpaca.answers, alpaca.extra) == ([say("user", "Add.\n\n1, 2")], ["3"], {})
    assert (sharegpt.messages, sharegpt.answers) == ([say("system", "Be brief."), say("user", "Q")], ["A"])


@pytest.mark.parametrize("cell", [["a", "b"], "a, b", '["a", "b"]', [{"name": "a"}, {"name": "b"}]])
def test_expected_tools_become_a_list_of_names(read, cell):
    assert read({"prompt": "Q", "Expected Tools": cell})[0].extra == {"expected_tools": ["a", "b"]}


@pytest.mark.parametrize("suffix", FORMATS)
def test_settings_name_other_columns(read, suffix):
    row = {"prompt": "Not this", "Frage": "Q", "gold": {"final": "A"}, "key": "k"}
    [task] = read(row, suffix=suffix, prompt_column="frage", answer_column="gold.final", id_column="key")
    assert (task.id, task.messages, task.answers) == ("k", [say("user", "Q")], ["A"])
    assert task.extra == {"prompt": "Not this", "gold": {"final": "A"}}


def test_a_column_that_is_passed_over_is_mentioned(read, caplog):
    [task] = read({"prompt": "P", "question": "Q", "answer": "A"})
    assert (task.messages, task.extra) == ([say("user", "P")], {"question": "Q"})
    assert "column prompt is used, not question; data.prompt_column" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Q"}, "no column is named prompt.*Its columns are: text. Set data.prompt_column"),
        ({"prompt": None, "answer": "A"}, "prompt.* is empty"),
        ({"prompt": " ", "answer": "A"}, "no text from the user"),
        ({"prompt": [say("system", "S")]}, "no text from the user"),
        ({"prompt": {"a": 1}}, "text or a list of messages, not an object"),
        ({"prompt": ["Q"]}, "message 1 of column prompt: it must be an object"),
        ({"prompt": [say("user", "Q"), say("robot", "A")]}, "message 2 .*'robot' is not a role"),
        ({"prompt": [{"role": "user", "contents": "Q"}]}, "no content"),
        ({"prompt": [say("user", [{"type": "image_url"}])]}, "image_url, and only text"),
        ({"prompt": "Half \ud83d", "answer": "A"}, "half of a Unicode character"),
        ({"question": "Q", "problem": "P"}, "question and problem differ.*data.prompt_column"),
        ({"prompt": "Q", "answer": "A", "Answer": "B"}, "answer and Answer differ.*data.answer_column"),
        ({"prompt": "Q", "expected_tools": 3}, "expected_tools must be a list of names"),
    ],
)
def test_a_broken_row_is_refused_with_its_place_and_cause(read, row, cause):
    with pytest.raises(UserError, match=rf"tasks.jsonl, line 2: .*{cause}"):
        read({"prompt": "Fine"}, row)


def test_a_misspelt_column_setting_is_refused(read):
    with pytest.raises(UserError, match=r"line 1: there is no column gold_lable.*Did you mean gold_label"):
        read({"prompt": "Q", "gold_label": "A"}, answer_column="gold_lable")


@pytest.mark.parametrize(("suffix", "place"), [("jsonl", "line 2"), ("json", "line 6"), ("csv", "line 3"),
                                               ("parquet", "row 2")])  # fmt: skip
def test_what_the_check_refuses_is_reported_with_its_place(read, suffix, place):
    rows = {"prompt": "Q", "answer": "A"}, {"prompt": "Q", "answer": None}
    with pytest.raises(UserError, match=rf"tasks.{suffix}, {place}: it has no answer$"):
        read(*rows, suffix=suffix, check=lambda task: None if task.answers else "it has no answer")


TEXTS = st.sampled_from(["Q", " A ", "", " ", "é", "\ud83d", "a\n#### 1,200", '["a"]', '{"target": "t"}',
                         '[{"role": "user", "content": "Q"}]', "<tool_response>r</tool_response>"])  # fmt: skip
MESSAGES = st.builds(say, st.sampled_from(["user", "user", "system", "assistant", "User"]), TEXTS)
KEYS = st.sampled_from(
    ["role", "content", "ground_truth", "target", "expected_tools", "tool_calls", "function", "name"]
)
CELLS = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(0, 2) | st.just(1.5) | st.lists(MESSAGES, max_size=3),
    lambda cells: st.lists(cells, max_size=2) | st.dictionaries(KEYS, cells, max_size=3),
    max_leaves=4,
)
COLUMNS = st.sampled_from(["answer", "answers", "reward_model", "ground_truth", "solution", "id", "tools", "level"])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(TEXTS | st.lists(MESSAGES, min_size=1, max_size=2) | CELLS, COLUMNS, TEXTS | CELLS, COLUMNS, CELLS)
def test_any_row_is_refused_or_gives_a_task_and_a_conversation_that_end_rightly(prompt, key, cell, other, other_cell):
    row = {"prompt": prompt, other: other_cell, key: cell}
    with contextlib.suppress(BadRow):
        messages, _ = row_formats.RowReader(DataConfig(), for_sft=True).conversation(row)
        assert messages[-1]["role"] == "assistant"
    with contextlib.suppress(BadRow):
        _, messages, answers, _ = row_formats.RowReader(DataConfig(), for_sft=False).task(row, 1)
        assert [message["role"] for message in messages if message["role"] != "system"][-1] == "user"
        assert all(type(answer) is str and answer for answer in answers)
