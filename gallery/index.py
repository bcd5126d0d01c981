"""Keeps the matcher's in-memory gallery in sync with the database."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice

import structlog

from rangegate.gallery.errors import DataCorruptionError, StoreError
from rangegate.gallery.feature_approximation import FeatureApproximator
from rangegate.gallery.repositories.models import Person, PersonChange
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.template_updates import TemplateUpdateRepository
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.search.gallery import Gallery, ProvisionalSubjectError
from rangegate.matcher.template_update import Enrollment
from rangegate.matcher.templates.template import Template
from rangegate.matcher.workers import parallel_map

# Index features rebuilt per transaction: few commits, and none holds the write lock for long.
REBUILD_BATCH_SIZE = 500
_PROVISIONAL_BATCH_SIZE = 24
_TEMPLATE_CACHE_SIZE = 64  # the candidates of a few attempts
_RETRY_BATCH_SIZE = 20  # corrupt templates read again per call

log = structlog.get_logger()


class _UnreadableTemplateError(DataCorruptionError):
    def __init__(self, row_id: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.row_id = row_id


def compute_index_features(template: Template, recognizer: Recognizer) -> IndexFeatures:
    return IndexFeatures(
        recognizer.index_features_version, recognizer.build_index_features(template)
    )


class GalleryIndex:
    """`gallery` mirrors the database at `revision`, except for `corrupt_subjects`.

    `on_progress` is called after each full batch of rebuilt index features. With `updates`, a
    person's updated template replaces the enrolled one. With `defers_rebuild`, a large gallery's
    stale features are approximated at first, and the caller runs `rebuild_provisional_batch`.
    """

    def __init__(
        self,
        people: PeopleRepository,
        recognizer: Recognizer,
        on_progress: Callable[[], None] = lambda: None,
        *,
        updates: TemplateUpdateRepository | None = None,
        defers_rebuild: bool = False,
    ) -> None:
        self.recognizer = recognizer
        self.gallery = Gallery(self._load_current_template, _TEMPLATE_CACHE_SIZE)
        self.revision = 0
        self.removal_count = 0  # erasures and anonymisations since the first refresh
        self.corrupt_subjects: dict[int, str] = {}  # names, by row id
        self._is_loaded = False
        self._people = people
        self._on_progress = on_progress
        self._updates = updates
        self._update_seq = updates.get_last_seq() if updates else 0
        self._approximator = (
            FeatureApproximator(recognizer.model, self._load_template) if defers_rebuild else None
        )
        self._read_lock = threading.Lock()  # the matcher loads templates on two threads

    def search[Result](self, compare: Callable[[Gallery], Result]) -> Result:
        """Call `compare` on the current gallery. Retry after repairing a subject that stops it."""
        while True:
            self.refresh()
            try:
                return compare(self.gallery)
            except _UnreadableTemplateError as error:
                self._exclude_subject(error)
            except ProvisionalSubjectError as error:
                self._reload_subjects([error.subject_id])

    def refresh(self) -> None:
        """Apply new enrollments, removals and updates. Without any, it takes two queries."""
        while changes := self._people.list_changes(self.revision, REBUILD_BATCH_SIZE):
            last_revision = changes[-1].revision
            cached = self._people.templates.read_index_features(self.revision, last_revision)
            provisional = self._approximate_stale_features(cached)
            self._apply_changes(
                [change for change in changes if change.row_id not in provisional], cached
            )
            if provisional:
                self._add_provisional_subjects(provisional)
            self.revision = last_revision
        if self._updates and (updates := self._updates.list_changes(self._update_seq)):
            self._reload_subjects([update.row_id for update in updates])
            self._update_seq = updates[-1].seq
        self._is_loaded = True

    def rebuild_provisional_batch(self) -> None:
        """Rebuild as many provisional features as take a few tens of milliseconds."""
        if provisional_ids := self.gallery.provisional_ids:
            batch_size = 2 if self.recognizer.embedding_model else _PROVISIONAL_BATCH_SIZE
            self._reload_subjects(list(islice(provisional_ids, batch_size)))
            if not provisional_ids:
                log.info("all index features rebuilt", people=len(self.gallery))

    def load_enrollment(self, person: Person) -> Enrollment:
        """Return the enrolled template of `person`, without any update."""
        template = self._load_template(person.row_id)
        features = self._people.templates.find_index_features(person)
        if not (features and self._is_current(features)):
            features = compute_index_features(template, self.recognizer)
        return Enrollment(template, features.data)

    def preload_templates(self) -> None:
        """Decode the cacheable templates now, to avoid that latency on the first attempts."""
        for row_id in self.gallery.list_cacheable_ids():
            try:
                self.gallery.get_template(row_id)
            except _UnreadableTemplateError as error:
                self._exclude_subject(error)

    def retry_corrupt_templates(self) -> None:
        """Read excluded templates again, since an I/O error may be transient (a loose SD card)."""
        for row_id in list(islice(self.corrupt_subjects, _RETRY_BATCH_SIZE)):
            with suppress(_UnreadableTemplateError):
                self._load_template(row_id)
                self._reload_subjects([row_id])

    def _is_current(self, features: IndexFeatures) -> bool:
        return features.has_version(self.recognizer.index_features_version)

    def _approximate_stale_features(self, cached: dict[int, IndexFeatures]) -> dict[int, bytes]:
        stale = {row_id: entry for row_id, entry in cached.items() if not self._is_current(entry)}
        return self._approximator.approximate_features(stale) if self._approximator else {}

    def _add_provisional_subjects(self, features_by_row_id: dict[int, bytes]) -> None:
        for row_id in features_by_row_id:
            self.gallery.remove_subject(row_id)
        self.gallery.add_subjects(list(features_by_row_id), list(features_by_row_id.values()))
        self.gallery.provisional_ids.update(features_by_row_id)

    def _reload_subjects(self, row_ids: list[int]) -> None:
        """Load `row_ids` again, with exact features. Any who were removed meanwhile are dropped."""
        changes, cached = [], {}
        for row_id in row_ids:
            self.gallery.remove_subject(row_id)
            if person := self._people.find_by_row_id(row_id):
                changes.append(PersonChange(row_id, person.revision, bool(person.views)))
                if features := self._people.templates.find_index_features(person):
                    cached[row_id] = features
        self._apply_changes(changes, cached)

    def _apply_changes(self, changes: list[PersonChange], cached: dict[int, IndexFeatures]) -> None:
        features_by_row_id, uncached_changes = {}, []
        for change in changes:
            self.gallery.remove_subject(change.row_id)
            if change.is_erased and self._is_loaded:
                self.removal_count += 1
            self.corrupt_subjects.pop(change.row_id, None)
            if (features := cached.get(change.row_id)) and self._is_current(features):
                features_by_row_id[change.row_id] = features.data
            elif change.has_template:
                uncached_changes.append(change)
        features_by_row_id |= self._rebuild_index_features(uncached_changes)
        features_by_row_id |= self._read_updated_features(features_by_row_id.keys())
        if row_ids := [change.row_id for change in changes if change.row_id in features_by_row_id]:
            self.gallery.add_subjects(row_ids, [features_by_row_id[row_id] for row_id in row_ids])

    def _read_updated_features(self, row_ids: Collection[int]) -> dict[int, bytes]:
        """Return the features of those `row_ids` that have an update, rebuilding any stale ones."""
        if self._updates is None:
            return {}
        updated = self._updates.read_index_features(row_ids)
        for row_id, features in updated.items():
            if not self._is_current(features):
                template = self._load_current_template(row_id)
                updated[row_id] = compute_index_features(template, self.recognizer)
                with suppress(StoreError):
                    self._updates.cache_index_features(row_id, updated[row_id])
        return {row_id: features.data for row_id, features in updated.items()}

    def _rebuild_index_features(self, changes: list[PersonChange]) -> dict[int, bytes]:
        def compute_features(change: PersonChange) -> IndexFeatures | _UnreadableTemplateError:
            try:
                return compute_index_features(self._load_template(change.row_id), self.recognizer)
            except _UnreadableTemplateError as error:
                return error

        rebuilt = {}
        for change, result in zip(changes, parallel_map(compute_features, changes), strict=True):
            if isinstance(result, IndexFeatures):
                rebuilt[change] = result
            else:
                self._exclude_subject(result)
        if rebuilt:
            with suppress(StoreError):  # they are only a cache, and the disk may be full
                self._people.templates.cache_index_features(rebuilt)
        if rebuilt and not self.gallery.provisional_ids:
            version = self.recognizer.index_features_version
            log.info("signatures rebuilt", people=len(rebuilt), version=version)
        if len(changes) == REBUILD_BATCH_SIZE:
            self._on_progress()
        return {change.row_id: features.data for change, features in rebuilt.items()}

    def _exclude_subject(self, error: _UnreadableTemplateError) -> None:
        self.gallery.remove_subject(error.row_id)
        if person := self._people.find_by_row_id(error.row_id):  # None if just removed
            self.corrupt_subjects[person.row_id] = self._people.describe_person(person)
            log.error("person left out of the gallery", person_id=person.id, cause=str(error))

    def _load_current_template(self, row_id: int) -> Template:
        with self._read_lock:
            data = self._updates.read_template(row_id) if self._updates else None
        return Template.from_bytes(data) if data else self._load_template(row_id)

    def _load_template(self, row_id: int) -> Template:
        try:
            with self._read_lock:
                data = self._people.templates.read_template(row_id)
            return Template.from_bytes(data)
        except (DataCorruptionError, ValueError) as error:
            raise _UnreadableTemplateError(row_id, error) from error
