"""One update of some nodes' probabilities (lines 9 to 27 of Algorithm 1). Batch and stream both use it."""

from typing import NamedTuple

import numpy as np

from rsm_stream.models.common.similarities import SIMILARITY_FUNCTIONS, Similarity
from rsm_stream.models.plain import neighbourhoods
from rsm_stream.models.plain.features import IterationState
from rsm_stream.models.plain.neighbourhoods import CsrRows, NeighbourhoodView, get_entry_range, get_neighbour
from rsm_stream.models.plain.sampling import NodeSample, SampleVoteInput, accumulate_non_neighbour_votes, apply_rbf
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs
from rsm_stream.numeric.jit import add_scaled, kernel, prefetch
from rsm_stream.settings import GraphSettings


class Iteration(NamedTuple):
    """The inputs of one iteration. They are read-only, so updates can run in parallel."""

    graph: NeighbourhoodView
    state: IterationState
    features: Floats  # (nodes, features) normalised
    sample: NodeSample
    sample_indices: Ints  # (nodes,) indices into the sample, or -1
    settings: GraphSettings

    def update_probabilities(self, nodes: Longs, current: Floats) -> Floats:
        """Return the next probabilities of `nodes`, from their `current` ones."""
        alpha, beta = self.settings.alpha, self.settings.beta
        assert alpha is not None
        assert beta is not None
        weights = self.compute_weights(nodes, current, Similarity.from_settings(self.settings))
        return compute_updated_probabilities(weights, current, [(alpha, beta)])[:, 0]

    def compute_weights(self, nodes: Longs, current: Floats, similarity: Similarity) -> Floats:
        """Return (nodes, 4, classes) w^R, m^R, w^I and m^I, each summing to 1, or to 0 if no node contributed."""
        neighbours = self.graph.find_neighbours_within(nodes, self.settings.hops)
        if self.settings.model == "rsm-iid":
            neighbours = neighbours.drop_entries(np.ones(len(neighbours.nodes), np.bool_))
        vote_sums = np.zeros((len(nodes), 4, current.shape[1]))
        similarities = self._compute_neighbour_similarities(nodes, neighbours, similarity)
        accumulate_neighbour_votes(neighbours, similarities, self.state.hard_labels, self.state.beliefs, vote_sums)
        if not self.settings.semi_supervised:
            vote_sums[:, 1] = 0
        vote_input = SampleVoteInput.from_sample(nodes, neighbours, self.sample_indices, self.sample)
        flat = vote_sums.reshape(len(nodes), 4 * current.shape[1])
        accumulate_non_neighbour_votes(vote_input, self.features, self.sample.features, similarity, flat)
        normalise_votes(vote_sums, current, weights := np.empty(vote_sums.shape, np.float32))
        return weights

    def _compute_neighbour_similarities(self, nodes: Longs, neighbours: CsrRows, similarity: Similarity) -> Floats:
        function, measures = SIMILARITY_FUNCTIONS[similarity.name], np.empty(len(neighbours.nodes), np.float32)
        gain = function.gain / similarity.sigma**2
        compute_pair_measures(nodes, neighbours, self.features, function.is_distance_based, gain, measures)
        if similarity.name != "rbf":
            return function.curve(measures, similarity)
        apply_rbf(measures)
        return measures


def compute_updated_probabilities(
    weights: Floats, current: Floats, mixing_weights: list[tuple[float, float]]
) -> Floats:
    """Return (nodes, pairs, classes) next probabilities for each (alpha, beta) in `mixing_weights`."""
    updated = np.empty((len(current), len(mixing_weights), current.shape[1]), np.float32)
    combine_weights(weights, current, np.array(mixing_weights, np.float32), updated)
    return updated


@kernel
def compute_pair_measures(
    nodes: Longs, neighbours: CsrRows, features: Floats, by_distance: bool, gain: float, measures: Floats
) -> None:
    """For each node and neighbour, `gain` times their squared distance or their inner product."""
    for row, node in enumerate(nodes):
        source = features[node]
        for entry in get_entry_range(neighbours, row):
            prefetch(features, neighbourhoods.get_prefetch_neighbour(neighbours, entry))
            target, measure = features[get_neighbour(neighbours, entry)], np.float32(0)
            if by_distance:
                for column in range(len(source)):
                    measure += (source[column] - target[column]) * (source[column] - target[column])
            else:
                for column in range(len(source)):
                    measure += source[column] * target[column]
            measures[entry] = np.float32(gain) * measure


@kernel
def accumulate_neighbour_votes(
    neighbours: CsrRows, similarities: Floats, hard_labels: Ints, beliefs: Floats, vote_sums: Doubles
) -> None:
    """Lines 15 and 23: add labelled neighbours to `vote_sums[i, 0]`, and the others to `vote_sums[i, 1]`."""
    for row in range(len(vote_sums)):
        for entry in get_entry_range(neighbours, row):
            neighbour = get_neighbour(neighbours, entry)
            weight = max(similarities[entry], 0.0) * np.float64(neighbours.weights[entry])
            if hard_labels[neighbour] >= 0:
                vote_sums[row, 0, hard_labels[neighbour]] += weight
            else:
                add_scaled(vote_sums[row, 1], weight, beliefs[neighbour])


@kernel
def normalise_votes(vote_sums: Doubles, current: Floats, weights: Floats) -> None:
    """Write `vote_sums` times the `current` probabilities to `weights`, scaled to sum to 1. Zeros stay zeros."""
    for row in range(len(vote_sums)):
        for term in range(vote_sums.shape[1]):
            total = 0.0
            for c in range(current.shape[1]):
                total += vote_sums[row, term, c] * current[row, c]
            scale = 1 / total if total > 1e-300 else 0.0
            for c in range(current.shape[1]):
                weights[row, term, c] = vote_sums[row, term, c] * current[row, c] * scale


@kernel
def combine_weights(weights: Floats, current: Floats, mixing_weights: Floats, updated: Floats) -> None:
    """Equations 3, 7 and 8, renormalised, for each pair of alpha and beta in `mixing_weights`."""
    for row in range(len(weights)):
        terms = weights[row]
        for pair in range(len(mixing_weights)):
            alpha, beta, total = mixing_weights[pair, 0], mixing_weights[pair, 1], np.float32(0)
            alpha_complement, beta_complement = np.float32(1) - alpha, np.float32(1) - beta
            for c in range(current.shape[1]):
                labelled = alpha * terms[0, c] + alpha_complement * terms[2, c]
                unlabelled = beta * terms[1, c] + beta_complement * terms[3, c]
                updated[row, pair, c] = current[row, c] + labelled + unlabelled
                total += updated[row, pair, c]
            for c in range(current.shape[1]):
                updated[row, pair, c] /= max(total, np.float32(1e-30))
