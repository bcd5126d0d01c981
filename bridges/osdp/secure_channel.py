"""Passively track libosdp's Secure Channel session, to extract the key in an `osdp_KEYSET`.

libosdp acknowledges a new key, but reports it only after the next handshake. A restart in between
would leave the panel with a key that was never saved. This module does not affect what is sent.
"""

from collections.abc import Iterable

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from rangegate.bridges.osdp.packets import Packet

CHALLENGE, SERVER_CRYPTOGRAM, INITIAL_RMAC = 0x11, 0x13, 0x14  # security blocks of the handshake
MAC_BLOCK_TYPES, ENCRYPTED_COMMAND = range(0x15, 0x19), 0x17
KEYSET, KEYSET_HEADER = b"\x75", b"\x01\x10"  # a base key, of 16 bytes
# Derivation labels of the session keys.
ENC_KEY_LABEL, MAC1_KEY_LABEL, MAC2_KEY_LABEL = b"\x01\x82", b"\x01\x01", b"\x01\x02"
BLOCK_BYTES, MAC_BYTES = 16, 4


class SecureChannelMonitor:
    def __init__(self) -> None:
        self._challenge = self._server_cryptogram = self._last_mac = b""
        self._session_keys: dict[bytes, bytes] = {}

    def process_command(self, packet: Packet) -> bytes | None:
        """Return the new base key if `packet` is an authentic `osdp_KEYSET`, otherwise None."""
        if packet.security_block_type == CHALLENGE:
            self._session_keys, self._challenge = {}, packet.message[1:7]
        elif packet.security_block_type == SERVER_CRYPTOGRAM:
            self._server_cryptogram = packet.message[1:]
        iv = bytes(byte ^ 0xFF for byte in self._last_mac)
        if self._verify_mac(packet) and packet.security_block_type == ENCRYPTED_COMMAND:
            code, data = packet.message[:1], packet.message[1:-MAC_BYTES]
            if code == KEYSET and len(data) == 2 * BLOCK_BYTES:
                plaintext = (
                    _create_cipher(self._session_keys[ENC_KEY_LABEL], iv).decryptor().update(data)
                )
                return plaintext[2:18] if plaintext.startswith(KEYSET_HEADER) else None
        return None

    def process_reply(self, packet: Packet, base_keys: Iterable[bytes]) -> bytes | None:
        """If `packet` completes a handshake, return the one of `base_keys` that it used."""
        if (
            packet.security_block_type == INITIAL_RMAC
            and len(self._server_cryptogram) == BLOCK_BYTES
        ):
            for base_key in base_keys:
                session_keys = {
                    label: _encrypt_blocks(
                        base_key, (label + self._challenge).ljust(BLOCK_BYTES, b"\0")
                    )
                    for label in (ENC_KEY_LABEL, MAC1_KEY_LABEL, MAC2_KEY_LABEL)
                }
                mac = _encrypt_blocks(
                    session_keys[MAC2_KEY_LABEL],
                    _encrypt_blocks(session_keys[MAC1_KEY_LABEL], self._server_cryptogram),
                )
                if mac == packet.message[1:]:
                    self._session_keys, self._last_mac = session_keys, mac
                    return base_key
        self._verify_mac(packet)
        return None

    def _verify_mac(self, packet: Packet) -> bool:
        """Verify `packet` and advance the MAC chain, so that a forged or replayed packet fails."""
        if not self._session_keys or packet.security_block_type not in MAC_BLOCK_TYPES:
            return False
        mac_input = packet.content[:-MAC_BYTES]
        if len(mac_input) % BLOCK_BYTES:
            mac_input += b"\x80" + bytes(-(len(mac_input) + 1) % BLOCK_BYTES)
        cbc_output = self._last_mac + _encrypt_blocks(
            self._session_keys[MAC1_KEY_LABEL], mac_input[:-BLOCK_BYTES], self._last_mac
        )
        mac = _encrypt_blocks(
            self._session_keys[MAC2_KEY_LABEL], mac_input[-BLOCK_BYTES:], cbc_output[-BLOCK_BYTES:]
        )
        if is_authentic := packet.content.endswith(mac[:MAC_BYTES]):
            self._last_mac = mac
        return is_authentic


def _create_cipher(key: bytes, iv: bytes) -> Cipher[modes.CBC]:
    return Cipher(algorithms.AES(key), modes.CBC(iv))


def _encrypt_blocks(key: bytes, blocks: bytes, iv: bytes = bytes(BLOCK_BYTES)) -> bytes:
    return _create_cipher(key, iv).encryptor().update(blocks)
