// The REST API client. The session token is stored per tab, and discarded with it.

import { createElement, showNotice } from "./dom.js";

export const PRECONDITION_FAILED = 412;
const TOKEN_STORAGE_KEY = "rangegate-session";
// By error code: the console's advice, which replaces the command line's after the cause.
const ADVICE_BY_CODE = {
  face_already_enrolled: "; for a twin, tick “Has a twin”",
  different_person: "; to give this name a new face, tick “Replace”",
  not_enrolled: "; to add them, tick “Add people who are not here yet”",
  date_order_required: ", or choose how dates are written",
  wrong_encoding: ", or choose its encoding",
  retention_date_passed: "; to erase the person now, use Erase",
};

export const session = {
  get token() {
    return sessionStorage.getItem(TOKEN_STORAGE_KEY);
  },
  set token(token) {
    if (token) sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
    else sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  },
};

/** Formats an error body. A `code` without console advice keeps its whole `detail`, if any. */
export function formatFault({ code, cause, detail = cause }) {
  return Object.hasOwn(ADVICE_BY_CODE, code) ? cause + ADVICE_BY_CODE[code] : detail;
}

/** Appends `query` to `path`, omitting null, undefined and empty values. */
export function buildUrl(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return parameters.length ? `${path}?${new URLSearchParams(parameters)}` : path;
}

export function buildItemPath(collection, name) {
  return `${collection}/${encodeURIComponent(name)}`;
}

/**
 * @typedef {object} RequestOptions
 * @property {Record<string, unknown>} [query]
 * @property {any} [body] Sent as JSON, unless it is a FormData.
 * @property {AbortSignal} [signal]
 * @property {string} [etag] Sent as `If-Match`.
 * @property {boolean} [createOnly] Fail with status 412 if the item exists.
 * @property {string} [token] Defaults to the session's.
 */

/** @param {RequestOptions} options */
async function sendRequest(method, path, options = {}) {
  const { query, body, signal, etag, createOnly, token = session.token } = options;
  const isJson = body && !(body instanceof FormData);
  /** @type {Record<string, string>} */
  const headers = {};
  if (token) headers.Authorization = `Bearer ${token}`;
  if (etag) headers["If-Match"] = `"${etag}"`;
  if (createOnly) headers["If-None-Match"] = "*";
  if (isJson) headers["Content-Type"] = "application/json";

  const request = { method, headers, body: isJson ? JSON.stringify(body) : body, signal };
  const response = await fetch(buildUrl(`/api/v1/${path}`, query), request).catch((error) => {
    throw signal?.aborted ? error : new Error("The console is not answering.");
  });
  if (response.ok) return response;

  if (response.status === 401 && token) dispatchEvent(new Event("signedout"));
  const fault = await response.json().catch(() => ({ detail: response.statusText }));
  const message = formatFault(fault).replace(/^./, (letter) => letter.toUpperCase());
  throw Object.assign(new Error(message), { status: response.status, code: fault.code });
}

/** @param {RequestOptions} [options] */
export async function requestJson(method, path, options) {
  const response = await sendRequest(method, path, options);
  return response.status === 204 ? null : response.json();
}

/** @param {AbortSignal} [signal] */
export function getJson(path, query = {}, signal = undefined) {
  return requestJson("GET", path, { query, signal });
}

/** Returns an object URL for the response body, which the caller must revoke. */
export async function fetchObjectUrl(path, query) {
  const response = await sendRequest("GET", path, { query });
  return URL.createObjectURL(await response.blob());
}

export async function downloadFile(path, query, fileName) {
  const href = await fetchObjectUrl(path, query);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Confirms a change with `text`, and warns of the doors that have not received it yet. */
export function showSyncStatus(text, response) {
  showNotice(text);
  const laggingDoors = Object.keys(response.doors_behind);
  if (laggingDoors.length) showNotice(`Not yet at ${laggingDoors.join(", ")}. See Doors.`, "warn");
}
