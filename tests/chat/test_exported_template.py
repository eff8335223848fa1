"""Served with no arguments, the exported template gives the prompt that the run trained on."""

import copy

import pytest
from chat_families import tokenizer_of
from harmony_tokenizer import harmony_tokenizer

from mtgrpo_jax.chat.chat import Chat

QUESTION = [{"role": "user", "content": "Hi"}]
SWITCHED = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "gptoss"]


def served(tokenizer, template, messages=QUESTION, **arguments):
    return tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False, **arguments
    )


@pytest.mark.parametrize("name", SWITCHED)
def test_the_default_is_the_runs_and_a_caller_can_still_switch(name):
    tokenizer = harmony_tokenizer() if name == "gptoss" else copy.copy(tokenizer_of(name))
    switches = {on: {"enable_thinking": on} for on in (False, True)}
    if name == "gptoss":
        switches = {False: {"reasoning_effort": "low"}, True: {"reasoning_effort": "medium"}}
    prompts = {on: tokenizer.decode(Chat(tokenizer, [], thinking=on).prompt(QUESTION)) for on in (False, True)}
    assert prompts[False] != prompts[True]
    templates = []
    for thinking in (False, True, False):  # each run starts from the last one's export
        tokenizer.chat_template = template = Chat(tokenizer, [], thinking=thinking).template
        assert served(tokenizer, template) == prompts[thinking]
        assert served(tokenizer, template, **switches[not thinking]) == prompts[not thinking]
        templates.append(template)
    assert templates[0] == templates[2]


def test_a_template_without_a_switch_stays_as_it_is():
    assert Chat(tokenizer_of("llama3_1"), [], thinking=False).template == tokenizer_of("llama3_1").chat_template


def test_gpt_oss_reads_a_result_unquoted_in_training_and_when_served():
    chat, result = Chat(tokenizer := harmony_tokenizer(), [], thinking=False), 'Said "no".\nÄ'
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "ask", "arguments": {}}}]}
    message = {"role": "tool", "name": "ask", "content": result}
    wanted = f"<|start|>functions.ask to=assistant<|channel|>commentary<|message|>{result}<|end|><|start|>assistant"
    assert tokenizer.decode(chat.between([message])) == wanted
    assert served(tokenizer, chat.template, [*QUESTION, call, message]).endswith(wanted)
