"""Builds galleries of distinct simulated people, and caches them in the user's cache directory."""

from dataclasses import replace
from functools import cache, partial

import platformdirs

from rangegate.common.process_pool import map_in_processes
from rangegate.gallery.index import GalleryIndex, compute_index_features
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.lab.simulator import SENSORS, capture, load_heads
from rangegate.lab.simulator.population import Population, sample_probe_shot
from rangegate.lab.simulator.synthetic_templates import (
    build_template_from_shape,
    crop_head_model_to_face,
)
from rangegate.matcher.model import DEFAULT_MODEL
from tests.support.recognizers import BASELINE_RECOGNIZER

CACHE_DIRECTORY = platformdirs.user_cache_path("rangegate-bench")
FIRST_IMPOSTOR_INDEX = 10**6  # person indices from this one are never enrolled
BATCH_SIZE = 2000
SEED = 5
POPULATION_PURPOSE = "crowd"  # part of the random seed, so cached galleries depend on it

HEAD_MODEL = load_heads()


def _build_enrollment(population, first_index, offset):
    """Return the `save_enrollment` arguments for person `first_index + offset`."""
    index = first_index + offset
    identity, _ = population.sample_person(index)
    template = build_template_from_shape(identity, DEFAULT_MODEL.shape_model)
    features = compute_index_features(template, BASELINE_RECOGNIZER)
    return str(index), template.to_bytes(), features, template.view_count


def build_distractor_template(index, portrait_path):
    """Return the shape of simulated person `index`, with the real portrait at `portrait_path`."""
    identity, _ = _get_face_population().sample_person(index)
    template = build_template_from_shape(identity, DEFAULT_MODEL.shape_model)
    return replace(template, face_crops=(portrait_path.read_bytes(),))


@cache
def _get_face_population():
    return Population([crop_head_model_to_face(HEAD_MODEL)], SEED, POPULATION_PURPOSE)


def get_or_build_gallery(size):
    """Return the state directory with people 0 to `size - 1`. An interrupted build resumes."""
    directory = CACHE_DIRECTORY / str(size)
    population = _get_face_population()
    create_store(directory)
    with Store(directory) as store:
        batch_starts = [
            index
            for index in range(0, size, BATCH_SIZE)
            if not store.people.find_person(str(index))
        ]
    for start in batch_starts:
        count = min(BATCH_SIZE, size - start)
        enrollments = map_in_processes(
            partial(_build_enrollment, population, start), count, f"{start:,} of {size:,}"
        )
        with Store(directory) as store, store.database.transaction():
            for enrollment in enrollments:
                store.people.save_enrollment(*enrollment, existing_person=None)
    with Store(directory) as store:  # so that no measurement includes rebuilding the index features
        last_person = store.people.find_person(str(size - 1))
        features = store.people.templates.find_index_features(last_person)
        if features.version != BASELINE_RECOGNIZER.index_features_version:
            GalleryIndex(store.people, BASELINE_RECOGNIZER).refresh()
    return directory


def simulate_probe(index, sensor=SENSORS["vivid"], sample_parameters=sample_probe_shot):
    """Return a probe scan of person `index`, and its capture parameters."""
    identity, rng = Population([HEAD_MODEL], SEED, POPULATION_PURPOSE).sample_person(index)
    shot = sample_parameters("vivid", rng)
    return capture(identity, shot, sensor, rng).scan, shot
