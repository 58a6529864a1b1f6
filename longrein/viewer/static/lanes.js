// Spans on a time axis, in labelled rows of lanes.

import { h, put, svg } from "./dom.js";
import { duration, multiples, number, roundStep } from "./format.js";
import { colour, swatch } from "./widgets.js";

const pale = (index) => `color-mix(in srgb, ${colour(index)} 32%, var(--card))`;
// Work has a full colour, and what surrounds it or waits for it has a pale one.
const COLOURS = new Map([
  ...["generation", "tools", "grading", "sandbox", "train", "publish", "update", "evaluation"].map((name, i) => [name, colour(i)]),
  ["agent", pale(1)],
  ["queue", pale(3)],
  ["wait", pale(4)],
  ["paused", pale(5)],
  ["step", "var(--idle)"],
  ["cleanup", "var(--faint)"],
  ["checkpoint", "var(--text)"],
]);
const LONGEST_FACT = 400;
const CLOCK_STEPS = [15, 30, 60, 120, 300, 600, 1800, 3600];

const colourOf = (name) => COLOURS.get(name) ?? "var(--own)";

/** Puts each item, `{spans, href, about}`, in the first lane that is free when it starts. */
export function packed(items) {
  const bounded = items.map((item) => ({
    ...item,
    started: item.spans.reduce((first, span) => Math.min(first, span.started), Infinity),
    ended: item.spans.reduce((last, span) => Math.max(last, span.ended), 0),
  }));
  const result = [];
  for (const item of bounded.sort((a, b) => a.started - b.started)) {
    const free = result.find((lane) => lane.at(-1).ended <= item.started);
    if (free) free.push(item);
    else result.push([item]);
  }
  return result;
}

function axisTime(seconds, step) {
  if (step < 15) return `${Number(seconds.toFixed(3))} s`;
  const two = (value) => `${Math.floor(value % 60)}`.padStart(2, "0");
  return `${Math.floor(seconds / 3600)}:${two(seconds / 60)}:${two(seconds)}`;
}

function attributeText(key, value) {
  if (typeof value === "number") return key.endsWith("seconds") ? duration(value) : number(value);
  const text = `${value}`;
  return text.length > LONGEST_FACT ? `${text.slice(0, LONGEST_FACT)}…` : text;
}

function describe(span, about) {
  const attributes = Object.entries({ ...span.attributes, ...(span.error && { error: span.error }) });
  const entry = ([key, value]) => [
    h("dt", null, key.replace(/^(longrein|gen_ai)\./, "")),
    h("dd", null, attributeText(key, value)),
  ];
  return [
    h("p", null, h("b", null, span.name), ` ${duration(span.ended - span.started)}`),
    about && h("p.note", null, about),
    h("dl", null, attributes.map(entry)),
  ];
}

/** Puts a tooltip beside the pointer, on the side where the window has room for all of it. */
function placeBeside(tooltip, { clientX, clientY }) {
  const gap = 14;
  const place = (pointer, size, room) => Math.max(pointer + gap + size <= room ? pointer + gap : pointer - gap - size, 0);
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = `${place(clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${place(clientY, tooltip.offsetHeight, clientHeight)}px`;
}

/** Dragging across `area` gives `zoom` the two ends, as shares of its width. */
function zoomOnDrag(area, zoom) {
  const band = area.appendChild(h("div.band", { hidden: true }));
  const share = ({ clientX }) => Math.min(Math.max((clientX - area.getBoundingClientRect().left) / area.clientWidth, 0), 1);
  let from = null;
  const ends = (event) => [from, share(event)].sort((a, b) => a - b);
  area.addEventListener("dragstart", (event) => event.preventDefault());
  area.addEventListener("pointerdown", (event) => (from = event.button ? null : share(event)));
  area.addEventListener("pointermove", (event) => {
    if (from == null || !event.buttons || Math.abs(share(event) - from) * area.clientWidth < 6) return;
    const [left, right] = ends(event);
    area.setPointerCapture(event.pointerId);
    band.hidden = false;
    Object.assign(band.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
  });
  area.addEventListener("pointerup", (event) => {
    if (!band.hidden) zoom(...ends(event));
  });
  area.addEventListener("lostpointercapture", () => (band.hidden = true));
}

/** The pixels from one lane to the next, and those of them that stay empty. Many lanes are drawn closer. */
function laneSize(laneCount) {
  if (laneCount > 40) return { pitch: 7, gap: 2 };
  if (laneCount > 4) return { pitch: 13, gap: 2 };
  return { pitch: 20, gap: 4 };
}

/** The seconds between about `count` marks: a step that clocks have, if the axis is long enough for one. */
function axisStep(length, count) {
  const clockStep = CLOCK_STEPS.find((seconds) => seconds * count >= length);
  return length / count > 10 && clockStep ? clockStep : roundStep(length, count);
}

/** Each row is `{label, lanes}`. `start` and `end` are moments, and the axis and `zoom` use the clock's readings. */
export function lanes({ rows, clock, start, end, zoom }) {
  const left = clock.reading(start);
  const length = Math.max(clock.reading(end) - left, 0.001);
  const percent = (moment) => (100 * (clock.reading(Math.min(Math.max(moment, start), end)) - left)) / length;
  const tooltip = h("div.card.tooltip", { role: "tooltip", hidden: true });
  const names = new Set();
  const details = new WeakMap();

  function bar(span, item, y, height) {
    const x = percent(span.started);
    const width = percent(span.ended) - x;
    const place = { x: `${x}%`, width: `${Math.max(width, 0.12)}%`, y, height, rx: 1.5 };
    const rect = svg("rect", { ...place, class: span.error && "failed", "--colour": colourOf(span.name) });
    const step = span.name === "step" && width > 2.5 && span.attributes?.["longrein.step"];
    names.add(span.name);
    details.set(rect, [span, item.about]);
    return [rect, step && svg("text", { x: `${x + width / 2}%`, y: y + height - 4, "text-anchor": "middle" }, step)];
  }

  function track(row) {
    const { pitch, gap } = laneSize(row.lanes.length);
    const draw = (item, lane) => {
      const longestFirst = item.spans.toSorted((a, b) => b.ended - b.started - (a.ended - a.started));
      const bars = longestFirst.map((span) => bar(span, item, 5 + lane * pitch, pitch - gap));
      return item.href ? svg("a", { href: item.href, "aria-label": item.about }, bars) : bars;
    };
    const height = row.lanes.length * pitch + 6;
    const items = row.lanes.map((lane, index) => lane.map((item) => draw(item, index)));
    return [h("div", { "--height": `${height}px` }, row.label), svg("svg", { height }, items)];
  }

  const count = innerWidth < 700 ? 4 : 10;
  const step = axisStep(length, count);
  const mark = (at) => h("span.mark", { "--x": `${(100 * (at - left)) / length}%` }, axisTime(at, step));
  const marks = multiples(step, left, left + length * (1 - 0.5 / count)).map(mark); // At the edge, 40 would be cut to 4.
  const cut = ([from, to]) => {
    const line = h("span.cut", { "--x": `${percent(from)}%` });
    details.set(line, [{ name: "nothing ran", started: from, ended: to }]);
    return line;
  };
  const cuts = clock.idle.filter(([from, to]) => to > start && from < end).map(cut);

  function onpointermove(event) {
    tooltip.hidden = !details.has(event.target);
    if (tooltip.hidden) return;
    put(tooltip, describe(...details.get(event.target)));
    placeBeside(tooltip, event);
  }
  const listeners = { onpointermove, onpointerover: onpointermove, onpointerleave: () => (tooltip.hidden = true) };
  const tracks = rows.map(track);
  const area = h("div.tracks", listeners, marks, tracks.map(([, drawn]) => drawn), cuts);
  if (zoom) zoomOnDrag(area, (from, to) => zoom(left + from * length, left + to * length));
  const legend = h("div.legend", null, [...names].map((name) => h("span", null, swatch(colourOf(name)), name)));
  const hint = h("p.hint", null, `Point at a span for its figures.${zoom ? " Drag to zoom." : ""}`);
  const labels = h("div.labels", null, tracks.map(([label]) => label));
  return h("div", null, h("div.pinned", null, legend, hint), h("div.card.lanes", null, labels, area), tooltip);
}
