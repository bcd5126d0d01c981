"""Roster import and export: file formats, row errors and limits."""

import io
import time

import pytest

from rangegate.common.timestamps import get_current_time
from rangegate.gallery.access.rule_parser import apply_rule_changes
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.roster.csv_file import MAX_ROWS, export_roster
from rangegate.gallery.sqlite.store import Store, create_store

NAMES = ["ada", "bob", "007", "李 Zoë", "=1+1", "'=x", "a;=b, c", "12345678901234567890"]
HEADER = "person,card,valid_until,schedule,time_zone,retain_until"


def make_berlin_rules(**changes):
    return apply_rule_changes(
        Rules(), {"time_zone": "Europe/Berlin", **changes}, get_current_time()
    )


@pytest.fixture
def store(tmp_path):
    create_store(tmp_path)
    with Store(tmp_path) as store:
        for name in NAMES:
            store.people.save_enrollment(name, b"face", IndexFeatures("v", b""), 1, None)
        yield store


def import_roster(store, content, date_order=None, **options):
    path = store.state_directory / "roster.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Administration(store, "olga").import_roster(path, date_order, **options)


def get_cards(store):
    return {person.name: person.card for person in store.people.list_people() if person.card}


@pytest.mark.parametrize(
    "content",
    [
        "person,card\n007,1\n李 Zoë,9007199254740993\n",
        "\ufeffName;Card Number;\r\n\r\n007; 01;\r\n;;\r\n李 Zoë;9007199254740993;\r\n",
        'Staff, January\t\n\nCARD\tPERSON\n1\t007\n"9007199254740993"\t李 Zoe\u0308',
    ],
)
def test_roster_is_parsed_in_any_csv_dialect(store, content):
    assert import_roster(store, content) == (2, 0, [])
    assert get_cards(store) == {"007": 1, "李 Zoë": 9007199254740993}


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("ada,1.23E+11", "card '1.23E+11' was rounded"),
        ("ada,,01/02/2027", "'01/02/2027' could be 2027-01-02 or 2027-02-01"),
        ("ada,,,mon 8-18", "is not a schedule"),
        ("ada,,,mon 08:00-18:00", "needs a time zone"),
        ("ada,,,,,2001-01-01", "has passed"),
        ("ada,,,,,,extra", "under no heading"),
        ("7,2", "leading zeros"),
    ],
)
def test_invalid_row_is_reported_and_other_rows_are_applied(store, row, expected_message):
    row += "," * (5 - row.count(","))
    result = import_roster(store, f"{HEADER}\n{row}\nbob,5,,,,")
    [message] = result.problems
    assert message.startswith("row 2: ") and expected_message in message
    assert get_cards(store) == {"bob": 5}


def test_options_set_encoding_date_order_and_ignored_columns(store):
    content = "person,valid untl,valid_from\nada,é,01/02/2027 12:00".encode("cp1252")
    with pytest.raises(RefusedError, match=r"row 2: .*xe9.* not UTF-8"):
        import_roster(store, content)
    with pytest.raises(RefusedError, match="'valid untl'; rename it to valid_until"):
        import_roster(store, content, encoding="cp1252")
    import_roster(store, content, "dmy", encoding="cp1252", ignore=["valid untl"])
    assert store.people.find_person("ada").rules.valid_from.startswith("2027-02-01")


def test_cards_can_be_swapped_but_not_shared(store):
    import_roster(store, "person,card\nada,1\nbob,2")
    assert import_roster(store, "person,card\nada,2\nbob,1") == (2, 0, [])
    assert len(import_roster(store, "person,card\n007,1\nada,3\n=1+1,3").problems) == 3
    assert get_cards(store) == {"ada": 2, "bob": 1}


def test_export_round_trips(store):
    rules = make_berlin_rules(
        schedule="mon,wed 08:00-12:00, sat 22:00-02:00", valid_until="2030-01-01"
    )
    expected = [rules._replace(card=index, enabled=index % 2 == 0) for index in range(len(NAMES))]
    store.people.set_rules(dict(zip(store.people.list_people(), expected, strict=True)))
    export_roster(store.people.list_people(), exported := io.StringIO())
    store.people.set_rules(dict.fromkeys(store.people.list_people(), Rules()))
    assert import_roster(store, exported.getvalue()) == (len(NAMES), 0, [])
    assert [person.rules for person in store.people.list_people()] == expected
    store.people.set_rules(dict.fromkeys(store.people.list_people(), Rules()))
    export_roster(store.people.list_people(), exported := io.StringIO())
    store.people.set_rules(dict(zip(store.people.list_people(), expected, strict=True)))
    assert import_roster(store, exported.getvalue(), enable=True) == (len(NAMES), 0, [])
    assert {person.rules for person in store.people.list_people()} == {Rules()}


def test_only_none_clears_a_limit(store):
    limits = make_berlin_rules(card="7", valid_until="2020-01-01", schedule="mon 08:00-09:00")
    limits = limits._replace(retain_until="2021-01-01T00:00:00.000Z")  # expired, but not yet erased
    store.people.set_rules({store.people.find_person("ada"): limits})
    export_roster(store.people.list_people(), exported := io.StringIO())
    assert import_roster(store, exported.getvalue()) == (0, len(NAMES), [])
    assert import_roster(store, f"{HEADER}\nada,, ,,,") == (0, 1, [])
    assert "has 2 cells for 6 headings" in import_roster(store, f"{HEADER}\nada,8").problems[0]
    assert store.people.find_person("ada").rules == limits
    assert import_roster(store, f"{HEADER}\nada,none,None,NONE,none,none") == (1, 0, [])
    assert store.people.find_person("ada").rules == Rules()


@pytest.mark.parametrize(
    "rows",
    [
        "ada,no,not a card",
        "ada,no",
        "ada,no,1,surplus",
        "ada,no,5",  # card 5 belongs to bob
        "ada,no,6\n007,yes,6",
        "ada,yes,1\nada,no,1",
        "ada,no,x\nada,yes,1",
    ],
)
def test_rejected_row_still_disables(store, rows):
    import_roster(store, "person,card\nbob,5")
    assert "ada is disabled" in str(import_roster(store, f"person,enabled,card\n{rows}").problems)
    assert store.people.find_person("ada").rules == Rules(enabled=False)


def test_oversized_roster_is_rejected_quickly(store):
    start_time_s = time.process_time()
    for body, expected_message in (
        ("nobody,1\n" * (MAX_ROWS + 2), "rows"),
        ("\n" * 30_000_000, "lines"),
        ("," * 100_000, "columns"),
        (" " * 60_000_000, "larger than"),
    ):
        with pytest.raises(RefusedError, match=expected_message):
            import_roster(store, f"person,card\n{body}")
    assert len(import_roster(store, "person,card\n" + "nobody,1\n" * 50_000).problems) == 50_000
    assert time.process_time() - start_time_s < 10
