// Conditional requests, and the warning shown when another operator changed the item first.

import { getJson, PRECONDITION_FAILED, requestJson } from "./api.js";
import { createElement } from "./dom.js";
import { listDifferences } from "./format.js";

export class ConflictError extends Error {
  constructor(previous, current) {
    const differences = listDifferences(previous, current);
    super(`Not saved: somebody else changed this first. ${differences.join("; ")}`);
    this.current = current;
    this.differences = differences;
  }
}

/** Sends the request only if `item`, which was read from `path`, is still the current revision. */
export async function sendIfUnchanged(method, path, item, options = {}) {
  try {
    return await requestJson(method, path, { ...options, etag: item.etag });
  } catch (error) {
    if (error.status === PRECONDITION_FAILED) throw new ConflictError(item, await getJson(path));
    throw error;
  }
}

/** Turns a ConflictError into a result, so that a submit handler closes its stale form. */
export function returnConflict(error) {
  if (error instanceof ConflictError) return error;
  throw error;
}

export function renderConflict(conflict) {
  if (!conflict) return null;
  const items = conflict.differences.map((difference) => createElement("li", {}, difference));
  return createElement(
    "div",
    { className: "warning", role: "alert" },
    createElement("p", {}, "Not saved: somebody else changed this first."),
    createElement("ul", {}, items),
    createElement(
      "p",
      {},
      "The form now shows their version. Repeat your change if it still applies.",
    ),
  );
}
