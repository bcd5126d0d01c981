"""Erasure, expiry and the size limit of recordings."""

import random

from rangegate.gallery.access.rules import Rules
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.store import Store, create_store


def test_erasure_removes_wrapped_keys_and_preserves_other_recordings(tmp_path):
    create_store(tmp_path)
    rng, frames, wrapped_keys = random.Random(0), {}, {}
    with Store(tmp_path) as store:
        store.database.run("PRAGMA synchronous = OFF")
        people = [store.people.add_person(f"p{index}", Rules()) for index in range(40)]
        for _ in range(400):
            frame = rng.randbytes(rng.randrange(1, 3000))
            recording_id = store.recordings.append_frame(None, frame, [rng.choice(people).row_id])
            frames[recording_id] = frame
            [(wrapped_keys[recording_id],)] = store.database.run(
                "SELECT sealed_key FROM recordings JOIN recording_keys USING (slot) WHERE id = ?",
                recording_id,
            )
            if rng.random() < 0.1:
                store.recordings.erase_for_person(rng.choice(people).id)
        store.recordings.enforce_size_limit(200_000)
        retained_recordings = store.recordings.list_recordings()
        assert 190_000 < sum(recording.bytes for recording in retained_recordings) <= 200_000
        assert all(
            list(store.recordings.iter_frames(recording.id)) == [frames[recording.id]]
            for recording in retained_recordings
        )
        store.database.truncate_wal()
        database_bytes = (tmp_path / "gallery.db").read_bytes()
        assert {
            recording_id for recording_id, key in wrapped_keys.items() if key in database_bytes
        } == {recording.id for recording in retained_recordings}


def test_recordings_expire_and_removed_person_is_not_recorded(tmp_path):
    create_store(tmp_path)
    with Store(tmp_path) as store:
        ada = store.people.save_enrollment("ada", b"face", IndexFeatures("v", b"s"), 1, None)
        expired_id, current_id, ada_recording_id = (
            store.recordings.append_frame(None, b"frame", []) for _ in range(3)
        )
        store.database.run("UPDATE recordings SET time = '2020-01-01' WHERE id = ?", expired_id)
        store.people.remove_person("ada")  # between the decision and the write of its frame
        store.recordings.append_frame(ada_recording_id, b"frame", [ada.row_id])
        while store.purge_expired_batch():
            pass
        assert [recording.id for recording in store.recordings.list_recordings()] == [current_id]
