"""Weave: an episode is a trace, with its turns as children and their tool calls below them."""

import json
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import weave
from weave.trace import init_message, urls
from weave.wandb_interface.context import get_wandb_auth_context

from mtgrpo_jax.chat.replies import reply_positions
from mtgrpo_jax.episode import Message
from mtgrpo_jax.monitor import Monitor
from mtgrpo_jax.monitor.episode_text import each_text

_SETTINGS = {
    "capture_code": False,
    "implicitly_patch_integrations": False,
    "print_call_link": False,
    "use_server_cache": False,
    "enable_disk_fallback": False,  # it writes into the current folder
    "max_calls_queue_size": 10_000,
}
_TASK = ("task_id", "task_digest")
_task_key = operator.itemgetter(*_TASK)
_OUTCOME = ("answer", "reward", "rewards", "success", "end_reason", "fault", "error")


def can_log_in() -> bool:
    return get_wandb_auth_context() is not None


class Client(Monitor):
    def __init__(self, run: dict[str, Any]) -> None:
        if not can_log_in():  # or Weave would prompt for a key
            raise RuntimeError("There is no W&B key. Set WANDB_API_KEY or run `wandb login`.")
        # Weave asks PyPI for a newer release, has no switch, and prints an answer that nobody would see.
        init_message.check_available = lambda *_: None  # type: ignore[assignment]
        self._name, self._config = Path(run["workdir"]).name, _as_text(run["config"])
        self._client = weave.init(run["project"], settings=_SETTINGS)
        if self._client.project == "DISABLED":
            raise RuntimeError(f"The server does not work with weave {weave.__version__}. Upgrade the older one.")
        self.address = urls.project_weave_root_url(self._client.entity, self._client.project)

    def write(self, line: dict[str, Any], episodes: Sequence[dict[str, Any]]) -> None:
        where = {"run": self._name, "phase": line["phase"], "step": line["step"]}
        if line["phase"] == "eval":
            self._evaluation(line, _as_text(episodes), where)
        else:
            for episode in _as_text(episodes):
                self._trace(episode, where)

    def close(self, failed: bool = False) -> None:
        self._client.flush()

    def _evaluation(self, line: dict[str, Any], episodes: list[dict[str, Any]], where: dict[str, Any]) -> None:
        # Different tasks may share an id, and Weave would compare their episodes as those of one.
        rows = {_task_key(episode): {name: episode[name] for name in _TASK} for episode in episodes}
        evaluation = weave.EvaluationLogger(
            name=f"{self._name}, step {line['step']}",
            model={"name": "Policy", "run": self._name, "step": line["step"], "settings": self._config},
            dataset=list(rows.values()) or None,
            eval_attributes=where,
            trace_scores=False,
        )
        for episode in episodes:
            with evaluation.log_prediction(rows[_task_key(episode)], episode["answer"]) as prediction:
                self._trace(episode, where)
                if episode["reward"] is not None:
                    scores = {f"rewards_{name}": value for name, value in episode["rewards"].items()}
                    for name, score in (scores | {"reward": episode["reward"], "success": episode["success"]}).items():
                        if score is not None:  # a run may have no rule of success
                            prediction.log_score(name, score)
        evaluation.log_summary({name: line[name] for name in line if name not in ("phase", "step", "timestamp")})

    def _trace(self, episode: dict[str, Any], where: dict[str, Any]) -> None:
        start, finish = self._client.create_call, self._client.finish_call
        exchanges = _exchanges(episode)
        prompt = exchanges[0][0] if exchanges else list(map(_chat_message, episode["messages"]))
        inputs = {"task_id": episode["task_id"], "messages": prompt}
        about = where | {name: episode[name] for name in ("group", "index", "policy_version")}
        root = start("episode", inputs, attributes=about, display_name=f"episode {episode['task_id']}"[:100])
        for n, (read, reply, turn) in enumerate(exchanges, 1):
            name = f"turn {n}, branch {turn['sequence']}" if turn["sequence"] else f"turn {n}"
            parent = start("turn", {"messages": read}, display_name=name)
            for call in turn["calls"]:
                inputs = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
                made = start("tool_call", inputs, display_name=call["name"][:100] or "malformed call")
                finish(made, call["result"], None if call["ok"] else RuntimeError(call["result"]))
            finish(parent, {"message": reply, "tokens": turn["tokens"], "reward": turn["reward"]})
        fault = RuntimeError(episode["fault"]) if episode["fault"] else None
        finish(root, {name: episode[name] for name in _OUTCOME}, fault)


def _exchanges(episode: dict[str, Any]) -> list[tuple[list[Message], Message, dict[str, Any]]]:
    """For each turn: the messages that were new to its sequence, its own message, and the turn."""
    by_place = {}
    for number, sequence in enumerate([episode, *episode["branches"]]):
        messages = list(map(_chat_message, sequence["messages"]))
        places = [place for place, turn in enumerate(episode["turns"]) if turn["sequence"] == number]
        seen = 0
        for place, at in zip(places, reply_positions(messages, len(places)), strict=False):
            by_place[place] = (messages[seen:at], messages[at], episode["turns"][place])
            seen = at + 1
    return [by_place[place] for place in sorted(by_place)]


def _chat_message(message: dict[str, Any]) -> dict[str, Any]:
    """Arguments become JSON text, since Weave takes a dict with a "_type" for an object of its own."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [
        {"type": "function", "function": each | {"arguments": json.dumps(each.get("arguments"), ensure_ascii=False)}}
        for each in functions
    ]
    return message | {"tool_calls": calls} if calls else message


def _as_text(data: Any) -> Any:
    """Weave reads a text that starts with one of its schemes as a reference, and a data URL as a file."""
    return each_text(data, lambda text: f" {text}" if re.match(r"weave[\w-]*:///|data:\S*,", text) else text)
