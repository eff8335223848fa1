"""Keeps the import paths of earlier releases working. Nothing in the project uses them.

A class whose methods have changed is a thin subclass or wrapper in `legacy/`.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

# Each old package, the package that its modules went to, and those modules. `old:new` is one that has a new name.
_ROOMS = [
    ("", "", "lifeline:supervisor threads:concurrency"),
    ("learn", "learn", "learner:update updates:samples"),
    ("model", "model", "blockwise:kernels.blockwise products:kernels.products shapes:array_types"),
    ("rollout", "", "sampler:sampling.protocol together:concurrency"),
    ("rollout", "chat", "chat harmony replies templates tokens"),
    ("rollout", "sampling.embedded", "decoding drafts embedded:sampler prefix_cache shapes:cpu_passes tiles"),
    ("rollout.vllm", "sampling.vllm", "client forwarder gpus hardware install launch process replica sampler"),
    ("run", "", "assess:run background:concurrency doctor memory:plan report signals task_checks:rollout.task_checks"),
    ("run", "cli", "command:train export_command:export assess.collect_command:collect assess.eval_command:eval"),
    ("run", "cli", "doctor.command:doctor memory.command:plan report.command:report"),
    ("run", "monitor", "console episode_text health metrics records speed tensorboard trackers"),
    ("run", "", "engine:sampling.embedded.engine player:run.session recipes workdir"),
    ("run", "sampling.vllm", "vllm_engine:engine vllm_snapshots:snapshots weight_proof:sync_check"),
    ("run.assess", "run", "evaluation models:model_names scores:estimates"),
    ("run.doctor", "doctor", "examination installation rehearsal:dry_run sample:rollouts"),
    ("run.memory", "plan", "activations machine plan report:advice samplers trainer"),
    ("run.report", "report", "charts:metrics lines:metrics summary:metrics groups token_text:groups page"),
    ("run.report", "report", "episode_files:selection sample:selection"),
    ("run.trackers", "monitor", "choice:trackers feed:trackers samples:episode_text serve:tracker_process"),
    ("run.trackers", "monitor", "wandb_client weave_client"),
    ("tasks", "", "command:cli.tasks shapes:tasks.row_formats"),
    ("tasks", "tasks", "hub:sources listed:loading table_rows:csv_rows"),
    ("tools", "", "command:cli.tools"),
]

# By old module, the names that are not where the rest of it went. `old:new` is one that has a new name.
_NAMES = {
    "api": {"api": "Place:PathName"},
    "learn.learner": {"episode": "Metrics", "learn.passes": "T", "legacy.learn": "Learned Learner"},
    "learn.pairs": {"learn.pairs": "together:in_threads"},
    "learn.step": {"model.decoder": "snapshot"},
    "learn.trees": {"legacy.learn": "Ladder"},
    "learn.updates": {"legacy.learn": "Update plan_updates"},
    "run.checkpoints": {"legacy.run": "Checkpoints"},
    "run.engine": {"legacy.run": "EmbeddedEngine Engine"},
    "run.inputs": {"run.task_sources": "T"},
    "run.hosts": {"legacy.hosts": "Hosts T"},
    "run.loop": {"run.results": "SUMMARY_FORMAT"},
    "run.player": {"run.session": "Player:Session"},
    "run.records": {"monitor.console": "logger"},
    "run.report.sample": {"report.selection": "sample_episodes:select_episodes"},
    "run.start": {"run.start": "playing:open_session"},
    "run.trackers.samples": {
        "monitor.episode_text": "samples:shown_episodes SAMPLES:EPISODES_PER_STEP EVALUATED:EPISODES_PER_EVALUATION"
    },
    "run.vllm_engine": {"legacy.run": "VllmEngine"},
    "run.worker": {"legacy.run": "Worker"},
    "rollout.collector": {"rollout.collector": "Place:Cursor"},
    "rollout.embedded": {"sampling.embedded.cpu_passes": "DRAWS_PER_ROW FEWEST_TOKENS LONGEST_DRAFT"},
    "rollout.replies": {"chat.formats": "BareCalls CallForm:CallFormat TaggedCalls", "legacy.chat": "read_reply"},
    "rollout.shapes": {"sampling.embedded.cpu_passes": "Shapes:BucketChooser"},
    "rollout.templates": {"legacy.chat": "Template"},
    "rollout.together": {"concurrency": "all_or_none:gather_or_cancel"},
    "rollout.vllm.install": {"cli.install_vllm": "add_arguments run"},
    "run.command": {"cli.arguments": "add_config_arguments add_run_arguments trained_folder work_folder"},
    "run.weight_proof": {"legacy.run": "WeightProof"},
    "run.workdir": {"files": "new_folder replace_folder write_text"},
    "tasks.columns": {"tasks.columns": "plain:snake_case"},
    "tasks.messages": {"legacy.tasks": "is_ready_prompt"},
    "tasks.table_rows": {"tasks.csv_rows": "table_rows:csv_rows"},
}


def _path(*parts: str) -> str:
    return ".".join(filter(None, ("mtgrpo_jax", *parts)))


def _pairs(names: str) -> list[tuple[str, str]]:
    return [(name.partition(":")[0], name.rpartition(":")[2]) for name in names.split()]


MODULES = {_path(was, old): _path(room, new) for was, room, names in _ROOMS for old, new in _pairs(names)}
NAMES = {
    _path(was): {old: (_path(module), new) for module, names in homes.items() for old, new in _pairs(names)}
    for was, homes in _NAMES.items()
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, self, is_package=any(other.startswith(f"{name}.") for other in MODULES))
        if name in NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader, spec.loader_state = self, spec.loader
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, names = module.__name__, NAMES.get(module.__name__, {})

        def find(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {path!r} has no attribute {name!r}")
            return getattr(importlib.import_module(names[name][0]), names[name][1])

        vars(module)["__getattr__"] = find
        if module.__spec__ and (source := module.__spec__.loader_state):  # it is still there, but has lost some names
            module.__loader__ = module.__spec__.loader = source
            source.exec_module(module)
        elif names or hasattr(module, "__path__"):
            new = vars(importlib.import_module(MODULES[path]))
            vars(module).update({name: new[name] for name in new.keys() - names if not name.startswith("__")})
        else:
            sys.modules[path] = importlib.import_module(MODULES[path])

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`. Of the modules that moved, only the installer was also a program."""
        program = "import sys, mtgrpo_jax.cli as cli; sys.exit(cli.main(['install-vllm', *sys.argv[1:]]))"
        return compile(program, name, "exec") if name == _path("rollout.vllm.install") else None


sys.meta_path.insert(0, _OldPaths())
