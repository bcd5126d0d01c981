"""Injects faults into the scanner driver, the matcher and the disk."""

import errno
import itertools
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

from benchmarks.soak.harness import check_invariant, is_accept, make_degraded_predicate


def run_scanner_fault_trial(harness, size, _):
    daemon = harness.start_daemon()
    harness.wait_for_event(is_accept, "a healthy scanner accepts")
    attempts_path = harness.directory / "attempts"
    for fault in "unplugged", "crashing", "hung":
        attempts_path.write_text("")
        harness.set_scene(fault=fault)
        harness.wait_for_event(make_degraded_predicate(fault), f"status reports the {fault} driver")
        while fault != "hung" and len(attempts_path.read_text().split()) <= size.retry_count:
            check_invariant(
                not any(map(is_accept, harness.receive_events(0.05))), "no accept without a scanner"
            )
            check_invariant(daemon.is_alive(), "the daemon outlives its driver")
        attempt_times = list(map(float, attempts_path.read_text().split()))
        retry_delays = [later - earlier for earlier, later in itertools.pairwise(attempt_times)]
        check_invariant(
            fault == "hung" or retry_delays[-1] > 2 * retry_delays[0],
            f"retries back off ({retry_delays})",
        )
        harness.set_scene()
        harness.wait_for_event(
            lambda event: event.get("state") == "ready", f"the {fault} driver recovers"
        )
        harness.wait_for_event(is_accept, "accepts resume")
        delays = ", ".join(f"{delay:.1f}" for delay in retry_delays)
        retries = f", retried after {delays} s" if retry_delays else ""
        yield f"{fault}: reported{retries}, recovered"
    harness.set_scene(fault="hung")
    list(harness.receive_events(0.3))
    yield f"stopped in {harness.stop_daemon(daemon):.1f} s with the driver hung"
    harness.check_audit()


def run_matcher_fault_trial(harness, size, _):
    daemon = harness.start_daemon()
    harness.wait_for_event(is_accept, "a healthy matcher accepts")
    harness.set_scene(fault="matcher")
    harness.wait_for_event(make_degraded_predicate("matcher"), "status reports the matcher")
    reasons = [
        event["reason"] for event in harness.receive_events(size.outage_s) if "reason" in event
    ]
    check_invariant(set(reasons) == {"error"}, f"a failing matcher only rejects ({set(reasons)})")
    harness.set_scene()
    harness.wait_for_event(is_accept, "service resumes")
    harness.stop_daemon(daemon)
    harness.check_audit()
    yield f"{len(reasons)} frames of an enrolled person rejected as `error`, then accepts resumed"


def run_full_disk_trial(harness, size, _):
    gallery_copy = shutil.copytree(harness.state_directory, harness.directory / "gallery")
    mount_command = [
        "mount",
        "-t",
        "tmpfs",
        "-o",
        "size=16m,mode=700",
        "soak",
        harness.state_directory,
    ]
    if is_mounted := subprocess.run(mount_command, capture_output=True).returncode == 0:
        harness.callback(subprocess.run, ["umount", "--lazy", harness.state_directory], check=True)
        harness.copy_gallery(gallery_copy)
    else:
        harness.log_path = os.devnull  # RLIMIT_FSIZE would also apply to a log file
    daemon = harness.start_daemon()
    harness.wait_for_event(is_accept, "a healthy disk accepts")
    with _fill_disk(harness.state_directory) if is_mounted else _forbid_writes(daemon.pid):
        harness.wait_for_event(make_degraded_predicate("store"), "status reports the store")
        check_invariant(
            not any(map(is_accept, harness.receive_events(size.outage_s))),
            "a full disk never accepts",
        )
    harness.wait_for_event(is_accept, "service resumes")
    harness.stop_daemon(daemon)
    harness.check_audit()
    method = "ENOSPC on a tmpfs" if is_mounted else "RLIMIT_FSIZE, since no tmpfs could be mounted"
    yield f"{method}: reported, no accept in {size.outage_s:g} s, then accepts resumed"


@contextmanager
def _fill_disk(directory):
    with (directory / "filler").open("wb", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(1 << 16))
        except OSError as error:
            check_invariant(error.errno == errno.ENOSPC, f"the disk fills ({error})")
    yield
    (directory / "filler").unlink()


@contextmanager
def _forbid_writes(pid):
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
