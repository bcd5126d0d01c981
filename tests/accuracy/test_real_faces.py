"""Limits on real faces, one or two scans below the figures in docs/reference/accuracy.md."""

import shutil
import struct

import numpy as np
import pytest

from rangegate.gallery.index import compute_index_features
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.lab.simulator import draw_person, load_heads
from rangegate.lab.simulator.population import Population
from rangegate.lab.simulator.synthetic_templates import (
    build_template_from_shape,
    crop_head_model_to_face,
)
from rangegate.lab.training.embedding_calibration import train_embedding_calibration
from rangegate.lab.training.portraits import read_portrait_collections
from rangegate.matcher.scoring.thresholds import (
    MAX_ATTACK_ACCEPT_RATE,
    STRICT_ATTACK_ACCEPT_RATE,
    Budget,
)
from rangegate.matcher.templates.template import Template, encode_jpeg
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery
from tests.support import image_conditions
from tests.support.cli import run_cli
from tests.support.daemon_process import DaemonProcess
from tests.support.real_dataset import FIVE_VIEW_PROTOCOL, RealDataset
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def near_dataset(data, models):
    return RealDataset(data / "sets/kinect-near", load_embedding_recognizer())


@pytest.fixture(scope="module")
def far_dataset(data, models):
    return RealDataset(data / "sets/kinect-far", load_embedding_recognizer())


@pytest.mark.parametrize(
    ("fixture_name", "min_frontal_accepts", "min_accepts"),
    [("near_dataset", 61, 73), ("far_dataset", 76, 110)],
)
def test_identification_rates_and_impostor_scores(
    request, fixture_name, min_frontal_accepts, min_accepts
):
    real_dataset = request.getfixturevalue(fixture_name)
    frontal_accepts, accepts, false_accepts = real_dataset.measure_identification_rates()
    assert frontal_accepts.count >= min_frontal_accepts and accepts.count >= min_accepts
    assert false_accepts.count == 0
    impostor_scores = real_dataset.compute_impostor_scores()
    assert impostor_scores.max() < Budget().compute_accept_threshold(1, is_verification=True)
    assert (impostor_scores > -np.log(1e-2)).mean() < 1e-2


@pytest.mark.parametrize(
    ("fixture_name", "min_accepts", "min_cross_channel_accepts"),
    [("near_dataset", 60, 57), ("far_dataset", 63, 55)],
)
def test_frontal_rates_in_the_dark(request, fixture_name, min_accepts, min_cross_channel_accepts):
    dark_dataset = request.getfixturevalue(fixture_name).transform_probes(
        image_conditions.switch_off_light
    )
    cross_dataset = dark_dataset.transform_enrollments(image_conditions.remove_infrared)
    for dataset, floor in (dark_dataset, min_accepts), (cross_dataset, min_cross_channel_accepts):
        frontal_accepts, _, false_accepts = dataset.measure_identification_rates()
        assert frontal_accepts.count >= floor and false_accepts.count == 0


@pytest.mark.parametrize(
    ("degrade", "min_accepts"),
    [(image_conditions.shift_color, 60), (image_conditions.add_backlight, 57)],
)
def test_frontal_rates_with_degraded_color(near_dataset, degrade, min_accepts):
    dataset = near_dataset.transform_probes(
        lambda scan: image_conditions.remove_infrared(degrade(scan))
    )
    frontal_accepts, _, false_accepts = dataset.measure_identification_rates()
    assert frontal_accepts.count >= min_accepts and false_accepts.count == 0


def test_five_view_infrared_protocol(data, models):
    dataset = RealDataset(
        data / "sets/kinect-poses", load_embedding_recognizer(), FIVE_VIEW_PROTOCOL
    )
    assert sum(probe.face is None for probe in dataset.probes) <= 2
    _, accepts, false_accepts = dataset.measure_identification_rates()
    assert accepts.total == 343 and accepts.count >= 317 and false_accepts.count == 0
    assert dataset.measure_printed_mask_attacks().rate < STRICT_ATTACK_ACCEPT_RATE


def test_identification_rates_without_embedding_model(data):
    real_dataset = RealDataset(data / "sets/kinect-near", BASELINE_RECOGNIZER)
    _, accepts, false_accepts = real_dataset.measure_identification_rates()
    assert accepts.count >= 34 and false_accepts.count == 0


def test_small_gallery_and_verification_rates(near_dataset):
    for size in 1, 3:
        accepts, false_accepts = near_dataset.measure_small_galleries(size)
        assert accepts.count >= 58 and false_accepts.count == 0
    assert near_dataset.measure_verification_rate().count >= 61


def test_laser_templates_in_gallery_do_not_change_shape_scores(near_dataset):
    heads = crop_head_model_to_face(load_heads())
    synthetic_people = (draw_person(heads, np.random.default_rng(seed)) for seed in range(60))
    synthetic_records = [
        EnrollmentRecord.from_template(
            build_template_from_shape(person, BASELINE_RECOGNIZER.model.shape_model),
            BASELINE_RECOGNIZER,
        )
        for person in synthetic_people
    ]
    mixed_gallery = build_gallery(enumerate([*near_dataset.enrolled_subjects, *synthetic_records]))
    for probe in near_dataset.probes[::10]:
        original_scores, mixed_scores = (
            near_dataset.recognizer.create_score_table(probe.face, gallery)
            for gallery in (near_dataset.gallery, mixed_gallery)
        )
        assert mixed_scores.get_shape_cosine(0) == pytest.approx(
            original_scores.get_shape_cosine(0), abs=1e-4
        )


def test_presentation_attacks_stay_within_limits(near_dataset):
    prints = near_dataset.measure_print_attacks(step=28)
    assert {kind for kind, accepts in prints.items() if accepts.count} == set()
    masks = near_dataset.measure_printed_mask_attacks(step=7)
    assert masks.total >= 200
    assert masks.rate < MAX_ATTACK_ACCEPT_RATE
    # The attacks are effective: the embedding alone identifies a sample of them as their victims.
    assert near_dataset.measure_printed_mask_rank1_rate(step=35).rate >= 0.8


def test_enrollment_separates_subjects(near_dataset):
    assert near_dataset.measure_mixed_enrollment_rate(step=23).count == 0
    assert near_dataset.measure_template_update_rate().rate >= 0.95
    detected, falsely_refused = near_dataset.measure_duplicate_detection()
    assert detected.rate >= 0.95 and falsely_refused.count == 0


def encode_format_1(template):
    """Encode `template` as release 0.2.0 did: surface and color, with no reference face crop."""
    surface = template._encode_surface()
    fields = surface.view_count, surface.noise_mm, *surface.landmarks, len(surface.compressed_maps)
    header = struct.pack("<BIf15fI", 1, *fields)
    return header + surface.compressed_maps + encode_jpeg(template.color)


def test_format_1_templates_benefit_from_embedding_model(
    near_dataset, data, models, tmp_path, monkeypatch
):
    create_store(tmp_path)
    with Store(tmp_path) as store:
        for name, record in zip(near_dataset.names, near_dataset.enrolled_subjects, strict=True):
            old_template = encode_format_1(Template.from_bytes(record.template))
            store.people.save_enrollment(
                name,
                old_template,
                compute_index_features(Template.from_bytes(old_template), BASELINE_RECOGNIZER),
                1,
                None,
            )

    def count_accepts():
        probes = data / "sets/kinect-near/probe"
        results = run_cli("identify", probes, "--state", tmp_path, "--json").results
        assert all(
            f"/{result['person']}/" in result["scan"] for result in results if result["person"]
        )
        return sum(bool(result["person"]) for result in results)

    def get_index_versions():
        with Store(tmp_path) as store:
            return {
                store.people.templates.find_index_features(person).version
                for person in store.people.list_people()
            }

    monkeypatch.setenv("RANGEGATE_MODELS", str(models))
    assert count_accepts() >= 58
    assert get_index_versions() == {load_embedding_recognizer().index_features_version}
    # A command without the embedding model keeps the index features that the daemon needs.
    monkeypatch.setenv("RANGEGATE_MODELS", str(tmp_path))
    assert count_accepts() < 45
    assert get_index_versions() == {load_embedding_recognizer().index_features_version}


@pytest.mark.parametrize("has_embedding_model", [True, False])
def test_views_of_two_subjects_are_not_fused(
    data, models, tmp_path, monkeypatch, has_embedding_model
):
    monkeypatch.setenv("RANGEGATE_MODELS", str(models if has_embedding_model else tmp_path))
    directory, state_options = data / "sets/kinect-near", ("--state", tmp_path)
    mated_scan = directory / "enroll/r05/front.depth.png"
    non_mated_scans = [directory / f"probe/r15/{name}.depth.png" for name in ("front", "take1")]
    process = run_cli(
        "enroll", "r05", mated_scan, *non_mated_scans, *state_options, expected_status=1
    )
    assert "same person" in process.stderr
    run_cli("enroll", "r05", mated_scan, *state_options)
    process = run_cli(
        "enroll", "r05", mated_scan, *non_mated_scans, *state_options, expected_status=1
    )
    assert "--replace" in process.stderr


def test_daemon_decisions_match_identify(exit_stack, data, models, tmp_path, monkeypatch):
    monkeypatch.setenv("RANGEGATE_MODELS", str(models))
    directory = data / "sets/kinect-near"
    run_cli("enroll", "--from", directory / "enroll", "--state", tmp_path)
    daemon = DaemonProcess.start_replay(exit_stack, tmp_path, directory / "probe")
    identify_results = run_cli(
        "identify", directory / "probe", "--state", tmp_path, "--json"
    ).results
    events = list(daemon.iter_decisions())
    assert [(event["person"], event["stage"]) for event in events] == [
        (result["person"], result["stage"]) for result in identify_results
    ]
    assert {event["stage"] for event in events if event["person"]} >= {"global", "embedding"}
    assert "models fetch" not in str(daemon.log)


def test_embedding_calibration_is_reproduced_from_portraits(data, models, tmp_path):
    (tmp_path / "london").symlink_to(data / "portraits/london")
    (tmp_path / "a").mkdir()
    for file in sorted((data / "portraits/legislators").iterdir())[:30]:
        shutil.copy(file, tmp_path / "a")
    small_collection, london = read_portrait_collections(tmp_path)
    assert {"female", "male", "black"} < london.groups.keys()
    population = Population([load_heads()], 1, "test")
    embedding_model = load_embedding_recognizer().embedding_model
    fitted = train_embedding_calibration(
        population, 30, BASELINE_RECOGNIZER.model, embedding_model, [small_collection]
    )
    assert fitted.impostor_quantiles == pytest.approx(
        BASELINE_RECOGNIZER.model.embedding_calibration.impostor_quantiles, abs=0.1
    )
    axes = [
        calibration.synthetic_discriminant[:-1]
        for calibration in (fitted, BASELINE_RECOGNIZER.model.embedding_calibration)
    ]
    assert np.corrcoef(axes)[0, 1] > 0.5
