"""Runs any model or baseline of the registry on a static graph."""

import time
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rsm_stream.engine.decisions import choose_labels
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot, select_classes
from rsm_stream.graph.state import GraphState
from rsm_stream.models import registry
from rsm_stream.models.common.id_tables import sort_nodes_by_hash
from rsm_stream.models.training_data import get_given_labels
from rsm_stream.numeric.arrays import Flags, Floats
from rsm_stream.predictions import Prediction
from rsm_stream.settings import GraphSettings


class BatchPrediction(NamedTuple):
    """A model's output for each row. It is undefined for labelled and deleted nodes."""

    probabilities: Floats  # (rows, classes) in the order of `select_classes`; the prior where there is no evidence
    has_evidence: Flags  # False where the basis is "none"


def predict_batch(model_name: str, state: GraphState, settings: GraphSettings) -> BatchPrediction:
    """Fit a model on a graph and predict all its nodes.

    Args:
        model_name: A name in the registry. It overrides `settings.model`.
        state: The graph, which is not modified.
        settings: The settings to fit with.
    """
    entry, settings = registry.get_entry(model_name), replace(settings, model=model_name)
    if entry.predict is None:
        state = copy(state)  # shares the graph, which the engine only reads here
        state.settings = settings
        engine = Engine(state)
        engine.refit_model()
        return collect_batch_prediction(engine)
    if not (snapshot := GraphSnapshot.from_state(state)).classes:
        return _create_zero_prediction(state.row_count, 0)
    data = snapshot.build_matrices()
    result = BatchPrediction(*entry.predict(data, settings))
    if negatives := data.pseudo_negatives:
        # A model reproduces its training labels, so a second fit on other pseudo-negatives scores the first ones.
        is_unused = (state.classified & ~state.labelled)[: state.row_count] & (data.labels < 0)
        if len(replacements := sort_nodes_by_hash(is_unused, data.id_hashes)[: len(negatives.nodes)]):
            labels = get_given_labels(data)
            labels[replacements] = negatives.background_class
            data = data._replace(labels=labels, pseudo_negatives=negatives._replace(nodes=replacements))
            for first, second in zip(result, entry.predict(data, settings), strict=True):
                first[negatives.nodes] = second[negatives.nodes]
    return result


def collect_batch_prediction(engine: Engine) -> BatchPrediction:
    """Return the converged predictions of `engine` as arrays."""
    state = engine.state
    predictions, classes = engine.predict_all(), select_classes(state)
    rows = state.nodes.find_nodes([prediction.id for prediction in predictions])
    result = _create_zero_prediction(state.row_count, len(classes))
    for column, name in enumerate(classes):
        result.probabilities[rows, column] = [prediction.probabilities.get(name, 0) for prediction in predictions]
    result.has_evidence[rows] = [prediction.basis != "none" for prediction in predictions]
    return result


def _create_zero_prediction(row_count: int, class_count: int) -> BatchPrediction:
    return BatchPrediction(np.zeros((row_count, class_count), np.float32), np.zeros(row_count, np.bool_))


def iter_predictions(batch: BatchPrediction, state: GraphState) -> Iterator[Prediction]:
    """Yield the prediction that an engine would emit for each classified node of `state`, given `batch`."""
    classes, now_ms = select_classes(state), time.time_ns() // 1_000_000
    rounded = batch.probabilities.astype(float).round(6)
    labels = choose_labels(rounded, classes, state.settings)
    for seq, node in enumerate(np.flatnonzero(state.classified).tolist()):
        node_id = state.nodes.ids[node]
        probabilities = dict(zip(classes, rounded[node].tolist(), strict=True))
        if (label := state.labels.get(node)) is not None:
            yield Prediction(node_id, label, 1.0, {label: 1.0}, "given", seq, 1, now_ms)
        elif batch.has_evidence[node]:
            confidence = max(probabilities.values()) if (label := labels[node]) is None else probabilities[label]
            yield Prediction(node_id, label, confidence, probabilities, "predicted", seq, 1, now_ms)
        else:
            yield Prediction(node_id, None, 0.0, probabilities, "none", seq, 1, now_ms)
