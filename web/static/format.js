// Formats times and access rules. Times are in the gallery's time zone, not the browser's.

const DATE_PARTS = { year: "numeric", month: "2-digit", day: "2-digit" };
const dateFormatCache = new Map();

// The read-only view cannot request the gallery's time zone, and keeps this default.
export let timeZone = Intl.DateTimeFormat().resolvedOptions().timeZone;

export function setTimeZone(zone) {
  timeZone = zone;
}

function getDateFormat(locale, options) {
  const cacheKey = JSON.stringify([locale, options]);
  if (!dateFormatCache.has(cacheKey)) {
    dateFormatCache.set(
      cacheKey,
      new Intl.DateTimeFormat(locale, { hourCycle: "h23", ...options }),
    );
  }
  return dateFormatCache.get(cacheKey);
}

/** Returns a function that formats a time with `options`, and returns an invalid one as it is. */
function createFormatter(options, locale = undefined) {
  return (time, zone = null) => {
    const date = new Date(time);
    if (Number.isNaN(date.getTime())) return time;
    return getDateFormat(locale, { ...options, timeZone: zone ?? timeZone }).format(date);
  };
}

const formatShortDateTime = createFormatter({ dateStyle: "medium", timeStyle: "short" });
const formatHourAndMinute = createFormatter({ timeStyle: "short" }, "en-GB");
export const formatTime = createFormatter({ timeStyle: "medium" });
export const formatDate = createFormatter({ dateStyle: "medium" });
export const formatDateTime = createFormatter({ dateStyle: "medium", timeStyle: "medium" });

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString()} ${count === 1 ? singular : plural}`;
}

/** Formats a rule's `time`, as a date alone if it is the start or end of a day in `zone`. */
export function formatRuleDate(time, zone = null) {
  const isDayBoundary = ["00:00", "23:59"].includes(formatHourAndMinute(time, zone));
  return isDayBoundary ? formatDate(time, zone) : formatShortDateTime(time, zone);
}

/** Returns the date of `time` in `zone`, plus `daysLater`, as the value of a date input. */
export function formatDateInput(time, daysLater = 0, zone = null) {
  const dateFormat = getDateFormat("en", { ...DATE_PARTS, timeZone: zone ?? timeZone });
  const parts = dateFormat.formatToParts(new Date(time));
  const { year, month, day } = Object.fromEntries(
    parts.map((part) => [part.type, Number(part.value)]),
  );
  if (year > 9999) return "9999-12-31";
  return new Date(Date.UTC(year, month - 1, day + daysLater)).toISOString().slice(0, 10);
}

export function formatDoors(checkpoints) {
  if (checkpoints === "all") return "All doors";
  if (checkpoints === "none") return "No doors";
  return checkpoints.replaceAll(",", ", ");
}

export function formatSchedule(rules) {
  return rules.schedule ? `${rules.schedule} (${rules.time_zone})` : "Any time";
}

// The fields of a person or group. Dates are in the time zone of its schedule, if it has one.
const FORMATTERS_BY_LABEL = {
  Name: (item) => item.name,
  Status: (item) => (item.enabled === false ? "Disabled" : "Enabled"),
  "Staff number": (item) => item.staff_number,
  Card: (item) => item.card,
  Group: (item) => item.group,
  Doors: (item) => formatDoors(item.checkpoints),
  Hours: formatSchedule,
  "First day": (item) => item.valid_from && formatRuleDate(item.valid_from, item.time_zone),
  "Last day": (item) => item.valid_until && formatRuleDate(item.valid_until, item.time_zone),
  "Erase after": (item) => item.retain_until && formatRuleDate(item.retain_until, item.time_zone),
  Face: (item) => item.views && formatCount(item.views, "view"),
};

/** Returns one line for each field that differs between two revisions of a person or group. */
export function listDifferences(previous, current) {
  return Object.entries(FORMATTERS_BY_LABEL)
    .map(([label, format]) => [label, format(previous) || "none", format(current) || "none"])
    .filter(([, oldValue, newValue]) => oldValue !== newValue)
    .map(([label, oldValue, newValue]) => `${label}: ${oldValue} → ${newValue}`);
}
