// Small parts that several views use.

import { currentAddress, remember } from "./address.js";
import { h, put } from "./dom.js";
import { NONE, counted, number } from "./format.js";

const SHOWN = { characters: 2000, lines: 24 };

export const COLOURS = 8;
export const colour = (index) => `var(--series-${index % COLOURS})`;
export const tag = (text, kind = "plain") => h(`span.tag.${kind}`, null, text);
export const swatch = (fill) => h("i.swatch", { "--colour": fill });
export const empty = (title, ...more) => h("div.empty", null, h("h2", null, title), h("p", null, more));

/** Stands in for what could not be shown. With `data-retry`, the view is drawn again once the server answers. */
export function failure(error) {
  return h("div.failure", { role: "alert", "data-retry": error.isTransient }, empty("This cannot be shown", error.message));
}

export function select(label, name, value, options, choose) {
  const items = options.map(([option, text]) => h("option", { value: option, selected: `${option}` === `${value}` }, text));
  return h("select", { name, "aria-label": label, onchange: (event) => choose(event.target.value) }, items);
}

export function table(headings, rows) {
  const cells = headings.map((heading) => (heading instanceof Node ? heading : h("th", null, heading)));
  return h("div.card.scrolls", null, h("table", null, h("thead", null, h("tr", null, cells)), h("tbody", null, rows)));
}

export const figure = (text) => h("td.figure", null, text);

/** An episode's reward, tinted from 0 to 1, or else why it has none. */
export function outcome({ status, reward }) {
  if (status !== "finished") return tag(status, { failed: "bad", open: "live" }[status]);
  if (reward == null) return tag(NONE);
  return h("span.tag.reward", { "--share": `${100 * Math.min(Math.max(reward, 0), 1)}%` }, number(reward));
}

/** Matches what `trajectories/search.py` does: the words in any case, with any space between them. */
function searchPattern(search) {
  const escaped = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const words = (text) => text.trim().split(/\s+/).map(escaped).join("\\s+");
  const spellings = [search, search.normalize("NFC"), search.normalize("NFD")];
  return new RegExp(`(${spellings.map(words).join("|")})`, "iu");
}

export const hasMatch = (text, search) => Boolean(search?.trim()) && searchPattern(search).test(text);

export function marked(text, search) {
  if (!hasMatch(text, search)) return text;
  return text.split(searchPattern(search)).map((piece, index) => (index % 2 ? h("mark", null, piece) : piece));
}

/** Text of any length. A long one shows its two ends until it is asked for more, unless it holds what is searched. */
export function passage(text, search) {
  const block = h("div.passage");
  const showAll = () => put(block, marked(text, search));
  const characters = SHOWN.characters / 2;
  const lines = SHOWN.lines / 2;
  const head = text.slice(0, characters).split("\n").slice(0, lines).join("\n");
  const tail = text.slice(-characters).split("\n").slice(-lines).join("\n");
  const hidden = text.length - head.length - tail.length;
  if (hidden < 400 || hasMatch(text, search)) showAll();
  else put(block, head, h("button.more", { onclick: showAll }, `Show ${counted(hidden, "more character")}`), tail);
  return block;
}

/** A program's output, without its terminal colours. */
export const output = (text, search) => passage(text.replace(/\x1b\[[\d;]*m/g, ""), search);

/** A section whose content is built when it is first opened. The address keeps its state under `name`. */
export function folded(name, summary, build, openAtFirst = false) {
  const state = currentAddress().params[name];
  let isOpen = state ? state === "open" : openAtFirst;
  const details = h("details", { open: isOpen }, h("summary", { name }, summary), isOpen && build());
  details.addEventListener("toggle", () => {
    if (details.open === isOpen) return; // One that starts open gets this event too.
    isOpen = details.open;
    remember({ [name]: isOpen ? "open" : "closed" });
    if (details.children.length === 1) details.append(build());
  });
  return details;
}
