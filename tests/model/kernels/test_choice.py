"""Which kernels a model gets on a GPU that cannot have them all. `test_triton_models.py` has the checks that fail."""

import dataclasses
import logging

import jax
import pytest
from generating import as_if_on_gpu
from published_models import MODELS

from mtgrpo_jax import UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model import kernel_choice as choice
from mtgrpo_jax.model.architecture import Architecture
from mtgrpo_jax.model.kernel_choice import make_spec
from mtgrpo_jax.model.sharding import Layout, make_layout

QWEN3 = Architecture.from_hf(MODELS["Qwen/Qwen3-0.6B"][0])


@pytest.fixture
def chosen(monkeypatch, caplog):
    def choose(capability, architecture=QWEN3, **settings):
        config = resolve({"model": settings})
        plain = make_spec(resolve().model, QWEN3, make_layout(config.mesh, QWEN3, jax.devices()[:1]))
        monkeypatch.setattr(Layout, "capability", capability)
        choice._notice.cache_clear()
        with caplog.at_level(logging.WARNING):
            spec = make_spec(config.model, architecture, as_if_on_gpu(plain).layout)
        return spec.attention, spec.cache_kernel, spec.product_kernel

    return choose


@pytest.mark.parametrize(
    ("capability", "settings", "wanted", "notice"),
    [
        (80, {}, ("triton", True, True), ""),
        (90, {"attention": "cudnn"}, ("cudnn", True, True), ""),
        (90, {"kernels": False}, ("cudnn", False, False), ""),
        (75, {}, ("blockwise", False, False), "compute capability 8.0 or later"),
        (100, {}, ("triton", True, True), ""),
        (90, {"architecture": dataclasses.replace(QWEN3, head_dim=512)}, ("blockwise", False, False), "at most 256"),
    ],
)
def test_a_card_gets_what_it_can_run(chosen, caplog, capability, settings, wanted, notice):
    assert chosen(capability, **settings) == wanted
    assert notice in caplog.text if notice else not caplog.text


def test_python_3_11_gets_the_plain_forms_and_is_told_why(chosen, monkeypatch, caplog):
    monkeypatch.setattr(choice, "_gpu_at_hand", lambda spec: jax.devices()[0])
    monkeypatch.setattr(choice, "_OLDEST_PYTHON", (99,))
    monkeypatch.setattr(choice, "_failure", lambda spec, kernel: "")
    assert chosen(90) == ("cudnn", False, False)
    assert "the kernels need Python 3.12" in caplog.text
    with pytest.raises(UserError, match=r"the kernels need Python 3\.12"):
        chosen(90, attention="triton")
