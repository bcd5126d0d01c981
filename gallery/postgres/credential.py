"""The credential of a door or an administrator: a server login and the site key."""

from pathlib import Path
from typing import Annotated, Self

import msgspec

from rangegate.common.errors import SetupError
from rangegate.common.files import is_group_or_world_accessible
from rangegate.gallery.crypto.keys import KEY_BYTES, MasterKey

MAX_CREDENTIAL_BYTES = 64 << 10


class Credential(msgspec.Struct, frozen=True, omit_defaults=True):
    user: str
    password: str | None
    site_key: Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    door: str | None = None  # None for an administrator
    next_site_key: bytes | None = None  # set while a key rotation is in progress
    stolen_roles: tuple[str, ...] = ()  # must stay revoked even if an older dump is restored
    door_roles: tuple[str, ...] | None = None  # of the site's doors at the latest rotation

    def __repr__(self) -> str:
        return f"Credential({self.user!r})"

    @property
    def key(self) -> MasterKey:
        return MasterKey(self.site_key)

    def check_door(self, checkpoint: str) -> None:
        """Raise SetupError unless this is the credential of the door `checkpoint`."""
        if self.door != checkpoint:
            owner = f"door {self.door}'s" if self.door else "an administrator's"
            raise SetupError(f"this is checkpoint {checkpoint}, but the credential is {owner}")

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            if is_group_or_world_accessible(path):
                raise ValueError("other users can open it; run chmod 600 on it")
            with path.open(encoding="utf-8-sig") as file:
                return msgspec.json.decode(file.read(MAX_CREDENTIAL_BYTES), type=cls)
        except (OSError, ValueError) as error:
            raise SetupError(f"credential {path}: {error}") from error
