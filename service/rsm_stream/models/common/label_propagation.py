"""Label propagation with the labelled nodes clamped, in bulk and incrementally. It gives the collective channel."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.queries import get_slot_range, get_slots
from rsm_stream.models.common.node_queues import RingQueue, has_nodes, pop_node, push_node
from rsm_stream.models.common.weighted_adjacency import (
    PREFETCH_DISTANCE,
    EdgeScales,
    WeightedAdjacency,
    transform_slot_weight,
)
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs, ensure_capacity
from rsm_stream.numeric.jit import add_scaled, inline_kernel, kernel, prefetch

DAMPING = 0.9
BELIEF_MASS_SMOOTHING = 0.02  # added to a belief's mass when normalising, which shrinks weak beliefs
_MAX_SWEEP_COUNT = 60
_RELAXATION_FACTOR = 1.25
# These are relative changes per class, since the plain model multiplies by the beliefs.
_PUSH_TOLERANCE, _RESCORE_TOLERANCE = 5e-5, 5e-4


def propagate_labels(
    adjacency: WeightedAdjacency | sp.csr_array, nodes: Longs, one_hot: Floats, tolerance: float
) -> Floats:
    """Return each node's belief: `one_hot` for `nodes`, and the damped mean of its neighbours' beliefs for the rest.

    Iteration stops when no belief changes by `tolerance`, relative to its mass.
    """
    weighted = adjacency if isinstance(adjacency, WeightedAdjacency) else WeightedAdjacency.from_matrix(adjacency)
    beliefs = np.zeros((len(weighted), one_hot.shape[1]), np.float32)
    beliefs[nodes] = one_hot
    degrees = weighted.weighted_degrees
    coefficients = np.divide(DAMPING, degrees, np.zeros(len(beliefs)), where=degrees > 1e-30)
    coefficients[nodes] = 0
    scratch = np.zeros(beliefs.shape[1], np.float32)
    for _ in range(_MAX_SWEEP_COUNT):
        if _run_sweep(weighted.graph, weighted.scales, coefficients, beliefs, scratch) < tolerance:
            break
    return beliefs


def compute_collective_logits(beliefs: Floats, prior: Floats) -> Floats:
    """Return each belief's deviation from `prior`, normalised by its mass."""
    mass = beliefs.sum(-1, keepdims=True)
    logits: Floats = np.subtract(beliefs, mass * prior, dtype=np.float32)
    logits /= mass + BELIEF_MASS_SMOOTHING
    return logits


@kernel
def _run_sweep(
    graph: NeighbourLists, scales: EdgeScales, coefficients: Doubles, beliefs: Floats, total: Floats
) -> float:
    """Run one pass of successive over-relaxation, and return the largest change relative to a belief's mass."""
    slots, max_change = graph.slots, 0.0
    for node in range(len(coefficients)):
        if not coefficients[node]:
            continue
        for c in range(len(total)):
            total[c] = 0
        start, stop = get_slot_range(graph, node)
        for index in range(start, stop):
            prefetch(beliefs, slots[min(index + PREFETCH_DISTANCE, len(slots) - 1)].neighbour)
            add_scaled(total, transform_slot_weight(scales, slots[index]), beliefs[slots[index].neighbour])
        belief, coefficient, mass, change = beliefs[node], np.float32(coefficients[node]), np.float32(0), np.float32(0)
        for c in range(len(total)):
            delta = coefficient * total[c] - belief[c]
            belief[c] = max(belief[c] + np.float32(_RELAXATION_FACTOR) * delta, np.float32(0))
            mass, change = mass + belief[c], change + abs(delta)
        max_change = max(max_change, float(change / (mass + BELIEF_MASS_SMOOTHING)))
    return max_change


class _PropagationState(NamedTuple):
    beliefs: Floats  # (nodes, classes)
    labels: Ints
    drift: Floats  # since the node was last reported as changed
    is_queued: Flags
    changed_nodes: Ints
    changed_count: Longs  # (1,)
    queue: RingQueue
    floor: Doubles  # (classes,) added to a belief in the denominator of its relative change
    total: Doubles  # (classes,) scratch


class IncrementalLabelPropagation:
    """Maintains the result of `propagate_labels` node by node while the graph changes."""

    def __init__(self, prior: Floats) -> None:
        arrays = [np.zeros(0, dtype) for dtype in (np.int32, np.float32, np.bool_, np.int32)]
        floor = BELIEF_MASS_SMOOTHING / 10 * prior.astype(np.float64)
        shared = np.zeros(1, np.int64), RingQueue.create_empty(), floor, np.zeros(len(prior))
        self._state = _PropagationState._make([np.zeros((0, len(prior)), np.float32), *arrays, *shared])

    def __len__(self) -> int:
        return self._state.queue.length

    @property
    def beliefs(self) -> Floats:
        return self._state.beliefs

    @property
    def labels(self) -> Ints:
        return self._state.labels

    def ensure_capacity(self, node_count: int) -> None:
        if node_count > len(self.labels):
            state = self._state._replace(queue=self._state.queue.ensure_capacity(node_count))
            self._state = _PropagationState._make(
                [*(ensure_capacity(array, node_count) for array in state[:5]), *state[5:]]
            )

    def enqueue_nodes(self, nodes: Longs) -> None:
        _enqueue_nodes(self._state, nodes)

    def propagate(self, graph: NeighbourLists, initial_nodes: Longs, visit_budget: int) -> tuple[Ints, int]:
        """Relax `initial_nodes`, then queued nodes within `visit_budget`. Return the changed nodes and visit count."""
        visit_count = _relax_nodes(graph, self._state, initial_nodes, visit_budget)
        changed = self._state.changed_nodes[: self._state.changed_count[0]].copy()
        self._state.drift[changed] = self._state.changed_count[0] = 0
        return changed, visit_count


@inline_kernel
def _enqueue_node(state: _PropagationState, node: Any) -> None:
    if not state.is_queued[node]:
        state.is_queued[node] = True
        push_node(state.queue, node)


@kernel
def _enqueue_nodes(state: _PropagationState, nodes: Longs) -> None:
    for node in nodes:
        _enqueue_node(state, node)


@inline_kernel
def _relax_node(graph: NeighbourLists, state: _PropagationState, node: Any) -> int:
    slots, total, belief = get_slots(graph, node), state.total, state.beliefs[node]
    for c in range(len(total)):
        total[c] = c == state.labels[node]
    visit_count, coefficient = 1, 1.0
    if state.labels[node] < 0:
        weighted_degree = 0.0
        for slot in slots:
            weighted_degree += slot.weight
            for c in range(len(total)):
                total[c] += np.float64(slot.weight) * state.beliefs[slot.neighbour, c]
        visit_count, coefficient = 1 + len(slots), DAMPING / weighted_degree if weighted_degree > 1e-30 else 0.0
    delta = 0.0
    for c in range(len(total)):
        delta = max(delta, abs(coefficient * total[c] - belief[c]) / (belief[c] + state.floor[c]))
    if delta > _PUSH_TOLERANCE:
        for c in range(len(total)):
            belief[c] = coefficient * total[c]
        for slot in slots:
            _enqueue_node(state, slot.neighbour)
        if state.drift[node] < 1 and state.drift[node] + delta > _RESCORE_TOLERANCE:
            state.changed_nodes[state.changed_count[0]], state.drift[node] = node, 1
            state.changed_count[0] += 1
        state.drift[node] += delta
    return visit_count


@kernel
def _relax_nodes(graph: NeighbourLists, state: _PropagationState, initial_nodes: Longs, visit_budget: int) -> int:
    visit_count = 0
    for node in initial_nodes:
        _relax_node(graph, state, node)
    while visit_count < visit_budget and has_nodes(state.queue):
        node = pop_node(state.queue)
        state.is_queued[node] = False
        visit_count += _relax_node(graph, state, node)
    return visit_count
