"""A simulated streaming camera, in which synthetic subjects approach, leave and enroll."""

import random
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from zlib import crc32

import numpy as np

from rangegate.common.sleep import sleep
from rangegate.daemon.events.reasons import DoorHint
from rangegate.drivers.protocol import Frame
from rangegate.lab.simulator import SENSORS, Person, Shot, capture, draw_person, load_heads
from rangegate.matcher.scan import Scan

FRAME_INTERVAL_S = 0.1
ZONE_FAR_MM = 1200.0
APPROACH_FRAME_COUNT, STATIONARY_FRAME_COUNT, EMPTY_FRAME_COUNT = 24, 14, 28
ENROLLMENT_POSES = {
    DoorHint.LOOK_STRAIGHT: Shot(),
    DoorHint.TURN_LEFT: Shot(yaw=28, offset=(30, 0)),
    DoorHint.TURN_FURTHER_LEFT: Shot(yaw=55, offset=(55, 0)),
    DoorHint.TURN_RIGHT: Shot(yaw=-28, offset=(-30, 0)),
    DoorHint.TURN_FURTHER_RIGHT: Shot(yaw=-55, offset=(-55, 0)),
    DoorHint.SMILE: Shot(expression="smile"),
}
_POOR_QUALITY_SHOT = Shot(yaw=35, pitch=20, expression="smile", occluder="mask")

# Returns the name of the subject being enrolled and the requested pose, or None.
EnrollmentPoseProvider = Callable[[], tuple[str, DoorHint] | None]


class ScanSimulator:
    """Simulates scans of subjects whose identity is derived from their name."""

    def __init__(self) -> None:
        self._head_model, self._rng = load_heads(None), np.random.default_rng()
        self._people: dict[str, Person] = {}

    def simulate_scan(self, name: str, shot: Shot) -> Scan:
        seed = crc32(name.encode())
        if name not in self._people:
            self._people[name] = draw_person(self._head_model, np.random.default_rng(seed))
        session_rng = np.random.default_rng([seed, 1])
        return capture(
            self._people[name], shot, SENSORS["vivid"], session_rng, noise_rng=self._rng
        ).scan


class DemoCamera:
    """A `Driver` that cycles through `visitor_names`.

    The subject `often_rejected_name` always presents a poor-quality sample.
    """

    live = True

    def __init__(
        self, simulator: ScanSimulator, visitor_names: Sequence[str], often_rejected_name: str
    ) -> None:
        self.get_enrollment_pose: EnrollmentPoseProvider = lambda: None
        self._simulator, self._visitor_names, self._often_rejected_name = (
            simulator,
            list(visitor_names),
            often_rejected_name,
        )
        self._scenes, self._next_frame_time = self._generate_scenes(), 0.0
        shape = SENSORS["vivid"].height, SENSORS["vivid"].width
        self._empty_scan = Scan.from_depth(np.zeros(shape), SENSORS["vivid"].intrinsics)

    def capture(self) -> Frame:
        sleep(max(self._next_frame_time - time.monotonic(), 0))
        self._next_frame_time = time.monotonic() + FRAME_INTERVAL_S
        if enrollment_pose := self.get_enrollment_pose():
            name, pose = enrollment_pose
            self._scenes = self._generate_scenes(enrolled_name=name)
            return Frame(
                "", self._simulator.simulate_scan(name, ENROLLMENT_POSES[pose]), part="stream"
            )
        scene = next(self._scenes)
        return Frame(
            "", self._simulator.simulate_scan(*scene) if scene else self._empty_scan, part="stream"
        )

    def close(self) -> None:
        self._scenes.close()

    def _generate_scenes(
        self, enrolled_name: str | None = None
    ) -> Generator[tuple[str, Shot] | None]:
        """Yield the subject and the shot of each frame, or None for an empty frame.

        The newly enrolled subject `enrolled_name` leaves the scene and then approaches first.
        """
        if enrolled_name:
            yield from [None] * EMPTY_FRAME_COUNT
        for name in chain([enrolled_name] if enrolled_name else [], cycle(self._visitor_names)):
            shot = (
                _POOR_QUALITY_SHOT
                if name == self._often_rejected_name
                else Shot(yaw=random.uniform(-12, 12))
            )
            lateral_offset_mm = random.uniform(-190, 190)
            frame_indices = np.arange(APPROACH_FRAME_COUNT + STATIONARY_FRAME_COUNT)
            for progress in np.minimum(frame_indices / APPROACH_FRAME_COUNT, 1).tolist():
                offset = (lateral_offset_mm * (1 - progress), 0.0)
                yield name, replace(shot, distance=1750 - 800 * progress, offset=offset)
            yield from [None] * EMPTY_FRAME_COUNT
