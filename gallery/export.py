"""Exports of biometric data, which are audited first and readable only by the file's owner."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rangegate.common.files import atomic_write
from rangegate.common.privileges import get_os_user
from rangegate.drivers.formats import make_scan_label
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_COUNT,
    radius_map_to_points,
    triangulate_grid,
)
from rangegate.matcher.templates.template import Template

# From the face frame to a viewer's: y up, facing +z. It is a rotation, so nothing is mirrored.
_FACE_TO_VIEWER_SIGNS = np.array([1, -1, -1], np.float32)


def export_model(store: Store, reference: str, path: Path, *, overwrite: bool = False) -> Person:
    """Write the template of the person `reference` to `path` as a mesh."""
    if os.path.lexists(path) and not overwrite:
        raise RefusedError(f"{path} exists; give --overwrite to replace it")
    if not (person := store.people.get_person(reference)).views:
        raise RefusedError(f"{person.name} has not been scanned yet")
    template = Template.from_bytes(store.people.templates.read_template(person.row_id))
    with write_audited_export(store, "export", person, path) as temp_path:
        write_mesh(template, temp_path)
    return person


@contextmanager
def write_audited_export(
    store: Store, kind: str, person: Person | None, path: Path
) -> Iterator[Path]:
    """Audit an export of `person`'s face, then yield a temporary path as `atomic_write` does."""
    check_output_directory(path)
    with store.database.transaction():
        store.audit.record_change(
            kind, person, by=get_os_user(), file=make_scan_label(str(path.absolute()))
        )
    with atomic_write(path) as temp_path:
        yield temp_path


def check_output_directory(path: Path) -> None:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise RefusedError(f"cannot write {path}: {path.parent} is not a writable directory")


def write_mesh(template: Template, path: Path) -> None:
    """Write `template` to `path` in millimetres, with counterclockwise outward-facing triangles."""
    import open3d  # the import takes about a second

    normals = template.tangent_planes[:CELL_COUNT, :3]
    triangles = triangulate_grid(*template.radius_map.shape)
    is_measured = np.asarray(normals.any(axis=1))[triangles].all(axis=1)
    cell_indices, vertex_indices = np.unique(triangles[is_measured], return_inverse=True)
    points = radius_map_to_points(template.radius_map).T * _FACE_TO_VIEWER_SIGNS
    to_vectors = open3d.utility.Vector3dVector
    mesh = open3d.geometry.TriangleMesh()
    mesh.vertices = to_vectors(points[cell_indices].astype(float))
    mesh.vertex_normals = to_vectors((normals * _FACE_TO_VIEWER_SIGNS)[cell_indices].astype(float))
    mesh.triangles = open3d.utility.Vector3iVector(vertex_indices.reshape(-1, 3).astype(np.int32))
    if template.color is not None:
        mesh.vertex_colors = to_vectors(template.color.reshape(CELL_COUNT, 3)[cell_indices] / 255)
    if not open3d.io.write_triangle_mesh(path, mesh):
        raise RefusedError(f"the mesh could not be written as {path.name}")
