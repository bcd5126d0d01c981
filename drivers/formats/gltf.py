"""Reads glTF and GLB, as exported by phone scanning apps, with trimesh."""

import io
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rangegate.drivers.formats.files import find_referenced_file, read_file_bytes
from rangegate.drivers.limits import (
    MAX_COLOR_PIXELS,
    MAX_TRIANGLES,
    check_element_count,
    check_grid_size,
    check_vertex_indices,
)
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.drivers.rendering.geometry import Geometry, Texture
from rangegate.matcher.arrays import PixelArray


class _SiblingFileResolver:
    """A trimesh resolver that serves referenced files only from in or below `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __getitem__(self, name: str) -> bytes:
        if (path := find_referenced_file(self._directory, os.fsencode(unquote(name)))) is None:
            raise ValueError(f"{name[:60]!r} is missing from its directory")
        return read_file_bytes(path)


def read_gltf(path: Path) -> Geometry:
    """Read all meshes in `path`, transformed to scene coordinates."""
    import trimesh  # deferred: the import takes 0.5 s

    content, file_type = io.BytesIO(read_file_bytes(path)), path.suffix[1:].lower()
    resolver: Any = _SiblingFileResolver(path.parent)
    try:
        scene = trimesh.load_scene(content, file_type, resolver, process=False)
        instances = (scene.graph[node] for node in scene.graph.nodes_geometry)
        return _merge_meshes([(scene.geometry[name], pose) for pose, name in instances])
    except UnreadableScanError, MemoryError:
        raise
    except Exception as error:  # trimesh raises arbitrary exception types on a corrupt file
        raise ValueError(f"truncated or corrupt: {error}") from error


def _merge_meshes(instances: list[tuple[Any, Any]]) -> Geometry:
    """Concatenate `instances`, which are pairs of a trimesh geometry and its 4 x 4 pose."""
    meshes = [mesh for mesh, _ in instances]
    check_element_count(sum(len(mesh.vertices) for mesh in meshes))
    points = np.vstack(
        [mesh.vertices @ pose[:3, :3].T + pose[:3, 3] for mesh, pose in instances]
    ).astype(np.float32)
    colors = None
    if all(mesh.visual.kind == "vertex" for mesh in meshes):
        colors = np.vstack([mesh.visual.vertex_colors[:, :3] for mesh in meshes])
    if not all(hasattr(mesh, "faces") for mesh in meshes):
        return Geometry(points, colors)

    check_element_count(sum(len(mesh.faces) for mesh in meshes), "triangles", MAX_TRIANGLES)
    triangles, uvs, image_indices = [], [], []
    images: list[PixelArray] = []
    vertex_offset = 0
    for mesh in meshes:
        check_vertex_indices(mesh.faces, len(mesh.vertices))
        triangles.append(mesh.faces + vertex_offset)
        vertex_offset += len(mesh.vertices)
        image = getattr(getattr(mesh.visual, "material", None), "baseColorTexture", None)
        if image is not None and mesh.visual.uv is not None:
            remaining_pixels = MAX_COLOR_PIXELS - sum(pixels.size // 3 for pixels in images)
            check_grid_size(image.height, image.width, remaining_pixels)
            images.append(np.asarray(image.convert("RGB")))
            uvs.append(mesh.visual.uv[mesh.faces])
            image_index = len(images) - 1
        else:
            uvs.append(np.zeros((len(mesh.faces), 3, 2)))
            image_index = -1
        image_indices.append(np.full(len(mesh.faces), image_index, np.int32))
    uv = np.vstack(uvs).astype(np.float32)
    texture = Texture(images, uv, np.concatenate(image_indices)) if images else None
    return Geometry(points, colors, np.vstack(triangles).astype(np.int32), texture)
