import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_depth(tmp_path):
    """Writes 4 x 3 depth images, in tenths of a millimetre, under one camera.json."""
    camera = {
        "width": 4,
        "height": 3,
        "intrinsic_matrix": [100, 0, 0, 0, 200, 0, 1, 2, 1],
        "depth_scale": 10000,
    }
    (tmp_path / "camera.json").write_text(json.dumps(camera))

    def write(name, depth_mm=1000):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.ones((3, 4)) * depth_mm * 10).astype(np.uint16)).save(path, "PNG")
        return path

    return write
