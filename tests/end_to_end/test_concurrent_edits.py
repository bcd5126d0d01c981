"""Two operators in two browsers, stale pages, and the import page's safeguards."""

import http.client
import shutil
import time

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def browsers():
    with sync_playwright() as playwright:
        yield (
            playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-quic"]
            ),
            playwright.firefox.launch(
                channel="moz-firefox", executable_path=shutil.which("firefox-esr")
            ),
        )


@pytest.fixture
def open_page(console, browsers, exit_stack):
    """A function that opens a console address in Chromium, or in Firefox if `index` is 1."""
    errors = []

    def open_console_page(address, index=0):
        context = browsers[index].new_context(timezone_id="Pacific/Auckland", locale="en-GB")
        page = exit_stack.enter_context(context).new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{console.base_url}/icon.svg")
        token = console.tokens["administrator"]
        page.evaluate("token => sessionStorage.setItem('rangegate-session', token)", token)
        page.goto(f"{console.base_url}/#{address}")
        return page

    yield open_console_page
    assert not errors


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def add_person(console, name, **rules):
    return console.call_api("POST", "people", {"name": name, **rules})["person"]


def get_person(console, person):
    return console.call_api("GET", f"people/{person['id']}")


def start_upload(page, dataset):
    press_button(page, "Scan face")
    page.get_by_label("Consent").fill("form 3")
    page.get_by_label("Take the face from").select_option(label="Scan files")
    page.get_by_label("Has a twin").check()
    files = [*(dataset / "enroll/p0002").iterdir(), dataset / "camera.json"]
    page.get_by_label("Files").set_input_files(files)
    press_button(page, "Start")


def test_second_edit_of_person_does_not_restore_access(console, open_page):
    person = add_person(console, "Ada", checkpoints="lobby,vault", valid_until="2090-12-31")
    first, second = (open_page(f"person?id={person['id']}", index) for index in (0, 1))
    for page in first, second:
        press_button(page, "Edit")
    first.get_by_label("vault").uncheck()
    first.get_by_label("Last day").fill("2030-01-31")
    press_button(first, "Save")
    expect(first.locator("#notices")).to_contain_text("Saved")
    second.get_by_label("lobby").uncheck()
    second.get_by_label("Last day").fill("2091-12-31")
    second.get_by_label("Card").fill("4242")
    press_button(second, "Save")
    conflict = second.locator("dialog .warning[role=alert]")
    expect(conflict).to_contain_text("Doors: lobby, vault → lobby")
    expect(conflict).to_contain_text("31 Jan 2030")
    expect(second.locator("#notices")).not_to_contain_text("Saved")
    press_button(second, "Save")
    expect(second.locator("#notices")).to_contain_text("Saved")
    saved = get_person(console, person)
    assert (saved["checkpoints"], saved["valid_until"][:4], saved["card"]) == (
        "lobby",
        "2030",
        "4242",
    )


def test_group_is_not_overwritten_by_stale_edit_or_second_add(console, open_page):
    first, second = (open_page("groups", index) for index in (0, 1))
    for page in first, second:
        press_button(page, "Add group")
        page.get_by_label("Name").fill("Cleaners")
    first.get_by_label("lobby").check()
    press_button(first, "Save")
    expect(first.locator("tbody")).to_contain_text("Cleaners")
    second.get_by_label("All doors").check()
    press_button(second, "Save")
    expect(second.get_by_role("alert")).to_contain_text("Cleaners already")

    second.reload()
    for page in first, second:
        press_button(page, "Edit")
    first.get_by_label("Hours").fill("mon 08:00-09:00")
    press_button(first, "Save")
    expect(first.locator("tbody")).to_contain_text("mon 08:00-09:00")
    second.get_by_label("Hours").fill("daily 00:00-24:00")
    press_button(second, "Save")
    expect(second.locator("dialog .warning")).to_contain_text("Any time → mon 08:00-09:00")
    group = console.call_api("GET", "groups/Cleaners")
    assert (group["checkpoints"], group["schedule"]) == ("lobby", "mon 08:00-09:00")


def test_stale_page_can_disable_but_not_enable(console, open_page):
    person = add_person(console, "Bea")
    page = open_page(f"person?id={person['id']}")
    disable_button = page.get_by_role("button", name="Disable")
    box = disable_button.bounding_box()
    console.call_api("PATCH", f"people/{person['id']}", {"card": 77})
    disable_button.click()
    expect(page.locator("h1")).to_contain_text("Disabled")
    # The second click of a slow double click.
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.get_by_role("button", name="Enable")).to_be_enabled()
    assert not get_person(console, person)["enabled"]
    console.call_api("PATCH", f"people/{person['id']}", {"card": 78})
    press_button(page, "Enable")
    expect(page.locator("#notices")).to_contain_text("Card: 77 → 78")
    assert not get_person(console, person)["enabled"]


def test_scan_on_stale_page_adds_nobody(console, open_page, dataset):
    visitors = [add_person(console, name, valid_until="today") for name in ("Vera", "Victor")]
    renamed_page, erased_page = (open_page(f"person?id={visitor['id']}") for visitor in visitors)
    for page in renamed_page, erased_page:
        expect(page.locator(".facts")).to_be_visible()
    console.call_api("PATCH", "people/Vera", {"name": "Vera Holm"})
    console.call_api("DELETE", "people/Victor")
    person_count = console.call_api("GET", "people")["total"]
    start_upload(erased_page, dataset)
    expect(erased_page.get_by_role("alert")).to_contain_text("not enrolled")
    start_upload(renamed_page, dataset)
    expect(renamed_page.locator(".facts")).to_contain_text("5 views", timeout=120_000)
    assert get_person(console, visitors[0])["valid_until"] == visitors[0]["valid_until"]
    assert console.call_api("GET", "people")["total"] == person_count


def test_cancel_during_upload_enrols_nobody(console, open_page, dataset):
    cancelled, control = (add_person(console, name) for name in ("Cancelled", "Control"))
    # A malformed upload starts the worker process and enrolls nobody.
    response = console.send_request(
        "POST",
        "scans",
        data={"person": cancelled["id"], "consent": "form 3"},
        files=[("files", ("malformed.ply", b"ply"))],
    )
    assert response.json()["detail"].startswith("malformed.ply: ")
    page = open_page(f"person?id={cancelled['id']}")
    with console.suspend_worker():
        start_upload(page, dataset)
        # camera.json is the last file, so the console has received the whole upload.
        wait_until(lambda: any(console.temp_directory.glob("*/camera.json")))
        with page.expect_event("requestfailed", lambda request: request.url.endswith("/scans")):
            press_button(page, "Cancel")
        page.goto(f"{console.base_url}/#person?id={control['id']}")
        expect(page.locator("h1")).to_contain_text("Control")
    start_upload(page, dataset)  # the worker runs this job after the cancelled one
    expect(page.locator(".facts")).to_contain_text("5 views", timeout=120_000)
    assert get_person(console, cancelled)["views"] == 0


def test_disconnect_after_large_last_chunk_enrols_nobody(console, dataset):
    """Such a chunk makes the server pause reading, which must not hide the disconnect."""
    person = add_person(console, "Disconnected")
    form = {"person": person["id"], "consent": "form 3", "twin": "true"}
    malformed_files = [("files", ("malformed.ply", b"ply"))]
    console.send_request("POST", "scans", data=form, files=malformed_files)  # starts the worker
    paths = [*(dataset / "enroll/p0002").iterdir(), dataset / "camera.json"]
    request = requests.Request(
        "POST",
        f"{console.base_url}/api/v1/scans",
        headers={"Authorization": f"Bearer {console.tokens['administrator']}"},
        data=form,
        files=[("files", (path.name, path.read_bytes())) for path in paths],
    ).prepare()

    def iter_chunks(last_chunk_size=100_000):
        yield request.body[:-last_chunk_size]
        time.sleep(0.3)  # so that the server reads the last chunk by itself
        yield request.body[-last_chunk_size:]

    connection = http.client.HTTPConnection(console.base_url.removeprefix("http://"))
    with console.suspend_worker():
        connection.request("POST", request.path_url, iter_chunks(), dict(request.headers))
        wait_until(lambda: any(console.temp_directory.glob("*/camera.json")))
        connection.close()
    wait_until(lambda: not any(console.temp_directory.glob("*/camera.json")))
    time.sleep(0.5)  # an enrollment would be stored just after its files are deleted
    assert get_person(console, person)["views"] == 0


def test_blank_name_is_refused_and_namesake_is_flagged(console, open_page):
    add_person(console, "John Smith")
    page = open_page("people")
    press_button(page, "Add person")
    page.get_by_label("Name").fill(" ")
    press_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("name is empty")
    page.get_by_label("Name").fill("john smith")
    expect(page.locator("dialog .warning")).to_contain_text("has this name already")


def test_erased_person_is_anonymised_from_history(console, open_page):
    console.call_api("DELETE", f"people/{add_person(console, 'Zoë Erased')['id']}")
    page = open_page("history")
    page.get_by_label("Result").select_option("change")
    page.get_by_label("Person").fill("ZOE eras")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.locator("tbody button").first.click()
    press_button(page, "Anonymise")
    page.locator("dialog").get_by_role("button", name="Anonymise").click()
    expect(page.locator("#notices")).to_contain_text("Anonymised")
    assert console.call_api("GET", "history", result="change", search="zoe")["entries"] == []


def test_import_sets_widenings_apart_and_remembers_file_format(console, open_page, tmp_path):
    suspended = add_person(console, "Søren Holm", staff_number="1", enabled=False)
    extended = add_person(console, "Mei Tanaka", staff_number="2", valid_until="2027-01-01")
    married = add_person(console, "Nia Old", staff_number="3")
    rows = ["Holm;Søren;1;yes;;", "Tanaka;Mei;2;yes;15/08/35;", "New;Niamh;3;yes;;"]
    rows += [f"Last{index};First;{index + 10};yes;;team {index}" for index in range(14)]
    text = "\n".join(
        ["Last name;First name;Employee ID;Active;valid_until;Team", *rows, "Total;;;;;"]
    )
    (file := tmp_path / "hr.csv").write_text(text, "cp1252")
    page = open_page("import")
    page.get_by_label("Encoding").select_option("cp1252")
    page.get_by_label("Read 01/02/2027 as").select_option("dmy")
    page.reload()
    page.get_by_label("CSV file").set_input_files(file)
    page.get_by_label("Column Team").select_option("group")
    expect(page.get_by_label("“team 13” means")).to_be_visible()
    page.get_by_label("Column Team").select_option("")
    expect(page.locator("#widenings tbody tr")).to_contain_text(["Mei Tanaka"])
    expect(page.locator("main")).to_contain_text("1 person stays disabled")
    page.get_by_label("Person in row 4").select_option(married["id"])
    expect(page.locator(".problems")).to_have_count(0)
    page.get_by_label("Skip row 5").click()
    press_button(page, "Apply 14 changes")
    expect(page.locator("#notices")).to_contain_text("14 changed")
    assert not get_person(console, suspended)["enabled"]
    assert get_person(console, extended)["valid_until"].startswith("2035-08-15")
    added_names = [
        person["name"] for person in console.call_api("GET", "people", search="first")["people"]
    ]
    assert sorted(added_names) == sorted(f"First Last{index}" for index in range(1, 14))
    assert console.call_api("GET", "people", search="total")["total"] == 0
