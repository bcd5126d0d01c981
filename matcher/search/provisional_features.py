"""Approximates index features from those of an earlier model, until they are rebuilt.

Provisional features only select candidates. A subject is scored with exact ones.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.search.index_features import convert_index_features, unpack_index_features

MIN_SAMPLE_COUNT = 256  # over twice the length of a shape vector

_VALIDATION_STRIDE = 8  # every eighth sample is held out
_MIN_MEDIAN_COSINE = 0.8  # with the exact shape vector; a mated probe's is about 0.6
_RIDGE_PENALTY = 1e-2


class FeatureConverter:
    """A linear map from an earlier model's shape vectors to the current model's."""

    def __init__(self, record_format: int, shape_map: FloatArray) -> None:
        self._record_format = record_format
        self._shape_map = shape_map

    @classmethod
    def fit(
        cls, record_format: int, old_records: Sequence[bytes], new_records: Sequence[bytes]
    ) -> Self | None:
        """Fit to the same subjects' records. Return None if the old predict the new too poorly."""
        old = unpack_index_features(old_records, record_format)["shape"]
        new = unpack_index_features(new_records)["shape"]
        is_held_out = np.arange(len(old)) % _VALIDATION_STRIDE == 0
        inputs, targets = old[~is_held_out], new[~is_held_out]
        normal_matrix = inputs.T @ inputs + _RIDGE_PENALTY * np.eye(inputs.shape[1])
        converter = cls(record_format, np.linalg.solve(normal_matrix, inputs.T @ targets))
        cosines = (converter._map_shapes(old[is_held_out]) * new[is_held_out]).sum(1)
        return converter if np.median(cosines) >= _MIN_MEDIAN_COSINE else None

    def convert(self, old_records: Sequence[bytes]) -> list[bytes]:
        records = unpack_index_features(old_records, self._record_format)
        return convert_index_features(records, self._map_shapes(records["shape"]))

    def _map_shapes(self, shape_vectors: FloatArray) -> FloatArray:
        mapped = shape_vectors @ self._shape_map
        return np.asarray(mapped / (np.linalg.norm(mapped, axis=1, keepdims=True) + 1e-9))
