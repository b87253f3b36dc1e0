"""Holdout evaluation of models on a static graph."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from rsm_stream.engine.refit import select_classes
from rsm_stream.errors import RsmError
from rsm_stream.evaluation.options import HoldoutOptions
from rsm_stream.evaluation.predictors import predict_batch
from rsm_stream.evaluation.report import EvaluationReport, EvaluationRun, build_report
from rsm_stream.graph.state import GraphState
from rsm_stream.models.common.id_tables import sort_nodes_by_hash
from rsm_stream.numeric.arrays import Longs
from rsm_stream.settings import GraphSettings


def evaluate_holdout(
    state: GraphState,
    models: Sequence[str],
    splits: HoldoutOptions,
    settings: GraphSettings,
    on_progress: Callable[[str], None] = lambda _: None,
) -> EvaluationReport:
    """Score all `models` on the same random splits of the labels.

    Args:
        state: The graph. Its labels are hidden temporarily, and restored.
        models: Names of the models.
        splits: Number of splits, training fraction and seed.
        settings: Model and decision settings.
        on_progress: Receives a status line before each run.
    """
    if not (classes := select_classes(state)):
        raise RsmError(
            f"an evaluation needs labels of two classes or more, and this graph has {len(state.class_sizes)}. "
            "Give them with --labels, or in a column of --nodes."
        )
    runs: dict[str, list[EvaluationRun]] = {name: [] for name in models}
    for split in range(splits.splits):
        hidden = sample_test_nodes(state, splits.known, rng := np.random.default_rng([splits.seed, split]))
        scored = np.append(hidden, background_nodes := _sample_background_nodes(state, splits.known, rng))
        with hide_labels(state, hidden) as labels:
            names = np.array([*labels.values(), *[settings.background_label] * len(background_nodes)], object)
            true_classes = np.searchsorted(np.array(classes, object), names).astype(np.int32)
            # Which classes are predicted depends on their sizes, so hiding labels can change that.
            class_map = np.equal.outer(np.array(select_classes(state), object), np.array(classes, object))
            for name in models:
                on_progress(f"split {split + 1} of {splits.splits}: {name}")
                start_time = time.perf_counter()
                probabilities, has_evidence = predict_batch(name, state, settings)
                duration_s = time.perf_counter() - start_time
                probabilities = probabilities[scored] @ class_map
                runs[name].append(EvaluationRun(true_classes, probabilities, has_evidence[scored], duration_s))
    known_count = len(state.labels) - len(hidden)
    protocol = f"Random splits: {splits.splits}, each with {known_count:,} labels known and {len(hidden):,} hidden."
    if len(background_nodes):
        protocol += f" {len(background_nodes):,} nodes with no label count as {settings.background_label!r}."
    return build_report(protocol, runs, classes, settings)


def sample_test_nodes(state: GraphState, train_fraction: float, rng: np.random.Generator) -> Longs:
    """Return a stratified test set. A class keeps `train_fraction` of its labels: at least one, but not all of several.

    Only classified nodes are sampled; the labels of the others always stay known.
    """
    nodes_by_class: dict[str, list[int]] = {name: [] for name in select_classes(state)}
    for node, label in state.labels.items():
        if label in nodes_by_class and state.classified[node]:
            nodes_by_class[label].append(node)
    hidden = []
    for nodes in map(np.array, filter(None, nodes_by_class.values())):
        train_count = max(min(round(train_fraction * len(nodes)), len(nodes) - 1), 1)
        # In the order of their ids' hashes, so that the order of rows in a file does not matter.
        hidden.append(rng.permutation(nodes[np.argsort(state.nodes.id_hashes[nodes])])[train_count:])
    if not hidden:
        raise RsmError("no node of the types in --predict-types has a label, so there is nothing to score.")
    if not any(map(len, hidden)):
        raise RsmError("every class has just one label, so none can be hidden. Label more nodes.")
    return np.concatenate(hidden)


def _sample_background_nodes(state: GraphState, train_fraction: float, rng: np.random.Generator) -> Longs:
    """Return unlabelled test nodes that count as the background class, if that class has no labels."""
    if (background := state.settings.background_label) is None or background in state.class_sizes:
        return np.zeros(0, np.int64)
    nodes = sort_nodes_by_hash((state.classified & ~state.labelled)[: state.row_count], state.nodes.id_hashes)
    return rng.permutation(nodes)[round(train_fraction * len(nodes)) :]


@contextmanager
def hide_labels(state: GraphState, nodes: Longs) -> Iterator[Mapping[int, str]]:
    """Temporarily remove the labels of `nodes` from `state`, so that none can leak. Yields the removed labels."""
    labels = {node: state.labels[node] for node in nodes.tolist()}
    for node in labels:
        state.set_label(node, None)
    try:
        yield labels
    finally:
        for node, label in labels.items():
            state.set_label(node, label)
