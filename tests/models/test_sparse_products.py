"""Products with the graph's own arrays, against dense matrices."""

import numpy as np
import pytest
import scipy.sparse as sp

from rsm_stream.models.common.weighted_adjacency import SmoothingOperator, WeightedAdjacency


@pytest.mark.parametrize(("density", "columns"), [(0, 3), (0.1, 1), (0.5, 41)])
def test_products_and_rows_equal_the_dense_matrices(density, columns):
    rng = np.random.default_rng(0)
    upper_triangle = np.triu(rng.random((30, 30)) * (rng.random((30, 30)) < density), 1).astype(np.float32)
    matrix, norms = upper_triangle + upper_triangle.T, rng.random((30, 1), np.float32)
    adjacency, table = (
        WeightedAdjacency.from_matrix(sp.csr_array(matrix)),
        rng.normal(size=(30, columns)).astype(np.float32),
    )
    for operator, dense in (
        (adjacency, matrix),
        (SmoothingOperator(adjacency, norms), norms * (matrix + np.eye(30)) * norms.T),
    ):
        assert operator @ table == pytest.approx(dense @ table, abs=1e-5)
        assert operator[np.array([7, 2])].toarray() == pytest.approx(dense[[7, 2]], abs=1e-6)
