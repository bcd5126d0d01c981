"""Stored retention periods, and their interaction with an unverified clock."""

import pytest

from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.gallery.administration import Administration
from rangegate.gallery.repositories import clock
from rangegate.gallery.repositories.settings import Retention
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store


def record_old_decision(gallery, set_clock, age_days):
    """Replace the audit log with one decision that is `age_days` old."""
    set_clock(days=-age_days)
    gallery.store.database.run("DELETE FROM audit")
    gallery.store.database.run("UPDATE meta SET audit_head = x''")
    gallery.record_decision(None, "unknown")
    set_clock(days=0)


def test_stored_retention_applies_when_caller_passes_none(gallery, set_clock):
    record_old_decision(gallery, set_clock, 400)
    gallery.admin.set_retention(Retention(audit_days=3650))
    gallery.admin.set_retention(Retention(audit_days=30), may_shorten=False)
    gallery.admin.erase_expired(Retention())
    assert len(gallery.list_history()) == 1
    gallery.admin.erase_expired(Retention(audit_days=365))
    assert gallery.list_history() == []


def test_tampered_retention_erases_nothing(gallery, set_clock):
    record_old_decision(gallery, set_clock, 100)
    gallery.backend.database.run("UPDATE settings SET audit_days = 1")
    gallery.admin.erase_expired()
    assert len(gallery.list_history()) == 1


def test_restore_into_empty_gallery_keeps_settings(standalone, tmp_path):
    standalone.admin.set_retention(Retention(audit_days=3650))
    standalone.admin.set_time_zone("Asia/Tokyo")
    write_backup(standalone.store, tmp_path / "backup")
    create_store(tmp_path / "new", standalone.store.key_file)
    restore_backup(tmp_path / "backup", tmp_path / "new", standalone.store.key_file)
    with Store(tmp_path / "new", standalone.store.key_file) as restored:
        assert restored.settings.read_settings() == standalone.admin.get_settings()


@pytest.mark.parametrize("verified_by", [None, "uptime", "operator", "time service"])
def test_forward_clock_jump_takes_effect_only_when_verified(
    standalone, set_clock, monkeypatch, verified_by
):
    standalone.admin.add("starter", valid_from=get_current_timestamp(10 * SECONDS_PER_DAY))
    standalone.admin.add("visitor", retain_until=get_current_timestamp(10 * SECONDS_PER_DAY))
    standalone.admin.add("employee", valid_until=get_current_timestamp(90 * SECONDS_PER_DAY))
    uptime_s = clock.read_uptime_s()
    set_clock(days=30)
    if verified_by == "uptime":
        monkeypatch.setattr(clock, "read_uptime_s", lambda: uptime_s + 30 * SECONDS_PER_DAY)
    elif verified_by == "operator":
        standalone.admin.confirm_clock()
    elif verified_by == "time service":
        monkeypatch.setattr(clock, "_is_synchronized", lambda _: True)
    for _ in range(2):  # storing the time must not mark it as verified
        standalone.admin.erase_expired()
    reading = standalone.admin.clock()
    is_allowed = {
        person.name: person.rules.allows_access("lobby", reading.trusted_time, reading.lower_bound)
        for person in standalone.admin.people()
    }
    if verified_by:
        assert is_allowed == {"starter": True, "employee": True}
    else:
        assert is_allowed == {"starter": False, "visitor": False, "employee": True}
        set_clock(days=0)
        assert standalone.admin.clock()[1:] == clock.ClockReading(None)[1:]


def test_uptime_of_another_boot_does_not_verify_clock(standalone, set_clock, monkeypatch):
    standalone.admin.add("visitor", retain_until=get_current_timestamp(SECONDS_PER_DAY))
    set_clock(days=30)
    monkeypatch.setattr(clock, "read_uptime_s", lambda: 99.0 * SECONDS_PER_DAY)
    monkeypatch.setattr(clock, "_read_boot_id", lambda: "another boot")
    assert standalone.admin.erase_expired().people == 0


def test_local_server_does_not_verify_clock_jump(server, set_clock, monkeypatch):
    admin = Administration(server, "olga")
    admin.add("visitor", retain_until=get_current_timestamp(SECONDS_PER_DAY))
    set_clock(days=30)
    monkeypatch.setattr(server.database, "read_server_time", clock.get_current_time)
    assert admin.erase_expired().people == 0
    server.database.is_remote = True
    assert admin.erase_expired().people == 1
