"""Copies of messages, which hooks get to change, and by which we notice a change that they may not make."""

import copy
from typing import Any


def copy_of(value: Any) -> Any:
    """A deep copy. For JSON-like data it is several times faster than `copy.deepcopy`, and it shares the strings."""
    if type(value) is dict:
        return {key: item if type(item) is str else copy_of(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(copy_of, value))
    return copy.deepcopy(value)


def fingerprint(value: Any) -> Any:
    """Stays equal for as long as the value does. Unlike its `repr`, it is quick however long the texts are."""
    if type(value) is dict:
        return {key: item if type(item) is str else fingerprint(item) for key, item in value.items()}
    return list(map(fingerprint, value)) if type(value) is list else repr(value)
