"""The biometric template and its serialization.

A template holds only measurements (surfaces, color and face crops), nothing model-dependent.
"""

import struct
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
import simplejpeg
from isal import isal_zlib
from numpy.typing import NDArray

from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.geometry.cylindrical_map import (
    BLOCK_COUNT,
    CELL_COUNT,
    MAP_COLUMNS,
    MAP_ROWS,
    compute_tangent_planes,
)
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.scan import Channel

# The first byte is the format version. From format 2, `_Sections` follows as MessagePack. Format 3
# adds infrared. A template without it is written in format 2, which release 0.3.0 can read.
_SECTION_FORMATS = (2, 3)
# Format 1: view count, noise, anchors and compressed surface length. A JPEG may follow the surface.
_FORMAT_1_HEADER = struct.Struct("<xIf15fI")
_STEPS_PER_MM = 25
_WORD_COUNT = CELL_COUNT + 2 * BLOCK_COUNT
# Weights are stored as half-precision square roots. A lookup is faster than converting them.
_WEIGHT_LOOKUP_TABLE = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32) ** 2


class StoredSurface(msgspec.Struct, frozen=True):
    """The serialized form of one surface."""

    # The radius map, then each block's precision and color weight.
    compressed_maps: bytes = msgspec.field(name="deflated")
    landmarks: list[float]
    view_count: int = msgspec.field(name="views")
    noise_mm: float
    effective_noise_mm: float = msgspec.field(name="roughness_mm")


class _Sections(msgspec.Struct, frozen=True, omit_defaults=True):
    surface: StoredSurface
    smile: StoredSurface | None = None
    color: bytes = b""  # JPEG
    face_crops: tuple[bytes, ...] = msgspec.field(name="pictures", default=())
    scan_digests: tuple[bytes, ...] = msgspec.field(name="scans", default=())
    infrared_crops: tuple[bytes, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Template:
    radius_map: FloatArray  # the cylindrical map, in mm; zero where there is no surface
    block_precision: FloatArray  # inverse variance of each block's radius; zero in a filled hole
    color: PixelArray | None  # on the same map
    color_weight: FloatArray  # confidence of each block's color
    landmarks: FloatArray  # 3 x 5 anchors
    view_count: int  # fused into this surface
    noise_mm: float  # of the best view
    effective_noise_mm: float  # of the best view
    # Few comparisons need these three, so they stay compressed.
    stored_smile: StoredSurface | None = None
    face_crops: tuple[bytes, ...] = ()  # color JPEGs, aligned for the embedding model
    infrared_crops: tuple[bytes, ...] = ()  # the same, of tone-mapped infrared
    # A digest of each view's depth, to detect duplicate views.
    scan_digests: tuple[bytes, ...] = ()

    @cached_property
    def tangent_planes(self) -> FloatArray:
        return compute_tangent_planes(self.radius_map)

    @cached_property
    def smile_template(self) -> Template | None:
        """The subject's smiling surface, without color, if one is enrolled."""
        return self._from_sections(_Sections(self.stored_smile)) if self.stored_smile else None

    @property
    def total_view_count(self) -> int:
        return self.view_count + (self.stored_smile.view_count if self.stored_smile else 0)

    def get_crops(self, channel: Channel) -> tuple[bytes, ...]:
        return self.face_crops if channel is Channel.COLOR else self.infrared_crops

    def with_smile(self, smile: Template) -> Self:
        """Return a copy that stores the surface of `smile` as its smiling surface."""
        colorless = replace(smile, color_weight=np.zeros_like(smile.color_weight))
        return replace(self, stored_smile=colorless._encode_surface())

    def to_bytes(self) -> bytes:
        color = b"" if self.color is None else encode_jpeg(self.color)
        sections = _Sections(
            surface=self._encode_surface(),
            smile=self.stored_smile,
            color=color,
            face_crops=self.face_crops,
            scan_digests=self.scan_digests,
            infrared_crops=self.infrared_crops,
        )
        return bytes([3 if self.infrared_crops else 2]) + msgspec.msgpack.encode(sections)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize `data` in format 1, 2 or 3."""
        if data[0] in _SECTION_FORMATS:
            return cls._from_sections(msgspec.msgpack.decode(data[1:], type=_Sections))
        if data[0] != 1:
            raise ValueError(f"template format {data[0]} needs a newer rangegate")
        view_count, noise_mm, *landmarks, length = _FORMAT_1_HEADER.unpack_from(data)
        payload = data[_FORMAT_1_HEADER.size :]
        surface = StoredSurface(
            compressed_maps=payload[:length],
            landmarks=landmarks,
            view_count=view_count,
            noise_mm=noise_mm,
            effective_noise_mm=noise_mm,
        )
        return cls._from_sections(_Sections(surface, color=payload[length:]))

    def _encode_surface(self) -> StoredSurface:
        # A smooth surface's second differences are small, and deflate well as byte planes.
        quantized = np.rint(self.radius_map * _STEPS_PER_MM).astype("<i2")
        zero = np.int16(0)
        second_differences = np.diff(np.diff(quantized, axis=0, prepend=zero), axis=1, prepend=zero)
        weights = np.sqrt(np.concatenate([self.block_precision, self.color_weight])).astype("<f2")
        words = np.concatenate(
            [(second_differences.ravel() + 128).astype("<i2"), weights.view("<i2")]
        )
        compressed_maps = isal_zlib.compress(words.view(np.uint8).reshape(-1, 2).T.tobytes())
        return StoredSurface(
            compressed_maps=compressed_maps,
            landmarks=self.landmarks.ravel().tolist(),
            view_count=self.view_count,
            noise_mm=self.noise_mm,
            effective_noise_mm=self.effective_noise_mm,
        )

    @classmethod
    def _from_sections(cls, sections: _Sections) -> Self:
        surface = sections.surface
        byte_planes = isal_zlib.decompress(surface.compressed_maps, bufsize=2 * _WORD_COUNT)
        low_bytes, high_bytes = np.frombuffer(byte_planes, np.uint8).reshape(2, _WORD_COUNT)
        words = high_bytes[CELL_COUNT:].astype(np.uint16) << 8 | low_bytes[CELL_COUNT:]
        weights = _WEIGHT_LOOKUP_TABLE.take(words & 0x7FFF, mode="clip")
        return cls(
            radius_map=_decode_second_differences(low_bytes, high_bytes),
            block_precision=weights[:BLOCK_COUNT],
            color=simplejpeg.decode_jpeg(sections.color) if sections.color else None,
            color_weight=weights[BLOCK_COUNT:],
            landmarks=np.array(surface.landmarks, np.float32).reshape(3, 5),
            view_count=surface.view_count,
            noise_mm=surface.noise_mm,
            effective_noise_mm=surface.effective_noise_mm,
            stored_smile=sections.smile,
            face_crops=sections.face_crops,
            infrared_crops=sections.infrared_crops,
            scan_digests=sections.scan_digests,
        )


def encode_jpeg(image: PixelArray) -> bytes:
    return bytes(simplejpeg.encode_jpeg(image, 92, colorsubsampling="420"))


@jit_kernel
def _decode_second_differences(
    low_bytes: NDArray[np.uint8], high_bytes: NDArray[np.uint8]
) -> FloatArray:
    """Reconstruct the radius map from the byte planes of its second differences."""
    radius_map, quantized = (
        np.empty((MAP_ROWS, MAP_COLUMNS), np.float32),
        np.zeros(MAP_COLUMNS, np.int16),
    )
    for i in range(MAP_ROWS):
        low_row, high_row, slope = low_bytes[i * MAP_COLUMNS :], high_bytes[i * MAP_COLUMNS :], 0
        for j in range(MAP_COLUMNS):
            slope += high_row[j] * 256 + low_row[j] - 128
            quantized[j] += slope  # wraps around, as in the encoder
        for j in range(MAP_COLUMNS):
            radius_map[i, j] = quantized[j] * np.float32(1 / _STEPS_PER_MM)
    return radius_map
