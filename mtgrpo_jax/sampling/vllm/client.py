"""vLLM's HTTP routes, as far as a run uses them."""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import orjson
from pydantic_core import from_json

from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.sampling.protocol import Sampling

_GENERATE = "/inference/v1/generate"
_CONNECT_SECONDS = 30
_AS_JSON_DOES = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY  # numbers as keys, and NumPy's floats
_UNIX = "unix:"
_LONGEST_SOCKET = 107  # bytes of its path
_NEEDS = {
    _GENERATE: "--enable-scale-out",
    "/pause?mode=abort": "VLLM_SERVER_DEV_MODE=1",
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
}


class ServerFault(Exception):
    """The server is gone, hangs or has lost its weights. A restart may mend it."""


class ServerError(ServerFault):
    """It answered with a status of 500 or more."""


class Rejected(RunStopped):
    """It refused a request, and would refuse it again. `reason` is in its own words."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Sampled:
    ids: list[int]
    logprobs: list[float]
    aborted: bool
    labels: set[str]  # of the weights that sampled
    cached: int | None = None  # tokens of the prompt that it did not compute, if it says so


def checked_url(url: str, setting: str = "vllm.urls") -> str:
    """Returns the server's base URL. It also takes `unix:/path`, and the URL ending in /v1 that OpenAI clients get."""
    url = url.strip()
    if url.startswith(_UNIX):
        return _UNIX + _checked_socket(url.removeprefix(_UNIX).removeprefix("//"), setting)
    try:
        parts = urlsplit(url)
        if "@" in url:
            raise UserError(f"{setting} may not hold a password, which would be saved. Set VLLM_API_KEY instead.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    examples = "unix:/path/to/socket or http://127.0.0.1:8000"
    raise UserError(f"{setting}: {url.partition('?')[0]!r} is not a URL such as {examples}.")


def _checked_socket(path: str, setting: str) -> str:
    path = os.path.expanduser(path)
    if not os.path.isabs(path):
        raise UserError(f"{setting}: Give the socket's whole path, as in unix:/path/to/socket, and not {path!r}.")
    if len(os.fsencode(path)) > _LONGEST_SOCKET:
        raise UserError(f"{setting}: A socket's path holds at most {_LONGEST_SOCKET} bytes, and {path} is longer.")
    return path


_tls_context = functools.cache(httpx2.create_ssl_context)  # making one reads all of the system's certificates


async def exchange(
    method: str, url: str, seconds: float | None, socket: str | None = None, **options: Any
) -> httpx2.Response:
    """Sends one request on a connection of its own, so that no idle one closes under it. Cancelling hangs up.

    With a Unix `socket` the URL's host does not count. `options` are those of `httpx2.Request`, such as `json`.
    """
    timeouts = httpx2.Timeout(None, connect=_CONNECT_SECONDS).as_dict()
    request = httpx2.Request(method, url, extensions={"timeout": timeouts}, **options)
    try:
        # A bare transport, unlike a client, uses no proxy, follows no redirect and logs no line for each request.
        async with asyncio.timeout(seconds), httpx2.AsyncHTTPTransport(_tls_context(), uds=socket) as transport:
            response = await transport.handle_async_request(request)
            await response.aread()
    except (TimeoutError, httpx2.TimeoutException) as error:
        raise ServerFault("no answer in time") from error
    except httpx2.HTTPError as error:
        raise ServerFault(str(error).removesuffix(".") or "the connection was lost") from error
    return response


@dataclass(frozen=True)
class Client:
    url: str
    patience: float  # seconds for any call but generation

    async def is_healthy(self) -> bool:
        try:
            await self._call("GET", "/health", seconds=min(self.patience, _CONNECT_SECONDS))
        except ServerFault:
            return False
        return True

    async def base_model(self) -> tuple[str, int]:
        """Returns the model's name and its context length."""
        match await self._json("GET", "/v1/models"):
            case {"data": [{"id": name, "max_model_len": int(context)}, *_]}:
                return name, context
        raise RunStopped(f"{self.url} is no vLLM server: /v1/models gives no max_model_len.")

    async def generate(self, model: str, ids: list[int], sampling: Sampling, *, seed: int, salt: str) -> Sampled:
        parameters = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": True,  # only the ids above end a turn
            "detokenize": False,  # a model can sample ids beyond its tokenizer
            "logprobs": 0,
            "seed": seed,
        }
        body = {"model": model, "token_ids": ids, "sampling_params": parameters, "cache_salt": salt}
        answer = await self._json("POST", _GENERATE, body)
        choice = answer["choices"][0]
        details = (answer.get("usage") or {}).get("prompt_tokens_details") or {}
        return Sampled(
            choice["token_ids"],
            [entry["logprob"] for entry in choice["logprobs"]["content"]],
            choice["finish_reason"] == "abort",
            {span["version"] for span in choice["weight_versions"] or ()},
            details.get("cached_tokens"),
        )

    async def prompt_logprobs(self, model: str, ids: list[int]) -> list[float]:
        """Returns the log-prob of each id at temperature 1, with 0 for the first."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        answer = await self._json("POST", "/v1/completions", body)
        try:
            entries = zip(ids[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [0.0, *(float(entry[str(token)]["logprob"]) for token, entry in entries)]
        except (LookupError, TypeError, ValueError):
            raise RunStopped(f"{self.url} does not give prompt_logprobs for each id, as vLLM does.") from None

    async def next_logprobs(self, model: str, ids: list[int], candidates: Sequence[int]) -> list[float]:
        """The log-prob at temperature 1 of each candidate, as the id that follows `ids`."""
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        body |= {"logprob_token_ids": candidates, "return_tokens_as_token_ids": True}
        answer = await self._json("POST", "/v1/completions", body)
        try:
            (found,) = answer["choices"][0]["logprobs"]["top_logprobs"]
            return [float(found[f"token_id:{token}"]) for token in candidates]
        except (LookupError, TypeError, ValueError):
            raise RunStopped(f"{self.url} does not answer logprob_token_ids, as vLLM 0.32.0 does.") from None

    async def stops_at(self, model: str, token: int) -> bool:
        """Whether that is one of the model's end tokens. No route lists them, so it is made to sample this one."""
        body = {"model": model, "prompt": [0], "max_tokens": 1, "allowed_token_ids": [token]}
        return (await self._json("POST", "/v1/completions", body))["choices"][0].get("finish_reason") == "stop"

    async def vocab(self, model: str, most: int) -> int:
        """The model's vocab_size, or `most` if that is less. Only the refusal of an id beyond it tells the size.

        The id goes in `logit_bias`, which is always checked. In a prompt it would end a server without a tokenizer.
        """
        body = {"model": model, "prompt": [0], "max_tokens": 1, "logit_bias": {most - 1: 0}}
        try:
            await self._call("POST", "/v1/completions", body)
        except Rejected as error:
            if size := re.search(r"Vocabulary size: (\d+)", error.reason):
                return int(size[1])
            raise
        return most

    async def tokenize(self, model: str, text: str) -> list[int] | None:
        """Returns the text's ids, or None if the server has no tokenizer or does not offer this route."""
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        with contextlib.suppress(RunStopped, ServerError, KeyError, TypeError):
            return list((await self._json("POST", "/tokenize", body))["tokens"])
        return None

    async def pause(self) -> None:
        """Ends running requests with what they have so far, empties the cache, and holds back new ones."""
        await self._call("POST", "/pause?mode=abort")

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def load_weights(self, folder: Path, mixture: bool = False) -> None:
        method = "reload_mixture" if mixture else "reload_weights"
        await self._call("POST", "/collective_rpc", {"method": method, "kwargs": {"weights_path": str(folder)}})

    async def load_adapter(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": True}  # any experts are as in PEFT
        await self._call("POST", "/v1/load_lora_adapter", body)

    async def rounds_adapters_away(self) -> bool:
        """Whether it lacks our extension for adapters, and is not known to compute in float32."""
        with contextlib.suppress(ServerError):
            await self._call("POST", "/collective_rpc", {"method": "rounds_once"})
            return False
        with contextlib.suppress(ServerError):  # this route lists the packages too, and fails without pip or uv
            info = await self._json("GET", "/server_info?config_format=json")
            return info["vllm_config"]["model_config"]["dtype"] != "torch.float32"
        return True

    async def unload_adapter(self, name: str) -> None:
        if any(model["id"] == name for model in (await self._json("GET", "/v1/models"))["data"]):
            await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def set_label(self, label: str) -> None:
        """Sets the name of its weights, which the server then reports with every generation."""
        await self._call("POST", "/update_weight_version", {"new_version": label})

    async def _json(self, method: str, route: str, body: Any = None) -> Any:
        text = await self._call(method, route, body)
        try:
            return from_json(text)  # unlike orjson, it reads the -Infinity that Python writes
        except ValueError:
            raise RunStopped(f"{self.url} is no vLLM server: its answer to {route} is not JSON.") from None

    async def _call(self, method: str, route: str, body: Any = None, *, seconds: float | None = None) -> str:
        seconds = seconds or (None if route == _GENERATE else self.patience)
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
        socket = self.url.removeprefix(_UNIX) if self.url.startswith(_UNIX) else None
        origin = "http://localhost" if socket else self.url
        content = None if body is None else orjson.dumps(body, option=_AS_JSON_DOES)
        headers |= {"Content-Type": "application/json"} if content else {}
        response = await exchange(method, origin + route, seconds, socket, content=content, headers=headers)
        status, text = response.status_code, response.text
        if status == 200:
            return text
        reason = _message(text)
        answer = f"{route} gave {status}: {reason}"
        if status >= 500:
            raise ServerError(answer)
        if status == 404 and "NotFoundError" in text and route == _GENERATE:
            raise ServerFault("it has lost its adapter")
        hint = f" Was it started with {_NEEDS[route]}?" if status in (403, 404) and route in _NEEDS else ""
        raise Rejected(f"vLLM at {self.url}: {answer}.{' Set VLLM_API_KEY.' if status == 401 else hint}", reason)


def _message(text: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = str(from_json(text)["error"]["message"])
    return " ".join(text.split())[:400].removesuffix(".")
