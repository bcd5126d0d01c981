"""The gallery, with index features in memory and templates on demand, and its preselection."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.scan import Channel
from rangegate.matcher.search.color_descriptor import (
    COLOR_DESCRIPTOR_LENGTH,
    ColorDescriptor,
    compute_color_descriptor,
    compute_color_z_scores,
)
from rangegate.matcher.search.flat_index import FlatIndex
from rangegate.matcher.search.index_features import unpack_index_features
from rangegate.matcher.templates.template import Template

PRESELECTION_SIZE = PARAMETERS.preselection_size


class ProvisionalSubjectError(Exception):
    """The subject cannot be scored until their index features are rebuilt."""

    def __init__(self, subject_id: int) -> None:
        super().__init__(f"subject {subject_id} has provisional index features")
        self.subject_id = subject_id


class Gallery:
    def __init__(self, load_template: Callable[[int], Template], cache_size: int = 1024) -> None:
        """`cache_size` is the number of decoded templates to retain, of 0.23 MB each."""
        self.shape_index = FlatIndex()
        # Each holds only the subjects that have an embedding in its channel.
        self.embedding_indexes = {channel: FlatIndex() for channel in Channel}
        self.provisional_ids: set[int] = set()  # the subjects with approximate index features
        self._color_descriptors: dict[int, bytes] = {}
        self._load_template = load_template
        self._cache_size = cache_size
        self._template_cache: OrderedDict[int, Template] = OrderedDict()

    def __len__(self) -> int:
        return len(self.shape_index)

    def __contains__(self, subject_id: object) -> bool:
        return subject_id in self.shape_index

    def upsert_subject(self, subject_id: int, index_features: bytes) -> None:
        """Add `subject_id`, or replace its `index_features` and evict its cached template."""
        self.remove_subject(subject_id)
        self.add_subjects([subject_id], [index_features])

    def add_subjects(self, subject_ids: Sequence[int], feature_records: Sequence[bytes]) -> None:
        """Add `subject_ids`, none of which may be in the gallery."""
        records = unpack_index_features(feature_records)
        self.shape_index.add_vectors(subject_ids, records["shape"], records["cohort"])
        self._color_descriptors.update(
            zip(subject_ids, map(bytes, records["coloring"]), strict=True)
        )
        for channel, index in self.embedding_indexes.items():
            embeddings = records["embeddings"][:, channel]
            rows = np.flatnonzero(embeddings.any(1)).tolist()
            embedded_ids = [subject_ids[row] for row in rows]
            index.add_vectors(embedded_ids, embeddings[rows], records["cohort"][rows])

    def remove_subject(self, subject_id: int) -> None:
        self._template_cache.pop(subject_id, None)
        self._color_descriptors.pop(subject_id, None)
        self.provisional_ids.discard(subject_id)
        self.shape_index.remove_vector(subject_id)
        for index in self.embedding_indexes.values():
            index.remove_vector(subject_id)

    def inherit_cohorts(self, source: Gallery, excluded_id: int | None) -> None:
        """Normalize scores against the subjects of `source` too, except `excluded_id`."""
        self.shape_index.inherit_cohorts(source.shape_index, excluded_id)
        for channel, index in self.embedding_indexes.items():
            index.inherit_cohorts(source.embedding_indexes[channel], excluded_id)

    def get_color_descriptors(self, subject_ids: Iterable[int]) -> ColorDescriptor:
        rows = bytearray().join(map(self._color_descriptors.__getitem__, subject_ids))
        return np.frombuffer(rows, np.int8).reshape(-1, COLOR_DESCRIPTOR_LENGTH)

    def list_cacheable_ids(self) -> list[int]:
        """Return all subject ids if all templates fit in the cache, and otherwise none."""
        return list(self.shape_index.subject_ids) if len(self) <= self._cache_size else []

    def get_template(self, subject_id: int) -> Template:
        template = self._template_cache.pop(subject_id, None) or self._load_template(subject_id)
        self._template_cache[subject_id] = template
        while len(self._template_cache) > self._cache_size:
            self._template_cache.popitem(last=False)
        # Return a copy, so that its tangent planes are not cached: they are twice the template's
        # size and quick to compute.
        return copy(template)


class Preselection(NamedTuple):
    """Two rankings of subject ids, best first."""

    preselection_scores: dict[int, float]  # the shape cosine plus a bonus for similar color
    shape_ranked_ids: list[int]

    @property
    def candidate_ids(self) -> list[int]:
        return list(self.preselection_scores)


def preselect_candidates(face: Face, shape_vector: FloatArray, gallery: Gallery) -> Preselection:
    """Search `gallery` for `shape_vector`, and rerank the results by the color of `face`."""
    subject_ids, scores = gallery.shape_index.search_top_k(
        shape_vector, PARAMETERS.color_rerank_count
    )
    if len(subject_ids) >= PARAMETERS.min_cohort_size:
        descriptor = compute_color_descriptor(face.points, face.colors)
        z_scores = compute_color_z_scores(descriptor, gallery.get_color_descriptors(subject_ids))
        scores += PARAMETERS.color_rerank_weight * z_scores

    # The nearest shapes are always selected. The best reranked scores fill the rest of the list.
    shape_ranked_ids = subject_ids[: PARAMETERS.shape_preselection_size]
    reranked_indices = np.argsort(-scores)[:PRESELECTION_SIZE].tolist()
    indices = list(dict.fromkeys([*range(len(shape_ranked_ids)), *reranked_indices]))
    selected_indices = sorted(indices[:PRESELECTION_SIZE], key=lambda index: -scores[index])
    selected_scores = {subject_ids[index]: float(scores[index]) for index in selected_indices}
    return Preselection(selected_scores, shape_ranked_ids)
