"""Size limits for scan files, and the checks that enforce them."""

from pathlib import Path

from rangegate.drivers.protocol import UnreadableScanError
from rangegate.matcher.arrays import IndexArray

MAX_PIXELS = 1920 * 1200
MAX_COLOR_PIXELS = 8192 * 8192
MAX_FILE_BYTES = 128 << 20
MAX_POINTS = MAX_PIXELS
MAX_TRIANGLES = 2 * MAX_POINTS


def check_grid_size(rows: int, columns: int, max_pixels: int = MAX_PIXELS) -> None:
    """Reject a `rows` x `columns` grid that is empty or too large. Call it before allocating."""
    if not 0 < rows * columns <= max_pixels:
        raise UnreadableScanError(
            f"{columns} x {rows} points; a scan may have from 1 to {max_pixels:,}"
        )


def check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableScanError(f"{path.name} is larger than {MAX_FILE_BYTES >> 20} MB")


def check_element_count(
    count: int, element_name: str = "points", max_count: int = MAX_POINTS
) -> None:
    """Reject a `count` outside 1 to `max_count`. Call it before allocating."""
    if not 0 < count <= max_count:
        raise UnreadableScanError(
            f"{count:,} {element_name}; a scan may have from 1 to {max_count:,}"
        )


def check_vertex_indices(indices: IndexArray, vertex_count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < vertex_count:
        raise ValueError(f"a face refers to a vertex out of range; there are {vertex_count:,}")
