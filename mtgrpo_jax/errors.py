"""The errors that end a run with a message instead of a traceback, and the one that ends only an episode."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Self

URL_AS_MIRROR = "Name a local folder there, and give the URL as --mirror."


class UserError(Exception):
    """Something that the user can mend. The message names the cause and its place."""


class RunStopped(UserError):
    """The run cannot go on for now, but its state is sound: it saves, and the same command resumes it."""


class EpisodeError(Exception):
    """Ends an episode with an error. Before the model's first reply it is a fault, as the model has done nothing."""


class SeveralErrors(UserError):
    """Independent problems that one check found. It reads as the first of them, and `mtgrpo doctor` lists them all."""

    def __init__(self, errors: Sequence[UserError]) -> None:
        super().__init__(errors)
        self.errors = errors

    def __str__(self) -> str:
        return str(self.errors[0])


class Problems:
    """Collects independent problems, and raises them together when the block ends.

    with Problems() as problems:
        for name in names:
            with problems.catching():
                check(name)
        if not names:
            problems.add("There are no names.")
    """

    def __init__(self) -> None:
        self.errors: list[UserError] = []

    def add(self, problem: str | UserError) -> None:
        if isinstance(problem, SeveralErrors):
            self.errors += problem.errors
        else:
            self.errors.append(UserError(problem) if isinstance(problem, str) else problem)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Adds the `UserError` that ends the block, and carries on after it."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self.errors or not isinstance(error, UserError | None):
            return
        if error:
            self.add(error)
        raise self.errors[0] if len(self.errors) == 1 else SeveralErrors(self.errors)


def refuse_url(path: object, what: str, remedy: str = "Mount or copy it.") -> None:
    """For places that take only a local path, where `s3://bucket/run` would become a folder named `s3:`."""
    if scheme := re.match(r"\s*([A-Za-z][A-Za-z\d+.-]+):/", str(path)):  # a Path keeps only one of the two slashes
        # The rest is not shown, since a URL may hold a password.
        raise UserError(f"{what} must be a path on this machine, not a URL ({scheme[1]}://...). {remedy}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def printable(text: str) -> str:
    """Control characters from a model or a server would otherwise drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
