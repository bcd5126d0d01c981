"""Validation, Unicode normalization and search keys for names of people, groups and operators."""

import re
import unicodedata
from collections.abc import Iterable

from anyascii import anyascii

from rangegate.gallery.errors import InvalidNameError

MAX_NAME_LENGTH = 256
MAX_SEARCH_WORDS = 8

# Characters that render as nothing but are not in the Unicode category Cf.
_BLANK_CHARACTERS = frozenset("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")
# Joiners and variation selectors, which are part of the spelling in Persian, Indic and CJK names.
_SHAPING_CHARACTER = re.compile("[\u200c\u200d\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_FIRST_SHAPED_CODE_POINT = "\u0600"  # Latin, Greek, Cyrillic and Hebrew come before it
# Latin letters and punctuation. Other scripts are searched without transliteration.
_LATIN_CHARACTER = re.compile("[\u0080-\u02ff\u1e00-\u1eff\u2000-\u206f]")
_APOSTROPHES = re.compile("['`]")


def normalize_name(name: str) -> str:
    """Return `name` in NFC, without invisible characters and with single spaces between words."""
    if name.isascii():
        return " ".join(name.split())
    visible = " "
    for character in name:
        if _SHAPING_CHARACTER.match(character):
            previous = visible[-1]
            if previous >= _FIRST_SHAPED_CODE_POINT and not previous.isspace():
                visible += character
        elif unicodedata.category(character) != "Cf" and character not in _BLANK_CHARACTERS:
            visible += character
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def validate_name(name: str) -> str:
    """Return the normalized form of a new `name`, or raise InvalidNameError."""
    _check_characters(name)
    normalized = normalize_name(name)
    if not 0 < len(normalized) <= MAX_NAME_LENGTH:
        raise InvalidNameError(
            f"a name must have from 1 to {MAX_NAME_LENGTH} visible characters,"
            f" not {len(normalized)}"
        )
    if normalized in (".", ".."):
        raise InvalidNameError(f"a name must not be '{normalized}', which a URL path cannot hold")
    return normalized


def list_name_spellings(name: str) -> list[str]:
    """Return the stored names that `name` can refer to, in lookup order.

    A name stored by release 0.3.0 or earlier may hold invisible characters, so the literal
    spelling comes before the normalized one.
    """
    _check_characters(name)
    literal = unicodedata.normalize("NFC", name.strip())
    return list(dict.fromkeys([literal, normalize_name(name)]))


def _check_characters(name: str) -> None:
    name = name.strip()
    if len(name) > 4 * MAX_NAME_LENGTH:
        raise InvalidNameError(
            f"a name must have at most {MAX_NAME_LENGTH} characters, not {len(name):,}"
        )
    if not name.isprintable() and any(
        unicodedata.category(character) in ("Cc", "Cs") for character in name
    ):
        raise InvalidNameError("a name must be UTF-8 text without control characters")


def build_search_key(text: str) -> str:
    """Return the folded words of `text`, each after a space. O'Brien gives obrien, o and brien."""
    folded = _fold_case_and_accents(text)
    words = _split_ignoring_apostrophes(folded) + _split_words(folded)
    return "".join(f" {word}" for word in dict.fromkeys(words))


def split_name_words(name: str) -> frozenset[str]:
    return frozenset(build_search_key(name).split())


def build_history_key(names: Iterable[str]) -> str | None:
    """Join the search keys of `names` with `|` delimiters, so that a whole key can be matched."""
    keys = [key for key in dict.fromkeys(map(build_search_key, names)) if key]
    return f"|{'|'.join(keys)}|" if keys else None


def parse_search_terms(query: str) -> list[str]:
    """Return the substrings that a search key must all contain to match `query`.

    A Latin term matches only as a word prefix, so that Ted does not match United. Other terms match
    anywhere, because some scripts have no spaces. A `query` of only punctuation matches nothing.
    """
    words = _split_ignoring_apostrophes(_fold_case_and_accents(query))[:MAX_SEARCH_WORDS]
    if query.strip() and not words:
        return ["  "]
    return [f" {word}" if word.isascii() else word for word in words]


def _fold_case_and_accents(text: str) -> str:
    letters = (
        character
        for character in unicodedata.normalize("NFKD", text)
        if not unicodedata.combining(character)
    )
    return _LATIN_CHARACTER.sub(lambda match: anyascii(match[0]), "".join(letters)).casefold()


def _split_ignoring_apostrophes(folded: str) -> list[str]:
    return _split_words(_APOSTROPHES.sub("", folded))


def _split_words(folded: str) -> list[str]:
    return re.findall(r"[^\W_]+", folded)
