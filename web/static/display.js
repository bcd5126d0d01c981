// The entry point of the door display, a tablet beside the scanner.

import { session } from "./api.js";
import { createFaceOutline, pollDisplay } from "./outline.js";

const TOKEN_STORAGE_KEY = "rangegate-display";
const TONES_HZ = { granted: [660, 880], rejected: [262, 196] };
const TONE_DURATION_S = 0.14;
const BUZZER_HZ = 1000;
const SCREEN_LIGHT_HOLD_MS = 2000;
const STATES_BY_HINT = { present_card: "card", get_help: "rejected" };
const LIGHT_COLORS = { green: "#2fe06f", amber: "#ffb000" }; // the panel's others are CSS colors

const getElement = (id) => document.getElementById(id);
const query = new URLSearchParams(location.hash.slice(1));
const door = query.get("door");
const faceOutline = createFaceOutline();
const audioContext = new AudioContext();
let lastPlayedResultId, expiryTimer, buzzerOscillator;
let outOfServiceText = "Out of service. Please ask for help"; // until the console first answers
let mayLightFaces = false;
let screenLightExpiresAt = 0;

// The token is persisted, so that the display resumes after a power failure.
if (query.has("token")) {
  localStorage.setItem(TOKEN_STORAGE_KEY, query.get("token"));
  history.replaceState(null, "", location.pathname);
}
const token = (door && session.token) || localStorage.getItem(TOKEN_STORAGE_KEY);

function createOscillator(frequency, gain) {
  const oscillator = new OscillatorNode(audioContext, { frequency });
  oscillator.connect(new GainNode(audioContext, { gain })).connect(audioContext.destination);
  return oscillator;
}

function playResultTones(resultKind) {
  // A suspended context would play the tones later, to another person.
  if (audioContext.state !== "running") return;
  TONES_HZ[resultKind]?.forEach((frequency, index) => {
    const oscillator = createOscillator(frequency, 0.3);
    const startTime = audioContext.currentTime + index * TONE_DURATION_S;
    oscillator.start(startTime);
    oscillator.stop(startTime + TONE_DURATION_S);
  });
}

function updatePanelSignal({ light, buzzer }) {
  const indicator = getElement("light");
  indicator.hidden = !light;
  indicator.ariaLabel = `${light} light`;
  indicator.style.background = LIGHT_COLORS[light] ?? light ?? "";
  if (buzzer && !buzzerOscillator && audioContext.state === "running") {
    buzzerOscillator = createOscillator(BUZZER_HZ, 0.2);
    buzzerOscillator.start();
  } else if (!buzzer) {
    buzzerOscillator?.stop();
    buzzerOscillator = null;
  }
}

function getStateAndMessage(view, result, error) {
  if (error?.status === 401) return ["fault", "This display is not set up"];
  if (!view?.in_service) return ["fault", outOfServiceText];
  if (result) return [result.kind, result.say];
  return [STATES_BY_HINT[view.hint] ?? "watching", view.say];
}

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function updatePage(page) {
  document.documentElement.lang = page.language;
  outOfServiceText = page.out_of_service;
  mayLightFaces = page.screen_light;
  setText("start", page.tap_to_start);
  setText("privacy", page.privacy_notice);
}

/** The light removes the hint that caused it, so it stays on until the face has been gone a while. */
function updateScreenLight(view) {
  const now = performance.now();
  const isNeeded = view?.hint === "too_dark" || (view?.face && now < screenLightExpiresAt);
  if (mayLightFaces && isNeeded) screenLightExpiresAt = now + SCREEN_LIGHT_HOLD_MS;
  document.body.classList.toggle("lit", now < screenLightExpiresAt);
}

function updateDisplay(view, { page = null, resultExpiresAt = 0, error = null }) {
  if (page) updatePage(page);
  const remainingMs = resultExpiresAt - performance.now();
  const result = remainingMs > 0 ? view?.result : null;
  const [state, message] = getStateAndMessage(view, result, error);
  clearTimeout(expiryTimer);
  if (result) {
    expiryTimer = setTimeout(updateDisplay, remainingMs, view, {});
    if (result.id !== lastPlayedResultId) playResultTones(result.kind);
    lastPlayedResultId = result.id;
  } else if (state === "rejected" && document.body.dataset.state !== state) {
    playResultTones(state);
  }
  document.body.dataset.state = state;
  setText("say", message);
  setText("door", view?.door ?? "");
  updateScreenLight(view);
  updatePanelSignal(view ?? {});
  faceOutline.updatePosition(view);
}

function requestWakeLock() {
  navigator.wakeLock?.request().catch(() => {});
}

// Browsers allow audio, full screen and the wake lock only after a user gesture.
document.body.onclick = () => {
  audioContext.resume();
  document.documentElement.requestFullscreen?.().catch(() => {});
  requestWakeLock();
  getElement("start").hidden = true;
};
addEventListener("hashchange", () => location.reload()); // a new token or door, in the same tab
document.onvisibilitychange = requestWakeLock;
getElement("picture").append(faceOutline.element);
pollDisplay({ door, token }, new AbortController().signal, updateDisplay);
