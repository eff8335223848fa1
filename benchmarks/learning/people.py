"""A made-up corpus about people, questions on which the query matters, and a tiny model with a weak warm start.

A question names two people: one asks, and it is about the other. A search returns one passage, so only the second
person's full name is sure to find the answer.
"""

import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from mtgrpo_jax.model.files.random_model import byte_tokenizer

_FIRST_NAMES = "Ada Ben Cleo Dan Eve Finn Gus Hana Ivo June Kai Lena Max Nia Otto Pia Quin Rosa Sam Tess"
_LAST_NAMES = "Abel Byrne Cole Diaz Egan Frost Gray Hale Imai Jung Kerr Lund Moss Nash Ortiz Pike Reed Shaw Toth Vega"
PEOPLE = [f"{first} {last}" for first, last in itertools.product(_FIRST_NAMES.split(), _LAST_NAMES.split())]
_CITIES = "Oslo Lima Rome Cairo Tokyo Quito Paris Delhi Perth Accra Seoul Berne"
_JOBS = "baker nurse pilot judge miner clerk tailor farmer singer driver painter teacher"
_PETS = "cat dog hen goat frog duck pony crab mouse snake parrot rabbit"
FACTS = {"city": _CITIES.split(), "job": _JOBS.split(), "pet": _PETS.split()}
DEMONSTRATIONS = 24_000

Row = dict[str, Any]


def draw_facts(lot: random.Random) -> dict[str, str]:
    return {topic: lot.choice(values) for topic, values in FACTS.items()}


def passage(person: str, facts: dict[str, str]) -> str:
    return f"{person}: " + ", ".join(f"{topic} {value}" for topic, value in facts.items())


def question(asker: str, person: str, topic: str) -> str:
    return f"{asker} asks for the {topic} of {person}."


def demonstration(lot: random.Random, people: list[str]) -> Row:
    """Half search, a quarter of those with the right query, and a third of those then give the fact that was asked for.

    The facts are drawn anew each time, so SFT teaches none of the corpus.
    """
    (asker, person), topic = lot.sample(people, 2), lot.choice(list(FACTS))
    asked = {"role": "user", "content": question(asker, person, topic)}
    if lot.random() < 1 / 2:
        return {"messages": [asked, {"role": "assistant", "content": lot.choice(FACTS[topic])}]}
    query = lot.choice([person, asker, *person.split()])
    found, facts = lot.choice([each for each in PEOPLE if query in each]), draw_facts(lot)
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
    replies = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "search", "content": passage(found, facts)},
        {"role": "assistant", "content": lot.choice(list(facts.values()))},
    ]
    return {"messages": [asked, *replies]}


def write_data(folder: Path) -> None:
    """Each split asks about other people, three questions for each."""
    lot = random.Random(0)
    facts = {person: draw_facts(lot) for person in PEOPLE}
    _write(folder / "corpus.jsonl", ({"text": passage(person, facts[person])} for person in PEOPLE))
    shuffled = lot.sample(PEOPLE, len(PEOPLE))
    splits = {"train": shuffled[:240], "validation": shuffled[240:300], "test": shuffled[300:]}
    for split, people in splits.items():
        rows = []
        for person, topic in itertools.product(people, FACTS):
            asker = lot.choice([other for other in people if other != person])
            rows.append({"prompt": question(asker, person, topic), "answer": facts[person][topic]})
        _write(folder / f"{split}.jsonl", rows)
    _write(folder / "demonstrations.jsonl", (demonstration(lot, splits["train"]) for _ in range(DEMONSTRATIONS)))


def write_model(folder: Path) -> None:
    """A two-layer Qwen3 with random weights, whose tokenizer has a token for each word of the task."""
    words = [*_FIRST_NAMES.split(), *_LAST_NAMES.split(), *FACTS, *itertools.chain(*FACTS.values())]
    plain = byte_tokenizer()
    fixed = '{"name": "search", "arguments": {"query": ""}}\nuser\nassistant\n asks for the of'
    tokenizer = plain.train_new_from_iterator([fixed, *(f"{word}\n {word}" for word in words)], vocab_size=2048)
    tokenizer.add_tokens(list(plain.get_added_vocab()))
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write(file: Path, rows: Iterable[Row]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
