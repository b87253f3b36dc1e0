"""Iterative solvers that take a matrix only through its products: softmax regression and subspace iteration."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
lazy from scipy.optimize import minimize

from rsm_stream.numeric.arrays import Doubles, Floats


def fit_softmax_regression(
    forward: Callable[[Floats], Floats],
    backward: Callable[[Floats], Floats],
    one_hot: Floats,
    penalty: float,
    initial_weights: Floats | Doubles,
    max_iteration_count: int,
    sample_weights: Floats | float = 1.0,
) -> Doubles:
    """Return the weights that minimise the L2-penalised cross-entropy, by L-BFGS.

    Args:
        forward: Affine map from weights to logits, with the classes on axis 1.
        backward: Transpose of the linear part of `forward`.
        one_hot: Targets, broadcastable to the logits.
        penalty: Coefficient of half the squared norm of the weights.
        initial_weights: Warm start. The result has its shape.
        max_iteration_count: Limit on L-BFGS iterations.
        sample_weights: Weight of each sample's loss, broadcastable to the logits.
    """

    def compute_loss(flat: Doubles) -> tuple[float, Doubles]:
        log_probabilities = log_softmax(forward(flat.reshape(initial_weights.shape).astype(np.float32)), axis=1)
        gradient = backward((np.exp(log_probabilities) - one_hot) * sample_weights).ravel() + penalty * flat
        loss = -(log_probabilities * one_hot * sample_weights).sum(dtype=np.float64)
        return float(loss + penalty * flat @ flat / 2), gradient

    options: Any = {"maxiter": max_iteration_count, "maxcor": 5, "ftol": 1e-6}
    result = minimize(compute_loss, initial_weights.ravel().astype(np.float64), (), "L-BFGS-B", True, options=options)
    return result.x.reshape(initial_weights.shape)


def select_by_early_stopping[Solution](path: Iterable[tuple[float, Solution]]) -> Solution:
    """Consume the (held-out loss, solution) pairs of `path` while the loss falls, and return the best solution."""
    best_loss, best_solution = next(remaining := iter(path))
    for loss, solution in remaining:
        if loss >= best_loss:
            break
        best_loss, best_solution = loss, solution
    return best_solution


def find_principal_subspace(
    multiply: Callable[[NDArray[Any]], NDArray[Any]], basis: NDArray[Any], step_count: int, steps_per_qr: int = 1
) -> NDArray[Any]:
    """Return an orthonormal basis of the leading principal components, by subspace iteration.

    Args:
        multiply: Product of the covariance or Gram matrix with a basis.
        basis: Random start, (column_count, component_count).
        step_count: Number of products, a multiple of `steps_per_qr`.
        steps_per_qr: Products between orthonormalisations. A few are safe in float64.
    """
    for step in range(1, step_count + 1):
        basis = multiply(basis)
        if step % steps_per_qr == 0:
            basis = np.linalg.qr(basis).Q
    return basis
