// The page that manages groups, whose members share doors and a schedule.

import { buildItemPath, buildUrl, getJson, requestJson, showSyncStatus } from "./api.js";
import { ConflictError, renderConflict, returnConflict, sendIfUnchanged } from "./conflicts.js";
import {
  createActionBar,
  createBadge,
  createButton,
  createCard,
  createElement,
  createEmptyState,
  createField,
  createHeader,
  createInput,
  createLink,
  createName,
  createSubmitButton,
  createTable,
  openFormDialog,
  setChildren,
} from "./dom.js";
import { createAccessFields } from "./edit.js";
import { formatCount, formatDoors, formatSchedule } from "./format.js";

export async function renderGroupsPage(page, { signal, hasRole, refreshPage }) {
  const groups = await getJson("groups", {}, signal);

  /** Edits `group`, or adds one if it is null. */
  async function editGroup(group, conflict = null) {
    // A new group starts without doors, so that each one is granted explicitly.
    const accessFields = await createAccessFields(group ?? { checkpoints: "none" });
    const firstField = group
      ? createElement("p", {}, `This changes the rules of ${formatCount(group.members, "member")}.`)
      : createField("Name", createInput("name", { required: true, maxLength: 256 }));

    function saveGroup(values) {
      const body = accessFields.getChanges();
      if (group) {
        const path = buildItemPath("groups", group.name);
        return sendIfUnchanged("PUT", path, group, { body }).catch(returnConflict);
      }
      if (/^\.{0,2}$/.test(values.name.trim())) {
        throw new Error("A group needs a name other than dots or spaces.");
      }
      return requestJson("PUT", buildItemPath("groups", values.name), {
        body: { checkpoints: "none", ...body },
        createOnly: true,
      });
    }

    const title = group?.name ?? "Add group";
    const fields = [renderConflict(conflict), firstField, accessFields.element];
    const result = await openFormDialog(title, fields, createSubmitButton("Save"), saveGroup);
    if (result instanceof ConflictError) return editGroup(result.current, result);
    if (result) showSyncStatus("Saved.", result);
    if (result || conflict) refreshPage();
  }

  function removeGroup(group) {
    return sendIfUnchanged("DELETE", buildItemPath("groups", group.name), group).finally(
      refreshPage,
    );
  }

  function renderCells(group) {
    const membersUrl = `#${buildUrl("people", { group: group.name })}`;
    return [
      createName(group.name),
      [
        createLink(membersUrl, formatCount(group.members, "member")),
        group.behind > 0 && createBadge(`${group.behind} behind: save again`, "warn"),
      ],
      formatDoors(group.checkpoints),
      formatSchedule(group),
      hasRole("administrator") &&
        createActionBar(
          createButton("Edit", () => editGroup(group)),
          !group.members && createButton("Remove", () => removeGroup(group), "risky"),
        ),
    ];
  }

  const addButton = createButton("Add group", () => editGroup(null), "primary");
  const content = groups.length
    ? createTable(["Name", "Members", "Doors", "Hours", ""], groups.map(renderCells))
    : createEmptyState("A group gives several people the same doors and hours. There is none yet.");
  setChildren(
    page,
    createHeader("Groups", hasRole("administrator") && addButton),
    createCard(null, content),
  );
}
