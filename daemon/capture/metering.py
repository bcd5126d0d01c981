"""Selects the position on which a camera meters its exposure."""

import math

from rangegate.drivers.protocol import Position

# Each change is a slow control transfer, and restarts the camera's exposure loop.
MIN_DISPLACEMENT_MM = 50.0
MIN_UPDATE_INTERVAL_S = 0.5
RELEASE_DELAY_S = 2.0  # without a face


class MeteringTarget:
    """`position` follows the nearest face in a few steps, and is None with nobody in view."""

    def __init__(self) -> None:
        self.position: Position | None = None
        self._updated_at = self._face_seen_at = -math.inf

    def update_position(self, face_position: Position | None, now: float) -> None:
        if face_position is None:
            if now - self._face_seen_at >= RELEASE_DELAY_S:
                self.position = None
            return
        self._face_seen_at = now
        has_moved = not self.position or (
            math.dist(self.position, face_position) >= MIN_DISPLACEMENT_MM
        )
        if has_moved and now - self._updated_at >= MIN_UPDATE_INTERVAL_S:
            self.position, self._updated_at = face_position, now
