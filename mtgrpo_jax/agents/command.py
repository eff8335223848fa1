"""An agent that is a program, started once for each episode: `env.agent_command`."""

import asyncio
import codecs
import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from mtgrpo_jax.agents.protocol import AgentEndpoint, Crash, Output
from mtgrpo_jax.chat.tokens import without_surrogates
from mtgrpo_jax.episode import Task
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.system.masking import secrets_in
from mtgrpo_jax.system.sandbox.bubblewrap import Launch
from mtgrpo_jax.system.sandbox.folder import EpisodeFolder
from mtgrpo_jax.system.sandbox.folders import EpisodeFolders
from mtgrpo_jax.system.sandbox.programs import EPISODE_FOLDER, VARIABLES, Confinement
from mtgrpo_jax.system.sandbox.readable import SCRIPTS
from mtgrpo_jax.system.sandbox.relay import relay_to
from mtgrpo_jax.system.supervisor import tied
from mtgrpo_jax.tools import ToolFault

PROMPT = "${prompt}"
MAX_ANSWER = 2**20  # bytes
_GRACE = 1.0  # seconds between SIGTERM and SIGKILL
_STDOUT = 1
_SECRET_NAME = re.compile(
    r"((^|_|API|ACCESS)KEYS?|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|COOKIES?|WEBHOOK|CONNECTION_STRING"
    r"|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|JWT|DSN)|_PWD)\d*(_|$)",
    re.I,
)
# These would send the agent's calls to another provider, or send the user's own account with them.
_OTHER_PROVIDER = re.compile(
    r"(OPENAI|ANTHROPIC|CLAUDE_CODE)_(\w+_)?(HEADERS|PROXY|BASE|URL|HOST|ENDPOINT|API_TYPE|ORG_ID|ORGANIZATION)"
    r"|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY)|ANTHROPIC_(BEDROCK|VERTEX|FOUNDRY)_\w+|AZURE_(OPENAI|API)_\w+"
    r"|GOOGLE_GENAI_USE_VERTEXAI|USE_LITELLM_PROXY|LITELLM_PROXY_\w+"
)


class CommandAgent:
    why_no_call = "Its client must take the address and the key from OPENAI_* or ANTHROPIC_* in its environment."

    def __init__(self, command: list[str], limit: int, allowed_variables: Sequence[str] = ()) -> None:
        self._command, self.limit = command, limit
        self._allowed_variables = allowed_variables
        self._in_folders: tuple[EpisodeFolders, Confinement] | None = None

    async def work_in(self, folders: EpisodeFolders) -> None:
        """Readies the command to start in each episode's folder, and in the sandbox."""
        for word in self._command[1:]:
            if word.endswith(SCRIPTS) and not os.path.isabs(word) and os.path.isfile(word):
                raise UserError(
                    f"env.agent_command starts in the episode's folder, where {word} is not. "
                    f"Write ${{workspaceFolder}}/{word}"
                )
        program, *arguments = self._command
        command = [os.path.abspath(program) if os.path.isfile(program) and "/" in program else program, *arguments]
        variables = agent_variables(AgentEndpoint("", ""), self._allowed_variables)
        self._command, confinement = await folders.confine(command, variables, None)
        self._in_folders = folders, confinement
        self.why_no_call += confinement.advice

    async def run(self, task: Task, endpoint: AgentEndpoint, output: Output) -> str | None:
        # Claude Code and Codex add their stdin to the prompt, and mini-swe-agent leaves it to the model's commands.
        takes_prompt = any(PROMPT in word for word in self._command)
        process = _Process("" if takes_prompt else _as_line(task), output)
        command = _filled(self._command, task, endpoint.folder)
        variables = agent_variables(endpoint, self._allowed_variables)
        if not endpoint.folder:
            return await self._answer(process, Launch(tied(command, _GRACE), []), variables, None)
        assert self._in_folders, "work_in() comes first"
        folders, confinement = self._in_folders
        folder = folders.at(endpoint.folder)
        port = 0 if confinement.has_network else urlsplit(endpoint.base_url).port or 0
        async with folder.in_use(), relay_to(port) if port else contextlib.nullcontext() as link:
            with confinement.launch(command, folder.path, folder.path, link, port) as launch:
                return await self._answer(process, launch, variables | VARIABLES | {"PWD": str(folder.path)}, folder)

    async def _answer(
        self, process: "_Process", launch: Launch, variables: dict[str, str], folder: EpisodeFolder | None
    ) -> str | None:
        starting = asyncio.ensure_future(
            asyncio.get_running_loop().subprocess_exec(
                lambda: process,
                *launch.command,
                env=variables,
                cwd=folder and folder.path,
                pass_fds=launch.fds,
                start_new_session=True,
            )
        )
        try:
            transport, _ = await asyncio.shield(starting)  # asyncio would kill the supervisor, and orphan its family
            with folder.running(transport.get_pid()) if folder else contextlib.nullcontext():
                await process.ended.wait()
        except OSError as error:
            raise Crash(f"could not be started: {error.strerror}.") from None
        except asyncio.CancelledError:
            process.stop()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.ended.wait(), 10 * _GRACE)
            raise
        if len(process.answer) > MAX_ANSWER:
            raise Crash(f"printed over {MAX_ANSWER // 2**20} MiB on stdout, which is for its answer. Log to stderr.")
        status = transport.get_returncode()
        if status == os.EX_TEMPFAIL:
            raise ToolFault(f"The agent ended with status {status}, which says that a service of its own has failed.")
        if status:
            raise Crash(f"ended with status {status}.")
        return process.answer.decode(errors="replace").strip() or None


def _as_line(task: Task) -> str:
    line = {"id": task.id, "messages": task.messages, "extra": task.extra}
    return json.dumps(line, ensure_ascii=False, default=str) + "\n"


def _filled(command: list[str], task: Task, folder: Path | None) -> list[str]:
    """The command with the episode's values. What a value holds is never read as a further variable."""
    asked = next((message for message in reversed(task.messages) if message["role"] == "user"), {})
    prompt = without_surrogates(str(asked.get("content") or "")).replace("\0", "")
    values = {PROMPT: prompt, EPISODE_FOLDER: str(folder)}
    return [re.sub("|".join(map(re.escape, values)), lambda found: values[found[0]], word) for word in command]


class _Process(asyncio.SubprocessProtocol):
    """Never waits for the program to read, and never makes it wait to print."""

    def __init__(self, task_line: str, output: Output) -> None:
        self.answer, self.ended = bytearray(), asyncio.Event()
        self._task_line, self._output = task_line, output
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (1, 2)}
        self._transport: asyncio.SubprocessTransport | None = None
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        if self._transport:
            with contextlib.suppress(ProcessLookupError):
                self._transport.terminate()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport, stdin = transport, transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(self._task_line.encode(errors="backslashreplace"))
        stdin.close()
        if self._is_stopped:
            self.stop()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.add(self._decoders[fd].decode(data))
        if fd == _STDOUT and len(self.answer) <= MAX_ANSWER:
            self.answer += data
            if len(self.answer) > MAX_ANSWER:
                self.stop()

    def connection_lost(self, exc: Exception | None) -> None:
        """The supervisor has ended, and with it all that the program started."""
        if self._transport:
            self._transport.close()
        self.ended.set()


def agent_variables(endpoint: AgentEndpoint, allowed: Sequence[str]) -> dict[str, str]:
    hidden = withheld(allowed)
    return {name: value for name, value in os.environ.items() if name not in hidden} | _for_endpoint(endpoint)


def withheld(allowed: Sequence[str]) -> list[str]:
    """The names of this process's variables that a command does not get."""
    return sorted(name for name, value in os.environ.items() if name not in allowed and _is_private(name, value))


def check_allowed(allowed: Sequence[str]) -> None:
    ours = _for_endpoint(AgentEndpoint("", ""))
    for name in allowed:
        if not re.fullmatch(r"[A-Z_][A-Z\d_]*", name) and name not in os.environ:  # it may be the secret itself
            raise UserError("env.agent_variables takes the names of variables that are set, and not their values.")
        if name in ours:
            raise UserError(
                f"env.agent_variables names {name}, which leads the agent to the model that is trained. "
                "Give a tool's own key or address another name."
            )
        if name not in os.environ:
            raise UserError(f"env.agent_variables names {name}, which is not set.{did_you_mean(name, os.environ)}")


def _is_private(name: str, value: str) -> bool:
    """The value counts too, as with the password in a database's URL."""
    if _SECRET_NAME.search(name) or _OTHER_PROVIDER.fullmatch(name):
        return True
    return not name.endswith("PATH") and any(secrets_in(name, value))  # /opt/monkey:/bin only looks like key:value


def _for_endpoint(endpoint: AgentEndpoint) -> dict[str, str]:
    root = endpoint.base_url.removesuffix("/v1")
    ours = {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # LangChain prefers this name, and ANTHROPIC_API_URL
        "OPENAI_API_KEY": endpoint.api_key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_URL": root,
        "ANTHROPIC_API_KEY": endpoint.api_key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "PYTHONUNBUFFERED": "1",  # or the last output of an agent that hangs would stay in its buffer
    }
    if "ANTHROPIC_AUTH_TOKEN" in os.environ:
        ours["ANTHROPIC_AUTH_TOKEN"] = endpoint.api_key
    return ours
