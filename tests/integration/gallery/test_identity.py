"""Person ids, names and conditional edits, on SQLite and on PostgreSQL."""

import pytest

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.enrollment import PendingTemplate
from rangegate.gallery.errors import (
    AmbiguousNameError,
    InvalidNameError,
    NotFoundError,
    PreconditionFailedError,
    RefusedError,
)


def test_anonymizing_keeps_history_of_earlier_namesake(gallery):
    earlier_person = gallery.enroll_person("John Smith")
    gallery.record_decision("John Smith")
    gallery.admin.remove("John Smith")
    gallery.enroll_person("John Smith")
    gallery.record_decision("John Smith", "not_authorized")
    assert gallery.list_history(person="John Smith") == [("John Smith", "denied")]
    gallery.admin.remove("John Smith", anonymise=True)
    with pytest.raises(AmbiguousNameError, match=earlier_person.id):  # the same command, run twice
        gallery.admin.remove("John Smith", anonymise=True)
    gallery.sync_door()
    assert gallery.list_history() == [(None, "denied"), ("John Smith", "accepted")]
    assert gallery.list_history(person=earlier_person.id) == [("John Smith", "accepted")]


def test_history_follows_rename_and_matches_normalized_name_after_erasure(gallery):
    gallery.enroll_person("Zoë Alt")
    gallery.record_decision("Zoë Alt")
    gallery.admin.set_rules("Zoë Alt", rename="Zoë Søndergård")
    gallery.record_decision("Zoë Søndergård")
    expected = [("Zoë Søndergård", "accepted"), ("Zoë Alt", "accepted")]
    for is_erased in False, True:
        if is_erased:
            gallery.admin.remove("Zoë Søndergård")
        for query in {"person": "Zoë Søndergård"}, {"person": "zoe alt"}, {"search": "SONDER zoe"}:
            assert gallery.list_history(**query) == expected, query
        assert gallery.list_history(person="Zoë") == gallery.list_history(search="Zed") == []
    assert gallery.admin.search("zoe").total == 0


def test_frequent_rejects_are_grouped_by_person_id(gallery):
    gallery.admin.add("Ted")
    for _ in range(2):
        gallery.record_decision("Ted", "unknown")
    renamed = gallery.admin.set_rules("Ted", rename="Edward")
    gallery.admin.add("Ted")
    gallery.record_decision("Ted", "unknown")
    [summary] = gallery.admin.history.list_frequent_rejects(get_current_timestamp(-60))
    assert (summary.person.id, summary.reject_count) == (renamed.id, 2)


@pytest.mark.parametrize("has_expired", [False, True])
def test_erased_person_can_be_anonymized_later(gallery, set_clock, has_expired):
    person = gallery.enroll_person("Zebedee", retain_until=get_current_timestamp(60))
    gallery.record_decision("Zebedee")
    if has_expired:
        set_clock(days=0.005)
        assert gallery.store.erase_expired().people == 1
        gallery.admin.erase_expired()
    else:
        gallery.admin.remove("Zebedee")
    gallery.sync_door()
    gallery.admin.remove("zebedee", anonymise=True)
    gallery.sync_door()
    assert gallery.list_history() == [(None, "accepted")]
    for backend in gallery.store, gallery.backend:
        assert backend.audit.verify_chain().fault is None
        rows = str([*backend.audit.iter_records(), *backend.database.run("SELECT * FROM people")])
        assert "zebedee" not in rows.lower()
        assert not backend.audit.count_records(person.id)


def test_search_words_of_erased_person_expire_with_their_records(gallery, set_clock):
    gallery.admin.add("Zebedee")
    gallery.admin.remove("Zebedee")
    gallery.backend.database.run("UPDATE people SET removed = '2021-01-01T00:00:00.000Z'")
    gallery.admin.erase_expired()
    assert "zebedee" not in str(gallery.backend.database.run("SELECT * FROM people")).lower()


def test_ambiguous_name_lists_candidates_and_id_selects_one(gallery):
    first = gallery.admin.add("John Smith", staff_number="1")
    second = gallery.admin.add("John Smith", staff_number="2")
    with pytest.raises(AmbiguousNameError, match=f"{first.id}.*number 1.*{second.id}.*number 2"):
        gallery.enroll_person("John Smith")
    assert gallery.enroll_person(second.id.upper()).views == 1
    gallery.sync_door()
    assert [person.views for person in gallery.store.people.list_by_name("John Smith")] == [0, 1]
    assert gallery.admin.search(first.id).people == [first]


def test_enrollment_follows_rename_and_never_adds_erased_person(gallery):
    visitor = gallery.admin.add("Visitor", valid_until="today")
    pending_template = PendingTemplate(b"face", "v", b"s", 1, "")
    enrollment = gallery.admin.begin_enrollment(visitor.id)
    gallery.admin.set_rules(visitor.id, rename="Vera")
    assert gallery.admin.finish_enrollment(enrollment, pending_template).rules == visitor.rules
    unenrolled_person = gallery.admin.add("Unscanned")
    enrollment = gallery.admin.begin_enrollment("Unscanned")
    gallery.admin.remove("Unscanned")
    with pytest.raises(RefusedError, match="meanwhile"):
        gallery.admin.finish_enrollment(enrollment, pending_template)
    with pytest.raises(NotFoundError):
        gallery.admin.begin_enrollment(unenrolled_person.id, checkpoints="all")
    assert [person.name for person in gallery.admin.people()] == ["Vera"]


def test_enrollment_options_do_not_overwrite_concurrent_restriction(gallery):
    gallery.admin.add("ada", valid_until="2090-01-01")
    enrollment = gallery.admin.begin_enrollment("ada", valid_until="2091-01-01")
    gallery.admin.set_rules("ada", valid_until="today")
    with pytest.raises(PreconditionFailedError, match="valid_until"):
        gallery.admin.finish_enrollment(enrollment, PendingTemplate(b"face", "v", b"s", 1, ""))


@pytest.mark.parametrize("name", [" ", "\u200b", "\u3164 \u00a0", ".", "..", "p_" + "a" * 20])
def test_invalid_name_is_rejected(standalone, name):
    with pytest.raises(InvalidNameError):
        standalone.admin.add(name)
    standalone.admin.add("ada")
    if name.strip():
        with pytest.raises(InvalidNameError):
            standalone.admin.set_rules("ada", rename=name)


@pytest.mark.parametrize(
    "spelling",
    ["Ada\u200b King", "Ada\u00a0 King", "\ufeffAda Ki\u00adng\u202c", "Ada\u200d King\ufe0f"],
)
def test_invisible_characters_do_not_create_duplicate_name(standalone, spelling):
    assert standalone.enroll_person("Ada King").id == standalone.enroll_person(spelling).id
    assert standalone.admin.groups.set(spelling, "all").name == "Ada King"
    standalone.admin.operators.add_operator("Ada King", "guard")
    with pytest.raises(RefusedError, match="already"):
        standalone.admin.operators.add_operator(spelling, "guard")


@pytest.mark.parametrize("blank_name", ["", " "])
def test_blank_rename_does_not_roll_back_disable(gallery, blank_name):
    gallery.admin.add("ada")
    person = gallery.admin.set_rules("ada", rename=blank_name, enabled=False)
    assert (person.name, person.rules.enabled) == ("ada", False)


def test_stale_group_edit_is_rejected(gallery):
    groups = gallery.admin.groups
    stale_group = groups.set("Staff", "all")
    with pytest.raises(PreconditionFailedError, match="already"):
        groups.set("STAFF", "all", create_only=True)
    groups.set("Staff", "none", if_match=stale_group.etag)
    with pytest.raises(PreconditionFailedError):
        groups.set("Staff", "all", if_match=stale_group.etag)
    with pytest.raises(PreconditionFailedError):
        groups.remove("Staff", if_match=stale_group.etag)
    groups.remove("Staff")
    with pytest.raises(PreconditionFailedError, match="removed"):
        groups.set("Staff", "all", if_match=stale_group.etag)
    assert groups.all() == []


@pytest.mark.parametrize(
    "edit",
    [
        lambda gallery: gallery.admin.groups.set("Staff", "lobby"),
        lambda gallery: gallery.admin.set_rules("ada", staff_number="1"),
        lambda gallery: gallery.admin.set_rules("ada", rename="bea"),
        lambda gallery: gallery.enroll_person("ada"),
    ],
    ids=["group", "rules", "rename", "enroll"],
)
def test_only_enabling_reauthenticates_tampered_row(gallery, edit):
    gallery.admin.groups.set("Staff", "all")
    person = gallery.admin.add("ada", group="Staff", valid_until="2020-01-01")
    gallery.backend.database.run("UPDATE people SET valid_until = NULL")
    edit(gallery)
    gallery.sync_door()
    assert gallery.admin.person(person.id).is_tampered
    assert gallery.store.people.get_person(person.id).is_tampered
    assert not gallery.admin.set_rules(person.id, enabled=True).is_tampered


@pytest.mark.parametrize(
    "assignment",
    ["person_id = 'p_other'", "person_id = NULL", "person_id = NULL, person_mac = NULL"],
)
def test_tampered_attribution_fails_verification(gallery, assignment):
    gallery.admin.add("ada")
    assert gallery.backend.audit.verify_chain().fault is None
    gallery.backend.database.run(f"UPDATE audit SET {assignment} WHERE person = 'ada'")
    assert "altered" in gallery.backend.audit.verify_chain().fault


def test_unauthenticated_anonymized_tombstone_is_ignored(site):
    site.enroll_person("ada")
    site.record_decision("ada")
    site.admin.remove("ada")
    site.server.database.run("UPDATE people SET ending = 'anonymised'")
    site.sync_door()
    site.admin.erase_expired()
    assert site.list_history() == [("ada", "accepted")]
    assert [record.person for record in site.store.audit.iter_records(kind="decision")] == ["ada"]


def test_rejected_change_inside_transaction_is_rolled_back(gallery, monkeypatch):
    people = gallery.backend.people
    person = gallery.admin.add("ada", card=7)

    def reject_change(*_, **__):
        raise RefusedError("refused after the card was cleared")

    monkeypatch.setattr(people, "_record_change", reject_change)
    with gallery.backend.database.transaction(), pytest.raises(RefusedError):
        people.set_rules({person: person.rules._replace(card=8)})
    assert gallery.admin.people() == [person]
