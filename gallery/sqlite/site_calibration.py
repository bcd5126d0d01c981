"""Storage of the site's threshold calibration, which only `rangegate calibrate` writes."""

from dataclasses import replace

import msgspec

from rangegate.common.errors import SetupError
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.row_authentication import SITE_CALIBRATION_TABLE
from rangegate.gallery.sqlite.database import SqliteDatabase
from rangegate.matcher.scoring.thresholds import Budget, SiteCalibration


class SiteCalibrationRepository:
    def __init__(self, database: SqliteDatabase, key: MasterKey, audit: AuditLog) -> None:
        self._database = database
        self._key = key
        self._audit = audit

    def save_calibration(
        self, calibration: SiteCalibration, version: str, audit_detail: dict[str, object]
    ) -> None:
        """Store `calibration` for the recognizer `version`.

        `audit_detail` describes, for the audit log, the data that it was fitted on.
        """
        with self._database.transaction():
            self._database.run(
                "INSERT OR REPLACE INTO adjustment VALUES (1, ?, ?, NULL)",
                version,
                msgspec.json.encode(calibration).decode(),
            )
            SITE_CALIBRATION_TABLE.write_macs(self._database, self._key)
            thresholds = [threshold._asdict() for threshold in calibration.validated_thresholds]
            self._audit.record_change(
                "calibrate",
                None,
                version=version,
                tighten=calibration.threshold_offset,
                proofs=thresholds,
                **audit_detail,
            )

    def apply_calibration(self, operating_point: Budget, version: str) -> Budget:
        """Return `operating_point` with the stored calibration, for the recognizer `version`.

        A lowered threshold applies only to the version that validated it. A raised threshold
        applies to every version.
        """
        rows = self._database.run("SELECT version, value FROM adjustment")
        for stored_version, calibration_json in rows:
            try:
                if not SITE_CALIBRATION_TABLE.select_verified_rows(self._database, self._key):
                    raise ValueError("it was altered: MAC verification failed")
                calibration = msgspec.json.decode(calibration_json, type=SiteCalibration)
                if stored_version != version and calibration != SiteCalibration():
                    import structlog  # slow to import, and few commands reach this branch

                    structlog.get_logger().warning(
                        "the site was calibrated with another recognizer; run calibrate again"
                    )
                    calibration = SiteCalibration(calibration.threshold_offset)
                return replace(operating_point, site_calibration=calibration)
            except ValueError as error:
                raise SetupError(
                    f"the calibration is damaged ({error}); calibrate again"
                ) from error
        return operating_point
