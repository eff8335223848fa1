// The filters and the list of groups.

const ROWS_AT_ONCE = 50;
const QUESTION_IN_A_ROW = 200; // characters
const PHASE_NAMES = { grpo: "training", eval: "held-out" };
const FILTERS = ["phase", "source", "step", "task", "outcome", "end"];

// Files number their rows alike, so an id names a task only within its set and source.
const taskOf = (group) => JSON.stringify([group.phase, group.source, group.task]);

const sampledNotice = ({ steps, stored, episodes }) =>
  steps > 0 &&
  `For ${counted(steps, "step")}, the work folder holds only ${whole(stored)} of ${counted(episodes, "episode")} (see train.keep_episodes_gib). The curves cover them all.`;

function selectionNotices({ groups, phases, unreadable, hasTokens }, name, sampledSteps) {
  const partial = Object.entries(phases).filter(([, phase]) => !phase.whole).map(([phase, { steps }]) => {
    const own = groups.filter((group) => group.phase === phase);
    const episodes = sum(own.map((group) => group.results.length));
    const shown = `${counted(own.length, `${name(phase)} group`.trim())} (${counted(episodes, "episode")})`;
    if (steps === 1) return `${shown}, spread over the file`;
    const from = `${shown} from ${whole(new Set(own.map((group) => group.step)).size)} of ${whole(steps)}`;
    return phase === "eval" ? `${from} evaluations, the first tasks of each` : `${from} steps, spread evenly over the run`;
  });
  return [
    partial.length > 0 && `This is a sample, to keep the page small: ${partial.join("; ")}. The work folder has more.`,
    sampledNotice(sampledSteps),
    groups.length > 0 && !hasTokens && "Tokens can't be shown: the model's tokenizer was out of reach when this report was written.",
    unreadable > 0 && `Left out as half written or damaged: ${counted(unreadable, "group")}.`,
  ];
}

// Each group's name in the address. A damaged line can cut a group in two with the same number.
function groupNames(groups) {
  const taken = new Set();
  return new Map(
    groups.map((group) => {
      let name = `${group.phase}-${group.step}-${group.number}`;
      while (taken.has(name)) name += "x";
      taken.add(name);
      return [group, name];
    }),
  );
}

// Returns `show(place)` for the address, and `pick(step, phase, source)` for the charts.
function episodeBrowser(selection, hasTrained, turnRewardNames, sampledSteps) {
  const { groups } = selection;
  const name = (phase) => (hasTrained ? PHASE_NAMES[phase] : "");
  const origin = (group) => line(hasTrained && `step ${whole(group.step)}`, name(group.phase), group.source);
  fill(byId("episode-notices"), present(selectionNotices(selection, name, sampledSteps)).map((text) => el("p.notice", text)));
  if (!groups.length) {
    byId("browser").replaceWith(el("p.quiet", "No episodes to show."));
    return { show: () => {} };
  }
  const [filters, views, list, names] = [byId("filters").elements, byId("views").elements, byId("groups"), groupNames(groups)];
  const options = (values) => distinct(values).map((value) => new Option(value, value));
  const sources = distinct(groups.map((group) => group.source));
  filters.step.append(...options(groups.map((group) => group.step)));
  filters.source.append(...options(sources.filter(Boolean).sort()));
  filters.end.append(...options(groups.flatMap((group) => group.results.map(([, end]) => end)).sort()));
  filters.phase.parentElement.hidden = distinct(groups.map((group) => group.phase)).length < 2;
  filters.source.parentElement.hidden = sources.length < 2;
  filters.step.parentElement.hidden = !hasTrained;
  for (const choice of views.view) choice.disabled = choice.value !== "messages" && !selection.hasTokens;
  let [matching, rows, place, drawing, byTask] = [[], [], 0, 0, false];
  let [chosenEpisode, showsAll, shownAddress] = ["", false, null];

  const allows = (filter, value) => filter.value === "" || filter.value === String(value);
  const wanted = ({ outcome, end }) => allows(filters.outcome, outcome) && allows(filters.end, end);

  function notify(text) {
    fill(byId("place-notice"), text && el("p.notice", text));
    byId("place-notice").hidden = !text;
  }

  function note() {
    const own = Object.fromEntries(FILTERS.map((filter) => [filter, filters[filter].value]));
    const view = views.view.value === "messages" ? "" : views.view.value;
    remember({ section: "episodes", group: names.get(matching[place]) ?? "", episode: chosenEpisode, view, all: showsAll ? "1" : "", ...own });
    shownAddress = addressOf({ ...placeInAddress(), section: "" });
    notify("");
  }

  function filter() {
    const task = filters.task.value.trim().toLowerCase();
    const exact = task !== "" && groups.some((group) => group.task.trim().toLowerCase() === task); // so that 7 finds task 7 and not 17
    matching = groups.filter(
      (group) =>
        allows(filters.phase, group.phase) &&
        allows(filters.source, group.source) &&
        allows(filters.step, group.step) &&
        (exact ? group.task.trim().toLowerCase() === task : `${group.task} ${group.question}`.toLowerCase().includes(task)) &&
        group.results.some(([outcome, end]) => wanted({ outcome, end })),
    );
    const tasks = exact ? Map.groupBy(matching, taskOf) : new Map();
    byTask = tasks.size > 1;
    if (byTask) matching = [...tasks.values()].flat();
    byId("matches").value = `${whole(matching.length)} of ${counted(groups.length, "group")}${byTask ? `, from ${tasks.size} different tasks with this id` : ""}`;
    list.replaceChildren();
    rows = [];
  }

  function row(group, n) {
    const successes = group.results.filter(([outcome]) => outcome === "success").length;
    const hasRule = group.results.every(([outcome]) => outcome !== "scored");
    const marks = group.results.slice(0, CARDS_AT_ONCE).map(([outcome]) => el(`i.${outcome}`));
    const element = el(
      "div",
      el("span.task", el("b", group.task), " ", group.question.slice(0, QUESTION_IN_A_ROW)),
      el("span.quiet", origin(group)),
      el("span.marks", marks, hasRule && el("span.quiet", `${successes}/${group.results.length}`)),
    );
    element.addEventListener("click", () => choose(n));
    return withAttributes(element, { role: "option", id: `group-${n}` });
  }

  function extendList(beyond) {
    for (const group of matching.slice(rows.length, beyond + ROWS_AT_ONCE)) {
      const n = rows.length;
      const startsTask = byTask && (!n || taskOf(matching[n - 1]) !== taskOf(group));
      if (startsTask) list.append(withAttributes(el("p", line(group.task, name(group.phase), group.source)), { role: "presentation" }));
      rows.push(list.appendChild(row(group, n)));
    }
  }

  function select(next) {
    place = Math.max(0, next);
    extendList(place);
    list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    const chosen = rows[place];
    list.setAttribute("aria-activedescendant", chosen?.id ?? "");
    if (chosen) {
      chosen.setAttribute("aria-selected", true);
      const lowest = chosen.offsetTop + chosen.offsetHeight - list.clientHeight;
      list.scrollTop = place && Math.min(chosen.offsetTop, Math.max(list.scrollTop, lowest)); // scrollIntoView would move the page
    }
    return draw();
  }

  // Browsers limit how often the address may change, so a key that is held down changes it only when it is let go.
  function choose(next, isRepeated = false) {
    [chosenEpisode, showsAll] = ["", false];
    select(next);
    if (!isRepeated) note();
  }

  function markEpisode() {
    for (const card of byId("group").querySelectorAll(".episode")) card.ariaCurrent = card.dataset.number === chosenEpisode ? "true" : null;
  }

  // Episodes that the filters leave out, or that come after the first few dozen, are behind a button.
  function groupContent(group, episodes) {
    const first = episodes.filter(wanted).slice(0, CARDS_AT_ONCE);
    const shown = episodes.filter((episode) => showsAll || first.includes(episode) || String(episode.index + 1) === chosenEpisode);
    const more = shown.length < episodes.length && el("button", `Show all ${episodes.length} episodes of this group`);
    if (more) {
      more.addEventListener("click", async () => {
        showsAll = true;
        note();
        await draw();
        withAttributes(byId("group").querySelector(".side-by-side"), { tabindex: -1 }).focus({ preventScroll: true });
      });
    }
    return [groupView(episodes, shown, views.view.value, group.phase === "grpo"), more];
  }

  async function draw() {
    const [group, mine, target] = [matching[place], ++drawing, byId("group")];
    target.setAttribute("aria-busy", true);
    const episodes = group && (await unpacked(group, turnRewardNames));
    if (mine !== drawing) return;
    hideTip();
    const facts = group && line(origin(group), counted(episodes.length, "episode"));
    fill(byId("group-title"), group ? [`Task ${group.task} `, el("span.quiet", facts)] : "No episode matches these filters.");
    fill(target, group && groupContent(group, episodes));
    markEpisode();
    target.setAttribute("aria-busy", false);
  }

  function refilter() {
    const before = matching[place];
    filter();
    choose(matching.indexOf(before));
  }

  // A link may be older than the page, whose sample changes as the run grows.
  function show(asked) {
    const address = addressOf({ ...asked, section: "" });
    if (address === shownAddress) return null;
    shownAddress = address;
    const missing = FILTERS.filter((filter) => {
      filters[filter].value = asked[filter] ?? "";
      if (filters[filter].selectedIndex !== -1) return false;
      filters[filter].value = "";
      return true;
    });
    const view = [...views.view].find((choice) => choice.value === (asked.view ?? "messages") && !choice.disabled);
    views.view.value = view?.value ?? "messages";
    filter();
    const found = matching.findIndex((group) => names.get(group) === asked.group);
    const hasEpisode = found >= 0 && /^[1-9]\d*$/.test(asked.episode) && asked.episode <= matching[found].results.length;
    [chosenEpisode, showsAll] = [hasEpisode ? asked.episode : "", asked.all === "1"];
    missing.push(...present([!view && "view", asked.group && found < 0 && "group", asked.episode && !hasEpisode && "episode"]));
    notify(missing.length > 0 && `This page does not hold what the address asks for: ${missing.map((key) => `${key} ${asked[key]}`).join(", ")}.`);
    return select(found);
  }

  // A training step comes with the evaluation after it, if there is one.
  async function pick(step, phase, source) {
    const narrowed = (some, test) => (some.some(test) ? some.filter(test) : some);
    const near = narrowed(narrowed(groups, (group) => group.phase === phase), (group) => group.source === source);
    const group = near[nearest(near.map((each) => each.step), step)];
    const own = { phase: group.phase === "eval" ? "eval" : "", source: group.source === source ? source : "", step: group.step };
    await go({ section: "episodes", group: names.get(group), view: placeInAddress().view ?? "", ...own });
    notify(group.step !== step && `This page has no episodes of step ${whole(step)}. These are the nearest.`);
  }

  byId("filters").addEventListener("input", refilter);
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("clear").addEventListener("click", () => {
    byId("filters").reset();
    refilter();
  });
  byId("views").addEventListener("input", () => {
    note();
    draw();
  });
  byId("group").addEventListener("click", (event) => {
    const card = event.target.closest(".episode");
    if (!card) return;
    chosenEpisode = card.dataset.number;
    markEpisode();
    note();
  });
  list.addEventListener("scroll", () => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) extendList(rows.length);
  });
  list.addEventListener("keydown", (event) => {
    const next = moved(event, place, matching.length, ["ArrowUp", "ArrowDown"]);
    if (next === null) return;
    choose(next, event.repeat);
    list.onkeyup = event.repeat ? note : null;
  });
  return { show, pick };
}
