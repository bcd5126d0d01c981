import select
import threading
import time

import pytest

from rangegate.daemon.capture.frame_grabber import MAX_HUNG_THREADS, FrameGrabber
from rangegate.drivers.protocol import Frame, NobodyThere
from rangegate.drivers.registry import RotatedDriver
from tests.support.waiting import wait_until

TIMEOUT_S = 20


class ScriptedDriver:
    """Each capture, by this driver or its replacement, runs the next step of a shared script."""

    live = True

    def __init__(self, script, created_drivers):
        self._script = script
        self.is_closed = False
        created_drivers.append(self)

    def capture(self):
        return next(self._script)()

    def close(self):
        self.is_closed = True


class StreamingDriver:
    """Labels each frame with its index, at 50 frames a second."""

    def __init__(self, is_live):
        self.live = is_live
        self._frame_index = 0

    def capture(self):
        self.skip()
        return Frame(str(self._frame_index), None, part="stream")

    def skip(self):
        time.sleep(0.02)
        self._frame_index += 1

    def close(self):
        pass


def run_script(*steps, until):
    """Poll until `until(grabber, frame)`, and return the grabber, drivers and health issues."""
    script = iter(steps)
    drivers = []
    issues = set()
    grabber = FrameGrabber(ScriptedDriver(script, drivers), lambda: ScriptedDriver(script, drivers))
    deadline = time.monotonic() + TIMEOUT_S
    while not until(grabber, grabber.poll_frame(timeout_s=0.1)):
        assert time.monotonic() < deadline
        issues.add(grabber.health_issue)
        grabber.request_frame()
        wait_for_result(grabber, timeout_s=0.01)
    return grabber, drivers, issues - {None}


def wait_for_result(grabber, timeout_s=TIMEOUT_S):
    select.select([grabber.ready_fd], [], [], timeout_s)


def make_frame():
    return Frame("f", None)


def make_failing_step(error):
    def raise_error():
        raise error

    return raise_error


def test_hung_driver_is_replaced_and_its_late_frame_dropped():
    release = threading.Event()

    def capture_after_release():
        release.wait()
        return make_frame()

    grabber, drivers, issues = run_script(
        capture_after_release, make_frame, until=lambda _, frame: frame
    )
    assert issues == {"scanner: the driver has hung for 0.1 s"}
    assert (len(drivers), grabber.health_issue) == (2, None)
    release.set()
    wait_until(lambda: drivers[0].is_closed)
    assert grabber.poll_frame(1) is None


def test_driver_is_replaced_after_crashes_but_not_after_no_subject_timeouts():
    steps = [make_failing_step(NobodyThere())] * 5 + [make_failing_step(KeyError("bug"))] * 3
    _, drivers, issues = run_script(*steps, make_frame, until=lambda _, frame: frame)
    assert issues == {"scanner: 'bug'"}
    assert [driver.is_closed for driver in drivers] == [True, False]


def test_hung_thread_count_is_bounded():
    release = threading.Event()
    steps = [release.wait] * 9
    _, drivers, _ = run_script(*steps, until=lambda grabber, _: not grabber.is_recoverable)
    assert len(drivers) == MAX_HUNG_THREADS
    release.set()


@pytest.mark.parametrize(
    ("is_live", "expected_labels"), [(True, ["9", "end"]), (False, [*"0123456789", "end"])]
)
def test_only_live_stream_drops_old_frames(is_live, expected_labels):
    frames = [Frame(str(index), None, part="stream") for index in range(10)]
    steps = [lambda frame=frame: frame for frame in frames]
    has_reached_end = threading.Event()

    def capture_last_frame():
        has_reached_end.set()
        return Frame("end", None)

    driver = ScriptedDriver(iter([*steps, capture_last_frame]), [])
    driver.live = is_live
    grabber = FrameGrabber(driver, None)
    grabber.request_frame()
    # The matcher is busy meanwhile. Only a live driver captures without further requests.
    assert has_reached_end.wait(TIMEOUT_S if is_live else 0.1) == is_live
    labels = []
    while "end" not in labels:
        grabber.request_frame()
        if frame := grabber.poll_frame(9):
            labels.append(frame.label)
    grabber.close()
    assert labels == expected_labels


@pytest.mark.parametrize(
    ("is_live", "is_idle", "expected_skipping"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_driver_skips_frames_only_in_idle_live_stream(is_live, is_idle, expected_skipping):
    grabber = FrameGrabber(RotatedDriver(StreamingDriver(is_live), 90), None)
    grabber.set_idle(is_idle)
    frame_indices = []
    while len(frame_indices) < 5:
        grabber.request_frame()
        wait_for_result(grabber)
        if frame := grabber.poll_frame(9):
            frame_indices.append(int(frame.label))
    grabber.close()
    captured_count = len(frame_indices) + grabber.skipped_frame_count
    assert (frame_indices[-1] > captured_count) == expected_skipping
