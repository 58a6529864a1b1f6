// A branch's tokens, coloured. Blocks are plain text until they come into sight, which keeps a long branch quick.

import { remember } from "./address.js";
import { fetchJson } from "./api.js";
import { h, put } from "./dom.js";
import { counted, number, whole } from "./format.js";
import { colour, empty, select, swatch } from "./widgets.js";

const BLOCK = { least: 200, most: 2000 };
const DEEPEST = -6;
const MODES = [["trained", "Colour by trained"], ["logprob", "Colour by logprob"], ["version", "Colour by version"]];

/** Where blocks start: after the end of a line, if there is one in reach. */
function blockStarts(texts) {
  const starts = [0];
  for (let at = 1; at < texts.length; at++) {
    const length = at - starts.at(-1);
    if (length >= BLOCK.most || (length >= BLOCK.least && texts[at - 1].endsWith("\n"))) starts.push(at);
  }
  return starts;
}

const whyUntrained = (reply, at) => reply.untrained ?? (at < reply.start + reply.free ? null : "bound by a schema");

function legend(mode, { ids, replies }, versions) {
  const entry = (fill, text) => h("span", null, swatch(fill), text);
  const total = (some) => some.reduce((sum, reply) => sum + reply.logprobs.length, 0);
  const trained = replies.reduce((sum, reply) => sum + (reply.untrained ? 0 : reply.free), 0);
  if (mode === "version") return versions.map((version, index) => entry(colour(index), `version ${version}`));
  if (mode === "logprob") return h("span", null, "0", h("i.ramp"), `${DEEPEST} or less`);
  return [
    entry("var(--good)", `${whole(trained)} trained`),
    entry("var(--warn)", `${whole(total(replies) - trained)} sampled, not trained`),
    entry("var(--line)", `${whole(ids.length - total(replies))} context`),
  ];
}

function describe({ ids, texts }, at, reply) {
  const facts = [`position ${whole(at)}`, `id ${ids[at]}`];
  if (reply) {
    const offset = at - reply.start;
    const logprob = reply.logprobs[offset];
    const version = reply.versions[offset];
    const reward = reply.rewards?.[offset];
    facts.push(`turn ${reply.turn}`, `logprob ${number(logprob)} (${number(100 * Math.exp(logprob))}%)`, `version ${version}`);
    if (reward != null) facts.push(`reward ${number(reward)}`);
    facts.push(whyUntrained(reply, at) ? `not trained: ${whyUntrained(reply, at)}` : "trained");
  } else facts.push("context");
  return [h("code", null, JSON.stringify(texts[at])), facts.map((fact) => h("span", null, fact))];
}

export async function tokens(episode, branch, branchPicker, params, signal) {
  if (!episode.branches[branch].tokens) return [branchPicker, empty("No tokens", "A hosted model gives only text.")];
  const data = await fetchJson("tokens", { run: params.run, id: episode.id, branch }, signal);
  const { texts, replies } = data;
  const versions = [...new Set(replies.flatMap((reply) => reply.versions))];
  const replyAt = new Array(texts.length);
  for (const reply of replies) replyAt.fill(reply, reply.start, reply.start + reply.logprobs.length);

  function token(at) {
    const reply = replyAt[at];
    let kind = "context";
    if (reply) kind = whyUntrained(reply, at) ? "sampled" : "sampled.trained";
    return h(
      `span.${kind}${/^\n+$/.test(texts[at]) ? ".newline" : ""}`,
      {
        "data-at": at,
        "--depth": reply && Math.min(reply.logprobs[at - reply.start] / DEEPEST, 1),
        "--colour": reply && colour(versions.indexOf(reply.versions[at - reply.start])),
      },
      texts[at],
    );
  }

  const starts = blockStarts(texts);
  const blocks = starts.map((start, index) => h("div", { "data-block": index }, texts.slice(start, starts[index + 1]).join("")));
  function expand(index) {
    const start = starts[index];
    const end = starts[index + 1] ?? texts.length;
    if (!blocks[index].children.length) put(blocks[index], Array.from({ length: end - start }, (_, i) => token(start + i)));
    return blocks[index];
  }
  function element(at) {
    const index = starts.findLastIndex((start) => start <= at);
    return expand(index).children[at - starts[index]];
  }
  function onSight(entries) {
    for (const entry of entries) {
      if (entry.isIntersecting) expand(Number(entry.target.dataset.block));
    }
  }
  const observer = new IntersectionObserver(onSight, { rootMargin: "600px" });
  blocks.forEach((block) => observer.observe(block));

  const readout = h("div.readout", { role: "status" });
  const places = replies.map(({ turn, start }) => [start, `Turn ${turn}`]);
  const turnPicker = select("Turn", "turn", "", [["", "Go to a turn"], ...places], (start) => {
    if (start === "") return;
    choose(Number(start)).scrollIntoView({ block: "center" });
    rememberChosen();
  });
  let chosen = null;
  let outlined = null;

  /** Gives the facts of a token: the one under the pointer, or else the chosen one. */
  function pointAt(at) {
    outlined?.classList.remove("chosen");
    outlined = at == null ? null : element(at);
    outlined?.classList.add("chosen");
    put(readout, at == null ? "Point at a token, or move with the arrow keys." : describe(data, at, replyAt[at]));
  }
  function choose(at) {
    chosen = Math.min(Math.max(at, 0), texts.length - 1);
    turnPicker.value = replyAt[chosen]?.start ?? "";
    pointAt(chosen);
    return element(chosen);
  }
  function rememberChosen() {
    if (chosen != null) remember({ branch, turn: replyAt[chosen]?.turn, token: chosen });
  }
  function onkeydown(event) {
    const to = {
      ArrowLeft: chosen - 1,
      ArrowRight: (chosen ?? -1) + 1,
      ArrowUp: replies.findLast(({ start }) => start < chosen)?.start ?? 0,
      ArrowDown: replies.find(({ start }) => start > chosen)?.start ?? texts.length,
    }[event.key];
    if (to == null) return;
    event.preventDefault();
    choose(to).scrollIntoView({ block: "nearest" });
  }
  function onclick({ target }) {
    if (!target.dataset.at) return;
    choose(Number(target.dataset.at));
    rememberChosen();
  }
  const listeners = {
    onclick,
    onkeydown,
    onkeyup: rememberChosen, // A key that is held would change the address more often than browsers allow.
    onpointermove: ({ target }) => {
      if (target.dataset.at) pointAt(Number(target.dataset.at));
    },
    onpointerleave: () => pointAt(chosen),
  };
  const about = { name: "tokens", tabindex: 0, "data-stop": true, "aria-label": counted(texts.length, "token") };
  const text = h("div.card.tokens", { ...about, ...listeners }, blocks);

  const key = h("div.legend");
  function paint(mode) {
    text.dataset.colour = mode;
    put(key, legend(mode, data, versions));
  }
  const mode = MODES.some(([name]) => name === params.colour) ? params.colour : "trained";
  const modes = select("Colour", "colour", mode, MODES, (to) => {
    remember({ colour: to });
    paint(to);
  });
  paint(mode);
  const soughtTurn = replies.find(({ turn }) => `${turn}` === params.turn);
  const sought = /^\d+$/.test(params.token) ? Number(params.token) : soughtTurn?.start;
  if (sought == null) pointAt(null);
  else choose(sought).dataset.sought = "";
  const controls = h("div.controls", null, branchPicker, modes, replies.length > 1 && turnPicker, key);
  return [h("div.pinned", null, controls, readout), text];
}
