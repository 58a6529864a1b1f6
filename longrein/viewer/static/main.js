// Shows the view that the address names, and watches the runs for changes.

import { changing, currentAddress, link, parse, remember } from "./address.js";
import { fetchJson } from "./api.js";
import { h, put } from "./dom.js";
import { episode } from "./episode.js";
import { episodes } from "./episodes.js";
import { listenToKeys } from "./keys.js";
import { overview } from "./overview.js";
import { task } from "./task.js";
import { timeline } from "./timeline.js";
import { failure, select } from "./widgets.js";

// A view takes the address's parameters and `{runs, signal}`, and gives a new element. One with `data-follows` is
// drawn again when its runs change. The others wait to be asked, so that nothing moves while it is being read.
const VIEWS = new Map(Object.entries({ episode, task, timeline }));
// A view that can be typed in is made once, and gives `{element, update}`. Its `update` takes the same arguments, and
// leaves its inputs where they are, with their text and caret.
const FORMS = new Map(Object.entries({ overview, episodes }));
const TABS = { overview: "Overview", episodes: "Episodes", timeline: "Timeline" };
const POLL_MS = 3000;

const main = document.querySelector("main");
const refresh = document.querySelector("#refresh");
const offline = document.querySelector("#offline");
const runPicker = select("Run", "run", null, [], chooseRun);
/** The parameters with which each view was last left, so that its tab leads back to them. */
const lastParams = new Map();
let runs = [];
let showing = new AbortController();
let shown = {};
let form = null;

const tabOf = (view) => (view === "episode" || view === "task" ? "episodes" : view);

/** A text that changes whenever the runs in a view do. */
function stamp(view, run) {
  return JSON.stringify(runs.filter(({ name }) => view === "overview" || name === run));
}

function chooseRun(run) {
  const { view, params } = currentAddress();
  if (view === "episodes") location.hash = link(view, { ...params, run, group: null, after: null });
  else if (view === "task") location.hash = link(view, { run, task: params.task });
  else location.hash = link(tabOf(view), { run });
}

function drawHeader(view, run) {
  const tab = ([name, text]) => {
    const last = lastParams.get(name);
    const params = name === "overview" || last?.run === run ? { ...last, run } : { run };
    const target = name === view ? changing({}) : { href: link(name, params) };
    return h("a", { ...target, name: `view ${name}`, "aria-current": name === tabOf(view) && "page" }, text);
  };
  put(document.querySelector("header nav"), Object.entries(TABS).map(tab));

  // Its options are left alone while they are right, as the menu may be open.
  const options = runs.map(({ name, live }) => h("option", { value: name }, live ? `${name} (live)` : name));
  if (options.map((option) => option.textContent).join("") !== runPicker.textContent) put(runPicker, options);
  if (runPicker.value !== run) runPicker.value = run;
  runPicker.hidden = view === "overview";
}

async function build(view, params, context) {
  if (VIEWS.has(view)) return VIEWS.get(view)(params, context);
  if (!FORMS.has(view)) throw new Error(`There is no view named "${view}".`);
  const name = view === "overview" ? view : `${view} of ${params.run}`;
  if (form?.name !== name || !form.element.isConnected) form = { name, ...FORMS.get(view)({ redraw: show }) };
  const { element, update } = form;
  await update(params, context);
  return element;
}

async function show({ again = false } = {}) {
  showing.abort();
  showing = new AbortController();
  const { signal } = showing;
  const { view, params } = currentAddress();
  params.run ??= runs.toSorted((a, b) => b.changed - a.changed)[0]?.name;
  if (view !== "overview") remember({ run: params.run });
  const place = JSON.stringify(view === "overview" ? view : [view, params.run, params.id, params.after]);
  const seen = stamp(view, params.run);
  main.setAttribute("aria-busy", !again);
  const element = await build(view, params, { runs, signal }).catch((error) => h("div", { "data-follows": true }, failure(error)));
  if (signal.aborted) return;

  const defaultScroll = place === shown.place ? scrollY : 0;
  const scroll = again ? scrollY : (history.state?.scroll ?? defaultScroll);
  drawHeader(view, params.run);
  if (!element.isConnected) put(main, element);
  main.setAttribute("aria-busy", false);
  refresh.hidden = true;
  document.title = [main.querySelector("h1")?.textContent, "Longrein"].filter(Boolean).join(" · ");
  scrollTo(0, scroll);
  if (!again && !history.state) main.querySelector("[data-sought]")?.scrollIntoView({ block: "center" });
  shown = { view, run: params.run, place, seen };
}

/** Whether the server answered. */
async function poll() {
  try {
    runs = await fetchJson("runs");
    offline.hidden = true;
  } catch (error) {
    offline.textContent = error.status === 401 ? "The viewer needs its new key" : "The viewer does not answer";
    offline.hidden = false;
  }
  return offline.hidden;
}

async function watch() {
  if (!document.hidden && (await poll()) && main.ariaBusy === "false") {
    const hasChanged = stamp(shown.view, shown.run) !== shown.seen;
    const follows = main.querySelector("[data-follows]");
    if (main.querySelector("[data-retry]") || (hasChanged && follows)) await show({ again: true });
    else if (hasChanged) refresh.hidden = false;
  }
  setTimeout(watch, POLL_MS);
}

history.scrollRestoration = "manual";
addEventListener("scrollend", () => {
  if (main.ariaBusy === "false") history.replaceState({ scroll: scrollY }, "");
});
addEventListener("hashchange", ({ oldURL }) => {
  const left = parse(new URL(oldURL).hash);
  lastParams.set(left.view, left.params);
  show();
});
refresh.addEventListener("click", () => poll().then(() => show({ again: true })));
runPicker.hidden = true;
put(document.querySelector("#runs"), runPicker);
listenToKeys();
await poll();
await show();
setTimeout(watch, POLL_MS);
