"""The episode loop against real OpenEnv servers."""

import asyncio
import contextlib
import json
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from episode_bench import KEY, QWEN, Script
from servers.scripted import call
from starting import started

from mtgrpo_jax import UserError
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import resolve
from mtgrpo_jax.rollout.episodes import EpisodeRunner
from mtgrpo_jax.system.user_code import bundled, load_file

REPOSITORY = Path(__file__).parents[2]
slow = pytest.mark.slow


@contextlib.contextmanager
def servers():
    command = [REPOSITORY / ".venv-openenv/bin/python", REPOSITORY / "tests/servers/openenv_games.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield {name: f"http://127.0.0.1:{port}" for name, port in json.loads(process.stdout.readline()).items()}


@pytest.fixture(scope="module")
def urls():
    with servers() as found:
        yield found


class Game:
    """What a run makes of `env.name=openenv`, around a scripted sampler."""

    def __init__(self, folder, url, *options, **settings):
        values = {"env.name": "openenv", "env.options": (f"url={url}", *options), "rollout.max_turns": 8}
        self.inputs = started(resolve(values | {key.replace("__", "."): v for key, v in settings.items()}), folder)

    def play(self, task, script):
        inputs = self.inputs
        parts = {"pool": inputs.server_list, "environment": inputs.environment, "scorer": inputs.scorer}
        chat = Chat(QWEN, inputs.server_list.schemas, thinking=False)
        runner = EpisodeRunner(inputs.config.rollout, chat=chat, sampler=script, **parts)
        return runner.run(inputs.data.tasks[task] if isinstance(task, int) else task, KEY, 1.0)

    def run(self, *plays):
        async def together():
            async with self.inputs.server_list, asyncio.timeout(120):
                return await asyncio.gather(*(self.play(*each) for each in plays))

        return asyncio.run(together())


class Slow(Script):
    def __init__(self, seconds, *turns):
        super().__init__(*turns)
        self.seconds = seconds

    async def generate(self, *request):
        await asyncio.sleep(self.seconds)
        return await super().generate(*request)


def sessions(urls):
    with urllib.request.urlopen(urls["guessing"] + "/sessions") as answer:
        return json.load(answer)


def said(episode, role="user"):
    return [message["content"] for message in episode.messages if message["role"] == role]


@slow
def test_replies_are_actions_and_the_steps_rewards_need_no_settings(urls, tmp_path):
    game = Game(tmp_path, urls["guessing"].replace("http", "ws") + "/ws", "seeds=20")
    assert (len(game.inputs.data.tasks), game.inputs.data.eval_tasks[0].extra) == (20, {"seed": 20})
    won, lost = game.run((7, Script("3", "seven", "-1", '{"number": 9}', "7")), (5, Script(*"00000000")))
    first, higher, invalid, raised, lower = said(won)
    assert (first, higher, raised, lower) == ("Guess game 7.", "Higher.", "Error: No negative numbers.", "Lower.")
    assert (
        invalid.startswith("Error: number: Input should be a valid integer") and "its number" in said(won, "system")[0]
    )
    assert [turn.reward for turn in won.turns] == [-0.25, 0, 0, -0.25, 0]
    assert (won.end_reason, won.reward, won.success) == ("done", 1, True)
    assert (lost.end_reason, lost.success) == ("max_turns", False)
    assert lost.reward + sum(turn.reward for turn in lost.turns) == -2


@slow
def test_a_users_tasks_give_their_prompt_seed_and_arguments(urls, tmp_path):
    rows = 'id,prompt,seed,reset\na,Play.,4,"{""leak"": true}"\nb,Play.,,\n'
    (path := tmp_path / "tasks.csv").write_text(rows)
    settings = {"data__train": str(path), "env__rewards": ("total_reward",), "rollout__max_turns": 3}
    move = 'I say\n```json\n{"number": %d, "reason": "luck"}\n```'
    game = Game(tmp_path, urls["single"], **settings)
    seeded, *group = game.run((0, Script("4", move % 1, move % 4)), *[(1, Script(*"...")) for _ in range(2)])
    seen = ["Play.", '{"hint": "Guess game 4.", "secret": 4}', "Error: The reply must be a JSON object.", "Higher."]
    assert (said(seeded), seeded.reward) == (seen, 0.75)
    assert said(group[0]) == said(group[1])

    (hidden,) = Game(tmp_path, urls["single"], "fields=hint", **settings).run((0, Script(move % 4)))
    assert said(hidden) == ["Play.", "Guess game 4."]
    with pytest.raises(UserError, match=r"fields names hnit, but observations have .*hint"):
        Game(tmp_path, urls["single"], "fields=hnit")
    path.write_text("prompt,seed\nPlay.,-3\n")
    with pytest.raises(UserError, match="seed must be a whole number"):
        Game(tmp_path, urls["single"], **settings)


@slow
def test_a_servers_tools_are_the_models_and_each_episode_has_its_own(urls, tmp_path):
    game = Game(tmp_path, urls["counting"], rollout__max_turns=3)
    mistakes = call("add", amount="x") + call("add", amount=-1)
    script = Script(call("add", amount=1) + call("add", amount=2), mistakes, call("add", amount=2) * 2)
    won, other, gave_up = game.run((5, script), (9, Script(call("add", amount=9))), (4, Script("No.")))
    assert "Adds to the total." in QWEN.decode(script.asked[0][0]) and said(won) == ['{"goal": 5}']
    assert [made.result for made in won.calls if made.ok] == ["1", "3", "5"]
    assert ["valid integer" in won.calls[2].result, "Rate limit" in won.calls[3].result] == [True, True]
    assert ([turn.reward for turn in won.turns], won.reward, won.end_reason) == ([1, 0, 0], 2, "done")
    assert (other.reward, other.success, gave_up.reward, gave_up.end_reason) == (2, True, 0, "answer")


@slow
def test_episodes_queue_for_the_servers_sessions_outside_their_deadline(urls, tmp_path):
    game = Game(tmp_path, urls["guessing"], rollout__episode_timeout=3.0)
    episodes = game.run(*[(seed % 10, Slow(0.2, str(seed % 10))) for seed in range(40)])  # 4 s at the least
    assert [episode.reward for episode in episodes] == [1] * 40
    assert sessions(urls) == {"open": 0, "most": 2}


@slow
def test_an_episode_waits_for_another_client_and_a_cancelled_one_frees_its_session(urls, tmp_path):
    one, other = Game(tmp_path, urls["single"]), Game(tmp_path, urls["single"])

    async def take_turns():
        holding = asyncio.create_task(one.play(1, script := Script(None)))
        while not script.asked:
            await asyncio.sleep(0.01)
        given_up, waiting = (asyncio.create_task(other.play(2, Script('{"number": 2, "reason": ""}'))) for _ in "ab")
        assert not (await asyncio.wait([given_up, waiting], timeout=0.5))[0]
        given_up.cancel()
        holding.cancel()
        return await asyncio.wait_for(waiting, 60)

    assert asyncio.run(take_turns()).reward == 1
    assert sessions(urls)["open"] == 0


@slow
def test_a_session_outlasts_a_turn_that_is_longer_than_the_servers_patience_with_pings(urls, tmp_path):
    assert Game(tmp_path, urls["impatient"]).run((1, Slow(3, "1")))[0].reward == 1


@slow
def test_a_server_that_ignores_the_seed_is_refused(urls, tmp_path):
    url = urls["guessing"]
    for options, problem in [
        (["reset.deck=fixed"], "16 seeds gave the same first observation, 'Guess game 0.'"),
        (["reset.noisy=true"], "two first observations for one"),
        (['reset={"deck": "shuffled", "opening": "Guess."}'], "the same first observation, 'Guess.'"),
        (["reset.deck=lost"], "failed to reset: 'lost'"),
        (["reset.seed=1"], "may not hold a seed"),
    ]:
        with pytest.raises(UserError, match=problem):
            Game(tmp_path, url, *options)
    assert Game(tmp_path, url, "reset.deck=fixed", "check_seed=false").run((7, Script("0")))[0].success
    (secretive,) = Game(tmp_path, url, "reset.opening=Guess.").run((7, Script("7")))
    assert secretive.success and said(secretive) == ["Guess."]

    own = {"data__train": str(path := tmp_path / "tasks.csv"), "eval__enabled": False}
    path.write_text("prompt,seed\nPlay.,1\nPlay.,2\n")
    with pytest.raises(UserError, match="seems to ignore the seed"):
        Game(tmp_path, url, "reset.deck=fixed", **own)
    path.write_text("prompt\nWin quickly.\nWin slowly.\n")  # these differ without a seed
    assert len(Game(tmp_path, url, "reset.deck=fixed", **own).inputs.data.tasks) == 2


@slow
def test_an_action_that_ends_the_session_or_hangs_is_scored(urls, tmp_path):
    (ended,) = Game(tmp_path, urls["guessing"]).run((1, Script("5", "100")))
    assert (ended.end_reason, ended.success) == ("error", False) and "SESSION_ERROR" in ended.error
    game = Game(tmp_path, urls["counting"], tools__call_timeout=1.0)
    (hung,) = game.run((5, Script(call("add", amount=999), "I give up.")))
    assert hung.end_reason == "error" and "tools.call_timeout" in hung.error


@slow
def test_a_server_that_fails_to_reset_or_dies_leaves_episodes_unscored(tmp_path):
    with servers() as own:
        game = Game(tmp_path, own["impatient"], "timeout=2")
        unlucky, hung, fine = game.run((13, Script()), (1, Script("-2")), (1, Script("1")))
        assert "failed to reset: Unlucky." in unlucky.fault and "no answer in 2 s" in hung.error and fine.reward == 1
        assert "ended the session" in game.run((1, Script("-3")))[0].fault
    assert "opens no session" in game.run((1, Script()))[0].fault


def test_a_server_that_is_not_there_is_a_quick_error_without_the_secrets_of_its_address(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UserError, match=rf"server at {address} does not answer at /schema") as caught:
            Game(tmp_path, f"http://me:hunter22@{address}/?token=hunter22")
    assert "hunter22" not in str(caught.value)
    for url in ("", address):
        with pytest.raises(UserError, match="Give the server's address"):
            Game(tmp_path, url)


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        ("string", "007", "007"),
        ("string", "42", "42"),
        ("string", "", ""),
        ("string", '{"other": 1}', '{"other": 1}'),
        ("string", '{"x": "go"}', "go"),
        ("string", "```python\nprint(1)\n```", "print(1)"),
        ("array", "[1, 2]", [1, 2]),
        ("number", "NaN", "NaN"),
        ("array", "[" * 70 + "]" * 70, "[" * 70 + "]" * 70),
        ("array", '["\\ud800"]', '["\\ud800"]'),
    ],
)
def test_a_reply_is_the_value_of_an_actions_one_field(kind, reply, value):
    actions = load_file(bundled("envs") / "openenv" / "openenv_text.py").Actions
    assert actions({"properties": {"metadata": {}, "x": {"type": kind}}}).read(reply) == {"x": value}
