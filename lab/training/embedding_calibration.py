"""Calibrate the embedding model: which face crops are valid, and how impostor pairs score."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator.population import SITE_SENSORS, Population, simulate_probe
from rangegate.lab.training.portraits import (
    DEGRADATIONS,
    PortraitCollection,
    compute_portrait_embeddings,
    imitate_infrared,
)
from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.comparators.embedding import Pairing, aggregate_embeddings
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.model import EmbeddingCalibration, Model
from rangegate.matcher.scan import Channel
from rangegate.matcher.scoring.calibration import CALIBRATION_FMRS
from rangegate.matcher.scoring.thresholds import LOG_SAFETY_FACTOR

_MIN_NORM_FRACTION = 0.55  # of the median norm; blank and black images stay under 0.5
_OUTLIER_FRACTION = 0.005  # per class; the boundary is midway between the remaining samples
_DEGRADED_SUBJECT_COUNT = 280
# A group's standard deviation is estimated at the quantile that this many pairs exceed.
_TAIL_PAIR_COUNT = 20


class EmbeddedCollection(NamedTuple):
    collection: PortraitCollection
    embeddings: dict[Channel, FloatArray]  # one row per image


class ImpostorPairs(NamedTuple):
    """All non-mated pairs in one group of subjects."""

    name: str
    pairing: Pairing
    is_whole_collection: bool  # as opposed to a labeled group within one
    mean_cosine: float  # mean inner product of the pairs
    embedding_cosines: DoubleArray  # cohort-normalized against the whole collection


def train_embedding_calibration(
    population: Population,
    subject_count: int,
    model: Model,
    embedding_model: EmbeddingModel,
    collections: list[PortraitCollection],
) -> EmbeddingCalibration:
    """Calibrate `embedding_model` on `collections` and on `subject_count` synthetic subjects."""
    synthetic = embed_synthetic_probes(population, subject_count, model, embedding_model)
    return fit_embedding_calibration(
        synthetic, list(embed_collections(collections, embedding_model))
    )


def fit_embedding_calibration(
    synthetic: list[EmbeddedCollection], real: list[EmbeddedCollection]
) -> EmbeddingCalibration:
    """Fit to the results of `embed_synthetic_probes` and `embed_collections`."""

    def concatenate_rows(entries: list[EmbeddedCollection], channel: Channel) -> FloatArray:
        return np.concatenate([entry.embeddings[channel] for entry in entries])

    undegraded = [entry for entry in real if Channel.INFRARED in entry.embeddings]
    norms = np.linalg.norm([concatenate_rows(undegraded, channel) for channel in Channel], axis=2)
    median_norms = np.median(norms, axis=1).astype(np.float64)
    calibration = EmbeddingCalibration(
        synthetic_discriminant=_fit_synthetic_discriminant(
            concatenate_rows(synthetic, Channel.COLOR), concatenate_rows(real, Channel.COLOR)
        ),
        reference_norms=median_norms,
        min_norm=np.asarray(_MIN_NORM_FRACTION * median_norms[Channel.COLOR]),
        impostor_mean_cosines=np.empty((len(Channel), len(Channel))),
        impostor_quantiles=np.empty((len(Channel), len(Channel), len(CALIBRATION_FMRS))),
    )
    synthetic_infrared = [
        EmbeddedCollection(collection, {Channel.INFRARED: embeddings[Channel.INFRARED]})
        for collection, embeddings in synthetic
    ]
    groups_by_pairing = defaultdict(list)
    for entry in real + synthetic_infrared:
        for group in iter_impostor_pairs(entry, calibration):
            groups_by_pairing[group.pairing].append(group)
    for pairing, groups in groups_by_pairing.items():
        group_quantiles = [_estimate_impostor_quantiles(group) for group in groups]
        calibration.impostor_quantiles[pairing] = np.max(group_quantiles, axis=0)
        calibration.impostor_mean_cosines[pairing] = max(group.mean_cosine for group in groups)
    return calibration


def embed_synthetic_probes(
    population: Population, subject_count: int, model: Model, embedding_model: EmbeddingModel
) -> list[EmbeddedCollection]:
    """Return the embeddings of one probe of each subject, with a collection per head model."""

    def embed_subject(subject_id: int) -> list[FloatArray]:
        person, rng = population.sample_person(subject_id)
        sensor = SITE_SENSORS[subject_id % len(SITE_SENSORS)]
        probe = simulate_probe(person, sensor, rng, model, color=True, infrared=True)
        images = filter(None, map(probe.face.get_image, Channel)) if probe else []
        return [embedding_model(image.pixels) for image in images]

    results = map_in_processes(embed_subject, subject_count, "Rendering")
    embedded = []
    for index in range(model_count := len(population.head_models)):
        rows = np.array([embeddings for embeddings in results[index::model_count] if embeddings])
        collection = PortraitCollection(
            name=f"head model {index}",
            paths=[],
            subject_ids=[*map(str, range(len(rows)))],
            groups={},
        )
        embedded.append(
            EmbeddedCollection(collection, {channel: rows[:, channel] for channel in Channel})
        )
    return embedded


def embed_collections(
    collections: list[PortraitCollection], embedding_model: EmbeddingModel
) -> Iterator[EmbeddedCollection]:
    """Yield all `collections` in both channels, then degraded color subsets of the first."""
    for collection in collections:
        color = compute_portrait_embeddings(collection.paths, embedding_model)
        infrared = compute_portrait_embeddings(collection.paths, embedding_model, imitate_infrared)
        yield EmbeddedCollection(collection, {Channel.COLOR: color, Channel.INFRARED: infrared})
    _, paths, subject_ids, _ = collections[0]
    step = max(len(paths) // _DEGRADED_SUBJECT_COUNT, 1)
    for name, degrade in DEGRADATIONS.items():
        subset = PortraitCollection(
            name=name, paths=paths[::step], subject_ids=subject_ids[::step], groups={}
        )
        color = compute_portrait_embeddings(subset.paths, embedding_model, degrade)
        yield EmbeddedCollection(subset, {Channel.COLOR: color})


def iter_impostor_pairs(
    embedded: EmbeddedCollection, calibration: EmbeddingCalibration
) -> Iterator[ImpostorPairs]:
    """Yield, for each pairing, the pairs of the whole collection and of each of its groups.

    Images whose embeddings are invalid under `calibration` are excluded.
    """
    collection = embedded.collection
    vectors, subject_ids = {}, {}
    for channel, embeddings in embedded.embeddings.items():
        aggregated = [aggregate_embeddings(row[None], channel, calibration) for row in embeddings]
        vectors[channel] = np.array([vector for vector in aggregated if vector is not None])
        is_valid = [vector is not None for vector in aggregated]
        subject_ids[channel] = np.array(collection.subject_ids)[is_valid]
    channels = [channel for channel in vectors if len(set(subject_ids[channel])) >= 2]

    for probe, reference in product(channels, repeat=2):
        probes = vectors[probe] / np.linalg.norm(vectors[probe], axis=1, keepdims=True)
        products = probes @ vectors[reference].T
        non_mated_mask = subject_ids[probe][:, None] != subject_ids[reference]
        cosines = products - np.mean(products, 1, where=non_mated_mask, keepdims=True)
        for label, members in {"all": set(collection.subject_ids), **collection.groups}.items():
            probe_mask, reference_mask = (
                np.isin(subject_ids[channel], list(members)) for channel in (probe, reference)
            )
            pair_mask = non_mated_mask & probe_mask[:, None] & reference_mask
            yield ImpostorPairs(
                name=f"{collection.name}, {label}",
                pairing=Pairing(probe, reference),
                is_whole_collection=label == "all",
                mean_cosine=float(products[pair_mask].mean()),
                embedding_cosines=cosines[pair_mask].astype(np.float64),
            )


def _estimate_impostor_quantiles(group: ImpostorPairs) -> DoubleArray:
    """Return Gaussian quantiles, with sigma fitted as far into the tail as `group` allows.

    A group with a common gender or ethnicity may consume the safety factor, but no more.
    """
    cosines, mean = group.embedding_cosines, group.embedding_cosines.mean()
    z = -ndtri(
        np.multiply(CALIBRATION_FMRS, 1 if group.is_whole_collection else np.exp(LOG_SAFETY_FACTOR))
    )
    tail_rate = min(max(_TAIL_PAIR_COUNT / len(cosines), 1e-5), 0.05)
    tail_sigma = (np.quantile(cosines, 1 - tail_rate) - mean) / -ndtri(tail_rate)
    return np.asarray(mean + max(tail_sigma, cosines.std()) * z)


def _fit_synthetic_discriminant(synthetic: FloatArray, real: FloatArray) -> FloatArray:
    """Return the LDA weights and bias that separate `synthetic` from `real` embeddings."""
    samples = np.concatenate([synthetic, real])
    samples /= np.linalg.norm(samples, axis=1, keepdims=True)
    labels = np.arange(len(samples)) < len(synthetic)
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5, priors=[0.5, 0.5])
    [axis] = lda.fit(samples, labels).coef_
    scores = samples @ axis
    class_bounds = (
        np.quantile(scores[labels], _OUTLIER_FRACTION),
        np.quantile(scores[~labels], 1 - _OUTLIER_FRACTION),
    )
    return np.array([*axis, -np.mean(class_bounds)], np.float32)
