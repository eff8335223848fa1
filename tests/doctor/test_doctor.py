import json
import re
import select
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
from in_process import one_device
from running import REPOSITORY, TWO_TURNS

from mtgrpo_jax.cli import main
from mtgrpo_jax.model.files.random_model import write_random_model

SECRET = "sk-planted-0123456789abcdef"
MARKING_ALLOWED = {"tools.allow": "mark", "tools.shared": "m"}
SHOP = {"command": sys.executable, "args": [str(REPOSITORY / "tests" / "servers" / "shop.py")]}
GOOD = '{"prompt": "1+1?", "answer": "2"}\n'
FILES = {
    "plain.py": """import mtgrpo_jax
def get_config():
    config = mtgrpo_jax.default_config()
    config.model.name, config.data.train = "random:qwen3", "good.jsonl"
    return config
""",
    "good.jsonl": GOOD,
    "thousands.csv": "question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(50)) + 'More?,"1,500"\n',
    "open.jsonl": '{"prompt": "Write a poem."}\n',
    "bad.jsonl": GOOD + '{"prompt": "2+2?", "answer": \n' + GOOD + '{"prompt": "3+3?"}\n"text"\n' + GOOD,
    "bad.csv": "question,answer\n1+1?,2\none, or two?,2\n,3\n",
    "long.csv": "question,answer\n2+2?,4\n" + "long " * 900 + ",4\n",
    "rewards.py": """import json
def parses(episode): return json.loads(episode.answer)
def forgets(episode): episode.answer
def two(episode, other): return 1
def first_call(episode, turn): return len(turn.calls[0].arguments["query"])
def polite(episode): return "please" in episode.answer
async def blocks(episode): __import__("time").sleep(30)
def too_few(episodes): return [1]
def marked(episode): return any(call.name == "mark" and episode.task.sku for call in episode.calls)
def above_one(episode): return float(episode.task.answers[0]) > 1
""",
    "mine.py": """import json
from agent_bench import ask
def good(task, endpoint): return ask(endpoint, task.messages)["content"]
def picky(task, endpoint): return good(task, endpoint)[0]
def parses(task, endpoint): return json.loads(good(task, endpoint))["answer"]
def elsewhere(task, endpoint): return "2"
def number(task, endpoint): return len(good(task, endpoint))
""",
    "env.py": """from mtgrpo_jax import Environment
class Posts(Environment):
    async def start(self, episode, tools):
        await tools.call("mark", {}, hidden=True)
""",
    "marking.py": """from mcp.server import MCPServer
server = MCPServer("marking")
@server.tool()
def mark() -> str:
    return str(open("called", "w"))
server.run()
""",
    "marking.json": json.dumps({"mcpServers": {"m": {"command": sys.executable, "args": ["marking.py"]}}}),
    "shop.json": json.dumps({"mcpServers": {"shop": SHOP}}),
    "keyless.json": json.dumps({"mcpServers": {"shop": SHOP | {"env": {"SHOP_API_KEY": "${UNSET_SHOP_KEY}"}}}}),
    "servers.json": json.dumps(
        {
            "mcpServers": {
                "shop": SHOP,
                "dead": {"command": sys.executable, "args": ["-c", "import os; exit('refused ' + os.environ['K_KEY'])"],
                         "env": {"K_KEY": SECRET}},
                "absent": {"command": "no-such-program"},
            }
        }
    ),
}  # fmt: skip


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Gives the numbered problems, and all that was printed."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def examine(settings, *flags, config="plain.py"):
        status = main(["doctor", "--config", str(config), *(f"--config.{k}={v}" for k, v in settings.items()), *flags])
        output = capsys.readouterr()
        problems = re.split(r"\n\n *\d+\. ", output.out)[1:]
        assert status == bool(problems), output
        assert not (tmp_path / "runs").exists()
        return problems, output.out + output.err

    return examine


def assert_named(problems, expected):
    """Each mistake once, and nothing else."""
    assert {words: sum(words in problem for problem in problems) for words in expected} == dict.fromkeys(expected, 1)
    assert len(problems) == len(expected), problems


def test_mistakes_in_many_places_are_all_named_at_once(doctor, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "project")
    monkeypatch.setenv("HOME", ".")
    settings = {
        "optim.learnig_rate": 1,
        "rollout.temperature": 0,
        "rollout.group_size": 1,
        "mesh.tensor": 3,
        "model.init_from": "nowhere",
        "data.train": "bad.jsonl",
        "data.eval": "bad.csv",
        "sft.data": "missing.jsonl",
        "tools.servers": "servers.json",
        "env.rewards": "exact_match,contans,rewards.py:two",
    }
    problems, output = doctor(settings)
    expected = [
        "Did you mean optim.learning_rate?",
        "rollout.temperature must be above 0",
        "rollout.group_size=1 gives no signal",
        "These do: tensor=1",
        "holds no checkpoint and no PEFT adapter",
        "bad.jsonl, line 2: this is not valid JSON",
        "bad.jsonl, line 5: a row must be an object",
        "bad.csv, line 3: it has 3 cells",
        "bad.csv, line 4: the prompt",
        "missing.jsonl",
        "Its last output:\n      refused",
        "no-such-program",
        "Did you mean contains?",
        "must take (episode)",
        "WANDB_API_KEY",
    ]
    assert_named(problems, expected)
    assert re.search("skipped .*the rewards on scripted episodes", output)
    assert SECRET not in output


def test_a_row_that_a_reward_cannot_score_and_an_unset_variable_are_named(doctor):
    problems, _ = doctor({"data.train": "bad.jsonl", "tools.servers": "keyless.json"})
    rows = ["line 2", "line 4: The reward exact_match needs an answer", "line 5"]
    assert_named(problems, [*rows, "needs the variable UNSET_SHOP_KEY"])


def test_mistakes_that_need_sound_tasks_and_servers_are_all_named_at_once(doctor):
    settings = {
        "data.eval": "long.csv",
        "tools.servers": "shop.json",
        "env.rewards": "exact_match,rewards.py:parses,rewards.py:forgets",
        "env.turn_rewards": "rewards.py:first_call",
    }
    problems, output = doctor(settings)
    question = "--config.tools.allow=shop.empty_basket,shop.post_message --config.tools.stateful=shop"
    assert_named(problems, [question, "1 of 2 held-out prompts", "rewards.py:2: JSONDecode", "rewards.py:5: KeyError"])
    assert re.search("The reward forgets .* returned None", output)
    assert "skipped  " not in output


def test_names_of_tools_and_servers_are_checked(doctor):
    names = {"tools.include": "prize,cover", "tools.allow": "post*"}
    problems, _ = doctor({"tools.servers": "shop.json"} | names)
    assert_named(problems, ["Did you mean price?", "takes a tool by its own name"])
    assert_named(doctor({"tools.servers": "shop.json", "tools.budgets": "shoq=3"})[0], ["tools.budgets names shoq"])


def test_what_a_run_would_ask_about_tools_is_named(doctor):
    problems, _ = doctor({"tools.servers": "marking.json"})
    assert_named(problems, ["--config.tools.allow=m.mark --config.tools.stateful=m"])


def test_a_broken_environment_or_model_causes_no_false_alarms(doctor):
    problems, _ = doctor({"env.name": "lookupp", "model.name": "./nowhere"}, config="smoke")
    assert_named(problems, ["Did you mean lookup?", "no folder ./nowhere"])


def test_a_server_that_fails_causes_no_false_alarm_about_sft_data_with_calls(doctor, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "price", "arguments": {}}}]}
    replies = [call, {"role": "tool", "name": "price", "content": "2"}, {"role": "assistant", "content": "2"}]
    (tmp_path / "sft.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "?"}, *replies]}))
    (tmp_path / "absent.json").write_text(json.dumps({"mcpServers": {"absent": {"command": "no-such-program"}}}))
    write_random_model(model := tmp_path / "model", "qwen3", seed=0)
    (model / "chat_template.jinja").write_text(  # as SmolLM2's, it ignores tools
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
    )
    problems, output = doctor({"model.name": model, "tools.servers": "absent.json", "sft.data": "sft.jsonl"})
    assert_named(problems, ["no-such-program"])
    assert re.search("skipped .*the chat template", output)


def test_the_models_files_and_the_machine_are_checked(doctor, tmp_path, monkeypatch):
    write_random_model(model := tmp_path / "model", "qwen3", seed=0)
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    (model / "chat_template.jinja").write_text("{% for message in messages %}")
    huge = json.loads((model / "config.json").read_text()) | {"intermediate_size": 2**31}
    (model / "config.json").write_text(json.dumps(huge))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"model.name": model, "rollout.engine": "vllm", "vllm.urls": url}
        problems, _ = doctor(settings, "--workdir=good.jsonl/run")
    expected = ["is damaged", "chat template", "This host has", "lower checkpoint.keep", "does not answer"]
    assert_named(problems, [*expected, "cannot be written"])


def test_a_python_without_vllm_is_named(doctor):
    problems, _ = doctor({"rollout.engine": "vllm", "vllm.python": sys.executable, "vllm.args": "--port=1"})
    assert_named(problems, ["has no vLLM", "may not hold --port"])


def test_no_tool_is_called_without_rollouts(doctor, tmp_path):
    problems, output = doctor({"env.name": "env.py:Posts", "tools.servers": "marking.json"} | MARKING_ALLOWED)
    assert (problems, (tmp_path / "called").exists()) == ([], False)
    assert "not tried" in output


def test_a_reward_that_fails_only_on_one_tools_calls_is_named(doctor, tmp_path):
    problems, _ = doctor({"env.rewards": "rewards.py:marked", "tools.servers": "marking.json"} | MARKING_ALLOWED)
    assert_named(problems, ["has no attribute 'sku'"])
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_reward_that_fails_only_on_a_late_unusual_answer_is_named(doctor, split):
    problems, _ = doctor({"env.rewards": "rewards.py:above_one", f"data.{split}": "thousands.csv"})
    assert_named(problems, ["could not convert string to float: '1,500'"])


def test_an_async_reward_that_blocks_is_named(doctor):
    problems, _ = doctor({"env.rewards": "rewards.py:blocks", "env.reward_timeout": 0.5, "tools.call_timeout": 0.5})
    assert_named(problems, ["rewards.py:7 has blocked all episodes"])


@pytest.mark.parametrize(
    ("settings", "expected", "said"),
    [
        ({"env.agent": "mine.py:good"}, [], "tried on 2 scripted episodes of your agent"),
        ({"env.agent": "mine.py:picky"}, [], "1 more failed"),
        ({"env.agent": "mine.py:parses"}, ["If it needs real replies, --rollouts tries those"], "mine.py:5: TypeError"),
        ({"env.agent": "mine.py:elsewhere"}, ["ended without a reply from the model"], "endpoint.base_url"),
        ({"env.agent": "mine.py:number"}, ["of the type int"], "512 at once"),
        ({"env.agent_command": "no-such-program"}, ["'no-such-program' was not found"], "1 for training"),
    ],
)
def test_an_agent_is_tried_on_scripted_replies(doctor, settings, expected, said):
    problems, output = doctor(settings)
    assert_named(problems, expected)
    assert said in output


def test_group_rewards_are_tried_and_the_judge_is_not_asked(doctor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        judge = {"judge.url": f"http://127.0.0.1:{server.getsockname()[1]}/v1", "judge.model": "m", "judge.timeout": 1}
        judge["judge.rubric"] = "Be kind."
        problems, _ = doctor(judge | {"env.group_rewards": "judge,rewards.py:too_few"})
        _, output = doctor(judge | {"env.group_rewards": "judge"})
        assert not select.select([server], [], [], 0)[0]
    assert_named(problems, ["it returned 1 values for 2 episodes"])
    assert "but for the judge" in output


def test_a_teacher_with_another_tokenizer_is_named(doctor, tmp_path):
    write_random_model(teacher := tmp_path / "teacher", "qwen3", seed=0)
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_named(doctor({"teacher.name": teacher})[0], ["in the teacher's"])


@one_device()
def test_rollouts_tell_rewards_that_vary_from_those_that_do_not(doctor, drawers):
    settings = {"model.lora_rank": 4}
    problems, output = doctor(drawers | settings, "--rollouts=4", config=TWO_TURNS)
    assert not problems
    assert "vary in 4 of 4 groups" in output
    problems, _ = doctor(settings, "--rollouts=4", config=TWO_TURNS)
    assert_named(problems, ["Rewards vary in 0 of 4 groups"])


def test_qwen3_5_passes_and_its_states_count_against_the_hosts_memory(doctor):
    settings = {"model.name": "random:qwen3_5_moe", "rollout.cache_tokens": 4096}
    assert not doctor(settings)[0]
    problems, output = doctor(settings | {"rollout.max_rows": 2**30})
    assert_named(problems, ["This host has"])
    assert f"rollout.max_rows={2**29}" in output


@pytest.mark.parametrize("recipe", ["smoke", "qwen3_0_6b_gae", "multi_tool", "conversation"])
def test_recipes_pass_with_a_tiny_model(doctor, recipe):
    small = {"model.name": "random:qwen3", "rollout.engine": "jax", "rollout.max_prompt_tokens": 7000}
    problems, output = doctor(small | {"rollout.max_episode_tokens": 8192}, config=recipe)
    assert not problems
    assert re.search(r"tools +[1-9]\d* offered", output)
