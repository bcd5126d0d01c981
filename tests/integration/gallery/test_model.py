"""Random sequences of changes and faults, checked against a model of access and history.

Templates are a few bytes and the matcher is not run: each person is assumed to match, and the
daemon's `authorize_outcome` makes the access decision.
"""

import io
import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.daemon.config import Config
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.authorization import authorize_outcome
from rangegate.daemon.tracking.attempt import Outcome
from rangegate.gallery.administration import Administration
from rangegate.gallery.enrollment import PendingTemplate, get_template_version
from rangegate.gallery.errors import (
    AmbiguousNameError,
    NotFoundError,
    PreconditionFailedError,
    RefusedError,
    ValidationError,
)
from rangegate.gallery.repositories.history import HistoryQuery
from rangegate.gallery.roster.csv_file import read_roster
from rangegate.gallery.roster.planner import ImportOptions
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store

NAMES = st.sampled_from(["ada", "bob", "李明"])
INDICES = st.integers(0, 99)
PAST, FUTURE = get_current_timestamp(-SECONDS_PER_DAY), get_current_timestamp(20 * SECONDS_PER_DAY)
RULE_CHANGES = st.sampled_from(
    [
        {"enabled": False},
        {"enabled": True},
        {"valid_from": FUTURE, "valid_until": "none"},
        {"valid_from": "none"},
        {"valid_from": "none", "valid_until": PAST},
        {"valid_from": "none", "valid_until": FUTURE},
        {"valid_until": "none"},
        {"retain_until": FUTURE},
        {"retain_until": "none"},
    ]
)
UNVERIFIED_JUMP_DAYS = 30


@dataclass(frozen=True)
class ExpectedPerson:
    name: str
    staff_number: str
    face: bytes = b""
    enabled: bool = True
    valid_from: str = "none"
    valid_until: str = "none"
    retain_until: str = "none"

    def is_accepted(self, clock_offset_days):
        if clock_offset_days:
            date_limits = {self.valid_from, self.valid_until, self.retain_until}
            return self.enabled and date_limits == {"none"}
        return self.enabled and self.valid_until != PAST and self.valid_from == "none"


def select_item(items, index):
    return list(items)[index % len(items)]


has_people = precondition(lambda self: self.enrolled)
has_erased = precondition(lambda self: self.erased_ids)


class CheckpointMachine(RuleBasedStateMachine):
    def __init__(self, set_clock):
        super().__init__()
        self.set_clock, self.clock_offset_days = set_clock, 0
        set_clock(days=0)
        self.exit_stack = ExitStack()
        self.directory = Path(self.exit_stack.enter_context(tempfile.TemporaryDirectory()))
        create_store(self.directory / "state")
        self.open_store()
        self.store.clock.save_last_trusted_time()
        self.backend = self.store
        self.enrolled = {}  # by person id
        self.erased_ids, self.anonymized_ids = [], set()
        self.decisions = []  # (person id, the name at that time, the event's id)
        self.read_versions = []  # (person id, etag, the model's person at that time)
        self.backups = []  # (path, the decisions that it contains)
        self.last_serial = 0

    def open_store(self):
        self.store = self.exit_stack.enter_context(Store(self.directory / "state"))
        self.store.database.run("PRAGMA synchronous = OFF")

    def teardown(self):
        self.exit_stack.close()

    @property
    def admin(self):
        return Administration(self.backend, "olga")

    def allocate_serial(self):
        self.last_serial += 1
        return self.last_serial

    def update_model(self, person_id, **changes):
        self.enrolled[person_id] = replace(self.enrolled[person_id], **changes)

    def apply_rule_change(self, reference, person_id, change, **options):
        try:
            self.admin.set_rules(reference, **options, **change)
        except ValidationError as error:  # with the clock ahead, retain_until is in the past
            assert self.clock_offset_days > 0 and "has passed" in str(error)
        else:
            self.update_model(person_id, **change)

    def get_people_at_door(self):
        return self.enrolled

    @initialize(names=st.lists(NAMES, min_size=2, max_size=3))
    def add_first_people(self, names):
        for index, name in enumerate(names):
            self.add_person(name)
            self.enroll_face(index, replace_views=False)
            self.record_decision(index)

    @rule(name=NAMES)
    def add_person(self, name):
        staff_number = str(self.allocate_serial())
        person = self.admin.add(name, staff_number=staff_number, checkpoints="all")
        assert person.id not in {*self.enrolled, *self.erased_ids}
        self.enrolled[person.id] = ExpectedPerson(name, staff_number)

    @has_people
    @rule(index=INDICES, replace_views=st.booleans())
    def enroll_face(self, index, replace_views):
        person_id, people = select_item(self.enrolled, index), self.backend.people
        enrollment = self.admin.begin_enrollment(person_id, replace=replace_views)
        view = b"%d;" % self.allocate_serial()
        template = (
            view
            if replace_views
            else people.templates.read_template(enrollment.existing_person.row_id) + view
        )
        pending_template = PendingTemplate(
            template=template,
            index_version="v",
            index_features=b"s",
            view_count=1,
            base_template_version=get_template_version(people, enrollment.existing_person),
        )
        self.admin.finish_enrollment(enrollment, pending_template)
        self.update_model(
            person_id, face=view if replace_views else self.enrolled[person_id].face + view
        )

    @has_erased
    @rule(index=INDICES)
    def enroll_erased_person(self, index):
        with pytest.raises(NotFoundError):
            self.admin.begin_enrollment(select_item(self.erased_ids, index), checkpoints="all")

    @rule(name=NAMES, change=RULE_CHANGES)
    def change_rule_by_name(self, name, change):
        matches = [person_id for person_id, person in self.enrolled.items() if person.name == name]
        if len(matches) == 1:
            self.apply_rule_change(name, *matches, change)
            return
        with pytest.raises(AmbiguousNameError if matches else NotFoundError) as error_info:
            self.admin.set_rules(name, **change)
        assert all(person_id in str(error_info.value) for person_id in matches)

    @has_people
    @rule(index=INDICES, change=RULE_CHANGES)
    def change_rule_conditionally(self, index, change):
        person_id = select_item(self.enrolled, index)
        etag = self.admin.person(person_id).etag
        self.read_versions.append((person_id, etag, self.enrolled[person_id]))
        self.apply_rule_change(person_id, person_id, change, if_match=etag)

    @precondition(lambda self: self.read_versions)
    @rule(index=INDICES)
    def submit_stale_edit(self, index):
        person_id, etag, version = select_item(self.read_versions, index)
        if self.enrolled.get(person_id) != version:
            with pytest.raises(
                PreconditionFailedError if person_id in self.enrolled else RefusedError
            ):
                self.admin.set_rules(person_id, if_match=etag, enabled=True, valid_until="none")

    @has_people
    @rule(index=INDICES, name=NAMES)
    def rename_person(self, index, name):
        person_id = select_item(self.enrolled, index)
        self.admin.set_rules(person_id, rename=name)
        self.update_model(person_id, name=name)

    @has_people
    @rule(index=INDICES, is_active=st.booleans(), is_misnamed=st.booleans(), enable=st.booleans())
    def import_row(self, index, is_active, is_misnamed, enable):
        person_id = select_item(self.enrolled, index)
        person = self.enrolled[person_id]
        name = "Somebody Else" if is_misnamed else person.name
        csv_text = f"Name,Employee ID,Active\n{name},{person.staff_number},{is_active}\nTotal,1,"
        options = ImportOptions(add=True, enable=enable)
        self.admin.apply_roster(
            self.admin.plan_roster(read_roster(io.BytesIO(csv_text.encode())), options)
        )
        if not is_active or (enable and not is_misnamed):
            self.update_model(person_id, enabled=is_active)

    @has_people
    @rule(index=INDICES, anonymise=st.booleans())
    def remove_person(self, index, anonymise):
        person_id = select_item(self.enrolled, index)
        self.admin.remove(person_id, anonymise=anonymise)
        staff_number = self.enrolled.pop(person_id).staff_number
        self.erased_ids.append(person_id)
        if anonymise:
            self.anonymized_ids.add(person_id)
        roster = read_roster(io.BytesIO(f"Name,Employee ID\nReturning,{staff_number}".encode()))
        assert not self.admin.plan_roster(roster, ImportOptions(add=True)).changes

    @has_erased
    @rule(index=INDICES)
    def anonymize_erased_person(self, index):
        person_id = select_item(self.erased_ids, index)
        self.admin.remove(person_id, anonymise=True)
        self.anonymized_ids.add(person_id)

    @precondition(lambda self: self.get_people_at_door() and not self.clock_offset_days)
    @rule(index=INDICES)
    def record_decision(self, index):
        person = self.store.people.get_person(select_item(self.get_people_at_door(), index))
        event = {"id": self.allocate_serial(), "reason": "match"}
        event |= {"person": person.name, "person_id": person.id}
        with self.store.database.transaction():
            seq = self.store.database.read_counters().seq + 1
            self.store.audit.record_decision(get_current_timestamp(), seq, person, event)
        self.decisions.append((person.id, person.name, event["id"]))

    @rule(days=st.sampled_from([0, 0, 0, -20_000, -2, UNVERIFIED_JUMP_DAYS, 365, 26_000]))
    def jump_clock_and_purge(self, days):
        self.set_clock(days=days)
        self.clock_offset_days = days
        while self.store.purge_expired_batch():
            pass
        is_plausible = days == 0 or (days == UNVERIFIED_JUMP_DAYS and self.backend is self.store)
        if is_plausible:
            assert self.admin.erase_expired() == (0, 0)
        else:
            with pytest.raises(RefusedError):
                self.admin.erase_expired()

    @rule()
    def write_backup(self):
        path = self.directory / f"backup{len(self.backups)}"
        write_backup(self.store, path)
        self.backups.append((path, list(self.decisions)))

    @precondition(lambda self: self.backups)
    @rule(index=INDICES)
    def restore_any_backup(self, index):
        restore_backup(select_item(self.backups, index)[0], self.store.state_directory)

    @precondition(lambda self: self.backend is self.store)
    @rule(oldest_first=st.booleans())
    def restore_on_new_machine(self, oldest_first):
        self.write_backup()
        self.store.close()
        key_path = shutil.move(self.store.state_directory / "key", self.directory / "key")
        shutil.rmtree(self.store.state_directory)
        backups = [self.backups[0], self.backups[-1]] if oldest_first else self.backups[-1:]
        for path, _ in backups:
            restore_backup(path, self.directory / "state", given_key=key_path)
        self.decisions = list(backups[0][1])  # two hash chains cannot be merged
        self.open_store()
        self.backend = self.store

    @invariant()
    def check_door(self):
        self.check_access()
        self.check_history(self.store, self.anonymized_ids)

    def check_access(self):
        config = Config("lobby")
        revision = self.store.database.read_counters().revision
        actual = {}
        for person in self.store.people.list_people():
            outcome = Outcome(Reason.MATCH, person, gallery_revision=revision)
            is_accepted = bool(authorize_outcome(outcome, self.store, config).accepted_subject)
            template = self.store.people.templates.read_template(person.row_id)
            actual[person.id] = person.name, template, is_accepted
        assert actual == {
            person_id: (person.name, person.face, person.is_accepted(self.clock_offset_days))
            for person_id, person in self.get_people_at_door().items()
        }

    def check_history(self, backend, anonymized_ids):
        assert backend.audit.verify_chain().fault is None
        expected = {
            event_id: (None, None) if person_id in anonymized_ids else (person_id, name)
            for person_id, name, event_id in self.decisions
        }
        entries = list(backend.history.iter_entries(HistoryQuery()))
        assert {
            entry.detail["id"]: (entry.person_id, entry.person) for entry in entries
        } == expected
        for person_id in {person_id for person_id, _ in expected.values()} - {None}:
            event_ids = {
                entry.detail["id"]
                for entry in backend.history.iter_entries(HistoryQuery(person=person_id))
            }
            assert event_ids == {
                event_id for event_id, (owner_id, _) in expected.items() if owner_id == person_id
            }
        for person_id in anonymized_ids:
            assert person_id not in str([record.detail for record in backend.audit.iter_records()])
            assert not backend.audit.count_records(person_id)


def test_single_checkpoint_matches_model(set_clock):
    run_state_machine_as_test(lambda: CheckpointMachine(set_clock), settings=make_settings(20))


def make_settings(example_count):
    """Set RANGEGATE_EXAMPLES for a longer search. A failure is not shrunk: that takes minutes."""
    return settings(
        max_examples=int(os.environ.get("RANGEGATE_EXAMPLES", example_count)),
        stateful_step_count=30,
        phases=[Phase.generate],
    )
