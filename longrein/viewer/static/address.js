// The page's state is its address, `#/view?name=value`, so that every state has a link and the back button works.

export function parse(hash) {
  const [, view, search] = hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(search)) };
}

export const currentAddress = () => parse(location.hash);

export function queryString(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== "")).toString();
}

export function link(view, params = {}) {
  const search = queryString(params);
  return `#/${view}${search && "?"}${search}`;
}

/** The address of this view with some parameters changed. Null removes one. */
function changed(changes) {
  const { view, params } = currentAddress();
  return link(view, { ...params, ...changes });
}

/** The attributes of a link to this view with some parameters changed. It keeps whatever is remembered later. */
export function changing(changes) {
  return { href: changed(changes), "data-changes": JSON.stringify(changes) };
}

export function go(changes) {
  location.hash = changed(changes);
}

/** Notes a change without drawing the view again. With `newEntry`, the back button undoes it. */
export function remember(changes, { newEntry = false } = {}) {
  if (newEntry) history.pushState(null, "", changed(changes));
  else history.replaceState(history.state, "", changed(changes));
  for (const anchor of document.querySelectorAll("a[data-changes]")) {
    anchor.setAttribute("href", changed(JSON.parse(anchor.dataset.changes)));
  }
}
