// A line chart. Its legend gives each line's latest value, or its value under the pointer or the arrow keys.

import { h, put, svg } from "./dom.js";
import { axisMark, metric, multiples, number, roundStep, whole } from "./format.js";
import { swatch } from "./widgets.js";

const HEIGHT = 150;
const MARGIN = { right: 12, top: 8, bottom: 20 };
const DASHES = [null, "5 4", "1.5 3.5", "9 3 2 3", "12 6"];
const MAX_DOTS = 16;

/** The title of the chart that is being read, and where. A live run's next step draws that chart anew. */
let reading = null;

function range(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

/** Round bounds that hold the values, and zero if it is near. */
function valueAxis(values) {
  let [low, high] = values.length ? range(values) : [0, 1];
  if (high - low <= 1e-9 * Math.abs(high)) {
    low = Math.min(low, 0);
    high = high ? Math.max(high, 0) : 1;
  }
  if (low > 0 && low < high / 3) low = 0;
  const step = roundStep(high - low, 4);
  low = Math.floor(low / step + 1e-9) * step;
  high = Math.ceil(high / step - 1e-9) * step;
  return { low, high, marks: multiples(step, low, high) };
}

/** Splits points at each value that is not finite, which comes as null. */
function unbroken(points) {
  const pieces = [[]];
  for (const point of points) {
    if (point[1] == null) pieces.push([]);
    else pieces.at(-1).push(point);
  }
  return pieces.filter((piece) => piece.length);
}

/** Each point as the mean of the last `width` values up to it. */
function smoothed(points, width) {
  return points.map(([at], index) => {
    const window = points.slice(Math.max(index + 1 - width, 0), index + 1);
    return [at, window.reduce((sum, [, value]) => sum + value, 0) / window.length];
  });
}

/** Of the points that share a column of pixels, only the lowest and the highest, so that no peak is lost. */
function thinned(points, x) {
  const columns = Map.groupBy(points, ([at]) => Math.round(x(at)));
  return [...columns.values()].flatMap((column) => {
    const byValue = column.toSorted((a, b) => a[1] - b[1]);
    return column.filter((point) => point === byValue[0] || point === byValue.at(-1));
  });
}

/** A line with what is needed to draw it and to read it. */
function prepared(line) {
  const pieces = line.stretches.flatMap(unbroken);
  const means = line.smooth > 1 ? pieces.map((piece) => smoothed(piece, line.smooth)) : null;
  return { ...line, points: line.stretches.flat(), pieces, means };
}

function stroke(line, d, kind = "") {
  const dash = DASHES[(line.dash ?? 0) % DASHES.length];
  return svg("path", { class: `line ${kind}`, d, "--colour": line.colour, "stroke-dasharray": dash });
}

function trace(line, x, y) {
  const joined = (piece) => `M${thinned(piece, x).map(([at, value]) => `${x(at)} ${y(value)}`).join("L")}`;
  const path = (pieces) => pieces.map(joined).join("");
  const dot = ([at, value]) => svg("circle", { cx: x(at), cy: y(value), r: 2.5, "--colour": line.colour });
  const dotted = (line.means ?? line.pieces).filter((piece) => line.points.length <= MAX_DOTS || piece.length === 1);
  const dots = dotted.flat().map(dot);
  if (line.means) return [stroke(line, path(line.pieces), "unsmoothed"), stroke(line, path(line.means)), dots];
  return [stroke(line, path(line.pieces)), dots];
}

/** A line's own value at a place, or its latest if `at` is null. Its smoothed value only ever stands beside that. */
function valueAt(line, at) {
  const [place, value] = line?.points.findLast(([x]) => at == null || line.level || x === at) ?? [];
  const [, mean] = line?.means?.flat().findLast(([x]) => x === place) ?? [];
  return [h("b", null, metric(value)), mean != null && h("small", null, ` mean ${number(mean)}`)];
}

/** A list, or a table where both the key and the run need naming. */
function legendAt(at, lines) {
  const sample = (line) => svg("svg", { width: 16, height: 8 }, stroke(line, "M1 4H15"));
  const byRun = Map.groupBy(lines, (line) => line.run);
  const byLabel = Map.groupBy(lines, (line) => line.label);
  if (lines.every((line) => !line.run) || byLabel.size === 1) {
    return lines.map((line) => h("span", null, sample(line), (byLabel.size === 1 && line.run) || line.label, valueAt(line, at)));
  }
  const heading = ([label, [{ dash }]]) => h("th", null, sample({ dash, colour: "var(--faint)" }), label);
  const row = ([run, runLines]) => {
    const cell = (label) => h("td", null, valueAt(runLines.find((line) => line.label === label), at));
    return h("tr", null, h("td.clipped", { title: run }, swatch(runLines[0].colour), run), [...byLabel.keys()].map(cell));
  };
  return h("table", null, h("tr", null, h("th"), [...byLabel].map(heading)), [...byRun].map(row));
}

/**
 * Each line is `{run, label, colour, dash, stretches, smooth, level}`. `stretches` are lists of `[x, y]`, with a gap
 * between them, and `smooth` is how many points to take the mean of. A `level` line has no x of its own, so its last
 * value is drawn across the chart. `pick` gets the x that is clicked.
 */
export function chart({ title, about, lines: given, unit = "step", pick }) {
  const lines = given.map(prepared);
  const placed = lines.filter((line) => !line.level).flatMap((line) => line.points);
  const places = [...new Set(placed.map(([at]) => at))].sort((a, b) => a - b);
  const only = places[0] ?? 0;
  const first = places.length > 1 ? places[0] : only - 1;
  const last = places.length > 1 ? places.at(-1) : only + 1;
  const { low, high, marks } = valueAxis(lines.flatMap((line) => line.pieces.flat()).map(([, value]) => value));
  const left = Math.max(46, 10 + 7 * Math.max(...marks.map((value) => axisMark(value).length)));

  const name = `chart ${title}`;
  const plot = svg("svg", { height: HEIGHT, role: "img", name, "aria-label": title, tabindex: 0, "data-stop": true });
  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  const legend = h("div.legend");
  const where = h("span.note");
  let width = 0;
  let chosen = reading?.title === title && places.includes(reading.at) ? reading.at : null;
  const x = (at) => left + ((at - first) / (last - first)) * (width - left - MARGIN.right);
  const y = (value) => MARGIN.top + ((high - value) / (high - low)) * (HEIGHT - MARGIN.top - MARGIN.bottom);

  function showChosen() {
    cursor.setAttribute("transform", `translate(${chosen == null ? -9 : x(chosen)})`);
    put(where, chosen == null ? "latest" : `${unit} ${whole(chosen)}`);
    put(legend, legendAt(chosen, lines));
  }

  function choose(at) {
    chosen = at ?? null;
    reading = { title, at: chosen };
    showChosen();
  }

  function level(line) {
    const [, value] = line.points.at(-1);
    return value != null && stroke(line, `M${x(first)} ${y(value)}L${x(last)} ${y(value)}`);
  }

  function draw() {
    const stepMarks = places.length > 1 ? multiples(Math.max(1, roundStep(last - first, width / 70)), first, last) : places;
    put(
      plot,
      marks.map((value) => [
        svg("line", { class: "grid", x1: left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
        svg("text", { x: left - 7, y: y(value) + 4, "text-anchor": "end" }, axisMark(value)),
      ]),
      stepMarks.map((at) => svg("text", { x: x(at), y: HEIGHT - 3, "text-anchor": "middle" }, whole(at))),
      cursor,
      lines.map((line) => (line.level ? level(line) : trace(line, x, y))),
    );
    showChosen();
  }

  function chooseNearest(event) {
    const pointer = event.clientX - plot.getBoundingClientRect().left;
    const distances = places.map((at) => Math.abs(x(at) - pointer));
    const [least] = range(distances);
    choose(places[distances.indexOf(least)]);
  }

  plot.addEventListener("pointermove", chooseNearest);
  plot.addEventListener("pointerleave", () => choose(null));
  plot.addEventListener("focus", () => choose(chosen));
  plot.addEventListener("blur", () => choose(null));
  plot.addEventListener("click", (event) => {
    chooseNearest(event);
    pick?.(chosen);
  });
  plot.addEventListener("keydown", ({ key }) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    const index = chosen == null ? places.length : places.indexOf(chosen);
    if (by) choose(places[Math.min(Math.max(index + by, 0), places.length - 1)]);
    if (key === "Enter" && chosen != null) pick?.(chosen);
  });
  showChosen();
  const card = h("figure.card.chart", null, h("figcaption", { title: about }, h("h3", null, title), where), plot, legend);
  new ResizeObserver(() => {
    if (!plot.clientWidth || plot.clientWidth === width) return;
    width = plot.clientWidth;
    draw();
  }).observe(card);
  return card;
}
