"""One row, in any of the shapes that users bring, as a task or as a conversation."""

import functools
from typing import Any

from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.episode import Message
from mtgrpo_jax.tasks import columns as usual
from mtgrpo_jax.tasks.answers import (
    answers_in,
    answers_in_reply,
    as_text,
    decoded_answers,
    is_ground_truth,
    is_list_of_texts,
    tool_names,
    tools_in_ground_truth,
)
from mtgrpo_jax.tasks.choices import choice_columns, unseen_choices
from mtgrpo_jax.tasks.columns import BadRow, Column, CsvRow, Row, candidates, chosen, decoded, kind_of, listing, pick
from mtgrpo_jax.tasks.literals import parsed
from mtgrpo_jax.tasks.messages import check_results, history_in, messages_in, tool_schemas
from mtgrpo_jax.tasks.padding import is_padded, unpadded_row
from mtgrpo_jax.tasks.sft_rows import NumberedLabels, add_sft_keys, mark_columns, marks_as_bad
from mtgrpo_jax.tasks.unread import suspect_columns, unread_notices

_PROMPT, _ANSWER, _ID = "data.prompt_column", "data.answer_column", "data.id_column"
_UNFINISHED = ("fault", "error", "max_turn_tokens", "max_episode_tokens")  # an episode's end reasons


class Layout:
    """Where things are in rows with these keys. Worked out once, because a file may have millions of them."""

    def __init__(self, config: DataConfig, for_sft: bool, keys: tuple[str, ...]) -> None:
        def find(name: str, setting: str, ranks: tuple[str, ...]) -> list[Column]:
            try:
                return chosen(keys, name, setting) if name else candidates(keys, ranks)
            except BadRow:
                if not for_sft:
                    raise
                return candidates(keys, ranks)  # the settings describe the task files; sft.data may differ

        self.prompt = find(config.prompt_column, _PROMPT, usual.PROMPT)
        if not self.prompt:
            raise BadRow(f"no column is named prompt, messages, question or problem. {listing(keys)} Set {_PROMPT}.")
        self.answer = find(config.answer_column, _ANSWER, usual.ANSWER)
        self.id = find(config.id_column, _ID, usual.ID)
        answer_is_named = any(column.name == usual.snake_case(config.answer_column) for column in self.answer)
        self.reply = [] if answer_is_named and not for_sft else candidates(keys, usual.REPLY)
        prompt_is_named = self.prompt[0].name == usual.snake_case(config.prompt_column)
        self.chat = [] if prompt_is_named else candidates(keys, usual.CHAT)
        self.input = candidates(keys, ["input"])
        self.system = candidates(keys, ["system_prompt", "system"])
        self.history = candidates(keys, ["history"])
        self.suspects = suspect_columns(keys, config.hidden_columns, for_sft=for_sft)
        self.has_choices = bool(choice_columns(keys, config.hidden_columns))
        self.marks = mark_columns(keys, [*config.hidden_columns, config.answer_column])
        self.tools = candidates(keys, ["tools", "functions"])
        self.expected_tools = candidates(keys, ["expected_tools"])
        self.ground_truth = candidates(keys, ["reward_spec.ground_truth", "reward_model.ground_truth", "ground_truth"])


class RowReader:
    """Reads the rows of one source. What the user should hear about a row is added to `notices`."""

    def __init__(self, config: DataConfig, *, for_sft: bool) -> None:
        self.notices: list[str] = []
        self._config, self._for_sft = config, for_sft
        self._add_keys = functools.partial(add_sft_keys, self.notices) if for_sft else None
        self._layout = functools.lru_cache(maxsize=256)(self.layout)
        self.labels = NumberedLabels()

    def layout(self, keys: tuple[str, ...]) -> Layout:
        return Layout(self._config, self._for_sft, keys)

    def task(self, row: Row, number: int) -> tuple[str, list[Message], list[str], Row]:
        """The fields of a `Task`."""
        layout = self._layout(tuple(row))
        extra = row.copy()
        column, messages = self._prompt(row, layout, layout.prompt, extra)
        recording = self._cut_recording(messages) if messages[-1]["role"] != "user" else []
        answers = self._answers(row, layout, extra)
        if answers is None:
            # Under `prompt`, a last reply may be the mere start of one, for the model to go on from.
            answers = _answers_of(recording) if column.name != "prompt" else []
        if layout.expected_tools or layout.ground_truth:
            _add_expected_tools(row, layout, extra)
        self._check(messages, layout, extra)
        return (layout.id and self._id(row, layout, extra)) or f"row-{number}", messages, answers, extra

    def conversation(self, row: Row) -> tuple[list[Message], list[dict[str, Any]] | None] | None:
        """The messages and tools of a `Conversation`, or None for a row that is left out."""
        if row.get("end_reason") in _UNFINISHED and "token_ids" in row:
            self.notices.append("an episode that was cut off or met a fault is left out")
            return None
        layout = self._layout(tuple(row))
        marks = (key for key in layout.marks if marks_as_bad(key, row[key]) and not _is_the_reply(row, key, layout))
        if key := next(marks, None):
            self.notices.append(f"a row that column {key} marks as bad is left out")
            return None
        if any(map(is_padded, row.values())):
            row = unpadded_row(row)
        # Where there are both, `prompt` is a copy of the first message.
        has_chat, unused = pick(row, layout.chat, _PROMPT)[0] is not None, row.copy()
        column, messages = self._prompt(row, layout, layout.chat if has_chat else layout.prompt, unused)
        if column.name == "prompt" and row.get("completion") and _is_chat(decoded(row[column.key])):
            self._complete(messages, row, layout, unused)
        elif messages[-1]["role"] != "assistant":
            messages += self._target(row, layout, unused)
        roles = [message["role"] for message in messages]
        if "assistant" not in roles[roles.index("user") :]:
            raise BadRow(f"there is no assistant message, completion or answer to learn from. {listing(tuple(row))}")
        while messages and (messages[-1]["role"] != "assistant" or "weight" in messages[-1]):
            messages.pop()
        if len(messages) <= roles.index("user"):
            self.notices.append("a conversation whose replies all have weight 0 or loss false is left out")
            return None
        self._check(messages, layout, {} if "token_ids" in row else unused)
        if layout.has_choices:
            answers = answers_in(pick(row, layout.answer, _ANSWER)[1]) or _answers_of(messages)
            if problem := unseen_choices(row, messages[:-1], answers, self._config.hidden_columns):
                raise BadRow(problem)
        tools = next((row[column.key] for column in layout.tools if row[column.key] not in (None, "")), None)
        return messages, None if tools is None else tool_schemas(tools)

    def note_label(self, position: int, row: Row, messages: list[Message]) -> None:
        """Of a row that was kept as the conversation at this position."""
        self.labels.note(position, row, self._layout(tuple(row)).marks, messages[-1]["content"])

    def _check(self, messages: list[Message], layout: Layout, unused: Row) -> None:
        if len(messages) > 2:
            check_results(messages, self.notices)
        if layout.suspects:
            self.notices += unread_notices(unused, layout.suspects, messages)

    def _complete(self, prompt: list[Message], row: Row, layout: Layout, unused: Row) -> None:
        """As in TRL, replies in the prompt are only context. If one ends the prompt, the completion goes on from it."""
        is_prefilled = prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]
        start = prompt.pop()["content"] if is_prefilled else ""
        for message in prompt:
            if message["role"] == "assistant":
                message["weight"] = 0
        completion = self._target(row, layout, unused)
        if completion:
            completion[0]["content"] = start + completion[0]["content"]
        prompt += completion

    def _prompt(self, row: Row, layout: Layout, columns: list[Column], extra: Row) -> tuple[Column, list[Message]]:
        column, cell = pick(row, columns, _PROMPT)
        if column is None:
            raise BadRow(f"the prompt, in column {columns[0].name}, is empty.")
        _use(column, extra)
        if column.name == "instruction" and type(cell) is str:  # Alpaca
            second, text = pick(row, layout.input, _PROMPT)
            if second and type(text) is str:
                cell += "\n\n" + text
                _use(second, extra)
        self._mention_rivals(extra, column, columns, _PROMPT)
        messages = messages_in(cell, column.key, "user", self._add_keys)
        for message in messages:
            if message["role"] == "user" and message["content"].strip():
                break
        else:
            raise BadRow(f"column {column.key} has no text from the user.")
        # Beside a task's other prompt columns, a history may be the environment's own data.
        if layout.history and len(messages) == 1 and (self._for_sft or column.name in ("instruction", "query")):
            history, turns = pick(row, layout.history, _PROMPT)
            if history and (earlier := history_in(turns, history.key)):
                messages[:0] = messages_in(earlier, history.key, "user", self._add_keys)
                _use(history, extra)
        if layout.system and messages[0]["role"] != "system":
            system, text = pick(row, layout.system, _PROMPT)
            if system and type(text) is str:
                self.notices.append(f"column {system.key} is used as the system message")
                messages[:0] = messages_in(text, system.key, "system")
                _use(system, extra)
        return column, messages

    def _mention_rivals(self, row: Row, used: Column, columns: list[Column], setting: str) -> None:
        for rival in columns:
            if rival.rank > used.rank and row.get(rival.key):
                self.notices.append(f"column {used.key} is used, not {rival.key}; {setting} chooses another")

    def _cut_recording(self, messages: list[Message]) -> list[Message]:
        """Removes and returns the replies and tool results that follow the user's last message."""
        end = max(position for position, message in enumerate(messages) if message["role"] == "user") + 1
        while end < len(messages) and messages[end]["role"] == "system":
            end += 1
        recording = messages[end:]
        if recording:
            self.notices.append("the prompt holds a recorded solution, and is cut before the first reply of it")
            del messages[end:]
        return recording

    def _answers(self, row: Row, layout: Layout, extra: Row) -> list[str] | None:
        """None where no column speaks of an answer."""
        if type(row) is CsvRow:
            row = self._as_written(row, layout.answer + layout.reply)
        column, cell = pick(row, layout.answer, _ANSWER)
        if column:
            self._mention_rivals(row, column, layout.answer, _ANSWER)
            answers = answers_in(self._answer_cell(row, column, cell))
            for answer in answers:
                if answer.startswith(('["', "['")) and is_list_of_texts(parsed(answer)):
                    self.notices.append(
                        f"column {column.key} holds a list as text, which is one answer. For several, name it answers"
                    )
        else:
            column, cell = pick(row, layout.reply, _ANSWER)
            if column is None:
                return None
            answers = _answers_of(self._reply(row, column, cell))
        if answers:
            _use(column, extra)
        return answers

    def _as_written(self, row: Row, columns: list[Column]) -> Row:
        """Undoes a table's decoding of these cells, so that `['fig', 'pear']` is one answer, as it is in JSON text."""
        texts = {
            column.key: row.texts[column.key]
            for column in columns
            if type(row) is CsvRow and column.key in row.texts and not column.inside
            if not (column.name.endswith("answers") or _is_chat(row[column.key]) or is_ground_truth(row[column.key]))
        }
        return row | texts if texts else row

    def _answer_cell(self, row: Row, column: Column, cell: Any) -> Any:
        """The value that an answer was before its file made it text. A notice is given where that is in doubt."""
        value = decoded_answers(cell, column.name)
        if value is not cell and not column.name.endswith("answers"):
            self.notices.append(f"the text in {column.name} is decoded, and each text in it is a right answer")
        return value

    def _target(self, row: Row, layout: Layout, unused: Row) -> list[Message]:
        """What the assistant should say to a prompt: a worked reply where there is one, else the answer."""
        column, cell = pick(row, layout.reply, _ANSWER)
        if column and type(row) is CsvRow and not _is_chat(cell):
            cell = row.texts.get(column.key, cell)  # a reply in JSON is learnt as it is written
        if column is None:
            column, cell = pick(self._as_written(row, layout.answer), layout.answer, _ANSWER)
        if column is None:
            return []
        _use(column, unused)
        return self._reply(row, column, cell)

    def _reply(self, row: Row, column: Column, cell: Any) -> list[Message]:
        cell = self._answer_cell(row, column, cell)
        if not _is_chat(cell) and (type(cell) is not str or column.name.endswith(("answers", "ground_truth"))):
            cell = next(iter(answers_in(cell)), None)
        return [] if cell is None else messages_in(cell, column.key, "assistant", self._add_keys)

    def _id(self, row: Row, layout: Layout, extra: Row) -> str:
        column, cell = pick(row, layout.id, _ID)
        if column is None:
            return ""
        if type(cell) in (dict, list):
            if self._config.id_column:
                raise BadRow(f"the id, in column {column.name}, must be text or a number, not {kind_of(cell)}.")
            return ""
        _use(column, extra)
        return str(cell).strip() if type(cell) in (str, int) else as_text(cell)


def _use(column: Column, extra: Row) -> None:
    """A column of which only a part is used stays in `extra`."""
    if not column.inside:
        extra.pop(column.key, None)


def _is_the_reply(row: Row, key: str, layout: Layout) -> bool:
    """Whether a label is the very word to be learnt, as `false` is where the model checks facts."""
    if usual.snake_case(key) != "label" or type(row[key]) is not str:
        return False
    cells = (decoded(row[column.key]) for column in (*layout.reply, *layout.answer, *layout.chat))
    replies = (cell[-1] if type(cell) is list and cell else cell for cell in cells)
    texts = (reply.get("content", reply.get("value")) if type(reply) is dict else reply for reply in replies)
    return any(as_text(text).strip(" .\n").lower() == row[key].strip().lower() for text in texts)


def _answers_of(recording: list[Message]) -> list[str]:
    if not recording or recording[-1]["role"] != "assistant" or "tool_calls" in recording[-1]:
        return []
    return answers_in_reply(recording[-1]["content"])


def _add_expected_tools(row: Row, layout: Layout, extra: Row) -> None:
    column, names = pick(row, layout.expected_tools, _ANSWER)
    if column:
        _use(column, extra)
    else:
        names = tools_in_ground_truth(pick(row, layout.ground_truth, _ANSWER)[1])
    if names is not None or layout.expected_tools:
        extra["expected_tools"] = [] if names is None else tool_names(names)


def used_columns(row: Row, extra: Row) -> Row:
    """The cells that a task has taken out of its row, but for a conversation, which it holds anyway."""
    return {key: cell for key, cell in row.items() if key not in extra and not _is_chat(cell)}


def _is_chat(cell: Any) -> bool:
    first = cell[0] if type(cell) is list and cell else cell
    return type(first) is dict and "role" in first
