"""One console for a site: a door that it reaches over the network, and one that it does not."""

import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rangegate.common.files import write_private_file
from rangegate.gallery.location import Location
from rangegate.gallery.postgres.server import Server, initialize_server
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.console_process import ConsoleProcess
from tests.support.daemon_process import DaemonProcess
from tests.support.ports import find_free_port
from tests.support.postgres_cluster import ADMIN_CREDENTIAL, PostgresCluster
from tests.support.waiting import wait_until


def test_one_console_administers_site(exit_stack, tmp_path_factory, dataset, make_frames):
    cluster, directory = exit_stack.enter_context(PostgresCluster()), tmp_path_factory.mktemp("s")
    initialize_server(cluster.url, ADMIN_CREDENTIAL, lambda _: None)
    write_private_file(directory / "admin", msgspec.json.encode(ADMIN_CREDENTIAL))
    endpoints = {
        name: f"tcp://127.0.0.1:{find_free_port()}" for name in ("events", "control", "guidance")
    }
    network_settings = "".join(
        f"network.{name} = '{endpoint}'\n" for name, endpoint in endpoints.items()
    )
    server_setting, doors = f"server.url = '{cluster.url}'\n", {}
    with Server(cluster.url, ADMIN_CREDENTIAL) as server:
        for name in "lobby", "yard":
            (state_directory := directory / name).mkdir()
            server.doors.add_door(
                name,
                lambda credential, state_directory=state_directory: write_private_file(
                    state_directory / "door", msgspec.json.encode(credential)
                ),
            )
            settings = (
                f"{server_setting}checkpoint = '{name}'\n"
                "scanner.driver = 'stdin'\nevents.expiry_s = 10\n"
            )
            (state_directory / "door.toml").write_text(
                settings + (network_settings if name == "lobby" else "")
            )
            doors[name] = DaemonProcess.start_live(
                exit_stack, state_directory, state_directory / "door.toml"
            )
    for door in doors.values():
        next(door.iter_events())
    run_cli(
        "clients",
        "add",
        "console",
        "--right",
        "administer",
        "--key",
        directory / "key",
        "--state",
        directory / "lobby",
    )
    link_setting = (
        f"console.doors.lobby = {{events = '{endpoints['events']}', key = '{directory / 'key'}'}}"
    )
    (directory / "site.toml").write_text(server_setting + link_setting)
    console = ConsoleProcess(
        exit_stack,
        [
            "--config",
            directory / "site.toml",
            "--admin",
            directory / "admin",
            "--state",
            directory / "none",
        ],
        Location(server_url=cluster.url, admin_file=directory / "admin"),
    )
    console.wait_for_doors()

    def get_door_states():
        return {door["name"]: door["state"] for door in console.call_api("GET", "doors")["doors"]}

    def get_display_view():
        return console.call_api("GET", "display", caller="display")["view"]

    assert get_door_states() == {"lobby": "ready", "yard": "ready"}
    console.call_api("PUT", "groups/Office", {"checkpoints": "lobby"})
    body = console.call_api("POST", "people", {"name": "Ada Secret", "group": "office"})
    assert body["doors_behind"] == {}
    enrollment_request = {"person": "Ada Secret", "consent": "form 1", "one_view": True}
    body = console.call_api(
        "POST", "enrolments", enrollment_request | {"door": "yard"}, expected_status=404
    )
    assert "console.doors" in body["detail"]
    step = console.call_api("POST", "enrolments", enrollment_request | {"door": "lobby"})["step"]
    wait_until(lambda: get_display_view()["hint"] == "look_straight")
    scan_path = dataset / "enroll/p0000/view0.depth.png"
    with ThreadPoolExecutor() as pool:
        view_future = pool.submit(console.call_api, "POST", f"enrolments/{step['id']}/views")
        time.sleep(0.5)
        doors["lobby"].send_scan(scan_path)
    assert view_future.result()["done"]["doors_behind"] == {}
    assert doors["yard"].present_scan(*make_frames(scan_path, 1))["reason"] == "not_authorized"
    console.call_api("PUT", "groups/Office", {"checkpoints": "all"})
    assert doors["yard"].present_scan(*make_frames(scan_path, 1))["person"] == "Ada Secret"

    def get_yard_history():
        return [
            (entry["person"], entry["result"])
            for entry in console.call_api("GET", "history", door="yard")["entries"]
        ]

    wait_until(lambda: get_yard_history() == [("Ada Secret", "accepted"), ("Ada Secret", "denied")])
    doors["yard"].send_scan(directory / "absent")
    wait_until(lambda: get_door_states()["yard"] == "degraded")
    [yard] = [door for door in console.call_api("GET", "doors")["doors"] if door["name"] == "yard"]
    assert (yard["linked"], yard["problem_codes"]) == (False, ["scanner_failed"])

    console.call_api("DELETE", "people/Ada Secret", anonymise=True)
    assert get_yard_history() == [(None, "accepted"), (None, "denied")]
    assert "Secret" not in cluster.dump_database()
    for name in doors:
        with Store(directory / name) as store:
            assert "Secret" not in str(list(store.audit.iter_records()))
            assert store.audit.verify_chain().fault is None

    doors["yard"].process.kill()
    killed_at = time.monotonic()
    wait_until(lambda: get_door_states()["yard"] == "silent")
    assert time.monotonic() - killed_at < 7

    cluster.kill()
    console.call_api("GET", "people", expected_status=503)
    assert doors["lobby"].present_scan(*make_frames(scan_path, 1))["reason"] == "unknown"
    wait_until(lambda: (get_display_view()["result"] or {}).get("kind") == "rejected")
    cluster.start()
    wait_until(lambda: console.send_request("GET", "people").ok)
