"""Pairs depth that was measured with the emitter on with infrared that was taken with it off."""

from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import PixelArray

MAX_PAIR_INTERVAL_MS = 70
_ROW_STRIDE = 8
# Without metadata: a frame is unlit if the previous one had this many times its local contrast.
_MIN_DOT_CONTRAST_RATIO = 1.3
# Of 255. Without a lamp, an unlit frame is darker than this, and the dots are the only light.
_MIN_UNLIT_LEVEL = 24


class InfraredFrame(NamedTuple):
    pixels: PixelArray
    timestamp_ms: float
    is_emitter_on: bool | None  # None if the kernel passes no metadata


class InfraredSelector:
    def __init__(self) -> None:
        self._previous_contrast = 0.0
        self._unlit_frame: InfraredFrame | None = None

    def select_image(self, frame: InfraredFrame) -> PixelArray | None:
        """Return the image for the depth of `frame`, or None if that depth is to be discarded.

        Only every second frame is discarded, so an emitter that stays off does not stop the stream.
        """
        rows = frame.pixels[::_ROW_STRIDE].astype(np.int16)
        contrast = float(np.abs(np.diff(rows)).mean())
        is_emitter_on = frame.is_emitter_on
        if is_emitter_on is None:
            is_emitter_on = self._previous_contrast <= _MIN_DOT_CONTRAST_RATIO * contrast
        self._previous_contrast = contrast
        unlit_frame, self._unlit_frame = self._unlit_frame, None
        if not (is_emitter_on or unlit_frame):
            self._unlit_frame = frame._replace(pixels=frame.pixels.copy())
            return None
        if is_emitter_on and unlit_frame and _is_usable(unlit_frame, frame.timestamp_ms):
            return unlit_frame.pixels
        return frame.pixels


def _is_usable(unlit_frame: InfraredFrame, depth_timestamp_ms: float) -> bool:
    """Return whether `unlit_frame` is recent, and bright enough where a lamp would light a face."""
    highlight_level = np.quantile(unlit_frame.pixels[::_ROW_STRIDE, ::_ROW_STRIDE], 0.98)
    is_recent = abs(depth_timestamp_ms - unlit_frame.timestamp_ms) <= MAX_PAIR_INTERVAL_MS
    return is_recent and bool(highlight_level >= _MIN_UNLIT_LEVEL)
