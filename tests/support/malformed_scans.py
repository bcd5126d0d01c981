"""Malformed scan files, for testing the readers' error handling."""

import gzip
import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def write_malformed_scans(directory: Path) -> dict[Path, str]:
    """Write the files to `directory`. Return each path with a substring of its expected error."""
    png_buffer = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 9999, (480, 640), np.uint16)
    Image.fromarray(pixels).save(png_buffer, "PNG")
    png = png_buffer.getvalue()
    text = _make_abs_header(480, 640) + b"1 " * 640 * 480
    compression_bomb = gzip.compress(b"0 " * (1 << 22)) * 500
    files = {
        "empty.abs": (b"", "empty"),
        "empty.abs.gz": (b"", "empty"),
        "empty.depth.png": (b"", "empty"),
        "truncated.abs": (text, "truncated"),
        "truncated.abs.gz": (gzip.compress(text)[:-20], "ended before"),
        "truncated.depth.png": (png[: len(png) // 2], "truncated"),
        "nan.abs": (text + b"NaN " * 3 * 640 * 480, "not a number: 'NaN'"),
        "overflow.abs": (text + b"-1e99 " * 3 * 640 * 480, "too large"),
        "bomb.abs.gz": (gzip.compress(_make_abs_header(480, 640)) + compression_bomb, "MB of text"),
        "largest-bomb.abs.gz": (
            gzip.compress(_make_abs_header(1200, 1920)) + compression_bomb,
            "MB of text",
        ),
        "billion.abs": (_make_abs_header(40_000, 25_000), "25000 x 40000 points"),
        "billion.depth.png": (_replace_png_size(png, 25_000, 40_000), "1000000000 pixels"),
    }
    directory.mkdir(exist_ok=True)
    for name, (content, _) in files.items():
        (directory / name).write_bytes(content)
    return {directory / name: cause for name, (_, cause) in files.items()}


def _make_abs_header(row_count: int, column_count: int) -> bytes:
    return f"{row_count} rows\n{column_count} columns\npixels (flag X Y Z):\n".encode()


def _replace_png_size(png: bytes, width: int, height: int) -> bytes:
    """Return `png` with `width` and `height` in its header, and the pixel data unchanged."""
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
