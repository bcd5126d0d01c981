"""The audit log, retention, backup and restore."""

import csv
import io
import json
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from rangegate.cli.main import rangegate
from rangegate.common.errors import SetupError
from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.repositories import audit
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.clients import Client
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store

FORMAT_1 = Path(__file__).parents[2] / "fixtures/format1"
EXPIRED_TIMESTAMP = "2021-01-01T00:00:00.000Z"


@pytest.fixture
def store(tmp_path):
    create_store(tmp_path / "state")
    with Store(tmp_path / "state") as store:
        for name in "ada", "bob", "=eve":
            enroll_person(store, name)
        yield store


@pytest.fixture
def backup_path(store, tmp_path):
    change_rules(store, "bob", card=1)
    store.clients.add_client(Client("panel", frozenset({"read"}), public_key="k"))
    store.recordings.append_frame(None, b"frame", [])
    write_backup(store, tmp_path / "backup")
    return tmp_path / "backup"


def enroll_person(store, name, **options):
    return store.people.save_enrollment(
        name, name.encode() * 3000, IndexFeatures("v", b"s"), 1, None, **options
    )


def change_rules(store, name, **rules):
    person = store.people.find_person(name)
    store.people.set_rules({person: person.rules._replace(**rules)})


def snapshot_people(store):
    return {
        person.name: (
            person.rules,
            person.consent,
            store.people.templates.read_template(person.row_id),
        )
        for person in store.people.list_people()
    }


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def purge_all_expired(store):
    while store.purge_expired_batch():
        pass


@pytest.fixture
def aged_store(tmp_path, monkeypatch):
    """Yield a store with 250 expired audit records (one dated in 2999), then a current one."""
    monkeypatch.setattr(audit, "AUDIT_PAGE_SIZE", 7)
    people = [Person(f"p{index}", "name", Rules()) for index in range(10)]
    create_store(tmp_path)
    with Store(tmp_path) as store:
        with monkeypatch.context() as patch, store.database.transaction():
            for index in range(250):
                timestamp = "2999-01-01T00:00:00.000Z" if index == 5 else EXPIRED_TIMESTAMP
                patch.setattr(audit, "get_current_timestamp", lambda timestamp=timestamp: timestamp)
                store.audit.record_change("rules", people[index % 10])
        enroll_person(store, "ada")
        yield store


def test_purge_is_batched_and_preserves_audit_chain(aged_store):
    assert len(list(aged_store.audit.iter_records(person_id="p3", until=EXPIRED_TIMESTAMP))) == 25
    assert aged_store.purge_expired_batch()
    assert aged_store.audit.verify_chain()[::2] == (151, None)
    purge_all_expired(aged_store)
    assert aged_store.audit.verify_chain()[::2] == (1, None)


@pytest.mark.parametrize(
    "statements",
    [
        "DELETE FROM audit WHERE id <= 110",
        "UPDATE meta SET audit_tail = (SELECT mac FROM audit WHERE id = 110);"
        "DELETE FROM audit WHERE id <= 110",
        "DELETE FROM audit WHERE id = 200",
        "DELETE FROM audit WHERE id = 251",
        "DELETE FROM audit",
        f"UPDATE audit SET time = '{EXPIRED_TIMESTAMP}'",
        "UPDATE audit SET person = 'eve' WHERE id = 150",
    ],
)
def test_tampering_is_detected_before_and_after_purge(aged_store, statements):
    aged_store.purge_expired_batch()
    for statement in statements.split(";"):
        aged_store.database.run(statement)
    assert aged_store.audit.verify_chain().fault
    purge_all_expired(aged_store)
    assert aged_store.audit.verify_chain().fault


def test_misdated_record_is_purged_only_with_a_later_record(tmp_path, monkeypatch):
    create_store(tmp_path)
    with Store(tmp_path) as store:

        def append_and_purge(*years):
            with monkeypatch.context() as patch, store.database.transaction():
                for year in years:
                    patch.setattr(
                        audit,
                        "get_current_timestamp",
                        lambda year=year: f"{year}-01-01T00:00:00.000Z",
                    )
                    store.audit.record_change("reload", None)
            purge_all_expired(store)
            return store.audit.verify_chain()[::2]

        assert append_and_purge(*[1970] * 150, *[2099] * 150) == (300, None)
        assert append_and_purge(2024, 2022) == (1, None)
        assert append_and_purge(2023) == (2, None)
        assert append_and_purge(2025) == (0, None)


def test_purge_does_not_wait_for_write_lock(aged_store):
    with Store(aged_store.state_directory) as other_store, other_store.database.transaction():
        start_time_s = time.monotonic()
        assert not aged_store.purge_expired_batch()
        assert time.monotonic() - start_time_s < 1
    assert aged_store.purge_expired_batch()


@pytest.mark.parametrize("purge", [purge_all_expired, lambda store: store.erase_expired()])
def test_person_is_erased_after_retention_date(store, purge):
    enroll_person(store, "stays", rules=Rules(retain_until=get_current_timestamp(3600)))
    guest = enroll_person(store, "guest", rules=Rules(retain_until=EXPIRED_TIMESTAMP))
    store.recordings.append_frame(None, b"frame", [guest.row_id])
    [(wrapped_key,)] = store.database.run(
        "SELECT sealed_key FROM person_keys WHERE person = ?", guest.row_id
    )
    purge(store)
    assert snapshot_people(store).keys() == {"ada", "bob", "=eve", "stays"}
    assert store.recordings.list_recordings() == []
    assert not any(wrapped_key in content for content in read_files(store.state_directory).values())
    assert [record.person for record in store.audit.iter_records(kind="remove")] == ["guest"]


def test_old_recordings_and_frame_digests_expire(store):
    for name in b"old", b"new":
        store.database.run("UPDATE recordings SET time = ?", EXPIRED_TIMESTAMP)
        store.database.run("UPDATE frame_batches SET id = ?", EXPIRED_TIMESTAMP)
        recording_id = store.recordings.append_frame(None, name, [])
        store.frame_digests.append_batch(name.ljust(16))
    purge_all_expired(store)
    assert [recording.id for recording in store.recordings.list_recordings()] == [recording_id]
    assert list(store.frame_digests.iter_chunks()) == [b"new".ljust(16)]


def test_backup_is_encrypted_and_overwrites_only_backups(store, backup_path):
    key_path = store.state_directory / "key"
    content = backup_path.read_bytes()
    assert store.key.fingerprint.encode() in content
    assert not any(secret in content for secret in (key_path.read_bytes(), b"=eve", b"panel"))
    assert backup_path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(RefusedError, match="exists"):
        write_backup(store, backup_path)
    with pytest.raises(RefusedError, match="not a backup"):
        write_backup(store, key_path, overwrite=True)


def test_restore_to_new_directory_requires_key_and_starts_new_epoch(store, backup_path, tmp_path):
    with pytest.raises(SetupError, match=store.key.fingerprint):
        restore_backup(backup_path, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    restore_backup(backup_path, tmp_path / "new", given_key=store.state_directory / "key")
    assert read_files(tmp_path / "new").keys() == {"gallery.db", "key"}
    with Store(tmp_path / "new") as restored_store:
        assert snapshot_people(restored_store) == snapshot_people(store)
        assert restored_store.database.read_counters().epoch != store.database.read_counters().epoch
        assert (
            restored_store.recordings.list_recordings(),
            restored_store.audit.verify_chain().fault,
        ) == ([], None)


def apply_changes_after_backup(store):
    store.people.remove_person("ada")
    change_rules(store, "bob", enabled=False, card=None)
    change_rules(store, enroll_person(store, "cy").name, card=1)
    store.clients.revoke_client("panel")
    store.database.run("UPDATE meta SET seq = 41")


def test_restore_preserves_later_changes_and_repairs_templates(store, backup_path):
    apply_changes_after_backup(store)
    expected, records = snapshot_people(store), list(store.audit.iter_records())
    epoch = store.database.read_counters().epoch
    store.database.run("UPDATE templates SET sealed = x'00' WHERE person = 3")
    notes = restore_backup(backup_path, store.state_directory).notes
    assert snapshot_people(store) == expected
    assert sorted(note.split()[0] for note in notes) == ["ada", "bob", "cy"]
    assert list(store.audit.iter_records())[: len(records)] == records
    assert store.database.read_counters()[:2] == (epoch, 41)
    assert (store.clients.list_clients(), store.audit.verify_chain().fault) == ([], None)


def test_older_backup_does_not_revert_removals_from_newer_backup(store, backup_path, tmp_path):
    apply_changes_after_backup(store)
    write_backup(store, tmp_path / "newer")
    for path in backup_path, tmp_path / "newer", backup_path:
        restore_backup(path, tmp_path / "new", given_key=store.state_directory / "key")
    with Store(tmp_path / "new") as restored_store:
        assert snapshot_people(restored_store) == snapshot_people(store)


@pytest.mark.parametrize("table", ["frame_batches", "sqlite_schema"])
def test_corrupt_database_is_salvaged_and_retained(store, backup_path, table):
    before, epoch = snapshot_people(store), store.database.read_counters().epoch
    apply_changes_after_backup(store)
    after = snapshot_people(store)
    root_pages = dict(store.database.run("SELECT name, rootpage FROM sqlite_schema"))
    store.database.close()
    with (store.state_directory / "gallery.db").open("r+b") as file:
        file.seek((root_pages.get(table, 1) - 1) * 4096)
        file.write(b"\xff" * 4096)
    notes = restore_backup(backup_path, store.state_directory).notes
    with Store(store.state_directory) as restored_store:
        assert snapshot_people(restored_store) == (after if table == "frame_batches" else before)
        assert any("repeat them" in note for note in notes) == (table != "frame_batches")
        assert restored_store.database.read_counters().epoch != epoch
        assert (
            len(restored_store.list_leftover_databases()),
            restored_store.audit.verify_chain().fault,
        ) == (1, None)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda content: content[:-20], "truncated"),  # exactly the closing chunk
        (lambda content: content[:5000] + content[5001:], "damaged"),
        (lambda content: content.replace(b'"time":"2', b'"time":"3', 1), "damaged"),
        (lambda content: content.replace(b'"format":', b'"format":9', 1), "upgrade"),
        (lambda content: content.replace(b'"key":"', b'"key":"0', 1), "wrong key"),
        (lambda content: b"", "not a rangegate backup"),
    ],
)
def test_invalid_backup_is_rejected_without_changing_state(
    store, backup_path, corrupt, expected_message
):
    store.database.close()
    before = read_files(store.state_directory)
    backup_path.write_bytes(corrupt(backup_path.read_bytes()))
    with pytest.raises(SetupError, match=expected_message):
        restore_backup(backup_path, store.state_directory)
    assert read_files(store.state_directory) == before


def test_restore_is_rejected_while_daemon_runs(store, backup_path):
    with store.acquire_instance_lock(), pytest.raises(SetupError, match="another daemon"):
        restore_backup(backup_path, store.state_directory)


def test_cli_edits_exports_backs_up_and_verifies_gallery(store, tmp_path):
    def run_command(*arguments, exit_code=0, state_directory=store.state_directory):
        result = CliRunner().invoke(
            rangegate, [*map(str, arguments), "--state", str(state_directory)]
        )
        assert result.exit_code == exit_code, (result.output, result.exception)
        return result.stdout

    run_command("rules", "ada", "--card", 7, "--disable", "--valid-until", "2030-01-01")
    run_command("rules", "ada", "--valid-until", "", exit_code=2)
    run_command("rules", "ada", "--valid-until", "none")
    assert "disabled; card 7\n" in run_command("people")
    (tmp_path / "roster").write_text(run_command("roster", "export"))
    assert run_command("roster", "import", tmp_path / "roster").startswith("0 changed, 3 unchanged")
    assert "backups" in run_command("remove", "=eve")
    rows = csv.DictReader(io.StringIO(run_command("audit", "--csv", "--person", "=eve")))
    assert [(row["kind"], row["person"]) for row in rows] == [
        ("enroll", "'=eve"),
        ("remove", "'=eve"),
    ]
    first_record = json.loads(run_command("audit", "--json", "--kind", "rules").splitlines()[0])
    assert first_record["detail"]["card"] == {"from": None, "to": 7}
    assert store.key.fingerprint in run_command("backup", tmp_path / "b")
    run_command(
        "restore",
        tmp_path / "b",
        "--key",
        store.state_directory / "key",
        state_directory=tmp_path / "new",
    )
    assert run_command("people", "--json", state_directory=tmp_path / "new") == run_command(
        "people", "--json"
    )
    run_command("audit", "--verify")
    store.database.run("DELETE FROM audit WHERE id = 1")
    run_command("audit", "--verify", exit_code=1)


def test_format_1_store_is_migrated_and_identifies_enrolled_person(tmp_path):
    state_directory = shutil.copytree(FORMAT_1 / "state", tmp_path / "state")
    with Store(state_directory) as store:
        assert [(person.name, person.views) for person in store.people.list_people()] == [
            ("p0000", 5)
        ]
        kinds = [record.kind for record in store.audit.iter_records()]
        assert kinds == ["enroll"] * 2 + ["decision"] * 3 + ["remove"]
        assert (store.audit.verify_chain().fault, store.database.read_counters().seq) == (None, 3)
        with pytest.raises(StoreError, match="no template"):
            store.people.templates.read_template(2)
    scan = FORMAT_1 / "neutral-left.depth.png"
    result = CliRunner().invoke(
        rangegate, ["identify", str(scan), "--json", "--state", str(state_directory)]
    )
    assert json.loads(result.stdout)["person"] == "p0000"
