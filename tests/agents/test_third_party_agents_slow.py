"""Pydantic AI, smolagents and mini-swe-agent play whole episodes, and talk to nothing but the endpoint."""

import asyncio
import dataclasses
import socket
import threading

import pytest
from agent_bench import Scripts, call_text, open_runner, play
from episode_bench import KEY, TASK

pytestmark = pytest.mark.slow  # the frameworks take seconds to import

SETTINGS = {"max_episode_tokens": 20_000, "max_turns": 8, "env": {"rewards": ("expected_tools", "format")}}


def expecting(tool):
    return dataclasses.replace(TASK, extra={"expected_tools": [tool]})


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    """Turns off telemetry and the look-up of prices, and fails the test if any other host is looked up."""
    variables = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OTEL_SDK_DISABLED": "true",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
        "MSWEA_COST_TRACKING": "ignore_errors",
        "MSWEA_SILENT_STARTUP": "1",
        "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path / "mini"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    look_up, others = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **named):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **named)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not others


def pydantic_agent(api):
    from pydantic_ai import Agent, ModelRetry, ToolOutput
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def add(a: int, b: int = 2) -> int:
        if a < 0:
            raise ModelRetry("The disk is full.")
        return a + b

    async def agent(task, endpoint):
        provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
        model = (OpenAIChatModel if api == "chat" else OpenAIResponsesModel)(endpoint.model, provider=provider)
        adder = Agent(model, tools=[add], output_type=ToolOutput(str), retries=3)
        return (await adder.run(task.messages[-1]["content"])).output

    return agent, call_text("final_result", response="hello")


def smol_agent(api):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    @tool
    def add(a: int, b: int = 2) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        if a < 0:
            raise ValueError("The disk is full.")
        return a + b

    def agent(task, endpoint):
        model = OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)
        return str(ToolCallingAgent([add], model, verbosity_level=-1).run(task.messages[-1]["content"]))

    return agent, call_text("final_answer", answer="hello")


@pytest.mark.parametrize(
    ("framework", "api"), [(pydantic_agent, "chat"), (pydantic_agent, "responses"), (smol_agent, "")]
)
def test_rewards_see_each_result_and_pay_only_for_calls_that_worked(framework, api):
    agent, finishing = framework(api)
    both = f"{call_text('add', a=3, b=4)}\n{call_text('add', a=6)}"
    turns = call_text("add", a=1), call_text("add", a=-1), call_text("add", a="x"), both, finishing
    episode = play(agent, *turns, task=expecting("add"), **SETTINGS)
    assert (episode.end_reason, episode.answer) == ("answer", "hello"), episode.error or episode.fault
    assert [call.ok for call in episode.calls] == [True, False, False, True, True, True]
    first, raised, invalid, *parallel, _ = (call.result for call in episode.calls)
    assert (first, parallel) == ("3", ["7", "8"]) and "The disk is full." in raised and "integer" in invalid
    assert bool(episode.branches) == (framework is smol_agent)

    for a, reward in ((1, 1.0), (-1, 0.5)):
        episode = play(agent, call_text("add", a=a), finishing, task=expecting("add"), **SETTINGS)
        assert episode.rewards == pytest.approx({"expected_tools": reward, "format": 1})


@pytest.fixture
def mini(tmp_path):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    config = get_config_from_spec("mini.yaml")

    def agent(task, endpoint):
        address = {"api_base": endpoint.base_url, "api_key": endpoint.api_key}
        model = LitellmModel(**config["model"] | {"model_name": f"openai/{endpoint.model}", "model_kwargs": address})
        swe = DefaultAgent(model, LocalEnvironment(cwd=str(tmp_path)), **config["agent"])
        return swe.run(task.messages[-1]["content"])["submission"].strip()

    return agent


def bash(command):
    return call_text("bash", command=command)


def test_mini_swe_agent_plays_a_whole_episode(mini):
    finishing = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo hello")
    turns = bash("echo seen"), bash("exit 3"), call_text("python"), bash("echo again"), finishing
    episode = play(mini, *turns, task=expecting("bash"), **SETTINGS)
    assert (episode.end_reason, episode.answer) == ("answer", "hello"), episode.error or episode.fault
    assert [call.ok for call in episode.calls] == [True, False, False, True, True]
    for call, words in zip(episode.calls, ["seen", '"returncode": 3', "Unknown tool", "again"], strict=False):
        assert words in call.result

    for command, reward in (("true", 1.0), ("false", 0.5)):
        episode = play(mini, bash(command), finishing, task=expecting("bash"), **SETTINGS)
        assert episode.rewards == pytest.approx({"expected_tools": reward, "format": 1})


def test_mini_swe_agent_is_ended_at_the_last_turn_although_it_would_retry(mini):
    has_ended = threading.Event()

    def agent(task, endpoint):
        try:
            return mini(task, endpoint)
        finally:
            has_ended.set()

    async def main():
        async with open_runner(agent, Scripts(bash("echo seen")), max_turns=1, max_episode_tokens=20_000) as runner:
            episode = await runner.run(TASK, KEY, 0.7)
            assert await asyncio.to_thread(has_ended.wait, 120)  # its thread gives up once its key is refused
        return episode

    episode = asyncio.run(main())
    assert (episode.end_reason, episode.reward) == ("max_turns", 0) and "seen" in episode.calls[0].result
    assert "was ended" in episode.notes["agent"]
