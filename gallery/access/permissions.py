"""The permissions of the daemon's socket clients, and the roles of console operators."""

from typing import Literal, get_args

Permission = Literal["read", "present", "administer"]

# From `guard` on, each role includes the permissions of the previous one.
Role = Literal["display", "guard", "reception", "administrator"]
ROLES: tuple[Role, ...] = get_args(Role)
