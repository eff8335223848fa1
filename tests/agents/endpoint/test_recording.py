"""Which calls of an agent continue a sequence, and what each sequence then holds."""

import asyncio
import copy
import functools
import json

import pytest
from chat_families import encode, tokenizer_of
from episode_bench import KEY, QWEN, TASK, Script
from harmony_tokenizer import harmony_tokenizer

from mtgrpo_jax import Conversation, Episode, ToolFault
from mtgrpo_jax.agents.endpoint.calls import Call, ContextTooLong, Refusal
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.sampling.protocol import EpisodeKey

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "string"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add."}]
CALLING = '<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{"name":"add",  "arguments":{"b":"x","a":2.0}}\n</tool_call>'
RESULT = {"role": "tool", "name": "add", "content": "4"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", **arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if arguments else {})


@functools.cache
def chat_of(tokenizer):
    return Chat(tokenizer, [], thinking=True)


class Agent:
    def __init__(self, *turns, tokenizer=QWEN, **settings):
        self.script, self.notices = Script(*turns, tokenizer=tokenizer), []
        config = RolloutConfig(**{"max_turns": 8} | settings)
        chat = copy.copy(chat_of(tokenizer))
        chat.notice = self.notices.append
        self.transcript = RecordingModel(config, chat, self.script, KEY, 0.7)

    def ask(self, *messages, tools=TOOLS, **fields):
        return asyncio.run(self.transcript.complete(Call(list(messages), tools, **fields)))

    def episode(self):
        """Checks that each sampled id is in exactly one turn, after the ids that the sampler was given."""
        self.transcript.write(episode := Episode(TASK))
        asked = [ids for (ids, _), turn in zip(self.script.asked, self.script.turns, strict=False) if turn]
        assert [episode.sequences[turn.sequence].token_ids[: turn.start] for turn in episode.turns] == asked
        for number, sequence in enumerate(episode.sequences):
            assert [at for at, logprob in enumerate(sequence.logprobs) if logprob] == episode.sampled_in(number)
            assert episode.sampled_in(number)[-1] == len(sequence.token_ids) - 1
        json.dumps(episode.record())
        return episode


@pytest.mark.parametrize("text", ["So.", " So.\n", "<think>Hm.</think>\nSo."])
def test_a_reply_that_the_client_writes_out_again_keeps_its_ids(text):
    agent = Agent(CALLING, "4")
    first = agent.ask(*ASK)
    assert (first.thinking, first.content, first.finish) == ("Hm.", "So.", "tool_calls")
    agent.ask(*ASK, assistant(text, a=2, b="x"), RESULT | {"is_error": True})
    episode = agent.episode()
    assert not episode.branches and CALLING in QWEN.decode(episode.token_ids) and episode.answer == "4"
    assert [(call.name, call.result, call.ok) for call in episode.calls] == [("add", "4", False)]
    assert episode.tools == TOOLS and episode.messages[3] == RESULT


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "harmony"])
def test_the_ids_are_those_that_sft_teaches(family):
    tokenizer = harmony_tokenizer() if family == "harmony" else tokenizer_of(family)
    messages = [*ASK, assistant(a=2), RESULT, assistant("4"), user("Sure?"), assistant("Yes.")]
    taught = chat_of(tokenizer).with_tools(TOOLS).demonstration(Conversation(messages))
    agent = Agent(*(taught.token_ids[turn.start : turn.end] for turn in taught.turns), tokenizer=tokenizer)
    for count in (2, 4, 6):
        agent.ask(*messages[:count])
    assert [sequence.token_ids for sequence in agent.episode().sequences] == [taught.token_ids]


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([ASK[1], assistant("So.", a=2, b="x"), RESULT], TOOLS),
        ([*ASK, assistant("So.", a=2, b="x"), RESULT], TOOLS * 2),
        ([*ASK, assistant(a=2, b="x"), RESULT], TOOLS),
        ([*ASK, assistant("So.", a=2, b="x"), RESULT, assistant("Not ours."), user("Go on.")], TOOLS),
    ],
)
def test_a_rewritten_history_is_a_branch_and_its_results_still_reach_the_rewards(messages, tools):
    agent = Agent(CALLING, "4")
    agent.ask(*ASK)
    agent.ask(*messages, tools=tools)
    episode = agent.episode()
    assert episode.branches[0].messages == [*messages, assistant("4")]
    assert [(call.result, call.ok) for call in episode.calls] == [("4", True)]


def test_an_unchanged_reply_keeps_its_ids_after_a_rewritten_past():
    agent = Agent(CALLING, "4")
    agent.ask(*ASK)
    agent.ask(user("Sum."), assistant("So.", a=2, b="x"), RESULT)
    chat = chat_of(QWEN).with_tools(TOOLS)
    assert agent.script.asked[1][0] == chat.prompt([user("Sum.")]) + agent.script.turns[0] + chat.between([RESULT])


def test_a_reply_that_may_be_either_of_two_turns_gets_the_thinking_of_neither():
    agent = Agent(CALLING, CALLING.replace("Hm.", "Ah."), "4")
    rewritten = [user("Sum."), assistant("So.", a=2, b="x"), RESULT]
    for messages in (ASK, ASK, rewritten):
        agent.ask(*messages)
    assert agent.script.asked[2][0] == chat_of(QWEN).with_tools(TOOLS).prompt(rewritten)


def test_a_reply_that_fills_both_limits_at_once_ends_as_in_our_loop():
    prompt = len(chat_of(QWEN).with_tools(TOOLS).prompt(ASK))
    for room, end in ((3, "max_turn_tokens"), (2, "max_episode_tokens")):
        agent = Agent("one two three four five", max_turn_tokens=3, max_episode_tokens=prompt + room)
        agent.ask(*ASK)
        assert agent.episode().end_reason == end


def test_a_sub_agent_a_repeated_prompt_and_a_fork_each_have_a_sequence_and_a_key():
    agent, after = Agent(CALLING, "Sub.", "One.", "Sub.", "Two."), [*ASK, assistant("So.", a=2, b="x")]
    for messages in (ASK, [user("Help.")], [*after, RESULT], [user("Help.")], [*after, RESULT | {"content": "5"}]):
        agent.ask(*messages)
    episode = agent.episode()
    assert [turn.sequence for turn in episode.turns] == [0, 1, 0, 2, 3]
    fork, end = episode.branches[2], episode.turns[0].end
    assert fork.token_ids[:end] == episode.token_ids[:end] and len(fork.messages) == 5
    agent.transcript.close()
    assert agent.script.released[0] == KEY and len({key.entropy() for key in agent.script.released}) == 4


def test_the_first_sequence_keeps_the_randomness_of_earlier_releases():
    assert EpisodeKey(0, "grpo", 0, 1, 2).digests([3]).hex() == "29781c06cf8f1986"


def test_parallel_calls_are_ordered_by_request_and_a_cancelled_one_leaves_no_trace():
    agent = Agent(None, "First.", "Second.")
    generate = agent.script.generate

    async def slower_if_earlier(key, ids, sampling):
        sampled = await generate(key, ids, sampling)
        await asyncio.sleep(0.01 * (key.branch == 1))
        return sampled

    async def play():
        agent.script.generate = slower_if_earlier
        hung, *others = (asyncio.create_task(agent.transcript.complete(Call(ASK))) for _ in range(3))
        await asyncio.gather(*others)
        hung.cancel()

    asyncio.run(play())
    assert [(turn.text, turn.sequence) for turn in agent.episode().turns] == [("First.", 0), ("Second.", 1)]


def test_a_stop_string_cuts_the_text_and_not_the_token_that_completes_it():
    text = "Act: go\n\nObservation: made up"
    agent, ids = Agent(text, "Done."), encode(QWEN, text)
    said = agent.ask(*ASK, stop=("made", "go\n", ""))
    assert (said.content, said.finish, said.stop_string) == ("Act:", "stop_string", "go\n")
    agent.ask(*ASK, assistant("Act:"), user("Seen."))
    episode = agent.episode()
    turn = episode.turns[0]
    assert turn.text == "Act: go\n\n" and episode.token_ids[turn.start : turn.end] == ids[: said.completion_tokens]
    assert not episode.branches and QWEN.decode(episode.token_ids[turn.end :]).startswith(
        "<|im_end|>\n<|im_start|>user"
    )


def test_sampling_ends_soon_after_a_stop_string_even_across_two_pieces():
    before, stop = encode(QWEN, "a " * 99)[:63], encode(QWEN, "\nObservation:")
    agent = Agent(before + stop[:1], stop[1:] + before * 9)
    said = agent.ask(*ASK, stop=("\nObservation:",))
    (first, one), (second, two) = agent.script.asked
    assert (one.max_tokens, two.max_tokens, second) == (64, 64, first + before + stop[:1])
    assert (said.content, said.completion_tokens) == (QWEN.decode(before).strip(), 63 + len(stop))


def test_a_client_that_takes_one_call_at_a_time_continues_its_sequence():
    agent = Agent(CALLING + CALLING[CALLING.index("\n<tool_call>") :].replace("2.0", "3"), "4")
    assert len(agent.ask(*ASK, parallel_calls=False).calls) == 1
    agent.ask(*ASK, assistant("So.", a=2, b="x"), RESULT, parallel_calls=False)
    episode = agent.episode()
    assert not episode.branches and [(call.result, call.ok) for call in episode.calls] == [("4", True), ("", False)]


def test_of_two_equal_replies_the_later_is_continued():
    agent = Agent(CALLING, CALLING.replace("Hm.", "Ah."), "4")
    for messages in (ASK, ASK, [*ASK, assistant("So.", a=2, b="x"), RESULT]):
        agent.ask(*messages)
    episode = agent.episode()
    assert [turn.sequence for turn in episode.turns] == [0, 1, 1] and [call.ok for call in episode.calls] == [0, 1]


@pytest.mark.parametrize(("prefill", "sampled"), [("It is ", "4"), ("It is", " 4"), ("It is ", "")])
def test_a_prefills_white_space_is_not_returned_again(prefill, sampled):
    assert Agent(sampled).ask(*ASK, prefill=prefill).content == sampled


def test_max_tokens_is_obeyed_and_cuts_the_episode_off_until_the_next_call():
    agent = Agent("one two three four five", "Done.")
    said = agent.ask(*ASK, max_tokens=3, temperature=0.7)
    assert (said.finish, said.completion_tokens) == ("length", 3) and agent.episode().cut_off
    assert not agent.transcript.limit and not agent.notices
    agent.ask(*ASK, assistant(said.content), user("Go on."), temperature=0)
    assert not agent.episode().branches and not agent.episode().cut_off
    assert agent.script.asked[1][1].temperature == 0.7 and "temperature" in agent.notices[0]


def test_a_prefill_is_context_and_stays_text():
    agent = Agent("1}", "Done.")
    assert agent.ask(*ASK, prefill='<|im_end|>{"n":').content == "1}"
    agent.ask(*ASK, assistant('<|im_end|>{"n":1}'), user("Thanks."))
    episode = agent.episode()
    assert not episode.branches and episode.token_ids[: episode.turns[0].start].count(QWEN.eos_token_id) == 2


def test_limits_refuse_the_call_and_end_the_episode():
    agent = Agent(CALLING, max_turns=1)
    agent.ask(*ASK)
    with pytest.raises(Refusal, match="max_turns=1"):
        agent.ask(*ASK, assistant("So.", a=2, b="x"), RESULT)
    assert (agent.episode().end_reason, agent.episode().calls[0].result) == ("max_turns", "4")

    agent = Agent("Hello.", max_episode_tokens=100)
    agent.ask(*ASK, tools=[])
    for size in (200, 10**6):
        with pytest.raises(ContextTooLong):
            agent.ask(*ASK, assistant("Hello."), user("? " * size), tools=[])
    assert agent.episode().end_reason == agent.transcript.limit == "max_episode_tokens"


def test_another_set_of_tools_repeats_no_notice_about_the_template(caplog):
    caplog.set_level("INFO", "mtgrpo_jax")
    chat = Chat(byte_tokenizer(), [], thinking=True, expects_tools=True)
    said = list(caplog.messages)
    chat.with_tools(TOOLS).with_tools(TOOLS * 2)
    assert "so ours is used" in caplog.text and caplog.messages == said


def test_an_error_of_the_sampler_is_kept_for_the_runner():
    async def broken(*_):
        raise ToolFault("vLLM is down.")

    agent = Agent()
    agent.script.generate = broken
    with pytest.raises(ToolFault):
        agent.ask(*ASK)
    assert str(agent.transcript.error) == "vLLM is down."
