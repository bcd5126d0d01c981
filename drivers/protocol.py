"""The interface between the daemon and a scanner driver."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from rangegate.matcher.scan import Scan

# "alone": the frame is a complete attempt.
# "stream": the frame belongs to a continuous stream, which the daemon splits into attempts.
# "more", "last": the driver delimits a multi-frame attempt as "more", "more", ... "last".
FrameMode = Literal["alone", "stream", "more", "last"]
Position = tuple[float, float, float]  # in a scan's frame, in mm


class UnreadableScanError(Exception):
    """The captured data is not a valid scan. The message gives the cause."""


class ScannerError(Exception):
    """The capture failed. The daemon reports the error, backs off and retries."""


class NobodyThere(Exception):
    """Raised periodically by a driver that is waiting for a subject, to show that it is alive."""


@dataclass(frozen=True)
class Frame:
    """One capture. `captured` is the value of `time.monotonic()` at the end of the exposure."""

    label: str
    scan: Scan | UnreadableScanError
    captured: float = field(default_factory=time.monotonic)
    part: FrameMode = "alone"


class Driver(Protocol):
    """A source of frames. Its methods are called from one thread, and may block.

    A camera that streams may also have `skip()`, which waits for the next frame and discards it,
    and `set_metering_target(position)`, which gets the `Position` of the nearest face, or None.
    """

    @property
    def live(self) -> bool:
        """Whether the frames come from a sensor in real time, rather than from a recording."""

    def capture(self) -> Frame | None:
        """Return the next frame, or None at the end of the input."""

    def close(self) -> None:
        """Release the device."""


# Takes the [scanner.options] table, and raises ValueError that names any invalid option.
DriverFactory = Callable[[Mapping[str, object]], Driver]
