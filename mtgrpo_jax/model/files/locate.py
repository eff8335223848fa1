"""What a model's name stands for. Only this file tells hub models, exports, adapters and checkpoints apart."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mtgrpo_jax.errors import UserError
from mtgrpo_jax.system.files import read_json

RANDOM_PREFIX = "random:"

Kind = Literal[
    "random",  # random:FAMILY, which is made on the spot
    "hub",
    "missing",  # it is written as a path, but no folder is there
    "checkpoint",
    "work folder",
    "adapter",  # a PEFT adapter without its base, or an export that holds only that
    "export",  # a whole model with its adapter/ merged in
    "model",  # any other folder with a config.json
    "other folder",
]


class ModelNotFound(UserError):
    """`problem` names no setting, so that a caller who took the name from elsewhere can say where."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"model.name: {problem}")
        self.problem = problem


@dataclass(frozen=True)
class Location:
    kind: Kind
    name: str  # the absolute path, if it is a folder
    path: Path  # as it was given
    adapter: Path | None = None  # the folder of the PEFT adapter that it is or holds
    checkpoint: Path | None = None  # the checkpoint that it is, or a work folder's newest

    @property
    def adapter_base(self) -> str:
        """The model that the adapter names as its base, or "" if there is none."""
        config = read_json(self.adapter / "adapter_config.json") if self.adapter else None
        return str(config.get("base_model_name_or_path") or "") if isinstance(config, dict) else ""

    @property
    def workdir(self) -> Path | None:
        """The work folder that it is, or whose export, adapter or checkpoint it is."""
        if self.kind in ("random", "hub", "missing"):
            return None
        for folder in (Path(self.name), *Path(self.name).parents[:2]):
            if (folder / "checkpoints").is_dir() and (folder / "config.json").is_file():
                return folder
        return None


def locate(name: str) -> Location:
    """Looks only at the names of files, and never asks the hub."""
    path = Path(name).expanduser()
    if name.startswith(RANDOM_PREFIX):
        return Location("random", name, path)
    if not (name and path.is_dir()):
        is_path = not name or name.startswith(("/", ".", "~")) or name.count("/") > 1
        return Location("missing" if is_path else "hub", name, path)
    adapters = [folder for folder in (path, path / "adapter") if (folder / "adapter_config.json").is_file()]
    checkpoints = [folder for folder in (path, *checkpoint_folders(path)) if (folder / "manifest").is_dir()]
    adapter, checkpoint = next(iter(adapters), None), next(iter(checkpoints), None)
    return Location(_kind_of_folder(path, adapter, checkpoint), str(path.resolve()), path, adapter, checkpoint)


def _kind_of_folder(path: Path, adapter: Path | None, checkpoint: Path | None) -> Kind:
    has_config = (path / "config.json").is_file()
    is_whole_model = has_config and any(path.glob("model*.safetensors*"))
    if checkpoint == path:
        return "checkpoint"
    if checkpoint or ((path / "metrics.jsonl").is_file() and not is_whole_model):
        return "work folder"
    if adapter == path:
        return "model" if is_whole_model else "adapter"
    if adapter:
        return "export" if has_config else "adapter"
    return "model" if has_config else "other folder"


def checkpoint_folders(workdir: Path) -> list[Path]:
    """Newest first. A save gets its plain number as a name only once it is complete."""
    folders = (folder for folder in (workdir / "checkpoints").glob("*") if folder.name.isdigit())
    return sorted(folders, key=lambda folder: -int(folder.name))
