// The page that shows each door's health.

import { buildUrl, getJson, requestJson } from "./api.js";
import {
  createActionBar,
  createBadge,
  createButton,
  createCard,
  createDescriptionList,
  createElement,
  createField,
  createHeader,
  createLink,
  createName,
  createSelect,
  createSubmitButton,
  openFormDialog,
  setChildren,
  sleep,
} from "./dom.js";
import { formatCount, formatDateTime, timeZone } from "./format.js";

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 4000;
const STATE_BADGES = {
  ready: ["✓ Ready", "good"],
  degraded: ["⚠ Degraded", "warn"],
  stopped: ["✕ Stopped", "bad"],
  silent: ["✕ Not answering", "bad"],
};

function renderDoorCard(door) {
  const [label, tone] = door.stoppage ? [`✕ ${door.stoppage}`, "bad"] : STATE_BADGES[door.state];
  const query = { door: door.name };
  return createCard(
    [createName(door.name), createBadge(label, tone)],
    door.problem && createElement("p", { className: "warning" }, door.problem),
    createDescriptionList([
      door.people !== null && ["Recognises", formatCount(door.people, "person", "people")],
      door.decisions_this_hour !== null && [
        "Last hour",
        `${door.accepts_this_hour} of ${door.decisions_this_hour} accepted`,
      ],
      door.last_decision && ["Last decision", formatDateTime(door.last_decision)],
      door.sync && ["Server", door.up_to_date ? door.sync : `${door.sync}, and lacks changes`],
      ...door.aim.map(({ what: metric, found: value, remedy }) => [
        `Face ${metric}`,
        remedy ? `⚠ ${value}: ${remedy}` : `✓ ${value}`,
      ]),
      !door.linked && ["Live view", "Not linked to this console"],
    ]),
    createActionBar(
      door.linked && createLink(`#${buildUrl("live", query)}`, "Live", "button"),
      createLink(`#${buildUrl("history", query)}`, "History", "button"),
      door.linked && createLink(`display#${new URLSearchParams(query)}`, "Display", "button"),
    ),
  );
}

function editTimeZone() {
  const zoneNames = [...new Set([timeZone, "UTC", ...Intl.supportedValuesOf("timeZone")])].sort();
  const options = zoneNames.map((zoneName) => [zoneName, zoneName]);
  const field = createField(
    "Time zone",
    createSelect("time_zone", options, timeZone),
    "Dates in forms and imports are read in it, and times are shown in it. " +
      "Stored dates and hours do not move.",
  );
  const saveSettings = (body) => requestJson("PATCH", "settings", { body });
  return openFormDialog("Time zone", field, createSubmitButton("Save"), saveSettings);
}

export async function renderDoorsPage(page, { signal, hasRole, refreshPage }) {
  const list = createElement("div");
  const timeZoneButton = createButton(`Time zone: ${timeZone}`, () =>
    editTimeZone().then(refreshPage),
  );
  setChildren(page, createHeader("Doors", hasRole("administrator") && timeZoneButton), list);
  let renderedJson;
  while (!signal.aborted) {
    const requestSignal = AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]);
    const response = await getJson("doors", {}, requestSignal).catch((error) => ({
      doors: [],
      problem: requestSignal.aborted ? "The console is not answering." : error.message,
    }));
    const json = JSON.stringify(response);
    if (json !== renderedJson) {
      renderedJson = json;
      setChildren(
        list,
        response.problem &&
          createElement("p", { className: "warning", role: "alert" }, `⚠ ${response.problem}`),
        createElement("div", { className: "cards" }, response.doors.map(renderDoorCard)),
      );
    }
    await sleep(POLL_INTERVAL_MS);
  }
}
