"""Settings that are stored with the gallery, so that every program applies the same values."""

import math
from typing import NamedTuple
from zoneinfo import ZoneInfo

from rangegate.gallery.access.rules import parse_time_zone
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import ValidationError
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.row_authentication import SETTINGS_TABLE

UPSERT_SETTINGS = """
    INSERT INTO settings (id, time_zone, audit_days, recording_days, mac) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET time_zone = excluded.time_zone, mac = excluded.mac,
        audit_days = excluded.audit_days, recording_days = excluded.recording_days
"""


class Retention(NamedTuple):
    """Retention periods in days.

    In a request, None leaves the stored value as it is. In the store, None means that the value
    is unknown, as after an upgrade, and then nothing of that kind expires.
    """

    audit_days: float | None = None
    recording_days: float | None = None


DEFAULT_RETENTION = Retention(audit_days=365.0, recording_days=7.0)
MAX_RETENTION = Retention(audit_days=36_500.0, recording_days=365.0)


class GallerySettings(NamedTuple):
    time_zone: str | None = None  # None for the zone of the machine that reads a date
    retention: Retention = Retention()

    @property
    def zone(self) -> ZoneInfo | None:
        return parse_time_zone(self.time_zone) if self.time_zone else None


class SettingsRepository:
    """One authenticated row. If it is missing or has an invalid MAC, all settings are unknown."""

    def __init__(self, database: SqlDatabase, key: MasterKey, audit: AuditLog) -> None:
        self._database, self._key, self._audit = database, key, audit

    def read_settings(self) -> GallerySettings:
        for _, zone_name, *days in SETTINGS_TABLE.select_verified_rows(self._database, self._key):
            return GallerySettings(zone_name, Retention(*days))
        return GallerySettings()

    def set_time_zone(self, zone_name: str, operator: str) -> None:
        """Store the IANA zone `zone_name`. The value `none` selects each machine's own zone."""
        zone_name = zone_name.strip()
        try:
            zone = None if zone_name.lower() == "none" else parse_time_zone(zone_name).key
        except ValueError as error:
            raise ValidationError(f"time_zone '{zone_name[:80]}' {error}") from None
        with self._database.transaction():
            self.write_settings(self.read_settings()._replace(time_zone=zone), operator)

    def set_retention(self, requested: Retention, operator: str, *, may_shorten: bool) -> None:
        """Store each `requested` period that is not None, and is longer unless `may_shorten`."""

        def select_days(stored: float | None, days: float | None) -> float | None:
            if days is None:
                return stored
            if not math.isfinite(days):
                raise ValidationError(f"a retention period must be a finite number, not {days}")
            return float(days if may_shorten or stored is None else max(stored, days))

        def apply_request() -> GallerySettings:
            settings = self.read_settings()
            periods = map(select_days, settings.retention, requested, strict=True)
            return settings._replace(retention=Retention(*periods))

        if apply_request() != self.read_settings():  # the usual case takes no lock
            with self._database.transaction():
                self.write_settings(apply_request(), operator)

    def write_settings(self, settings: GallerySettings, operator: str) -> None:
        """Store and audit `settings` if they differ. Call it inside a transaction."""
        if settings != self.read_settings():
            self._database.run(UPSERT_SETTINGS, *encode_settings(settings, self._key))
            detail = {"time_zone": settings.time_zone, **settings.retention._asdict()}
            self._audit.record_change("settings", None, by=operator, **detail)


def encode_settings(settings: GallerySettings, key: MasterKey) -> tuple[object, ...]:
    """Return the parameters of UPSERT_SETTINGS."""
    values = 1, settings.time_zone, *settings.retention
    return *values, SETTINGS_TABLE.compute_mac(key, values)
