"""Stacking: channel weights and logit corrections, fitted on out-of-fold scores. This also calibrates probabilities."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from rsm_stream.models.common.folds import StratifiedFolds, compute_smoothed_prior
from rsm_stream.models.rsm.ridge import compute_rms_norm
from rsm_stream.numeric.arrays import Doubles, Floats
from rsm_stream.numeric.solvers import fit_softmax_regression, select_by_early_stopping

_PENALTIES = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5)  # per label, tried in order until the held-out loss rises
_MAX_ITERATION_COUNT = 25
_INTERCEPT_SCALE = 0.3  # value of the intercept column, for rows of norm 1


class StackingResult(NamedTuple):
    weights: Doubles
    loss: float  # mean negative log-likelihood


class StackingCombiner:
    """Combines channels linearly, with weights fitted on their logits for the held-out labels."""

    def __init__(self, folds: StratifiedFolds) -> None:
        counts, one_hot = folds.one_hot.sum(0), folds.one_hot[folds.out_of_fold_indices]
        self.prior = compute_smoothed_prior(folds.one_hot)
        # The only label of a class is always misclassified when held out, so it is uninformative.
        self._is_informative = one_hot @ counts > 1
        self._one_hot = one_hot[self._is_informative]
        self.informative_count = len(self._one_hot)
        # Under class imbalance, the effective size is at most twice the label count outside the majority class.
        minority_count = int(self.informative_count - self._one_hot.sum(0).max())
        self.effective_sample_size = min(self.informative_count, 2 * minority_count)
        self._bounded_logits: Floats | None = None
        self._min_weight = 0.0

    def set_min_weight(self, logits: Floats, fraction: float) -> None:
        """In later fits, give the array `logits` (by identity) at least `fraction` of the weight that it gets alone."""
        self._min_weight = fraction * float(self.fit_weights([logits], [1], penalty=1).weights[0])
        self._bounded_logits = logits

    def compute_log_loss(self, logits: Floats) -> float:
        """Return the mean negative log-likelihood of the held-out labels under `logits`."""
        log_likelihood = (log_softmax(logits[self._is_informative], axis=1) * self._one_hot).sum()
        return float(-log_likelihood / max(self.informative_count, 1))

    def compute_min_improvement(self, loss: float) -> float:
        """Return the drop in `loss` that justifies a correction, which slows scoring and may fit noise."""
        return max(float(np.clip(0.03 * loss, 0.002, 0.006)), 1 / self.informative_count)

    def fit_weights(
        self, out_of_fold_logits: Sequence[Floats], prior_weights: Sequence[float], penalty: float
    ) -> StackingResult:
        """Fit non-negative maximum-likelihood weights, with an L2 `penalty` on the distance from `prior_weights`."""
        one_hot, start = self._one_hot, np.array(prior_weights, np.float64)
        flat_logits = np.array([logits[self._is_informative].ravel() for logits in out_of_fold_logits], np.float64)

        def compute_log_probabilities(weights: Doubles) -> Doubles:
            return np.asarray(log_softmax((weights @ flat_logits).reshape(one_hot.shape) + np.log(self.prior), axis=1))

        def compute_loss(weights: Doubles) -> tuple[float, Doubles]:
            log_probabilities, deviation = compute_log_probabilities(weights), weights - start
            gradient = flat_logits @ (np.exp(log_probabilities) - one_hot).ravel() + penalty * deviation
            return float(-(log_probabilities * one_hot).sum() + penalty * deviation @ deviation / 2), gradient

        bounds = [(self._min_weight if logits is self._bounded_logits else 0.0, None) for logits in out_of_fold_logits]
        weights = minimize(compute_loss, start, jac=True, bounds=bounds).x
        log_likelihood = (compute_log_probabilities(weights) * one_hot).sum()
        return StackingResult(weights, float(-log_likelihood / max(len(one_hot), 1)))


class LogitCorrection(NamedTuple):
    weights: Floats  # (columns, classes)
    intercept: Floats  # (classes,)
    out_of_fold_logits: Floats  # (held-out labels, classes)


def fit_logit_correction(rows: Floats, logits: Floats, folds: StratifiedFolds) -> LogitCorrection:
    """Fit a softmax regression whose output is added to `logits`, with its penalty chosen out of fold.

    Args:
        rows: (splits, labels, columns) features, which may differ between splits.
        logits: (labels, classes) fixed offsets.
        folds: The labels and their splits.
    """
    centre = rows.mean(1, keepdims=True)
    norm = max(compute_rms_norm(rows[-1] - centre[-1]), 1e-3)
    design = np.concatenate([(rows - centre) / norm, np.full((*rows.shape[:2], 1), _INTERCEPT_SCALE, np.float32)], 2)
    # Classes come before labels, since NumPy is slow to reduce along a short last axis.
    mask, targets, offsets = folds.build_training_mask().transpose(1, 2, 0), folds.one_hot.T.copy(), logits.T.copy()
    products, held_out = (lambda w: w @ design.mT + offsets, lambda errors: errors @ design), folds.out_of_fold_indices

    def iter_path() -> Iterator[tuple[float, LogitCorrection]]:
        solution: Doubles = np.zeros((folds.split_count, logits.shape[1], design.shape[2]))
        for penalty in _PENALTIES:
            total_penalty = penalty * len(logits)
            solution = fit_softmax_regression(*products, targets, total_penalty, solution, _MAX_ITERATION_COUNT, mask)
            weights = solution.astype(np.float32).mT
            corrections = folds.select_out_of_fold((design @ weights).swapaxes(0, 1))
            loss = -(log_softmax(corrections + logits[held_out], axis=1) * folds.one_hot[held_out]).sum()
            slopes = weights[-1, :-1] / norm
            intercept = _INTERCEPT_SCALE * weights[-1, -1] - centre[-1, 0] @ slopes
            yield loss, LogitCorrection(slopes, intercept, corrections)

    return select_by_early_stopping(iter_path())
