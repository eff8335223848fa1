import json

import pyarrow as pa
import pytest
from task_files import FORMATS, SHAPES, write_rows

from mtgrpo_jax import Episode, Task, Turn, UserError
from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.episode import Branch
from mtgrpo_jax.tasks import Listed, open_conversations, open_tasks


def say(role, content, *calls):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


def sample(start):
    return next(shape["row"] for shape in SHAPES if shape["shape"].startswith(start))


@pytest.fixture
def read(tmp_path):
    def read(*rows, suffix="jsonl", **columns):
        return open_conversations(write_rows(tmp_path / f"sft.{suffix}", rows), DataConfig(**columns))

    return read


CALL = ("calculate", {"expression": "12*100"})
OPENAI_CALL = say("assistant", "", CALL)
OPENAI_CALL["tool_calls"][0]["id"] = "c1"
REPLIES = {
    "finished": [say("assistant", "1200")],
    "TRL, chat": [say("assistant", "1200")],
    "verl, several": [say("assistant", "1200")],
    "TriviaQA": [say("assistant", "1200")],
    "GSM8K": [say("assistant", "12*100=<<12*100=1200>>1,200\n#### 1,200")],
    "OpenMath": [say("assistant", "<think>Twelve hundreds.</think>1200")],
    "OpenAI": [OPENAI_CALL, say("tool", "1200") | {"tool_call_id": "c1"}, say("assistant", "1200")],
    "SkyRL, a whole": [
        say("assistant", "<think>Use the calculator.</think>", CALL),
        say("tool", "1200"),
        say("assistant", "It is 1200."),
    ],
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("shape", REPLIES)
def test_samples_with_a_target_are_conversations(read, shape, suffix):
    [conversation] = read(sample(shape), suffix=suffix)
    assert conversation.messages == [say("user", "What is 12 times 100?"), *REPLIES[shape]]
    assert conversation.tools is None


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A", "answer": "Short"},
        {"prompt": [say("user", "Q")], "completion": [say("assistant", "A")]},
        {"prompt": "Q", "messages": [say("user", "Q"), say("assistant", "A")]},
        {"messages": [say("user", "Q"), say("assistant", "A"), say("user", "Thanks")]},
        {"instruction": "Q", "input": "", "output": "A"},
    ],
)
def test_prompts_with_completions(read, row):
    [conversation] = read(row)
    assert conversation.messages == [say("user", "Q"), say("assistant", "A")]
    assert conversation.place.endswith("sft.jsonl, line 1")


def test_column_settings_apply_only_where_the_file_has_those_columns(read):
    rows = {"frage": "Q", "gold": "A"}, {"prompt": "Q", "messages": [say("user", "Q"), say("assistant", "A")]}
    first, second = read(*rows, prompt_column="frage", answer_column="gold")
    assert first.messages == second.messages == [say("user", "Q"), say("assistant", "A")]


def test_parquet_does_not_lend_one_call_the_arguments_of_another(read):
    chats = [[say("user", "Q"), say("assistant", "", ("f", arguments))] for arguments in ({"a": 1}, {"b": "x"})]
    assert [each.messages for each in read(*({"messages": chat} for chat in chats), suffix="parquet")] == chats


def test_a_malformed_call_in_a_recording_stays_text(read):
    chat = [say("user", "Q"), say("assistant", "<tool_call>{oops</tool_call>"), say("tool", "?"), say("assistant", "A")]
    assert read({"messages": chat})[0].messages == chat


FUNCTION = {"name": "f", "description": "Does.", "parameters": {"type": "object"}}
SCHEMAS = [{"type": "function", "function": FUNCTION}]
MCP_TOOL = {"name": "f", "description": "Does.", "inputSchema": {"type": "object"}}


@pytest.mark.parametrize(
    ("cell", "tools"),
    [(SCHEMAS, SCHEMAS), (json.dumps(SCHEMAS), SCHEMAS), ([FUNCTION], SCHEMAS), ([MCP_TOOL], SCHEMAS), ([], [])],
)
def test_a_row_brings_its_own_tools(read, cell, tools):
    assert read({"prompt": "Q", "completion": "A", "tools": cell})[0].tools == tools


def test_thinking_is_kept_under_the_name_that_gpt_oss_gives_it(read):
    (found,) = read({"messages": [say("user", "Q"), say("assistant", "A") | {"thinking": "Hm."}]})
    assert found.messages[1]["reasoning_content"] == "Hm."


def test_a_runs_episodes_are_conversations_unless_cut_off_or_failed(read, caplog):
    chat = [say("user", "Q"), say("assistant", "", CALL) | {"reasoning_content": "Hm."}, say("tool", "1200")]
    episodes = [
        Episode(Task("t", chat[:1]), messages=chat, end_reason="max_turns", success=None),
        Episode(Task("t", chat[:1]), messages=chat, end_reason="error", success=None),
        Episode(Task("t", chat[:1]), messages=chat[:1], end_reason="fault"),
        Episode(Task("t", chat[:1]), messages=[chat[0], say("assistant", "It i")], end_reason="max_turn_tokens"),
        Episode(Task("t", chat[:1]), messages=[*chat, say("assistant", "1200")], success=True),
        Episode(Task("t", chat[:1]), messages=[*chat, say("assistant", "12")], success=False),
    ]
    conversations = read(*(episode.record() for episode in episodes))
    assert [each.messages for each in conversations] == [chat[:2], episodes[4].messages]
    assert "line 2 and 2 more: an episode that was cut off" in caplog.text
    assert "line 6: a row that column success marks as bad" in caplog.text


def test_each_sequence_of_an_episode_is_a_conversation_that_learns_only_its_own_replies(read):
    first = [say("user", "Q"), say("assistant", "", CALL), say("tool", "1200")]
    fork = [*first, say("assistant", "A"), say("user", "Sure?"), say("assistant", "Yes.")]
    aside = [say("user", "Sum it up."), say("assistant", "B")]
    turns = [Turn(0, 0, sequence=sequence) for sequence in (0, 1, 2, 1)]
    episode = Episode(Task("t", first[:1]), messages=first, turns=turns, branches=[Branch(fork), Branch(aside)])
    episode.success, episode.given_answer = True, "from the agent's code"
    record = episode.record()
    record["tools"] = tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    record["branches"][1]["tools"] = []
    assert [(each.messages, each.tools) for each in read(record)] == [
        (first[:2], tools),
        ([fork[0], fork[1] | {"weight": 0}, *fork[2:]], None),
        (aside, []),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (sample("SkyRL, expected"), "no assistant message, completion or answer"),
        ({"messages": [say("assistant", "Hi."), say("user", "Q")]}, "no assistant message"),
        ({"messages": [say("user", "Q"), say("assistant", "", ("f", "{oops"))]}, "call to f are not a JSON object"),
        ({"prompt": "Q", "answer": "A", "tools": ["f"]}, "schema with a name"),
    ],
)
def test_a_row_that_cannot_be_learnt_from_is_refused(read, row, cause):
    with pytest.raises(UserError, match=rf"sft.jsonl, line 1: .*{cause}"):
        read(row)


Q, AGAIN, WRONG, RIGHT = say("user", "Q"), say("user", "Again"), say("assistant", "Wrong"), say("assistant", "Right")
SKIPPED = WRONG | {"weight": 0}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("key", "off", "on"),
    [("weight", 0, 1), ("weight", 0.0, 1.0), ("loss", False, True), ("training", False, None), ("masked", True, False),
     ("step_loss_mask", 0, 1)],
)  # fmt: skip
def test_a_reply_that_is_not_to_be_learnt_gets_weight_0(read, caplog, suffix, key, off, on):
    chat = [Q | {key: off}, WRONG | {key: off}, AGAIN, RIGHT | {key: on}, AGAIN, WRONG | {key: off}]
    assert read({"messages": chat}, suffix=suffix)[0].messages == [Q, SKIPPED, AGAIN, RIGHT]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([RIGHT | {"weight": 0.5}], "its weight is 0.5, but only 0 or 1"),
        ([RIGHT | {"loss": "false"}], "its loss is 'false'"),
        ([RIGHT | {"weight": 1, "loss": False}], "weight and loss disagree"),
        ([SKIPPED, RIGHT], "one turn of the assistant, but differ in weight"),
        ([say("assistant", [{"text": "A", "train": False}, {"text": "B"}])], "parts of itself their own weight"),
        ([RIGHT | {"train_detail": [{"begin_offset": 0, "train": False}]}], "parts of itself their own weight"),
        ([RIGHT | {"reasoning": {"effort": "low"}}], "its reasoning must be text"),
    ],
)
def test_a_weight_or_thinking_that_cannot_be_honoured_is_refused(read, replies, cause):
    with pytest.raises(UserError, match=rf"line 1: message \d of column messages: .*{cause}"):
        read({"messages": [Q, *replies]})


def test_a_conversation_with_nothing_to_learn_is_left_out(read, caplog):
    nothing = {"messages": [RIGHT, Q, SKIPPED], "answer": "A"}
    assert [each.messages for each in read(nothing, {"messages": [Q, RIGHT]})] == [[Q, RIGHT]]
    assert "line 1: a conversation whose replies all have weight 0" in caplog.text
    with pytest.raises(UserError, match="no rows that can be used"):
        read(nothing)


def test_the_context_of_a_task_has_no_use_for_weights():
    [task] = open_tasks(Listed("rows", [[Q, WRONG | {"weight": 0.5}, AGAIN, SKIPPED, AGAIN]]))
    assert task.messages == [Q, WRONG, AGAIN, WRONG, AGAIN]


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"messages": [Q | {"weight": 1}, RIGHT]}, "only the assistant's messages are learnt, whatever weight says"),
        ({"messages": [Q, RIGHT | {"reasoning_details": [{"text": "Hm."}]}]}, "key reasoning_details of an assistant"),
        ({"messages": [Q, RIGHT], "weight": 0.5}, "column weight is not used"),
        ({"prompt": "Q", "completion": "A", "reasoning": "Hm."}, "column reasoning is not used"),
        ({"prompt": "Q", "completion": "A", "context": "x y"}, "does not see column context"),
    ],
)
def test_what_sft_does_not_use_is_mentioned(read, caplog, row, notice):
    read(row)
    [said] = caplog.messages
    assert notice in said


@pytest.mark.parametrize(
    "replies",
    [
        [RIGHT | {"reasoning": "Hm.\nSo."}],
        [RIGHT | {"reasoning": "Hm.\nSo.", "reasoning_content": None, "refusal": None, "annotations": []}],
        [{"role": "assistant", "reasoning": "Hm."}, RIGHT | {"reasoning_content": "So."}],
        [say("assistant", [{"type": "reasoning", "text": "Hm.\nSo."}, {"type": "text", "text": "Right"}])],
        [say("assistant", [{"type": "thinking", "thinking": "Hm.\nSo."}, {"type": "text", "text": "Right"}])],
    ],
)
def test_thinking_is_kept_wherever_it_is_stored(read, caplog, replies):
    assert read({"messages": [Q, *replies]})[0].messages == [Q, RIGHT | {"reasoning_content": "Hm.\nSo."}]
    assert not caplog.messages


def parallel(ids, results):
    calls = [{"id": each, "function": {"name": name, "arguments": {}}} for each, name in zip(ids, "fgh", strict=True)]
    return [Q, {"role": "assistant", "tool_calls": calls}, *({"role": "tool"} | each for each in results), RIGHT]


@pytest.mark.parametrize(
    ("ids", "key", "answered"),
    [
        ("abc", "tool_call_id", "cab"),
        ([1, 2, 3], "tool_call_id", [3, 1, 2]),
        ("abc", "toolCallId", "cab"),
        ([None] * 3, "name", "hfg"),
        ("aaa", "name", "hfg"),
    ],
)
def test_parallel_results_follow_the_order_of_their_calls(read, ids, key, answered):
    chat = parallel(ids, [{key: each, "content": text} for each, text in zip(answered, "HFG", strict=True)])
    for item in read({"messages": chat * 2})[0], open_tasks(Listed("rows", [[*chat, *chat, AGAIN]]))[0]:
        assert [message["content"] for message in item.messages if message["role"] == "tool"] == [*"FGHFGH"]


@pytest.mark.parametrize("answered", ["c", "ac", "aab", ["b", None, None]])
def test_a_result_that_would_answer_another_call_is_refused(read, answered):
    with pytest.raises(UserError, match=r"line 1: the result with tool_call_id . would be read as that of another"):
        read({"messages": parallel("abc", [{"tool_call_id": each, "content": "R"} for each in answered])})


def test_ids_that_name_no_call_are_mentioned(read, caplog):
    read({"messages": parallel("abc", [{"tool_call_id": each, "content": "R"} for each in "xyz"])})
    assert "paired by position" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "history"),
    [
        *((suffix, [["Q", "Wrong"]]) for suffix in FORMATS),
        ("jsonl", [Q, WRONG]),
        ("csv", "[array(['Q', 'Wrong'], dtype=object)]"),
    ],
)
def test_alpacas_history_comes_before_the_instruction(tmp_path, caplog, suffix, history):
    source = write_rows(tmp_path / f"a.{suffix}", [{"instruction": "Again", "output": "Right", "history": history}])
    assert open_conversations(source)[0].messages == [Q, WRONG, AGAIN, RIGHT]
    assert open_tasks(source)[0] == Task("row-1", [Q, WRONG, AGAIN], ["Right"])
    assert not caplog.messages


def test_a_history_follows_the_system_message_and_must_hold_pairs(read):
    row = {"system": "S", "query": "Again", "response": "Right", "history": [["Q", "Wrong"]]}
    assert read(row)[0].messages == [say("system", "S"), Q, WRONG, AGAIN, RIGHT]
    with pytest.raises(UserError, match="item 1 of column history must be a pair"):
        read(row | {"history": ["Q", "Wrong"]})


@pytest.mark.parametrize("reply", ['{"name": "Bob",  "value": 3}', '["a", "b"]', "{'a': 1}"])
def test_a_reply_that_is_json_text_is_learnt_from_a_table_as_it_is_written(read, reply):
    assert read({"prompt": "Q", "completion": reply}, suffix="csv")[0].messages == [Q, say("assistant", reply)]


def using(argument, schema):
    parameters = {"type": "object", "properties": {argument: schema}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return {"messages": [Q, say("assistant", "", ("f", {argument: "x"})), say("tool", "R"), RIGHT], "tools": tools}


USING = [using("city", {"type": "string"}), using("isbn", {"type": "string", "default": "1"})]


@pytest.mark.parametrize("form", ["messages and tools", "messages", "completion and tools"])
def test_arrows_padding_is_removed_from_calls_and_schemas(read, form):
    rows = {
        "messages and tools": USING,
        "messages": [{"messages": row["messages"]} for row in USING],
        "completion and tools": [
            {"prompt": "Q", "completion": row["messages"][1:], "tools": row["tools"]} for row in USING
        ],
    }[form]
    padded = pa.Table.from_pylist(rows).to_pylist()
    assert "'isbn': None" in repr(padded)
    for found in read(*padded), open_conversations(Listed("rows", padded)):
        assert [(each.messages, each.tools) for each in found] == [(each.messages, each.tools) for each in read(*rows)]


def test_nulls_that_are_meant_stay(read):
    row = using("city", {"default": None, "enum": ["a", None]})
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"city": None}
    [found] = open_conversations(Listed("rows", [row]))
    assert (found.messages, found.tools) == (row["messages"], row["tools"])


@pytest.mark.slow
def test_a_dataset_gives_what_its_rows_give():
    import datasets

    rows = [row | {"info": {f"key{n}": n}} for n, row in enumerate(USING)]
    dataset = datasets.Dataset.from_list(rows)
    for given in dataset, dataset.to_iterable_dataset():
        assert list(open_conversations(Listed("rows", given))) == list(open_conversations(Listed("rows", rows)))
        assert list(open_tasks(Listed("rows", given))) == list(open_tasks(Listed("rows", rows)))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("label", 1, 0), ("Label", 1, -1), ("weight", 1.0, 0.0), ("success", True, False)],
)
def test_a_row_that_is_marked_as_bad_is_left_out(read, caplog, suffix, column, good, bad):
    marks = {"right": good, "wrong": bad, "unmarked": None}
    rows = [{"prompt": "Q", "completion": reply, column: mark} for reply, mark in marks.items()]
    assert [each.messages[-1]["content"] for each in read(*rows, suffix=suffix)] == ["right", "unmarked"]
    assert "marks as bad is left out" in caplog.text
    assert len(read(*rows, suffix=suffix, hidden_columns=(column,))) == 3


@pytest.mark.parametrize("replies", [["negative", "positive"] * 10, ["0", "1"], ["sport", "trade", "arts"]])
def test_a_label_that_numbers_classes_is_no_mark(read, replies):
    rows = [{"prompt": f"Q{n}", "completion": reply, "label": replies.index(reply)} for n, reply in enumerate(replies)]
    assert len(read(*rows)) == len(rows)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_label_that_is_the_reply_is_no_mark(read, as_chat):
    def row(reply, label):
        texts = {"messages": [Q, say("assistant", reply)]} if as_chat else {"prompt": "Q", "completion": reply}
        return texts | {"label": label}

    kept = read(row("True.", "true"), row("False.", "false"), row("It is 5.", "false"))
    assert [each.messages[-1]["content"] for each in kept] == ["True.", "False."]


@pytest.mark.parametrize("choices", ["Oslo|Lima", "Oslo; Lima", "Oslo, Lima", "Oslo\nLima"])
def test_choices_in_one_text_count_too(read, choices):
    row = {"question": "Which?", "choices": choices, "answer": "B"}
    with pytest.raises(UserError, match="never sees the choices"):
        read(row)
    assert len(read(row | {"question": "Oslo or Lima?"})) == 1


def test_functions_is_the_older_name_of_tools(read):
    schema = {"name": "bus_times", "parameters": {"type": "object"}}
    [found] = read({"messages": [Q, RIGHT], "tools": None, "functions": [schema]})
    assert found.tools == [{"type": "function", "function": schema}]


def test_a_reply_that_picks_from_unseen_choices_is_refused(read):
    row = {"question": "Which?", "choices": ["Oslo", "Lima"], "answer": "B"}
    with pytest.raises(UserError, match="line 1: the model never sees the choices"):
        read(row)
    assert len(read(row | {"question": "Oslo or Lima?"})) == 1


def test_only_the_completion_of_a_prompt_is_learnt(read):
    retried, continued = read(
        {"prompt": [Q, WRONG, AGAIN], "completion": [RIGHT]},
        {"prompt": [Q, say("assistant", "It is")], "completion": " 4."},
    )
    assert retried.messages == [Q, WRONG | {"weight": 0}, AGAIN, RIGHT]
    assert continued.messages == [Q, say("assistant", "It is 4.")]
