"""Work folders written directly, for what a tiny model would never do or would take hours to."""

import functools
import json
import os
import random
import re
import string

from tokenizers import Tokenizer, models, pre_tokenizers

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.episode import Branch
from mtgrpo_jax.model.files.random_model import byte_tokenizer

LOST = {"reward": 0.0, "success": False}

CHARTED = [
    *("reward/mean", "rewards/exact_match", "turn_rewards/found", "loss", "kl", "entropy", "grad_norm"),
    *("sampler_gap/mean", "learning_rate", "groups/no_signal", "turns/mean", "tools/error_share", "unscored"),
    *("end/answer", "end/max_turns", "time/sync", "time/rollout", "time/update", "speed/tokens_per_s"),
]


def episode(task="t", group=0, index=0, *, parts=([1, 2], [3]), advantage=0.0, logprob=lambda: -0.5, **fields):
    """A record. `parts` are the ids of the prompt, the first turn, what followed it, the second turn, and so on."""
    made = Episode(Task(task, []), group, index, reward=1.0, success=True)
    made.messages = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
    for n, ids in enumerate(parts):
        if n % 2:
            made.turns.append(Turn(len(made.token_ids), len(made.token_ids) + len(ids)))
        made.token_ids += ids
        made.logprobs += [logprob() if n % 2 else 0.0 for _ in ids]
        made.advantages += [advantage if n % 2 else 0.0] * len(ids)
    vars(made).update(fields)
    return made.record()


def format_1(record):
    """The line as earlier releases wrote it."""
    names = "task_id group index messages reward rewards turn_rewards success end_reason fault policy_version"
    return {"format": 1} | {name: record[name] for name in f"{names} token_ids sampled logprobs advantages".split()}


def said(role, content):
    return {"role": role, "content": content}


@functools.cache
def _byte_ids(text):
    return byte_tokenizer().encode(text)


def agent_episode(group, index, name="found", **fields):
    """The first sequence has turns 1 and 4, a sub-agent turn 2, and a branch off the first turn's reply turn 3."""
    made = Episode(Task("row-2", [], extra={"db": "shop", "queries": [index, 2**60 + 1]}, source="sql"), group, index)
    made.branches = [Branch(), Branch()]
    asked = [said("user", "How many orders?"), said("assistant", "Ask the helper.")]
    calls = [
        (0, asked, "<q>", "ask"),
        (1, [said("system", "You count."), said("user", "Count them."), said("assistant", "Seven.")], "<sub>", "7"),
        (2, [*asked, said("user", "Be brief."), said("assistant", "Brief.")], "<q>ask<brief>", "ok"),
        (0, [said("user", "It says seven."), said("assistant", "There are 7.")], "<said>", "end"),
    ]
    for place, (number, messages, given, sampled) in enumerate(calls):
        sequence = made.sequences[number]
        start = len(sequence.token_ids) + len(given)
        made.turns.append(Turn(start, start + len(sampled), sequence=number))
        sequence.messages += messages
        sequence.token_ids += _byte_ids(given + sampled)
        sequence.logprobs += [0.0] * len(given) + [-0.00001234] * len(sampled)
        sequence.advantages += [0.0] * len(given) + [place + 1.0] * len(sampled)
    made.turns[1].reward, made.turns[1].rewards = 0.25, {name: 1.0, "polite": 0.0}
    made.reward, made.rewards, made.success, made.given_answer = 0.5, {"judge": 0.5}, True, "7 orders"
    made.notes = {"judge": {"reason": "Right, but slow.", "prompt_tokens": 812, "completion_tokens": 40}}
    vars(made).update(fields)
    return made.record()


def write_programme(workdir):
    """500 steps on a mix, after SFT and resumed twice. Its first evaluation and step are of format 1."""

    def of(source, *arguments, **fields):
        return episode(*arguments, **fields) | {"source": source}

    def evaluation(wins):
        return [of("test", f"row-{n}", n, **({} if n >= 20 - wins else LOST)) for n in range(20)]

    def line(step):
        sql, chat = step / 500, 0.25
        return {
            **{"step": step, "phase": "grpo", "success_rate": (3 * sql + chat) / 4, "episodes": 4},
            **{"reward/mean": 0.5, "reward/with_turns": 0.75, "turn_rewards/found": 1, "branches/mean": step % 3},
            **{"teacher/kl": 1 / step, "tasks/retired": step // 10, "judge/prompt_tokens": 800 + step % 50},
            **{"sources/sql/success_rate": sql, "sources/sql/reward": 2 * sql, "sources/sql/episodes": 3},
            **{"sources/a/chat/success_rate": chat, "sources/a/chat/reward": chat, "sources/a/chat/episodes": 1},
        }

    wins = {step: 4 + step // 50 for step in range(0, 501, 50)}
    metrics = [{"step": step, "phase": "sft", "loss": 1 / step} for step in range(1, 11)]
    metrics += map(line, range(1, 501))
    metrics += [{"step": step, "phase": "eval", "success_rate": n / 20, "episodes": 20} for step, n in wins.items()]
    training = {step: [of("sql", f"row-{3 + step % 5}", step)] for step in range(1, 500)}
    training[1] = [format_1(episode("old", 1) | {"turn_rewards": [0.25]})]
    training[300] += [of("a/chat", "row-2", 1000, index, **LOST) for index in range(2)]
    training[500] = [agent_episode(500, 0), agent_episode(500, 1, **LOST), agent_episode(500, 2, **LOST)]
    held_out = {step: evaluation(n) for step, n in wins.items()}
    held_out[0] = list(map(format_1, held_out[0]))
    write_run(workdir, metrics, training, held_out)
    settings = {"model.name": "random:qwen3"}
    for number, changed in ((0, {}), (4, {"sft.learning_rate": 0.5}), (260, {"optim.learning_rate": 0.001})):
        write_config(workdir, resolve(settings := settings | changed), str, number)
    return workdir


def tool_turn(name, arguments, result, thinking=""):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "reasoning_content": thinking, "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
    ]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_run(workdir, metrics=(), training=(), held_out=(), model="random:qwen3", **settings):
    """`training` and `held_out` map steps to records."""
    write_lines(workdir / "config.json", [{"format": 1, "model": {"name": model}, **settings}])
    write_lines(workdir / "metrics.jsonl", metrics)
    for folder, steps in (("episodes", training), ("eval", held_out)):
        for step, records in dict(steps).items():
            write_lines(workdir / folder / f"step_{step:06d}.jsonl", records)
    return workdir


def page_data(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text())[1])


def write_long_run(workdir, steps=1000):
    """Each step has 8 groups of 8 episodes of 1,500 tokens, and every 50th an evaluation of 256.

    The text is random words, which compress worse than prose. To spare the disk, steps are links to two files.
    """
    lot = random.Random(0)
    words = list(dict.fromkeys("".join(lot.choices(string.ascii_lowercase, k=5)) for _ in range(5000)))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["a", *words])}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (workdir / "export").mkdir(parents=True)
    tokenizer.save(str(workdir / "export" / "tokenizer.json"))

    def group(number, size):
        prompt = lot.choices(range(len(words)), k=500)
        for index in range(size):
            parts = [prompt, *(lot.choices(range(len(words)), k=count) for count in (300, 400, 300))]
            question, thinking, result, answer = map(tokenizer.decode, parts)
            messages = [{"role": "user", "content": question}, *tool_turn("search", {"q": "x"}, result, thinking)]
            messages.append({"role": "assistant", "content": answer})
            won = lot.random() < 0.5
            figures = {"advantage": lot.gauss(0, 1), "logprob": lambda: -lot.expovariate(1), "reward": float(won)}
            yield episode(f"task-{number}", number, index, parts=parts, messages=messages, success=won, **figures)

    def line(phase, step):
        figures = {name: lot.random() for name in [*CHARTED, *(f"other/{n}" for n in range(25))]} | {"time/step": 30}
        return {"step": step, "phase": phase, "success_rate": step / steps * lot.uniform(0.7, 1)} | figures

    evaluated = range(0, steps + 1, 50)
    write_run(
        workdir,
        [line("grpo", step) for step in range(1, steps + 1)] + [line("eval", step) for step in evaluated],
        training={1: [record for number in range(8) for record in group(number, 8)]},
        held_out={0: [record for number in range(256) for record in group(number, 1)]},
    )
    for folder, (first, *others) in (("episodes", range(1, steps + 1)), ("eval", evaluated)):
        for step in others:
            os.link(workdir / folder / f"step_{first:06d}.jsonl", workdir / folder / f"step_{step:06d}.jsonl")
    return workdir
