"""Approximates stale index features, so that a door can decide while they are rebuilt."""

from collections import defaultdict
from collections.abc import Callable

from rangegate.gallery.errors import DataCorruptionError
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.matcher.model import Model
from rangegate.matcher.search.index_features import build_index_features, parse_record_format
from rangegate.matcher.search.provisional_features import MIN_SAMPLE_COUNT, FeatureConverter
from rangegate.matcher.templates.template import Template
from rangegate.matcher.workers import parallel_map


class FeatureApproximator:
    """Fits one converter per stale version, to the first batch that has enough of that version."""

    def __init__(self, model: Model, load_template: Callable[[int], Template]) -> None:
        self._model = model
        self._load_template = load_template
        self._converters: dict[str, FeatureConverter | None] = {}

    def approximate_features(self, stale: dict[int, IndexFeatures]) -> dict[int, bytes]:
        """Return provisional features by row id, for as many of `stale` as can be converted."""
        records_by_version: dict[str, dict[int, bytes]] = defaultdict(dict)
        for row_id, (version, data) in stale.items():
            records_by_version[version][row_id] = data
        provisional: dict[int, bytes] = {}
        for version, records in records_by_version.items():
            if version not in self._converters and len(records) >= MIN_SAMPLE_COUNT:
                self._converters[version] = self._fit_converter(version, records)
            if converter := self._converters.get(version):
                provisional.update(
                    zip(records, converter.convert([*records.values()]), strict=True)
                )
        return provisional

    def _fit_converter(self, version: str, records: dict[int, bytes]) -> FeatureConverter | None:
        if (record_format := parse_record_format(version)) is None:
            return None

        def rebuild_record(row_id: int) -> bytes | None:
            try:
                return build_index_features(self._load_template(row_id), self._model, None)
            except DataCorruptionError:
                return None

        pairs = zip(records.values(), parallel_map(rebuild_record, records), strict=True)
        samples = {old: new for old, new in pairs if new}
        if 2 * len(samples) < MIN_SAMPLE_COUNT:
            return None
        return FeatureConverter.fit(record_format, [*samples], [*samples.values()])
