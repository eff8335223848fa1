"""Writes the database, the tasks and a few demonstrations. Each split has its own tables and column names."""

import json
import random
import sqlite3

import database

TABLES = """employees products books hotels films cars schools farms songs ships clubs shops planes parks games
    trains museums banks rivers phones teams towers boats lakes plants courses robots cafes bridges mines"""
NAMES = "name title label alias tag model code handle nickname heading"
KINDS = """city brand author town studio maker owner region band port county colour league sector genre
    country vendor family zone style"""
NUMBERS = """age salary price rooms budget stock year pages rating minutes speed weight height plays length
    cost size score seconds crew width depth visits power seats income votes points volume area"""
SPLITS = {"train": ((0, 1, 2), 600), "validation": ((3,), 128), "test": ((4,), 300)}  # its fifths of each list; tasks
FORMS = {
    "How many {t} have the {kind} {v}?": "SELECT COUNT(*) FROM {t} WHERE {kind} = '{v}'",
    "How many {t} have {a} of at least {n}?": "SELECT COUNT(*) FROM {t} WHERE {a} >= {n}",
    "Count the {t} of {v} with {a} below {n}.": "SELECT COUNT(*) FROM {t} WHERE {kind} = '{v}' AND {a} < {n}",
    "What is the total {a} of the {t} of {v}?": "SELECT SUM({a}) FROM {t} WHERE {kind} = '{v}'",
    "What is the lowest {a} of {t} with {b} over {n}?": "SELECT MIN({a}) FROM {t} WHERE {b} > {n}",
    "Which of the {t} of {v} leads in {a}?": "SELECT {name} FROM {t} WHERE {kind} = '{v}' ORDER BY {a} DESC LIMIT 1",
    "Among the {t}, what {kind} does {w} have?": "SELECT {kind} FROM {t} WHERE {name} = '{w}'",
    "Which {kind} has the most {a} in its {t}?": "SELECT {kind} FROM {t} GROUP BY 1 ORDER BY SUM({a}) DESC LIMIT 1",
}
WORDS = [a + b + c for a in "BDKLMNRT" for b in ("al", "en", "ir", "om", "us") for c in ("a", "o", "ex", "in", "or")]


def make_tables(lot: random.Random, fifths: tuple[int, ...]) -> dict[str, list[str]]:
    """A table's columns are a name, a category and two numbers."""
    tables, names, kinds, numbers = (
        [word for at, word in enumerate(text.split()) if at % 5 in fifths] for text in (TABLES, NAMES, KINDS, NUMBERS)
    )
    schema = {table: [lot.choice(names), lot.choice(kinds), *lot.sample(numbers, 2)] for table in tables}
    with sqlite3.connect(database.FILE) as connection:
        for table, columns in schema.items():
            connection.executescript(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({', '.join(columns)})")
            cells = WORDS, lot.choices(WORDS[::17], k=200), *(lot.sample(range(10, 999), 200) for _ in "ab")
            connection.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", zip(*cells, strict=True))
    return schema


def draw(lot: random.Random, schema: dict[str, list[str]]) -> tuple[str, str]:
    """A prompt, and the query that answers it."""
    table, form = lot.choice(list(schema)), lot.choice(list(FORMS))
    name, kind, *numbers = schema[table]
    a, b = lot.sample(numbers, 2)
    values = {"v": lot.choice(WORDS[::17]), "w": lot.choice(WORDS), "n": lot.randrange(300, 900)}
    question, sql = (text.format(t=table, name=name, kind=kind, a=a, b=b, **values) for text in (form, FORMS[form]))
    return f"{table}({', '.join(schema[table])})\n{question}", sql


def solved(prompt: str, sql: str) -> list[dict]:
    call = {"type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
    return [
        {"role": "user", "content": prompt},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": database.run(sql)},
        {"role": "assistant", "content": database.run(sql)},
    ]


def write(name: str, rows: list[dict]) -> None:
    database.FILE.with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    database.FILE.parent.mkdir(exist_ok=True)
    lot = random.Random(0)
    for split, (fifths, count) in SPLITS.items():
        schema = make_tables(lot, fifths)
        drawn = list(dict.fromkeys(draw(lot, schema) for _ in range(2 * count)))  # no question twice
        write(split, [{"prompt": prompt, "answer": database.run(sql)} for prompt, sql in drawn[:count]])
        if split == "train":
            write("demonstrations", [{"messages": solved(*draw(lot, schema))} for _ in range(64)])
