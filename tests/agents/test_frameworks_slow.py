"""The Agents SDK and LangGraph play whole episodes, and the example's agent sends the prompts of our own loop."""

import asyncio
import logging
import os
import shlex
import sys
from datetime import date

import pytest
from agent_bench import Scripts, call_text, play, play_all
from chat_families import CHATML, make_tokenizer
from episode_bench import KEY, TASK
from running import REPOSITORY
from starting import started

from mtgrpo_jax.agents import AgentRunner, HiddenColumns
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config.recipes import load_config
from mtgrpo_jax.rollout.episodes import EpisodeRunner, with_system_prompt

pytestmark = pytest.mark.slow  # the frameworks take seconds to import

TURNS = ("Let me see.\n" + call_text("add", a=1, b=2), f"{call_text('add', a=3, b=4)}\n{call_text('add', a=5, b=6)}")
EXAMPLE = REPOSITORY / "examples" / "lookup_agent"


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return str(a + b)


def agents_sdk(use_responses, streamed):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent(name="adder", instructions="Use the tool.", tools=[function_tool(add)])

    async def play(task, endpoint):
        provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key, use_responses=use_responses)
        config = RunConfig(model=endpoint.model, model_provider=provider, tracing_disabled=True)
        if not streamed:
            return (await Runner.run(agent, task.messages, run_config=config)).final_output
        result = Runner.run_streamed(agent, task.messages, run_config=config)
        assert [event async for event in result.stream_events() if event.type == "raw_response_event"]
        return result.final_output

    return play


def langgraph(provider, streamed):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    def graph(endpoint):
        url = endpoint.base_url if provider == "openai" else endpoint.base_url.removesuffix("/v1")
        kind = ChatOpenAI if provider == "openai" else ChatAnthropic
        model = kind(model=endpoint.model, base_url=url, api_key=endpoint.api_key, streaming=streamed)
        return create_agent(model, [add], system_prompt="Use the tool.")

    async def play(task, endpoint):
        return (await graph(endpoint).ainvoke({"messages": task.messages}))["messages"][-1].text

    return play if streamed else lambda task, end: graph(end).invoke({"messages": task.messages})["messages"][-1].text


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("framework", "api"), [(agents_sdk, False), (agents_sdk, True), (langgraph, "openai"), (langgraph, "anthropic")]
)
def test_a_framework_plays_tool_using_episodes_without_a_branch(framework, api, streamed, caplog, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:  # LangChain logs that it saw one
        monkeypatch.delenv(name)
    caplog.set_level(logging.INFO)  # as an agent's own logging.basicConfig may
    agent, sampler = framework(api, streamed), Scripts(*TURNS, "hello")
    for episode in play_all(agent, sampler, [TASK] * 2):
        assert (episode.fault, episode.reward, episode.branches) == ("", 1, [])
        assert [(call.result, call.ok) for call in episode.calls] == [("3", True), ("7", True), ("11", True)]
        assert [episode.token_ids[turn.start : turn.end] for turn in episode.turns] == sampler.of[
            KEY._replace(number=0)
        ].turns
    (stopped,) = play_all(agent, Scripts(*TURNS), [TASK], max_turns=2)
    assert (stopped.fault, stopped.reward, stopped.end_reason) == ("", 0, "max_turns")
    assert [record.getMessage() for record in caplog.records if not record.name.startswith("mtgrpo_jax")] == []


def test_the_examples_agent_runs_by_itself():
    command = shlex.join([sys.executable, str(EXAMPLE / "agent.py"), "What is the code of Nobody?"])
    episode = play(command, call_text("find", company="Nobody"), "hello")
    assert (episode.fault, episode.answer, episode.calls[0].result) == ("", "hello", "no such company")


def test_the_examples_agent_sends_the_ids_of_our_own_loop_and_of_sft(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    inputs = started(load_config(EXAMPLE / "config.py"), tmp_path)
    assert "mtgrpo" not in (EXAMPLE / "agent.py").read_text()
    # As SmolLM2's, this template knows no tools.
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    tokenizer, lookup = make_tokenizer(template, CHATML), inputs.environment
    config = inputs.config.rollout
    config = type(config)(
        **vars(config) | {"max_turn_tokens": 200, "max_episode_tokens": 2000}
    )  # this vocabulary is small

    async def both(task, *turns):
        parts = {"chat": inputs.chat, "pool": inputs.server_list, "environment": lookup, "scorer": inputs.scorer}
        ours = EpisodeRunner(config, sampler=Scripts(*turns, tokenizer=tokenizer), **parts)
        theirs = AgentRunner(
            config,
            inputs.agent,
            HiddenColumns(inputs.config.data),
            sampler=Scripts(*turns, tokenizer=tokenizer),
            **parts,
        )
        try:
            expected, episode = [await runner.run(task, KEY, 1.0) for runner in (ours, theirs)]
        finally:
            await theirs.close()
        assert (episode.fault, episode.branches) == ("", [])
        for name in ("token_ids", "sampled", "reward", "turn_rewards", "end_reason"):
            assert episode.record()[name] == expected.record()[name], name
        return episode

    async def main():
        async with inputs.server_list:
            inputs.chat = Chat(tokenizer, inputs.server_list.schemas, thinking=False, today=date.today())
            rewards = []
            for task, shown in list(zip(lookup.tasks("sft"), lookup.demonstrations(), strict=True))[:4]:
                taught = inputs.chat.demonstration(type(shown)(with_system_prompt(lookup, shown.messages)))
                episode = await both(task, *(taught.token_ids[turn.start : turn.end] for turn in taught.turns))
                assert episode.token_ids == taught.token_ids
                rewards.append(episode.reward + episode.turns[0].reward)
            assert sorted(rewards) == [0, 0, 0.2, 1.2]
            await both(task, call_text("find", company="Nobody"), call_text("get", field="age", code="1"), "unknown")
            await both(task, call_text("get", field="price"), call_text("find", company="A"), call_text("find"))
            await both(task, "1 " * 300)

    asyncio.run(main())
