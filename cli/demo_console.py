"""`demo --console`: a synthetic site with a simulated camera, in a temporary directory."""

import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import click

from rangegate.daemon.client import Received, Subscriber
from rangegate.daemon.config import load_config
from rangegate.daemon.control.sockets import DaemonSockets
from rangegate.daemon.events.endpoints import get_control_endpoint, get_event_endpoint
from rangegate.daemon.loading import configured_recognizer
from rangegate.daemon.service import Service
from rangegate.daemon.system.logs import configure_logging
from rangegate.gallery.administration import Administration
from rangegate.gallery.location import Location
from rangegate.lab.demo.camera import ZONE_FAR_MM, DemoCamera, ScanSimulator
from rangegate.lab.demo.site import (
    DEMO_CHECKPOINT,
    OFTEN_REJECTED_NAME,
    VISITOR_NAMES,
    populate_demo_store,
)

DEMO_CONFIG_TOML = f"""
checkpoint = "{DEMO_CHECKPOINT}"
scanner.driver = "simulated"
recording = {{ enabled = true, max_mb = 300 }}
zone.far_mm = {ZONE_FAR_MM}
"""


def run_console_demo(directory: Path, print_result: Callable[[Received], None]) -> None:
    """Run a daemon and a console in `directory` until SIGINT or SIGTERM.

    The camera counts as live, but its events are published only on sockets inside `directory`.
    """
    click.echo("Making up an office. The first run compiles, for about a minute.", err=True)
    configure_logging("error")
    config_file = directory / "demo.toml"
    config_file.write_text(DEMO_CONFIG_TOML)
    config = load_config(config_file)
    location = Location(directory)
    simulator = ScanSimulator()
    location.create()
    events_endpoint = get_event_endpoint(directory, is_live=True)
    camera = DemoCamera(simulator, VISITOR_NAMES, OFTEN_REJECTED_NAME)
    command = [sys.executable, "-m", "rangegate.cli", "console"]
    command += [f"--state={directory}", f"--config={config_file}"]
    with (
        location.open_store() as store,
        DaemonSockets(store, events_endpoint, get_control_endpoint(directory)) as sockets,
    ):
        populate_demo_store(store, configured_recognizer(config), simulator)
        operators, password = Administration(store, "demo").operators, secrets.token_hex(5)
        for role in "administrator", "reception", "guard":
            operators.add_operator(role, role, password)
        display_token = operators.add_operator("lobby tablet", "display", door=DEMO_CHECKPOINT)
        service = Service(store, config, camera, sockets)
        camera.get_enrollment_pose = service.get_enrollment_status
        threading.Thread(
            target=_print_decisions, args=[events_endpoint, print_result], daemon=True
        ).start()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as console:
            try:
                assert console.stdout
                if not (read_only_url := console.stdout.readline().strip()):
                    raise click.ClickException("the console failed to start")
                base_url = "/".join(read_only_url.split("/")[:3])
                for signal_number in signal.SIGINT, signal.SIGTERM:
                    signal.signal(
                        signal_number, lambda *_: setattr(service, "is_stop_requested", True)
                    )
                click.echo(
                    f"\nThe read-only view  {read_only_url}\n"
                    f"The door display    {base_url}/display#token={display_token}\n"
                    f"The console         {base_url}/\n\n"
                    f"Sign in as administrator, reception or guard, with the password {password}\n"
                    "Ctrl-C ends the demo.\n",
                    err=True,
                )
                service.run(lambda: config)
            finally:
                console.terminate()


def _print_decisions(endpoint: str, print_result: Callable[[Received], None]) -> None:
    for event in Subscriber(endpoint):
        if isinstance(event, Received):
            print_result(event)
