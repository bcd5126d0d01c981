"""Roster row errors have codes, and keep their command-line advice separate from the cause."""


def test_row_error_has_code_for_each_fault(standalone):
    [row_error] = standalone.plan_import(
        "person,valid_until\nNobody,01/02/2099", add=False
    ).row_errors
    assert [fault.code for fault in row_error.faults] == ["not_enrolled", "date_order_required"]
    assert row_error.message == (
        "'Nobody' is not enrolled; to add them, give --add; valid_until '01/02/2099' could be"
        " 2099-01-02 or 2099-02-01; write it that way, or give --dates dmy or --dates mdy"
    )


def test_cell_text_does_not_select_date_advice(standalone):
    [row_error] = standalone.plan_import("person,card\nNobody,it could be 7", add=True).row_errors
    assert "--dates" not in row_error.message
