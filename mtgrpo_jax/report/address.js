// The address holds the place, as in #episodes?group=grpo-3-0&episode=2&view=mask&outcome=failure.
// A place is an object of texts: `section`, and whatever of the episode browser is not at its default.

let showPlace = () => {};
// Each entry of the history has a number as its state. This holds what last had the keyboard's focus there.
const focusedAt = new Map();

function placeInAddress() {
  const [section, ...query] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query.join("?"))), section };
}

function addressOf({ section, ...rest }) {
  const query = String(new URLSearchParams(Object.entries(rest).filter(([, value]) => value !== "")));
  return `#${section}${query && "?"}${query}`;
}

// The links to the sections carry the rest of the place with them.
function updateSectionLinks() {
  for (const link of document.querySelectorAll("[data-section]")) link.href = addressOf({ ...placeInAddress(), section: link.dataset.section });
}

// For small moves, which Back passes over.
function remember(place) {
  history.replaceState(history.state, "", addressOf(place));
  updateSectionLinks();
}

// The keyboard's focus comes along, or keys would act on what is now out of sight.
async function arrive(scroll) {
  const place = placeInAddress();
  const focused = focusedAt.get(history.state);
  history.replaceState(history.state ?? 1 + Math.random(), "");
  updateSectionLinks();
  await showPlace(place);
  const section = [...document.querySelectorAll("main > [id]")].find((each) => each.id === place.section);
  if (!scroll && focused?.isConnected) focused.focus({ preventScroll: true });
  else focusOn(section);
  if (!scroll) return;
  const episode = place.section === "episodes" && document.querySelector(".episode[aria-current]");
  section?.scrollIntoView();
  if (episode && episode.getBoundingClientRect().top > innerHeight / 2) episode.scrollIntoView();
}

function focusOn(section) {
  if (!section) return document.activeElement?.blur();
  const target = section.querySelector("[role=listbox]") ?? withAttributes(section, { tabindex: -1 });
  target.focus({ preventScroll: true });
}

// A click may move the page, and the second click of a double click would then land on something else.
function ignoreStrayClicks() {
  let first;
  const sift = (event) => {
    if (event.detail <= 1) first = event.target;
    else if (event.target !== first) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, sift, { capture: true });
}

// For jumps, which Back undoes.
function go(place) {
  history.pushState(null, "", addressOf(place));
  return arrive(true);
}

function linkTo(place, ...content) {
  return withAttributes(el("a", content), { href: addressOf(place) });
}

// `show(place)` may be async.
function followAddress(show) {
  showPlace = show;
  addEventListener("focusin", (event) => focusedAt.set(history.state, event.target));
  ignoreStrayClicks();
  // The browser itself scrolls back to where a visited entry was left.
  addEventListener("popstate", (event) => arrive(!event.state));
  addEventListener("click", (event) => {
    if (event.target.closest("a")?.href !== location.href || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    arrive(true);
  });
  // On a reload it would scroll by pixels, which after the episodes and folds have changed is another place.
  history.scrollRestoration = "auto";
  addEventListener("pagehide", () => (history.scrollRestoration = location.hash ? "manual" : "auto"));
  arrive(true);
}
