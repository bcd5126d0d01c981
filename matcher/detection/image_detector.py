"""Detects faces and their five landmarks in an image, with the YuNet network."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rangegate.matcher.arrays import ComplexPoints, PixelArray
from rangegate.matcher.onnx_model import OnnxModel

if TYPE_CHECKING:
    import onnx

_STRIDES_PX = (8, 16, 32)  # of the network's three output grids
_MIN_CONFIDENCE = 0.6
_MAX_DETECTIONS = 4


class ImageDetection(NamedTuple):
    confidence: float
    # The eyes, the nose tip and the mouth corners, left to right in the image, in pixels.
    landmarks: ComplexPoints


class ImageDetector(OnnxModel):
    filename = "face_detection_yunet_2023mar_int8bq.onnx"
    size_bytes = 122_489
    sha256 = "49f000ec501fef24739071fc7e68267d32209045b6822c0c72dce1da25726f10"
    max_thread_count = 1  # its usual input is too small to gain from more

    def detect_faces(self, image: PixelArray) -> list[ImageDetection]:
        """Return the faces in the RGB `image`, most confident first."""
        rows, columns = -(-np.array(image.shape[:2]) // _STRIDES_PX[-1]) * _STRIDES_PX[-1]
        padded_bgr = np.zeros((rows, columns, 3), np.uint8)
        padded_bgr[: image.shape[0], : image.shape[1]] = image[..., ::-1]
        outputs = [output[0] for output in self._run_network(padded_bgr)]

        detections = []
        for level, stride in enumerate(_STRIDES_PX):
            class_scores, object_scores, _, offsets = outputs[level :: len(_STRIDES_PX)]
            confidences = np.sqrt(class_scores * object_scores).ravel()
            for cell in np.flatnonzero(confidences >= _MIN_CONFIDENCE).tolist():
                row, column = divmod(cell, columns // stride)
                landmarks = offsets[cell, ::2] + column + 1j * (offsets[cell, 1::2] + row)
                detections.append(ImageDetection(float(confidences[cell]), stride * landmarks))
        return _merge_overlapping(detections)

    def _rewrite_graph(self, graph: onnx.GraphProto, constants: dict[str, Any]) -> None:
        """Allow any input size. The file declares 640 x 640, but has no fully connected layer."""
        for tensor in (graph.input[0], *graph.output):
            tensor.type.tensor_type.ClearField("shape")


def _merge_overlapping(detections: list[ImageDetection]) -> list[ImageDetection]:
    """Replace each cluster of `detections` by its confidence-weighted mean."""
    remaining = sorted(detections, key=lambda detection: -detection.confidence)
    merged: list[ImageDetection] = []
    while remaining and len(merged) < _MAX_DETECTIONS:
        confidence, best = remaining[0]
        radius_px = 2 * best.std()
        is_member = [abs((landmarks - best).mean()) <= radius_px for _, landmarks in remaining]
        cluster = [entry for entry, is_near in zip(remaining, is_member, strict=True) if is_near]
        weights, landmark_sets = zip(*cluster, strict=True)
        merged.append(ImageDetection(confidence, np.average(landmark_sets, 0, weights)))
        remaining = [
            entry for entry, is_near in zip(remaining, is_member, strict=True) if not is_near
        ]
    return merged
