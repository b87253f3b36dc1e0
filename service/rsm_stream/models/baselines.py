"""Batch baselines: wvRN, a relational probability tree, a graphlet SVM, and the two parts of the copula model.

Each `predict_*` function takes the training data and the graph settings, and returns (nodes, classes) probabilities.
"""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.kernel_approximation import Nystroem
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from rsm_stream.graph.structure import structural_features
from rsm_stream.models.clmn.model import fit_marginals
from rsm_stream.models.common.folds import compute_smoothed_prior
from rsm_stream.models.common.id_tables import sort_nodes_by_hash
from rsm_stream.models.common.label_propagation import propagate_labels
from rsm_stream.models.common.scaling import fit_feature_scaler
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs
from rsm_stream.settings import GraphSettings

_MAX_ITERATION_COUNT = 100
_STEP_DECAY = 0.99  # so that the iteration also converges on a bipartite graph
_TOLERANCE = 1e-4
_MAX_TREE_ATTRIBUTE_COUNT = 64  # keeps the tree's table of aggregates dense and small
_SVM_LANDMARK_COUNT = 128  # of the Nystroem approximation; an exact SVM is quadratic in the label count
_MAX_SVM_LABEL_COUNT = 5_000
_CHUNK_ROW_COUNT = 50_000
_SVM_FOLD_COUNT = 3


def compute_class_prior(data: MatrixTrainingData) -> Floats:
    return compute_smoothed_prior(data.labels[data.labels >= 0, None] == np.arange(len(data.classes)))


def predict_wvrn(data: MatrixTrainingData, settings: GraphSettings) -> Floats:
    """Run the weighted-vote relational neighbour classifier (Macskassy and Provost, 2007) by relaxation labelling."""
    labelled, weighted_degrees = data.labels >= 0, data.adjacency @ np.ones(len(data.labels))
    beliefs = np.tile(compute_class_prior(data), (len(labelled), 1))
    beliefs[labelled] = np.eye(len(data.classes))[data.labels[labelled]]
    free_nodes = np.flatnonzero(~labelled & (weighted_degrees > 0))
    mean = data.adjacency[free_nodes]
    mean.data = (mean.data / np.repeat(weighted_degrees[free_nodes], np.diff(mean.indptr))).astype(np.float32)
    for iteration in range(1, _MAX_ITERATION_COUNT + 1):
        step = _STEP_DECAY**iteration * (mean @ beliefs - beliefs[free_nodes])
        beliefs[free_nodes] += step
        if np.abs(step).max(initial=0) < _TOLERANCE:
            break
    return beliefs


def predict_rpt(data: MatrixTrainingData, settings: GraphSettings) -> Floats:
    """Fit a relational probability tree (Neville et al., 2003) on aggregates of each node's neighbourhood."""
    nodes = sort_nodes_by_hash(data.alive, data.id_hashes)
    labelled = nodes[data.labels[nodes] >= 0]
    one_hot = np.zeros((len(data.labels), len(data.classes)), np.float32)
    one_hot[labelled, data.labels[labelled]] = 1
    aggregates = _compute_aggregates(data, one_hot, _select_attributes(data, nodes, one_hot))

    min_leaf_size = max(round(math.sqrt(len(labelled)) / 4), 1)
    tree = DecisionTreeClassifier(criterion="entropy", min_samples_leaf=min_leaf_size, random_state=0)
    leaves = tree.fit(aggregates[labelled], data.labels[labelled]).apply(aggregates)
    # Smooth each leaf with the prior, at the weight of one label.
    counts = np.tile(compute_class_prior(data), (tree.tree_.node_count, 1))
    np.add.at(counts, leaves[labelled], one_hot[labelled])
    return np.asarray((counts / counts.sum(1, keepdims=True))[leaves], np.float32)


def _select_attributes(data: MatrixTrainingData, nodes: Longs, one_hot: Floats) -> Floats:
    """Return the scaled columns with the largest between-class variance."""
    scaler = fit_feature_scaler(data.features, data.alive, nodes, len(data.classes))
    scaled = scaler.transform(data.features)
    sizes = np.maximum(one_hot.sum(0), 1)
    means = (scaled.T @ one_hot) / sizes
    between_class_variance = np.square(means - (means @ sizes / sizes.sum())[:, None]) @ sizes
    columns = np.argsort(-between_class_variance, kind="stable")[:_MAX_TREE_ATTRIBUTE_COUNT]
    return np.asarray(scaled[:, columns].toarray(), np.float32)


def _compute_aggregates(data: MatrixTrainingData, one_hot: Floats, attributes: Floats) -> Floats:
    """Degree, the count and share of each class among neighbours, attributes, and neighbours' mean attributes.

    The graph has no self-loops, so a node's own label is in none of them.
    """
    adjacency = data.adjacency
    weighted_degrees, class_weights = adjacency @ np.ones((len(one_hot), 1), np.float32), adjacency @ one_hot
    class_fractions = class_weights / np.maximum(class_weights.sum(1, keepdims=True), 1e-30)
    means = (adjacency @ attributes) / np.maximum(weighted_degrees, 1e-30)
    degrees = np.diff(adjacency.indptr)[:, None]
    return np.hstack([degrees, class_weights, class_fractions, attributes, means], dtype=np.float32)


def predict_svm_g(data: MatrixTrainingData, settings: GraphSettings) -> Floats:
    """Fit an RBF support vector machine on graphlet counts. It uses neither attributes nor neighbours' labels."""
    _, counts = structural_features(data.adjacency)
    features, class_count = scale(np.log1p(counts, dtype=np.float64)), len(data.classes)
    labelled = sort_nodes_by_hash(data.labels >= 0, data.id_hashes)[:_MAX_SVM_LABEL_COUNT]
    kernel = Nystroem(n_components=min(_SVM_LANDMARK_COUNT, len(labelled)), random_state=0)
    examples, labels = kernel.fit_transform(features[labelled]), data.labels[labelled]
    if len(np.unique(labels)) < 2:
        return np.tile(compute_class_prior(data), (len(features), 1))
    weights = _fit_linear_svm(examples, labels, class_count)
    chunks = np.split(features, range(_CHUNK_ROW_COUNT, len(features), _CHUNK_ROW_COUNT))
    margins = np.vstack([_compute_margins(kernel.transform(chunk), weights) for chunk in chunks])
    return np.asarray(softmax(_fit_logit_scale(examples, labels, class_count) * margins, axis=1), np.float32)


def _fit_linear_svm(examples: Doubles, labels: Ints, class_count: int) -> Doubles:
    """Return a row of weights and a bias per class. A class with no example has margin -1 everywhere."""
    weights = np.zeros((class_count, examples.shape[1] + 1))
    weights[:, -1] = -1
    if len(present := np.unique(labels)) > 1:
        svm = LinearSVC(dual=False, tol=1e-3).fit(examples, labels)
        coefficients = np.column_stack([svm.coef_, svm.intercept_])
        weights[present] = coefficients if len(present) > 2 else np.vstack([-coefficients, coefficients])
    return weights


def _compute_margins(examples: Doubles, weights: Doubles) -> Doubles:
    return examples @ weights[:, :-1].T + weights[:, -1]


def _fit_logit_scale(examples: Doubles, labels: Ints, class_count: int) -> float:
    """Return the factor from margins to logits that minimises the out-of-fold log loss."""
    margins, folds = np.zeros((len(labels), class_count)), np.arange(len(labels)) % _SVM_FOLD_COUNT
    for held_out in (folds == fold for fold in range(_SVM_FOLD_COUNT)):
        weights = _fit_linear_svm(examples[~held_out], labels[~held_out], class_count)
        margins[held_out] = _compute_margins(examples[held_out], weights)

    def compute_loss(logit_scale: float) -> float:
        return -float(log_softmax(logit_scale * margins, axis=1)[np.arange(len(labels)), labels].mean())

    return float(minimize_scalar(compute_loss, bounds=(0.1, 10), method="bounded").x)


def predict_logistic_regression(data: MatrixTrainingData, settings: GraphSettings) -> Floats:
    """Return the copula model's marginals, which use attributes only."""
    return fit_marginals(data)[1]


def predict_gaussian_markov_network(data: MatrixTrainingData, settings: GraphSettings) -> Floats:
    """Return the posterior mean of a field per class, observed as 1 or 0 at labels and centred on the class prior.

    Its precision is D - 0.9 W, so a free node's mean is the damped mean of its neighbours'.
    """
    labelled = np.flatnonzero(data.labels >= 0)
    one_hot = np.eye(len(data.classes), dtype=np.float32)[data.labels[labelled]]
    beliefs = propagate_labels(data.adjacency, labelled, one_hot, _TOLERANCE)
    missing_mass = np.maximum(1 - beliefs.sum(1, keepdims=True), 0)
    return np.asarray(beliefs + missing_mass * compute_class_prior(data), np.float32)
