"""The worker pool, with real processes."""

import os
import signal
import threading

import pytest

from rangegate.common.process_pool import map_in_processes


def test_closure_results_are_in_index_order():
    offset = 7
    assert map_in_processes(lambda index: index + offset, 500, "") == list(range(7, 507))


def test_worker_exception_reaches_caller():
    with pytest.raises(ZeroDivisionError):
        map_in_processes(lambda index: 1 / (index - 3), 8, "")


def test_dead_worker_raises_instead_of_hanging():
    def kill_worker(index):
        if index == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ChildProcessError, match="died during 'Matching'"):
        map_in_processes(kill_worker, 8, "Matching")


def test_worker_does_not_inherit_lock_held_by_parent(monkeypatch):
    monkeypatch.setattr(threading, "held_lock", lock := threading.Lock(), raising=False)
    with lock:
        assert map_in_processes(lambda _: hasattr(threading, "held_lock"), 2, "") == [False] * 2
