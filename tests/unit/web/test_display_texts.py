"""The display's catalogs, and a site's replacements."""

from typing import get_args

import pytest

from rangegate.common.errors import SetupError
from rangegate.daemon.config import DisplayLanguage, DisplaySettings
from rangegate.daemon.events.reasons import DoorHint
from rangegate.matcher.results import CaptureHint
from rangegate.web.live.display_texts import DisplayTexts, load_catalog


@pytest.mark.parametrize("language", get_args(DisplayLanguage))
def test_catalog_has_every_text(language):
    catalog = load_catalog(language)
    assert catalog.keys() == load_catalog("en").keys()
    assert all(catalog[hint] for hint in (*DoorHint, *CaptureHint))


def test_configured_language_overrides_the_browsers():
    texts = DisplayTexts(DisplaySettings("es", {"welcome": "Hola"}))
    language, catalog = texts.select_catalog("de")
    assert (language, catalog["welcome"], catalog["go_through"]) == ("es", "Hola", "Puede pasar")


def test_unknown_text_is_refused():
    with pytest.raises(SetupError, match="'wellcome'"):
        DisplayTexts(DisplaySettings(texts={"wellcome": "Hi"}))
