"""The kernels that propagate every event to the nodes that it affects.

Invariant: a node's aggregate is exactly the weighted sum of its neighbours' last pushed messages. Only the last pushed
message may lag behind the exact one, by a residual that is at most a tolerance. Residuals are measured in logits.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.queries import get_slot_range, get_slots, prefetch_neighbours
from rsm_stream.models.base import CONVERGENCE_TOLERANCE, UNBOUNDED, UNSCORED
from rsm_stream.models.common.label_propagation import BELIEF_MASS_SMOOTHING, DAMPING
from rsm_stream.models.common.node_queues import RingQueue, has_nodes, peek_node, pop_node, push_node
from rsm_stream.models.common.weighted_adjacency import EdgeScales, transform_weight
from rsm_stream.models.rsm.model import ONE_HOP_BLOCK, SHARED_NEIGHBOUR_BLOCK, TWO_HOP_BLOCK
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs, Records
from rsm_stream.numeric.jit import add_scaled, inline_kernel, kernel, prefetch, prefetch_slice, view_kernel

# A message is a row of segments, each pushed only when it has changed. The first three depend on the node alone, and
# the rest on its aggregate; FEATURE_FLAG_SEGMENT has one flag of each kind. The attribute and degree segments are empty
# without a kernel expansion.
SEGMENT_COUNT = 7
ATTRIBUTE_SEGMENT, FIRST_HOP_SEGMENT, FEATURE_FLAG_SEGMENT = range(3)
SECOND_HOP_SEGMENT, BELIEF_SEGMENT, DEGREE_SEGMENT, MEAN_ATTRIBUTE_SEGMENT = range(3, SEGMENT_COUNT)
# Indices into `PropagationWorkspace.counters`.
COUNTER_COUNT = 5
DIRTY_COUNT, SWEEP_CURSOR, CONVERGED_COUNT, VISIT_COUNT, BUDGET_DEFICIT = range(COUNTER_COUNT)
# A hub sums its neighbours' hop segments without averaging, which amplifies their residuals. Any change to them counts
# as at least this much, so they are exact at convergence. They travel only two hops, so the pushes terminate.
_MIN_HOP_RESIDUAL = 2 * CONVERGENCE_TOLERANCE
_CANCELLATION_RATIO = 1e-6  # a weighted degree below this fraction of `max_edge_weight` is mostly rounding error
_PREFETCH_DISTANCE = 4

NODE_STATE_DTYPE = np.dtype(
    [
        ("weighted_degree", "f8"),
        ("max_edge_weight", "f4"),  # since the aggregate was last recomputed
        ("message_residual", "f4"),  # upper bound on the distance from `last_message`, without the belief segment
        ("belief_residual", "f4"),  # separate, since beliefs keep changing after the other segments have converged
        ("logit_drift_bound", "f4"),  # upper bound on the change of the logits since the last scoring
        ("emit_threshold", "f4"),  # a smaller drift cannot change the emitted prediction
        ("belief_mass", "f4"),
        ("margin", "f4"),  # of `top_class` over the next class at the last scoring, from the channel logits alone
        ("top_class", "i4"),  # or UNSCORED
        ("label", "i2"),  # an index into the model's classes, or -1
        ("is_queued", "?"),
        ("is_dirty", "?"),
    ]
)


class MessageState(NamedTuple):
    node_states: Records  # (nodes,) NODE_STATE_DTYPE
    projected_features: Floats  # (nodes, ...) from `RsmModel.project_features`
    last_message: Floats  # (nodes, width)
    aggregate: Doubles  # (nodes, width) in float64, so that rounding errors do not accumulate


class MessageParameters(NamedTuple):
    """The model's parameters, in the form that kernels take."""

    segment_offsets: Longs  # (SEGMENT_COUNT + 1,)
    segment_gains: Floats  # (SEGMENT_COUNT,) logits per unit of message
    prior: Floats
    channel_weights: Floats
    bias: Floats
    scales: EdgeScales
    has_informative_edges: bool


class PropagationWorkspace(NamedTuple):
    queue: RingQueue  # of the nodes whose message may have changed
    dirty_nodes: Ints  # the nodes to rescore
    counters: Longs
    message: Floats  # (width,) scratch
    message_delta: Doubles  # (width,) scratch
    changed_segments: Longs  # (SEGMENT_COUNT,) scratch


@view_kernel
def get_segment(params: MessageParameters, row: Any, segment: int) -> Any:
    return row[params.segment_offsets[segment] : params.segment_offsets[segment + 1]]


@view_kernel
def get_class_block(params: MessageParameters, projected: Floats, block: int) -> Floats:
    return projected[block * len(params.prior) : (block + 1) * len(params.prior)]


@inline_kernel
def compute_normalisers(record: Any) -> tuple[float, float]:
    """Return the symmetric normaliser (weighted_degree + 1) ** -0.5, and 1 / weighted_degree for a mean."""
    degree = record.weighted_degree
    return 1 / math.sqrt(degree + 1), 1 / degree if degree > 1e-30 else 0.0


@inline_kernel
def compute_self_term(norm: float, first_hop_sum: Any, two_hop: Any, one_hop: Any) -> Any:
    """Return a node's self-loop term in the second hop of smoothing."""
    return norm * (norm * (first_hop_sum + norm * two_hop) + one_hop)


@inline_kernel
def _compute_belief_segment(state: MessageState, params: MessageParameters, node: Any, message: Floats) -> None:
    record, belief, mass = state.node_states[node], get_segment(params, message, BELIEF_SEGMENT), np.float32(0)
    incoming = get_segment(params, state.aggregate[node], BELIEF_SEGMENT)
    coefficient = DAMPING * compute_normalisers(record)[1] if record.label < 0 else 0.0
    for c in range(len(belief)):
        belief[c] = coefficient * incoming[c]
        mass += belief[c]
    record.belief_mass = mass
    if record.label >= 0:
        belief[record.label] = record.belief_mass = 1


@inline_kernel
def _compute_other_segments(state: MessageState, params: MessageParameters, node: Any, message: Floats) -> None:
    record, projected, aggregate = state.node_states[node], state.projected_features[node], state.aggregate[node]
    norm, inv_degree = compute_normalisers(record)
    one_hop = get_class_block(params, projected, ONE_HOP_BLOCK)
    two_hop = get_class_block(params, projected, TWO_HOP_BLOCK)
    shared = get_class_block(params, projected, SHARED_NEIGHBOUR_BLOCK)
    first_hop = get_segment(params, message, FIRST_HOP_SEGMENT)
    second_hop = get_segment(params, message, SECOND_HOP_SEGMENT)
    incoming = get_segment(params, aggregate, FIRST_HOP_SEGMENT)
    for c in range(len(first_hop)):
        first_hop[c] = norm * two_hop[c]
    for c in range(len(first_hop)):
        second_hop[c] = compute_self_term(norm, incoming[c], two_hop[c], one_hop[c]) + shared[c]

    flags = get_segment(params, message, FEATURE_FLAG_SEGMENT)
    flags[0] = projected[-1]
    flags[1] = inv_degree * get_segment(params, aggregate, FEATURE_FLAG_SEGMENT)[0] > _CANCELLATION_RATIO

    degree = get_segment(params, message, DEGREE_SEGMENT)
    if len(degree):
        degree[0], degree[1] = math.log1p(record.weighted_degree), 1 / max(record.weighted_degree, 1.0)
        attributes = get_segment(params, message, ATTRIBUTE_SEGMENT)
        mean_attributes = get_segment(params, message, MEAN_ATTRIBUTE_SEGMENT)
        own_attributes, incoming = projected[4 * len(first_hop) :], get_segment(params, aggregate, ATTRIBUTE_SEGMENT)
        for c in range(len(attributes)):
            attributes[c], mean_attributes[c] = own_attributes[c], inv_degree * incoming[c]


@inline_kernel
def _mark_dirty(work: PropagationWorkspace, record: Any, node: Any) -> None:
    if not record.is_dirty:
        record.is_dirty = True
        work.dirty_nodes[work.counters[DIRTY_COUNT]] = node
        work.counters[DIRTY_COUNT] += 1


@inline_kernel
def force_node_rescore(work: PropagationWorkspace, record: Any, node: Any) -> None:
    record.emit_threshold = 0
    _mark_dirty(work, record, node)


@inline_kernel
def _enqueue_node(work: PropagationWorkspace, record: Any, node: Any) -> None:
    if not record.is_queued:
        record.is_queued = True
        push_node(work.queue, node)


@inline_kernel
def _invalidate_node(work: PropagationWorkspace, record: Any, node: Any) -> None:
    record.message_residual = UNBOUNDED
    _enqueue_node(work, record, node)
    _mark_dirty(work, record, node)


@inline_kernel
def _compute_residual(params: MessageParameters, segment: int, message: Floats, last_message: Floats) -> float:
    new, old = get_segment(params, message, segment), get_segment(params, last_message, segment)
    squares, total = np.float32(0), np.float32(0)
    for c in range(len(new)):
        squares += (new[c] - old[c]) * (new[c] - old[c])
        total += new[c] - old[c]
    # The belief's mass also counts: it can change much while each class changes little.
    norm = math.sqrt(min(max(squares, total * total if segment == BELIEF_SEGMENT else 0), UNBOUNDED))
    return float(params.segment_gains[segment] * norm)


@inline_kernel
def _visit_node(
    graph: NeighbourLists,
    state: MessageState,
    params: MessageParameters,
    work: PropagationWorkspace,
    node: Any,
    tolerance: float,
    push_tolerance: float,
) -> None:
    """Push the segments whose residual exceeds `tolerance`, and enqueue the neighbours that pass `push_tolerance`."""
    record, last_message, message = state.node_states[node], state.last_message[node], work.message
    _compute_belief_segment(state, params, node, message)
    first_segment, end_segment = BELIEF_SEGMENT, BELIEF_SEGMENT + 1
    if record.message_residual > tolerance:
        _compute_other_segments(state, params, node, message)
        has_expansion = len(get_segment(params, last_message, DEGREE_SEGMENT)) > 0
        first_segment, end_segment = (0, SEGMENT_COUNT) if has_expansion else (FIRST_HOP_SEGMENT, DEGREE_SEGMENT)
        record.message_residual = 0
    changed_count = record.belief_residual = 0
    mean_change = belief_change = sum_change = forwarded_change = min_residual = 0.0
    for segment in range(first_segment, end_segment):
        relative = residual = _compute_residual(params, segment, message, last_message)
        if segment == BELIEF_SEGMENT:
            relative /= record.belief_mass + BELIEF_MASS_SMOOTHING
        elif segment in (FIRST_HOP_SEGMENT, SECOND_HOP_SEGMENT) and residual > 0:
            relative = min(max(residual * math.sqrt(max(record.max_edge_weight, 1)), _MIN_HOP_RESIDUAL), UNBOUNDED)
        if relative <= tolerance:
            if segment == BELIEF_SEGMENT:
                record.belief_residual = relative
            else:
                record.message_residual = max(record.message_residual, relative)
            continue
        work.changed_segments[changed_count] = segment
        changed_count += 1
        if segment == BELIEF_SEGMENT:
            belief_change = residual
        elif segment == SECOND_HOP_SEGMENT:
            sum_change = residual
        else:
            mean_change += residual
            forwarded_change += residual if segment <= FEATURE_FLAG_SEGMENT else 0.0
            min_residual = _MIN_HOP_RESIDUAL if segment == FIRST_HOP_SEGMENT else min_residual
    work.counters[VISIT_COUNT] += 1
    if not changed_count:
        return

    for segment in work.changed_segments[:changed_count]:
        new, old = get_segment(params, message, segment), get_segment(params, last_message, segment)
        delta = get_segment(params, work.message_delta, segment)
        for c in range(len(new)):
            delta[c], old[c] = np.float64(new[c]) - np.float64(old[c]), new[c]
    slots = get_slots(graph, node)
    work.counters[VISIT_COUNT] += len(slots)
    for index in range(-_PREFETCH_DISTANCE, len(slots)):
        if index + _PREFETCH_DISTANCE < len(slots):
            next_node = slots[index + _PREFETCH_DISTANCE].neighbour
            prefetch(state.node_states, next_node)
            for segment in work.changed_segments[:changed_count]:
                prefetch_slice(get_segment(params, state.aggregate[next_node], segment))
        if index < 0:
            continue
        neighbour = slots[index].neighbour
        weight = transform_weight(params.scales, slots[index].weight, slots[index].relation)
        for segment in work.changed_segments[:changed_count]:
            delta = get_segment(params, work.message_delta, segment)
            add_scaled(get_segment(params, state.aggregate[neighbour], segment), weight, delta)
        target = state.node_states[neighbour]
        norm, inv_degree = compute_normalisers(target)
        belief_shift = weight * inv_degree * belief_change / (target.belief_mass + BELIEF_MASS_SMOOTHING)
        target.belief_residual = min(target.belief_residual + belief_shift, UNBOUNDED)
        residual = target.message_residual + weight * inv_degree * forwarded_change
        target.message_residual = min(max(residual, min_residual), UNBOUNDED)
        drift = target.logit_drift_bound + belief_shift + weight * (inv_degree * mean_change + norm * sum_change)
        target.logit_drift_bound = min(drift, UNBOUNDED)
        if max(target.message_residual, target.belief_residual) > push_tolerance:
            _enqueue_node(work, target, neighbour)
        if target.logit_drift_bound > target.emit_threshold + push_tolerance:
            _mark_dirty(work, target, neighbour)


@inline_kernel
def _compute_aggregate(
    graph: NeighbourLists, state: MessageState, params: MessageParameters, node: Any, start: int, stop: int
) -> None:
    record, aggregate = state.node_states[node], state.aggregate[node][start:stop]
    record.weighted_degree = record.max_edge_weight = 0
    for c in range(len(aggregate)):
        aggregate[c] = 0
    first_slot, end_slot = get_slot_range(graph, node)
    for index in range(first_slot, end_slot):
        if start < stop:
            upcoming = graph.slots[min(index + 3 * _PREFETCH_DISTANCE, len(graph.slots) - 1)].neighbour
            # A slot in a gap between blocks may hold any value.
            prefetch_slice(state.last_message[min(max(upcoming, 0), len(state.last_message) - 1)][start:stop])
        slot = graph.slots[index]
        weight = transform_weight(params.scales, slot.weight, slot.relation)
        record.weighted_degree += weight
        add_scaled(aggregate, weight, state.last_message[slot.neighbour][start:stop])
        record.max_edge_weight = max(record.max_edge_weight, min(weight, UNBOUNDED))


@kernel
def compute_aggregates(
    graph: NeighbourLists, state: MessageState, params: MessageParameters, nodes: Ints, start: int, stop: int
) -> None:
    """Recompute the weighted degrees of `nodes`, and columns `start:stop` of their aggregates."""
    for node in nodes:
        _compute_aggregate(graph, state, params, node, start, stop)


@kernel
def compute_messages_without_push(state: MessageState, params: MessageParameters, nodes: Ints) -> None:
    """Overwrite `last_message` of `nodes`, except the belief segment, without updating any aggregate."""
    for node in nodes:
        # The cast matches the signature that `propagate_messages` uses, so the callee is compiled once.
        _compute_other_segments(state, params, np.int64(node), state.last_message[node])


@kernel
def invalidate_messages(state: MessageState, work: PropagationWorkspace, nodes: Ints) -> None:
    """Schedule the messages and scores of `nodes` for recomputation."""
    for node in nodes:
        _invalidate_node(work, state.node_states[node], node)


@kernel
def force_node_rescores(state: MessageState, work: PropagationWorkspace, nodes: Ints) -> None:
    """Schedule `nodes` for a full scoring, however small their drift."""
    for node in nodes:
        force_node_rescore(work, state.node_states[node], node)


@kernel
def apply_weight_changes(
    graph: NeighbourLists, state: MessageState, params: MessageParameters, work: PropagationWorkspace, changes: Records
) -> None:
    """Update the aggregates for the edge `changes`, which `graph` already includes, and invalidate the endpoints."""
    for index in range(len(changes)):
        upcoming = changes[min(index + 2, len(changes) - 1)]
        for node in (upcoming.src, upcoming.dst):
            prefetch(state.node_states, node)
            prefetch(state.aggregate, node)
            prefetch(state.last_message, node)
        change = changes[index]
        weight_delta = transform_weight(params.scales, change.after, 2 * change.type)
        weight_delta -= transform_weight(params.scales, change.before, 2 * change.type)
        if weight_delta == 0:
            continue
        for node, other in ((change.src, change.dst), (change.dst, change.src)):
            record = state.node_states[node]
            add_scaled(state.aggregate[node], weight_delta, state.last_message[other])
            record.weighted_degree += weight_delta
            record.max_edge_weight = max(record.max_edge_weight, min(weight_delta, UNBOUNDED))
            _invalidate_node(work, record, node)
    for change in changes:
        for node in (change.src, change.dst):
            record = state.node_states[node]
            min_accurate_degree = max(_CANCELLATION_RATIO * record.max_edge_weight, 1e-30)
            if change.after < change.before and record.weighted_degree < min_accurate_degree:
                _compute_aggregate(graph, state, params, node, 0, state.aggregate.shape[1])


@kernel
def propagate_messages(
    graph: NeighbourLists,
    state: MessageState,
    params: MessageParameters,
    work: PropagationWorkspace,
    node_count: int,
    push_tolerance: float,
    sweep_tolerance: float,
    visit_budget: int,
    max_visit_count: int,
) -> None:
    """Drain the queue at `push_tolerance`, then sweep all nodes for residuals above `sweep_tolerance`.

    The queue stops after `max_visit_count` edge visits, and the sweep after `visit_budget`. A sweep that pushes nothing
    is followed by a second that marks every drifted node dirty; then CONVERGED_COUNT stays at 2 * `node_count`.
    """
    counters, scanned_count = work.counters, 0
    repaid = min(counters[BUDGET_DEFICIT], max(visit_budget, 0))
    counters[BUDGET_DEFICIT], visit_budget = counters[BUDGET_DEFICIT] - repaid, visit_budget - repaid
    two_sweeps = 2 * node_count
    while max_visit_count > 0 if has_nodes(work.queue) else visit_budget > 0 and counters[CONVERGED_COUNT] < two_sweeps:
        if has_nodes(work.queue):
            node, tolerance = pop_node(work.queue), push_tolerance
            state.node_states[node].is_queued = False
            upcoming, later = peek_node(work.queue, 1), peek_node(work.queue, 5)
            prefetch(state.node_states, later)
            prefetch_neighbours(graph, upcoming, later)
            if state.node_states[upcoming].message_residual > push_tolerance:
                prefetch(state.projected_features, upcoming)
                prefetch(state.last_message, upcoming)
                prefetch(state.aggregate, upcoming)
            else:
                prefetch_slice(get_segment(params, state.last_message[upcoming], BELIEF_SEGMENT))
                prefetch_slice(get_segment(params, state.aggregate[upcoming], BELIEF_SEGMENT))
        else:
            node, tolerance = counters[SWEEP_CURSOR] if counters[SWEEP_CURSOR] < node_count else 0, sweep_tolerance
            counters[SWEEP_CURSOR] = node + 1
            counters[CONVERGED_COUNT] += 1
            scanned_count += 1
            visit_budget -= scanned_count % 16 == 0
            record = state.node_states[node]
            allowed_drift = 0 if counters[CONVERGED_COUNT] > node_count else record.emit_threshold + push_tolerance
            if record.top_class == UNSCORED or record.logit_drift_bound > sweep_tolerance + allowed_drift:
                force_node_rescore(work, record, node)
                visit_budget -= 8
            if max(record.message_residual, record.belief_residual) <= sweep_tolerance:
                continue
        previous_count = counters[VISIT_COUNT]
        _visit_node(graph, state, params, work, node, tolerance, push_tolerance)
        visit_count = counters[VISIT_COUNT] - previous_count
        visit_budget, max_visit_count = visit_budget - visit_count, max_visit_count - visit_count
        counters[CONVERGED_COUNT] = 0
        if tolerance < push_tolerance and visit_budget < 0:
            counters[BUDGET_DEFICIT] -= visit_budget  # a visit is atomic, so later calls repay the excess
