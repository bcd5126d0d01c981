"""An exhaustive inner-product index with one vector per subject."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.workers import parallel_map

_PARALLEL_SEARCH_MIN_ROWS = 16_384
# Norms are at most 1. Vectors are stored as 16-bit fixed point, since a search is memory-bound.
_FIXED_POINT_SCALE = 32767


class FlatIndex:
    def __init__(self) -> None:
        self.subject_ids: list[int] = []
        self._row_by_id: dict[int, int] = {}
        self._matrix = np.empty((0, 0), np.int16)
        self._cohorts: list[int] = []  # of each row
        self._cohort_sums: dict[int, DoubleArray | float] = defaultdict(float)
        self._cohort_sizes: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.subject_ids)

    def __contains__(self, subject_id: object) -> bool:
        return subject_id in self._row_by_id

    def add_vectors(
        self, subject_ids: Sequence[int], vectors: FloatArray, cohorts: IndexArray
    ) -> None:
        start, end = len(self), len(self) + len(subject_ids)
        if start == end:
            return
        if end > len(self._matrix):
            # Rows take no memory until they are written.
            matrix = np.zeros((2 * end, vectors.shape[1]), np.int16)
            matrix[:start] = self._matrix[:start] if start else 0
            self._matrix = matrix
        self._matrix[start:end] = quantized = np.rint(np.nan_to_num(vectors) * _FIXED_POINT_SCALE)
        self.subject_ids += subject_ids
        self._row_by_id.update(zip(subject_ids, range(start, end), strict=True))
        self._cohorts += cohorts.tolist()
        self._cohort_sizes.update(cohorts.tolist())
        for cohort in np.unique(cohorts).tolist():
            self._cohort_sums[cohort] += quantized[cohorts == cohort].sum(0, dtype=np.float64)

    def remove_vector(self, subject_id: int) -> None:
        if subject_id in self._row_by_id:
            row, last_id = self._row_by_id.pop(subject_id), self.subject_ids.pop()
            self._cohort_sums[self._cohorts[row]] -= self._matrix[row].astype(np.float64)
            self._cohort_sizes[self._cohorts[row]] -= 1
            cohort = self._cohorts.pop()
            if last_id != subject_id:
                # Move the last row into the gap.
                self.subject_ids[row] = last_id
                self._row_by_id[last_id] = row
                self._cohorts[row] = cohort
                self._matrix[row] = self._matrix[len(self)]

    def inherit_cohorts(self, source: FlatIndex, excluded_id: int | None) -> None:
        """Count the vectors of `source`, except that of `excluded_id`, in the cohort means."""
        self._cohort_sizes.update(source._cohort_sizes)
        for cohort, vector_sum in source._cohort_sums.items():
            self._cohort_sums[cohort] += vector_sum
        if excluded_id is not None and (row := source._row_by_id.get(excluded_id)) is not None:
            self._cohort_sums[source._cohorts[row]] -= source._matrix[row].astype(np.float64)
            self._cohort_sizes[source._cohorts[row]] -= 1

    def search_top_k(self, probe: FloatArray, count: int) -> tuple[list[int], FloatArray]:
        """Return the ids and products of the `count` vectors nearest to `probe`, best first."""
        if not self:
            return [], np.empty(0, np.float32)
        boundaries = [0, len(self)]
        if len(self) > _PARALLEL_SEARCH_MIN_ROWS:
            boundaries.insert(1, len(self) // 2)
        negated_probe = np.asarray(probe / -_FIXED_POINT_SCALE, np.float32)
        partial_results = parallel_map(
            lambda span: self._search_rows(*span, negated_probe, count), pairwise(boundaries)
        )
        rows, distances = map(np.concatenate, zip(*partial_results, strict=True))
        order = np.argsort(distances)[:count]
        return [self.subject_ids[row] for row in rows[order].tolist()], -distances[order]

    def compute_normalized_similarity(
        self, subject_id: int, probe: FloatArray, prior_mean: float
    ) -> float:
        """Return the product of `probe` with `subject_id`, minus its mean over the cohort.

        That cancels what one site's subjects, sensor and lighting have in common. A small cohort
        cannot estimate the mean, so there it stays near `prior_mean`.
        """
        row = self._row_by_id[subject_id]
        cohort = self._cohorts[row]
        similarity = float(self._matrix[row] @ probe) / _FIXED_POINT_SCALE
        cohort_sum = float(np.dot(self._cohort_sums[cohort], probe)) / _FIXED_POINT_SCALE
        prior_count = PARAMETERS.prior_subject_count
        other_sum = cohort_sum - similarity + prior_mean * prior_count
        other_count = self._cohort_sizes[cohort] - 1 + prior_count
        return similarity - other_sum / other_count

    def _search_rows(
        self, start: int, end: int, negated_probe: FloatArray, count: int
    ) -> tuple[IndexArray, FloatArray]:
        distances = _compute_dot_products(self._matrix[start:end], negated_probe)
        rows = np.argpartition(distances, min(count, len(distances)) - 1)[:count].astype(np.int32)
        return start + rows, distances[rows]


@jit_kernel
def _compute_dot_products(matrix: NDArray[np.int16], vector: FloatArray) -> FloatArray:
    products = np.empty(len(matrix), np.float32)
    for n in range(len(matrix)):
        row, total = matrix[n], np.float32(0)
        for k in range(len(vector)):
            total += np.float32(row[k]) * vector[k]
        products[n] = total
    return products
