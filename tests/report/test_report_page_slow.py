"""The page in headless Chromium."""

import re
import shutil
import time
import urllib.parse

import pytest
import running
from playwright.sync_api import expect, sync_playwright
from report.made_runs import (
    LOST,
    agent_episode,
    episode,
    page_data,
    tool_turn,
    write_lines,
    write_long_run,
    write_programme,
    write_run,
)

from mtgrpo_jax.model.files.random_model import byte_tokenizer
from mtgrpo_jax.report import tasks as task_files
from mtgrpo_jax.report.page import write_report

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<script>window.ran=1</script><img src=x onerror=window.ran=1><u>$data &amp;</u>"
# The lookup task, with one tool call in each episode, which a random model would never make.
ONE_CALL = """
from mtgrpo_jax.config import EnvConfig
from mtgrpo_jax.rollout.environment import load_environment

lookup = load_environment(EnvConfig(name="lookup"))

class OneCall(type(lookup)):
    servers = str(lookup.servers)

    async def finish(self, episode, tools):
        await tools.call("find", {"company": episode.task.extra["company"]})
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:  # with no Chromium on the path, Playwright looks for its own
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, on anything that the policy blocked, and on a request for another file."""
    page, problems = browser.new_page(viewport={"width": 1440, "height": 900}, has_touch=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request", lambda request: request.url.partition("#")[0].endswith("report.html") or problems.append(request.url)
    )
    yield page
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def encode():
    return byte_tokenizer().encode


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, encode):
    """A small run that has every kind of result."""
    parts = [encode(text) for text in ("prompt", "a中", "result", "b")]
    messages = [{"role": "user", "content": "How far?"}, *tool_turn("find", {"n": 2**60 + 1}, "12 km", "Let me see")]
    messages.append({"role": "assistant", "content": "12"})
    lost = LOST
    training = {
        1: [episode("7", 0, 0), episode("7", 0, 1, **lost, end_reason="max_turns"), episode("17", 1)],
        2: [episode("lost", 2, reward=None, success=False, end_reason="fault", fault="The server died.", parts=())],
        3: [
            episode("far", 3, 0, parts=parts, messages=messages, advantage=2.0, rewards={"exact": 0.75}),
            episode("far", 3, 1, parts=parts, messages=messages, advantage=-1.0, logprob=lambda: -9.0, **lost),
        ],
    }
    metrics = [{"step": step, "phase": "grpo", "success_rate": step / 8} for step in (1, 2, 3)]
    metrics += [{"step": step, "phase": "eval", "success_rate": 0.9} for step in (0, 3)]
    return write_run(tmp_path_factory.mktemp("mixed"), metrics, training, {0: [episode("held", **lost)]})


@pytest.fixture(scope="module")
def programme(tmp_path_factory):
    """The address of its page."""
    return write_report(write_programme(tmp_path_factory.mktemp("programme"))).as_uri()


def chart_of(page, title):
    return page.locator(".chart").filter(has=page.get_by_text(title, exact=True))


def centre(part):
    part.scroll_into_view_if_needed()
    box = part.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def show(page, workdir):
    page.goto(write_report(workdir).as_uri())


def view(page, name):
    page.get_by_role("radio", name=name).check()
    expect(page.locator("#group")).to_have_attribute("aria-busy", "false")


def test_a_real_run_is_reported_while_it_goes_and_after_it(page, tmp_path):
    (tmp_path / "one_call.py").write_text(ONE_CALL)
    process, seen = running.start(tmp_path, {"env.name": f"{tmp_path}/one_call.py:OneCall"}), set()
    try:
        running.wait_until((tmp_path / "train.log").exists, process)
        while process.poll() is None:
            seen.add(page_data(write_report(tmp_path))["finished"])
            time.sleep(0.3)
    finally:
        running.finish(process)
    assert False in seen
    show(page, tmp_path)
    expect(page.locator("#about")).to_contain_text("random:qwen3 · finished")
    titles = set(page.locator("figcaption b").all_inner_texts())
    assert {"Success", "Reward: exact_match", "Loss", "Entropy", "Gradient norm"} <= titles
    assert {"Rollouts", "Updates", "Evaluation", "SFT"} <= set(page.locator(".account th").all_inner_texts())
    expect(page.locator("#matches")).to_have_text("12 of 12 groups")  # 2 steps of 2, and 2 evaluations of 4
    expect(page.locator(".notice")).to_have_count(0)
    expect(page.locator(".episode")).to_have_count(4)

    expect(page.locator(".tile").first).to_contain_text(re.compile("after SFT.*after step 2.*95% intervals"))
    expect(page.locator("#group > details dt")).to_have_text(["company", "field"])

    calls = chart_of(page, "Tool calls").locator("svg")
    calls.press("Home")
    calls.press("ArrowRight")
    expect(page.locator("#tip")).to_have_text("step 1training8held-out at 04")  # a step has 8 episodes

    record = running.read_lines(tmp_path / "episodes" / "step_000002.jsonl")[0]
    view(page, "Log-prob")
    page.get_by_text("The prompt:").click()
    prompt = byte_tokenizer().decode(record["token_ids"][: record["sampled"].index(1)])
    expect(page.locator(".prompt .tokens")).to_have_text(prompt)


def test_a_group_stands_side_by_side_with_its_turns(page, mixed):
    show(page, mixed)
    cards = page.locator(".episode")
    expect(cards.locator("h4")).to_have_text(["#1✓ successreward 1", "#2✕ failurereward 0"])
    left, right = (card.bounding_box() for card in cards.all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    expect(page.locator(".prompt .text")).to_have_text("How far?")
    expect(cards.first.locator(".text")).to_have_text(["Let me see", 'find {"n": 1152921504606846977}', "12 km", "12"])
    expect(cards.first.locator(".rewards")).to_have_text("exact 0.75")
    expect(cards.last.locator(".role").first).to_have_text("turn 14 tokens · advantage -1")


def test_tokens_take_their_colour_from_the_chosen_view(page, mixed):
    def colours():
        """Red, green, blue and opacity of each episode's first token."""
        script = "e => getComputedStyle(e.querySelector('.token')).backgroundColor"
        return [
            list(map(float, re.findall(r"[\d.]+", card.evaluate(script)))) for card in page.locator(".episode").all()
        ]

    show(page, mixed)
    view(page, "Advantage")
    up, down = colours()
    assert up[2] > up[0] and down[0] > down[2] and up[3] == 2 * down[3]
    expect(page.locator(".legend .token")).to_have_text(["-2", "-1", "0", "+1", "+2"])
    view(page, "Log-prob")
    likely, unlikely = colours()
    assert likely[3] == pytest.approx(unlikely[3] * (0.5 / 5) ** 0.5, abs=0.01)
    view(page, "Mask")
    first = page.locator(".episode").first
    expect(first.locator(".sampled")).to_have_text(["a", "中", "b"])
    expect(first.locator(".given")).to_have_text(["result"])
    first.get_by_text("中").hover()
    expect(page.locator("#tip dd")).to_have_text(["-1.5", "22.3%", "+2", "3"])  # three ids of -0.5 each


def test_filters_choose_groups_and_episodes(page, mixed):
    show(page, mixed)
    tasks = page.locator("#groups b")
    expect(tasks).to_have_text(["far", "lost", "7", "17", "held"])
    choices = [
        ("phase", "held-out", ["held"]),
        ("step", "1", ["7", "17"]),
        ("outcome", "failure", ["far", "7", "held"]),
        ("outcome", "unscored", ["lost"]),
        ("end", "max_turns", ["7"]),
    ]
    for name, choice, wanted in choices:
        page.get_by_role("button", name="Clear").click()
        page.select_option(f"[name={name}]", label=choice)
        expect(tasks).to_have_text(wanted)
        if choice == "unscored":
            expect(page.locator(".episode .notice")).to_have_text("The server died.")
            view(page, "Mask")
    expect(page.locator(".outcome")).to_have_text(["✕ failure"])
    page.get_by_role("button", name="Show all 2 episodes").click()
    expect(page.locator(".outcome")).to_have_text(["✓ success", "✕ failure"])
    page.get_by_role("button", name="Clear").click()
    for typed, wanted in (("7", ["7"]), ("HOW F", ["far"]), ("nothing", [])):
        page.get_by_role("searchbox", name="Task").fill(typed)
        expect(tasks).to_have_text(wanted)
    expect(page.locator("#viewer")).to_contain_text("No episode matches")


def test_the_keyboard_leads_from_a_curve_to_a_token(page, mixed):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    show(page, mixed)
    expect(page.locator(".chart circle").first).to_be_visible()
    press(*["Tab"] * 7, "Home", "ArrowRight")  # past the six links
    expect(page.locator("#tip")).to_have_text("step 1training12.5%held-out at 090%")
    press("Enter")
    expect(page.locator("#groups b")).to_have_text(["7", "17"])
    expect(page.locator("#groups")).to_be_focused()
    press("ArrowDown")
    expect(page.locator("#group-title")).to_contain_text("Task 17")
    press("Tab", "ArrowRight")
    expect(page.locator(".legend")).to_contain_text("Every advantage is 0")
    press("Tab", "Tab", "Tab", "ArrowRight")
    expect(page.locator("#tip")).to_contain_text("log-prob-0.5")
    press("Escape")
    expect(page.locator("#tip")).to_be_hidden()


def test_a_chart_puts_its_points_on_its_axes_and_shows_them_on_hover(page, mixed):
    show(page, mixed)
    chart = page.locator(".chart").first
    point, level, step = (
        part.bounding_box()
        for part in (
            chart.locator(".is-training circle").nth(1),
            *(chart.get_by_text(t, exact=True) for t in ("25%", "2")),
        )
    )
    assert point["y"] + point["height"] / 2 == pytest.approx(level["y"] + level["height"] / 2, abs=2)
    assert point["x"] + point["width"] / 2 == pytest.approx(step["x"] + step["width"] / 2, abs=2)
    page.mouse.move(point["x"], point["y"])
    expect(page.locator("#tip")).to_contain_text("step 2training25%")


def test_markup_stays_text(page, tmp_path, encode):
    messages = [{"role": "user", "content": MARKUP}, *tool_turn(MARKUP, {MARKUP: 1}, MARKUP, MARKUP)]
    messages.append({"role": "assistant", "content": MARKUP + "\ud800"})
    fields = {"messages": messages, "rewards": {MARKUP: 1, "__proto__": 2}, "fault": MARKUP, "end_reason": MARKUP}
    metrics = [{"step": n, "phase": "grpo", f"rewards/{MARKUP}": n, f"end/{MARKUP}": 1, MARKUP: n} for n in (1, 2)]
    training = {1: [episode(MARKUP, parts=[encode(MARKUP)] * 4, **fields)]}
    workdir = write_run(tmp_path / "<u>run", metrics, training, model=f"random:{MARKUP}", env={"prompt": MARKUP})
    show(page, workdir)
    for summary in page.locator("summary").all():
        summary.click()
    page.locator(".chart svg").nth(1).hover()
    places = ["#about", "#tip", ".settings", "#groups", "#group-title", "[name=end]", ".prompt", ".thinking", ".call b"]
    for place in [*places, ".tool .role", ".tool .text", ".assistant:last-child", ".rewards", ".notice"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("figcaption b", has_text=MARKUP)).to_have_count(2)
    expect(page.locator("h1")).to_have_text("<u>run")
    assert page.locator("img, u, main script").count() == 0
    view(page, "Mask")
    expect(page.locator(".episode .tokens")).to_have_text(MARKUP * 3)
    assert page.locator("img, u, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_sources_notes_changes_and_the_address_stay_text(page, tmp_path):
    fields = {"given_answer": MARKUP, "notes": {MARKUP: {"reason": MARKUP}, "plain": MARKUP}, **LOST}
    record = agent_episode(0, 0, MARKUP, **fields) | {"task_id": MARKUP, "source": MARKUP, "extra": {MARKUP: MARKUP}}
    metrics = [{"step": n, "phase": "grpo", f"sources/{MARKUP}/reward": n} for n in (1, 2)]
    write_run(tmp_path, metrics, {1: [record, episode(group=1)]}, env={"name": MARKUP})
    write_lines(tmp_path / "config_until_1.json", [{"model": {"name": "random:qwen3"}}])
    path = write_report(tmp_path)
    asked = urllib.parse.urlencode(dict.fromkeys(["group", "episode", "view", "step", "__proto__"], MARKUP))
    page.goto(f"{path.as_uri()}#{urllib.parse.quote(MARKUP)}?{asked}&%E0%A4%A")
    places = [".sources", ".table.unsolved", ".changes", "[name=source]", "figcaption b", ".answer", ".rewards"]
    for place in [*places, "#place-notice", "#group > details dt", "#group > details dd"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator(".note dd")).to_have_text([MARKUP, MARKUP])
    page.locator(".table.unsolved a").click()
    page.reload()
    expect(page.get_by_role("searchbox", name="Task")).to_have_value(MARKUP)
    expect(page.locator("#groups b")).to_have_text([MARKUP])
    assert page.locator("img, u, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_address_holds_the_place_and_back_returns_to_the_chart(page, programme):
    def is_there():
        expect(page.locator("#group-title")).to_have_text("Task row-2 step 500 · training · sql · 3 episodes")
        expect(page.get_by_role("radio", name="Mask")).to_be_checked()
        for name, value in {"step": "500", "task": "row", "outcome": "failure", "end": "answer"}.items():
            expect(page.locator(f"[name={name}]")).to_have_value(value)
        expect(page.locator(".episode").locator("button")).to_have_text(["#2", "#3"])
        expect(page.locator(".episode[aria-current]").locator("button")).to_have_text("#3")
        expect(page.locator(".episode[aria-current] h4")).to_be_in_viewport()

    page.set_viewport_size({"width": 390, "height": 800})  # the episodes stand below one another
    page.goto(programme)
    chart = chart_of(page, "Retired tasks").locator("svg")
    chart.press("Enter")
    expect(chart).not_to_be_in_viewport()
    page.get_by_role("searchbox", name="Task").fill("row")
    page.select_option("[name=outcome]", "failure")
    page.select_option("[name=end]", "answer")
    view(page, "Mask")
    page.get_by_role("button", name="#3").click()
    address = page.url
    page.go_back()
    expect(chart).to_be_in_viewport()
    expect(page.locator("[name=step]")).to_have_value("")
    page.go_forward()
    is_there()
    page.mouse.wheel(0, -100_000)
    expect(page.locator("h1")).to_be_in_viewport()
    page.reload()
    is_there()
    page.goto("about:blank")
    page.goto(address)
    is_there()
    page.get_by_role("link", name="Curves").click()
    expect(page.locator("#curves h2")).to_be_in_viewport()
    page.reload()
    page.get_by_role("link", name="Episodes").click()
    is_there()

    page.goto(programme + "#episodes?group=eval-50-7")
    expect(page.locator("#group-title")).to_contain_text("Task row-7 step 50 · held-out")
    page.goto(programme + "#episodes?group=grpo-900-1")
    expect(page.locator("#place-notice")).to_contain_text("does not hold what the address asks for: group grpo-900-1")


def test_changed_settings_are_listed_and_marked_on_the_curves(page, programme):
    page.goto(programme)
    page.get_by_role("link", name="other settings").click()
    expect(page.locator(".changes")).to_be_in_viewport()
    rows = [["after SFT step 4", "sft.learning_rate", "0.0002", "0.5"]]
    rows += [["after step 250", "optim.learning_rate", "2e-05", "0.001"]]
    expect(page.locator(".changes td")).to_have_text(rows[0] + rows[1])
    for title, point, name in (("Loss", ".is-sft circle >> nth=3", "sft"), ("Success", "circle >> nth=5", "optim")):
        chart = chart_of(page, title)
        x, y = centre(chart.locator(point))
        assert centre(chart.locator(".change"))[0] == pytest.approx(x, abs=1)
        page.mouse.move(x, y)
        expect(page.locator("#tip p")).to_contain_text(f": {name}.learning_rate")


def test_the_first_tile_labels_both_ends_and_gives_their_intervals(page, programme):
    page.goto(programme)
    tile = page.locator(".tile").first
    # Wilson's intervals for 4 and 14 of 20.
    expect(tile.locator(".end")).to_have_text(["20%after SFT8.1% to 41.6%", "70%after step 50048.1% to 85.5%"])
    expect(tile).to_contain_text(re.compile(r"\+50 points \(\+2\d\.?\d? to \+6\d\.?\d?\)95% intervals"))


def test_a_click_on_a_held_out_point_opens_that_evaluation(page, programme):
    page.goto(programme)
    points, title = chart_of(page, "Success").locator(".is-held-out circle"), page.locator("#group-title")
    for n, offset, press in ((0, 2, page.mouse.click), (5, -3, page.mouse.click), (7, 9, page.touchscreen.tap)):
        x, y = centre(points.nth(n))
        press(x + offset, y)
        expect(title).to_contain_text(f"step {50 * n} · held-out")
        expect(page.locator("#matches")).to_contain_text("20 of")
        page.go_back()
        expect(points.nth(n)).to_be_in_viewport()
    x, y = centre(points.nth(5))
    page.mouse.click(x + 4, y + 40)
    expect(title).to_contain_text(re.compile("step 25[4-8] · training"))


def test_tasks_that_share_an_id_are_kept_apart(page, programme):
    page.goto(programme)
    page.get_by_role("searchbox", name="Task").fill("row-2")
    headings = ["row-2 · training · sql", "row-2 · held-out · test", "row-2 · training · a/chat"]
    expect(page.locator("#groups > p")).to_have_text(headings)
    expect(page.locator("#matches")).to_contain_text("from 3 different tasks")
    under_held_out = page.locator("#groups").locator("p:nth-of-type(2) ~ div:has(~ p) > .quiet")
    expect(under_held_out).to_have_text([f"step {step} · held-out · test" for step in range(500, -1, -50)])


def test_show_all_outlasts_a_change_of_view_and_a_reload(page, programme):
    page.goto(programme + "#episodes?outcome=success")
    expect(page.locator(".episode")).to_have_count(1)
    page.get_by_role("button", name="Show all 3 episodes").click()
    view(page, "Advantage")
    expect(page.locator(".legend")).to_be_visible()
    expect(page.locator(".episode")).to_have_count(3)
    page.reload()
    expect(page.locator(".episode")).to_have_count(3)


def test_turn_rewards_have_names_and_count_in_the_total(page, programme):
    page.goto(programme)
    card = page.locator(".episode").first
    expect(card.locator(".reward, .total")).to_have_text(["reward 0.75", "0.5 for the outcome, 0.25 for turns"])
    expect(card.locator(".rewards span")).to_have_text(["judge 0.5", "turns: found 1", "turns: polite 0"])
    expect(card.locator(".role", has_text="turn 2")).to_contain_text("reward 0.25 (found 1)")
    expect(page.locator(".tile", has_text="Training reward").locator("strong")).to_have_text(["0.75", "0.75"])
    page.get_by_role("searchbox", name="Task").fill("old")  # of format 1
    expect(card.locator(".reward")).to_have_text("reward 1.25")
    expect(card.locator(".assistant .role")).to_contain_text("reward 0.25 (found)")


def test_a_tap_on_a_token_shows_its_values_however_small(page, programme):
    page.goto(programme + "#episodes?view=logprob")
    for card, place, advantage in ((0, 0, "+1"), (1, 3, "+2")):
        page.locator(".episode").nth(card).locator(".token").nth(place).tap()
        page.wait_for_timeout(200)  # for the events that follow a tap
        expect(page.locator("#tip")).to_be_visible()
        expect(page.locator("#tip dd")).to_have_text(["-1.234e-5", "> 99.9%", advantage])
    page.locator("#group-title").tap()
    expect(page.locator("#tip")).to_be_hidden()


def test_branches_stand_in_the_order_of_their_requests(page, programme):
    page.goto(programme)
    card = page.locator(".episode").first
    names = ["First sequence", "Branch 1", "Branch 2", "First sequence, continued"]
    expect(card.locator("h5")).to_have_text(names)
    turns = [f"turn {n}{count} token" for n, count in enumerate([3, 1, 2, 3], 1)]
    expect(card.locator(".assistant > .role")).to_contain_text(turns)
    card.get_by_text("Its prompt: 3 messages").click()
    texts = ["Ask the helper.", "You count.", "Count them.", "Seven.", "How many orders?", "Ask the helper."]
    expect(card.locator(".sequence .text")).to_have_text(
        [*texts, "Be brief.", "Brief.", "It says seven.", "There are 7."]
    )
    expect(card.locator(".answer .text")).to_have_text("7 orders")
    view(page, "Advantage")
    expect(page.locator(".legend .token").last).to_have_text("+4")
    expect(card.locator("h5")).to_have_text(names)
    card.get_by_text("Its prompt: 13 tokens").click()
    expect(card.locator(".tokens")).to_have_text(["ask", "7", "<q>ask<brief>", "ok", "<said>end"])
    assert "".join(card.locator(".token").all_inner_texts()) == "ask7okend"


def test_an_episode_shows_its_extra_and_the_judges_notes(page, programme):
    page.goto(programme)
    card = page.locator(".episode").nth(1)
    expect(page.locator("#group > details .fields")).to_have_text("dbshop")
    expect(card.locator("details .fields")).to_have_text("queries[1, 1152921504606846977]")
    expect(card.locator(".note")).to_have_text("judge812 prompt tokens · 40 completion tokensRight, but slow.")


def test_each_source_has_its_figures_its_curves_and_a_filter(page, programme):
    page.goto(programme)
    rows = ["a/chat", "training", "500", "25% → 25%", "0.25 → 0.25"]
    rows += ["sql", "training", "1,500", "5.1% → 95.1%", "0.102 → 1.9"]  # the means of steps 1 to 50 and 451 to 500
    expect(page.locator(".sources td")).to_have_text(rows)
    titles = {"Success on sql", "Reward on a/chat", "KL from the teacher", "Branches per episode", "Retired tasks"}
    assert titles | {"Judge: prompt_tokens"} <= set(page.locator("figcaption b").all_inner_texts())
    page.select_option("[name=source]", "a/chat")
    expect(page.locator("#groups .task + .quiet")).to_have_text(["step 300 · training · a/chat"])
    page.get_by_role("button", name="Clear").click()
    chart_of(page, "Success on a/chat").locator("svg").press("Enter")
    expect(page.locator("#group-title")).to_contain_text("step 300 · training · a/chat")
    expect(page.locator("#place-notice")).to_contain_text("no episodes of step 500")


def test_unsolved_tasks_are_listed_and_lead_to_their_episodes(page, programme):
    page.goto(programme)
    expect(page.locator("#unsolved h3")).to_have_text(["1 of 8 training tasks", "6 of 20 held-out tasks"])
    training, held_out = page.locator(".table.unsolved").all()
    expect(training.locator("td")).to_have_text(["row-2", "a/chat", "question", "2", "300"])
    expect(held_out.locator("td:first-child")).to_have_text([f"row-{n}" for n in range(6)])
    held_out.get_by_role("link", name="row-2").click()
    expect(page.locator("#matches")).to_have_text("11 of 721 groups")
    page.go_back()
    expect(held_out).to_be_in_viewport()


def test_unsolved_tasks_come_from_beyond_the_pages_sample_and_say_their_bounds(page, tmp_path, monkeypatch):
    training = {step: [episode(f"task-{step}", **LOST)] for step in range(10, 50)}
    write_run(tmp_path, training=training, algo={"replace_rounds": 3})
    monkeypatch.setattr("mtgrpo_jax.report.page.MAX_DATA_BYTES", 5000)
    monkeypatch.setattr(task_files, "MAX_READ_BYTES", 30 * (tmp_path / "episodes/step_000010.jsonl").stat().st_size)
    monkeypatch.setattr(task_files, "MAX_LISTED", 25)
    show(page, tmp_path)
    expect(page.locator("#unsolved .notice")).to_contain_text(["back to step 19", "replaced"])
    expect(page.locator("#unsolved h3")).to_have_text("30 of 30 training tasks")
    page.get_by_role("button", name="List the 25 that were tried most").click()
    expect(page.locator("#unsolved tbody tr")).to_have_count(25)
    assert 0 < page.locator("#unsolved a").count() <= page.locator("#groups b").count() < 10


def test_the_policy_blocks_a_script_that_is_not_the_pages_own(browser, mixed, tmp_path):
    path = write_report(mixed, tmp_path / "changed.html")
    path.write_text(path.read_text().replace("</main>", "<script>window.ran = 1</script></main>"))
    with browser.new_page() as page:
        page.goto(path.as_uri())
        expect(page.locator(".episode")).to_have_count(2)
        assert page.evaluate("window.ran") is None


def test_a_run_that_is_still_loading_its_model(page, tmp_path):
    (tmp_path / "train.log").touch()
    show(page, tmp_path)
    for text in ("No steps yet.", "Nothing has been timed yet.", "No episodes to show.", "not written its config.json"):
        expect(page.locator("main")).to_contain_text(text)


def test_sft_alone(page, tmp_path):
    show(page, write_run(tmp_path, [{"step": n, "phase": "sft", "loss": 6 / n, "time/step": 40} for n in (1, 2, 3)]))
    expect(page.locator(".tile strong")).to_have_text(["6", "2", "3", "2 min 0 s"])
    expect(page.locator(".chart svg")).to_contain_text("SFT step")


def test_an_evaluation_alone_without_its_tokenizer(page, tmp_path):
    metrics = [{"step": 0, "phase": "eval", "success_rate": 0.5, "reward/mean": None, "turns/mean": 1.5}]
    records = [episode(f"task-{group}", group, index) for group in range(250) for index in range(2)]
    show(page, write_run(tmp_path, metrics, held_out={0: records}, model=str(tmp_path / "gone")))
    expect(page.locator(".tile")).to_have_text(["Success50%"])
    expect(page.locator(".figures dd")).to_have_text(["50%", "1.5"])
    expect(page.locator(".notice")).to_contain_text("Tokens can't be shown")
    expect(page.get_by_role("radio", name="Mask")).to_be_disabled()
    page.get_by_role("listbox").press("End")
    expect(page.locator("#group-title")).to_contain_text("Task task-249")
    expect(page.locator(".episode .text")).to_have_text(["answer", "answer"])


def test_collected_episodes_have_no_metrics(page, tmp_path):
    write_lines(write_run(tmp_path) / "episodes.jsonl", [episode("a", 0, 0), episode("a", 0, 1), episode("b", 1)])
    (tmp_path / "metrics.jsonl").unlink()
    show(page, tmp_path)
    expect(page.locator("#groups b")).to_have_text(["a", "b"])
    expect(page.locator("#group-title")).to_have_text("Task a 2 episodes")
    expect(page.get_by_role("heading", level=2)).to_have_text(["Tasks that were never solved", "Episodes", "Settings"])


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(page, programme):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(programme)
    expect(page.locator(".episode")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme, reds in (("light", range(230, 256)), ("dark", range(40))):
        page.emulate_media(color_scheme=scheme)
        assert int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) in reds


def test_a_thousand_steps_give_a_small_page_that_opens_quickly(page, tmp_path):
    write_long_run(tmp_path)
    start = time.perf_counter()
    path = write_report(tmp_path)
    writing, openings = time.perf_counter() - start, []
    for _ in range(3):
        page.goto("about:blank")
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.locator(".episode").first.wait_for()
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")  # until it is painted
        openings.append(round(time.perf_counter() - start, 2))
    notice = page.locator(".notice").inner_text()
    print(f"{path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s, opened in {openings} s. {notice}")
    assert path.stat().st_size < 20e6
    assert min(openings) < 3  # other tests share the cores
    assert re.search(r"This is a sample.* from \d{2,3} of 1,000 steps", notice)
    expect(page.locator(".episode")).to_have_count(8)


def test_the_expected_answer_is_shown_apart_from_the_models(page, tmp_path):
    record = agent_episode(0, 0, **LOST) | {"expected_answers": ["eight", MARKUP]}
    show(page, write_run(tmp_path, training={1: [record]}))
    expect(page.locator(".expected .text")).to_have_text(["eight", MARKUP])
    expect(page.locator(".episode .answer")).to_have_text("the model's answer7 orders")


def test_the_task_filter_searches_the_whole_question(page, tmp_path):
    messages = [{"role": "user", "content": "Read this. " * 100 + "Who sold the zither?"}, {"role": "assistant"}]
    show(page, write_run(tmp_path, training={1: [episode("long", 0, messages=messages), episode("short", 1)]}))
    page.get_by_role("searchbox", name="Task").fill("zither")
    expect(page.locator("#groups b")).to_have_text(["long"])


def test_the_focus_follows_a_link_and_comes_back_with_back(page, programme):
    page.goto(programme)
    chart = chart_of(page, "Retired tasks").locator("svg")
    chart.press("Enter")
    expect(page.locator("#groups")).to_be_focused()
    page.go_back()
    expect(chart).to_be_focused()
    page.locator(".sources").get_by_role("link", name="sql").press("Enter")
    expect(page.locator("#groups")).to_be_focused()
    page.get_by_role("link", name="Time").press("Enter")
    expect(page.locator("#time")).to_be_focused()


def test_the_keyboard_picks_a_held_out_point_where_a_step_has_both_kinds(page, programme):
    page.goto(programme)
    chart = chart_of(page, "Success").locator("svg")
    chart.press("End")
    expect(page.locator("#tip")).to_contain_text("Enter shows the training episodes")
    chart.press("ArrowDown")
    expect(page.locator("#tip")).to_contain_text("Enter shows the held-out episodes")
    chart.press("Enter")
    expect(page.locator("#group-title")).to_contain_text("step 500 · held-out")


def test_a_key_in_the_frame_in_which_a_chart_gets_the_focus_is_not_undone(page, programme):
    page.goto(programme)
    chart = chart_of(page, "Success").locator("svg")
    expect(chart.locator(".cursor")).to_be_attached()
    chart.evaluate("""async (plot) => {
        plot.focus();
        plot.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
        await new Promise(requestAnimationFrame);
    }""")
    assert "Enter shows the held-out episodes" in page.locator("#tip").inner_text()


def test_the_second_click_of_a_double_click_selects_no_group(page, programme):
    page.goto(programme)
    page.mouse.click(*centre(page.locator(".sources").get_by_role("link", name="sql")))
    expect(page.locator("#group-title")).to_contain_text("step 500")
    stray = centre(page.locator("#groups [role=option]").nth(2))  # where the jump has brought it under the pointer
    page.mouse.move(*stray)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator("#groups [role=option]").first).to_have_attribute("aria-selected", "true")
    page.mouse.click(*stray)
    expect(page.locator("#groups [role=option]").nth(2)).to_have_attribute("aria-selected", "true")


def test_a_sources_row_goes_on_once_it_is_the_only_source(page, tmp_path):
    totals = {"phase": "grpo", "episodes": 4, "success_rate": 0.75, "reward/mean": 0.75}
    figures = {"success_rate": 0.25, "reward": 0.25, "episodes": 2}
    by_source = {f"sources/{name}/{figure}": value for name in ("chat", "sql") for figure, value in figures.items()}
    metrics = [totals | by_source | {"step": 1}, totals | {"step": 2}]
    show(page, write_run(tmp_path, metrics, {2: [episode() | {"source": "sql"}]}))
    sql = page.locator(".sources tr").filter(has_text="sql")
    expect(sql.locator("td")).to_have_text(["sql", "training", "6", "25% → 75%", "0.25 → 0.75"])
