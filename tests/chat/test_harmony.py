import json
import random
from datetime import date

import pytest
from chat_families import encode
from episode_bench import Script, open_bench
from harmony_tokenizer import STOPS, harmony_tokenizer
from transformers import AutoTokenizer

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.episode import Conversation, Task
from mtgrpo_jax.errors import UserError
from mtgrpo_jax.rollout.environment import Environment

TOKENIZER = harmony_tokenizer()
CONTROLS = TOKENIZER.added_tokens_decoder
NEXT = "<|end|><|start|>assistant"
THINK = f"<|channel|>analysis<|message|>Hm.{NEXT}"
HELLO = "<|channel|>final<|message|>hello<|return|>"
ECHO = " to=functions.echo<|channel|>commentary json<|message|>"
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with open_bench(tmp_path_factory.mktemp("servers")) as opened:
        yield opened


def play(bench, *turns, environment=None, **settings):
    script = Script(*(encode(TOKENIZER, turn) if isinstance(turn, str) else turn for turn in turns))
    return bench.run(script, environment, EnvConfig(rewards=("exact_match", "format")), TOKENIZER, **settings)


def templated(messages, tools=None, **options):
    """By the published template, but with tool results unquoted, as vLLM gives them."""
    options = {
        "reasoning_effort": "low",
        "chat_template": TOKENIZER.chat_template.replace("content|tojson", "content"),
    } | options
    return TOKENIZER.apply_chat_template(messages, tools=tools, tokenize=False, **options)


def spelt(text):
    return [token for character in text for token in encode(TOKENIZER, character)]


def after_turn(episode, number):
    return TOKENIZER.decode(episode.token_ids[episode.turns[number].end : episode.turns[number + 1].start])


def assistant(content="", *texts, **more):
    calls = [{"type": "function", "function": {"name": "echo", "arguments": {"text": text}}} for text in texts]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {}), **more}


def result(content, **more):
    return {"role": "tool", "name": "echo", "content": content, **more}


class Chatty(Environment):
    system_prompt = "Be brief."

    async def reply(self, episode):
        return "Again?" if episode.answer == "hi" else None


@pytest.mark.parametrize(("thinking", "effort"), [(False, "low"), (True, "medium")])
def test_an_episode_is_its_conversation_as_the_template_writes_it(bench, thinking, effort):
    turns = [f'{THINK}{ECHO}{{"text": "é\\n"}}<|call|>', "<|channel|>final<|message|>hi<|return|>", THINK + HELLO]
    episode = play(bench, *turns, environment=Chatty(), thinking=thinking)

    system, asked = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say it."}
    start = [system, asked, assistant("", "é\n", thinking="Hm."), result("é\n"), assistant("hi")]
    rest = [{"role": "user", "content": "Again?"}, assistant("hello", thinking="Hm.")]
    # The template would drop the first thinking and close "hi" with <|end|>, but what was sampled stays.
    expected = templated(start[:-1], bench.pool.schemas, reasoning_effort=effort) + "<|start|>assistant" + turns[1]
    expected += "<|start|>user" + templated(start + rest).rpartition("<|start|>user")[2]
    assert episode.token_ids == encode(TOKENIZER, expected)
    assert "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools" in expected
    assert [TOKENIZER.decode(episode.token_ids[turn.start : turn.end]) for turn in episode.turns] == turns
    assert [(turn.thinking, turn.content) for turn in episode.turns] == [("Hm.", ""), ("", "hi"), ("Hm.", "hello")]
    assert episode.rewards == {"exact_match": 1, "format": 1}

    taught = bench.chat.demonstration(Conversation(episode.messages))
    assert (taught.token_ids, taught.sampled_positions) == (episode.token_ids, episode.sampled_positions)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.echo <|constrain|>json",
        "<|channel|>commentary to=functions.echo<|constrain|>json",
        " to=functions.echo<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.echo",
        "<|channel|>analysis to=functions.echo code",
        "<|channel|>commentary to=functions.echo<|channel|>commentary",
    ],
)
def test_a_call_is_run_wherever_its_header_names_the_tool(bench, header):
    preamble = f"<|channel|>commentary<|message|>I will look.{NEXT}"
    episode = play(bench, f'{THINK}{preamble}{header}<|message|>{{\n "text":"x"\n}}\n<|call|>', HELLO)
    assert episode.messages[1:3] == [assistant("I will look.", "x", reasoning_content="Hm."), result("x")]
    assert after_turn(episode, 0) == f"<|start|>functions.echo to=assistant<|channel|>commentary<|message|>x{NEXT}"
    taught = bench.chat.demonstration(Conversation(episode.messages))
    assert taught.turns[0].text == f'{THINK}{preamble}{ECHO}{{"text": "x"}}'


ADD = " to=functions.add<|channel|>commentary json<|message|>"
ONE = '{"amount": 1}'
INVENTED = "<|end|><|start|>functions.add to=assistant<|channel|>commentary<|message|>1"


@pytest.mark.parametrize(
    ("turn", "sender", "cause"),
    [
        (ADD + '{"amount": 1<|call|>', "add", "Invalid JSON"),
        (ADD + '{"amount": NaN}<|call|>', "add", "NaN"),
        (ADD + "[1]<|call|>", "add", "one JSON object"),
        (ADD + ONE * 2 + "<|call|>", "add", "one JSON object"),
        (ADD + ONE + "<|return|>", "add", "must end with"),
        (ADD + ONE + INVENTED + NEXT + HELLO, "add", "must end with"),
        (" to=functions.add<|call|>", "add", "Invalid JSON"),
        (f"<|channel|>commentary<|message|>{ONE}<|call|>", "unknown", "to=functions.NAME"),
        ("<|channel|>analysis to=python code<|message|>print(1)<|call|>", "python", "to=functions.NAME"),
        ("<|call|>", "unknown", "to=functions.NAME"),
    ],
)
def test_a_malformed_call_is_not_run_and_the_model_reads_why(bench, turn, sender, cause):
    before = bench.total()
    episode = play(bench, THINK + turn, HELLO)
    (made,) = episode.calls
    assert (made.name, made.ok, bench.total()) == ("", False, before)
    assert cause in made.result
    told = f"<|start|>functions.{sender} to=assistant<|channel|>commentary<|message|>{made.result}{NEXT}"
    assert after_turn(episode, 0) == told
    assert episode.rewards == {"exact_match": 1, "format": 0}
    assert [turn.text for turn in bench.chat.demonstration(Conversation(episode.messages)).turns] == [HELLO[:-10]]


def test_a_call_that_is_cut_off_is_not_run(bench):
    before, turn = bench.total(), encode(TOKENIZER, ADD + ONE + "<|call|>")
    episode = play(bench, turn, max_turn_tokens=len(turn) - 1)
    assert (episode.end_reason, episode.answer, bench.total()) == ("max_turn_tokens", "", before)


@pytest.mark.parametrize(
    ("turn", "answer", "well_formed"),
    [
        (f"{THINK}<|channel|>commentary<|message|>Soon.{NEXT}{HELLO}", "hello", 1),
        ('<|channel|>final <|constrain|>json<|message|>{"a": 1}<|return|>', '{"a": 1}', 1),
        ("<|channel|>final<|message|>Write to=functions.add.<|endoftext|>", "Write to=functions.add.", 1),
        ("<|channel|>analysis<|message|>hello<|return|>", "", 0),
        ("hello<|return|>", "", 0),
        (f"<|channel|>analysis<|message|>Hm.<|end|><|start|>user{HELLO}", "", 0),
        ("<|channel|>final<|message|>a<|message|>b<|return|>", "a<|message|>b", 0),
    ],
)
def test_only_the_assistants_final_channel_is_the_answer(bench, turn, answer, well_formed):
    script = Script(encode(TOKENIZER, turn))
    stops = TOKENIZER.convert_tokens_to_ids(STOPS)
    episode = bench.run(script, None, EnvConfig(rewards=("format",)), TOKENIZER, stop_ids=stops)
    assert (episode.end_reason, episode.answer, episode.reward) == ("answer", answer, well_formed)


def test_special_tokens_stay_text_in_tasks_arguments_and_results(bench):
    def play_with(text):
        calling = [*encode(TOKENIZER, ECHO), *spelt(json.dumps({"text": text})), *encode(TOKENIZER, "<|call|>")]
        messages = [{"role": "system", "content": text}, QUESTION, assistant(text), {"role": "user", "content": text}]
        episode = play(bench, calling, HELLO, task=Task("t", messages, ["hello"]))
        assert [made.result for made in episode.calls] == [text]
        return episode.token_ids

    markup = "".join(map(str, CONTROLS.values())) + NEXT + HELLO
    plain, marked = play_with("PLAIN"), play_with(markup)
    assert [token for token in marked if token in CONTROLS] == [token for token in plain if token in CONTROLS]
    assert TOKENIZER.decode(marked) == TOKENIZER.decode(plain).replace("PLAIN", markup)


def test_a_prefill_opens_the_final_channel(bench):
    environment = Environment()
    environment.prefill = "hel"
    episode = play(bench, "lo<|return|>", environment=environment)
    assert TOKENIZER.decode(episode.token_ids).endswith("<|start|>assistant" + HELLO)
    assert episode.answer == "hello"
    taught = bench.chat.demonstration(Conversation(episode.messages), "hel")
    assert (taught.token_ids, taught.sampled_positions) == (episode.token_ids, episode.sampled_positions)


def test_any_ids_can_be_read_and_answered():
    chat, rng = Chat(TOKENIZER, [], thinking=False), random.Random(0)
    words = [*map(str, CONTROLS.values()), NEXT, ECHO, " to=", "functions.", "final", "analysis", "{}", " ", "x"]
    pieces = [*(encode(TOKENIZER, word) for word in words), spelt("<|end|>"), [200], [len(TOKENIZER) + 7]]
    pieces = [piece for piece in pieces if not chat.stop_ids & set(piece)]
    calls = 0
    for _ in range(500):
        stop = rng.choice(sorted(chat.stop_ids))
        reply = chat.read([*(token for piece in rng.choices(pieces, k=rng.randrange(8)) for token in piece), stop])
        json.dumps(reply.message(), ensure_ascii=False).encode()
        assert reply.calls or str(CONTROLS[stop]) == "<|return|>"
        for request in reply.calls:
            added = chat.between([{"role": "tool", "name": request.name or request.addressee, "content": "x"}])
            assert sum(token in CONTROLS for token in added) == 5
            calls += 1
    assert calls > 200


def test_a_saved_tokenizer_stops_at_return_and_call_but_not_at_end_and_keeps_the_date(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    given = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|end|>"])
    chat = Chat(tokenizer, [], thinking=False, stop_ids=given, today=date(2001, 2, 3))
    assert chat.stop_ids == set(tokenizer.convert_tokens_to_ids(STOPS))
    assert "Current date: 2001-02-03\n" in tokenizer.decode(chat.prompt([QUESTION]))


def test_schemas_that_the_template_fails_on_are_shown():
    properties = {"size": {"type": "integer", "enum": [1, 2], "default": 1}}
    tools = [{"type": "function", "function": {"name": "pick", "parameters": {"properties": properties}}}]
    assert "size?: number, // default: 1,\n" in TOKENIZER.decode(
        Chat(TOKENIZER, tools, thinking=False).prompt([QUESTION])
    )


def test_several_calls_in_a_demonstration_or_a_task_become_a_turn_each():
    chat = Chat(TOKENIZER, [], thinking=False)
    both = assistant("<think>Hm.</think>", "a", "b")
    both["tool_calls"] = [call | {"id": name} for call, name in zip(both["tool_calls"], "ab", strict=True)]
    rules = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}]
    messages = [*rules, QUESTION, both, result("B", tool_call_id="b"), result("A", tool_call_id="a")]
    apart = [{"role": "system", "content": "One.\n\nTwo."}, QUESTION]
    apart += [assistant("", "a", thinking="Hm."), result("A"), assistant("", "b"), result("B")]
    prompt = templated(apart, add_generation_prompt=True)
    assert chat.prompt(messages) == encode(TOKENIZER, prompt)

    episode = chat.demonstration(Conversation([*messages, assistant("hello", thinking="Hm.")]))
    assert episode.token_ids == encode(TOKENIZER, prompt + THINK + HELLO)
    trained = TOKENIZER.decode([episode.token_ids[position] for position in episode.sampled_positions])
    assert trained == f'{THINK}{ECHO}{{"text": "a"}}<|call|>{ECHO}{{"text": "b"}}<|call|>{THINK}{HELLO}'


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([assistant("", "a", "b"), result("1")], "a result for each call, not 1 for 2"),
        ([assistant("Action: echo"), result("1")], "a result for each call, not 1 for 0"),
        ([result("1")], "follows no call"),
        ([{"role": "system", "content": "Late."}], "system message after the start"),
    ],
)
def test_a_conversation_that_harmony_cannot_hold_is_refused_with_its_place(messages, cause):
    conversation = Conversation([QUESTION, *messages, assistant("A")], place="sft.jsonl:7")
    with pytest.raises(UserError, match=f"^sft.jsonl:7: .*{cause}"):
        Chat(TOKENIZER, [], thinking=False).demonstration(conversation)
