"""Records the frames that were compared with the gallery, and replays them."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple, Self

import msgspec
import numpy as np
import structlog

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.config import RecordingSettings
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.tracking.attempt import AttemptResult, Claim, Outcome
from rangegate.daemon.tracking.tracks import OpenRecording
from rangegate.drivers.protocol import Frame
from rangegate.gallery.errors import StoreError
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.scan import Scan

MAX_FRAMES_PER_RECORDING = 150  # of one multi-frame attempt
MIN_FREE_DISK_BYTES = 500 << 20  # a full disk rejects everybody, so recording stops first

log = structlog.get_logger()


class RecordedColorFrame(msgspec.Struct, frozen=True):
    width: int
    pixels: bytes
    intrinsics: list[float]
    extrinsics: list[list[float]]

    @classmethod
    def from_color_frame(cls, frame: ColorFrame) -> Self:
        return cls(
            width=frame.pixels.shape[1],
            pixels=frame.pixels.tobytes(),
            intrinsics=frame.intrinsics.tolist(),
            extrinsics=frame.extrinsics.tolist(),
        )

    def to_color_frame(self) -> ColorFrame:
        pixels = np.frombuffer(self.pixels, np.uint8).reshape(-1, self.width, 3)
        return ColorFrame(pixels, np.array(self.intrinsics), np.array(self.extrinsics))


class RecordedAttempt(msgspec.Struct, frozen=True):
    """One frame, with the inputs needed to replay it and its original outcome."""

    scan: str
    time: str
    shape: tuple[int, int]
    valid: bytes
    points: bytes  # only those where `valid` is true
    color: bytes | None
    identity_switch_count: int | None = msgspec.field(name="changes")
    has_claim: bool = msgspec.field(name="claimed")
    claimed_id: int | None  # a row id, which `Recordings.get_person_ids` resolves
    card: int | None
    person: str | None
    reason: str
    # In a walk test: an enrolled person's row id, or an impostor's name.
    test_subject: int | str | None = msgspec.field(name="walker", default=None)
    person_id: str | None = None  # absent before store format 4
    infrared: bytes | None = None
    color_frame: RecordedColorFrame | None = None

    def to_frame(self) -> Frame:
        valid = np.frombuffer(self.valid, bool).reshape(self.shape)
        points = np.zeros((*self.shape, 3), np.float32)
        points[valid] = np.frombuffer(self.points, "<f4").reshape(-1, 3)
        color = np.frombuffer(self.color, np.uint8).reshape(points.shape) if self.color else None
        infrared = (
            np.frombuffer(self.infrared, "<u2").reshape(self.shape) if self.infrared else None
        )
        scan = Scan.from_points(points, valid, color, infrared)
        color_frame = self.color_frame.to_color_frame() if self.color_frame else None
        return Frame(self.scan, replace(scan, color_frame=color_frame))


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store

    def record_frame(
        self, recording: OpenRecording, frame: Frame, outcome: Outcome, settings: RecordingSettings
    ) -> None:
        """Append `frame` to `recording`, if a replay could reproduce its `outcome`."""
        was_compared = outcome.gallery_revision is not None
        is_single_scan = recording.identity_switch_count is None
        is_reproducible = was_compared or (is_single_scan and outcome.stage is not None)
        if not is_reproducible or not isinstance(frame.scan, Scan):
            return
        recording.frame_count += 1
        if recording.frame_count > MAX_FRAMES_PER_RECORDING:
            return
        row_ids = _get_involved_row_ids(outcome)
        try:
            if shutil.disk_usage(self._store.state_directory).free < MIN_FREE_DISK_BYTES:
                raise StoreError(
                    f"the disk is nearly full: under {MIN_FREE_DISK_BYTES >> 20} MiB free"
                )
            data = _encode_frame(recording, frame.label, frame.scan, outcome)
            recording.id = self._store.recordings.append_frame(
                recording.id, data, row_ids, outcome.reason
            )
            self._store.recordings.enforce_size_limit(settings.max_mb * 10**6)
        except StoreError as error:
            # Stop this recording: after a missing frame, later ones would replay differently.
            recording.frame_count = MAX_FRAMES_PER_RECORDING
            log.warning("frame not recorded", scan=frame.label, cause=str(error))


def save_walk_test_frame(store: Store, test_subject: int | str, result: AttemptResult) -> None:
    """Record the frame of `result`, with `test_subject` as ground truth. Raises StoreError."""
    frame, outcome = result.frame, result.outcome
    if isinstance(frame.scan, Scan):
        row_ids = _get_involved_row_ids(outcome)
        if isinstance(test_subject, int):
            row_ids.add(test_subject)
        recording = OpenRecording(identity_switch_count=None)
        data = _encode_frame(recording, frame.label, frame.scan, outcome, test_subject)
        store.recordings.append_frame(None, data, row_ids, Reason.WALK_TEST)


def _get_involved_row_ids(outcome: Outcome) -> set[int]:
    """Return the row ids of the subject and of the rank-1 candidate of `outcome`."""
    row_ids = {subject_id for subject_id, _ in outcome.candidates[:1]}
    if outcome.subject:
        row_ids.add(outcome.subject.row_id)
    return row_ids


class ReplayResult(NamedTuple):
    recorded: RecordedAttempt
    replayed: Outcome

    @property
    def is_unchanged(self) -> bool:
        accepted_subject = self.replayed.accepted_subject
        recorded = self.recorded
        if accepted_subject and recorded.person_id:
            return accepted_subject.id == recorded.person_id
        if accepted_subject:
            return recorded.person in accepted_subject.names
        return self.replayed.reason == recorded.reason


def find_claimed_person(store: Store, recording_id: int, frame: RecordedAttempt) -> Person | None:
    """Return the person whose identity was claimed in `frame`, if they are still enrolled."""
    person_id = store.recordings.get_person_ids(recording_id).get(frame.claimed_id or 0)
    return store.people.find_by_id(person_id) if person_id else None


def replay_recording(
    store: Store, recognition: RecognitionService, recording_id: int
) -> Iterator[ReplayResult]:
    """Decide again on each frame, with the current gallery and rules but the recorded time."""
    attempt = None
    for data in store.recordings.iter_frames(recording_id):
        recorded = msgspec.msgpack.decode(data, type=RecordedAttempt)
        if attempt is None and recorded.identity_switch_count is not None:
            attempt = MultiFrameAttempt(recognition.recognizer, recorded.identity_switch_count)
        claimed_person = find_claimed_person(store, recording_id, recorded)
        claim = Claim(claimed_person, recorded.card) if recorded.has_claim else None
        recorded_time = datetime.fromisoformat(recorded.time)
        replayed = recognition.decide_offline(recorded.to_frame(), claim, attempt, recorded_time)
        yield ReplayResult(recorded, replayed)


def _encode_frame(
    recording: OpenRecording,
    label: str,
    scan: Scan,
    outcome: Outcome,
    test_subject: int | str | None = None,
) -> bytes:
    claim, color_frame = outcome.claim, scan.color_frame
    return msgspec.msgpack.encode(
        RecordedAttempt(
            scan=label,
            time=get_current_timestamp(),
            shape=(scan.valid.shape[0], scan.valid.shape[1]),
            valid=scan.valid.tobytes(),
            points=scan.points[scan.valid].astype("<f4").tobytes(),
            color=None if scan.color is None else scan.color.tobytes(),
            infrared=None if scan.infrared is None else scan.infrared.astype("<u2").tobytes(),
            color_frame=RecordedColorFrame.from_color_frame(color_frame) if color_frame else None,
            identity_switch_count=recording.identity_switch_count,
            has_claim=claim is not None,
            claimed_id=claim.person.row_id if claim and claim.person else None,
            card=claim.card if claim else None,
            person=outcome.accepted_subject.name if outcome.accepted_subject else None,
            reason=outcome.reason,
            test_subject=test_subject,
            person_id=outcome.accepted_subject.id if outcome.accepted_subject else None,
        )
    )
