"""Measures the console's API and page latency at a large site, and its effect on decisions."""

import multiprocessing
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import requests
from playwright.sync_api import sync_playwright

from benchmarks.speed import large_database
from benchmarks.speed.harness import CLI_COMMAND, print_measurement, run_daemon, time_call
from benchmarks.speed.latency import ENROLLED_INDICES, format_latency, simulate_scans
from rangegate.common.files import write_private_file
from rangegate.gallery.location import Location
from rangegate.gallery.postgres.server import Server, initialize_server
from tests.support.postgres_cluster import ADMIN_CREDENTIAL, PostgresCluster

LATENCY_TARGET = "200 ms"
ROUND_COUNT = 3
REQUEST_PATHS = [
    "people",
    "people?offset=99900",
    "people?subset=disabled",
    "people?subset=unscanned",
    "people?search=a",
    "people?search=luma+do",
    "people?search=nobody",
    "people?search=E777",
    "people?group=Team+7",
    "people/0",
    "groups",
    "doors",
    "operators",
    "struggles",
    "history",
    "history?result=denied",
    "history?result=change",
    "history?person=0",
    "history?search=a",
    "history?search=luma",
    "history?search=luma+do",
    "history?search=nobody",
    "history?search=zeze&result=denied",
    "history?since=yesterday&until=yesterday",
    "history?door={door}&result=refused",
    "history?door=none",
    "history?search=ma&until=2020-01-01",
]
# For each page, a selector that matches once it has rendered.
PAGE_SELECTORS = {
    "people": "tbody tr",
    "history": "tbody tr",
    "person?name=0": ".facts",
    "groups": "tbody tr",
    "struggles": ".cards .card",
    "doors": ".cards .card",
    "operators": "tbody tr",
}
_TIME_NAVIGATION_SCRIPT = """async ([address, selector]) => {
    const [startedAt, previousPage] = [performance.now(), document.querySelector(".page")];
    location.hash = address;
    while (previousPage?.isConnected || !document.querySelector(selector))
        await new Promise(requestAnimationFrame);
    return performance.now() - startedAt;
}"""
_RECORD_STATES_SCRIPT = """window.stateChanges = [];
new MutationObserver(() => stateChanges.push([document.body.dataset.state, Date.now()]))
    .observe(document.body, { attributeFilter: ["data-state"] });"""


@contextmanager
def start_console(location, *arguments):
    """Yield the console's base URL and an administrator's token."""
    with location.administer("bench") as admin:
        token = admin.operators.add_operator(f"bench {time.time()}", "administrator")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*CLI_COMMAND, "console", *map(str, arguments)], **pipes) as process:
        try:
            yield "/".join(process.stdout.readline().split("/")[:3]), token
        finally:
            process.terminate()


@contextmanager
def open_page(url, token):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script(f"sessionStorage.setItem('rangegate-session', '{token}')")
        page.goto(url)
        yield page


def make_api_client(base_url, token, door):
    session = requests.Session()
    session.trust_env, session.headers["Authorization"] = False, f"Bearer {token}"
    return lambda path: session.get(
        f"{base_url}/api/v1/{path.format(door=door)}"
    ).raise_for_status()


def report_console_latency(base_url, token, door):
    send_request = make_api_client(base_url, token, door)
    request_ms = {
        path: 1000 * np.median([time_call(send_request, path) for _ in range(5)])
        for path in REQUEST_PATHS
    }
    with open_page(f"{base_url}/#import", token) as page:
        page.wait_for_selector("h1")
        page_ms = [
            [page.evaluate(_TIME_NAVIGATION_SCRIPT, item) for item in PAGE_SELECTORS.items()]
            for _ in range(5)
        ]
    print_measurement(
        f"{len(request_ms)} requests", f"median {np.median(list(request_ms.values())):.0f} ms"
    )
    for path in sorted(request_ms, key=request_ms.get)[-4:]:
        print_measurement(f"    {path}", f"{request_ms[path]:.0f} ms", LATENCY_TARGET)
    for url, median in zip(PAGE_SELECTORS, np.median(page_ms, axis=0), strict=True):
        print_measurement(f"The page {url}, in Chromium", f"{median:.0f} ms", LATENCY_TARGET)


def send_requests_forever(base_url, token):
    os.nice(19)  # a real browser is on another machine
    send_request = make_api_client(base_url, token, "default")
    while True:
        for path in REQUEST_PATHS:
            send_request(path)


def report_decision_latency(state_directory, scans):
    idle_ms, loaded_ms = [], []
    for _ in range(ROUND_COUNT):
        idle_ms += list(run_daemon(state_directory, scans).latency_ms)
        with start_console(Location(state_directory), "--state", state_directory) as url_and_token:
            load_process = multiprocessing.get_context("forkserver").Process(
                target=send_requests_forever, args=url_and_token
            )
            load_process.start()
            loaded_ms += list(run_daemon(state_directory, scans).latency_ms)
            load_process.kill()
    print_measurement("Decisions with no console", format_latency(idle_ms))
    print_measurement(
        "Decisions under continuous console load", format_latency(loaded_ms), "no slower"
    )


def measure_display_latency_ms(state_directory, scans, directory):
    """Return the delays from each frame being in memory to the display showing its accept."""
    endpoint = f"ipc://{directory}/events"
    with (
        start_console(Location(state_directory), endpoint, "--state", state_directory) as (
            base_url,
            token,
        ),
        open_page(f"{base_url}/display#door=default", token) as page,
    ):
        page.evaluate(_RECORD_STATES_SCRIPT)
        events = run_daemon(state_directory, scans, endpoint=endpoint, pause_s=0.4).events
        granted_times = [
            time_ms for result, time_ms in page.evaluate("stateChanges") if result == "granted"
        ]
    # The console may not have connected before the first events.
    accepts = [event for event in events[5:] if event.person]
    event_times = np.array(
        [1000 * datetime.fromisoformat(event.time).timestamp() for event in accepts]
    )
    delays_ms = np.take(granted_times, np.searchsorted(granted_times, event_times)) - event_times
    return delays_ms + [event.elapsed_ms for event in accepts]


def main():
    print(
        f"The console, with {large_database.PERSON_COUNT:,} people "
        f"and {large_database.RECORD_COUNT:,} decisions"
    )
    scans = simulate_scans(ENROLLED_INDICES[:150])
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        state_directory = shutil.copytree(
            large_database.get_or_build_state_directory(), directory / "state"
        )
        print("  On SQLite")
        with start_console(Location(state_directory), "--state", state_directory) as url_and_token:
            report_console_latency(*url_and_token, "default")
        report_decision_latency(state_directory, scans)
        delays_ms = measure_display_latency_ms(state_directory, scans[:50], directory)
        value = f"median {np.median(delays_ms):.0f} ms, worst {delays_ms.max():.0f} ms"
        print_measurement("From a frame to the door display's result", value, LATENCY_TARGET)

        print(f"  On PostgreSQL, with {large_database.DOOR_COUNT} doors")
        with PostgresCluster() as cluster:
            initialize_server(cluster.url, ADMIN_CREDENTIAL, lambda _: None)
            with Server(cluster.url, ADMIN_CREDENTIAL) as server:
                large_database.copy_to_server(server)
            write_private_file(
                admin_path := directory / "admin", msgspec.json.encode(ADMIN_CREDENTIAL)
            )
            (config_path := directory / "site.toml").write_text(f"server.url = '{cluster.url}'")
            location = Location(server_url=cluster.url, admin_file=admin_path)
            with start_console(
                location, "--config", config_path, "--admin", admin_path
            ) as url_and_token:
                report_console_latency(*url_and_token, "door 3")
