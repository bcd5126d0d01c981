"""Build an in-memory gallery that needs no store."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.template import Template


class EnrollmentRecord(NamedTuple):
    template: bytes  # serialized as in the store: quantized surface, compressed color
    index_features: bytes

    @classmethod
    def from_template(cls, template: Template, recognizer: Recognizer) -> Self:
        return cls(template.to_bytes(), recognizer.build_index_features(template))


def build_gallery(records: Iterable[tuple[int, EnrollmentRecord]]) -> Gallery:
    records_by_id = dict(records)
    gallery = Gallery(lambda subject_id: Template.from_bytes(records_by_id[subject_id].template))
    for subject_id, record in records_by_id.items():
        gallery.upsert_subject(subject_id, record.index_features)
    return gallery
