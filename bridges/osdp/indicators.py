"""Track the LED and buzzer state that results from the panel's commands."""

import math
import time

import osdp
from osdp import commands

TICK_S = 0.1  # the time unit of LED and buzzer commands
MIN_BUZZER_DURATION_S = 0.3  # a shorter beep would end before it was reported to a display


class IndicatorState:
    def __init__(self) -> None:
        # Both are keyed by LED number. Permanent commands are replayed when a reader reconnects.
        self.permanent_led_commands: dict[int, commands.LED] = {}
        self._temporary_colors: dict[int, tuple[osdp.LEDColor, float]] = {}  # (color, expires_at)
        self._buzzer_off_at = -math.inf

    def apply_command(self, command: commands.LED | commands.Buzzer) -> None:
        now = time.monotonic()
        if isinstance(command, commands.Buzzer):
            tick_count = (command.on_count + command.off_count) * (command.rep_count or math.inf)
            is_tone = command.control_code == osdp.BuzzerControlCode.DefaultTone
            self._buzzer_off_at = (
                now + max(tick_count * TICK_S, MIN_BUZZER_DURATION_S)
                if is_tone and command.on_count
                else -math.inf
            )
            return
        led_number = command.led_number
        temporary, permanent = command.temporary, command.permanent
        if permanent and permanent.control_code == osdp.PermanentLEDControlCode.Set:
            self.permanent_led_commands[led_number] = commands.LED(
                led_number=led_number, permanent=permanent
            )
        if temporary and temporary.control_code == osdp.TemporaryLEDControlCode.Set:
            self._temporary_colors[led_number] = (
                temporary.on_color,
                now + temporary.timer_count * TICK_S,
            )
        elif temporary and temporary.control_code == osdp.TemporaryLEDControlCode.Cancel:
            self._temporary_colors.pop(led_number, None)

    @property
    def led_color(self) -> str | None:
        """The color for a display's single LED. A temporary color, the card response, wins."""
        now = time.monotonic()
        temporary_colors = {
            led_number: color
            for led_number, (color, expires_at) in self._temporary_colors.items()
            if now < expires_at
        }
        permanent_colors = [
            command.permanent.on_color
            for led_number, command in sorted(self.permanent_led_commands.items())
            if command.permanent and led_number not in temporary_colors
        ]
        lit_colors = [
            color
            for color in (*temporary_colors.values(), *permanent_colors)
            if color != osdp.LEDColor.Black
        ]
        return lit_colors[0].name.lower() if lit_colors else None

    @property
    def is_buzzer_on(self) -> bool:
        return time.monotonic() < self._buzzer_off_at
