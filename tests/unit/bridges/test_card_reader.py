"""The bridge's side of the link to an OSDP card reader, over a pseudo-terminal."""

import weakref

import osdp
import pytest

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.card_reader import OsdpReader
from rangegate.bridges.osdp.indicators import IndicatorState
from rangegate.bridges.osdp.port import SerialPort
from tests.support.osdp_panel import PtyChannel
from tests.support.waiting import wait_until

KEY = bytes(range(16, 32))
CARD_FORMAT = CardFormat("H10301", 123)


class EchoingChannel(PtyChannel):
    def read(self, max_bytes):
        data = super().read(max_bytes)
        self.write(data)
        return data


def create_reader(exit_stack, channel):
    exit_stack.callback(channel.disconnect)
    port = SerialPort(str(channel.port), 9600)
    port.ensure_open()
    exit_stack.callback(port.close)
    return OsdpReader(port, 0, KEY, CARD_FORMAT, IndicatorState())


@pytest.mark.parametrize("channel_type", [PtyChannel, EchoingChannel])
def test_card_is_read_with_or_without_an_echo(exit_stack, tmp_path, channel_type):
    channel = channel_type(tmp_path / "tty")
    reader = create_reader(exit_stack, channel)
    device = osdp.PeripheralDevice(
        osdp.PDInfo(0, channel, KEY), osdp.PDCapabilities([]), osdp.LogLevel.Emergency
    )
    device.start()
    exit_stack.callback(device.teardown)
    wait_until(lambda: reader.poll_input() and reader.link_state == "ready")
    device.submit_event(osdp.events.CardRead(data=CARD_FORMAT.encode(70), bits=26))
    assert wait_until(lambda: reader.poll_input().cards) == [70]


def test_discarded_session_is_freed(exit_stack, tmp_path):
    reader = create_reader(exit_stack, PtyChannel(tmp_path / "tty"))
    first_session = weakref.ref(reader._control_panel)
    reader.start_pairing(1)
    assert first_session() is None
