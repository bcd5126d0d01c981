"""Commands and the daemon under an incorrect system clock."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cli import run_cli


def format_days_from_now(days):
    return (datetime.now(UTC) + timedelta(days=days)).isoformat()


@pytest.fixture
def run_at_door(state_directory):
    """A command runner. p0000 has no dates, p0001 has expired, p0002 is retained for 20 days."""

    def run_at_door(*arguments, **options):
        return run_cli(*arguments, "--state", state_directory, **options)

    run_at_door("rules", "p0001", "--valid-until", format_days_from_now(-1))
    run_at_door("rules", "p0002", "--retain-until", format_days_from_now(20))
    return run_at_door


@pytest.fixture
def identify_everyone(dataset, make_frames):
    def identify_everyone(daemon):
        frames = (
            make_frames(dataset / f"enroll/p000{index}/view0.depth.png", 1)[0] for index in range(3)
        )
        return [daemon.present_scan(frame)["person"] for frame in frames]

    return identify_everyone


def test_no_command_erases_anything_in_2099(run_at_door, clock, state_directory, tmp_path):
    database_bytes, in_2099 = (
        (state_directory / "gallery.db").read_bytes(),
        clock.set_time(year=2099),
    )
    assert len(run_at_door("people", "--json", **in_2099).results) == 3
    run_at_door("recordings", **in_2099)
    findings = run_at_door("doctor", "--json", expected_status=1, **in_2099).results
    assert [row["check"] for row in findings if row["level"] == "problem"] == ["clock"]
    assert "2099" in run_at_door("tidy", expected_status=1, **in_2099).stderr
    assert (state_directory / "gallery.db").read_bytes() == database_bytes
    run_at_door("backup", tmp_path / "backup", **in_2099)
    run_at_door("restore", tmp_path / "backup", **in_2099)
    assert len(run_at_door("people", "--json").results) == 3


def test_daemon_recovers_from_wrong_clock(run_at_door, start_daemon, clock, identify_everyone):
    records = run_at_door("audit", "--json").results
    daemon = start_daemon(**clock.set_time(year=2099))
    for wrong_time in {"year": 2099}, {"year": 1970}, {"days": -2}, {"days": 365}:
        clock.set_time(**wrong_time)
        assert identify_everyone(daemon) == ["p0000", None, None]
        assert daemon.control.status().problem.startswith("clock: ")
    clock.set_time(days=0)
    assert identify_everyone(daemon) == ["p0000", None, "p0002"]
    assert daemon.control.status().state == "ready"
    assert run_at_door("audit", "--json").results[: len(records)] == records


def test_month_of_downtime_defers_expiry_until_confirmed(
    run_at_door, start_daemon, clock, identify_everyone
):
    run_at_door("rules", "p0000", "--valid-until", format_days_from_now(90))
    daemon = start_daemon(**clock.set_time(days=31))
    assert identify_everyone(daemon) == ["p0000", None, None]
    daemon.wait_for_status(lambda problem: "expiries wait" in problem)
    assert len(run_at_door("people", "--json").results) == 3
    run_at_door("clock", "--confirm", **clock.environment)
    daemon.wait_for_status(lambda problem: not problem)
    assert [row["person"] for row in run_at_door("people", "--json").results] == ["p0000", "p0001"]


def test_unverified_forward_jump_admits_and_erases_nobody_early(
    run_at_door, start_daemon, clock, identify_everyone
):
    run_at_door("rules", "p0000", "--valid-from", format_days_from_now(10))
    daemon = start_daemon(**clock.environment)
    clock.set_time(days=30)
    assert identify_everyone(daemon) == [None, None, None]
    assert "people erased: 0" in run_at_door("tidy", **clock.environment).stdout
    assert "is verified" in run_at_door("clock", expected_status=1, **clock.environment).stdout
    clock.set_time(days=0)
    assert identify_everyone(daemon) == [None, None, "p0002"]
    run_at_door("clock")


def test_command_without_configuration_keeps_stored_retention(
    run_at_door, clock, state_directory, dataset
):
    def count_enrolment_records():
        return len(run_at_door("audit", "--kind", "enroll", "--json").results)

    (state_directory / "long.toml").write_text("audit.keep_days = 3650")
    (state_directory / "short.toml").write_text("audit.keep_days = 30")
    run_at_door("rules", "p0000", "--card", 1, "--config", state_directory / "long.toml")
    future_environment = clock.set_time(days=400)
    run_at_door("clock", "--confirm", **future_environment)
    run_at_door("tidy", **future_environment)
    for arguments in (), ("--config", state_directory / "short.toml"):
        run_at_door(
            "run", "--replay", dataset / "probe/p0003", "--fast", *arguments, **future_environment
        )
    assert count_enrolment_records() == 3
    run_at_door("tidy", "--config", state_directory / "short.toml", **future_environment)
    assert count_enrolment_records() == 0
    assert run_at_door("settings", "--json").results[0]["audit_days"] == 30


def test_long_gap_requires_clock_confirmation(run_at_door, clock):
    future_environment = clock.set_time(days=200)
    assert "last used" in run_at_door("clock", expected_status=1, **future_environment).stdout
    run_at_door("clock", "--confirm", **future_environment)
    assert "people erased: 1" in run_at_door("tidy", **future_environment).stdout
    assert len(run_at_door("audit", "--kind", "clock", "--json").results) == 1
