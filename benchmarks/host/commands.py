"""The commands and `Trainer`, each as a process of its own. A figure is its CPU time, with that of its children.

Those that run a model take a tiny one. The size sets the task file, the number of tools and the reported run.
`draft` and `install-vllm` are left out, since they wait for the network.
"""

import contextlib
import importlib.util
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.host import texts
from benchmarks.host.measuring import Figures, Size, cpu_seconds
from benchmarks.host.writing import RUN_STEPS, played_step
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run.progress import Progress

_TRAINER = """
from mtgrpo_jax import Trainer
settings = {"train.steps": 2, "train.groups_per_step": 2, "rollout.max_turn_tokens": 8, "eval.max_tasks": 4}
Trainer("random:qwen3", "tasks.jsonl", settings=settings, workdir="trainer").train().chat("Hello")
"""
_EVALUATE_EVERY = 50


class _Shell:
    """Runs commands in a new folder, with a cache of compiled programs that starts empty."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.figures: Figures = {}
        self._variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        self._variables.pop("JAX_COMPILATION_CACHE_DIR", None)

    def mtgrpo(self, name: str, *arguments: str, is_server: bool = False) -> None:
        self.python(name, "-m", "mtgrpo_jax.cli", *arguments, is_server=is_server)

    def python(self, name: str, *arguments: str, is_server: bool = False) -> None:
        """A server is ended once it has printed its address."""
        before, pipe = _children_seconds(), subprocess.PIPE
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=self.folder, env=self._variables, stdout=pipe, stderr=pipe
        )
        if is_server and process.stdout and process.stdout.readline():
            process.terminate()
        _, errors = process.communicate()
        assert not process.returncode, errors.decode()
        self.figures[f"{name}_cpu_s"] = _children_seconds() - before


@contextlib.contextmanager
def _new_shell() -> Iterator[_Shell]:
    with tempfile.TemporaryDirectory() as folder:
        yield _Shell(Path(folder))


def _children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def first_run(size: Size) -> Figures:
    """Twelve steps of the `smoke` recipe, with no compiled program and then again. They are the same at each size."""
    with _new_shell() as shell:
        for name in ("cold", "warm"):
            shell.mtgrpo(name, "train", "--config=smoke", "--config.train.steps=12", f"--workdir={name}")
        lines = map(json.loads, (shell.folder / "cold" / "metrics.jsonl").read_bytes().splitlines())
        return shell.figures | {"programs": sum(line["compile/programs"] for line in lines)}


def with_a_model(size: Size) -> Figures:
    with _new_shell() as shell:
        _write_tasks(shell.folder, size)
        for command in ("train", "eval", "collect"):
            shell.mtgrpo(command, command, "--config=smoke", "--workdir=run")
        shell.mtgrpo("export", "export", "run", "--output=exported")
        shell.mtgrpo("serve", "serve", "run", "--port=0", is_server=True)
        shell.python("trainer", "-c", _TRAINER)
        if importlib.util.find_spec("mtgrpo_jax.cli.screen"):  # earlier commits lack it
            few_tasks = "--config.data.train=tasks.jsonl[:8]"
            shell.mtgrpo("screen", "screen", "--config=smoke", "--workdir=run", few_tasks, "--output=screened.jsonl")
        return shell.figures


def without_a_model(size: Size) -> Figures:
    with _new_shell() as shell:
        _write_tasks(shell.folder, size)
        server = {
            "command": sys.executable,
            "args": ["-m", "benchmarks.host.server", str(size.episodes)],
            "env": {"PYTHONPATH": os.environ["PYTHONPATH"]},
        }
        (shell.folder / "servers.json").write_text(json.dumps({"mcpServers": {"texts": server}}))
        tiny = ("--config.model.name=random:qwen3", "--config.data.train=tasks.jsonl", "--config.train.steps=5")
        shell.mtgrpo("help", "train", "--help")
        shell.mtgrpo("tasks", "tasks", "tasks.jsonl")
        shell.mtgrpo("tools", "tools", "servers.json")
        shell.mtgrpo("index", "index", "tasks.jsonl", "--column=prompt")
        shell.mtgrpo("plan", "plan", *tiny)
        shell.mtgrpo("doctor", "doctor", *tiny)
        return shell.figures


def of_a_long_run(size: Size) -> Figures:
    """The report on 500 steps, and the opening of their records on a resume. All episode files are links to one."""
    episodes, tokenizer = played_step(size)
    metrics = {"episodes": len(episodes), "unscored": 0, "success_rate": 0.5, "time/step": 100}
    with _new_shell() as shell:
        workdir = shell.folder
        tokenizer.save_pretrained(workdir / "export")
        (workdir / "episodes").mkdir()
        with contextlib.closing(Records(workdir, Progress({}))) as records:
            records.write("eval", 0, metrics, episodes)
            for step in range(1, RUN_STEPS + 1):
                folders = {"grpo": "episodes"} | ({} if step % _EVALUATE_EVERY else {"eval": "eval"})
                for phase, folder in folders.items():
                    records.write(phase, step, metrics)
                    os.link(workdir / "eval" / "step_000000.jsonl", workdir / folder / f"step_{step:06d}.jsonl")
        shell.mtgrpo("report", "report", ".")
        with cpu_seconds(shell.figures, "resume_cpu_s"):
            Records(workdir, Progress({}, grpo_step=RUN_STEPS)).close()
        return shell.figures


def _write_tasks(folder: Path, size: Size) -> None:
    """Writes a task for each group of a run."""
    rng, count = random.Random(0), RUN_STEPS * size.episodes // size.group_size
    rows = ({"prompt": f"{n}. {texts.prose(rng, 600)}", "answer": str(n), "level": n % 5} for n in range(count))
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
