// The filters above the list of episodes. What is typed goes into the address at once, exactly as it was typed.

import { changing, remember } from "./address.js";
import { h, put } from "./dom.js";

const TYPING_PAUSE_MS = 250;
const STATUSES = ["finished", "failed", "open", "closed", "expired"];
const DECIMAL = { pattern: /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i, example: "a number, such as 0.5", mode: "decimal" };
const WHOLE = { pattern: /^\d+$/, example: "a whole number, such as 3", mode: "numeric" };
const FIELDS = [
  { name: "search", label: "Search messages, logs, tasks and ids", type: "search" },
  { name: "task_contains", label: "Task" },
  { name: "status", label: "Status", options: [["", "any"], ...STATUSES.map((status) => [status, status])] },
  { name: "evaluation", label: "Kind", options: [["", "any"], ["false", "training"], ["true", "evaluation"]] },
  { name: "min_reward", label: "Reward ≥", number: DECIMAL },
  { name: "max_reward", label: "Reward ≤", number: DECIMAL },
  { name: "version", label: "Version", number: WHOLE },
];
/** Filters that only a link sets. */
const EXACT = ["task", "group"];
const NAMES = [...FIELDS.map(({ name }) => name), ...EXACT];

export const isFiltered = (params) => NAMES.some((name) => params[name]);

function isMistyped({ name, number }, params) {
  const text = params[name]?.trim();
  return Boolean(number && text) && !number.pattern.test(text);
}

/** The filters as the server takes them. It throws an error that names a field which holds no number. */
export function queryOf(params) {
  const query = Object.fromEntries(EXACT.map((name) => [name, params[name]]));
  for (const field of FIELDS) {
    const text = params[field.name]?.trim();
    if (isMistyped(field, params)) throw new Error(`"${field.label}" needs ${field.number.example}.`);
    if (text) query[field.name] = field.number ? Number(text) : text;
  }
  return query;
}

function control({ name, type, options, number }) {
  if (options) return h("select", { name }, options.map(([value, text]) => h("option", { value }, text)));
  return h("input", { name, type, inputmode: number?.mode, autocomplete: "off", spellcheck: "false" });
}

/** Gives `{element, update}`. It calls `redraw` when the list is to be read again. */
export function filters(redraw) {
  const controls = FIELDS.map(control);
  const labels = FIELDS.map(({ label }, index) => h("label", null, label, controls[index]));
  const clear = h("a", null, "Clear");
  const chips = h("div.chips");
  const element = h("div", { role: "search" }, h("div.controls.filters", null, labels, clear), chips);
  let pause = null;
  let typingIn = null;

  function redrawAfter(milliseconds) {
    clearTimeout(pause);
    pause = setTimeout(() => {
      if (element.isConnected) redraw();
    }, milliseconds);
  }

  element.addEventListener("input", ({ target }) => {
    // The back button undoes all that was typed into a box in one go, and not a letter at a time.
    const isBox = target.matches("input");
    remember({ [target.name]: target.value, after: null }, { newEntry: target !== typingIn });
    typingIn = isBox ? target : null;
    redrawAfter(isBox ? TYPING_PAUSE_MS : 0);
  });
  element.addEventListener("keydown", ({ key, target }) => {
    if (key !== "Enter" || !target.matches("input")) return;
    typingIn = null;
    redrawAfter(0);
  });
  element.addEventListener("focusout", () => (typingIn = null));

  function update(params) {
    FIELDS.forEach((field, index) => {
      const text = params[field.name] ?? "";
      if (controls[index].value !== text) {
        controls[index].value = text; // Only a link or the back button makes them differ.
        typingIn = null;
      }
      controls[index].setAttribute("aria-invalid", isMistyped(field, params));
    });
    const cleared = changing(Object.fromEntries([...NAMES, "after"].map((name) => [name, null])));
    for (const [name, value] of Object.entries(cleared)) {
      if (isFiltered(params)) clear.setAttribute(name, value);
      else clear.removeAttribute(name);
    }
    const chip = (name) => h("a.tag", { ...changing({ [name]: null, after: null }), title: "Remove" }, `${name} ${params[name]} ✕`);
    put(chips, EXACT.filter((name) => params[name]).map(chip));
  }

  return { element, update };
}
