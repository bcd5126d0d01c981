from pathlib import Path

import pytest

from rangegate.drivers import replay as replay_module
from rangegate.drivers.protocol import ScannerError
from rangegate.drivers.registry import create_driver


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, duration_s):
        self.now += duration_s


@pytest.fixture
def make_driver(tmp_path, write_depth):
    write_depth("1.depth.png", [400, 500, 2500, 2600])
    write_depth("2.depth.png")
    return lambda **options: create_driver("replay", {"folder": str(tmp_path), **options})


def test_capture_time_is_between_sweep_and_transfer(make_driver, monkeypatch):
    driver, clock = make_driver(), FakeClock()
    monkeypatch.setattr(replay_module, "time", clock)
    monkeypatch.setattr(replay_module, "sleep", clock.sleep)
    frame = driver.capture()
    assert frame.captured == pytest.approx(0.8)
    assert clock.now - frame.captured == pytest.approx(1)


def test_points_outside_range_are_invalid(make_driver):
    assert make_driver(delays=False).capture().scan.valid[0].tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("fault", "message", "failure_count"),
    [
        ("busy", "busy", 1),
        ("out_of_distance", "out of distance", 1),
        ("transfer_error", "transfer error", 1),
        ("unplugged", "not found", 3),
    ],
)
def test_injected_fault_retries_same_scan(make_driver, fault, message, failure_count):
    driver = make_driver(delays=False, faults={"2": fault})
    assert Path(driver.capture().label).name == "1.depth.png"
    for _ in range(failure_count):
        with pytest.raises(ScannerError, match=message):
            driver.capture()
    assert Path(driver.capture().label).name == "2.depth.png"
    assert driver.capture() is None


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"mdoe": "fine"}, "mdoe"), ({"range_mm": [9, 1]}, "range_mm"), ({"folder": ""}, "no scans")],
)
def test_invalid_option_error_names_option(make_driver, options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        make_driver(**options)


def test_unknown_driver_error_lists_installed_drivers():
    with pytest.raises(ValueError, match=r"installed: .*replay"):
        create_driver("vivid", {})
