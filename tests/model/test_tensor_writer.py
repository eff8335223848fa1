"""Our writer of safetensors files against the library's, and the devices' casts and transposes against NumPy's."""

import dataclasses
import errno
import os
import threading

import jax
import numpy as np
import pytest
from generating import as_if_on_gpu
from safetensors.numpy import load_file, save_file
from tiny_models import make_learner

from mtgrpo_jax.model.files import export, tensor_writer
from mtgrpo_jax.model.files.hf_names import to_files
from mtgrpo_jax.model.files.lazy_tensors import LazyTensors, plain_block
from mtgrpo_jax.model.files.tensor_files import DTYPES
from mtgrpo_jax.model.spec import is_stacked


def assert_as_the_library_writes(folder, tensors):
    found = []
    for path in folder.glob("model*.safetensors"):
        names = list(load_file(path))
        save_file({name: tensors[name] for name in names}, folder / "wanted", metadata={"format": "pt"})
        assert path.read_bytes() == (folder / "wanted").read_bytes()
        found += names
    assert sorted(found) == sorted(tensors)


@pytest.mark.parametrize("file_bytes", [2**20, 100])
def test_every_type_and_shape_gives_the_librarys_bytes(tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr(export, "FILE_BYTES", file_bytes)
    rng, types = np.random.default_rng(0), list(DTYPES.values())
    tensors = {
        f'{rng.integers(20)}."é{number}': np.asarray(rng.integers(0, 100, shape)).astype(types[number % len(types)])
        for number, shape in enumerate([(), (0, 2), (3,), (2, 5), (40,)] * len(types))
    }
    (tmp_path / "model-00002.safetensors" if file_bytes == 100 else tmp_path / "model.safetensors").write_text(
        "x" * 10**5
    )
    export.write_tensors(tmp_path, tensors.items())
    assert_as_the_library_writes(tmp_path, tensors)


@pytest.mark.parametrize(("family", "devices"), [("qwen3_moe", 1), ("qwen2", 8)])
def test_the_devices_round_and_transpose_as_numpy_does(tiny_model, tmp_path, family, devices):
    learner = make_learner(tiny_model(family), {"mesh.tensor": 2} if devices > 1 else {}, devices=devices)
    spec = as_if_on_gpu(dataclasses.replace(learner.spec, dtype=np.dtype("bfloat16")))
    weights, wanted = {}, {}
    for name, weight in learner.weights.items():
        values = np.array(weight)
        values.flat[:6] = 1 + 2**-8, 1 + 3 * 2**-8, -0.0, 1e-39, 3.4e38, np.inf  # ties, a subnormal and an overflow
        weights[name] = jax.device_put(values, weight.sharding)
        for number, layer in enumerate(values if is_stacked(name) else [values]):
            for part, tensor in to_files(spec.architecture, name, number, layer):
                wanted[part] = np.ascontiguousarray(tensor, "bfloat16")
    tensors = export.model_tensors(spec, weights)
    assert all(tensor.flags.c_contiguous for _, tensor in tensors), "the host has nothing left to copy"
    export.write_tensors(tmp_path, tensors)
    assert_as_the_library_writes(tmp_path, wanted)


def test_the_devices_get_only_so_far_ahead_of_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 400)
    monkeypatch.setattr(tensor_writer, "BYTES_IN_FLIGHT", 250)
    in_flight, seen, pwrite, together = [], [], os.pwrite, threading.Barrier(2, timeout=60)

    def compute():
        in_flight.append(1)
        seen.append(len(in_flight))
        return np.zeros(100, np.uint8)

    def write(descriptor, data, offset):
        if offset:  # not a header
            together.wait()
            in_flight.pop()
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write)
    export.write_tensors(tmp_path, LazyTensors([plain_block(str(n), (100,), np.uint8, compute) for n in range(16)]))
    assert len(seen) == 16 and max(seen) == 2


@pytest.mark.parametrize("processes", [1, 2])
def test_a_full_disk_is_raised_and_leaves_no_other_host_waiting(tmp_path, monkeypatch, processes):
    computed = []

    def write(descriptor, data, offset):
        if offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        return len(data)

    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    blocks = [plain_block(str(n), (1,), np.float32, lambda: computed.append(1) or np.ones(1, "f")) for n in range(20)]
    with pytest.raises(OSError, match="No space"):
        export.write_tensors(tmp_path, LazyTensors(blocks))
    assert (len(computed) == 20) == (processes == 2)
