"""What a run asks of tasks and conversations before the model loads."""

import itertools
import json

import pytest
from rollout.tokenised import tokenised_lengths
from servers.launch import faulty, server_file
from starting import started
from task_files import write_rows

from mtgrpo_jax import Environment, Task, UserError
from mtgrpo_jax.config import resolve
from mtgrpo_jax.config.recipes import overridden, parse_overrides
from mtgrpo_jax.config.saved import write_config
from mtgrpo_jax.distributed.hosts import HostRank
from mtgrpo_jax.distributed.leader_follower import Follower
from mtgrpo_jax.errors import SeveralErrors
from mtgrpo_jax.rollout.environment import restore_state, saved_state
from mtgrpo_jax.run.given import Given
from mtgrpo_jax.run.progress import Progress
from mtgrpo_jax.run.prompts import LengthCheck
from mtgrpo_jax.run.provenance import identity, scoring_digest
from mtgrpo_jax.run.resuming import check_resumable

CARELESS = """\
from mtgrpo_jax import Environment, UserError

class Checks(Environment):
    def check_task(self, task): return task.extra["level"]
class Approves(Environment):
    def check_task(self, task): return True
class Refuses(Environment):
    def tasks(self, split): raise UserError("Set LEVEL first.")
class Rows(Environment):
    def tasks(self, split): return [{"prompt": "a"}]
class Shows(Environment):
    def demonstrations(self): return 1 / 0
class Forgets(Environment):
    def rewrite_demonstration(self, conversation): pass
"""
MATH = {"env.name": "math", "env.rewards": "check_answer"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_file(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


def test_the_environment_refuses_a_row_however_late_it_comes(tmp_path):
    rows = rows_file(tmp_path, *[{"prompt": "1+1?", "answer": "2"}] * 2000, {"prompt": "Prove it."})
    with pytest.raises(UserError, match=r"^rows.jsonl, line 2001: the task has no answer"):
        started(resolve(MATH | {"data.train": rows}), tmp_path)


def test_math_puts_sft_data_in_its_format_and_leaves_tagged_rows_alone(tmp_path, caplog):
    ready = "Count.<end_working_out><SOLUTION>4</SOLUTION>"
    rows = rows_file(
        tmp_path,
        {"problem": "Cut off.", "generated_solution": "<think>Let me see"},
        {"problem": "12 x 100?", "generated_solution": "<think>Twelve hundreds.</think>\\boxed{1200}"},
        {"prompt": "2 + 2?", "completion": ready},
    )
    data = started(resolve(MATH | {"sft.data": rows, "train.steps": 0}), tmp_path).data
    assert [(each.place, each.messages[-1]["content"]) for each in data.conversations] == [
        ("rows.jsonl, line 2", "<start_working_out>Twelve hundreds.<end_working_out><SOLUTION>1200</SOLUTION>"),
        ("rows.jsonl, line 3", ready),
    ]
    assert "rows.jsonl, line 1: left out, because a solution needs working" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Checks", {}, r"check_task\(\) failed on task row-1: .*careless.py:4: KeyError"),
        ("Approves", {}, r"check_task\(\) gave True on task row-1, not text or None"),
        ("Refuses", {}, r"^The environment's tasks\(\) failed: Set LEVEL first.$"),
        ("Rows", {}, "not a list of Tasks"),
        ("Shows", {"sft.steps": 1}, r"demonstrations\(\) failed: .*careless.py:12: ZeroDivisionError"),
        ("Forgets", {"sft.data": "rows.jsonl"}, "gave None for rows.jsonl, line 1"),
    ],
)
def test_a_mistake_in_an_environment_is_named(tmp_path, name, settings, message):
    (tmp_path / "careless.py").write_text(CARELESS)
    usual = {"env.name": f"careless.py:{name}", "data.train": rows_file(tmp_path, {"prompt": "1+1?", "answer": "2"})}
    with pytest.raises(UserError, match=message):
        started(resolve(usual | settings), tmp_path)


def open_expecting(folder, tool, reward="expected_tools"):
    rows = ({"prompt": "Go.", "answer": "1", "expected_tools": ["add", name]} for name in ("echo", tool))
    config = resolve(
        {
            "model.name": "random:qwen3",
            "data.train": rows_file(folder, *rows),
            "env.rewards": reward,
            "tools.servers": server_file(folder, faulty=faulty(folder)),
            "tools.include": ("add", "echo"),
            "tools.shared": ("faulty",),
        }
    )
    started(config, folder, until="check_tools_of_tasks")


@pytest.mark.parametrize(
    ("tool", "why"),
    [("ecco", "Did you mean echo"), ("note", "is not in tools.include"), ("faulty.add", "as the model sees it: add")],
)
def test_an_expected_tool_that_is_not_offered_is_refused(tmp_path, tool, why):
    with pytest.raises(UserError, match=f"^Task row-2 of rows.jsonl has '{tool}' in expected_tools.*{why}"):
        open_expecting(tmp_path, tool)


def test_it_is_only_a_notice_where_no_reward_needs_it(tmp_path, caplog):
    open_expecting(tmp_path, "add")
    assert "expected_tools" not in caplog.text
    open_expecting(tmp_path, "ecco", reward="exact_match")
    assert "has 'ecco' in expected_tools" in caplog.text


def test_huge_prompts_and_conversations_are_skipped_or_refused_without_tokenising_them(tmp_path, monkeypatch):
    lengths, huge = tokenised_lengths(monkeypatch), "word " * 200_000
    rows = rows_file(tmp_path, {"prompt": huge, "answer": "2"}, {"prompt": "1+1?", "answer": "2"})
    settings = {"model.name": "random:qwen3", "data.train": rows, "sft.data": rows, "sft.batch_size": 2}
    run = started(resolve(settings), tmp_path, until="prompt_lengths")
    assert [run.prompts.fits(task) for task in run.data.tasks] == [False, True]
    assert len(run.prompts.demonstrations(run.data.conversations, 0)) == 1
    with pytest.raises(UserError, match=r"1 of 2 training prompts .* \(up to \d{6,7},"):
        run.prompts.check_lengths(run.data, LengthCheck(rows=2, tolerated=0, tolerated_held_out=0))
    assert max(lengths) < 20_000


@pytest.mark.parametrize(("name", "value"), [("train.epochs", 1e308), ("sft.epochs", 1e300), ("train.steps", 10**400)])
def test_more_steps_than_can_be_counted_are_refused(tmp_path, name, value):
    rows = rows_file(tmp_path, *[{"prompt": "1+1?", "answer": "2"}] * 20)
    with pytest.raises(UserError, match=f"^{name} asks for more than"):
        started(resolve({"data.train": rows, "sft.data": rows, name: value}), tmp_path)


def flag_value(name, text):
    section, key = name.split(".")
    return getattr(getattr(resolve(parse_overrides([f"--config.{name}={text}"])), section), key)


@pytest.mark.parametrize(
    ("name", "text", "items"),
    [
        *(
            ("tools.fault_patterns", pattern, [pattern])
            for pattern in (
                *("[45]29", r"\d{3,4}", r"(?i)busy", "(?:busy|full)", "[Ee]rror [0-9]", "(a|b) (c|d)", "[45]", "[0-9]"),
                *(r"\[busy\]", r"busy\, sorry", "x[,(]y", """["']ok["']: false""", r"\bbusy\b"),
            )
        ),
        ("tools.fault_patterns", r"[45]29,\d{3,4},(a|b)", ["[45]29", r"\d{3,4}", "(a|b)"]),
        ("tools.fault_patterns", r"('[45]29', '\d{3,4}', r'\ba,b')", ["[45]29", r"\d{3,4}", r"\ba,b"]),
        ("tools.fault_patterns", r"([45]29,E\d+)", ["[45]29", r"E\d+"]),
        ("tools.fault_patterns", "[busy,full]", ["busy", "full"]),
        ("tools.fault_patterns", "[busy]", ["busy"]),
        ("tools.fault_patterns", "(429,503)", ["429", "503"]),
        ("tools.fault_patterns", "()", []),
        ("tools.fault_patterns", "[]", []),
        ("tools.include", "[gs]et_*,list_[ab]", ["[gs]et_*", "list_[ab]"]),
        ("tools.include", "[a, b]", ["a", "b"]),
        ("tools.include", "(a,)", ["a"]),
        ("vllm.args", '--x={"a": [1,2], "b": "},"},--y', ['--x={"a": [1,2], "b": "},"}', "--y"]),
        ("vllm.args", '["--x", "1,2"]', ["--x", "1,2"]),
        ("env.options", "sizes=[1,2],face=:(,name=it's", ["sizes=[1,2]", "face=:(", "name=it's"]),
        ("env.options", "(a=1,b=f(2))", ["a=1", "b=f(2)"]),
        ("vllm.gpus", "[0,1]", [0, 1]),
        ("vllm.gpus", "0,1", [0, 1]),
    ],
)
def test_a_list_flag_keeps_the_brackets_of_its_items(name, text, items):
    assert flag_value(name, text) == tuple(items)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("env.rewards", "({[1]})", "not a list that can be read"),
        ("env.rewards", "('format', 'contains'", "not a list that can be read"),
        ("vllm.args", '["--x", true]', "not a list that can be read"),
        ("tools.fault_patterns", r"('\bbusy',)", "is a backspace"),
    ],
)
def test_a_list_flag_that_is_malformed_is_refused(name, text, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        flag_value(name, text)


def test_a_pattern_that_is_split_in_the_middle_of_a_sentence_gets_a_notice(caplog):
    assert flag_value("tools.fault_patterns", "busy, try later") == ("busy", "try later")
    assert "read as 2 patterns" in caplog.text


@pytest.fixture
def sources(tmp_path):
    for name in ("a.jsonl", "b.csv", "x=1:y, z.jsonl", "[a].csv", "set/train.jsonl", "set/test.jsonl", "held/a.jsonl"):
        write_rows(tmp_path / name, [{"prompt": f"{name} {n}", "answer": "A"} for n in range(6)])
    write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 3000, "answer": "A"}])


def counted(tasks):
    return [(name, len(list(alike))) for name, alike in itertools.groupby(task.source for task in tasks)]


def test_a_mix_takes_every_form_of_source_and_no_held_out_source_is_starved(sources, tmp_path):
    mix = ["a.jsonl=3", "x=1:y, z.jsonl = 0.5", "set:train[:4]=1", "b*.csv=1.5"]
    held_out = [tmp_path / "held/a.jsonl", "set:test", "b*.csv[:1]"]
    data = started(resolve({"data.mix": mix, "data.eval": held_out, "eval.max_tasks": 8}), tmp_path).data
    assert counted(data.tasks) == [("a", 6), ("x=1:y, z", 6), ("set:train", 4), ("b", 6)]
    assert counted(data.eval_tasks) == [("held/a", 4), ("set:test", 3), ("b", 1)]
    drawn = [data.tasks[data.tasks.row(position, 0, True)].source for position in range(12)]
    assert [drawn.count(name) for name in data.tasks.sources] == [6, 1, 2, 3]
    assert data.steps == 3  # 22 tasks in steps of 8
    scoring = started(resolve({"data.mix": mix, "data.eval": held_out, "train.steps": 0}), tmp_path).data
    assert [name for name, _ in counted(scoring.eval_tasks)] == ["held/a", "set:test", "b"]


def test_tasks_of_an_environment_keep_their_source_or_get_its_name(sources, tmp_path):
    class Levels(Environment):
        def tasks(self, split):
            prompt = [{"role": "user", "content": split}]
            return [Task(str(n), prompt, ["A"], source="easy" * (n < 9)) for n in range(12)]

        def check_task(self, task):
            return None if task.source else "it has no source."

    data = started(resolve({"eval.max_tasks": 4}), tmp_path, Given(environment=Levels())).data
    assert data.tasks.sources == ("easy", "Levels")
    assert counted(data.eval_tasks) == [("easy", 2), ("Levels", 2)]
    rows = {"data.train": [{"prompt": "Q", "answer": "A"}]}
    data = started(resolve({"env.name": "lookup"}), tmp_path, Given(rows)).data
    assert (counted(data.tasks), counted(data.eval_tasks)) == ([("train", 1)], [("lookup", 64)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"data.mix": [entry]}, "data.mix holds .* not source=number")
            for entry in ("a.jsonl", "a.jsonl=", "=2", "a.jsonl=0", "a.jsonl=-1", "a.jsonl=nan", "a.jsonl=1e999")
        ),
        ({"data.mix": ["a.jsonl=1", "a.jsonl=2"]}, "data.mix names a.jsonl twice"),
        ({"data.mix": ["a.jsonl=1", "./a.jsonl[:2]=2"]}, "data.mix names one source twice"),
        ({"data.mix": ["a.jsonl=1", "c.csv=2"]}, "There is no file c.csv"),
        ({"data.mix": ["a.jsonl=9", "long.jsonl=1"]}, "1 of 1 training prompts of long that"),
        ({"data.train": "a.jsonl", "data.eval": ["b.csv", "a.jsonl"]}, "Every training task is also a held-out task"),
        ({"data.train": "a.jsonl", "data.eval": ["b.csv", "set"]}, "set has several splits"),
        ({"data.eval": ["a.jsonl", ""]}, "data.eval holds an empty source"),
        ({"data.eval": ["a.jsonl", 3]}, "data.eval must be text, not 3"),
        ({"data.eval": ["a.jsonl", "b.csv"], "eval.max_tasks": 1}, "leaves no task for some of the 2 sources"),
        ({"data.revisit": 0.5}, "does nothing without data.retire_after"),
    ],
)
def test_a_mistake_in_a_mix_is_named(sources, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        config = resolve({"model.name": "random:qwen3"} | settings)
        started(config, tmp_path, until="prompt_lengths")


def test_each_broken_source_of_a_mix_is_reported(sources, tmp_path):
    with pytest.raises(SeveralErrors, match=r"c\.csv") as raised:
        started(resolve({"data.mix": ["c.csv=1", "a.jsonl=1", "d.csv=1"]}), tmp_path)
    assert [str(error).split()[4] for error in raised.value.errors] == ["c.csv.", "d.csv."]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("", "a.jsonl", "x=1:y, z.jsonl", "x=1:y, z.jsonl[:2]", "x*, z.jsonl", "[a].csv")),
        *((text, text) for text in ("o/n:main:test[:5]", "gone, too.jsonl", "hf://datasets/o/n/a,b.csv", "[ab]*.csv")),
        *((text, ("a.jsonl", "b.csv")) for text in ("a.jsonl,b.csv", "[a.jsonl, b.csv]", "('a.jsonl', 'b.csv')")),
        ("set:test,o/n:test[:5]", ("set:test", "o/n:test[:5]")),
        ("o/n:main:test,typo.csv", ("o/n:main:test", "typo.csv")),
        ("['x=1:y, z.jsonl', 'b.csv']", ("x=1:y, z.jsonl", "b.csv")),
        ("('a.jsonl',)", "a.jsonl"),
        ("[]", ""),
    ],
)
def test_the_flag_for_held_out_tasks_is_one_source_or_a_list(sources, text, value):
    assert flag_value("data.eval", text) == value


def test_a_saved_config_keeps_its_sources_and_a_flag_for_a_mix_takes_the_place_of_its_tasks(tmp_path):
    config = resolve({"data.train": "a.jsonl", "data.eval": ["a,b.csv", "c.csv"]})
    write_config(tmp_path, config, str)
    assert overridden(tmp_path / "config.json", {}) == config
    write_config(tmp_path, mixed := overridden(tmp_path / "config.json", {"data.mix": ["a.csv=1", "b.csv=2"]}), str)
    assert mixed.data.weights == {"a.csv": 1, "b.csv": 2}
    assert overridden(tmp_path / "config.json", {}) == mixed
    assert overridden(tmp_path / "config.json", {"data.train": "a.jsonl"}) == config


@pytest.mark.parametrize(
    ("state", "message"),
    [({1, 2}, r"state\(\) gave something that is not JSON"), ({}, r"restore\(\) failed.*KeyError")],
)
def test_a_mistake_in_an_environments_state_is_named(state, message):
    class Levels(Environment):
        def state(self):
            return state

        def restore(self, state):
            self.level = state["level"]

    with pytest.raises(UserError, match=message):
        restore_state(Levels(), saved_state(Levels()))


def test_a_changed_mix_is_refused_once_grpo_has_begun(sources, tmp_path):
    def of(*mix):
        return identity(started(resolve({"data.mix": mix}), tmp_path).provenance)

    saved = of("a.jsonl=1", "b.csv=3")
    check_resumable(Progress(saved, grpo_step=1), of("./a.jsonl=0.25", "b.csv=0.75"), 0)
    assert of("a.jsonl=2") == identity(started(resolve({"data.train": "a.jsonl"}), tmp_path).provenance)
    for other in (of("a.jsonl=1", "b.csv=2"), of("a.jsonl=1", "b.csv[:5]=3"), of("a.jsonl=1")):
        check_resumable(Progress(saved), other, 0)
        with pytest.raises(UserError, match=r"weights of the sources in data\.mix"):
            check_resumable(Progress(saved, grpo_step=1), other, 0)
    with pytest.raises(UserError, match=r"the content of data\.train"):
        check_resumable(Progress(of("a.jsonl=1"), grpo_step=1), of("b.csv=1"), 0)


JUDGED = {"env.rewards": [], "env.group_rewards": "judge", "judge.url": "http://127.0.0.1:1/v1", "judge.model": "m"}
PROMPTS = Given({"data.train": ["Write a poem."], "data.eval": ["Write a song."]})


def test_scores_under_an_edited_rubric_are_not_compared(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        return scoring_digest(
            started(resolve(JUDGED | {"judge.rubric": tmp_path / name}), tmp_path, PROMPTS).provenance
        )

    assert digest("moved.md", "Be kind.") == digest("rubric.md", "Be kind.") != digest("rubric.md", "Be brief.")


@pytest.mark.parametrize(
    "settings", [JUDGED | {"judge.rubric": "Be kind."}, {"env.rewards": [], "teacher.name": "large"}]
)
def test_a_curriculum_without_a_rule_of_success_is_refused(tmp_path, settings):
    with pytest.raises(UserError, match=r"data\.retire_after goes by success"):
        started(resolve(settings | {"data.retire_after": 1}), tmp_path, PROMPTS)


def test_hosts_neither_send_nor_compare_the_urls_of_the_judge_and_the_teacher(tmp_path):
    config = resolve(JUDGED | {"teacher.url": "http://127.0.0.1:2", "teacher.coef": 0.5})
    sent = Follower(HostRank(1, 2, "127.0.0.1", 3, 1.0), config, tmp_path)._settings
    assert "127.0.0.1" not in json.dumps(sent) and sent["teacher.coef"] == 0.5
