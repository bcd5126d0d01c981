import numpy as np
import pytest

from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.matcher.enrollment import enroll_scans
from rangegate.matcher.search.gallery import Gallery
from tests.support.recognizers import BASELINE_RECOGNIZER

GALLERY_SIZE = 10


@pytest.fixture(scope="session")
def subjects():
    """Sixteen simulated subjects. The first GALLERY_SIZE are enrolled; the rest are impostors."""
    head_model = load_heads()
    return [
        draw_person(head_model, np.random.default_rng([7, subject_id])) for subject_id in range(16)
    ]


@pytest.fixture(scope="session")
def simulate_capture(subjects):
    def capture_subject(subject_id, sensor="vivid", seed=0, color=True, infrared=False, **shot):
        sensor = SENSORS[sensor] if isinstance(sensor, str) else sensor
        shot.setdefault("distance", (sensor.min_distance_mm + sensor.max_distance_mm) / 2)
        shot.setdefault("is_hair_loose", False)
        rng = np.random.default_rng([subject_id, seed, round(shot.get("yaw", 0)) + 360])
        return capture(
            subjects[subject_id], Shot(**shot), sensor, rng, color=color, infrared=infrared
        )

    return capture_subject


@pytest.fixture(scope="session")
def templates(simulate_capture):
    return [
        enroll_scans(
            [simulate_capture(subject_id, seed=99, yaw=yaw).scan for yaw in (0, -30, 30, -60, 60)],
            BASELINE_RECOGNIZER,
        )
        for subject_id in range(GALLERY_SIZE)
    ]


@pytest.fixture
def gallery(templates):
    gallery = Gallery(templates.__getitem__)
    for subject_id, template in enumerate(templates):
        gallery.upsert_subject(subject_id, BASELINE_RECOGNIZER.build_index_features(template))
    return gallery
