"""Test card formats, the Secure Channel base key, grant deadlines and the systemd unit."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.card_reads import CardHolder, CardRead, DeliveryFailures, GrantEncoder
from rangegate.bridges.osdp.channel import DeadlineChannel
from rangegate.bridges.osdp.packets import CommandFilter, build_nak_reply
from rangegate.bridges.osdp.port import SerialPort
from rangegate.bridges.osdp.scbk import BaseKeyStore, create_base_key
from rangegate.common.errors import SetupError
from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client import Received
from rangegate.gallery.errors import RefusedError

BASE_KEY = bytes(range(160, 176))


@pytest.mark.parametrize(
    ("name", "facility", "card", "expected"),
    [
        ("H10301", 1, 1, "80 80 00 80"),
        ("H10301", 123, 45678, "bd d9 37 40"),
        ("H10304", 123, 45678, "00 3d 8b 26 e0"),
        ("H10302", None, 45678, "00 00 0b 26 e0"),
    ],
)
def test_encode_matches_reference_vectors(name, facility, card, expected):
    assert CardFormat(name, facility).encode(card).hex(" ") == expected


@pytest.mark.parametrize(
    ("name", "bit_count", "card_start", "even_end", "odd_start"),
    [("H10301", 26, 9, 13, 13), ("H10304", 37, 17, 19, 18), ("H10302", 37, 1, 19, 18)],
)
@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(data=st.data())
def test_encode_sets_fields_and_parity_and_rejects_out_of_range_cards(
    name, bit_count, card_start, even_end, odd_start, data
):
    card_limit = 2 ** (bit_count - 1 - card_start)
    facility = data.draw(st.integers(0, 2 ** (card_start - 1) - 1))
    card = data.draw(st.integers(0, card_limit - 1))
    card_format = CardFormat(name, None if name == "H10302" else facility)
    bits = "".join(f"{byte:08b}" for byte in card_format.encode(card))
    assert card_format.bit_count == bit_count and "1" not in bits[bit_count:]
    assert int("0" + bits[1:card_start], 2) == facility
    assert int(bits[card_start : bit_count - 1], 2) == card
    assert (bits[:even_end].count("1") % 2, bits[odd_start:].count("1") % 2) == (0, 1)
    for invalid_card in None, -1, card_limit, card_limit + card:
        with pytest.raises(RefusedError):
            card_format.encode(invalid_card)


@pytest.mark.parametrize(
    "format_arguments",
    [("H10301", None), ("H10301", 256), ("H10301", -1), ("H10304", 65536), ("H10302", 0)],
)
def test_invalid_facility_code_raises_setup_error(format_arguments):
    with pytest.raises(SetupError, match="facility"):
        CardFormat(*format_arguments)


@pytest.mark.parametrize(
    ("name", "bit_count", "card_bit_count", "parity_start"),
    [("c1000-35", 35, 20, 2), ("C1000-48", 48, 23, 3)],
)
@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(data=st.data())
def test_corporate_1000_sets_three_parity_bits_and_detects_bit_flips(
    name, bit_count, card_bit_count, parity_start, data
):
    facility = data.draw(st.integers(0, 2 ** (bit_count - card_bit_count - 3) - 1))
    card = data.draw(st.integers(0, 2**card_bit_count - 1))
    card_format = CardFormat(name, facility)
    value = int.from_bytes(card_format.encode(card)) >> (-bit_count % 8)
    assert (value >> 1) % 2 ** (bit_count - 3) == facility << card_bit_count | card
    bits = [int(bit) for bit in f"{value:0{bit_count}b}"]
    covered_indices = [
        index for index in range(parity_start, bit_count - 1) if (index - parity_start) % 3 < 2
    ]
    assert (bits[1] + sum(bits[index] for index in covered_indices)) % 2 == 0
    assert (bits[-1] + sum(bits[index - 1] for index in covered_indices)) % 2 == 1
    assert sum(bits) % 2 == 1
    assert card_format.decode(card_format.encode(card), bit_count) == card
    corrupted = (value ^ 1 << data.draw(st.integers(0, bit_count - 1))) << (-bit_count % 8)
    with pytest.raises(RefusedError):
        card_format.decode(corrupted.to_bytes((bit_count + 7) // 8), bit_count)


def test_custom_format_is_loaded_from_toml_and_validated(tmp_path):
    assert CardFormat("raw32", None).encode(0xDEADBEEF).hex() == "deadbeef"
    format_file = tmp_path / "own.TOML"
    layout = '\ufeffbits = 8\r\nfacility = "1 - 2"\r\ncard = "3-6, 7"\r\n'
    format_file.write_text(layout + 'parity = [{bit = 8, kind = "odd", over = "1-7"}]')
    assert CardFormat(str(format_file), 2).encode(5) == bytes([0b10_00101_0])
    for parity, expected_message in ("", "exactly once"), ("7-1", "rising"), ("1-8", "not yet set"):
        format_file.write_text(
            layout + (parity and f'parity = [{{bit=8, kind="odd", over="{parity}"}}]')
        )
        with pytest.raises(SetupError, match=expected_message):
            CardFormat(str(format_file), 2)
    with pytest.raises(SetupError, match="C1000-35"):
        CardFormat("corporate", 1)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    noise=st.lists(st.sampled_from([b"S", b"\0", b"\x08", b"\x7f"]) | st.binary()), data=st.data()
)
def test_command_filter_extracts_command_from_noise_at_any_split(noise, data):
    addressed_frame, foreign_frame = (
        build_nak_reply(bytes([0xFF, 0x53, address, 0, 0, 1])) for address in (0, 1)
    )
    bus_data = b"".join(noise) + foreign_frame + addressed_frame
    split_index = data.draw(st.integers(0, len(bus_data) - 1))
    command_filter = CommandFilter(0)
    command_filter.extract_latest_command(bus_data[:split_index])
    assert command_filter.extract_latest_command(bus_data[split_index:]).frame == addressed_frame
    assert command_filter.extract_latest_command(foreign_frame) is None


def write_key_file(directory, text, mode=0o600):
    (directory / "scbk").write_bytes(text.encode())
    (directory / "scbk").chmod(mode)
    return directory / "scbk"


@pytest.mark.parametrize(
    "text", [f"\ufeff{BASE_KEY.hex().upper()}\r\n\r\n", BASE_KEY.hex(" "), BASE_KEY.hex(":")]
)
def test_key_file_accepts_bom_uppercase_and_separators(tmp_path, text):
    assert BaseKeyStore(write_key_file(tmp_path, text)).current_key == BASE_KEY


@pytest.mark.parametrize(
    ("text", "mode", "expected_message"),
    [
        (b"0123456789:;<=>?".hex(), 0o600, "everybody knows"),
        ("0" * 32, 0o600, "everybody knows"),
        (BASE_KEY.hex()[:-1], 0o600, "32 hex digits"),
        (BASE_KEY.hex(), 0o640, "chmod 600"),
    ],
)
def test_invalid_key_is_rejected_without_disclosure(tmp_path, text, mode, expected_message):
    with pytest.raises(SetupError, match=expected_message) as error_info:
        BaseKeyStore(write_key_file(tmp_path, text, mode))
    assert text not in str(error_info.value)


def test_rotated_key_persists_until_configured_key_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    with pytest.raises(SetupError, match="Secure Channel is required"):
        BaseKeyStore(None)
    credential = write_key_file(tmp_path, BASE_KEY.hex(), 0o440)
    (tmp_path / "state").mkdir()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    for rotated_key in BASE_KEY[::-1], bytes(range(16)):
        BaseKeyStore(None).commit_key(rotated_key)
        assert BaseKeyStore(None).current_key == rotated_key
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "state").iterdir()] == [0o600]
    credential.unlink()
    create_base_key(credential)
    assert BaseKeyStore(None).current_key.hex() == credential.read_text().strip()


def test_backward_clock_step_does_not_extend_grant_deadline():
    origin_fields = {
        "epoch": "e",
        "seq": 1,
        "checkpoint": "lobby",
        "source": "live",
        "delivery": "live",
    }
    decision_fields = {"decision": "accept", "person": "ada", "card": 1, "reason": "match"}
    scan_fields = {"id": "1", "scan": "1", "stage": None, "hint": None, "elapsed_ms": 1}
    accept = Received(
        time=get_current_timestamp(3600),
        expires=get_current_timestamp(3603),
        **origin_fields,
        **decision_fields,
        **scan_fields,
    )
    encoder = GrantEncoder("lobby", CardFormat("H10301", 1), accept_replay=False)
    deadline = encoder.validate_grant(accept)
    assert deadline - time.monotonic() == pytest.approx(3, abs=0.5)


def test_withheld_reply_does_not_inherit_next_grant_deadline():
    expired_frame, valid_frame = (
        bytes.fromhex(f"ff 53 80 0900 0d 0218 50 {body} 0000") for body in ("01", "02")
    )
    unencrypted_frame = bytes.fromhex("ff 53 80 0700 05 50 03 0000")
    panel_descriptor, reader_descriptor = os.openpty()
    port = SerialPort(os.ttyname(reader_descriptor), 9600)
    port.ensure_open()
    channel = DeadlineChannel(port, DeliveryFailures())

    def transmit_frame(frame, ttl_s=None):
        if ttl_s is not None:
            channel.queued_card_read = CardRead(
                seq=1,
                person=CardHolder("p_1", "ada"),
                data=b"",
                bit_count=26,
                deadline=time.monotonic() + ttl_s,
            )
        assert channel.write(frame) == len(frame)
        return os.read(panel_descriptor, 100)

    assert (
        transmit_frame(expired_frame, ttl_s=0)
        == transmit_frame(expired_frame, ttl_s=60)
        == build_nak_reply(expired_frame)
    )
    assert transmit_frame(valid_frame) == transmit_frame(valid_frame) == valid_frame
    assert transmit_frame(expired_frame) == build_nak_reply(expired_frame)
    assert transmit_frame(unencrypted_frame, ttl_s=60) == build_nak_reply(unencrypted_frame)
    port.close()
    os.close(panel_descriptor)
    os.close(reader_descriptor)


def test_systemd_unit_is_valid_and_sandboxed(tmp_path):
    source = Path(__file__).parents[3] / "systemd/rangegate-osdp@.service"
    unit = shutil.copy(source, tmp_path / "rangegate-osdp@lobby.service")
    for arguments in ["verify"], ["security", "--offline=true"]:
        result = subprocess.run(
            ["systemd-analyze", *arguments, unit], capture_output=True, text=True
        )
        assert result.returncode == 0 and "rangegate" not in result.stderr, result.stderr
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", result.stdout)[1]) <= 2.0
    assert "char-tty?*" in result.stdout
