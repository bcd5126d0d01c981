// Maps the columns, cells and rows of an imported CSV file to roster fields and people.

export const TARGET_LABELS = {
  "": "Ignore",
  person: "Name",
  first_name: "First name",
  middle_name: "Middle name",
  last_name: "Last name",
  staff_number: "Staff number",
  leaver: "Has left",
  enabled: "Enabled",
  group: "Group",
  card: "Card",
  valid_from: "First day",
  valid_until: "Last day",
  retain_until: "Erase after",
  checkpoints: "Doors",
  schedule: "Hours",
  time_zone: "Time zone",
  person_id: "rangegate's id",
};
export const MAPPABLE_TARGETS = ["leaver", "enabled", "group", "checkpoints", "schedule"];
export const VALUE_OPTIONS_BY_TARGET = {
  leaver: [
    ["yes", "has left"],
    ["no", "has not left"],
  ],
  enabled: [
    ["yes", "enabled"],
    ["no", "disabled"],
  ],
};
export const SKIP = "skip";
export const NEW_PERSON = "new";

export function guessTarget({ target, values }, savedTarget) {
  // If name parts were mapped to `person`, they would be joined in the file's column order.
  if (savedTarget === "person" && target?.endsWith("_name")) return target;
  return savedTarget ?? target ?? (values.some((value) => /^leaver$/i.test(value)) ? "leaver" : "");
}

/** Builds the `mapping` field of an import request. */
export function buildMapping(columns, rowDecisions) {
  const mappedColumns = columns.filter((column) => column.target);
  const decisions = [...rowDecisions];
  return {
    columns: mappedColumns.map((column) => [column.heading, column.target]),
    ignore: columns.filter((column) => !column.target).map((column) => column.heading),
    values: mappedColumns.flatMap((column) =>
      [...column.valueMap]
        .filter(([, mappedValue]) => mappedValue)
        .map(([cell, mappedValue]) => [column.target, cell, mappedValue]),
    ),
    skip: decisions.filter(([, decision]) => decision === SKIP).map(([rowNumber]) => rowNumber),
    matches: Object.fromEntries(decisions.filter(([, decision]) => decision !== SKIP)),
  };
}
