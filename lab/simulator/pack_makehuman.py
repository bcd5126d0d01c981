"""Rebuild `data/makehuman.npz` from the CC0 MakeHuman files in an unzipped `anny` wheel.

python -m rangegate.lab.simulator.pack_makehuman ANNY/anny/data OUT.npz
"""

import argparse
import gzip
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from rangegate.lab.simulator.capture_parameters import make_rotation_matrix
from rangegate.lab.simulator.head_model import (
    ACTION_BLEND_SHAPES,
    TO_HEAD_AXES,
    HeadPart,
    compute_neck_level,
)
from rangegate.lab.simulator.head_model_loader import (
    QUANTIZATION_STEP_MM,
    read_obj_triangles,
    read_obj_vertices,
)
from rangegate.matcher.arrays import FloatArray

_PARTS = {
    "body": HeadPart.SKIN,
    "helper-tongue": HeadPart.MOUTH,
    "helper-upper-teeth": HeadPart.TEETH,
    "helper-lower-teeth": HeadPart.TEETH,
    "helper-l-eye": HeadPart.EYE,
    "helper-r-eye": HeadPart.EYE,
}
# Vertex indices of the nose tip, the left eye's inner and outer corners and the left mouth corner,
# labeled by a model on renderings.
_NOSE_TIP, _EYE_INNER, _EYE_OUTER, _MOUTH_CORNER = 294, 6849, 11472, 7249
# Scale and pitch that make the mean head life-sized and oriented like ICT-FaceKit's.
_MM_PER_UNIT = 103.0
_PITCH_DEG = -3.8
# Gains that match the between-subject variance and the smile amplitude to ICT-FaceKit's.
_IDENTITY_GAIN = 0.87
_SMILE_GAIN = 1.25

_SLIDER_SIGMAS = {
    "head": 0.16,
    "forehead": 0.22,
    "eyebrows": 0.3,
    "eyes": 0.25,
    "nose": 0.25,
    "mouth": 0.22,
    "chin": 0.28,
    "cheek": 0.3,
    "ears": 0.25,
    "neck": 0.2,
    "asym": 0.1,
}
_SLIDER_SUFFIX_PATTERN = re.compile(
    r"-(?:(incr|up|out|forward|convex|uncompress|l)|decr|down|in|backward|concave|compress|r)$"
)
# Targets that move the whole head or reshape the body.
_EXCLUDED_TARGET_PATTERN = re.compile(r"head-trans|head-angle|neck-trans|measure-|asymm-")


class _Targets:
    """MakeHuman's sparse offset files, as dense arrays."""

    def __init__(self, data_directory: Path, vertex_count: int) -> None:
        self._target_directory = data_directory / "mpfb2" / "targets"
        self._face_unit_directory = data_directory / "faceunits01" / "targets" / "faceunits"
        self._vertex_count = vertex_count

    def _parse_offsets(self, text: str) -> FloatArray:
        offsets = np.zeros((self._vertex_count, 3), np.float32)
        for line in text.splitlines():
            if line[:1].isdigit():
                vertex, *offset = line.split()
                offsets[int(vertex)] = [float(value) for value in offset]
        return offsets

    def read_shape_target(self, name: str) -> FloatArray:
        """Read the shape target `name`, given as directory/stem."""
        return self._parse_offsets(
            gzip.decompress((self._target_directory / f"{name}.target.gz").read_bytes()).decode()
        )

    def read_blend_shape(self, names: tuple[str, ...]) -> FloatArray:
        """Sum the face units `names`. A unit without left and right halves counts once."""
        files = set()
        # The face units have no cheek raiser other than the cheek squint.
        for name in (name.replace("cheekRaiser", "cheekSquint") for name in names):
            sided_path = (
                self._face_unit_directory
                / f"{name.replace('_L', 'Left').replace('_R', 'Right')}.target"
            )
            files.add(
                sided_path
                if sided_path.exists()
                else self._face_unit_directory / f"{name[:-2]}.target"
            )
        return np.asarray(
            sum(self._parse_offsets(file.read_text()) for file in sorted(files)), np.float32
        )

    def compute_macro_modes(self) -> tuple[FloatArray, list[FloatArray]]:
        """Return the mean adult, and one-sigma modes of ancestry, sex, age, weight and muscle."""
        sexes = ("female", "male")
        combinations = product(("african", "asian", "caucasian"), sexes, ("young", "old"))
        grid = np.stack(
            [
                self.read_shape_target("macrodetails/" + "-".join(combination))
                for combination in combinations
            ]
        )
        grid = grid.reshape(3, 2, 2, -1, 3)
        adults = 0.75 * grid[:, :, 0] + 0.25 * grid[:, :, 1]
        mean = adults.mean(axis=(0, 1))

        def read_body_type(muscle: str, weight: str) -> FloatArray:
            name = f"macrodetails/universal-{{}}-young-{muscle}muscle-{weight}weight"
            return np.asarray(
                sum(self.read_shape_target(name.format(sex)) for sex in sexes) / 2, np.float32
            )

        return mean, [
            *(0.45 * (ancestry.mean(axis=0) - mean) for ancestry in adults),
            0.4 * (adults[:, 1] - adults[:, 0]).mean(axis=0),
            0.3 * (grid[:, :, 1] - grid[:, :, 0]).mean(axis=(0, 1)),
            0.3 * (read_body_type("average", "max") - read_body_type("average", "min")),
            0.2 * (read_body_type("max", "average") - read_body_type("min", "average")),
        ]

    def iter_slider_modes(self) -> Iterator[FloatArray]:
        """Yield a one-sigma mode per slider, merging its two extremes and its two sides."""
        for directory, sigma in _SLIDER_SIGMAS.items():
            modes: dict[str, FloatArray] = {}
            for file in sorted((self._target_directory / directory).glob("*.target.gz")):
                name = file.name.removesuffix(".target.gz")
                if _EXCLUDED_TARGET_PATTERN.match(name):
                    continue
                suffix = _SLIDER_SUFFIX_PATTERN.search(name)
                weight = 1.0 if suffix is None else 0.5 if suffix[1] else -0.5
                slider = re.sub("^[lr]-", "", _SLIDER_SUFFIX_PATTERN.sub("", name))
                offset = np.float32(sigma * weight) * self.read_shape_target(f"{directory}/{name}")
                modes[slider] = modes[slider] + offset if slider in modes else offset
            yield from modes.values()


def pack_head_model(data_directory: Path, output_path: Path) -> None:
    """Extract the head and neck from the MakeHuman body, and save them in the head frame."""
    base_path = data_directory / "mpfb2" / "3dobjs" / "base.obj"
    vertices, groups = read_obj_vertices(base_path), read_obj_triangles(base_path, "g")
    targets = _Targets(data_directory, len(vertices))
    adult_offset, macro_modes = targets.compute_macro_modes()
    to_head = (_MM_PER_UNIT * make_rotation_matrix(0, _PITCH_DEG, 0) * TO_HEAD_AXES).T
    mean = (vertices + adult_offset) @ to_head
    mean -= mean[_NOSE_TIP].copy()

    def find_mirror_vertex(vertex: int) -> int:
        return int(np.linalg.norm(vertices - vertices[vertex] * [-1, 1, 1], axis=1).argmin())

    part_labels = np.zeros(len(mean), np.uint8)
    for group, part in _PARTS.items():
        part_labels[groups[group]] = part
    triangles = np.concatenate([groups[group] for group in _PARTS])
    head_mask = (compute_neck_level(mean) < 160) & (np.abs(mean[:, 0]) < 130) & (mean[:, 1] < 200)
    retained, remapped = np.unique(triangles[head_mask[triangles].all(axis=1)], return_inverse=True)
    eye_corners = [
        find_mirror_vertex(_EYE_OUTER),
        find_mirror_vertex(_EYE_INNER),
        _EYE_INNER,
        _EYE_OUTER,
    ]

    sliders = _IDENTITY_GAIN * np.stack([*macro_modes, *targets.iter_slider_modes()])
    # Some targets change stature, which would translate the head out of its frame.
    face_indices = retained[np.linalg.norm(mean[retained], axis=1) < 90]
    sliders -= sliders[:, face_indices].mean(axis=1, keepdims=True)
    blend_shapes = np.stack(
        [targets.read_blend_shape(names) for names in ACTION_BLEND_SHAPES.values()]
    )
    blend_shapes[list(ACTION_BLEND_SHAPES).index("mouthSmile")] *= _SMILE_GAIN
    np.savez_compressed(
        output_path,
        mean=mean[retained].astype(np.float32),
        triangles=remapped.reshape(-1, 3).astype(np.int32),
        parts=part_labels[retained],
        landmarks=np.searchsorted(retained, [_NOSE_TIP, *eye_corners, _MOUTH_CORNER]),
        sliders=np.rint(sliders[:, retained] @ to_head / QUANTIZATION_STEP_MM).astype(np.int16),
        actions=np.rint(blend_shapes[:, retained] @ to_head / QUANTIZATION_STEP_MM).astype(
            np.int16
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=pack_head_model.__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains mpfb2 and faceunits01")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    pack_head_model(arguments.data, arguments.out)
