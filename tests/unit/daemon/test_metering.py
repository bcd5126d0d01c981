from rangegate.daemon.capture.metering import MeteringTarget


def test_target_follows_a_face_in_steps_and_is_released():
    near, swayed, moved = (0, 0, 800), (20, 0, 800), (200, 0, 800)
    timeline = [
        (0.0, near, near),
        (0.2, moved, near),  # too soon after the last change
        (1.0, swayed, near),
        (1.1, moved, moved),
        (2.0, None, moved),  # a missed detection
        (3.2, None, None),
    ]
    target = MeteringTarget()
    for now, face_position, expected in timeline:
        target.update_position(face_position, now)
        assert target.position == expected, now
