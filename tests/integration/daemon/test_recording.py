import msgspec
import numpy as np

from rangegate.daemon.config import RecordingSettings
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.recording import RecordedAttempt, Recorder
from rangegate.daemon.tracking.attempt import Outcome
from rangegate.daemon.tracking.tracks import OpenRecording
from rangegate.drivers.protocol import Frame
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.scan import Intrinsics, Scan


def test_color_frame_is_replayed_as_recorded(tmp_path):
    rng = np.random.default_rng(0)
    expected = ColorFrame(
        rng.integers(256, size=(6, 9, 3), dtype=np.uint8), rng.random(9), rng.random((3, 4))
    )
    scan = Scan.from_depth(np.full((4, 5), 800), Intrinsics(5, 5, 2, 2)).with_color_frame(expected)
    create_store(tmp_path)
    with Store(tmp_path) as store:
        recording, outcome = OpenRecording(None), Outcome(Reason.NO_FACE, stage="locate")
        Recorder(store).record_frame(recording, Frame("", scan), outcome, RecordingSettings())
        [data] = store.recordings.iter_frames(recording.id)
    replayed = msgspec.msgpack.decode(data, type=RecordedAttempt).to_frame().scan
    np.testing.assert_equal(vars(replayed.color_frame), vars(expected))
