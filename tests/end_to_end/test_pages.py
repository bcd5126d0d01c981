"""The console's pages and the door display, in two browsers, against a real daemon."""

import re
import signal

import numpy as np
import osdp
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.waiting import wait_until

PASSWORD = "correct horse"
PAGES = ("live", "people", "history", "doors", "struggles", "groups", "operators", "import")
VIEWPORT_SIZES = (1366, 768), (820, 1180), (360, 740)

RECORD_TONES_SCRIPT = (
    "const start = OscillatorNode.prototype.start; window.tones = [];"
    "OscillatorNode.prototype.start = function (at) {"
    " tones.push(this.frequency.value); start.call(this, at); };"
)


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def sign_in(console, page, browser, role):
    name = f"{role} in {browser.browser_type.name}"
    console.call_api("POST", "operators", {"name": name, "role": role, "password": PASSWORD})
    page.goto(console.base_url)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    press_button(page, "Sign in")
    expect(page.locator("nav")).to_be_visible()
    return name


def test_reception_adds_scans_and_erases_a_visitor(console, page, browser, dataset, make_frames):
    visitor = "<img src=x> Søren & Co/#?"
    console.send_request("DELETE", "people/p0002")
    console.call_api("PATCH", "settings", {"time_zone": "Asia/Tokyo"})
    operator = sign_in(console, page, browser, "reception")
    expect(page.locator("nav")).not_to_contain_text("Operators")
    press_button(page, "Add visitor")
    page.get_by_label("Name").fill(visitor)
    page.get_by_label("Card").fill("12x")
    press_button(page, "Save and scan")
    expect(page.get_by_role("alert")).to_contain_text("digits only")
    page.get_by_label("Card").fill("12")
    press_button(page, "Save and scan")
    page.get_by_label("Consent").fill("form 3")
    page.get_by_label("Take the face from").select_option(label="Scan files")
    page.get_by_label("Files").set_input_files(
        [*(dataset / "enroll/p0002").iterdir(), dataset / "camera.json"]
    )
    press_button(page, "Start")
    expect(page.locator(".facts")).to_contain_text("5 views", timeout=120_000)
    expect(page.locator("h1")).to_contain_text(f"{visitor}Until")
    [added] = console.call_api("GET", "people", search="12")["people"]
    assert added["valid_until"].endswith("T14:59:59.999Z")  # Tokyo's midnight, not the browser's

    scan_path = dataset / "enroll/p0002/view0.depth.png"
    assert console.daemon.present_scan(*make_frames(scan_path, 1))["person"] == visitor
    press_button(page, "Edit")
    page.get_by_label("Name").fill("Søren Holm")
    press_button(page, "Save")
    expect(page.locator("h1")).to_contain_text("Søren Holm")
    assert console.call_api("GET", "people/Søren Holm")["valid_until"] == added["valid_until"]
    press_button(page, "Disable")
    expect(page.locator("h1")).to_contain_text("Disabled")
    assert console.daemon.present_scan(*make_frames(scan_path, 1))["reason"] == "not_authorized"
    page.get_by_role("link", name="All their history").click()
    press_button(page, "Today")
    expect(page.locator("tbody tr")).to_have_text(
        [re.compile("Not allowed"), re.compile("Accepted")]
    )
    press_button(page, "Yesterday")
    expect(page.locator("main")).to_contain_text("Nothing was found")

    page.get_by_role("link", name="People").click()
    page.get_by_label("Search people").fill("soren")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Søren Holm").click()
    press_button(page, "Erase")
    expect(page.locator("dialog")).to_contain_text("cannot be undone")
    press_button(page, "Erase")
    expect(page.locator("h1")).to_have_text("People")
    assert console.call_api("GET", "history", result="change")["entries"][0]["by"] == operator
    console.call_api("DELETE", f"operators/{operator}")
    page.get_by_role("link", name="History").click()
    expect(page.locator("h1")).to_have_text("Sign in")


def test_roster_import_and_pages_fit_all_viewports(console, page, browser, tmp_path):
    browser_name, requested_urls = browser.browser_type.name, []
    page.on("request", lambda request: requested_urls.append(request.url))
    console.call_api("PATCH", "settings", {"time_zone": "Asia/Tokyo"})
    sign_in(console, page, browser, "administrator")
    page.get_by_role("link", name="Groups").click()
    press_button(page, "Add group")
    page.get_by_label("Name").fill(browser_name)
    page.get_by_label("Hours").fill("mon-fri 08:00-18:00")
    press_button(page, "Save")
    expect(page.locator("tbody")).to_contain_text(
        re.compile(f"{browser_name}.*No doors.*Asia/Tokyo")
    )

    console.call_api("POST", "people", {"name": f"Old {browser_name}"})
    (file := tmp_path / "hr.csv").write_text(
        "\ufeffEmployee ID;First name;Last name;Team;Status\r\n"
        f"{browser_name}1;{'W' * 99};{browser_name};{browser_name};Active\r\n"
        f"{browser_name}2;Old;{browser_name};;Leaver\r\n{browser_name}3;On;{browser_name};;Away\r\n"
    )
    page.goto(f"{console.base_url}/#import")
    page.get_by_label("CSV file").set_input_files(file)
    page.get_by_label("Column Team").select_option("group")
    expect(page.locator(".problems")).to_contain_text("row 4: leaver 'Away'")
    page.get_by_label("“Away” means").select_option("no")
    press_button(page, "Apply 3 changes")
    expect(page.locator("h1")).to_have_text("People")
    people = console.call_api("GET", "people", search=browser_name)["people"]
    assert [(item["enabled"], item["group"]) for item in people] == [
        (False, None),
        (True, None),
        (True, browser_name),
    ]

    for address in *PAGES, f"person?id={people[-1]['id']}":
        page.goto(f"{console.base_url}/#{address}")
        expect(page.locator(".page h1")).to_be_visible()
        for width, height in VIEWPORT_SIZES:
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (address, width)
    assert all(url.startswith(console.base_url) for url in requested_urls)


@pytest.fixture
def shift_scan(save_depth):
    """A function that saves a copy of `scan`, shifted right by `columns` pixels."""

    def shift_scan(scan, columns):
        depth_counts = np.asarray(Image.open(scan))
        shifted = np.roll(depth_counts, columns, axis=1)
        shifted[:, slice(columns) if columns > 0 else slice(columns, None)] = 0
        return save_depth(shifted)

    return shift_scan


def test_display_shows_guidance_and_result_without_name(
    console, page, browser, dataset, make_frames, shift_scan
):
    scan_path, daemon, responses = dataset / "enroll/p0000/view0.depth.png", console.daemon, []
    page.add_init_script(RECORD_TONES_SCRIPT)
    page.goto(f"{console.base_url}/display#token={console.tokens['display']}")
    expect(page.locator("#say")).to_have_text("Look here to enter")
    page.reload()
    expect(page.locator("#door")).to_have_text("lobby")
    assert "token" not in page.url
    page.click("#start")

    assert daemon.present_scan(*make_frames(scan_path, 1))["person"] == "p0000"
    expect(page.locator("body[data-state=granted]")).to_contain_text("Welcome")
    responses.append(console.call_api("GET", "display", caller="display"))
    if browser.browser_type.name == "chromium":  # Firefox plays nothing without a sound card
        assert page.evaluate("tones") == [660, 880]
    # The left of the sensor's image is the person's own right.
    impostor = dataset / "probe/p0003/neutral-front.depth.png"
    [frame] = make_frames(shift_scan(impostor, -100), 1)
    assert daemon.present_scan(frame)["hint"] == "left"
    expect(page.locator("body[data-state=rejected]")).to_contain_text("move to your left")
    responses.append(console.call_api("GET", "display", caller="display"))
    assert "p000" not in str(responses)
    capture_checks = wait_until(lambda: console.call_api("GET", "doors")["doors"][0]["aim"])
    assert [item["what"] for item in capture_checks if not item["remedy"]][:2] == [
        "distance",
        "noise",
    ]


def test_panel_led_and_buzzer_reach_display(console, page, browser, start_panel):
    page.add_init_script(RECORD_TONES_SCRIPT)
    page.goto(f"{console.base_url}/display#token={console.tokens['display']}")
    page.click("#start")
    panel = start_panel(f"ipc://{console.state_directory}/events.sock")
    green = osdp.commands.TemporaryLEDParams(
        on_count=1, on_color=osdp.LEDColor.Green, timer_count=15
    )
    panel.controller.submit_command(0, osdp.commands.LED(temporary=green))
    panel.controller.submit_command(0, osdp.commands.Buzzer(on_count=5, rep_count=1))
    expect(page.get_by_label("green light")).to_be_visible()
    expect(page.locator("#light")).to_be_hidden()
    if browser.browser_type.name == "chromium":
        assert page.evaluate("tones") == [1000]
    panel.bridge.terminate()
    assert panel.bridge.wait(5) == 0


def test_focus_and_history_filters_survive_and_doors_notices_a_hung_console(console, page, browser):
    sign_in(console, page, browser, "guard")
    page.goto(f"{console.base_url}/#history")
    page.get_by_label("Result").select_option("denied")
    press_button(page, "Today")
    page.reload()
    expect(page.get_by_label("Result")).to_have_value("denied")
    expect(page.get_by_label("From")).not_to_have_value("")
    page.get_by_role("button", name="Yesterday").press("Enter")
    expect(page.locator("main")).to_contain_text("Nothing was found")
    expect(page.get_by_role("button", name="Yesterday")).to_be_focused()

    page.goto(f"{console.base_url}/#doors")
    display_link = page.get_by_role("link", name="Display")
    display_link.focus()
    console.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        expect(page.locator("main")).not_to_contain_text("Ready")
    finally:
        console.process.send_signal(signal.SIGCONT)
    expect(display_link).to_be_focused()
