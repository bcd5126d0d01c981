"""The accuracy targets on real faces, with OpenCV's YuNet and SFace beside them."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import opencv_baseline
from benchmarks.accuracy.rows import format_maximum_row, format_minimum_row, print_table
from benchmarks.galleries import build_distractor_template
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.training.portraits import compute_portrait_embeddings, read_portrait_collections
from rangegate.matcher.scan import Channel
from rangegate.matcher.scoring.calibration import CALIBRATION_FMRS
from rangegate.matcher.scoring.thresholds import (
    MAX_ATTACK_ACCEPT_RATE,
    STRICT_ATTACK_ACCEPT_RATE,
    Budget,
)
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.visualization.scan_image import render_channel
from tests.support import image_conditions
from tests.support.real_dataset import FIVE_VIEW_PROTOCOL, RealDataset
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

# Minimum true accept rates of frontal and of all scans. Then that of frontal scans in the dark.
TARGETS = {"kinect-near": ((0.98, 0.96), 0.95), "kinect-far": ((0.96, 0.85), 0.85)}
LARGE_GALLERY_SIZE = 1000
# The enrolled subjects who appear to be women, model-labelled from their images.
WOMEN = {
    "kinect-near": "r16",
    "kinect-far": "r06 r08 r10 r13 r17 r20 r25 r26 r29 r36",
    "kinect-poses": "c02 c05 c08",
}


def get_data_directory():
    return Path(os.environ["RANGEGATE_DATA"])


@cache
def get_legislator_paths():
    return read_portrait_collections(get_data_directory() / "portraits")[0].paths


@cache
def compute_legislator_embeddings():
    embedding_model = load_embedding_recognizer().embedding_model
    return compute_portrait_embeddings(get_legislator_paths(), embedding_model)


def iter_identification_rows(dataset, names, frontal_target=None, overall_target=None):
    """Yield the rates of `names`, the identity that was accepted for each probe of `dataset`."""
    frontal_accepts, true_accepts, false_accepts = dataset.compute_identification_rates(names)
    yield format_minimum_row("frontal scans accepted", frontal_accepts, frontal_target)
    yield format_minimum_row("all scans accepted", true_accepts, overall_target)
    for label, is_woman in ("women", True), ("men", False):
        accepts = [
            name == probe.person
            for probe, name in zip(dataset.probes, names, strict=True)
            if probe.person in dataset.names
            and (probe.person in WOMEN[dataset.name].split()) == is_woman
        ]
        yield format_minimum_row(f"    of {label}", estimate_rate(accepts))
    yield format_maximum_row("false accepts or misidentifications", false_accepts)


def print_identification(title, dataset, *targets):
    rows = iter_identification_rows(dataset, dataset.identify_probes(), *targets)
    print_table(f"{dataset.name} (real), {title}", rows)


def iter_impostor_rows(dataset):
    scores = dataset.compute_impostor_scores()
    threshold = Budget().compute_accept_threshold(1, is_verification=True)
    yield format_maximum_row("false claims accepted", estimate_rate(scores >= threshold))
    for fmr in CALIBRATION_FMRS[1:]:
        matches = estimate_rate(scores >= -np.log(fmr))
        yield format_maximum_row(f"    at the threshold for an FMR of {fmr:g}", matches, fmr)


def iter_attack_rows(dataset, mask_limit):
    yield format_maximum_row(
        "printed masks accepted", dataset.measure_printed_mask_attacks(), mask_limit
    )
    for kind, attack_accepts in dataset.measure_print_attacks(step=3).items():
        yield format_maximum_row(kind, attack_accepts)


def iter_check_rows(dataset, has_targets):
    """Set `has_targets` to apply the true accept targets, which assume the embedding model."""
    small_gallery_target, true_accept_target = (0.90, 0.95) if has_targets else (None, None)
    for size in 1, 3:
        true_accepts, false_accepts = dataset.measure_small_galleries(size)
        yield format_minimum_row(
            f"frontal scans accepted, galleries of {size}", true_accepts, small_gallery_target
        )
        yield format_maximum_row("    false accepts or misidentifications", false_accepts)
    yield format_minimum_row(
        "frontal scans accepted, claimed identity",
        dataset.measure_verification_rate(),
        true_accept_target,
    )
    yield from iter_impostor_rows(dataset)
    yield from iter_attack_rows(dataset, MAX_ATTACK_ACCEPT_RATE)
    yield format_maximum_row(
        "two people fused at enrolment", dataset.measure_mixed_enrollment_rate(step=3)
    )
    yield format_minimum_row(
        "own frontal scans that can be added",
        dataset.measure_template_update_rate(),
        true_accept_target,
    )
    yield format_minimum_row(
        "own off-axis scans that can be added",
        dataset.measure_template_update_rate(is_frontal=False),
    )
    yield from iter_duplicate_rows(dataset, true_accept_target)
    attributions = "mated, correctly", "mated, to another person", "of impostors"
    for label, rate in zip(attributions, dataset.measure_reject_attribution(), strict=True):
        yield format_minimum_row(f"rejects attributed: {label}", rate)


def iter_duplicate_rows(dataset, detection_target):
    detected, false_duplicates = dataset.measure_duplicate_detection()
    yield format_minimum_row("frontal duplicates detected", detected, detection_target)
    yield format_maximum_row("different people rejected as duplicates", false_duplicates, 1 / 200)


def iter_opencv_rows(dataset, channel):
    """Evaluate OpenCV on one view in `channel`, at the threshold for the target FPIR."""
    pipeline = opencv_baseline.OpenCvPipeline()
    threshold = opencv_baseline.compute_cosine_threshold(
        compute_legislator_embeddings(), Budget().target_fpir / len(dataset.names)
    )

    def embed_scan(scan, face=None):
        return pipeline(render_channel(scan, face, channel))

    embeddings = {
        probe.person: embed_scan(probe.scan, probe.face) for probe in dataset.enrollment_probes
    }
    enrolled = {name: embedding for name, embedding in embeddings.items() if embedding is not None}

    def identify_scan(scan, face=None):
        if (embedding := embed_scan(scan, face)) is None:
            return None
        name = max(enrolled, key=lambda name: enrolled[name] @ embedding)
        return name if enrolled[name] @ embedding >= threshold else None

    names = [identify_scan(probe.scan, probe.face) for probe in dataset.probes]
    yield from iter_identification_rows(dataset, names)
    print_accepts = [
        identify_scan(scan) == name
        for subject_id, name in enumerate(dataset.names)
        for kind, scan in dataset.generate_print_attacks(subject_id, step=len(dataset.probes))
        if kind == "flat photograph"
    ]
    yield format_minimum_row("flat photographs accepted", estimate_rate(print_accepts))


def build_distractor_records(count):
    portrait_paths = get_legislator_paths()

    def build_record(index):
        template = build_distractor_template(index, portrait_paths[index])
        return EnrollmentRecord.from_template(template, load_embedding_recognizer())

    return map_in_processes(build_record, count, "Enrolling")


def report_single_view_set(name):
    directory = get_data_directory() / "sets" / name
    targets, dark_target = TARGETS[name]
    dataset = RealDataset(directory, load_embedding_recognizer())
    print_identification("with the networks", dataset, *targets)
    print_table(f"{name}, OpenCV's YuNet and SFace", iter_opencv_rows(dataset, Channel.COLOR))
    print_table(f"{name}, checks", iter_check_rows(dataset, has_targets=name == "kinect-near"))

    dark_dataset = dataset.transform_probes(image_conditions.switch_off_light)
    print_identification("in the dark", dark_dataset, dark_target)
    print_table(f"{name}, impostors in the dark", iter_impostor_rows(dark_dataset))
    color_dataset = dataset.transform_enrollments(image_conditions.remove_infrared)
    cross_dataset = dark_dataset.transform_enrollments(image_conditions.remove_infrared)
    print_identification("in the dark, enrolled without infrared", cross_dataset)
    print_table(f"{name}, impostors across channels", iter_impostor_rows(cross_dataset))

    color_dataset = color_dataset.transform_probes(image_conditions.remove_infrared)
    print_identification("without infrared", color_dataset)
    if name == "kinect-near":
        for degrade in image_conditions.shift_color, image_conditions.add_backlight:
            print_identification(degrade.__name__, color_dataset.transform_probes(degrade), 0.90)
        distractors = build_distractor_records(LARGE_GALLERY_SIZE - len(dataset.names))
        large_dataset = dataset.add_distractors(distractors)
        print_identification(f"among {LARGE_GALLERY_SIZE:,} enrolled", large_dataset, None, 0.93)

    baseline_dataset = RealDataset(directory, BASELINE_RECOGNIZER)
    print_identification("without the networks", baseline_dataset)
    print_table(
        f"{name}, checks without them", iter_check_rows(baseline_dataset, has_targets=False)
    )


def report_multi_view_set():
    directory = get_data_directory() / "sets/kinect-poses"
    dataset = RealDataset(directory, load_embedding_recognizer(), FIVE_VIEW_PROTOCOL)
    print_identification("five views", dataset, None, 0.92)

    def iter_rows():
        detections = estimate_rate([probe.face is not None for probe in dataset.probes])
        yield format_minimum_row("faces detected", detections, 0.99)
        true_accepts, false_accepts = dataset.measure_multi_frame_attempts(frame_count=3)
        yield format_minimum_row("attempts of three frames accepted", true_accepts, 0.99)
        yield format_maximum_row("    false accepts or misidentifications", false_accepts)
        yield from iter_impostor_rows(dataset)
        yield from iter_attack_rows(dataset, STRICT_ATTACK_ACCEPT_RATE)
        yield from iter_duplicate_rows(dataset, None)

    print_table("kinect-poses, checks", iter_rows())
    print_table(
        "kinect-poses, OpenCV's YuNet and SFace", iter_opencv_rows(dataset, Channel.INFRARED)
    )


def main():
    for name in TARGETS:
        report_single_view_set(name)
    report_multi_view_set()
