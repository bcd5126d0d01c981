"""The door display in a browser, while a real daemon streams a visitor's frames."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from rangegate.daemon.control.messages import EnrollRequest
from rangegate.gallery.location import Location
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from tests.support.console_process import ConsoleProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

DISPLAY_SETTINGS = """
[console.display]
texts = {get_help = "<b>Ring 100</b>", privacy_notice = "No picture is stored."}
"""


@pytest.fixture
def start_door(start_daemon, exit_stack, state_directory):
    def start_daemon_and_console(settings=""):
        daemon = start_daemon(f"{settings}\n{DISPLAY_SETTINGS}")
        options = ["--state", state_directory, "--config", state_directory / "lobby.toml"]
        console = ConsoleProcess(exit_stack, options, Location(state_directory))
        console.wait_for_doors()
        return daemon, console

    return start_daemon_and_console


@contextmanager
def stream_scans(daemon, make_scan):
    """Send `make_scan()` to `daemon` four times a second, for the duration of the block."""
    stop_event = threading.Event()

    def send_frames():
        while not stop_event.wait(0.25):
            daemon.send_scan(make_scan(), part="stream")

    thread = threading.Thread(target=send_frames)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def test_display_follows_a_refused_and_an_accepted_visitor(start_door, page, dataset, make_frames):
    daemon, console = start_door()
    page.goto(f"{console.base_url}/display#token=wrong")
    expect(page.locator("#say")).to_have_text("This display is not set up")
    page.goto(f"{console.base_url}/display#token={console.tokens['display']}")
    expect(page.locator("#privacy")).to_have_text("No picture is stored.")

    def stream_file(name):
        return stream_scans(daemon, lambda: make_frames(dataset / name, 1)[0])

    with stream_file("probe/p0003/neutral-front.depth.png"):
        assert next(daemon.iter_decisions())["reason"] == "unknown"
        assert console.call_api("GET", "display", caller="display")["view"]["result"] is None
        expect(page.locator("body[data-state=rejected] #say")).to_have_text("<b>Ring 100</b>")
    with stream_file("enroll/p0000/view0.depth.png"):
        expect(page.locator("body[data-state=granted] #say")).to_have_text("Welcome")
        expect(page.locator("#say")).to_have_text("To open the door, step back first")
    expect(page.locator("#say")).to_have_text("Please wait a moment")  # the camera hangs
    expect(page.locator("#say")).to_contain_text("Out of service")


def test_display_speaks_the_tablets_language_and_lights_a_dark_face(
    start_door, browser, dataset, make_frames
):
    daemon, console = start_door("scanner.trigger = 'request'")
    expected_texts = {"de-CH": "Taste drücken", "pt": "Pressione o botão", "ja": "Press the button"}
    for language, expected_text in expected_texts.items():
        view = console.call_api("GET", "display", caller="display", language=language, seen=0)
        assert view["view"]["say"].startswith(expected_text)

    def make_dark_scan():
        [path] = make_frames(dataset / "probe/p0003/neutral-front.depth.png", 1)
        color = Image.new("RGB", Image.open(path).size, (next(levels),) * 3)
        color.save(path.with_name(path.name.replace("depth", "color")))
        return path

    levels = itertools.cycle(range(4, 9))
    with browser.new_context(locale="fr-FR") as context:
        page = context.new_page()
        page.goto(f"{console.base_url}/display#token={console.tokens['display']}")
        expect(page.locator("html[lang=fr] #say")).to_contain_text("Appuyez sur le bouton")
        daemon.control.trigger_scan()
        with stream_scans(daemon, make_dark_scan):
            expect(page.locator("body.lit")).to_have_css("background-color", "rgb(255, 255, 255)")
        expect(page.locator("body.lit")).to_have_count(0)


def test_enrollment_corrects_the_subject_and_ends_without_a_decision(
    start_door, save_depth, make_frames
):
    daemon, console = start_door()
    rng = np.random.default_rng(5)
    person = draw_person(load_heads(), rng)
    distant_scan, usable_scan = (
        save_depth(np.rint(10 * capture(person, Shot(distance=mm), SENSORS["vivid"], rng).depth))
        for mm in (1950, 1300)
    )

    def wait_for_hint(hint):
        wait_until(lambda: console.call_api("GET", "display")["view"]["hint"] == hint)

    prompt = daemon.control.begin_enrollment(EnrollRequest("cy", one_view=True))
    daemon.control.cancel_enrollment(prompt)
    wait_for_hint("cancelled")
    prompt = daemon.control.begin_enrollment(EnrollRequest("cy", one_view=True))
    with ThreadPoolExecutor() as pool:
        view_future = pool.submit(daemon.control.capture_view, prompt)
        with stream_scans(daemon, lambda: make_frames(distant_scan, 1)[0]):
            wait_for_hint("closer")
            assert not view_future.done()
        with stream_scans(daemon, lambda: make_frames(usable_scan, 1)[0]):
            assert view_future.result().view_count == 1
            wait_for_hint("enrolled")
            wait_for_hint("step_back_to_open")
    assert daemon.control.status().seq == 0
