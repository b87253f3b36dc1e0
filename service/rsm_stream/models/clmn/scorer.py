"""Incremental scoring under the copula model. Inference over the whole graph runs only at a refit.

Until then a node is scored from its current attributes and edges, and from its neighbours' moments at the fit, updated
for their current labels. So an edge affects its two endpoints, and a label affects its node's neighbours.
"""

from collections.abc import Mapping

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists, extract_csr_rows
from rsm_stream.graph.features import FeatureRows
from rsm_stream.models.base import encode_labels
from rsm_stream.models.clmn.inference import NeighbourMoments, compute_posteriors, compute_thresholds
from rsm_stream.models.clmn.model import CopulaModel
from rsm_stream.models.common.local_scorer import MAX_VISITS_PER_STEP, LocalScorer
from rsm_stream.models.common.node_queues import NodeWorklist
from rsm_stream.models.training_data import TrainingData
from rsm_stream.numeric.arrays import Floats, Hashes, Ints, Longs, ensure_capacity

_HUB_DEGREE = 256  # a node with more neighbours is rescored only as the budget allows


class CopulaScorer(LocalScorer[CopulaModel]):
    def __init__(self, model: CopulaModel, graph: NeighbourLists) -> None:
        super().__init__(model, graph)
        self._thresholds = np.zeros((0, len(model.classes)), np.float32)
        self._labels, self._has_attributes = np.zeros(0, np.int32), np.zeros(0, np.bool_)
        self._moments = model.look_up_moments(np.zeros(0, np.uint64), self._labels, self._thresholds)
        # Nodes whose new moments are not yet propagated, and nodes whose rescoring awaits budget.
        self._changed_sources, self._stale_nodes = NodeWorklist(), NodeWorklist()

    def is_converged(self, tolerance: float) -> bool:
        return not (self._changed_nodes or self._changed_sources or self._stale_nodes or self._dirty_nodes)

    def set_node_features(
        self, nodes: Ints, features: FeatureRows, id_hashes: Hashes, labels: Mapping[int, str]
    ) -> None:
        probabilities, self._has_attributes[nodes] = self.model.marginals.predict_probabilities(features)
        self._labels[nodes] = class_indices = encode_labels(nodes, labels, self._class_indices)
        self._thresholds[nodes] = thresholds = compute_thresholds(probabilities)
        old, new = self._moments, self.model.look_up_moments(id_hashes, class_indices, thresholds)
        has_changed = (old.means[nodes] != new.means).any(1) | (old.variances[nodes] != new.variances).any(1)
        old.weighted_degrees[nodes], old.dependences[nodes], old.means[nodes], old.variances[nodes] = new
        self._changed_sources.add(nodes[has_changed])

    def initialise_state(self, training_data: TrainingData) -> None:
        self._changed_sources.pop_nodes(len(self._changed_sources))
        self._dirty_nodes.add(np.arange(len(training_data.alive)))

    def propagate(
        self,
        graph: NeighbourLists,
        push_tolerance: float,
        sweep_tolerance: float,
        visit_budget: int,
        max_visit_count: int,
    ) -> None:
        """A score is either recomputed exactly or deferred, so the tolerances are unused."""
        self._adjacency, degrees = graph, graph.degrees
        changed = self._changed_nodes.pop_nodes(len(self._changed_nodes))
        is_hub = degrees[changed] > _HUB_DEGREE
        self._stale_nodes.add(self._filter_unlabelled(changed[is_hub]))
        self._dirty_nodes.add(changed[~is_hub])
        # The budget grows with the batch's own cost, so that the worklists keep up under any load.
        self._remaining_visit_budget = min(self._remaining_visit_budget, 0) + max(visit_budget, 0)
        self._remaining_visit_budget += self._count_visits(changed[~is_hub])
        while self._remaining_visit_budget > 0 and (self._changed_sources or self._stale_nodes):
            step_budget = min(self._remaining_visit_budget, MAX_VISITS_PER_STEP)
            if len(sources := self._changed_sources.pop_within_budget(step_budget, degrees)):
                self._stale_nodes.add(
                    self._filter_unlabelled(extract_csr_rows(graph, sources, len(self._labels)).indices)
                )
            rescored = self._dirty_nodes.add(self._stale_nodes.pop_within_budget(step_budget, degrees))
            self._remaining_visit_budget -= self._count_visits(sources) + self._count_visits(rescored)

    def score_nodes(self, nodes: Ints) -> tuple[Ints, Floats, Floats]:
        logits, evidence = np.zeros((len(nodes), len(self.model.classes)), np.float32), np.zeros(len(nodes), np.float32)
        is_unlabelled = self._labels[nodes] < 0
        unlabelled = nodes[is_unlabelled].astype(np.int64)
        rows = extract_csr_rows(self._adjacency, unlabelled, len(self._labels))
        logits[is_unlabelled], edge_evidence = compute_posteriors(rows, self._moments, self._thresholds[unlabelled])
        evidence[is_unlabelled] = edge_evidence + self._has_attributes[unlabelled]
        return nodes, logits, evidence

    def _grow_arrays(self, node_count: int) -> None:
        self._moments = NeighbourMoments._make(ensure_capacity(array, node_count) for array in self._moments)
        self._thresholds = ensure_capacity(self._thresholds, node_count)
        self._labels = ensure_capacity(self._labels, node_count)
        self._has_attributes = ensure_capacity(self._has_attributes, node_count)
        for worklist in (self._changed_sources, self._stale_nodes):
            worklist.ensure_capacity(node_count)

    def _filter_unlabelled(self, nodes: Ints | Longs) -> Ints | Longs:
        return nodes[self._labels[nodes] < 0]
