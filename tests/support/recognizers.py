"""Recognizers on the default model, with and without the pretrained networks."""

import sys
from functools import cache
from pathlib import Path

from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.recognizer import Recognizer

MODEL_DIRECTORY = Path(sys.prefix, "models")
BASELINE_RECOGNIZER = Recognizer(DEFAULT_MODEL)


@cache
def load_embedding_recognizer():
    networks = (
        network_type((MODEL_DIRECTORY / network_type.filename).read_bytes())
        for network_type in (EmbeddingModel, ImageDetector)
    )
    return Recognizer(DEFAULT_MODEL, *networks)
