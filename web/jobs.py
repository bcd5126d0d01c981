"""Jobs for the worker process.

Each imports the matcher lazily, so that the console process never loads it.
"""

import io
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import msgspec

from rangegate.daemon.config import Config, DirectorySettings
from rangegate.daemon.control.messages import RecordedFrame
from rangegate.gallery.enrollment import PendingEnrollment, PendingTemplate
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.location import Location
from rangegate.gallery.repositories.models import Person

if TYPE_CHECKING:
    from rangegate.gallery.index import GalleryIndex
    from rangegate.gallery.repositories.people import PeopleRepository
    from rangegate.matcher.recognizer import Recognizer
    from rangegate.matcher.scoring.thresholds import Budget

# Renders a recorded frame and its claimed person. Returns a PNG and the person whose enrolled
# face the PNG shows.
SheetRenderer = Callable[
    [bytes, Person | None, "PeopleRepository", "GalleryIndex", "Budget"],
    tuple[bytes, Person | None],
]


def build_pending_template(
    gallery_config: Location, config: Config, enrollment: PendingEnrollment, directory: Path
) -> PendingTemplate:
    """Build the template for `enrollment` from the scans in `directory`, without storing it."""

    def strip_directory(message: str) -> str:  # its path is meaningless to the operator
        return message.replace(f"{directory}/", "").replace(f"{directory}: ", "")

    with gallery_config.administer("the console") as admin:
        try:
            template = admin.build_pending_template(
                enrollment, [directory], _get_recognizer(config), config.files
            )
        except RefusedError as error:
            cause = strip_directory(error.cause)
            raise type(error)(cause, code=error.code, advice=error.advice) from None
    warnings = tuple(map(strip_directory, template.warnings))
    return msgspec.structs.replace(template, warnings=warnings)


def render_inspection_sheet(
    gallery_config: Location, config: Config, renderer: SheetRenderer, recorded_frame: RecordedFrame
) -> tuple[bytes, Person | None]:
    from rangegate.gallery.index import GalleryIndex

    with closing(gallery_config.open_backend()) as gallery:
        claimed_id = recorded_frame.claimed_id
        claimed_person = gallery.people.find_by_id(claimed_id) if claimed_id else None
        index = GalleryIndex(gallery.people, _get_recognizer(config))
        return renderer(
            recorded_frame.frame, claimed_person, gallery.people, index, recorded_frame.budget
        )


def export_face_files(templates: dict[str, bytes], frames: dict[str, bytes]) -> dict[str, bytes]:
    """Convert `templates` and recorded `frames` to PLY, XYZ and image files, keyed by name.

    The key of each template or frame is the prefix of its files' names.
    """
    import numpy as np
    from PIL import Image

    from rangegate.daemon.pipeline.recording import RecordedAttempt
    from rangegate.gallery.export import write_mesh
    from rangegate.matcher.scan import Scan
    from rangegate.matcher.templates.template import Template
    from rangegate.reporting.visualization.scan_image import encode_image

    files = {}
    for prefix, template_bytes in templates.items():
        template = Template.from_bytes(template_bytes)
        with TemporaryDirectory() as directory:
            for name, surface in ("face.ply", template), ("smile.ply", template.smile_template):
                if surface:
                    path = Path(directory, name)
                    write_mesh(surface, path)
                    files[prefix + name] = path.read_bytes()
        for crop_number, face_crop in enumerate(template.face_crops, 1):
            files[f"{prefix}picture-{crop_number}.jpg"] = face_crop
        for crop_number, face_crop in enumerate(template.infrared_crops, 1):
            files[f"{prefix}infrared-{crop_number}.jpg"] = face_crop
    for name, frame in frames.items():
        scan = msgspec.msgpack.decode(frame, type=RecordedAttempt).to_frame().scan
        assert isinstance(scan, Scan)
        arrays = [scan.points] if scan.color is None else [scan.points, scan.color]
        buffer = io.BytesIO()
        np.savetxt(buffer, np.hstack([array[scan.valid] for array in arrays]), "%g")
        files[f"{name}.xyz"] = buffer.getvalue()
        if scan.infrared is not None:
            files[f"{name}.ir.png"] = encode_image(Image.fromarray(scan.infrared), ".png")
    return files


def _get_recognizer(config: Config) -> Recognizer:
    return _load_recognizer(config.embedding, config.model)


@cache
def _load_recognizer(
    embedding: DirectorySettings | None, model: DirectorySettings | None
) -> Recognizer:
    from rangegate.daemon.loading import configured_recognizer

    return configured_recognizer(Config(embedding=embedding, model=model))
