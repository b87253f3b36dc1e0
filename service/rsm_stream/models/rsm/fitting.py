"""Fits the default model: the edge weight transform, each channel, the channel weights, and then the corrections.

With positive labels only, a sample of unlabelled nodes serves as pseudo-negatives for the background class. Some of
them are hidden positives: a first fit estimates how many and which, and a second fit excludes those.
"""

from collections.abc import Callable, Sequence
from copy import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit, logsumexp

from rsm_stream.models.common.folds import FOLD_COUNT, StratifiedFolds
from rsm_stream.models.common.id_tables import build_id_table, sort_nodes_by_hash
from rsm_stream.models.common.scaling import MAX_ALL_RANKED_COLUMN_COUNT, fit_feature_scaler
from rsm_stream.models.common.similarities import Similarity
from rsm_stream.models.rsm import edge_weights, model
from rsm_stream.models.rsm.channels import MIN_REFINEMENT_LABEL_COUNT, ChannelFitter, fit_channels
from rsm_stream.models.rsm.kernel_expansion import KernelExpansion, fit_landmarks, select_landmarks
from rsm_stream.models.rsm.model import CHANNEL_COUNT, STRUCTURAL_FEATURE_COUNT, RsmModel
from rsm_stream.models.rsm.relations import RelationChannel, RelationFitInput, fit_relation_channel
from rsm_stream.models.rsm.ridge import Matrix, compute_rms_norm
from rsm_stream.models.rsm.stacking import StackingCombiner, fit_logit_correction
from rsm_stream.models.training_data import PseudoNegatives, TrainingData, get_given_labels
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs
from rsm_stream.settings import GraphSettings

_PROBE_NODE_COUNT = 4_096
# Frozen channels can explain away the collective one, but until the next refit a new label acts only through it.
_MIN_COLLECTIVE_FRACTION = 0.25
_MIN_KERNEL_LABEL_COUNT = 4
_MIN_EDGE_MODEL_LABEL_COUNT = 30
_LARGE_ATTRIBUTE_TABLE_SIZE, _LARGE_TABLE_COST_FACTOR = 8_000_000, 4  # the size is nodes x attributes
_MAX_SIZE_FOR_ALL_FOLDS = 5_000_000  # nodes x classes: each fold has several tables of that size
_MAX_SIZE_FOR_ALL_INNER_FOLDS = 20_000  # labels x classes
# Penalties and weights are tuned on the validation labels, so logits are shrunk by n / (n + this) for n labels.
_SHRINKAGE_LABEL_COUNT = 10
_MAX_HIDDEN_RATIO = 20  # hidden positives per known positive
_MAX_HIDDEN_FRACTION = 0.25
_EXCLUSION_RATIO = 2.0
_MAX_MEDIAN_PROBABILITY = 0.9


class FitResult(NamedTuple):
    model: RsmModel
    out_of_fold_nodes: Longs
    out_of_fold_logits: Floats  # with the labels' class frequencies as the prior


class OutputHead(NamedTuple):
    weights: Doubles  # of the channels
    kernel_expansion: KernelExpansion | None
    intercept: Floats | float
    out_of_fold_logits: Floats  # excluding the log prior


def _combine_logits(weights: Doubles, logits: Sequence[Floats]) -> Floats:
    return np.tensordot(weights, logits, 1).astype(np.float32)


def fit_rsm_model(data: TrainingData, settings: GraphSettings, model_id: int) -> RsmModel:
    """Fit the default model on `data` with the similarity in `settings`, and give it the id `model_id`."""
    return prepare_rsm_fit(data)(settings, model_id)


def prepare_rsm_fit(data: TrainingData) -> Callable[[GraphSettings, int], RsmModel]:
    """Run the settings-independent part of a fit on `data`, which is most of it, and return a function for the rest."""
    if len(data.classes) < 2:
        return lambda _, model_id: RsmModel.create_empty(model_id)
    fitter = _Fitter(data, data.labels, None)

    def finish_fit(settings: GraphSettings, model_id: int) -> RsmModel:
        first = fitter.finish_fit(similarity := Similarity.from_settings(settings), model_id)
        if data.pseudo_negatives is None:
            return first.model

        def refit_model(labels: Ints, prior: Floats) -> FitResult:
            return _Fitter(data, labels, prior).finish_fit(similarity, model_id)

        return _refit_with_pseudo_negatives(first, refit_model, data.labels, data.pseudo_negatives)

    return finish_fit


class _Fitter:
    def __init__(self, data: TrainingData, labels: Ints, prior: Floats | None) -> None:
        """Fit the channels. `prior` overrides the class frequencies where `labels` are a biased sample."""
        self._data, self._given_labels, class_count = data, get_given_labels(data), len(data.classes)
        # Every choice of nodes follows the hashes of their ids, so the order of arrival does not matter.
        self._nodes = nodes = sort_nodes_by_hash(data.alive, data.id_hashes)
        self._labelled = nodes[labels[nodes] >= 0]
        self._folds = StratifiedFolds.from_labels(labels[self._labelled], class_count)
        if len(nodes) * class_count > _MAX_SIZE_FOR_ALL_FOLDS:
            self._folds = replace(self._folds, held_out=self._folds.held_out[:1])
        self._combiner = combiner = StackingCombiner(self._folds)
        self._held_out = self._labelled[self._folds.out_of_fold_indices]
        self._scaler = fit_feature_scaler(data.features, data.alive, nodes, class_count)
        self._prior = combiner.prior if prior is None else prior
        self._has_enough_labels = combiner.effective_sample_size >= _MIN_EDGE_MODEL_LABEL_COUNT
        self._edges_differ = self._has_enough_labels and not data.edges.is_homogeneous()

        features, probe = self._scaler.transform_all(data.features), nodes[data.edges.degrees[nodes] > 0]
        initial = edge_weights.init_edge_weight_transform(data.edges, probe[:_PROBE_NODE_COUNT])
        self._set_edge_transform(initial, features)
        if self._edges_differ:
            best = edge_weights.fit_edge_weight_transform(
                initial, data.edges, self._held_out, self._collective.node_logits, self._folds, combiner
            )
            if best is not initial:
                self._set_edge_transform(best, features)

        combiner.set_min_weight(self._collective.channel.out_of_fold_logits, _MIN_COLLECTIVE_FRACTION)
        ranked_column_count = self._scaler.ranked_column_count
        self._channels, prior_weights = fit_channels(self._fitter, self._collective, combiner, ranked_column_count)
        logits = [channel.out_of_fold_logits for channel in self._channels]
        weights = combiner.fit_weights(logits, prior_weights, penalty=2).weights
        self._linear_head = OutputHead(weights, None, 0.0, _combine_logits(weights, logits))

    def finish_fit(self, similarity: Similarity, model_id: int) -> FitResult:
        head = self._select_kernel_head(similarity) or self._linear_head
        logits = head.out_of_fold_logits + np.log(self._combiner.prior)
        relations, correction = self._fit_relations(logits) or (None, 0)
        return FitResult(self._build_model(model_id, head, relations), self._held_out, logits + correction)

    def _set_edge_transform(self, transform: edge_weights.EdgeWeightTransform, features: Matrix) -> None:
        self._transform, adjacency = transform, transform.build_adjacency(self._data.edges)
        self._fitter = ChannelFitter(adjacency, features, self._labelled, self._folds, self._nodes[:_PROBE_NODE_COUNT])
        self._collective = self._fitter.fit_collective_channel(self._prior, self._given_labels[self._labelled] >= 0)

    def _select_kernel_head(self, similarity: Similarity) -> OutputHead | None:
        """Return the kernel head if it improves enough on the linear head."""
        combiner, ranked_count = self._combiner, self._scaler.ranked_column_count
        attribute_count = ranked_count if ranked_count <= MAX_ALL_RANKED_COLUMN_COUNT else 0
        # No linear channel separates a class that lies between two others, so attributes get a lower minimum.
        min_label_count = _MIN_KERNEL_LABEL_COUNT if attribute_count else MIN_REFINEMENT_LABEL_COUNT
        if combiner.effective_sample_size < min_label_count:
            return None
        head, log_prior = self._fit_kernel_head(similarity, attribute_count), np.log(combiner.prior)
        linear_loss = combiner.compute_log_loss(self._linear_head.out_of_fold_logits + log_prior)
        improvement = linear_loss - combiner.compute_log_loss(head.out_of_fold_logits + log_prior)
        # A kernel head adds attributes to the messages, which triples the memory per node.
        cost = _LARGE_TABLE_COST_FACTOR if len(self._nodes) * attribute_count > _LARGE_ATTRIBUTE_TABLE_SIZE else 1
        return head if improvement >= cost * combiner.compute_min_improvement(linear_loss) else None

    def _fit_kernel_head(self, similarity: Similarity, attribute_count: int) -> OutputHead:
        """Fit the linear head plus a kernel expansion that corrects it."""
        channels, folds, weights, k = self._channels, self._folds, self._linear_head.weights, len(self._prior)
        context, probe_context = self._fitter.compute_context_features(attribute_count)
        logits, by_hash = [channel.out_of_fold_logits for channel in channels], np.argsort(folds.out_of_fold_indices)
        readout, one_hot = np.hstack([*logits, context])[by_hash], folds.one_hot[folds.out_of_fold_indices[by_hash]]
        probe = np.hstack([*(channel.probe_logits for channel in channels), probe_context])
        if probe_context.shape[1] > STRUCTURAL_FEATURE_COUNT:
            # Together with the attributes that produced it, an out-of-fold logit leaks the held-out label.
            readout[:, : 2 * k] = probe[:, : 2 * k] = 0
        offsets = (np.tensordot(weights, logits, 1)[by_hash] + np.log(self._combiner.prior)).astype(np.float32)
        labels = one_hot.argmax(1).astype(np.int32)
        fold_count = FOLD_COUNT if one_hot.size <= _MAX_SIZE_FOR_ALL_INNER_FOLDS else 2
        inner_folds, indices = StratifiedFolds.from_labels(labels, k, fold_count), select_landmarks(labels, k)
        coordinates, selection = [], (indices, self._data.id_hashes[self._held_out[by_hash[indices]]])
        # The metric is learned from labels too, so each split has its own. The last is the model's.
        for mask in inner_folds.build_training_mask()[:, :, 0].T > 0:
            landmarks = fit_landmarks(readout, one_hot * mask[:, None], probe, CHANNEL_COUNT * k, similarity, selection)
            coordinates.append(landmarks.compute_similarities(readout) @ (whitening := landmarks.compute_whitening()))
        correction = fit_logit_correction(np.array(coordinates), offsets, inner_folds)
        norm = max(compute_rms_norm(correction.out_of_fold_logits), 1e-6)
        logits.append(correction.out_of_fold_logits[np.argsort(by_hash[inner_folds.out_of_fold_indices])] / norm)

        weights = self._combiner.fit_weights(logits, [*weights, norm], penalty=2).weights
        # The scorer's readout is not centred, and its collective logits are not scaled.
        gains, shifts = np.ones(probe.shape[1], np.float32), np.zeros(probe.shape[1], np.float32)
        gains[2 * k : 3 * k] = self._collective.gain
        shifts[: CHANNEL_COUNT * k] = np.concatenate([channel.centre[-1] for channel in channels])
        landmarks, weight = landmarks.absorb_affine_transform(gains, shifts), float(weights[-1])
        kernel = KernelExpansion(landmarks, weight / norm * whitening @ correction.weights, weight)
        return OutputHead(weights[:-1], kernel, weight / norm * correction.intercept, _combine_logits(weights, logits))

    def _fit_relations(self, held_out_logits: Floats) -> tuple[RelationChannel, Floats] | None:
        data, prior, labels = self._data, self._prior, self._given_labels
        if not (self._edges_differ or (self._has_enough_labels and data.pseudo_negatives)):
            return None
        (own, neighbourhood, _), weights = self._channels, self._linear_head.weights.tolist()
        linear = own.scale_by(weights[0]).add_channel(neighbourhood.scale_by(weights[1]))
        logits = self._fitter.compute_node_logits(linear, self._collective.node_logits, weights[2], prior)
        inputs = RelationFitInput(data.edges, data.id_hashes, labels, self._held_out, held_out_logits, logits, prior)
        return fit_relation_channel(inputs, self._folds, self._combiner)

    def _build_model(self, model_id: int, head: OutputHead, relations: RelationChannel | None) -> RsmModel:
        data, label_prior, (own, neighbourhood, _) = self._data, self._combiner.prior, self._channels
        shared_weights = neighbourhood.sum_block_weights(model.SHARED_NEIGHBOUR_BLOCK, -1)
        shared_hashes, shared_table = build_id_table(shared_weights, data.id_hashes)
        logits = np.hstack([channel.out_of_fold_logits + channel.centre[-1] for channel in (own, neighbourhood)])
        held_out_hashes, held_out_logits = build_id_table(logits, data.id_hashes[self._held_out])
        centre = sum(weight * channel.centre[-1] for weight, channel in zip(head.weights, self._channels, strict=True))
        shrinkage = max(len(self._labelled) / (len(self._labelled) + _SHRINKAGE_LABEL_COUNT), 0.75)
        bias = shrinkage * (np.log(label_prior) - centre + head.intercept) + np.log(self._prior / label_prior)
        hop_weights = [neighbourhood.sum_block_weights(b, -1) for b in (model.ONE_HOP_BLOCK, model.TWO_HOP_BLOCK)]
        kernel, negatives = head.kernel_expansion, data.pseudo_negatives
        return RsmModel(
            id=model_id,
            classes=data.classes,
            prior=self._prior,
            edge_weight_transform=self._transform,
            scaler=self._scaler,
            projection=np.hstack([own.sum_block_weights(model.OWN_BLOCK, -1), *hop_weights]),
            shared_neighbour_hashes=shared_hashes,
            shared_neighbour_weights=shared_table,
            out_of_fold_hashes=held_out_hashes,
            out_of_fold_logits=held_out_logits,
            channel_weights=(shrinkage * head.weights * [1, 1, self._collective.gain]).astype(np.float32),
            bias=bias.astype(np.float32),
            kernel_expansion=kernel and replace(kernel, coefficients=shrinkage * kernel.coefficients),
            relation_channel=relations and relations.scale_by(shrinkage),
            background_label=data.classes[negatives.background_class] if negatives else None,
        )


def _refit_with_pseudo_negatives(
    first: FitResult, fit: Callable[[Ints, Floats], FitResult], labels: Ints, negatives: PseudoNegatives
) -> RsmModel:
    """Refit without the likely hidden positives, and return the recalibrated model.

    Args:
        first: The fit on `labels`.
        fit: Fits on given labels and a class prior.
        labels: Class per node, in which pseudo-negatives have the background class.
        negatives: The pseudo-negatives.
    """
    background = negatives.background_class
    ratios = _compute_likelihood_ratios(first, labels, background)
    is_positive = labels[first.out_of_fold_nodes] != background
    is_negative = np.isin(first.out_of_fold_nodes, negatives.nodes)
    median_ratio = float(np.median(ratios[is_positive])) if is_positive.any() else 1.0
    class_sizes = np.bincount(labels[(labels >= 0) & (labels != background)], minlength=len(first.model.classes))
    is_above_median = ratios[is_negative] >= median_ratio
    fraction = _estimate_hidden_fraction(is_above_median, int(class_sizes.sum()), negatives.population_size)
    prior = (fraction * class_sizes / class_sizes.sum()).astype(np.float32)
    prior[background] = 1 - fraction

    labels = labels.copy()
    labels[first.out_of_fold_nodes[is_negative & (ratios > _EXCLUSION_RATIO)]] = -1
    second = fit(labels, prior)
    # Excluding likely positives improves the ranking but is overconfident, so the first fit calibrates the median
    # positive.
    ratios = _compute_likelihood_ratios(second, labels, background)[labels[second.out_of_fold_nodes] != background]
    optimistic_logit = logit(fraction) + (np.median(np.log(ratios)) if len(ratios) else 0)
    bias = second.model.bias.copy()
    target_logit = logit(min(fraction * max(median_ratio, 1), _MAX_MEDIAN_PROBABILITY))
    bias[background] += max(optimistic_logit - target_logit, 0)
    return replace(second.model, bias=bias)


def _compute_likelihood_ratios(fit: FitResult, labels: Ints, background: int) -> Doubles:
    """Return each held-out node's likelihood ratio of the positive classes to the background."""
    logits = fit.out_of_fold_logits
    log_odds = logsumexp(np.delete(logits, background, axis=1), axis=1) - logits[:, background]
    background_count = np.count_nonzero(labels == background)
    prior_odds = (np.count_nonzero(labels >= 0) - background_count + 1) / (background_count + 1)
    return np.asarray(np.exp(np.clip(log_odds, -30, 30)) / prior_odds, np.float64)


def _estimate_hidden_fraction(is_above_median: Flags, positive_count: int, population: int) -> float:
    """Estimate the fraction of positives among the unlabelled nodes.

    Half of all positives score above the median known one, so there are at most twice as many as the nodes that do.
    Weak separation makes that bound loose, so it is discounted. The hidden count is at least `positive_count`.
    """
    bound = 2 * is_above_median.mean() if len(is_above_median) else 0.0
    separation = max(1 - bound * (1 + 2 / positive_count**0.5), 0)  # less two standard errors
    hidden_count = np.clip(bound * separation**2 * population, positive_count, _MAX_HIDDEN_RATIO * positive_count)
    return float(min(hidden_count / population, _MAX_HIDDEN_FRACTION))
