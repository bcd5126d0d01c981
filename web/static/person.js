// The page for one person: their details, actions, latest decisions and recordings.

import {
  buildItemPath,
  buildUrl,
  downloadFile,
  fetchObjectUrl,
  getJson,
  showSyncStatus,
} from "./api.js";
import { ConflictError, returnConflict, sendIfUnchanged } from "./conflicts.js";
import {
  createButton,
  createCard,
  createCheckbox,
  createDescriptionList,
  createElement,
  createEmptyState,
  createHeader,
  createLink,
  createName,
  createSmallText,
  createSubmitButton,
  createTable,
  openDialog,
  openFormDialog,
  setChildren,
  showNotice,
} from "./dom.js";
import { editPerson } from "./edit.js";
import { enrollPerson } from "./enrollment.js";
import {
  formatCount,
  formatDate,
  formatDateTime,
  formatDoors,
  formatRuleDate,
  formatSchedule,
} from "./format.js";
import { renderResult, showErasureStatus } from "./history.js";
import { renderStatusBadge } from "./people.js";

const MAX_ROWS = 10;
const ENABLE_DELAY_MS = 1500;

let lastDisabledAt = -ENABLE_DELAY_MS;

export async function renderPersonPage(page, { query, signal, hasRole, refreshPage }) {
  const person = await getJson(buildItemPath("people", query.id ?? query.name), {}, signal);
  const path = buildItemPath("people", person.id);
  const { entries } = await getJson("history", { person: person.id, limit: MAX_ROWS }, signal);

  /** Disabling only narrows access, so after a conflict it is retried on the current revision. */
  async function disablePerson(revision = person) {
    const body = { enabled: false };
    const result = await sendIfUnchanged("PATCH", path, revision, { body }).catch(returnConflict);
    if (result instanceof ConflictError) {
      const differences = result.differences.join("; ");
      showNotice(`Somebody else changed this person meanwhile. ${differences}`, "warn");
      return disablePerson(result.current);
    }
    lastDisabledAt = performance.now();
    showSyncStatus("Disabled.", result);
    refreshPage();
  }

  async function enablePerson() {
    try {
      const result = await sendIfUnchanged("PATCH", path, person, { body: { enabled: true } });
      showSyncStatus("Enabled.", result);
    } finally {
      refreshPage();
    }
  }

  /** This button replaces Disable, so it starts disabled to ignore a slow second click. */
  function renderEnableButton() {
    const enableButton = createButton("Enable", enablePerson);
    const remainingMs = lastDisabledAt + ENABLE_DELAY_MS - performance.now();
    enableButton.disabled = remainingMs > 0;
    setTimeout(() => {
      enableButton.disabled = false;
    }, remainingMs);
    return enableButton;
  }

  async function erasePerson() {
    const fields = [
      createElement(
        "p",
        {},
        "This erases the face, card, rules and recordings of ",
        createElement("b", {}, createName(person.name)),
        ". It cannot be undone. Earlier backups still hold them.",
      ),
      hasRole("administrator") &&
        createCheckbox("anonymise", "Also take their name and card out of the history"),
    ];
    const eraseButton = createSubmitButton("Erase", { className: "danger" });
    const result = await openFormDialog("Erase person", fields, eraseButton, (values) => {
      const options = { query: { anonymise: Boolean(values.anonymise) } };
      return sendIfUnchanged("DELETE", path, person, options).catch(returnConflict);
    });
    if (!result) return;
    if (result instanceof ConflictError) {
      const differences = result.differences.join("; ");
      showNotice(`Not erased: somebody else changed this person first. ${differences}`, "bad");
      return refreshPage();
    }
    showErasureStatus("Erased.", result);
    location.replace("#people");
  }

  const scanFace = () => enrollPerson(person).then(refreshPage);
  const downloadData = () =>
    downloadFile("disclosure", { person: person.id }, `${person.name}.zip`);
  const actions = hasRole("reception") && [
    person.views
      ? createButton("Add views", scanFace)
      : createButton("Scan face", scanFace, "primary"),
    createButton("Edit", () => editPerson(person).then(refreshPage)),
    person.enabled ? createButton("Disable", () => disablePerson()) : renderEnableButton(),
    hasRole("administrator") && createButton("Download data", downloadData),
    createButton("Erase", erasePerson, "risky"),
  ];
  const sidebar = createElement(
    "div",
    { className: "stack" },
    createCard("Details", renderDetails(person)),
  );
  const decisionsCard = createCard("Latest decisions", renderDecisions(person.id, entries));
  setChildren(
    page,
    createLink("#people", "‹ People", "back"),
    createHeader([createName(person.name), renderStatusBadge(person)], actions),
    createElement("div", { className: "columns narrow-first" }, sidebar, decisionsCard),
  );
  if (hasRole("administrator")) {
    sidebar.append(createCard("Recordings", await renderRecordings(person.id, signal)));
  }
}

function renderDecisions(personId, entries) {
  if (!entries.length) return createEmptyState("They have not come to a door yet.");
  const rows = entries.map((entry) => [
    createElement("time", {}, formatDateTime(entry.time)),
    renderResult(entry),
    entry.door,
    entry.result !== "accepted" && entry.says,
  ]);
  return [
    createTable(["Time", "Result", "Door", "Why"], rows),
    createLink(`#${buildUrl("history", { person: personId })}`, "All their history", "button"),
  ];
}

function renderConsent(consent) {
  if (!consent?.reference) return "None on record";
  return [consent.reference, " ", createSmallText(`${formatDate(consent.time)}, by ${consent.by}`)];
}

function renderDetails(person) {
  return createDescriptionList([
    ["Staff number", person.staff_number ?? "–"],
    ["Card", person.card ?? "–"],
    person.group && ["Group", person.group],
    ["Doors", formatDoors(person.checkpoints)],
    ["Hours", formatSchedule(person)],
    person.valid_from && ["First day", formatRuleDate(person.valid_from, person.time_zone)],
    person.valid_until && ["Last day", formatRuleDate(person.valid_until, person.time_zone)],
    person.retain_until && ["Erased after", formatRuleDate(person.retain_until, person.time_zone)],
    ["Face", person.views ? formatCount(person.views, "view") : "Not scanned yet"],
    ["Consent", renderConsent(person.consent)],
    ["Added", formatDate(person.enrolled)],
    person.former_names.length > 0 && ["Formerly", person.former_names.join(", ")],
    ["Id", createSmallText(person.id)],
  ]);
}

/** Lists the recorded rejects of `personId`, each with a button for its inspection sheet. */
export async function renderRecordings(personId, signal) {
  const { recordings, unreached: errorsByDoor } = await getJson(
    "recordings",
    { person: personId },
    signal,
  );
  const rejects = recordings.filter((recording) => recording.reason !== "match").slice(0, MAX_ROWS);
  const rows = rejects.map((recording) => [
    formatDateTime(recording.time),
    recording.door,
    createButton("Explain", () => openInspectionSheet(personId, recording)),
  ]);
  return [
    rows.length
      ? createTable(["Rejected", "Door", ""], rows)
      : createEmptyState("No reject of theirs is recorded. Recording is a setting of each door."),
    Object.values(errorsByDoor).map((message) =>
      createElement("p", { className: "small" }, `⚠ ${message}`),
    ),
  ];
}

async function openInspectionSheet(personId, { door, id }) {
  const dialog = openDialog(
    "Why this scan was rejected",
    createEmptyState("Comparing it with today's gallery…"),
  );
  dialog.classList.add("wide");
  try {
    const imageUrl = await fetchObjectUrl("recordings/sheet", { person: personId, door, id });
    dialog.addEventListener("close", () => URL.revokeObjectURL(imageUrl));
    const image = createElement("img", {
      src: imageUrl,
      alt: "The scan, its quality, and the evidence at each stage",
    });
    setChildren(dialog.body, createElement("div", { className: "sheet" }, image));
  } catch (error) {
    setChildren(dialog.body, createEmptyState(error.message));
  }
}
