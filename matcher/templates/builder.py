"""Build a template from views of one subject, with separate neutral and smiling surfaces."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.model import Model
from rangegate.matcher.scan import Channel
from rangegate.matcher.templates.surface_fusion import fit_model_to_template, fuse_views
from rangegate.matcher.templates.template import Template, encode_jpeg

# On the scale of `ResidualModel.smile_weights`: 0 is neutral and 1 is an average smile.
_SMILE_THRESHOLD = 0.55

_MAX_FACE_CROPS = 6  # per channel
MAX_CROP_OFF_AXIS_DEG = 70
_MAX_DIGESTS = 128


def detect_smiles(view_coefficients: Sequence[FloatArray], model: Model) -> list[bool]:
    """Classify each shape in `view_coefficients` as smiling or neutral.

    Some neutral faces resemble a half smile, so intensity is relative to the least smiling view.
    """
    intensities = [
        float(coefficients @ model.residual_model.smile_weights)
        for coefficients in view_coefficients
    ]
    return [intensity - min(intensities) > _SMILE_THRESHOLD for intensity in intensities]


def assemble_template(faces: Sequence[Face], existing: Template | None, model: Model) -> Template:
    """Fuse `faces`, which must show one subject, into `existing` or into a new template.

    Smiling views form a separate surface, so that they do not blur the neutral one.
    """
    enrolled_coefficients = (
        [fit_model_to_template(existing, model.shape_model).shape_coefficients] if existing else []
    )
    smile_flags = detect_smiles(
        [*(face.shape_coefficients for face in faces), *enrolled_coefficients], model
    )
    neutral_faces = [
        face for face, is_smiling in zip(faces, smile_flags, strict=False) if not is_smiling
    ]
    template = build_neutral_template(neutral_faces, existing, model) if neutral_faces else existing
    # The least smiling of `faces` and `existing` always counts as neutral.
    assert template is not None
    if smiling_faces := [face for face in faces if face not in neutral_faces]:
        template = template.with_smile(
            fuse_views(smiling_faces, template.smile_template, model.shape_model)
        )
        template = _add_crops_and_digests(template, smiling_faces)
    return template


def build_neutral_template(
    faces: Sequence[Face], existing: Template | None, model: Model
) -> Template:
    """Fuse all `faces` into the neutral surface of `existing`, or of a new template."""
    template = fuse_views(faces, existing, model.shape_model)
    if existing:
        template = replace(
            template,
            stored_smile=existing.stored_smile,
            face_crops=existing.face_crops,
            infrared_crops=existing.infrared_crops,
            scan_digests=existing.scan_digests,
        )
    return _add_crops_and_digests(template, faces)


def compute_range_digest(face: Face) -> bytes:
    """Hash the depth of `face.scan`, so that copies of a scan match regardless of color."""
    return hashlib.sha256(face.scan.points[..., 2].tobytes()).digest()[:8]


def _add_crops_and_digests(template: Template, faces: Sequence[Face]) -> Template:
    """Return `template` with the face crops and range digests of `faces` appended."""
    digests = (*template.scan_digests, *map(compute_range_digest, faces))[-_MAX_DIGESTS:]
    return replace(
        template,
        face_crops=_append_crops(template.face_crops, faces, Channel.COLOR),
        infrared_crops=_append_crops(template.infrared_crops, faces, Channel.INFRARED),
        scan_digests=digests,
    )


def _append_crops(
    stored_jpegs: tuple[bytes, ...], faces: Sequence[Face], channel: Channel
) -> tuple[bytes, ...]:
    """Return `stored_jpegs` and the crops of `faces` in `channel`, most frontal first.

    Beyond _MAX_FACE_CROPS, the first crop and the newest ones are retained.
    """
    frontal_faces = [face for face in faces if face.off_axis_angle_deg < MAX_CROP_OFF_AXIS_DEG]
    frontal_faces.sort(key=lambda face: face.off_axis_angle_deg)
    images = (face.get_image(channel) for face in frontal_faces)
    new_jpegs = [encode_jpeg(image.pixels) for image in images if image and image.is_enrollable]
    jpegs = [*stored_jpegs, *new_jpegs[: _MAX_FACE_CROPS - bool(stored_jpegs)]]
    del jpegs[1 : 1 + max(len(jpegs) - _MAX_FACE_CROPS, 0)]
    return tuple(jpegs)
