"""A real endpoint on a thread of its own, whose keys lead to real transcripts with a scripted sampler."""

import asyncio
import contextlib
import functools
import http.client
import json
from urllib.parse import urlsplit

from episode_bench import KEY, QWEN, TASK, Script

from mtgrpo_jax import Episode
from mtgrpo_jax.agents.endpoint.recording import RecordingModel
from mtgrpo_jax.agents.endpoint.server import Endpoint
from mtgrpo_jax.chat.chat import Chat
from mtgrpo_jax.config import RolloutConfig
from mtgrpo_jax.system.concurrency import BackgroundLoop

CHAT, RESPONSES, MESSAGES = ROUTES = ("/chat/completions", "/responses", "/messages")
ASK = [{"role": "user", "content": "Add."}]


def asking(route, messages=ASK, **fields):
    return {"model": "any", "input" if route == RESPONSES else "messages": messages} | fields


def calling(*numbers):
    return "\n".join(f'<tool_call>\n{{"name":"add",  "arguments":{{"b":"é","a":{a}}}}}\n</tool_call>' for a in numbers)


@functools.cache
def chat_of(tokenizer=QWEN):
    return Chat(tokenizer, [], thinking=True)


class GatedScript(Script):
    """Samples only while its gate is open. A turn that is an exception is raised."""

    def __init__(self, *turns, tokenizer=QWEN):
        super().__init__(*turns, tokenizer=tokenizer)
        self.gate, self.started, self.cancelled = asyncio.Event(), 0, 0
        self.gate.set()

    async def generate(self, key, ids, sampling):
        self.started += 1
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        if isinstance(turn := self.turns[len(self.asked)], Exception):
            raise turn
        return await super().generate(key, ids, sampling)


class Served:
    def __init__(self, *turns, keyless=False, tokenizer=QWEN, error_pattern="", **settings):
        self.script = GatedScript(*turns, tokenizer=tokenizer)
        config = RolloutConfig(**{"max_turns": 16} | settings)
        self.transcript = RecordingModel(config, chat_of(tokenizer), self.script, KEY, 0.7, error_pattern)
        self.endpoint = Endpoint("tiny", default=self.transcript if keyless else None)

    def __enter__(self):
        self._loop, self._keys = BackgroundLoop(), contextlib.ExitStack()
        self._loop.submit(self.endpoint.__aenter__()).result()
        self.url, self.key = self.endpoint.base_url, self.on_loop(self.new_key)
        return self

    def __exit__(self, *_):
        self._loop.submit(self.endpoint.__aexit__()).result()
        self._loop.close()

    def on_loop(self, function):
        async def run():
            return function()

        return self._loop.submit(run()).result()

    def new_key(self):
        return self._keys.enter_context(self.endpoint.key(self.transcript))

    def end_keys(self):
        self.on_loop(self._keys.close)

    def send(self, route, body, headers=(), method="POST"):
        """The connection, whose response is still to be read."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        headers = {"Authorization": f"Bearer {self.key}"} | dict(headers)
        connection.request(method, f"/v1{route}", body if isinstance(body, bytes) else json.dumps(body), headers)
        return connection

    def post(self, *arguments, **named):
        return received(self.send(*arguments, **named))

    def episode(self):
        self.transcript.write(episode := Episode(TASK))
        return episode


def received(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())
