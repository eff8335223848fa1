"""Whole steps against the same steps taken in PyTorch, with transformers, PEFT and plain formulas."""

import asyncio
import math
import re

import numpy as np
import peft
import plain_algorithms as plain
import pytest
import torch
from branched_episodes import agents_episode, branched_groups, in_turn_order
from tiny_models import awkward_groups, flat, make_learner, perturb, relative_error, torch_logprobs, torch_model

from benchmarks.steps import grpo_samples, grpo_step, sft_step
from mtgrpo_jax.config import DELTA_NET_PROJECTIONS, PROJECTIONS
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import target_columns
from mtgrpo_jax.learn.update import grpo_objective
from mtgrpo_jax.model.files.hf_names import EXPERT_PARAMETERS, to_files
from mtgrpo_jax.model.spec import is_adapter, is_expert, is_stacked

GROUPS = awkward_groups(3)
SETTINGS = {"rollout.temperature": 0.7, "rollout.max_turn_tokens": 10, "train.micro_batch_tokens": 128}


def by_torch_name(weights, arch):
    named = {}
    for name, weight in weights.items():
        for n, layer in enumerate(np.array(weight) if is_stacked(name) else [np.array(weight)]):
            if is_expert(name) and not is_adapter(name):  # in memory, transformers has a layer's experts in one tensor
                fused = name.partition(".")[2].removesuffix(".weight").replace(".bias", "_bias")
                named[f"model.layers.{arch.layer_numbers(name)[n]}.{fused}"] = (
                    layer if arch.clamped_swiglu else layer.mT
                )
            else:
                named |= {part: tensor.copy() for part, tensor in to_files(arch, name, n, layer)}
    return named


class Twin:
    """The learner's trained weights in a PyTorch model."""

    def __init__(self, folder, learner):
        self.config, self.model = learner.config, torch_model(folder)
        self.body = self.model.model
        if rank := learner.spec.lora_rank:
            targets = learner.spec.lora_targets
            adapter = peft.LoraConfig(
                r=rank,
                lora_alpha=2 * rank,
                target_modules=[name for name in targets if name != "experts"],
                target_parameters=EXPERT_PARAMETERS if "experts" in targets else None,
            )
            self.model = peft.get_peft_model(self.model, adapter)
        self.parameters = {n.replace(".default", ""): p for n, p in self.model.named_parameters() if p.requires_grad}
        if learner.spec.value_head:
            self.parameters["model.value_head.weight"] = torch.zeros(64, requires_grad=True)
            self.parameters["model.value_head.bias"] = torch.zeros(1, requires_grad=True)
        self.take(learner)

    def take(self, learner):
        for name, weight in by_torch_name(learner.state.trained, learner.spec.architecture).items():
            self.parameters[name].data.copy_(torch.tensor(weight))

    def forward(self, episode):
        """Each sequence runs alone, and the results are in the order of the turns."""
        states = [self.body(torch.tensor([each.token_ids])).last_hidden_state[0] for each in episode.sequences]
        hidden = torch.cat([states[turn.sequence][turn.start - 1 : turn.end - 1] for turn in episode.turns])
        ids = in_turn_order(episode, [each.token_ids for each in episode.sequences])
        logprobs = (self.model.get_output_embeddings()(hidden) / self.config.rollout.temperature).log_softmax(-1)
        out = {"new": logprobs[range(len(ids)), ids], "entropy": -(logprobs.exp() * logprobs).sum(-1)}
        if self.config.algo.advantage == "gae":
            out["value"] = (
                hidden @ self.parameters["model.value_head.weight"] + self.parameters["model.value_head.bias"]
            )
        return out

    @torch.no_grad()
    def rows(self, groups, reference):
        algo, rows = self.config.algo, []
        for group in groups:
            scored = [episode for episode in group if episode.scored]
            for episode, advantage in zip(
                scored, plain.advantages(group, algo.advantage, algo.scale_rewards), strict=True
            ):
                old = self.forward(episode)
                row = {"episode": episode, "old": old["new"], "reference": reference.forward(episode)["new"]}
                row["sampler"] = torch.tensor(in_turn_order(episode, [each.logprobs for each in episode.sequences]))
                row["advantage"] = torch.tensor(advantage)
                if "value" in old:
                    row["advantage"] = torch.tensor(plain.gae(episode, old["value"].tolist(), 0.99, 0.95, "token"))
                    row |= {"old_value": old["value"], "returns": row["advantage"] + old["value"]}
                rows.append(row)
        if algo.advantage == "gae":
            everything = torch.cat([row["advantage"] for row in rows])
            for row in rows:
                row["advantage"] = (row["advantage"] - everything.mean()) / everything.std(correction=0)
        return rows

    def loss(self, rows):
        rows = [row | self.forward(row["episode"]) for row in rows]
        return plain.loss(rows, self.config.algo, 4 * 10, correct_sampler=self.config.rollout.max_staleness > 0)

    def optimiser(self, rate):
        decayed = {name: p.ndim == 2 for name, p in self.parameters.items()}
        groups = [
            {
                "params": [p for name, p in self.parameters.items() if decayed[name] == on],
                "weight_decay": self.config.optim.weight_decay * on,
            }
            for on in (True, False)
        ]
        return torch.optim.AdamW(groups, lr=rate, eps=self.config.optim.epsilon)

    def descend(self, optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.optim.max_grad_norm)
        optimiser.step()
        return loss.item(), norm.item()


@pytest.mark.parametrize(
    ("family", "rank"), [("qwen2", 0), ("qwen3", 4), ("llama", 0), ("qwen3_moe", 0), ("gpt_oss", 0), ("gpt_oss", 4)]
)
def test_the_grpo_gradient_matches_pytorch(tiny_model, family, rank):
    assert_gradient_matches(tiny_model, family, rank)


@pytest.mark.parametrize(
    ("family", "rank", "mesh"),
    [
        ("qwen3_5", 0, False),
        pytest.param("qwen3_5", 4, False, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 0, True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 4, True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 0, False, marks=pytest.mark.soak),
        pytest.param("qwen3_5_moe", 4, False, marks=pytest.mark.soak),
        pytest.param("qwen3_5", 0, True, marks=pytest.mark.soak),
        pytest.param("qwen3_5", 4, True, marks=pytest.mark.soak),
    ],
)
def test_so_does_that_of_recurrent_layers(tiny_model, family, rank, mesh):
    settings = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.micro_batch_tokens": 64} if mesh else {}
    assert_gradient_matches(tiny_model, family, rank, settings, devices=8 if mesh else 1)


@pytest.mark.parametrize(
    ("family", "rank", "mesh", "attention"),
    [
        ("qwen3", 0, {"fsdp": 2, "context": 2, "tensor": 2}, "blockwise"),
        # Three divides neither the heads, nor the width, nor the experts.
        pytest.param("gpt_oss", 4, {"data": 2, "context": 3}, "blockwise", marks=pytest.mark.soak),
        pytest.param("gpt_oss", 0, {"context": 2, "tensor": 2}, "triton", marks=pytest.mark.slow),
        pytest.param("qwen3_5", 0, {"fsdp": 2, "context": 2, "tensor": 2}, "blockwise", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 4, {"context": 2}, "triton", marks=pytest.mark.soak),
    ],
)
def test_so_does_that_of_trees_whose_tokens_are_split(tiny_model, family, rank, mesh, attention):
    settings = {f"mesh.{axis}": size for axis, size in mesh.items()}
    settings |= {"train.micro_batch_tokens": 64, "model.attention": attention}
    assert_gradient_matches(tiny_model, family, rank, settings, devices=math.prod(mesh.values()))


def test_so_does_that_of_episodes_with_branches(tiny_model):
    recorded = [asyncio.run(agents_episode(6, index)) for index in range(2)]
    assert [turn.sequence for turn in recorded[0].turns] == [0, 1, 0, 2, 3]
    assert_gradient_matches(tiny_model, "qwen3", 4, groups=[*branched_groups(3), recorded])


def assert_gradient_matches(tiny_model, family, rank, more=(), devices=1, groups=GROUPS):
    targets = (*PROJECTIONS, *DELTA_NET_PROJECTIONS, "experts")
    settings = {"model.lora_rank": rank, "model.lora_targets": targets, "algo.kl_coef": 0.5} | dict(more)
    learner = make_learner(tiny_model(family), SETTINGS | settings, devices=devices)
    learner.start_grpo()
    reference, twin = Twin(tiny_model(family), learner), Twin(tiny_model(family), perturb(learner))
    wanted = twin.loss(twin.rows(groups, reference))
    wanted.backward()

    samples = grpo_samples(learner, groups)
    columns, batches = target_columns(samples), learner.passes.pack(samples)
    finish(learner.add_logprobs(columns, batches, needs_old=False))
    gradient, metrics = finish(learner.accumulate(columns, batches, grpo_objective(learner.config, 1), 0.7, 1))
    assert len(batches) > 1
    assert metrics["loss"] == pytest.approx(wanted.item(), rel=1e-4)
    ours, theirs = (
        by_torch_name(gradient, learner.spec.architecture),
        {name: p.grad for name, p in twin.parameters.items()},
    )
    assert relative_error(ours, theirs) < 1e-4
    for name in (name for name in ours if re.search(r"sinks|mlp\.router|mlp\.gate\.|A_log|dt_bias|expert_gate", name)):
        assert relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-3  # too small to show in the whole


VARIANTS = {
    "turn, stale, entropy": {"algo.advantage": "turn", "rollout.max_staleness": 1, "algo.entropy_coef": 0.1},
    "dapo": {"algo.preset": "dapo", "algo.advantage": "outcome", "algo.minibatches": 2, "algo.passes": 1},
    "dr_grpo": {"algo.preset": "dr_grpo"},
    "gspo": {"algo.preset": "gspo"},
    "cispo": {"algo.preset": "cispo", "algo.clip_high": 0.2},
    "gae": {"algo.advantage": "gae", "algo.value_clip": 0.05},
    # A random model's probabilities are near 1 / 320, so only a small bound masks anything.
    "trust region": {"rollout.max_staleness": 1, "algo.trust_region": 0.002, "algo.denominator": "prompt"}
    | {"algo.kl_coef": 0.1, "optim.epsilon": 1e-4},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_updates_on_a_batch_match_pytorch(tiny_model, variant):
    assert_updates_match(tiny_model, VARIANTS[variant], GROUPS)


# Between them they have every advantage, denominator and loss. GSPO's sequences lie on different devices.
BRANCHED_VARIANTS = {
    "gspo": {"algo.preset": "gspo", "algo.advantage": "outcome", "algo.clip_low": 0.02, "algo.clip_high": 0.02}
    | {"algo.minibatches": 2, "mesh.data": 2, "mesh.fsdp": 1, "train.micro_batch_tokens": 128},
    "cispo": VARIANTS["turn, stale, entropy"] | VARIANTS["cispo"] | {"algo.denominator": "constant"},
    "gae": VARIANTS["gae"],
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", BRANCHED_VARIANTS)
def test_so_do_those_on_episodes_with_branches(tiny_model, variant):
    settings = BRANCHED_VARIANTS[variant]
    assert_updates_match(tiny_model, settings, branched_groups(3), devices=settings.get("mesh.data", 1))


def assert_updates_match(tiny_model, more, groups, devices=1):
    folder, rate = tiny_model("qwen3"), 3e-3
    settings = {"model.lora_rank": 4, "algo.passes": 2, "optim.weight_decay": 0.5, "optim.max_grad_norm": 0.2}
    settings |= {} if "algo.preset" in more else {"algo.kl_coef": 0.01}
    learner = make_learner(folder, SETTINGS | settings | {"train.micro_batch_tokens": 1024} | more, devices=devices)
    perturb(learner, seed=1).start_grpo()
    reference, twin = Twin(folder, learner), Twin(folder, perturb(learner))
    before = by_torch_name(learner.state.trained, learner.spec.architecture)

    algo = learner.config.algo
    parts = ([groups[:3], groups[3:]] if algo.minibatches == 2 else [groups]) * algo.passes
    optimiser = twin.optimiser(rate)
    results = [twin.descend(optimiser, twin.loss(rows)) for rows in [twin.rows(part, reference) for part in parts]]
    metrics = grpo_step(learner, groups, 1, rate)

    assert metrics["clipped"] > 0
    assert ("trust_region/masked" in metrics) == ("rollout.max_staleness" in more)
    assert "algo.trust_region" not in more or 0.05 < metrics["trust_region/masked"] < 0.5
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(np.mean(results, axis=0), rel=1e-3)
    moved = {
        name: weight - before[name]
        for name, weight in by_torch_name(learner.state.trained, learner.spec.architecture).items()
    }
    assert (
        relative_error(moved, {name: p.detach().numpy() - before[name] for name, p in twin.parameters.items()}) < 5e-3
    )


def test_sft_matches_cross_entropy_on_the_assistants_tokens(tiny_model):
    learner = make_learner(tiny_model("qwen2"), SETTINGS)
    twin, episodes = Twin(tiny_model("qwen2"), learner), flat(GROUPS)
    optimiser = twin.optimiser(1e-3)
    for step in (1, 2):
        wanted = twin.descend(optimiser, -torch_logprobs(twin.model, episodes).mean())
        metrics = sft_step(learner, episodes, step, 1e-3)
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(wanted, rel=1e-4)
