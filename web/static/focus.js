// Restores the keyboard focus after the focused control is rendered again or was disabled.

const CONTROL_SELECTOR = "a, button, input, select";

function describeControl(control) {
  const name = control.getAttribute("href") ?? control.getAttribute("name");
  return `${control.tagName} ${name ?? control.textContent}`;
}

/** Returns the controls in `root` with `description`. Each row of a table may have one. */
function findControls(root, description) {
  const controls = [...root.querySelectorAll(CONTROL_SELECTOR)];
  return controls.filter((control) => describeControl(control) === description);
}

/** Keeps the focus on the equivalent of the control in `root` that last had it. */
export function preserveFocus(root) {
  let lastFocus = null;
  root.addEventListener("focusin", ({ target }) => {
    const description = describeControl(target);
    lastFocus = { description, index: findControls(root, description).indexOf(target) };
  });
  for (const eventType of ["pointerdown", "hashchange"]) {
    addEventListener(eventType, () => {
      lastFocus = null;
    });
  }
  const observer = new MutationObserver(() => {
    if (!lastFocus || document.activeElement !== document.body) return;
    findControls(root, lastFocus.description)[lastFocus.index]?.focus({ preventScroll: true });
  });
  observer.observe(document.body, {
    subtree: true,
    childList: true,
    attributeFilter: ["disabled"],
  });
}
