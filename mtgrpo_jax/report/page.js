// Fills the page's sections from its data.

const CHART_SECTIONS = {
  learning: "Success and rewards",
  sources: "Sources",
  judge: "The judge",
  update: "The update",
  behaviour: "What the episodes did",
  sft: "SFT",
};
const TIME_COLOURS = { Rollouts: "is-rollout", Updates: "is-update", Teacher: "is-teacher", "Weight sync": "is-sync", Evaluation: "is-held-out", SFT: "is-sft" };

const moment = (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
const tile = (title, value, note) => el("div.card.tile", el("span.quiet", title), el("strong", value), el("span.quiet", note));

// Under each end is when it was measured, and its interval.
function headlineTile({ title, share, before, value, labels, intervals, gain, note }) {
  const show = share ? percent : number;
  const values = before === undefined ? [value] : [before, value];
  const ends = values.map((each, n) =>
    el(
      n < values.length - 1 ? "div.end.before" : "div.end",
      el("strong", show(each)),
      labels[n] && el("span.quiet", labels[n]),
      intervals && el("span.quiet", intervals[n].map(percent).join(" to ")),
    ),
  );
  const [points, low, high] = (gain ?? []).map((each) => signed(Number((100 * each).toFixed(1))));
  return el(
    "div.card.tile",
    el("span.quiet", title),
    el("div.ends", ends[0], ends[1] && [el("span.arrow", "→"), ends[1]]),
    gain && el("span.gain", `${points} points (${low} to ${high})`),
    el("span.quiet", line(intervals && `95% interval${values.length > 1 ? "s" : ""}`, note)),
  );
}

function showSummary({ name, model, written, finished, counts, headlines, time, changes }) {
  document.title = `${name} · mtgrpo report`;
  const trained = counts.grpo + counts.sft > 0;
  const state = finished ? "finished" : `not finished${time.last ? `, last line ${moment(time.last)}` : ""}`;
  fill(byId("name"), name);
  fill(byId("about"), line(model, trained && state, `report written ${moment(written)}`));
  if (changes.length) {
    const when = changes.length > 3 ? `${changes.length} times` : changes.map(changeTime).join(" and ");
    byId("about").after(el("p.resumed", `Resumed ${when} with `, withAttributes(el("a", "other settings"), { "data-section": "settings" }), "."));
  }
  const seconds = sum(time.parts.map(([, part]) => part));
  fill(
    byId("headlines"),
    headlines.map(headlineTile),
    counts.grpo > 0 && tile("GRPO steps", whole(counts.grpo), counts.sft > 0 && `after ${counted(counts.sft, "SFT step")}`),
    !counts.grpo && counts.sft > 0 && tile("SFT steps", whole(counts.sft)),
    counts.episodes > 0 && tile("Episodes", whole(counts.episodes), counts.unscored ? `${whole(counts.unscored)} unscored` : "all scored"),
    seconds > 0 && tile("Time", duration(seconds), time.compiling > 0 && `${duration(time.compiling)} compiling`),
  );
}

// A metric with one step so far is a figure, not a chart.
function chartGrid(charts, draw, hasTrained) {
  const [drawn, single] = [true, false].map((many) => charts.filter((chart) => chartSteps(chart).length > 1 === many));
  const figures = single.flatMap((chart) =>
    chart.curves.map((curve) => {
      const label = (hasTrained || curve.label !== "held-out") && curve.label;
      return [[chart.title, label && el("span.quiet", ` ${label}`)], chartValue(chart, curve.values[0])];
    }),
  );
  return [
    drawn.length > 0 && el("div.charts", drawn.map(draw)),
    figures.length > 0 && el("div.card.figures", pairs(figures)),
  ];
}

function showCurves({ charts, changes }, draw, canPick, hasTrained, sources) {
  const isInTable = (chart) => chart.section === "sources" && chartSteps(chart).length === 1;
  const within = (section) => charts.filter((chart) => chart.section === section && !isInTable(chart));
  const curves = charts.flatMap((chart) => chart.curves);
  const hints = [
    !charts.length && "No steps yet.",
    canPick && curves.some((curve) => curve.phase === "grpo" && curve.steps.length > 1) && "Click a chart to see that step's episodes.",
    curves.some((curve) => curve.steps.length >= SMOOTHED_FROM) && "A bold line over a faint one is its moving average.",
    curves.some((curve) => curve.span > 1) && "A point of a long curve is the mean of several steps.",
    changes.length > 0 && "A dashed line marks a change of settings.",
  ];
  const others = within("other");
  byId("curves").append(
    ...present([
      el("p.quiet", present(hints).join(" ")),
      Object.entries(CHART_SECTIONS).map(([section, title]) => {
        const content = present([section === "sources" && sources, chartGrid(within(section), draw, hasTrained)]);
        return content.length > 0 && [el("h3", title), content];
      }),
      others.length > 0 && folded(counted(others.length, "other metric"), () => chartGrid(others, draw, hasTrained)),
    ]),
  );
}

function timeAccount({ parts, compiling, elapsed }) {
  const total = sum(parts.map(([, seconds]) => seconds));
  if (total <= 0) return el("p.quiet", "Nothing has been timed yet.");
  const row = (label, seconds, colour) =>
    el(
      "tr",
      withAttributes(el("th", label), { scope: "row" }),
      el("td.bar", withAmount(el(`i.${colour}`), Math.min(1, seconds / total))),
      el("td", duration(seconds)),
      el("td.quiet", percent(seconds / total)),
    );
  const rows = parts.filter(([, seconds]) => seconds > 0).map(([label, seconds]) => row(label, seconds, TIME_COLOURS[label] ?? "is-rest"));
  const note = `${duration(elapsed)} passed from the first step to the last, with checkpoints and any stops.`;
  return el(
    "div.card.account",
    el("table", el("tbody", rows), compiling > 0 && el("tfoot", row("Of these, compiling", compiling, "is-rest"))),
    elapsed > total + 1 && el("p.quiet", note),
  );
}

function showPage(data) {
  const hasTrained = data.counts.grpo + data.counts.sft > 0 || data.episodes.groups.some((group) => group.step > 0);
  showSummary(data);
  const { show, pick } = episodeBrowser(data.episodes, hasTrained, data.turnRewardNames, data.sampledSteps);
  const draw = (chart) => lineChart(chart, chart.axis === "step" && pick, data.changes);
  const holds = (filters) => data.episodes.groups.some((group) => Object.entries(filters).every(([name, value]) => group[name] === value));
  showCurves(data, draw, pick, hasTrained, data.sources.length > 0 && sourceTable(data.sources, hasTrained, holds));
  const timed = data.charts.filter((chart) => chart.section === "time" && chartSteps(chart).length > 1);
  byId("time").append(el("div.charts", timeAccount(data.time), timed.map(draw)));
  byId("unsolved").append(...present(unsolvedTasks(data.unsolved, data.replacesGroups, data.sampledSteps, hasTrained, holds)));
  if (data.changes.length) byId("settings").append(changeTable(data.changes));
  const settings = () => el("div.card.settings", pairs(data.settings));
  byId("settings").append(data.settings.length ? folded("config.json", settings) : el("p.quiet", "The run has not written its config.json yet."));
  const isCollected = !data.charts.length && pick; // collected episodes come with no metrics
  for (const section of present([isCollected && ["curves", "time"], !Object.keys(data.unsolved.phases).length && "unsolved"])) {
    for (const part of document.querySelectorAll(`#${section}, [data-section=${section}]`)) part.hidden = true;
  }
  addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
  addEventListener("pointercancel", hideTip); // a finger has begun to scroll
  followAddress(show);
}

showPage(JSON.parse(byId("data").textContent));
