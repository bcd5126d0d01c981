"""Wiegand card formats: bit layouts, and the encoding and decoding of card numbers."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from rangegate.common.errors import SetupError
from rangegate.common.files import read_toml
from rangegate.gallery.errors import RefusedError

BUILTIN_FORMATS_PATH = Path(__file__).parent / "data/formats.toml"
MAX_CARD_BITS = 63  # the gallery stores a signed 64-bit integer


def parse_bit_positions(text: str) -> list[int]:
    """Return the 0-based positions for `text`, a list of 1-based bits such as "2-4, 7"."""
    positions: list[int] = []
    for part in re.findall(r"[^\s,;]+", re.sub(r"\s*-\s*", "-", text)):
        match = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{part!r} is not a bit, or a rising range such as 2-9")
        positions += range(int(match[1]) - 1, int(match[2] or match[1]))
    return positions


class ParityBit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bit: int
    kind: Literal["even", "odd"]
    over: str


class CardLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bits: Annotated[int, Meta(ge=1, le=512)]  # libosdp's limit
    card: str
    facility: str = ""
    parity: tuple[ParityBit, ...] = ()

    def __post_init__(self) -> None:
        assigned_bits = parse_bit_positions(self.facility) + parse_bit_positions(self.card)
        for parity in self.parity:
            if not set(parse_bit_positions(parity.over)) <= set(assigned_bits):
                raise ValueError(f"parity bit {parity.bit} covers a bit that is not yet set")
            assigned_bits.append(parity.bit - 1)
        if sorted(assigned_bits) != list(range(self.bits)):
            raise ValueError(f"each bit from 1 to {self.bits} must be used exactly once")
        if not 0 < len(parse_bit_positions(self.card)) <= MAX_CARD_BITS:
            raise ValueError(f"`card` must have 1 to {MAX_CARD_BITS} bits")


def load_card_layout(name: str) -> CardLayout:
    """Load the built-in format `name`, or the TOML file at that path."""
    builtin_formats = read_toml(BUILTIN_FORMATS_PATH)
    if name.upper() not in builtin_formats and not name.lower().endswith(".toml"):
        raise SetupError(
            f"--format must be {', '.join(builtin_formats)} or a .toml file, not {name}"
        )
    try:
        return msgspec.convert(
            builtin_formats.get(name.upper()) or read_toml(Path(name)), CardLayout
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"card format {name}: {error}".replace("`$.", "`")) from error


class CardFormat:
    """A codec for card numbers, with one layout and the site's facility code."""

    def __init__(self, name: str, facility: int | None) -> None:
        layout = load_card_layout(name)
        self.bit_count = layout.bits
        self._name = name
        self._facility = facility or 0
        self._facility_positions = parse_bit_positions(layout.facility)
        self._card_positions = parse_bit_positions(layout.card)
        self._parity_bits = [(parity, parse_bit_positions(parity.over)) for parity in layout.parity]
        facility_limit = 1 << len(self._facility_positions)
        if not self._facility_positions and facility is not None:
            raise SetupError(f"{name} has no facility code; drop --facility")
        if self._facility_positions and (facility is None or facility not in range(facility_limit)):
            raise SetupError(f"{name} needs a --facility from 0 to {facility_limit - 1}")

    def encode(self, card: int | None) -> bytes:
        """Encode `card`, most significant bit first, zero-padded at the end to whole bytes."""
        card_limit = 1 << len(self._card_positions)
        if card is None:
            raise RefusedError("no card is assigned; use `rangegate rules PERSON --card NUMBER`")
        if card not in range(card_limit):
            # A truncated number would be another person's card.
            raise RefusedError(f"the card does not fit {self._name}: 0 to {card_limit - 1}")
        bits = [0] * (self.bit_count + -self.bit_count % 8)
        for value, positions in (
            (self._facility, self._facility_positions),
            (card, self._card_positions),
        ):
            for power, position in enumerate(reversed(positions)):
                bits[position] = value >> power & 1
        for parity, covered_positions in self._parity_bits:
            one_count = sum(bits[position] for position in covered_positions)
            bits[parity.bit - 1] = (one_count + (parity.kind == "odd")) % 2
        return int("".join(map(str, bits)), 2).to_bytes(len(bits) // 8)

    def decode(self, data: bytes, bit_count: int) -> int:
        """Return the card number. Raises RefusedError unless it encodes to the bits of `data`."""
        if bit_count != self.bit_count or 8 * len(data) < bit_count:
            raise RefusedError(f"it has {bit_count} bits, and {self._name} has {self.bit_count}")
        bit_string = _format_bits(data)[:bit_count]
        card = int("".join(bit_string[position] for position in self._card_positions), 2)
        facility_bits = "".join(bit_string[position] for position in self._facility_positions)
        if int("0" + facility_bits, 2) != self._facility:
            raise RefusedError("it has another facility code")
        if bit_string != _format_bits(self.encode(card))[:bit_count]:
            raise RefusedError("its parity is wrong")
        return card


def _format_bits(data: bytes) -> str:
    return "".join(f"{byte:08b}" for byte in data)
