"""Enforce card read deadlines at the serial port.

libosdp queues a card read until it is polled, and retransmits its last reply whenever the panel
repeats a command, with no time limit. Only the channel can apply a deadline to both.
"""

import math
import time

import osdp
import structlog

from rangegate.bridges.osdp.card_reads import CardRead, DeliveryFailures
from rangegate.bridges.osdp.packets import Packet, build_nak_reply
from rangegate.bridges.osdp.port import SerialPort

ENCRYPTED_REPLY = 0x18  # SCS_18
CARD_REPLY = b"\x50"  # osdp_RAW

log = structlog.get_logger()


class DeadlineChannel(osdp.Channel):
    """Send a card read only encrypted, before its deadline, and as one retransmittable reply."""

    def __init__(self, port: SerialPort, delivery_failures: DeliveryFailures) -> None:
        self.pending_command = b""  # the command that libosdp reads next
        self.replies: list[Packet] = []  # written by libosdp, consumed by the caller
        self.queued_card_read: CardRead | None = None  # held by libosdp for the next poll
        self.last_reply_at = self.last_card_sent_at = -math.inf
        self._port, self._delivery_failures = port, delivery_failures
        self._last_card_frame = b""
        self._last_card_read: CardRead | None = None  # encoded in _last_card_frame

    def read(self, max_bytes: int) -> bytes:
        data = self.pending_command[:max_bytes]
        self.pending_command = self.pending_command[max_bytes:]
        return data

    def write(self, buf: bytes) -> int:
        self.last_reply_at = time.monotonic()
        self.replies.append(reply := Packet(bytes(buf)))
        if reply.message.startswith(CARD_REPLY):
            self._send_card(reply.frame, is_encrypted=reply.security_block_type == ENCRYPTED_REPLY)
        else:
            self._port.write(buf)
        return len(buf)  # libosdp retries a partial write

    def flush(self) -> None:
        """Do nothing: the port is drained as soon as data arrives."""

    def _send_card(self, frame: bytes, *, is_encrypted: bool) -> None:
        is_first_transmission = frame != self._last_card_frame
        if is_first_transmission:
            # Bind the frame to its card read even if it is withheld. Otherwise a retransmission
            # would be checked against the next card read's deadline.
            self._last_card_frame = frame
            self._last_card_read = self.queued_card_read
            self.queued_card_read = None
        card_read = self._last_card_read
        log_fields = {"seq": card_read.seq, "person_id": card_read.person.id} if card_read else {}
        if card_read is None or card_read.is_expired or not is_encrypted:
            self._port.write(build_nak_reply(frame))
            log.warning("a card read was withheld; asking for a new session", **log_fields)
            if is_first_transmission and card_read:
                self._delivery_failures.record_failure(
                    card_read.seq, card_read.person, "it was withheld"
                )
        elif self._port.write(frame):
            self.last_card_sent_at = time.monotonic()
            log.info("card sent" if is_first_transmission else "card reply repeated", **log_fields)
            self._delivery_failures.record_success(card_read.seq, card_read.person)
        else:
            self._delivery_failures.record_failure(
                card_read.seq, card_read.person, "the port failed"
            )
