"""A screened file gives the tasks that its rows gave in their source."""

import json
import shutil

import pytest
from running import read_lines
from task_files import FORMATS, SHAPES, write_rows

from mtgrpo_jax import Task
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.task_files import files_of
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.run.episode_folders import introduce_tasks
from mtgrpo_jax.run.screen_log import TaskScore
from mtgrpo_jax.run.screened_files import ScreenedFiles, copy_source_rows
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.system.sandbox.programs import FolderRules
from mtgrpo_jax.tasks import Listed, Mix, open_conversations, open_tasks


def write(path, tasks, copied, rows):
    ScreenedFiles(Mix({"own": tasks}), copied, 4).write(path, [TaskScore(row, 1, 0.5, 1.0, True) for row in rows])
    return str(path)


def screened(source, path, rows, **columns):
    config = resolve({"data": {"train": source, **columns}})
    return write(path, open_tasks(source, config.data), copy_source_rows(config), rows)


def fields(tasks):
    """With the order of the columns, which a checkpoint's fingerprint depends on."""
    return [json.dumps(vars(task)) for task in tasks]


@pytest.mark.parametrize("nested", [json.dumps, repr])
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_same_tasks_also_when_screened_twice(tmp_path, kind, nested):
    # A table keeps this answer as it is written, but decodes the tags. The rows have no ids but their numbers.
    row = {"answer": '["fig",  "pear"]', "pass_rate": "0.9", "code": "007", "tags": ["a"], "gap": None, "n": {"a": 1}}
    source = write_rows(tmp_path / f"fruit.{kind}", [{"Text": f"Q{n} é"} | row for n in range(4)], nested)
    columns = resolve({"data.prompt_column": "Text"}).data
    once = screened(source, tmp_path / "once.jsonl", [1, 2, 3], prompt_column="Text")
    twice = screened(once, tmp_path / "twice.jsonl", [0, 2], prompt_column="Text")
    tasks = open_tasks(source, columns)
    assert fields(open_tasks(once, columns)) == fields(tasks[1:])
    assert fields(open_tasks(twice, columns)) == fields(tasks[1::2])
    assert fields(open_tasks(Listed("list", read_lines(twice)), columns)) == fields(tasks[1::2])
    assert all(line["pass_rate"] == 0.25 and line.keys() >= row.keys() for line in read_lines(twice))


def test_each_shape_of_row_gives_the_same_task_and_conversation(tmp_path):
    rows = [*(shape["row"] for shape in SHAPES), {"prompt": "Q", "note": "Half \ud83d a pair"}]
    source = write_rows(tmp_path / "shapes.jsonl", rows)
    assert fields(open_tasks(screened(source, tmp_path / "all.jsonl", range(len(rows))))) == fields(open_tasks(source))
    table = write_rows(tmp_path / "replies.csv", [{"prompt": "Q", "response": '{"a":  1}'}])
    assert open_conversations(screened(table, tmp_path / "s.jsonl", [0]))[0].messages[-1]["content"] == '{"a":  1}'


def test_an_environments_own_tasks_come_back_whatever_their_columns_are_called(tmp_path):
    extra = {"prompt": "Other", "system": "Be brief.", "answers": 3}
    tasks = [Task("t", [{"role": "user", "content": "Q"}], ["1 #### 2"], extra)]
    [task] = open_tasks(write(tmp_path / "own.jsonl", tasks, None, [0]))
    assert (task, task.source) == (tasks[0], "own")
    with pytest.raises(UserError, match="Task number 1 cannot be written"):
        write(tmp_path / "no.jsonl", [Task("t", tasks[0].messages, extra={"game": object()})], None, [0])


def test_edits_count_and_a_broken_note_is_named(tmp_path):
    [row] = read_lines(screened(write_rows(tmp_path / "a.csv", [{"prompt": "Q"}]), tmp_path / "s.jsonl", [0]))
    assert open_tasks(write_rows(tmp_path / "b.jsonl", [row | {"prompt": "New"}]))[0].messages[0]["content"] == "New"
    for note, message in [("yes", "line 1: column mtgrpo_screen is not as"), ({"format": 2}, "a later version")]:
        with pytest.raises(UserError, match=message):
            open_tasks(write_rows(tmp_path / "c.jsonl", [row | {"mtgrpo_screen": note}]))


def test_a_folder_of_files_is_still_found_beside_the_source_which_stays_hidden(tmp_path):
    source = write_rows(tmp_path / "old" / "data" / "tasks.jsonl", [{"prompt": "Q", "files": "start"}])
    (tmp_path / "old" / "data" / "start").mkdir()
    screened(source, tmp_path / "old" / "screened.jsonl", [0])
    project = shutil.move(tmp_path / "old", tmp_path / "new")

    config = resolve({"data.train": str(project / "screened.jsonl")})
    tasks, folders = Mix({"screened": open_tasks(config.data.train)}), EpisodeFolders(FolderRules(1, False, False, []))
    introduce_tasks(folders, config, Data(tasks, Mix({}), [], [], [], 1, 0, None))
    assert files_of(tasks[0], folders) == project / "data" / "start"
    assert project / "data" / "tasks.jsonl" in folders.private
