"""Fits the edge weight transform. Input weights are kept unless they are heavy-tailed or labels favour a transform."""

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp
from msgspec import Struct, field

from rsm_stream import limits
from rsm_stream.graph.queries import gather_slots
from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.weighted_adjacency import EdgeScales, WeightedAdjacency
from rsm_stream.models.rsm.stacking import StackingCombiner
from rsm_stream.models.training_data import TypedEdges
from rsm_stream.numeric.arrays import Doubles, Floats, Longs, Records

MAX_RELATION_COUNT = 2 * (limits.MAX_EDGE_TYPE_COUNT + 1)

_EXPONENTS = (1.0, 0.5, 0.25, 0.0)
_MAX_TYPE_COUNT = 16  # that get a factor of their own
_MIN_FACTOR = 0.02  # relative to the largest, so that no type is dropped
_MIN_HEAVY_TAIL_EDGE_COUNT = 200
_HEAVY_TAIL_RATIO = 20  # 90th over 10th percentile
_COMPLEXITY_PENALTY_NATS = 3.0  # plus one per type factor


class EdgeWeightTransform(Struct, frozen=True):
    """Maps a weight to `weight ** exponent` times its type's factor, such that a typical edge gets 1."""

    exponent: float = field(name="exponent")
    type_factors: dict[str, float] = field(name="type_factors")
    default_factor: float = field(name="factor")  # for every other type

    def build_scales(self, types: Mapping[str, tuple[int, bool]]) -> EdgeScales:
        factors = np.full((MAX_RELATION_COUNT // 2, 2), self.default_factor)
        for name in self.type_factors.keys() & types.keys():
            factors[types[name][0]] = self.type_factors[name]
        return EdgeScales(factors.ravel(), self.exponent)

    def build_adjacency(self, edges: TypedEdges) -> WeightedAdjacency:
        return WeightedAdjacency(edges.graph, self.build_scales(edges.types))


def compute_median_weight(weights: Floats) -> float:
    return float(np.median(weights[weights > 0])) if weights.any() else 1.0


def init_edge_weight_transform(edges: TypedEdges, probe: Longs) -> EdgeWeightTransform:
    """Return a label-independent transform, estimated from the edges of the `probe` nodes.

    It makes the model invariant to the unit of weights, and damps outliers that would dominate a node's other edges.
    """
    summed = EdgeWeightTransform(1.0, {}, 1.0).build_adjacency(edges)[probe]
    summed.sum_duplicates()
    base = EdgeWeightTransform(1.0, {}, 1 / compute_median_weight(summed.data))
    _, slots = gather_slots(edges.graph, probe)
    if len(weights := slots["weight"][slots["weight"] > 0]) >= 2 * _MIN_HEAVY_TAIL_EDGE_COUNT:
        low, high = np.quantile(weights, [0.1, 0.9])
        if high > _HEAVY_TAIL_RATIO * low:
            return _normalise_types(base, 0.5, _compute_type_medians(edges, slots))
    return base


def _compute_type_medians(edges: TypedEdges, slots: Records) -> dict[str, float]:
    """Return the median weight of each of the most frequent edge types."""
    type_ids = slots["relation"] >> 1
    counts = np.bincount(type_ids, minlength=MAX_RELATION_COUNT // 2)
    by_frequency = sorted((-counts[i], name, i) for name, (i, _) in edges.types.items() if counts[i])
    del by_frequency[_MAX_TYPE_COUNT:]
    return {name: compute_median_weight(slots["weight"][type_ids == type_id]) for _, name, type_id in by_frequency}


def _normalise_types(base: EdgeWeightTransform, exponent: float, medians: Mapping[str, float]) -> EdgeWeightTransform:
    type_factors = {name: median**-exponent for name, median in medians.items()}
    return EdgeWeightTransform(exponent, type_factors, base.default_factor**exponent)


def fit_edge_weight_transform(
    initial: EdgeWeightTransform,
    edges: TypedEdges,
    nodes: Longs,
    logits: Floats,
    folds: StratifiedFolds,
    combiner: StackingCombiner,
) -> EdgeWeightTransform:
    """Select the transform under which the mean of their neighbours' logits best predicts the held-out labels.

    Args:
        initial: Returned unless another candidate wins by the complexity penalty.
        edges: The graph.
        nodes: The held-out labelled nodes.
        logits: (nodes, splits, classes) collective logits.
        folds: The splits of the labels.
        combiner: Scores each candidate.
    """
    node_indices, slots = gather_slots(edges.graph, nodes)
    neighbour_logits = logits[slots["neighbour"], folds.fold_indices[node_indices]]
    medians = _compute_type_medians(edges, slots)
    type_masks = {name: slots["relation"] >> 1 == edges.types[name][0] for name in medians}
    base = EdgeWeightTransform(1.0, {}, 1 / compute_median_weight(slots["weight"]))

    def normalise_weights(transform: EdgeWeightTransform) -> Doubles:
        weights = transform.build_scales(edges.types).transform_slots(slots)
        return weights / np.maximum(np.bincount(node_indices, weights)[node_indices], 1e-30)

    def average_logits(weights: Doubles) -> Floats:
        matrix = sp.csr_array((weights, (node_indices, np.arange(len(slots)))), shape=(len(nodes), len(slots)))
        return np.asarray(matrix @ neighbour_logits, np.float32)

    def compute_cost(transform: EdgeWeightTransform) -> float:
        complexity = 0 if transform is initial else _COMPLEXITY_PENALTY_NATS + len(transform.type_factors)
        loss = combiner.fit_weights([average_logits(normalise_weights(transform))], [1], penalty=0.1).loss
        return loss * combiner.informative_count + complexity

    candidates = [initial, base]
    for exponent in _EXPONENTS if len(slots) and np.ptp(slots["weight"]) else _EXPONENTS[:1]:
        candidates.append(candidate := _normalise_types(base, exponent, medians))
        if len(type_masks) > 1:
            normalised = normalise_weights(candidate)
            type_logits = [average_logits(normalised * mask) for mask in type_masks.values()]
            result = combiner.fit_weights(type_logits, [1] * len(type_masks), penalty=0.1)
            factors = np.maximum(result.weights / max(result.weights.max(), 1e-9), _MIN_FACTOR).tolist()
            by_type = {name: factors[index] * candidate.type_factors[name] for index, name in enumerate(type_masks)}
            default_factor = candidate.default_factor * float(np.mean(factors))
            candidates.append(EdgeWeightTransform(exponent, by_type, default_factor))
    return min(candidates, key=compute_cost)
