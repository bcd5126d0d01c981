"""The texts of the door display: a catalog per language, and a site's replacements."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import get_args

from rangegate.common.errors import SetupError
from rangegate.daemon.config import DisplayLanguage, DisplaySettings

DEFAULT_LANGUAGE: DisplayLanguage = "en"

Catalog = dict[str, str]


@cache
def load_catalog(language: DisplayLanguage) -> Catalog:
    path = files("rangegate.web") / "data" / f"display.{language}.toml"
    return tomllib.loads(path.read_text("utf-8"))


class DisplayTexts:
    def __init__(self, settings: DisplaySettings) -> None:
        """Raises SetupError if `settings` replaces a text that does not exist."""
        known_keys = load_catalog(DEFAULT_LANGUAGE).keys()
        if unknown_keys := settings.texts.keys() - known_keys:
            raise SetupError(
                f"console.display.texts: there is no text {min(unknown_keys)!r}; "
                f"the texts are {', '.join(known_keys)}"
            )
        self._configured_language = settings.language
        self._catalogs: dict[str, Catalog] = {
            language: load_catalog(language) | settings.texts
            for language in get_args(DisplayLanguage)
        }

    def select_catalog(self, language_tag: str) -> tuple[str, Catalog]:
        """Return the configured language or else that of `language_tag`, and its catalog."""
        language = self._configured_language or language_tag.partition("-")[0].lower()
        if language not in self._catalogs:
            language = DEFAULT_LANGUAGE
        return language, self._catalogs[language]
