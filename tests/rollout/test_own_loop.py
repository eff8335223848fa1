"""First observations, rewritten histories, endings, a task's own tools, and environments that a program gives."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import re
from pathlib import Path

import pytest
from chat_families import encode, tokenizer_of
from episode_bench import KEY, QWEN, TASK, Bench, Script
from mcp import types
from mcp.server import MCPServer
from servers.scripted import call

from mtgrpo_jax import Environment, ToolFault, UserError
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import Config, EnvConfig, ToolsConfig
from mtgrpo_jax.episode import Conversation
from mtgrpo_jax.rollout.environment import load_environment, with_default_rewards
from mtgrpo_jax.rollout.episodes import prompt_length
from mtgrpo_jax.rollout.lengths import SHORTENED
from mtgrpo_jax.rollout.rewards.scorer import Scorer
from mtgrpo_jax.rollout.task_checks import TaskChecks
from mtgrpo_jax.system.user_code import load_file
from mtgrpo_jax.tasks import open_tasks
from mtgrpo_jax.tools import ToolPool, ToolResult

SECRET = "sk-0123456789abcdefghij"
ALL = ["leave", "look", "echo", "note", "submit"]
NOTES = []


def echo(text: str, times: int = 1) -> str:
    return text * times


def note(text: str) -> str:
    NOTES.append(text)
    return "Noted."


def submit(answer: str) -> ToolResult:
    return ToolResult("Received.", done=answer != "wait")


@pytest.fixture(scope="module")
def bench():
    door = MCPServer("door", log_level="WARNING")

    @door.tool()
    def leave() -> types.CallToolResult:
        return types.CallToolResult(content=[types.TextContent(type="text", text="Bye.")], _meta={"mtgrpo/done": True})

    door.add_tool(lambda: "A door.", name="look")
    door.add_tool(lambda: "Broken.", name="smash")
    pool = ToolPool(
        ToolsConfig(exclude=("smash",), allow=("door.*",)),
        given=[door, echo, note, submit],
        arguments=[f"key={SECRET}"],
    )
    with asyncio.Runner() as loop:
        loop.run(pool.__aenter__())
        yield Bench(loop, pool)
        loop.run(pool.__aexit__())


def having(**hooks):
    environment = Environment()
    vars(environment).update(hooks)
    return environment


def user(text):
    return {"role": "user", "content": text}


def read(script, turn):
    return QWEN.decode(script.asked[turn][0])


def check_sequences(episode, script):
    """Each turn lies where the sampler wrote it, and no other id counts as sampled."""
    logprobs = [[0.0] * len(sequence.token_ids) for sequence in episode.sequences]
    for number, (turn, (context, _), key) in enumerate(zip(episode.turns, script.asked, script.keys, strict=True)):
        assert key == KEY._replace(branch=turn.sequence) and turn.start == len(context)
        assert episode.sequences[turn.sequence].token_ids[: turn.end] == context + script.turns[number]
        logprobs[turn.sequence][turn.start : turn.end] = [-1.0 - number] * len(script.turns[number])
    assert [sequence.logprobs for sequence in episode.sequences] == logprobs


@pytest.mark.parametrize("way", ["returned", "appended"])
def test_a_first_observation_is_part_of_the_prompt_and_of_its_limit(bench, way):
    async def start(episode, tools):
        text = f"{(await tools.call('look', {})).text} {SECRET}"
        return text if way == "returned" else episode.messages.append(user(text))

    episode = bench.run(script := Script("hello"), having(start=start))
    assert episode.messages[:2] == [*TASK.messages, user("A door. [secret]")] and episode.task == TASK
    assert script.asked[0][0] == bench.chat.prompt(episode.messages[:2]) and episode.reward == 1
    limit = episode.turns[0].start - 1
    assert f"has {limit + 1} tokens" in bench.run(Script(), having(start=start), max_prompt_tokens=limit).fault


def test_what_start_does_that_the_model_would_not_see_is_named(bench):
    with pytest.raises(UserError, match=r"start\(\) changed .*episode.task.messages"):
        bench.run(Script(), having(start=lambda episode, _: episode.task.messages[0].update(content="Other.")))
    with pytest.raises(UserError, match=r"start\(\) gave \[\] for task t7"):
        bench.run(Script(), having(start=lambda episode, _: episode.messages.clear()))
    with pytest.raises(UserError, match=r"start\(\) gave ToolResult.*, not text or None"):
        bench.run(Script(), having(start=lambda _, tools: tools.call("look", {})))


def test_only_a_changed_past_starts_a_branch(bench):
    def rewrite(episode, messages):
        if len(episode.turns) == 1:
            return messages
        if len(episode.turns) == 2:
            return [*messages, user("Hurry.")]
        if len(episode.turns) == 3:
            return [messages[0], user(f"So far: a, b, c. {SECRET}")]
        if len(episode.turns) == 5:
            messages[3]["content"] = "Gone."
        return None

    script = Script(*(call("echo", text=letter) for letter in "abcde"), "hello")
    episode = bench.run(script, having(rewrite_history=rewrite), max_turns=6)
    check_sequences(episode, script)
    assert [turn.sequence for turn in episode.turns] == [0, 0, 0, 1, 1, 2] and episode.reward == 1
    assert "Hurry." in read(script, 2) and "Gone." in read(script, 5)
    assert script.asked[3][0] == bench.chat.prompt([*TASK.messages, user("So far: a, b, c. [secret]")])
    assert [made.result for made in episode.calls] == list("abcde")
    assert [each.messages[3]["content"] for each in episode.branches] == ["d", "Gone."]


def test_a_branch_keeps_the_sampled_ids_of_the_replies_that_are_unchanged(bench):
    def forget(episode, messages):
        if len(episode.turns) == 2:
            messages[2]["content"] = "y"

    text = "Hm.</think>" + call("echo", text="x")
    spelt = [*(token for letter in text for token in encode(QWEN, letter)), QWEN.eos_token_id]
    script = Script(spelt, call("echo", text="z"), "hello")
    episode = bench.run(script, having(rewrite_history=forget, prefill="<think>"), thinking=True)
    check_sequences(episode, script)
    end = episode.turns[0].end
    assert script.asked[2][0][:end] == episode.token_ids[:end]
    assert read(script, 2).startswith(QWEN.decode(episode.token_ids).replace("\nx\n", "\ny\n"))


def test_a_branch_that_never_gets_its_turn_is_not_kept_and_its_key_is_released(bench):
    script, environment = Script(call("look"), None), having(rewrite_history=lambda *_: [user("Anew.")])
    episode = bench.run(script, environment, episode_timeout=0.5)
    assert "episode_timeout" in episode.fault and not episode.branches
    assert script.released == [KEY, KEY._replace(branch=1)]


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [(lambda _, messages: "Summary.", "not a list of messages"), (lambda _, messages: messages[:2], "message last")],
)
def test_a_history_that_cannot_be_replied_to_is_refused(bench, rewrite, message):
    with pytest.raises(UserError, match=rf"rewrite_history\(\) .*{message}"):
        bench.run(Script(call("look")), having(rewrite_history=rewrite))


@pytest.mark.parametrize("family", ["qwen3", "llama3_2"])
def test_a_full_context_shortens_the_oldest_results_and_rewards_see_them_whole(bench, family):
    tokenizer, texts = tokenizer_of(family), [f"{letter}7" for letter in "abcdefgh"]
    chat = Chat(tokenizer, bench.pool.schemas, thinking=False)
    calls = [{"function": {"name": "echo", "arguments": {"text": text, "times": 400}}} for text in texts]
    shown = [Conversation([user("?"), {"role": "assistant", "content": "", "tool_calls": [each]}]) for each in calls]
    turns = [each.token_ids[each.turns[0].start :] for each in map(chat.demonstration, shown)]

    def play(**settings):
        script = Script(*turns, "hello", tokenizer=tokenizer)
        return script, bench.run(script, tokenizer=tokenizer, max_turns=9, max_turn_tokens=120, **settings)

    _, whole = play(max_episode_tokens=20_000)
    assert play(max_episode_tokens=len(whole.token_ids) + 120, shorten_results=True)[1].token_ids == whole.token_ids
    limit = whole.turns[5].start + 100
    assert play(max_episode_tokens=limit - 100)[1].end_reason == "max_episode_tokens"
    script, episode = play(max_episode_tokens=limit, shorten_results=True)
    check_sequences(episode, script)
    assert episode.reward == 1 and [made.result for made in episode.calls] == [text * 400 for text in texts]
    assert [turn.sequence for turn in episode.turns][:7] == [0] * 5 + [1] * 2 and len(episode.branches) <= 2
    assert all(sampling.max_tokens == 120 for _, sampling in script.asked)
    results = [each["content"] for each in episode.branches[0].messages if each["role"] == "tool"]
    assert results[0].endswith(SHORTENED) and results[4] == texts[4] * 400
    assert script.asked[5][0] == chat.demonstration(Conversation(episode.branches[0].messages)).token_ids[
        : episode.turns[5].start
    ]  # fmt: skip


def test_a_result_that_alone_overfills_the_context_is_cut_to_fit_without_a_branch(bench):
    limit = len(Chat(QWEN, bench.pool.schemas, thinking=False).prompt(TASK.messages)) + 600
    script = Script(call("echo", text="x7", times=1000), "hello")
    episode = bench.run(script, max_episode_tokens=limit, max_turn_tokens=100, shorten_results=True)
    assert (episode.reward, episode.branches, len(episode.calls[0].result)) == (1, [], 2000)
    assert f"\n{SHORTENED}" in read(script, 1) and limit - 102 <= episode.turns[1].start <= limit - 100


def test_a_context_that_is_full_of_replies_ends_the_episode_all_the_same(bench):
    limit = len(Chat(QWEN, bench.pool.schemas, thinking=False).prompt(TASK.messages)) + 700
    script = Script(*["x7" * 100 + call("look")] * 4)
    episode = bench.run(script, max_episode_tokens=limit, shorten_results=True)
    assert (episode.end_reason, episode.branches) == ("max_episode_tokens", [])


ENDINGS = {
    "server": (call("leave"), {}),
    "function": (call("submit", answer="7"), {}),
    "hook": (call("look"), {"should_end": lambda episode: episode.calls[-1].name == "look"}),
}


@pytest.mark.parametrize("way", ENDINGS)
def test_an_ending_call_is_the_last_to_run_and_its_turn_is_rewarded(bench, way):
    ending, hooks = ENDINGS[way]
    rewards = {"worked": lambda _, turn: sum(made.ok for made in turn.calls), "calls": lambda e: len(e.calls)}
    environment, env = having(rewards=lambda: rewards, **hooks), EnvConfig(rewards=("calls",), turn_rewards=("worked",))
    NOTES.clear()
    script = Script(call("submit", answer="wait"), call("note", text="before") + ending + call("note", text="after"))
    episode = bench.run(script, environment, env)
    assert (episode.end_reason, episode.reward, NOTES) == ("done", 4, ["before"])
    assert episode.calls[-1].result == "Error: The episode is over."
    assert [turn.reward for turn in episode.turns] == [1, 2]


def test_the_last_turns_calls_run_only_if_they_may_end_the_episode(bench):
    for way, reason in {"function": "done", "hook": "done", "server": "max_turns"}.items():  # `leave` does not say so
        ending, hooks = ENDINGS[way]
        episode = bench.run(Script(ending), having(**hooks), max_turns=1)
        assert (episode.end_reason, episode.calls[0].ok) == (reason, reason == "done")
    assert bench.run(Script(call("submit", answer="wait")), max_turns=1).end_reason == "max_turns"


def test_the_environment_ends_an_episode_after_its_reply(bench):
    environment = having(reply=lambda _: "Again.", should_end=lambda episode: episode.answer == "hello")
    episode = bench.run(Script("hi", "hello"), environment)
    assert (episode.end_reason, episode.reward, len(episode.turns)) == ("done", 1, 2)


def test_an_episodes_block_is_outside_its_deadline_and_is_left_on_any_end(bench):
    left = []

    @contextlib.asynccontextmanager
    async def hold(episode):
        await asyncio.sleep(episode.task.extra.get("queue", 0))
        yield
        left.append(len(episode.turns))

    def broken(*_):
        raise ToolFault("No sandbox.")

    async def cancel(script):
        running = asyncio.create_task(bench.start(script, having(open_episode=hold)))
        while not script.asked:
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])

    slow = dataclasses.replace(TASK, extra={"queue": 0.6})
    assert bench.run(Script("hello"), having(open_episode=hold), task=slow, episode_timeout=0.5).reward == 1
    assert bench.run(Script("hello"), having(open_episode=hold, finish=broken)).fault == "No sandbox."
    bench.loop.run(cancel(Script(None)))
    assert left == [1, 1, 0]
    assert bench.loop.run(bench.start(Script(), having(open_episode=broken))).fault == "No sandbox."


def checked(bench, path, environment, env=None, tools=None):
    checks = TaskChecks(path.name, Scorer(env or EnvConfig(), environment), environment, Config())
    tasks = list(open_tasks(str(path), check=checks.problem))
    checks.check_tools(bench.pool.tools if tools is None else tools)
    return tasks


def task_file(folder, *cells, **columns):
    rows = ({"prompt": "Say it.", "answer": "hello", "tools": cell, **columns} for cell in cells)
    (path := folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def shown_tools(bench, environment, task):
    script = Script("hello")
    bench.run(script, environment, task=task)
    assert prompt_length(environment, bench.chat, task, 4000, bench.pool.tools) == len(script.asked[0][0])
    return re.findall(r'"name": "(\w+)"', read(script, 0))


def test_a_tools_column_chooses_the_tools_in_each_form_that_files_have(bench, tmp_path):
    schemas = [{"type": "function", "function": {"name": "echo", "parameters": {}}}, {"name": "look"}]
    both = [["echo", "look"], "functions.echo, door.look", '["ech?", "*.lo*"]', "['echo' 'look']", schemas]
    both += [json.dumps(schemas), list(map(json.dumps, schemas))]
    tasks = checked(bench, task_file(tmp_path, *both, None, "", [], "door.*"), environment := Environment())
    (table := tmp_path / "tasks.csv").write_text(
        'prompt,answer,Tools\na,b,"[""note""]"\na,b,\na,b,[]\na,b,"note,look"\n'
    )
    tasks += checked(bench, table, environment)
    assert [shown_tools(bench, environment, task) for task in tasks] == [
        *[["look", "echo"]] * len(both),
        *[ALL, ALL, [], ["leave", "look"]],
        *[["note"], ALL, [], ["look", "note"]],
    ]


def test_an_episode_keeps_the_schemas_of_its_tasks_tools(bench):
    chosen = bench.run(Script("hello"), task=dataclasses.replace(TASK, extra={"tools": ["echo"]}))
    assert [tool["function"]["name"] for tool in chosen.tools] == ["echo"] and bench.run(Script("hello")).tools is None


@pytest.mark.parametrize("names", [["echo"], []])
def test_a_call_to_a_tool_that_the_task_lacks_is_a_mistake_but_hooks_reach_all(bench, names):
    async def use(episode, tools):
        await tools.call("note", {"text": "hook"})

    NOTES.clear()
    task, script = dataclasses.replace(TASK, extra={"tools": names}), Script(call("note", text="model"), "hello")
    episode = bench.run(script, having(start=use, finish=use), task=task)
    assert (episode.calls[0].result, episode.reward, NOTES) == ("There is no tool note.", 1, ["hook", "hook"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ((["echo"], ["hammer"]), "row-2 of tasks.jsonl has 'hammer' in column tools.* No server has it"),
        (("ecko",), "Did you mean echo"),
        (("no_such_tool",), "No server has it"),
        (("smash",), "door.smash is in tools.exclude"),
        (("door",), r"a server, whose tools are 'door\.\*'"),
        (("echo", 3), "row-2 .* has '3'"),
    ],
)
def test_a_name_that_is_no_tool_on_offer_is_refused_before_training(bench, tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        checked(bench, task_file(tmp_path, *cells), Environment())


def test_an_expected_tool_that_the_task_is_not_offered_is_refused(bench, tmp_path):
    path = task_file(tmp_path, ["echo", "look"], ["echo"], expected_tools=["look"])
    with pytest.raises(UserError, match=r"row-2 .* 'look' in expected_tools, but not among its tools"):
        checked(bench, path, Environment(), EnvConfig(rewards=("expected_tools",)))


def test_a_tools_column_that_means_something_else_gets_a_notice_and_changes_nothing(bench, tmp_path, caplog):
    tasks = checked(bench, task_file(tmp_path, ["hammer", "tape_measure"], [], 3, {"a": 1}), own := Environment())
    assert [shown_tools(bench, own, task) for task in tasks] == [ALL] * 4
    assert tasks[0].extra["tools"] == ["hammer", "tape_measure"]
    checked(bench, task_file(tmp_path, [{"name": "get_weather"}]), Environment(), tools=[])
    notices = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert [re.search(r"names no tool .* has '(\w+)'", each)[1] for each in notices] == ["hammer", "get_weather"]
    (task,) = checked(bench, task_file(tmp_path, "echo"), own)
    assert shown_tools(bench, own, task) == ["echo"]


def test_the_docs_environment_gives_each_source_its_prompt_and_tools(bench, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "environments.md").read_text(encoding="utf-8")
    (tmp_path / "mixed.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1])
    environment = load_file(tmp_path / "mixed.py").Mixed()
    for source, prompt, tools in (("maths", "Work it out.", []), ("rooms", "Find the way out.", ["leave", "look"])):
        task = dataclasses.replace(TASK, source=source)
        assert shown_tools(bench, environment, task) == tools
        assert bench.run(Script("hello"), environment, task=task).messages[0]["content"] == prompt
    with pytest.raises(UserError, match=r"'hammer' from the environment's choose_tools\(\)"):
        checked(bench, task_file(tmp_path, None), having(choose_tools=lambda task: ["hammer"]))


SHOP = """
from mtgrpo_jax import Environment

class Shop(Environment):
    system_prompt, servers = "Sell.", "servers.json"

    def __init__(self, stock: int = 1):
        self.stock = stock

    def prompt(self, task):
        self.stock -= 1
        return self.system_prompt
"""


def test_a_given_class_or_object_gets_the_runs_settings_and_the_object_keeps_its_own(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "servers.json").write_text("{}")
    shop, servers = load_file(tmp_path / "shop.py").Shop, str(tmp_path / "servers.json")
    made = load_environment(EnvConfig(options=("stock=5",), system_prompt="Buy."), type("Branch", (shop,), {}))
    assert (made.stock, made.system_prompt, made.servers) == (5, "Buy.", servers)

    own = shop(9)
    first, second = load_environment(EnvConfig(system_prompt="Buy."), own), load_environment(EnvConfig(), own)
    assert [(run.prompt(TASK), run.servers) for run in (first, second)] == [("Buy.", servers), ("Sell.", servers)]
    assert (own.stock, own.system_prompt, own.servers) == (7, "Sell.", "servers.json")
    own.stock = 20
    assert first.stock == 20 and isinstance(first, shop)

    monkeypatch.chdir(tmp_path.parent)
    exec(SHOP, notebook := {"__name__": "a_notebook"})
    for given in (notebook["Shop"], notebook["Shop"]()):
        assert load_environment(EnvConfig(), given).servers == str(tmp_path.parent / "servers.json")


@pytest.mark.parametrize(
    ("given", "message"),
    [("math", "not a str. A name goes in env.name"), (dict, "not the class dict"), (Environment(), "are for a class")],
)
def test_what_is_no_environment_or_cannot_take_options_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        load_environment(EnvConfig(options=("stock=5",)), given)


def test_an_environments_default_rewards_yield_to_any_that_the_user_names():
    environment = having(default_rewards=["won"], default_turn_rewards=["moved"])
    assert with_default_rewards(EnvConfig(), environment) == EnvConfig(rewards=("won",), turn_rewards=("moved",))
    assert with_default_rewards(EnvConfig(turn_rewards=("mine",)), environment).turn_rewards == ("mine",)
    assert with_default_rewards(named := EnvConfig(rewards=("numeric",)), environment) == named
