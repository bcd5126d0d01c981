"""Recognition from end to end: detect, preselect, compare, calibrate, decide."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.comparators.embedding import embed_probe
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_locator import locate_faces
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.detection.image_guidance import correct_faces
from rangegate.matcher.detection.occlusion import find_covered_region
from rangegate.matcher.model import (
    MODEL_COMPONENTS,
    EmbeddingCalibration,
    Model,
    ModelComponent,
    MorphableModel,
    ResidualModel,
)
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.results import MatchResult
from rangegate.matcher.scan import Channel, Scan
from rangegate.matcher.scoring.cascade import MatchDecision, run_cascade
from rangegate.matcher.scoring.score_table import ScoreTable
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.search.index_features import INDEX_FEATURES_FORMAT, build_index_features
from rangegate.matcher.templates.template import Template

# Increment it with any change to the code that alters a score or the accept rule, as the golden
# scores in the tests show. A site's validated thresholds hold for one version only.
SCORING_VERSION = 2


class Recognizer:
    """The learned model and the two optional pretrained networks. Create one per process."""

    def __init__(
        self,
        model: Model,
        embedding_model: EmbeddingModel | None = None,
        image_detector: ImageDetector | None = None,
    ) -> None:
        self.model = model
        self.embedding_model = embedding_model
        self.image_detector = image_detector
        self._embeddings: WeakKeyDictionary[Face, dict[Channel, FloatArray | None]]
        self._embeddings = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """Replace the weak references, which cannot be pickled for a worker process."""
        return vars(self) | {"_embeddings": dict(self._embeddings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _embeddings=WeakKeyDictionary(state["_embeddings"]))

    def recognize_scan(
        self, scan: Scan, gallery: Gallery, budget: Budget, claimed_id: int | None = None
    ) -> MatchDecision:
        """Identify the nearest face in `scan` or, given `claimed_id`, verify it."""
        faces = self.locate_faces(scan)
        face = select_primary_face(faces)
        if isinstance(face, MatchDecision):
            return face
        return self.match_face(face, gallery, budget, claimed_id)

    def locate_faces(self, scan: Scan) -> list[Face]:
        """Return every face in `scan`, nearest first."""
        faces = locate_faces(scan, self.model)
        if self.image_detector:
            faces = correct_faces(scan, faces, self.model, self.image_detector)
        classifier = self.model.occlusion_classifier
        return [
            replace(face, covered_region=find_covered_region(face, classifier)) for face in faces
        ]

    def match_face(
        self, face: Face, gallery: Gallery, budget: Budget, claimed_id: int | None = None
    ) -> MatchDecision:
        """Match `face` against `gallery`, or only `claimed_id`, at the operating point `budget`."""
        if rejection := check_references_exist(gallery, claimed_id):
            return rejection
        thresholds = budget.compute_thresholds(len(gallery), is_verification=claimed_id is not None)
        table = self.create_score_table(face, gallery)
        return run_cascade(table, thresholds, claimed_id)

    def create_score_table(
        self, face: Face, gallery: Gallery, embedded_face: Face | None = None
    ) -> ScoreTable:
        """Return the table of `face`. It shares the embeddings of `embedded_face`, if given."""
        embed = partial(self.get_embedding, embedded_face or face) if self.embedding_model else None
        return ScoreTable(face, gallery, self.model, embed)

    def get_embedding(self, face: Face, channel: Channel) -> FloatArray | None:
        """Return the embedding of `face` in `channel`, running the embedding model at most once."""
        embeddings = self._embeddings.setdefault(face, {})
        if (
            channel not in embeddings
            and self.embedding_model
            and (image := face.get_image(channel))
        ):
            calibration = self.model.embedding_calibration
            embeddings[channel] = embed_probe(
                image.pixels, channel, self.embedding_model, calibration
            )
        return embeddings.get(channel)

    def build_index_features(self, template: Template) -> bytes:
        return build_index_features(template, self.model, self.embedding_model)

    @cached_property
    def index_features_version(self) -> str:
        """Changes whenever stored index features must be rebuilt.

        With an embedding model it starts with the version without one, since those features are
        a superset.
        """
        shape_digest = self._hash_components([MorphableModel, ResidualModel])
        version = f"{shape_digest}.{INDEX_FEATURES_FORMAT}"
        if self.embedding_model:
            version += f"+{self._hash_components([EmbeddingCalibration])}"
        return version

    @cached_property
    def version(self) -> str:
        """Identifies the model files, the pretrained networks in use, and SCORING_VERSION."""
        suffix = "+network" * bool(self.embedding_model) + "+detector" * bool(self.image_detector)
        return f"{self._hash_components(MODEL_COMPONENTS)}.{SCORING_VERSION}{suffix}"

    def _hash_components(self, components: Sequence[type[ModelComponent]]) -> str:
        paths = [self.model.directory / component.filename for component in components]
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def select_primary_face(faces: Sequence[Face]) -> Face | MatchDecision:
    """Return the first of `faces`, sorted nearest first, or a reject if none stands out."""
    if not faces:
        return MatchDecision(MatchResult.NO_FACE, "locate")
    if (
        len(faces) > 1
        and faces[1].distance_mm - faces[0].distance_mm < PARAMETERS.min_face_separation_mm
    ):
        return MatchDecision(MatchResult.SEVERAL_FACES, "locate")
    return faces[0]


def check_references_exist(gallery: Gallery, claimed_id: int | None) -> MatchDecision | None:
    """Return a reject if `gallery` is empty or lacks `claimed_id`, and otherwise None."""
    is_missing = not gallery or (claimed_id is not None and claimed_id not in gallery)
    return MatchDecision(MatchResult.UNKNOWN, "shortlist") if is_missing else None
