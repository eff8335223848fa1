// The tables of sources, of unsolved tasks and of changed settings.

const UNSOLVED_AT_ONCE = 10;

function table(kind, headings, rows) {
  const head = el("tr", headings.filter(Boolean).map((heading) => withAttributes(el("th", heading), { scope: "col" })));
  const body = rows.map((cells) => el("tr", cells.filter((_, n) => headings[n]).map((cell) => el("td", cell))));
  return el(`div.card.table.${kind}`, el("table", el("thead", head), el("tbody", body)));
}

// `holds(place)` says whether the page has episodes for these filters.
const episodesLink = (filters, text, holds) => (holds(filters) ? linkTo({ section: "episodes", ...filters }, text) : text);

function sourceTable(sources, hasTrained, holds) {
  const change = (ends, show) => {
    if (!ends) return "";
    const values = [ends.before, ends.value].filter((value) => value !== undefined).map((value) => show(value));
    return withAttributes(el("span", values.join(" → ")), { title: ends.labels.join(" → ") });
  };
  const rows = sources.map(({ phase, source, episodes, success_rate, reward }) => [
    episodesLink({ phase, source }, source, holds),
    PHASE_NAMES[phase],
    whole(episodes),
    change(success_rate, percent),
    change(reward, number),
  ]);
  const note = "Training compares the first and the last tenth of a source's steps, and held-out its first and last evaluation.";
  return [hasTrained && el("p.quiet", note), table("sources", ["Source", hasTrained && "Set", "Episodes", "Success", "Reward"], rows)];
}

function unsolvedList(phase, { tried, unsolved, listed }, hasTrained, holds) {
  const tasks = counted(tried, hasTrained ? `${PHASE_NAMES[phase]} task` : "task");
  if (!unsolved) return el("h3", `None of ${tasks}`);
  const headings = ["Task", listed.some((task) => task.source) && "Source", "Question", "Episodes", hasTrained && "Last step"];
  const cells = ({ task, source, question, episodes, step }) => [
    episodesLink({ phase, source, task }, task, holds),
    source,
    el("span.question", question),
    whole(episodes),
    whole(step),
  ];
  const first = table("unsolved", headings, listed.slice(0, UNSOLVED_AT_ONCE).map(cells));
  const label = listed.length < unsolved ? `List the ${whole(listed.length)} that were tried most` : `List all ${whole(unsolved)}`;
  const more = listed.length > UNSOLVED_AT_ONCE && el("button", label);
  if (more) {
    more.addEventListener("click", () => {
      const all = withAttributes(table("unsolved", headings, listed.map(cells)), { tabindex: 0 });
      first.replaceWith(all);
      more.remove();
      all.focus({ preventScroll: true });
    });
  }
  return [el("h3", `${whole(unsolved)} of ${tasks}`), first, more];
}

function unsolvedTasks({ phases, since, limit }, replacesGroups, sampledSteps, hasTrained, holds) {
  const scope =
    since === null
      ? el("p.quiet", "Tasks that were scored and never succeeded, over all the run's stored episodes. Those tried most come first.")
      : el("p.notice", `Only the newest ${number(limit / 1e9)} GB of episodes were read, back to step ${whole(since)}. The rest may have solved some of these.`);
  const replaced = "Groups that were replaced for their equal rewards are not stored, and so are not counted here.";
  const sampled = sampledSteps.steps > 0 && `${sampledNotice(sampledSteps)} Episodes that are not stored may have solved some of these tasks.`;
  const notices = present([replacesGroups && replaced, sampled]).map((text) => el("p.notice", text));
  return [scope, notices, Object.entries(phases).map(([phase, tasks]) => unsolvedList(phase, tasks, hasTrained, holds))];
}

const changeTime = ({ axis, step }) => (step ? `after ${axis} ${whole(step)}` : "after SFT");

function changeTable(changes) {
  const rows = changes.flatMap((change) => change.settings.map(([name, was, now]) => [changeTime(change), el("code", name), el("code", was), el("code", now)]));
  return table("changes", ["Changed", "Setting", "From", "To"], rows);
}
