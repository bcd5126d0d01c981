"""Name normalization and search keys."""

from hypothesis import given
from hypothesis import strategies as st

from rangegate.gallery.names import build_search_key, normalize_name, parse_search_terms


def test_persian_joiner_is_preserved():
    name = "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627"
    assert normalize_name(name) == name


@given(st.text())
def test_name_normalization_is_idempotent(name):
    assert normalize_name(normalize_name(name)) == normalize_name(name)


@given(st.text(st.characters(categories=["L", "N", "P", "Zs", "Mn"]), min_size=1))
def test_search_terms_of_name_occur_in_its_search_key(name):
    assert not build_search_key(name) or all(
        term in build_search_key(name) for term in parse_search_terms(name)
    )
