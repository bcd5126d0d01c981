"""The real `rangegate osdp` between a plain publisher and libosdp's own control panel."""

import json
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import time
import uuid

import osdp
import pytest
import zmq

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.packets import build_nak_reply
from rangegate.bridges.osdp.scbk import BaseKeyStore
from rangegate.common.timestamps import get_current_timestamp
from tests.support.cli import run_cli

EXPIRED_REASON = "it expired before the panel polled"


def encode_cards(*card_numbers):
    return [CardFormat("H10301", 123).encode(card_number) for card_number in card_numbers]


def get_payloads(reads):
    return [read.data for read in reads]


class FakeDaemon:
    """A daemon's event and control sockets."""

    def __init__(self, exit_stack, directory):
        self.endpoint, self.seq = f"ipc://{directory}/events", 0
        self.socket = exit_stack.enter_context(zmq.Context.instance().socket(zmq.XPUB))
        self.socket.linger, self.socket.xpub_verbose = 0, True
        self.socket.bind(self.endpoint)
        self.control = exit_stack.enter_context(zmq.Context.instance().socket(zmq.REP))
        self.control.linger = 0
        self.control.bind(f"ipc://{directory}/control")

    def greet_subscriber(self):
        subscription = b""
        while not subscription.startswith(b"\x01"):  # skip unsubscribe messages
            assert self.socket.poll(20_000)
            subscription = self.socket.recv()
        control = self.control.last_endpoint.decode()
        self.publish_event(self._make_event(state="ready", problem=None, people=1, control=control))

    def make_decision(self, card, validity_s=10, **changes):
        self.seq += 1
        event = self._make_event(
            id=uuid.uuid4().hex, scan="1", expires=get_current_timestamp(validity_s), card=card
        )
        event |= {"decision": "accept", "person": "ada", "reason": "match", "elapsed_ms": 1}
        return event | {"stage": None, "hint": None} | changes

    def publish_accept(self, card, validity_s=10, **changes):
        return self.publish_event(self.make_decision(card, validity_s, **changes))

    def publish_event(self, event):
        topic = f"decision.{event['decision']}" if "decision" in event else "status"
        self.socket.send_multipart([topic.encode(), json.dumps(event).encode()])
        return event

    def backfill_accept(self, card, **changes):
        """Deliver an accept only by backfill, which the gap before the next event triggers."""
        missed = self.make_decision(card, **changes)
        self.publish_accept(None, decision="reject", person=None)
        assert self.control.poll(20_000)
        self.control.recv()
        self.control.send_json({"result": [missed]})

    def _make_event(self, **fields):
        common_fields = {"epoch": "e", "seq": self.seq, "checkpoint": "lobby", "source": "live"}
        return common_fields | {"time": get_current_timestamp()} | fields


@pytest.fixture
def daemon(exit_stack, tmp_path_factory):
    return FakeDaemon(exit_stack, tmp_path_factory.mktemp("p"))


@pytest.fixture
def start_ready_panel(start_panel, daemon):
    """A function that starts a panel, and waits until its bridge is subscribed to `daemon`."""

    def start_bridge_and_panel(*arguments, **environment):
        panel = start_panel(daemon.endpoint, *arguments, **environment)
        daemon.greet_subscriber()
        panel.wait_for_log(panel="secure", daemon="ready")
        return panel

    return start_bridge_and_panel


def test_only_fresh_live_accept_with_valid_card_is_sent(start_ready_panel, daemon):
    panel = start_ready_panel()
    first = daemon.publish_accept(45678)
    (read,) = panel.collect_card_reads(10, max_count=1)
    assert (read.data.hex(), read.bits) == ("bdd93740", 26)

    daemon.publish_event(first)
    daemon.publish_accept(1, validity_s=-0.1)
    daemon.publish_accept(2, source="replay")
    daemon.publish_accept(3, checkpoint="vault")
    daemon.publish_accept(4, decision="reject")
    daemon.publish_accept(None)
    daemon.publish_accept(65536 + 5)
    daemon.socket.send_multipart([b"decision.accept", b"{"])
    daemon.backfill_accept(6)
    for card in 7, 8, 7:
        daemon.publish_accept(card)
    reads = panel.collect_card_reads(10, max_count=3) + panel.collect_card_reads(0.3)
    assert get_payloads(reads) == encode_cards(7, 8, 7)

    causes = "repeat", "expired", "replay", "another checkpoint", "no card", "not fit", "caught up"
    refusals = [line["why"] for line in panel.log if line["event"] == "card not sent"]
    assert all(cause in reason for cause, reason in zip(causes, refusals, strict=True))
    assert panel.BASE_KEY.hex() not in str(panel.log)
    with open(f"/proc/{panel.bridge.pid}/maps") as maps:
        assert "numpy" not in maps.read()


def test_accept_replay_option_excludes_backfilled_events(start_ready_panel, daemon):
    panel = start_ready_panel("--accept-replay", "--format", "h10304", "--facility", 123)
    daemon.publish_accept(1, validity_s=-0.1, source="replay")
    daemon.backfill_accept(2, source="replay")
    daemon.publish_accept(45678, source="replay")
    reads = panel.collect_card_reads(10, max_count=1)
    assert [(read.data.hex(), read.bits) for read in reads] == [("003d8b26e0", 37)]


def test_reconnected_panel_receives_only_unexpired_cards(start_ready_panel, daemon):
    panel = start_ready_panel()
    panel.controller.stop()
    time.sleep(0.1)  # its last poll is answered
    daemon.publish_accept(1, validity_s=0.3)
    daemon.publish_accept(2, validity_s=0.3)
    daemon.publish_accept(3)
    daemon.seq += 1  # the subscriber now blocks on a control socket that does not answer
    daemon.publish_accept(None, decision="reject")
    panel.wait_for_log(seq=2, why=EXPIRED_REASON)
    panel.controller.start()
    reads = panel.collect_card_reads(10, max_count=1) + panel.collect_card_reads(0.2)
    assert get_payloads(reads) == encode_cards(3)


@pytest.mark.parametrize("in_time", [True, False])
def test_lost_reply_is_resent_only_before_expiry(start_ready_panel, daemon, in_time):
    panel = start_ready_panel()
    panel.channel.drop_next_card_read = True
    daemon.publish_accept(1, validity_s=10 if in_time else 0.8)
    panel.wait_for_log(event="card sent")
    if not in_time:
        with panel.controller.lock:  # blocks the panel before it can retry
            time.sleep(0.8)
        panel.wait_for_log(event="a card read was withheld; asking for a new session")
    daemon.publish_accept(2, validity_s=20)
    expected = encode_cards(1, 2) if in_time else encode_cards(2)
    reads = panel.collect_card_reads(20, len(expected)) + panel.collect_card_reads(0.2)
    assert get_payloads(reads) == expected
    assert not panel.channel.drop_next_card_read


def test_panel_without_key_receives_no_card(start_ready_panel, daemon):
    panel = start_ready_panel()
    panel.stop_controller()
    time.sleep(0.1)
    daemon.publish_accept(1, validity_s=20)
    for key in None, bytes(range(16)):
        panel.start_controller(key)
        assert panel.collect_card_reads(0.8) == []
        assert panel.controller.get_metrics(0).packets_received
    panel.wait_for_log(panel="not secure", start_index=3)
    assert not any(line["event"] == "card sent" for line in panel.log)
    panel.start_controller()
    daemon.publish_accept(2)
    assert get_payloads(panel.collect_card_reads(10, max_count=2)) == encode_cards(1, 2)


def test_commands_are_acknowledged_and_new_key_is_saved_or_refused(start_ready_panel, daemon):
    panel = start_ready_panel()
    outcomes = queue.Queue()
    panel.controller.set_command_completion_handler(lambda _, __, status: outcomes.put(status.name))

    def submit_command(command):
        assert panel.controller.sc_wait(0, 10) and panel.controller.submit_command(0, command)
        return outcomes.get(timeout=10)

    assert submit_command(osdp.commands.Buzzer(on_count=1, off_count=1, rep_count=1)) == "Ok"
    assert submit_command(osdp.commands.Status(type=osdp.StatusReportType.Local)) == "Ok"
    assert submit_command(osdp.commands.Comset(address=5)) == "Failed"
    assert submit_command(osdp.commands.Comset(address=0, baud_rate=9600)) == "Ok"
    assert submit_command(osdp.commands.Status(type=osdp.StatusReportType.Reader)) == "Ok"
    green = osdp.commands.PermanentLEDParams(on_count=1, on_color=osdp.LEDColor.Green)
    assert submit_command(osdp.commands.LED(led_number=1, permanent=green)) == "Ok"
    identification = panel.controller.get_pd_id(0)
    assert identification.vendor_code
    assert identification.serial_number
    assert identification.firmware_version

    new_key, key_store = bytes(range(16)), BaseKeyStore(panel.key_path)
    obstacle = key_store.rotated_key_path
    obstacle.mkdir()
    assert submit_command(osdp.commands.Keyset(data=new_key)) == "Failed"
    panel.wait_for_log(event="the panel's new key was refused: it cannot be saved")
    daemon.publish_accept(1)
    assert get_payloads(panel.collect_card_reads(10, max_count=1)) == encode_cards(1)

    obstacle.rmdir()
    assert submit_command(osdp.commands.Keyset(data=new_key)) == "Ok"
    assert BaseKeyStore(panel.key_path).current_key == new_key
    panel.start_controller(new_key)
    daemon.publish_accept(2)
    assert get_payloads(panel.collect_card_reads(10, max_count=1)) == encode_cards(2)
    assert new_key.hex() not in str(panel.log)


def test_pairing_accepts_one_key_within_window(start_ready_panel, daemon):
    panel = start_ready_panel("--pairing-s", 3)
    panel_key, other_key = bytes(range(16)), bytes(range(1, 17))

    def open_pairing():
        panel.stop_controller()
        log_length_before = len(panel.log)
        panel.bridge.send_signal(signal.SIGUSR1)
        panel.wait_for_log(panel="pairing", start_index=log_length_before)
        return len(panel.log)

    log_length = open_pairing()
    panel.start_controller(None)
    daemon.publish_accept(1, validity_s=1)
    assert panel.collect_card_reads(1.2) == [] and panel.controller.is_online(0)
    panel.wait_for_log(panel="not secure", start_index=log_length)  # the pairing window has closed
    assert BaseKeyStore(panel.key_path).current_key == panel.BASE_KEY

    open_pairing()
    panel.start_controller(panel_key, pairing=True)
    daemon.publish_accept(2)
    assert get_payloads(panel.collect_card_reads(10, max_count=1)) == encode_cards(2)
    panel.start_controller(other_key, pairing=True)
    daemon.publish_accept(3, validity_s=1)
    assert panel.collect_card_reads(1.2) == []
    assert BaseKeyStore(panel.key_path).current_key == panel_key


@pytest.mark.parametrize("acknowledged", [True, False])
def test_restart_during_key_rotation_accepts_either_key(start_ready_panel, daemon, acknowledged):
    panel = start_ready_panel()
    new_key, sent_frames = bytes(range(16)), []
    write = panel.channel.write

    def drop_after_keyset(frame):
        sent_frames.append(bytes(frame))
        if any(b"\x02\x17\x75" in sent_frame for sent_frame in sent_frames[:-1]):
            return len(frame)
        return write(frame)

    panel.channel.write = drop_after_keyset
    time.sleep(0.3)
    panel.controller.submit_command(0, osdp.commands.Keyset(data=new_key))
    time.sleep(0.6)
    panel.bridge.kill()
    panel.stop_controller()
    assert BaseKeyStore(panel.key_path).candidate_keys == [new_key, panel.BASE_KEY]
    panel.channel.write = write
    panel.start_bridge()
    daemon.greet_subscriber()
    panel_key = new_key if acknowledged else panel.BASE_KEY
    if not acknowledged:
        panel.start_controller(panel_key)
        assert not panel.controller.sc_wait(0, 0.8)
    panel.start_controller(panel_key)
    daemon.publish_accept(1)
    assert get_payloads(panel.collect_card_reads(10, max_count=1)) == encode_cards(1)
    assert BaseKeyStore(panel.key_path).candidate_keys == [panel_key]


def test_traffic_for_other_addresses_does_not_delay_reply(start_ready_panel):
    panel = start_ready_panel()
    panel.stop_controller()
    time.sleep(0.1)
    panel.channel.flush()
    exchange = b"".join(
        build_nak_reply(bytes([0xFF, 0x53, address, 0, 0, 1])) for address in (1, 0x81)
    )
    foreign_packets = exchange * 100
    panel.channel.write(foreign_packets + bytes.fromhex("ff 53 00 0800 00 61 00 44"))  # osdp_ID
    # If libosdp parsed them, each of the 100 exchanges would cost 40 ms.
    assert select.select([panel.channel.descriptors[0]], [], [], 1)[0]
    assert panel.channel.read(100).startswith(b"\xff\x53\x80")


def test_bridge_survives_port_loss_notifies_systemd_and_stops(
    start_ready_panel, daemon, exit_stack, tmp_path
):
    notify_socket = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify_socket.bind(str(tmp_path / "n"))
    notify_socket.settimeout(10)

    def expect_notification(expected):
        assert any(expected in notify_socket.recv(4096) for _ in range(100))

    panel = start_ready_panel(NOTIFY_SOCKET=str(tmp_path / "n"), WATCHDOG_USEC="1000000")
    expect_notification(b"READY=1")
    expect_notification(b"STATUS=panel: secure; daemon: ready")
    panel.channel.disconnect()
    expect_notification(b"STATUS=panel: no port")
    daemon.publish_accept(1, validity_s=0.2)
    panel.wait_for_log(seq=1, why=EXPIRED_REASON)
    expect_notification(b"WATCHDOG=1")
    panel.channel.connect()
    daemon.publish_accept(2, validity_s=20)
    assert get_payloads(panel.collect_card_reads(20, max_count=1)) == encode_cards(2)

    daemon.seq += 1
    daemon.publish_accept(3)
    assert daemon.control.poll(10_000)  # the subscriber is blocked, catching up
    panel.bridge.terminate()
    expect_notification(b"STOPPING=1")
    assert panel.bridge.wait(2) == 0


def test_generated_key_is_private_and_never_overwritten_or_printed(tmp_path):
    path = tmp_path / "scbk"
    process = run_cli("osdp-key", path)
    key = path.read_text().strip()
    assert len(bytes.fromhex(key)) == 16 and key not in process.stdout + process.stderr
    assert os.stat(path).st_mode & 0o777 == 0o600
    run_cli("osdp-key", path, expected_status=1)
    assert path.read_text().strip() == key


def test_missing_extra_reports_install_command():
    program = "import sys; sys.modules['osdp'] = None; from rangegate.cli.main import main; main()"
    command = [sys.executable, "-c", program, "osdp", "--checkpoint", "lobby", "--port", "none"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and "pip install '.[osdp]'" in process.stderr
