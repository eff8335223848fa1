"""Adds a release's work folders and settings to this folder: python tests/old_work_folders/make.py COMMIT

The tests only read what this wrote. It trains `project/` with the release's own code, and keeps the work folder after
the first step, and under `next_step/` the episodes and the weights of the second.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PLACEHOLDER = "/PROJECT"  # stands for the folder in which the run was made
RUNS = {
    "lora": ["model.lora_rank=2", "model.lora_targets=v_proj,down_proj"],
    "all_weights": ["model.lora_rank=0", "algo.advantage=gae", "optim.name=adamw_8bit", "optim.learning_rate=1e-4"],
}
# Logs have paths and host names, and exports repeat the tokenizer.
LEFT_OUT = ("tensorboard", "*.log", ".lock", "servers", "adapter", "tokenizer*", "*.jinja", "generation_config.json")
LIST_SETTINGS = """
import json
from mtgrpo_jax.config import settings
values = {name: [spec.default, *(spec.metadata.get("choices") or ())] for name, spec in settings()}
known = {name: [value for value in dict.fromkeys(each) if value is not None] for name, each in values.items()}
print("{\\n" + ",\\n".join(json.dumps({name: each})[1:-1] for name, each in known.items()) + "\\n}")
"""


def add_release(commit, scratch):
    code, project, output = scratch / "code", scratch / "project", HERE / commit
    code.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    shutil.copytree(HERE / "project", project)
    variables = os.environ | {"PYTHONPATH": str(code), "JAX_PLATFORMS": "cpu"}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=project, env=variables, text=True)

    def train(run, steps):
        flags = [f"--config.{each}" for each in (*RUNS[run], f"train.steps={steps}")]
        python("-m", "mtgrpo_jax.train", "--config=recipe.py", f"--workdir={run}", *flags)

    for run in RUNS:
        train(run, 1)
        shutil.copytree(project / run, output / run, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for path in (output / run).glob("export_best/*.safetensors"):
            path.unlink()
        train(run, 2)
        (next_step := output / "next_step" / run).mkdir(parents=True)
        shutil.copy(project / run / "export" / "model.safetensors", next_step)
        lines = (project / run / "episodes" / "step_000002.jsonl").read_text().splitlines()
        (next_step / "token_ids.json").write_text(json.dumps([json.loads(line)["token_ids"] for line in lines]) + "\n")
    (output / "settings.json").write_text(python("-c", LIST_SETTINGS))
    for path in filter(Path.is_file, output.rglob("*")):
        path.write_bytes(path.read_bytes().replace(bytes(project), PLACEHOLDER.encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        add_release(sys.argv[1], Path(folder).resolve())
