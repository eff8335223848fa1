"""The Responses API's tools, which may be grouped in namespaces. The model sees one flat list."""

from collections import Counter
from collections.abc import Iterable

from mtgrpo_jax.agents.endpoint.exchange import Json, openai_tool
from mtgrpo_jax.agents.endpoint.fields import Fields
from mtgrpo_jax.chat.replies import lines


class FlatTools:
    """As with MCP servers, a tool is shown as `namespace.name` only if another has the same name."""

    def __init__(self, given: Iterable[Fields]) -> None:
        self.tools: list[Json] = []
        grouped: list[tuple[str, Json]] = []
        for each in given:
            if each.get("type", str, default="function") != "namespace":
                self.tools.append(openai_tool(each))
                continue
            members = list(map(openai_tool, each.objects("tools")))
            for first in members[:1]:  # the namespace's description is shown once
                about = each.get("description", str, default="")
                first["function"]["description"] = lines(about, first["function"]["description"])
            self.tools += members
            grouped += [(each.get("name", str), member["function"]) for member in members]

        self.has_namespaces = bool(grouped)
        uses = Counter(tool["function"]["name"] for tool in self.tools) if grouped else Counter()
        self._shown: dict[tuple[str, str], str] = {}
        for namespace, function in grouped:
            name = function["name"]
            function["name"] = self._shown[namespace, name] = f"{namespace}.{name}" if uses[name] > 1 else name
        self._given = {shown: pair for pair, shown in self._shown.items()}

    def shown_name(self, call: Fields) -> str:
        """The model's name for the tool of a client's call."""
        name = call.get("name", str)
        return self._shown.get((call.get("namespace", str, default=""), name), name)

    def naming(self, shown: str) -> Json:
        """The fields by which a call names this tool to the client."""
        if shown not in self._given:
            return {"name": shown}
        namespace, name = self._given[shown]
        return {"name": name, "namespace": namespace}
