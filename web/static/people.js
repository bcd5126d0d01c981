// The page that lists and searches people.

import { buildUrl, downloadFile, getJson } from "./api.js";
import {
  createBadge,
  createButton,
  createCard,
  createElement,
  createEmptyState,
  createHeader,
  createInput,
  createLink,
  createName,
  createRow,
  createSelect,
  createSmallText,
  createTable,
  makeRestartable,
  setChildren,
} from "./dom.js";
import { editPerson } from "./edit.js";
import { enrollPerson } from "./enrollment.js";
import { formatCount, formatDoors, formatRuleDate } from "./format.js";

const PAGE_SIZE = 50;
const SUBSET_OPTIONS = [
  ["all", "Everybody"],
  ["visitors", "With an end date"],
  ["unscanned", "Not scanned"],
  ["disabled", "Disabled"],
];

function buildPersonUrl(personId) {
  return `#${buildUrl("person", { id: personId })}`;
}

export function renderPersonLink(personId, name) {
  return createLink(buildPersonUrl(personId), createName(name));
}

export function renderStatusBadge(person) {
  const now = new Date();
  const isExpired = [person.valid_until, person.retain_until].some(
    (end) => end && new Date(end) < now,
  );
  if (person.altered) return createBadge("Altered: check, then enable", "bad");
  if (!person.enabled) return createBadge("Disabled", "bad");
  if (isExpired) return createBadge("Expired", "bad");
  if (!person.views) return createBadge("Not scanned", "warn");
  if (person.checkpoints === "none") return createBadge("No doors", "warn");
  if (person.valid_from && new Date(person.valid_from) > now) {
    return createBadge(`From ${formatRuleDate(person.valid_from, person.time_zone)}`);
  }
  if (person.valid_until) {
    return createBadge(`Until ${formatRuleDate(person.valid_until, person.time_zone)}`, "accent");
  }
  return createBadge("Active", "good");
}

function renderCells(person) {
  const identifiers = [
    person.staff_number && `No. ${person.staff_number}`,
    person.card && `Card ${person.card}`,
  ];
  return [
    renderPersonLink(person.id, person.name),
    renderStatusBadge(person),
    person.group ?? formatDoors(person.checkpoints),
    identifiers.filter(Boolean).join(" · "),
  ];
}

async function addPerson({ isVisitor }) {
  const result = await editPerson(null, { isVisitor });
  if (!result) return;
  if (result.shouldScan) await enrollPerson(result.person);
  location.hash = buildPersonUrl(result.person.id);
}

export async function renderPeoplePage(page, { query, signal, hasRole }) {
  const searchInput = createInput("search", {
    type: "search",
    dir: "auto",
    maxLength: 256,
    placeholder: "Search name, staff number or card",
    "aria-label": "Search people",
  });
  const subsetSelect = createSelect("subset", SUBSET_OPTIONS);
  subsetSelect.ariaLabel = "Show";
  const countText = createSmallText();
  const list = createElement("div");
  const moreButton = createButton("Show more", () => loadPeople(list.querySelector("tbody")));
  moreButton.hidden = true;

  // Appends the next page to `tableBody`, or without one replaces the list with the first page.
  const loadPeople = makeRestartable(signal, async (requestSignal, tableBody) => {
    const offset = tableBody?.rows.length ?? 0;
    const filters = { search: searchInput.value, subset: subsetSelect.value, group: query.group };
    const response = await getJson(
      "people",
      { ...filters, offset, limit: PAGE_SIZE },
      requestSignal,
    );
    const rows = response.people.map(renderCells);
    if (tableBody) {
      tableBody.append(...rows.map(createRow));
    } else if (rows.length) {
      setChildren(list, createTable(["Name", "Status", "Group or doors", "Numbers"], rows));
    } else {
      setChildren(list, createEmptyState("Nobody was found."));
    }
    countText.textContent = formatCount(response.total, "person", "people");
    moreButton.hidden = offset + rows.length >= response.total;
  });

  const actions = hasRole("reception") && [
    createButton("Add person", () => addPerson({ isVisitor: false }), "primary"),
    createButton("Add visitor", () => addPerson({ isVisitor: true })),
    createLink("#import", "Import", "button"),
    createButton("Export", () => downloadFile("roster", {}, "roster.csv")),
  ];
  const groupChip =
    query.group && createLink("#people", ["Group ", createName(query.group), " ✕"], "chip");
  const filterBar = createElement(
    "div",
    { className: "filters" },
    searchInput,
    subsetSelect,
    groupChip,
    countText,
  );
  searchInput.oninput = () => loadPeople();
  subsetSelect.onchange = () => loadPeople();
  setChildren(page, createHeader("People", actions), createCard(null, filterBar, list, moreButton));
  await loadPeople();
}
