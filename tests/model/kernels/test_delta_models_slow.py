"""Qwen3.5 through DeltaNet's kernels, in the interpreter, with its heads split over devices."""

import pytest
from tiny_models import make_learner, perturb, random_groups, relative_error

from benchmarks.steps import clip_gradient


@pytest.mark.soak
def test_the_kernels_give_the_plain_gradient_of_all_weights_on_a_mesh(tiny_model):
    settings = {"train.micro_batch_tokens": 128, "model.lora_rank": 0}
    split = {"model.attention": "triton", "mesh.tensor": 2, "mesh.context": 2}
    ours = make_learner(tiny_model("qwen3_5"), settings | split, devices=4)
    plain = make_learner(tiny_model("qwen3_5"), settings)
    assert ours.spec.delta_kernel and not plain.spec.delta_kernel
    gradients = (clip_gradient(perturb(each), random_groups(0, sizes=(3,)))[0] for each in (ours, plain))
    assert relative_error(*gradients) < 1e-4
