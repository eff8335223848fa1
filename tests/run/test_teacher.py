"""Distilled advantages against transformers and PEFT, the teachers that are refused, and whole runs."""

import json
import shutil

import numpy as np
import peft
import plain_algorithms as plain
import pytest
import torch
from branched_episodes import branched_groups, in_turn_order
from launching import Started, flags, script
from running import episodes, metrics, start, train
from running import finish as finish_run
from teaching import END_OF_TEXT, IM_END, distil, end_turns_in_every_way, make_worker, noted
from tiny_models import build_model, flat, torch_model

from benchmarks.steps import grpo_samples
from mtgrpo_jax.config import resolve
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import target_columns
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.model.files.teacher_source import find_teacher
from mtgrpo_jax.run.teacher_checks import check_teacher

NO_REWARDS = {"env.rewards": "", "env.turn_rewards": ""}


@torch.no_grad()
def per_id(model, ids, temperature=1.0):
    """A model reads past an id that it has no row for, and that id gets -20."""
    known = np.array(ids) < model.config.vocab_size
    kept, result = torch.tensor(ids)[known], np.full(len(ids), -20.0)
    logprobs = (model(kept[None]).logits[0] / temperature).log_softmax(-1)
    result[np.flatnonzero(known)[1:]] = logprobs[range(len(kept) - 1), kept[1:]]
    return result


def gaps(teacher, policy, groups, temperature=1.0):
    def gap(ids):
        return per_id(teacher, ids, temperature) - per_id(policy, ids, temperature)

    scored = [episode for episode in flat(groups) if episode.scored]
    return np.array(flat(in_turn_order(e, [gap(each.token_ids) for each in e.sequences]) for e in scored))


def groups_with_plain_openings(seed=3):
    """A real sequence never opens with a padding id."""
    groups = branched_groups(seed)
    for sequence in flat(episode.sequences for episode in flat(groups)):
        sequence.token_ids[0] %= 256
    return groups


@pytest.mark.parametrize(
    ("family", "vocab", "more", "devices"),
    [
        ("qwen2", 288, {"rollout.temperature": 0.7, "algo.advantage": "turn", "algo.minibatches": 2}, 1),
        pytest.param("qwen3_moe", 384, {"mesh.fsdp": 2, "mesh.tensor": 2}, 4, marks=pytest.mark.slow),
        pytest.param("qwen3_5", 320, {}, 1, marks=pytest.mark.soak),
        pytest.param("gpt_oss", 320, {}, 1, marks=pytest.mark.soak),
    ],
)
def test_distilled_advantages_match_transformers(tiny_model, tmp_path, family, vocab, more, devices):
    teacher, groups = build_model(tmp_path / "teacher", family, vocab_size=vocab), groups_with_plain_openings()
    settings = {"teacher.name": str(teacher), "teacher.coef": 0.5, "algo.kl_coef": 0.0} | more
    worker = make_worker(tiny_model("qwen3"), settings, tmp_path, devices)
    config = worker.learner.config
    check_teacher(config, byte_tokenizer())
    _, advantages, logged = distil(worker, groups)

    gap = gaps(torch_model(teacher), torch_model(tiny_model("qwen3")), groups, config.rollout.temperature)
    of_rewards = flat(flat(plain.advantages(group, config.algo.advantage) for group in groups))
    assert 0 in of_rewards, "the teacher alone keeps a group of one, and one of equal rewards"
    np.testing.assert_allclose(advantages, of_rewards + 0.5 * gap, atol=1e-4)
    assert logged["teacher/kl"] == pytest.approx(-gap.mean(), abs=1e-4)
    assert len(worker.teacher.weights["embed_tokens.weight"].sharding.device_set) == devices


@torch.no_grad()
def with_one_end(model, ids, sampled, ends, reads=None):
    """`per_id`, where a sampled end token gets the chance of any. The model `reads` one end token for them all."""
    ids = np.array(ids)
    stops = sampled & np.isin(ids, ends)
    read = torch.tensor(np.where(stops, reads, ids) if reads else ids)
    logprobs = model(read[None]).logits[0].log_softmax(-1)[:-1]
    return np.where(stops[1:], logprobs[:, ends].logsumexp(-1), logprobs[range(len(ids) - 1), ids[1:]])[sampled[1:]]


@pytest.mark.parametrize("teachers_end", [IM_END, END_OF_TEXT], ids=["chat teacher", "base teacher"])
def test_end_tokens_count_as_one(tiny_model, tmp_path, teachers_end):
    teacher, groups = torch_model(tiny_model("qwen3")), branched_groups(3)
    teacher.generation_config.eos_token_id = teachers_end
    teacher.model.embed_tokens.weight.data[:, 0] = 1  # which leads to its end token everywhere
    teacher.lm_head.weight.data[teachers_end, 0] = 2
    teacher.save_pretrained(tmp_path / "teacher")
    byte_tokenizer().save_pretrained(tmp_path / "teacher")
    end_turns_in_every_way(groups)
    for episode in flat(groups):
        episode.reward = episode.reward and 1.0
        for turn in episode.turns:
            turn.reward = 0.0
    worker = make_worker(tiny_model("qwen3"), {"teacher.name": str(tmp_path / "teacher")}, tmp_path)
    policy, ends = torch_model(tiny_model("qwen3")), [END_OF_TEXT, IM_END]

    for sample in distil(worker, groups, ends)[0]:
        ids, sampled = sample.token_ids, sample.sampled
        taught = with_one_end(teacher, ids, sampled, ends, IM_END if teachers_end == IM_END else None)
        np.testing.assert_allclose(sample.advantage, taught - with_one_end(policy, ids, sampled, ends), atol=1e-4)

    if teachers_end == END_OF_TEXT:  # and a policy that only stops at <|im_end|>
        for sample in distil(worker, groups)[0]:
            ids, sampled = sample.token_ids, sample.sampled
            taught = np.where(ids[sampled] == END_OF_TEXT, -20, with_one_end(teacher, ids, sampled, ends))
            np.testing.assert_allclose(sample.advantage, taught - sample.old_logprobs, atol=1e-4)


@pytest.mark.slow
def test_under_gae_the_teacher_counts_after_whitening_and_outside_the_returns(tiny_model, tmp_path):
    settings = {"teacher.name": str(tiny_model("qwen2")), "algo.advantage": "gae"}
    worker, groups = make_worker(tiny_model("qwen3"), settings, tmp_path), branched_groups(3)
    alone = grpo_samples(worker.learner, groups)
    samples, advantages, _ = distil(worker, groups)
    np.testing.assert_array_equal(target_columns(samples)["returns"], target_columns(alone)["returns"])

    teacher, without = torch_model(tiny_model("qwen2")), noted(groups, alone)
    for sample in alone:
        sample.advantage = per_id(teacher, sample.token_ids.tolist())[sample.sampled] - sample.old_logprobs
    assert without.std() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(advantages, without + noted(groups, alone), atol=1e-4)


@pytest.mark.slow
def test_an_export_that_holds_only_an_adapter_teaches_on_its_own_base(tiny_model, tmp_path):
    lora = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    teacher, groups = peft.get_peft_model(torch_model(tiny_model("qwen2")), lora), branched_groups(3)
    teacher.save_pretrained(tmp_path / "export" / "adapter")
    worker = make_worker(tiny_model("qwen3"), {"teacher.name": str(tmp_path / "export")}, tmp_path)
    of_rewards = flat(flat(plain.advantages(group, "grpo") for group in groups))
    wanted = of_rewards + gaps(teacher, torch_model(tiny_model("qwen3")), groups)
    np.testing.assert_allclose(distil(worker, groups)[1], wanted, atol=1e-4)

    shutil.copytree(tiny_model("qwen2"), tmp_path / "export", dirs_exist_ok=True)
    assert find_teacher(worker.learner.config, tmp_path).adapter is None, "a whole export has it merged in"


@pytest.mark.soak
def test_a_quantised_teacher_is_packed_and_close_to_the_whole_one(tiny_model, tmp_path):
    settings, groups = {"teacher.name": str(tiny_model("qwen3")), "teacher.quantise": "int8"}, branched_groups(3)
    worker = make_worker(tiny_model("qwen3"), settings, tmp_path)
    samples, *_ = distil(worker, groups)
    assert "layers.mlp.up_proj.codes" in worker.teacher.weights
    taught = finish(worker.teach(samples)).logprobs
    assert 1e-4 < np.abs(taught - target_columns(samples)["old_logprobs"]).mean() < 0.03


def refusal(teacher):
    with pytest.raises(UserError) as caught:
        check_teacher(resolve({"model.name": "random:qwen3", "teacher.name": str(teacher)}), byte_tokenizer())
    return str(caught.value)


def test_another_tokenizer_is_refused_without_any_weights(tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3") / "config.json", tmp_path)
    (tokenizer := byte_tokenizer()).add_tokens(["<extra>"])
    tokenizer.save_pretrained(tmp_path)
    assert "'<extra>' has no id in the policy's and id 265 in the teacher's" in refusal(tmp_path)

    byte_tokenizer().save_pretrained(tmp_path)
    check_teacher(resolve({"teacher.name": str(tmp_path)}), byte_tokenizer())
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved | {"normalizer": {"type": "Lowercase"}}))
    assert "other ids for the same text" in refusal(tmp_path)


def test_what_is_no_model_is_refused_under_the_teachers_name(tiny_model, tmp_path):
    assert refusal(tmp_path / "absent").startswith("teacher.name: there is no folder")
    (tmp_path / "metrics.jsonl").touch()
    assert "Give the export/ folder" in refusal(tmp_path)
    model = peft.get_peft_model(torch_model(tiny_model("qwen3")), peft.LoraConfig(target_modules=["v_proj"]))
    model.save_pretrained(adapter := tmp_path / "moved")
    saved = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(saved | {"base_model_name_or_path": str(tmp_path / "a")}))
    assert "needs its base_model_name_or_path, but there is no folder" in refusal(adapter)


def test_sft_alone_looks_for_no_teacher(tmp_path):
    config = resolve({"teacher.name": str(tmp_path / "absent"), "train.steps": 0})
    check_teacher(config, byte_tokenizer())
    assert find_teacher(config, tmp_path) is None


def assert_first_step_is_distilled(workdir, teacher, count):
    policy, teacher, every = torch_model(workdir / "random_model"), torch_model(teacher), []
    for line in episodes(workdir)[:count]:
        gap = (per_id(teacher, line["token_ids"]) - per_id(policy, line["token_ids"])) * line["sampled"]
        np.testing.assert_allclose(line["advantages"], gap, atol=1e-4)
        assert line["reward"] == 0
        every += gap[np.flatnonzero(line["sampled"])].tolist()
    first = metrics(workdir)[0]
    assert first["teacher/kl"] == pytest.approx(-np.mean(every), abs=1e-4)
    assert first["grad_norm"] > 0 and first["time/teacher"] > 0 and first["time/update"] > 0


SMALL_RUN = NO_REWARDS | {"rollout.group_size": 1, "sft.steps": 0, "eval.enabled": "false", "algo.kl_coef": 0}


@pytest.mark.slow
def test_a_run_learns_from_a_teacher_alone_in_groups_of_one(tiny_model, tmp_path):
    train(tmp_path, SMALL_RUN | {"teacher.name": tiny_model("llama")})
    assert_first_step_is_distilled(tmp_path, tiny_model("llama"), 2)


@pytest.mark.soak
def test_so_does_one_on_two_processes(tiny_model, tmp_path):
    settings = SMALL_RUN | {"teacher.name": tiny_model("llama"), "rollout.engine": "vllm"}
    command = [*script("local"), "--processes=2", "--config=smoke", *flags(settings)]
    with Started(command, tmp_path, OUTPUT_DIR="run", MODEL_NAME="random:qwen3") as run:
        run.finish(0)
    assert_first_step_is_distilled(tmp_path / "run", tiny_model("llama"), 2)


@pytest.mark.soak
def test_the_quickstarts_sft_model_learns_its_task_from_the_trained_one_without_rewards(tmp_path):
    student = NO_REWARDS | {"env.turn_reward_weights": "", "teacher.name": tmp_path / "teacher" / "export"}
    for name, settings in (("teacher", {}), ("student", student)):
        finish_run(start(tmp_path / name, settings, "quickstart"), timeout=3600)
    before, *_, after = (line["success_rate"] for line in metrics(tmp_path / "student", "eval"))
    assert {line["reward"] for line in episodes(tmp_path / "student")} == {0}
    assert before < 0.2 and after > 0.7
