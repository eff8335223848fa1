import asyncio
import json
import re
from pathlib import Path

import pytest
from chat_families import encode, tokenizer_of
from episode_bench import KEY, QWEN, SECRET, TASK, Script, open_bench
from rollout.tokenised import tokenised_lengths

from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.episode import Conversation, Task
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.environment import Environment, load_environment
from mtgrpo_jax.tools import ToolFault


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with open_bench(tmp_path_factory.mktemp("servers")) as opened:
        yield opened


class Chatty(Environment):
    system_prompt = "Be brief."

    async def reply(self, episode):
        return "Again?" if episode.answer == "hi" else None

    def rewards(self):
        return {"worked": lambda episode, turn: sum(made.ok for made in turn.calls)}


@pytest.mark.parametrize(
    ("name", "calling"),
    [
        ("qwen2_5", call("echo", text="hel") + "\n" + call("echo", text="lo")),
        ("smollm2", "Wait.\n" + call("echo", text="hello")),
        ("llama3_2", '{"name": "echo", "parameters": {"text": "hello"}}'),
    ],
    ids=["qwen2_5", "smollm2", "llama3_2"],
)
def test_an_episode_is_its_conversation_as_the_template_writes_it(bench, name, calling):
    tokenizer, env = tokenizer_of(name), EnvConfig(turn_rewards=("worked",))
    script = Script(calling, "hi", "Hello.", tokenizer=tokenizer, versions=[5, 4, 6])
    episode = bench.run(script, Chatty(), env, tokenizer, top_p=0.9)

    assert "".join(made.result for made in episode.calls) == "hello"
    assert episode.messages[0] == {"role": "system", "content": "Be brief."}
    whole = tokenizer.apply_chat_template(
        episode.messages, tools=bench.pool.schemas, chat_template=bench.chat.template, tokenize=False
    )
    assert episode.token_ids == encode(tokenizer, whole.rstrip("\n"))
    assert script.asked[0][0] == bench.chat.prompt([{"role": "system", "content": "Be brief."}, *TASK.messages])
    logprobs = [0.0] * len(episode.token_ids)
    for number, (turn, (context, sampling)) in enumerate(zip(episode.turns, script.asked, strict=True)):
        assert episode.token_ids[: turn.end] == context + script.turns[number]
        assert (turn.start, sampling.temperature, sampling.top_p) == (len(context), 0.7, 0.9)
        logprobs[turn.start : turn.end] = [-1.0 - number] * len(script.turns[number])
    assert episode.logprobs == logprobs
    assert (episode.group, episode.index, episode.policy_version, episode.end_reason) == (2, 3, 4, "answer")
    assert (episode.answer, episode.reward, episode.success) == ("Hello.", 1.0, True)
    assert [turn.reward for turn in episode.turns] == [len(episode.calls), 0, 0]


@pytest.mark.parametrize("thinking", [False, True])
def test_earlier_thinking_stays_and_an_episode_serves_as_its_own_demonstration(bench, thinking):
    thought = "<think>\nHm.\n</think>\n\n" * thinking
    script = Script(thought + call("echo", text="x"), thought + "hi", thought + "hello")
    episode = bench.run(script, Chatty(), thinking=thinking)
    assert QWEN.decode(episode.token_ids).count(thought or "<think>\n\n</think>\n\n") == 3
    assert (episode.answer, episode.turns[-1].thinking) == ("hello", "Hm." * thinking)
    shown = bench.chat.demonstration(Conversation(episode.messages))
    assert (shown.token_ids, shown.sampled_positions) == (episode.token_ids, episode.sampled_positions)


def test_sampled_ids_stay_as_sampled_even_beyond_the_tokenizer(bench):
    text = call("echo", text="x")
    spelt = [len(QWEN) + 5, *(token for letter in text for token in encode(QWEN, letter)), QWEN.eos_token_id]
    script = Script(spelt, "hello")
    episode = bench.run(script)
    first = episode.turns[0]
    assert script.asked[1][0][first.start : first.end] == episode.token_ids[first.start : first.end] == spelt
    assert (first.text, first.calls[0].result, episode.reward) == (text, "x", 1)


def test_mistakes_go_back_to_the_model_in_the_order_written(bench):
    before = bench.total()
    broken = call("add", amount=1).replace("1}", "NaN}")
    calls = [broken, call("ecko", text="a"), call("fail", text="No such city"), call("echo", text="b")]
    script = Script("".join([*calls, call("add", amount=1)]), "hello")
    episode = bench.run(script, max_calls_per_turn=4)
    expected = ["Invalid JSON", "no tool ecko", "No such city", "b", "at most 4 calls"]
    shown = QWEN.decode(script.asked[1][0]).split("<tool_response>")[1:]
    for words, made, response in zip(expected, episode.calls, shown, strict=True):
        assert words in made.result and made.result in response and made.ok == (words == "b")
    assert (episode.reward, bench.total()) == (1, before)


def test_calls_that_read_run_at_once_and_others_in_written_order(bench):
    before = bench.total()
    calls = [call("meet", text="a", delay=0.1), call("meet", text="b")]
    calls += [call("add", amount=1, delay=0.1), call("add", amount=10)]
    episode = bench.run(Script("".join(calls), "hello"))
    assert [made.result for made in episode.calls] == ["a", "b", str(before + 1), str(before + 11)]


@pytest.mark.parametrize("limit", ["max_turns", "max_turn_tokens", "max_episode_tokens"])
def test_a_limit_ends_the_episode_which_is_scored_and_its_last_calls_never_run(bench, limit):
    before, script = bench.total(), Script(call("add", amount=1))
    prompt = Chat(QWEN, bench.pool.schemas, thinking=False).prompt(TASK.messages)
    but_stop = len(script.turns[0]) - 1
    value = {"max_turns": 1, "max_turn_tokens": but_stop, "max_episode_tokens": len(prompt) + but_stop}[limit]
    episode = bench.run(script, **{limit: value})
    assert (episode.end_reason, episode.reward, episode.answer, bench.total()) == (limit, 0, "", before)
    assert [(made.name, made.ok) for made in episode.calls] == [("add", False)]


def test_no_episode_is_longer_than_its_limit_wherever_that_falls(bench):
    turns = (call("echo", text="ab", times=3), "hello")
    whole = bench.run(Script(*turns))
    first, second = whole.turns
    for limit in (first.start + 1, first.end, second.start, second.start + 1, second.end - 1, second.end):
        episode = bench.run(Script(*turns), max_episode_tokens=limit)
        assert episode.token_ids == whole.token_ids[: limit if limit > second.start else min(limit, first.end)]
        assert episode.end_reason == ("answer" if limit == second.end else "max_episode_tokens")
        assert episode.messages[-1]["role"] == "assistant"


def test_a_user_who_would_go_on_meets_the_turn_limit(bench):
    assert bench.run(Script("hi", "hi"), Chatty(), max_turns=2).end_reason == "max_turns"
    assert bench.run(Script("hi", "hello"), Chatty(), max_turns=2).end_reason == "answer"


@pytest.mark.parametrize("limit", ["max_prompt_tokens", "max_episode_tokens"])
def test_a_prompt_that_is_too_long_is_never_sampled_from(bench, limit):
    assert f"rollout.{limit}" in bench.run(Script(), **{limit: 20}).fault


def test_a_prefill_is_prompt_but_counts_as_the_start_of_the_first_message(bench):
    environment = Environment()
    environment.prefill = "<think>"
    episode = bench.run(Script("Hm.</think>hello"), environment, thinking=True)
    (turn,) = episode.turns
    assert QWEN.decode(episode.token_ids[: turn.start]).endswith("assistant\n<think>")
    assert (turn.text, turn.thinking, turn.content) == ("Hm.</think>hello", "Hm.", "hello")


def test_a_hooks_fault_leaves_the_episode_unscored(bench):
    class Limited(Environment):
        async def finish(self, episode, tools):
            raise ToolFault("The rate limit is reached.")

    episode = bench.run(Script("hello"), Limited())
    assert "rate limit" in episode.fault
    assert (episode.reward, episode.rewards, episode.success) == (None, {}, False)


def test_an_episode_whose_sampler_hangs_is_unscored_and_ends_at_a_sampled_id(bench):
    episode = bench.run(Script("hi", None), Chatty(), episode_timeout=0.3)
    assert "rollout.episode_timeout=0.3" in episode.fault
    assert len(episode.turns) == 1


def test_a_cancelled_episode_releases_its_key(bench):
    async def cancel(script):
        running = asyncio.create_task(bench.start(script))
        while not script.asked:
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled()

    assert bench.loop.run(cancel(script := Script(None)))
    assert script.released == [KEY]


def test_the_example_in_the_docs_runs(bench, tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    pages = [(docs / name).read_text(encoding="utf-8") for name in ("rewards.md", "environments.md")]
    rewards, environment = (re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0] for page in pages)
    (tmp_path / "mine.py").write_text(rewards)
    (tmp_path / "tally.py").write_text(environment)
    env = EnvConfig(
        name=f"{tmp_path}/tally.py:Tally",
        options=("largest=3",),
        rewards=("on_target", f"{tmp_path}/mine.py:brief"),
        turn_rewards=(f"{tmp_path}/mine.py:found",),
    )
    tally = load_environment(env)
    (task,) = tally.tasks("eval")
    script = Script(call("add", amount=3), "Done.", call("echo", text="hello"), call("echo", text="hello"), "Hello")
    task.answers.append("hello")
    episode = bench.run(script, tally, env, task=task, max_turns=5)
    assert (episode.rewards, episode.success) == ({"on_target": 1, "brief": 1}, True)
    assert [turn.reward for turn in episode.turns] == [0, 0, 1, 0, 0]


def raising(error, where):
    def broken(*_):
        raise error

    environment = Chatty()
    setattr(environment, where, broken)
    return environment


@pytest.mark.parametrize("where", ["start", "reply", "rewrite_history", "should_end", "finish", "success"])
def test_what_a_hook_raises_is_a_fault_a_stop_or_a_message_without_secrets(bench, where):
    env, turns = EnvConfig(turn_rewards=("worked",)), (call("echo", text="a"), "hello")
    episode = bench.run(Script(*turns), raising(ToolFault(f"judge down {SECRET}"), where), env)
    assert "judge down" in episode.fault and SECRET not in episode.fault
    assert not episode.rewards and not any(turn.reward or turn.rewards for turn in episode.turns)
    with pytest.raises(RunStopped, match=r"^no budget$"):
        bench.run(Script(*turns), raising(RunStopped("no budget"), where))
    with pytest.raises(UserError, match=rf"{where}.* failed on task t7: .*test_episodes.py:\d+: ValueError") as caught:
        bench.run(Script(*turns), raising(ValueError(SECRET), where))
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(("hook", "wanted"), [("prompt", "a list of messages"), ("reply", "text or None")])
def test_a_hook_that_returns_the_wrong_thing_is_named(bench, hook, wanted):
    environment = Environment()
    setattr(environment, hook, lambda _: {"content": "Hi"})
    with pytest.raises(UserError, match=rf"{hook}\(\) gave .* task t7, not {wanted}"):
        bench.loop.run(bench.start(Script("hello"), environment))


def test_hooks_set_up_and_read_back_each_episodes_own_tool_state(tmp_path):
    class Ledger(Environment):
        async def start(self, episode, tools):
            await tools.call("add", {"amount": 100})

        async def finish(self, episode, tools):
            episode.task.extra["total"] = int((await tools.call("add", {"amount": 0})).text)

        def rewards(self):
            return {"total": lambda episode: episode.task.extra["total"]}

    async def both(bench):
        scripts = [Script(call("add", amount=amount), "done") for amount in (1, 2)]
        return await asyncio.gather(*(bench.start(one, Ledger(), EnvConfig(rewards=("total",))) for one in scripts))

    with open_bench(tmp_path, stateful=("counter",)) as own:
        episodes = own.loop.run(both(own))
    assert [(episode.reward, len(episode.calls)) for episode in episodes] == [(101, 1), (102, 1)]
    assert TASK.extra == {}


@pytest.mark.parametrize("where", ["prompt", "start", "reply", "finish", "success"])
def test_a_hook_that_raises_cancelled_error_is_named(bench, where):
    with pytest.raises(UserError, match=rf"{where}.* failed on task t7: .*test_episodes.py:\d+: CancelledError"):
        bench.loop.run(bench.start(Script("hello"), raising(asyncio.CancelledError(), where)))


@pytest.mark.parametrize("hook", ["reply", "rewrite_history", "should_end"])
@pytest.mark.parametrize(
    "change",
    [
        lambda episode: episode.messages.append({"role": "user", "content": "Hint."}),
        lambda episode: episode.messages[0].update(content="Say it twice."),
        lambda episode: setattr(episode, "messages", []),
        lambda episode: episode.task.messages.append({"role": "user", "content": "Hint."}),
    ],
    ids=["added", "edited", "replaced", "added_to_the_task"],
)
def test_a_change_to_the_messages_that_the_model_would_not_see_is_refused(bench, hook, change):
    environment = Chatty()
    setattr(environment, hook, lambda episode, *_: change(episode))
    with pytest.raises(UserError, match=rf"{hook}\(\) changed episode.messages .* task t7.* prompt\(\)"):
        bench.run(Script("hi"), environment)


def test_a_huge_prompt_or_reply_is_not_tokenised_whole(bench, monkeypatch):
    lengths = tokenised_lengths(monkeypatch)
    huge, environment = "word " * 200_000, Environment()
    assert "too many" in bench.run(Script(), task=Task("t", [{"role": "user", "content": huge}])).fault
    environment.reply = lambda episode: huge
    assert bench.run(Script("hello"), environment).end_reason == "max_episode_tokens"
    assert max(lengths) < 20_000


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "Say it." + " " * 40_000}],
        [
            {"role": "user", "content": "Hm?"},
            {"role": "assistant", "content": f"<think>{'so ' * 20_000}</think>Yes."},
            {"role": "user", "content": "Say it."},
        ],
    ],
    ids=["trimmed", "earlier_thinking"],
)
def test_text_that_the_template_leaves_out_does_not_make_a_prompt_too_long(bench, messages):
    tokenizer = QWEN if messages[1:] else tokenizer_of("llama3_2")
    episode = bench.run(Script("hello", tokenizer=tokenizer), tokenizer=tokenizer, task=Task("t", messages, ["hello"]))
    assert episode.reward == 1
