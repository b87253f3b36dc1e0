"""The shared solvers against scikit-learn and a direct eigendecomposition."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from rsm_stream.numeric.solvers import find_principal_subspace, fit_softmax_regression, select_by_early_stopping


def test_softmax_regression_matches_scikit_learn_on_the_unmasked_samples():
    rng = np.random.default_rng(0)
    rows, mask = rng.standard_normal((300, 4), np.float32), np.arange(300) % 3 > 0
    labels = (rows[:, :3] + rng.normal(size=(300, 3))).argmax(1)
    one_hot = np.eye(3, dtype=np.float32)[labels]
    weights = fit_softmax_regression(rows.dot, rows.T.dot, one_hot, 2.0, np.zeros((4, 3)), 100, mask[:, None])
    expected = LogisticRegression(alpha=2.0, fit_intercept=False, tol=1e-8).fit(rows[mask], labels[mask]).coef_.T
    assert weights == pytest.approx(expected, abs=0.01)


def test_early_stopping_does_not_consume_the_path_past_the_first_increase():
    path = iter([(3.0, "a"), (2.0, "b"), (2.5, "c"), (1.0, "d")])
    assert select_by_early_stopping(path) == "b"
    assert list(path) == [(1.0, "d")]


@pytest.mark.parametrize("steps_per_qr", [1, 3])
def test_subspace_iteration_finds_the_leading_eigenvectors(steps_per_qr):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 6)) * [9, 7, 1, 1, 1, 1]
    gram = rows.T @ rows
    basis = find_principal_subspace(gram.dot, rng.normal(size=(6, 2)), 6, steps_per_qr)
    expected = np.linalg.eigh(gram).eigenvectors[:, -2:]
    assert basis @ basis.T == pytest.approx(expected @ expected.T, abs=1e-6)
