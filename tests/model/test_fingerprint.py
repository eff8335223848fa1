"""The fingerprint of a base model's weights, and the checkpoints that are checked against it."""

import json
import math
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import make_learner, torch_model

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.files.fingerprint import fingerprint
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.files.tensor_files import EMBEDDING, HEAD, stored_tensors
from mtgrpo_jax.old_formats import CHECKPOINT_FORMAT
from mtgrpo_jax.run.checkpoints import CheckpointStore
from mtgrpo_jax.run.init_from import find_start, start_weights
from mtgrpo_jax.run.model_names import with_model
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.provenance import model_identity


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen2"), tmp_path / "model")


def of(folder):
    return find_model(str(folder)).fingerprint()


def change_one_value(folder, name):
    tensors = load_file(folder / "model.safetensors")
    tensors[name].flat[tensors[name].size // 3] += 1e-6
    save_file(tensors, folder / "model.safetensors")


def test_one_value_of_any_tensor_of_a_small_model_changes_it(model):
    names, seen = list(load_file(model / "model.safetensors")), {of(model)}
    for name in names:
        change_one_value(model, name)
        seen.add(of(model))
    assert len(seen) == len(names) + 1


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_copy_a_touch_and_other_shards_keep_it(tiny_model, tmp_path, family):
    copy = shutil.copytree(tiny_model(family), tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    torch_model(copy).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(find_model(str(tmp_path / "shards")).weight_files()) > 2
    assert of(tiny_model(family)) == of(copy) == of(tmp_path / "shards")


def test_a_tied_table_counts_once_under_either_name(model):
    before, tensors = of(model), load_file(model / "model.safetensors")
    table = tensors.pop(EMBEDDING)
    for stored in ({HEAD: table}, {HEAD: table.copy(), EMBEDDING: table}):
        save_file(tensors | stored, model / "model.safetensors")
        assert of(model) == before
    save_file(tensors | {HEAD: -table, EMBEDDING: table}, model / "model.safetensors")
    assert of(model) != before


def sparse_file(path, shapes):
    """Zeros in bfloat16 that take no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return stored_tensors([path])


def overwrite(tensor, start, size):
    with tensor.path.open("r+b") as file:
        file.seek(tensor.start + start)
        file.write(b"\1" * size)


def test_in_a_large_model_one_matrix_one_expert_or_one_token_changes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("mtgrpo_jax.model.files.fingerprint._SAMPLES", 256)  # for a quick test
    shapes = {EMBEDDING: [4096, 64], "experts": [128, 64, 512], "matrix": [512, 512]}
    tensors = sparse_file(tmp_path / "file", shapes | {f"other.{n}": [2**15, 2**15] for n in range(50)})
    assert sum(tensor.size for tensor in tensors.values()) > 100 * 2**30
    seen = {fingerprint(tensors)}
    for name, start, size in [(EMBEDDING, 777 * 128, 1), ("experts", 77 * 2**16, 2**16), ("matrix", 2**17, 2**17)]:
        overwrite(tensors[name], start, size)
        seen.add(fingerprint(tensors))
    assert len(seen) == 4


def test_version_1_never_changes(tmp_path):
    """Checkpoints store these digests, so another way to compute them needs another version."""
    save_file({"b": np.arange(6, dtype=np.float32).reshape(2, 3), "a": np.ones(1, np.float16)}, tmp_path / "small")
    large = sparse_file(tmp_path / "large", {"huge": [2**15, 2**15], "experts": [3, 64, 512]})
    overwrite(large["huge"], 2**18, 2**18)
    assert [fingerprint(stored_tensors([tmp_path / "small"])), fingerprint(large)] == [
        "v1:6b65372e03281057fd2517ea1494e13d",
        "v1:b658e76cd314e3232609d064bccdb11f",
    ]


def checkpoint(folder, config, **more):
    manifest = {"format": CHECKPOINT_FORMAT, "progress": {"identity": model_identity(config) | {"seed": 0} | more}}
    (folder / "manifest").mkdir(parents=True)
    (folder / "manifest/metadata").write_text(json.dumps(manifest))
    return folder


def test_a_checkpoint_refuses_other_weights_at_the_same_path_unless_it_has_no_fingerprint(model, tmp_path):
    def starting(folder):
        return resolve({"model.name": str(model), "model.lora_rank": 4, "model.init_from": str(folder)})

    config = starting("")
    old, new = (
        checkpoint(tmp_path / "old", config),
        checkpoint(tmp_path / "new", config, **{"model.weights": of(model)}),
    )
    assert find_start(starting(new), ()) == new
    assert with_model(config, str(new)).model.init_from == str(new)

    change_one_value(model, "model.norm.weight")
    with pytest.raises(UserError, match="other base weights"):
        find_start(starting(new), ())
    with pytest.raises(UserError, match="other base weights"):
        with_model(config, str(new))
    assert find_start(starting(old), ()) == old
    assert with_model(config, str(old)).model.init_from == str(old)


def test_the_adapter_of_a_random_model_needs_its_seed(tmp_path):
    settings = {"model.name": "random:llama", "model.lora_rank": 4, "model.init_from": str(tmp_path)}
    assert checkpoint(tmp_path, resolve(settings)) == find_start(resolve(settings | {"seed": 0}), ())
    with pytest.raises(UserError, match="seed=0"):
        find_start(resolve(settings | {"seed": 1}), ())


def test_a_checkpoint_that_trained_one_token_table_starts_an_untied_model_with_it_twice(model, tmp_path):
    saver, learner = CheckpointStore(tmp_path, keep=1), make_learner(model)
    saver.save(learner.spec, learner.state, None, Progress({}))
    saver.wait()
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {HEAD: -tensors[EMBEDDING]}, model / "model.safetensors")
    weights = start_weights(tmp_path / "checkpoints/0", make_learner(model).spec)
    np.testing.assert_array_equal(weights["lm_head.weight"], tensors[EMBEDDING])
