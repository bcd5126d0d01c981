"""The OSDP peripheral device (PD), which answers the panel's polls with card reads."""

import math
import time
import zlib
from collections import deque
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import osdp
import structlog
from osdp import Capability, commands, events

from rangegate.bridges.osdp.card_reads import CardRead, DeliveryFailures
from rangegate.bridges.osdp.channel import DeadlineChannel
from rangegate.bridges.osdp.packets import CommandFilter, Packet
from rangegate.bridges.osdp.port import SerialPort
from rangegate.bridges.osdp.scbk import BaseKeyStore
from rangegate.bridges.osdp.secure_channel import CHALLENGE, SecureChannelMonitor

# rangegate has no IEEE-assigned OUI. This one has the locally administered bit set.
VENDOR_CODE = int.from_bytes(b"RGT", "little")

# Panels send LED and buzzer commands unconditionally, and treat a NAK as a fault.
CAPABILITIES = osdp.PDCapabilities(
    [
        (Capability.CardDataFormat, 1, 0),
        (Capability.LEDControl, 4, 2),  # timed, multicolor; two LEDs
        (Capability.AudibleControl, 2, 1),  # timed
        (Capability.Readers, 1, 1),
    ]
)


POLL_TIMEOUT_S = 3.0  # libosdp's own offline timeout is 8 s
# Keys are forwarded for this long after a card. Otherwise a panel that accepts a typed card number
# or a PIN alone would open without a face.
PIN_ENTRY_TIMEOUT_S = 30.0

log = structlog.get_logger()


def build_device_id(checkpoint: str) -> osdp.PdId:
    """Derive the serial number from `checkpoint`, so that it survives a hardware replacement."""
    release = bytes(int(part) for part in version("rangegate").split(".")[:3])
    return osdp.PdId(
        vendor_code=VENDOR_CODE,
        serial_number=zlib.crc32(checkpoint.encode()) >> 1,
        firmware_version=int.from_bytes(release),
    )


class BusConfig(NamedTuple):
    port: SerialPort
    address: int
    scbk: BaseKeyStore


class Peripheral:
    """A PD that runs libosdp on the caller's thread, so that no send can race with a check."""

    _device: osdp.PeripheralDevice
    _session_monitor: SecureChannelMonitor
    _key: bytes | None  # None while pairing

    def __init__(
        self,
        bus: BusConfig,
        device_id: osdp.PdId,
        delivery_failures: DeliveryFailures,
        on_indicator_command: Callable[[commands.LED | commands.Buzzer], None],
    ) -> None:
        self.port, self._address, self._key_store = bus
        self._device_id = device_id
        self._delivery_failures = delivery_failures
        self._on_indicator_command = on_indicator_command
        self._command_filter = CommandFilter(self._address)
        self._channel = DeadlineChannel(self.port, delivery_failures)
        self._pairing_deadline = -math.inf
        self.is_tampered = False
        self._restart_device(self._key_store.candidate_keys[0])

    @property
    def link_state(self) -> str:
        if self.port.error_message:
            return "no port"
        if not self._key:
            return "pairing"
        if time.monotonic() - self._channel.last_reply_at > POLL_TIMEOUT_S:
            return "not polling"
        return "secure" if self._device.is_sc_active() else "not secure"

    def start_pairing(self, timeout_s: float) -> None:
        """Let a panel set a key over SCBK-D, once, within `timeout_s`. Cards are withheld."""
        self._pairing_deadline = time.monotonic() + timeout_s
        self._cancel_card_read("pairing began")
        self._restart_device(None)

    def process_commands(self, pending_reads: deque[CardRead]) -> None:
        """Queue the next of `pending_reads`, and reply to the panel's latest command, if any."""
        if not self._key and time.monotonic() >= self._pairing_deadline:
            self._restart_device(self._key_store.candidate_keys[0])
        self._queue_card_read(pending_reads)
        if command := self._command_filter.extract_latest_command(self.port.drain()):
            self._prepare_for_command(command)
            self._channel.pending_command = command.frame
        self._device.ctx.refresh()
        while self._channel.replies:
            reply = self._channel.replies.pop(0)
            verified_key = self._session_monitor.process_reply(
                reply, self._key_store.candidate_keys
            )
            if verified_key:
                self._handshake_count = 0
                if verified_key == self._key and len(self._key_store.candidate_keys) > 1:
                    self._save_key(verified_key)  # the handshake identifies the panel's key
        while self._device.get_command(timeout=-1):  # drain libosdp's unbounded command queue
            pass

    def forward_key_press(self, key_press: events.KeyPress) -> None:
        is_expected = time.monotonic() - self._channel.last_card_sent_at < PIN_ENTRY_TIMEOUT_S
        if is_expected and self.link_state == "secure":
            self._device.submit_event(key_press)

    def set_tampered(self, is_tampered: bool) -> None:
        """Report a change of the card reader's tamper state, as the bridge's own."""
        if is_tampered != self.is_tampered:
            self.is_tampered = is_tampered
            status = events.Status(type=osdp.StatusReportType.Local, report=self._local_status)
            self._device.submit_event(status)

    @property
    def _local_status(self) -> bytes:
        return bytes([self.is_tampered, False])  # tamper, power failure

    def close(self) -> None:
        self._cancel_card_read("the bridge is stopping")
        self.port.close()

    def _restart_device(self, key: bytes | None) -> None:
        self._key = key
        self._handshake_count = 0
        self._session_monitor = SecureChannelMonitor()
        mode = osdp.LibFlag.EnforceSecure if key else osdp.LibFlag.InstallMode
        device_info = osdp.PDInfo(
            self._address,
            self._channel,
            key,
            flags=[mode],
            id=self._device_id,
            baud_rate=self.port.baud_rate,
        )
        self._device = osdp.PeripheralDevice(
            device_info, CAPABILITIES, osdp.LogLevel.Warning, self._handle_command
        )

    def _prepare_for_command(self, command: Packet) -> None:
        """Switch candidate keys after a failed handshake, and save any new key in `command`."""
        if command.security_block_type == CHALLENGE and self._key:
            # After a restart, it is unknown whether the panel received the ACK for a new key.
            if self._handshake_count and (
                other_keys := set(self._key_store.candidate_keys) - {self._key}
            ):
                self._cancel_card_read("the panel has another key")
                self._restart_device(other_keys.pop())
            self._handshake_count += 1
        if new_key := self._session_monitor.process_command(command):
            try:
                self._key_store.save_pending_key(new_key)
            except OSError as error:
                log.error("the panel's new key cannot be saved", cause=str(error))

    def _queue_card_read(self, pending_reads: deque[CardRead]) -> None:
        """Queue one card read at a time, so that the channel knows each reply's deadline."""
        expiry_reason = "it expired before the panel polled"
        if self._channel.queued_card_read and self._channel.queued_card_read.is_expired:
            self._cancel_card_read(expiry_reason)
        while pending_reads and pending_reads[0].is_expired:
            card_read = pending_reads.popleft()
            self._delivery_failures.record_failure(card_read.seq, card_read.person, expiry_reason)
        if pending_reads and not self._channel.queued_card_read and self.link_state == "secure":
            self._device.flush_events()
            self._channel.queued_card_read = card_read = pending_reads.popleft()
            if not self._device.submit_event(
                events.CardRead(data=card_read.data, bits=card_read.bit_count)
            ):
                self._cancel_card_read("libosdp refused it")

    def _cancel_card_read(self, reason: str) -> None:
        self._device.flush_events()
        if card_read := self._channel.queued_card_read:
            self._delivery_failures.record_failure(card_read.seq, card_read.person, reason)
            self._channel.queued_card_read = None

    def _handle_command(self, command: osdp.Command) -> osdp.Command | None:
        match command:
            case commands.LED() | commands.Buzzer():
                if self._key:  # commands are unauthenticated while pairing
                    self._on_indicator_command(command)
                return None
            case commands.Status(type=osdp.StatusReportType.Local):
                return commands.Status(type=command.type, report=self._local_status)
            case commands.Status(type=osdp.StatusReportType.Reader):
                return commands.Status(type=command.type, report=bytes(1))
            case commands.Comset() | commands.ComsetDone():
                # Accept only the current settings: others would not survive a restart.
                if (command.address, command.baud_rate) == (self._address, self.port.baud_rate):
                    return None
            case commands.Keyset():
                if self._save_key(command.data):
                    self._pairing_deadline = -math.inf
                    if self._key:
                        self._key = command.data
                    return None
        raise osdp.NakError

    def _save_key(self, key: bytes) -> bool:
        try:
            self._key_store.commit_key(key)
        except OSError as error:
            log.error("the panel's new key was refused: it cannot be saved", cause=str(error))
            return False
        log.info("the panel set a new key", file=str(self._key_store.rotated_key_path))
        return True
