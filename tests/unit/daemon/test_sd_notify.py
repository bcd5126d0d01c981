import socket

import pytest

from rangegate.daemon.system.sd_notify import extend_start_timeout


def test_start_timeout_is_extended_only_while_block_runs(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(5)
        monkeypatch.setenv("NOTIFY_SOCKET", systemd.getsockname())
        with extend_start_timeout(interval_s=0.05):
            messages = [systemd.recv(99) for _ in range(2)]
        assert all(b"EXTEND_TIMEOUT_USEC=300000000" in message for message in messages)
        systemd.settimeout(0.2)
        with pytest.raises(TimeoutError):
            for _ in range(20):  # more than the socket can have queued
                systemd.recv(99)
