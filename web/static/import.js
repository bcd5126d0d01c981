// The page that imports a personnel system's CSV file: map its columns, preview, then apply.

import { formatFault, requestJson, showSyncStatus } from "./api.js";
import {
  createActionBar,
  createBadge,
  createButton,
  createCard,
  createCheckbox,
  createElement,
  createEmptyState,
  createField,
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
import { formatCount, formatRuleDate } from "./format.js";
import {
  buildMapping,
  guessTarget,
  MAPPABLE_TARGETS,
  NEW_PERSON,
  SKIP,
  TARGET_LABELS,
  VALUE_OPTIONS_BY_TARGET,
} from "./import-mapping.js";

// The settings are persisted in local storage for the next import.
const MAPPING_STORAGE_KEY = "rangegate-import";
const FILE_FORMAT_STORAGE_KEY = "rangegate-import-format";
const PAGE_SIZE = 200;
const DATE_ORDER_OPTIONS = [
  ["", "Refuse it"],
  ["dmy", "1 February"],
  ["mdy", "2 January"],
];
const ENCODING_OPTIONS = [
  ["utf-8", "UTF-8"],
  ["cp1252", "Windows (Western)"],
  ["cp1250", "Windows (Central European)"],
  ["utf-16", "UTF-16"],
];

/** Renders `items` with `renderCells`, PAGE_SIZE rows at a time. */
function renderPagedTable(headings, items, renderCells) {
  const table = createTable(headings, []);
  const moreButton = createButton("Show more", appendPage);
  function appendPage() {
    const body = table.tBodies[0];
    const pageItems = items.slice(body.rows.length, body.rows.length + PAGE_SIZE);
    body.append(...pageItems.map((item) => createRow(renderCells(item))));
    moreButton.hidden = body.rows.length >= items.length;
  }
  appendPage();
  return [table, moreButton];
}

function renderDifference(rule, values, isWidened) {
  const isDate = /_(from|until)$/.test(rule);
  const [oldValue, newValue] = values.map((value) =>
    value && isDate ? formatRuleDate(value) : (value ?? "none"),
  );
  return createElement(
    "p",
    {},
    createSmallText(`${TARGET_LABELS[rule]}: ${oldValue} → `),
    isWidened ? createElement("b", {}, newValue) : newValue,
  );
}

function renderChangeBadge(change) {
  if (change.new) return createBadge("New", "good");
  if (change.rules.enabled) {
    const [, newValue] = change.rules.enabled;
    return newValue === "no"
      ? createBadge("Disabled", "bad")
      : createBadge("Enabled again", "warn");
  }
  return change.widened.length
    ? createBadge("More access", "warn")
    : createBadge("Changed", "accent");
}

export function renderImportPage(page, { signal }) {
  const fileFormat = JSON.parse(localStorage.getItem(FILE_FORMAT_STORAGE_KEY) ?? "{}");
  const fileInput = createInput("file", { type: "file", accept: ".csv,.tsv,.txt" });
  const dateOrderSelect = createSelect("dates", DATE_ORDER_OPTIONS, fileFormat.dates);
  const encodingSelect = createSelect("encoding", ENCODING_OPTIONS, fileFormat.encoding);
  const addCheckbox = createCheckbox("add", "Add people who are not here yet", { checked: true });
  const enableCheckbox = createCheckbox("enable", "Let the file enable people who are disabled");
  const columnsSection = createElement("div");
  const previewSection = createElement("div", { className: "stack" });
  const savedMappings = new Map(JSON.parse(localStorage.getItem(MAPPING_STORAGE_KEY) ?? "[]"));
  const rowDecisions = new Map(); // by row number: SKIP, NEW_PERSON or a person's id
  let columns = null; // each has a `target`, and a `valueMap` from cell text to mapped value

  function sendImport(extraFields, requestSignal = undefined) {
    const fields = {
      file: fileInput.files[0],
      mapping: JSON.stringify(buildMapping(columns ?? [], rowDecisions)),
      add: addCheckbox.control.checked,
      enable: enableCheckbox.control.checked,
      encoding: encodingSelect.value,
      ...extraFields,
    };
    const body = new FormData();
    for (const [name, value] of Object.entries(fields)) body.append(name, value);
    if (dateOrderSelect.value) body.append("dates", dateOrderSelect.value);
    return requestJson("POST", "roster", { body, signal: requestSignal });
  }

  function renderValueMap(column) {
    if (!MAPPABLE_TARGETS.includes(column.target)) {
      return createSmallText(column.values.slice(0, 3).join(", "));
    }
    const options = VALUE_OPTIONS_BY_TARGET[column.target];
    const fields = column.values.map((cell) => {
      const mappedValue = column.valueMap.get(cell) ?? "";
      const control = options
        ? createSelect("", [["", "as written"], ...options], mappedValue)
        : createInput("", { value: mappedValue, placeholder: "as written" });
      control.onchange = () => {
        column.valueMap.set(cell, control.value);
        loadPreview();
      };
      return createField(`“${cell}” means`, control);
    });
    return createElement("div", { className: "meanings" }, fields);
  }

  function renderColumnCells(column) {
    const targetSelect = createSelect("", Object.entries(TARGET_LABELS), column.target);
    targetSelect.ariaLabel = `Column ${column.heading}`;
    targetSelect.onchange = () => {
      column.target = targetSelect.value;
      column.valueMap = new Map();
      updateColumnsSection();
      loadPreview();
    };
    return [createName(column.heading), targetSelect, renderValueMap(column)];
  }

  function updateColumnsSection() {
    const table = createTable(["Heading", "Is", "Values"], columns.map(renderColumnCells));
    setChildren(columnsSection, createCard("2. What its columns are", table));
  }

  /** The server lists all of a column's values only once it is mapped to a mappable target. */
  function updateColumnValues(serverColumns) {
    let hasNewValues = false;
    for (const column of columns) {
      const values = serverColumns.find(({ heading }) => heading === column.heading)?.values ?? [];
      if (values.length > column.values.length) {
        column.values = values;
        hasNewValues = true;
      }
    }
    if (hasNewValues) updateColumnsSection();
  }

  async function applyImport(previewDigest) {
    const result = await sendImport({ previewed: previewDigest }).catch((error) => {
      loadPreview();
      throw error;
    });
    for (const column of columns) {
      savedMappings.set(column.heading, [column.target, [...column.valueMap]]);
    }
    localStorage.setItem(MAPPING_STORAGE_KEY, JSON.stringify([...savedMappings]));
    const problems = formatCount(result.problems.length, "problem");
    showSyncStatus(`Imported: ${result.changed} changed, ${problems}.`, result);
    location.hash = "#people";
  }

  function setRowDecision(rowNumber, decision) {
    if (decision) rowDecisions.set(rowNumber, decision);
    else rowDecisions.delete(rowNumber);
    return loadPreview();
  }

  function renderSkipButton(rowNumber) {
    const button = createButton("Skip", () => setRowDecision(rowNumber, SKIP));
    button.ariaLabel = `Skip row ${rowNumber}`;
    return button;
  }

  function renderCandidateSelect(rowNumber, candidates) {
    const options = candidates.map(({ id, name, staff_number: staffNumber }) => [
      id,
      `${name}, ${staffNumber ? `No. ${staffNumber}` : id}`,
    ]);
    const select = createSelect("", [
      ["", "This row is about…"],
      ...options,
      [NEW_PERSON, "A new person"],
    ]);
    select.ariaLabel = `Person in row ${rowNumber}`;
    select.onchange = () => setRowDecision(rowNumber, select.value);
    return select;
  }

  function renderProblemCells({ row: rowNumber, faults, candidates }) {
    return [
      `row ${rowNumber}: ${faults.map(formatFault).join("; ")}`,
      createActionBar(
        candidates && renderCandidateSelect(rowNumber, candidates),
        renderSkipButton(rowNumber),
      ),
    ];
  }

  function renderChanges(changes) {
    return renderPagedTable(["Person", "Change", "Row", "Rules", ""], changes, (change) => [
      [
        createName(change.person),
        change.name_in_file && createSmallText(` in the file: ${change.name_in_file}`),
      ],
      renderChangeBadge(change),
      createSmallText(`row ${change.row}`),
      Object.entries(change.rules).map(([rule, values]) =>
        renderDifference(rule, values, change.widened.includes(rule)),
      ),
      createActionBar(renderSkipButton(change.row)),
    ]);
  }

  function renderWideningsCard(widenings) {
    const title = `${formatCount(widenings.length, "change widens", "changes widen")} access`;
    const card = createCard(
      [title, createBadge("Check each one", "warn")],
      renderChanges(widenings),
    );
    card.id = "widenings";
    return card;
  }

  function renderApplyBar({
    changes,
    unchanged: unchangedCount,
    summary_rows: summaryRows,
    digest,
  }) {
    const undoButtons = [...rowDecisions].map(([rowNumber, decision]) =>
      createButton(
        `Row ${rowNumber} ${decision === SKIP ? "skipped" : "confirmed"} ✕`,
        () => setRowDecision(rowNumber, null),
        "chip",
      ),
    );
    return createElement(
      "div",
      { className: "filters" },
      changes.length > 0 &&
        createButton(
          `Apply ${formatCount(changes.length, "change")}`,
          () => applyImport(digest),
          "primary",
        ),
      undoButtons,
      createSmallText(
        `${unchangedCount} unchanged`,
        summaryRows.length > 0 && `; skipped as totals: row ${summaryRows.join(", ")}`,
      ),
    );
  }

  function updatePreviewSection(plan) {
    const {
      changes,
      row_problems: problems,
      unknown_leavers: unknownLeavers,
      kept_disabled: keptDisabled,
    } = plan;
    const widenings = changes.filter((change) => change.widened.length);
    const otherChanges = changes.filter((change) => !change.widened.length);
    setChildren(
      previewSection,
      problems.length > 0 &&
        createCard(
          [formatCount(problems.length, "problem"), createBadge("These rows are left out", "warn")],
          createElement(
            "div",
            { className: "problems" },
            renderPagedTable(["Problem", ""], problems, renderProblemCells),
          ),
        ),
      unknownLeavers.length > 0 &&
        createCard(
          `${formatCount(unknownLeavers.length, "leaver")} matching nobody here`,
          createElement(
            "p",
            {},
            "Check that none of them is here under another name: ",
            unknownLeavers.join(", "),
          ),
        ),
      keptDisabled.length > 0 &&
        createCard(
          `${formatCount(keptDisabled.length, "person stays", "people stay")} disabled`,
          createElement("p", {}, "The file says that they are active: ", keptDisabled.join(", ")),
        ),
      widenings.length > 0 && renderWideningsCard(widenings),
      createCard(
        widenings.length ? "3. What else will change" : "3. What will change",
        renderApplyBar(plan),
        otherChanges.length
          ? renderChanges(otherChanges)
          : createEmptyState(changes.length ? "Nothing else." : "Nothing would change."),
      ),
    );
  }

  function initializeColumn(column) {
    const [savedTarget, savedValues] = savedMappings.get(column.heading) ?? [];
    return { ...column, target: guessTarget(column, savedTarget), valueMap: new Map(savedValues) };
  }

  const loadPreview = makeRestartable(signal, async (requestSignal) => {
    const selectedFormat = { dates: dateOrderSelect.value, encoding: encodingSelect.value };
    localStorage.setItem(FILE_FORMAT_STORAGE_KEY, JSON.stringify(selectedFormat));
    if (!fileInput.files.length) return;
    setChildren(previewSection, createCard(null, createEmptyState("Reading…")));
    try {
      if (!columns) {
        const unmappedPlan = await sendImport({ dry_run: true }, requestSignal);
        columns = unmappedPlan.columns
          .filter((column) => column.heading.trim())
          .map(initializeColumn);
        updateColumnsSection();
      }
      const plan = await sendImport({ dry_run: true }, requestSignal);
      updateColumnValues(plan.columns);
      updatePreviewSection(plan);
    } catch (error) {
      if (requestSignal.aborted) return;
      setChildren(
        previewSection,
        createElement("p", { className: "warning", role: "alert" }, error.message),
      );
    }
  });

  function reloadFile() {
    columns = null;
    rowDecisions.clear();
    setChildren(columnsSection);
    loadPreview();
  }

  fileInput.onchange = reloadFile;
  encodingSelect.onchange = reloadFile;
  for (const control of [dateOrderSelect, addCheckbox, enableCheckbox]) {
    control.onchange = () => loadPreview();
  }
  setChildren(
    page,
    createLink("#people", "‹ People", "back"),
    createHeader("Import"),
    createCard(
      "1. The file",
      createElement(
        "div",
        { className: "pair" },
        createField("CSV file", fileInput),
        createField("Read 01/02/2027 as", dateOrderSelect),
        createField("Encoding", encodingSelect),
      ),
      addCheckbox,
      enableCheckbox,
    ),
    columnsSection,
    previewSection,
  );
}
