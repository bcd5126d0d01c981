// The live page: one door's latest decision, its recent ones, and the last hour's statistics.

import { buildUrl, getJson } from "./api.js";
import {
  createBadge,
  createElement,
  createName,
  createRow,
  createSmallText,
  setChildren,
  sleep,
} from "./dom.js";
import { formatCount, formatDateTime, formatTime } from "./format.js";

const REQUEST_TIMEOUT_MS = 2000; // the server responds at least twice a second
const POLL_DELAY_MS = 50;
const RETRY_DELAY_MS = 500;
const LONG_NAME_LENGTH = 28;
const DELIVERY_LABELS = { live: "", replay: "Replay", expired: "Came late", caught_up: "History" };

function formatLatency(latencyMs) {
  return latencyMs === null ? "–" : `${latencyMs} ms`;
}

export function renderLivePage(page, { query, signal }) {
  const fetchUpdate = (parameters, requestSignal) => getJson("live", parameters, requestSignal);
  return runDashboard(page, query.door, signal, fetchUpdate);
}

export function renderReadOnlyPage(page) {
  async function fetchUpdate(parameters, signal) {
    const response = await fetch(buildUrl("events", parameters), { signal });
    if (response.ok) return response.json();
    throw Object.assign(new Error("Open the console's new address"), { status: response.status });
  }
  return runDashboard(page, null, new AbortController().signal, fetchUpdate);
}

/** Renders the dashboard of `door` in `page`, and polls `fetchUpdate` until `signal` aborts. */
async function runDashboard(page, door, signal, fetchUpdate) {
  const template = /** @type {HTMLTemplateElement} */ (document.getElementById("live-page"));
  page.append(template.content.cloneNode(true));
  const getElement = (id) => page.querySelector(`#${id}`);
  let view = null;
  let connectionError = null;
  let personFilter = null;
  let latestExpiresAt = 0; // on the monotonic clock, performance.now()
  let expiryTimer;

  // Rendering unchanged content would make a screen reader repeat it, and clear a text selection.
  const lastJsonByKey = new Map();

  /** Records `value` under `cacheKey`, and returns whether it differs from the previous one. */
  function recordChange(cacheKey, value) {
    const json = JSON.stringify(value);
    if (lastJsonByKey.get(cacheKey) === json) return false;
    lastJsonByKey.set(cacheKey, json);
    return true;
  }

  function setText(id, text, tone = "") {
    if (!recordChange(id, [text, tone])) return;
    getElement(id).textContent = text;
    getElement(id).dataset.tone = tone;
  }

  /** Returns `[title, explanation]` if decisions are not arriving, or else null. */
  function getOutage() {
    if (connectionError) return ["No connection", connectionError];
    if (view.status?.state === "stopped") return ["Daemon stopped", "Nobody is being checked"];
    if (!view.silent) return null;
    return view.status
      ? ["Daemon silent", "Decisions are not arriving"]
      : ["No daemon", "Waiting for it to answer"];
  }

  function getBannerContent() {
    const outage = getOutage();
    if (outage) return { state: "fault", title: outage[0], subject: outage[1] };
    const { latest, stoppage: outageLabel } = view;
    if (latest && performance.now() < latestExpiresAt && (latest.accepted || !outageLabel)) {
      const prefix = latest.delivery === "replay" ? "replay-" : "";
      const { state, title, subject, note } = latest.accepted
        ? {
            state: "accept",
            title: "Accepted",
            subject: latest.person ?? "",
            note: latest.card && `Card ${latest.card}`,
          }
        : {
            state: "reject",
            title: "Rejected",
            subject: latest.advice ?? latest.reason,
            note: latest.advice && latest.reason,
          };
      const detail = [note, formatTime(latest.time)].filter(Boolean).join(" · ");
      return { state: prefix + state, title, subject, detail, id: latest.id };
    }
    if (outageLabel) return { state: "fault", title: outageLabel, subject: "Nobody can get in" };
    const detail = latest ? `Last decision: ${formatDateTime(latest.time)}` : "No recent decisions";
    return { state: "idle", title: "Waiting", detail };
  }

  function updateBanner() {
    const content = getBannerContent();
    const { state, title, subject = "", detail = "" } = content;
    const isReplay =
      state.startsWith("replay") || (state === "idle" && view.status?.source === "replay");
    if (!recordChange("banner", [content, isReplay])) return;
    getElement("banner").dataset.state = state;
    getElement("banner").setAttribute("aria-live", state === "idle" ? "polite" : "assertive");
    getElement("replay").hidden = !isReplay;
    getElement("verdict").textContent = title;
    getElement("subject").firstChild.textContent = subject;
    getElement("subject").classList.toggle("long", subject.length > LONG_NAME_LENGTH);
    getElement("detail").textContent = detail;
  }

  function updateHealth() {
    const status = view?.status;
    const isOnline = Boolean(status) && !getOutage();
    if (connectionError || !status) setText("daemon", "? Unknown", "warn");
    else if (status.state === "stopped") setText("daemon", "✕ Stopped", "bad");
    else if (!isOnline) setText("daemon", "✕ Silent", "bad");
    else if (status.state === "ready") setText("daemon", "✓ Ready", "good");
    else setText("daemon", "⚠ Degraded", "warn");

    const isScannerUnknown = !isOnline || (status.problem && !status.problem_codes.length);
    if (isScannerUnknown) setText("scanner", "? Unknown", "warn");
    else if (status.problem_codes.includes("scanner_failed")) setText("scanner", "✕ Fault", "bad");
    else if (status.source === "replay") setText("scanner", "↻ Replay");
    else setText("scanner", "✓ No fault", "good");

    setText("problem", isOnline && status.problem ? `⚠ ${status.problem}` : "");
    setText("people", status?.people.toLocaleString() ?? "–");
    setText("checkpoint", status?.checkpoint ?? door ?? "rangegate");
  }

  /** Shows only the person of `decision`, or everybody if it is null. */
  function filterByPerson(decision) {
    personFilter = decision ? (decision.person_id ?? decision.person) : null;
    getElement("only").hidden = !personFilter;
    setChildren(getElement("only"), "Only ", personFilter && createName(decision.person), " ✕");
  }

  function renderPerson(decision) {
    if (!decision.person) return "Erased person";
    const onclick = () => filterByPerson(decision);
    const properties = { className: "plain", title: "Show only this person", onclick };
    return createElement("button", properties, createName(decision.person));
  }

  function renderDecisionRow(decision) {
    const note =
      DELIVERY_LABELS[decision.delivery] || formatLatency(decision.elapsed_ms.toFixed(1));
    return createRow([
      decision.accepted
        ? [renderPerson(decision), decision.card && createSmallText(` · card ${decision.card}`)]
        : decision.reason,
      decision.accepted ? createBadge("✓ Accepted", "good") : createBadge("✕ Rejected", "bad"),
      createElement("time", {}, formatDateTime(decision.time)),
      createSmallText(note),
    ]);
  }

  function updateRecentDecisions({ rows, matches: matchCount, since }) {
    if (recordChange("rows", rows)) setChildren(getElement("rows"), rows.map(renderDecisionRow));
    const isFiltered = getElement("search").value || personFilter;
    const total = formatCount(matchCount, "decision") + (isFiltered ? " found" : "");
    const summary = rows.length < matchCount ? `The latest ${rows.length} of ${total}` : total;
    const period = since ? ` since ${formatDateTime(since)}. History has the older ones.` : "";
    setText("count", summary + period);
  }

  /** Draws a stacked bar chart. Each of `columns` maps CSS class names to values. */
  function updateChart(id, columns, formatPeak) {
    if (!recordChange(id, columns)) return;
    const sumColumn = (column) => Object.values(column).reduce((sum, value) => sum + value);
    const peak = Math.max(...columns.map(sumColumn));
    function renderBar([className, value]) {
      const bar = createElement("div", { className });
      bar.style.height = `${peak ? (100 * value) / peak : 0}%`;
      return bar;
    }
    setChildren(
      getElement(id),
      columns.map((column) => createElement("div", {}, Object.entries(column).map(renderBar))),
    );
    setText(`${id}-peak`, peak ? `peak ${formatPeak(peak)}` : "");
  }

  function updateStatistics({ hour, minutes, incomplete }) {
    setText("total", formatCount(hour.decisions, "decision"));
    setText("rate", hour.decisions ? `${Math.round((100 * hour.accepts) / hour.decisions)}%` : "–");
    setText("median", formatLatency(hour.median_ms));
    setText("p95", hour.decisions ? `95% within ${formatLatency(hour.p95_ms)}` : "");
    const traffic = minutes.map(({ accepts, decisions }) => ({
      accepts,
      rejects: decisions - accepts,
    }));
    const latencies = minutes.map((minute) => ({ median: minute.median_ms ?? 0 }));
    updateChart("traffic", traffic, (peak) => `${peak} a minute`);
    updateChart("latency", latencies, formatLatency);
    getElement("incomplete").hidden = !incomplete;
  }

  async function pollView() {
    const query = { door, search: getElement("search").value, person: personFilter };
    const seen = recordChange("query", query) || connectionError ? null : view.version;
    const requestedAt = performance.now();
    const response = await fetchUpdate({ ...query, seen }, AbortSignal.timeout(REQUEST_TIMEOUT_MS));
    view = response.view;
    // Measured from the request, so that a delayed response cannot extend a grant.
    latestExpiresAt = view.current_ms ? requestedAt + response.held_ms + view.current_ms : 0;
    if (recordChange("doors", response.doors)) {
      const options = response.doors.map(
        (name) => new Option(name, name, false, name === response.door),
      );
      setChildren(getElement("door"), options);
      getElement("door").hidden = response.doors.length < 2;
    }
  }

  getElement("only").onclick = () => filterByPerson(null);
  getElement("door").onchange = () => {
    door = getElement("door").value;
  };
  document.addEventListener("visibilitychange", () => view && updateBanner(), { signal });
  while (!signal.aborted) {
    try {
      await pollView();
      connectionError = null;
    } catch (error) {
      connectionError = error.status ? error.message : "The console is not answering";
    }
    updateBanner();
    updateHealth();
    clearTimeout(expiryTimer);
    if (!connectionError) {
      expiryTimer = setTimeout(updateBanner, Math.max(latestExpiresAt - performance.now(), 0) + 2);
      updateRecentDecisions(view);
      updateStatistics(view);
    }
    await sleep(connectionError ? RETRY_DELAY_MS : POLL_DELAY_MS);
  }
}
