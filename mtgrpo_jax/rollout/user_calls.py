"""Calls a user's reward or hook so that it cannot block other episodes, and so that its errors name their line."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from mtgrpo_jax.errors import EpisodeError, RunStopped, UserError
from mtgrpo_jax.system.concurrency import is_interruption, without_blocking
from mtgrpo_jax.system.user_code import describe
from mtgrpo_jax.tools import ToolFault


class UserCodeError(UserError):
    """A user's function has raised an error. `what` says which function, and `problem` gives its line and error."""

    def __init__(self, what: str, problem: str) -> None:
        super().__init__(f"{what}: {problem}")
        self.problem = problem


@contextlib.contextmanager
def wrap_user_errors(function: Callable[..., Any], what: str) -> Iterator[None]:
    """Turns an error of `function` into a `UserCodeError` whose message starts with `what`."""
    try:
        yield
    except (EpisodeError, ToolFault, RunStopped):
        raise
    except UserError as error:  # written for the user already, so it needs no line of code
        raise UserCodeError(what, str(error)) from error
    except BaseException as error:
        if is_interruption(error):
            raise
        raise UserCodeError(what, describe(error, source_of(function)[0])) from error


async def call(function: Callable[..., Any], *arguments: Any, what: str) -> Any:
    """Calls a plain or an async function inside `wrap_user_errors`, without blocking the event loop."""
    with wrap_user_errors(function, what):
        return await without_blocking(functools.partial(function, *arguments))


def source_of(function: Any) -> tuple[str, int]:
    """The file and first line of a function, method, partial or callable object."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    method = getattr(function, "__init__" if isinstance(function, type) else "__call__", None)
    code = getattr(function, "__code__", None) or getattr(method, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)
