// An episode's tokens, coloured by advantage, log-prob or mask.

const LOWEST_LOGPROB = -5; // has the full colour, as do lower ones

const sequencesOf = (episode) => [episode, ...episode.branches];
const runsOf = (episode) => sequencesOf(episode).flatMap((sequence) => sequence.runs);
const turnsOf = (episode) => runsOf(episode).filter((run) => run.logprobs);
const colouredToken = (text, [kind, amount]) => withAmount(el(`span.token.${kind}`, text), Math.min(1, amount).toFixed(3));

// `shade(token)` gives a class and a strength from 0 to 1. Advantages are scaled to the group's largest.
function colouring(view, episodes) {
  if (view === "mask") return { shade: () => ["sampled", 0.6], legend: [colouredToken("sampled by the model", ["sampled", 0.6])] };
  if (view === "logprob") {
    // The root keeps a token of even odds visible.
    const shade = (token) => ["unlikely", Math.sqrt(Math.abs((token.logprob ?? LOWEST_LOGPROB) / LOWEST_LOGPROB))];
    const marks = [0, -0.1, -0.5, -1, -2, LOWEST_LOGPROB].map((logprob) => colouredToken(number(logprob), shade({ logprob })));
    return { shade, legend: ["likely", el("span.scale", marks), "unlikely"] };
  }
  const advantages = episodes.flatMap(turnsOf).flatMap((turn) => turn.advantages);
  const largest = advantages.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const shade = ({ advantage }) => [advantage < 0 ? "negative" : "positive", largest && Math.abs(advantage) / largest];
  if (!largest) return { shade, legend: ["Every advantage is 0: the group was not trained on, or its rewards were equal."] };
  const marks = [-1, -0.5, 0, 0.5, 1].map((part) => colouredToken(signed(part * largest), shade({ advantage: part * largest })));
  return { shade, legend: ["pushed down", el("span.scale", marks), "pushed up"] };
}

function tokenLegend({ legend }) {
  return el("p.legend", legend, el("span.given", "grey text: prompt, template and tool results, outside the loss"));
}

// Ids that share a character are one token here, with the sum of their log-probs and the mean of their advantages.
function joinedTokens(turn) {
  const tokens = [];
  let start = 0;
  turn.pieces.forEach((text, n) => {
    if (!text) return;
    const [logprobs, advantages] = [turn.logprobs, turn.advantages].map((values) => values.slice(start, n + 1));
    const finite = (values, combine) => (values.includes(null) ? null : combine(values));
    tokens.push({ text, ids: logprobs.length, logprob: finite(logprobs, sum), advantage: finite(advantages, mean) });
    start = n + 1;
  });
  return tokens;
}

function tokenFacts({ text, ids, logprob, advantage }) {
  const chance = `${number(100 * Math.exp(logprob))}%`;
  const rows = [
    ["log-prob", number(logprob, 4)],
    logprob !== null && ["probability", logprob < 0 && chance === "100%" ? "> 99.9%" : chance],
    ["advantage", signed(advantage)],
    ids > 1 && ["ids in this text", ids],
  ];
  return [el("code", JSON.stringify(text)), pairs(rows.filter(Boolean))];
}

function tokenBlock(runs, { shade }) {
  const [spans, facts] = [[], []];
  const parts = runs.map((run) => {
    if (!run.logprobs) return el("span.given", run.text);
    return joinedTokens(run).map((token) => {
      facts.push(token);
      spans.push(colouredToken(token.text.replaceAll("\n", "↵\n"), shade(token)));
      return spans.at(-1);
    });
  });
  const label = "Tokens. The left and right arrow keys read the sampled ones.";
  const block = withAttributes(el("div.tokens", parts), { tabindex: 0, role: "group", "aria-label": label });
  let place = -1;

  function leave() {
    spans[place]?.classList.remove("current");
    hideTip();
  }

  function read(next) {
    leave();
    if (next < 0) return;
    place = next;
    spans[place].classList.add("current");
    const box = spans[place].getBoundingClientRect();
    showTip(box.left, box.bottom, tokenFacts(facts[place]));
  }

  block.addEventListener("pointermove", (event) => read(spans.indexOf(event.target)));
  // A finger leaves as soon as it lifts, and the click comes after that.
  block.addEventListener("click", (event) => read(spans.indexOf(event.target)));
  block.addEventListener("pointerleave", leave);
  block.addEventListener("blur", leave);
  block.addEventListener("keydown", (event) => {
    const next = moved(event, place, spans.length, ["ArrowLeft", "ArrowRight"]);
    if (next === null) return;
    spans[next].scrollIntoView({ block: "nearest" });
    read(next);
  });
  return block;
}
