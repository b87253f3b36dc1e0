"""Expectation propagation in the copula: a Gaussian Markov network in which a label bounds its node's value.

The network's precision is I - S. An edge's coupling in S is the dependence times its weight, over the geometric mean
of its ends' weighted degrees. Each class has its own copy of the network. A node is of that class when its value, in
prior deviations, exceeds minus its threshold, which is the normal score of its marginal probability.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.special import log_ndtr, ndtri

from rsm_stream.graph.structure import CsrPattern
from rsm_stream.numeric.arrays import Doubles, Floats, Ints
from rsm_stream.numeric.jit import inline_kernel, kernel, prefetch

MIN_DEPENDENCE, _MAX_DEPENDENCE = 0.8, 0.99  # below 1, so the field is proper and messages converge
_SHARED_VARIANCE = 0.2
_TOLERANCE, _PRIOR_TOLERANCE = 2e-4, 1e-6  # on the largest change in a sweep
_MAX_SWEEP_COUNT = 200
_MAX_CLASS_BATCH_SIZE = 32
_MAX_MESSAGE_BYTES = 256 * 2**20  # limits the class batch size
_MIN_PROBABILITY = 1e-7
_PREFETCH_DISTANCE = 8
_MAX_NEWTON_STEP_COUNT = 50
_NEWTON_TOLERANCE = 1e-3  # relative step size; the remaining error is about its square


class PosteriorMoments(NamedTuple):
    """Moments of the nodes' latent values."""

    means: Floats  # (nodes, classes)
    variances: Floats  # (nodes, classes)
    prior_variances: Floats  # (nodes,) before any label


class _Network(NamedTuple):
    starts: Ints
    couplings: Floats
    opposites: Ints  # the same edge's entry in the other node's row


class _Bounds(NamedTuple):
    labels: Ints  # (nodes,) a class, or -1
    offsets: Floats  # (nodes, class batch) thresholds times prior deviations
    first_class: int


def compute_thresholds(marginals: Floats) -> Floats:
    return np.asarray(ndtri(np.clip(marginals, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)), np.float32)


def compute_weighted_degrees(adjacency: sp.csr_array) -> Doubles:
    return np.asarray(adjacency @ np.ones(adjacency.shape[1]), np.float64)


def compute_dependences(adjacency: sp.csr_array) -> Floats:
    """Return the strength of each node's dependence on its neighbours, which is constant per connected component.

    A component of n nodes has a shared mode with a variance of about 1 / (n (1 - dependence)) at each node. Message
    passing misses that mode in loopy graphs, so small components get a dependence that keeps it small.
    """
    _, components = connected_components(adjacency, connection="strong")  # as it is symmetric, this spares a transpose
    dependences = 1 - 1 / (_SHARED_VARIANCE * np.bincount(components))
    return np.asarray(np.clip(dependences, MIN_DEPENDENCE, _MAX_DEPENDENCE)[components], np.float32)


def run_expectation_propagation(
    adjacency: sp.csr_array, dependences: Floats, thresholds: Floats, labels: Ints
) -> PosteriorMoments:
    """Return every node's posterior moments. A sweep takes time proportional to edges times classes.

    Args:
        adjacency: Symmetric weights, with sorted rows.
        dependences: From `compute_dependences`.
        thresholds: (nodes, classes) normal scores of the marginals.
        labels: Class per node, or -1.
    """
    network, (node_count, class_count) = _build_network(adjacency, dependences), thresholds.shape
    unlabelled = _Bounds(np.full(node_count, -1, np.int32), np.zeros((node_count, 1), np.float32), 0)
    prior_messages = np.zeros((adjacency.nnz, 2, 1), np.float32)
    prior_variances = _run_sweeps(network, unlabelled, prior_messages, _PRIOR_TOLERANCE)[:, 1]
    moments = PosteriorMoments(np.empty_like(thresholds), np.empty_like(thresholds), prior_variances[:, 0].copy())
    batch_size = int(np.clip(_MAX_MESSAGE_BYTES // max(prior_messages.nbytes, 1), 1, _MAX_CLASS_BATCH_SIZE))
    for first in range(0, class_count, batch_size):
        batch = slice(first, first + batch_size)
        bounds = _Bounds(labels, thresholds[:, batch] * np.sqrt(prior_variances), first)
        messages = np.repeat(prior_messages, bounds.offsets.shape[1], axis=2)
        batch_moments = _run_sweeps(network, bounds, messages, _TOLERANCE)
        del messages  # the next batch allocates its own
        moments.means[:, batch], moments.variances[:, batch] = batch_moments[:, 0], batch_moments[:, 1]
    return moments


def _build_network(adjacency: sp.csr_array, dependences: Floats) -> _Network:
    scales = np.sqrt(dependences / np.maximum(compute_weighted_degrees(adjacency), 1e-300))
    couplings = adjacency.data * np.repeat(scales, np.diff(adjacency.indptr)) * scales[adjacency.indices]
    entries = sp.csr_array((np.arange(adjacency.nnz), adjacency.indices, adjacency.indptr), shape=adjacency.shape)
    opposites = entries.tocsc().data.astype(adjacency.indptr.dtype)  # the matrix is symmetric, and its rows sorted
    return _Network(adjacency.indptr, couplings.astype(np.float32), opposites)


def _run_sweeps(network: _Network, bounds: _Bounds, messages: Floats, tolerance: float) -> Floats:
    """Sweep until convergence, and return (nodes, 2, class batch) means and variances."""
    moments = np.zeros((len(bounds.labels), *messages.shape[1:]), np.float32)
    totals = np.zeros(messages.shape[1:])
    for _ in range(_MAX_SWEEP_COUNT):
        if _sweep_nodes(network, bounds, messages, moments, totals) < tolerance:
            break
    return moments


@inline_kernel
def compute_truncated_moments(mean: Any, variance: Any, offset: Any, is_above: Any) -> tuple[float, float]:
    """The mean and variance of a normal value, given that it is above -`offset`, or that it is below."""
    sign, deviation = 1.0 if is_above else -1.0, math.sqrt(variance)
    z = max(sign * (mean + offset) / deviation, -20.0)
    hazard = math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(-z / math.sqrt(2))
    return mean + sign * deviation * hazard, variance * (1 - hazard * (hazard + z))


@kernel
def _sweep_nodes(network: _Network, bounds: _Bounds, messages: Floats, moments: Floats, totals: Doubles) -> float:
    """Update each node in turn, and return the largest change of a moment.

    `messages[entry]` holds that neighbour's terms of the node's precision times mean, and of its precision.
    """
    max_abs, batch_size, last = 0.0, messages.shape[2], len(messages) - 1
    for node in range(len(moments)):
        entries, label = range(network.starts[node], network.starts[node + 1]), bounds.labels[node]
        for c in range(batch_size):
            totals[0, c], totals[1, c] = 0, 1
        for entry in entries:
            for c in range(batch_size):
                totals[0, c] += messages[entry, 0, c]
                totals[1, c] += messages[entry, 1, c]
        for c in range(batch_size):
            mean, variance = totals[0, c] / totals[1, c], 1 / totals[1, c]
            if label >= 0:
                is_above = label == bounds.first_class + c
                mean, variance = compute_truncated_moments(mean, variance, bounds.offsets[node, c], is_above)
                totals[0, c], totals[1, c] = mean / variance, 1 / variance
            max_abs = max(max_abs, abs(mean - moments[node, 0, c]), abs(variance - moments[node, 1, c]))
            moments[node, 0, c], moments[node, 1, c] = mean, variance
        for entry in entries:
            prefetch(messages, network.opposites[min(entry + _PREFETCH_DISTANCE, last)])
            coupling, opposite = network.couplings[entry], network.opposites[entry]
            for c in range(batch_size):
                # The cavity distribution excludes the recipient's own message.
                gain = coupling / (np.float32(totals[1, c]) - messages[entry, 1, c])
                messages[opposite, 0, c] = gain * (np.float32(totals[0, c]) - messages[entry, 0, c])
                messages[opposite, 1, c] = -gain * coupling
    return max_abs


class NeighbourMoments(NamedTuple):
    """The per-node state from which its neighbours are scored."""

    weighted_degrees: Doubles  # at the fit, so that a new edge concerns only its two ends
    dependences: Floats
    means: Floats  # (nodes, classes)
    variances: Floats  # (nodes, classes + 1) the last is the prior variance


def compute_posteriors(rows: sp.csr_array, moments: NeighbourMoments, thresholds: Floats) -> tuple[Floats, Floats]:
    """Return class log probabilities and label influence for unlabelled nodes with the adjacency `rows`.

    This uses only the neighbours' `moments`, and at convergence equals the result of expectation propagation. So a
    model stores no message per edge, and can score a node whose edges have changed.
    """
    means = np.zeros(thresholds.shape, np.float32)
    variances = np.zeros((len(means), moments.variances.shape[1]), np.float32)
    couplings, label_influence = np.empty(rows.nnz, np.float32), np.zeros(len(means), np.float32)
    pattern = CsrPattern.from_matrix(rows)
    _compute_couplings(pattern, rows.data, moments, couplings)
    scratch = np.empty((2, variances.shape[1]))
    _aggregate_moments(pattern, couplings, moments, (means, variances, label_influence), scratch)
    scores = (means + thresholds * np.sqrt(variances[:, -1:])) / np.sqrt(variances[:, :-1])
    return np.asarray(log_ndtr(scores), np.float32), label_influence


@kernel
def condition_on_labels(moments: NeighbourMoments, labels: Ints, thresholds: Floats) -> None:
    """Update `moments` in place for `labels` that they do not reflect yet."""
    for node, label in enumerate(labels):
        if label >= 0:
            means, variances = moments.means[node], moments.variances[node]
            for c in range(len(means)):
                offset = thresholds[node, c] * math.sqrt(variances[-1])
                mean, variance = np.float64(means[c]), np.float64(variances[c])
                means[c], variances[c] = compute_truncated_moments(mean, variance, offset, c == label)


@kernel
def _compute_couplings(pattern: CsrPattern, weights: Floats, moments: NeighbourMoments, couplings: Floats) -> None:
    for row in range(len(pattern.starts) - 1):
        degree = 0.0
        for entry in range(pattern.starts[row], pattern.starts[row + 1]):
            degree += weights[entry]
        for entry in range(pattern.starts[row], pattern.starts[row + 1]):
            neighbour, weight = pattern.nodes[entry], np.float64(weights[entry])
            degree_product = degree * max(moments.weighted_degrees[neighbour], weight)
            couplings[entry] = moments.dependences[neighbour] * weight / math.sqrt(degree_product)


@kernel
def _aggregate_moments(
    pattern: CsrPattern, couplings: Floats, moments: NeighbourMoments, outputs: tuple[Floats, ...], sums: Doubles
) -> None:
    means, variances, label_influence = outputs
    for row in range(len(means)):
        first, last = pattern.starts[row], pattern.starts[row + 1]
        for entry in range(first, last):
            neighbour_means, max_abs = moments.means[pattern.nodes[entry]], np.float32(0)
            for c in range(len(neighbour_means)):
                means[row, c] += couplings[entry] * neighbour_means[c]
                max_abs = max(max_abs, abs(neighbour_means[c]))
            label_influence[row] += couplings[entry] * max_abs
        _solve_variances(pattern.nodes[first:last], couplings[first:last], moments.variances, variances[row], sums)


@inline_kernel
def _solve_variances(neighbours: Ints, couplings: Floats, variances: Floats, solution: Floats, sums: Doubles) -> None:
    """With the two messages on each edge eliminated, v = 1 + the sum of (sqrt(1 + 4 s^2 v v_other) - 1) / 2.

    That is concave in v, so Newton's method converges monotonically from an upper bound. The sums are doubles,
    since at a hub many tiny terms nearly cancel the 1.
    """
    one, half = np.float32(1), np.float32(0.5)
    for entry, neighbour in enumerate(neighbours):
        for c in range(len(solution)):
            solution[c] += couplings[entry] * math.sqrt(variances[neighbour, c])
    for c in range(len(solution)):
        solution[c] = (solution[c] + one) ** 2
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        for c in range(len(solution)):
            sums[0, c] = sums[1, c] = 0
        for entry, neighbour in enumerate(neighbours):
            for c in range(len(solution)):
                term = couplings[entry] * couplings[entry] * variances[neighbour, c]
                root = math.sqrt(one + np.float32(4) * term * solution[c])
                sums[0, c] += term / (half + half * root)
                sums[1, c] += term / root
        max_abs = np.float32(0)
        for c in range(len(solution)):
            step = (solution[c] * (one - sums[0, c]) - one) / (one - sums[1, c])
            solution[c] -= step
            max_abs = max(max_abs, abs(step) / solution[c])
        if max_abs < _NEWTON_TOLERANCE:
            break
