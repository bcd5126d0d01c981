"""Writes minimal depth images for the driver tests."""

import json

import numpy as np
from PIL import Image

CAMERA = {
    "width": 4,
    "height": 3,
    "intrinsic_matrix": [100, 0, 0, 0, 200, 0, 1, 2, 1],
    "depth_scale": 10000,
}


def make_depth_writer(directory):
    """Write camera.json to `directory`, and return a function that saves depth images below it."""
    (directory / "camera.json").write_text(json.dumps(CAMERA))

    def write_depth(name, depth_mm=1000):
        """Save a 4 x 3 image in units of 0.1 mm. `depth_mm` is one value, or one per column."""
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.ones((3, 4)) * depth_mm * 10).astype(np.uint16)).save(path, "PNG")
        return path

    return write_depth
