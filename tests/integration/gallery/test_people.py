"""Search, groups, renames, operators, history and anonymization, on SQLite and PostgreSQL."""

import hashlib
import io

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError, ValidationError
from rangegate.gallery.repositories import history
from rangegate.gallery.repositories.history import DECISION_OUTCOMES
from rangegate.gallery.roster.csv_file import export_roster
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store

OFFICE_HOURS = {"schedule": "mon-fri 08:00-18:00", "time_zone": "Europe/Berlin"}


def test_search_matches_normalized_prefixes_and_numbers(gallery):
    for name in "Ted Long", "United Alfred", "Łukasiewicz", "Søren", "O\u2019Brien", "李明", "100%":
        gallery.admin.add(name)
    gallery.admin.set_rules("Søren", staff_number="007", card=12)
    for query, expected in {
        "ted": ["Ted Long"],
        "LONG te": ["Ted Long"],
        "Lukasiewicz": ["Łukasiewicz"],
        "soren": ["Søren"],
        "007": ["Søren"],
        "12": ["Søren"],
        "O'Brien": ["O\u2019Brien"],
        "brien": ["O\u2019Brien"],
        "明": ["李明"],
        "%": [],
        "_ed": [],
    }.items():
        assert [person.name for person in gallery.admin.search(query).people] == expected, query


def test_person_can_be_added_before_enrollment(gallery):
    added = gallery.admin.add("ada", card=5, checkpoints="all")
    gallery.sync_door()
    assert [change.has_template for change in gallery.store.people.list_changes(0)] == [False]
    enrolled = gallery.enroll_person("ada", valid_until="today")
    assert (enrolled.id, enrolled.card, enrolled.views) == (added.id, 5, 1)
    assert (
        get_current_timestamp() < enrolled.rules.valid_until < get_current_timestamp(86_400 + 3600)
    )
    gallery.sync_door()
    assert gallery.store.people.templates.read_template(added.row_id) == b"face"


def test_members_inherit_group_rules_and_retain_them_after_leaving(gallery):
    admin = gallery.admin
    admin.groups.set("Cleaners", "lobby", **OFFICE_HOURS)
    assert admin.add("ada", group="cleaners").rules.checkpoints == '["lobby"]'
    with pytest.raises(RefusedError, match="sets its members"):
        admin.set_rules("ada", schedule="none")
    with pytest.raises(RefusedError, match="no group"):
        admin.set_rules("ada", group="Cooks")
    with pytest.raises(RefusedError, match="has members"):
        admin.groups.remove("Cleaners")
    admin.groups.set("CLEANERS", "none")
    gallery.sync_door()
    assert not gallery.store.people.get_person("ada").rules.includes_checkpoint("lobby")
    assert [membership[1:] for membership in admin.groups.all()] == [(1, 0)]
    rules = admin.set_rules("ada", group="none").rules
    assert (rules.group, rules.checkpoints) == (None, "[]")
    assert rules.parse_schedule().zone == "Europe/Berlin"


def test_name_swap_between_syncs_is_replicated(gallery):
    for name in "ada", "bea":
        gallery.enroll_person(name, name.encode())
    gallery.record_decision("ada")
    for old_name, new_name in ("ada", "x"), ("bea", "ada"), ("x", "bea"):
        gallery.admin.set_rules(old_name, rename=new_name)
    gallery.sync_door()
    people = gallery.store.people
    templates_by_name = {
        person.name: (people.templates.read_template(person.row_id), person.rules.enabled)
        for person in people.list_people()
    }
    assert templates_by_name == {"ada": (b"bea", True), "bea": (b"ada", True)}
    assert gallery.list_history(person="bea") == [("ada", "accepted")]
    assert gallery.list_history(person="ada") == []


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_restore_does_not_revert_rename_revocation_or_anonymization(
    standalone, tmp_path, is_corrupt
):
    for name in "ada", "Bea Secret":
        standalone.enroll_person(name)
        standalone.record_decision(name)
    token = standalone.admin.operators.add_operator("gone", "administrator")
    write_backup(standalone.store, tmp_path / "backup")
    standalone.admin.set_rules("ada", rename="Ada L")
    standalone.admin.set_rules("Bea Secret", rename="Bea Hidden")
    standalone.admin.remove("Bea Hidden", anonymise=True)
    standalone.admin.operators.revoke_operator("gone")
    if is_corrupt:
        standalone.store.database.run("PRAGMA ignore_check_constraints = ON")
        standalone.store.database.run("INSERT INTO clients (name, rights) VALUES ('odd', '[]')")
    standalone.store.close()
    assert (
        restore_backup(tmp_path / "backup", standalone.store.state_directory).new_epoch
        == is_corrupt
    )
    with Store(standalone.store.state_directory) as store:
        assert [person.name for person in store.people.list_people()] == ["Ada L"]
        assert Administration(store, "olga").operators.find_by_token(token) is None
        assert "Bea" not in str(list(store.audit.iter_records()))
        assert store.audit.verify_chain().fault is None


def test_anonymization_removes_name_and_card_and_preserves_audit_chain(gallery):
    gallery.enroll_person("Zebedee Old", consent="Zebedee's form")
    gallery.admin.set_rules("Zebedee Old", card=918273645)
    gallery.enroll_person("ada")
    for name in "Zebedee Old", "ada":
        gallery.record_decision(name, card=gallery.admin.person(name).card)
    gallery.admin.set_rules("Zebedee Old", rename="Zebedee New")
    gallery.record_decision("Zebedee New", "unknown")
    audit_heads = [
        backend.database.read_counters().audit_head for backend in (gallery.store, gallery.backend)
    ]
    assert gallery.admin.remove("Zebedee New", anonymise=True).unanonymised_record_count == 0
    gallery.sync_door()
    logs = [gallery.store.audit, gallery.backend.audit]
    for log, head in zip(logs, audit_heads, strict=True):
        assert log.verify_chain().fault is None
        assert head in [record.mac for record in log.iter_records()]
    if gallery.server:
        logs.append(gallery.server.doors.open_audit_log("lobby"))
    database_bytes = b"".join(
        path.read_bytes() for path in gallery.store.state_directory.glob("gallery.db*")
    )
    for text in "Zebedee", "918273645":
        assert text not in str([list(log.iter_records()) for log in logs])
        assert text.encode() not in database_bytes
    assert gallery.list_history() == [(None, "rejected"), ("ada", "accepted"), (None, "accepted")]


def test_anonymizing_or_editing_record_without_key_fails_verification(standalone):
    for name in "ada", "bea":
        standalone.enroll_person(name)
        standalone.record_decision(name)
    standalone.admin.remove("ada", anonymise=True)
    database, audit = standalone.store.database, standalone.store.audit
    anonymized_record, intact_record = audit.iter_records(kind="decision")
    digest = hashlib.sha256(
        msgspec.json.encode((intact_record.salt, intact_record.person, intact_record.detail))
    ).digest()
    for assignment, values in (
        ("person = 'eve'", [anonymized_record.id]),
        ("detail = replace(detail, 'match', 'stale')", [anonymized_record.id]),
        (
            "person = NULL, salt = NULL, detail = ?, erasure = ?",
            [anonymized_record.detail, digest + anonymized_record.erasure[32:], intact_record.id],
        ),
    ):
        with pytest.raises(ZeroDivisionError), database.transaction():
            database.run(f"UPDATE audit SET {assignment} WHERE id = ?", *values)
            assert "altered" in audit.verify_chain().fault
            raise ZeroDivisionError  # to roll back
    assert audit.verify_chain().fault is None


def test_history_is_filtered_and_paginated(gallery, monkeypatch):
    monkeypatch.setattr(history, "HISTORY_PAGE_SIZE", 2)
    for name in "Ted", "Teddy":
        gallery.admin.add(name)
    for name, reason, age_s in (
        ("Ted", "match", 9e4),
        ("Teddy", "match", 50),
        ("Ted", "unknown", 40),
        ("Ted", "not_authorized", 30),
        (None, "no_face", 20),
        ("Ted", "unknown", 10),
    ):
        gallery.record_decision(name, reason, age_s)
    all_entries = gallery.list_history()
    assert [result[0] for _, result in all_entries] == list("rrdraa")
    assert gallery.list_history(door="lobby") == all_entries and not gallery.list_history(
        door="yard"
    )
    assert gallery.list_history(search="ted", results=["accepted"]) == all_entries[-2:]
    monkeypatch.setattr(history, "MAX_INDEXED_PERSON_IDS", 1)
    assert gallery.list_history(search="ted", results=["accepted"]) == all_entries[-2:]
    assert gallery.list_history(person="Ted", until=get_current_timestamp(-3600)) == [
        ("Ted", "accepted")
    ]
    assert len(gallery.list_history(person="Ted", results=(*DECISION_OUTCOMES, "change"))) == 5
    [summary] = gallery.admin.history.list_frequent_rejects(get_current_timestamp(-3600))
    assert (summary.person.name, summary.accept_count, summary.reject_count) == ("Ted", 0, 2)


def test_operator_credentials_are_verified_and_tampered_role_is_rejected(gallery):
    operators = gallery.admin.operators
    token = operators.add_operator("gus", "guard")
    operators.add_operator("rita", "reception", "corre\u0301ct horse")
    rita = operators.find_by_name("rita")
    assert rita.password_hash.startswith("$argon2id$")
    assert rita.verify_password("corréct horse") and not rita.verify_password("correct horse")
    with pytest.raises(ValidationError):
        operators.add_operator("weak", "guard", "short")
    assert operators.find_by_token(token).role == "guard"
    gallery.backend.database.run("UPDATE operators SET role = 'administrator' WHERE name = 'gus'")
    assert operators.find_by_token(token) is None


HR_CSV = """Report of 4 January
Employee ID;Surname;Given;Dept;Status;Badge
7;Lovelace;Ada;Ops;Active;11
8;Gone;Bob;Ops;Leaver;
9;Newman;Cy;Ops;Active;12
10;Never;Here;Ops;Leaver;
11;Wrong;Twice;Nope;Resting;x
"""
HR_MAPPING = {
    "columns": [
        ("Given", "person"),
        ("surname", "person"),
        ("Dept", "group"),
        ("Status", "leaver"),
        ("Badge", "card"),
    ],
    "values": [("group", "OPS", "Staff")],
}


def test_hr_file_is_previewed_then_applied(gallery):
    admin = gallery.admin
    admin.groups.set("Staff", "all")
    admin.add("Ada King", staff_number="007", enabled=False)
    admin.add("Bob Gone")
    before = admin.people()
    assert (
        sum("unknown column" in message for message in gallery.plan_import(HR_CSV).error_messages)
        == 4
    )
    plan = gallery.plan_import(HR_CSV, **HR_MAPPING)
    assert admin.people() == before
    assert [change.name_in_file for change in plan.preview] == ["Ada Lovelace", None, None]
    [message] = plan.error_messages
    assert message.startswith("row 7") and "'Resting'" in message and "card 'x'" in message
    assert admin.apply_roster(plan) == (3, 1, [message])
    after = {person.name: person.rules for person in admin.people()}
    assert after == {change.person.name: change.rules for change in plan.preview}
    assert {
        name: (rules.staff_number, rules.enabled, rules.card) for name, rules in after.items()
    } == {
        "Ada King": ("007", False, 11),  # `Active` does not enable a disabled person
        "Bob Gone": ("8", False, None),
        "Cy Newman": ("9", True, 12),
    }
    export_roster(admin.people(), exported := io.StringIO())
    for repeated_plan in (
        gallery.plan_import(HR_CSV, **HR_MAPPING),
        gallery.plan_import(exported.getvalue()),
    ):
        assert not repeated_plan.preview


@pytest.mark.parametrize(("name_cell", "error_count"), [("ZOË GONE", 0), ('"Gone, Zoe"', 1)])
def test_leaver_is_disabled_under_any_name_spelling(standalone, name_cell, error_count):
    standalone.admin.add("Zoë Gone")
    plan = standalone.plan_import(f"Name,Leaver\n{name_cell},Yes\nNever Here,Yes")
    assert (len(plan.row_errors), plan.unknown_leavers) == (error_count, ["Never Here"])
    standalone.admin.apply_roster(plan)
    assert [(person.name, person.rules.enabled) for person in standalone.admin.people()] == [
        ("Zoë Gone", False)
    ]


def test_staff_number_distinguishes_namesakes_and_mismatch_is_row_error(standalone):
    for name, staff_number in ("John Smith", "1"), ("John Smith (IT)", "2"), ("Ada", "3"):
        standalone.admin.add(name, staff_number=staff_number)
    plan = standalone.plan_import("name,employee id,card\nJohn Smith,2,5\nAda,1,6\nJohn Smith,4,7")
    assert [(change.person.name, change.rules.card) for change in plan.preview] == [
        ("John Smith (IT)", 5),
        ("John Smith", 7),
    ]
    assert [change.is_new for change in plan.preview] == [False, True]
    assert [error.row_number for error in plan.row_errors] == [3]


@given(
    st.lists(
        st.tuples(
            st.sampled_from("abcde"),
            st.sampled_from(["", "none", "1", "2", "3", "4"]),
            st.sampled_from(["", "yes", "no"]),
        ),
        max_size=6,
    )
)
def test_dry_run_matches_applied_import(make_gallery, tmp_path_factory, rows):
    create_store(state_directory := tmp_path_factory.mktemp("r"))
    with Store(state_directory) as store:
        store.database.run("PRAGMA synchronous = OFF")
        gallery = make_gallery(store)
        expected = {
            name: gallery.admin.add(name, card=card).rules for card, name in enumerate("abc", 1)
        }
        plan = gallery.plan_import("person,card,enabled\n" + "\n".join(map(",".join, rows)))
        assert gallery.admin.apply_roster(plan).problems == plan.error_messages
        expected |= {change.person.name: change.rules for change in plan.preview}
        assert {person.name: person.rules for person in store.people.list_people()} == expected
        assert not any(
            expected[name].enabled for name, _, enabled in rows if enabled == "no" and name in "abc"
        )
