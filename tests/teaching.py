"""A real worker with its teacher, and the advantages that they give to episodes."""

import asyncio
import itertools
import types

import jax
import numpy as np
from branched_episodes import in_turn_order
from tiny_models import flat, perturb

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import resolve
from mtgrpo_jax.distributed.hosts import HostGroup
from mtgrpo_jax.learn.passes import finish
from mtgrpo_jax.learn.samples import note_advantages, teacher_gap, to_samples, with_predictions, with_teacher_advantage
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.model.files.source import find_model
from mtgrpo_jax.model.files.teacher_source import find_teacher
from mtgrpo_jax.run.loop import make_distillation
from mtgrpo_jax.run.worker import HostWorker

END_OF_TEXT, IM_END = 256, 258  # in `byte_tokenizer`


def make_worker(policy, settings, scratch, devices=1):
    """Under GAE its weights have moved, so that the values are not 0."""
    config = resolve({"model.name": str(policy), "model.lora_rank": 4, "train.micro_batch_tokens": 128} | settings)
    options = {"devices": jax.devices()[:devices], "teacher": find_teacher(config, scratch)}
    worker = HostWorker(config, find_model(str(policy)), scratch, HostGroup(), sidecar=lambda _: "none", **options)
    if config.algo.advantage == "gae":
        perturb(worker.learner)
    return worker


def end_turns_in_every_way(groups):
    """Turns end with <|endoftext|>, with <|im_end|> and with neither."""
    turns = [(episode, turn) for episode in flat(groups) for turn in episode.turns]
    for (episode, turn), end in zip(turns, itertools.cycle([END_OF_TEXT, IM_END, 7]), strict=False):
        episode.sequences[turn.sequence].token_ids[turn.end - 1] = end


def distil(worker, groups, stop_ids=()):
    """The samples, the scored episodes' advantages in the order of their turns, and the teacher's metrics."""
    config, tokenizer = worker.learner.config, byte_tokenizer()
    chat = Chat(tokenizer, [], thinking=False, stop_ids=stop_ids)
    session = types.SimpleNamespace(worker=worker, serve_during=finish, wait_for=asyncio.run)
    samples = to_samples(groups, config)
    samples = with_predictions(samples, finish(worker.predict(samples)), flat(groups), config.algo)
    logprobs = make_distillation(session, chat, tokenizer).logprobs(samples)
    samples = with_teacher_advantage(samples, logprobs, config.teacher.coef)
    return samples, noted(groups, samples), {"teacher/kl": -teacher_gap(samples, logprobs).mean()}


def noted(groups, samples):
    note_advantages(flat(groups), samples)
    scored = [episode for episode in flat(groups) if episode.scored]
    return np.array(flat(in_turn_order(e, [each.advantages for each in e.sequences]) for e in scored))
