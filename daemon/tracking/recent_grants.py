"""The subjects who have had a grant since the zone was last empty."""

from typing import NamedTuple

# In a queue the zone may never be empty, so a subject who is unseen for this long has left.
ABSENCE_TIMEOUT_S = 30.0


class _Grant(NamedTuple):
    granted_at: float
    last_seen_at: float


class RecentGrants:
    def __init__(self) -> None:
        self._grants: dict[int, _Grant] = {}  # by row id

    def get_grant_time(self, row_id: int, now: float) -> float | None:
        grant = self._grants.get(row_id)
        return grant.granted_at if grant and now - grant.last_seen_at < ABSENCE_TIMEOUT_S else None

    def record_presence(self, row_id: int, granted_at: float, now: float) -> None:
        self._grants[row_id] = _Grant(granted_at, last_seen_at=now)

    def forget_subject(self, row_id: int) -> None:
        self._grants.pop(row_id, None)

    def clear(self) -> None:
        self._grants.clear()
