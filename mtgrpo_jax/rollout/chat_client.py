"""A client for a model behind an OpenAI-compatible URL. Whatever goes wrong there raises `ToolFault`."""

import asyncio
import collections
import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import httpx2
import tenacity

from mtgrpo_jax.episode import Message
from mtgrpo_jax.errors import RunStopped, UserError
from mtgrpo_jax.rollout.failures import EpisodeError
from mtgrpo_jax.rollout.token_estimates import fewest_tokens
from mtgrpo_jax.system.masking import MASK, Masker, secrets_in
from mtgrpo_jax.tools import ToolFault
from mtgrpo_jax.tools.limits import retry_after_seconds

_PAUSE = 1.0  # seconds before the second try; later ones wait 4, 9, ... times as long
_LONGEST_WAIT = 60.0  # seconds, of a pause or a Retry-After
_MOST_RATE_LIMITS = 200  # that one question waits out
_LARGEST_ANSWER = 4 * 2**20  # bytes
_SMALLEST_CONTEXT = 512  # tokens; no server cuts a prompt that is shorter
_ABOUT_THE_TEXT = (400, 413, 422)  # HTTP statuses for a text that is too long, or that a filter has stopped
_TEXT_PARTS = ("text", "output_text")
_UNFINISHED = ("length", "model_length", "content_filter", "abort", "insufficient_system_resource")
# What may start a control token such as <|im_end|> or [INST], what some readers take for a line end, and surrogates.
_UNSAFE = re.compile(r"<(?![ =0-9])|\[(?=/?[a-z]?[A-Z]{2})|[\x85\u2028\u2029\ud800-\udfff]")


class _Failure(Exception):
    """What the server did in one try, in words that follow its name."""

    def __init__(self, what: str, status: int = 0, *, is_final: bool, wait: float = 0.0) -> None:
        super().__init__(what)
        self.status = status
        self.is_final = is_final  # trying again would not help
        self.wait = wait  # the seconds that the server has asked for


class _RetryPolicy:
    """When one question is asked again. For `patience` seconds, rate limits do not count as tries."""

    def __init__(self, retries: int, patience: float) -> None:
        self._retries_left = retries
        self._patience = patience
        self._limited_since = math.inf

    def gives_up(self, progress: tenacity.RetryCallState) -> bool:
        failure = _failure_of(progress)
        if failure.status == 429 and progress.attempt_number <= _MOST_RATE_LIMITS:
            self._limited_since = min(self._limited_since, time.monotonic())
            if time.monotonic() - self._limited_since + failure.wait < self._patience:
                return False
        self._retries_left -= 1
        return self._retries_left < 0

    def pause(self, progress: tenacity.RetryCallState) -> float:
        if _failure_of(progress).wait > 0:  # the request itself waits that long
            return _PAUSE
        return min(_PAUSE * progress.attempt_number**2, _LONGEST_WAIT)


def _failure_of(progress: tenacity.RetryCallState) -> _Failure:
    failure = progress.outcome and progress.outcome.exception()
    assert isinstance(failure, _Failure)
    return failure


class TextRefused(ToolFault, EpisodeError):
    """A server that answers other requests has refused this one's text. The model wrote that, so it is scored."""


class ChatClient:
    """Asks `model` at `url`, which ends in /v1, with the key in the environment variable `key_variable`.

    `name` is what messages call the model. `timeout` is for one request, and does not run while that waits for its
    turn. The run saves and stops after `patience` seconds of nothing but faults, and with `stop_if_refused` as soon as
    a server that has never answered refuses the key or the model. For `rate_limit_patience` seconds, HTTP 429 uses up
    none of the `retries`. `context_setting` is what to name when the server cuts a prompt.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        name: str = "chat",
        key_variable: str = "",
        timeout: float = 60.0,
        retries: int = 2,
        max_concurrency: int = 32,
        patience: float = math.inf,
        stop_if_refused: bool = False,
        rate_limit_patience: float = 0.0,
        context_setting: str = "",
    ) -> None:
        self._url = _completions_url(url, name)
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} must be one line of ASCII text.")
        self._mask = Masker([self._key, *secrets_in("url", url)])
        self._model = model
        self._name = name
        self._key_variable = key_variable or "the key"
        self._timeout = timeout
        self._retries = retries
        self._max_concurrency = max_concurrency
        self._patience = patience
        self._stops_if_refused = stop_if_refused
        self._rate_limit_patience = rate_limit_patience
        self._context_setting = context_setting
        self._tls = httpx2.create_ssl_context()
        self._semaphores: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        self._has_answered = False
        self._failing_since = math.inf
        self._not_before = -math.inf  # the time that a Retry-After has named
        self._why_wait = ""

    @staticmethod
    def quote(transcript: Iterable[tuple[str, str]]) -> str:
        """A JSON line for each (speaker, text). No text can leave its line, or hold a tag or a control token."""
        lines = (json.dumps({"from": speaker, "text": text}, ensure_ascii=False) for speaker, text in transcript)
        return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", "\n".join(lines))

    async def ask(
        self,
        messages: Sequence[Message],
        read: Callable[[str], Any] = str,
        *,
        insist: bool = False,
        usage: collections.Counter[str] | None = None,
    ) -> Any:
        """Returns `read(reply)`, for the reply without its thinking. Raises `ToolFault` if no try gives one.

        `read` raises ValueError for a reply out of form. With `insist` the model is then told why and asked again.
        `usage` gains the `prompt_tokens` and `completion_tokens` of every try.
        """
        asked = list(messages)
        policy = _RetryPolicy(self._retries, self._rate_limit_patience)

        @tenacity.retry(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _Failure) and not error.is_final),
            wait=policy.pause,
            stop=policy.gives_up,
            reraise=True,
        )
        async def attempt() -> Any:
            answer = await self._post(asked, usage)
            self._check_prompt_was_read(asked, answer)
            text = self._mask(_reply_in(answer, is_final=not insist))
            try:
                return read(text)
            except ValueError as error:
                if insist:
                    last = messages[-1]
                    asked[-1] = last | {"content": f"{last['content']}\nYour last reply was not accepted. {error}"}
                problem = f"did not reply in the form asked for. {error} ...{text[-100:]}"
                raise _Failure(problem, is_final=not insist) from None

        try:
            value = await attempt()
        except _Failure as error:
            failure = error  # raised below, so that its unmasked text does not become the context of ours
        else:
            self._failing_since = math.inf
            self._has_answered = True
            return value
        is_about_text = self._has_answered and failure.status in _ABOUT_THE_TEXT and await self._answers_others(usage)
        raise self._fault(failure, TextRefused if is_about_text else ToolFault)

    async def _answers_others(self, usage: collections.Counter[str] | None) -> bool:
        """Whether the server takes a harmless text. Some refuse every text once an account is out of credit."""
        try:
            await self._post([{"role": "user", "content": "Say OK."}], usage)
        except _Failure:
            return False
        self._failing_since = math.inf
        return True

    async def _post(self, messages: list[Message], usage: collections.Counter[str] | None) -> Any:
        """Sends one request. Returns the JSON of a successful answer, or its text if that is no JSON."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        body = {"model": self._model, "messages": messages}
        async with self._slots(), httpx2.AsyncClient(verify=self._tls, timeout=None, follow_redirects=False) as client:
            await self._wait_as_asked()
            try:
                async with asyncio.timeout(self._timeout):  # httpx's own would start anew with each byte
                    async with client.stream("POST", self._url, json=body, headers=headers) as response:
                        text = await _bounded_text(response)
            except TimeoutError:
                raise _Failure(f"did not answer within {self._timeout:g} s", is_final=False) from None
            except httpx2.HTTPError as error:
                raise _Failure(f"did not answer ({type(error).__name__})", is_final=False) from None
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            answer = text
        if usage is not None:
            usage.update(_usage_in(answer))
        self._check_status(response, text, answer)
        self._stops_if_refused = False
        return answer

    def _slots(self) -> asyncio.Semaphore:
        """Returns this event loop's semaphore. One works on a single loop only, and each `train()` has its own."""
        loop = asyncio.get_running_loop()
        if (slots := self._semaphores.get(loop)) is None:
            still_open = {each: its for each, its in self._semaphores.items() if not each.is_closed()}
            slots = asyncio.Semaphore(self._max_concurrency)
            self._semaphores = still_open | {loop: slots}
            self._failing_since = math.inf  # an earlier run's faults use up none of this one's patience
        return slots

    def _check_prompt_was_read(self, messages: list[Message], answer: Any) -> None:
        """Some servers, such as Ollama, cut a prompt to their context and answer as usual. Only the usage shows it."""
        read = _usage_in(answer).get("prompt_tokens", 0)
        sent = fewest_tokens("\n".join(each["content"] for each in messages if isinstance(each.get("content"), str)))
        if 0 < read < sent and sent > _SMALLEST_CONTEXT:
            setting = f", or lower {self._context_setting} to match it" if self._context_setting else ""
            problem = f"cut the prompt: it read {read:,} tokens of at least {sent:,}."
            raise _Failure(f"{problem} Give the server a longer context{setting}.", is_final=True)

    def _check_status(self, response: httpx2.Response, text: str, answer: Any) -> None:
        status, said = response.status_code, f": {text}"
        if response.is_success:
            if (error := _error_in(answer)) is None:
                return
            status, said = _status_of(error), f" with an error: {json.dumps(error, ensure_ascii=False)}"
        if status in (401, 403):  # its text may quote a part of the key
            advice = f"Check {self._key_variable}{'' if self._key else ', which is not set'}."
            raise _Failure(f"refused the request with HTTP {status}. {advice}", status, is_final=True)
        if 300 <= status < 400:
            said = ". Redirects are not followed, so give the URL that it leads to."
        problem = f"answered HTTP {response.status_code}{said}"
        if status == 404:
            problem = f"was not found. Check the URL, and the model's name {self._model}. The server {problem}"
        is_final = (status not in (408, 429) and status < 500) or "insufficient_quota" in said
        wait = _wait_asked_for(response)
        if not is_final and (until := time.monotonic() + wait) > self._not_before:
            self._not_before = until
            self._why_wait = problem
        raise _Failure(problem, status, is_final=is_final, wait=wait)

    async def _wait_as_asked(self) -> None:
        """Waits out a Retry-After, which holds back the requests of all episodes."""
        while (seconds := self._not_before - time.monotonic()) > 0:
            if seconds > max(_LONGEST_WAIT, self._timeout, self._rate_limit_patience):
                what = f"wants no request for {seconds:.0f} s (Retry-After). It {self._why_wait}"
                raise _Failure(what, is_final=True)
            await asyncio.sleep(seconds)

    def _fault(self, failure: _Failure, kind: type[ToolFault]) -> Exception:
        url = self._url.copy_with(userinfo=b"", query=None)
        words = self._mask(f"The {self._name} model at {url} {failure}").split()
        message = " ".join(MASK if "***" in word else word for word in words)[:400]  # as in sk-abc***xyz
        message = message.encode(errors="replace").decode()  # JSON may hold half a surrogate pair
        if self._stops_if_refused and failure.status in (401, 404):
            return RunStopped(message)
        if time.monotonic() - self._failing_since > self._patience:
            return RunStopped(f"There were nothing but faults for {self._patience:g} s. The last: {message}")
        self._failing_since = min(self._failing_since, time.monotonic())
        return kind(message)


def _completions_url(base: str, name: str) -> httpx2.URL:
    if MASK in base:
        raise UserError(f"The {name} model's URL was saved without its secret. Give it again.")
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(base.strip())
        if url.scheme in ("http", "https") and url.host and (url.port is None or 0 < url.port < 2**16):
            return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    raise UserError(f"The {name} model's URL must be one such as http://127.0.0.1:8000/v1.")


async def _bounded_text(response: httpx2.Response) -> str:
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > _LARGEST_ANSWER:
            raise _Failure(f"gave an answer of more than {_LARGEST_ANSWER // 2**20} MiB", is_final=False)
    return body.decode("utf-8-sig", errors="replace")


def _wait_asked_for(response: httpx2.Response) -> float:
    """In seconds. OpenAI and Azure also send the more exact `retry-after-ms`."""
    milliseconds = retry_after_seconds({"retry-after": response.headers.get("retry-after-ms", "")})
    return milliseconds / 1000 or retry_after_seconds(response.headers)


def _text_of(content: str | list[Any]) -> str:
    """A message's text. Parts of other types, such as thinking, are left out."""
    if isinstance(content, str):
        return content
    texts = (part.get("text") for part in content if isinstance(part, dict) and part.get("type") in _TEXT_PARTS)
    return "".join(text for text in texts if isinstance(text, str))


def _reply_in(answer: Any, *, is_final: bool) -> str:
    match answer:
        case {"choices": [{"message": dict(message)} as choice, *_]} if isinstance(
            message.get("content") or "", str | list
        ):
            text = _text_of(message.get("content") or "").strip()
            reason = choice.get("finish_reason")
        case _:
            shown = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
            raise _Failure(f"gave an answer that is no chat completion: {shown}", is_final=is_final)
    if not text.startswith(("{", "[", "```")):  # there the tag is a part of the answer
        text = text.rpartition("</think>")[2].strip()
    if not text or text.startswith("<think>") or reason in _UNFINISHED:
        what = f"gave an empty or unfinished reply (finish_reason {reason}) {message.get('refusal') or ''}"
        raise _Failure(what, 400 if reason == "content_filter" else 0, is_final=is_final)
    return text


def _usage_in(answer: Any) -> dict[str, int]:
    match answer:
        case {"usage": dict(usage)}:
            return {
                name: usage[name] for name in ("prompt_tokens", "completion_tokens") if type(usage.get(name)) is int
            }
    return {}


def _error_in(answer: Any) -> Any:
    """Returns the error in an HTTP 200. A gateway such as OpenRouter sends that status before the model has ended."""
    match answer:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"choices": [{"finish_reason": "error"}, *_]}:
            return {"finish_reason": "error"}
    return None


def _status_of(error: Any) -> int:
    """The HTTP status that the error names, or else that of a gateway whose model has failed."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502
