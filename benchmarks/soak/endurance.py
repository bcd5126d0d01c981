"""Sustained load while subscribers connect, stall and disconnect."""

import re
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.soak.harness import TIMEOUT_S, check_invariant
from rangegate.daemon.client import Position, Received, Subscriber
from rangegate.gallery.sqlite.store import Store

STEP_COUNT = 50
STALLED_STEPS = range(20, 35)  # in a full run, for more decisions than the daemon buffers
DISCONNECTED_STEPS = range(38, 41)
MAX_MEMORY_GROWTH = 0.05


def run_endurance_trial(harness, size, random):
    with Store(harness.state_directory) as store:
        start_position = Position(store.database.read_counters().epoch, 0)
    harness.set_scene(face_every=50)
    client = harness.enter_context(Subscriber(harness.endpoint, after=start_position))
    daemon = harness.start_daemon()  # the harness's own subscriber never reads
    stalled_subscribers, resident_mb = [], []
    received_seqs, delivery_counts, accept_count = [], Counter(), 0

    def receive_until(seq):
        nonlocal accept_count
        deadline = time.monotonic() + TIMEOUT_S
        while not received_seqs or received_seqs[-1] < seq:
            check_invariant(time.monotonic() < deadline, "decisions arrive within the timeout")
            if isinstance(event := client.receive(1), Received):
                received_seqs.append(event.seq)
                delivery_counts[event.delivery] += 1
                accept_count += event.decision == "accept"
                deadline = time.monotonic() + TIMEOUT_S

    started_at = time.monotonic()
    for step in range(STEP_COUNT):
        target_seq = size.decision_count * (step + 1) // STEP_COUNT
        stalled_subscribers.append(harness.connect_subscriber())
        if len(stalled_subscribers) > 4:
            stalled_subscribers.pop(random.randrange(len(stalled_subscribers))).close()
        if step == DISCONNECTED_STEPS.start:
            client.__exit__()
        elif step == DISCONNECTED_STEPS.stop:
            client = harness.enter_context(Subscriber(harness.endpoint, after=client.position))
        if step in STALLED_STEPS or step in DISCONNECTED_STEPS:
            _wait_for_seq(harness, target_seq)
        else:
            receive_until(target_seq)
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        resident_mb.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024)
    elapsed_s = time.monotonic() - started_at
    harness.stop_daemon(daemon)
    harness.check_audit()
    gaps = [pair for pair in pairwise([0, *received_seqs]) if pair[1] != pair[0] + 1]
    check_invariant(not gaps, f"the client gets each decision once, in order (gaps: {gaps[:5]})")
    check_invariant(
        accept_count and delivery_counts["caught_up"],
        "the run includes accepts and catch-up deliveries",
    )
    yield (
        f"{len(received_seqs):,} decisions ({accept_count:,} accepts) "
        f"in {elapsed_s:.0f} s, none missed"
    )
    yield (
        f"{STEP_COUNT} subscribers connected and stalled; "
        f"the client caught up {delivery_counts['caught_up']:,}"
    )
    # After a fifth of the steps, the first stalled subscriber's queue is full.
    steady_state_mb = resident_mb[STEP_COUNT // 5 :]
    growth = max(steady_state_mb) / median(steady_state_mb[:5]) - 1
    samples = " ".join(
        f"{sample_mb:.1f}" for sample_mb in resident_mb[STEP_COUNT // 10 - 1 :: STEP_COUNT // 10]
    )
    yield f"MB resident at each tenth: {samples}"
    check_invariant(
        growth <= MAX_MEMORY_GROWTH,
        f"memory grows by at most {MAX_MEMORY_GROWTH:.0%} ({growth:+.1%})",
    )
    yield f"at most {growth:.1%} above its level after a fifth"


def _wait_for_seq(harness, seq):
    deadline = time.monotonic() + TIMEOUT_S
    while harness.control.status().seq < seq:
        check_invariant(time.monotonic() < deadline, "a stalled subscriber blocks no decision")
        time.sleep(0.05)
