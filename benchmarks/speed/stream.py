"""Streams real faces at 640 x 480 and 30 frames per second, with the embedding model enabled."""

import json
import os
import pickle
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.speed.embedding import KINECT_INTRINSICS, pad_to_full_frame, populate_gallery
from benchmarks.speed.harness import CLI_COMMAND, create_driver_environment, record_target_result
from benchmarks.speed.latency import simulate_empty_scene
from rangegate.matcher.scan import Intrinsics, Scan
from tests.support.real_dataset import RealDataset
from tests.support.recognizers import MODEL_DIRECTORY, load_embedding_recognizer

FPS = 30
SUBJECT_COUNT = 8
PRESENTATION_S = 3
GAP_S = 2.5
IDLE_S = 60
PLAYBACK_FRAME_COUNT = 150
PLAYBACK_MARGIN = 15  # frames, so that the recording outlasts the measurement
D415_INTRINSICS = Intrinsics(912, 912, 640, 360)


def run_stream_daemon(state_directory, directory, scanner_settings):
    """Run a daemon until its driver ends. Return its log entries and the driver's usage."""
    config_path = directory / "config.toml"
    config_path.write_text(
        "throttle.failures = 1000\n"
        f"[scanner]\noptions.directory = '{directory}'\n{scanner_settings}"
    )
    env = create_driver_environment(directory) | {"RANGEGATE_MODELS": str(MODEL_DIRECTORY)}
    command_line = [*CLI_COMMAND, "run", "--state", state_directory, "--config", config_path]
    os.sync()
    log = subprocess.run(command_line, stderr=subprocess.PIPE, env=env, check=True).stderr
    return [*map(json.loads, log.splitlines())], json.loads((directory / "usage").read_text())


def play_scenes(state_directory, scenes):
    """Stream `scenes`, which are (frames, duration in seconds) pairs, to a daemon."""
    with TemporaryDirectory() as temporary:
        Path(temporary, "scenes").write_bytes(pickle.dumps((KINECT_INTRINSICS, FPS, scenes)))
        return run_stream_daemon(state_directory, Path(temporary), "driver = 'stream'")


def play_through_librealsense(state_directory, scan, rng):
    """Stream the Kinect's `scan`, enlarged to a D415's frame, through the RealSense driver."""
    from tests.support.software_camera import SoftwareCamera

    zoom = D415_INTRINSICS.fx / KINECT_INTRINSICS.fx
    rows, columns = (np.indices((720, 1280)) - [[[360]], [[640]]]) / zoom + [[[239]], [[319]]]
    pixels = np.rint(rows).astype(int), np.rint(columns).astype(int)
    depth, color = scan.points[..., 2][pixels], scan.color[pixels]
    infrared = (
        np.minimum(scan.infrared[pixels] / np.quantile(scan.infrared, 0.999), 1) * 255
    ).astype(np.uint8)
    scans = (
        Scan.from_depth(
            depth + rng.random() * (depth > 0) * rng.integers(2, size=1280),
            D415_INTRINSICS,
            color,
            infrared,
        )
        for _ in range(PLAYBACK_FRAME_COUNT + PLAYBACK_MARGIN)
    )
    with TemporaryDirectory() as temporary:
        camera = SoftwareCamera(D415_INTRINSICS, depth.shape, infrared=True, color_scale=1)
        camera.record(Path(temporary, "camera.db3"), scans)
        settings = f"driver = 'playback'\noptions.frame_count = {PLAYBACK_FRAME_COUNT}"
        return run_stream_daemon(state_directory, Path(temporary), settings)


def main():
    if not (data_directory := os.environ.get("RANGEGATE_DATA")):
        print("RANGEGATE_DATA is not set, so there are no real faces to stream.")
        return
    dataset = RealDataset(Path(data_directory, "sets/kinect-near"), load_embedding_recognizer())
    rng = np.random.default_rng(0)
    gray_image = np.full((480, 640, 3), 110, np.uint8)
    empty_frames = [
        (depth.astype(np.uint16), gray_image) for depth in simulate_empty_scene(rng, 10)
    ]
    frontal_probes = {probe.person: probe for probe in dataset.probes if probe.is_frontal}

    def iter_scenes(is_enrolled):
        probes = [
            probe
            for name, probe in frontal_probes.items()
            if (name in dataset.names) == is_enrolled
        ]
        for probe in probes[:SUBJECT_COUNT]:
            scan = pad_to_full_frame(probe.scan, rng)
            yield [(scan.points[..., 2].astype(np.uint16), scan.color)], PRESENTATION_S
            yield empty_frames, GAP_S

    with TemporaryDirectory() as temporary:
        populate_gallery(
            state_directory := Path(temporary),
            dataset,
            sorted(Path(data_directory, "portraits/legislators").iterdir()),
        )
        for label, is_enrolled in ("enrolled people", True), ("impostors", False):
            scenes = list(iter_scenes(is_enrolled))
            log, usage = play_scenes(state_directory, scenes)
            frame_count, skipped_count = (
                len(scenes) // 2 * PRESENTATION_S * FPS,
                log[-1]["skipped_frames"],
            )
            accept_count = sum(line.get("decision") == "accept" for line in log)
            name = f"Stream: frames dropped, {len(scenes) // 2} {label} ({accept_count} accepted)"
            record_target_result(
                name, f"{skipped_count} of {frame_count}", "none", skipped_count == 0
            )
            written_kb = usage["written_bytes"] / frame_count / 1000
            name = f"Stream: written per frame of {label}"
            record_target_result(name, f"{written_kb:.2f} KB", "1.2 KB", written_kb <= 1.2)

        impostor = next(
            probe for name, probe in frontal_probes.items() if name not in dataset.names
        )
        log, usage = play_through_librealsense(
            state_directory, pad_to_full_frame(impostor.scan, rng), rng
        )
        reasons = sorted({line["reason"] for line in log if "reason" in line})
        dropped_count = usage["lost_frames"] + log[-1]["skipped_frames"]
        name = f"Stream: frames dropped, 1280 x 720 ({', '.join(reasons)})"
        record_target_result(
            name, f"{dropped_count} of {PLAYBACK_FRAME_COUNT}", "none", not dropped_count
        )

        cpu_load = play_scenes(state_directory, [(empty_frames, IDLE_S)])[1]["cpu_load"]
        record_target_result("Stream: idle, of one core", f"{cpu_load:.1%}", "5%", cpu_load < 0.05)
