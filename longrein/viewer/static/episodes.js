// The list of episodes.

import { changing, link } from "./address.js";
import { fetchJson } from "./api.js";
import { h, put } from "./dom.js";
import { filters, isFiltered, queryOf } from "./filters.js";
import { NONE, counted, duration, moment, whole } from "./format.js";
import { empty, failure, figure, marked, outcome, table, tag } from "./widgets.js";

const PAGE = 50;

function headings(params) {
  const sortable = (sort, text, kind = "th.figure") => {
    const isActive = (params.sort ?? "opened") === sort;
    const ascending = params.ascending === "true";
    const target = changing({ sort, ascending: isActive && !ascending ? true : null, after: null });
    const order = isActive && (ascending ? "ascending" : "descending");
    return h(kind, { "aria-sort": order }, h("a", { ...target, name: `sort ${sort}` }, text));
  };
  const figures = Object.entries({ reward: "Reward", turns: "Turns", tokens: "Sampled", seconds: "Time" });
  return [
    "Episode",
    "Task",
    figures.map(([sort, text]) => sortable(sort, text)),
    h("th.figure", null, "Version"),
    sortable("opened", "Opened", "th"),
    params.search ? "Match" : "Last reply, or fault",
  ].flat();
}

/** The parameters that open an episode where the search found its text. */
function placeOf(foundIn, search) {
  if (foundIn == null) return {};
  if (typeof foundIn === "number") return { search, turn: foundIn };
  return foundIn.startsWith("log ") ? { search, tab: "logs" } : { search };
}

function row(episode, { run, search }) {
  const href = link("episode", { run, id: episode.id, ...placeOf(episode.found_in, search) });
  const id = h("a.id", { href, name: `episode ${episode.id}`, "data-stop": true }, episode.id.slice(0, 8));
  const task = episode.task && h("a.quiet", { href: link("task", { run, task: episode.task }) }, episode.task);
  const isHosted = episode.turns > 0 && episode.version == null; // Then its tokens are unknown, and not 0.
  return h(
    "tr",
    null,
    h("td", null, id, episode.evaluation && tag("eval")),
    h("td.clipped", { title: episode.task }, task ?? NONE),
    [outcome(episode), whole(episode.turns), isHosted ? NONE : whole(episode.tokens), duration(episode.seconds)].map(figure),
    figure(whole(episode.version)),
    h("td.note", null, moment(episode.opened)),
    h("td.preview", null, h("a.quiet", { href, tabindex: -1 }, marked(episode.preview, search))),
  );
}

/** How many episodes the list has. Of a search's matches, only those that it has come to are known. */
function countText({ total, rows, isWholeList }, query) {
  if (total == null) return "";
  if (!query.search) return rows < total ? `${whole(rows)} of ${counted(total, "episode")}` : counted(total, "episode");
  return `${counted(rows, "match", "matches")}${isWholeList ? "" : " on this page,"} among ${counted(total, "episode")}`;
}

function pager(params, rows, next) {
  if (rows || params.after) {
    return [
      params.after && h("a.button", changing({ after: null }), "First page"),
      next ? h("a.button", changing({ after: next }), "Next page") : "That is all.",
    ];
  }
  if (isFiltered(params)) return empty("No episode matches", "Loosen a filter, or clear them all.");
  const none = empty("No episodes", "They appear as the run stores them. Fine-tuning and reward modelling have none.");
  return h("div", { "data-follows": true }, none);
}

/** Gives the table once it has its first rows. A search then reads on, until the page is full or the view is left. */
async function list(params, countLabel, signal) {
  const query = { run: params.run, ...queryOf(params) };
  const order = { sort: params.sort, ascending: params.ascending };
  const rows = table(headings(params), []);
  const below = h("div.pager", { role: "status" });
  const progress = { total: null, rows: 0, lookedAt: 0, isWholeList: false };
  const showCount = () => {
    if (!signal.aborted) put(countLabel, countText(progress, query));
  };
  const showFailure = (error) => put(below, failure(error));

  async function readFrom(after) {
    const page = await fetchJson("episodes", { ...query, ...order, after, limit: PAGE - progress.rows }, signal);
    rows.querySelector("tbody").append(...page.episodes.map((episode) => row(episode, params)));
    progress.rows += page.episodes.length;
    progress.lookedAt += page.looked_at;
    progress.isWholeList = !params.after && !page.next;
    rows.hidden = !progress.rows;
    showCount();
    const next = page.next && JSON.stringify(page.next);
    if (next && progress.rows < PAGE) {
      put(below, `Searching: ${whole(progress.rows)} found in ${counted(progress.lookedAt, "episode")} so far…`);
      readFrom(next).catch(showFailure);
    } else {
      put(below, pager(params, progress.rows, next));
    }
  }

  async function count() {
    progress.total = await fetchJson("count", query, signal);
    showCount();
  }

  await readFrom(params.after);
  count().catch(showFailure); // Counting takes longer as a run grows, so the rows do not wait for it.
  return [rows, below];
}

export function episodes({ redraw }) {
  const controls = filters(redraw);
  const countLabel = h("span.note.count");
  const results = h("div.results");
  const element = h("div", null, h("div.heading", null, h("h1", null, "Episodes"), countLabel), controls.element, results);

  async function update(params, { signal }) {
    controls.update(params);
    put(countLabel);
    const content = await list(params, countLabel, signal).catch(failure);
    if (!signal.aborted) put(results, content);
  }

  return { element, update };
}
