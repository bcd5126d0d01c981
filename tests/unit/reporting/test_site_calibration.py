import math
from dataclasses import replace

import numpy as np
import pytest

from rangegate.common.errors import SetupError
from rangegate.daemon.config import load_config
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.matcher.scoring.thresholds import Budget, SiteCalibration, ValidatedThreshold
from rangegate.reporting.evaluation.dataset import Attempt, Dataset
from rangegate.reporting.evaluation.methods import MethodResult, make_failure_result
from rangegate.reporting.evaluation.runner import TrialResults
from rangegate.reporting.evaluation.site_calibration import (
    compute_required_impostor_count,
    fit_site_calibration,
)

UNCALIBRATED = Budget(target_fpir=1e-2)
GALLERY = [f"staff {index}" for index in range(50)]
DEFAULT_THRESHOLD = math.log(4 * 50 / 1e-2)


def calibrate_budget(*attempts):
    """Calibrate on (subject, score against gallery index 0) pairs. None means no face."""
    results = []
    for _, score in attempts:
        claims = np.array([score or 0.0, *[-5.0] * 49])
        result = MethodResult("unknown", "local", None, [0], score, 0, claims, claims > 99)
        results.append(make_failure_result("no_face", "locate", 50) if score is None else result)
    dataset_attempts = [Attempt(person, (), ()) for person, _ in attempts]
    dataset = Dataset(None, dict.fromkeys(GALLERY), dataset_attempts, [])
    return replace(
        UNCALIBRATED,
        site_calibration=fit_site_calibration(
            TrialResults(dataset, GALLERY, {}, results), UNCALIBRATED
        ).calibration,
    )


def make_impostors(count, score=8.0):
    return [(f"stranger {index}", score) for index in range(count)]


def test_false_accept_raises_all_thresholds():
    budget = calibrate_budget(*make_impostors(9, 1.0), ("eve", DEFAULT_THRESHOLD + 0.5))
    assert budget.site_calibration == SiteCalibration(pytest.approx(math.log(10)))
    assert budget.compute_accept_threshold(
        3, is_verification=True
    ) > UNCALIBRATED.compute_accept_threshold(3, is_verification=True)
    assert (
        calibrate_budget(*make_impostors(9, 1.0), ("eve", 30.0)).compute_accept_threshold(
            50, is_verification=False
        )
        > 30
    )


def test_misidentification_raises_threshold():
    assert (
        calibrate_budget(("staff 1", DEFAULT_THRESHOLD + 1)).compute_accept_threshold(
            50, is_verification=False
        )
        > DEFAULT_THRESHOLD + 1
    )
    assert calibrate_budget(("staff 0", DEFAULT_THRESHOLD + 1)) == UNCALIBRATED


def test_lower_threshold_requires_enough_distinct_acquired_impostors():
    assert compute_required_impostor_count(1e-2) == 299
    assert (
        calibrate_budget(*make_impostors(298) * 3, ("hidden", None), ("staff 0", 20.0))
        == UNCALIBRATED
    )
    assert (
        8
        < calibrate_budget(*make_impostors(299)).compute_accept_threshold(50, is_verification=False)
        < 8.1
    )
    assert (
        9
        < calibrate_budget(*make_impostors(299), ("staff 1", 9.0)).compute_accept_threshold(
            50, is_verification=False
        )
        < 9.1
    )


def test_validated_threshold_applies_to_one_operating_point():
    budget = calibrate_budget(*make_impostors(299, -9.0))
    assert budget.compute_accept_threshold(50, is_verification=False) == pytest.approx(
        DEFAULT_THRESHOLD - 2
    )
    assert budget.compute_accept_threshold(
        51, is_verification=False
    ) == UNCALIBRATED.compute_accept_threshold(51, is_verification=False)
    assert budget.compute_accept_threshold(
        1, is_verification=False
    ) == UNCALIBRATED.compute_accept_threshold(1, is_verification=False)
    assert budget.compute_accept_threshold(
        50, is_verification=True
    ) == UNCALIBRATED.compute_accept_threshold(50, is_verification=True)
    assert replace(budget, target_fpir=1e-3).compute_accept_threshold(
        50, False
    ) == Budget().compute_accept_threshold(50, is_verification=False)


def test_model_change_keeps_offset_and_drops_validated_thresholds(tmp_path):
    calibration = SiteCalibration(0.5, (ValidatedThreshold(False, 1e-2, 50, 7.0),))
    create_store(tmp_path)
    with Store(tmp_path) as store:
        store.site_calibration.save_calibration(calibration, "one", {})
        assert (
            store.site_calibration.apply_calibration(UNCALIBRATED, "one").site_calibration
            == calibration
        )
        assert store.site_calibration.apply_calibration(
            UNCALIBRATED, "another"
        ).site_calibration == SiteCalibration(0.5)
        store.database.run("UPDATE adjustment SET value = '[-3, []]'")
        with pytest.raises(SetupError, match="damaged"):
            store.site_calibration.apply_calibration(UNCALIBRATED, "one")


def test_config_rejects_site_calibration(tmp_path):
    (tmp_path / "site.toml").write_text("false_accepts.site = [1.0, []]")
    with pytest.raises(SetupError, match="unknown field `site`"):
        load_config(tmp_path / "site.toml")
