"""Writers for each scan format and variant that other programs produce."""

import gzip
import json
import struct

import numpy as np
import open3d
import trimesh
from PIL import Image

from rangegate.matcher.scan import Intrinsics, Scan


class PointGrid:
    """An organized point cloud with NaN for missing points, and a mesh of its valid points."""

    def __init__(self, grid, color_image):
        self.grid, self.color_image = grid, color_image
        self.valid = valid = np.isfinite(grid[..., 2])
        self.points, self.colors = grid[valid], color_image[valid]
        vertex_indices = np.where(valid, np.cumsum(valid).reshape(valid.shape) - 1, -1)
        quads = np.stack(
            [
                vertex_indices[:-1, :-1],
                vertex_indices[1:, :-1],
                vertex_indices[1:, 1:],
                vertex_indices[:-1, 1:],
            ],
            -1,
        ).reshape(-1, 4)
        self.quads = quads[quads.min(axis=1) >= 0]
        self.triangles = self.quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
        self.uv = (np.argwhere(valid)[:, ::-1] + 0.5) / valid.shape[::-1]


def format_rows(row_format, *columns):
    table = np.column_stack(columns)
    return (row_format + "\n") * len(table) % tuple(table.ravel().tolist())


def make_open3d_writer(mesh=False, **options):
    def write_geometry(path, point_grid):
        points, colors = map(
            open3d.utility.Vector3dVector, (point_grid.points, point_grid.colors / 255)
        )
        if mesh:
            geometry = open3d.geometry.TriangleMesh(
                points, open3d.utility.Vector3iVector(point_grid.triangles)
            )
            geometry.vertex_colors = colors
            assert open3d.io.write_triangle_mesh(path, geometry.compute_vertex_normals(), **options)
        else:
            geometry = open3d.geometry.PointCloud(points)
            geometry.colors = colors
            assert open3d.io.write_point_cloud(path, geometry, **options)

    return write_geometry


def format_pcd_header(
    row_count, column_count, encoding, fields="x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U"
):
    size = f"WIDTH {column_count}\nHEIGHT {row_count}\nPOINTS {row_count * column_count}"
    return f"VERSION 0.7\nFIELDS {fields}\n{size}\nDATA {encoding}\n"


def write_text_pcd(path, point_grid):
    body = format_rows(
        "%f %f %f %d",
        point_grid.grid.reshape(-1, 3),
        point_grid.color_image.reshape(-1, 3) @ [65536, 256, 1],
    )
    path.write_text(
        format_pcd_header(*point_grid.valid.shape, "ascii") + body, "utf-8-sig", newline="\r\n"
    )


def write_padded_pcd(path, point_grid):
    table = np.zeros(point_grid.valid.shape, [("xyz", "<f4", 3), ("_", "u1", 4), ("rgb", "<u4")])
    table["xyz"], table["rgb"] = point_grid.grid, point_grid.color_image @ [65536, 256, 1]
    fields = "x y z _ rgb\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT 1 1 1 4 1"
    path.write_bytes(
        format_pcd_header(*point_grid.valid.shape, "binary", fields).encode() + table.tobytes()
    )


def write_quad_ply(path, point_grid):
    header = (
        f"ply\nformat binary_big_endian 1.0\nelement vertex {len(point_grid.points)}\n"
        + "".join(f"property float {axis}\n" for axis in "xyz")
        + f"element face {len(point_grid.quads)}\nproperty list int int vertex_index\nend_header\n"
    )
    faces = np.insert(point_grid.quads, 0, 4, axis=1).astype(">i4")
    path.write_bytes(header.encode() + point_grid.points.astype(">f4").tobytes() + faces.tobytes())


def write_textured_obj(path, point_grid):
    Image.fromarray(point_grid.color_image).save(path.with_name("my skin.PNG"))
    path.with_name("a.mtl").write_text("newmtl skin\r\nmap_Kd C:\\scans\\my skin.png\r\n")
    text = "mtllib a.mtl\n" + format_rows("v %f %f %f", point_grid.points)
    text += format_rows("vt %f %f", point_grid.uv[:, 0], 1 - point_grid.uv[:, 1]) + "usemtl skin\n"
    text += format_rows(
        "f" + " %d/%d" * 4, np.repeat(point_grid.quads - len(point_grid.points), 2, axis=1)
    )
    path.write_text(text, "utf-8-sig", newline="\r\n")


def write_text_stl(path, point_grid):
    facet = "facet normal 0 0 0\nouter loop\n" + "vertex %e %e %e\n" * 3 + "endloop\nendfacet"
    facets = format_rows(facet, point_grid.points[point_grid.triangles].reshape(-1, 9))
    path.write_text(f"solid a\n{facets}endsolid a\n")


def format_vrml(point_grid, appearance, color_node):
    points = format_rows("%e %e %e,", point_grid.points)
    quads = format_rows("%d, %d, %d, %d, -1,", point_grid.quads)
    return (
        f"#VRML V2.0 utf8\nShape {{ {appearance} geometry IndexedFaceSet {{ # a face\n"
        f"coord Coordinate {{ point [\n{points}] }}\n{color_node}\n"
        f"coordIndex [\n{quads}] }} }}\n"
    )


def write_casia(path, point_grid):
    colors = format_rows("%f %f %f,", point_grid.colors / 255)
    path.write_text(format_vrml(point_grid, "", f"color Color {{ color [{colors}] }}"))


def write_textured_vrml(path, point_grid):
    pixels = format_rows("0x%06X", point_grid.color_image[::-1].reshape(-1, 3) @ [65536, 256, 1])
    image = "image {1} {0} 3 ".format(*point_grid.valid.shape) + pixels
    coordinates = format_rows("%f %f,", point_grid.uv[:, 0], 1 - point_grid.uv[:, 1])
    uv = f"texCoord TextureCoordinate {{ point [{coordinates}] }}"
    path.write_text(
        format_vrml(
            point_grid, f"appearance Appearance {{ texture PixelTexture {{ {image} }} }}", uv
        )
    )


def write_bnt(path, point_grid):
    Image.fromarray(point_grid.color_image.repeat(2, 0).repeat(2, 1)).save(path.with_name("b.png"))
    planes = np.full((*point_grid.valid.shape, 5), -1e9)
    planes[point_grid.valid] = np.column_stack([point_grid.points, point_grid.uv])
    header = struct.pack("<HHdH5sI", *point_grid.valid.shape, -1e9, 5, b"b.png", planes.size)
    path.write_bytes(header + np.moveaxis(planes[::-1], 2, 0).tobytes())


def write_csv(path, point_grid):
    path.write_text(
        "x,y,z,r,g,b\n" + format_rows("%f,%f,%f,%d,%d,%d", point_grid.points, point_grid.colors),
        "utf-8-sig",
    )


def write_gltf(path, point_grid):
    mesh = trimesh.Trimesh(
        point_grid.points, point_grid.triangles, vertex_colors=point_grid.colors, process=False
    )
    mesh.export(path, **({"embed_buffers": True} if path.suffix == ".gltf" else {}))


GEOMETRY_WRITERS = {
    "loose.pcd": make_open3d_writer(),
    "loose-text.pcd": make_open3d_writer(write_ascii=True),
    "compressed.PCD": make_open3d_writer(compressed=True),
    "grid-text.pcd": write_text_pcd,
    "grid-padded.pcd": write_padded_pcd,
    "cloud.ply": make_open3d_writer(),
    "mesh.PLY": make_open3d_writer(mesh=True),
    "mesh-text.ply": make_open3d_writer(mesh=True, write_ascii=True),
    "plain-quads.ply": write_quad_ply,
    "vertex-colour.obj": make_open3d_writer(mesh=True),
    "textured.OBJ": write_textured_obj,
    "plain.stl": make_open3d_writer(mesh=True),
    "plain-text.STL": write_text_stl,
    "casia.wrl": write_casia,
    "textured.WRL": write_textured_vrml,
    "grid.bnt": write_bnt,
    "cloud.xyzrgb": make_open3d_writer(),
    "plain.xyz": make_open3d_writer(),
    "cloud.pts": make_open3d_writer(),
    "cloud.csv": write_csv,
    "mesh.glb": write_gltf,
    "mesh.gltf": write_gltf,
}


# These formats fix their units and axes, and the last two hold depth along a pinhole's rays.
RANGE_INTRINSICS = Intrinsics(500, 510, 3.5, 2.5)


def write_abs(path, point_grid):
    planes = np.nan_to_num(np.moveaxis(point_grid.grid * (1, -1, -1), 2, 0), nan=-999999)
    text = "{} rows\n{} columns\npixels (flag X Y Z):\n".format(*point_grid.valid.shape)
    text += "".join(format_rows("%d", point_grid.valid.ravel())) + format_rows("%f", planes.ravel())
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    Image.fromarray(point_grid.color_image).save(path.with_name("range.ppm"))


def write_depth_png(path, point_grid):
    Image.fromarray(np.nan_to_num(point_grid.grid[..., 2]).astype(np.uint16)).save(path)
    Image.fromarray(point_grid.color_image).save(path.with_name("range.color.png"))
    intrinsics = RANGE_INTRINSICS
    matrix = [intrinsics.fx, 0, 0, 0, intrinsics.fy, 0, intrinsics.cx, intrinsics.cy, 1]
    camera = dict(
        zip(("height", "width"), point_grid.valid.shape, strict=True), intrinsic_matrix=matrix
    )
    path.with_name("camera.json").write_text(json.dumps(camera))


def write_snapshot(path, point_grid):
    np.nan_to_num(point_grid.grid[..., 2]).astype("<u2").tofile(path)
    height, width = point_grid.valid.shape
    path.with_name(f"{path.stem}_metadata.csv").write_text(
        f"Frame Info: \nType,Depth\nFormat,Z16\nResolution x,{width}\nResolution y,{height}\n"
        f"\nIntrinsic:,\nFx,{RANGE_INTRINSICS.fx}\nFy,{RANGE_INTRINSICS.fy}\n"
        f"PPx,{RANGE_INTRINSICS.cx}\nPPy,{RANGE_INTRINSICS.cy}\n"
    )


RANGE_WRITERS = {
    "range.abs": write_abs,
    "range.abs.gz": write_abs,
    "range.depth.png": write_depth_png,
    "plain_Depth.raw": write_snapshot,
}


def make_random_point_grid(rng):
    """Return a small, noisy patch with holes, with depths in whole millimeters."""
    shape = rng.integers(6, 14, 2)
    depth = np.rint(rng.normal(rng.uniform(400, 2000), 2, shape))
    scan = Scan.from_depth(depth * (rng.random(shape) > 0.03), RANGE_INTRINSICS)
    grid = np.where(scan.valid[..., None], scan.points, np.nan).astype(float)
    return PointGrid(grid, rng.integers(2, 256, (*shape, 3), np.uint8))
