"""Tokenising word by word, and decoding byte by byte, give what the tokenizer itself gives."""

import itertools
import json
import random

import pytest
from chat_families import tokenizer_of
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mtgrpo_jax.chat import words
from mtgrpo_jax.chat.tokens import Tokens

AWKWARD = [
    *"  \n\n\r\t\x0b\x1c\x85\xa0\u2028\u3000'''.,-/_\"<>=astAST019",
    *("'ll", "'S", "the", "Word", "1234", "\xe9", "e\u0301", "\u0338", "\u017f", "\u0416", "\u4e2d", "\u0663", "\xb2"),
    *("\U0001f600", "\x00", "\x7f", "\u1100\u1161", "-" * 70),
]


def awkward_texts(count, extra=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*AWKWARD, *extra], k=rng.randint(1, 24))) for _ in range(count)]


def byte_level(**settings):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | settings)


def splitting(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


def changed(**parts):
    backend = Tokenizer.from_str(tokenizer_of("qwen3").backend_tokenizer.to_str())
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


KNOWN = {name: splitting(pattern) for name, pattern in words.PATTERNS.items()} | {
    "GPT-2": byte_level(),
    "SmolLM2": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level()]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_each_known_pattern_splits_wherever_a_text_is_cut_into_words(name):
    def parts(text):
        return [part for part, _ in KNOWN[name].pre_tokenize_str(normalizers.NFC().normalize_str(text))]

    assert words.splits_into_words(changed(pre_tokenizer=KNOWN[name], normalizer=normalizers.NFC()))
    for text in awkward_texts(1500):
        assert list(itertools.chain(*map(parts, words._WORD.findall(text)))) == parts(text), text


def test_the_patterns_are_those_of_transformers():
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    assert words.PATTERNS["Qwen"] == tokenization_qwen2.PRETOKENIZE_REGEX
    assert words.PATTERNS["Qwen3.5"] == tokenization_qwen3_5.PRETOKENIZE_REGEX
    assert words.PATTERNS["Llama 3"] == TikTokenConverter().pattern


def test_a_real_tokenizers_ids_and_texts_stay_the_same_even_while_its_words_are_dropped(monkeypatch):
    monkeypatch.setattr(words, "_KEPT_WORDS", 50)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens, backend, earlier, rng = Tokens(tokenizer), tokenizer.backend_tokenizer, {}, random.Random(0)
    for text in [*awkward_texts(500, ["<|im_end|>"]), json.dumps(AWKWARD), "\u4e2d" * 3000]:
        wanted = backend.encode(text, add_special_tokens=False).ids
        assert tokens.encode(text) == tokens.encode_again(text, earlier) == wanted
        ids = [rng.randrange(rng.choice([300, len(tokenizer) + 9000])) for _ in range(20)]  # mostly not whole UTF-8
        assert tokens.decode(ids) == backend.decode(ids, skip_special_tokens=False)
    assert 0 < len(tokens._words) <= 50


@pytest.mark.parametrize(
    ("parts", "added"),
    [
        ({"pre_tokenizer": byte_level(add_prefix_space=True)}, []),
        ({"pre_tokenizer": byte_level(use_regex=False)}, []),
        ({"pre_tokenizer": splitting(r"\S+\s*")}, []),
        ({"normalizer": normalizers.Strip()}, []),
        ({}, ["the Word", "\u4e2d \xe9"]),
        ({}, [AddedToken("<x>", rstrip=True)]),
    ],
)
def test_any_other_tokenizer_gets_its_text_whole(parts, added):
    backend = changed(**parts)
    backend.add_tokens(added)
    tokens = Tokens(PreTrainedTokenizerFast(tokenizer_object=backend))
    for text in awkward_texts(200, ["the Word", "<x> ", "\u4e2d \xe9"]):
        ids = backend.encode(text, add_special_tokens=False).ids
        assert tokens.encode(text) == ids and tokens.decode(ids) == backend.decode(ids, skip_special_tokens=False)
