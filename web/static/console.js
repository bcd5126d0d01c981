// The console's entry point: signs the operator in, and routes the URL fragment to a page.

import { getJson, requestJson, session } from "./api.js";
import {
  createActionBar,
  createButton,
  createElement,
  createEmptyState,
  createField,
  createForm,
  createInput,
  createSmallText,
  createSubmitButton,
  createSvgElement,
  openDialog,
  openFormDialog,
  setChildren,
  showNotice,
} from "./dom.js";
import { renderDoorsPage } from "./doors.js";
import { preserveFocus } from "./focus.js";
import { setTimeZone } from "./format.js";
import { renderFrequentRejectsPage } from "./frequent-rejects.js";
import { renderGroupsPage } from "./groups.js";
import { renderHistoryPage } from "./history.js";
import { renderImportPage } from "./import.js";
import { renderLivePage, renderReadOnlyPage } from "./live.js";
import { renderOperatorsPage } from "./operators.js";
import { renderPeoplePage } from "./people.js";
import { renderPersonPage } from "./person.js";

const ROLES = ["display", "guard", "reception", "administrator"];
const PAGES = {
  live: renderLivePage,
  people: renderPeoplePage,
  person: renderPersonPage,
  import: renderImportPage,
  history: renderHistoryPage,
  doors: renderDoorsPage,
  struggles: renderFrequentRejectsPage,
  groups: renderGroupsPage,
  operators: renderOperatorsPage,
};
const PARENT_PAGES = { person: "people", import: "people" };
const MENU_ITEMS = [
  {
    pageName: "live",
    title: "Live",
    minRole: "guard",
    iconPath: "M3 12h4l3-8 4 16 3-8h4",
  },
  {
    pageName: "people",
    title: "People",
    minRole: "guard",
    iconPath: "M12 12a4 4 0 1 0 0-8 4 4 0 0 0 0 8M4 21a8 7 0 0 1 16 0",
  },
  {
    pageName: "history",
    title: "History",
    minRole: "guard",
    iconPath: "M12 21a9 9 0 1 0 0-18 9 9 0 0 0 0 18M12 7v5l3 3",
  },
  {
    pageName: "doors",
    title: "Doors",
    minRole: "guard",
    iconPath: "M6 21V3h12v18M3 21h18M14 12v.1",
  },
  {
    pageName: "struggles",
    title: "Struggling",
    minRole: "administrator",
    iconPath: "M12 4 22 20H2zM12 10v5M12 17.5v.1",
  },
  {
    pageName: "groups",
    title: "Groups",
    minRole: "reception",
    iconPath: "M4 4h7v7H4zM13 4h7v7h-7zM4 13h7v7H4zM13 13h7v7h-7z",
  },
  {
    pageName: "operators",
    title: "Operators",
    minRole: "administrator",
    iconPath: "M8 19a4 4 0 1 0 0-8 4 4 0 0 0 0 8M11 12l9-9M16 7l3 3",
  },
];
const PHONE_TAB_COUNT = 4; // the other menu items move to the account dialog
const ACCOUNT_ICON_PATH = "M5 12v.1M12 12v.1M19 12v.1";

const nav = document.querySelector("nav");
const main = document.querySelector("main");
let operator = null;
let pageController = new AbortController();

function hasRole(minRole) {
  return ROLES.indexOf(operator.role) >= ROLES.indexOf(minRole);
}

function renderIcon(iconPath) {
  const path = createSvgElement("path", { d: iconPath });
  return createSvgElement("svg", { viewBox: "0 0 24 24", "aria-hidden": true }, path);
}

function renderBrand() {
  const logo = createElement("img", { src: "icon.svg", alt: "" });
  return createElement("p", { className: "brand" }, logo, "rangegate");
}

function closeCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

async function renderRoute() {
  closeCurrentPage();
  if (!operator) return renderSignInPage();
  const [path, queryString] = location.hash.slice(1).split("?");
  const defaultPageName = hasRole("reception") ? "people" : "live";
  const pageName = Object.hasOwn(PAGES, path) ? path : defaultPageName;
  updateMenu(PARENT_PAGES[pageName] ?? pageName);
  const { signal } = pageController;
  const page = createElement("div", { className: "page" });
  setChildren(main, page);
  try {
    const query = Object.fromEntries(new URLSearchParams(queryString));
    // The live page must work while the database is down, so a failure keeps the last time zone.
    const timeZoneLoaded = getJson("settings", {}, signal).then(
      (settings) => setTimeZone(settings.time_zone),
      () => {},
    );
    if (pageName !== "live") await timeZoneLoaded;
    await PAGES[pageName](page, { query, signal, hasRole, operator, refreshPage: renderRoute });
  } catch (error) {
    if (!signal.aborted) setChildren(page, createEmptyState(error.message));
  }
}

function renderMenuLinks(currentPageName = null) {
  return MENU_ITEMS.filter((item) => hasRole(item.minRole)).map(({ pageName, title, iconPath }) => {
    const isCurrent = pageName === currentPageName;
    const properties = { href: `#${pageName}`, "aria-current": isCurrent ? "page" : "false" };
    return createElement("a", properties, renderIcon(iconPath), createElement("span", {}, title));
  });
}

function updateMenu(currentPageName) {
  const identity = [createElement("bdi", {}, operator.name), createSmallText(operator.role)];
  const accountButton = createElement(
    "button",
    { onclick: openAccountDialog },
    renderIcon(ACCOUNT_ICON_PATH),
    createElement("span", { className: "who" }, identity),
    createElement("span", { className: "more" }, "More"),
  );
  setChildren(nav, renderBrand(), renderMenuLinks(currentPageName), accountButton);
  nav.hidden = false;
}

function openAccountDialog() {
  const signOut = () => requestJson("DELETE", "session").finally(handleSignedOut);
  openDialog(
    operator.name,
    createElement("div", { className: "rest" }, renderMenuLinks().slice(PHONE_TAB_COUNT)),
    createActionBar(
      createButton("Sign out", signOut, "primary"),
      operator.has_password && createButton("Change password", changePassword),
    ),
  );
}

function createPasswordInput(name, autocomplete) {
  return createInput(name, { type: "password", required: true, autocomplete });
}

async function changePassword() {
  const fields = [
    createField("Current password", createPasswordInput("current", "current-password")),
    createField(
      "New password",
      createPasswordInput("new", "new-password"),
      "At least 10 characters",
    ),
  ];
  const savePassword = (body) => requestJson("PUT", "session/password", { body });
  if (await openFormDialog("Change password", fields, createSubmitButton("Change"), savePassword)) {
    showNotice("Changed. Sign in with the new one.");
    handleSignedOut();
  }
}

function renderSignInPage() {
  const nameInput = createInput("name", {
    required: true,
    autocomplete: "username",
    autocapitalize: "none",
  });
  const fields = [
    createField("Name", nameInput),
    createField("Password", createPasswordInput("password", "current-password")),
  ];
  const form = createForm(fields, createSubmitButton("Sign in"), async (body) => {
    operator = await requestJson("POST", "session", { body });
    session.token = operator.token;
    renderRoute();
  });
  const content = [renderBrand(), createElement("h1", {}, "Sign in"), form];
  nav.hidden = true;
  setChildren(main, createElement("section", { className: "card sign-in" }, content));
  nameInput.focus();
}

function handleSignedOut() {
  session.token = null;
  operator = null;
  renderRoute();
}

if (location.pathname === "/") {
  if (session.token) operator = await getJson("session").catch(() => null);
  preserveFocus(main);
  addEventListener("hashchange", renderRoute);
  addEventListener("signedout", () => {
    if (operator) handleSignedOut();
  });
  renderRoute();
} else {
  history.replaceState(null, "", location.pathname); // the token is in a cookie by now
  renderReadOnlyPage(main.appendChild(createElement("div", { className: "page" })));
}
