"""Times a new door's initial sync of 10,000 people, and change propagation to 50 doors."""

import multiprocessing
import time
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from benchmarks.galleries import get_or_build_gallery
from benchmarks.speed.harness import print_measurement, start_command
from rangegate.common.files import write_private_file
from rangegate.daemon.client import Status, Subscriber
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.server import Server, initialize_server
from rangegate.gallery.replication.worker import ReplicationWorker
from rangegate.gallery.sqlite.store import Store, create_store
from tests.support.postgres_cluster import ADMIN_PASSWORD, ADMIN_USER, PostgresCluster

PERSON_COUNT = 10_000
DOOR_COUNT = 50
CHANGE_COUNT = 30
INITIAL_SYNC_TIMEOUT_S = 300
POLL_INTERVAL_S = 0.01


def enroll_people(server, indices):
    with Store(get_or_build_gallery(PERSON_COUNT)) as store, server.database.transaction():
        for person in (store.people.find_person(str(index)) for index in indices):
            template = store.people.templates.read_template(person.row_id)
            features = store.people.templates.find_index_features(person)
            server.people.save_enrollment(
                person.name, template, features, view_count=5, existing_person=None
            )


def disable_person(server, name):
    person = server.people.find_person(name)
    server.people.set_rules({person: person.rules._replace(enabled=False)})


def run_door(directory, url, credential, arrivals):
    """Replicate to a store without a matcher, and put (revision, commit time) on `arrivals`."""
    create_store(directory)
    with Store(directory) as store:
        ReplicationWorker(store, url, credential, max_staleness_s=3600)
        revision = None
        while True:
            if (current_revision := store.replica.get_sync_position().revision) != revision:
                revision = current_revision
                arrivals.put((revision, time.monotonic()))
            time.sleep(POLL_INTERVAL_S)


def measure_propagation_ms(server, directory):
    """Return the delays from the start of each change to its arrival at each door."""
    context = multiprocessing.get_context("forkserver")
    arrivals, delays_ms = context.SimpleQueue(), []

    def wait_for_replication():
        revision, arrival_times = server.database.read_counters().revision, []
        while len(arrival_times) < DOOR_COUNT:
            door_revision, arrived_at = arrivals.get()
            if door_revision == revision:
                arrival_times.append(arrived_at)
        return np.array(arrival_times)

    enroll_people(server, range(1))
    with ExitStack() as stack:
        for index in range(DOOR_COUNT):
            credentials = []
            server.doors.add_door(f"door {index}", credentials.append)
            arguments = directory / str(index), server.url, *credentials, arrivals
            process = context.Process(target=run_door, args=arguments)
            process.start()
            stack.callback(process.kill)
        wait_for_replication()
        for index in range(1, CHANGE_COUNT // 3 + 1):
            name = str(index)
            for change in (
                partial(enroll_people, server, [index]),
                partial(disable_person, server, name),
                partial(server.people.remove_person, name),
            ):
                time.sleep(0.2)
                started_at = time.monotonic()
                change()
                delays_ms.append(1000 * (wait_for_replication() - started_at))
    return np.concatenate(delays_ms)


def time_initial_sync(server, directory):
    """Return the seconds until a daemon with an empty `directory` is ready with every person."""
    # In one transaction, the time would grow with the square of the count.
    for indices in batched(range(1, PERSON_COUNT), 200, strict=False):
        enroll_people(server, indices)
    directory.mkdir()
    server.doors.add_door(
        "new",
        lambda credential: write_private_file(directory / "door", msgspec.json.encode(credential)),
    )
    (directory / "door.toml").write_text(
        f"checkpoint = 'new'\nserver.url = '{server.url}'\n"
        f"scanner = {{driver = 'replay', trigger = 'request', "
        f"options.folder = '{directory}/x.abs'}}"
    )
    (directory / "x.abs").write_text("never read")
    started_at = time.monotonic()
    with (
        Subscriber(f"ipc://{directory}/replay.sock") as subscriber,
        start_command("run", "--state", directory, "--config", directory / "door.toml"),
    ):
        for event in subscriber:
            if isinstance(event, Status) and (event.state, event.people) == ("ready", PERSON_COUNT):
                return time.monotonic() - started_at
            assert time.monotonic() - started_at < INITIAL_SYNC_TIMEOUT_S, event
    return None


def main():
    print("A site on PostgreSQL, with the server and every door on this machine")
    with PostgresCluster() as cluster, TemporaryDirectory() as temporary:
        admin_credential = Credential(ADMIN_USER, ADMIN_PASSWORD, MasterKey.generate_secret())
        initialize_server(cluster.url, admin_credential, lambda _: None)
        with Server(cluster.url, admin_credential) as server:
            delays_ms = measure_propagation_ms(server, Path(temporary))
            value = f"median {np.median(delays_ms):.0f} ms, worst {delays_ms.max():.0f} ms"
            print_measurement(f"A change reaching each of {DOOR_COUNT} doors", value, "1 s")
            seconds = time_initial_sync(server, Path(temporary, "new"))
            print_measurement(
                f"A new door, from its start to {PERSON_COUNT:,} people", f"{seconds:.1f} s"
            )
