"""The tools of the benchmark, and what they return: prose, code, JSON, and text in two other scripts.

Prose and code are cut from Python's own manual and library. The other languages have invented words, as frequent as
Zipf's law makes real ones. A result is decided by its seed, and no two are equal.
"""

import functools
import itertools
import json
import random
import sysconfig
import uuid
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

_INVENTED_WORDS = 50_000
_CYRILLIC = "абвгдежзийклмнопрстуфхцчшщыьэюя"
_CHINESE = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))


@functools.cache
def _manual() -> str:
    return "\n".join(topics.values())


@functools.cache
def _library() -> str:
    folder = Path(sysconfig.get_path("stdlib"))
    files = [
        *folder.glob("*.py"),
        *(file for name in ("asyncio", "email", "xml") for file in folder.glob(f"{name}/**/*.py")),
    ]
    return "\n".join(file.read_text(encoding="utf-8") for file in sorted(files))


@functools.cache
def _vocabulary(letters: str, longest: int) -> tuple[list[str], list[float]]:
    rng = random.Random(0)
    words = ["".join(rng.choices(letters, k=rng.randint(1, longest))) for _ in range(_INVENTED_WORDS)]
    return words, list(itertools.accumulate(1 / rank for rank in range(1, _INVENTED_WORDS + 1)))


def _words(rng: random.Random, letters: str, longest: int, count: int) -> list[str]:
    words, weights = _vocabulary(letters, longest)
    return rng.choices(words, cum_weights=weights, k=count)


def _excerpt(text: str, rng: random.Random, chars: int) -> str:
    start = rng.randrange(len(text) - chars)
    return text[start : start + chars]


def prose(rng: random.Random, chars: int) -> str:
    return _excerpt(_manual(), rng, chars)


def code(rng: random.Random, chars: int) -> str:
    return _excerpt(_library(), rng, chars)


def records(rng: random.Random, chars: int) -> str:
    rows = [
        {
            "id": str(uuid.UUID(int=rng.getrandbits(128))),
            "created": f"20{rng.randint(10, 26)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
            "amount": round(rng.lognormvariate(4, 2), 2),
            "is_open": rng.random() < 0.5,
            "title": prose(rng, 60),
        }
        for _ in range(chars // 150 + 1)
    ]
    return json.dumps(rows, ensure_ascii=False)[:chars]


def cyrillic(rng: random.Random, chars: int) -> str:
    words = _words(rng, _CYRILLIC, 11, chars // 4)
    return "".join(word + rng.choice([" "] * 8 + [", ", ". "]) for word in words)[:chars]


def chinese(rng: random.Random, chars: int) -> str:
    words = _words(rng, _CHINESE, 3, chars)
    return "".join(word + rng.choice([""] * 8 + ["\uff0c", "\u3002"]) for word in words)[:chars]


KINDS = (prose, code, records, cyrillic, chinese)


def result(seed: int, chars: int) -> str:
    """What any tool returns. The kinds of text take turns."""
    return f"Result {seed}:\n{KINDS[seed % len(KINDS)](random.Random(seed), chars)}"


def tool_schemas(count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)

    def schema(number: int) -> dict[str, Any]:
        properties = {
            "seed": {"type": "integer", "description": prose(rng, 30)},
            "chars": {"type": "integer", "minimum": 1},
            "order": {"type": "string", "enum": ["newest", "oldest"], "default": "newest"},
        }
        parameters = {"type": "object", "properties": properties, "required": ["seed", "chars"]}
        function = {"name": f"lookup_{number}", "description": prose(rng, 80), "parameters": parameters}
        return {"type": "function", "function": function}

    return list(map(schema, range(count)))
