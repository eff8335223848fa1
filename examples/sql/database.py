"""Runs a query that a model wrote, so it may only read, and only briefly."""

import contextlib
import sqlite3
import time
from pathlib import Path

FILE = Path(__file__).resolve().with_name("data") / "tables.db"
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def run(sql: str, seconds: float = 1.0) -> str:
    """The first five rows as text. Raises `sqlite3.Error`."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(sqlite3.connect(f"{FILE.as_uri()}?mode=ro", uri=True)) as database:
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: time.monotonic() > deadline, 100)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        rows = database.execute(sql).fetchmany(6)
    lines = [", ".join(map(str, row)) for row in rows[:5]]
    return "\n".join(lines + ["and more"] * (len(rows) > 5)) or "no rows"
