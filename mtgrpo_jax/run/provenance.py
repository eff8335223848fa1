"""What a run's model and its held-out scores depend on.

Each checkpoint stores this as its "identity": a dict with the settings and fingerprints that a resume must keep.
What a resume may change is stored only as digests, since settings may hold secrets.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mtgrpo_jax.config import Config, ModelConfig, flatten
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import ModelSource, model_source
from mtgrpo_jax.report.scoring_log import EPISODE_SETTINGS, LIMIT_SETTINGS
from mtgrpo_jax.rollout.environment import Environment
from mtgrpo_jax.rollout.rewards.lookup import Rewards
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.run.code_digest import code_digest
from mtgrpo_jax.run.data import Data
from mtgrpo_jax.system.sandbox.readable import SCRIPTS
from mtgrpo_jax.system.user_code import bundled
from mtgrpo_jax.tasks import fingerprint
from mtgrpo_jax.tools.server_file import ServerSpec

WEIGHTS = "model.weights"  # in an identity: the fingerprint of the base model's files
TRAINING = "training"  # in an identity: the digests of what a run with steps left may change

_TARGETS = "model.lora_targets"
_LEARNING = (
    *("algo.", "optim.", "sft.", "teacher.name", "teacher.coef", "train.groups_per_step", "data.retire_after"),
    *("rollout.group_size", "rollout.temperature", "rollout.max_prompt_tokens", "rollout.max_staleness"),
)
# These decide where a run's arrays lie or how long it is, or are checked by their content.
_NOT_LEARNING = ("algo.offload_reference", "optim.offload", "sft.data", "sft.steps", "sft.epochs")
# Lists that decide what the model or its agent can see and do. Their order plays no part.
_ACCESS = ("tools.allow", "tools.stateful", "data.hidden_columns", "env.agent_variables")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a run is trained on and scored with."""

    config: Config
    data: Data
    environment: Environment
    scorer: Scorer
    code: dict[str, str]  # from `code_digests`
    mask: Callable[[str], str]
    conditions: dict[str, Any] = dataclasses.field(repr=False)  # from `episode_conditions`, and may hold secrets


def code_digests(environment: Environment, agent: Any, tools: Sequence[Any], rewards: Rewards) -> dict[str, str]:
    """Returns a digest of each piece of the user's code, under the name that messages give it."""
    digests = {"environment": code_digest(environment), "agent": code_digest(agent)}
    digests["tools"] = "".join(sorted(code_digest(tool) for tool in tools if callable(tool)))
    digests["success"] = "".join(code_digest(reward.function) for reward in rewards.success)
    for reward in (*rewards.outcome, *rewards.turn, *rewards.group):
        name = f"reward {reward.name.rpartition(':')[2]}"
        digests[name] = digests.get(name, "") + code_digest(reward.function)
    return digests


def episode_conditions(config: Config, servers: Sequence[ServerSpec], tools: Sequence[Any]) -> dict[str, Any]:
    """Returns the limits, tools and scripts that episodes are played with, under the names that messages give them.

    A server's address, arguments and variables are left out, and so are the values that a function tool uses. They
    hold the paths, ports and keys that differ between machines.
    """
    settings = flatten(dataclasses.asdict(config))
    found = {name: settings[name] for name in (*LIMIT_SETTINGS, "tools.fault_patterns")}
    found |= {name: sorted(settings[name]) for name in _ACCESS}
    command = [word.replace("${workspaceFolder}", os.getcwd()) for word in shlex.split(config.env.agent_command)]
    found["the script of env.agent_command"] = _scripts(command, Path())
    found["the tool servers"] = [
        (server.name, [dataclasses.astuple(each) for each in server.filters], _scripts(server.command, server.cwd))
        for server in sorted(servers, key=lambda server: server.name)
    ]
    found["the function tools"] = sorted(_source(tool) for tool in tools if callable(tool))
    return found


def _scripts(command: Sequence[str], folder: Path) -> list[str]:
    """Returns the text of each script that a command names. Bundled ones are left out, so an upgrade is no change."""
    texts = []
    for path in (folder / word for word in command if word.endswith(SCRIPTS)):
        with contextlib.suppress(OSError):  # the word names no file, or one in an episode's folder
            if not path.resolve().is_relative_to(bundled("envs")):
                texts.append(path.read_text(encoding="utf-8", errors="replace"))
    return texts


def _source(tool: Callable[..., Any]) -> str:
    """Returns a function tool's text, with the docstring that the model reads, or else its name."""
    try:
        return inspect.getsource(tool)
    except (OSError, TypeError):
        return getattr(tool, "__name__", type(tool).__name__)


def model_identity(config: Config) -> dict[str, Any]:
    """Returns the settings that give the trained weights their meaning."""
    model = config.model
    return {
        "model.name": locate(model.name).name,
        "model.lora_rank": model.lora_rank,
        "model.lora_alpha": model.alpha if model.lora_rank else None,
        "model.lora_targets": sorted(model.lora_targets) if model.lora_rank else None,
    }


def start_identity(config: Config) -> dict[str, Any]:
    """Returns the settings that say which weights a run starts from."""
    start = config.model.init_from
    return model_identity(config) | {"model.init_from": start and str(Path(start).expanduser().resolve())}


def identity(run: Provenance) -> dict[str, Any]:
    config = run.config
    return start_identity(config) | {
        "model.quantise": config.model.quantise,
        "model.yarn_factor": config.model.yarn_factor,
        "optim.name": config.optim.name,
        "seed": config.seed,
        "data.shuffle": config.data.shuffle,
        "algo.advantage": "gae" if config.algo.advantage == "gae" else "without a value head",
        "algo.kl_coef": "above 0" if config.algo.kl_coef else "0",
        "data.train": run.data.tasks.fingerprint() if run.data.tasks else None,
        "sft.data": fingerprint(run.data.all_conversations) if run.data.all_conversations else None,
        TRAINING: _training_digests(run),
    }


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Returns the names that have different values in two identities. Only LoRA targets that the model has count."""
    names = [name for name in now if name in was and was[name] != now[name]]
    if "model.name" not in names and _TARGETS in names and was[_TARGETS] and now[_TARGETS]:
        with contextlib.suppress(UserError), tempfile.TemporaryDirectory() as scratch:
            model = model_source(Config(model=ModelConfig(name=now["model.name"])), Path(scratch)).architecture
            if set(model.lora_targets(was[_TARGETS])) == set(model.lora_targets(now[_TARGETS])):
                names.remove(_TARGETS)
    return names


def check_base_weights(identity: dict[str, Any], source: ModelSource) -> None:
    """Refuses other base weights than those that a checkpoint was trained on, if it has their fingerprint."""
    if identity.get(WEIGHTS) and source.fingerprint() != identity[WEIGHTS]:
        raise UserError(
            f"The checkpoint was trained on other base weights than {identity['model.name']} has now. "
            "Put the earlier ones back, or give that run's export as model.name in another --workdir."
        )


def scoring_digest(run: Provenance) -> str:
    """Returns a digest of all that an evaluation's score depends on, apart from the model."""
    tasks = [fingerprint([task]) for task in run.data.eval_tasks]
    return _digest([tasks, _scoring(run), run.code["success"], run.config.eval.temperature], run)


def _training_digests(run: Provenance) -> dict[str, str]:
    """Returns a digest of each thing that shapes the trained model, under the name that messages give it."""
    settings = flatten(dataclasses.asdict(run.config))
    learning = {name: settings[name] for name in settings if name.startswith(_LEARNING) and name not in _NOT_LEARNING}
    shaping = _scoring(run) | learning | run.data.sources.checksums | {"the code of the tools": run.code["tools"]}
    return {name: _digest(value, run) for name, value in shaping.items()}


def _scoring(run: Provenance) -> dict[str, Any]:
    """Returns what decides an episode's reward. Code counts by its content and not its file, so a project may move."""
    settings, rewards = flatten(dataclasses.asdict(run.config)), run.scorer.rewards
    found = {name: settings[name] for name in (*EPISODE_SETTINGS, "judge.model", "judge.context_tokens")}
    found |= {"judge.rubric": run.scorer.rubric}
    for kind, chosen in {"reward": rewards.outcome, "turn_reward": rewards.turn, "group_reward": rewards.group}.items():
        found[f"env.{kind}s"] = [reward.name.rpartition(":")[2] for reward in chosen]
        found[f"env.{kind}_weights"] = [float(reward.weight) for reward in chosen]
    code = {name: digest for name, digest in run.code.items() if name not in ("success", "tools")}
    return found | {f"the code of the {name}": digest for name, digest in code.items()} | run.conditions


def _digest(value: Any, run: Provenance) -> str:
    masked = run.mask(json.dumps(value))  # so that a new API key is no change
    return hashlib.sha256(masked.encode()).hexdigest()[:16]
