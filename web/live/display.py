"""The state of the display beside a door. It never contains a name."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Literal

from rangegate.daemon.client import Received
from rangegate.daemon.events.messages import Guidance, PanelSignal
from rangegate.daemon.events.reasons import DoorHint
from rangegate.web.live.display_texts import Catalog

GUIDANCE_TTL_S = 1.5  # the daemon repeats it twice a second
PANEL_SIGNAL_TTL_S = 2.5  # the bridge repeats it once a second
RESULT_DURATION_S = 2.0  # a grant is shown for less if it expires sooner


@dataclass(frozen=True)
class Outline:
    x: float
    y: float
    distance_mm: int


@dataclass(frozen=True)
class Result:
    id: str
    kind: Literal["granted", "rejected", "replay"]
    say: str


@dataclass(frozen=True)
class DisplayView:
    version: int
    door: str
    in_service: bool
    face: Outline | None
    hint: str | None
    say: str  # the instruction, for when there is no `result`
    result: Result | None
    result_ms: float  # time left to show `result`; relative, as the browser's clock may be wrong
    light: str | None  # the color that the door panel requests
    buzzer: bool


class DisplayState:
    """Thread-safe state of one door's display. `version` increases with each change."""

    def __init__(self) -> None:
        self.version = 0
        self._lock = threading.Lock()
        self._guidance = Guidance(face=None, hint=None)
        self._is_streaming = False
        self._result: Result | None = None  # with a catalog key, or a literal text, as `say`
        self._signal = PanelSignal()
        self._guidance_expires_at = float("-inf")
        self._result_expires_at = float("-inf")
        self._signal_expires_at = float("-inf")

    def update_guidance(self, message: Guidance | PanelSignal) -> None:
        with self._lock:
            if message not in (self._guidance, self._signal):
                self.version += 1
            if isinstance(message, Guidance):
                self._guidance = message
                self._guidance_expires_at = time.monotonic() + GUIDANCE_TTL_S
            else:
                self._signal = message
                self._signal_expires_at = time.monotonic() + PANEL_SIGNAL_TTL_S

    def set_streaming(self, is_streaming: bool) -> None:
        with self._lock:
            self.version += is_streaming != self._is_streaming
            self._is_streaming = is_streaming

    def handle_decision(self, event: Received, granted_until: float | None) -> None:
        expires_at = time.monotonic() + RESULT_DURATION_S
        if granted_until:
            result = Result(event.id, "granted", "welcome")
            expires_at = min(expires_at, granted_until)
        elif event.delivery == "replay":
            result = Result(event.id, "replay", f"Replayed {event.decision}, not live")
        elif event.decision == "reject" and event.delivery != "caught_up":
            # Without a hint, an impostor and an unauthorized person see the same text.
            result = Result(event.id, "rejected", event.hint or DoorHint.GET_HELP)
        else:
            return
        with self._lock:
            self._result, self._result_expires_at = result, expires_at
            self.version += 1

    def build_view(self, door: str, in_service: bool, catalog: Catalog) -> DisplayView:
        with self._lock:
            now = time.monotonic()
            is_guidance_current = now < self._guidance_expires_at
            face = self._guidance.face if is_guidance_current else None
            hint = self._guidance.hint if is_guidance_current else None
            result = self._result if in_service and now < self._result_expires_at else None
            # A stream's reject may be provisional, or for a subject who has left. Its guidance
            # says when the subject in view is refused.
            if result and result.kind == "rejected" and self._is_streaming and is_guidance_current:
                result = None
            signal = self._signal if now < self._signal_expires_at else PanelSignal()
            return DisplayView(
                version=self.version,
                door=door,
                in_service=in_service,
                face=Outline(face.x, face.y, face.distance_mm) if face else None,
                hint=hint,
                say=catalog.get(hint or "", catalog["matching" if face else "idle"]),
                result=result and replace(result, say=catalog.get(result.say, result.say)),
                result_ms=1000 * (self._result_expires_at - now) if result else 0,
                light=signal.light,
                buzzer=signal.buzzer,
            )
