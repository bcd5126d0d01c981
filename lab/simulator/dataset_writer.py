"""Write a labeled dataset of simulated scans that follows Lu and Jain's protocol."""

import csv
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

from rangegate.lab.simulator.capture_parameters import Shot
from rangegate.lab.simulator.expressions import Expression
from rangegate.lab.simulator.head_model import HeadModel
from rangegate.lab.simulator.identity import draw_person
from rangegate.lab.simulator.render import Capture, capture
from rangegate.lab.simulator.sensors import SENSORS, Sensor
from rangegate.matcher.detection.face import ANCHOR_NAMES

_DEPTH_SCALE = 10_000
_ENROLLMENT_YAWS = (0, -30, 30, -60, 60)
_GROUND_TRUTH_COLUMNS = (
    "scan",
    "person",
    "enrolled",
    "expression",
    "yaw",
    "pitch",
    "skin_tone",
    *(f"{anchor}_{axis}" for anchor in ANCHOR_NAMES for axis in "xyz"),
)


def write_dataset(
    output_directory: Path,
    head_model: HeadModel,
    *,
    enrolled_count: int,
    impostor_count: int,
    sensor: str = "vivid",
    include_smile: bool = False,
    include_infrared: bool = False,
    seed: int = 0,
    on_progress: Callable[[], None] | None = None,
) -> None:
    """Write five enrollment views per enrolled subject, and six probes per subject or impostor.

    `output_directory` must be new or empty. `include_smile` adds a sixth enrollment view.
    `on_progress` is called after each subject.
    """
    if sensor not in SENSORS:
        raise ValueError(f"sensor {sensor!r} is not one of {', '.join(SENSORS)}")
    if min(enrolled_count, impostor_count, seed) < 0:
        raise ValueError(
            f"enrolled_count={enrolled_count}, impostor_count={impostor_count} and seed={seed} "
            "must all be at least 0"
        )
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise ValueError(f"{output_directory} exists and is not an empty directory")
    sensor_model = SENSORS[sensor]
    output_directory.mkdir(parents=True, exist_ok=True)
    _write_camera(output_directory / "camera.json", sensor_model)

    def write_person(subject_id: int) -> list[list[object]]:
        rng = np.random.default_rng([seed, subject_id])
        person = draw_person(head_model, rng)
        name, is_enrolled = f"p{subject_id:04d}", subject_id < enrolled_count
        rows: list[list[object]] = []
        for stem, shot in _generate_protocol_shots(
            name, is_enrolled, include_smile, sensor_model, rng
        ):
            result = capture(person, shot, sensor_model, rng, infrared=include_infrared)
            _write_scan(output_directory / stem, result)
            labels = [f"{stem}.depth.png", name, int(is_enrolled), shot.expression]
            pose = [f"{shot.yaw:.1f}", f"{shot.pitch:.1f}", f"{person.appearance.skin_tone:.2f}"]
            rows.append(
                [*labels, *pose, *(f"{coordinate:.1f}" for coordinate in result.anchors.flat)]
            )
        return rows

    # Threads suffice, because the renderer and the encoders release the GIL.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        with (output_directory / "truth.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(_GROUND_TRUTH_COLUMNS)
            for rows in pool.map(write_person, range(enrolled_count + impostor_count)):
                writer.writerows(rows)
                if on_progress is not None:
                    on_progress()
    finally:
        pool.shutdown(cancel_futures=True)


def _generate_protocol_shots(
    name: str, is_enrolled: bool, include_smile: bool, sensor: Sensor, rng: Generator
) -> Iterator[tuple[str, Shot]]:
    """Yield the file stem and the shot of each scan of the subject `name`."""

    def make_shot(yaw: float, expression: Expression) -> Shot:
        range_mm = sensor.max_distance_mm - sensor.min_distance_mm
        distance = sensor.min_distance_mm + range_mm * rng.uniform(0.25, 0.7)
        # Keep the head near the image center as the yaw displaces the nose.
        offset_x = 70 * float(np.sin(np.radians(yaw))) + rng.uniform(-20, 20)
        pitch, roll = rng.triangular(-15, 0, 15), rng.normal(0, 3)
        offset = (offset_x, rng.uniform(-15, 15))
        return Shot(
            yaw=yaw, pitch=pitch, roll=roll, distance=distance, offset=offset, expression=expression
        )

    if is_enrolled:
        for view_index, yaw in enumerate(_ENROLLMENT_YAWS):
            yield f"enroll/{name}/view{view_index}", make_shot(yaw + rng.uniform(-6, 6), "neutral")
    expressions: tuple[Expression, ...] = ("neutral", "smile")
    for expression in expressions:
        for side, yaw_range in (("front", (-10, 10)), ("right", (-60, -35)), ("left", (35, 60))):
            yield (
                f"probe/{name}/{expression}-{side}",
                make_shot(rng.uniform(*yaw_range), expression),
            )
    # Sampled last, so that the other scans do not depend on `include_smile`.
    if is_enrolled and include_smile:
        yield f"enroll/{name}/view{len(_ENROLLMENT_YAWS)}", make_shot(rng.uniform(-6, 6), "smile")


def _write_camera(path: Path, sensor: Sensor) -> None:
    intrinsics = sensor.intrinsics
    camera = {
        "width": sensor.width,
        "height": sensor.height,
        "intrinsic_matrix": [
            intrinsics.fx,
            0,
            0,
            0,
            intrinsics.fy,
            0,
            intrinsics.cx,
            intrinsics.cy,
            1,
        ],
        "depth_scale": _DEPTH_SCALE,
    }
    path.write_text(json.dumps(camera) + "\n")


def _write_scan(stem: Path, result: Capture) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    raw_depth = np.rint(result.depth * (_DEPTH_SCALE / 1000)).astype(np.uint16)
    Image.fromarray(raw_depth).save(f"{stem}.depth.png", compress_level=3)
    if result.scan.color is not None:
        Image.fromarray(result.scan.color).save(f"{stem}.color.jpg", quality=92)
    if result.scan.infrared is not None:
        Image.fromarray(result.scan.infrared).save(f"{stem}.ir.png", compress_level=3)
