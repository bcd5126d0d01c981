"""Checks for optional dependencies."""

from importlib.util import find_spec

from rangegate.common.errors import SetupError


def require_extra(extra: str, *modules: str) -> None:
    """Raise SetupError with the command that installs `extra` if any of `modules` is missing."""
    if not all(map(find_spec, modules)):
        raise SetupError(
            f"this needs rangegate[{extra}]; in a clone, run: pip install '.[{extra}]'"
        )
