"""Writes small functions with one bug each, their hidden tests, and demonstrations. Each split has its own names."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

DATA = Path(__file__).with_name("data")
FUNCTIONS = """settle measure combine adjust review derive assess resolve compute figure weigh tally gauge judge rate
    grade reckon survey balance convert project appraise process handle examine inspect report decide prepare update"""
NUMBERS = """age salary price rooms budget stock year pages rating minutes speed weight height plays length
    cost size score seconds crew width depth visits power seats income votes points volume area"""
LISTS = "items values marks prices scores totals sizes ranks counts levels weights ages costs times steps"
SPLITS = {"train": ((0, 1, 2), 600), "validation": ((3,), 96), "test": ((4,), 300)}  # its fifths of each list; tasks
FORMS = {  # what the function's comment says: the right expression, and two bugs
    "{a} and {b} added up": ("{a} + {b}", "{a} - {b}", "{a} * {b}"),
    "{a} reduced by {b}": ("{a} - {b}", "{a} + {b}", "{b} - {a}"),
    "the product of {a} and {b}": ("{a} * {b}", "{a} + {b}", "{a} * {a}"),
    "twice {a}, plus {n}": ("2 * {a} + {n}", "{a} + {n}", "2 * {a} - {n}"),
    "{a} squared": ("{a} ** 2", "{a} * 2", "{a} ^ 2"),
    "the larger of {a} and {b}": ("max({a}, {b})", "min({a}, {b})", "{a} or {b}"),
    "{a}, capped at {n}": ("min({a}, {n})", "max({a}, {n})", "{a} - {n}"),
    "the distance between {a} and {b}": ("abs({a} - {b})", "{a} - {b}", "abs({a} + {b})"),
    "whether {a} is at least {n}": ("{a} >= {n}", "{a} > {n}", "{a} <= {n}"),
    "whether {a} is below {b}": ("{a} < {b}", "{a} <= {b}", "{a} > {b}"),
    "whether {a} differs from {b}": ("{a} != {b}", "{a} == {b}", "{a} > {b}"),
    "whether {a} is even": ("{a} % 2 == 0", "{a} % 2 == 1", "{a} == 2"),
    "the last of the {xs}": ("{xs}[-1]", "{xs}[0]", "{xs}[len({xs})]"),
    "the first {n} {xs}": ("{xs}[:{n}]", "{xs}[{n}:]", "{xs}[{n}]"),
    "the total of the {xs}": ("sum({xs})", "len({xs})", "max({xs})"),
    "how many {xs} there are": ("len({xs})", "sum({xs})", "len({xs}) - 1"),
}


class Bug(NamedTuple):
    file: str
    source: str
    wrong: str
    right: str
    tests: dict[str, str]

    @property
    def prompt(self) -> str:
        return f"Fix the bug in {self.file}."


def draw(lot: random.Random, fifths: tuple[int, ...]) -> Bug:
    functions, numbers, lists = (
        [word for at, word in enumerate(text.split()) if at % 5 in fifths] for text in (FUNCTIONS, NUMBERS, LISTS)
    )
    function, form, limit = lot.choice(functions), lot.choice(list(FORMS)), lot.randrange(3, 10)
    names = dict(zip("ab", lot.sample(numbers, 2), strict=True), xs=lot.choice(lists))
    texts = form, FORMS[form][0], lot.choice(FORMS[form][1:])
    comment, right, wrong = (text.format(n=limit, **names) for text in texts)
    used = [key for key in names if f"{{{key}}}" in form]
    parameters = ", ".join(names[key] for key in used)

    pairs = (limit, limit), (limit - 1, 20), (limit + 1, 2), (31, 12)
    cases: list[dict[str, Any]] = [{"a": a, "b": b, "xs": lot.sample(range(50), 10 + a % 3)} for a, b in pairs]
    calls = [f"{function}({', '.join(repr(case[key]) for key in used)})" for case in cases]
    correct = {function: eval(f"lambda {parameters}: {right}")}
    tests = {
        "script": f"from {function} import {function}\n" + "".join(f"print({call})\n" for call in calls),
        "output": "".join(f"{eval(call, correct)}\n" for call in calls),
    }
    source = f"def {function}({parameters}):\n    # Returns {comment}.\n    return {wrong}\n"
    return Bug(f"{function}.py", source, wrong, right, tests)


def solved(bug: Bug, *steps: tuple[str, dict, str]) -> dict:
    """A conversation with these calls, each of which is a tool, its arguments and its result."""
    messages: list[dict] = [{"role": "user", "content": bug.prompt}]
    for name, arguments, result in steps:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}]}


def with_shell(bug: Bug) -> dict:
    fix = f"sed -i 's/return.*/return {bug.right}/' {bug.file}"
    return solved(bug, ("bash", {"command": f"cat {bug.file}"}, bug.source), ("bash", {"command": fix}, ""))


def with_filesystem(bug: Bug) -> dict:
    edit = {"path": bug.file, "edits": [{"oldText": f"return {bug.wrong}", "newText": f"return {bug.right}"}]}
    diff = f"```diff\n-    return {bug.wrong}\n+    return {bug.right}\n```"  # the server's has more lines
    return solved(bug, ("read_text_file", {"path": bug.file}, bug.source), ("edit_file", edit, diff))


def write(name: str, rows: list[dict]) -> None:
    (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    lot = random.Random(0)
    for split, (fifths, count) in SPLITS.items():
        bugs = list({bug.source: bug for bug in (draw(lot, fifths) for _ in range(2 * count))}.values())  # none twice
        rows = [{"prompt": bug.prompt, "files": {bug.file: bug.source}, "hidden_tests": bug.tests} for bug in bugs]
        write(split, rows[:count])
        if split == "train":
            write("shell_demonstrations", list(map(with_shell, bugs[-48:])))
            write("filesystem_demonstrations", list(map(with_filesystem, bugs[-48:])))
