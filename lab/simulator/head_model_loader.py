"""Load the bundled MakeHuman head model, ICT-FaceKit or GNM.

The OBJ reader preserves vertex order, on which blend shapes depend.
"""

from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from scipy import sparse

from rangegate.lab.simulator.gnm_loader import GNM_LANDMARK_FILENAME, build_gnm_model
from rangegate.lab.simulator.head_model import (
    ACTION_BLEND_SHAPES,
    TO_HEAD_AXES,
    HeadModel,
    HeadPart,
    build_head_model,
)
from rangegate.matcher.arrays import FloatArray, IndexArray

QUANTIZATION_STEP_MM = 0.01
_MAKEHUMAN_MODE_COUNT = 110

# ICT-FaceKit's vertex indices for points 30, 36, 39, 42, 45 and 54 of the 68-landmark scheme.
_ICT_LANDMARKS = (4857, 1507, 1528, 3742, 3721, 6213)
_ICT_PARTS = {
    "M_Face": HeadPart.SKIN,
    "M_BackHead": HeadPart.SKIN,
    "M_GumsTongue": HeadPart.MOUTH,
    "M_Teeth": HeadPart.TEETH,
    "M_ScleraLeft": HeadPart.EYE,
    "M_ScleraRight": HeadPart.EYE,
}


def read_obj_vertices(path: Path) -> FloatArray:
    """Read the vertices of the OBJ file `path`, in its own units and axes."""
    lines = path.read_text().splitlines()
    return np.array([line.split()[1:4] for line in lines if line.startswith("v ")], np.float32)


def read_obj_triangles(path: Path, keyword: str) -> dict[str, IndexArray]:
    """Read the triangles of `path`, grouped by the last `keyword` line (`g` or `usemtl`)."""
    groups: dict[str, list[tuple[int, int, int]]] = {}
    name = ""
    for line in path.read_text().splitlines():
        statement, *tokens = line.split() or [""]
        if statement == keyword:
            name = " ".join(tokens)
        elif statement == "f":
            first, *rest = (int(token.partition("/")[0]) - 1 for token in tokens)
            fan = [(first, rest[i], rest[i + 1]) for i in range(len(rest) - 1)]
            groups.setdefault(name, []).extend(fan)
    return {name: np.array(triangles, np.int32) for name, triangles in groups.items()}


def load_heads(path: Path | None = None) -> HeadModel:
    """Load ICT-FaceKit or GNM from `path`, or MakeHuman if that is None.

    `path` is ICT-FaceKit's directory of OBJ files or an `.npz` of it, or GNM's `gnm_head.npz`.
    """
    if path is None:
        return _load_makehuman()
    try:
        if path.is_dir():
            return _load_ict_directory(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if "vertex_identity_basis" in archive:
                return build_gnm_model(
                    archive, path.with_name(GNM_LANDMARK_FILENAME), _load_makehuman()
                )
            return _build_ict_model_from_archive(archive)
    except (OSError, EOFError, LookupError, TypeError, ValueError, BadZipFile) as error:
        raise ValueError(
            f"{path} is not an ICT-FaceKit directory or .npz file, or GNM's: {error}"
        ) from error


def _build_ict_model_from_archive(archive: Mapping[str, Any]) -> HeadModel:
    triangles, material = archive["triangles"], archive["triangle_material"]
    groups = {
        str(name): triangles[material == index]
        for index, name in enumerate(archive["material_names"])
    }
    shapes = dict(zip(archive["expression_names"], archive["expression"], strict=True))
    return _build_ict_model(archive["mean"], groups, archive["identity"], shapes.__getitem__)


def _load_ict_directory(path: Path) -> HeadModel:
    directory = path / "FaceXModel" if (path / "FaceXModel").is_dir() else path
    neutral = directory / "generic_neutral_mesh.obj"
    mean = read_obj_vertices(neutral) * 10

    def read_offset(name: str) -> FloatArray:
        return np.asarray(read_obj_vertices(directory / f"{name}.obj") * 10 - mean, np.float32)

    identity = np.stack(
        [read_offset(file.stem) for file in sorted(directory.glob("identity*.obj"))]
    )
    return _build_ict_model(mean, read_obj_triangles(neutral, "usemtl"), identity, read_offset)


def _build_ict_model(
    mean: FloatArray,
    groups: Mapping[str, IndexArray],
    identity: FloatArray,
    read_offset: Callable[[str], FloatArray],
) -> HeadModel:
    part_labels = np.zeros(len(mean), np.int32)
    for material, part in _ICT_PARTS.items():
        part_labels[groups[material]] = part
    blend_shapes = {
        action: np.sum([read_offset(name) * TO_HEAD_AXES for name in names], axis=0)
        for action, names in ACTION_BLEND_SHAPES.items()
    }
    triangles = np.concatenate([groups[material] for material in _ICT_PARTS])
    landmarks = np.array(_ICT_LANDMARKS, np.int32)
    return build_head_model(
        mean * TO_HEAD_AXES,
        triangles,
        identity * TO_HEAD_AXES,
        blend_shapes,
        part_labels,
        landmarks,
    )


def _load_makehuman() -> HeadModel:
    resource = resources.files("rangegate.lab.simulator") / "data" / "makehuman.npz"
    with resource.open("rb") as file, np.load(file) as archive:
        arrays = dict(archive)
    subdivision, triangles, parents = _build_loop_subdivision(arrays["triangles"])

    def subdivide_shapes(shapes: FloatArray) -> FloatArray:
        return np.stack([subdivision @ shape for shape in shapes])

    step = np.float32(QUANTIZATION_STEP_MM)
    return build_head_model(
        subdivision @ arrays["mean"],
        triangles,
        subdivide_shapes(_compute_principal_modes(arrays["sliders"] * step)),
        dict(zip(ACTION_BLEND_SHAPES, subdivide_shapes(arrays["actions"] * step), strict=True)),
        arrays["parts"][parents].astype(np.int32),
        arrays["landmarks"],
    )


def _compute_principal_modes(sliders: FloatArray) -> FloatArray:
    """Reduce `sliders` by PCA, so that sampling a subject reads less memory."""
    flat = sliders.reshape(len(sliders), -1).astype(np.float64)
    eigenvectors = np.linalg.eigh(flat @ flat.T)[1][:, ::-1][:, :_MAKEHUMAN_MODE_COUNT]
    # Fix each eigenvector's arbitrary sign, so that a seed gives the same subject on any machine.
    eigenvectors = eigenvectors * np.sign(
        eigenvectors[np.abs(eigenvectors).argmax(axis=0), np.arange(_MAKEHUMAN_MODE_COUNT)]
    )
    return np.asarray(eigenvectors.T @ flat, np.float32).reshape(_MAKEHUMAN_MODE_COUNT, -1, 3)


def _build_loop_subdivision(
    triangles: IndexArray,
) -> tuple[sparse.csr_array, IndexArray, IndexArray]:
    """Return the Loop subdivision matrix, the subdivided `triangles` and each vertex's parent.

    MakeHuman's facets are large enough to show in a laser scan. Original vertices keep their
    indices.
    """
    vertex_count = int(triangles.max()) + 1
    triangle_edges = np.sort(
        np.stack([triangles, np.roll(triangles, -1, axis=1)], axis=-1), axis=-1
    )
    edges, edge_indices = np.unique(triangle_edges.reshape(-1, 2), axis=0, return_inverse=True)
    edge_indices = edge_indices.ravel()
    edge_weights = 1 / np.bincount(edge_indices)[edge_indices]
    valence = np.bincount(edges.ravel(), minlength=vertex_count)
    old_vertices, edge_vertices = np.arange(vertex_count), vertex_count + edge_indices
    endpoints, neighbors = edges.ravel(), edges[:, ::-1].ravel()
    entries = [
        (old_vertices, old_vertices, np.full(vertex_count, 5 / 8)),
        (endpoints, neighbors, 3 / 8 / valence[endpoints]),
        (edge_vertices, triangle_edges[..., 0].ravel(), 3 / 8 * edge_weights),
        (edge_vertices, triangle_edges[..., 1].ravel(), 3 / 8 * edge_weights),
        (edge_vertices, np.roll(triangles, -2, axis=1).ravel(), edge_weights / 4),
    ]
    rows, columns, weights = (np.concatenate(column) for column in zip(*entries, strict=True))
    (a, b, c), (ab, bc, ca) = triangles.T, edge_vertices.reshape(-1, 3).T
    fine_triangles = np.array([(a, ab, ca), (ab, b, bc), (ca, bc, c), (ab, bc, ca)], np.int32)
    return (
        sparse.csr_array((weights.astype(np.float32), (rows, columns))),
        fine_triangles.transpose(2, 0, 1).reshape(-1, 3),
        np.concatenate([old_vertices, edges[:, 0]]).astype(np.int32),
    )
