"""The baseline for comparison: OpenCV's YuNet detector and SFace, on one image and no depth."""

import cv2
import numpy as np

from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.image_detector import ImageDetector
from tests.support.recognizers import MODEL_DIRECTORY

_MIN_CONFIDENCE = 0.5  # below the default, to also detect small and non-frontal faces


class OpenCvPipeline:
    def __init__(self):
        self._detector = cv2.FaceDetectorYN.create(
            str(MODEL_DIRECTORY / ImageDetector.filename), "", (32, 32), _MIN_CONFIDENCE
        )
        self._embedding_model = cv2.FaceRecognizerSF.create(
            str(MODEL_DIRECTORY / EmbeddingModel.filename), ""
        )

    def __call__(self, rgb_image):
        """Return the unit embedding of the highest-confidence face in `rgb_image`, or None."""
        bgr_image = cv2.cvtColor(rgb_image, cv2.COLOR_RGB2BGR)
        self._detector.setInputSize(bgr_image.shape[1::-1])
        _, faces = self._detector.detect(bgr_image)
        if faces is None:
            return None
        [embedding] = self._embedding_model.feature(
            self._embedding_model.alignCrop(bgr_image, faces[0])
        )
        return embedding / np.linalg.norm(embedding)


def compute_cosine_threshold(embeddings, fmr):
    """Return the cosine that a fraction `fmr` of pairs exceed, given one embedding per person."""
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return np.quantile(
        (unit_vectors @ unit_vectors.T)[np.triu_indices(len(unit_vectors), 1)], 1 - fmr
    )
