"""A roster import never widens access implicitly, and never changes the wrong person."""

import io

import pytest

from rangegate.gallery.errors import ValidationError
from rangegate.gallery.roster.csv_file import export_roster


def get_rules(gallery):
    return {person.name: person.rules for person in gallery.admin.people()}


@pytest.mark.parametrize(
    ("heading", "columns"), [("Active", ()), ("enabled", ()), ("State", [("State", "enabled")])]
)
def test_disabled_person_is_enabled_only_with_enable_option(gallery, heading, columns):
    gallery.admin.add("ada", enabled=False)
    csv_text = f"Name,{heading},card\nada,yes,7"
    plan = gallery.plan_import(csv_text, columns)
    assert [person.name for person in plan.kept_disabled] == ["ada"]
    gallery.admin.apply_roster(plan)
    assert (get_rules(gallery)["ada"].enabled, get_rules(gallery)["ada"].card) == (False, 7)
    plan = gallery.plan_import(csv_text, columns, enable=True)
    assert [change.widened_rules for change in plan.preview] == [["enabled"]]
    gallery.admin.apply_roster(plan)
    assert get_rules(gallery)["ada"].enabled


@pytest.mark.parametrize("row_name", ["Mallory Jones", "Mallory van Dyke", "李明"])
def test_staff_number_with_other_name_needs_confirmation(gallery, row_name):
    existing_person = gallery.admin.add(
        "Ada van King", staff_number="7", enabled=False, checkpoints="none"
    )
    csv_text = f"Name,Employee ID,Active,card,checkpoints\n{row_name},7,yes,99,all"
    [row_error] = gallery.plan_import(csv_text, enable=True).row_errors
    assert row_error.candidates == [existing_person]
    assert gallery.import_csv(csv_text, enable=True).changed == 0
    assert gallery.admin.people() == [existing_person]
    assert gallery.import_csv(csv_text, skipped_rows=[2]) == (0, 0, [])
    assert "belongs to" in gallery.import_csv(csv_text, matches={2: "new"}).problems[0]
    assert gallery.import_csv(csv_text, matches={2: existing_person.id}) == (1, 0, [])
    assert gallery.admin.person(existing_person.id).card == 99


def test_decision_for_unknown_row_or_person_is_rejected(standalone):
    for options in {"skipped_rows": [9]}, {"matches": {2: "ada"}}:
        with pytest.raises(ValidationError):
            standalone.plan_import("name,card\nada,1", **options)


@pytest.mark.parametrize("add", [False, True])
def test_leaver_does_not_disable_namesake_with_other_staff_number(gallery, add):
    namesake = gallery.admin.add("John Smith", staff_number="1")
    gallery.import_csv("Name,Employee ID,Leaver\nJohn Smith,2,yes", add=add)
    assert gallery.admin.people() == [namesake]
    leaver = gallery.admin.add("Ada King", staff_number="2")
    result = gallery.import_csv("Name,Employee ID,Leaver\nJohn Smith,2,yes", add=add)
    assert (result.changed, len(result.problems)) == (1, 1)
    assert not gallery.admin.person(leaver.id).rules.enabled
    assert gallery.admin.person(namesake.id) == namesake


def test_leaver_with_ambiguous_name_is_row_error_and_changes_nothing(standalone):
    namesakes = [standalone.admin.add("John Smith") for _ in range(2)]
    [row_error] = standalone.plan_import("Name,Leaver\nJohn Smith,yes").row_errors
    assert set(row_error.candidates) == set(namesakes)
    assert standalone.import_csv("Name,Leaver\nJohn Smith,yes").changed == 0


def test_new_namesakes_are_added_once(gallery):
    text = "Name,Employee ID,card\nJohn Smith,1,11\nJohn Smith,2,12\nJohn Smith,2,12"
    simultaneous_plan = gallery.plan_import("Name,card\nJohn Smith,\n")
    assert gallery.import_csv(text) == (2, 0, [])
    assert gallery.import_csv(text) == (0, 2, [])
    assert "meanwhile" in gallery.admin.apply_roster(simultaneous_plan).problems[0]
    export_roster(gallery.admin.people(), exported := io.StringIO())
    assert gallery.import_csv(exported.getvalue()) == (0, 2, [])
    assert sorted(person.card for person in gallery.admin.people()) == [11, 12]


@pytest.mark.parametrize("anonymise", [False, True])
@pytest.mark.parametrize("row", ["Zoë Gone,7", "GONE Zoe,", "Zoe Married,007", "Zoë Maiden,"])
def test_erased_person_is_not_added_again(standalone, row, anonymise):
    standalone.admin.add("Zoë Maiden", staff_number="7")
    standalone.admin.set_rules("Zoë Maiden", rename="Zoë Gone")
    standalone.admin.remove("Zoë Gone", anonymise=anonymise)
    assert "was erased" in standalone.import_csv(f"Name,Employee ID\n{row}").problems[0]
    assert standalone.admin.people() == []
    assert standalone.import_csv("Name,Employee ID\nZoë Gone,8") == (1, 0, [])  # a namesake
    assert standalone.import_csv(f"Name,Employee ID\n{row}", matches={2: "new"}) == (1, 0, [])


@pytest.mark.parametrize(
    "footer",
    [
        "Total;;",
        ";Total;",
        "TOTAL:;1;",
        "1;Grand total;",
        "Total;1;",
        "Summe;;",
        ";Total employees: 2;",
        ";Report generated on 04/01/2027;",
        ";2 records;",
        ";Total headcount: 5;",
        ";Total for department;",
        ";Sales Total;",
    ],
)
def test_summary_row_is_skipped(standalone, footer):
    plan = standalone.plan_import(
        f"Employee ID;Name;card\n1;Sumi Total;5\n2;Count Basie;6\n{footer}"
    )
    assert [change.person.name for change in plan.preview] == ["Sumi Total", "Count Basie"]
    assert plan.summary_rows == [4]
    assert plan.row_errors == []


@pytest.mark.parametrize(
    "text",
    [
        "Last name;First name\nKing;Ada",
        "SURNAME;Forename;Full name\nKing;Ada;Ada King",
        "Name;First name\nKing;Ada",
        "Family name;Middle name;Given name\nKing;;Ada",
    ],
)
def test_name_parts_are_joined_first_name_first(standalone, text):
    standalone.import_csv(text)
    assert list(get_rules(standalone)) == ["Ada King"]


def test_import_and_edit_read_dates_in_gallery_zone(gallery):
    gallery.admin.set_time_zone("Pacific/Auckland")
    gallery.admin.add("ada", valid_until="2031-06-30", schedule="mon 08:00-09:00")
    gallery.import_csv("name,valid_until\nbea,2031-06-30")
    assert {rules.valid_until for rules in get_rules(gallery).values()} == {
        "2031-06-30T11:59:59.999Z"
    }
    assert get_rules(gallery)["ada"].parse_schedule().zone == "Pacific/Auckland"
    with pytest.raises(ValidationError, match="time zone"):
        gallery.admin.set_time_zone("Mars")


def test_plan_is_rejected_after_concurrent_group_change(gallery):
    gallery.admin.groups.set("Staff", "all")
    person = gallery.admin.add("ada", checkpoints="none")
    plan = gallery.plan_import("name,group\nada,Staff")
    gallery.admin.groups.set("Staff", "none")
    assert "meanwhile" in gallery.admin.apply_roster(plan).problems[0]
    assert gallery.admin.people() == [person]


@pytest.mark.parametrize("column", ["person_id", "staff_number"])
def test_row_of_erased_person_does_not_change_namesake(gallery, column):
    erased = gallery.admin.add("John Smith", staff_number="7")
    gallery.admin.remove(erased.id)
    visitor = gallery.admin.add("John Smith", checkpoints="none")
    value = erased.id if column == "person_id" else "007"
    text = f"name,{column},card,checkpoints\nJohn Smith,{value},111,all"
    [message] = gallery.import_csv(text).problems
    assert "erased person" in message
    assert gallery.admin.people() == [visitor]
    assert gallery.import_csv(text, matches={2: visitor.id}) == (1, 0, [])


@pytest.mark.parametrize(
    "text",
    [
        "Last name,staff_number,leaver\nSum,E7,yes",
        "name,staff_number,leaver\nKit Sum,e7,yes",
        "name,staff_number,leaver,person_id\nKit Sum,E7,yes,none",
        "name,staff_number,leaver,Person ID\nKit Sum,E7,yes,10442",
    ],
)
def test_unusual_leaver_row_still_disables(standalone, text):
    standalone.admin.add("Kit Sum", staff_number="E7")
    assert standalone.import_csv(text).changed == 1
    assert not standalone.admin.person("Kit Sum").rules.enabled
