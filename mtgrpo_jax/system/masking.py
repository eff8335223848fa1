"""Tells secrets from ordinary values, and keeps them out of text."""

import html
import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote

MASK = "[secret]"
ENDPOINT_KEY_PREFIX = "sk-mtgrpo-"
_ENDPOINT_KEY = re.compile(f"{ENDPOINT_KEY_PREFIX}[0-9a-f]+")
_SHORTEST = 6  # characters; masking less would mangle ordinary text

_PASSWORD_NAME = re.compile(r"(pass(word|wd|phrase)|(^|_)(pass|pwd)|secret)(_?\d+)?$")
_SECRET_NAME = re.compile(
    r"(key|token|auth(orization)?(_header)?|credentials?|cookie|signature|(^|_)(pat|sig))(_?\d+)?$"
)
_SECRET_WORD = re.compile(r"(^|_)(api_?key|token|secret|password)_")
_ORDINARY = re.compile(r"[a-z_]{,11}|[\w/-]+\.[a-z]{2,4}")  # a word or a file: SORT_KEY=timestamp, --no-auth server.py
_RANDOM = re.compile(r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16,}|^(sk|xox.|ghp|hf|tvly)[-_][\w-]{10,}$", re.I)
_URL = re.compile(r"\b[a-z][\w+.-]{0,30}://(?:([^/\s:]*)(?::([^/\s]*))?@)?[^/?#\s]*(\S*)", re.I)
# The login of a URL. A password that is not escaped may hold "/" and "@", so it runs up to the last "@", unless what
# looks like a login is a host and its port, as in http://localhost:3000/@me.
_LOGIN = re.compile(
    r"(?<=://)(?!(?:localhost|[\w-]+\.[\w.-]+|\[[\w:.]+\]):\d+[/?#])(?:[^/\s:]*:((?:(?!://)\S)*)|[^/\s]+)(?=@)"
)
_WORD = re.compile(r"[A-Z]?[a-z_]{,15}|[A-Z_]{,15}|\d{,8}")
# The value is only looked at, since it may hold the next pair.
_PAIR = re.compile(r"""([\w-]{1,80})["']?\s*[=:](?=\s*["']?((?:(?:Bearer|Basic|Token) )?[^\s"'&;,]+))""", re.I)


def name_words(name: str) -> list[str]:
    """The lower-case words of a name in snake, kebab or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def is_word(text: str) -> bool:
    """Whether it is a plain word or a short number, which ordinary text holds too: postgres, Password, 123456."""
    return bool(_WORD.fullmatch(text))


def without_url_logins(text: str) -> str:
    """The text with the user and password of each URL masked, however short they are."""
    return _LOGIN.sub(MASK, text)


def without_endpoint_keys(text: str) -> str:
    """Each episode of a user's agent gets a new key, so these are known by their form."""
    return _ENDPOINT_KEY.sub(MASK, text) if ENDPOINT_KEY_PREFIX in text else text


def secrets_in(name: str, value: str) -> Iterator[str]:
    """The secret parts of a variable, header or argument: all of it, or what a URL or name=value inside it holds."""
    if _is_secret(name, value):
        yield value
        yield re.sub(r"^(Bearer|Basic|Token)\s+", "", value, flags=re.I)
        yield from (line for line in value.splitlines() if _RANDOM.search(line))  # logs are masked line by line
    yield from _url_passwords(value)
    for user, _, rest in _URL.findall(value):
        yield from (part for part in (user, *re.split(r"[/?&=#]", rest)) if _RANDOM.search(part))
    for key, part in _PAIR.findall(value):
        if _is_secret(key, part):
            yield from (part.split()[-1], unquote(part.split()[-1]))


def secrets_in_arguments(arguments: Iterable[str]) -> Iterator[str]:
    for before, argument in pairwise(["", *arguments]):
        is_value = before.startswith("-") and "=" not in before and not argument.startswith("-")
        yield from secrets_in(before if is_value else "", argument)


def secrets_in_environment(variables: Mapping[str, str]) -> Iterator[str]:
    """For variables that no server was given, so both name and length must speak for a secret."""
    for name, value in variables.items():
        if len(value) >= 16 and _is_secret(name, value, by_look=False):
            yield value
        yield from (password for password in _url_passwords(value) if not is_word(password))


def _url_passwords(text: str) -> Iterator[str]:
    for login in _LOGIN.findall(text):
        ends = [at.start() for at in re.finditer("@", login)][:8]  # the last "@" may be one in the path or the query
        for password in (login, *(login[:end] for end in ends)):
            yield from (password, unquote(password))


def _is_secret(name: str, value: str, by_look: bool = True) -> bool:
    if value.startswith(("~/", "./", "../", "//")) or (value.startswith("/") and _starts_in_a_folder(value)):
        return False
    name = "_".join(name_words(name))
    if _PASSWORD_NAME.search(name):
        return True
    # The telling word is not the last in API_KEY_PROD, but neither is it in TOKEN_LIMIT or TOKEN_URL.
    if _SECRET_NAME.search(name) or (len(value) >= 16 and "://" not in value and _SECRET_WORD.search(name)):
        return not _ORDINARY.fullmatch(value)
    return by_look and bool(re.fullmatch(r"(Bearer )?[\w.+=-]+", value) and _RANDOM.search(value))


def _starts_in_a_folder(path: str) -> bool:
    return os.path.isdir("/" + path.split("/")[1])  # a base64 key may start with a slash too


def _escaped(text: str) -> set[str]:
    """The text, and how it appears inside a string that a program has printed."""
    as_json = json.dumps(text)[1:-1]
    return {
        text,
        as_json,
        as_json.replace("/", "\\/"),  # PHP
        re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", as_json),  # Go
        json.dumps(text, ensure_ascii=False)[1:-1],
        html.escape(text),
        shlex.quote(" " + text)[2:-1],
        # Python escapes a ' only in a string that holds a " too.
        *(show(text)[1:-1] for show in (repr, ascii)),
        *(show('"' + text)[2:-1] for show in (repr, ascii)),
        repr(os.fsencode(text))[2:-1],
        repr(b'"' + os.fsencode(text))[3:-1],
    }


def _spellings(secret: str) -> set[str]:
    raw = os.fsencode(secret)
    in_urls = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    in_urls |= {re.sub("%..", lambda found: found[0].lower(), spelling) for spelling in in_urls}
    return in_urls.union(*map(_escaped, _escaped(secret)))  # twice, as a repr inside JSON is


class Masker(logging.Filter):
    """Replaces secrets, also as JSON, repr and URLs spell them. As a logging filter it cleans other libraries' logs."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__()
        kept = {secret for secret in map(str.strip, secrets) if len(secret) >= _SHORTEST}
        spellings = set[str]().union(*map(_spellings, kept))
        self._spellings = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))

    def __call__(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return without_endpoint_keys(text)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args, record.exc_info = self(record.getMessage())[:1000], None, None
        return True
