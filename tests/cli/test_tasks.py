import json
import subprocess
import sys
from pathlib import Path

from task_files import SHAPES, write_rows

from mtgrpo_jax.cli import main

SCRIPT = "import sys; from mtgrpo_jax.cli import main; sys.exit(main() or 'jax' in sys.modules)"


def output(capsys, *arguments):
    assert main(["tasks", *arguments]) == 0
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


def test_tasks_go_to_stdout_and_notices_to_stderr(tmp_path, capsys):
    lines, notices = output(capsys, write_rows(tmp_path / "a.jsonl", [shape["row"] for shape in SHAPES]))
    assert [(line["messages"], line["answers"]) for line in lines] == [(s["messages"], s["answers"]) for s in SHAPES]
    assert (list(lines[0]), lines[0]["extra"]) == (["id", "messages", "answers", "extra"], {"level": 2})
    assert "cut before the first reply" in notices


def test_flags_name_columns_and_show_conversations(tmp_path, capsys):
    file = write_rows(tmp_path / "a.csv", [{"q": "Où?", "a": "Là"}])
    [line], _ = output(capsys, file, "--prompt-column", "q", "--config.data.answer_column=a", "--sft")
    assert line["messages"] == [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Là"}]


def test_a_mix_is_shown_for_one_epoch(tmp_path, capsys):
    a, b = (write_rows(tmp_path / name, [{"prompt": "Q"}] * 3) for name in ("a/t.csv", "b/t.jsonl"))
    assert main(["tasks", f"--mix={a}=1,{b}[:2]=2"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [f"{line['source']} {line['id']}" for line in lines] == [
        "b/t row-1", "a/t row-1", "b/t row-2", "b/t row-1", "a/t row-2"
    ]  # fmt: skip
    assert main(["tasks", f"--mix={a}"]) == 1
    assert "is not source=number" in capsys.readouterr().err


def test_a_reader_that_stops_early_causes_no_complaint_and_no_jax_is_loaded(tmp_path):
    command = [sys.executable, "-c", SCRIPT, "tasks", write_rows(tmp_path / "a.jsonl", [{"prompt": "Q" * 1000}] * 1000)]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
