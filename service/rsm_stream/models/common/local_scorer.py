"""The base class of scorers that recompute a node's score from its edges, without passing messages."""

from abc import ABC, abstractmethod

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.models.base import Model, build_class_indices
from rsm_stream.models.common.node_queues import NodeWorklist
from rsm_stream.numeric.arrays import Floats, Ints, Longs, Records, ensure_capacity

MAX_VISITS_PER_STEP = 100_000  # spent on one worklist before the next is served


class LocalScorer[ModelType: Model](ABC):
    """The part of `Scorer` that tracks changed and dirty nodes."""

    has_pending_pushes = False  # `propagate` always handles all changed nodes, and ignores `max_visit_count`

    def __init__(self, model: ModelType, graph: NeighbourLists) -> None:
        self.model, self._class_indices = model, build_class_indices(model.classes)
        self._emit_thresholds = np.zeros(0, np.float32)
        self._adjacency, self._changed_nodes, self._dirty_nodes = graph, NodeWorklist(), NodeWorklist()
        self._remaining_visit_budget = 0  # a hub can make it negative

    @property
    def dirty_count(self) -> int:
        return len(self._dirty_nodes)

    def ensure_capacity(self, node_count: int) -> None:
        self._adjacency = self._adjacency.ensure_capacity(node_count)
        if node_count > len(self._emit_thresholds):
            self._emit_thresholds = ensure_capacity(self._emit_thresholds, node_count)
            self._changed_nodes.ensure_capacity(node_count)
            self._dirty_nodes.ensure_capacity(node_count)
            self._grow_arrays(node_count)

    def apply_edge_changes(self, graph: NeighbourLists, changes: Records) -> None:
        self.recompute_aggregates(graph, np.concatenate((changes["src"], changes["dst"])))

    def recompute_aggregates(self, graph: NeighbourLists, nodes: Ints) -> None:
        self._adjacency = graph
        self._changed_nodes.add(nodes)

    def invalidate_nodes(self, nodes: Ints) -> None:
        self._changed_nodes.add(nodes)

    def force_rescore(self, nodes: Ints) -> None:
        self._dirty_nodes.add(nodes)

    def pop_dirty_nodes(self, max_node_count: int) -> Ints:
        return self._dirty_nodes.pop_nodes(max_node_count).astype(np.int32)

    def set_emit_thresholds(self, nodes: Ints, thresholds: Floats) -> None:
        self._emit_thresholds[nodes] = thresholds

    def get_emit_thresholds(self, nodes: slice) -> Floats:
        return self._emit_thresholds[nodes]

    def _count_visits(self, nodes: Longs) -> int:
        return len(nodes) + int(self._adjacency.degrees[nodes].sum())

    @abstractmethod
    def _grow_arrays(self, node_count: int) -> None:
        """Grow the subclass's per-node arrays to at least `node_count` rows."""
