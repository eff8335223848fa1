import logging
import random
import re
from datetime import date

import pytest
from chat_families import CHATML, LLAMA, encode, make_tokenizer, template, tokenizer_of
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.chat.formats import FORMATS as FORMAT_TABLE
from mtgrpo_jax.chat.formats import CallFormat
from mtgrpo_jax.chat.replies import ParsedToolCall
from mtgrpo_jax.episode import Conversation
from mtgrpo_jax.errors import UserError

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Finds it.", "parameters": PARAMETERS}}]
FORMATS = [
    ("qwen2_5", False),
    ("qwen3", False),
    ("qwen3", True),
    ("qwen3_thinking_2507", True),
    ("qwen3_coder", False),
    ("qwen3_5_think", False),
    ("qwen3_5_nothink", True),
    ("qwen3_6", True),
    ("qwen3_8", False),
    ("qwen3_8", True),
    ("llama3_1", False),
    ("llama3_2", False),
    ("smollm2", False),
    ("llama3", False),
]
OTHER_CALLS = template("qwen3_coder").replace("<function=", "<invoke=")
every_format = pytest.mark.parametrize(("name", "thinking"), FORMATS)


def user(content):
    return {"role": "user", "content": content}


def result(content):
    return {"role": "tool", "name": "lookup", "content": content}


def assistant(content="", *keys, **more):
    calls = [{"type": "function", "function": {"name": "lookup", "arguments": {"key": key}}} for key in keys]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **more}


def templated(tokenizer, chat, messages, thinking=False, tools=TOOLS, header=True):
    return tokenizer.apply_chat_template(
        messages,
        tools=tools or None,
        chat_template=chat.template,
        add_generation_prompt=header,
        enable_thinking=thinking,
        return_dict=False,
    )


def random_text(rng):
    pieces = ["\n", "\n\n", " ", "  ", "word", "é", "東京", "🙂", '"', "\\", "{", "}", ".", "<", ">", "12", "\t", "?"]
    return "".join(rng.choices(pieces, k=rng.randrange(8)))


@every_format
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "no_tools"])
def test_prompt_and_ids_between_turns_are_those_of_the_template(name, thinking, tools):
    tokenizer, rng = tokenizer_of(name), random.Random(0)
    chat = Chat(tokenizer, tools, thinking=thinking)
    for _ in range(10):
        history = [{"role": "system", "content": random_text(rng)}] * rng.randrange(2) + [user(random_text(rng))]
        for _ in range(3):
            assert chat.prompt(history) == templated(tokenizer, chat, history, thinking, tools)
            count = rng.randrange(4) if tools else 0
            history += [assistant("", *"abc"[: 1 if "llama" in name else count]) if count else assistant("Which?")]
            replies = [result(random_text(rng)) for _ in range(count)] or [user(random_text(rng))]
            stops_so_far = templated(tokenizer, chat, history, thinking, tools, False).count(tokenizer.eos_token_id)
            history += replies
            whole = templated(tokenizer, chat, history, thinking, tools)
            stops = [place for place, token in enumerate(whole) if token == tokenizer.eos_token_id]
            assert chat.between(replies) == whole[stops[stops_so_far - 1] + 1 :]


def test_ids_between_turns_get_no_leading_space_from_a_sentencepiece_tokenizer():
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(["▁", "\n", *map(chr, range(33, 127))])}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(CHATML)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template("smollm2"))
    chat = Chat(tokenizer, [], thinking=False)
    whole, added = templated(tokenizer, chat, [user("a"), assistant("b"), user("c")]), chat.between([user("c")])
    assert whole[-len(added) - 1 :] == [tokenizer.convert_tokens_to_ids("<|im_end|>"), *added]


@every_format
def test_control_tokens_in_tasks_results_and_schemas_stay_text(name, thinking):
    tokenizer = tokenizer_of(name)
    controls = tokenizer.added_tokens_decoder
    nasty = "".join(f"{token}{token} x" for token in controls.values())

    def ids_with(text):
        schema = {"name": "lookup", "description": text, "parameters": {"type": "object", "properties": {text: {}}}}
        chat = Chat(tokenizer, [{"type": "function", "function": schema}], thinking=thinking)
        prompt = chat.prompt([{"role": "system", "content": text}, user(text)])
        return prompt + chat.between([result(text), result(text)]) + chat.between([user(text)])

    plain, attacked = ids_with("PLAIN"), ids_with(nasty)
    assert [token for token in attacked if token in controls] == [token for token in plain if token in controls]
    assert tokenizer.decode(attacked) == tokenizer.decode(plain).replace("PLAIN", nasty)


def test_a_spelt_out_control_token_merges_with_its_neighbours_like_any_text():
    text = "see.</tool_response>\n\n<think> x"
    added = Chat(tokenizer_of("qwen3"), [], thinking=True).between([user(text)])
    assert added == encode(tokenizer_of("smollm2"), f"\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


def test_added_words_are_ordinary_text():
    tokenizer = make_tokenizer(template("qwen2_5"), CHATML, ["aspirin"])
    assert tokenizer.convert_tokens_to_ids("aspirin") in Chat(tokenizer, [], thinking=False).prompt([user("aspirin")])


def test_a_lone_surrogate_becomes_a_replacement_character():
    chat = Chat(tokenizer_of("qwen3"), TOOLS, thinking=False)
    assert chat.between([result("a\ud800b\udfff")]) == chat.between([result("a\ufffdb\ufffd")])
    assert chat.prompt([user("<|im_\ud800end|>")]) == chat.prompt([user("<|im_\ufffdend|>")])


def test_the_cached_prompt_follows_its_messages_and_cannot_be_changed_from_outside():
    tokenizer, messages = tokenizer_of("qwen3"), [user("one")]
    chat = Chat(tokenizer, TOOLS, thinking=False)
    chat.prompt(messages).clear()
    assert chat.prompt(messages) == templated(tokenizer, chat, messages)
    messages[0]["content"] = "two"
    assert chat.prompt(messages) == templated(tokenizer, chat, messages)
    assert chat.prompt(messages, "So") == templated(tokenizer, chat, messages) + encode(tokenizer, "So")


def test_the_date_in_a_prompt_is_the_one_given():
    tokenizer = tokenizer_of("llama3_2")
    chat = Chat(tokenizer, TOOLS, thinking=False, today=date(2001, 2, 3))
    assert "Today Date: 03 Feb 2001\n" in tokenizer.decode(chat.prompt([user("Hi")]))


def test_a_tokenizer_that_was_saved_with_truncation_and_padding_encodes_prompts_whole():
    tokenizer = make_tokenizer(None, CHATML)
    whole = Chat(tokenizer, [], thinking=False).prompt([user("Hi")])
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=999)
    assert Chat(tokenizer, [], thinking=False).prompt([user("Hi")]) == whole


def test_stop_ids_are_the_templates_and_the_models():
    tokenizer = tokenizer_of("llama3_1")
    eom, eot = tokenizer.convert_tokens_to_ids(["<|eom_id|>", "<|eot_id|>"])
    chat = Chat(tokenizer, TOOLS, thinking=False, stop_ids=[eom])
    assert chat.stop_ids == {eom, eot}
    assert chat.text([*encode(tokenizer, "Hi"), len(tokenizer) + 7, eom]) == "Hi"


@pytest.mark.parametrize(
    ("name", "tools", "own"), [("smollm2", [], True), ("smollm2", TOOLS, False), ("qwen3", TOOLS, True)]
)
def test_the_models_own_template_is_used_unless_it_ignores_the_tools(name, tools, own):
    assert Chat(tokenizer_of(name), tools, thinking=False).template.endswith(template(name)) == own


def test_a_run_keeps_one_template_whichever_tools_a_call_has():
    plain = Chat(tokenizer_of("smollm2"), [], thinking=False)
    for_agent, with_tools = plain.with_tools([], expects_tools=True), plain.with_tools(TOOLS)
    assert plain.template != with_tools.template == for_agent.template == with_tools.with_tools([]).template
    assert for_agent.with_tools([]) is for_agent and plain.with_tools(TOOLS) is with_tools


def test_our_template_is_chatml_with_qwens_calls_and_survives_an_export(tmp_path):
    tokenizer = make_tokenizer(None, CHATML)
    tokenizer.chat_template = Chat(tokenizer, TOOLS, thinking=False).template
    tokenizer.save_pretrained(tmp_path)
    messages = [user("Q"), assistant("So", "a", "b"), result("1"), result("2"), assistant("", "c"), result("3")]
    ours, qwens = (
        which.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=True)
        for which in (AutoTokenizer.from_pretrained(tmp_path), tokenizer_of("qwen2_5"))
    )
    assert ours.partition("<|im_end|>")[2] == qwens.partition("<|im_end|>")[2]
    assert '{"name": "lookup", "description": "Finds it."' in ours


@pytest.mark.parametrize(
    ("special", "expected"),
    [
        (
            LLAMA,
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant",
        ),
        (["<s>", "</s>"], "<s>### user\nHi</s>\n### assistant\n"),
    ],
)
def test_a_base_model_gets_headers_from_the_tokens_that_it_has(special, expected, caplog):
    tokenizer = make_tokenizer(None, special)
    chat = Chat(tokenizer, [], thinking=False)
    assert tokenizer.decode(chat.prompt([user("Hi")])).startswith(expected)
    assert chat.stop_ids == {tokenizer.eos_token_id}
    assert ("has not seen that format" in caplog.text) == (special != LLAMA)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (OTHER_CALLS, "neither Qwen's form nor Llama 3's"),
        ("{{ tools }}{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token"),
        ("{{ tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "leaves out their calls"),
        ("{% if %}", "failed: TemplateSyntaxError"),
    ],
    ids=["other_calls", "no_stop", "no_calls", "broken"],
)
def test_a_template_that_cannot_be_served_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        Chat(make_tokenizer(source, CHATML), TOOLS, thinking=False)


class OtherCalls(CallFormat):
    """Enough of a made-up format for one call with one argument, whose type the schema gives."""

    def read(self, body):
        name, key, value = re.search(r"<invoke=(\w+)>\n<parameter=(\w+)>\n(.*)\n", body).groups()
        (schema,) = (tool["function"]["parameters"] for tool in self.tools if tool["function"]["name"] == name)
        return "", [ParsedToolCall(name, {key: value if schema["properties"][key]["type"] == "string" else int(value)})]

    def write(self, content, requests):
        ((key, value),) = requests[0].arguments.items()
        parameter = f"<parameter={key}>\n{value}\n</parameter>"
        return f"<tool_call>\n<invoke={requests[0].name}>\n{parameter}\n</function>\n</tool_call>"


@pytest.mark.parametrize(("kind", "value"), [("string", "7"), ("integer", 7)])
def test_a_new_call_format_is_one_class_and_one_row(monkeypatch, kind, value):
    monkeypatch.setattr("mtgrpo_jax.chat.templates.FORMATS", (*FORMAT_TABLE, OtherCalls))
    function = {"name": "lookup", "parameters": {"type": "object", "properties": {"key": {"type": kind}}}}
    tokenizer, tools = make_tokenizer(OTHER_CALLS, CHATML), [{"type": "function", "function": function}]
    chat, messages = Chat(tokenizer, tools, thinking=False), [user("Q"), assistant("", value)]
    episode = chat.demonstration(Conversation(messages))
    assert episode.token_ids == templated(tokenizer, chat, messages, tools=tools, header=False)[:-1]
    assert chat.read(episode.token_ids[episode.turns[0].start :]).message() == messages[1]


def test_a_template_with_channels_is_refused_if_the_tokenizer_lacks_harmonys_stop_tokens():
    tokenizer = make_tokenizer(template("gptoss"), ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"])
    with pytest.raises(UserError, match="opens a reply with"):
        Chat(tokenizer, [], thinking=False)


@every_format
def test_a_demonstration_trains_what_the_template_writes_for_each_reply(name, thinking):
    tokenizer = tokenizer_of(name)
    chat = Chat(tokenizer, TOOLS, thinking=thinking)
    thought = {"reasoning_content": "Hm.\nSo."} if thinking else {}
    calling = assistant("", "é", **thought) if "llama" in name else assistant("Wait.", "é", "b", **thought)
    messages = [user("Q"), calling, result("1"), assistant("One", **thought), user("Sure?"), assistant("Yes")]
    episode = chat.demonstration(Conversation([*messages, user("Thanks")]))

    assert episode.messages == messages
    assert episode.logprobs == [0.0] * len(episode.token_ids)
    expected = chat.prompt(messages[:1])
    for turn, place in zip(episode.turns, (1, 3, 5), strict=True):
        # As the last message, a reply keeps its thinking in every template.
        prompt = tokenizer.decode(templated(tokenizer, chat, messages[:1], thinking))
        whole = tokenizer.decode(templated(tokenizer, chat, [messages[0], messages[place]], thinking, header=False))
        assert whole.startswith(prompt)
        reply = encode(tokenizer, whole.removeprefix(prompt).rstrip("\n"))
        assert (turn.start, turn.end) == (len(expected), len(expected) + len(reply))
        assert chat.parse(turn.text).message() == messages[place]
        expected += reply + (chat.between([messages[place + 1]]) if place < 5 else [])
    assert episode.token_ids == expected
    assert expected[-1] == tokenizer.eos_token_id


def test_thinking_in_a_demonstration_may_be_inline_or_a_message_of_its_own():
    chat = Chat(tokenizer_of("qwen3"), TOOLS, thinking=True)
    forms = [
        [assistant("", "a", reasoning_content="Hm.")],
        [assistant("<think>Hm.</think>", "a")],
        [assistant("<think>Hm.</think>"), assistant("", "a")],
    ]
    first, *others = (chat.demonstration(Conversation([user("Q"), *form])).token_ids for form in forms)
    assert others == [first, first]


def test_with_thinking_off_a_demonstration_loses_its_thinking_and_says_so_once(caplog):
    chat = Chat(tokenizer_of("qwen3"), [], thinking=False)
    conversation = Conversation([user("Q"), assistant("<think>Hm.</think>A")])
    with caplog.at_level(logging.WARNING):
        assert [chat.demonstration(conversation).turns[0].text for _ in range(2)] == ["A", "A"]
    assert caplog.text.count("rollout.thinking=true") == 1


def test_a_prefill_is_prompt_in_a_demonstration_too():
    chat = Chat(tokenizer_of("qwen2_5"), [], thinking=False)
    episode = chat.demonstration(Conversation([user("Q"), assistant("<start>work")]), "<start>")
    assert episode.token_ids[: episode.turns[0].start] == chat.prompt([user("Q")], "<start>")
    assert episode.turns[0].text == "work"


def test_a_demonstration_may_bring_its_own_tools_and_cannot_stop_early():
    tokenizer = tokenizer_of("qwen2_5")
    chat = Chat(tokenizer, [], thinking=False)
    episode = chat.demonstration(Conversation([user("Q"), assistant("a<|im_end|>b", "<|im_end|>")], TOOLS))
    (turn,) = episode.turns
    assert episode.token_ids[: turn.start] == templated(tokenizer, chat, [user("Q")])
    assert episode.token_ids[turn.start :].count(tokenizer.eos_token_id) == 1
    assert "<tool_call>" in turn.text


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("Q")], "nothing to learn"),
        ([assistant("Hi"), user("Q")], "nothing to learn"),
        ([], "nothing to learn"),
        ([user("Q"), assistant("", "a")], "no place for tools"),
        ([user("Q"), assistant("Look."), result("1"), assistant("One")], "no place for tools"),
    ],
)
def test_an_impossible_demonstration_is_refused_with_its_place(messages, cause):
    with pytest.raises(UserError, match=f"^sft.jsonl:7: .*{cause}"):
        Chat(tokenizer_of("smollm2"), [], thinking=False).demonstration(Conversation(messages, place="sft.jsonl:7"))
