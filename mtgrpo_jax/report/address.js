// The address holds the place, as in #episodes?group=grpo-3-0&episode=2&view=mask&outcome=failure.
// A place is an object of texts: `section`, and whatever of the episode browser is not at its default.

let showPlace = () => {};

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
  history.replaceState("visited", "", addressOf(place));
  updateSectionLinks();
}

async function arrive(scroll) {
  const place = placeInAddress();
  history.replaceState("visited", "");
  updateSectionLinks();
  await showPlace(place);
  if (!scroll) return;
  const episode = place.section === "episodes" && document.querySelector(".episode[aria-current]");
  [...document.querySelectorAll("main > [id]")].find((section) => section.id === place.section)?.scrollIntoView();
  if (episode && episode.getBoundingClientRect().top > innerHeight / 2) episode.scrollIntoView();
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
