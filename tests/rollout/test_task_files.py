"""A task's `files`, in the forms that Parquet stores."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mtgrpo_jax.rollout.task_files import files_of
from mtgrpo_jax.tasks import open_tasks

FILES = [{"src/a.py": b"print('tea')\r\n", "empty": b""}, {"logo.png": b"\x89PNG\xff\0"}]
COLUMNS = {
    "objects": FILES,
    "maps": pa.array([list(files.items()) for files in FILES], pa.map_(pa.string(), pa.binary())),
    "lists": [[{"path": path, "content": content} for path, content in files.items()] for files in FILES],
}


@pytest.mark.parametrize("form", COLUMNS)
def test_each_task_gets_its_own_files_byte_for_byte(tmp_path, form):
    pq.write_table(pa.table({"prompt": ["One.", "Two."], "files": COLUMNS[form]}), path := tmp_path / "tasks.parquet")
    assert [files_of(task, None) for task in open_tasks(str(path))] == FILES
