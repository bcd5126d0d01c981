"""Runs as root in the machine that run.sh boots: install, reboot, purge and reinstall."""

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
import tty
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

import osdp
from paho.mqtt import subscribe

PANEL_KEY, EXPECTED_CARD_HEX = bytes(range(16)), "bdd93740"
UNITS = [f"rangegate{part}@lobby" for part in ("", "-osdp", "-console", "-webhook", "-mqtt")]
WATCHED_DIRECTORY = Path("/srv/scans/lobby")


def run_shell(line, expected_status=0):
    process = subprocess.run(["bash", "-ec", line], text=True, capture_output=True)
    assert process.returncode == expected_status, f"{line}\n{process.stdout}{process.stderr}"
    return process.stdout + process.stderr


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(AssertionError, OSError):
            if result := condition():
                return result
        time.sleep(0.3)
    result = condition()
    assert result
    return result


class PtyChannel(osdp.Channel):
    """A pseudo-terminal that replaces an RS-485 adapter."""

    def __init__(self):
        self._master, slave = os.openpty()
        tty.setraw(slave)
        os.set_blocking(self._master, False)
        run_shell(f"ln -s {os.ttyname(slave)} /dev/ttyUSB0; chgrp dialout /dev/ttyUSB0")
        os.chmod("/dev/ttyUSB0", 0o660)

    def read(self, max_bytes):
        with suppress(OSError):
            return os.read(self._master, max_bytes)
        return b""

    def write(self, buf):
        return os.write(self._master, buf)

    def flush(self):
        self.read(4096)


def start_panel(channel):
    """Start a panel that, like many real ones, tries the default key and then sets its own."""
    panel = osdp.ControlPanel([osdp.PDInfo(0, channel, PANEL_KEY)], osdp.LogLevel.Emergency)
    panel.start()
    return panel


def assert_card_is_read(panel):
    """Present an unused scan of ada, and expect her card at `panel`."""
    wait_until(lambda: run_shell("rangegate status --checkpoint lobby"))
    shutil.copy("set/camera.json", WATCHED_DIRECTORY)
    scan = min(Path("set/enroll/p0000").glob("*.depth.png"))
    for file in sorted(scan.parent.glob(scan.name.replace("depth.png", "*"))):
        shutil.copyfile(file, WATCHED_DIRECTORY / file.name)
        file.unlink()
    assert panel.get_event(0, 20).data.hex() == EXPECTED_CARD_HEX


def start_receivers():
    """Start a webhook receiver and an MQTT subscriber, and return their message queues."""
    posts, messages = queue.Queue(), queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    def subscribe_to_broker():
        subscribe.callback(
            lambda _, __, message: messages.put(message.payload.decode()),
            "rangegate/#",
            hostname="127.0.0.1",
        )

    for target in HTTPServer(("127.0.0.1", 8099), Receiver).serve_forever, subscribe_to_broker:
        threading.Thread(target=target, daemon=True).start()
    return posts, messages


def assert_all_services_work(panel, message_queues):
    wait_until(lambda: all(run_shell(f"systemctl is-active {unit}") for unit in UNITS))
    assert b"rangegate" in wait_until(lambda: urlopen("http://127.0.0.1:8470/").read())
    time.sleep(3)  # lets the bridges subscribe
    assert_card_is_read(panel)
    for message_queue in message_queues:
        while '"45678"' not in message_queue.get(timeout=20):
            pass


def list_people(checkpoint):
    lines = run_shell(f"rangegate people --json --checkpoint {checkpoint} 2>/dev/null").splitlines()
    return [json.loads(line)["person"] for line in lines]


def check_first_boot():
    channel = PtyChannel()
    shutil.copytree("set/enroll/p0000", "/root/scans/ada")
    shutil.copy("set/camera.json", "/root/scans")
    page = Path("installation.md").read_text().split("\n## ")[1]
    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", page)).splitlines()
    assert len(commands) <= 10
    first_index = commands.index("make deb") + 1  # `make test-system` has already run the rest
    output = "".join(run_shell(line) for line in commands[first_index:] if " watch " not in line)
    assert "there is no face network" in output
    panel = start_panel(channel)
    assert_card_is_read(panel)
    print(f"ok: {len(commands)} commands to a card read at a panel that paired")

    run_shell(
        "rangegate rules ada --schedule 'daily 00:00-24:00' --time-zone UTC --checkpoint lobby"
    )
    certificate_check = "import ssl; assert ssl.create_default_context().get_ca_certs()"
    run_shell(f"/usr/lib/rangegate/bin/python -c '{certificate_check}'")
    print("ok: the package's Python finds time zones and certificates")

    key = Path("/etc/rangegate/lobby.key").read_bytes()
    run_shell("echo 'console.port = 8470' >> /etc/rangegate/lobby.toml")
    run_shell("rangegate setup lobby --console --network face_recognition_sface_*.onnx")
    assert Path("/etc/rangegate/lobby.key").read_bytes() == key
    message_queues = start_receivers()
    run_shell(
        "cd /etc/rangegate; mkdir webhook mqtt; rangegate webhook-key webhook/lobby.secret\n"
        "echo 'RANGEGATE_URL=http://127.0.0.1:8099/' > webhook/lobby.conf\n"
        "echo 'RANGEGATE_URL=mqtt://127.0.0.1' > mqtt/lobby.conf\n"
        "systemctl enable --now rangegate-webhook@lobby rangegate-mqtt@lobby"
    )
    assert_all_services_work(panel, message_queues)
    print("ok: the console, the webhook and MQTT")

    run_shell("systemctl kill --kill-whom=main --signal=STOP rangegate@lobby")
    wait_until(lambda: "Watchdog timeout" in run_shell("journalctl -u rangegate@lobby"))
    wait_until(lambda: run_shell("systemctl show rangegate@lobby -p NRestarts") == "NRestarts=1\n")
    assert_card_is_read(panel)
    print("ok: the watchdog restarts a daemon that hangs")


def check_second_boot():
    channel = PtyChannel()
    wait_until(
        lambda: "not polling" in run_shell("systemctl show rangegate-osdp@lobby -p StatusText")
    )
    panel = start_panel(channel)
    assert_all_services_work(panel, start_receivers())
    print("ok: everything returns after a reboot")

    run_shell("apt-get purge -y rangegate")
    assert not shutil.which("rangegate") and not Path("/usr/lib/rangegate").exists()
    run_shell("systemctl is-active rangegate@lobby", expected_status=3)

    run_shell("apt-get install -y ./dist/rangegate_*.deb")
    assert list_people("lobby") == ["ada"]
    run_shell("rangegate audit --verify --checkpoint lobby")
    print("ok: removing the package keeps the data")


if __name__ == "__main__":
    boot = "second" if Path("passed-first").exists() else "first"
    try:
        {"first": check_first_boot, "second": check_second_boot}[boot]()
        Path(f"passed-{boot}").touch()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)  # libosdp's thread would keep the process alive
