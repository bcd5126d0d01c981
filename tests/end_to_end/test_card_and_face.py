"""A card reader, the bridge, a real daemon and a panel. libosdp is on both sides of the bridge."""

import os
import signal
import struct
import time

import osdp
import pytest
from osdp import Capability, commands

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.daemon.client import Control
from tests.support.cli import run_cli
from tests.support.waiting import wait_until

SITE_FORMAT = CardFormat("H10301", 123)
GREEN_LED = commands.TemporaryLEDParams(on_count=1, on_color=osdp.LEDColor.Green, timer_count=30)


@pytest.fixture
def daemon(start_daemon, state_directory):
    for card, person in enumerate(["p0000", "p0001"], 70):
        run_cli("rules", person, "--card", card, "--state", state_directory)
    return start_daemon()


@pytest.fixture
def make_frame(dataset, make_frames):
    return lambda person: make_frames(dataset / f"enroll/{person}/view0.depth.png", 1)[0]


@pytest.fixture
def get_problem(state_directory):
    return lambda: Control(f"ipc://{state_directory}/control.sock").status().problem or ""


def test_card_read_reaches_panel_only_with_holders_face(
    daemon, start_panel, reader_channel, make_frame, state_directory, exit_stack, get_problem
):
    capabilities = [(Capability.LEDControl, 4, 1), (Capability.AudibleControl, 2, 1)]
    info = osdp.PDInfo(0, reader_channel, None, flags=[osdp.LibFlag.InstallMode])
    reader = osdp.PeripheralDevice(info, osdp.PDCapabilities(capabilities), osdp.LogLevel.Emergency)
    reader.start()
    exit_stack.callback(reader.teardown)
    panel = start_panel(f"ipc://{state_directory}/events.sock", "--reader", reader_channel.port)
    wait_until(lambda: "reader's link is 'not answering'" in get_problem())
    assert not reader.is_sc_active()  # no key is installed before SIGUSR2
    panel.bridge.send_signal(signal.SIGUSR2)
    panel.wait_for_log(reader="ready", daemon="ready")

    def attempt_entry(card, person, card_format=SITE_FORMAT):
        if card:
            reader.submit_event(osdp.events.CardRead(data=card_format.encode(card), bits=26))
            time.sleep(0.6)
        return daemon.present_scan(make_frame(person))["decision"], [
            card_read.data for card_read in panel.collect_card_reads(0.5)
        ]

    def get_forwarded_event(event):
        reader.submit_event(event)
        return panel.controller.get_event(0, timeout=1)

    key_press = osdp.events.KeyPress(data=b"12")
    assert get_forwarded_event(key_press) is None  # a PIN needs a card and a face first
    assert attempt_entry(70, "p0000") == ("accept", [SITE_FORMAT.encode(70)])
    assert get_forwarded_event(key_press) == key_press
    for report in b"\1\0", b"\0\0":
        status = osdp.events.Status(type=osdp.StatusReportType.Local, report=report)
        assert get_forwarded_event(status) == status
        wait_until(lambda report=report: ("tampering" in get_problem()) == bool(report[0]))
    assert attempt_entry(None, "p0000") == ("accept", [])  # a read is used once
    wait_until(lambda: "the card of p0000 was not sent" in get_problem())
    assert attempt_entry(71, "p0000") == ("reject", [])
    assert attempt_entry(70, "p0000", CardFormat("H10301", 124)) == ("accept", [])
    panel.wait_for_log(event="a card was ignored", why="it has another facility code")
    assert attempt_entry(70, "p0000") == ("accept", [SITE_FORMAT.encode(70)])
    wait_until(lambda: not get_problem())

    while reader.get_command(timeout=-1):
        pass
    for command in commands.LED(temporary=GREEN_LED), commands.Buzzer(on_count=2, rep_count=1):
        panel.controller.submit_command(0, command)
        assert reader.get_command(5) == command

    log_length = len(panel.log)
    reader_channel.disconnect()
    wait_until(lambda: "reader's link is 'no port'" in get_problem())
    reader_channel.connect()
    panel.wait_for_log(reader="ready", start_index=log_length + 1)
    assert attempt_entry(71, "p0001") == ("accept", [SITE_FORMAT.encode(71)])


def test_keyboard_reader_forwards_only_numeric_cards(
    daemon, start_panel, make_frame, state_directory, tmp_path, exit_stack
):
    os.mkfifo(device := tmp_path / "event0")
    device_descriptor = os.open(device, os.O_RDWR)
    exit_stack.callback(os.close, device_descriptor)
    panel = start_panel(f"ipc://{state_directory}/events.sock", "--keyboard", device)
    panel.wait_for_log(reader="ready", daemon="ready")

    def attempt_entry(*key_codes):
        for key_code in (*key_codes, 28):
            os.write(
                device_descriptor,
                b"".join(
                    struct.pack("llHHi", 0, 0, 1, key_code, is_pressed) for is_pressed in (1, 0)
                ),
            )
        time.sleep(0.3)
        daemon.present_scan(make_frame("p0000"))
        return [card_read.data for card_read in panel.collect_card_reads(0.5)]

    assert attempt_entry(8, 30, 11) == []  # 7A0
    assert attempt_entry(11, 11, 8, 82) == [SITE_FORMAT.encode(70)]  # 0070, ending on the keypad
