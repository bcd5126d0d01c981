"""Synthetic site data for the demo: people, groups and one week of decisions."""

import random
import uuid
from datetime import datetime, timedelta

from rangegate.common.timestamps import format_timestamp, get_current_time
from rangegate.daemon.events.messages import Decision
from rangegate.gallery.administration import Administration
from rangegate.gallery.enroller import Enroller
from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.demo.camera import ENROLLMENT_POSES, ScanSimulator
from rangegate.matcher.enrollment import locate_view_faces
from rangegate.matcher.recognizer import Recognizer

DEMO_CHECKPOINT = "lobby"
OFTEN_REJECTED_NAME, DISABLED_NAME, GUEST_NAME = "Niamh O\u2019Brien", "Ted Marsh", "Priya Raman"
STAFF_NAMES = (
    "Ada Okafor",
    OFTEN_REJECTED_NAME,
    "Søren Holm",
    DISABLED_NAME,
    "Marta Łukasiewicz",
    "Mei Tanaka",
)
UNENROLLED_NAMES = ("Tomás Ibarra", "Yusuf Demir")
VISITOR_NAMES = (*STAFF_NAMES[:3], "a stranger", *STAFF_NAMES[3:], GUEST_NAME)


def populate_demo_store(store: Store, recognizer: Recognizer, simulator: ScanSimulator) -> None:
    """Add the demo's groups, people, enrollments and decision history to `store`."""
    admin = Administration(store, "demo")
    admin.groups.set("Staff", checkpoints="all")
    admin.groups.set("Cleaners", DEMO_CHECKPOINT, "mon-fri 18:00-22:00", "Europe/London")
    for index, name in enumerate((*STAFF_NAMES, *UNENROLLED_NAMES)):
        group = "Cleaners" if name == UNENROLLED_NAMES[-1] else "Staff"
        admin.add(name, staff_number=f"{1041 + 7 * index:05}", card=45670 + index, group=group)
    admin.add(GUEST_NAME, valid_until="tomorrow")
    enroller = Enroller(store.people, GalleryIndex(store.people, recognizer))
    for index, name in enumerate((*STAFF_NAMES, GUEST_NAME)):
        shots = list(ENROLLMENT_POSES.values())[: 1 if name == OFTEN_REJECTED_NAME else 5]
        scans = [simulator.simulate_scan(name, shot) for shot in shots]
        faces = list(locate_view_faces(scans, recognizer).faces.values())
        enrollment = admin.begin_enrollment(name, consent=f"form {101 + index}")
        admin.finish_enrollment(
            enrollment, enroller.build_from_faces(enrollment, faces, [name] * len(faces))
        )
    admin.set_rules(DISABLED_NAME, enabled=False)
    _generate_history(store)


def _generate_history(store: Store) -> None:
    rng, start_time = random.Random(1), get_current_time() - timedelta(days=6)
    timestamps = sorted(start_time + timedelta(days=6 * rng.random()) for _ in range(240))
    with store.database.transaction():
        for timestamp in (sample for sample in timestamps if 7 <= sample.astimezone().hour < 19):
            name = rng.choice(STAFF_NAMES)
            rejected = rng.random() < (0.6 if name == OFTEN_REJECTED_NAME else 0.03)
            hint = rng.choice(["uncover_face", "face_the_scanner"]) if rejected else None
            _record_decision(store, timestamp, name, hint)


def _record_decision(store: Store, timestamp: datetime, name: str, hint: str | None) -> None:
    """Record an accept for `name`, or a reject if there is a `hint`."""
    counters, person = store.database.read_counters(), store.people.get_person(name)
    event = Decision(
        id=uuid.uuid4().hex,
        epoch=counters.epoch,
        seq=counters.seq + 1,
        checkpoint=DEMO_CHECKPOINT,
        source="live",
        scan="synthetic",
        time=format_timestamp(timestamp),
        expires=format_timestamp(timestamp, 3),
        decision="reject" if hint else "accept",
        person=None if hint else name,
        card=None if hint else person.card,
        person_id=None if hint else person.id,
        reason="unknown" if hint else "match",
        stage="global",
        hint=hint,
        elapsed_ms=10.0,
    )
    store.audit.record_decision(event.time, event.seq, person, event)
