import sqlite3

import database

from mtgrpo_jax import Episode


def right_query(episode: Episode) -> bool:
    """Whether the model's last query gives the task's answer."""
    queries = [call.arguments.get("sql") for call in episode.calls if call.name == "query"]
    try:
        return bool(queries) and database.run(str(queries[-1])) in episode.task.answers
    except sqlite3.Error:
        return False
