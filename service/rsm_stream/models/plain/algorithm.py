"""The outer iterations of Algorithm 1: priors, updates and pseudo-labelling."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rsm_stream.graph.structure import structural_features
from rsm_stream.models.common.folds import compute_smoothed_prior
from rsm_stream.models.common.id_tables import sort_nodes_by_hash
from rsm_stream.models.common.label_propagation import BELIEF_MASS_SMOOTHING, propagate_labels
from rsm_stream.models.common.similarities import SIMILARITY_FUNCTIONS
from rsm_stream.models.plain.attributes import AttributeEncoder
from rsm_stream.models.plain.features import FeatureNormaliser, IterationState, count_features, write_features
from rsm_stream.models.plain.iteration import Iteration
from rsm_stream.models.plain.neighbourhoods import CsrRows, NeighbourhoodView, write_neighbour_means
from rsm_stream.models.plain.sampling import NodeSample, SampleSelection, draw_node_sample
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.numeric.arrays import Flags, Floats, Ints, Longs
from rsm_stream.numeric.jit import kernel
from rsm_stream.numeric.parallel import MIN_PARALLEL_FEATURE_ROW_COUNT, run_in_chunks
from rsm_stream.settings import GraphSettings

PROBE_NODE_COUNT = 512
PROPAGATION_TOLERANCE = 1e-5
_INITIAL_TOLERANCE = 1e-3  # the iterations change beliefs by far more
MIN_EVIDENCE = 1e-5  # a node with less keeps its prior
_MIN_ROW_SUM = np.finfo(np.float32).tiny
_PROMOTED_RANK = np.iinfo(np.int64).max  # sorts after all other ranks
_INDEX_MASK = 0xFFFFFFFF


class PreparedGraph:
    """The parts of the training data that are independent of the visible labels and the hyperparameters."""

    def __init__(self, data: MatrixTrainingData, settings: GraphSettings) -> None:
        self.training_data, self.rows = data, CsrRows.from_matrix(data.adjacency)
        self.graph = NeighbourhoodView.from_rows(self.rows)
        self.nodes = sort_nodes_by_hash(data.alive, data.id_hashes)
        self.id_hashes = data.id_hashes[self.nodes]
        encoded = AttributeEncoder.fit_transform(data.features, self.nodes, settings.max_attributes)
        self.attributes, self.attribute_table, self.attribute_mask = encoded

    @cached_property
    def graphlet_counts(self) -> Floats:
        return structural_features(self.training_data.adjacency)[1].astype(np.float32)


@dataclass(frozen=True)
class InitialBeliefs:
    """Line 3: the class prior and propagated beliefs for one set of visible labels."""

    labels: Ints
    class_prior: Floats
    propagated_beliefs: Floats  # (nodes, classes)

    @classmethod
    def from_labels(cls, graph: PreparedGraph, labels: Ints, tolerance: float = _INITIAL_TOLERANCE) -> InitialBeliefs:
        (labelled,) = (labels >= 0).nonzero()
        one_hot = (labels[labelled, None] == np.arange(len(graph.training_data.classes))).astype(np.float32)
        beliefs = propagate_labels(graph.training_data.adjacency, labelled, one_hot, tolerance)
        return cls(labels, compute_smoothed_prior(one_hot), beliefs)

    def build_iteration_state(self, graph: PreparedGraph, settings: GraphSettings) -> IterationState:
        beliefs = compute_priors(self.propagated_beliefs, self.class_prior, settings)
        np.copyto(beliefs, self.propagated_beliefs, where=(self.labels >= 0)[:, None])
        structure = np.log1p(graph.graphlet_counts) if settings.graphlets else np.zeros((len(beliefs), 0), np.float32)
        return IterationState(graph.attribute_table, structure, beliefs, self.labels.astype(np.int32))


class InferenceResult(NamedTuple):
    probabilities: Floats  # (nodes, classes)
    has_evidence: Flags  # whether any label or attribute affects the node
    last_iteration: Iteration
    normalisation: FeatureNormaliser  # of the last round
    iteration_count: int


def run_iterations(graph: PreparedGraph, initial: InitialBeliefs, settings: GraphSettings) -> InferenceResult:
    """Run Algorithm 1 on `graph` from `initial`. Every searchable field of `settings` must have a value."""
    state = initial.build_iteration_state(graph, settings)
    mass = compute_evidence(slice(None), graph.rows, initial.propagated_beliefs, graph.attribute_mask, settings)
    has_evidence = mass > MIN_EVIDENCE
    is_updated = has_evidence & graph.training_data.alive & (initial.labels < 0)
    (unlabelled,), raw = is_updated.nonzero(), None
    labeller = PseudoLabeller(graph.nodes[is_updated[graph.nodes]])
    for iteration in range(1, settings.iterations + 1):
        raw = RawIteration.from_state(graph, state, settings, iteration, raw)
        step, normaliser = raw.normalise_features(graph, settings)
        state = state._replace(beliefs=update_beliefs(step, unlabelled), hard_labels=state.hard_labels.copy())
        if iteration == settings.iterations:
            break
        changed_count = labeller.update_pseudo_labels(state.beliefs, state.hard_labels)
        if iteration > 1 and changed_count < settings.stop_below * len(unlabelled):
            break
        labeller.promote_most_confident(state.hard_labels, settings.promoted_share)
    return InferenceResult(state.beliefs, has_evidence, step, normaliser, iteration)


class RawIteration(NamedTuple):
    """Lines 5 to 7, 10 and 18: an iteration's features and sample, before a normalisation is chosen."""

    state: IterationState
    raw_features: Floats  # (nodes, features)
    sample_selection: SampleSelection

    @classmethod
    def from_state(
        cls,
        graph: PreparedGraph,
        state: IterationState,
        settings: GraphSettings,
        iteration: int,
        previous: RawIteration | None = None,
    ) -> RawIteration:
        """Compute features and sample. The table of `previous` is overwritten, in the belief columns only."""
        shape = len(state.hard_labels), count_features(state, settings)
        raw = previous.raw_features if previous else np.empty(shape, np.float32)

        def write_chunk(rows: slice) -> None:
            write_features(rows, graph.rows.slice_rows(rows), state, settings, raw[rows], previous is not None)

        run_in_chunks(write_chunk, len(raw), settings.threads, MIN_PARALLEL_FEATURE_ROW_COUNT)
        return cls(state, raw, draw_node_sample(graph.nodes, graph.id_hashes, state, settings, iteration))

    def normalise_features(self, graph: PreparedGraph, settings: GraphSettings) -> tuple[Iteration, FeatureNormaliser]:
        assert settings.feature_norm is not None
        assert settings.node_norm is not None
        assert settings.sigma is not None
        (state, raw, selection), norms = self, (settings.feature_norm, settings.node_norm)
        # Distances do not depend on the origin, and float32 measures them best near it.
        is_distance_based = SIMILARITY_FUNCTIONS[settings.similarity].is_distance_based
        centring_nodes = graph.nodes[: PROBE_NODE_COUNT if is_distance_based else 0]
        normaliser = FeatureNormaliser.fit(raw, graph.training_data.alive, centring_nodes, norms, settings.sigma)
        features = np.empty_like(raw)

        def normalise_chunk(rows: slice) -> None:
            normaliser.transform(raw[rows], features[rows])

        run_in_chunks(normalise_chunk, len(raw), settings.threads, MIN_PARALLEL_FEATURE_ROW_COUNT)
        sample = NodeSample(features.take(selection.nodes, axis=0), selection.vote_weights)
        return Iteration(graph.graph, state, features, sample, selection.sample_indices, settings), normaliser


def prepare_iteration(
    graph: PreparedGraph, state: IterationState, settings: GraphSettings, iteration: int
) -> tuple[Iteration, FeatureNormaliser]:
    return RawIteration.from_state(graph, state, settings, iteration).normalise_features(graph, settings)


def update_beliefs(step: Iteration, nodes: Longs) -> Floats:
    """Return every node's probabilities after `step` has updated `nodes`."""
    beliefs = step.state.beliefs.copy()

    def update_chunk(rows: slice) -> None:
        chunk = nodes[rows]
        beliefs[chunk] = step.update_probabilities(chunk, beliefs.take(chunk, axis=0))

    run_in_chunks(update_chunk, len(nodes), step.settings.threads)
    return beliefs


def compute_priors(propagated: Floats, class_prior: Floats, settings: GraphSettings) -> Floats:
    """Return the initial probabilities (line 3), smoothed with `class_prior` since updates cannot leave 0."""
    if settings.prior == "classes":
        return np.tile(class_prior, (len(propagated), 1))
    return normalise_rows(propagated + np.float32(BELIEF_MASS_SMOOTHING) * class_prior)


def compute_evidence(
    nodes: Longs | slice, neighbours: CsrRows, propagated: Floats, attribute_mask: Floats, settings: GraphSettings
) -> Floats:
    """Return the label mass that reaches each node, plus 1 where its features include attributes.

    `attribute_mask` is a column that is 1 for each node with an attribute.
    """
    evidence = np.zeros((len(neighbours.starts) - 1, 1), np.float32)
    if settings.inference in ("ri", "rci"):
        write_neighbour_means(neighbours, attribute_mask, evidence, 0)
    evidence += attribute_mask[nodes]
    if settings.model != "rsm-iid" or settings.graphlets:
        evidence += sum_rows(propagated[nodes])
    return evidence[:, 0]


def normalise_rows(table: Floats) -> Floats:
    """Scale each row of `table` to sum to 1. Zero rows stay zero."""
    normalised: Floats = np.divide(table, np.maximum(sum_rows(table), _MIN_ROW_SUM))
    return normalised


def sum_rows(table: Floats) -> Floats:
    totals: Floats = table.dot(np.ones((table.shape[1], 1), np.float32))  # beats `sum` on a short axis several times
    return totals


class PseudoLabeller:
    """Lines 29 to 31: after an iteration, the most confident nodes are treated as labelled."""

    def __init__(self, nodes: Longs) -> None:
        """Ties in confidence are broken by the order of `nodes`."""
        self._nodes, self._remaining_count = nodes, len(nodes)
        self._classes, self._ranks = np.zeros(len(nodes), np.int32), np.empty(len(nodes), np.int64)

    def update_pseudo_labels(self, beliefs: Floats, hard_labels: Ints) -> int:
        """Update the promoted nodes' `hard_labels`, and return how many nodes changed class since the last call."""
        return _rank_by_entropy(self._nodes, beliefs, hard_labels, self._classes, self._ranks)

    def promote_most_confident(self, hard_labels: Ints, fraction: float) -> None:
        """Set `hard_labels` for the `fraction` (kappa) of remaining nodes with the lowest last computed entropy."""
        if count := math.ceil(fraction * self._remaining_count):
            self._ranks.partition(count - 1)
            indices = self._ranks[:count] & _INDEX_MASK
            hard_labels[self._nodes[indices]] = self._classes[indices]
            self._remaining_count -= count


@kernel
def _rank_by_entropy(nodes: Longs, beliefs: Floats, hard_labels: Ints, classes: Ints, ranks: Longs) -> int:
    """A rank packs the entropy's bits, which sort in the same order, above the node's index."""
    changed_count = 0
    for index, node in enumerate(nodes):
        row, top_class, entropy = beliefs[node], 0, np.float32(0)
        for c in range(len(row)):
            top_class = c if row[c] > row[top_class] else top_class
            entropy -= row[c] * np.log(max(row[c], np.float32(1e-30)))
        changed_count += classes[index] != top_class
        classes[index] = top_class
        if hard_labels[node] >= 0:
            hard_labels[node], ranks[index] = top_class, _PROMOTED_RANK
        else:
            ranks[index] = np.int64(np.float32(entropy).view(np.int32)) << 32 | index
    return changed_count
