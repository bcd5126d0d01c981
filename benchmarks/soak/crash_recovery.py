"""Crash recovery: sends SIGKILL during enrollment and during decisions."""

import itertools
import re
import signal
import time
from pathlib import Path

from benchmarks.soak.harness import check_invariant, is_accept
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.templates.template import Template

WRITE_LOCK_TIMEOUT_S = 10


def run_crash_recovery_trial(harness, size, random):
    def start_enrollment(name):
        return harness.start_command(
            "enroll", name, harness.scan_directory / "enroll/p0002", "--twin"
        )

    started_at = time.monotonic()
    harness.wait_for_exit(start_enrollment("guest"))
    enrollment_s = time.monotonic() - started_at
    with Store(harness.state_directory) as store:
        view_count = store.people.find_person("guest").views
    _check_gallery(harness, "guest", view_count)
    harness.set_scene(face_every=4)
    daemon_kill_count = enrollment_kill_count = mid_write_count = completed_count = 0
    for iteration in itertools.count():
        if daemon_kill_count + enrollment_kill_count >= size.kill_count:
            break
        daemon = harness.start_daemon()
        harness.wait_for_event(is_accept, "after a kill, the daemon starts and accepts")
        enrollment = start_enrollment(f"guest-{iteration}")
        if iteration % 2:  # a random delay would seldom coincide with a commit
            time.sleep(random.uniform(0, 0.1))
            mid_write_count += _kill_while_writing(daemon) + _kill_while_writing(enrollment)
        else:
            for process in random.sample([daemon, enrollment], 2):
                time.sleep(random.uniform(0, 0.7 * enrollment_s))
                process.kill()
        harness.wait_for_exit(daemon, -signal.SIGKILL)
        enrollment.join()
        check_invariant(
            enrollment.exitcode in (0, -signal.SIGKILL),
            "enrolment runs concurrently with the daemon",
        )
        daemon_kill_count += 1
        enrollment_kill_count += enrollment.exitcode != 0
        list(harness.receive_events(0.02))
        completed_count += _check_gallery(harness, f"guest-{iteration}", view_count)
    harness.check_audit()
    yield (
        f"{daemon_kill_count + enrollment_kill_count} kills ({daemon_kill_count} daemons, "
        f"{enrollment_kill_count} enrolments, {mid_write_count} holding the write lock); "
        f"{completed_count} enrolments complete, the rest absent"
    )
    yield (
        f"{len(harness.decisions):,} decisions received, "
        f"{sum(map(is_accept, harness.decisions)):,} of them "
        "accepts: all in the audit log, and no seq twice"
    )


def _kill_while_writing(process):
    """Kill `process` once it holds SQLite's write lock (byte 120 of the WAL index).

    Return False if it exited or timed out before the lock was observed.
    """
    lock_pattern = re.compile(rf"WRITE {process.pid} \S+ 120 ")
    deadline = time.monotonic() + WRITE_LOCK_TIMEOUT_S
    is_locked = False
    while not is_locked and process.is_alive() and time.monotonic() < deadline:
        is_locked = bool(lock_pattern.search(Path("/proc/locks").read_text()))
    process.kill()
    return is_locked


def _check_gallery(harness, name, view_count):
    """Check that `name` was enrolled atomically, and remove them. Return whether they existed."""
    with Store(harness.state_directory) as store:
        people, run_query = store.people, store.database.run
        check_invariant(
            run_query("PRAGMA integrity_check") == [("ok",)],
            "the database passes its integrity check",
        )
        enrolled_people = people.list_people()
        for person in enrolled_people:
            template = Template.from_bytes(people.templates.read_template(person.row_id))
            check_invariant(
                template.total_view_count == person.views, f"{person.name} has a complete template"
            )
            check_invariant(
                people.templates.find_index_features(person), f"{person.name} has index features"
            )
        check_invariant(
            run_query("SELECT count(*) FROM templates") == [(len(enrolled_people),)],
            "no template is orphaned",
        )
        guest = people.find_person(name)
        records = [
            record for record in store.audit.iter_records(kind="enroll") if record.person == name
        ]
        check_invariant(
            len(records) == bool(guest), "an enrolment and its audit record commit atomically"
        )
        if guest:
            check_invariant(guest.views == view_count, "an enrolment has all of its views")
            people.remove_person(name)
    return bool(guest)
