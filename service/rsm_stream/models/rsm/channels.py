"""Fits the default model's channels: class logits for the held-out labels and for a probe sample of nodes."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.label_propagation import DAMPING, compute_collective_logits, propagate_labels
from rsm_stream.models.common.weighted_adjacency import SmoothingOperator, WeightedAdjacency, scale_rows
from rsm_stream.models.rsm.model import ONE_HOP_BLOCK, OWN_BLOCK, SHARED_NEIGHBOUR_BLOCK, TWO_HOP_BLOCK
from rsm_stream.models.rsm.ridge import Matrix, MatrixFactor, compute_rms_norm, multiply_factors, solve_ridge
from rsm_stream.models.rsm.stacking import StackingCombiner
from rsm_stream.numeric.arrays import Flags, Floats, Longs
from rsm_stream.numeric.solvers import find_principal_subspace

PRINCIPAL_COMPONENT_COUNT = 32
MIN_REFINEMENT_LABEL_COUNT = 15  # fewer labels cannot validate a refinement
_PROPAGATION_TOLERANCE = 1e-2
_RARE_CLASS_RATIO, _MIN_RARE_LABEL_COUNT = 20, 5
_MAX_TABLE_SIZE = 4_000_000  # values in a table that holds all splits
_PSEUDO_COUNT = 0.02  # naive Bayes pseudo-count, relative to the mean count
_MIN_CHANNEL_WEIGHT = 0.01  # added to every channel's weight, so that the kernel expansion can still read it
_MAX_SMOOTHING_COST = 5e7  # slots x splits x classes: smoothing visits the whole graph at every solver step


class LinearTerm(NamedTuple):
    block: int  # of the model
    weights: Floats  # (columns, splits, classes), or (nodes, splits, classes) for the shared-neighbour block
    factor: float | Floats = 1.0  # kept apart, since copies of such tables would be most of a fit's memory


class FittedChannel(NamedTuple):
    out_of_fold_logits: Floats  # (held-out labels, classes)
    probe_logits: Floats  # (probe nodes, classes)
    terms: list[LinearTerm]  # produce these logits, before `centre` is subtracted
    centre: Floats  # (splits, classes)

    def scale_by(self, factor: float | Floats) -> FittedChannel:
        terms = [term._replace(factor=factor * term.factor) for term in self.terms]
        return FittedChannel(factor * self.out_of_fold_logits, factor * self.probe_logits, terms, factor * self.centre)

    def add_channel(self, other: FittedChannel) -> FittedChannel:
        return FittedChannel(*map(add, self, other, strict=True))  # sums the arrays, and concatenates `terms`

    def sum_block_weights(self, block: int, splits: int | slice) -> Floats:
        first, *rest = (term for term in self.terms if term.block == block)
        total = np.asarray(first.factor, np.float32) * first.weights[:, splits]
        for term in rest:
            total += np.asarray(term.factor, np.float32) * term.weights[:, splits]
        return total

    def normalise_scale(self, min_norm: float) -> FittedChannel:
        """Scale to an RMS probe norm of 1. `min_norm` bounds the gain where labels reach few probe nodes."""
        return self.scale_by(1 / max(compute_rms_norm(self.probe_logits), min_norm, 1e-6))


class CollectiveChannel(NamedTuple):
    channel: FittedChannel
    gain: float  # from unscaled collective logits to the channel's units
    node_logits: Floats  # (nodes, splits, classes)


class ChannelFitter:
    """Fits channels on one graph and one set of labels."""

    def __init__(
        self, adjacency: WeightedAdjacency, features: Matrix, labelled: Longs, folds: StratifiedFolds, probe: Longs
    ) -> None:
        self.adjacency, self.features, self.labelled_nodes, self.folds = adjacency, features, labelled, folds
        self._probe = probe
        self._norms = ((adjacency.weighted_degrees[:, None] + 1) ** -0.5).astype(np.float32)
        self._smoothing = SmoothingOperator(adjacency, self._norms)
        self._smoothing_rows = self._select_rows(self._smoothing)
        self._summed_rows: list[Matrix] = [scale_rows(adjacency[n], self._norms[n, 0]) for n in (labelled, probe)]

    def fit_attribute_channels(self) -> list[FittedChannel]:
        """Fit ridge regressions on the attributes smoothed over 0, 1 and 2 hops."""
        own = self._fit_ridge(OWN_BLOCK, self._select_rows(self.features))
        one_hop = self._fit_ridge(ONE_HOP_BLOCK, self._smoothing_rows, [self.features])
        return [own, one_hop, self._fit_ridge(TWO_HOP_BLOCK, self._smoothing_rows, [self._smoothing, self.features])]

    def fit_principal_component_channels(self) -> list[FittedChannel]:
        """Fit ridge regressions at 0 and 2 hops on principal components, which use unlabelled nodes too."""
        smoothing, features = self._smoothing, self.features
        basis = np.random.default_rng(0).standard_normal((features.shape[1], PRINCIPAL_COMPONENT_COUNT + 8), np.float32)
        basis = find_principal_subspace(partial(multiply_factors, [features.T, *[smoothing] * 4, features]), basis, 4)
        smoothed_basis = multiply_factors([smoothing, smoothing, features], basis)
        directions = basis @ np.linalg.eigh(smoothed_basis.T @ smoothed_basis)[1][:, -PRINCIPAL_COMPONENT_COUNT:]
        projected = multiply_factors([features], directions)
        own = self._fit_ridge(OWN_BLOCK, self._select_rows(projected), [], [directions])
        return [own, self._fit_ridge(TWO_HOP_BLOCK, self._smoothing_rows, [smoothing, projected], [directions])]

    def fit_shared_neighbour_channel(self, hops: int) -> FittedChannel:
        """Fit a ridge regression on neighbour sets, smoothed over `hops` further hops."""
        factors = [self._smoothing] * hops
        return self._fit_ridge(SHARED_NEIGHBOUR_BLOCK, self._summed_rows, factors, factors)

    def fit_collective_channel(self, prior: Floats, is_given: Flags) -> CollectiveChannel:
        """Propagate labels in each split. Labels that are not `is_given` are pseudo-negatives, and are not clamped."""
        one_hot, folds = self.folds.one_hot, self.folds
        beliefs = np.empty((len(self.adjacency), folds.split_count, len(prior)), np.float32)
        for fold, held_out in enumerate(folds.held_out):
            rest = np.setdiff1d(np.flatnonzero(is_given), held_out, assume_unique=True)
            nodes = self.labelled_nodes[rest]
            beliefs[:, fold] = propagate_labels(self.adjacency, nodes, one_hot[rest], _PROPAGATION_TOLERANCE)
        beliefs[:, -1] = beliefs[:, :-1].mean(1)  # approximates the all-label split without another propagation
        probe = compute_collective_logits(DAMPING * (self._build_mean_rows(self._probe) @ beliefs[:, -1]), prior)
        logits = compute_collective_logits(beliefs, prior)
        centre = np.zeros_like(logits[0])
        if not is_given.all():  # with pseudo-negatives, every belief is biased against the background class
            centre += folds.select_out_of_fold(logits[self.labelled_nodes]).mean(0)
            logits -= centre
            probe -= centre[-1]
        gain = 1 / max(compute_rms_norm(probe), 0.05)
        channel = FittedChannel(folds.select_out_of_fold(logits[self.labelled_nodes]), probe, [], centre)
        logits *= gain
        return CollectiveChannel(channel.scale_by(gain), gain, logits)

    def compute_node_logits(
        self, channel: FittedChannel, collective_logits: Floats, weight: float, prior: Floats
    ) -> Floats:
        """Return (nodes, splits, classes) logits: a four-block `channel` plus `weight` times `collective_logits`."""
        logits = np.float32(weight) * collective_logits
        logits += np.log(prior) - channel.centre
        # A large graph takes one split at a time to save memory, and a small one all at once to save passes.
        step = 1 if collective_logits.size > _MAX_TABLE_SIZE else self.folds.split_count
        for first in range(0, self.folds.split_count, step):
            splits = slice(first, first + step)
            own, one_hop, two_hop = (
                partial(multiply_factors, [self.features], channel.sum_block_weights(b, splits))
                for b in (OWN_BLOCK, ONE_HOP_BLOCK, TWO_HOP_BLOCK)
            )
            # S (near + S far) + s A shared, with the outer S expanded so that both terms share one pass over A.
            table, norms = logits[:, splits], self._norms[:, :, None]
            messages = channel.sum_block_weights(SHARED_NEIGHBOUR_BLOCK, splits)
            if self.features.shape[1]:
                smoothed = norms * (one_hop() + multiply_factors([self._smoothing], two_hop()))
                table += own() + norms * smoothed
                messages += smoothed
            table += norms * multiply_factors([self.adjacency], messages)
        return logits

    def build_channel_from_weights(self, block: int, weights: Floats) -> FittedChannel:
        """Wrap `weights` of the own or shared-neighbour `block` as a channel."""
        labelled_rows, probe_rows = self._select_rows(self.features) if block == OWN_BLOCK else self._summed_rows
        held_out_logits = self.folds.select_out_of_fold(multiply_factors([labelled_rows], weights))
        probe, centre = multiply_factors([probe_rows], weights[:, -1]), np.zeros(weights.shape[1:], np.float32)
        channel = FittedChannel(held_out_logits, probe, [LinearTerm(block, weights)], centre)
        return channel.normalise_scale(compute_rms_norm(held_out_logits) / 2)

    def compute_context_features(self, attribute_count: int) -> tuple[Floats, Floats]:
        """Return structural features and attributes at 0, 1 and 2 hops, for the held-out labels and the probe."""
        nodes = np.concatenate([self.labelled_nodes[self.folds.out_of_fold_indices], self._probe])
        columns = self.features[:, :attribute_count]
        attributes = columns if isinstance(columns, np.ndarray) else columns.toarray()
        mean = self._build_mean_rows(nodes)
        degrees = self.adjacency.weighted_degrees
        structure = np.stack([np.log1p(degrees), 1 / np.maximum(degrees, 1)], axis=1)
        sums = self.adjacency @ attributes
        sums /= np.maximum(degrees, 1e-30)[:, None].astype(np.float32)
        two_hops = mean @ sums
        parts = [structure[nodes, :1], mean @ structure, attributes[nodes], mean @ attributes, two_hops]
        context = np.hstack(parts, dtype=np.float32)
        return context[: -len(self._probe)], context[-len(self._probe) :]

    def _fit_ridge(
        self, block: int, rows: list[Matrix], rest: Sequence[MatrixFactor] = (), to_block: Sequence[MatrixFactor] = ()
    ) -> FittedChannel:
        """Regress on the labelled and probe `rows` times `rest`. `to_block` turns the weights into the block's."""
        labelled_rows, probe_rows = rows
        ridge = solve_ridge([labelled_rows, *rest], self.folds)
        probe = multiply_factors([probe_rows, *rest], ridge.weights[:, -1]) - ridge.centre[-1]
        terms = [LinearTerm(block, multiply_factors(to_block, ridge.weights))]
        channel = FittedChannel(ridge.out_of_fold_scores, probe, terms, ridge.centre)
        gains = _compute_rare_class_gains(self.folds.one_hot.sum(0))
        return channel.scale_by(gains).normalise_scale(0.1 * ridge.in_sample_norm)

    def _select_rows(self, matrix: MatrixFactor) -> list[Matrix]:
        return [matrix[self.labelled_nodes], matrix[self._probe]]

    def _build_mean_rows(self, nodes: Longs) -> sp.csr_array:
        inverse_degrees = 1 / np.maximum(self.adjacency.weighted_degrees[nodes], 1e-30)
        return scale_rows(self.adjacency[nodes], inverse_degrees.astype(np.float32))


def _compute_rare_class_gains(counts: Floats) -> Floats:
    """Return a gain per class: a ridge score is a change in probability, which is more logits for a rare class.

    The channel's scalar weight covers this only if there is a single common class.
    """
    ratios = np.sort(counts)[-2] / np.maximum(counts, 1)
    return np.where((ratios > _RARE_CLASS_RATIO) & (counts >= _MIN_RARE_LABEL_COUNT), ratios / 3, 1).astype(np.float32)


def fit_self_training_channels(
    fitter: ChannelFitter, logits: Floats, ranked_column_count: int
) -> tuple[FittedChannel, FittedChannel]:
    """Fit naive Bayes on words and on neighbours, from soft labels, as in the paper's outer iteration.

    The soft labels overwrite `logits`, (nodes, splits, classes). Each split uses its own, so a held-out label still
    does not inform its own score.
    """
    soft_labels, folds = logits, fitter.folds
    soft_labels -= soft_labels.max(2, keepdims=True)
    np.exp(soft_labels, out=soft_labels)
    soft_labels /= soft_labels.sum(2, keepdims=True)
    labelled = fitter.labelled_nodes
    soft_labels[labelled] = np.where(folds.build_training_mask(), folds.one_hot[:, None], soft_labels[labelled])
    word_weights = np.zeros((fitter.features.shape[1], *soft_labels.shape[1:]), np.float32)
    if ranked_column_count < len(word_weights):
        words = _clip_negatives(fitter.features[:, ranked_column_count:])
        word_weights[ranked_column_count:] = _compute_log_likelihoods(words.T, soft_labels)
        del words  # as large as the feature table
    neighbour_weights = _compute_log_likelihoods(fitter.adjacency, soft_labels)
    word_channel = fitter.build_channel_from_weights(OWN_BLOCK, word_weights)
    return word_channel, fitter.build_channel_from_weights(SHARED_NEIGHBOUR_BLOCK, neighbour_weights)


def _clip_negatives(words: Matrix) -> Matrix:
    return words.maximum(0) if isinstance(words, sp.csr_array) else np.maximum(words, 0)


def _compute_log_likelihoods(incidence: object, soft_labels: Floats) -> Floats:
    """Return the centred log likelihood of each item per class. `incidence` is (items, nodes)."""
    counts = multiply_factors([incidence], soft_labels)
    is_observed = np.asarray(counts[:, 0].any(1))
    if is_observed.any():
        counts += is_observed[:, None, None] * np.float32(_PSEUDO_COUNT * counts.mean() / is_observed.mean())
        counts /= counts.sum(0)
        counts[~is_observed] = 1
        np.log(counts, out=counts)
        counts -= counts.mean(2, keepdims=True)
    return counts


def fit_channels(
    fitter: ChannelFitter, collective: CollectiveChannel, combiner: StackingCombiner, ranked_column_count: int
) -> tuple[list[FittedChannel], list[float]]:
    """Return the own, neighbourhood and collective channels, and prior weights for combining them.

    Once their weights are known, the linear channels are merged so that they share one message.
    """
    own, one_hop, two_hop = fitter.fit_attribute_channels()
    # Pairs of channel and prior weight. With few labels, neighbour sets reflect degree more than class.
    shared_weight = min(combiner.informative_count / MIN_REFINEMENT_LABEL_COUNT, 1) ** 2
    linear = [(own, 0), (one_hop, 0), (two_hop, 1), (fitter.fit_shared_neighbour_channel(hops=0), shared_weight)]
    if fitter.features.shape[1] > PRINCIPAL_COMPONENT_COUNT:
        linear += zip(fitter.fit_principal_component_channels(), (0, 1), strict=True)

    def compute_weighted_channels() -> tuple[float, list[FittedChannel]]:
        channels = [channel for channel, _ in linear]
        held_out_logits = [channel.out_of_fold_logits for channel in (collective.channel, *channels)]
        prior_weights = [2 - shared_weight, *(weight for _, weight in linear)]
        first, *rest = combiner.fit_weights(held_out_logits, prior_weights, penalty=1).weights.tolist()
        return first, [channels[index].scale_by(weight + _MIN_CHANNEL_WEIGHT) for index, weight in enumerate(rest)]

    if len(fitter.labelled_nodes) >= MIN_REFINEMENT_LABEL_COUNT:
        if len(fitter.adjacency.graph.slots) * own.centre.size <= _MAX_SMOOTHING_COST:
            linear.append((fitter.fit_shared_neighbour_channel(hops=1), 0))
        collective_weight, weighted = compute_weighted_channels()
        combined = _sum_channels(weighted)
        logits = fitter.compute_node_logits(combined, collective.node_logits, collective_weight, combiner.prior)
        linear += zip(fit_self_training_channels(fitter, logits, ranked_column_count), (0, 0), strict=True)

    collective_weight, weighted = compute_weighted_channels()
    merged = [
        _sum_channels([channel for channel in weighted if (channel.terms[0].block == OWN_BLOCK) == is_own])
        for is_own in (True, False)
    ]
    norms = [max(compute_rms_norm(channel.probe_logits), _MIN_CHANNEL_WEIGHT) for channel in merged]
    normalised = [channel.normalise_scale(_MIN_CHANNEL_WEIGHT) for channel in merged]
    return [*normalised, collective.channel], [*norms, collective_weight]


def _sum_channels(channels: Sequence[FittedChannel]) -> FittedChannel:
    return reduce(FittedChannel.add_channel, channels)
