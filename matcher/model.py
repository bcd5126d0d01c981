"""The learned parameters, as `rangegate train` writes them: one .npz file per component."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray, IndexArray
from rangegate.matcher.geometry.block_statistics import assign_regions
from rangegate.matcher.geometry.cylindrical_map import (
    AXIS_Z_MM,
    CELL_TO_BLOCK,
    MAP_COLUMNS,
    MAP_ROWS,
    compute_block_means,
    compute_tangent_planes,
    radius_map_to_points,
)

COARSE_MODE_COUNT = 40


@dataclass(frozen=True, eq=False)
class ModelComponent:
    filename: ClassVar[str]
    npz_keys: ClassVar[Mapping[str, str]] = {}  # by field name, where the stored key differs

    @classmethod
    def load(cls, directory: Path) -> Self:
        with np.load(directory / cls.filename) as arrays:
            return cls(**{name: arrays[key] for name, key in cls._get_npz_keys().items()})

    def save(self, directory: Path) -> None:
        arrays = {key: getattr(self, name) for name, key in self._get_npz_keys().items()}
        np.savez_compressed(directory / self.filename, **arrays)

    @classmethod
    def _get_npz_keys(cls) -> dict[str, str]:
        return {field.name: cls.npz_keys.get(field.name, field.name) for field in fields(cls)}


@dataclass(frozen=True, eq=False)
class RangeDetector(ModelComponent):
    """A three-layer perceptron on range patches. Each matrix ends in a row of biases."""

    filename = "detector.npz"
    npz_keys: ClassVar = {
        "layer1_weights": "first",
        "layer2_weights": "second",
        "output_weights": "third",
    }
    layer1_weights: FloatArray
    layer2_weights: FloatArray
    output_weights: FloatArray


@dataclass(frozen=True, eq=False)
class MorphableModel(ModelComponent):
    """How faces and expressions vary about a mean face, block by block."""

    filename = "faces.npz"
    npz_keys: ClassVar = {
        "face_block_mask": "inside",
        "coarse_residual_variance": "rough_variance",
        "residual_variance": "variance",
        "anchor_regressor": "anchors",
    }
    extended_mean: FloatArray  # radius map, with a value in every cell
    face_block_mask: BoolArray  # the blocks that are part of the face
    modes: FloatArray  # blocks x unit-variance coefficients; the first six are rigid motions
    coarse_residual_variance: FloatArray  # per block, after fitting the coarse modes
    residual_variance: FloatArray  # per block, after fitting all modes
    anchor_regressor: FloatArray  # 15 x (coefficients + 1): predicts the five anchors

    @cached_property
    def mean_radius_map(self) -> FloatArray:
        return np.asarray(
            self.extended_mean * self.face_block_mask[CELL_TO_BLOCK].reshape(MAP_ROWS, MAP_COLUMNS)
        )

    @cached_property
    def coarse_modes(self) -> FloatArray:
        return np.ascontiguousarray(self.modes[:, :COARSE_MODE_COUNT])

    @cached_property
    def tangent_planes(self) -> FloatArray:
        return compute_tangent_planes(self.mean_radius_map)

    @cached_property
    def block_normals(self) -> FloatArray:
        return compute_block_means(self.tangent_planes[:-1, :3].reshape(MAP_ROWS, MAP_COLUMNS, 3))

    @cached_property
    def block_points(self) -> FloatArray:
        return compute_block_means(
            radius_map_to_points(self.extended_mean).T.reshape(MAP_ROWS, MAP_COLUMNS, 3)
        ).T

    @cached_property
    def modes_with_scale(self) -> FloatArray:
        """The modes, followed by the derivative of the radius with respect to scale."""
        x, y, z = self.block_points
        radial_directions = np.column_stack([x, 0 * y, z - AXIS_Z_MM])
        radial_cosines = (self.block_normals * radial_directions).sum(1) / np.linalg.norm(
            radial_directions, axis=1
        )
        scale_mode = (self.block_normals * self.block_points.T).sum(1) / np.maximum(
            radial_cosines, 0.2
        )
        return np.column_stack([self.modes, scale_mode]).astype(np.float32)

    @cached_property
    def block_regions(self) -> IndexArray:
        return assign_regions(self.block_points)


@dataclass(frozen=True, eq=False)
class FaceClassifier(ModelComponent):
    """Logistic regression weights that classify a fitted surface as a face or not."""

    filename = "verifier.npz"
    weights: DoubleArray


@dataclass(frozen=True, eq=False)
class ResidualModel(ModelComponent):
    """The distribution of shape coefficient differences, for mated and non-mated pairs."""

    filename = "likeness.npz"
    npz_keys: ClassVar = {
        "lda_projection": "signature",
        "smile_weights": "smile",
        "cholesky_factors": "factors",
        "block_variance": "variance",
    }
    lda_projection: FloatArray  # (coefficients + 1) x shape vector length
    smile_weights: FloatArray  # a linear smile score of the coefficients, up to a constant
    # These two have one entry for the global alignment and one for the local.
    cholesky_factors: FloatArray  # of `precisions`, in half precision to keep the file small
    block_variance: FloatArray  # of a mated pair's residual after the fit, per block
    region_variance: FloatArray  # of a mated pair's residual, in each of the 15 regions

    @cached_property
    def precisions(self) -> FloatArray:
        """The inverse covariance of the difference, under each hypothesis."""
        factors = self.cholesky_factors.astype(np.float32)
        return factors @ factors.swapaxes(-1, -2)

    @cached_property
    def log_determinants(self) -> DoubleArray:
        diagonals = self.cholesky_factors.diagonal(axis1=-2, axis2=-1).astype(np.float64)
        return np.asarray(2 * np.log(diagonals).sum(-1))


@dataclass(frozen=True, eq=False)
class ScoreCalibration(ModelComponent):
    """Each stage's feature weights and impostor score quantiles.

    Weights have one row per quality level. Quantiles are indexed by quality level and pose bin,
    and hold the score that impostors reach at each of `CALIBRATION_FMRS`.
    """

    filename = "calibration.npz"
    npz_keys: ClassVar = {
        "global_weights": "wide_weights",
        "global_quantiles": "wide_levels",
        "local_quantiles": "local_levels",
        "appearance_quantiles": "appearance_levels",
    }
    global_weights: DoubleArray
    global_quantiles: DoubleArray
    local_weights: DoubleArray
    local_quantiles: DoubleArray
    appearance_weights: DoubleArray
    appearance_quantiles: DoubleArray
    view_correlation: DoubleArray  # of one impostor's z-scores from two view directions


@dataclass(frozen=True, eq=False)
class EmbeddingCalibration(ModelComponent):
    """Statistics of the embedding model on photographs of real subjects."""

    filename = "photographs.npz"
    synthetic_discriminant: FloatArray  # linear, and positive for a face rendered in color
    reference_norms: DoubleArray  # of a sharp image's embedding, by channel
    # These two are indexed by the probe's channel and the reference's.
    impostor_mean_cosines: DoubleArray  # the highest in any group of the training portraits
    impostor_quantiles: DoubleArray  # the cosine at each of `CALIBRATION_FMRS`
    min_norm: DoubleArray  # an embedding with a lower norm shows no face


@dataclass(frozen=True, eq=False)
class OcclusionClassifier(ModelComponent):
    """A two-layer perceptron that recognizes covered faces. Each matrix ends in a row of biases."""

    filename = "occlusion.npz"
    hidden_weights: FloatArray
    output_weights: FloatArray


MODEL_COMPONENTS = (
    RangeDetector,
    MorphableModel,
    FaceClassifier,
    ResidualModel,
    ScoreCalibration,
    EmbeddingCalibration,
    OcclusionClassifier,
)


class Model:
    """A directory of components. They load lazily, so training can use those already written."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def load_components(self) -> Self:
        """Load every component now, so that a missing file fails early."""
        for name in (
            "detector",
            "shape_model",
            "face_classifier",
            "residual_model",
            "calibration",
            "embedding_calibration",
            "occlusion_classifier",
        ):
            getattr(self, name)
        return self

    @cached_property
    def detector(self) -> RangeDetector:
        return RangeDetector.load(self.directory)

    @cached_property
    def shape_model(self) -> MorphableModel:
        return MorphableModel.load(self.directory)

    @cached_property
    def face_classifier(self) -> FaceClassifier:
        return FaceClassifier.load(self.directory)

    @cached_property
    def residual_model(self) -> ResidualModel:
        return ResidualModel.load(self.directory)

    @cached_property
    def calibration(self) -> ScoreCalibration:
        return ScoreCalibration.load(self.directory)

    @cached_property
    def embedding_calibration(self) -> EmbeddingCalibration:
        return EmbeddingCalibration.load(self.directory)

    @cached_property
    def occlusion_classifier(self) -> OcclusionClassifier:
        return OcclusionClassifier.load(self.directory)


DEFAULT_MODEL = Model(Path(__file__).with_name("data"))
