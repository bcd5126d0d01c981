"""Index features: the shape vector, color descriptor and embeddings that rank a whole gallery."""

from collections.abc import Sequence

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.comparators.embedding import embed_reference
from rangegate.matcher.comparators.embedding_model import EMBEDDING_LENGTH, EmbeddingModel
from rangegate.matcher.detection.face_image import assess_face_crop
from rangegate.matcher.geometry.transforms import transform_points
from rangegate.matcher.model import Model
from rangegate.matcher.scan import Channel
from rangegate.matcher.search.color_descriptor import (
    COLOR_DESCRIPTOR_LENGTH,
    compute_color_descriptor,
)
from rangegate.matcher.templates.frontal_rendering import render_frontal_crop
from rangegate.matcher.templates.surface_fusion import (
    SurfaceSamples,
    fit_model_to_samples,
    fit_model_to_template,
)
from rangegate.matcher.templates.template import Template

INDEX_FEATURES_FORMAT = 3  # stored records are rebuilt when it changes
# By record format. Format 2 has no infrared embedding.
_EMBEDDING_COUNTS = {2: 1, INDEX_FEATURES_FORMAT: len(Channel)}


def build_index_features(
    template: Template, model: Model, embedding_model: EmbeddingModel | None
) -> bytes:
    """Return the record for `template`. Its color descriptor and embeddings may be all zero.

    A coarse camera distorts all faces alike, so its templates form a separate cohort. In a cohort
    of laser scans, each of them would score high against every probe from that camera.
    """
    samples = SurfaceSamples.from_template(template, step=2)
    fit = fit_model_to_samples(samples, model.shape_model)
    shape_vector = compute_unit_shape_vector(fit.shape_coefficients, model)
    if template.smile_template:
        smile_fit = fit_model_to_template(template.smile_template, model.shape_model)
        shape_vector += compute_unit_shape_vector(smile_fit.shape_coefficients, model)
    embeddings = np.zeros((len(Channel), EMBEDDING_LENGTH), np.float32)
    for channel in Channel:
        if embedding_model and (face_crops := _load_reference_crops(template, channel)):
            calibration = model.embedding_calibration
            embedding = embed_reference(face_crops, channel, embedding_model, calibration)
            embeddings[channel] = 0 if embedding is None else embedding
    colors = samples.colors * (samples.color_weight > 0)[:, None]
    record = (
        QualityLevel.from_noise(template.effective_noise_mm) >= QualityLevel.COARSE,
        compute_color_descriptor(transform_points(fit.pose, samples.points), colors),
        embeddings,
        shape_vector / np.linalg.norm(shape_vector),
    )
    return np.array(record, _make_record_dtype(len(shape_vector))).tobytes()


def unpack_index_features(
    records: Sequence[bytes], record_format: int = INDEX_FEATURES_FORMAT
) -> NDArray[np.void]:
    """Parse `records` into the fields `cohort`, `coloring`, `embeddings` and `shape`."""
    shape_length = (len(records[0]) - _make_record_dtype(0, record_format).itemsize) // 4
    return np.frombuffer(b"".join(records), _make_record_dtype(shape_length, record_format))


def parse_record_format(version: str) -> int | None:
    """Return the format in a `Recognizer.index_features_version`, if it can still be unpacked."""
    format_text = version.partition("+")[0].partition(".")[2]
    return next((known for known in _EMBEDDING_COUNTS if str(known) == format_text), None)


def convert_index_features(records: NDArray[np.void], shape_vectors: FloatArray) -> list[bytes]:
    """Return the unpacked `records` in the current format, with other `shape_vectors`."""
    converted = np.zeros(len(records), _make_record_dtype(shape_vectors.shape[1]))
    converted["cohort"], converted["coloring"] = records["cohort"], records["coloring"]
    converted["embeddings"][:, : records["embeddings"].shape[1]] = records["embeddings"]
    converted["shape"] = shape_vectors
    return [record.tobytes() for record in converted]


def compute_unit_shape_vector(coefficients: FloatArray, model: Model) -> FloatArray:
    vector = project_lda(coefficients, model)
    return np.asarray(vector / np.linalg.norm(vector), np.float32)


def project_lda(coefficients: FloatArray, model: Model) -> FloatArray:
    """Project the shape `coefficients` on the LDA directions, relative to the mean face."""
    projection = model.residual_model.lda_projection
    return np.asarray(coefficients @ projection[:-1] + projection[-1])


def _make_record_dtype(
    shape_length: int, record_format: int = INDEX_FEATURES_FORMAT
) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("cohort", "<i4"),
            ("coloring", "i1", COLOR_DESCRIPTOR_LENGTH),
            ("embeddings", "<f4", (_EMBEDDING_COUNTS[record_format], EMBEDDING_LENGTH)),
            ("shape", "<f4", (shape_length,)),
        ]
    )


def _load_reference_crops(template: Template, channel: Channel) -> list[PixelArray]:
    face_crops = [simplejpeg.decode_jpeg(jpeg) for jpeg in template.get_crops(channel)]
    if channel is Channel.COLOR and not face_crops:
        rendered_crop = render_frontal_crop(template)
        face_crops = [] if rendered_crop is None else [rendered_crop]
    # A template from an earlier release may hold blank or covered images.
    face_crops = [image.pixels for image in map(assess_face_crop, face_crops) if image.is_usable]
    if len(face_crops) == 1:  # add its mirror image as a second sample
        face_crops.append(face_crops[0][:, ::-1])
    return face_crops
