"""What a model's name stands for, and that all who take such a name agree on it."""

import pytest

from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.model.files.locate import locate
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.files.teacher_source import find_teacher

WHOLE = ["config.json", "model.safetensors"]
RUN = ["config.json", "metrics.jsonl", "checkpoints/9/manifest/metadata", "checkpoints/10/manifest/metadata"]


def folder_with(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return str(folder)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("random:llama", "random"), ("Qwen/Qwen3-0.6B", "hub"), ("gpt2", "hub")]
    + [(name, "missing") for name in ("", "./absent", "~/absent", "runs/absent/export")],
)
def test_a_name_that_is_no_folder(name, kind):
    assert (locate(name).kind, locate(name).name, locate(name).workdir) == (kind, name, None)


@pytest.mark.parametrize(
    ("files", "kind", "adapter", "checkpoint"),
    [
        (WHOLE, "model", None, None),
        ([*WHOLE, "metrics.jsonl"], "model", None, None),
        ([*WHOLE, "adapter_config.json"], "model", ".", None),
        ([*WHOLE, "adapter/adapter_config.json"], "export", "adapter", None),
        (["adapter/adapter_config.json"], "adapter", "adapter", None),
        (["adapter_config.json", "config.json"], "adapter", ".", None),
        (["manifest/metadata"], "checkpoint", None, "."),
        (RUN, "work folder", None, "checkpoints/10"),
        (RUN[:2], "work folder", None, None),
        (["notes.txt"], "other folder", None, None),
    ],
)
def test_a_folder_goes_by_its_files(tmp_path, files, kind, adapter, checkpoint):
    found = locate(folder_with(tmp_path, files))
    assert found.kind == kind
    assert (found.adapter, found.checkpoint) == (adapter and tmp_path / adapter, checkpoint and tmp_path / checkpoint)


def test_the_parts_of_a_work_folder_know_their_run(tmp_path):
    folder_with(tmp_path, [*RUN, "export/adapter/adapter_config.json"])
    for part in (".", "export", "export/adapter", "checkpoints/9"):
        assert locate(str(tmp_path / part)).workdir == tmp_path.resolve()


def test_a_work_folder_is_refused_as_a_model_under_the_setting_that_names_it(tmp_path):
    name = folder_with(tmp_path, RUN)
    with pytest.raises(UserError, match=r"^model\.name: .* is a work folder.*model\.init_from"):
        find_model(name)
    with pytest.raises(UserError, match=r"^teacher\.name: .* is a work folder"):
        find_teacher(resolve({"teacher.name": name}), tmp_path)


def test_a_teachers_error_keeps_its_path_as_it_is(tmp_path):
    with pytest.raises(UserError, match=r"^teacher\.name: there is no folder \./model\.name\.$"):
        find_teacher(resolve({"teacher.name": "./model.name"}), tmp_path)
