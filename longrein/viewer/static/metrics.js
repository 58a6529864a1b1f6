// The overview's charts: those that every run gets, and those that are asked for by name.

import { remember } from "./address.js";
import { chart } from "./chart.js";
import { h, put } from "./dom.js";
import { counted, whole } from "./format.js";
import { COLOURS, colour } from "./widgets.js";

const MAX_CHARTS = 60;

const hasHappened = (run, key) => run.series[key]?.stretches.flat().some(([, value]) => value);
const isSupervised = (run) => run.command === "sft" || run.command === "reward";
const brokeVerifier = (run) => hasHappened(run, "train/broke_verifier") || hasHappened(run, "eval/broke_verifier");

// A title, the keys that it draws, and for some the runs that it suits. The pattern's group labels a line.
const HEADLINES = [
  ["Reward", /^train\/(reward)$/],
  ["Evaluation", /^eval\/(reward)$/],
  ["Reward by source", /^source\/([^/]+)\/train\/reward$/],
  ["Evaluation by source", /^source\/([^/]+)\/eval\/reward$/],
  ["Loss", /^(train|eval)\/loss$/, isSupervised],
  ["Accuracy", /^(train|eval)\/accuracy$/],
  ["Tokens in an episode", /^train\/episode_(tokens)$/],
  ["Turns and branches", /^train\/(turns|branches)$/],
  ["Share cut short", /^train\/(truncated|hit_limit)$/],
  ["Share that broke the verifier", /^(train|eval)\/broke_verifier$/, brokeVerifier],
  ["Entropy", /^train\/(entropy)$/],
  ["Logprob gap", /^train\/logprob_(gap)$/],
  ["Staleness", /^train\/staleness_(mean|max)$/],
  ["Tokens a second", /^throughput\/(sampled|trained)_tokens$/],
  ["Episodes a second", /^throughput\/(episodes)$/],
  ["Seconds in a step", /^time\/(wait|train|publish)$/],
  ["Faults by cause", /^faults\/(.+)$/],
];

const keysOf = (runs) => [...new Set(runs.flatMap((run) => Object.keys(run.series)))].sort();

/** `labels` has a label for each key to draw. With several runs, the colour tells the run and the dashes the key. */
function metricChart(title, labels, runs, smooth) {
  const several = runs.length > 1;
  const lines = runs.flatMap((run) =>
    [...labels].flatMap(([key, label], index) => {
      const series = run.series[key];
      if (!series) return [];
      return {
        run: several ? run.name : null,
        label,
        colour: several || labels.size === 1 ? run.colour : colour(index),
        dash: several ? index : Math.floor(index / COLOURS),
        stretches: series.stretches,
        smooth: series.can_smooth ? smooth : 1,
        level: run.command === "eval", // It may be of any step's model.
      };
    }),
  );
  const meaning = (key) => runs.map((run) => run.series[key]?.meaning).find(Boolean);
  const about = [...labels.keys()].map((key) => [key, meaning(key)].filter(Boolean).join(": ")).join("\n");
  return chart({ title, about, lines });
}

/** The keys that match a headline's pattern, for the run or for one of its policies, each with its label. */
function labelled(keys, pattern) {
  return keys.flatMap((key) => {
    const [, policy, plainKey] = key.match(/^(?:policy\/([^/]+)\/)?(.*)$/s);
    const match = plainKey.match(pattern);
    return match ? [[key, policy ? `${policy} ${match[1]}` : match[1]]] : [];
  });
}

export function headlines(runs, smooth) {
  const keys = keysOf(runs);
  return HEADLINES.map(([title, pattern, suits = () => true]) => {
    let labels = labelled(keys, pattern);
    if (!labels.length || !runs.some(suits)) return null;
    if (labels[0][0].startsWith("faults/")) {
      const causes = labels.filter(([key]) => runs.some((run) => hasHappened(run, key)));
      labels = causes.length ? causes : [[labels[0][0], "any cause"]];
    }
    return metricChart(title, new Map(labels), runs, smooth);
  });
}

/** A box that charts the metrics whose keys hold what is typed. Gives `{element, input, update}`. */
export function anyMetric() {
  const input = h("input", { type: "search", name: "metric", "aria-label": "Metric", autocomplete: "off" });
  const chips = h("div.chips");
  const charts = h("div.charts");
  const element = h("section", null, h("h2", null, "All metrics"), h("div.controls", null, input, chips), charts);
  let runs = [];
  let smooth = 1;

  function draw() {
    const words = input.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
    const matching = keysOf(runs).filter((key) => words.some((word) => key.toLowerCase().includes(word)));
    const chartOf = (key) => metricChart(key, new Map([[key, key.split("/").at(-1)]]), runs, smooth);
    const left = matching.length - MAX_CHARTS;
    put(
      charts,
      matching.slice(0, MAX_CHARTS).map(chartOf),
      left > 0 && h("p.note", null, `${whole(left)} more match.`),
      words.length > 0 && !matching.length && h("p.note", null, "No metric matches."),
    );
  }

  function typed() {
    remember({ metric: input.value });
    draw();
  }

  function chip(family) {
    const onclick = () => {
      input.value = family;
      typed();
    };
    return h("button", { name: `family ${family}`, onclick }, family);
  }

  function update(chartedRuns, width) {
    runs = chartedRuns;
    smooth = width;
    const keys = keysOf(runs);
    element.hidden = !keys.length;
    input.placeholder = `Chart any of ${counted(keys.length, "metric")}`;
    put(chips, [...new Set(keys.map((key) => key.replace(/\/.*/s, "/")))].map(chip));
    draw();
  }

  input.addEventListener("input", typed);
  return { element, input, update };
}
