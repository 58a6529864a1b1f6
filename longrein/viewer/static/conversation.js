// Messages, with their reasoning and tool calls, and why a branch arose.

import { link } from "./address.js";
import { h } from "./dom.js";
import { counted, duration, number, whole } from "./format.js";
import { folded, hasMatch, marked, passage, tag } from "./widgets.js";

/** The branch that holds a turn, or else the last of the longest that are no side calls. */
export function branchOf(episode, turn) {
  const branchWithTurn = episode.branches.findIndex(({ turns }) => turns.includes(turn));
  if (branchWithTurn >= 0) return branchWithTurn;
  const branchWithEcho = episode.branches.findLastIndex(({ messages }) => messages.some((i) => episode.messages[i].turn === turn));
  if (turn != null && branchWithEcho >= 0) return branchWithEcho;
  const sizes = episode.branches.map(({ turns, messages }) => (episode.turns[turns.at(-1)].side ? 0 : messages.length));
  return sizes.lastIndexOf(Math.max(...sizes));
}

export const messagesOf = (episode, branch) => episode.branches[branch]?.messages.map((i) => episode.messages[i]) ?? [];

/** Arguments by name, with their strings unescaped. Numbers, and whatever is no object, stay as spelled. */
function callArguments(text, search) {
  let parsed;
  try {
    parsed = JSON.parse(text, (_, value, context) => (typeof value === "number" ? JSON.rawJSON(context.source) : value));
  } catch {
    return passage(text, search);
  }
  if (!text.trimStart().startsWith("{")) return passage(text, search);
  const entry = ([name, value]) => [
    h("dt", null, marked(name, search)),
    h("dd", null, passage(typeof value === "string" ? value : JSON.stringify(value, null, 2), search)),
  ];
  return h("dl", null, Object.entries(parsed).map(entry));
}

function messagePart(part, search) {
  if (part.type === "tool_call") {
    return h("div.call", null, h("b", null, marked(part.name, search)), callArguments(part.arguments, search));
  }
  return h(part.type === "reasoning" ? "div.reasoning" : "div", null, passage(part.text, search));
}

function aboutTurn(episode, turn, run) {
  const reward = episode.turn_rewards[turn.number];
  const tokens = link("episode", { run, id: episode.id, tab: "tokens", turn: turn.number });
  return [
    h("span", null, `turn ${turn.number}`),
    episode.several_policies && tag(turn.policy, "accent"),
    !turn.hosted && h("a.quiet", { href: tokens }, counted(turn.completion_tokens, "token")),
    h("span", null, duration(turn.seconds)),
    turn.versions.length > 0 && h("span", null, `version ${turn.versions.join(", ")}`),
    turn.finish_reason === "length" && tag("cut at its limit", "warn"),
    reward != null && tag(`reward ${number(reward)}`, "accent"),
    turn.untrained && !episode.evaluation && tag(`not trained: ${turn.untrained}`),
  ];
}

/** A message is one that the harness sent, `{turn}` for a reply, or `{tools}`. */
function message(episode, entry, { run, search, turn: sought }) {
  if (entry.tools) {
    const tools = JSON.parse(entry.tools);
    const text = JSON.stringify(tools, null, 2);
    const list = folded("tools", counted(tools.length, "tool"), () => passage(text, search), hasMatch(text, search));
    return h("article.message.tools", null, list);
  }
  const turn = episode.turns[entry.turn];
  const { role, name, parts = [] } = turn?.reply ?? entry;
  const about = turn ? aboutTurn(episode, turn, run) : role === "assistant" && h("span", null, "sent by the harness");
  const marks = { "data-stop": true, "data-sought": turn != null && `${turn.number}` === sought };
  return h(
    `article.message.${turn ? "sampled" : role}`,
    { tabindex: -1, ...marks },
    h("div.about", null, h("b", null, role), name && h("span", null, name), about),
    parts.length ? parts.map((part) => messagePart(part, search)) : h("p.note", null, "No text."),
  );
}

export function fork({ turn, from_turn, shared_tokens, cause, was, now }) {
  const text = (label, words) => [h("dt", null, label), h("dd", null, h("code", null, JSON.stringify(words)))];
  return h(
    "div.fork",
    null,
    h("p", null, `Turn ${turn} leaves turn ${from_turn} after ${whole(shared_tokens)} tokens: `, h("b", null, cause), "."),
    h("dl", null, text("was", was), text("now", now)),
  );
}

/** Each fork stands before the reply of the turn that made it. */
export function conversation(episode, messages, params) {
  const forks = new Map(episode.forks.map((cause) => [cause.turn, cause]));
  const shown = messages.map((entry) => [forks.has(entry.turn) && fork(forks.get(entry.turn)), message(episode, entry, params)]);
  return h("div.conversation", null, shown);
}
