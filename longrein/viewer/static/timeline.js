// A run's timeline: steps and weight updates above, and the episodes' stages below.

import { changing, go, link } from "./address.js";
import { fetchJson } from "./api.js";
import { Clock } from "./clock.js";
import { h } from "./dom.js";
import { counted, duration, moment, number, whole } from "./format.js";
import { lanes, packed } from "./lanes.js";
import { empty } from "./widgets.js";

const ROWS = new Map([["step", "steps"], ["wait", "trainer"], ["train", "trainer"], ["publish", "weights"], ["update", "weights"]]);
const ORDER = ["steps", "trainer", "weights"];

function runRows(spans) {
  const rank = (label) => (ORDER.includes(label) ? ORDER.indexOf(label) : ORDER.length);
  const rows = [...Map.groupBy(spans, (span) => ROWS.get(span.name) ?? span.name)];
  rows.sort(([a], [b]) => rank(a) - rank(b) || a.localeCompare(b));
  return rows.map(([label, rowSpans]) => ({ label, lanes: packed(rowSpans.map((span) => ({ spans: [span] }))) }));
}

function episodeRow(episodes, run) {
  const item = ({ id, task, status, reward, spans }) => ({
    spans,
    href: link("episode", { run, id, tab: "timeline" }),
    about: [`episode ${id.slice(0, 8)}`, task, reward == null ? status : `reward ${number(reward)}`].filter(Boolean).join(", "),
  });
  return { label: "episodes", lanes: packed(episodes.filter(({ spans }) => spans.length).map(item)) };
}

export async function timeline(params, { signal }) {
  const data = await fetchJson("timeline", { run: params.run, start: params.start, end: params.end }, signal);
  const { first, last, start, end } = data;
  const title = h("h1", null, "Timeline");
  if (last <= first) {
    return h("div", { "data-follows": true }, h("div.heading", null, title), empty("Nothing yet", "Steps and episodes appear as they end."));
  }
  const clock = new Clock(first, data.idle);
  const left = clock.reading(start);
  const right = clock.reading(end);
  const total = clock.reading(last);
  const length = right - left;

  /** The address's parameters for a window between two readings of the clock. */
  function between(from, to) {
    const wanted = Math.min(Math.max(to - from, 0.01), total);
    const begins = Math.min(Math.max(from, 0), total - wanted);
    // Rounded outwards, so that the spans at both ends stay in it.
    const start = Math.floor(1000 * clock.moment(begins)) / 1000;
    const end = Math.ceil(1000 * clock.moment(begins + wanted)) / 1000;
    return { start, end };
  }
  const moves = {
    Earlier: between(left - length / 2, right - length / 2),
    Later: between(left + length / 2, right + length / 2),
    "Zoom in": between(left + length / 4, right - length / 4),
    "Zoom out": between(left - length / 2, right + length / 2),
    "Whole run": between(0, total),
    Latest: { start: null, end: null },
  };
  const buttons = Object.entries(moves).map(([name, to]) => h("a.button", { ...changing(to), name }, name));
  const all = counted(data.at_work, "episode");
  const extent = `${duration(length)} from ${moment(start)}, with ${all}.`;
  const idleSeconds = end - start - length;
  const idle = idleSeconds > 1 && ` The axis leaves out ${duration(idleSeconds)} in which nothing ran.`;
  const sampled = !data.whole && ` ${whole(data.episodes.length)} of them are drawn: zoom in for all.`;
  const rows = [...runRows(data.spans), episodeRow(data.episodes, params.run)].filter((row) => row.lanes.length);
  return h(
    "div",
    { "data-follows": params.end == null },
    h("div.heading", null, title, h("span.note", null, extent, idle, sampled)),
    h("div.controls", null, buttons),
    lanes({ rows, clock, start, end, zoom: (from, to) => go(between(from, to)) }),
  );
}
