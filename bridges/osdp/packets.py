"""Parse and build OSDP packets in their wire format."""

import binascii
from dataclasses import dataclass

MARK_BYTE, START_OF_MESSAGE, BROADCAST_ADDRESS = b"\xff", 0x53, 0x7F
HEADER_BYTES = 5  # start of message, address, length (2 bytes), control
MAX_PACKET_BYTES = 1440  # the standard's limit
SEQUENCE_MASK, CRC_FLAG, SECURITY_BLOCK_FLAG = 0x03, 0x04, 0x08  # in the control byte
CRC_SEED = 0x1D0F
NAK_NOT_SECURE = b"\x41\x06"  # osdp_NAK: the conditions for Secure Channel are not met


@dataclass(frozen=True)
class Packet:
    frame: bytes  # may begin with MARK_BYTE

    @property
    def content(self) -> bytes:
        """The frame without the mark byte and without the CRC or checksum."""
        unmarked = self.frame.removeprefix(MARK_BYTE)
        return unmarked[: -2 if unmarked[HEADER_BYTES - 1] & CRC_FLAG else -1]

    @property
    def security_block_type(self) -> int | None:
        """The type of the security block, or None if there is none."""
        return self.content[HEADER_BYTES + 1] if self._security_block_length else None

    @property
    def message(self) -> bytes:
        """The command or reply code, which is never encrypted, then the data and any MAC."""
        return self.content[HEADER_BYTES + self._security_block_length :]

    @property
    def _security_block_length(self) -> int:
        has_security_block = self.content[HEADER_BYTES - 1] & SECURITY_BLOCK_FLAG
        return (
            self.content[HEADER_BYTES]
            if has_security_block and self.content[HEADER_BYTES + 1 :]
            else 0
        )


def build_nak_reply(frame: bytes) -> bytes:
    """Build an osdp_NAK that replaces the reply `frame` and requests a new session.

    A panel that gets no reply marks the reader offline; libosdp's does so for five minutes.
    """
    start, address, _, _, control = frame.removeprefix(MARK_BYTE)[:HEADER_BYTES]
    length = HEADER_BYTES + len(NAK_NOT_SECURE) + 2
    content = (
        bytes([start, address, length, 0, control & SEQUENCE_MASK | CRC_FLAG]) + NAK_NOT_SECURE
    )
    return (
        (MARK_BYTE if frame.startswith(MARK_BYTE) else b"") + content + _compute_checksum(content)
    )


def _compute_checksum(content: bytes) -> bytes:
    if content[HEADER_BYTES - 1] & CRC_FLAG:
        return binascii.crc_hqx(content, CRC_SEED).to_bytes(2, "little")
    return bytes([-sum(content) % 256])


class CommandFilter:
    """Extract the commands for one address from the traffic on a multi-drop bus.

    libosdp skips only one packet for another address per refresh, so it would lag on a busy bus.
    """

    def __init__(self, address: int) -> None:
        self._addresses = (address, BROADCAST_ADDRESS)
        self._buffer = b""

    def extract_latest_command(self, data: bytes) -> Packet | None:
        """Buffer `data` and return the last complete command, if any.

        The panel has timed out on earlier commands, and a reply to one would collide.
        """
        buffer = self._buffer + data
        latest_command = None
        start = consumed_length = 0
        while 0 <= (start := buffer.find(START_OF_MESSAGE, start)) < len(buffer) - HEADER_BYTES:
            end = start + int.from_bytes(buffer[start + 2 : start + 4], "little")
            if buffer[start + 1] in self._addresses and start + HEADER_BYTES + 1 < end <= len(
                buffer
            ):
                mark_length = 1 if buffer[:start].endswith(MARK_BYTE) else 0
                packet = Packet(buffer[start - mark_length : end])
                content = packet.content
                if (
                    len(content) > HEADER_BYTES
                    and content + _compute_checksum(content) == buffer[start:end]
                ):
                    latest_command = packet
                    consumed_length = end
                    start = end - 1
            start += 1
        self._buffer = buffer[consumed_length:][-MAX_PACKET_BYTES:]
        return latest_command
