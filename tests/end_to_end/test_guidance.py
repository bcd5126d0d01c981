"""The guidance that a daemon publishes while a subject approaches a streaming camera."""

import json

import numpy as np
import zmq

from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads


def test_guidance_tracks_face_on_separate_socket(
    start_daemon, exit_stack, state_directory, save_depth
):
    daemon = start_daemon("zone.near_mm = 900\nrequire_card = true")
    subscriber = exit_stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
    subscriber.rcvtimeo = 20_000
    subscriber.subscribe(b"guidance")
    subscriber.connect(daemon.statuses[-1]["guidance"])
    assert json.loads(subscriber.recv_multipart()[1]) == {"face": None, "hint": "present_card"}
    rng = np.random.default_rng(1)
    person = draw_person(load_heads(None), rng)

    def get_guidance(distance_mm=1200, offset_mm=0, yaw=0):
        shot = Shot(yaw=yaw, distance=distance_mm, offset=(offset_mm, 0))
        daemon.send_scan(
            save_depth(np.rint(10 * capture(person, shot, SENSORS["vivid"], rng).depth)),
            part="stream",
        )
        while True:
            guidance = json.loads(subscriber.recv_multipart()[1])
            if (
                guidance["face"]
                and abs(guidance["face"]["distance_mm"] - np.hypot(distance_mm, offset_mm)) < 25
            ):
                assert guidance.keys() == {"face", "hint"}
                return guidance["hint"], guidance["face"]["x"]

    assert get_guidance(2100)[0] == "closer"  # just outside the zone
    assert get_guidance(800)[0] == "back"
    # To the sensor's right, which is the person's own left.
    hint, x = get_guidance(1500, offset_mm=170)
    assert hint == "right" and x < 0.25
    assert get_guidance(1300, offset_mm=-150)[0] == "left"
    assert get_guidance(1100)[0] == "present_card"
    daemon.control.present(card=1)
    assert get_guidance(1000, yaw=45)[0] == "face_the_scanner"
    daemon.process.terminate()
    assert all("schema" in event for event in daemon.iter_events())
