"""Contract tests for every similarity function. A new one also needs an entry in `SIMILARITY_FORMULAS`."""

from typing import get_args

import msgspec
import numpy as np
import pytest

from reference_plain import SIMILARITY_FORMULAS
from rsm_stream.models.common.similarities import SIMILARITY_FUNCTIONS, Similarity
from rsm_stream.settings import SimilarityName


@pytest.fixture(params=get_args(SimilarityName))
def similarity(request):
    return Similarity(request.param, sigma=1.7, degree=3, offset=0.5)


def make_vectors(count, seed=0, width=5):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def test_setting_lists_every_similarity_function():
    assert set(get_args(SimilarityName)) == SIMILARITY_FUNCTIONS.keys()


def test_similarity_matches_its_formula_in_float32(similarity):
    rows, others = make_vectors(7), make_vectors(4, seed=1)
    table = similarity.compute_pairwise(rows, others)
    expected = [[SIMILARITY_FORMULAS[similarity.name](x, y, similarity) for y in others] for x in rows]
    assert table.dtype == np.float32
    assert table == pytest.approx(np.array(expected), rel=1e-4, abs=1e-5)


def test_similarity_is_symmetric_and_ignores_column_order_and_zero_columns(similarity):
    rows = make_vectors(6)
    shuffled = np.pad(rows[:, ::-1], ((0, 0), (1, 2)))
    assert (
        pytest.approx(similarity.compute_pairwise(rows, rows), rel=1e-4, abs=1e-5)
        == similarity.compute_pairwise(shuffled, shuffled).T
    )


def test_self_similarity_is_maximal_among_unit_vectors(similarity):
    rows = make_vectors(9)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    assert similarity.compute_pairwise(rows, rows).argmax(1).tolist() == list(range(9))


def test_arguments_are_not_mutated(similarity):
    rows, others = make_vectors(3), make_vectors(3, seed=1)
    similarity.compute_pairwise(rows, others)
    assert np.array_equal(rows, make_vectors(3))
    assert np.array_equal(others, make_vectors(3, seed=1))


@pytest.mark.parametrize("size", [0, 1e-20, 1e12])
def test_sums_stay_finite_at_extremes(similarity, size):
    rows = make_vectors(50) * np.float32(size)
    assert np.isfinite(similarity.compute_pairwise(rows, rows).sum())


@pytest.mark.parametrize(("rows", "others", "width"), [(0, 3, 2), (3, 0, 2), (2, 3, 0)])
def test_empty_matrices_are_accepted(similarity, rows, others, width):
    assert similarity.compute_pairwise(make_vectors(rows, width=width), make_vectors(others, width=width)).shape == (
        rows,
        others,
    )


def test_similarity_round_trips_through_msgpack(similarity):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(similarity), type=Similarity) == similarity
