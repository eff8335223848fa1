"""`mtgrpo serve`: which model and limits a name stands for, and the server as a real process."""

import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from episode_bench import Script
from running import environment, finish, train
from served_endpoint import ASK, chat_of

from mtgrpo_jax.agents.endpoint.calls import Call
from mtgrpo_jax.cli import main
from mtgrpo_jax.config import Config, changed
from mtgrpo_jax.run.serving import ServedModel, serving_config


def test_a_call_is_sampled_as_it_asks_and_only_the_last_few_keep_their_cache(caplog):
    script = Script(*["Hi."] * 10)
    model = ServedModel(changed(Config(), {"rollout.temperature": 0.7, "rollout.top_p": 0.9}), chat_of(), script)
    for fields in ({}, {"temperature": 0, "top_p": 0.5}, {"temperature": 1e-40, "top_p": 0}, *[{}] * 7):
        asyncio.run(model.complete(Call(ASK, **fields)))
    assert [(each.temperature, each.top_p) for _, each in script.asked[:3]] == [(0.7, 0.9), (0, 0.5), (0, 1e-5)]
    assert len(set(script.released)) == 2 and not caplog.messages


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./nowhere"], "there is no folder ./nowhere"),
        ([__file__], "is not a work folder"),
        (["random:qwen3", "--port=70000"], "--port must be from 0 to 65535"),
        (["random:qwen3", "--config.train.steps=3"], "train.steps has no effect on serving"),
        (["random:qwen3", "--config.model.name=other"], "is a whole model"),
        (["random:qwen3", "--config.rollout.max_turn_tokens=0"], "rollout.max_turn_tokens"),
        (["random:qwen3", "--port=BUSY"], "Address already in use. Choose another --port."),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(arguments, words, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = [each.replace("BUSY", str(busy.getsockname()[1])) for each in arguments]
        assert main(["serve", "--port=0", *arguments]) == 1
    assert words in capsys.readouterr().err


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train(workdir, {"train.steps": 0, "eval.enabled": False, "sft.learning_rate": 0.01, "rollout.temperature": 0.9})
    return workdir


@pytest.mark.slow
def test_each_part_of_a_work_folder_is_served_as_the_run_sampled_but_without_its_tools(run, tmp_path):
    checkpoint = run / "checkpoints" / "2"
    for path, start in {
        run: checkpoint,
        checkpoint: checkpoint,
        run / "export": "",
        run / "export/adapter": None,
    }.items():
        config = serving_config(str(path), {}, tmp_path)
        assert config.model.init_from == str(path if start is None else start) and config.rollout.temperature == 0.9
        assert (config.env, config.tools, config.rollout.max_turn_tokens) == (Config.env, Config.tools, 4096)
    moved = shutil.copytree(run / "export", tmp_path / "moved")
    for positions, context in ((2048, 2048), (10**6, 16384)):
        saved = json.loads((moved / "config.json").read_text())
        (moved / "config.json").write_text(json.dumps(saved | {"max_position_embeddings": positions}))
        assert serving_config(str(moved), {}, tmp_path).rollout.max_episode_tokens == context


@pytest.mark.parametrize(
    ("part", "stop"),
    [
        pytest.param("", signal.SIGINT, marks=pytest.mark.slow, id="work folder"),
        pytest.param("export", signal.SIGTERM, marks=pytest.mark.soak, id="export"),
        pytest.param("export/adapter", signal.SIGINT, marks=pytest.mark.soak, id="adapter"),
    ],
)
def test_the_server_answers_as_transformers_does_and_stops_cleanly(run, part, stop):
    import anthropic
    import openai
    import psutil
    import torch
    import transformers
    from tiny_models import torch_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export")
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    ids = torch_model(run / "export").generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    expected = tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True).strip()

    command = [sys.executable, "-m", "mtgrpo_jax.cli", "serve", str(run / part), "--port", "0"]
    command.append("--config.rollout.max_episode_tokens=1024")
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        found = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())
        assert found, process.stderr.read()
        client = openai.OpenAI(base_url=found[0], api_key="any")

        def ask(messages=ASK, **fields):
            reply = client.chat.completions.create(model="any", messages=messages, max_tokens=12, **fields)
            return reply.choices[0].message.content

        assert expected and ask(temperature=0) == ask(temperature=2, top_p=0) == expected
        assert ask(temperature=2) != ask(temperature=2)
        messages = anthropic.Anthropic(base_url=found[0].removesuffix("/v1"), api_key="any").messages
        assert messages.count_tokens(model="any", messages=ASK).input_tokens == len(prompt)
        with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
            ask([{"role": "user", "content": "x y " * 2000}])
        assert not psutil.Process(process.pid).children()
    finally:
        process.send_signal(stop)
        stderr = finish(process)
    assert "temperature" not in stderr
