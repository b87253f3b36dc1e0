"""Incremental scoring under the default model: every node's message and aggregate, and the scores that follow."""

from collections.abc import Mapping

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.features import FeatureRows
from rsm_stream.graph.queries import get_slots
from rsm_stream.models.base import CONVERGENCE_TOLERANCE, UNBOUNDED, UNSCORED, build_class_indices, encode_labels
from rsm_stream.models.common.label_propagation import propagate_labels
from rsm_stream.models.common.node_queues import RingQueue
from rsm_stream.models.rsm import message_passing, relations
from rsm_stream.models.rsm.message_passing import BELIEF_SEGMENT, CONVERGED_COUNT, DIRTY_COUNT, PropagationWorkspace
from rsm_stream.models.rsm.model import CHANNEL_COUNT, STRUCTURAL_FEATURE_COUNT, RsmModel
from rsm_stream.models.rsm.readout import Readout, fill_readout
from rsm_stream.models.rsm.relations import RelationChannel, RelationIndex, accumulate_edge
from rsm_stream.models.training_data import TrainingData
from rsm_stream.numeric.arrays import Doubles, Floats, Hashes, Ints, Records, ensure_capacity
from rsm_stream.numeric.jit import kernel

_INITIAL_BELIEF_TOLERANCE = 1e-4

type _RelationArrays = tuple[Floats, Doubles, Records]  # messages, aggregates, node states


class MessagePassingScorer:
    """Implements `Scorer`, and gives the explainer read access to its state."""

    def __init__(self, model: RsmModel) -> None:
        self.model = model
        self._params = _build_parameters(model)
        self._class_indices = build_class_indices(model.classes)
        width = int(self._params.segment_offsets[-1])
        projected = np.zeros((0, 4 * len(model.classes) + model.kernel_attribute_count + 1), np.float32)
        records = np.zeros(0, message_passing.NODE_STATE_DTYPE)
        messages = np.zeros((0, width), np.float32), np.zeros((0, width))
        self._state = message_passing.MessageState(records, projected, *messages)
        counters = np.zeros(message_passing.COUNTER_COUNT, np.int64)
        scratch = np.zeros(width, np.float32), np.zeros(width), np.zeros(message_passing.SEGMENT_COUNT, np.int64)
        self._work = PropagationWorkspace(RingQueue.create_empty(), np.zeros(0, np.int32), counters, *scratch)
        self._relations: RelationAggregator | None = None
        self._node_count = 0
        self._sweep_tolerance = UNBOUNDED  # of the current sweep
        # Indices into `dirty_nodes`: the end of what the last pop left, and the end of the nodes that events named.
        self._backlog_end, self._event_nodes_end = 0, -1

    @property
    def message_state(self) -> message_passing.MessageState:
        """Callers must not modify it."""
        return self._state

    @property
    def node_states(self) -> Records:
        return self._state.node_states

    @property
    def dirty_count(self) -> int:
        return int(self._work.counters[DIRTY_COUNT])

    @property
    def has_pending_pushes(self) -> bool:
        return self._work.queue.length > 0

    def get_segment_slice(self, segment: int) -> slice:
        """Return the columns of `segment` in a message or an aggregate."""
        return slice(*self._params.segment_offsets[segment : segment + 2])

    def is_converged(self, tolerance: float) -> bool:
        counters = self._work.counters
        is_swept = self._sweep_tolerance <= tolerance and counters[CONVERGED_COUNT] >= 2 * self._node_count
        return bool(is_swept and not self.has_pending_pushes and not counters[DIRTY_COUNT])

    def ensure_capacity(self, node_count: int) -> None:
        self._node_count = node_count
        if self._relations:
            self._relations.ensure_capacity(node_count)
        if node_count > len(self.node_states):
            self._state = message_passing.MessageState._make(ensure_capacity(a, node_count) for a in self._state)
            queue, dirty = self._work.queue.ensure_capacity(node_count), self._work.dirty_nodes
            self._work = self._work._replace(queue=queue, dirty_nodes=ensure_capacity(dirty, node_count))

    def set_node_features(
        self, nodes: Ints, features: FeatureRows, id_hashes: Hashes, labels: Mapping[int, str]
    ) -> None:
        self._state.projected_features[nodes] = self.model.project_features(features, id_hashes)
        self.node_states["label"][nodes] = classes = encode_labels(nodes, labels, self._class_indices)
        if self._relations and (channel := self.model.relation_channel):
            self._relations.set_messages(nodes, channel.compute_messages(id_hashes, classes, self.model.prior))

    def initialise_state(self, training_data: TrainingData) -> None:
        model, (graph, types), records = self.model, training_data.edges, self.node_states[: self._node_count]
        adjacency = model.edge_weight_transform.build_adjacency(training_data.edges)
        self._params = params = self._params._replace(scales=adjacency.scales)
        if channel := model.relation_channel:
            messages = channel.compute_messages(training_data.id_hashes, records["label"], model.prior)
            relation_index = relations.build_relation_index(channel.relations, types)
            self._relations = RelationAggregator(channel, relation_index, graph, messages)
        state, nodes, offsets = self._state, np.arange(self._node_count, dtype=np.int32), params.segment_offsets
        # Each pass makes one more hop exact: weighted degrees, then the first hop, then the second.
        for width in (0, offsets[message_passing.SECOND_HOP_SEGMENT]):
            message_passing.compute_aggregates(graph, state, params, nodes, 0, width)
            message_passing.compute_messages_without_push(state, params, nodes)
        labelled = np.flatnonzero(records["label"] >= 0)
        one_hot = np.eye(len(params.prior), dtype=np.float32)[records["label"][labelled]]
        tolerance = _INITIAL_BELIEF_TOLERANCE / params.segment_gains[BELIEF_SEGMENT]
        beliefs = propagate_labels(adjacency, labelled, one_hot, tolerance)
        state.last_message[: self._node_count, self.get_segment_slice(BELIEF_SEGMENT)] = beliefs
        start = offsets[message_passing.FEATURE_FLAG_SEGMENT]
        message_passing.compute_aggregates(graph, state, params, nodes, start, offsets[-1])
        records["belief_mass"] = beliefs.sum(1)
        # Left to the sweeps. With an infinite bound, the first event's pushes would traverse the whole graph.
        records["message_residual"] = records["belief_residual"] = 2 * CONVERGENCE_TOLERANCE
        records["top_class"] = UNSCORED

    def recompute_aggregates(self, graph: NeighbourLists, nodes: Ints) -> None:
        message_passing.compute_aggregates(graph, self._state, self._params, nodes, 0, self._params.segment_offsets[-1])
        if self._relations:
            self._relations.recompute_aggregates(graph, nodes)

    def apply_edge_changes(self, graph: NeighbourLists, changes: Records) -> None:
        message_passing.apply_weight_changes(graph, self._state, self._params, self._work, changes)
        if self._relations:
            self._relations.apply_edge_changes(self.node_states, self._work, changes)

    def invalidate_nodes(self, nodes: Ints) -> None:
        message_passing.invalidate_messages(self._state, self._work, nodes)

    def force_rescore(self, nodes: Ints) -> None:
        message_passing.force_node_rescores(self._state, self._work, nodes)

    def propagate(
        self,
        graph: NeighbourLists,
        push_tolerance: float,
        sweep_tolerance: float,
        visit_budget: int,
        max_visit_count: int,
    ) -> None:
        if self._event_nodes_end < 0:
            self._event_nodes_end = self.dirty_count
        if self._relations:
            self._relations.propagate(graph, self.node_states, self._work)
        # A call with no `visit_budget` must not restart the sweep, or one that spans many calls would never end.
        if visit_budget > 0 and sweep_tolerance != self._sweep_tolerance and not self.is_converged(sweep_tolerance):
            self._work.counters[CONVERGED_COUNT], self._sweep_tolerance = 0, sweep_tolerance
        limits = push_tolerance, sweep_tolerance, visit_budget, max_visit_count
        message_passing.propagate_messages(graph, self._state, self._params, self._work, self._node_count, *limits)

    def pop_dirty_nodes(self, max_node_count: int) -> Ints:
        """Pop the nodes that events named, then the most recently marked, so that live events overtake a backlog."""
        dirty, count = self._work.dirty_nodes, self.dirty_count
        if count > max_node_count and self._event_nodes_end > self._backlog_end:
            recent = dirty[self._backlog_end : count]
            recent[:] = np.roll(recent, self._backlog_end - self._event_nodes_end)
        self._work.counters[DIRTY_COUNT] = self._backlog_end = max(count - max_node_count, 0)
        self._event_nodes_end = -1
        return dirty[self._backlog_end : count].copy()

    def score_nodes(self, nodes: Ints) -> tuple[Ints, Floats, Floats]:
        out = self._allocate_readout(nodes)
        count = fill_readout(self._state, self._params, out, True)
        if count < len(nodes):
            self._work.counters[CONVERGED_COUNT] = 0  # the next sweeps score the skipped nodes
        nodes, logits = out.nodes[:count], out.logits[:count]
        for correction in self._compute_corrections(nodes, out.features[:count]).values():
            logits += correction
        return nodes, logits, out.evidence[:count]

    def set_emit_thresholds(self, nodes: Ints, thresholds: Floats) -> None:
        self._state.node_states["emit_threshold"][nodes] = thresholds

    def get_emit_thresholds(self, nodes: slice) -> Floats:
        records = self.node_states[nodes]
        return np.where(records["top_class"] == UNSCORED, np.float32(UNSCORED), records["emit_threshold"])

    def compute_readout(self, nodes: Ints) -> Readout:
        """Return the readout of `nodes` without changing any state."""
        out = self._allocate_readout(nodes)
        fill_readout(self._state, self._params, out, False)
        return out

    def compute_channel_logits(self, nodes: Ints) -> dict[str, Floats]:
        """Return the logits of `nodes` by channel. Their sum is what `score_nodes` returns."""
        model, k, features = self.model, len(self.model.classes), self.compute_readout(nodes).features
        logits = {"bias": np.tile(model.bias, (len(nodes), 1))}
        for channel, name in enumerate(("own", "neighbourhood", "collective")):
            logits[name] = model.channel_weights[channel] * features[:, channel * k : (channel + 1) * k]
        return logits | self._compute_corrections(nodes, features)

    def _allocate_readout(self, nodes: Ints) -> Readout:
        model, k, count = self.model, len(self.model.classes), len(nodes)
        context_width = STRUCTURAL_FEATURE_COUNT + 3 * model.kernel_attribute_count if model.kernel_expansion else 0
        width = CHANNEL_COUNT * k + context_width
        return Readout(nodes.copy(), *(np.empty(shape, np.float32) for shape in ((count, width), (count, k), count)))

    def _compute_corrections(self, nodes: Ints, features: Floats) -> dict[str, Floats]:
        corrections = {}
        if self.model.kernel_expansion and len(nodes):
            corrections["similarity"] = self.model.kernel_expansion.compute_logits(features)
        if self._relations:
            corrections["relations"] = self._relations.compute_logits(nodes)
        return corrections


def _build_parameters(model: RsmModel) -> message_passing.MessageParameters:
    k, attribute_count = len(model.classes), model.kernel_attribute_count
    _, neighbourhood, belief = model.channel_weights.tolist()
    structure = attributes = 0.0
    if model.kernel_expansion is not None:
        # An RBF changes by less than 1 over its width, which is the unit of `scale`.
        slopes = model.kernel_expansion.logit_scale * model.kernel_expansion.landmarks.scale
        neighbourhood += float(slopes[k])
        belief += float(slopes[2 * k])
        structure = float(slopes[CHANNEL_COUNT * k :][:STRUCTURAL_FEATURE_COUNT].max())
        attributes = float(slopes[CHANNEL_COUNT * k + STRUCTURAL_FEATURE_COUNT :].max(initial=0))
    segments = {
        message_passing.FIRST_HOP_SEGMENT: (k, 0.35 * neighbourhood),  # normalised three more times before it is scored
        message_passing.SECOND_HOP_SEGMENT: (k, 0.7 * neighbourhood),
        BELIEF_SEGMENT: (k, max(belief, 1.0)),  # its mass decides the basis, even if the channel has weight 0
        message_passing.FEATURE_FLAG_SEGMENT: (2, 1e9),  # any change of a flag is pushed at once
        message_passing.DEGREE_SEGMENT: (2 if model.kernel_expansion else 0, structure),
        message_passing.ATTRIBUTE_SEGMENT: (attribute_count, attributes),
        message_passing.MEAN_ATTRIBUTE_SEGMENT: (attribute_count, attributes),
    }
    widths, gain_values = zip(*(segments[segment] for segment in range(message_passing.SEGMENT_COUNT)), strict=True)
    offsets, gains = np.cumsum([0, *widths]), np.array(gain_values, np.float32)
    scales = model.edge_weight_transform.build_scales({})
    return message_passing.MessageParameters(
        offsets, gains, model.prior, model.channel_weights, model.bias, scales, model.has_informative_edges
    )


class RelationAggregator:
    """Keeps each node's per-relation aggregates exact. They span one hop, and change only with a label or an edge."""

    def __init__(
        self, channel: RelationChannel, relation_index: RelationIndex, graph: NeighbourLists, messages: Floats
    ) -> None:
        self._channel, self._relation_index, self._messages = channel, relation_index, messages
        width = relations.FIRST_MESSAGE_COLUMN + messages.shape[1]
        self._aggregates = np.empty((len(messages), len(channel.relations), width))
        self._pending_updates: list[tuple[Ints, Floats]] = []
        nodes = np.arange(len(messages), dtype=np.int32)
        relations.aggregate_relations(graph, relation_index, messages, nodes, self._aggregates)

    def ensure_capacity(self, node_count: int) -> None:
        self._messages = ensure_capacity(self._messages, node_count)
        self._aggregates = ensure_capacity(self._aggregates, node_count)

    def set_messages(self, nodes: Ints, messages: Floats) -> None:
        self._pending_updates.append((nodes, messages))

    def recompute_aggregates(self, graph: NeighbourLists, nodes: Ints) -> None:
        aggregates = np.empty((len(nodes), *self._aggregates.shape[1:]))
        relations.aggregate_relations(graph, self._relation_index, self._messages, nodes, aggregates)
        self._aggregates[nodes] = aggregates

    def apply_edge_changes(self, records: Records, work: PropagationWorkspace, changes: Records) -> None:
        _apply_relation_changes(self._relation_index, (self._messages, self._aggregates, records), work, changes)

    def propagate(self, graph: NeighbourLists, records: Records, work: PropagationWorkspace) -> None:
        for update in self._pending_updates:
            arrays = self._messages, self._aggregates, records
            _push_relation_messages(graph, self._relation_index, arrays, work, update)
        self._pending_updates.clear()

    def compute_logits(self, nodes: Ints) -> Floats:
        return self._channel.compute_logits(self._aggregates[nodes])


@kernel
def _apply_relation_changes(
    relation_index: RelationIndex, arrays: _RelationArrays, work: PropagationWorkspace, changes: Records
) -> None:
    messages, aggregates, records = arrays
    for change in changes:
        for node, other, end in ((change.src, change.dst, 0), (change.dst, change.src, 1)):
            if change.before != change.after:
                relation = 2 * change.type + end
                accumulate_edge(relation_index, aggregates[node], relation, change.before, messages[other], -1.0)
                accumulate_edge(relation_index, aggregates[node], relation, change.after, messages[other], 1.0)
                message_passing.force_node_rescore(work, records[node], node)


@kernel
def _push_relation_messages(
    graph: NeighbourLists,
    relation_index: RelationIndex,
    arrays: _RelationArrays,
    work: PropagationWorkspace,
    update: tuple[Ints, Floats],
) -> None:
    messages, aggregates, records = arrays
    nodes, new_messages = update
    for index, node in enumerate(nodes):
        old, new, has_changed = messages[node], new_messages[index], False
        for c in range(len(new)):
            has_changed |= new[c] != old[c]
        if not has_changed:
            continue
        for slot in get_slots(graph, node):
            accumulate_edge(relation_index, aggregates[slot.neighbour], slot.relation ^ 1, slot.weight, old, -1.0)
            accumulate_edge(relation_index, aggregates[slot.neighbour], slot.relation ^ 1, slot.weight, new, 1.0)
            message_passing.force_node_rescore(work, records[slot.neighbour], slot.neighbour)
        for c in range(len(new)):
            old[c] = new[c]
