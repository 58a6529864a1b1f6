// The overview: a table of the runs, their metrics side by side, and the settings in which they differ.

import { go, link } from "./address.js";
import { fetchJson } from "./api.js";
import { h, put } from "./dom.js";
import { NONE, counted, metric, moment, whole } from "./format.js";
import { anyMetric, headlines } from "./metrics.js";
import { colour, empty, failure, figure, folded, select, swatch, table, tag } from "./widgets.js";

const CHARTED_AT_FIRST = 6;
const MAX_SETTINGS_OPEN = 8;

const answers = new Map();
/** The runs that are charted until the address names some, and all the runs that the page has seen. */
const byDefault = { names: [], seen: new Set() };

/** Asks the server about a run, unless it has already answered for the same `stamp`. */
async function fetchOnce(route, run, stamp, signal) {
  const key = `${route} of ${run}`;
  if (answers.get(key)?.stamp !== stamp) answers.set(key, { stamp, answer: await fetchJson(route, { run }, signal) });
  return answers.get(key).answer;
}

/** The names of the ticked runs. A name's place is its colour, so an unticked run leaves a null behind. */
function tickedNames(params, runs) {
  if (params.show) {
    try {
      return [...JSON.parse(params.show)];
    } catch {
      throw new Error('In this address, "show" is not a list of runs.');
    }
  }
  const unseen = runs.filter(({ name }) => !byDefault.seen.has(name));
  const newest = unseen.toSorted((a, b) => b.changed - a.changed).slice(0, CHARTED_AT_FIRST);
  byDefault.names.push(...newest.map(({ name }) => name).sort());
  unseen.forEach(({ name }) => byDefault.seen.add(name));
  return byDefault.names;
}

function toggle(name, ticked) {
  if (ticked.includes(name)) {
    ticked[ticked.indexOf(name)] = null;
  } else {
    const free = ticked.indexOf(null);
    ticked[free < 0 ? ticked.length : free] = name;
  }
  go({ show: JSON.stringify(ticked) });
}

/** A run with its latest figures, and with every point of its metrics if it is ticked. */
async function loaded(state, ticked, signal) {
  const place = ticked.indexOf(state.name);
  const run = { ...state, isTicked: place >= 0, colour: place >= 0 ? colour(place) : "transparent" };
  try {
    const figures = await fetchOnce("overview", run.name, run.changed, signal);
    const series = run.isTicked ? await fetchOnce("series", run.name, run.stepped, signal) : null;
    return { ...run, ...figures, series };
  } catch (error) {
    return { ...run, error };
  }
}

/** A cell with a metric's latest value. It names the step if the run has gone on since. */
function latest(run, key) {
  const step = run.last_steps[key];
  return figure([metric(run.last[key]), step < run.step && h("span.note", null, ` at step ${whole(step)}`)]);
}

function runRow(run, ticked) {
  const box = h("input", {
    type: "checkbox",
    name: `show ${run.name}`,
    checked: run.isTicked,
    "aria-label": `Chart ${run.name}`,
    onchange: () => toggle(run.name, ticked),
  });
  const name = h("a", { href: link("episodes", { run: run.name }), name: `run ${run.name}`, "data-stop": true }, run.name);
  const first = h("td.run", null, box, swatch(run.colour), name, run.live && tag("live", "live"));
  const changed = h("td.note", null, moment(run.changed));
  if (run.error) {
    return h("tr", null, first, h("td.problem", { colspan: 6, "data-retry": run.error.isTransient }, run.error.message), changed);
  }
  const model = h("td.clipped", { title: run.model }, run.model.split("/").filter(Boolean).slice(-2).join("/"));
  const counts = [run.command === "eval" ? NONE : whole(run.step), whole(run.episodes)].map(figure);
  const rewards = [latest(run, "train/reward"), latest(run, "eval/reward")];
  return h("tr", null, first, h("td", null, run.command), model, counts, rewards, changed);
}

const figureHeadings = (titles) => titles.map((title) => h("th.figure", null, title));

function runsTable(runs, ticked) {
  const headings = ["Run", "Kind", "Model", ...figureHeadings(["Step", "Episodes", "Reward", "Evaluation"]), "Last change"];
  return table(headings, runs.map((run) => runRow(run, ticked)));
}

/** The latest figures of each source and held-out set. */
function sourcesTable(runs) {
  const columns = {
    Reward: "train/reward",
    Evaluation: "eval/reward",
    "pass@1": "eval/pass@1",
    "Held-out tasks": "eval/tasks",
    "Held-out faults": "eval/faults",
  };
  const row = (run, source) => {
    const figures = Object.values(columns).map((key) => latest(run, `source/${source}/${key}`));
    return h("tr", null, h("td", null, run.name), h("td", null, source), figures);
  };
  const rows = runs.flatMap((run) => run.sources.map((source) => row(run, source)));
  if (!rows.length) return null;
  return [h("h2", null, "Sources"), table(["Run", "Source", ...figureHeadings(Object.keys(columns))], rows)];
}

function settingsTable({ runs, settings }) {
  if (runs.length < 2) return null;
  if (!settings.length) return h("p.note", null, "No stored setting differs between these runs.");
  const row = ({ key, values }) => h("tr", null, [key, ...values].map((text) => h("td", null, text ?? NONE)));
  const summary = counted(settings.length, "setting differs", "settings differ");
  return folded("settings", summary, () => table(["Setting", ...runs], settings.map(row)), settings.length <= MAX_SETTINGS_OPEN);
}

function whyNoCharts(ticked) {
  if (!ticked.length) return empty("No run is charted", "Tick a run above.");
  return empty("No metrics yet", "A run writes them at each step. One that only serves has episodes, and no steps.");
}

/** Gives a function that calls `draw` only when `state` is new, so that the rest stays as the reader left it. */
function whenChanged() {
  let drawn = null;
  return (state, draw) => {
    if (JSON.stringify(state) !== drawn) draw();
    drawn = JSON.stringify(state);
  };
}

export function overview() {
  const widths = [1, 5, 20].map((width) => [width, width === 1 ? "No smoothing" : `Mean of ${width} points`]);
  const smoothing = select("Smoothing", "smooth", 1, widths, (width) => go({ smooth: width }));
  const runList = h("div.runs");
  const charts = h("div");
  const sources = h("section.sources");
  const chosenMetrics = anyMetric();
  const settings = h("section.settings");
  const heading = h("div.heading", null, h("h1", null, "Overview"), smoothing);
  const element = h("div", { "data-follows": true }, heading, runList, charts, sources, chosenMetrics.element, settings);
  const whenChartsChange = whenChanged();
  const whenSettingsChange = whenChanged();

  async function update(params, { runs: states, signal }) {
    const smooth = widths.some(([width]) => `${width}` === params.smooth) ? Number(params.smooth) : 1;
    if (smoothing.value !== `${smooth}`) smoothing.value = smooth;
    if (chosenMetrics.input.value !== (params.metric ?? "")) chosenMetrics.input.value = params.metric ?? "";

    const ticked = [...tickedNames(params, states)];
    const runs = await Promise.all(states.map((state) => loaded(state, ticked, signal)));
    const compared = runs.filter((run) => run.series);
    const names = JSON.stringify(compared.map((run) => run.name));
    const differences = await fetchJson("differences", { names }, signal).catch((error) => ({ error }));
    if (signal.aborted) return;

    put(runList, runsTable(runs, ticked));
    const charted = compared.filter((run) => Object.keys(run.series).length);
    const drawnFrom = charted.map((run) => [run.name, run.stepped, run.colour]);
    whenChartsChange([names, drawnFrom, smooth, params.metric], () => {
      smoothing.hidden = !charted.length;
      put(charts, charted.length ? h("div.charts", null, headlines(charted, smooth)) : whyNoCharts(compared));
      put(sources, sourcesTable(charted));
      chosenMetrics.update(charted, smooth);
    });
    whenSettingsChange([differences, params.settings], () => {
      put(settings, differences.error ? failure(differences.error) : settingsTable(differences));
    });
  }

  return { element, update };
}
