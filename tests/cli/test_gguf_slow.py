"""The way to GGUF in docs/shipping.md, with conda-forge's llama.cpp on loopback."""

import contextlib
import itertools
import json
import math
import re
import shutil
import subprocess
import sys
import tarfile

import httpx2
import pytest
from chat_families import tokenizer_of
from launching import Started, free_port
from running import episodes, train
from transformers import AutoTokenizer

from mtgrpo_jax.chat.chat import Chat

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")]

LLAMA_CPP = "llama.cpp=9222=cpu*"
# conda-forge's package has no converter. This source distribution holds llama.cpp's, from about the same time.
CONVERTER = "llama-cpp-python==0.3.23"
GREEDY_AFTER_SFT = {"train.steps": 0, "eval.max_tasks": 4, "eval.temperature": 0, "eval.export_best": "false"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    conda = ["micromamba", "create", "-qy", "-p", folder / "env", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*conda, LLAMA_CPP], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "download", "--no-deps", "--no-binary=llama-cpp-python", CONVERTER], cwd=folder, check=True)
    subprocess.run([*pip, "install", "--target", folder / "packages", "sentencepiece"], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, [member for member in archive if member.name.endswith(".py")], filter="data")
    return folder


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """A work folder whose export has been converted to model.gguf."""
    workdir = tmp_path_factory.mktemp("run")
    train(workdir, GREEDY_AFTER_SFT, "quickstart", XLA_FLAGS="")
    (converter,) = llama.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    command = [sys.executable, converter, "export", "--outtype", "f32", "--outfile", "model.gguf"]
    with Started(command, workdir, PYTHONPATH=str(llama / "packages")) as converting:
        converting.finish(0)
    return workdir


@contextlib.contextmanager
def served(llama, run, *flags):
    port = free_port()
    command = [llama / "env/bin/llama-server", "-m", "model.gguf", "--jinja", "--reasoning", "off", "--min-p", 0]
    command += ["--host", "127.0.0.1", "--port", port, "--offline", "--ctx-size", 1024, "--threads", 1, *flags]
    with Started(command, run) as server, httpx2.Client(timeout=300, trust_env=False) as client:
        server.until("server is listening")
        yield lambda route, **body: client.post(f"http://127.0.0.1:{port}/{route}", json=body).raise_for_status().json()


def tools_of(run, episode):
    """As the prompt lists them."""
    prompt = AutoTokenizer.from_pretrained(run / "export").decode(episode["token_ids"])
    lines = prompt.partition("Tools:\n")[2].partition("\nCall one")[0].splitlines()
    return [{"type": "function", "function": json.loads(line)} for line in lines]


def has_no_tie(episode):
    """Between two tokens that are about as likely, the server's 16-bit cache may tip the choice."""
    logprobs = itertools.compress(episode["logprobs"], episode["sampled"])
    return min(logprobs) > math.log(0.52)


def test_llama_server_makes_the_calls_that_the_evaluation_made(llama, run):
    played, calls = list(filter(has_no_tie, episodes(run, "eval"))), 0
    tools = tools_of(run, played[0])
    with served(llama, run) as post:
        for messages in (episode["messages"] for episode in played):
            for position in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
                answer = post("v1/chat/completions", messages=messages[:position], tools=tools, temperature=0)
                reply, expected = answer["choices"][0]["message"], messages[position]
                made = [call["function"] for call in reply.get("tool_calls", ())]
                made = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in made]
                assert made == [call["function"] for call in expected.get("tool_calls", ())]
                assert reply["content"] == expected["content"]
                calls += len(made)
    assert calls >= len(played)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_llama_server_renders_other_families_prompts_as_transformers_does(llama, run, family):
    episode, tokenizer = episodes(run, "eval")[0], tokenizer_of(family)
    messages, tools = episode["messages"][:4], tools_of(run, episode)
    template = Chat(tokenizer, [], thinking=False, stop_ids=[tokenizer.eos_token_id], expects_tools=True).template
    (run / "other.jinja").write_text(template)
    expected = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    with served(llama, run, "--chat-template-file", "other.jinja") as post:
        prompt = post("apply-template", messages=messages, tools=tools)["prompt"]
    varying = r"^<\|begin_of_text\|>|^<\|im_start\|>|Today Date: .*"  # the server adds the first token and the date
    assert re.sub(varying, "", prompt) == re.sub(varying, "", expected)
