"""The fitted copula model: a softmax regression for the marginals, and each node's posterior moments."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp
from msgspec import Struct, field
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from rsm_stream.graph.features import FeatureRows
from rsm_stream.models.clmn import inference
from rsm_stream.models.common.folds import StratifiedFolds, compute_smoothed_prior
from rsm_stream.models.common.id_tables import find_hash_indices, sort_nodes_by_hash
from rsm_stream.models.common.scaling import FeatureScaler, fit_feature_scaler
from rsm_stream.models.training_data import MatrixTrainingData, get_given_labels
from rsm_stream.numeric.arrays import Flags, Floats, Hashes, Ints
from rsm_stream.numeric.solvers import fit_softmax_regression, select_by_early_stopping

_PENALTIES = (1.0, 0.2, 0.04, 0.008, 0.0016)  # for rows of norm 1, tried in order until the held-out loss rises
_MAX_ITERATION_COUNT = 50


class MarginalClassifier(Struct, frozen=True):
    prior: Floats = field(name="prior")
    scaler: FeatureScaler = field(name="scaling")
    weights: Floats = field(name="weights")  # (columns + 1, classes) the last row is the intercept

    def predict_probabilities(self, features: FeatureRows) -> tuple[Floats, Flags]:
        """Return each row's probabilities, and whether it has a known feature. Other rows get the prior."""
        design = _build_design_matrix(self.scaler, features)
        return softmax(design @ self.weights + np.log(self.prior), axis=1), np.diff(design.indptr) > 0


def fit_marginals(data: MatrixTrainingData) -> tuple[MarginalClassifier, Floats]:
    """Fit the regression on `data`, and return it with every row's probabilities, out of fold for labelled nodes.

    A label informs its neighbours through its residual, which an in-sample prediction would shrink towards zero.
    """
    nodes = sort_nodes_by_hash(data.alive, data.id_hashes)
    labelled = nodes[data.labels[nodes] >= 0]
    folds = StratifiedFolds.from_labels(data.labels[labelled], len(data.classes))
    prior = compute_smoothed_prior(folds.one_hot)
    scaler = fit_feature_scaler(data.features, data.alive, nodes, len(data.classes))
    design = _build_design_matrix(scaler, data.features)
    weights, held_out_logits = np.zeros((design.shape[1], len(prior)), np.float32), None
    if len(columns := np.unique(design[labelled].indices)):
        weights[columns], held_out_logits = _fit_cross_validated(design[labelled][:, columns], folds, np.log(prior))
    logits = design @ weights
    if held_out_logits is not None:
        logits[labelled[folds.out_of_fold_indices]] = held_out_logits
    return MarginalClassifier(prior, scaler, weights), softmax(logits + np.log(prior), axis=1)


def _build_design_matrix(scaler: FeatureScaler, features: FeatureRows) -> sp.csr_array:
    """Return scaled features and an intercept column that is 1 in rows with any entry, even a false flag."""
    scaled = scaler.transform(features)
    has_features = sp.csr_array((np.diff(scaled.indptr) > 0).astype(np.float32)[:, None])
    return sp.csr_array(sp.hstack([scaled, has_features], format="csr"))


def _fit_cross_validated(design: sp.csr_array, folds: StratifiedFolds, log_prior: Floats) -> tuple[Floats, Floats]:
    """Return the weights under the best penalty, and the held-out labels' logits."""
    rows = design.toarray() if 4 * design.nnz >= np.prod(design.shape) else design
    masks = folds.build_training_mask()[:, :, 0].T > 0
    mean_squared_norm = float(np.square(design.data).sum()) / design.shape[0]

    def fit_split(split: int, penalty: float, start: Floats) -> Floats:
        inputs, targets = rows[masks[split]], folds.one_hot[masks[split]]
        products = lambda weights: inputs @ weights + log_prior, lambda errors: inputs.T @ errors
        return fit_softmax_regression(*products, targets, penalty, start, _MAX_ITERATION_COUNT).astype(np.float32)

    def iter_path() -> Iterator[tuple[float, tuple[float, Floats, Floats]]]:
        solutions = [np.zeros((design.shape[1], len(log_prior)), np.float32) for _ in folds.held_out]
        for penalty in mean_squared_norm * np.array(_PENALTIES):
            solutions = [fit_split(split, penalty, start) for split, start in enumerate(solutions)]
            logits = np.concatenate([rows[indices] @ solutions[fold] for fold, indices in enumerate(folds.held_out)])
            loss = -float((log_softmax(logits + log_prior, axis=1) * folds.one_hot[folds.out_of_fold_indices]).sum())
            yield loss, (penalty, solutions[0], logits)

    penalty, start, logits = select_by_early_stopping(iter_path())
    return fit_split(-1, penalty, start), logits


class CopulaModel(Struct, frozen=True):
    id: int = field(name="id")
    classes: list[str] = field(name="classes")
    marginals: MarginalClassifier = field(name="marginals")
    id_hashes: Hashes = field(name="id_hashes")  # sorted; the tables below have a row for each
    labels: Ints = field(name="labels")
    weighted_degrees: NDArray[np.float64] = field(name="strengths")
    dependences: Floats = field(name="dependences")
    prior_variances: Floats = field(name="prior_variances")
    means: NDArray[np.float16] = field(name="means")  # (nodes, classes)
    variance_ratios: NDArray[np.float16] = field(name="variance_shares")  # (nodes, classes) of the prior variance

    @property
    def prior(self) -> Floats:
        return self.marginals.prior

    def look_up_moments(self, id_hashes: Hashes, labels: Ints, thresholds: Floats) -> inference.NeighbourMoments:
        """Return the nodes' moments given their current `labels`. A node added since the fit counts as isolated."""
        rows = find_hash_indices(self.id_hashes, id_hashes)
        is_known = rows >= 0
        fitted_labels = np.where(is_known, self.labels[rows], -1)
        # Changing or retracting a label invalidates the node's moments.
        is_valid = (is_known & ((fitted_labels < 0) | (fitted_labels == labels)))[:, None]
        ratios = np.column_stack([np.where(is_valid, self.variance_ratios[rows], 1), np.ones(len(rows), np.float32)])
        moments = inference.NeighbourMoments(
            weighted_degrees=np.where(is_known, self.weighted_degrees[rows], 0),
            dependences=np.where(is_known, self.dependences[rows], inference.MIN_DEPENDENCE),
            means=np.where(is_valid, self.means[rows], 0).astype(np.float32),
            variances=ratios * np.where(is_known, self.prior_variances[rows], 1)[:, None],
        )
        inference.condition_on_labels(moments, np.where(labels == fitted_labels, -1, labels), thresholds)
        return moments


def fit_copula_model(data: MatrixTrainingData, model_id: int) -> CopulaModel:
    """Fit the copula model on `data`, which must have at least two classes, and give it the id `model_id`."""
    marginals, probabilities = fit_marginals(data)
    # Pseudo-negatives train the regression, but are not evidence about their neighbours.
    labels, dependences = get_given_labels(data), inference.compute_dependences(data.adjacency)
    thresholds = inference.compute_thresholds(probabilities)
    moments = inference.run_expectation_propagation(data.adjacency, dependences, thresholds, labels)
    nodes = sort_nodes_by_hash(data.alive, data.id_hashes)
    return CopulaModel(
        id=model_id,
        classes=data.classes,
        marginals=marginals,
        id_hashes=data.id_hashes[nodes],
        labels=labels[nodes],
        weighted_degrees=inference.compute_weighted_degrees(data.adjacency)[nodes],
        dependences=dependences[nodes],
        prior_variances=moments.prior_variances[nodes],
        means=moments.means[nodes].astype(np.float16),
        variance_ratios=(moments.variances / moments.prior_variances[:, None])[nodes].astype(np.float16),
    )
