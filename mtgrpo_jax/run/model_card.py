"""An export's README.md, with the base model, its licence, the settings and the held-out result.

A card is made to be published. So it takes only numbers, fixed choices and public names from a run, and no free text.
"""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData

from mtgrpo_jax.config import settings
from mtgrpo_jax.config.saved import earlier_configs, read_config
from mtgrpo_jax.model.files.licence import CARD, Licence, card_metadata, read_licence
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import ModelSource
from mtgrpo_jax.report.metrics import Line, read_metrics
from mtgrpo_jax.report.scoring_log import ScoringLog, is_complete

logger = logging.getLogger(__name__)

_BEGIN, _END = "<!-- Each export rewrites this card from here -->", "<!-- to here. Add your own text outside. -->"
_EARLIER_CARD = re.compile(rf"(?s)(?:\s*---\n.*?\n---\n)?(.*?){re.escape(_BEGIN)}.*{re.escape(_END)}(.*)")
_ABOUT_THE_WEIGHTS = ("model-index", "base_model", "base_model_relation", "library_name")  # never kept from before
_SHOWN_SETTINGS = ("seed", "model.", "rollout.", "algo.", "optim.", "sft.", "train.groups_per_step", "eval.temperature")
_SCORES = {"success_rate": "Success rate", "reward/mean": "Mean reward"}
_TEMPLATE = Path(__file__).with_name("model_card.jinja")


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """`evaluation` scored these very weights, or is empty. Its `scoring` is the digest of how they were scored."""

    workdir: Path
    source: ModelSource
    sft_steps: int
    grpo_steps: int
    evaluation: Line
    is_best: bool = False

    @classmethod
    def after(cls, workdir: Path, source: ModelSource, sft_steps: int, grpo_steps: int) -> "ModelCard":
        """Returns the card of the weights after these steps."""
        lines = read_metrics(workdir)
        evaluation = next((line for line in lines["eval"] if line["step"] == grpo_steps), {})
        if not grpo_steps and sft_steps != _last_step(lines["sft"]):  # step 0 was scored at the end of SFT
            evaluation = {}
        if evaluation:
            evaluation |= {"scoring": ScoringLog(workdir).at(grpo_steps).get("digest")}
        return cls(workdir, source, sft_steps, grpo_steps, evaluation)

    @classmethod
    def of_best(cls, workdir: Path, source: ModelSource, note: Line) -> "ModelCard":
        """`note` is export_best's evaluation.json. metrics.jsonl will not do: a resume may have retaken that step."""
        return cls(workdir, source, _last_step(read_metrics(workdir)["sft"]), note["step"], note, is_best=True)

    def write(self, folder: Path, replaced: Path) -> None:
        """Writes the card and licence files into an export and its adapter. `replaced` may hold the user's own."""
        licence = read_licence(self.source)
        for place in (folder, *folder.glob("adapter")):
            earlier = replaced / place.relative_to(folder)
            for name, contents in licence.files.items():
                (place / name).write_bytes((earlier / name).read_bytes() if (earlier / name).is_file() else contents)
            (place / CARD).write_bytes(self._updated(earlier / CARD, place, licence))

    def _updated(self, earlier: Path, place: Path, licence: Licence) -> bytes:
        """Returns the card with what the user added to the earlier one. A README that is all theirs stays as it is."""
        before, after = "\n", "\n"
        if earlier.is_file():
            if not (found := _EARLIER_CARD.fullmatch(earlier.read_text(encoding="utf-8-sig", errors="replace"))):
                logger.info("%s is your own, so it stays. Remove it to get a model card at the next export.", earlier)
                return earlier.read_bytes()
            before, after = found.groups()
        kept = {name: value for name, value in card_metadata(earlier).items() if name not in _ABOUT_THE_WEIGHTS}
        metadata, text = self._render(place, licence)
        block = yaml.safe_dump(metadata.to_dict() | kept, sort_keys=False, allow_unicode=True)
        return f"---\n{block}---\n{before}{_BEGIN}\n\n{text}\n{_END}{after}".encode()

    def _render(self, place: Path, licence: Licence) -> tuple[ModelCardData, str]:
        config, has_changed = self._settings()
        is_whole, is_on_hub = (place / "config.json").is_file(), locate(self.source.name).kind == "hub"
        base = self.source.name if is_on_hub else licence.ancestor
        model_type = self.source.hf_config["model_type"]
        name = f"{base.rpartition('/')[2] or model_type}-{'GRPO' if self.grpo_steps else 'SFT'}"
        # Such an adapter was scored on the quantised base, and is another model on the plain one.
        needs_merging = not is_whole and config.get("model.quantise", "none") != "none"
        scores = {} if needs_merging else _scores(self.evaluation)
        results = [
            EvalResult(
                task_type="text-generation",
                dataset_type="custom",
                dataset_name="Held-out tasks",
                metric_type=metric.replace("/", "_"),
                metric_name=_SCORES[metric],
                metric_value=round(value, 4),
            )
            for metric, value in scores.items()
        ]
        metadata = ModelCardData(
            base_model=base or None,
            base_model_relation=("finetune" if is_whole else "adapter") if base else None,
            library_name="transformers" if is_whole else "peft",
            pipeline_tag="text-generation",
            tags=["mtgrpo_jax"],
            model_name=name if results else None,
            eval_results=results or None,
        )
        for key, value in licence.metadata.items():
            metadata[key] = value
        template = jinja2.Template(_TEMPLATE.read_text(encoding="utf-8"), trim_blocks=True, lstrip_blocks=True)
        return metadata, template.render(
            card=self,
            name=name,
            base=base,
            commit=self.source.folder.name if is_on_hub else "",
            model_type=model_type,
            is_random=locate(config["model.name"]).kind == "random",
            is_whole=is_whole,
            has_adapter_folder=(place / "adapter").is_dir(),
            needs_merging=needs_merging,
            licence=licence,
            config=config,
            shown=_publishable(config, with_sft=bool(self.sft_steps)),
            has_changed=has_changed,
            scores=scores,
            baseline=self._baseline(),
        )

    def _settings(self) -> tuple[dict[str, Any], bool]:
        """Returns the settings that led to these weights, and whether earlier steps had others."""
        number, earlier = self.sft_steps + self.grpo_steps, earlier_configs(self.workdir)
        path = next((path for until, path in earlier.items() if until >= number), self.workdir / "config.json")
        config = read_config(path)
        others = [read_config(other) for until, other in earlier.items() if until < number]
        return config, any(_publishable(other) != _publishable(config) for other in others)

    def _baseline(self) -> dict[str, float]:
        """Returns the scores from before GRPO, if they may be compared with those of these weights."""
        first = next((line for line in read_metrics(self.workdir)["eval"] if line["step"] == 0), {})
        digest = ScoringLog(self.workdir).at(0).get("digest")
        is_alike = digest and digest == self.evaluation.get("scoring")
        is_comparable = is_alike and is_complete(first) and is_complete(self.evaluation)
        return _scores(first) if self.grpo_steps and is_comparable else {}


def _last_step(lines: list[Line]) -> int:
    return lines[-1]["step"] if lines else 0


def _scores(evaluation: Line) -> dict[str, float]:
    if evaluation.get("unscored", 0) >= evaluation.get("episodes", 1):
        return {}
    return {name: evaluation[name] for name in _SCORES if evaluation.get(name) is not None}


def _publishable(config: dict[str, Any], *, with_sft: bool = True) -> dict[str, str]:
    """Returns the settings of training that are numbers, switches or fixed choices, and the bundled environment."""
    shown = {"env.name": config["env.name"]} if config.get("env.name", "").isidentifier() else {}
    for name, spec in settings():
        if not name.startswith(_SHOWN_SETTINGS) or (name.startswith("sft.") and not with_sft):
            continue
        value = config.get(name)
        parts = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(part, int | float) or part in spec.metadata.get("choices", ()) for part in parts):
            shown[name] = ", ".join(str(part).lower() for part in parts)
    return shown
