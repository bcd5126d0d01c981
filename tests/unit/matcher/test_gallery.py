import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.matcher.search.flat_index import FlatIndex
from rangegate.matcher.search.gallery import Gallery


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 40)), max_size=120))
def test_flat_index_matches_brute_force_search(operations):
    rng = np.random.default_rng(0)
    index, expected_vectors = FlatIndex(), {}
    for is_upsert, subject_id in operations:
        if is_upsert:
            expected_vectors[subject_id] = rng.uniform(-0.35, 0.35, 8).astype(np.float32)
            index.remove_vector(subject_id)
            index.add_vectors(
                [subject_id], expected_vectors[subject_id][None], np.array([subject_id % 2])
            )
        else:
            expected_vectors.pop(subject_id, None)
            index.remove_vector(subject_id)
    probe = rng.standard_normal(8, np.float32)
    assert (
        index.search_top_k(probe, 5)[0]
        == sorted(expected_vectors, key=lambda subject_id: -expected_vectors[subject_id] @ probe)[
            :5
        ]
    )
    for subject_id, vector in expected_vectors.items():
        cohort_products = [
            other @ probe
            for other_id, other in expected_vectors.items()
            if other_id != subject_id and other_id % 2 == subject_id % 2
        ]
        expected = vector @ probe - np.mean([*cohort_products, 0.2, 0.2, 0.2, 0.2])
        assert index.compute_normalized_similarity(subject_id, probe, 0.2) == pytest.approx(
            expected, abs=1e-3
        )


def test_parallel_search_returns_global_top_k():
    vectors = np.random.default_rng(0).uniform(-0.35, 0.35, (40_000, 8)).astype(np.float32)
    index = FlatIndex()
    index.add_vectors(range(len(vectors)), vectors, np.zeros(len(vectors), int))
    assert index.search_top_k(vectors[0], 30)[0] == np.argsort(vectors @ -vectors[0])[:30].tolist()


def test_upsert_evicts_cached_template():
    versions = iter(["old", "new"])
    gallery = Gallery(lambda _: next(versions))
    gallery.upsert_subject(1, bytes(2000))
    assert (gallery.get_template(1), gallery.get_template(1)) == ("old", "old")
    gallery.upsert_subject(1, bytes(2000))
    assert gallery.get_template(1) == "new"
