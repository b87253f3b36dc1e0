"""The relation channel: logits from the count, weights and neighbours' labels of each edge type and direction.

The other channels treat all edges alike and mostly assume homophily. This one can learn that a class has high in-degree
and low out-degree, or that an edge type joins different classes.
"""

import math
from collections.abc import Mapping
from copy import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct, field
from scipy.special import softmax

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.queries import gather_slots, get_slots
from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.id_tables import Float16Array, build_id_table, look_up_rows
from rsm_stream.models.rsm.edge_weights import MAX_RELATION_COUNT, compute_median_weight
from rsm_stream.models.rsm.stacking import StackingCombiner, fit_logit_correction
from rsm_stream.models.training_data import TypedEdges
from rsm_stream.numeric.arrays import Doubles, Floats, Hashes, Ints, Longs
from rsm_stream.numeric.jit import inline_kernel, kernel

# Columns of a node's aggregate for one relation. The sum of its neighbours' messages follows, a column per class.
EDGE_COUNT_COLUMN, LOG_WEIGHT_COLUMN, FIRST_MESSAGE_COLUMN = range(3)

_MAX_MODEL_RELATION_COUNT = 12
_MAX_AGGREGATE_SIZE = 64_000_000  # nodes x relations x columns, though two relations are always allowed
_MAX_ROUND_COUNT = 6
_MAX_TOTAL_COST = 2e9  # slots x splits x classes, over all rounds
_CHUNK_NODE_COUNT = 16_384
_MIN_STD = 0.05

EdgeDirection = Literal["out", "in", "both"]


class Relation(NamedTuple):
    type: str
    direction: EdgeDirection
    median_weight: float


class RelationIndex(NamedTuple):
    """Maps a graph's relation ids to rows of the aggregates."""

    indices: Ints  # (MAX_RELATION_COUNT,) index into the model's relations, or -1
    inverse_median_weights: Doubles  # (model's relations,)


def build_relation_index(relations: list[Relation], types: Mapping[str, tuple[int, bool]]) -> RelationIndex:
    indices = np.full(MAX_RELATION_COUNT, -1, np.int32)
    for index, (name, direction, _) in enumerate(relations):
        if name in types:
            indices[_get_relation_ids(types[name][0], direction)] = index
    return RelationIndex(indices, np.array([1 / relation.median_weight for relation in relations]))


def _get_relation_ids(edge_type: int, direction: EdgeDirection) -> list[int]:
    return [2 * edge_type + end for end in {"out": [0], "in": [1], "both": [0, 1]}[direction]]


class RelationChannel(Struct, frozen=True):
    relations: list[Relation] = field(name="relations")
    soft_label_hashes: Hashes = field(name="guess_ids")
    # (nodes, classes) an unlabelled node's probabilities when the model was fitted, less the prior
    soft_labels: Float16Array = field(name="guesses")
    coefficients: Floats = field(name="table")  # (relations, 3 + classes, classes)
    intercept: Floats = field(name="intercept")

    def scale_by(self, factor: float) -> RelationChannel:
        return replace(self, coefficients=factor * self.coefficients, intercept=factor * self.intercept)

    def compute_messages(self, id_hashes: Hashes, labels: Ints, prior: Floats) -> Floats:
        """Return the messages of the nodes with `id_hashes`. `labels` index the classes, or are -1."""
        soft_labels = look_up_rows(self.soft_label_hashes, self.soft_labels, id_hashes)
        return _overwrite_labelled(soft_labels.astype(np.float32), labels, prior)

    def compute_logits(self, aggregates: Doubles) -> Floats:
        return _compute_features(aggregates) @ self.coefficients.reshape(-1, len(self.intercept)) + self.intercept


def _overwrite_labelled(soft_labels: Floats, labels: Ints, prior: Floats) -> Floats:
    labelled = np.flatnonzero(labels >= 0)
    soft_labels[labelled] = -prior
    soft_labels[labelled, labels[labelled]] += 1
    return soft_labels


def _compute_features(aggregates: Doubles) -> Floats:
    """Return per relation: log edge count, fraction of the node's edges, mean log weight, and damped message sum."""
    values = aggregates.astype(np.float32)
    edge_counts = values[:, :, EDGE_COUNT_COLUMN:LOG_WEIGHT_COLUMN]
    counts = np.log1p(edge_counts), edge_counts / np.maximum(edge_counts.sum(1, keepdims=True), 1)
    log_weights = values[:, :, LOG_WEIGHT_COLUMN:FIRST_MESSAGE_COLUMN] / np.maximum(edge_counts, 1)
    messages = values[:, :, FIRST_MESSAGE_COLUMN:] / np.sqrt(edge_counts + 1)
    features = np.concatenate([*counts, log_weights, messages], axis=2)
    return features.reshape(len(aggregates), aggregates.shape[1] * (aggregates.shape[2] + 1))


class RelationFitInput(NamedTuple):
    """A graph, with the other channels' logits."""

    edges: TypedEdges
    id_hashes: Hashes
    labels: Ints  # (nodes,) given labels, or -1
    out_of_fold_nodes: Longs
    out_of_fold_logits: Floats
    logits: Floats  # (nodes, splits, classes)
    prior: Floats


def fit_relation_channel(
    inputs: RelationFitInput, folds: StratifiedFolds, combiner: StackingCombiner
) -> tuple[RelationChannel, Floats] | None:
    """Return the channel and its out-of-fold logits, or None if it does not reduce the log loss enough.

    Each round fits a correction from the neighbours' soft labels, and the next uses the corrected soft labels.
    """
    edges, (node_count, split_count, class_count) = inputs.edges, inputs.logits.shape
    max_count = int(np.clip(_MAX_AGGREGATE_SIZE / node_count / class_count, 2, _MAX_MODEL_RELATION_COUNT))
    if not (relations := _select_relations(edges, inputs.out_of_fold_nodes, max_count)):
        return None
    lookup, ends = build_relation_index(relations, edges.types), np.cumsum([0, *map(len, folds.held_out)])
    held_out = [*np.split(inputs.out_of_fold_nodes, ends[1:-1]), inputs.out_of_fold_nodes[:0]]
    held_out_labels = folds.one_hot[folds.out_of_fold_indices].argmax(1).astype(np.int32)
    inner_folds = StratifiedFolds.from_labels(held_out_labels, class_count, 3)

    def aggregate(nodes: Longs, messages: Floats) -> Doubles:
        aggregates = np.empty((len(nodes), len(relations), FIRST_MESSAGE_COLUMN + class_count))
        aggregate_relations(edges.graph, lookup, messages, nodes.astype(np.int32), aggregates)
        return aggregates

    def build_messages(split: int, logits: Floats) -> Floats:
        labels = inputs.labels.copy()
        labels[held_out[split]] = -1
        return _overwrite_labelled(softmax(logits, axis=1) - inputs.prior, labels, inputs.prior)

    messages = [build_messages(split, inputs.logits[:, split]) for split in range(split_count)]
    best, best_loss = None, combiner.compute_log_loss(base_logits := inputs.out_of_fold_logits)
    min_improvement = combiner.compute_min_improvement(best_loss)
    round_cost = len(edges.graph.slots) * split_count * class_count
    round_count = int(np.clip(_MAX_TOTAL_COST / round_cost, 1, _MAX_ROUND_COUNT))
    for rounds_left in reversed(range(round_count)):
        rows = _compute_features(np.concatenate(list(map(aggregate, held_out, messages, strict=False))))
        std = np.maximum(rows.std(0), _MIN_STD)
        correction = fit_logit_correction(np.array([rows / std] * inner_folds.split_count), base_logits, inner_folds)
        held_out_logits = correction.out_of_fold_logits[np.argsort(inner_folds.out_of_fold_indices)]
        if (loss := combiner.compute_log_loss(base_logits + held_out_logits)) > best_loss - min_improvement:
            break
        table = np.asarray(correction.weights / std[:, None], np.float32).reshape(len(relations), -1, class_count)
        soft_labels = build_id_table(messages[-1] * (inputs.labels < 0)[:, None], inputs.id_hashes)
        channel = RelationChannel(relations, *soft_labels, table, correction.intercept)
        best, best_loss = (channel, held_out_logits), loss
        for split in range(split_count if rounds_left else 0):
            chunks = np.split(np.arange(node_count), range(_CHUNK_NODE_COUNT, node_count, _CHUNK_NODE_COUNT))
            offsets = np.concatenate([channel.compute_logits(aggregate(chunk, messages[split])) for chunk in chunks])
            # Damping by a half stops two neighbours from oscillating.
            messages[split] = (messages[split] + build_messages(split, inputs.logits[:, split] + offsets)) / 2
    return best


def _select_relations(edges: TypedEdges, nodes: Longs, max_count: int) -> list[Relation]:
    _, slots = gather_slots(edges.graph, nodes)
    counts = np.bincount(slots["relation"], minlength=MAX_RELATION_COUNT)
    candidates = []
    for name, (type_id, directed) in edges.types.items():
        directions: tuple[EdgeDirection, ...] = ("out", "in") if directed else ("both",)
        for direction in directions:
            candidates.append((-counts[_get_relation_ids(type_id, direction)].sum(), name, direction))
    return [
        Relation(
            name, direction, compute_median_weight(slots["weight"][slots["relation"] >> 1 == edges.types[name][0]])
        )
        for negated_count, name, direction in sorted(candidates)[:max_count]
        if negated_count
    ]


@inline_kernel
def accumulate_edge(
    lookup: RelationIndex, aggregates: Doubles, relation: Any, weight: Any, messages: Floats, sign: float
) -> None:
    """Add one edge to a node's `aggregates`, or subtract it if `sign` is -1."""
    index = lookup.indices[relation]
    if index >= 0 and weight > 0:
        aggregates[index, EDGE_COUNT_COLUMN] += sign
        aggregates[index, LOG_WEIGHT_COLUMN] += sign * math.log(weight * lookup.inverse_median_weights[index])
        for c in range(len(messages)):
            aggregates[index, FIRST_MESSAGE_COLUMN + c] += sign * messages[c]


@kernel
def aggregate_relations(
    graph: NeighbourLists, lookup: RelationIndex, messages: Floats, nodes: Ints, aggregates: Doubles
) -> None:
    """Fill a row of `aggregates` for each of `nodes`."""
    for row_index, node in enumerate(nodes):
        row = aggregates[row_index]
        for index in range(len(row)):
            for column in range(row.shape[1]):
                row[index, column] = 0
        for slot in get_slots(graph, node):
            accumulate_edge(lookup, row, slot.relation, slot.weight, messages[slot.neighbour], 1.0)
