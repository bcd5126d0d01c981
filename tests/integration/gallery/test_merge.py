"""A restore or resync neither widens access nor recreates erased data."""

from contextlib import closing

import pytest

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.replication import site_join
from rangegate.gallery.repositories.settings import Retention
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store


@pytest.fixture
def fork_gallery(standalone, make_gallery, tmp_path, exit_stack):
    """Return a function that creates a second checkpoint from a backup of `standalone`."""

    def create_fork():
        write_backup(standalone.store, tmp_path / "fork.backup")
        restore_backup(
            tmp_path / "fork.backup", tmp_path / "fork", given_key=standalone.store.key_file
        )
        return make_gallery(exit_stack.enter_context(Store(tmp_path / "fork")))

    return create_fork


def restore_into(source, target):
    """Restore a new backup of `source` into `target`, and return the merge notes."""
    path = source.store.state_directory.with_suffix(".latest")
    write_backup(source.store, path, overwrite=True)
    return restore_backup(path, target.store.state_directory).notes


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_restore_does_not_recreate_removed_group(standalone, make_gallery, tmp_path, is_corrupt):
    for name in "Temps", "Staff":
        standalone.admin.groups.set(name, "all")
    write_backup(standalone.store, tmp_path / "backup")
    standalone.admin.groups.remove("Temps")
    narrowed = standalone.admin.groups.set("Staff", "none")
    if is_corrupt:
        standalone.store.database.run("PRAGMA ignore_check_constraints = ON")
        standalone.store.database.run("INSERT INTO clients (name, rights) VALUES ('corrupt', '[]')")
    standalone.store.close()
    assert (
        restore_backup(tmp_path / "backup", standalone.store.state_directory).new_epoch
        == is_corrupt
    )
    with Store(standalone.store.state_directory) as store:
        assert list(make_gallery(store).admin.groups.get_groups_by_name().values()) == [narrowed]


@pytest.mark.parametrize("is_suspension_in_backup", [False, True])
def test_later_edit_in_other_copy_does_not_enable_person(
    standalone, fork_gallery, is_suspension_in_backup
):
    standalone.enroll_person("ada")
    other = fork_gallery()
    source, target = (standalone, other) if is_suspension_in_backup else (other, standalone)
    standalone.admin.set_rules("ada", enabled=False)
    other.admin.set_rules("ada", staff_number="1")
    assert "changed both" in str(restore_into(source, target))
    assert not target.admin.person("ada").rules.enabled
    target.admin.set_rules("ada", enabled=True)
    assert "changed both" not in str(restore_into(source, target))
    assert target.admin.person("ada").rules.enabled


def test_restore_distinguishes_namesakes_and_reports_unmerged_records(standalone, fork_gallery):
    other = fork_gallery()
    erased = standalone.enroll_person("John Smith", b"first")
    retained_person = other.enroll_person("John Smith", b"second")
    standalone.admin.remove(erased.id)
    assert "only in the backup" in str(restore_into(standalone, other))
    assert other.admin.people() == [retained_person]


def test_extended_retention_overrides_expiry_in_other_copy(standalone, fork_gallery, set_clock):
    standalone.enroll_person("ada", retain_until=get_current_timestamp(60))
    other = fork_gallery()
    other.admin.set_rules("ada", retain_until="none")
    set_clock(days=0.005)
    assert standalone.admin.erase_expired().people == 1
    restore_into(standalone, other)
    restore_into(other, standalone)
    assert [len(gallery.admin.people()) for gallery in (standalone, other)] == [1, 1]


def test_resync_keeps_recordings_with_their_people(site, cluster):
    site.admin.add("first")
    dump = cluster.dump_database()
    site.admin.remove(site.admin.add("takes a row id").id)
    people = [site.enroll_person(name) for name in ("ada", "bea")]
    site.sync_door()
    recordings = [
        site.store.recordings.append_frame(None, b"frame", [person.row_id]) for person in people
    ]
    cluster.restore_dump(dump)
    site.admin.add("takes another")
    site_join.resync_door(site.store, site.server, "lobby")
    assert site.admin.person("ada").row_id != people[0].row_id
    site.admin.remove("bea")
    site.sync_door()
    assert [recording.id for recording in site.store.recordings.list_recordings()] == recordings[:1]
    assert [
        recording.id for recording in site.store.recordings.list_for_person(people[0].id)
    ] == recordings[:1]


@pytest.mark.parametrize("scenario", ["server restored", "door stopped"])
def test_anonymized_name_does_not_survive_resync(site, cluster, scenario):
    person = site.enroll_person("Zebedee")
    site.record_decision("Zebedee")
    recording = site.store.recordings.append_frame(None, b"frame", [person.row_id])
    dump = cluster.dump_database()
    site.admin.remove("Zebedee", anonymise=True)
    if scenario == "server restored":
        site.sync_door()
        cluster.restore_dump(dump)
    site_join.resync_door(site.store, site.server, "lobby")
    site.sync_door()
    assert "zebedee" not in cluster.dump_database().lower()
    assert b"zebedee" not in (site.store.state_directory / "gallery.db").read_bytes().lower()
    assert not list(site.store.recordings.iter_frames(recording))
    assert site.store.audit.verify_chain().fault is site.server.audit.verify_chain().fault is None


@pytest.mark.parametrize("is_table_in_use", [False, True])
def test_anonymizing_rewrites_postgres_files(site, cluster, is_table_in_use):
    def read_table_files():
        with cluster.connect_as_superuser() as superuser:
            superuser.execute("CHECKPOINT")
            [(oid,)] = superuser.execute("SELECT oid FROM pg_database WHERE datname = 'rangegate'")
        return b"".join(
            path.read_bytes() for path in (cluster.data_directory / f"base/{oid}").iterdir()
        )

    name = f"Quixotic{is_table_in_use}"
    for other_name in name, "ada", "bea":
        site.enroll_person(other_name)
        site.record_decision(other_name)
    site.server.database.run("ANALYZE people, audit, door_audit")
    assert name.encode() in read_table_files()
    with cluster.connect_as_superuser() as reader:
        if is_table_in_use:
            reader.execute("BEGIN; LOCK door_audit IN ACCESS SHARE MODE")
        remaining_copies = site.admin.remove(name, anonymise=True).remains
    assert "write-ahead log" in str(remaining_copies)
    assert ("door_audit, until `server tidy`" in str(remaining_copies)) == is_table_in_use
    if is_table_in_use:
        site.admin.erase_expired()
    assert name.lower().encode() not in read_table_files().lower()


@pytest.mark.parametrize("is_member_in_backup", [False, True])
def test_conflicting_group_edit_does_not_widen_member(
    standalone, fork_gallery, is_member_in_backup
):
    standalone.admin.groups.set("Temps", "all")
    other = fork_gallery()
    standalone.admin.groups.set("Temps", "none")
    standalone.admin.add("Vic", group="Temps")
    other.admin.groups.set("Temps", schedule="daily 08:00-18:00", time_zone="UTC")
    source, target = (standalone, other) if is_member_in_backup else (other, standalone)
    assert "group Temps now allows them more" in str(restore_into(source, target))
    assert not target.admin.person("Vic").rules.enabled


@pytest.mark.parametrize(("before", "after"), [("all", "lobby"), ("lobby", "all")])
def test_newer_group_version_applies_to_member_absent_from_backup(
    standalone, fork_gallery, before, after
):
    standalone.admin.groups.set("Temps", before)
    other = fork_gallery()
    other.admin.add("Vic", group="Temps")
    group = standalone.admin.groups.set("Temps", after)
    restore_into(standalone, other)
    rules = other.admin.person("Vic").rules
    assert (rules.enabled, rules.checkpoints) == (True, group.checkpoints)


@pytest.mark.parametrize("is_removed", [False, True])
def test_restored_person_does_not_bypass_their_newer_enrollment(
    standalone, fork_gallery, is_removed
):
    other = fork_gallery()
    backup_only_person = standalone.enroll_person("Vic")
    standalone.admin.add("Bea", staff_number="1")
    other.admin.add("Bea", staff_number="2")
    other.admin.set_rules(other.enroll_person("Vic").id, enabled=False)
    if is_removed:
        other.admin.remove("Vic")
    assert f"{backup_only_person.label} is back but disabled" in str(
        restore_into(standalone, other)
    )
    assert [person.name for person in other.admin.people() if person.rules.enabled] == ["Bea"] * 2


@pytest.mark.parametrize("is_erased_in_target", [False, True])
def test_merged_tombstone_keeps_later_name_and_number(
    standalone, fork_gallery, is_erased_in_target
):
    person = standalone.enroll_person("Vic")
    other = fork_gallery()
    standalone.admin.set_rules("Vic", rename="Victor Secret", staff_number="7")
    standalone.admin.remove(person.id)
    if is_erased_in_target:
        other.admin.remove(person.id)
    restore_into(standalone, other)
    for name in "Vic", "victor secret":
        assert [holder.id for holder in other.admin.list_past_holders(name)] == [person.id]
    result = other.import_csv("name,staff_number\nVictor Secret,\nV Other,7")
    assert (result.changed, len(result.problems)) == (0, 2)


def test_restore_keeps_retention_that_was_shortened_to_default(standalone, tmp_path):
    standalone.admin.set_retention(Retention(3650, 30))
    write_backup(standalone.store, tmp_path / "backup")
    standalone.admin.set_retention(Retention(365, 7))
    restore_backup(tmp_path / "backup", standalone.store.state_directory)
    assert standalone.admin.get_settings().retention == Retention(365, 7)


def test_second_resync_does_not_enable_disabled_person(
    site, cluster, make_gallery, tmp_path, exit_stack
):
    credentials = []
    site.server.doors.add_door("vault", credentials.append)
    create_store(tmp_path / "vault")
    store = exit_stack.enter_context(Store(tmp_path / "vault"))
    store.replica.join_site(site.server.url)
    connection = exit_stack.enter_context(
        closing(PostgresConnection(site.server.url, *credentials))
    )
    connection.load_site_key(*credentials)
    site.enroll_person("Vic")
    dump = cluster.dump_database()
    for door, change in (
        (site, {"enabled": False}),
        (make_gallery(store, site.server, connection), {"card": 5}),
    ):
        door.admin.set_rules("Vic", **change)
        door.sync_door()
        cluster.restore_dump(dump)
    site_join.resync_door(site.store, site.server, "lobby")
    assert "changed both" in str(site_join.resync_door(store, site.server, "vault"))
    assert not site.admin.person("Vic").rules.enabled


def test_resync_reports_group_that_lost_its_change(site, cluster):
    site.admin.groups.set("Temps", "all")
    site.admin.add("Vic", group="Temps")
    dump = cluster.dump_database()
    site.admin.groups.set("Temps", "none")
    site.sync_door()
    cluster.restore_dump(dump)
    assert "group Temps differs" in str(site_join.resync_door(site.store, site.server, "lobby"))
    assert site.admin.person("Vic").rules.checkpoints == "[]"


def test_site_does_not_add_people_erased_before_move(standalone, server, make_gallery):
    standalone.admin.remove(standalone.admin.add("Eve Gone").id, anonymise=True)
    standalone.admin.add("Pat Old", staff_number="8")
    standalone.admin.remove(standalone.admin.set_rules("Pat Old", rename="Pat New").id)
    server.doors.add_door("lobby", lambda _: None)
    site_join.move_to_server(standalone.store, server, "lobby")
    csv_text = "name,staff_number\nGone Eve,\nPat Old,\nP Other,008\nNewcomer,9"
    result = make_gallery(standalone.store, server).import_csv(csv_text)
    assert len(result.problems) == 3
    assert [person.name for person in server.people.list_people()] == ["Newcomer"]
