"""Runs the OSDP bridge in a subprocess, with libosdp's control panel on a pseudo-terminal."""

import os
import subprocess
import time
import tty
from contextlib import suppress

import osdp

from tests.support.cli import CLI_COMMAND, parse_json_lines
from tests.support.waiting import wait_until

ENCRYPTED_CARD_READ_MARKER = b"\x02\x18\x50"  # an encrypted osdp_RAW


class PtyChannel(osdp.Channel):
    """The master side of a pseudo-terminal. `port` is a symbolic link to the slave side."""

    def __init__(self, port):
        self.port = port
        self.drop_next_card_read = False
        self.connect()

    def connect(self):
        self.descriptors = master, slave = os.openpty()
        tty.setraw(slave)
        os.set_blocking(master, False)
        self.port.symlink_to(os.ttyname(slave))

    def disconnect(self):
        descriptors, self.descriptors = self.descriptors, ()
        self.port.unlink(missing_ok=True)
        for descriptor in descriptors:
            os.close(descriptor)

    def read(self, max_bytes):
        with suppress(OSError, IndexError):
            received = os.read(self.descriptors[0], max_bytes)
            if not (self.drop_next_card_read and ENCRYPTED_CARD_READ_MARKER in received):
                return received
            self.drop_next_card_read = False
        return b""

    def write(self, buf):
        with suppress(OSError, IndexError):
            os.write(self.descriptors[0], buf)
        return len(buf)

    def flush(self):
        self.read(4096)


class OsdpPanel:
    """A `rangegate osdp` process (`bridge`) and the control panel that polls it (`controller`)."""

    BASE_KEY = bytes(range(100, 116))

    def __init__(self, exit_stack, directory, arguments, environment):
        self.channel = PtyChannel(directory / "tty")
        exit_stack.callback(self.channel.disconnect)
        self.controller = None
        self.key_path = directory / "scbk"
        self.key_path.touch(0o600)
        self.key_path.write_text(self.BASE_KEY.hex())
        link_options = ["--port", self.channel.port, "--scbk-file", self.key_path]
        self._command = [*CLI_COMMAND, "osdp", *link_options, *arguments]
        self._log_path = directory / "log"
        self._exit_stack = exit_stack
        self._environment = os.environ | environment
        self.start_bridge()
        exit_stack.callback(self.stop_controller)

    def start_bridge(self):
        with self._log_path.open("w") as log_file:
            self.bridge = subprocess.Popen(self._command, stderr=log_file, env=self._environment)
        self._exit_stack.enter_context(self.bridge)
        self._exit_stack.callback(self.bridge.kill)
        self.wait_for_log(event="link")

    @property
    def log(self):
        """The complete lines of the bridge's log."""
        return parse_json_lines(self._log_path.read_text().rpartition("\n")[0])

    def wait_for_log(self, start_index=0, **fields):
        """Wait for a log line at or after `start_index` that contains `fields`."""

        def is_logged():
            return any(fields.items() <= line.items() for line in self.log[start_index:])

        with suppress(AssertionError):  # the assertion below reports a timeout with the log
            wait_until(lambda: is_logged() or self.bridge.poll() is not None, timeout_s=20)
        assert is_logged(), f"no line with {fields} in {self.log}"

    def start_controller(self, key=BASE_KEY, pairing=False):
        """Start or restart the control panel. With `pairing`, it may install `key`."""
        self.stop_controller()
        self.channel.flush()
        flags = [osdp.LibFlag.EnforceSecure] if key and not pairing else []
        reader = osdp.PDInfo(0, self.channel, key, flags=flags)
        self.controller = osdp.ControlPanel([reader], osdp.LogLevel.Emergency)
        self.controller.start()

    def stop_controller(self):
        if self.controller:
            self.controller.teardown()
            self.controller = None

    def collect_card_reads(self, timeout_s, max_count=None):
        """Return up to `max_count` card reads that are queued or arrive within `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        card_reads = []
        while len(card_reads) != max_count:
            event = self.controller.get_event(0, max(deadline - time.monotonic(), 0))
            if not event:
                break
            if isinstance(event, osdp.events.CardRead):
                card_reads.append(event)
        return card_reads
