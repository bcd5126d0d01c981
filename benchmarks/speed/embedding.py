"""Compares latency with the embedding model to OpenCV's pipeline, on the same real faces."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.galleries import build_distractor_template
from benchmarks.opencv_baseline import OpenCvPipeline
from benchmarks.speed.harness import print_measurement, record_target_result, run_daemon, time_call
from benchmarks.speed.latency import format_latency
from rangegate.common.process_pool import map_in_processes
from rangegate.gallery.index import compute_index_features
from rangegate.gallery.sqlite.store import DATABASE_FILE, Store, create_store
from rangegate.matcher.scan import Intrinsics, Scan
from rangegate.matcher.templates.template import Template
from tests.support.real_dataset import RealDataset
from tests.support.recognizers import MODEL_DIRECTORY, load_embedding_recognizer

GALLERY_SIZE = 1000
ROUND_COUNT = 3
KINECT_INTRINSICS = Intrinsics(365, 365, 319, 239)
WALL_DISTANCE_MM = 2500


def pad_to_full_frame(scan, rng):
    """Center `scan`, which is cropped to the head, in a 640 x 480 frame with a wall behind it."""
    depth = rng.normal(WALL_DISTANCE_MM, 3, (480, 640))
    color = rng.integers(90, 130, (480, 640, 3), np.uint8)
    rows, columns = scan.valid.shape
    window = np.s_[239 - rows // 2 :, 319 - columns // 2 :]
    depth[window][:rows, :columns] = scan.points[..., 2]
    color[window][:rows, :columns] = scan.color
    infrared = np.zeros((480, 640), np.uint16)
    infrared[window][:rows, :columns] = scan.infrared
    return Scan.from_depth(depth, KINECT_INTRINSICS, color, infrared)


def populate_gallery(state_directory, dataset, portrait_paths):
    """Enroll the subjects of `dataset`, then simulated heads paired with `portrait_paths`."""
    # The closure is pickled, so it must not capture `dataset` and its embedding model.
    names = dataset.names
    real_templates = [dataset.enrolled_subjects[index][0] for index in range(len(names))]

    def build_enrollment(index):
        if index < len(names):
            name, template = names[index], Template.from_bytes(real_templates[index])
        else:
            name, template = str(index), build_distractor_template(index, portrait_paths[index])
        features = compute_index_features(template, load_embedding_recognizer())
        return name, template.to_bytes(), features, template.view_count

    enrollments = map_in_processes(build_enrollment, GALLERY_SIZE, "Enrolling")
    create_store(state_directory)
    with Store(state_directory) as store, store.database.transaction():
        for enrollment in enrollments:
            store.people.save_enrollment(*enrollment, existing_person=None)


def main():
    if not (data_directory := os.environ.get("RANGEGATE_DATA")):
        print("RANGEGATE_DATA is not set, so there are no real faces to embed.")
        return
    dataset = RealDataset(Path(data_directory, "sets/kinect-near"), load_embedding_recognizer())
    rng = np.random.default_rng(0)
    frames = [pad_to_full_frame(probe.scan, rng) for probe in dataset.probes]
    is_mated = np.tile([probe.person in dataset.names for probe in dataset.probes], ROUND_COUNT)
    pipeline = OpenCvPipeline()
    latency_ms, opencv_ms, events = [], [], []
    with TemporaryDirectory() as temporary:
        state_directory = Path(temporary)
        populate_gallery(
            state_directory,
            dataset,
            sorted(Path(data_directory, "portraits/legislators").iterdir()),
        )
        bytes_per_person = (state_directory / DATABASE_FILE).stat().st_size / GALLERY_SIZE
        for _ in range(ROUND_COUNT):  # interleaved, so that both run under the same system load
            opencv_ms += [1000 * time_call(pipeline, frame.color) for frame in frames]
            run = run_daemon(state_directory, frames, RANGEGATE_MODELS=str(MODEL_DIRECTORY))
            latency_ms += run.latency_ms.tolist()
            events += run.events
    latency_ms, opencv_median_ms = np.array(latency_ms), np.median(opencv_ms)
    accept_count = sum(event.decision == "accept" for event in events)
    print(f"With the embedding model: real faces at 640 x 480, {GALLERY_SIZE:,} enrolled")
    print_measurement("OpenCV's YuNet and SFace, to its embedding", format_latency(opencv_ms))
    print_measurement(
        f"enrolled people ({accept_count} of {is_mated.sum()} accepted)",
        format_latency(latency_ms[is_mated]),
    )
    print_measurement("impostors", format_latency(latency_ms[~is_mated]))
    for label, mask, target in ("enrolled people", is_mated, 2.2), ("impostors", ~is_mated, 2):
        ratio = opencv_median_ms / np.median(latency_ms[mask])
        record_target_result(
            f"OpenCV against {label}", f"{ratio:.2f}x", f"{target}x", ratio >= target
        )
    print_measurement("start to ready", f"{run.startup_s:.1f} s")
    record_target_result(
        "Peak resident memory", f"{run.peak_mb:.0f} MB", "400 MB", run.peak_mb <= 400
    )
    print_measurement(
        "on disk, per person with one image", f"{bytes_per_person / 1000:.1f} KB", "96 KB"
    )
