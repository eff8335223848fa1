"""Weave's real client against the stand-in."""

import asyncio
import base64
import contextlib
import json

from monitor.made_up import episode
from monitor.stand_in import KEY

from mtgrpo_jax.episode import Branch, Turn
from mtgrpo_jax.monitor.records import Records
from mtgrpo_jax.run.progress import Progress

STEP = {"unscored": 0, "episodes": 1}


def test_episodes_and_evaluations_arrive_as_traces_also_from_a_running_event_loop(
    workdir, server, monkeypatch, warnings
):
    monkeypatch.setenv("WEAVE_PROJECT", "team/traces")
    reference, typed = "weave:///other/project/object/x:1", {"_type": "CustomWeaveType"}

    async def run():
        with contextlib.closing(Records(workdir, Progress({}), mask=lambda text: text.replace("Oslo", "X"))) as records:
            records.write("sft", 1, {"loss": 1.0})
            records.write("grpo", 1, STEP, [episode(n, reward=n / 99) for n in range(100)])
            odd = [episode(0, result=reference, arguments=typed), episode(1, reward=None, result="x" * 30_000)]
            records.write("grpo", 2, STEP, odd)
            held_out = [episode(n, reward=None if n == 1 else float(n < 4)) for n in range(70)]
            records.write("eval", 2, {"success_rate": 0.04}, held_out)

    asyncio.run(run())
    assert not warnings
    *traces, odd, lost, evaluation = [call for call in server.calls() if not call.get("parent_id")]
    assert [trace["output"]["reward"] for trace in traces] == [1, 66 / 99, 33 / 99, 0]
    best = traces[0]
    assert (best["op"], best["project_id"], best["inputs"]["task_id"]) == ("episode", "team/traces", "task-99")
    assert best["attributes"].items() >= {"run": "my-run", "phase": "grpo", "step": 1}.items()
    assert [each["content"] for each in best["inputs"]["messages"]] == ["An example?", "An example.", "Question 99?"]
    first, second = best["children"]
    assert [(call["inputs"], call["output"], bool(call.get("exception"))) for call in first["children"]] == [
        ({"name": "weather", "arguments": '{"city": "X"}'}, "sunny", False),
        ({"name": "tide", "arguments": "{}"}, "Error: no", True),
    ]
    assert (first["output"]["tokens"], first["output"]["reward"]) == (7, 0.5)
    assert [each["content"] for each in second["inputs"]["messages"]] == ["sunny", "Error: no"]
    assert second["output"]["message"]["content"] == best["output"]["answer"] == "Answer 99."

    turn = odd["children"][0]
    assert turn["children"][0]["output"] == f" {reference}"
    assert turn["output"]["message"]["tool_calls"][0]["function"]["arguments"] == json.dumps(typed)
    assert "The server died." in lost["exception"]
    assert lost["children"][0]["children"][0]["output"] == "x" * 20_000 + " [10000 more characters]"

    assert (evaluation["op"], evaluation["display_name"]) == ("Evaluation.evaluate", "my-run, step 2")
    assert evaluation["output"]["output"] == {"success_rate": 0.04}
    assert evaluation["output"]["success"] == {"true_count": 3, "true_fraction": 3 / 63}
    rows = [call for call in evaluation["children"] if call["op"] == "Evaluation.predict_and_score"]
    assert [row["inputs"]["example"] for row in rows] == [
        {"task_id": f"task-{n}", "task_digest": ""} for n in range(64)
    ]
    assert [row["output"]["scores"] for row in rows[:2]] == [
        {"rewards_exact_match": 1, "reward": 1, "success": True},
        {},
    ]
    (trace,) = rows[5]["children"][0]["children"]
    assert (trace["inputs"]["task_id"], len(trace["children"])) == ("task-5", 2)

    login = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
    assert {request.headers["Authorization"] for request in server.requests} == {login}
    assert not [path for folder in ("home", "current") for path in (workdir.parent / folder).iterdir()]


def test_a_trace_follows_an_episodes_branches(workdir, server, monkeypatch):
    monkeypatch.setenv("WEAVE_PROJECT", "team/traces")
    branched = episode(0)
    side = [{"role": "user", "content": "A title?"}, {"role": "assistant", "content": "Weather."}]
    branched.branches = [Branch(side)]
    branched.turns.insert(1, Turn(3, 5, content="Weather.", sequence=1))
    with contextlib.closing(Records(workdir, Progress({}), mask=str)) as records:
        records.write("grpo", 1, STEP, [branched])
    (trace,) = [call for call in server.calls() if not call.get("parent_id")]
    assert [(turn["display_name"], turn["output"]["message"]["content"]) for turn in trace["children"]] == [
        ("turn 1", ""),
        ("turn 2, branch 1", "Weather."),
        ("turn 3", "Answer 0."),
    ]
    assert trace["children"][1]["inputs"]["messages"] == side[:1]
