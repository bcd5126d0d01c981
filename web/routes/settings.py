"""Reads and updates the settings that are stored in the gallery."""

import tzlocal
from fastapi import APIRouter
from pydantic import BaseModel, Field

from rangegate.gallery.administration import Administration
from rangegate.web.routes.dependencies import AdminOperator, AppContextDep, GuardOperator
from rangegate.web.schemas import BoundedText, StrictRequest

router = APIRouter(prefix="/settings")


class SettingsResponse(BaseModel):
    time_zone: str = Field(description="Of dates without an offset. Until set, the console's own.")
    audit_days: float | None = Field(description="Null if it is unknown, and nothing expires.")
    recording_days: float | None


class SettingsRequest(StrictRequest):
    time_zone: BoundedText


@router.get("")
def get_settings(context: AppContextDep, _: GuardOperator) -> SettingsResponse:
    with context.gallery.open_admin_session() as admin:
        return _describe_settings(admin)


@router.patch("", name="change_settings")
def update_settings(
    context: AppContextDep, operator: AdminOperator, changes: SettingsRequest
) -> SettingsResponse:
    """Set the time zone. Stored dates keep their instant."""
    with context.gallery.open_admin_session(operator.name) as admin:
        admin.set_time_zone(changes.time_zone)
        return _describe_settings(admin)


def _describe_settings(admin: Administration) -> SettingsResponse:
    settings = admin.get_settings()
    zone_name = settings.time_zone or tzlocal.get_localzone_name() or "UTC"
    return SettingsResponse(time_zone=zone_name, **settings.retention._asdict())
