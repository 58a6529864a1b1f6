// Requests to the viewer's server.

import { queryString } from "./address.js";

/** A request that failed. Its status is 0 if no answer came. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may work later, as once the viewer has started again. */
  get isTransient() {
    return this.status === 0 || this.status === 401 || this.status >= 500;
  }
}

/** Gives the JSON of one of the routes in `app.py`, or throws an `ApiError`. */
export async function fetchJson(route, params = {}, signal = null) {
  let response;
  let text;
  try {
    response = await fetch(`api/${route}?${queryString(params)}`, { signal });
    text = await response.text();
  } catch {
    throw new ApiError("The viewer does not answer. This page tries again when it is back.", 0);
  }
  if (!response.ok) throw new ApiError(text, response.status);
  return JSON.parse(text);
}
