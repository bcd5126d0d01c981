"""Aligned portraits of real subjects for the embedding model, and synthetic degradations."""

import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from rangegate.common.process_pool import map_in_processes
from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.face_crop import FACE_CROP_SIZE
from rangegate.matcher.detection.face_image import assess_face_crop

_MIN_GROUP_SIZE = 8  # subjects

_ROWS, _COLUMNS = np.indices((FACE_CROP_SIZE, FACE_CROP_SIZE))
_HEAD_RADIUS = np.hypot((_COLUMNS - 56) / 42, (_ROWS - 50) / 72)  # 1 on the head's outline
_HEAD_MASK = _HEAD_RADIUS < 1


class PortraitCollection(NamedTuple):
    """A portrait dataset, with one image or one directory of images per subject."""

    name: str
    paths: list[Path]
    subject_ids: list[str]  # parallel to `paths`
    groups: dict[str, set[str]]  # subject ids by label in groups.csv


def read_portrait_collections(directory: Path) -> list[PortraitCollection]:
    """Read one collection from each subdirectory of `directory`."""
    collections = []
    for subdirectory in sorted(directory.iterdir()):
        if paths := sorted(
            path for path in subdirectory.rglob("*") if path.suffix.lower() in (".jpg", ".png")
        ):
            subject_ids = [
                path.relative_to(subdirectory).with_suffix("").parts[0] for path in paths
            ]
            for file in paths:
                _check_image_size(file)
            groups = _read_groups(subdirectory / "groups.csv", set(subject_ids))
            collections.append(
                PortraitCollection(
                    name=subdirectory.name, paths=paths, subject_ids=subject_ids, groups=groups
                )
            )
    if not collections:
        raise ValueError(f"{directory} has no subdirectory of .jpg or .png portraits")
    return collections


def compute_portrait_embeddings(
    paths: list[Path],
    embedding_model: EmbeddingModel,
    degrade: Callable[[PixelArray], PixelArray] = np.asarray,
) -> FloatArray:
    """Apply `degrade` to the image at each of `paths`, and return the embeddings.

    Each image is corrected as a probe's would be.
    """

    def embed_portrait(index: int) -> FloatArray:
        with Image.open(paths[index]) as image:
            crop = degrade(np.asarray(image.convert("RGB")))
        return embedding_model(assess_face_crop(crop).pixels)

    return np.array(map_in_processes(embed_portrait, len(paths), "Portraits"))


def _reduce_resolution(image: PixelArray) -> PixelArray:
    """Reduce `image` to the resolution of the most distant face that is matched."""
    small = Image.fromarray(image).resize((36, 36), Image.Resampling.BOX)
    return np.asarray(small.resize((FACE_CROP_SIZE, FACE_CROP_SIZE), Image.Resampling.BILINEAR))


def _convert_to_grayscale(image: PixelArray) -> PixelArray:
    return np.asarray(Image.fromarray(image).convert("L").convert("RGB"))


def _underexpose(image: PixelArray) -> PixelArray:
    noise = np.random.default_rng(int(image.sum())).normal(0, 3, image.shape)
    return np.clip(0.1 * image + noise, 0, 255).astype(np.uint8)


def _add_face_mask(image: PixelArray) -> PixelArray:
    covered = image.copy()
    covered[64:, 20:92] = 150, 190, 220
    return covered


def _remove_background(image: PixelArray) -> PixelArray:
    """Imitate a depth camera's color image: low resolution, low contrast and no background."""
    return _reduce_resolution(((0.55 * image + 40) * _HEAD_MASK[..., None]).astype(np.uint8))


def imitate_infrared(image: PixelArray) -> PixelArray:
    """Imitate a depth camera's tone-mapped infrared image of the portrait `image`.

    In infrared, skin is smooth and pale, and lips, irises and hair are lighter than in red light.
    The sensor's own lamp lights the edges of the head least.
    """
    rng = np.random.default_rng(int(image.sum()))
    reflectance = (image[..., 0] + np.float32(8)) ** rng.uniform(0.5, 0.9)
    shading = np.sqrt(1 - rng.uniform(0.3, 0.8) * np.minimum(_HEAD_RADIUS, 1) ** 2)
    intensity = ndimage.gaussian_filter(reflectance * shading, rng.uniform(0.5, 1.2))
    gray = 235 * intensity / np.quantile(intensity[_HEAD_MASK], 0.98)
    return np.repeat(np.minimum(gray, 255).astype(np.uint8)[..., None], 3, axis=2)


DEGRADATIONS = {
    "coarse": _reduce_resolution,
    "grey": _convert_to_grayscale,
    "dark": _underexpose,
    "masked": _add_face_mask,
    "cut out": _remove_background,
}


def _check_image_size(file: Path) -> None:
    with Image.open(file) as image:
        if image.size != (FACE_CROP_SIZE, FACE_CROP_SIZE):
            raise ValueError(
                f"{file} is {image.width} x {image.height} pixels, "
                f"expected an aligned {FACE_CROP_SIZE} x {FACE_CROP_SIZE} portrait"
            )


def _read_groups(path: Path, subject_ids: set[str]) -> dict[str, set[str]]:
    if not path.exists():
        return {}
    text, groups = path.read_text("utf-8-sig"), defaultdict(set)
    rows = csv.reader(text.splitlines(), delimiter=max(",;\t", key=text.count))
    for subject_id, *labels in ([cell.strip() for cell in row] for row in rows if row):
        for label in filter(None, labels if subject_id in subject_ids else []):
            groups[label.casefold()].add(subject_id)
    if missing := subject_ids.difference(*groups.values()):
        raise ValueError(f"{path} has no labeled row for subject {min(missing)}")
    return {label: members for label, members in groups.items() if len(members) >= _MIN_GROUP_SIZE}
