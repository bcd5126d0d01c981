"""Adds a door's view of a subject to their template, so that the template follows them.

Each view is verified against the enrolled template, never against an updated one. So a chain of
similar faces cannot move a template to another identity.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
import simplejpeg

from rangegate.matcher.arrays import DoubleArray, PixelArray
from rangegate.matcher.detection.diagnostics import diagnose_covering
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scan import Channel
from rangegate.matcher.scoring.calibration import calibrate_scores, compute_image_z
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.builder import (
    MAX_CROP_OFF_AXIS_DEG,
    assemble_template,
    compute_range_digest,
)
from rangegate.matcher.templates.surface_fusion import SurfaceSamples
from rangegate.matcher.templates.template import Template

# The left and right halves of the upper and the lower face, in a face crop.
_LIGHTING_REGION = np.s_[36:100, 28:84]


class Novelty(StrEnum):
    """What a view adds to a template."""

    CHANNEL = "channel"
    POSE = "pose"
    LIGHT = "light"


class Enrollment(NamedTuple):
    """A subject's template as an operator enrolled it."""

    template: Template
    index_features: bytes


class TemplateUpdate(NamedTuple):
    template: Template
    novelty: Novelty


def propose_template_update(
    face: Face, enrollment: Enrollment, current: Template, recognizer: Recognizer
) -> TemplateUpdate | None:
    """Return `current` with `face` added, if that is new and matches `enrollment` beyond doubt."""
    if not meets_quality_limits(face) or diagnose_covering(face) or face.is_color_realigned:
        return None
    if compute_range_digest(face) in current.scan_digests:
        return None
    novelty = _find_novelty(face, current, recognizer)
    learned_count = current.total_view_count - enrollment.template.total_view_count
    # A missing channel is worth a view even beyond the limit. There are only two.
    if novelty is None or (
        learned_count >= PARAMETERS.max_learned_views and novelty is not Novelty.CHANNEL
    ):
        return None
    if not _matches_with_wide_margin(face, enrollment, recognizer):
        return None
    return TemplateUpdate(assemble_template([face], current, recognizer.model), novelty)


def _matches_with_wide_margin(face: Face, enrollment: Enrollment, recognizer: Recognizer) -> bool:
    """Return whether the shape and each image of `face` match `enrollment` on their own.

    Every image counts, or a mask printed in one channel could plant its wearer in the other. The
    expression must be the enrolled one, or it would distort the surface.
    """
    gallery = Gallery(lambda _: enrollment.template)
    gallery.upsert_subject(0, enrollment.index_features)
    row = recognizer.create_score_table(face, gallery).compare_subject(0, Stage.MULTISPECTRAL)
    model = recognizer.model
    scores = [row.embedding_score, row.second_embedding_score]
    matched_channels = {
        score.pairing.probe
        for score in scores
        if score and compute_image_z([score], model) >= PARAMETERS.min_update_image_z
    }
    return (
        row.global_scores.expression_probability < PARAMETERS.smile_probability_threshold
        and bool(matched_channels)
        and matched_channels == set(face.iter_usable_channels())
        and calibrate_scores(row, Stage.LOCAL, model).shape_z >= PARAMETERS.min_update_shape_z
    )


def _find_novelty(face: Face, template: Template, recognizer: Recognizer) -> Novelty | None:
    new_crops = {
        channel: image.pixels
        for channel in Channel
        if (image := face.get_image(channel))
        and image.is_enrollable
        and face.off_axis_angle_deg < MAX_CROP_OFF_AXIS_DEG
    }
    if any(not template.get_crops(channel) for channel in new_crops):
        return Novelty.CHANNEL
    if _measure_new_surface(face, template, recognizer) >= PARAMETERS.min_new_surface_fraction:
        return Novelty.POSE
    if Channel.COLOR in new_crops:  # a sensor's own lamp always lights the face alike
        lighting = _describe_lighting(new_crops[Channel.COLOR])
        stored = [_describe_lighting(simplejpeg.decode_jpeg(jpeg)) for jpeg in template.face_crops]
        if np.linalg.norm(stored - lighting, axis=1).min() >= PARAMETERS.min_lighting_change:
            return Novelty.LIGHT
    return None


def _measure_new_surface(face: Face, template: Template, recognizer: Recognizer) -> float:
    """Return the fraction of the blocks of `face` that it measures far better than `template`."""
    samples = SurfaceSamples.from_face(face, np.eye(4), recognizer.model.shape_model)
    precision = np.bincount(face.block_indices, samples.precision, BLOCK_COUNT)
    is_new = precision > PARAMETERS.min_precision_gain * template.block_precision
    return float(np.count_nonzero(is_new) / np.count_nonzero(precision))


def _describe_lighting(crop: PixelArray) -> DoubleArray:
    """Return the log brightness of each quadrant of the face in `crop`."""
    region = crop[_LIGHTING_REGION].mean(2)
    rows, columns = region.shape
    return np.asarray(
        np.log(region.reshape(2, rows // 2, 2, columns // 2).mean((1, 3)) + 5).ravel()
    )
