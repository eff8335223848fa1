// A line chart with axes, whose values are read with the pointer or the arrow keys.

const SMOOTHED_FROM = 80; // points
const DOTTED_UP_TO = 30; // or, for a held-out curve, until it is smoothed
const REACH = { mouse: 7, other: 14 }; // pixels around a held-out point within which the pointer means that point

function shape(tag, attributes, ...children) {
  const element = withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  element.append(...present(children));
  return element;
}

// Multiples of a round number that enclose the range.
function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, n) => (first + n) * gap);
}

function valueTicks(chart) {
  const values = chart.curves.flatMap((curve) => curve.values);
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (chart.share && low >= 0 && high > 0.4 && high <= 1) return [0, 0.25, 0.5, 0.75, 1];
  const flat = high - low <= 0.1 * Math.abs(high); // an axis that close would make noise look like a trend
  if (flat || (low > 0 && (chart.share || low < high / 2))) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  return ticks(low, low === high ? 1 : high, 5);
}

function smoothed(values) {
  const reach = Math.round(values.length / 50);
  return values.map((_, n) => mean(values.slice(Math.max(0, n - reach), n + reach + 1)));
}

function nearest(values, wanted) {
  return values.reduce((best, value, n) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? n : best), 0);
}

const chartSteps = (chart) => [...new Set(chart.curves.flatMap((curve) => curve.steps))].sort((a, b) => a - b);
const chartValue = (chart, value) => (chart.share ? percent(value) : number(value, 4));
const curveColour = (curve) => `is-${curve.label.toLowerCase().replace(/[^a-z]/g, "-")}`;
const isDotted = (curve) => curve.steps.length < (curve.phase === "eval" ? SMOOTHED_FROM : DOTTED_UP_TO + 1);
const swatch = (curve) => el(`i.swatch.${curveColour(curve)}`);

// `onPick(step, phase, source)`, if given, is called on a click or Enter. `changes` of the settings are marked.
function lineChart(chart, onPick, changes) {
  const labelled = chart.curves.length > 1 || !["training", "SFT"].includes(chart.curves[0].label) || chart.section === "other";
  const keys = chart.curves.map((curve) => el("span", swatch(curve), curve.label));
  const title = withAttributes(el("b", chart.title), { title: chart.curves.map((curve) => curve.metric).join(", ") });
  const label = `${chart.title} by ${chart.axis}. The arrow keys read its values.`;
  const plot = shape("svg", { tabindex: 0, role: "img", "aria-label": label, class: onPick ? "pickable" : "" });
  const figure = el("figure.card.chart", el("figcaption", title, labelled && el("span.keys", keys)), plot);
  const steps = chartSteps(chart);
  const marked = changes.filter(({ axis, step }) => axis === chart.axis && step <= steps.at(-1));
  let scales, cursor, onHeldOut, place = steps.length - 1;
  const hasPoint = (phase) => chart.curves.some((curve) => curve.phase === phase && curve.steps.includes(steps[place]));
  const hasBothKinds = () => onPick && hasPoint("grpo") && hasPoint("eval");

  function read(next, pointerY, heldOut = false) {
    if (!scales) return;
    [place, onHeldOut] = [next, heldOut];
    const step = steps[place];
    const points = chart.curves.map((curve) => {
      const at = nearest(curve.steps, step);
      return { curve, step: curve.steps[at], value: curve.values[at] };
    });
    const x = scales.x(step);
    fill(
      cursor,
      shape("line", { x1: x, x2: x, y1: scales.top, y2: scales.bottom }),
      points.map((point) => shape("circle", { class: curveColour(point.curve), cx: scales.x(point.step), cy: scales.y(point.value), r: 4 })),
    );
    const rows = points.map(({ curve, step: own, value }) => [
      [swatch(curve), curve.label, own !== step && ` at ${whole(own)}`, curve.span > 1 && `, mean of ${curve.span}`],
      chartValue(chart, value),
    ]);
    const box = plot.getBoundingClientRect();
    const near = marked.filter((change) => Math.abs(scales.x(change.step) - x) < 3);
    const changed = near.map((change) => el("p", `Changed ${changeTime(change)}: ${change.settings.map(([name]) => name).join(", ")}`));
    const [picked, other] = onHeldOut ? ["held-out", "training"] : ["training", "held-out"];
    const hint = pointerY === undefined && hasBothKinds() && el("p", `Enter shows the ${picked} episodes. Up or Down turns to the ${other} ones.`);
    showTip(box.left + x, pointerY ?? box.top, el("b", `${chart.axis} ${whole(step)}`), pairs(rows), changed, hint);
  }

  // A long run has several steps to a pixel, so a dot near the pointer goes before the step right under it.
  function point(event) {
    if (!scales) return;
    const box = plot.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const dots = chart.curves
      .filter((curve) => curve.phase === "eval" || isDotted(curve))
      .flatMap(({ phase, steps, values }) => steps.map((step, n) => ({ phase, step, distance: Math.hypot(scales.x(step) - x, scales.y(values[n]) - y) })));
    const dot = dots.reduce((best, next) => (next.distance <= best.distance ? next : best), { distance: REACH[event.pointerType] ?? REACH.other });
    read(dot.phase ? steps.indexOf(dot.step) : nearest(steps.map(scales.x), x), event.clientY, dot.phase === "eval");
  }

  function pick() {
    leave();
    onPick(steps[place], hasPoint("grpo") && !onHeldOut ? "grpo" : "eval", chart.source);
  }

  function leave() {
    cursor?.replaceChildren();
    hideTip();
  }

  new ResizeObserver(([{ contentRect: box }]) => {
    if (!box.width) return;
    scales = drawChart(plot, chart, steps, marked, box);
    plot.append((cursor = shape("g", { class: "cursor" })));
  }).observe(plot);
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("pointerleave", leave);
  // The page scrolls to the chart only after the event. Keys may come before that frame, so it keeps what they chose.
  plot.addEventListener("focus", () => requestAnimationFrame(() => plot.matches(":focus-visible") && read(place, undefined, onHeldOut)));
  plot.addEventListener("blur", leave);
  plot.addEventListener("click", () => onPick && pick());
  plot.addEventListener("keydown", (event) => {
    const next = moved(event, place, steps.length, ["ArrowLeft", "ArrowRight"]);
    if (next !== null) read(next);
    else if (event.key === "Enter" && onPick) pick();
    else if (["ArrowUp", "ArrowDown"].includes(event.key) && hasBothKinds()) {
      event.preventDefault();
      read(place, undefined, !onHeldOut);
    }
  });
  return figure;
}

function drawChart(plot, chart, steps, changes, { width, height }) {
  const levels = valueTicks(chart);
  const labels = levels.map((level) => (chart.share ? `${number(100 * level, 6)}%` : number(level, 6)));
  const [left, right] = [12 + 7 * Math.max(4, ...labels.map((label) => label.length)), width - 16];
  const [top, bottom] = [8, height - 34];
  const [first, last] = [steps[0] === 1 && steps.length > 10 ? 0 : steps[0], steps.at(-1)];
  const x = (step) => left + ((step - first) / (last - first)) * (right - left);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - top);
  const path = (curve, values, kind) =>
    shape("polyline", { class: kind, points: values.map((value, n) => `${x(curve.steps[n]).toFixed(1)},${y(value).toFixed(1)}`).join(" ") });
  const marks = ticks(first, last, (right - left) / 60, 1).filter((step) => step >= first && step <= last);
  fill(
    plot,
    levels.map((level, n) => [
      shape("line", { class: level ? "grid" : "grid zero", x1: left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, labels[n]),
    ]),
    marks.map((step) => shape("text", { x: x(step), y: bottom + 16, "text-anchor": "middle" }, whole(step))),
    shape("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, chart.axis),
    changes.filter(({ step }) => step >= first).map(({ step }) => shape("line", { class: "change", x1: x(step), x2: x(step), y1: top, y2: bottom })),
    chart.curves.map((curve) => {
      const { values } = curve;
      const dots = isDotted(curve) ? values : [];
      return shape(
        "g",
        { class: `curve ${curveColour(curve)}` },
        values.length < SMOOTHED_FROM ? path(curve, values, "") : [path(curve, values, "raw"), path(curve, smoothed(values), "")],
        dots.map((value, n) => shape("circle", { cx: x(curve.steps[n]), cy: y(value), r: 2.5 })),
      );
    }),
  );
  return { x, y, top, bottom };
}
