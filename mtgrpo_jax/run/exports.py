"""A Hugging Face folder, from a run's weights or from any of its checkpoints."""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, MeshConfig, resolve
from mtgrpo_jax.config.saved import read_config
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.files import export
from mtgrpo_jax.model.files.adapter_overrides import OVERRIDES
from mtgrpo_jax.model.files.lazy_tensors import LazyTensors
from mtgrpo_jax.model.files.load import load_adapter
from mtgrpo_jax.model.files.locate import checkpoint_folders
from mtgrpo_jax.model.files.source import TOKENIZER_FILES, ModelSource, model_source
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import make_layout
from mtgrpo_jax.model.spec import ModelSpec, Weights
from mtgrpo_jax.run.checkpoints import read_part
from mtgrpo_jax.run.earlier_releases import as_trained
from mtgrpo_jax.run.model_card import ModelCard
from mtgrpo_jax.run.progress import Damaged, read_manifest
from mtgrpo_jax.run.provenance import check_base_weights
from mtgrpo_jax.system.files import new_folder, read_json, replace_folder, writing_to

logger = logging.getLogger(__name__)

# What an earlier export may have written, and so must not outlive it.
_EXPORT_FILES = re.compile(
    r"adapter|model(-\d+)?\.safetensors(\.index\.json)?|(config|evaluation)\.json|.*\.sagemaker-upload\w+"
)


def write_model(
    folder: Path,
    spec: ModelSpec,
    source: ModelSource,
    trained: Weights,
    whole: LazyTensors | None,
    stop_ids: list[int],
    config: Config | None = None,
) -> None:
    """Writes all of an export but its chat template. Without `whole`, it holds only the adapter.

    `config` says how the model was sampled.
    """
    if jax.process_index() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    if whole is None:
        logger.info("The export holds the adapter only. For a whole model, run: mtgrpo export --merge [--best] WORKDIR")
    else:
        if spec.architecture.recurrent:
            whole = export.like_base(spec, source.weight_files(), whole)
        export.write_tensors(folder, whole)
        for path in source.folder.glob("*processor_config.json"):  # vLLM sets up the vision tower from these
            export.write_json(folder / path.name, read_json(path))
        export.write_json(folder / "config.json", export.model_config(spec, source.hf_config))
    generation = _generation_config(source, stop_ids, config or Config())
    export.write_json(folder / "generation_config.json", generation)
    if spec.lora_rank:
        export.write_adapter(folder / "adapter", spec, trained, base_name=source.name)
        export.write_json(folder / "adapter" / "generation_config.json", generation)
        if config and config.model.yarn_factor != 1 and source.hf_overrides:
            export.write_json(folder / "adapter" / OVERRIDES, source.hf_overrides)
    if jax.process_index() == 0:
        for place in (folder, *folder.glob("adapter")):
            _copy_tokenizer(source, place)


def _copy_tokenizer(source: ModelSource, folder: Path) -> None:
    """Copies the base's own files, since those that transformers saves do not load in its older versions."""
    for name in TOKENIZER_FILES:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)


def _write_template(folder: Path, template: str) -> None:
    """Writes the run's template to both places where transformers looks. The base's may lack tools, for one."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    settings = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    export.write_json(path, settings | {"chat_template": template})


def _generation_config(source: ModelSource, stop_ids: list[int], config: Config) -> dict[str, Any]:
    """Returns settings that sample as the run's evaluations did. The base's top_k or penalties were never in use."""
    ids = {name: value for name, value in source.generation_config.items() if name in ("bos_token_id", "pad_token_id")}
    sampling: dict[str, Any] = {"do_sample": False, "temperature": 0.0}  # vLLM reads only the temperature
    if temperature := config.eval.temperature:  # without a top_k, transformers would take 50
        sampling = {"do_sample": True, "temperature": temperature, "top_p": config.rollout.top_p, "top_k": 0}
    return ids | sampling | {"eos_token_id": stop_ids}


@contextlib.contextmanager
def export_folder(output: Path, chat: Chat, partial: Path, card: ModelCard) -> Iterator[None]:
    """Once the body has written the model into `partial`, this adds the chat template and card, and makes `output`.

    A `partial` inside an empty `output` is moved up instead, since a user's folder may be a mount point.
    """
    try:
        with writing_to(output):
            yield
            for folder in (partial, *partial.glob("adapter")):
                _write_template(folder, chat.template)
            card.write(partial, replaced=output)
        if partial.parent == output:
            for path in list(partial.iterdir()):
                path.rename(output / path.name)
        else:
            others = [
                path.name
                for path in output.glob("*")
                if not (_EXPORT_FILES.fullmatch(path.name) or (partial / path.name).exists())
            ]
            replace_folder(partial, output, keep=others)
            if others:
                logger.info("%s has new weights. Its other files stay as they were: %s", output, ", ".join(others))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def export_checkpoint(
    workdir: Path, number: int | None = None, *, merge: bool = False, output: Path | None = None, best: bool = False
) -> Path:
    """Exports a checkpoint, and returns the folder. Under LoRA the base is never in memory as a whole."""
    checkpoint = _find_checkpoint(workdir, number)
    given = output is not None
    usual = workdir / ("export_best_merged" if best else "export" if number is None else f"export_{number}")
    output = (new_folder(workdir, output) if given else usual).resolve()
    manifest = read_manifest(checkpoint)
    spec, source, config = _model(workdir, manifest)
    tokenizer, had_tools = source.tokenizer(), (manifest["progress"]["tools"] or {}).get("calls")
    expects_tools = bool(had_tools) or config.env.has_agent
    chat = Chat(tokenizer, [], thinking=config.rollout.thinking, stop_ids=source.stop_ids, expects_tools=expects_tools)
    trained = _best_adapter(workdir, spec) if best else _trained(checkpoint, spec)

    whole = None
    if not spec.lora_rank:
        whole = export.model_tensors(spec, trained)
    elif merge or best or spec.merges_cheaply or (output / "config.json").is_file():  # a merged export stays merged
        whole = export.merged_tensors(spec, source.weight_files(), trained)
    partial = output / ".exporting" if given else output.with_name(f".{output.name}.exporting")
    if best:
        card = ModelCard.of_best(workdir, source, read_json(workdir / "export_best" / "evaluation.json"))
    else:
        card = ModelCard.after(workdir, source, manifest["progress"]["sft_step"], manifest["progress"]["grpo_step"])
    with export_folder(output, chat, partial, card):
        write_model(partial, spec, source, trained, whole, sorted(chat.stop_ids), config)
    return output


def _trained(checkpoint: Path, spec: ModelSpec) -> Weights:
    try:
        return read_part(checkpoint, "trained", weight_shapes(spec))
    except Damaged as error:
        raise UserError(f"{checkpoint} is damaged ({error}). Try another with --checkpoint.") from error


def _best_adapter(workdir: Path, spec: ModelSpec) -> Weights:
    if not (folder := workdir / "export_best" / "adapter").is_dir():
        raise UserError(f"--best merges {folder}, which does not exist. Without LoRA, export_best is whole already.")
    return load_adapter(spec, folder)


def _find_checkpoint(workdir: Path, number: int | None) -> Path:
    folders = checkpoint_folders(workdir)
    if not folders:
        raise UserError(f"{workdir} has no checkpoint. Give the work folder of a run.")
    for folder in folders:
        if number in (None, int(folder.name)):
            return folder
    raise UserError(f"{workdir} has no checkpoint {number}. It has: {', '.join(f.name for f in reversed(folders))}.")


def _model(workdir: Path, manifest: dict[str, Any]) -> tuple[ModelSpec, ModelSource, Config]:
    """Returns the model as the checkpoint was trained, whatever this machine's devices are."""
    saved = read_config(workdir / "config.json")
    dtype = manifest["dtype"] or saved["model.dtype"]
    name = manifest["progress"]["identity"]["model.name"]  # a folder's is absolute there
    no_kernels = {"model.attention": "blockwise", "model.kernels": False}  # an export runs no layer
    config = resolve(saved | {"model.name": name, "model.dtype": dtype} | no_kernels)
    source = as_trained(model_source(config, workdir, write=False), workdir)
    if config.model.lora_rank or source.architecture.recurrent:  # otherwise no base weight is read
        check_base_weights(manifest["progress"]["identity"], source)
    spec = make_spec(config.model, source.architecture, make_layout(MeshConfig(), source.architecture))
    return spec, source, config
