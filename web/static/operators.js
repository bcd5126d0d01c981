// The page that manages operators, API tokens and door displays.

import { buildItemPath, getJson, requestJson } from "./api.js";
import {
  createActionBar,
  createBadge,
  createButton,
  createCard,
  createElement,
  createField,
  createHeader,
  createInput,
  createName,
  createSelect,
  createSubmitButton,
  createTable,
  openDialog,
  openFormDialog,
  setChildren,
} from "./dom.js";

const ROLE_OPTIONS = [
  ["guard", "Guard: watches doors, reads people and history"],
  ["reception", "Reception: also adds, scans and erases people"],
  ["administrator", "Administrator: everything"],
];

function createRoleField() {
  return createField("Role", createSelect("role", ROLE_OPTIONS));
}

function createPasswordField() {
  const input = createInput("password", {
    type: "password",
    required: true,
    minLength: 10,
    autocomplete: "new-password",
  });
  return createField("Password", input, "At least 10 characters");
}

async function createDoorField() {
  const { doors } = await getJson("doors");
  const options = doors.map(({ name }) => [name, name]);
  return createField("Door", createSelect("door", options));
}

function formatCredentialType(operator) {
  if (operator.has_password) return "Password";
  return operator.door ? `Token, at ${operator.door}` : "Token";
}

function openTokenDialog({ name, door, token }) {
  const instruction = door ? "Open this address on the tablet." : "Give this token to the program.";
  const secret = door ? `${location.origin}/display#token=${token}` : token;
  openDialog(
    name,
    createElement("p", {}, `${instruction} It is shown only now.`),
    createElement("code", {}, secret),
    createActionBar(createButton("Copy", () => navigator.clipboard.writeText(secret), "primary")),
  );
}

export async function renderOperatorsPage(
  page,
  { signal, operator: currentOperator, refreshPage },
) {
  async function addOperator(title, ...extraFields) {
    const nameField = createField("Name", createInput("name", { required: true, maxLength: 256 }));
    const operator = await openFormDialog(
      title,
      [nameField, extraFields],
      createSubmitButton("Add"),
      (values) => requestJson("POST", "operators", { body: { role: "display", ...values } }),
    );
    if (!operator) return;
    await refreshPage();
    if (operator.token) openTokenDialog(operator);
  }

  async function revokeOperator(operator) {
    const warning = createElement(
      "p",
      {},
      createElement("b", {}, createName(operator.name)),
      " will be signed out at once, and cannot sign in again.",
    );
    const button = createSubmitButton("Revoke", { className: "danger" });
    const sendRevocation = () => requestJson("DELETE", buildItemPath("operators", operator.name));
    if (await openFormDialog("Revoke", warning, button, sendRevocation)) refreshPage();
  }

  function renderCells(operator) {
    return [
      createName(operator.name),
      createBadge(operator.role, "accent"),
      formatCredentialType(operator),
      operator.name !== currentOperator.name &&
        createActionBar(createButton("Revoke", () => revokeOperator(operator), "risky")),
    ];
  }

  const operators = await getJson("operators", {}, signal);
  setChildren(
    page,
    createHeader(
      "Operators",
      createButton(
        "Add operator",
        () => addOperator("Add operator", createRoleField(), createPasswordField()),
        "primary",
      ),
      createButton("Add API token", () => addOperator("Add API token", createRoleField())),
      createButton("Add door display", async () =>
        addOperator("Add door display", await createDoorField()),
      ),
    ),
    createCard(
      null,
      createTable(["Name", "Role", "Signs in with", ""], operators.map(renderCells)),
    ),
  );
}
