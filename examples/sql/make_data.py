"""Writes the database, the tasks and a few demonstrations. No table is asked about in two splits."""

import json
import random
import sqlite3

import database

TABLES = {  # a name, a category and two numbers
    "employees": "name city age salary",
    "products": "label brand price stock",
    "books": "title author year pages",
    "cars": "model maker speed weight",
    "hotels": "name town rooms rating",
    "songs": "title band plays seconds",
    "films": "title studio budget minutes",
    "ships": "name port length crew",
}
SPLITS = {"train": (slice(0, 4), 600), "validation": (slice(4, 6), 128), "test": (slice(6, 8), 300)}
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


def main() -> None:
    lot, folder = random.Random(0), database.FILE.parent
    folder.mkdir(exist_ok=True)
    with sqlite3.connect(database.FILE) as connection:
        for table, columns in TABLES.items():
            connection.executescript(
                f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({columns.replace(' ', ', ')})"
            )
            kinds, numbers = lot.choices(WORDS[::17], k=200), (lot.sample(range(10, 999), 200) for _ in "ab")
            connection.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", zip(WORDS, kinds, *numbers, strict=True))

    def draw(tables: slice) -> tuple[str, str]:
        table, form = lot.choice(list(TABLES)[tables]), lot.choice(list(FORMS))
        name, kind, *numbers = TABLES[table].split()
        a, b = lot.sample(numbers, 2)
        values = {"v": lot.choice(WORDS[::17]), "w": lot.choice(WORDS), "n": lot.randrange(300, 900)}
        question, sql = (text.format(t=table, name=name, kind=kind, a=a, b=b, **values) for text in (form, FORMS[form]))
        return question, sql

    for split, (tables, count) in SPLITS.items():
        drawn = list(dict.fromkeys(draw(tables) for _ in range(2 * count)))[:count]  # no question twice
        rows = (json.dumps({"prompt": question, "answer": database.run(sql)}) for question, sql in drawn)
        (folder / f"{split}.jsonl").write_text("\n".join(rows) + "\n")
    with (folder / "demonstrations.jsonl").open("w") as file:
        for question, sql in (draw(SPLITS["train"][0]) for _ in range(64)):
            call = {"type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": database.run(sql)},
                {"role": "assistant", "content": database.run(sql)},
            ]
            print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    main()
