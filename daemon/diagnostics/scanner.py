"""Checks the scanner, through the running daemon or by capturing a frame."""

import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rangegate.common.errors import SetupError
from rangegate.daemon.client import Control
from rangegate.daemon.config import ScannerSettings
from rangegate.daemon.diagnostics.checks import CheckResult
from rangegate.daemon.events.capture_quality import FacesSeen, assess_capture_quality
from rangegate.daemon.events.endpoints import IPC_PREFIX, get_control_endpoint, is_listening
from rangegate.gallery.errors import RefusedError
from rangegate.matcher.results import Diagnosis, diagnose_rotation

if TYPE_CHECKING:
    from rangegate.drivers.protocol import Driver, Frame

DIAGNOSIS_TIMEOUT_S = 90.0  # the matcher may have to be compiled first
STARTUP_TIMEOUT_S = 60.0  # for the child's interpreter and imports; not part of `wait_s`


def check_scanner(
    scanner: ScannerSettings | None, state_directory: Path, socket_directory: Path, wait_s: float
) -> list[CheckResult]:
    """Query the running daemon, or without one capture a test frame within `wait_s`."""
    control_path = Path(get_control_endpoint(socket_directory).removeprefix(IPC_PREFIX))
    # The lock of a daemon in a container is not visible here, so test its socket too.
    if _is_state_locked(state_directory) or is_listening(control_path):
        return _query_daemon(state_directory, socket_directory)
    if scanner is None:
        return [CheckResult("scanner", "warning", "none is configured", "set scanner.driver")]
    return _run_test_capture(scanner, wait_s)


def _is_state_locked(state_directory: Path) -> bool:
    """Read /proc/locks, because acquiring the lock could make a starting daemon fail."""
    if not os.path.exists(state_directory):
        return False
    locks = Path("/proc/locks").read_text().splitlines()
    return any("FLOCK" in lock and f":{state_directory.stat().st_ino} " in lock for lock in locks)


def _query_daemon(state_directory: Path, socket_directory: Path) -> list[CheckResult]:
    try:
        status = Control(get_control_endpoint(socket_directory), timeout_s=1).status()
    except (RefusedError, SetupError) as error:
        message = f"a daemon holds {state_directory}, but: {error}"
        return [
            CheckResult("scanner", "problem", message, "wait if it is starting; else restart it")
        ]
    health = CheckResult("scanner", "ok", "the running daemon reports no fault")
    if status.state != "ready":
        message = f"the running daemon is {status.state}: {status.problem}"
        health = CheckResult(
            "scanner", "problem", message, "fix the cause; the daemon retries by itself"
        )
    if status.turn:
        return [_build_aim_warning(diagnose_rotation(status.turn)), health]
    return [*_check_aim(status.faces), health]


def _build_aim_warning(diagnosis: Diagnosis) -> CheckResult:
    return CheckResult("aim", "warning", diagnosis.cause, diagnosis.remedy)


def _check_aim(statistics: FacesSeen | None) -> list[CheckResult]:
    if statistics is None:
        message = "no face has been seen yet; stand before the scanner, and ask again"
        return [CheckResult("aim", "ok", message)]
    return [
        CheckResult("aim", "warning" if remedy else "ok", f"{metric}: {measurement}", remedy)
        for metric, measurement, remedy in assess_capture_quality(statistics)
    ]


def _run_test_capture(scanner: ScannerSettings, wait_s: float) -> list[CheckResult]:
    """Capture one frame in a child process, which can be killed if the driver hangs."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=_capture_frame, args=(scanner, sender, dict(os.environ)), daemon=True
    )
    child.start()
    sender.close()
    try:
        if not receiver.poll(STARTUP_TIMEOUT_S):
            cause = f"the capture process did not start within {STARTUP_TIMEOUT_S:g} s"
            return [CheckResult("scanner", "problem", cause, "check the system load, and retry")]
        receiver.recv_bytes()  # the empty message that ends the start-up
        if receiver.poll(wait_s):
            payloads = [receiver.recv_bytes()]
            with suppress(EOFError):  # the child exits if it has no diagnosis
                if receiver.poll(DIAGNOSIS_TIMEOUT_S):
                    payloads.append(receiver.recv_bytes())
            return [msgspec.json.decode(data, type=CheckResult) for data in reversed(payloads)]
        remedy = "check its power and cable; if it waits for a face, stand before it and retry"
        return [CheckResult("scanner", "problem", f"no frame within {wait_s:g} s", remedy)]
    except EOFError:
        return [
            CheckResult(
                "scanner", "problem", "the driver crashed", "reinstall or update the driver"
            )
        ]
    finally:
        child.kill()
        receiver.close()


def _capture_frame(
    scanner: ScannerSettings, sender: Connection, environment: dict[str, str]
) -> None:
    os.dup2(2, 1)  # send the driver's output to stderr, away from the results
    os.environ.clear()  # the fork server's environment may be older than the parent's
    os.environ.update(environment)

    from rangegate.drivers.protocol import NobodyThere, UnreadableScanError
    from rangegate.drivers.registry import create_driver
    from rangegate.matcher.detection.diagnostics import diagnose_scan
    from rangegate.matcher.detection.face_locator import locate_nearest_face
    from rangegate.matcher.model import DEFAULT_MODEL

    sender.send_bytes(b"")
    scan = None
    remedy = "correct scanner.driver and scanner.options, or install the driver"
    try:
        driver = create_driver(scanner.driver, scanner.options, scanner.rotate)
        remedy = "check the scanner's power and cable, and that this user may open the device"
        try:
            frame = driver.capture()
            if driver.live and frame and frame.part == "stream":
                _check_stream(driver, frame)
        finally:
            driver.close()
        if frame is None:
            raise UnreadableScanError("it has no frames")
        if isinstance(frame.scan, UnreadableScanError):
            raise frame.scan
        message = f"{scanner.driver} captured {int(frame.scan.valid.sum()):,} points"
        result = CheckResult("scanner", "ok", message)
        scan = frame.scan
    except NobodyThere:
        result = CheckResult("scanner", "ok", f"{scanner.driver} answers, and sees nobody")
    except Exception as error:  # a third-party driver may raise anything
        result = CheckResult("scanner", "problem", f"{scanner.driver}: {error}", remedy)
    sender.send_bytes(msgspec.json.encode(result))
    if scan:
        face = locate_nearest_face(scan, DEFAULT_MODEL)
        if diagnosis := diagnose_scan(scan, face, DEFAULT_MODEL):
            sender.send_bytes(msgspec.json.encode(_build_aim_warning(diagnosis)))


def _check_stream(driver: Driver, first_frame: Frame) -> None:
    """Raise ScannerError if `first_frame` and a later one of `driver` show a camera fault."""
    from rangegate.daemon.capture import camera_health
    from rangegate.drivers.protocol import ScannerError
    from rangegate.matcher.scan import Scan

    deadline = time.monotonic() + camera_health.SAMPLE_INTERVAL_S
    frame = driver.capture()
    while frame and time.monotonic() < deadline:
        frame = driver.capture()
    if frame and isinstance(frame.scan, Scan) and isinstance(first_frame.scan, Scan):
        samples = map(camera_health.ScanSample.from_scan, (frame.scan, first_frame.scan))
        if fault := camera_health.find_camera_fault(*samples):
            raise ScannerError(fault.value.message)
