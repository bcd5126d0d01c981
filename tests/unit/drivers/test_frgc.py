"""Tests the FRGC `.abs` reader."""

import gzip
import time

import numpy as np
import pytest
from PIL import Image

from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import UnreadableScanError

HEADER = "1 rows\n2 columns\npixels (flag X Y Z):\n"
VALID_TEXT = HEADER + "1 0 \n1.5 -999999.000000 \n2.5 -999999.000000 \n-900.0 -999999.000000 \n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_TEXT,
        "\ufeff" + VALID_TEXT.replace("\n", "\r\n"),
        VALID_TEXT.upper().replace(" ", "  \t").rstrip(),
        HEADER + "1.0 0.0\n+15e-1 0\n.25E+1 0\n-9.e2 0\n",
    ],
)
def test_planes_are_converted_to_camera_axes(tmp_path, text):
    (tmp_path / "a.abs").write_bytes(text.encode())
    scan = read_scan(tmp_path / "a.abs")
    assert scan.valid.tolist() == [[True, False]]
    assert scan.points.tolist() == [[[1.5, -2.5, 900], [0, 0, 0]]]
    assert scan.color is None


@pytest.mark.parametrize(
    ("scan_name", "image_name"), [("02463d099.abs.gz", "02463d100.ppm"), ("A.ABS.GZ", "A.PPM")]
)
def test_color_image_is_found_by_name(tmp_path, scan_name, image_name):
    (tmp_path / scan_name).write_bytes(gzip.compress(VALID_TEXT.encode()))
    Image.new("RGB", (2, 1), (1, 2, 3)).save(tmp_path / image_name, "PPM")
    assert read_scan(tmp_path / scan_name).color.tolist() == [[[1, 2, 3]] * 2]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "the file is empty"),
        ("\n", "no FRGC header"),
        (VALID_TEXT[:-17], "truncated: 7 values of 8"),
        (VALID_TEXT + "1", "more than the 8 values"),
        (VALID_TEXT.replace("1.5", "1,5"), "value 3 is not a number: '1,5'"),
        (VALID_TEXT.replace("1.5", "NaN"), "not a number: 'NaN'"),
        (HEADER + "1 1.5 2.5 -900 0 0 0 0", "a flag is not 0 or 1"),
        (VALID_TEXT.replace("-900", "900"), "behind the scanner"),
        (VALID_TEXT.replace("1 rows", "1000000000 rows"), "2 x 1000000000 points"),
    ],
)
def test_malformed_file_error_states_cause(tmp_path, text, expected_message):
    (tmp_path / "a.abs").write_text(text)
    with pytest.raises(UnreadableScanError, match=expected_message):
        read_scan(tmp_path / "a.abs")


def test_truncated_gzip_is_rejected(tmp_path):
    (tmp_path / "a.abs.gz").write_bytes(gzip.compress(VALID_TEXT.encode())[:-6])
    with pytest.raises(UnreadableScanError, match="ended before"):
        read_scan(tmp_path / "a.abs.gz")


def test_gzip_bomb_is_rejected_quickly(tmp_path):
    members = gzip.compress(HEADER.encode()) + gzip.compress(b"0 " * (1 << 22)) * 500
    (tmp_path / "a.abs.gz").write_bytes(members)
    start = time.process_time()
    with pytest.raises(UnreadableScanError, match="MB of text"):
        read_scan(tmp_path / "a.abs.gz")
    assert time.process_time() - start < 2


def test_abs_sample_matches_its_depth_png(data):
    abs_scan = read_scan(data / "samples/vivid-abs/90000d10.abs.gz")
    png_scan = read_scan(data / "sets/vivid-sim/probe/p0000/neutral-front.depth.png")
    np.testing.assert_allclose(abs_scan.points, png_scan.points, atol=1e-3)
    np.testing.assert_allclose(abs_scan.color, png_scan.color, atol=2)
