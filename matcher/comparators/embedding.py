"""The embedding comparator, and the conversion of face crops to embeddings.

On images outside its training domain, the embedding model scores all faces as similar. Such an
image gets no embedding, so it adds nothing to any candidate's score.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.face import Face
from rangegate.matcher.model import EmbeddingCalibration, Model
from rangegate.matcher.scan import Channel

# Runs the embedding model on the probe's image in one channel.
EmbedFunction = Callable[[Channel], FloatArray | None]


class EmbeddingIndex(Protocol):
    """The gallery's reference embeddings in one channel, by subject id."""

    def __len__(self) -> int: ...

    def __contains__(self, subject_id: object) -> bool: ...

    def compute_normalized_similarity(
        self, subject_id: int, probe: FloatArray, prior_mean: float
    ) -> float: ...


class Pairing(NamedTuple):
    """The channels of two compared images. Each pairing has its own impostor distribution."""

    probe: Channel
    reference: Channel


class EmbeddingScore(NamedTuple):
    pairing: Pairing
    cosine: float  # minus the cohort mean


class ProbeEmbedding(NamedTuple):
    channel: Channel
    vector: FloatArray


class ProbeEmbeddings:
    """The embeddings of one probe, best image first. Each is computed only when it is needed."""

    def __init__(self, face: Face, embed: EmbedFunction | None) -> None:
        """`embed` is None if no embedding could be compared."""
        self._face = face
        self._embed = cache(embed) if embed else None

    def get_embedding(self, rank: int) -> ProbeEmbedding | None:
        """Return the best embedding for `rank` 0, or the other channel's for `rank` 1."""
        if self._embed is None:
            return None
        for channel in self._face.iter_usable_channels():
            if (vector := self._embed(channel)) is not None:
                if rank == 0:
                    return ProbeEmbedding(channel, vector)
                rank -= 1
        return None

    def has_second_image(self) -> bool:
        """Return whether a usable image may follow the best embedded one.

        Infrared is not examined if color is flawless, since an ordinary accept never needs it.
        """
        if (best := self.get_embedding(0)) is None:
            return False
        image = self._face.get_image(best.channel)
        if best.channel is Channel.COLOR and image and not image.defect:
            return self._face.scan.has_channel(Channel.INFRARED)
        return best.channel != [*self._face.iter_usable_channels()][-1]


class EmbeddingComparator:
    """Scores the cosine between the probe's embedding of one `rank` and a subject's reference.

    The reference is in the same channel if the subject has one, and otherwise in the other.
    """

    def __init__(
        self,
        probe: ProbeEmbeddings,
        rank: int,
        references: Mapping[Channel, EmbeddingIndex],
        model: Model,
    ) -> None:
        self._probe = probe
        self._rank = rank
        self._references = references
        self._model = model
        self._scores: dict[int, EmbeddingScore | None] = {}

    def compare(self, subject_id: int) -> EmbeddingScore | None:
        if subject_id not in self._scores:
            self._scores[subject_id] = self._compute_score(subject_id)
        return self._scores[subject_id]

    def _compute_score(self, subject_id: int) -> EmbeddingScore | None:
        if (embedding := self._probe.get_embedding(self._rank)) is None:
            return None
        for channel in embedding.channel, embedding.channel.other:
            if subject_id in (index := self._references[channel]):
                pairing = Pairing(embedding.channel, channel)
                prior_mean = float(self._model.embedding_calibration.impostor_mean_cosines[pairing])
                cosine = index.compute_normalized_similarity(
                    subject_id, embedding.vector, prior_mean
                )
                return EmbeddingScore(pairing, cosine)
        return None


def embed_probe(
    face_crop: PixelArray,
    channel: Channel,
    embedding_model: EmbeddingModel,
    calibration: EmbeddingCalibration,
) -> FloatArray | None:
    """Return the unit-length embedding of `face_crop`, or None if it is out of domain."""
    embedding = embed_reference([face_crop], channel, embedding_model, calibration)
    return None if embedding is None else embedding / np.linalg.norm(embedding)


def embed_reference(
    face_crops: Sequence[PixelArray],
    channel: Channel,
    embedding_model: EmbeddingModel,
    calibration: EmbeddingCalibration,
) -> FloatArray | None:
    embeddings = np.array([embedding_model(face_crop) for face_crop in face_crops])
    return aggregate_embeddings(embeddings, channel, calibration)


def aggregate_embeddings(
    embeddings: FloatArray, channel: Channel, calibration: EmbeddingCalibration
) -> FloatArray | None:
    """Return the mean direction of `embeddings`, scaled by an image quality of at most 1.

    A dark, blurred or blank image has an embedding of low norm, and two such images score as
    similar. A shorter reference vector lowers just those scores.
    """
    norms = np.linalg.norm(embeddings, axis=1)
    directions = embeddings / norms[:, None]
    discriminant = calibration.synthetic_discriminant
    is_photograph = directions @ discriminant[:-1] + discriminant[-1] < 0
    # Real infrared faces look as smooth as rendered ones, so its calibration covers both kinds.
    is_photograph |= channel is Channel.INFRARED
    is_usable = (norms > calibration.min_norm) & is_photograph
    # If half of the images are classified as synthetic, the rest are probably misclassified.
    if not is_usable.any() or 2 * np.count_nonzero(is_photograph) <= len(embeddings):
        return None
    mean = directions[is_usable].mean(0)
    quality = min(norms[is_usable].mean() / calibration.reference_norms[channel], 1)
    return np.asarray(mean * quality / np.linalg.norm(mean), np.float32)
