"""The raw scores of one probe: a row per candidate and a column per comparator."""

from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rangegate.matcher.comparators.appearance import AppearanceComparator, AppearanceProducts
from rangegate.matcher.comparators.capture_conditions import CaptureConditions, QualityLevel
from rangegate.matcher.comparators.embedding import (
    EmbeddingComparator,
    EmbeddingScore,
    EmbedFunction,
    ProbeEmbeddings,
)
from rangegate.matcher.comparators.protocol import Comparator
from rangegate.matcher.comparators.registration import RegistrationCache
from rangegate.matcher.comparators.surface import (
    GlobalSurfaceComparator,
    LocalSurfaceComparator,
    SurfaceComparison,
    SurfaceComparisonCache,
    SurfaceScorePairs,
    SurfaceScores,
)
from rangegate.matcher.detection.face import Face
from rangegate.matcher.model import Model
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.search.gallery import (
    Gallery,
    Preselection,
    ProvisionalSubjectError,
    preselect_candidates,
)
from rangegate.matcher.search.index_features import compute_unit_shape_vector, project_lda


class Stage(StrEnum):
    """The cascade's stages, in order."""

    GLOBAL = "global"
    LOCAL = "local"
    EMBEDDING = "embedding"
    MULTISPECTRAL = "multispectral"
    APPEARANCE = "appearance"


class ComparisonScores(NamedTuple):
    """One candidate's row. A column is empty if its comparator has not run or has no data."""

    conditions: CaptureConditions
    shape_cosine: float  # of the shape vectors, minus the cohort mean
    distance_from_mean: float  # of the probe's shape from the mean face
    global_scores: SurfaceScores
    surface_scores: SurfaceScorePairs = ()
    embedding_score: EmbeddingScore | None = None  # of the probe's best image
    second_embedding_score: EmbeddingScore | None = None  # of its image in the other channel
    appearance_z: float | None = None  # in standard deviations above the preselection's mean


class ScoreTable:
    """Runs each comparator on demand, and at most once per candidate."""

    def __init__(
        self, face: Face, gallery: Gallery, model: Model, embed: EmbedFunction | None
    ) -> None:
        """`embed` runs the embedding model on the probe `face`. It is None without that model."""
        self.face = face
        self.gallery = gallery
        self.model = model
        self.quality_level = QualityLevel.from_noise(face.effective_noise_mm)
        self.is_fine_probe = self.quality_level is QualityLevel.FINE

        shape_vector = compute_unit_shape_vector(face.shape_coefficients, model)
        self._shape_vector = shape_vector
        self._shape_cosines: dict[int, float] = {}
        lda_vector = project_lda(face.shape_coefficients, model)
        self._distance_from_mean = float(np.linalg.norm(lda_vector))
        # No closure captures `self`: a reference cycle would keep the templates in memory.
        preselect = cache(lambda: preselect_candidates(face, shape_vector, gallery))
        self._preselect = preselect

        registrations = RegistrationCache(face, gallery.get_template)
        self._comparisons = SurfaceComparisonCache(registrations, model)
        references = gallery.embedding_indexes
        self._probe_embeddings = ProbeEmbeddings(face, embed if any(references.values()) else None)
        self._embedding = EmbeddingComparator(self._probe_embeddings, 0, references, model)
        self._appearance = AppearanceComparator(registrations, lambda: preselect().candidate_ids)
        self._comparators: dict[str, Comparator[Any]] = {  # by field of ComparisonScores
            "global_scores": GlobalSurfaceComparator(self._comparisons),
            "surface_scores": LocalSurfaceComparator(self._comparisons),
            "embedding_score": self._embedding,
            "second_embedding_score": EmbeddingComparator(
                self._probe_embeddings, 1, references, model
            ),
            "appearance_z": self._appearance,
        }
        self._embedding_rankings: dict[int, list[list[int]]] = {}

    def compare_subject(self, subject_id: int, stage: Stage) -> ComparisonScores:
        """Compare the probe with `subject_id`, using every comparator that runs at `stage`."""
        if subject_id in self.gallery.provisional_ids:
            raise ProvisionalSubjectError(subject_id)
        comparison = self.get_comparison(subject_id)
        if stage is Stage.GLOBAL and comparison.conditions.quality_level >= QualityLevel.COARSE:
            comparison.score_both_alignments()  # the global stage seldom accepts a coarse scan
        scores = {
            column: self._comparators[column].compare(subject_id)
            for column in self._list_columns(stage)
        }
        return ComparisonScores(
            conditions=comparison.conditions,
            shape_cosine=self.get_shape_cosine(subject_id),
            distance_from_mean=self._distance_from_mean,
            **scores,
        )

    def _list_columns(self, stage: Stage) -> list[str]:
        columns = ["global_scores"]
        if stage is not Stage.GLOBAL:
            columns.append("surface_scores")
        if self.uses_embedding(stage):
            columns.append("embedding_score")
        if stage is Stage.MULTISPECTRAL:
            columns.append("second_embedding_score")
        if stage is Stage.APPEARANCE:
            columns.append("appearance_z")
        return columns

    @property
    def preselection(self) -> Preselection:
        return self._preselect()

    @property
    def candidate_ids(self) -> list[int]:
        """The preselected subjects, best first."""
        return self.preselection.candidate_ids

    def get_shape_cosine(self, subject_id: int) -> float:
        if subject_id not in self._shape_cosines:
            index = self.gallery.shape_index
            self._shape_cosines[subject_id] = index.compute_normalized_similarity(
                subject_id, self._shape_vector, PARAMETERS.prior_shape_mean_cosine
            )
        return self._shape_cosines[subject_id]

    def get_comparison(self, subject_id: int) -> SurfaceComparison:
        return self._comparisons.get_comparison(subject_id)

    def check_embedding_usable(self) -> bool:
        """Run the embedding model, and return whether it gave an embedding to compare."""
        return self._probe_embeddings.get_embedding(0) is not None

    def check_second_image_usable(self) -> bool:
        return self._probe_embeddings.has_second_image()

    def uses_embedding(self, stage: Stage) -> bool:
        """Return whether `stage` compares embeddings, running the embedding model if it may.

        The model is slow relative to a fine probe's shape stages, so there it is deferred.
        """
        is_deferred = self.is_fine_probe and stage in (Stage.GLOBAL, Stage.LOCAL)
        return not is_deferred and self.check_embedding_usable()

    def compare_embedding(self, subject_id: int) -> EmbeddingScore | None:
        return self._embedding.compare(subject_id)

    def search_by_embedding(self, count: int, image_rank: int = 0) -> list[int]:
        """Return the `count` subjects nearest to the probe's embedding of `image_rank`.

        Each channel's references are searched, unless every subject has one in the probe's.
        """
        if image_rank not in self._embedding_rankings:
            self._embedding_rankings[image_rank] = self._rank_by_embedding(image_rank)
        rankings = self._embedding_rankings[image_rank]
        return [subject_id for ranking in rankings for subject_id in ranking[:count]]

    def _rank_by_embedding(self, image_rank: int) -> list[list[int]]:
        if (embedding := self._probe_embeddings.get_embedding(image_rank)) is None:
            return []
        indexes = self.gallery.embedding_indexes
        searched_indexes = [indexes[embedding.channel]]
        if len(indexes[embedding.channel]) < len(self.gallery):
            searched_indexes.append(indexes[embedding.channel.other])
        return [
            index.search_top_k(embedding.vector, PARAMETERS.preselection_size)[0]
            for index in searched_indexes
        ]

    def rank_by_appearance(self) -> list[int]:
        """Return the preselected subjects that have an appearance score, best first."""
        z_scores = self._appearance.compute_z_scores()
        return sorted(z_scores, key=lambda subject_id: -z_scores[subject_id])

    def compute_appearance_products(self, subject_ids: Iterable[int]) -> AppearanceProducts | None:
        return self._appearance.compute_products(subject_ids)
