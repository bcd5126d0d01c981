"""The daemon's lifecycle: start, report readiness, process frames and requests, stop."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog

from rangegate.common.errors import SetupError
from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.capture.camera_health import CameraHealthMonitor
from rangegate.daemon.capture.frame_grabber import FrameGrabber
from rangegate.daemon.capture.guidance import GuidanceGenerator
from rangegate.daemon.capture.metering import MeteringTarget
from rangegate.daemon.capture.quality_monitor import CaptureQualityMonitor
from rangegate.daemon.config import Config, ScannerSettings, get_restart_required_keys
from rangegate.daemon.control.enrollment import LiveEnrollment
from rangegate.daemon.control.handler import RequestHandler
from rangegate.daemon.control.panel_monitor import PanelMonitor
from rangegate.daemon.control.sockets import DaemonSockets
from rangegate.daemon.events.messages import Decision, Guidance, Source, State, Status
from rangegate.daemon.events.problems import HealthProblem, ProblemCode, join_messages
from rangegate.daemon.events.reasons import DoorHint, Reason
from rangegate.daemon.loading import create_recognition_service, is_low_resolution_sensor
from rangegate.daemon.maintenance import MaintenanceTask
from rangegate.daemon.pipeline.decision_pipeline import Pipeline
from rangegate.daemon.system.sd_notify import Watchdog, notify_reloading, notify_systemd
from rangegate.daemon.tracking.attempt import DetectionResult
from rangegate.drivers.protocol import Driver, Frame
from rangegate.drivers.registry import create_driver
from rangegate.gallery.errors import StoreError
from rangegate.gallery.sqlite.store import Store

if TYPE_CHECKING:
    from rangegate.gallery.replication.worker import ReplicationWorker

HEARTBEAT_INTERVAL_S = 1.0
POLL_INTERVAL_S = 0.05  # how soon an idle daemon notices a signal

log = structlog.get_logger()


def create_configured_driver(scanner: ScannerSettings) -> Driver:
    try:
        return create_driver(scanner.driver, scanner.options, scanner.rotate)
    except ValueError as error:
        raise SetupError(f"scanner.driver {scanner.driver!r}: {error}") from error


class Service:
    """The main loop. The constructor is slow: it compiles the kernels and loads the gallery.

    Everything but the driver runs on the thread that calls `run`. A signal handler sets
    `is_stop_requested` or `is_reload_requested`.
    """

    def __init__(
        self,
        store: Store,
        config: Config,
        driver: Driver,
        sockets: DaemonSockets,
        replication_worker: ReplicationWorker | None = None,
    ) -> None:
        self.is_stop_requested = self.is_reload_requested = False
        self._store = store
        self._sockets = sockets
        self._replication_worker = replication_worker
        self._source: Source = "live" if driver.live else "replay"
        self._recognition = recognition = create_recognition_service(
            store, config, defers_rebuild=driver.live
        )
        if replication_worker:
            replication_worker.wait_for_first_attempt()
        recognition.index.preload_templates()
        if is_low_resolution_sensor(config, store.people):
            recognition.warn_if_embedding_model_missing()
        self._pipeline = Pipeline(store, recognition, self._source, self._publish_decision)
        self._panel_monitor = PanelMonitor(sockets.publish_guidance)
        self._handler = RequestHandler(
            store,
            recognition,
            self._pipeline.pending_claim,
            self._pipeline.walk_test,
            self._panel_monitor,
            self._build_status,
        )
        self._maintenance = MaintenanceTask(store, recognition, self._pipeline.frame_history)
        self._guidance = GuidanceGenerator(
            lambda face, hint: sockets.publish_guidance(Guidance(face=face, hint=hint))
        )
        self._quality_monitor = CaptureQualityMonitor(recognition.recognizer.model)
        self._camera_monitor = CameraHealthMonitor()
        self._metering_target = MeteringTarget()
        self._grabber = FrameGrabber(
            driver, lambda: create_configured_driver(self._scanner_settings)
        )
        counters = store.database.read_counters()
        self._epoch = counters.epoch
        self._seq = counters.seq
        self._has_matcher_failed = self._is_mid_burst = False
        self._reload_error: str | None = None
        self._last_health: tuple[str | None, bool] | None = None
        self._last_enrollment: LiveEnrollment | None = None
        self._next_heartbeat_at = 0.0
        self._dropped_decision_count = 0
        self._enrollment_status: tuple[str, DoorHint] | None = None

    def run(self, read_config: Callable[[], Config], *, wait_for_subscriber: bool = False) -> None:
        """Serve until a stop request or the driver's last frame. A reload calls `read_config`."""
        log.info("ready", source=self._source, people=len(self._recognition.index.gallery))
        notify_systemd("READY=1")
        watchdog = Watchdog()
        with closing(self._grabber) as grabber:
            while not (self.is_stop_requested or grabber.is_finished):
                if self.is_reload_requested:
                    self._reload_config(read_config)
                if wait_for_subscriber:
                    wait_for_subscriber = not self._sockets.drain_subscriptions(2 * POLL_INTERVAL_S)
                else:
                    self._publish_status_if_due()
                    self._poll_scanner()
                for context in self._sockets.iter_requests():
                    self._handler.handle_request(context)
                self._update_guidance()
                self._maintenance.run()
                if grabber.is_recoverable:
                    watchdog.send_keepalive()
            self._run_pipeline_step(self._pipeline.end_stream)
            notify_systemd("STOPPING=1")
        self._sockets.publish(self._build_status("stopped"))
        log.info("stopped", seq=self._seq, skipped_frames=self._grabber.skipped_frame_count)

    @property
    def failure_count(self) -> int:
        """The number of frames that could not be matched, or whose commit failed."""
        return self._recognition.failure_count + self._dropped_decision_count

    def get_enrollment_status(self) -> tuple[str, DoorHint] | None:
        """Return the name being enrolled and the requested pose, if any. Thread-safe."""
        return self._enrollment_status

    @property
    def _scanner_settings(self) -> ScannerSettings:
        assert self._recognition.config.scanner
        return self._recognition.config.scanner

    def _poll_scanner(self) -> None:
        """Wait up to POLL_INTERVAL_S for a frame, and pass it to the pipeline or the enrollment."""
        enrollment = self._update_enrollment()
        is_free_running = self._scanner_settings.trigger == "continuous" or self._is_mid_burst
        is_deciding = not enrollment and (is_free_running or self._handler.is_scan_requested)
        self._grabber.set_idle(is_deciding and self._pipeline.is_idle)
        # A camera with a fault is read even without a request, so that the fault can clear.
        has_fault = self._camera_monitor.fault is not None
        if is_deciding or has_fault or (enrollment and enrollment.is_awaiting_frame):
            self._grabber.request_frame()
        if not is_deciding:
            self._run_pipeline_step(self._pipeline.end_stream)
        self._sockets.wait_for_input(self._grabber.ready_fd, POLL_INTERVAL_S)
        frame = self._grabber.poll_frame(self._scanner_settings.timeout_s)
        if self._is_mid_burst and (enrollment or self._grabber.is_restarting_driver):
            self._is_mid_burst = False
            self._run_pipeline_step(self._pipeline.end_burst)
        if frame is None:
            return
        frame = self._check_camera_health(frame)
        if is_deciding and (is_free_running or self._handler.is_frame_requested(frame)):
            self._process_frame(frame)
            return
        self._pipeline.skip_frame(frame)
        if enrollment:
            enrollment.process_frame(frame)
            detection = self._recognition.detect_faces(frame)
            zone = self._recognition.config.zone
            self._guidance.update_from_enrollment_frame(frame, detection, zone)
            self._update_metering(frame, detection)

    def _update_metering(self, frame: Frame, detection: DetectionResult) -> None:
        position = (
            detection.faces[0].anchors_in_camera_frame["nose_tip"] if detection.faces else None
        )
        self._metering_target.update_position(position, frame.captured)
        self._grabber.set_metering_target(self._metering_target.position)

    def _update_enrollment(self) -> LiveEnrollment | None:
        """Return the active enrollment. When one starts or ends, tell the guidance and pipeline."""
        enrollment, previous = self._handler.active_enrollment, self._last_enrollment
        if enrollment is not previous:
            self._last_enrollment = enrollment
            self._guidance.reset_subject()
            if previous:
                self._pipeline.end_enrollment()
                notice = DoorHint.ENROLLED if previous.has_succeeded else DoorHint.CANCELLED
                self._guidance.show_notice(notice)
        return enrollment

    def _check_camera_health(self, frame: Frame) -> Frame:
        """Return the usable part of `frame`, and reopen a live camera that has a fault."""
        if self._source == "replay":
            return frame
        frame = self._camera_monitor.check_frame(frame)
        if (fault := self._camera_monitor.fault) and self._camera_monitor.consume_reopen_request():
            log.warning("reopening the camera", cause=fault.value.message)
            self._grabber.replace_driver()
        return frame

    def _process_frame(self, frame: Frame) -> None:
        """Run `frame` through the pipeline, then update guidance and capture statistics."""
        events = self._run_pipeline_step(partial(self._pipeline.process_frame, frame))
        if self._pipeline.last_detection:
            detection, track = self._pipeline.last_detection
            self._pipeline.last_detection = None
            if detection.faces:
                self._maintenance.postpone_rebuild()
            config = self._recognition.config
            self._guidance.update_from_frame(frame, detection, track, config)
            self._quality_monitor.update_from_frame(frame, detection, config.zone)
            self._update_metering(frame, detection)
        self._is_mid_burst = frame.part == "more"
        if frame.part in ("alone", "last") or any(event.decision == "accept" for event in events):
            self._handler.clear_scan_request()

    def _update_guidance(self) -> None:
        enrollment = self._update_enrollment()
        self._enrollment_status = (enrollment.person_name, enrollment.pose) if enrollment else None
        has_claim = self._pipeline.pending_claim.is_pending
        needs_card = self._recognition.config.require_card and not has_claim
        card_hint = DoorHint.PRESENT_CARD if needs_card else None
        door_hint = None
        if self._pipeline.throttle.is_paused or self._grabber.is_stalled:
            door_hint = DoorHint.WAIT
        elif self._scanner_settings.trigger == "request" and not self._handler.is_scan_requested:
            door_hint = card_hint or DoorHint.PRESS_BUTTON
        self._guidance.publish_guidance(
            door_hint=door_hint, idle_hint=card_hint, pose=enrollment.pose if enrollment else None
        )

    def _run_pipeline_step(self, step: Callable[[], list[Decision]]) -> list[Decision]:
        """Return the decisions of `step`. A StoreError drops them and degrades the status."""
        try:
            return step()
        except StoreError as error:
            self._maintenance.record_store_failure(error)
            self._dropped_decision_count += 1
            return []

    def _publish_decision(self, event: Decision) -> None:
        self._sockets.publish(event)
        self._seq = event.seq
        self._has_matcher_failed = event.reason == Reason.ERROR
        self._maintenance.store_issue = None
        log.info(
            "decision",
            seq=event.seq,
            decision=event.decision,
            person_id=event.person_id,
            reason=event.reason,
            elapsed_ms=event.elapsed_ms,
        )

    def _reload_config(self, read_config: Callable[[], Config]) -> None:
        self.is_reload_requested = False
        notify_reloading()
        old_config = self._recognition.config
        old_operating_point = self._recognition.operating_point
        try:
            config = read_config()
            if changed_keys := get_restart_required_keys(self._recognition.config, config):
                raise SetupError(f"a change to {', '.join(changed_keys)} needs a restart")
            with self._store.database.transaction():
                self._store.audit.record_change("reload", None, settings=config.to_audit_dict())
                self._recognition.apply_config(config)
        except (SetupError, StoreError) as error:
            log.error("the configuration was not reloaded; the old one holds", cause=str(error))
            self._recognition.config = old_config
            self._recognition.operating_point = old_operating_point
            self._reload_error = f"config: not reloaded: {error}"
        else:
            self._reload_error = None
            log.info("configuration reloaded")
        notify_systemd("READY=1")

    def _publish_status_if_due(self) -> None:
        """Publish the status on a change, for a new subscriber, or when a heartbeat is due."""
        problems = self._collect_health_problems()
        problem_text = join_messages(problems)
        if self._replication_worker:
            codes = [problem.code.value for problem in problems]
            self._replication_worker.door_health = problem_text, codes
        has_new_subscriber = self._sockets.drain_subscriptions()
        health = problem_text, self._grabber.is_streaming
        has_changed = health != self._last_health
        if has_new_subscriber or has_changed or time.monotonic() >= self._next_heartbeat_at:
            self._last_health = health
            self._next_heartbeat_at = time.monotonic() + HEARTBEAT_INTERVAL_S
            self._sockets.publish(self._build_status())

    def _collect_health_problems(self) -> list[HealthProblem]:
        """Return every current problem, so that a persistent one cannot mask another."""
        problems = []

        def add_problem(code: ProblemCode, message: str) -> None:
            problems.append(HealthProblem(code, message))

        if self._grabber.health_issue:
            add_problem(ProblemCode.SCANNER_FAILED, self._grabber.health_issue)
        elif self._camera_monitor.fault:
            problems.append(self._camera_monitor.fault.value)
        if self._maintenance.store_issue:
            add_problem(ProblemCode.STORE_FAILED, self._maintenance.store_issue)
        if self._has_matcher_failed:
            add_problem(ProblemCode.MATCHER_FAILED, "matcher: see the log")
        if replication_problem := self._get_replication_problem():
            problems.append(replication_problem)
        if self._handler.active_enrollment:
            add_problem(ProblemCode.ENROLLING, "enrolling: the scanner is in use")
        if self._pipeline.throttle.is_paused:
            add_problem(ProblemCode.THROTTLED, "throttled: too many failures")
        if self._pipeline.attack_monitor.is_alarm_active:
            add_problem(
                ProblemCode.SUSPECTED_ATTACK,
                "suspected attack: a person's image was presented repeatedly on another shape",
            )
        if self._pipeline.walk_test.is_active:
            add_problem(ProblemCode.WALK_TEST, "walk test: only the test subject is accepted")
        if panel_problem := self._panel_monitor.health_issue:
            problems.append(panel_problem)
        if self._reload_error:
            add_problem(ProblemCode.CONFIG_NOT_RELOADED, self._reload_error)
        if clock_problem := self._maintenance.get_clock_issue():
            problems.append(clock_problem)
        return problems + self._maintenance.get_gallery_issues()

    def _get_replication_problem(self) -> HealthProblem | None:
        if not self._replication_worker:
            return None
        sync_error = self._replication_worker.error_message
        with suppress(StoreError):
            if self._store.replica.is_stale(self._recognition.config.max_staleness_s):
                detail = sync_error or "under way"
                message = f"server: rejecting everybody until a sync finishes ({detail})"
                return HealthProblem(ProblemCode.REPLICA_STALE, message)
        if not sync_error:
            return None
        message = f"server: deciding from the local copy ({sync_error})"
        return HealthProblem(ProblemCode.SYNC_FAILED, message)

    def _build_status(self, state: State | None = None) -> Status:
        problems = [] if state else self._collect_health_problems()
        return Status(
            epoch=self._epoch,
            seq=self._seq,
            checkpoint=self._recognition.config.checkpoint,
            source=self._source,
            time=get_current_timestamp(),
            state=state or ("degraded" if problems else "ready"),
            problem=join_messages(problems),
            problem_codes=[problem.code.value for problem in problems],
            people=len(self._recognition.index.gallery),
            control=self._sockets.control_endpoint,
            guidance=self._sockets.guidance_endpoint,
            faces=self._quality_monitor.statistics,
            turn=self._quality_monitor.rotation_deg,
            removals=self._recognition.index.removal_count,
            streaming=self._grabber.is_streaming,
        )
