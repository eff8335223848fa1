"""Episodes with folders: a run's own start-up stages, real servers and the real sandbox, and a scripted sampler."""

import asyncio
import contextlib
import json
import sys

from agent_bench import Scripts, call_text
from episode_bench import KEY, QWEN, Script
from servers.launch import HERE, server_file

from mtgrpo_jax.agents import AgentRunner, make_runner
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import resolve
from mtgrpo_jax.run.given import Given
from mtgrpo_jax.run.stage_runner import Scope
from mtgrpo_jax.run.stages import STAGES, new_runner
from mtgrpo_jax.system.concurrency import gather_or_cancel

NEEDED = [
    "loop",
    "saved",
    "users_environment",
    "environment",
    "scorer",
    "agent",
    "server_list",
    "sources",
    "training_tasks",
    "held_out_tasks",
    "conversations",
    "data",
    "check_task_files",
    "starting_servers",
    "pool",
    "confine_agent",
    "check_offered_tools",
]


def shell_server(tool="sh"):
    return {"command": sys.executable, "args": ["-S", str(HERE / "shell.py"), "${episodeFolder}", tool]}


def sh(line, tool="sh"):
    return call_text(tool, line=line)


class FolderRun:
    def __init__(self, config, values):
        self.config, self.loop, self.pool, self.tasks = config, values["loop"], values["pool"], values["data"].tasks
        self.sampler = Scripts()
        parts = {name: values[name] for name in ("pool", "environment", "scorer")}
        chat = Chat(QWEN, self.pool.schemas, thinking=False)
        self.runner = make_runner(config, values["agent"], chat=chat, sampler=self.sampler, **parts)

    def wait(self, coroutine):
        return self.loop.submit(coroutine).result()

    def meet_before(self, turn, count):
        """Holds this turn back until so many episodes have come to it."""
        generate, meeting = self.sampler.generate, asyncio.Barrier(count)

        async def waiting(key, ids, sampling):
            generation = await generate(key, ids, sampling)
            if turn in QWEN.decode(generation.ids):
                await meeting.wait()
            return generation

        self.sampler.generate = waiting

    def play_all(self, scripts, tasks=None):
        """One group of episodes at once, each with its own turns."""
        keys = [KEY._replace(number=number) for number in range(len(scripts))]
        self.sampler.of.update({key: Script(*turns) for key, turns in zip(keys, scripts, strict=True)})
        tasks = tasks or [self.tasks[0]] * len(keys)

        async def group():
            episodes = await gather_or_cancel(map(self.runner.run, tasks, keys, [0.7] * len(keys)))
            await self.runner.score_group(episodes)
            return episodes

        return self.wait(group())

    def play(self, *turns):
        return self.play_all([[*turns, "Done."]])[0]


@contextlib.contextmanager
def started(config, workdir, **given):
    with contextlib.ExitStack() as stack:
        workdir.mkdir(exist_ok=True)
        stages = new_runner(config, workdir, stack, given=Given(**given), folder=workdir)
        stages.run([stage for stage in STAGES if stage.name in NEEDED], Scope.EPISODES)
        run = FolderRun(config, stages.values)
        if isinstance(run.runner, AgentRunner):
            stack.callback(lambda: run.wait(run.runner.close()))
        yield run


def folder_run(project, rows=({},), settings=None, *, servers=None, reward=lambda episode: 1.0, **given):
    """A run whose task file, server file and work folder lie in `project`."""
    lines = (json.dumps({"prompt": f"Task {number}."} | row) + "\n" for number, row in enumerate(rows))
    (project / "tasks.jsonl").write_text("".join(lines))
    usual = {"data.train": str(project / "tasks.jsonl"), "env.rewards": ("reward",), "rollout.max_turns": 9}
    usual |= {"tools.servers": server_file(project, **servers)} if servers else {"env.episode_folder": True}
    given["rewards"] = {"reward": reward, **given.get("rewards", {})}
    return started(
        resolve(usual | {"eval.enabled": False, "rollout.max_turn_tokens": 3000} | (settings or {})),
        project / "run",
        **given,
    )
