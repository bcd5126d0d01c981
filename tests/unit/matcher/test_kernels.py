"""The compiled kernels against reference implementations."""

import threading
import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from rangegate.matcher.geometry.block_statistics import build_normal_equations, solve_posterior
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT, MAP_COLUMNS, MAP_ROWS
from rangegate.matcher.geometry.filters import blur_image, make_gaussian_taps
from rangegate.matcher.templates.template import Template
from rangegate.matcher.workers import parallel_map


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 13))
def test_blur_matches_scipy(rows, columns, radius):
    image = np.random.default_rng(rows).random((rows, columns), np.float32)
    expected = ndimage.gaussian_filter(image, 2.5, mode="constant", radius=radius)
    assert np.allclose(blur_image(image, make_gaussian_taps(2.5, radius)), expected, atol=1e-5)


def test_posterior_solves_normal_equations_or_returns_nan():
    rng = np.random.default_rng(0)
    modes, height = rng.standard_normal((99, 7), np.float32), rng.standard_normal(99, np.float32)
    precision = np.maximum(rng.standard_normal(99, np.float32), 0)
    prior = np.eye(7, dtype=np.float32)[None]
    system, rhs = modes.T * precision @ modes + prior[0], precision * height @ modes
    [coefficients], [log_likelihood] = solve_posterior(
        build_normal_equations(modes, height, precision), prior
    )
    assert np.allclose(coefficients, np.linalg.solve(system, rhs), atol=1e-5)
    assert log_likelihood == pytest.approx(
        (coefficients @ rhs - np.linalg.slogdet(system)[1]) / 2, abs=1e-3
    )
    assert np.isnan(
        solve_posterior(build_normal_equations(modes, height, precision), -999 * prior)[1]
    ).all()
    assert np.isnan(
        solve_posterior(build_normal_equations(modes, height, precision * np.nan), prior)[1]
    ).all()


def test_random_surface_round_trips_as_standard_zlib():
    rng = np.random.default_rng(0)
    radius = rng.integers(0, 7000, (MAP_ROWS, MAP_COLUMNS)).astype(np.float32) / 25
    weights = rng.random(BLOCK_COUNT, np.float32) * 1000
    data = Template(
        radius_map=radius,
        block_precision=weights,
        color=None,
        color_weight=weights,
        landmarks=np.zeros((3, 5)),
        view_count=1,
        noise_mm=0.5,
        effective_noise_mm=0.5,
    ).to_bytes()
    restored = Template.from_bytes(data)
    assert np.allclose(restored.radius_map, radius, atol=1e-4)
    assert np.allclose(restored.block_precision, weights, rtol=2e-3)
    assert zlib.decompress(msgspec.msgpack.decode(data[1:])["surface"]["deflated"])


def test_parallel_map_preserves_order_nests_and_propagates_errors():
    assert parallel_map(lambda n: parallel_map(lambda k: n * k, [1, 2]), range(50)) == [
        [n, 2 * n] for n in range(50)
    ]
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            parallel_map(lambda n: threading.Event().wait(0.001) / n, [1, 0, 1])
