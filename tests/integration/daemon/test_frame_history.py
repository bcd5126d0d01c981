"""The digests of live frames are all retained, at a small cost in writes."""

import os
import stat
from contextlib import suppress

import numpy as np
import pytest

from rangegate.daemon.pipeline import frame_history
from rangegate.daemon.pipeline.frame_history import JOURNAL_CAPACITY, JOURNAL_FILE, FrameHistory
from rangegate.gallery.sqlite import frame_digests
from rangegate.gallery.sqlite.database import DiskError
from rangegate.gallery.sqlite.store import Store, create_store


@pytest.fixture
def store(tmp_path):
    create_store(tmp_path)
    with Store(tmp_path) as store:
        yield store


@pytest.mark.parametrize("seed", range(3))
def test_every_digest_survives_restarts_and_index_rebuilds(store, monkeypatch, seed):
    monkeypatch.setattr(frame_history, "MAX_UNINDEXED_CHANGES", 20)
    rng, history, added = np.random.default_rng(seed), FrameHistory(store), []
    actions = ["add_to_journal", "add_durably", "commit_journal", "refresh_index", "restart"]
    for action in rng.choice(actions, 400, p=[0.88, 0.03, 0.01, 0.04, 0.04]):
        if action == "restart":
            history = FrameHistory(store)
        elif action.startswith("add"):
            added.append(rng.bytes(16))
            assert added[-1] not in history
            getattr(history, action)(added[-1])
        else:
            getattr(history, action)()
    assert all(digest in history and digest in FrameHistory(store) for digest in added)
    assert stat.S_IMODE((store.state_directory / JOURNAL_FILE).stat().st_mode) == 0o600


def test_truncated_journal_loses_only_its_last_digest(store):
    history = FrameHistory(store)
    digests = [bytes([index]) * 16 for index in range(3)]
    for digest in digests[:2]:
        history.add_to_journal(digest)
    os.truncate(store.state_directory / JOURNAL_FILE, 20)
    FrameHistory(store).add_to_journal(digests[2])
    assert [digest in FrameHistory(store) for digest in digests] == [True, False, True]


def test_unwritable_journal_is_an_error_and_the_digest_is_kept_in_memory(store):
    history, digest = FrameHistory(store), b"d" * 16
    (store.state_directory / JOURNAL_FILE).symlink_to("/dev/full")
    with pytest.raises(DiskError, match="No space left"):
        history.add_to_journal(digest)
    assert digest in history
    with suppress(DiskError):  # a device cannot be truncated
        history.commit_journal()
    assert list(store.frame_digests.iter_chunks()) == [digest]


def test_purged_digests_leave_memory(store, monkeypatch):
    monkeypatch.setattr(frame_digests, "MAX_FRAME_DIGESTS", 0)
    history, digest = FrameHistory(store), b"d" * 16
    history.add_durably(digest)
    store.purge_expired_batch()
    history.refresh_index()
    assert digest not in history


def test_log_growth_per_digest_is_independent_of_the_history_size(store):
    rng = np.random.default_rng(0)
    with store.database.transaction():
        for _ in range(2000):
            store.frame_digests.append_batch(rng.bytes(16 * JOURNAL_CAPACITY))
    assert store.database.truncate_wal()
    history, digest_count = FrameHistory(store), 20 * JOURNAL_CAPACITY
    for _ in range(digest_count):
        history.add_to_journal(rng.bytes(16))
    assert 16 < (store.state_directory / "gallery.db-wal").stat().st_size / digest_count < 300
