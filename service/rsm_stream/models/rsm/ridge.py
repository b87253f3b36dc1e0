"""Ridge regression with an out-of-fold choice of penalty: a linear similarity whose dual coefficients are solved for.

A few dense columns are solved exactly. Otherwise the Gram matrix is used only through products: one Lanczos run serves
every penalty, so the cost is a few dozen passes over the data, whatever the label and column counts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import softmax

from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.weighted_adjacency import SmoothingOperator
from rsm_stream.numeric.arrays import Floats

Matrix = Floats | sp.csr_array
MatrixFactor = Matrix | SmoothingOperator

_PENALTIES = np.logspace(-2, 2, 9)  # times the mean self-similarity
_BLEND_TEMPERATURE = 0.2
_MAX_EXACT_COLUMN_COUNT = 512
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 6, 24
_MULTIPLICATION_BUDGET = 1e9  # per regression; stopping early acts as a larger penalty
_TOLERANCE = 1e-2  # relative residual under the smallest penalty


class RidgeSolution(NamedTuple):
    weights: Floats  # (columns, splits, classes)
    centre: Floats  # (splits, classes) to subtract from a score
    out_of_fold_scores: Floats  # (held-out labels, classes)
    in_sample_norm: float  # RMS norm of the training scores


def multiply_factors(factors: Sequence[Any], table: Any) -> Floats:
    """Return `factors[0] @ factors[1] @ ... @ table` along its first axis, right to left to keep products narrow."""
    columns = table.shape[1:]
    table = table.reshape(len(table), int(np.prod(columns)))
    for factor in reversed(factors):
        table = factor @ table
    return np.asarray(table, np.float32).reshape(len(table), *columns)


def compute_rms_norm(table: Floats) -> float:
    """Return the root mean square of the L2 norms of the rows of `table`."""
    return float(np.sqrt(np.square(table, dtype=np.float64).sum() / max(len(table), 1)))


def solve_ridge(factors: Sequence[MatrixFactor], folds: StratifiedFolds) -> RidgeSolution:
    """Regress the labels of `folds` on the product of `factors`, which has a row per label, in every split."""
    targets = folds.one_hot - folds.one_hot.mean(0)
    solver: _ExactSolver | _LanczosSolver
    if isinstance(factors[-1], np.ndarray):
        factors = [rows := multiply_factors(factors[:-1], factors[-1])]
        is_exact = rows.shape[1] <= min(_MAX_EXACT_COLUMN_COUNT, 4 * len(rows))
        solver = _ExactSolver(rows, targets, folds) if is_exact else _LanczosSolver(factors, targets, folds)
    else:
        solver = _LanczosSolver(factors, targets, folds)
    path_scores = np.array([solver.predict_out_of_fold(penalty) for penalty in _PENALTIES])
    norms = np.linalg.norm(path_scores, axis=(1, 2)) + 1e-12
    alignments = (path_scores * targets[folds.out_of_fold_indices]).sum((1, 2)) / norms
    # The held-out scores often cannot separate penalties, and a blend then has less variance than the best one.
    blend = softmax(alignments / _BLEND_TEMPERATURE) / norms
    blend = (blend / blend.sum()).astype(np.float32)
    weights = solver.compute_weights(blend)
    scores = multiply_factors(factors, weights)
    in_sample_norm = compute_rms_norm(scores[:, -1] - scores[:, -1].mean(0))
    return RidgeSolution(weights, scores.mean(0), np.tensordot(blend, path_scores, 1), in_sample_norm)


def _invert_or_zero(value: float) -> float:
    return 1 / value if value > 1e-9 else 0.0


class _ExactSolver:
    def __init__(self, rows: Floats, targets: Floats, folds: StratifiedFolds) -> None:
        centred = rows - rows.mean(0, dtype=np.float64)
        gram, moments = centred.T @ centred, centred.T @ targets
        self._gram_scale = _invert_or_zero(np.trace(gram) / len(rows))
        self._held_out = [centred[held_out] for held_out in folds.held_out]
        grams = np.array([*(gram - part.T @ part for part in self._held_out), gram])
        parts = zip(self._held_out, folds.held_out, strict=True)
        all_moments = np.array([*(moments - part.T @ targets[held_out] for part, held_out in parts), moments])
        self._eigenvalues, self._eigenvectors = np.linalg.eigh(self._gram_scale * grams)
        self._moments = self._gram_scale * self._eigenvectors.mT @ all_moments

    def compute_weights(self, blend: Floats) -> Floats:
        """Return the mean of the solutions, weighted by the entry of `blend` for each penalty."""
        spectral_filter = (blend / (self._eigenvalues[:, :, None] + _PENALTIES)).sum(2)
        solved = self._eigenvectors @ (self._moments * spectral_filter[:, :, None])
        return np.ascontiguousarray(solved.swapaxes(0, 1), np.float32)

    def predict_out_of_fold(self, penalty: float) -> Floats:
        weights = self.compute_weights(np.equal(_PENALTIES, penalty).astype(np.float32))
        return np.concatenate([part @ weights[:, fold] for fold, part in enumerate(self._held_out)], dtype=np.float32)


class _LanczosSolver:
    def __init__(self, factors: Sequence[MatrixFactor], targets: Floats, folds: StratifiedFolds) -> None:
        self._factors, self._transposed = factors, [factor.T for factor in reversed(factors)]
        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(targets), 8))
        self._gram_scale = _invert_or_zero(float((probes * self._multiply_gram(probes)).mean()))
        factor_size = sum(factor.size + sum(factor.shape) for factor in factors)
        step_cost = 2 * factor_size * folds.split_count * targets.shape[1]
        max_step_count = int(np.clip(_MULTIPLICATION_BUDGET / step_cost, _MIN_STEP_COUNT, _MAX_STEP_COUNT))

        training_mask = folds.build_training_mask()
        current, self._target_norms = _normalise_splits(training_mask * targets[:, None])
        previous, off_diagonal = np.zeros_like(current), np.zeros(folds.split_count, np.float32)
        tridiagonal = np.zeros((folds.split_count, max_step_count + 1, max_step_count + 1))
        self._basis: list[Floats] = []
        images: list[Floats] = []  # the out-of-fold scores that each basis vector gives
        residual, pivot = np.ones((2, folds.split_count))
        for step in range(max_step_count):
            image = self._gram_scale * self._multiply_gram(current)
            self._basis.append(current)
            images.append(folds.select_out_of_fold(image))
            diagonal = np.einsum("lpc,lpc->p", image, current)
            pivot = diagonal + _PENALTIES[0] - off_diagonal**2 / pivot
            direction = image * training_mask - diagonal[:, None] * current - off_diagonal[:, None] * previous
            next_vector, off_diagonal = _normalise_splits(direction)
            previous, current = current, next_vector
            tridiagonal[:, step, step] = diagonal
            tridiagonal[:, step, step + 1] = tridiagonal[:, step + 1, step] = off_diagonal
            residual *= off_diagonal / np.abs(pivot)
            if residual.max() < _TOLERANCE:
                break
        self._tridiagonal, self._images = tridiagonal[:, : len(images), : len(images)], np.array(images)
        self._fold_indices = folds.fold_indices

    def compute_weights(self, blend: Floats) -> Floats:
        blended = np.tensordot(blend, [self._solve_tridiagonal(penalty) for penalty in _PENALTIES], 1)
        duals = np.zeros_like(self._basis[0])
        for coefficients, vectors in zip(blended.T, self._basis, strict=True):
            duals += self._gram_scale * coefficients[:, None] * vectors
        return multiply_factors(self._transposed, duals - duals.mean(0))

    def predict_out_of_fold(self, penalty: float) -> Floats:
        scores: Floats = np.einsum("js,sjc->jc", self._solve_tridiagonal(penalty)[self._fold_indices], self._images)
        return scores

    def _multiply_gram(self, duals: Floats) -> Floats:
        scores = multiply_factors(self._factors, multiply_factors(self._transposed, duals - duals.mean(0)))
        scores -= scores.mean(0)
        return scores

    def _solve_tridiagonal(self, penalty: float) -> Floats:
        shifted = self._tridiagonal + penalty * np.eye(len(self._basis))
        return np.asarray(np.linalg.inv(shifted)[:, 0] * self._target_norms[:, None], np.float32)


def _normalise_splits(vectors: Floats) -> tuple[Floats, Floats]:
    """Return each split's unit vector and norm. A vector that is only rounding error becomes zero."""
    norms = np.sqrt(np.einsum("lpc,lpc->p", vectors, vectors))
    norms[norms < 1e-4] = 0
    return vectors / np.where(norms > 0, norms, np.inf).astype(np.float32)[:, None], norms
