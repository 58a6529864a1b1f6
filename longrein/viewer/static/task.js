// One task: its reward through training, and its rollouts next to each other.

import { link } from "./address.js";
import { fetchJson } from "./api.js";
import { chart } from "./chart.js";
import { branchOf, conversation, messagesOf } from "./conversation.js";
import { h } from "./dom.js";
import { counted, number, whole } from "./format.js";
import { verifierReport } from "./logs.js";
import { colour, empty, folded, outcome, passage, tag } from "./widgets.js";

const LIMITS = { stages: 4, columns: 16, listed: 200 };

/** What an episode was compared with: its group, or else the episodes of its version. */
function peersOf({ group, version, evaluation }) {
  return group ? { group, version: null, evaluation: null } : { group: null, version, evaluation };
}

const linkTo = ({ run, task }, { group, version, evaluation }) => link("task", { run, task, group, version, evaluation });

function groups(page, params) {
  const byLink = Map.groupBy(page.episodes, (episode) => linkTo(params, peersOf(episode)));
  const rows = [...byLink].map(([href, members]) => {
    const { version, evaluation } = members.at(-1);
    const label = `${evaluation ? "Evaluation" : "Group"}${version == null ? "" : ` at version ${version}`}`;
    const chip = (member) => h("a", { href: link("episode", { run: params.run, id: member.id }), title: member.id }, outcome(member));
    const name = h("a", { href, "aria-current": href === linkTo(params, params) && "true", "data-stop": true }, label);
    return h("li", null, name, h("span.chips", null, members.toReversed().map(chip)));
  });
  const all = h("a", { href: link("episodes", { run: params.run, task: params.task }) }, "All its episodes");
  const title = h("h3", null, page.next ? `The last ${LIMITS.listed} rollouts` : "Rollouts");
  return h("section.card.padded.groups", null, h("div.controls", null, title, all), h("ul", null, rows));
}

function column(episode, messages, params) {
  const version = episode.turns.flatMap((turn) => turn.versions)[0];
  return h(
    "section.column",
    null,
    h(
      "div.controls",
      null,
      outcome(episode),
      h("a.id", { href: link("episode", { run: params.run, id: episode.id }) }, episode.id.slice(0, 8)),
      version != null && h("span.note", null, `version ${whole(version)}`),
      episode.evaluation && tag("eval"),
      episode.branches.length > 1 && tag(counted(episode.branches.length, "branch", "branches")),
    ),
    conversation(episode, messages, params),
    episode.fault && h("div.card.padded.fault", null, passage(episode.fault)),
    h("article.message.verifier", null, h("div.about", null, h("b", null, "verifier")), verifierReport(episode)),
  );
}

/** The messages that every rollout opens with stand once, above the columns. */
function sideBySide(episodes, params) {
  const all = episodes.map((episode) => messagesOf(episode, branchOf(episode, null)));
  const [first = [], ...others] = all.filter((messages) => messages.length);
  const differs = (entry, i) => "turn" in entry || others.some((other) => JSON.stringify(other[i]) !== JSON.stringify(entry));
  const opening = first.slice(0, Math.max(first.findIndex(differs), 0));
  const shared = (messages) => conversation(episodes[0], messages, params);
  const earlier = opening.slice(0, -1);
  return [
    earlier.length > 0 && folded("earlier", `${counted(earlier.length, "earlier message")} in common`, () => shared(earlier)),
    shared(opening.slice(-1)),
    h("div.columns", null, episodes.map((episode, i) => column(episode, all[i].slice(opening.length), params))),
  ];
}

function evenly(items, count) {
  if (items.length <= count) return items;
  return Array.from({ length: count }, (_, i) => items[Math.round((i * (items.length - 1)) / (count - 1))]);
}

/** The mean reward under each version. A hosted model has no versions, so its mean is only stated. */
function meanRewards(rewards, params) {
  const kindOf = (mean) => (mean.evaluation ? "evaluation" : "training");
  const versioned = rewards.filter((mean) => mean.version != null);
  const lines = [...Map.groupBy(versioned, kindOf)].map(([label, means]) => ({
    label,
    colour: colour(label === "training" ? 0 : 1),
    stretches: [means.map((mean) => [mean.version, mean.reward])],
  }));
  const pick = (version) => (location.hash = linkTo(params, { version }));
  const stated = (mean) => {
    const over = `over ${counted(mean.episodes, `${kindOf(mean)} episode`)} with no weight version`;
    return h("p", null, h("b", null, number(mean.reward)), ` ${over}`);
  };
  const unversioned = rewards.filter((mean) => mean.version == null).map(stated);
  const about = "The mean over the episodes that were scored";
  return [
    lines.length > 0 && chart({ title: "Mean reward by version", about, unit: "version", pick, lines }),
    unversioned.length > 0 && h("section.card.padded.unversioned", null, h("h3", null, "Mean reward"), unversioned),
  ];
}

function peersName({ group, version }) {
  if (group) return "one group";
  return version == null ? "this task" : `version ${version}`;
}

export async function task(params, { signal }) {
  const { run, task: name, group, version, evaluation } = params;
  if (!name) throw new Error("This address names no task.");
  const list = (query) => fetchJson("episodes", { run, task: name, ...query }, signal);
  const [rewards, recent] = await Promise.all([fetchJson("task", { run, task: name }, signal), list({ limit: LIMITS.listed })]);
  const heading = h("div.heading", null, h("h1", null, "Task ", h("span.id", null, name)));
  if (!recent.episodes.length) {
    return h("div", { "data-follows": true }, heading, empty("No episodes", "This run has none of this task."));
  }

  const versions = [...new Set(rewards.map((mean) => mean.version).filter((value) => value != null))];
  const isChosen = group != null || version != null || evaluation != null;
  const across = !isChosen && versions.length > 1;
  const peers = isChosen ? { group, version, evaluation } : peersOf(recent.episodes[0]);
  const queries = across
    ? evenly(versions, LIMITS.stages).map((stage) => ({ version: stage, status: "finished", limit: 1 }))
    : [{ ...peers, sort: "reward", limit: LIMITS.columns }];
  const pages = await Promise.all(queries.map(list));
  const rows = pages.flatMap((page) => page.episodes);
  const episodes = await Promise.all(rows.map(({ id }) => fetchJson("episode", { run, id }, signal)));

  const some = pages[0].next ? `The best ${LIMITS.columns} rollouts` : counted(rows.length, "rollout");
  const title = across ? "Across training" : `${some} of ${peersName(peers)}`;
  const back = !across && versions.length > 1 && h("a", { href: linkTo(params, {}) }, "Across training");
  const none = empty("No rollouts", `This task has none in ${group ? "that group" : peersName(peers)}. Choose from those above.`);
  return h(
    "div",
    null,
    heading,
    h("div.halves", null, meanRewards(rewards, params), groups(recent, params)),
    h("div.heading", null, h("h2", null, title), across && h("span.note", null, "One rollout from each of a few versions"), back),
    episodes.length ? sideBySide(episodes, params) : none,
  );
}
