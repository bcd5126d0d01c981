"""Compares the decimal parser with Python's `float`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.drivers.formats.text_parsing import parse_decimals


@given(st.lists(st.floats(-1e9, 1e9)), st.sampled_from(["{!r}", "{:f}", "{:+.18E}", "{:.0f}"]))
def test_parse_decimals_matches_float(numbers, number_format):
    tokens = [number_format.format(number) for number in numbers]
    parsed = parse_decimals(" ".join(tokens).encode(), len(tokens))
    np.testing.assert_allclose(parsed, [float(token) for token in tokens], rtol=1e-7, atol=1e-30)


@given(st.text("0123456789+-.eE,x", min_size=1, max_size=6))
def test_parse_decimals_rejects_same_tokens_as_float(token):
    try:
        expected = float(token)
    except ValueError:
        with pytest.raises(ValueError, match="not a number"):
            parse_decimals(token.encode(), 1)
    else:
        actual = float(parse_decimals(token.encode(), 1)[0])
        assert np.clip(actual, -1e30, 1e30) == pytest.approx(np.clip(expected, -1e30, 1e30))
