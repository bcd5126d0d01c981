// A mirrored outline that tracks the face, over a dashed outline of the target position.

import { requestJson } from "./api.js";
import { createSvgElement, sleep } from "./dom.js";

const REQUEST_TIMEOUT_MS = 2000; // the server responds at least twice a second
const RETRY_DELAY_MS = 500;
const TARGET_DISTANCE_MM = 800; // at this distance both outlines have the same size
const MAX_SCALE = 1.4;
const HEAD_PATH = "M0-52C24-52 38-36 38-10 38 22 20 52 0 52S-38 22-38-10C-38-36-24-52 0-52Z";
const FEATURES_PATH = "M-22-10h12M10-10h12M0-4v16h-5M-11 28q11 6 22 0";
const ARROW_PATHS = { left: "M-72-14-88 0l16 14", right: "M72-14 88 0 72 14" };
const DIRECTIONS_BY_HINT = {
  turn_left: "left",
  turn_further_left: "left",
  turn_right: "right",
  turn_further_right: "right",
};

export function createFaceOutline() {
  const face = createSvgElement(
    "g",
    { class: "face" },
    createSvgElement("path", { d: HEAD_PATH }),
    createSvgElement("path", { d: FEATURES_PATH, class: "features" }),
  );
  const arrow = createSvgElement("path", { class: "arrow" });
  const target = createSvgElement("path", { d: HEAD_PATH, class: "target" });
  const attributes = { viewBox: "-100 -75 200 150", class: "outline", "aria-hidden": true };
  const element = createSvgElement("svg", attributes, target, face, arrow);

  function updatePosition(view) {
    const direction = DIRECTIONS_BY_HINT[view?.hint] ?? view?.hint;
    arrow.setAttribute("d", ARROW_PATHS[direction] ?? "");
    if (!view?.face) {
      element.dataset.state = "empty";
      return;
    }
    element.dataset.state = view.hint ? "guided" : "placed";
    const { x, y, distance_mm: distanceMm } = view.face;
    const scale = Math.min(TARGET_DISTANCE_MM / distanceMm, MAX_SCALE);
    face.style.transform = `translate(${(x - 0.5) * 160}px, ${(y - 0.5) * 100}px) scale(${scale})`;
  }

  updatePosition(null);
  return { element, updatePosition };
}

/**
 * Long-polls the display of `door` until `signal` aborts. Calls `onUpdate(view, details)` with
 * each response's `page` and `resultExpiresAt`, and `onUpdate(null, {error})` with each failure.
 */
export async function pollDisplay({ door, token = undefined }, signal, onUpdate) {
  let seenVersion = null;
  while (!signal.aborted) {
    const requestedAt = performance.now();
    try {
      const response = await requestJson("GET", "display", {
        query: { door, seen: seenVersion, language: navigator.language },
        token,
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      });
      const { view, page, held_ms: heldMs } = response;
      seenVersion = view.version;
      // Measured from the request, so that a delayed response cannot extend a grant.
      onUpdate(view, { page, resultExpiresAt: requestedAt + heldMs + view.result_ms });
    } catch (error) {
      seenVersion = null;
      onUpdate(null, { error });
      await sleep(RETRY_DELAY_MS);
    }
  }
}
