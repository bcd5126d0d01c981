// The form that edits a person, and the access fields that the group form shares.

import { buildItemPath, getJson, requestJson, showSyncStatus } from "./api.js";
import { ConflictError, renderConflict, returnConflict, sendIfUnchanged } from "./conflicts.js";
import {
  createCheckbox,
  createElement,
  createField,
  createInput,
  createSelect,
  createSubmitButton,
  openFormDialog,
} from "./dom.js";
import { formatDateInput, timeZone } from "./format.js";

const DATE_FIELDS = ["valid_from", "valid_until", "retain_until"];
const FORM_FIELDS = ["name", "staff_number", "card", "group", ...DATE_FIELDS];
const SUGGESTED_SCHEDULES = [
  "mon-fri 08:00-18:00",
  "mon-fri 06:00-22:00",
  "mon-sat 07:00-20:00",
  "daily 22:00-06:00",
];
const DEFAULT_VISITOR_RETENTION_DAYS = 30;

function createFieldRow(...fields) {
  return createElement("div", { className: "pair" }, fields);
}

function createDataList(id, values) {
  const options = values.map((value) => new Option(value));
  return createElement("datalist", { id }, options);
}

/** Creates the door and schedule fields for `rules`. `getChanges()` returns the edited ones. */
export async function createAccessFields(rules) {
  const { doors, site: isSite } = await getJson("doors");
  const initialCheckpoints = rules.checkpoints ?? (isSite ? "none" : "all");
  const listedDoors = ["all", "none"].includes(initialCheckpoints)
    ? []
    : initialCheckpoints.split(",");
  const doorNames = [...new Set([...doors.map((door) => door.name), ...listedDoors])].sort();
  const allDoorsCheckbox = createCheckbox("", "All doors", {
    checked: initialCheckpoints === "all",
  });
  const doorCheckboxes = doorNames.map((name) =>
    createCheckbox("", name, { value: name, checked: listedDoors.includes(name) }),
  );
  const scheduleInput = createInput("", {
    value: rules.schedule ?? "",
    placeholder: "Any time",
    list: "usual-hours",
  });
  const zoneInput = createInput("", {
    value: rules.time_zone ?? timeZone,
    list: "zones",
    required: true,
  });
  const element = createElement(
    "fieldset",
    {},
    createElement(
      "div",
      { className: "field" },
      createElement("span", {}, "Doors"),
      createElement("div", { className: "checks" }, allDoorsCheckbox, doorCheckboxes),
    ),
    createFieldRow(
      createField("Hours", scheduleInput, "As in mon-fri 08:00-18:00"),
      createField("Time zone", zoneInput),
    ),
    createDataList("usual-hours", SUGGESTED_SCHEDULES),
    createDataList("zones", Intl.supportedValuesOf("timeZone")),
  );

  function updateDoorCheckboxes() {
    for (const { control } of doorCheckboxes) control.disabled = allDoorsCheckbox.control.checked;
  }

  function getChanges() {
    const changes = {};
    const checkedDoors = doorCheckboxes
      .filter(({ control }) => control.checked)
      .map(({ control }) => control.value);
    const checkpoints = allDoorsCheckbox.control.checked ? "all" : checkedDoors.join(",") || "none";
    if (checkpoints !== rules.checkpoints) changes.checkpoints = checkpoints;

    const schedule = scheduleInput.value.trim();
    const isZoneChanged = schedule !== "" && zoneInput.value !== rules.time_zone;
    if (schedule !== (rules.schedule ?? "") || isZoneChanged) {
      changes.schedule = schedule || "none";
      if (schedule) changes.time_zone = zoneInput.value;
    }
    return changes;
  }

  allDoorsCheckbox.onchange = updateDoorCheckboxes;
  updateDoorCheckboxes();
  return { element, getChanges };
}

/**
 * Edits `person`, or adds one if it is null. Resolves to `{ person, shouldScan }`, or to null if
 * cancelled. After a `conflict`, `person` is the other operator's revision, and `pendingEdits`
 * holds this operator's edits to the fields that the other left unchanged.
 */
export async function editPerson(
  person,
  { isVisitor = false, conflict = null, pendingEdits = {} } = {},
) {
  const [groups, accessFields] = await Promise.all([
    getJson("groups"),
    createAccessFields(person ?? {}),
  ]);
  const storedValues = getFormValues(person);
  const presetValues = isVisitor ? getVisitorDefaults() : pendingEdits;
  const createTextInput = (name, properties = {}) =>
    createInput(name, { value: presetValues[name] ?? storedValues[name], ...properties });
  const createDateInput = (name, required = false) =>
    createTextInput(name, { type: "date", required, max: "9999-12-31" });

  const groupNames = new Set(
    [...groups.map((group) => group.name), storedValues.group].filter(Boolean),
  );
  const groupOptions = [["", "None"], ...[...groupNames].map((name) => [name, name])];
  const groupSelect = createSelect("group", groupOptions, storedValues.group);
  function updateAccessFields() {
    const hasGroup = Boolean(groupSelect.value);
    accessFields.element.hidden = hasGroup;
    accessFields.element.disabled = hasGroup;
  }
  groupSelect.onchange = updateAccessFields;
  updateAccessFields();

  const nameInput = createTextInput("name", { required: true, maxLength: 256, dir: "auto" });
  const fields = [
    renderConflict(conflict),
    createField("Name", nameInput),
    createDuplicateNameWarning(nameInput, person),
    createFieldRow(
      !isVisitor && createField("Staff number", createTextInput("staff_number")),
      createField("Card", createTextInput("card", { inputMode: "numeric" })),
    ),
    createFieldRow(
      createField("First day", createDateInput("valid_from")),
      createField("Last day", createDateInput("valid_until", isVisitor)),
      createField("Erase after", createDateInput("retain_until")),
    ),
    createField("Group", groupSelect, "A group sets the doors and hours"),
    accessFields.element,
  ];
  const buttons = person
    ? createSubmitButton("Save")
    : [
        createSubmitButton("Save and scan", { name: "scan", value: "yes" }),
        createElement("button", {}, "Save"),
      ];
  const title = person ? "Edit person" : isVisitor ? "Add visitor" : "Add person";

  const submittedValues = {};
  const result = await openFormDialog(title, fields, buttons, async (values) => {
    if (!values.name.trim()) throw new Error("The name is empty.");
    const body = groupSelect.value ? {} : accessFields.getChanges();
    for (const [name, storedValue] of Object.entries(storedValues)) {
      submittedValues[name] = values[name]?.trim() ?? storedValue;
      if (submittedValues[name] !== storedValue) body[name] = submittedValues[name] || "none";
    }
    const response = await savePerson(person, body);
    if (response instanceof ConflictError) return response;
    showSyncStatus(person ? "Saved." : "Added.", response);
    return { person: response.person, shouldScan: Boolean(values.scan) };
  });
  if (!(result instanceof ConflictError)) return result;

  const currentValues = getFormValues(result.current);
  const retainedEdits = Object.entries(submittedValues).filter(
    ([name]) => currentValues[name] === storedValues[name],
  );
  return editPerson(result.current, {
    conflict: result,
    pendingEdits: Object.fromEntries(retainedEdits),
  });
}

/** Updates `person`, or adds one if it is null. Resolves to the response or a ConflictError. */
function savePerson(person, body) {
  if (!person) return requestJson("POST", "people", { body });
  const path = buildItemPath("people", person.id);
  return sendIfUnchanged("PATCH", path, person, { body }).catch(returnConflict);
}

function getVisitorDefaults() {
  return {
    valid_until: formatDateInput(Date.now()),
    retain_until: formatDateInput(Date.now(), DEFAULT_VISITOR_RETENTION_DAYS),
  };
}

/** Dates have no time of day, so the server reads them in the same time zone as an import's. */
function getFormValues(person) {
  function getValue(name) {
    if (!person?.[name]) return "";
    if (DATE_FIELDS.includes(name)) return formatDateInput(person[name], 0, person.time_zone);
    return person[name];
  }
  return Object.fromEntries(FORM_FIELDS.map((name) => [name, getValue(name)]));
}

/** Creates a paragraph that warns when somebody other than `person` has the name in `nameInput`. */
function createDuplicateNameWarning(nameInput, person) {
  const warning = createElement("p", { className: "warning", role: "status" });
  nameInput.oninput = async () => {
    const name = nameInput.value.trim();
    const response = name
      ? await getJson("people", { search: name, limit: 50 }).catch(() => null)
      : null;
    if (name !== nameInput.value.trim()) return;
    const isDuplicate = response?.people.some(
      (other) => other.id !== person?.id && other.name.toLowerCase() === name.toLowerCase(),
    );
    warning.textContent = isDuplicate
      ? "Somebody else has this name already. Save only if this is another person."
      : "";
  };
  return warning;
}
