// Elements, numbers and the tooltip. Data reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// el("p.quiet", "text", child) makes <p class="quiet">. Lists are flattened, and false, null and "" left out.
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of present(children)) element.append(child);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The page's policy forbids style attributes, so values reach the style sheet as variables.
function withAmount(element, amount) {
  element.style.setProperty("--amount", amount);
  return element;
}

// Its content is made when it is first opened.
function folded(summary, makeContent, open = false) {
  const details = el("details", el("summary", summary));
  const make = () => details.append(...present([makeContent()]));
  if (open) make();
  else details.addEventListener("toggle", make, { once: true });
  details.open = open;
  return details;
}

function pairs(rows) {
  return el("dl.pairs", rows.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

const DECIMAL = new Intl.NumberFormat("en", { maximumFractionDigits: 12 });

const distinct = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const whole = (value) => DECIMAL.format(Math.round(value));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (value) => `${Number((100 * value).toFixed(1))}%`;
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const line = (...parts) => present(parts).join(" · ");

function number(value, digits = 3) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size >= 10 ** digits && size < 1e12) return whole(value);
  const rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e12) ? rounded.toExponential() : DECIMAL.format(rounded || 0); // not -0
}

function duration(seconds) {
  if (seconds < 0.1) return "< 0.1 s";
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const rounded = Math.round(seconds);
  if (rounded < 3600) return `${Math.floor(rounded / 60)} min ${rounded % 60} s`;
  return `${Math.floor(rounded / 3600)} h ${Math.floor(rounded / 60) % 60} min`;
}

// Beside the point (x, y) of the window, and inside the window.
function showTip(x, y, ...content) {
  const tip = byId("tip");
  fill(tip, content);
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const room = document.documentElement;
  tip.style.left = `${Math.max(4, x + width + 20 > room.clientWidth ? x - width - 14 : x + 14)}px`;
  tip.style.top = `${Math.max(4, y + height + 20 > room.clientHeight ? y - height - 28 : y + 12)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

// The place in a list that this key moves to, or null if the key is not one for moving.
function moved(event, place, length, [back, forth]) {
  const places = { [back]: place - 1, [forth]: place + 1, PageUp: place - 10, PageDown: place + 10, Home: 0, End: length };
  if (!length || !(event.key in places) || event.altKey || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  return Math.max(0, Math.min(length - 1, places[event.key]));
}
