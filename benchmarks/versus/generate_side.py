"""Episodes from transformers' `generate`: `python -m benchmarks.versus.generate_side WORKLOAD MODEL STEPS OUTPUT`.

Each turn is one call for all episodes that are still going, as in TRL. The model has no adapter, and a tool is a
function call, so both cost it less than they cost us.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.versus.machine import versions
from benchmarks.versus.workloads import TURNS, WORKLOADS, Workload
from mtgrpo_jax.chat.chat import Chat


def play(model: Any, chat: Chat, workload: Workload, numbers: list[int]) -> list[dict[str, Any]]:
    prompts = [chat.prompt(workload.prompt(number)) for number in numbers]
    episodes: list[dict[str, Any]] = [{"token_ids": ids, "sampled": [0] * len(ids)} for ids in prompts]
    going = episodes
    for turns_left in reversed(range(TURNS)):
        replies = _generate(model, chat, workload, [episode["token_ids"] for episode in going])
        asked, going = going, []
        for episode, ids in zip(asked, replies, strict=True):
            requests = chat.read(ids).calls if turns_left and ids[-1] in chat.stop_ids else []
            results = [{"role": "tool", "content": r.problem or workload.result(r.name, r.arguments)} for r in requests]
            added = chat.between(results) if results else []
            if len(episode["token_ids"]) + len(ids) + len(added) >= workload.episode_tokens:
                added = []
            episode["token_ids"] += ids + added
            episode["sampled"] += [1] * len(ids) + [0] * len(added)
            going += [episode] if added else []
        if not going:
            break
    return episodes


def _generate(model: Any, chat: Chat, workload: Workload, contexts: list[list[int]]) -> list[list[int]]:
    longest, stops = max(map(len, contexts)), sorted(chat.stop_ids)
    rows = model.generate(
        input_ids=torch.tensor([stops[:1] * (longest - len(ids)) + ids for ids in contexts]),
        attention_mask=torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in contexts]),
        do_sample=True,
        temperature=workload.temperature,
        top_k=0,
        max_new_tokens=workload.turn_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )[:, longest:].tolist()
    return [row[: next((n + 1 for n, token in enumerate(row) if token in stops), len(row))] for row in rows]


def measure(workload: Workload, folder: str, steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = Chat(AutoTokenizer.from_pretrained(folder), workload.schemas(), thinking=False)
    began, measured = time.time(), []
    for step in range(steps):
        numbers = [step * workload.groups + n for n in range(workload.groups) for _ in range(workload.group_size)]
        start = time.time()
        episodes = play(model, chat, workload, numbers)
        measured.append({"ended": time.time(), "sampling_s": time.time() - start, "episodes": episodes})
    settings, libraries = {"threads": torch.get_num_threads()}, versions("torch", "transformers")
    return {"settings": settings, "libraries": libraries, "first_step_began": began, "steps": measured}


if __name__ == "__main__":
    name, model, steps, output = sys.argv[1:]
    Path(output).write_text(json.dumps(measure(WORKLOADS[name], model, int(steps))), encoding="utf-8")
