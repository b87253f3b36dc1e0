"""Keeps one graph, its model and its emitted predictions consistent. Callers schedule each kind of work."""

import logging
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from rsm_stream.engine import refit
from rsm_stream.engine.emitter import DictProbabilityEncoder, PredictionEmitter, ProbabilityEncoder
from rsm_stream.engine.live_accuracy import LiveAccuracyTracker
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.engine.tolerance import MAX_PUSH_TOLERANCE, AdaptiveTolerance
from rsm_stream.errors import format_names
from rsm_stream.events import Event
from rsm_stream.graph.adjacency import PUT_NODE
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import ChangeCounts, GraphDelta, GraphState, to_node_array
from rsm_stream.models import registry
from rsm_stream.models.base import CONVERGENCE_TOLERANCE, Model, Scorer
from rsm_stream.numeric.arrays import Ints, Records, ensure_capacity
from rsm_stream.predictions import Prediction, PredictionUpdate, Tombstone
from rsm_stream.settings import GraphSettings

log = logging.getLogger(__name__)


_SCORING_CHUNK_SIZE = 1_024  # small enough for the readout to stay in the CPU cache
_SCORED_NODES_PER_UPDATE = 4
_VISITS_PER_INVALIDATION = 20
# Flags for changes since the last snapshot. `sync_scorer` replaces the first two by the third.
_EDGES_CHANGED, _NODE_CHANGED, _SYNCED = 1, 2, 4
# In a graph of this size, a name that has not occurred is more likely misspelt than still to come.
_MIN_NODE_COUNT, _MIN_LABEL_COUNT, _MIN_EDGE_COUNT = 1_000, 100, 10_000


class Engine:
    """Applies events to a graph, propagates their effects, and emits the predictions that changed.

    Args:
        state: The graph, with its settings.
        model: A fitted model. Defaults to the empty one.
        encoder_type: Builds the `probabilities` field of predictions.
        model_settings: The settings that `model` was fitted with. If they differ from those of `state`, a refit is
            due, and `model` serves until then.

    Raises:
        UnknownModelError: If the `model` setting is not a streaming model of the registry.
    """

    def __init__(
        self,
        state: GraphState,
        model: Model | None = None,
        encoder_type: type[ProbabilityEncoder] = DictProbabilityEncoder,
        model_settings: GraphSettings | None = None,
    ) -> None:
        registry.get_streaming_spec(state.settings.model)  # rejects an unknown name
        self.state = state
        self.scorer = GraphSnapshot.from_state(state).build_scorer(model or registry.create_empty_model())
        self._is_superseded = refit.is_model_superseded(state, self.model.classes, model_settings or state.settings)
        self.emitter = PredictionEmitter(state, self.scorer.model, encoder_type)
        self.emitter.reserve_nodes(state.row_count)
        self._tolerance = AdaptiveTolerance()
        self.live_accuracy = LiveAccuracyTracker(state.settings.max_classes)
        self._settings_checker = UnmatchedSettingsChecker(state)
        self._fitted_counts = ChangeCounts()
        self._change_flags = np.zeros(state.row_count, np.uint8)
        self._unsynced_count = sys.maxsize  # after the last `sync_scorer`
        self._pending_invalidations = np.zeros(0, np.int32)  # nodes that changed during the fit
        self._is_deferring = False
        self._deleted_ids: list[str] = []

    @property
    def model(self) -> Model:
        return self.scorer.model

    @property
    def unfitted_changes(self) -> ChangeCounts:
        """The number of changes since the snapshot that the model was fitted on."""
        current, fitted = self.state.change_counts, self._fitted_counts
        return ChangeCounts(
            current.label_count - fitted.label_count,
            current.feature_count - fitted.feature_count,
            current.edge_count - fitted.edge_count,
        )

    @property
    def dirty_count(self) -> int:
        return self.scorer.dirty_count

    def is_converged(self, tolerance: float) -> bool:
        has_pending_work = self._deleted_ids or len(self._pending_invalidations) or self._is_deferring
        return self.scorer.is_converged(tolerance) and not has_pending_work

    def compute_push_tolerance(self, event_count: int) -> float:
        """Return the push tolerance for a batch or backlog of `event_count` events."""
        return self._tolerance.compute_tolerance(event_count, self.scorer, self.emitter.margins[: self.state.row_count])

    def apply_events(self, events: Sequence[Event], default_times_ms: Sequence[int] | int = 0) -> GraphDelta:
        """Apply `events` to the graph and invalidate the affected nodes. `propagate` and `emit_predictions` follow.

        `default_times_ms` is the timestamp for events that have none: one per event, or one for all.
        """
        delta = self.state.apply_events(events, default_times_ms)
        if not events:
            return delta
        self._tolerance.record_events(len(events))
        self.scorer.ensure_capacity(self.state.row_count)
        self.emitter.reserve_nodes(self.state.row_count)
        self._change_flags = ensure_capacity(self._change_flags, self.state.row_count)
        if delta.updated_nodes or delta.relabelled_nodes:
            nodes = to_node_array(delta.updated_nodes | delta.relabelled_nodes)
            self._update_node_features(self.scorer, nodes)
            self.scorer.invalidate_nodes(nodes)
            self._change_flags[nodes] |= _NODE_CHANGED
            if delta.relabelled_nodes:
                self._apply_label_changes(delta)
            if self.state.settings.predict_types:
                self._apply_type_changes(nodes)
        if len(changes := delta.edge_changes):
            self.scorer.apply_edge_changes(self.state.adjacency.neighbours, changes)
            self._change_flags[np.concatenate((changes["src"], changes["dst"]))] |= _EDGES_CHANGED
        self._settings_checker.warn_unmatched(is_input_complete=False)
        return delta

    def propagate(
        self, push_tolerance: float, sweep_tolerance: float, visit_budget: int, max_visit_count: int = sys.maxsize
    ) -> bool:
        """Push residuals above `push_tolerance`, then those above `sweep_tolerance` until `visit_budget` is spent.

        Returns False if the former needed more than `max_visit_count` edge visits. The next call then continues.
        """
        if len(self._pending_invalidations) and visit_budget > 0:
            count = visit_budget // _VISITS_PER_INVALIDATION
            nodes, self._pending_invalidations = np.split(self._pending_invalidations, [count])
            self.scorer.invalidate_nodes(nodes)
        graph = self.state.adjacency.neighbours
        self.scorer.propagate(graph, push_tolerance, sweep_tolerance, visit_budget, max_visit_count)
        return not self.scorer.has_pending_pushes

    def emit_predictions(self, max_node_count: int = sys.maxsize, labels_only: bool = False) -> list[PredictionUpdate]:
        """Return the pending tombstones, then the changed predictions among up to `max_node_count` dirty nodes.

        With `labels_only`, a change of probabilities alone is deferred until a call without it. Few predictions change
        then, so more nodes are scored, until about `max_node_count` have changed.
        """
        if self._is_deferring and not labels_only:
            self.scorer.force_rescore(self.emitter.get_deferred_nodes())
        self._is_deferring = labels_only
        updates: list[PredictionUpdate] = [Tombstone(node_id) for node_id in dict.fromkeys(self._deleted_ids)]
        self._deleted_ids.clear()
        remaining_count = max_node_count * (_SCORED_NODES_PER_UPDATE if labels_only else 1)
        max_update_count = len(updates) + max_node_count
        while remaining_count and len(updates) < max_update_count and self.dirty_count:
            count = min(remaining_count, max(max_update_count - len(updates), _SCORING_CHUNK_SIZE))
            dirty = self.scorer.pop_dirty_nodes(count)
            for start in range(0, len(dirty), _SCORING_CHUNK_SIZE):
                chunk = dirty[start : start + _SCORING_CHUNK_SIZE]
                updates += self.emitter.emit_predictions(self.scorer, chunk, labels_only)
            remaining_count -= len(dirty)
        return updates

    def force_emit(self, node_ids: list[str]) -> None:
        """Schedule each of `node_ids` for emission: its prediction, or a tombstone if it is not a classified node."""
        nodes = self.state.nodes.find_nodes(node_ids)
        is_classified = nodes != UNKNOWN_NODE
        is_classified[is_classified] = self.state.classified[nodes[is_classified]]
        self._deleted_ids += compress(node_ids, (~is_classified).tolist())
        self._force_emit_nodes(nodes[is_classified])

    def force_emit_all(self) -> None:
        self._force_emit_nodes(np.flatnonzero(self.state.classified).astype(np.int32))

    def is_refit_due(self, idle: bool) -> bool:
        return self._is_superseded or refit.is_refit_due(self.state, self.model, self.unfitted_changes, idle)

    def create_snapshot(self, slot_buffer: Records | None = None) -> GraphSnapshot:
        """Copy the graph for a fit. Only the latest snapshot may be passed to `swap_model`.

        A preallocated `slot_buffer` makes the copy faster.
        """
        self._change_flags[:], self._unsynced_count = 0, sys.maxsize
        snapshot = GraphSnapshot.from_state(self.state, slot_buffer)
        if excluded := refit.find_excluded_classes(self.state, snapshot.classes):
            log.warning(
                "max_scores=%d excludes %d of %d classes from prediction: %s. Raise it, or give a class a threshold",
                self.state.settings.max_scores,
                len(excluded),
                len(self.state.class_sizes),
                reprlib.repr(excluded),
            )
        return snapshot

    def sync_scorer(self, scorer: Scorer, max_node_count: int = sys.maxsize) -> bool:
        """Update the latest snapshot's `scorer` for up to `max_node_count` changed nodes. Return True when done."""
        scorer.ensure_capacity(self.state.row_count)
        flags = self._change_flags[: self.state.row_count]
        unsynced = np.flatnonzero(flags & (_EDGES_CHANGED | _NODE_CHANGED) != 0).astype(np.int32)
        # Nodes that changed since the last call are extra, so that every call reduces the remainder.
        max_node_count += max(len(unsynced) - self._unsynced_count, 0)
        self._unsynced_count = max(len(unsynced) - max_node_count, 0)
        changes = self._change_flags[nodes := unsynced[:max_node_count]]
        scorer.recompute_aggregates(self.state.adjacency.neighbours, nodes[changes & _EDGES_CHANGED > 0])
        self._update_node_features(scorer, nodes[changes & _NODE_CHANGED > 0])
        self._change_flags[nodes] = _SYNCED
        return len(unsynced) <= max_node_count

    def swap_model(self, snapshot: GraphSnapshot, scorer: Scorer) -> None:
        """Switch to `scorer`, which was fitted on `snapshot`. It is fast once `sync_scorer` has returned True."""
        self.sync_scorer(scorer)
        self.scorer, self._fitted_counts, self._is_superseded = scorer, snapshot.change_counts, False
        self._pending_invalidations = np.flatnonzero(self._change_flags).astype(np.int32)
        self.emitter.set_model(scorer.model)
        self._tolerance.invalidate_sample()

    def refit_model(self) -> None:
        snapshot = self.create_snapshot()
        self.swap_model(snapshot, snapshot.fit(self.model.id + 1))

    def propagate_until_converged(self) -> None:
        """Run all pending pushes, which marks each affected node dirty."""
        self.propagate(MAX_PUSH_TOLERANCE, CONVERGENCE_TOLERANCE, sys.maxsize)

    def predict_all(self) -> list[Prediction]:
        """Return every classified node's exact prediction under the current model, and record them as emitted."""
        self._settings_checker.warn_unmatched(is_input_complete=True)
        self.propagate_until_converged()
        self.force_emit_all()
        return [update for update in self.emit_predictions() if isinstance(update, Prediction)]

    def _apply_label_changes(self, delta: GraphDelta) -> None:
        state, relabelled = self.state, to_node_array(delta.relabelled_nodes)
        if delta.deleted_ids:
            self._deleted_ids += delta.deleted_ids
            recreated = state.nodes.find_nodes(delta.deleted_ids)
            deleted = relabelled[~state.alive[relabelled]]
            self.emitter.mark_deleted(np.append(deleted, recreated[recreated != UNKNOWN_NODE]))
        event_nodes = delta.edge_edits["src"][delta.edge_edits["op"] == PUT_NODE].tolist()
        nodes = np.array([node for node in dict.fromkeys(event_nodes) if node in delta.relabelled_nodes], np.int32)
        self._check_labels(nodes[state.labelled[nodes] & state.classified[nodes]])
        self._force_emit_nodes(relabelled)

    def _check_labels(self, nodes: Ints) -> None:
        checks, abstained, unpredicted = [], Counter[str](), Counter[str]()
        predicted_labels, abstentions = self.emitter.take_unchecked_labels(nodes)
        for node, predicted, has_abstained in zip(nodes.tolist(), predicted_labels, abstentions, strict=True):
            if predicted is None:
                (abstained if has_abstained else unpredicted)[self.state.labels[node]] += 1
            else:
                checks.append((self.state.labels[node], predicted))
        self.live_accuracy.record_checks(checks, abstained, unpredicted, self.state.class_sizes)

    def _apply_type_changes(self, nodes: Ints) -> None:
        """Emit the nodes whose new type is classified, and delete the predictions of those whose new type is not."""
        classified, emitted = self.state.classified[nodes], self.emitter.is_emitted(nodes)
        self._force_emit_nodes(nodes[classified & ~emitted])
        self.emitter.mark_deleted(dropped := nodes[emitted & ~classified])
        self._deleted_ids += self.state.nodes.ids[dropped].tolist()

    def _force_emit_nodes(self, nodes: Ints) -> None:
        self.emitter.mark_stale(nodes)
        self.scorer.force_rescore(nodes)

    def _update_node_features(self, scorer: Scorer, nodes: Ints) -> None:
        rows = self.state.features.select_rows(nodes.tolist())
        scorer.set_node_features(nodes, rows, self.state.nodes.id_hashes[nodes], self.state.labels)


class UnmatchedSettingsChecker:
    """Warns once about each setting that names a type or class that does not occur in the graph."""

    def __init__(self, state: GraphState) -> None:
        self._state = state
        self._types_unchecked = bool(state.settings.predict_types)
        self._classes_unchecked = bool(state.settings.thresholds)
        self._directions_unchecked = bool(state.settings.directed_types)

    def warn_unmatched(self, is_input_complete: bool) -> None:
        """Log the warnings. With `is_input_complete`, no more events are expected, so a small graph is checked too."""
        state, settings = self._state, self._state.settings
        if self._types_unchecked and len(state.nodes) >= (1 if is_input_complete else _MIN_NODE_COUNT):
            self._types_unchecked = False
            if not state.classified.any():
                log.warning(
                    "predict_types names %s, and none of the %d nodes so far has such a type, so none is classified. "
                    "Their types are: %s",
                    _format_sorted_names(settings.predict_types),
                    len(state.nodes),
                    _format_sorted_names(set(state.node_types.values())),
                )
        if self._classes_unchecked and len(state.labels) >= (1 if is_input_complete else _MIN_LABEL_COUNT):
            self._classes_unchecked = False
            if unmatched := settings.thresholds.keys() - state.class_sizes.keys() - {settings.background_label}:
                log.warning(
                    "thresholds names %s, which no node so far has as its label. The labels are: %s",
                    _format_sorted_names(unmatched),
                    _format_sorted_names(state.class_sizes),
                )
        if self._directions_unchecked and state.adjacency.edge_count >= (1 if is_input_complete else _MIN_EDGE_COUNT):
            self._directions_unchecked = False
            if unmatched := set(settings.directed_types) - state.edge_types.by_name.keys():
                log.warning(
                    "directed_types names %s, which no edge so far has as its type. The types are: %s",
                    _format_sorted_names(unmatched),
                    _format_sorted_names(state.edge_types.by_name),
                )


def _format_sorted_names(names: Iterable[str]) -> str:
    return format_names(sorted(filter(None, names))) or "none"
