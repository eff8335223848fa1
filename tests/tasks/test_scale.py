"""Time and memory of opening a large file, each measured in a process of its own."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# CPU time, because other tests share the cores. VmHWM, because ru_maxrss starts at the parent's size.
MEASURE = """
import json, re, sys, time
from mtgrpo_jax.config import Config, EnvConfig
from mtgrpo_jax.rollout.rewards.scorer import Environment, Scorer
from mtgrpo_jax.rollout.task_checks import TaskChecks
from mtgrpo_jax.tasks import TaskStream, fingerprint, open_tasks
checks = TaskChecks("", Scorer(EnvConfig(), Environment()), Environment(), Config())
start = time.process_time()
tasks = open_tasks(sys.argv[1], check=checks.problem)
fingerprint(tasks)
opened = time.process_time()
stream = TaskStream(tasks, 0, True)
for n in range(2000):
    assert stream[n].answers[0] in stream[n].messages[0]["content"]
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
read = (time.process_time() - opened) / 4000
print(json.dumps({"rows": len(tasks), "seconds": opened - start, "mib": peak, "read_us": read * 1e6}))
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def plain_row(n, words):
    return {"prompt": f"Which number is {n}? " + f"word{n % 97} " * words, "answer": str(n), "level": n % 5}


def verl_row(n, words):
    return {
        "data_source": "math",
        "prompt": [{"role": "user", "content": plain_row(n, words)["prompt"]}],
        "reward_model": {"style": "rule", "ground_truth": str(n)},
        "extra_info": {"index": n},
    }


def measure(path, make_row, count, words):
    rows = (make_row(n, words) for n in range(count))
    if path.suffix == ".parquet":
        batches = [pa.Table.from_pylist([next(rows) for _ in range(1000)]) for _ in range(count // 1000)]
        pq.write_table(pa.concat_tables(batches), path, row_group_size=count, compression="none", use_dictionary=False)
    else:
        with path.open("w") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerow(make_row(0, 0))
                csv.writer(file).writerows(row.values() for row in rows)
            elif path.suffix == ".json":  # one list on one line, as json.dump writes it
                file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows))
                file.write("]")
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    root = Path(__file__).parents[2]
    result = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, path], cwd=root))
    path.unlink()
    assert result["rows"] == count
    return result


@pytest.mark.parametrize(
    ("suffix", "rows", "mib"), [("jsonl", 12_000, 8), ("json", 12_000, 8), ("csv", 12_000, 8), ("parquet", 50_000, 60)]
)
def test_memory_does_not_grow_with_the_file(tmp_path, suffix, rows, mib):
    """A thousand rows are 2 MiB. Arrow's allocator keeps up to 40 MiB whatever the size, so its file is larger."""
    small, large = (measure(tmp_path / f"tasks.{suffix}", plain_row, count, 300) for count in (2000, rows))
    assert large["mib"] - small["mib"] < mib


@pytest.mark.soak
@pytest.mark.parametrize(
    ("suffix", "make_row"),
    [(suffix, plain_row) for suffix in ("jsonl", "json", "csv", "parquet")]
    + [(suffix, verl_row) for suffix in ("jsonl", "parquet")],
)
def test_a_million_tasks_cost_little_more_than_ten_thousand(tmp_path, suffix, make_row):
    small, large = (measure(tmp_path / f"tasks.{suffix}", make_row, count, 30) for count in (10_000, 1_000_000))
    seconds, mib = large["seconds"] - small["seconds"], large["mib"] - small["mib"]
    print(f"\n{suffix}, {make_row.__name__}: +{seconds:.1f} s, +{mib:.0f} MiB, {large['read_us']:.0f} µs a read")
    assert mib < 100
