// The episodes of one group, side by side under the prompt that they share.

const MARKS = { success: "✓", failure: "✕", scored: "•", unscored: "–" };
const CARDS_AT_ONCE = 32;
const FIELDS_UNFOLDED = 6;

// Format 1 has only the sum of a turn's rewards. `turnRewardNames` are those of the run.
async function unpacked(group, turnRewardNames) {
  const bytes = Uint8Array.from(atob(group.packed), (character) => character.charCodeAt(0));
  const episodes = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  return episodes.map((episode, n) => ({ ...episode, turnRewardNames, index: n, outcome: group.results[n][0], end: group.results[n][1] }));
}

function messageBlock(message, heading = line(message.role, message.name), facts = "") {
  const kind = ["assistant", "tool"].includes(message.role) ? message.role : "prompting";
  const empty = !(message.thinking || message.content || message.calls.length);
  return el(
    `div.message.${kind}`,
    el("div.role", el("b", heading), el("span", facts)),
    message.thinking && el("div.thinking", el("div.role", "thinking"), el("div.text", message.thinking)),
    message.content && el("div.text", message.content),
    message.calls.map(([name, args]) => el("div.text.call", el("b", name), " ", args)),
    empty && el("div.quiet", "(empty)"),
  );
}

// An episode's messages or runs in the order of its requests, cut wherever the next request belongs to another sequence.
// What is no turn goes with the next turn of its sequence, whose request it was part of.
function stretches(episode, itemsOf) {
  const placed = sequencesOf(episode).flatMap((sequence, branch) => {
    const items = itemsOf(sequence);
    let turn = items.findLast((item) => item.turn !== null)?.turn ?? 0;
    return items.toReversed().map((item) => ({ item, branch, turn: (turn = item.turn ?? turn) })).reverse();
  });
  const found = [];
  for (const { item, branch } of placed.sort((a, b) => a.turn - b.turn)) {
    if (found.at(-1)?.branch !== branch) found.push({ branch, isStart: !found.some((earlier) => earlier.branch === branch), items: [] });
    found.at(-1).items.push(item);
  }
  return found;
}

function stretchBlock(episode, { branch, isStart }, ...content) {
  if (!episode.branches.length) return content;
  const name = `${branch ? `Branch ${branch}` : "First sequence"}${isStart ? "" : ", continued"}`;
  return el(branch ? "div.sequence.branch" : "div.sequence", el("h5", name), content);
}

function turnReward(episode, turn) {
  const [reward, named] = [episode.turnRewards[turn], episode.namedTurnRewards[turn]];
  const parts = named?.filter(([, value]) => value !== 0).map(([name, value]) => `${name} ${number(value)}`);
  if (reward === undefined || (reward === 0 && !parts?.length)) return false;
  const origin = parts ? parts.join(", ") : episode.turnRewardNames.join(" + ");
  return `reward ${number(reward)}${origin && ` (${origin})`}`;
}

function conversation(episode, messages, trained) {
  const turns = turnsOf(episode);
  return messages.map((message) => {
    if (message.turn === null) return messageBlock(message, message.role === "tool" ? line("result", message.name) : undefined);
    const run = turns.find(({ turn }) => turn === message.turn);
    const facts = line(run && counted(run.count, "token"), turnReward(episode, message.turn), run && trained && `advantage\u00a0${signed(mean(run.advantages))}`);
    return messageBlock(message, `turn ${message.turn + 1}`, facts);
  });
}

function fieldList(fields) {
  return el("dl.fields", fields.map(([name, text]) => el("div", el("dt", name), el("dd.text", text))));
}

const extraBlock = (title, fields) => fields.length > 0 && folded(title, () => fieldList(fields), fields.length <= FIELDS_UNFOLDED);

function noteBlock([name, fields]) {
  const isCount = ([field]) => field.endsWith("_tokens");
  // A judge's use of tokens is noted on one episode of the group, and as 0 on the others.
  const counts = fields.filter((field) => isCount(field) && field[1] !== "0").map(([field, count]) => `${count} ${field.replaceAll("_", " ")}`);
  const said = fields.filter((field) => !isCount(field)).map(([field, text]) => [field === "reason" ? "" : field, text]);
  return el("div.note", el("div.role", el("b", name), el("span", line(counts))), fieldList(said));
}

// Only where it is more than the last reply again.
function answerBlock(episode) {
  const last = episode.messages.findLast((message) => message.turn !== null);
  const adds = episode.answer && (episode.branches.length > 0 || episode.answer !== last?.content);
  return adds && el("div.message.answer", el("div.role", el("b", "the model's answer")), el("div.text", episode.answer));
}

function expectedBlock([{ expected }]) {
  const title = expected.length > 1 ? "expected: any of these answers" : "expected answer";
  return expected.length > 0 && el("div.card.expected", el("div.role", el("b", title)), expected.map((text) => el("div.text", text)));
}

function rewardList(episode) {
  const byTurns = new Map();
  for (const [name, value] of episode.namedTurnRewards.flat()) byTurns.set(name, (byTurns.get(name) ?? 0) + value);
  const chips = [...episode.rewards, ...[...byTurns].map(([name, value]) => [`turns: ${name}`, value])];
  return el("p.rewards", chips.map(([name, value]) => el("span", `${name} ${number(value)}`)));
}

function episodeCard(episode, body, extra) {
  const [tokens, branches, ofTurns] = [sum(runsOf(episode).map((run) => run.count)), episode.branches.length, sum(episode.turnRewards)];
  const branched = branches > 0 && (branches > 1 ? `${branches} branches` : "1 branch");
  const isScored = episode.reward !== null;
  const card = el(
    "article.card.episode",
    el(
      "header",
      el(
        "h4",
        withAttributes(el("button.quiet", `#${episode.index + 1}`), { title: "Put this episode in the address" }),
        el(`span.outcome.${episode.outcome}`, `${MARKS[episode.outcome]} ${episode.outcome}`),
        isScored && el("span.reward", `reward ${number(episode.reward + ofTurns)}`),
      ),
      isScored && ofTurns !== 0 && el("p.quiet.total", `${number(episode.reward)} for the outcome, ${number(ofTurns)} for turns`),
      el("p.quiet", line(`end: ${episode.end}`, branched, counted(tokens, "token"), `policy v${episode.version}`)),
      rewardList(episode),
      episode.fault && el("p.notice", episode.fault),
    ),
    el("div.body", body, answerBlock(episode), episode.notes.map(noteBlock), extraBlock("extra of this episode", extra)),
  );
  card.dataset.number = episode.index + 1;
  return card;
}

// What the episodes have in common as one element, and a function that makes the rest of an episode.
function layout(episodes, view, trained) {
  const allEqual = (part) => new Set(episodes.map((episode) => JSON.stringify(part(episode)))).size === 1;
  if (view === "messages") {
    const shared = episodes[0].prompt.length > 0 && allEqual((episode) => episode.prompt);
    const prompt = (messages) => messages.map((message) => messageBlock(message));
    const opening = (episode, branch) => {
      const messages = sequencesOf(episode)[branch].prompt;
      if (!branch) return !shared && prompt(messages);
      return folded(`Its prompt: ${counted(messages.length, "message")}`, () => el("div.prompt", prompt(messages)), messages.length <= 2);
    };
    const body = (episode) => {
      if (!episode.messages.length) return opening(episode, 0);
      return stretches(episode, (sequence) => sequence.messages).map((stretch) =>
        stretchBlock(episode, stretch, stretch.isStart && opening(episode, stretch.branch), conversation(episode, stretch.items, trained)),
      );
    };
    return { top: shared && el("div.card.prompt", prompt(episodes[0].prompt)), body };
  }
  const [colours, [first]] = [colouring(view, episodes), episodes[0].runs];
  const shared = first && !first.logprobs && allEqual((episode) => episode.runs[0]);
  const prompt = (title, run) => folded(`${title}: ${counted(run.count, "token")}`, () => el("div.card.prompt", el("div.tokens.given", run.text)));
  const body = (episode) =>
    stretches(episode, (sequence) => sequence.runs).map((stretch) => {
      const { branch, isStart, items } = stretch;
      const apart = isStart && (branch ? !items[0].logprobs : shared);
      return stretchBlock(episode, stretch, apart && branch > 0 && prompt("Its prompt", items[0]), tokenBlock(items.slice(apart ? 1 : 0), colours));
    });
  return { top: [tokenLegend(colours), shared && prompt("The prompt", first)], body };
}

// What all episodes left alike in `extra` is shown once.
function groupView(episodes, shown, view, trained) {
  const { top, body } = layout(episodes, view, trained);
  const isShared = ([name, text]) => episodes.every((episode) => episode.extra.some((field) => field[0] === name && field[1] === text));
  const cards = shown.map((episode) => episodeCard(episode, body(episode), episode.extra.filter((field) => !isShared(field))));
  return [top, expectedBlock(episodes), extraBlock("extra", episodes[0].extra.filter(isShared)), el("div.side-by-side", cards)];
}
