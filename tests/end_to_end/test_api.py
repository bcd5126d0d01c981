"""The REST API, against a real daemon and gallery. The tests share both."""

import csv
import io
import json
import re
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
from PIL import Image

from rangegate.gallery.access.permissions import ROLES
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from tests.support.cli import run_cli
from tests.support.waiting import wait_until

PASSWORD = "correct horse"
# `POST session` is absent because it needs no role.
ENDPOINTS_BY_MINIMUM_ROLE = {
    "display": "GET session, DELETE session, GET display",
    "guard": "PUT session/password, GET people, GET people/{name}, GET groups, GET history,"
    " GET groups/{name}, GET settings,"
    " GET history.csv, GET doors, GET live, GET events",
    "reception": "POST people, PATCH people/{name}, DELETE people/{name}, POST enrolments,"
    " POST enrolments/{id}/views, DELETE enrolments/{id}, POST scans, GET roster, POST roster",
    "administrator": "PUT groups/{name}, DELETE groups/{name}, GET operators, POST operators,"
    " PATCH settings,"
    " DELETE operators/{name}, GET struggles, GET recordings, GET recordings/sheet, GET disclosure",
}


def read_upload_files(dataset, person):
    files = [*(dataset / "enroll" / person).iterdir(), dataset / "camera.json"]
    return [("files", (file.name, file.read_bytes())) for file in files]


def list_changes(console, **query):
    entries = console.call_api("GET", "history", result="change", **query)["entries"]
    return [(entry["reason"], entry["by"]) for entry in reversed(entries)]


def test_each_endpoint_enforces_its_minimum_role(console):
    minimum_roles = {
        tuple(endpoint_text.split()): role
        for role in ROLES
        for endpoint_text in ENDPOINTS_BY_MINIMUM_ROLE[role].split(",")
    }
    documented_security = {
        (method.upper(), path.removeprefix("/api/v1/")): operation.get("security")
        for path, operations in console.call_api("GET", "openapi.json", caller=None)[
            "paths"
        ].items()
        for method, operation in operations.items()
    }
    assert documented_security.pop(("POST", "session")) is None
    assert documented_security == {
        endpoint: [{"HTTPBearer": [role]}] for endpoint, role in minimum_roles.items()
    }
    read_only_token = console.address.partition("token=")[2]
    for (method, path), minimum_role in minimum_roles.items():
        for caller in None, "rg_wrong", read_only_token, *ROLES:
            with console.send_request(
                method, re.sub("{.*}", "nobody", path), caller, stream=True
            ) as response:
                if caller not in ROLES:
                    assert response.status_code == 401, (method, path, caller)
                elif ROLES.index(caller) < ROLES.index(minimum_role):
                    assert response.status_code == 403, (method, path, caller)
                else:
                    assert response.status_code in (200, 204, 404, 422), (method, path, caller)
    console.call_api(
        "DELETE", "people/p0000", caller="reception", expected_status=403, anonymise=True
    )
    console.call_api("GET", "history", caller="reception", expected_status=403, result="change")
    console.call_api("GET", "display", caller="display", expected_status=403, door="vault")


def test_foreign_origins_and_invalid_requests_are_refused(console):
    response = console.send_request("GET", "people", headers={"Origin": "https://evil.example"})
    assert response.status_code == 403
    response = console.send_request("GET", "people", headers={"Host": "evil.example"})
    assert response.status_code == 403
    assert console.send_request("POST", "session", None, data=b" " * 70_000).status_code == 413
    assert console.send_request("POST", "session", None, data=iter([b"{}"])).status_code == 411
    for path in "", "display", "console.js", "nothing":
        policy = console.http.get(f"{console.base_url}/{path}").headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
    before = console.call_api("GET", "people/p0000")
    for body in (
        {"valid_untill": "today"},
        {"card": "x", "enabled": False},
        {"name": "a\0"},
        {"name": "\ud800"},
        {"enabled": "no"},
    ):
        console.call_api("PATCH", "people/p0000", body, expected_status=422)
    console.call_api("PATCH", "people/p0000", {"card": 5, "name": ".."}, expected_status=422)
    console.call_api("PATCH", "people/p0000", {"card": 5, "group": "Nope"}, expected_status=409)
    assert console.call_api("GET", "people/p0000") == before
    response_body = console.call_api("POST", "session", {"password": PASSWORD}, None, 422)
    assert PASSWORD not in response_body["detail"]


def test_sign_in_is_throttled_and_revocation_ends_sessions(console):
    options = "--state", console.state_directory
    console.call_api(
        "POST", "operators", {"name": "rita", "role": "reception", "password": PASSWORD}
    )
    credentials = {"name": "rita", "password": PASSWORD}
    first, second = (
        console.call_api("POST", "session", credentials, None)["token"] for _ in range(2)
    )
    console.call_api("DELETE", "session", caller=first)
    console.call_api("GET", "people", caller=first, expected_status=401)
    console.call_api("POST", "people", {"name": "by rita"}, second)
    assert list_changes(console, person="by rita") == [("add", "rita")]
    for _ in range(5):
        console.call_api("POST", "session", credentials | {"password": "wrong"}, None, 401)
    console.call_api("POST", "session", credentials, None, 429)

    with console.send_request("GET", "events", second, stream=True) as stream:
        run_cli("operators", "revoke", "rita", *options)
        console.call_api("GET", "people", caller=second, expected_status=401)
        assert b"event: health" in stream.content  # `content` blocks until the stream ends
    token = run_cli(
        "operators", "add", "rita", "--role", "guard", "--token", *options
    ).stdout.split()[-1]
    console.call_api("GET", "people", caller=second, expected_status=401)
    console.call_api("DELETE", "people/p0000", caller=token, expected_status=403)
    assert token not in (console.state_directory / "gallery.db-wal").read_text("latin-1")


def test_visitor_lifecycle_from_creation_to_anonymisation(console, dataset, make_frames):
    name, path = "=Zoë/<b> O\u2019Neil", "people/" + quote("=Zoë/<b> O\u2019Neil", safe="")
    scan_path, daemon = dataset / "enroll/p0002/view0.depth.png", console.daemon
    console.call_api("DELETE", "people/p0002", caller="reception")
    console.call_api("POST", "people", {"name": name, "card": str(2**63 - 1)}, "reception")
    assert daemon.present_scan(*make_frames(scan_path, 1))["reason"] == "unknown"
    assert daemon.control.status().state == "ready"

    def upload_scans(files, **options):
        return console.send_request(
            "POST", "scans", "reception", data={"person": name} | options, files=files
        )

    assert "consent" in upload_scans(read_upload_files(dataset, "p0002")).json()["detail"]
    response = upload_scans(read_upload_files(dataset, "p0001"), consent="x")
    assert "already enrolled as p0001" in response.text
    malformed_response = upload_scans([("files", ("../../evil.ply", b"ply"))], consent="x")
    assert malformed_response.json()["detail"].startswith("evil.ply: ")
    enrolled_person = upload_scans(
        read_upload_files(dataset, "p0002"), consent="form 1", valid_until="today"
    ).json()["person"]
    assert (enrolled_person["views"], enrolled_person["consent"]["by"]) == (5, "reception")
    assert daemon.present_scan(*make_frames(scan_path, 1))["card"] == 2**63 - 1
    console.call_api("PATCH", path, {"valid_until": "yesterday"}, "reception")
    assert daemon.present_scan(*make_frames(scan_path, 1))["reason"] == "not_authorized"

    entries = console.call_api("GET", "history", caller="guard", search="zoe oneil", since="today")[
        "entries"
    ]
    assert [(entry["result"], entry["door"]) for entry in entries] == [
        ("denied", "lobby"),
        ("accepted", "lobby"),
    ]
    csv_response = console.send_request(
        "GET", "history.csv", params={"person": name, "time_zone": "Asia/Kolkata"}
    )
    rows = list(csv.DictReader(io.StringIO(csv_response.content.decode("utf-8-sig"))))
    assert [(row["person"], row["time"][-6:]) for row in rows] == [(f"'{name}", "+05:30")] * 2

    with zipfile.ZipFile(
        io.BytesIO(console.send_request("GET", "disclosure", params={"person": name}).content)
    ) as archive:
        assert json.loads(archive.read("person.json"))["consent"]["reference"] == "form 1"
        assert archive.read("face.ply").startswith(b"ply")
        assert sum(entry.startswith("recordings/") for entry in archive.namelist()) == 2
        assert b"denied" in archive.read("history.csv") and b"p0001" not in archive.read(
            "history.csv"
        )
        assert b"MISSING" not in archive.read("README.txt")
    assert ("download", "administrator") in list_changes(console, person=name)

    assert "Zoë" in str(console.call_api("GET", "live"))
    console.call_api("DELETE", path, anonymise=True)
    console.call_api("GET", path, expected_status=404)
    with Store(console.state_directory) as store:
        assert store.audit.verify_chain().fault is None
        assert not re.search(f"Neil|{2**63 - 1}", str(list(store.audit.iter_records())))
    wait_until(lambda: "Zoë" not in str(console.call_api("GET", "live")))


def test_live_enrollment_shows_prompts_on_display(console, list_enrollment_scans, make_frames):
    def begin_enrollment(**options):
        return console.call_api(
            "POST", "enrolments", {"person": "cy", "consent": "form 2"} | options, "reception"
        )["step"]

    def get_new_hint():
        hint = console.call_api("GET", "display", caller="display")["view"]["hint"]
        return hint not in hints and hint

    step = begin_enrollment()
    # It belongs to another operator.
    console.call_api("POST", f"enrolments/{step['id']}/views", expected_status=404)
    console.call_api("DELETE", f"enrolments/{step['id']}", caller="reception")
    hints = []
    wait_until(lambda: get_new_hint() == "cancelled")
    hints.append("cancelled")
    progress = {"step": begin_enrollment(valid_until="tomorrow")}
    with ThreadPoolExecutor() as pool:
        for scan in list_enrollment_scans("p0002"):
            hints.append(wait_until(get_new_hint))
            path = f"enrolments/{progress['step']['id']}/views"
            view_future = pool.submit(console.call_api, "POST", path, caller="reception")
            time.sleep(0.3)
            console.daemon.send_scan(scan)
            progress = view_future.result()
    assert hints[1] == "look_straight" and hints[-1] == "smile"
    assert progress["done"]["person"]["valid_until"]
    assert ("enroll", "reception") in list_changes(console, person="cy")
    event = console.daemon.present_scan(*make_frames(list_enrollment_scans("p0002")[0], 1))
    assert event["person"] == "cy"


def test_frequent_rejects_are_attributed_for_administrators_only(console, save_depth, tmp_path):
    console.call_api("POST", "people", {"name": "eve"})
    rng = np.random.default_rng(0)
    subject = draw_person(load_heads(None), np.random.default_rng([0, 0]))  # p0000
    shot = Shot(55, 15, expression="smile", occluder="fringe")
    frames = [
        save_depth(np.rint(10 * capture(subject, shot, SENSORS["vivid"], rng).depth))
        for _ in range(4)
    ]
    decisions = [console.daemon.present_scan(frame) for frame in frames]
    rejects = [event for event in decisions if event["decision"] == "reject"]
    assert len(rejects) >= 2 and "p0000" not in json.dumps(rejects)

    [summary] = console.call_api("GET", "struggles")
    assert (summary["person"], summary["doors"]) == ("p0000", {"lobby": summary["rejects"]})
    assert list(summary["causes"]) == ["Not recognised: looking away"]
    audit_process = run_cli(
        "audit",
        "--person",
        "p0000",
        "--decision",
        "reject",
        "--state",
        console.state_directory,
        "--json",
    )
    assert len(audit_process.results) == summary["rejects"]
    for query in {}, {"person": "p0000"}, {"search": "p0"}:
        entries = console.call_api(
            "GET", "history", caller="reception", result="rejected", **query
        )["entries"]
        assert not any(entry["person"] for entry in entries) and bool(entries) != bool(query)

    recording = next(
        entry
        for entry in console.call_api("GET", "recordings", person="p0000")["recordings"]
        if entry["reason"] == "unknown"
    )
    query = {"door": "lobby", "id": recording["id"]}
    sheet = console.send_request("GET", "recordings/sheet", params=query | {"person": "p0000"})
    assert Image.open(io.BytesIO(sheet.content)).height > 700
    assert ("inspect", "administrator") in list_changes(console, person="p0000")
    console.call_api("GET", "recordings/sheet", expected_status=409, person="eve", **query)
    run_cli(
        "recordings",
        recording["id"],
        "-o",
        tmp_path / "sheet.png",
        "--state",
        console.state_directory,
    )
    assert Image.open(tmp_path / "sheet.png").height > 700


def test_event_stream_emits_grant_only_for_live_accept(console, dataset, make_frames):
    scan_path = dataset / "enroll/p0001/view0.depth.png"
    with console.send_request("GET", "events", "guard", stream=True) as stream:
        lines = filter(None, stream.iter_lines(chunk_size=1))
        events = (
            (kind[7:].decode(), json.loads(data[6:]))
            for kind, data in zip(lines, lines, strict=True)
        )
        assert next(events)[1]["state"] == "ready"
        [frame] = make_frames(scan_path, 1)
        accept, _ = (console.daemon.present_scan(frame) for _ in range(2))
        (first, grant), (second, record), (third, repeat) = next(events), next(events), next(events)
    assert (first, second, third) == ("grant", "record", "record")
    assert (grant["person"], grant["expires"]) == ("p0001", accept["expires"])
    assert "expires" not in record and "card" not in record
    assert (repeat["reason"], repeat["hint"], repeat["person"]) == ("repeated", "try_again", None)


def test_roster_import_applies_only_previewed_changes(console, tmp_path):
    (file := tmp_path / "hr.csv").write_text(
        "Who,Employee ID,State\np0001,1,Gone\nnew one,2,Here\n"
    )
    mapping = {
        "columns": [["Who", "person"], ["State", "enabled"]],
        "values": [["enabled", "gone", "no"], ["enabled", "here", "yes"]],
    }

    def post_roster(**fields):
        fields |= {"add": True, "mapping": json.dumps(mapping)}
        return console.send_request(
            "POST", "roster", "reception", data=fields, files={"file": file.read_bytes()}
        )

    preview = post_roster(dry_run=True).json()
    assert [(item["person"], item["new"]) for item in preview["changes"]] == [
        ("p0001", False),
        ("new one", True),
    ]
    options = "--add --column Who=person --column State=enabled"
    options += " --value enabled:Gone=no --value enabled:Here=yes"
    dry_run_process = run_cli(
        "roster", "import", file, "--dry-run", *options.split(), "--state", console.state_directory
    )
    assert "change p0001  enabled yes -> no; staff_number none -> 1" in dry_run_process.stdout
    console.call_api("PATCH", "people/p0001", {"staff_number": "1"})
    assert post_roster(previewed=preview["digest"]).status_code == 409
    assert console.call_api("GET", "people/p0001")["enabled"]
    assert post_roster(previewed=post_roster(dry_run=True).json()["digest"]).json()["changed"] == 2
    assert [
        item["name"] for item in console.call_api("GET", "people", subset="disabled")["people"]
    ] == ["p0001"]


def test_duplicate_names_are_addressed_by_id(console):
    first, second = (
        console.call_api("POST", "people", {"name": "Kim Lee"})["person"] for _ in range(2)
    )
    for path, query in ("people/Kim Lee", {}), ("history", {"person": "Kim Lee"}):
        detail = console.call_api("GET", path, expected_status=409, **query)["detail"]
        assert first["id"] in detail and second["id"] in detail
    changed = console.call_api("PATCH", f"people/{second['id']}", {"name": "", "enabled": False})[
        "person"
    ]
    assert (changed["name"], changed["enabled"]) == ("Kim Lee", False)
    assert console.call_api("GET", f"people/{first['id']}") == first
    console.call_api("DELETE", f"people/{second['id']}")
    console.call_api(
        "POST", "enrolments", {"person": second["id"], "consent": "x"}, expected_status=404
    )
    console.call_api("PATCH", f"people/{first['id']}", {"name": "Kim Lee Park"})
    console.call_api(
        "POST", "enrolments", {"person": "Kim Lee", "consent": "x"}, expected_status=409
    )
    console.call_api("DELETE", f"people/{second['id']}", anonymise=True)
    assert list_changes(console, search="kim lee") == [
        ("add", "administrator"),
        ("rename", "administrator"),
    ]
