// DOM builders that all pages share. Strings only ever become text nodes, never markup.

const NOTICE_DURATION_MS = 4000;
const WARNING_DURATION_MS = 12_000;

/**
 * Creates an HTML element. `children` may be nested arrays, and falsy ones except 0 are skipped.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} properties Hyphenated names and `list` are set as attributes.
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "list") element.setAttribute(name, String(value));
    else element[name] = value;
  }
  element.append(...flattenChildren(children));
  return element;
}

/** @param {string} tag */
export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

export function setChildren(parent, ...children) {
  parent.replaceChildren(...flattenChildren(children));
}

export function createSmallText(...children) {
  return createElement("span", { className: "small" }, children);
}

export function createBadge(text, tone = "") {
  return createElement("span", { className: "badge", "data-tone": tone }, text);
}

export function createLink(href, content, className = "") {
  return createElement("a", { href, className }, content);
}

/** Isolates `name`, so that right-to-left text cannot reorder its surroundings. */
export function createName(name) {
  return createElement("bdi", { className: "name", title: name }, name);
}

export function createEmptyState(text) {
  return createElement("p", { className: "empty" }, text);
}

export function createActionBar(...controls) {
  return createElement("div", { className: "actions" }, controls);
}

export function createHeader(title, ...actions) {
  return createElement("header", {}, createElement("h1", {}, title), createActionBar(actions));
}

export function createCard(title, ...children) {
  const heading = title && createElement("h2", {}, title);
  return createElement("section", { className: "card" }, heading, children);
}

/** Creates a list from `[term, value]` pairs. Falsy entries are skipped. */
export function createDescriptionList(entries) {
  const createItem = ([term, value]) =>
    createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value));
  return createElement("dl", { className: "facts" }, entries.filter(Boolean).map(createItem));
}

export function createRow(cells) {
  const cellElements = cells.map((cell) => createElement("td", {}, cell));
  return createElement("tr", {}, cellElements);
}

export function createTable(headings, rows) {
  const headingCells = headings.map((heading) => createElement("th", {}, heading));
  const head = createElement("thead", {}, createElement("tr", {}, headingCells));
  return createElement("table", {}, head, createElement("tbody", {}, rows.map(createRow)));
}

export function createField(label, control, helpText = "") {
  control.setAttribute("aria-label", label);
  const caption = createElement("span", {}, label);
  const help = helpText && createSmallText(helpText);
  return createElement("label", { className: "field" }, caption, control, help);
}

export function createInput(name, properties = {}) {
  return createElement("input", { name, autocomplete: "off", ...properties });
}

/** Returns the checkbox's label, whose `control` is the input. */
export function createCheckbox(name, text, properties = {}) {
  const input = createInput(name, { type: "checkbox", ...properties });
  const label = createElement("label", { className: "check" }, input, text);
  return /** @type {HTMLLabelElement & {control: HTMLInputElement}} */ (label);
}

/** Creates a select from `[value, text]` pairs. */
export function createSelect(name, options, selectedValue = "") {
  const createOption = ([value, text]) =>
    createElement("option", { value, selected: value === selectedValue }, text);
  return createElement("select", { name }, options.map(createOption));
}

export function showNotice(text, tone = "good") {
  const notice = createElement("p", { "data-tone": tone }, text);
  document.getElementById("notices").append(notice);
  setTimeout(() => notice.remove(), tone === "good" ? NOTICE_DURATION_MS : WARNING_DURATION_MS);
}

function showError(error) {
  if (error.name !== "AbortError") showNotice(error.message, "bad");
}

/**
 * Creates a button that is disabled while `onClick` runs, and shows its error as a notice.
 * A double click counts once, even if another button appears under the pointer.
 */
export function createButton(text, onClick, className = "") {
  const button = createElement("button", { type: "button", className }, text);
  button.onclick = async (event) => {
    if (event.detail > 1) return;
    button.disabled = true;
    try {
      await onClick();
    } catch (error) {
      showError(error);
    }
    button.disabled = false;
  };
  return button;
}

export function createSubmitButton(text, properties = {}) {
  return createElement("button", { className: "primary", ...properties }, text);
}

/**
 * Creates a form that shows an error from `onSubmit` inline.
 * `onSubmit` receives the values of `fields` and of the pressed button.
 */
export function createForm(fields, buttons, onSubmit) {
  const errorText = createElement("p", { className: "failure", role: "alert" });
  const form = createElement("form", {}, fields, errorText, createActionBar(buttons));
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    errorText.textContent = "";
    try {
      await onSubmit(Object.fromEntries(new FormData(form, event.submitter)));
    } catch (error) {
      errorText.textContent = error.message;
    }
    form.ariaBusy = null;
  };
  return form;
}

/** Opens a modal dialog, and returns it with its `body` and `closeButton` as properties. */
export function openDialog(title, ...children) {
  const heading = createElement("h2", {}, title);
  const body = createElement("div", {}, children);
  const closeButton = createElement("button", { className: "close", "aria-label": "Close" }, "✕");
  const dialog = createElement("dialog", { "aria-label": title }, heading, body, closeButton);
  closeButton.onclick = () => dialog.close();
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return Object.assign(dialog, { body, closeButton });
}

/** Resolves to the result of `onSubmit` (true if it has none), or to null if it is cancelled. */
export function openFormDialog(title, fields, buttons, onSubmit) {
  return new Promise((resolve) => {
    const cancelButton = createButton("Cancel", () => dialog.close());

    function setCancellable(isCancellable) {
      dialog.closedBy = isCancellable ? "closerequest" : "none";
      dialog.closeButton.disabled = !isCancellable;
      cancelButton.disabled = !isCancellable;
    }

    const form = createForm(fields, [buttons, cancelButton], async (values) => {
      setCancellable(false); // a request that has been sent cannot be cancelled
      try {
        resolve((await onSubmit(values)) ?? true);
        dialog.close();
      } finally {
        setCancellable(true);
      }
    });
    const dialog = openDialog(title, form);
    dialog.addEventListener("close", () => resolve(null));
  });
}

/**
 * Wraps `task` so that each call aborts the previous one, and a slow response cannot replace a
 * newer one. `task` receives its own signal, which `pageSignal` also aborts.
 */
export function makeRestartable(pageSignal, task) {
  let controller;
  return (...args) => {
    controller?.abort();
    controller = new AbortController();
    return task(AbortSignal.any([pageSignal, controller.signal]), ...args).catch(showError);
  };
}

export function sleep(durationMs) {
  return new Promise((resolve) => setTimeout(resolve, durationMs));
}
