// One episode: its facts, and a tab for each way to look at it.

import { changing, go, link } from "./address.js";
import { fetchJson } from "./api.js";
import { Clock } from "./clock.js";
import { branchOf, conversation, fork, messagesOf } from "./conversation.js";
import { h } from "./dom.js";
import { NONE, counted, duration, moment, number, whole } from "./format.js";
import { lanes, packed } from "./lanes.js";
import { logs } from "./logs.js";
import { tokens } from "./tokens.js";
import { empty, outcome, passage, select, tag } from "./widgets.js";

/** What to forget when another branch is chosen. */
const NO_PLACE = { turn: null, token: null };

/** The first and last version of each policy. Each policy counts its own, and a hosted model has none. */
function versionsOf(episode) {
  const byPolicy = Map.groupBy(episode.turns.filter((turn) => turn.versions.length), (turn) => turn.policy);
  const ranges = [...byPolicy].map(([policy, turns]) => {
    const versions = turns.flatMap((turn) => turn.versions);
    const range = [...new Set([Math.min(...versions), Math.max(...versions)])].join(" to ");
    return episode.several_policies ? `${policy} ${range}` : range;
  });
  return ranges.join(", ") || NONE;
}

function sampledTokens(turns) {
  const hosted = turns.filter((turn) => turn.hosted).length;
  if (hosted && hosted === turns.length) return NONE;
  const total = whole(turns.reduce((sum, turn) => sum + turn.completion_tokens, 0));
  return hosted ? `${total}, without ${counted(hosted, "hosted turn")}` : total;
}

function facts(episode, run) {
  const { task, group, turns } = episode;
  const sideCalls = turns.filter((turn) => turn.side).length;
  const { turns: _, ...metrics } = episode.metrics;
  const entries = [
    task && ["Task", h("a", { href: link("task", { run, task }) }, task)],
    group && ["Group", h("a", { href: link(task ? "task" : "episodes", { run, task, group }) }, "Its rollouts")],
    ["Turns", whole(turns.length) + (sideCalls ? `, with ${counted(sideCalls, "side call")}` : "")],
    ["Sampled tokens", sampledTokens(turns)],
    ["Versions", versionsOf(episode)],
    ["Time", duration(episode.ended && episode.ended - episode.opened)],
    ["Opened", moment(episode.opened)],
    ...Object.entries(episode.policy_rewards).map(([name, value]) => [`Reward of ${name}`, number(value)]),
    ...Object.entries(metrics).map(([name, value]) => [name, number(value)]),
  ];
  const entry = ([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value));
  return h("dl.card.facts", null, entries.filter(Boolean).map(entry));
}

function branchName(episode, index) {
  const { turns, tokens: count } = episode.branches[index];
  const last = episode.turns[turns.at(-1)];
  const listed = `${turns.length > 1 ? "turns" : "turn"} ${turns.join(", ")}`;
  const which = turns.length > 4 ? `${turns.length} turns, ${turns[0]} to ${last.number}` : listed;
  const more = [count > 0 && counted(count, "token"), last.side && "side call", episode.several_policies && last.policy];
  return [`Branch ${index}`, which, ...more].filter(Boolean).join(" · ");
}

function branches(episode) {
  const card = ({ turns }, index) => {
    const open = (tab, text) => h("a", changing({ tab, branch: index, ...NO_PLACE }), text);
    const forks = episode.forks.filter(({ turn }) => turns.includes(turn));
    const title = h("h3", null, branchName(episode, index));
    return h(
      "section.card.padded.branch",
      { tabindex: -1, "data-stop": true },
      h("div.controls", null, title, open("conversation", "Conversation"), open("tokens", "Tokens")),
      forks.length ? forks.map(fork) : h("p.note", null, "Each turn continues all that came before it."),
    );
  };
  return episode.branches.map(card);
}

function timeline({ spans }) {
  if (!spans.length) return empty("No spans", "The episode has not called the model yet.");
  const rows = [...Map.groupBy(spans, (span) => span.name)].map(([label, namedSpans]) => ({
    label,
    lanes: packed(namedSpans.map((span) => ({ spans: [span] }))),
  }));
  const end = spans.reduce((latest, span) => Math.max(latest, span.ended), 0);
  return lanes({ rows, clock: new Clock(spans[0].started), start: spans[0].started, end });
}

export async function episode(params, { signal }) {
  const { run, id, tab = "conversation" } = params;
  if (!id) throw new Error("This address names no episode.");
  const stored = await fetchJson("episode", { run, id }, signal);
  const branch = Number(params.branch ?? branchOf(stored, params.turn == null ? null : Number(params.turn)));
  const names = stored.branches.map((_, index) => [index, branchName(stored, index)]);
  const picker = names.length > 1 && select("Branch", "branch", branch, names, (to) => go({ branch: to, ...NO_PLACE }));
  const ofTurns = (build) => () => {
    if (!names.length) return empty("No turns", "The harness has not had a reply from the model.");
    return names[branch] ? build() : empty("No such branch", `The episode has ${names.length}, counted from 0.`);
  };
  const messages = () => [picker && h("div.controls", null, picker), conversation(stored, messagesOf(stored, branch), params)];
  const tabs = new Map([
    ["conversation", ["Conversation", ofTurns(messages)]],
    ["tokens", ["Tokens", ofTurns(() => tokens(stored, branch, picker, params, signal))]],
    ["branches", [`Branches (${names.length})`, ofTurns(() => branches(stored))]],
    ["logs", ["Verifier and logs", () => logs(stored, params)]],
    ["timeline", ["Timeline", () => timeline(stored)]],
  ]);
  if (!tabs.has(tab)) throw new Error(`An episode has no tab named "${tab}".`);
  const tabLink = ([name, [text]]) =>
    h("a", { ...changing({ tab: name }), name: `tab ${name}`, "aria-current": name === tab && "page" }, text);
  const title = h("h1", null, "Episode ", h("span.id", null, stored.id));
  const view = h(
    "div",
    null,
    h("div.heading", null, title, outcome(stored), stored.evaluation && tag("evaluation")),
    stored.fault && h("div.card.padded.fault", null, h("h3", null, "Fault"), passage(stored.fault, params.search)),
    facts(stored, run),
    h("nav.tabs", { "aria-label": "Parts of the episode" }, [...tabs].map(tabLink)),
    await tabs.get(tab)[1](),
  );
  const match = view.querySelector("mark");
  if (match) {
    view.querySelector("[data-sought]")?.removeAttribute("data-sought");
    match.dataset.sought = "";
  }
  return view;
}
