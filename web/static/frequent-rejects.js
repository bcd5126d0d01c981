// The page that lists frequently rejected people, with the causes and remedies.

import { buildItemPath, getJson } from "./api.js";
import {
  createActionBar,
  createBadge,
  createButton,
  createCard,
  createDescriptionList,
  createElement,
  createEmptyState,
  createHeader,
  createSmallText,
  openDialog,
  setChildren,
} from "./dom.js";
import { enrollPerson } from "./enrollment.js";
import { formatCount, formatDateTime } from "./format.js";
import { renderPersonLink } from "./people.js";
import { renderRecordings } from "./person.js";

function renderCounts(countsByLabel) {
  return Object.entries(countsByLabel).map(([label, count]) =>
    createElement("p", {}, label, createSmallText(` × ${count}`)),
  );
}

export async function renderFrequentRejectsPage(page, { signal, refreshPage }) {
  function renderPersonCard(summary) {
    const { person: name, person_id: personId, accepts, rejects } = summary;

    async function addView() {
      const person = await getJson(buildItemPath("people", personId));
      await enrollPerson(person, { door: Object.keys(summary.doors)[0], isSingleView: true });
      refreshPage();
    }

    async function showRecordings() {
      openDialog(`Recordings of ${name}`, await renderRecordings(personId, signal));
    }

    const tone = rejects > accepts ? "bad" : "warn";
    const badge = createBadge(`${rejects} of ${rejects + accepts} rejected`, tone);
    return createCard(
      [renderPersonLink(personId, name), badge],
      createDescriptionList([
        ["Why", renderCounts(summary.causes)],
        ["Where", renderCounts(summary.doors)],
        ["Latest", formatDateTime(summary.latest)],
        ["Enrolled with", formatCount(summary.views, "view")],
      ]),
      createActionBar(
        createButton("Add a view", addView, "primary"),
        createButton("Recordings", showRecordings),
      ),
    );
  }

  const summaries = await getJson("struggles", {}, signal);
  setChildren(
    page,
    createHeader("Struggling"),
    createElement(
      "p",
      { className: "lead" },
      "Rejects in the last 7 days whose face was probably this person's. " +
        "A view taken at that door, as they usually stand, helps most.",
    ),
    summaries.length
      ? createElement("div", { className: "cards" }, summaries.map(renderPersonCard))
      : createCard(null, createEmptyState("Nobody has been rejected more than once.")),
  );
}
