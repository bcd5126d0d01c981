"""Sends control requests to a running daemon."""

from contextlib import closing, suppress
from typing import Any

import msgspec
import zmq

from rangegate.common.errors import ErrorCode
from rangegate.daemon.client.connection import ClientSocket
from rangegate.daemon.control import messages
from rangegate.daemon.control.curve import ClientKey
from rangegate.daemon.control.messages import (
    EnrollmentPrompt,
    EnrollmentStep,
    RecordedFrame,
    RecordingSummary,
)
from rangegate.daemon.events.messages import Decision, Status
from rangegate.gallery.errors import RefusedError

VIEW_TIMEOUT_S = 30  # longer than the daemon's own capture timeout
_DEADLINE_FRACTION = 0.75  # of the timeout; the remainder is for the reply


class NoAnswerError(RefusedError):
    """The daemon is not running or not responding, or it refuses this user or key."""

    code = ErrorCode.NO_ANSWER


class Control:
    """Each method raises RefusedError with the daemon's reason, or NoAnswerError."""

    def __init__(self, endpoint: str, key: ClientKey | None = None, timeout_s: float = 2) -> None:
        self._endpoint = endpoint
        self._key = key
        self._timeout_s = timeout_s

    def status(self) -> Status:
        status: Status = self._send_request(messages.StatusRequest(), Status)
        return status

    def fetch_decisions(self, epoch: str, after: int) -> list[Decision]:
        """Return a page of audited decisions with `seq` above `after`. They are never grants."""
        page: list[Decision] = self._send_request(
            messages.CatchUpRequest(epoch, after), list[Decision]
        )
        return page

    def trigger_scan(self) -> None:
        self._send_request(messages.TriggerRequest())

    def present(self, *, card: int | None = None, person: str | None = None) -> None:
        """Submit a claim by `card` or `person`, against which the next face is verified (1:1).

        The decision arrives as an event.
        """
        self._send_request(messages.ClaimRequest(card, person))

    def send_panel_report(self, report: messages.PanelReport) -> None:
        self._send_request(report)

    def begin_enrollment(self, request: messages.EnrollRequest) -> EnrollmentPrompt:
        prompt: EnrollmentPrompt = self._send_request(request, EnrollmentPrompt)
        return prompt

    def capture_view(self, prompt: EnrollmentPrompt) -> EnrollmentStep:
        request = messages.CaptureViewRequest(prompt.enrollment_id)
        step: EnrollmentStep = self._send_request(request, EnrollmentStep, VIEW_TIMEOUT_S)
        return step

    def cancel_enrollment(self, prompt: EnrollmentPrompt) -> None:
        self._send_request(messages.CancelEnrollmentRequest(prompt.enrollment_id))

    def send_walk_test_step(self, request: messages.WalkTestRequest) -> messages.WalkTestResult:
        result: messages.WalkTestResult = self._send_request(request, messages.WalkTestResult)
        return result

    def remove_person(self, person: str) -> None:
        self._send_request(messages.RemovePersonRequest(person))

    def list_recordings(self, person: str) -> list[RecordingSummary]:
        recordings: list[RecordingSummary] = self._send_request(
            messages.ListRecordingsRequest(person), list[RecordingSummary]
        )
        return recordings

    def get_recorded_frame(self, person: str, recording: int) -> RecordedFrame:
        frame: RecordedFrame = self._send_request(
            messages.GetRecordingRequest(person, recording), RecordedFrame
        )
        return frame

    def get_template_update(self, person: str) -> bytes | None:
        template: bytes | None = self._send_request(
            messages.GetTemplateUpdateRequest(person), bytes | None
        )
        return template

    def _send_request(
        self, request: messages.Request, result_type: Any = Any, timeout_s: float = 0
    ) -> Any:
        timeout_s = max(timeout_s, self._timeout_s)
        # One socket per request, so that an unsent request is not delivered after a restart.
        with closing(ClientSocket(zmq.REQ, self._endpoint, self._key)) as client:
            if isinstance(request, messages.TimedRequest):
                daemon_time = self._exchange_messages(
                    client, messages.ClockRequest(), float, timeout_s
                )
                deadline = daemon_time + _DEADLINE_FRACTION * timeout_s
                request = msgspec.structs.replace(request, deadline=deadline)
            return self._exchange_messages(client, request, result_type, timeout_s)

    def _exchange_messages(
        self, client: ClientSocket, request: messages.Request, result_type: Any, timeout_s: float
    ) -> Any:
        # After the daemon has refused the client key, the socket has no peer to send to.
        with suppress(zmq.Again):
            client.socket.send(msgspec.json.encode(request), zmq.NOBLOCK)
        if not client.socket.poll(round(1000 * timeout_s)):
            if cause := client.poll_handshake_failure():
                raise NoAnswerError(f"{self._endpoint} refused the connection: {cause}")
            group_hint = "" if self._key else ", and is this user in its group"
            raise NoAnswerError(
                f"no answer from {self._endpoint}: is the daemon running{group_hint}?"
            )
        reply = msgspec.json.decode(client.socket.recv(), type=messages.Reply)
        if reply.error is not None:
            cause = reply.error.removesuffix(reply.advice)
            raise RefusedError(cause, code=reply.code, advice=reply.advice)
        return msgspec.json.decode(reply.result, type=result_type)
