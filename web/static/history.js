// The page that searches the audit log of all doors.

import {
  buildItemPath,
  buildUrl,
  downloadFile,
  getJson,
  requestJson,
  showSyncStatus,
} from "./api.js";
import {
  createBadge,
  createButton,
  createCard,
  createElement,
  createEmptyState,
  createField,
  createHeader,
  createInput,
  createName,
  createRow,
  createSelect,
  createSmallText,
  createSubmitButton,
  createTable,
  makeRestartable,
  openFormDialog,
  setChildren,
  showNotice,
} from "./dom.js";
import {
  formatCount,
  formatDateInput,
  formatDateTime,
  formatRuleDate,
  timeZone,
} from "./format.js";

const NOT_FOUND = 404;
const PAGE_SIZE = 50;
const RESULT_BADGES = {
  accepted: ["✓ Accepted", "good"],
  denied: ["✕ Not allowed", "warn"],
  rejected: ["✕ Rejected", "bad"],
  change: ["Change", "accent"],
};
const CHANGE_LABELS = {
  add: "Added",
  enroll: "Scanned",
  update: "Given new views",
  rules: "Rules changed",
  rename: "Renamed",
  template_update: "Door added a view",
  template_reset: "Added views discarded",
  suspected_attack: "Suspected attack with their picture",
  remove: "Erased",
  anonymise: "Anonymised",
  settings: "Settings changed",
  download: "Data downloaded",
  inspect: "Scan inspected",
  group: "Group saved",
  group_remove: "Group removed",
  operator_add: "Operator added",
  operator_revoke: "Operator revoked",
  operator_password: "Password changed",
};
const UNNAMED_PERSON_LABELS = {
  accepted: "Erased person",
  denied: "Erased person",
  rejected: "Not identified",
  change: "–",
};
const LITERAL_LABELS = { true: "yes", false: "no", null: "none" };
const FILTER_LABELS = {
  search: "Person",
  door: "Door",
  result: "Result",
  since: "From",
  until: "To",
};

export function renderResult(entry) {
  const [label, tone] = RESULT_BADGES[entry.result];
  return [createBadge(label, tone), entry.source === "replay" && createSmallText(" replay")];
}

/** Confirms an erasure with `text`, and warns of any data that remains. */
export function showErasureStatus(text, erasure) {
  showSyncStatus(text, erasure);
  if (erasure.still_named) {
    const records = formatCount(erasure.still_named, "older record");
    showNotice(`${records} cannot be changed, and will expire.`, "warn");
  }
  for (const copy of erasure.remains) showNotice(`Out of reach: ${copy}.`, "warn");
}

function formatRuleValue(value) {
  const isTimestamp = /^\d{4}-\d\d-\d\dT/.test(value);
  return isTimestamp ? formatRuleDate(value) : (LITERAL_LABELS[value] ?? value);
}

function renderChange({ reason, detail, by: author }) {
  const ruleChanges = Object.entries(detail)
    .filter(([, change]) => change?.to !== undefined)
    .map(
      ([rule, { from, to }]) =>
        `${rule.replace("_", " ")} ${formatRuleValue(from)} → ${formatRuleValue(to)}`,
    );
  const notes = [
    detail.operator,
    detail.name,
    detail.former_name && `was ${detail.former_name}`,
    ...ruleChanges,
  ].filter(Boolean);
  return [
    CHANGE_LABELS[reason] ?? reason,
    author && ` by ${author}`,
    notes.length > 0 && createSmallText(` ${notes.join("; ")}`),
  ];
}

function renderDetails(entry) {
  if (entry.result === "change") return renderChange(entry);
  if (entry.result !== "accepted") return entry.says;
  return entry.card ? createSmallText(`Card ${entry.card}`) : null;
}

export async function renderHistoryPage(page, { query, signal, hasRole }) {
  const { doors } = await getJson("doors", {}, signal);
  const resultOptions = [
    ["", "All decisions"],
    ["accepted", "Accepted"],
    ["refused", "Turned away"],
    ["denied", "Not allowed"],
  ];
  if (hasRole("administrator")) resultOptions.push(["change", "Changes"]);
  const doorOptions = [["", "All doors"], ...doors.map(({ name }) => [name, name])];
  const controls = {
    search: createInput("search", {
      type: "search",
      dir: "auto",
      maxLength: 256,
      placeholder: "Any name",
      value: query.search ?? "",
    }),
    door: createSelect("door", doorOptions, query.door),
    result: createSelect("result", resultOptions, query.result),
    since: createInput("since", { type: "date", max: "9999-12-31", value: query.since ?? "" }),
    until: createInput("until", { type: "date", max: "9999-12-31", value: query.until ?? "" }),
  };
  const countText = createSmallText();
  const list = createElement("div");
  const personChip = createElement("button", {
    className: "chip",
    onclick: () => filterByPerson(null),
  });
  const moreButton = createButton("Show older", () => loadEntries(list.querySelector("tbody")));
  moreButton.hidden = true;
  const anonymizeButton = createButton("Anonymise", anonymizePerson, "chip risky");
  let personFilter, nextCursor;

  function getFilters() {
    const values = Object.entries(controls).map(([name, control]) => [name, control.value]);
    return { ...Object.fromEntries(values), person: personFilter };
  }

  function renderPerson(entry) {
    if (!entry.person) return createSmallText(UNNAMED_PERSON_LABELS[entry.result]);
    const onclick = () => filterByPerson(entry.person_id ?? entry.person);
    const properties = { className: "plain", title: "Show only this person", onclick };
    return [
      entry.result === "rejected" && createSmallText("probably "),
      createElement("button", properties, createName(entry.person)),
    ];
  }

  function renderCells(entry) {
    const time = createElement("time", {}, formatDateTime(entry.time));
    return [renderPerson(entry), renderResult(entry), time, entry.door, renderDetails(entry)];
  }

  // Appends the next page to `tableBody`, or without one replaces the list with the first page.
  const loadEntries = makeRestartable(signal, async (requestSignal, tableBody) => {
    if (!signal.aborted) history.replaceState(null, "", `#${buildUrl("history", getFilters())}`);
    const parameters = { ...getFilters(), before: tableBody ? nextCursor : null, limit: PAGE_SIZE };
    const response = await getJson("history", parameters, requestSignal);
    const rows = response.entries.map(renderCells);
    if (tableBody) {
      tableBody.append(...rows.map(createRow));
    } else if (rows.length) {
      setChildren(list, createTable(["Person", "Result", "Time", "Door", "Details"], rows));
    } else {
      setChildren(list, createEmptyState("Nothing was found."));
    }
    nextCursor = response.next;
    moreButton.hidden = !nextCursor;
    const records = formatCount(list.querySelectorAll("tbody tr").length, "record");
    countText.textContent = `${nextCursor ? "The latest " : ""}${records}, in ${timeZone} time`;
  });

  /** Shows only the person with the id or name `reference`, or everybody if it is null. */
  async function filterByPerson(reference) {
    personFilter = reference;
    personChip.hidden = !reference;
    controls.search.disabled = Boolean(reference);
    if (reference) controls.search.value = "";
    anonymizeButton.hidden = true;
    setChildren(personChip, "Only one person ✕");
    const lookup = reference
      ? getJson(buildItemPath("people", reference), {}, signal).catch((error) => error)
      : null;
    const [personOrError] = await Promise.all([lookup, loadEntries()]);
    if (!reference || personFilter !== reference) return;

    const isErased = personOrError.status === NOT_FOUND;
    const personName = isErased
      ? list.querySelector(".name")?.getAttribute("title")
      : personOrError.name;
    if (personName) {
      setChildren(personChip, "Only ", createName(personName), isErased && " (erased)", " ✕");
    }
    anonymizeButton.hidden = !(isErased && personName && hasRole("administrator"));
  }

  async function anonymizePerson() {
    const warning = createElement(
      "p",
      {},
      "This takes the name and card of this erased person out of the history. It cannot be undone.",
    );
    const erasure = await openFormDialog(
      "Anonymise",
      warning,
      createSubmitButton("Anonymise", { className: "danger" }),
      () =>
        requestJson("DELETE", buildItemPath("people", personFilter), {
          query: { anonymise: true },
        }),
    );
    if (!erasure) return;
    showErasureStatus("Anonymised.", erasure);
    await filterByPerson(null);
  }

  /** The offsets are in days from today. */
  function createDateRangeButton(text, startOffset, endOffset = startOffset) {
    function selectDateRange() {
      controls.since.value = formatDateInput(Date.now(), startOffset);
      controls.until.value = formatDateInput(Date.now(), endOffset);
      return loadEntries();
    }
    return createButton(text, selectDateRange, "chip");
  }

  const filterForm = createElement(
    "div",
    { className: "search-form", oninput: () => loadEntries() },
    Object.entries(FILTER_LABELS).map(([name, label]) => createField(label, controls[name])),
  );
  const shortcuts = createElement(
    "div",
    { className: "filters" },
    createDateRangeButton("Today", 0),
    createDateRangeButton("Yesterday", -1),
    createDateRangeButton("Last 7 days", -6, 0),
    personChip,
    anonymizeButton,
    countText,
  );
  const exportCsv = () => downloadFile("history.csv", getFilters(), "history.csv");
  setChildren(
    page,
    createHeader("History", createButton("Export CSV", exportCsv)),
    createCard(null, filterForm, shortcuts, list, moreButton),
  );
  await filterByPerson(query.person ?? null);
}
