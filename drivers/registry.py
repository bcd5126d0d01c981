"""Creates a driver by name, from the built-in drivers or another package's entry point."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points

from rangegate.drivers.directory_driver import DirectoryDriver
from rangegate.drivers.protocol import Driver, DriverFactory, Frame, Position
from rangegate.drivers.realsense import RealSenseDriver
from rangegate.drivers.replay import ReplayDriver
from rangegate.matcher.scan import Scan, make_z_rotation

ENTRY_POINT_GROUP = "rangegate.drivers"
BUILTIN_DRIVERS: dict[str, DriverFactory] = {
    "folder": DirectoryDriver,
    "realsense": RealSenseDriver,
    "replay": ReplayDriver,
}


class RotatedDriver:
    """Rotates the scans of `driver` clockwise by `degrees`, to undo how it is mounted."""

    def __init__(self, driver: Driver, degrees: int) -> None:
        self.live = driver.live
        self.skip = getattr(driver, "skip", None)
        self._driver, self._degrees = driver, degrees

    def capture(self) -> Frame | None:
        frame = self._driver.capture()
        if frame and isinstance(frame.scan, Scan):
            return replace(frame, scan=frame.scan.rotate_clockwise(self._degrees))
        return frame

    def set_metering_target(self, position: Position | None) -> None:
        if position:
            x, y, z = (make_z_rotation(-self._degrees) @ position).tolist()
            position = x, y, z
        if set_target := getattr(self._driver, "set_metering_target", None):
            set_target(position)

    def close(self) -> None:
        self._driver.close()


def create_driver(name: str, options: Mapping[str, object], rotate: int = 0) -> Driver:
    """Create the driver `name` with `options`, rotating its scans clockwise by `rotate` degrees.

    Raises ValueError for an unknown name or an invalid option.
    """
    driver = _load_factory(name)(options)
    return RotatedDriver(driver, rotate) if rotate else driver


def _load_factory(name: str) -> DriverFactory:
    if name in BUILTIN_DRIVERS:
        return BUILTIN_DRIVERS[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        installed_names = ", ".join([*BUILTIN_DRIVERS, *plugins.names])
        raise ValueError(f"no such driver; installed: {installed_names}")
    factory: DriverFactory = plugins[name].load()
    return factory
