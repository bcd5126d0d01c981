// Enrolls a face, either at a door's scanner with the door display's guidance, or from files.

import { getJson, requestJson, showSyncStatus } from "./api.js";
import {
  createButton,
  createCheckbox,
  createElement,
  createField,
  createForm,
  createInput,
  createSelect,
  createSmallText,
  createSubmitButton,
  openDialog,
  setChildren,
  showNotice,
  sleep,
} from "./dom.js";
import { formatCount } from "./format.js";
import { createFaceOutline, pollDisplay } from "./outline.js";

const POSE_DELAY_MS = 2000; // time for the person to assume each pose
const MAX_RETAKES = 5;
const FILE_SOURCE = "";

/**
 * Opens the enrollment dialog for `person`, and resolves when it closes.
 * `door` preselects a scanner. `isSingleView` suits a person who is frequently rejected.
 */
export async function enrollPerson(person, { door = null, isSingleView = person.views > 0 } = {}) {
  const { doors } = await getJson("doors");
  const doorNames = doors.filter(({ linked }) => linked).map(({ name }) => name);
  const sources = [
    ...doorNames.map((name) => [name, `The scanner at ${name}`]),
    [FILE_SOURCE, "Scan files"],
  ];
  const sourceSelect = createSelect("door", sources, door ?? doorNames[0]);
  const fileInput = createInput("files", { type: "file", multiple: true, required: true });
  const fileField = createField("Files", fileInput, "With their colour files and camera.json");
  const singleViewCheckbox = createCheckbox(
    "one_view",
    "Just one view, as they stand at the door",
    { checked: isSingleView },
  );

  function updateSourceFields() {
    const usesScanner = sourceSelect.value !== FILE_SOURCE;
    fileField.hidden = usesScanner;
    fileInput.disabled = usesScanner;
    singleViewCheckbox.hidden = !usesScanner;
  }
  sourceSelect.onchange = updateSourceFields;
  updateSourceFields();

  const storedConsent = person.consent?.reference;
  const consentInput = createInput("consent", {
    required: !storedConsent,
    maxLength: 1000,
    placeholder: storedConsent ?? "",
  });
  const fields = [
    createField(
      "Consent",
      consentInput,
      "Where their consent is on record, such as the number of a signed form",
    ),
    createField("Take the face from", sourceSelect),
    fileField,
    singleViewCheckbox,
    person.views > 0 && createCheckbox("replace", "Replace: discard their earlier views"),
    createCheckbox("twin", "Has a twin who is enrolled"),
  ];
  const buttons = [createSubmitButton("Start"), createButton("Cancel", () => dialog.close())];
  const form = createForm(fields, buttons, async (values) => {
    const options = {
      person: person.id,
      consent: values.consent,
      replace: "replace" in values,
      twin: "twin" in values,
    };
    try {
      const result =
        sourceSelect.value === FILE_SOURCE
          ? await enrollFromFiles(dialog, options, fileInput.files)
          : await enrollAtScanner(dialog, {
              ...options,
              door: sourceSelect.value,
              one_view: "one_view" in values,
            });
      if (result) {
        showSyncStatus(`Enrolled, with ${formatCount(result.person.views, "view")}.`, result);
        for (const warning of result.warnings) showNotice(warning, "warn");
      }
      dialog.close();
    } finally {
      setChildren(dialog.body, form);
    }
  });
  const dialog = openDialog(`Scan ${person.name}`, form);
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
}

/** Uploads `files`. Closing `dialog` aborts the request, and the server then stores nothing. */
function enrollFromFiles(dialog, options, files) {
  const controller = new AbortController();
  dialog.addEventListener("close", () => controller.abort());
  const body = new FormData();
  for (const [name, value] of Object.entries(options)) body.append(name, value);
  for (const file of files) body.append("files", file);
  return requestJson("POST", "scans", { body, signal: controller.signal });
}

/** Marks each view with `data-step`: -1 if captured, 0 if current, 1 if still to come. */
function renderStepMarkers(step) {
  return Array.from({ length: step.views }, (_, index) => {
    const viewNumber = index + 1;
    return createElement("li", { "data-step": Math.sign(viewNumber - step.view) }, viewNumber);
  });
}

/** Captures the views one by one. Closing `dialog` cancels the enrollment. */
async function enrollAtScanner(dialog, body) {
  let progress = await requestJson("POST", "enrolments", { body });
  const path = `enrolments/${progress.step.id}`;
  const controller = new AbortController();

  function endEnrollment() {
    if (!controller.signal.aborted && !progress.done) {
      requestJson("DELETE", path).catch(() => {}); // the server may have ended it already
    }
    controller.abort();
  }

  const faceOutline = createFaceOutline();
  const stepList = createElement("ol", { className: "steps" });
  const instruction = createElement("p", { className: "say", role: "status" });
  const note = createSmallText();
  const cancelButton = createButton("Cancel", () => dialog.close());
  const content = [faceOutline.element, stepList, instruction, note, cancelButton];
  dialog.addEventListener("close", endEnrollment);
  setChildren(dialog.body, createElement("div", { className: "enrolling" }, content));
  pollDisplay({ door: body.door }, controller.signal, faceOutline.updatePosition);
  try {
    let retakeCount = 0;
    while (progress.step && dialog.open) {
      const { step } = progress;
      retakeCount = step.problem ? retakeCount + 1 : 0;
      if (retakeCount > MAX_RETAKES) {
        throw new Error(`Gave up on view ${step.view}: ${step.problem}.`);
      }
      setChildren(stepList, renderStepMarkers(step));
      instruction.textContent = step.say;
      note.textContent = step.problem
        ? `Again, because ${step.problem}.`
        : "The door lets nobody in meanwhile.";
      await sleep(POSE_DELAY_MS);
      if (dialog.open) progress = await requestJson("POST", `${path}/views`);
    }
    return progress.done;
  } finally {
    endEnrollment();
  }
}
