"""Incremental scoring under the plain model: its last iteration is repeated for the nodes that an event affects.

A change propagates in stages: a node's edges, the graphlet counts around it, the features that depend on those, and the
scores that depend on the features. The nodes that an event names pass through all four at once, unless they are hubs.
The rest wait in worklists, which are processed within a budget of edge visits.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.features import FeatureRows
from rsm_stream.graph.structure import DEGREE_COLUMN, TRIANGLES_COLUMN
from rsm_stream.models.base import encode_labels
from rsm_stream.models.common.id_tables import find_hash_indices
from rsm_stream.models.common.label_propagation import IncrementalLabelPropagation, propagate_labels
from rsm_stream.models.common.local_scorer import MAX_VISITS_PER_STEP, LocalScorer
from rsm_stream.models.common.node_queues import NodeWorklist
from rsm_stream.models.plain.algorithm import PROPAGATION_TOLERANCE, compute_evidence, compute_priors, normalise_rows
from rsm_stream.models.plain.features import IterationState, write_features
from rsm_stream.models.plain.iteration import Iteration
from rsm_stream.models.plain.model import PlainModel
from rsm_stream.models.plain.neighbourhoods import HUB_DEGREE, NeighbourhoodView, gather_adjacency_rows
from rsm_stream.models.training_data import TrainingData
from rsm_stream.numeric.arrays import Floats, Hashes, Ints, Longs, ensure_capacity
from rsm_stream.numeric.parallel import fill_in_chunks, run_in_chunks

_MIN_VISITS_PER_STEP = 256
_NO_NODES = np.zeros(0, np.int64)
# The structural features that are recounted as edges change, and those that keep their values from the fit.
_LOCAL_COLUMNS, _FROZEN_COLUMNS = slice(TRIANGLES_COLUMN + 1), slice(TRIANGLES_COLUMN + 1, None)


class PlainScorer(LocalScorer[PlainModel]):
    def __init__(self, model: PlainModel, graph: NeighbourLists) -> None:
        super().__init__(model, graph)
        self._settings = model.settings
        widths = (model.attribute_encoder.width, model.last_iteration.graphlet_counts.shape[1], len(model.classes))
        matrices = (np.zeros((0, width), np.float32) for width in widths)
        self._state = IterationState._make([*matrices, np.zeros(0, np.int32)])
        self._features = np.zeros((0, model.sample.features.shape[1]), np.float32)
        self._degrees, self._sample_indices, self._snapshot_rows = np.zeros((3, 0), np.int32)
        self._has_attributes = np.zeros((0, 1), np.float32)
        self._propagation = IncrementalLabelPropagation(model.prior)
        self._changed_hubs, self._stale_counts = NodeWorklist(), NodeWorklist()
        self._changed_states, self._stale_features = NodeWorklist(), NodeWorklist()
        self._stages: dict[NodeWorklist, Callable[[Longs], None]] = {
            self._changed_hubs: self._process_edge_changes,
            self._stale_counts: self._update_graphlet_counts,
            self._changed_states: self._process_state_changes,
            self._stale_features: self._process_stale_features,
        }

    def is_converged(self, tolerance: float) -> bool:
        return not (self._changed_nodes or self._dirty_nodes or self._has_backlog())

    def set_node_features(
        self, nodes: Ints, features: FeatureRows, id_hashes: Hashes, labels: Mapping[int, str]
    ) -> None:
        state, snapshot, class_indices = self._state, self.model.last_iteration, self._class_indices
        given_classes = encode_labels(nodes, labels, class_indices)
        self._snapshot_rows[nodes] = rows = find_hash_indices(snapshot.id_hashes, id_hashes)
        self._propagation.labels[nodes], self._sample_indices[nodes] = given_classes, snapshot.sample_indices[rows]
        state.attributes[nodes], self._has_attributes[nodes] = self.model.attribute_encoder.transform(features)
        state.structural_features[nodes, _FROZEN_COLUMNS] = np.log1p(snapshot.graphlet_counts[rows, _FROZEN_COLUMNS])
        one_hot = given_classes[:, None] == np.arange(len(class_indices))
        state.beliefs[nodes] = np.where(given_classes[:, None] >= 0, one_hot, snapshot.beliefs[rows])
        state.hard_labels[nodes] = np.where(given_classes >= 0, given_classes, snapshot.hard_labels[rows])

    def initialise_state(self, training_data: TrainingData) -> None:
        adjacency, nodes = training_data.matrices.adjacency, np.arange(len(training_data.alive))
        self._degrees[nodes] = np.diff(adjacency.indptr)
        if self._settings.graphlets:
            self._state.structural_features[nodes, _LOCAL_COLUMNS] = self._compute_local_counts(nodes)
        self._update_features(nodes)
        labelled = np.flatnonzero(self._propagation.labels[nodes] >= 0)
        one_hot = self._state.beliefs[labelled]
        self._propagation.beliefs[nodes] = propagate_labels(adjacency, labelled, one_hot, PROPAGATION_TOLERANCE)
        self._propagation.enqueue_nodes(nodes)
        self._dirty_nodes.add(nodes)

    def invalidate_nodes(self, nodes: Ints) -> None:
        super().invalidate_nodes(nodes)
        self._changed_states.add(nodes)

    def propagate(
        self,
        graph: NeighbourLists,
        push_tolerance: float,
        sweep_tolerance: float,
        visit_budget: int,
        max_visit_count: int,
    ) -> None:
        """A score is either recomputed exactly or deferred, so the tolerances are unused."""
        self._adjacency, deficit = graph, min(self._remaining_visit_budget, 0)
        visit_count = self._update_changed_nodes(self._changed_nodes.pop_nodes(len(self._changed_nodes)))
        # The budget grows with the batch's own cost, so that the worklists keep up under any load.
        self._remaining_visit_budget = deficit + max(visit_budget, 0) + visit_count
        step_budget = min(max(self._remaining_visit_budget // 5, _MIN_VISITS_PER_STEP), MAX_VISITS_PER_STEP)
        while self._remaining_visit_budget > 0 and self._has_backlog():
            self._propagate_beliefs(_NO_NODES, step_budget)
            for worklist, process in self._stages.items():
                if worklist:
                    process(nodes := worklist.pop_within_budget(step_budget, graph.degrees))
                    self._remaining_visit_budget -= self._count_visits(nodes)

    def score_nodes(self, nodes: Ints) -> tuple[Ints, Floats, Floats]:
        model, settings, graph, propagated = self.model, self._settings, self._get_view(), self._propagation.beliefs
        logits, evidence = np.zeros((len(nodes), len(model.classes)), np.float32), np.zeros(len(nodes), np.float32)
        mask = self._propagation.labels[nodes] < 0
        unlabelled = nodes[mask].astype(np.int64)
        priors = compute_priors(propagated[unlabelled], model.prior, settings)
        beliefs = model.last_iteration.belief_ratios[self._snapshot_rows[unlabelled]] * priors
        iteration = Iteration(graph, self._state, self._features, model.sample, self._sample_indices, settings)
        logits[mask] = np.log(np.maximum(iteration.update_probabilities(unlabelled, normalise_rows(beliefs)), 1e-9))
        evidence[mask] = compute_evidence(
            unlabelled, graph.get_rows(unlabelled), propagated, self._has_attributes, settings
        )
        return nodes, logits, evidence

    def _grow_arrays(self, node_count: int) -> None:
        self._state = IterationState._make(ensure_capacity(array, node_count) for array in self._state)
        self._features = ensure_capacity(self._features, node_count)
        self._degrees = ensure_capacity(self._degrees, node_count)
        self._sample_indices = ensure_capacity(self._sample_indices, node_count)
        self._snapshot_rows = ensure_capacity(self._snapshot_rows, node_count)
        self._has_attributes = ensure_capacity(self._has_attributes, node_count)
        self._propagation.ensure_capacity(node_count)
        for worklist in self._stages:
            worklist.ensure_capacity(node_count)

    def _update_changed_nodes(self, changed: Longs) -> int:
        """Update the nodes that events named, defer the hubs among them, and return the edge visit count."""
        is_hub = self._adjacency.degrees[changed] > HUB_DEGREE
        self._changed_hubs.add(changed[is_hub])
        self._propagation.enqueue_nodes(changed[is_hub])
        if len(nodes := changed[~is_hub]):
            self._process_edge_changes(nodes)
            self._update_graphlet_counts(nodes)
            self._update_features(nodes)
            self._propagate_beliefs(nodes, visit_budget=0)
            self._dirty_nodes.add(nodes)
        return self._count_visits(nodes)

    def _process_edge_changes(self, nodes: Longs) -> None:
        rows = self._get_view().get_rows(nodes)
        degrees = rows.lengths
        if self._settings.graphlets:
            # Only a node that is or was no hub can change its neighbours' local triangles.
            affects_triangles = np.minimum(self._degrees[nodes], degrees) <= HUB_DEGREE
            self._stale_counts.add(rows.nodes[np.repeat(affects_triangles, degrees)])
            self._stale_counts.add(nodes)
        self._degrees[nodes] = degrees
        self._stale_features.add(nodes)

    def _update_graphlet_counts(self, nodes: Longs) -> None:
        if self._settings.graphlets:
            stored, recounted = self._state.structural_features[:, _LOCAL_COLUMNS], self._compute_local_counts(nodes)
            self._changed_states.add(nodes[(stored[nodes] != recounted).any(1)])
            stored[nodes] = recounted

    def _compute_local_counts(self, nodes: Longs) -> Floats:
        counts = self.model.last_iteration.graphlet_counts[self._snapshot_rows[nodes], _LOCAL_COLUMNS]
        counts[:, DEGREE_COLUMN] = self._degrees[nodes]
        out, view = np.empty(len(nodes), np.float32), self._get_view()
        counts[:, TRIANGLES_COLUMN] += fill_in_chunks(out, nodes, view.count_non_hub_triangles, threads=1)
        return np.log1p(counts)

    def _process_state_changes(self, nodes: Longs) -> None:
        self._stale_features.add(nodes)
        if self._settings.inference != "none":
            self._stale_features.add(self._get_view().get_rows(nodes).nodes)

    def _process_stale_features(self, nodes: Longs) -> None:
        self._update_features(nodes)
        self._schedule_rescoring(self._get_view().find_neighbours_within(nodes, self._settings.hops).nodes)
        self._schedule_rescoring(nodes)

    def _update_features(self, nodes: Longs) -> None:
        def update_chunk(rows: slice) -> None:
            raw, normalised = np.empty((2, len(nodes[rows]), self._features.shape[1]), np.float32)
            write_features(nodes[rows], self._get_view().get_rows(nodes[rows]), self._state, self._settings, raw)
            self.model.normaliser.transform(raw, normalised)
            self._features[nodes[rows]] = normalised

        run_in_chunks(update_chunk, len(nodes), threads=1)

    def _propagate_beliefs(self, initial_nodes: Longs, visit_budget: int) -> None:
        changed, visit_count = self._propagation.propagate(self._adjacency, initial_nodes, visit_budget)
        self._remaining_visit_budget -= visit_count
        self._schedule_rescoring(changed)

    def _schedule_rescoring(self, nodes: Ints | Longs) -> None:
        if len(nodes):
            added = self._dirty_nodes.add(nodes[self._propagation.labels[nodes] < 0])
            self._remaining_visit_budget -= self._count_visits(added)

    def _has_backlog(self) -> bool:
        return bool(self._propagation) or any(self._stages)

    def _get_view(self) -> NeighbourhoodView:
        return NeighbourhoodView(partial(gather_adjacency_rows, self._adjacency), self._degrees)
