"""Simulated scans, and fixtures that run the real processes on them."""

import itertools
import shutil
import zlib
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from rangegate.gallery.location import Location
from tests.support.cli import run_cli
from tests.support.console_process import ConsoleProcess
from tests.support.daemon_process import DaemonProcess
from tests.support.fake_clock import FakeClock
from tests.support.osdp_panel import OsdpPanel, PtyChannel

LOBBY_SETTINGS = (
    "checkpoint = 'lobby'\nscanner.driver = 'stdin'\nevents.expiry_s = 10\nzone.far_mm = 1800"
)
BROWSER_TIMEOUT_MS = 20_000

expect.set_options(timeout=BROWSER_TIMEOUT_MS)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A simulated dataset's directory. p0000 to p0002 can enroll; p0003 is an impostor."""
    directory = tmp_path_factory.mktemp("scans")
    run_cli("simulate", directory, "--people", 3, "--strangers", 1)
    return directory


@pytest.fixture(scope="session")
def list_enrollment_scans(dataset):
    """A function that lists a person's scans for `enroll-live`: five poses, then a smile."""

    def list_scans(person):
        pose_scans = sorted((dataset / "enroll" / person).glob("*.depth.png"))
        return [*pose_scans, dataset / "probe" / person / "smile-front.depth.png"]

    return list_scans


@pytest.fixture
def frontal_scans(dataset):
    """The frontal enrollment scans of p0000 and p0002, which always match."""
    return [dataset / f"enroll/{person}/view0.depth.png" for person in ("p0000", "p0002")]


@pytest.fixture(scope="session")
def empty_scan(dataset):
    """A scan of a flat wall."""
    width, height = Image.open(dataset / "enroll/p0000/view0.depth.png").size
    path = dataset / "wall.depth.png"
    Image.fromarray(np.full((height, width), 12000, np.uint16)).save(path)
    return path


@pytest.fixture(scope="session")
def enrolled_state(dataset, tmp_path_factory):
    """A shared state directory with p0000 to p0002 enrolled. Tests modify only copies of it."""
    directory = tmp_path_factory.mktemp("enrolled")
    run_cli("enroll", "--from", dataset / "enroll", "--state", directory)
    return directory


@pytest.fixture
def state_directory(enrolled_state, tmp_path_factory):
    """A copy of `enrolled_state`, at a path short enough for Unix sockets."""
    return shutil.copytree(enrolled_state, tmp_path_factory.mktemp("s"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def identify_results(dataset, enrolled_state):
    """The result of `identify` for every probe."""
    return run_cli("identify", dataset / "probe", "--state", enrolled_state, "--json").results


@pytest.fixture(scope="session")
def accepted_probes(identify_results):
    """(scan path, person) for each probe that `identify` accepts."""
    return [(result["scan"], result["person"]) for result in identify_results if result["person"]]


@pytest.fixture
def frame_directory(dataset, tmp_path):
    shutil.copy(dataset / "camera.json", tmp_path)
    return tmp_path


@pytest.fixture
def save_depth(frame_directory):
    """A function that saves a depth image as the next scan in `frame_directory`."""
    indices = itertools.count()

    def save_image(depth_counts):
        path = frame_directory / f"{next(indices):03}.depth.png"
        Image.fromarray(depth_counts.astype(np.uint16)).save(path, compress_level=1)
        return path

    return save_image


@pytest.fixture
def make_frames(save_depth, request):
    """A function that saves `count` distinct copies of a scan, with one count of depth noise."""
    rng = np.random.default_rng(zlib.crc32(request.node.name.encode()))

    def make_noisy_copies(scan_path, count):
        depth_counts = np.asarray(Image.open(scan_path))
        noise_images = rng.integers(2, size=(count, *depth_counts.shape)) * (depth_counts > 0)
        return [save_depth(depth_counts + noise) for noise in noise_images]

    return make_noisy_copies


@pytest.fixture
def clock(tmp_path_factory):
    return FakeClock(tmp_path_factory.mktemp("clock") / "offset")


@pytest.fixture
def start_replay(exit_stack, state_directory):
    """A function that starts a daemon on a directory of scans."""

    def start_daemon(scan_directory, *arguments, state_directory=state_directory):
        return DaemonProcess.start_replay(exit_stack, state_directory, scan_directory, *arguments)

    return start_daemon


@pytest.fixture
def start_daemon(exit_stack, state_directory):
    """A function that starts the daemon of "lobby" on the `stdin` driver and waits for it."""
    config_path = state_directory / "lobby.toml"

    def start_live_daemon(settings="throttle.failures = 1000", **environment):
        config_path.write_text(f"{LOBBY_SETTINGS}\n{settings}")
        daemon = DaemonProcess.start_live(exit_stack, state_directory, config_path, **environment)
        next(daemon.iter_events())
        return daemon

    return start_live_daemon


@pytest.fixture(scope="module")
def console(enrolled_state, tmp_path_factory):
    """A console that a module's tests share, with its recording `daemon` and `state_directory`."""
    state_directory = tmp_path_factory.mktemp("o")
    shutil.copytree(enrolled_state, state_directory, dirs_exist_ok=True)
    config_path = state_directory / "lobby.toml"
    config_path.write_text(f"{LOBBY_SETTINGS}\nthrottle.failures = 1000\nrecording.enabled = true")
    with ExitStack() as stack:
        daemon = DaemonProcess.start_live(stack, state_directory, config_path)
        console = ConsoleProcess(stack, ["--state", state_directory], Location(state_directory))
        console.wait_for_doors()
        console.state_directory = state_directory
        console.daemon = daemon
        yield console


@pytest.fixture(scope="module", params=["chromium", "firefox-esr"])
def browser(request):
    path = shutil.which(request.param)
    assert path, f"install {request.param}"
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        else:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)


@pytest.fixture
def page(browser):
    """A browser page. An uncaught JavaScript error fails the test."""
    errors = []
    with browser.new_context(timezone_id="Pacific/Auckland", locale="en-GB") as context:
        page = context.new_page()
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture
def reader_channel(exit_stack, tmp_path):
    """The serial line of a card reader."""
    channel = PtyChannel(tmp_path / "reader")
    exit_stack.callback(channel.disconnect)
    return channel


@pytest.fixture
def start_panel(exit_stack, tmp_path_factory):
    """A function that starts the OSDP bridge of "lobby" and a panel, in a secure session.

    The card format defaults to H10301 with facility code 123.
    """

    def start_bridge_and_panel(endpoint, *extra_arguments, **environment):
        arguments = ["--checkpoint", "lobby", "--events", endpoint, *map(str, extra_arguments)]
        if "--format" not in arguments:
            arguments = ["--facility", "123", *arguments]
        panel = OsdpPanel(exit_stack, tmp_path_factory.mktemp("panel"), arguments, environment)
        panel.start_controller()
        assert panel.controller.sc_wait(0, 20), panel.log
        return panel

    return start_bridge_and_panel
