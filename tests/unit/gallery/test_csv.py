"""Roster column values, and escaping of spreadsheet formulas."""

import io

from hypothesis import given
from hypothesis import strategies as st

from rangegate.common.spreadsheet import escape_formula, unescape_formula
from rangegate.gallery.roster.csv_file import read_roster


def test_all_values_of_mappable_column_are_listed():
    text = "name,group\n" + "".join(f"p{index},team {index}\n" for index in range(300))
    assert len(read_roster(io.BytesIO(text.encode())).columns[1].values) == 300


@given(st.text("'=+-@\ta"))
def test_formula_escaping_round_trips(text):
    assert not escape_formula(text).startswith(tuple("=+-@\t"))
    assert unescape_formula(escape_formula(text)) == text
