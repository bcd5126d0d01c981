"""One interface for every change to people, on a local store or on a site's server."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings
from rangegate.gallery.access.rule_parser import DateOrder, RuleChanges, apply_rule_changes
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.backend import Backend, DoorState, PurgeResult, RemovalResult
from rangegate.gallery.enrollment import (
    EnrollmentOptions,
    PendingEnrollment,
    PendingTemplate,
    get_template_version,
)
from rangegate.gallery.errors import NotFoundError, RefusedError, ValidationError
from rangegate.gallery.names import normalize_name
from rangegate.gallery.person_ids import parse_person_id
from rangegate.gallery.repositories.clock import ClockReading
from rangegate.gallery.repositories.groups import GroupRepository, resolve_group_rules
from rangegate.gallery.repositories.models import (
    EntityTags,
    ErasureKind,
    Person,
    Tombstone,
    check_if_match,
    validate_consent_reference,
    validate_person_name,
)
from rangegate.gallery.repositories.operators import OperatorRepository
from rangegate.gallery.repositories.settings import GallerySettings, Retention
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.roster.csv_file import ColumnMapping, Roster, read_roster
from rangegate.gallery.roster.importer import ImportResult, apply_import_plan
from rangegate.gallery.roster.planner import ImportOptions, ImportPlan, ImportPlanner

if TYPE_CHECKING:
    from rangegate.gallery.enroller import Enroller
    from rangegate.matcher.recognizer import Recognizer

_ENROLLMENT_RULE_FIELDS = ("valid_until", "retain_until", "checkpoints")


class Administration:
    """Gallery operations. The audit log attributes each change to `operator`.

    A parameter `name` that refers to an existing person also accepts their id. A method that raises
    RefusedError has changed nothing. StoreError means that the database failed. `staleness_warning`
    is set if reads may be out of date.
    """

    def __init__(
        self, backend: Backend, operator: str, staleness_warning: str | None = None
    ) -> None:
        self.staleness_warning = staleness_warning
        self._backend = backend
        self._operator = normalize_name(operator)
        self._people = backend.people.with_operator(self._operator)
        self._enroller: Enroller | None = None
        self.history = backend.history
        self.search = self._people.search
        self.list_by_name = self._people.list_by_name
        self.list_past_holders = self._people.list_past_holders
        self.list_anonymised_ids = self._people.list_anonymised_ids
        self.groups = GroupRepository(
            backend.database, backend.key, self._people, backend.audit, self._operator
        )
        self.operators = OperatorRepository(
            backend.database, backend.key, backend.audit, self._operator
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._backend.close()

    def people(self) -> list[Person]:
        return self._people.list_people()

    def person(self, name: str) -> Person:
        return self._people.get_person(name)

    def add(self, name: str, **changes: Unpack[RuleChanges]) -> Person:
        """Add a person without a template. Another person may have the same `name`."""
        with self._backend.database.transaction():
            return self._people.add_person(
                name, self._apply_rule_changes(self._people.initial_rules, changes)
            )

    def enrol(
        self,
        name: str,
        scans: Sequence[str | Path],
        recognizer: Recognizer,
        files: FileSettings = DEFAULT_FILE_SETTINGS,
        **options: Unpack[EnrollmentOptions],
    ) -> Person:
        """Enroll `name` from the files or directories `scans`. An existing person gains views."""
        enrollment = self.begin_enrollment(name, **options)
        pending_template = self.build_pending_template(enrollment, scans, recognizer, files)
        return self.finish_enrollment(enrollment, pending_template)

    def set_rules(
        self,
        name: str,
        *,
        rename: str | None = None,
        if_match: EntityTags = None,
        **changes: Unpack[RuleChanges],
    ) -> Person:
        """Apply `changes`, in command-line syntax, to the rules of `name`.

        An empty value changes nothing, and "none" clears a restriction. Raises
        PreconditionFailedError if `if_match` is set and is not the person's `etag`.
        """
        with self._backend.database.transaction():
            person = self.person(name)
            check_if_match(if_match, person.etag, person.name)
            self._people.set_rules({person: self._apply_rule_changes(person.rules, changes)})
            if rename and rename.strip():
                self._people.rename_person(person.id, rename)
            return self.person(person.id)

    def plan_roster(self, roster: Roster, options: ImportOptions) -> ImportPlan:
        """Return the changes that importing `roster` would make, without applying them."""
        with self._backend.database.snapshot():
            groups, zone_name = self.groups.get_groups_by_name(), self.get_settings().time_zone
            planner = ImportPlanner(self._people, groups, self.clock().time, zone_name, options)
        return planner.build_plan(roster)

    def apply_roster(self, plan: ImportPlan) -> ImportResult:
        self._backend.clock.save_last_trusted_time()
        return apply_import_plan(self._backend.database, self._people, self.groups, plan)

    def import_roster(
        self,
        path: Path,
        dates: DateOrder | None = None,
        encoding: str = "utf-8",
        ignore: Collection[str] = (),
        *,
        column_mapping: ColumnMapping = ColumnMapping(),  # noqa: B008 (it is immutable)
        add: bool = False,
        enable: bool = False,
    ) -> ImportResult:
        with path.open("rb") as file:
            roster = read_roster(file, encoding, ignore, column_mapping).raise_for_header_errors()
        options = ImportOptions(dates=dates, add=add, enable=enable)
        return self.apply_roster(self.plan_roster(roster, options))

    def remove(
        self, name: str, *, anonymise: bool = False, if_match: EntityTags = None
    ) -> RemovalResult:
        """Erase a person. `anonymise` also removes their name, id and card from the audit log.

        A person who is already erased can still be anonymised.
        """
        recording_count = 0
        with self._backend.database.transaction():
            self._backend.clock.save_last_trusted_time()
            subject = self._people.find_audit_subject(name) if anonymise else None
            if subject:
                self._people.check_anonymisable(subject)
            if isinstance(subject, Tombstone):
                self._people.anonymise_erased(subject)
            else:
                subject = self.person(name)
                check_if_match(if_match, subject.etag, subject.name)
                kind: ErasureKind = "anonymised" if anonymise else "removed"
                recording_count = self._people.remove_person(subject.id, kind)
        removal = self._backend.finish_removal(recording_count, subject.id if anonymise else None)
        remaining_count = self._backend.audit.count_records(subject.id) if anonymise else 0
        return removal._replace(unanonymised_record_count=remaining_count)

    def export_template(self, name: str, kind: str) -> bytes | None:
        """Write an audit record of `kind`, and return the template, or None if it is corrupt."""
        with self._backend.database.transaction():
            person = self.person(name)
            self._backend.audit.record_change(kind, person, by=self._operator)
            return self._people.templates.try_read_template(person)

    def get_revision(self) -> int:
        """Return a number that increases with each change to people."""
        return self._backend.database.read_counters().revision

    def get_settings(self) -> GallerySettings:
        return self._backend.settings.read_settings()

    def set_time_zone(self, zone_name: str) -> None:
        """Set the zone in which dates without an offset are read and the console shows times."""
        self._backend.settings.set_time_zone(zone_name, self._operator)

    def set_retention(self, retention: Retention, *, may_shorten: bool = True) -> None:
        """Store the periods of `retention` that are not None."""
        self._backend.settings.set_retention(retention, self._operator, may_shorten=may_shorten)

    def erase_expired(self, retention: Retention | None = None) -> PurgeResult:
        """Erase expired people and records, after storing any period set in `retention`."""
        self._backend.clock.save_last_trusted_time()
        self._backend.clock.require_trusted_time()
        self.set_retention(retention or Retention())
        return self._backend.erase_expired()

    def list_door_states(self) -> list[DoorState] | None:
        """Return each door's replication state, or None for a standalone checkpoint."""
        return self._backend.list_door_states()

    def doors_behind(self) -> dict[str, str]:
        """Wait briefly for replication, and return the reason for each lagging door, by name."""
        return self._backend.get_unsynced_doors()

    def clock(self) -> ClockReading:
        return self._backend.clock.read_time()

    def confirm_clock(self) -> None:
        """Mark the system clock as trusted, for example after months powered off."""
        with self._backend.database.transaction():
            reading = self.clock()
            self._backend.clock.confirm_system_time()
            clock_error = reading.doubt or reading.warning
            self._backend.audit.record_change("clock", None, by=self._operator, doubt=clock_error)

    def begin_enrollment(
        self, name: str, **options: Unpack[EnrollmentOptions]
    ) -> PendingEnrollment:
        """Validate an enrollment before capture. An unknown person id raises NotFoundError."""
        existing_person = self._people.find_person(name)
        if existing_person is None:
            if parse_person_id(name):
                raise NotFoundError(f"{name} is not enrolled; they may have been erased")
            name = validate_person_name(name)
            if options.get("replace") and self.list_past_holders(name):
                raise RefusedError(
                    f"{name} has been removed or renamed; to enroll a new person, omit --replace"
                )
            if self._people.initial_rules.checkpoints and not options.get("checkpoints"):
                raise RefusedError("say where they may pass: --checkpoints NAME,NAME or all")
        validate_consent_reference(options.get("consent") or "")
        enrollment = PendingEnrollment(
            name=existing_person.name if existing_person else name,
            existing_person=existing_person,
            options=options,
            started_at=self.clock().time,
        )
        rules = self._resolve_enrollment_rules(enrollment, existing_person)
        if options.get("checkpoints"):
            self._people.check_checkpoints(rules.checkpoints)
        self._people.check_readable(
            existing_person or Person.create(name, rules), has_new_template=True
        )
        return enrollment

    def build_pending_template(
        self,
        enrollment: PendingEnrollment,
        scans: Sequence[str | Path],
        recognizer: Recognizer,
        files: FileSettings = DEFAULT_FILE_SETTINGS,
    ) -> PendingTemplate:
        """Build the template for `enrollment` from the files `scans`, without storing it."""
        from rangegate.gallery.enroller import Enroller  # numpy is slow to import
        from rangegate.gallery.index import GalleryIndex

        if self._enroller is None or self._enroller.recognizer is not recognizer:
            self._enroller = Enroller(self._people, GalleryIndex(self._people, recognizer))
        return self._enroller.build_from_files(enrollment, scans, files)

    def finish_enrollment(
        self, enrollment: PendingEnrollment, pending_template: PendingTemplate
    ) -> Person:
        """Store `pending_template`, unless the person was removed or re-enrolled meanwhile."""
        with self._backend.database.transaction():
            self._backend.clock.save_last_trusted_time()
            current = self._people.find_person(enrollment.person_reference)
            if pending_template.base_template_version != get_template_version(
                self._people, current
            ):
                raise RefusedError(
                    f"{enrollment.name} was enrolled or removed meanwhile, or the door's copy of"
                    " them is out of date; look, then try again"
                )
            if enrollment.existing_person and current:
                _check_rule_conflicts(enrollment.options, enrollment.existing_person, current)
            return self._people.save_enrollment(
                name=enrollment.name,
                template=pending_template.template,
                index_features=IndexFeatures(
                    pending_template.index_version, pending_template.index_features
                ),
                view_count=pending_template.view_count,
                existing_person=enrollment.existing_person,
                consent=enrollment.options.get("consent"),
                rules=self._resolve_enrollment_rules(enrollment, current),
            )

    def _resolve_enrollment_rules(
        self, enrollment: PendingEnrollment, person: Person | None
    ) -> Rules:
        text_values = {rule: enrollment.options.get(rule) for rule in _ENROLLMENT_RULE_FIELDS}
        if empty_fields := [rule for rule, text in text_values.items() if text == ""]:
            raise ValidationError(
                f"{empty_fields[0]} is empty"
            )  # most likely an unset shell variable
        rules = person.rules if person else self._people.initial_rules
        return self._apply_rule_changes(rules, text_values, enrollment.started_at)

    def _apply_rule_changes(
        self, rules: Rules, changes: Mapping[str, object], now: datetime | None = None
    ) -> Rules:
        if now is None:  # each change also advances the stored lower bound on the time
            self._backend.clock.save_last_trusted_time()
        text_values = {rule: str(value) for rule, value in changes.items() if value is not None}
        zone_name = self.get_settings().time_zone
        updated_rules = apply_rule_changes(
            rules, text_values, now or self.clock().time, default_zone=zone_name
        )
        return resolve_group_rules(rules, updated_rules, self.groups.get_groups_by_name())


def _check_rule_conflicts(options: EnrollmentOptions, original: Person, current: Person) -> None:
    """Reject `options` that would overwrite a rule which changed during the enrollment."""
    for rule in _ENROLLMENT_RULE_FIELDS:
        if options.get(rule) and getattr(current.rules, rule) != getattr(original.rules, rule):
            check_if_match(original.etag, current.etag, f"the {rule} of {current.name}")
