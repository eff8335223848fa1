"""Our side: `python -m mtgrpo_jax.train` as a user starts it, and what its work folder says afterwards."""

import json
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.versus.machine import HUGE_PAGES, REPOSITORY, Watched, versions, watch
from benchmarks.versus.workloads import Workload

_STEP_ENDS = re.compile(r"^grpo \d+: ", re.MULTILINE)
_COMPILED = re.compile(r"^.*Finished (?:XLA compilation|jaxpr to MLIR).* in ([\d.]+) sec$", re.MULTILINE)


def train(workload: Workload, folder: Path, settings: Mapping[str, object], **variables: str) -> Watched:
    """Its work folder is `folder/run`."""
    folder.mkdir(parents=True, exist_ok=True)
    arguments = ["-m", "benchmarks.versus.server", workload.name]
    server = {"command": "${python}", "args": arguments, "cwd": str(REPOSITORY)}
    (folder / "servers.json").write_text(json.dumps({"mcpServers": {"bench": server}}), encoding="utf-8")
    limits = {
        "env.options": f"workload={workload.name}",
        "tools.servers": folder / "servers.json",
        "tools.allow": "bench.*",
        "tools.shared": "bench",
        "train.groups_per_step": workload.groups,
        "train.micro_batch_tokens": workload.micro_batch_tokens,
        "rollout.group_size": workload.group_size,
        "rollout.max_turn_tokens": workload.turn_tokens,
        "rollout.max_episode_tokens": workload.episode_tokens,
        "rollout.temperature": workload.temperature,
    }
    flags = [f"--config.{name}={value}" for name, value in {**limits, **settings}.items()]
    recipe = Path(__file__).with_name("recipe.py")
    command = [sys.executable, "-m", "mtgrpo_jax.train", "--config", recipe, "--workdir", folder / "run", *flags]
    return watch(command, folder / "output.log", HUGE_PAGES | variables)


def measure(
    workload: Workload, model: Path, folder: Path, steps: int, settings: Mapping[str, str]
) -> tuple[dict[str, Any], Watched]:
    """No compiled program is kept from an earlier run, so all compiling is seen. The small form saves that time."""
    cache = {} if workload.small else {"JAX_COMPILATION_CACHE_DIR": str(folder / "programs")}
    watched = train(
        workload, folder, {"model.name": model, "train.steps": steps, **settings}, JAX_LOG_COMPILES="1", **cache
    )
    logs = _STEP_ENDS.split((folder / "output.log").read_text(encoding="utf-8", errors="replace"))
    lines = _read_lines(folder / "run" / "metrics.jsonl")
    measured = [
        {
            "ended": line["timestamp"],
            "sampling_s": line["time/rollout"],
            "update_s": line["time/update"],
            "compile_s": sum(map(float, _COMPILED.findall(log))),
            "episodes": [
                {key: episode[key] for key in ("token_ids", "sampled", "reward")}
                for episode in _read_lines(folder / "run" / "episodes" / f"step_{line['step']:06d}.jsonl")
            ],
        }
        for line, log in zip(lines, logs[:-1], strict=True)
    ]
    shutil.rmtree(folder / "run" / "export")
    side = {
        "settings": dict(settings),
        "libraries": versions("jax", "jaxlib", "flax", "mcp", "transformers"),
        "first_step_began": lines[0]["timestamp"] - lines[0]["time/step"],
        "steps": measured,
    }
    return side, watched


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))
