"""Settings for scan files, separate from the readers so that configuration imports no numpy."""

from typing import Literal

import msgspec

Units = Literal["auto", "m", "cm", "mm"]
RotationDegrees = Literal[0, 90, 180, 270]
# Both are right-handed. With y down a face looks along -z; with y up, along +z.
Axes = Literal["auto", "y-down", "y-up"]


class FileSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Properties that most formats omit. "auto" infers one from the points, or fails if unsure."""

    units: Units = "auto"
    axes: Axes = "auto"
    rotate: RotationDegrees = 0  # clockwise; applies to sensor scans, not to 3D models


DEFAULT_FILE_SETTINGS = FileSettings()
