"""The environment and the fixtures that all test tiers share."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

# Isolate the tests from any checkpoint installed on this machine.
os.environ["RANGEGATE_ROOT"] = "/nonexistent"
os.environ["RANGEGATE_MODELS"] = "/nonexistent"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def data():
    """The directory of the evaluation datasets, which cannot be redistributed."""
    if "RANGEGATE_DATA" not in os.environ:
        pytest.skip("RANGEGATE_DATA is not set")
    return Path(os.environ["RANGEGATE_DATA"])


@pytest.fixture(scope="session")
def models():
    """The directory into which `make test` downloads the face embedding model."""
    model_directory = Path(sys.prefix, "models")
    if not model_directory.is_dir():
        pytest.skip(f"the face embedding model is missing: {model_directory} does not exist")
    return model_directory


@pytest.fixture
def realsense():
    """The `SoftwareCamera` class, if pyrealsense2 is installed."""
    pytest.importorskip("pyrealsense2")
    from tests.support.software_camera import SoftwareCamera

    return SoftwareCamera


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack
