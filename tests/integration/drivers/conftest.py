import pytest

from tests.support.depth_images import make_depth_writer


@pytest.fixture
def write_depth(tmp_path):
    return make_depth_writer(tmp_path)
