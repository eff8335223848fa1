"""Offloaded and 8-bit state through training and checkpoints, and what a resume may change."""

import contextlib
import json

import jax
import numpy as np
import pytest
from tiny_models import awkward_groups, make_learner, relative_error

from benchmarks.steps import grpo_step
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.old_formats import CHECKPOINT_FORMAT
from mtgrpo_jax.run.checkpoints import CheckpointStore
from mtgrpo_jax.run.init_from import find_start
from mtgrpo_jax.run.model_names import BASE, usual_model
from mtgrpo_jax.run.progress import Progress, newest_progress
from mtgrpo_jax.run.provenance import start_identity
from mtgrpo_jax.run.resuming import check_resumable
from mtgrpo_jax.run.worker import restore_learner

GROUPS = awkward_groups(3)
SETTINGS = {
    "model.lora_rank": 4,
    "model.lora_targets": ("q_proj", "down_proj"),
    "train.micro_batch_tokens": 1024,
    "algo.kl_coef": 0.01,
    "algo.reference": "average",
    "algo.reference_every": 1,
}
OFFLOAD = {"optim.offload": True, "algo.offload_reference": True}
RELEASED_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")  # the default in 0.1.0


def kept(learner):
    return learner.state, learner.reference


def memory_kinds(learner):
    return {x.sharding.memory_kind for x in jax.tree.leaves((learner.state.optimiser, learner.reference)) if x.ndim}


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit"])
def test_offload_changes_no_result_and_may_be_switched_on_a_resume_on_any_mesh(tiny_model, tmp_path, name):
    def learner(settings, devices=1):
        return make_learner(tiny_model("qwen3"), SETTINGS | {"optim.name": name} | settings, devices=devices)

    def resumed(source, target, folder):
        (tmp_path / folder).mkdir()
        checkpoints, saved = CheckpointStore(tmp_path / folder, 1), jax.tree.map(np.array, kept(source))
        checkpoints.save(source.spec, *kept(source), Progress({}, grpo_step=2))
        checkpoints.wait()
        assert restore_learner(target, checkpoints).grpo_step == 2
        jax.tree.map(np.testing.assert_array_equal, kept(target), saved)
        return target

    plain, offloaded = learner({}), learner(OFFLOAD)
    for each in (plain, offloaded):
        each.start_grpo()
        grpo_step(each, GROUPS, 1, 1e-2)
        assert grpo_step(each, GROUPS, 2, 1e-2)["kl"] > 1e-3
    assert (memory_kinds(plain), memory_kinds(offloaded)) == ({"device"}, {"pinned_host"})
    jax.tree.map(np.testing.assert_array_equal, kept(offloaded), kept(plain))

    spread = resumed(plain, learner(OFFLOAD | {"mesh.data": 2, "mesh.tensor": 2}, devices=8), "on")
    back = resumed(spread, learner({}), "off")
    assert (memory_kinds(back), memory_kinds(spread)) == ({"device"}, {"pinned_host"})
    for each in (plain, back):
        grpo_step(each, GROUPS, 3, 1e-2)
    assert relative_error(back.state.trained, plain.state.trained) == 0


@pytest.mark.parametrize(
    ("name", "was", "now"), [("optim.name", "adamw", "adamw_8bit"), ("model.quantise", "none", "nf4")]
)
def test_another_optimiser_or_base_is_refused_even_if_the_checkpoint_names_none(tmp_path, name, was, now):
    identity, saved = saved_with(tmp_path, {"model.name": "random:qwen3"}), newest_progress(tmp_path)
    assert name not in identity
    check_resumable(saved, identity | {name: was}, 0)
    with pytest.raises(UserError, match=rf"{name} \(was {was}, now {now}\)"):
        check_resumable(saved, identity | {name: now}, 0)


def saved_with(workdir, settings):
    """A checkpoint's manifest, and the identity in it."""
    identity = start_identity(resolve(settings)) | {"seed": 0, "data.train": "a", "sft.data": None, "algo.kl_coef": "0"}
    manifest = {"format": CHECKPOINT_FORMAT, "progress": Progress(identity, grpo_step=1).record()}
    (workdir / "checkpoints/1/manifest").mkdir(parents=True)
    (workdir / "checkpoints/1/manifest/metadata").write_text(json.dumps(manifest))
    return identity


@pytest.mark.parametrize(
    ("family", "targets", "is_same"),
    [
        ("qwen3", None, True),
        ("qwen3_moe", None, True),
        ("random:llama", None, True),
        ("qwen3_moe", RELEASED_TARGETS[:4], True),
        ("qwen3", RELEASED_TARGETS[:4], False),
        ("qwen3_moe", (*RELEASED_TARGETS, "experts"), False),
        ("qwen3", ("in_proj_qkv",), False),
        ("qwen3_5", None, False),
    ],
)
def test_lora_targets_are_compared_as_far_as_the_model_has_them(tiny_model, tmp_path, family, targets, is_same):
    model = {"model.name": family if ":" in family else str(tiny_model(family)), "model.lora_rank": 4}
    saved = saved_with(tmp_path, model | {"model.lora_targets": RELEASED_TARGETS})
    settings = model | ({"model.lora_targets": targets} if targets else {})
    wanted = saved | start_identity(resolve(settings))
    assert wanted["model.lora_targets"] != saved["model.lora_targets"]

    assert usual_model(resolve(settings), tmp_path) == (str(tmp_path) if is_same else BASE)
    outcome = contextlib.nullcontext if is_same else lambda: pytest.raises(UserError, match=r"model\.lora_targets")
    with outcome():
        check_resumable(Progress(saved, grpo_step=1), wanted, 0)
    with outcome():
        assert find_start(resolve(settings | {"model.init_from": str(tmp_path)}), ()) == tmp_path / "checkpoints/1"
