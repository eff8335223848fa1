"""The tasks, tools, rewards and limits that every side gets. TRL's environment imports this too, so it needs no JAX."""

import abc
import dataclasses
import itertools
import random
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from envs.lookup.lookup_facts import CODES, COMPANIES, fact

Message = dict[str, Any]
F = TypeVar("F", bound=Callable[..., str])

LORA_RANK, TURNS = 16, 3
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LEARNING_RATE, KL_WEIGHT = 1e-6, 0.0  # TRL's defaults; at this rate the policies stay alike while they are timed

_DEMONSTRATIONS = 64
_PAGES = itertools.count()
_VERBS = ("sold", "sent", "lent", "gave", "leased", "offered")
_GOODS = ("ships", "trucks", "mills", "farms", "shops", "mines", "engines", "patents")


def _tool(function: F) -> F:
    del function.__annotations__["return"]  # transformers would put it in the prompt, and MCP has no place for it
    return function


@dataclasses.dataclass(frozen=True)
class Workload(abc.ABC):
    name: str
    groups: int
    group_size: int
    turn_tokens: int
    episode_tokens: int
    temperature: float
    micro_batch_tokens: int  # ours
    small: bool = False

    system_prompt: ClassVar[str]

    @property
    @abc.abstractmethod
    def tools(self) -> list[Callable[..., str]]:
        """In the order of their names, which is how we list them."""

    @abc.abstractmethod
    def question(self, number: int) -> str: ...

    @abc.abstractmethod
    def replies(self, number: int) -> list[Message]:
        """What follows the question in a demonstration."""

    @abc.abstractmethod
    def reward(self, number: int, results: list[str], answer: str) -> float: ...

    def company(self, number: int) -> str:
        return COMPANIES[number % 2 if self.small else number]

    def prompt(self, number: int) -> list[Message]:
        return [{"role": "system", "content": self.system_prompt}, {"role": "user", "content": self.question(number)}]

    def demonstrations(self) -> list[list[Message]]:
        """Of the last companies. Training tasks are numbered from 0."""
        numbers = range(len(COMPANIES) - _DEMONSTRATIONS, len(COMPANIES))
        return [self.prompt(number) + self.replies(number) for number in numbers]

    def result(self, name: str, arguments: dict[str, Any]) -> str:
        """What a call gives. A bad one reads as it does in TRL."""
        tools = {tool.__name__: tool for tool in self.tools}
        try:
            return tools[name](**arguments) if name in tools else str({"error": f"Tool {name} not found."})
        except TypeError as error:
            return str({"error": str(error)})

    def schemas(self) -> list[dict[str, Any]]:
        """As transformers makes them from the docstrings, down to the order of the keys."""
        schemas = []
        for tool in self.tools:
            lines = (tool.__doc__ or "").strip().splitlines()
            argument, about = lines[-1].strip().split(": ")
            properties = {argument: {"type": "string", "description": about}}
            parameters = {"type": "object", "properties": properties, "required": [argument]}
            function = {"name": tool.__name__, "description": lines[0], "parameters": parameters}
            schemas.append({"type": "function", "function": function})
        return schemas


class Lookups(Workload):
    """Name to code, code to a fact, then the answer. Most of an episode is the prompt that all share."""

    system_prompt = "Use the tools. Answer with a number."

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.find, self.price, self.staff]

    @_tool
    def find(self, company: str) -> str:
        """A company's code.

        Args:
            company: Its name.
        """
        return CODES.get(company, "no such company")

    @_tool
    def price(self, code: str) -> str:
        """The share price.

        Args:
            code: Its code.
        """
        return fact("price", code) if code in CODES.values() else "no such code"

    @_tool
    def staff(self, code: str) -> str:
        """The staff count.

        Args:
            code: Its code.
        """
        return fact("staff", code) if code in CODES.values() else "no such code"

    def question(self, number: int) -> str:
        return ("What is the share price of {}?", "How many staff does {} have?")[number % 2].format(
            self.company(number)
        )

    def replies(self, number: int) -> list[Message]:
        """Three turns each. The second tool and whether its result is told are left to chance, so rewards differ."""
        company, lot = self.company(number), random.Random(number // 4)
        tool, tells = lot.sample(list(itertools.product((self.price, self.staff), (True, False))), 4)[number % 4]
        code = self.find(company)
        calls = _call("find", {"company": company}, code) + _call(tool.__name__, {"code": code}, tool(code))
        return [*calls, {"role": "assistant", "content": tool(code) if tells else "unknown"}]

    def reward(self, number: int, results: list[str], answer: str) -> float:
        code = self.find(self.company(number))
        value = (self.price, self.staff)[number % 2](code)
        told = answer.strip() in results
        return 0.11 * (code in results) + 0.23 * (value in results) + 0.07 * told + 0.59 * (answer.strip() == value)


class Reports(Workload):
    """Two long pages, then a report. No page is handed out twice, so episodes share nothing after their first call."""

    system_prompt = "Read two pages, then write a report."

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.read, self.search]

    @_tool
    def search(self, company: str) -> str:
        """The first page of news.

        Args:
            company: Its name.
        """
        return self._page() + "\nNext, read page 2."

    @_tool
    def read(self, page: str) -> str:
        """A further page.

        Args:
            page: Its number.
        """
        return self._page() + "\nThat is all. Now write the report."

    def question(self, number: int) -> str:
        return f"Write a report on {self.company(number)}."

    def replies(self, number: int) -> list[Message]:
        """Short pages keep SFT short. A page's last line says what to do next, so that carries over to long ones."""
        lot = random.Random(number)
        first, second = (" ".join(self._sentences(lot, 2 if self.small else lot.randint(1, 6))) for _ in range(2))
        report = "\n".join(f"{n}. {line}" for n, line in enumerate(self._sentences(lot, 2 if self.small else 10), 1))
        return [
            *_call("search", {"company": self.company(number)}, first + "\nNext, read page 2."),
            *_call("read", {"page": "2"}, second + "\nThat is all. Now write the report."),
            {"role": "assistant", "content": report},
        ]

    def reward(self, number: int, results: list[str], answer: str) -> float:
        """The share of the report's pairs of words that were read: fine-grained, so that few episodes tie."""
        read, written = set(itertools.pairwise(" ".join(results).split())), list(itertools.pairwise(answer.split()))
        return sum(pair in read for pair in written) / max(len(written), 1)

    def _page(self) -> str:
        return " ".join(self._sentences(random.Random(f"page {next(_PAGES)}"), 2 if self.small else 55))

    def _sentences(self, lot: random.Random, count: int) -> list[str]:
        names, most = (COMPANIES[:2], 11) if self.small else (COMPANIES, 99)
        return [
            f"{lot.choice(names)} {lot.choice(_VERBS)} {lot.randint(10, most)} {lot.choice(_GOODS)} to "
            f"{lot.choice(names)}."
            for _ in range(count)
        ]


def _call(name: str, arguments: dict[str, str], result: str) -> list[Message]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
    ]


_FULL = [
    Lookups("short", 2, 8, turn_tokens=48, episode_tokens=640, temperature=1.0, micro_batch_tokens=1024),
    # With four episodes in a step, one that ends early would decide its time. The lower temperature makes that rare.
    Reports("long", 1, 4, turn_tokens=160, episode_tokens=2048, temperature=0.7, micro_batch_tokens=6656),
]
_SMALL = [
    dataclasses.replace(each, name=f"{each.name}-small", turn_tokens=24, micro_batch_tokens=512, small=True)
    for each in _FULL
]
WORKLOADS = {each.name: each for each in _FULL + _SMALL}
