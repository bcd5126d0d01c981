"""Parses numbers and keyword lines in text scan files, several times faster than numpy."""

import math

import numpy as np
from numpy.typing import NDArray

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.jit import jit_kernel

MAX_VALUES = 24_000_000  # the largest grid, with position, normal and color

_LF, _CR, _SPACE, _HASH = b"\n\r #"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"+-.09e"
_LOWERCASE_BIT = 0x20
_POWERS_OF_TEN = 10.0 ** np.arange(-64, 65)


def parse_decimals(text: bytes, count: int) -> FloatArray:
    """Parse exactly `count` whitespace-separated numbers from `text`, or raise ValueError."""
    values = _parse_at_most(text, count)
    if len(values) < count:
        raise ValueError(f"truncated: {len(values):,} values of {count:,}")
    return values


def parse_all_decimals(text: bytes) -> FloatArray:
    """Parse all whitespace-separated numbers in `text`."""
    return _parse_at_most(text, count_values(text)[0])


def count_values(text: bytes) -> tuple[int, int]:
    """Return the token count of `text`, and of its longest line. Enforce `MAX_VALUES`."""
    total, max_per_line = _count_tokens(np.frombuffer(text, np.uint8))
    if total > MAX_VALUES:
        raise ValueError(f"{total:,} values; a scan may have up to {MAX_VALUES:,}")
    return total, max_per_line


def _parse_at_most(text: bytes, count: int) -> FloatArray:
    values = np.empty(count, np.float32)
    # The trailing space ends the last number, so the kernel needs no bounds checks.
    parsed_count, stop_offset = _parse_tokens(np.frombuffer(text + b" ", np.uint8), values)
    if stop_offset < len(text) and parsed_count == count:
        raise ValueError(f"more than the {count:,} values that the header declares")
    if stop_offset < len(text):
        token = text[stop_offset : stop_offset + 24].split()[0].decode(errors="replace")
        raise ValueError(f"value {parsed_count + 1:,} is not a number: {token!r}")
    return values[:parsed_count]


@jit_kernel
def _count_tokens(text: NDArray[np.uint8]) -> tuple[int, int]:
    total = max_per_line = total_before_line = 0
    in_token = False
    for byte in text:
        total += byte > _SPACE and not in_token
        in_token = byte > _SPACE
        if byte == _LF:
            max_per_line, total_before_line = max(max_per_line, total - total_before_line), total
    return total, max(max_per_line, total - total_before_line)


@jit_kernel
def _parse_tokens(text: NDArray[np.uint8], values: FloatArray) -> tuple[int, int]:
    """Fill `values` from `text`. Return their count and the offset of the first unparsed token."""
    parsed_count = offset = 0
    while offset < len(text):
        if text[offset] <= _SPACE:
            offset += 1
            continue
        mantissa, fraction_digits, end = _parse_digits(text, offset, allow_point=True)
        exponent = 0.0
        if text[end] | _LOWERCASE_BIT == _E:
            exponent, _, end = _parse_digits(text, end + 1, allow_point=False)
        power = exponent - fraction_digits
        if text[end] > _SPACE or parsed_count == len(values) or math.isnan(mantissa + power):
            return parsed_count, offset
        values[parsed_count] = mantissa * _POWERS_OF_TEN[int(min(max(power, -64), 64)) + 64]
        parsed_count += 1
        offset = end
    return parsed_count, offset


@jit_kernel
def _parse_digits(
    text: NDArray[np.uint8], offset: int, allow_point: bool
) -> tuple[float, int, int]:
    """Parse the signed digits at `offset`, with one decimal point if `allow_point` is set.

    Return their value ignoring the point (NaN if there are none), the number of digits after the
    point, and the end offset.
    """
    sign = -1.0 if text[offset] == _MINUS else 1.0
    if text[offset] == _MINUS or text[offset] == _PLUS:
        offset += 1
    magnitude, digit_count, point_index = 0.0, 0, -1
    while _ZERO <= text[offset] <= _NINE or (
        allow_point and text[offset] == _POINT and point_index < 0
    ):
        if text[offset] == _POINT:
            point_index = digit_count
        else:
            magnitude = 10 * magnitude + (text[offset] - _ZERO)
            digit_count += 1
        offset += 1
    value = sign * magnitude if digit_count else math.nan
    fraction_digits = digit_count - point_index if point_index >= 0 else 0
    return value, fraction_digits, offset


def extract_keyword_lines(keyword: bytes, text: bytes) -> bytes:
    """Return the rest of each line that starts with `keyword`, without comments, ending in LF."""
    output = np.empty(len(text) + 1, np.uint8)
    size = _copy_keyword_lines(
        np.frombuffer(text, np.uint8), np.frombuffer(keyword, np.uint8), output
    )
    return output[:size].tobytes()


@jit_kernel
def _copy_keyword_lines(
    text: NDArray[np.uint8], keyword: NDArray[np.uint8], output: NDArray[np.uint8]
) -> int:
    offset = size = 0
    while offset < len(text):
        if text[offset] <= _SPACE:
            offset += 1
            continue
        matched_length = 0
        while (
            matched_length < len(keyword)
            and offset < len(text)
            and text[offset] == keyword[matched_length]
        ):
            offset, matched_length = offset + 1, matched_length + 1
        if matched_length == len(keyword) and offset < len(text) and text[offset] <= _SPACE:
            while (
                offset < len(text)
                and text[offset] != _LF
                and text[offset] != _CR
                and text[offset] != _HASH
            ):
                output[size] = text[offset]
                offset, size = offset + 1, size + 1
            output[size] = _LF
            size += 1
        while offset < len(text) and text[offset] != _LF and text[offset] != _CR:
            offset += 1
    return size
