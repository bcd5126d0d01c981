"""A door decides while a new model's index features are rebuilt, and as it will afterwards."""

import numpy as np
import pytest

from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.lab.simulator import SENSORS, Shot, capture, load_heads
from rangegate.lab.simulator.population import Population
from rangegate.lab.simulator.synthetic_templates import (
    build_template_from_shape,
    crop_head_model_to_face,
)
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.index_features import unpack_index_features
from tests.support.recognizers import BASELINE_RECOGNIZER

PERSON_COUNT = 300
TWIN_INDEX = 2  # is enrolled a second time


@pytest.fixture(scope="module")
def enrollments():
    """Each person's template and current index features."""
    population = Population([crop_head_model_to_face(load_heads())], 1, "rebuild")
    templates = [
        build_template_from_shape(
            population.sample_person(index)[0], BASELINE_RECOGNIZER.model.shape_model
        )
        for index in (*range(PERSON_COUNT), TWIN_INDEX)
    ]
    return [
        (template.to_bytes(), BASELINE_RECOGNIZER.build_index_features(template))
        for template in templates
    ]


@pytest.fixture
def open_stale_index(enrollments, exit_stack, tmp_path):
    """A function that stores format 2 features with altered shape vectors, and loads the index."""

    def open_index(alter_shape_vector):
        create_store(tmp_path)
        store = exit_stack.enter_context(Store(tmp_path))
        with store.database.transaction():
            for index, (template, features) in enumerate(enrollments):
                [(cohort, coloring, embeddings, shape)] = unpack_index_features([features])
                fields = cohort, coloring, embeddings[0], alter_shape_vector(shape).astype("<f4")
                stale = IndexFeatures("earlier.2", b"".join(field.tobytes() for field in fields))
                store.people.save_enrollment(str(index), template, stale, 1, None)
        index = GalleryIndex(store.people, BASELINE_RECOGNIZER, defers_rebuild=True)
        index.refresh()
        return store, index

    return open_index


def identify_people(index):
    decisions = []
    for person_index in 0, 1, TWIN_INDEX, PERSON_COUNT + 1:
        person, rng = Population([load_heads()], 1, "rebuild").sample_person(person_index)
        [face] = BASELINE_RECOGNIZER.locate_faces(
            capture(person, Shot(distance=1300), SENSORS["vivid"], rng).scan
        )
        decision = index.search(
            lambda gallery, face=face: BASELINE_RECOGNIZER.match_face(face, gallery, Budget())
        )
        decisions.append((decision.reason, decision.subject_id))
    return decisions


def test_provisional_features_give_the_final_decisions(open_stale_index):
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(112, 112)))
    store, index = open_stale_index(lambda shape: rotation @ shape + rng.normal(0, 0.02, 112))
    assert len(index.gallery.provisional_ids) == len(index.gallery) == PERSON_COUNT + 1
    expected = [("match", 1), ("match", 2), ("ambiguous", None), ("unknown", None)]
    assert identify_people(index) == expected
    assert len(index.gallery.provisional_ids) > 0.9 * PERSON_COUNT

    store.people.remove_person("200")
    while index.gallery.provisional_ids:
        index.rebuild_provisional_batch()
    assert identify_people(index) == expected
    assert len(index.gallery) == PERSON_COUNT
    cached = store.people.templates.read_index_features(0, 2**31).values()
    assert {features.version for features in cached} == {BASELINE_RECOGNIZER.index_features_version}


def test_unrelated_features_are_rebuilt_before_any_decision(open_stale_index):
    rng = np.random.default_rng(0)
    _, index = open_stale_index(lambda _: rng.normal(0, 0.1, 112))
    assert (len(index.gallery), index.gallery.provisional_ids) == (PERSON_COUNT + 1, set())
