"""The read-only view in a real browser. A fake daemon publishes arbitrary events."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import threading
import time
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from itertools import takewhile
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import pytest
import zmq
from playwright.sync_api import expect

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client import Received
from rangegate.web.live.dashboard import MAX_BUFFERED_ROWS, DashboardState
from tests.support.cli import CLI_COMMAND

chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
COMMON_FIELDS = {"epoch": "e", "checkpoint": "lobby", "source": "live"}


def make_decision_event(seq, person=None, age_s=0, validity_s=10, **fields):
    return COMMON_FIELDS | {
        "seq": seq,
        "id": str(seq),
        "scan": "opaque",
        "time": get_current_timestamp(-age_s),
        "expires": get_current_timestamp(validity_s - age_s),
        "decision": "accept" if person else "reject",
        "person": person,
        "card": None,
        "reason": "match" if person else "unknown",
        "stage": "global",
        "hint": None,
        "elapsed_ms": 12.0,
        **fields,
    }


class FakeDaemon(threading.Thread):
    """A daemon's event and control sockets. `get_past_event(seq)` supplies the audit log."""

    def __init__(self, directory, seq=0, get_past_event=make_decision_event):
        super().__init__()
        self.endpoint, control = f"ipc://{directory}/events", f"ipc://{directory}/control"
        self.status = COMMON_FIELDS | {
            "state": "ready",
            "problem": None,
            "people": 4,
            "control": control,
        }
        self.seq, self.get_past_event, self.fetched_count = seq, get_past_event, 0
        self.sends_heartbeats = self.is_running = True
        self.lock = threading.Lock()
        self.events, self.control = map(zmq.Context.instance().socket, (zmq.XPUB, zmq.REP))
        self.events.bind(self.endpoint)
        self.control.bind(control)
        self.start()

    def run(self):
        while self.is_running:
            if self.control.poll(50):
                after = self.control.recv_json()["after"]
                page = [
                    self.get_past_event(index + 1)
                    for index in range(after, min(after + 200, self.seq))
                ]
                self.fetched_count += len(page)
                self.control.send_json({"result": page})
            elif self.sends_heartbeats:
                with self.lock:
                    self.publish_event(
                        "status", self.status | {"seq": self.seq, "time": get_current_timestamp()}
                    )

    def publish_event(self, topic, event):
        self.events.send_multipart([topic.encode(), json.dumps(event).encode()])

    def publish_decision(self, person=None, **fields):
        with self.lock:
            self.seq += 1
            event = make_decision_event(self.seq, person, **fields)
            self.publish_event(f"decision.{event['decision']}", event)

    def close(self):
        self.is_running = False
        self.join()
        self.events.close(0)
        self.control.close(0)


@pytest.fixture
def start_console(exit_stack, tmp_path_factory):
    """A function that returns a `FakeDaemon` and a console process with its `address`."""

    def start_console(**history):
        daemon = FakeDaemon(tmp_path_factory.mktemp("c"), **history)
        exit_stack.callback(daemon.close)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        console = exit_stack.enter_context(
            subprocess.Popen([*CLI_COMMAND, "console", daemon.endpoint], **pipes)
        )
        exit_stack.callback(console.kill)
        console.address = console.stdout.readline().strip()
        return daemon, console

    return start_console


def expect_banner(page, state, text, timeout_s=5):
    banner = page.locator(f"#banner[data-state={state}]")
    expect(banner).to_contain_text(text, use_inner_text=True, timeout=1000 * timeout_s)


def test_page_shows_decisions_and_health(start_console, page):
    daemon, console = start_console()
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(console.address)
    expect_banner(page, "idle", "Waiting")
    assert "token" not in page.url
    page.reload()
    expect(page.locator("#daemon")).to_have_text("✓ Ready")

    for name in "<script>alert(1)</script><img src=x>", "ليلى بنت أحمد", "W" * 256, "Zoë":
        daemon.publish_decision(name, card=2**63 - 1)
        expect_banner(page, "accept", name)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("banner.scrollHeight <= banner.clientHeight")
        expect(page.locator("#banner")).to_be_in_viewport(ratio=1)
    expect_banner(page, "accept", f"Card {2**63 - 1}")
    with daemon.lock:
        daemon.publish_event("decision.accept", {"not": "an event"})
    daemon.publish_decision(reason="low_quality", hint="closer")
    expect_banner(page, "reject", "Please step closer")
    daemon.publish_decision(reason="stale", validity_s=-1)
    expect_banner(page, "reject", "Please try again")
    daemon.publish_decision("late", age_s=20)
    expect_banner(page, "idle", "Waiting")
    daemon.publish_decision("ada", source="replay")
    expect_banner(page, "replay-accept", "NOT LIVE")

    for search, expected in ("ZOE", "Zoë"), ("<script>", "alert(1)"), ("reject face", "not seen"):
        page.fill("#search", search)
        expect(page.locator("#rows tr")).to_have_text([re.compile(re.escape(expected))])

    for problem, codes, expected_text in (
        ("store: locked", ["clock_untrusted", "store_failed"], "Database fault"),
        ("enrolling: in use", ["clock_untrusted", "enrolling"], "Enrolling"),
    ):
        daemon.status |= {
            "state": "degraded",
            "problem": f"clock: odd | {problem}",
            "problem_codes": codes,
        }
        expect_banner(page, "fault", expected_text, timeout_s=10)
    daemon.status |= {
        "state": "degraded",
        "problem": "scanner: <b>unplugged</b>",
        "problem_codes": ["scanner_failed"],
    }
    expect(page.get_by_role("alert")).to_contain_text("<b>unplugged</b>")
    expect(page.locator("#scanner")).to_have_text("✕ Fault")
    daemon.status |= {"state": "stopped", "problem": None, "problem_codes": []}
    expect_banner(page, "fault", "Daemon stopped", timeout_s=2)
    assert {urlsplit(request.url).netloc for request in requests} == {
        urlsplit(console.address).netloc
    }
    assert not any("token" in request.headers.get("referer", "") for request in requests)


@chromium_only
def test_accept_banner_clears_on_expiry_or_lost_connection(start_console, page):
    daemon, console = start_console()
    page.clock.set_fixed_time("2001-01-01")
    page.goto(console.address)
    expect_banner(page, "idle", "Waiting")
    daemon.publish_decision("ada", validity_s=1)
    expect_banner(page, "accept", "ada")
    console.send_signal(signal.SIGSTOP)
    page.wait_for_selector("#banner[data-state=idle]", timeout=1800)
    expect_banner(page, "fault", "No connection")
    console.send_signal(signal.SIGCONT)

    daemon.sends_heartbeats = False
    daemon.publish_decision("grace")
    expect_banner(page, "accept", "grace")
    expect_banner(page, "fault", "Daemon silent")
    daemon.sends_heartbeats = True
    daemon.publish_decision("alan")
    expect_banner(page, "accept", "alan")
    console.kill()
    expect_banner(page, "fault", "No connection", timeout_s=1.5)


@chromium_only
def test_backfill_covers_last_hour_and_shows_no_grant(start_console, page):
    last_seq = 3_000_000

    def get_past_event(seq):
        age_s = 0 if seq > last_seq - 500 else 7200
        return make_decision_event(seq, "ada" if seq % 4 != 1 else None, age_s, validity_s=60)

    daemon, console = start_console(seq=last_seq, get_past_event=get_past_event)
    page.goto(console.address)
    expect(page.locator("#total")).to_have_text("500 decisions")
    expect(page.locator("#rate")).to_have_text("75%")
    expect(page.locator("#median")).to_have_text("12 ms")
    expect(page.locator("#rows tr").first).to_contain_text(re.compile("Accepted.*History"))
    expect(page.locator("#incomplete")).to_be_hidden()
    expect_banner(page, "idle", "Waiting")
    assert daemon.fetched_count <= 2 * MAX_BUFFERED_ROWS


def test_routes_require_token_and_stalled_client_blocks_no_other(start_console, exit_stack):
    daemon, console = start_console()
    url = urlsplit(console.address)

    def send_get(path, **headers):
        connection = HTTPConnection(url.netloc, timeout=5)
        exit_stack.callback(connection.close)
        connection.request("GET", path, headers=headers)
        return connection.getresponse()

    assert url.hostname == "127.0.0.1"
    for route in "", "console.js", "live.js", "console.css", "icon.svg", "events":
        path = url.path + route
        for query in "", "?token=", "?token=%C3%A9", f"?{url.query[:-1]}":
            assert send_get(path + query).status == 403
        assert send_get(f"{path}?{url.query}", Host=f"rebound.example:{url.port}").status == 403
        response = send_get(f"{path}?{url.query}")
        assert response.status == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        assert f"Path={url.path};" in response.headers["Set-Cookie"]
    assert url.path not in send_get("/").read().decode()

    events_path = f"{url.path}events?{url.query}"
    stalled_connection = exit_stack.enter_context(
        socket.create_connection((url.hostname, url.port))
    )
    for _ in range(100):
        daemon.publish_decision("W" * 256)
    stalled_connection.sendall(
        f"GET {events_path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 200
    )
    daemon.publish_decision("ada")
    deadline = time.monotonic() + 5
    while (json.load(send_get(events_path))["view"]["latest"] or {}).get("person") != "ada":
        assert time.monotonic() < deadline

    with open(f"/proc/{console.pid}/maps") as memory_maps:
        assert not re.search("numpy", memory_maps.read())
    console.terminate()
    log = console.communicate(timeout=5)[1]
    assert console.returncode == 0
    assert url.query.removeprefix("token=") not in log


def test_hourly_statistics_match_reference_computation():
    rng, dashboard, counted_events = random.Random(0), DashboardState(), []
    for seq in range(MAX_BUFFERED_ROWS + 500):
        person, age_s = rng.choice(["ada", None]), rng.choice([rng.uniform(0, 3400), 3700])
        source = rng.choice(["live", "live", "replay"])
        event = make_decision_event(
            seq, person, age_s, elapsed_ms=rng.lognormvariate(3, 1), source=source
        )
        dashboard.handle_event(Received(**event, delivery="caught_up"))
        if age_s < 3600 and source == "live":
            counted_events.append(event)
    view, latencies = (
        dashboard.build_view(""),
        sorted(event["elapsed_ms"] for event in counted_events),
    )
    assert view.matches == MAX_BUFFERED_ROWS
    assert (
        view.hour.decisions
        == len(counted_events)
        == sum(minute.decisions for minute in view.minutes)
    )
    assert view.hour.accepts == sum(event["person"] is not None for event in counted_events)
    assert view.hour.median_ms == pytest.approx(latencies[len(counted_events) // 2], rel=0.06)
    assert view.hour.p95_ms == pytest.approx(latencies[int(len(counted_events) * 0.95)], rel=0.06)


@chromium_only
def test_decision_list_fits_phone_and_search_folds_diacritics(start_console, page):
    names = ["Ted Long", "Łukasiewicz", "Søren", "O\u2019Brien", "Teddy", "Ted", "ada"]

    def get_past_event(seq):
        return make_decision_event(
            seq, names[seq - 1] if seq <= len(names) else "ada", age_s=90_000 - seq
        )

    daemon, console = start_console(seq=900, get_past_event=get_past_event)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(console.address)
    expect(page.locator("#count")).to_contain_text("of 900 decisions")
    expect(page.locator("#rows tr").nth(1)).to_be_in_viewport(ratio=1)
    yesterday = (datetime.now(UTC) - timedelta(seconds=89_100)).astimezone(
        ZoneInfo("Pacific/Auckland")
    )
    expect(page.locator("#rows time").first).to_contain_text(f"{yesterday.day} {yesterday:%b}")
    for search_text, expected in ("Lukasiewicz", 1), ("soren", 1), ("O'Brien", 1), ("Ted", 3):
        page.fill("#search", search_text)
        expect(page.locator("#rows tr")).to_have_count(expected)
    page.get_by_role("button", name="Ted", exact=True).click()
    expect(page.locator("#rows tr")).to_have_count(1)
    daemon.publish_decision("Maximiliana Wolfeschlegelsteinhausen-Bergerdorff")
    expect_banner(page, "accept", "Maximiliana")
    assert page.evaluate("parseFloat(getComputedStyle(subject).fontSize)") >= 18


@chromium_only
def test_demo_enrolls_visitor_live_and_leaves_no_files(page, exit_stack, tmp_path_factory):
    temp_directory = tmp_path_factory.mktemp("d")
    demo = exit_stack.enter_context(
        subprocess.Popen(
            [*CLI_COMMAND, "demo", "--console", "--state", temp_directory / "state"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(temp_directory)},
        )
    )
    exit_stack.callback(demo.terminate)
    output = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stderr))
    *_, base_url = re.findall(r"http://\S+", output)
    page.goto(base_url)
    page.get_by_label("Name").fill("reception")
    page.get_by_label("Password").fill(re.search(r"password (\w+)", output)[1])
    for button, label, text in (
        ("Sign in", None, None),
        ("Add visitor", "Name", "Grace"),
        ("Save and scan", "Consent", "form 1"),
    ):
        page.get_by_role("button", name=button).click()
        if label:
            page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Start").click()
    expect(page.locator(".facts")).to_contain_text("6 views", timeout=90_000)
    assert any("ACCEPT  Grace" in line for line in demo.stdout)
    demo.send_signal(signal.SIGINT)
    assert demo.wait(20) == 0
    assert not list(temp_directory.iterdir())
