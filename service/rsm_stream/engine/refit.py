"""The refit policy, and the graph snapshot that lets a fit run on another thread."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.features import FeatureSnapshot
from rsm_stream.graph.state import ChangeCounts, EdgeType, GraphState
from rsm_stream.models import registry, training_data
from rsm_stream.models.base import Model, Scorer, build_class_indices
from rsm_stream.models.training_data import MatrixTrainingData, PseudoNegatives, TrainingData, TypedEdges
from rsm_stream.numeric.arrays import Flags, Hashes, Records
from rsm_stream.numeric.parallel import limit_blas_threads
from rsm_stream.settings import GraphSettings

# Fractions of the graph that must change. Refits are thus spaced geometrically, and all cost a few times the last one.
_BUSY_LABEL_FRACTION, _BUSY_GRAPH_FRACTION, _IDLE_FRACTION = 0.25, 0.35, 0.01
_BUSY_CLASS_FRACTION = 0.06
_MIN_CLASS_CAPACITY = 16
_MIN_UNTHRESHOLDED_CLASS_COUNT = 8
_SETTINGS_WITHOUT_REFIT = {"directed_types", "edge_ttl", "max_classes", "min_confidence", "thresholds", "threads"}


def compute_class_capacity(state: GraphState) -> int:
    """Return the number of classes that `max_scores` allows at the current node count."""
    return max(state.settings.max_scores // max(len(state.nodes), 1), _MIN_CLASS_CAPACITY)


def _get_class_sizes(state: GraphState) -> Counter[str]:
    if (background := state.settings.background_label) is None:
        return state.class_sizes
    return state.class_sizes + Counter({background: len(state.nodes)})


def select_classes(state: GraphState) -> list[str]:
    """Return the classes to predict, sorted: all of them, unless their scores would exceed `max_scores`.

    Classes with a threshold are always kept. Of the others, singleton classes are dropped first if there are many of
    them, since they are probably ids. Then the smallest are dropped.
    """
    sizes, capacity = _get_class_sizes(state), compute_class_capacity(state)
    classes = [name for name, size in sizes.items() if size > 1]
    if len(sizes) - len(classes) <= max(capacity // _MIN_CLASS_CAPACITY, _MIN_CLASS_CAPACITY):
        classes = list(sizes)
    thresholded = sizes.keys() & state.settings.thresholds.keys()
    classes = [name for name in classes if name not in thresholded]
    # Without the largest classes, their nodes would be predicted as a thresholded one.
    max_count = max(capacity - len(thresholded), _MIN_UNTHRESHOLDED_CLASS_COUNT)
    if len(classes) > max_count:
        classes = sorted(classes, key=lambda name: (-sizes[name], name))[:max_count]
    classes += thresholded
    return sorted(classes) if len(classes) > 1 else []


def find_excluded_classes(state: GraphState, fitted: list[str]) -> tuple[str, ...]:
    """Return the labelled classes that `max_scores` excludes from a model of the classes `fitted`, sorted."""
    if len(state.class_sizes) < _MIN_UNTHRESHOLDED_CLASS_COUNT:
        return ()
    selected = select_classes(state)
    if state.class_sizes.keys() <= set(selected):
        return ()  # a class that is not in `fitted` only awaits the next refit
    return tuple(sorted(state.class_sizes.keys() - set(fitted or selected)))


def is_model_superseded(state: GraphState, fitted: list[str], old: GraphSettings) -> bool:
    """Return whether `state.settings` invalidates a model of the classes `fitted` with the settings `old`."""
    new = state.settings
    if old.thresholds.keys() != new.thresholds.keys() and select_classes(state) != fitted:
        return True
    names = set(old.__struct_fields__) - _SETTINGS_WITHOUT_REFIT - registry.get_unused_settings(new.model)
    return any(getattr(old, name) != getattr(new, name) for name in names)


def _is_class_set_outdated(state: GraphState, fitted: list[str], idle: bool) -> bool:
    selected, sizes, capacity = select_classes(state), _get_class_sizes(state), compute_class_capacity(state)
    if (state.settings.thresholds.keys() & selected) - set(fitted):
        return True
    if len(sizes) <= capacity:
        # With dozens of classes new ones keep appearing, so several are added in one refit.
        max_deferred_count = 0 if idle else int(_BUSY_CLASS_FRACTION * len(fitted))
        has_too_many_new = len(selected) - len(fitted) > max_deferred_count
        return selected != fitted and (has_too_many_new or not set(fitted) <= set(selected))
    # The set of largest classes can change with every label, so that alone triggers no refit.
    is_count_valid = len(selected) <= len(fitted) <= 2 * max(capacity, len(selected))
    return not is_count_valid or not all(name in sizes for name in fitted)


def is_refit_due(state: GraphState, model: Model, unfitted: ChangeCounts, idle: bool) -> bool:
    """Return whether the classes or the `unfitted` changes call for a refit. If `idle`, fewer changes suffice."""
    if _is_class_set_outdated(state, model.classes, idle):
        return True
    label_fraction = _IDLE_FRACTION if idle else _BUSY_LABEL_FRACTION
    graph_fraction = _IDLE_FRACTION if idle else _BUSY_GRAPH_FRACTION
    return bool(model.classes) and (
        unfitted.label_count > label_fraction * len(state.labels)
        or unfitted.feature_count > graph_fraction * len(state.nodes)
        or unfitted.edge_count > graph_fraction * max(state.adjacency.edge_count, len(state.nodes))
    )


@dataclass(frozen=True)
class GraphSnapshot:
    """An immutable copy of a graph, with the classes to fit."""

    neighbours: NeighbourLists
    features: FeatureSnapshot
    edge_types: dict[str, EdgeType]
    alive: Flags
    classified: Flags
    id_hashes: Hashes
    labels: dict[int, str]
    classes: list[str]
    change_counts: ChangeCounts
    settings: GraphSettings

    @classmethod
    def from_state(cls, state: GraphState, slot_buffer: Records | None = None) -> GraphSnapshot:
        return cls(
            state.adjacency.copy_neighbours(state.row_count, slot_buffer),
            state.features.create_snapshot(),
            state.edge_types.by_name.copy(),
            state.alive[: state.row_count].copy(),
            state.classified[: state.row_count].copy(),
            state.nodes.id_hashes[: state.row_count].copy(),
            state.labels.copy(),
            select_classes(state),
            replace(state.change_counts),
            state.settings,
        )

    @limit_blas_threads()
    def fit(self, model_id: int, on_fitted: Callable[[], None] = lambda: None) -> Scorer:
        """Fit a model with the id `model_id` and return its scorer. `on_fitted` runs once the fit freed its arrays."""
        model = registry.fit_model(data := self.build_training_data(), self.settings, model_id)
        on_fitted()
        return self.build_scorer(model, data)

    def build_matrices(self) -> MatrixTrainingData:
        return self.build_training_data().matrices

    def build_training_data(self) -> TrainingData:
        class_indices = build_class_indices(self.classes)
        labels = np.full(len(self.alive), -1, np.int32)
        labels[list(self.labels)] = [class_indices.get(label, -1) for label in self.labels.values()]
        negatives = None
        if (background := class_indices.get(self.settings.background_label or "")) is not None:
            unlabelled = self.classified.copy()
            unlabelled[list(self.labels)] = False
            if len(nodes := training_data.sample_pseudo_negatives(unlabelled, self.id_hashes, len(self.labels))):
                labels[nodes] = background
                negatives = PseudoNegatives(nodes, background, int(unlabelled.sum()))
        edges = TypedEdges(self.neighbours, self.edge_types)
        return TrainingData(edges, self.features, self.alive, self.id_hashes, labels, self.classes, negatives)

    def build_scorer(self, model: Model, data: TrainingData | None = None) -> Scorer:
        """Return a scorer for `model` on this graph. `data` is `build_training_data()`, if the caller has it."""
        scorer = registry.get_spec_of_model(model, self.settings.model).create_scorer(model, self.neighbours)
        scorer.ensure_capacity(len(self.alive))
        for chunk, rows in self.features.iter_chunks():
            nodes = np.arange(chunk.start, chunk.stop, dtype=np.int32)
            scorer.set_node_features(nodes, rows, self.id_hashes[chunk], self.labels)
        scorer.initialise_state(data or self.build_training_data())
        return scorer
