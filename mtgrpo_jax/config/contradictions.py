"""Settings that are valid alone and make no sense together."""

import re
from collections.abc import Iterator

from mtgrpo_jax.config.sections import Config, DataConfig, TeacherConfig


def contradictions(config: Config) -> Iterator[str]:
    algo, env, rollout = config.algo, config.env, config.rollout
    for name, rewards, weights in (
        ("reward", env.rewards, env.reward_weights),
        ("turn_reward", env.turn_rewards, env.turn_reward_weights),
        ("group_reward", env.group_rewards, env.group_reward_weights),
    ):
        if weights and len(weights) != len(rewards):
            yield f"env.{name}_weights has {len(weights)} values, but env.{name}s has {len(rewards)}."
    for name, phase in (("sft", config.sft), ("train", config.train)):
        if phase.steps is not None and phase.epochs is not None:
            yield f"{name}.steps and {name}.epochs are both set. Set one of them to None."
    if not (env.rewards or env.turn_rewards or env.group_rewards or config.teacher.is_set):
        yield "env.rewards and env.turn_rewards are both empty, so there is nothing to learn from."
    if config.model.lora_rank and not config.model.lora_targets:
        yield "model.lora_targets is empty. Name some projections, or set model.lora_rank=0 to train all weights."
    if config.model.quantise != "none" and not config.model.lora_rank:
        yield f"model.quantise={config.model.quantise} freezes the model, so it needs model.lora_rank above 0."
    if (algo.offload_reference or algo.reference != "frozen") and not algo.kl_coef:
        given = "algo.offload_reference" if algo.offload_reference else f"algo.reference={algo.reference}"
        yield f"{given} does nothing with algo.kl_coef=0, which keeps no reference. Try algo.kl_coef=0.01."
    if config.sft.lora_dropout and not config.model.lora_rank:
        yield "sft.lora_dropout needs LoRA, but model.lora_rank is 0."
    if rollout.group_size == 1 and algo.advantage != "gae" and config.train.runs and not config.teacher.is_set:
        yield f"algo.advantage={algo.advantage} compares episodes, so rollout.group_size=1 gives no signal."
    if algo.minibatches > config.train.groups_per_step:
        yield f"algo.minibatches={algo.minibatches} is more than train.groups_per_step={config.train.groups_per_step}."
    if algo.critic_warmup and algo.advantage != "gae":
        yield f"algo.critic_warmup needs the value head of algo.advantage=gae, not {algo.advantage}."
    if algo.advantage == "gae" and algo.replace_rounds:
        yield "algo.advantage=gae learns from groups with equal rewards too. Set algo.replace_rounds=0."
    if algo.advantage == "outcome" and not (env.rewards or env.group_rewards or config.teacher.is_set):
        yield "algo.advantage=outcome ignores turn rewards, and env.rewards is empty."
    if config.model.attention == "cudnn" and config.model.dtype == "float32":
        yield "model.attention=cudnn needs model.dtype=bfloat16."
    if config.model.attention == "triton" and not config.model.kernels:
        yield "model.attention=triton needs model.kernels=true."
    if config.vllm.urls and rollout.engine != "vllm":
        yield "vllm.urls is set, but rollout.engine is jax. Set rollout.engine=vllm."
    yield from _agent_contradictions(config)
    yield from _programme_contradictions(config)


def _agent_contradictions(config: Config) -> Iterator[str]:
    env = config.env
    if env.agent and env.agent_command:
        yield "env.agent and env.agent_command are both set. Keep one of them."
    if env.max_agents and not env.has_agent:
        yield "env.max_agents does nothing without env.agent or env.agent_command."
    if config.rollout.shorten_results and env.has_agent:
        yield "rollout.shorten_results is for our own loop. Your agent keeps its history itself."
    try:
        re.compile(env.agent_tool_error)
    except (re.error, OverflowError, RecursionError) as error:
        yield f"env.agent_tool_error is no regular expression ({error})."


def _programme_contradictions(config: Config) -> Iterator[str]:
    """Those of the mix, the curriculum, the judge and the teacher."""
    judge, teacher = config.judge, config.teacher
    if config.data.mix and config.data.train:
        yield "data.mix takes the place of data.train, and both are set. Keep one of them."
    if config.data.revisit != DataConfig.revisit and not config.data.retire_after:
        yield "data.revisit does nothing without data.retire_after."
    if config.eval.enabled and config.eval.max_tasks < (count := len(config.data.held_out)):
        yield f"eval.max_tasks={config.eval.max_tasks} leaves no task for some of the {count} sources of data.eval."
    if "judge" not in config.env.group_rewards and (judge.url or judge.model or judge.rubric):
        yield "The judge's settings do nothing unless env.group_rewards names judge."
    if teacher.name and teacher.url:
        yield "teacher.name and teacher.url are both set. Keep one of them."
    if teacher.url and config.rollout.temperature != 1:
        yield "teacher.url needs rollout.temperature=1, since vLLM scores a prompt at that temperature."
    if teacher.quantise != "none" and not teacher.name:
        yield "teacher.quantise does nothing without teacher.name."
    if teacher.coef != TeacherConfig.coef and not teacher.is_set:
        yield "teacher.coef does nothing without teacher.name or teacher.url."
