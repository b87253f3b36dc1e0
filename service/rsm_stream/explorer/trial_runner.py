"""Fits and scores a model on one holdout split of a graph copy, as `rsm evaluate` does. Runs in the trial process."""

import sys
import time
from collections import Counter
from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rsm_stream.engine.decisions import choose_labels
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot, select_classes
from rsm_stream.evaluation import holdout
from rsm_stream.evaluation.options import HoldoutOptions
from rsm_stream.evaluation.predictors import BatchPrediction, collect_batch_prediction, predict_batch
from rsm_stream.evaluation.report import EvaluationRun, compute_calibration_bins, compute_run_metrics
from rsm_stream.explorer import trial_schema
from rsm_stream.explorer.graph_copy import GraphCopy
from rsm_stream.explorer.queries import compute_normalized_entropies
from rsm_stream.explorer.subgraphs import find_node_indices
from rsm_stream.explorer.trial_schema import TUNABLE_SETTINGS, InvalidTrialError, TrialPrediction, TrialRequest
from rsm_stream.graph.state import GraphState
from rsm_stream.models import registry
from rsm_stream.numeric.arrays import Longs
from rsm_stream.settings import GraphSettings

_MAX_LISTED_NAME_COUNT = 2_000

_PreparedFits = dict[tuple[str, bytes], registry.PreparedFit]  # at most one entry, keyed by model and held-out nodes


class _TrialGraph(NamedTuple):
    state: GraphState
    background: Longs  # unlabelled nodes that are scored as `background_label`, and are always held out


class _ModelRun(NamedTuple):
    prediction: BatchPrediction
    settings: GraphSettings
    training_label_count: int
    seconds: float


class TrialRunner:
    """Runs trials on `copy`, overriding the `production` settings. It caches the last graph that it built."""

    def __init__(self, copy: GraphCopy, production: GraphSettings) -> None:
        self._copy = copy
        # A copy has no timestamps and no score limit. A trial uses one thread, and never abstains.
        self._settings = replace(production, edge_ttl=None, max_scores=sys.maxsize, threads=1, min_confidence=0.0)
        self._cached_graphs: dict[object, _TrialGraph] = {}
        self._prepared_fits: _PreparedFits = {}

    def run(self, request: TrialRequest) -> trial_schema.TrialResult:
        """Fit the model of `request`, and score it on the held-out labels."""
        key = (request.target, frozenset(request.ignored), request.attributes)
        if key not in self._cached_graphs:
            self._cached_graphs, self._prepared_fits = {key: self._build_graph(request, node_ids=None)}, {}
        state, background = self._cached_graphs[key]
        settings, copy = request.override_settings(self._settings), self._copy
        description = "the graph" if copy.is_full_graph else "the sample"
        held_out = scored = _sample_held_out_nodes(state, request.known, description)
        classes, local = select_classes(state), None
        if request.local:
            # Both models use the same train/test split of the selection.
            subgraph, local_background = self._build_graph(request, node_ids=set(request.ids))
            local_held_out = _sample_held_out_nodes(subgraph, request.known, "the selection")
            local_run = _run_model(subgraph, np.union1d(local_held_out, local_background), request, settings, {})
            local = _compute_scores(local_run, subgraph, local_held_out, classes)
            scored = find_node_indices(state, subgraph.nodes.ids[local_held_out].tolist())
            held_out = np.append(np.setdiff1d(held_out, find_node_indices(state, request.ids)), scored)
        held_out = np.union1d(held_out, background)
        run = _run_model(state, held_out, request, settings, self._prepared_fits)
        return trial_schema.TrialResult(
            copy=copy.copy_id,
            whole=copy.is_full_graph,
            nodes=len(state.nodes),
            edges=state.adjacency.edge_count,
            features=copy.feature_names[:_MAX_LISTED_NAME_COUNT],
            targets=copy.target_features[:_MAX_LISTED_NAME_COUNT],
            classes=classes,
            presumed=state.settings.background_label,
            settings={name: getattr(run.settings, name) for name in TUNABLE_SETTINGS},
            overall=_compute_scores(run, state, scored, classes),
            local=local,
            guesses=_build_predictions(run.prediction, state, request.ids, set(held_out.tolist())),
        )

    def _build_graph(self, request: TrialRequest, node_ids: Collection[str] | None) -> _TrialGraph:
        settings = self._settings
        if request.target is not None:
            if request.target not in self._copy.target_features:
                raise InvalidTrialError(f"{request.target!r} is not a feature with one categorical value per node")
            settings = replace(settings, background_label=None, thresholds={}, max_classes=GraphSettings().max_classes)
        ignored = request.ignored if request.attributes else self._copy.feature_names
        state = self._copy.build_state(settings, request.target, ignored, node_ids)
        unlabelled = np.flatnonzero(state.classified[: state.row_count] & ~state.labelled[: state.row_count])
        background = unlabelled[:0] if settings.background_label is None else unlabelled
        for node in background.tolist():
            state.set_label(node, settings.background_label)
        return _TrialGraph(state, background)


def _sample_held_out_nodes(state: GraphState, known_fraction: float, description: str) -> Longs:
    class_sizes = Counter(compress(state.labels.values(), state.classified[list(state.labels)]))
    if len(state.class_sizes) < 2 or max(class_sizes.values(), default=0) < 2:
        raise InvalidTrialError(
            f"a trial needs labels of two classes, and two labels of one class; {description} has too few"
        )
    return holdout.sample_test_nodes(state, known_fraction, np.random.default_rng([HoldoutOptions().seed, 0]))


def _run_model(
    state: GraphState, held_out: Longs, request: TrialRequest, settings: GraphSettings, prepared_fits: _PreparedFits
) -> _ModelRun:
    start_time = time.perf_counter()
    entry, tuned = registry.get_entry(request.model), {name: getattr(settings, name) for name in TUNABLE_SETTINGS}
    settings = replace(state.settings, model=settings.model, **tuned)
    with holdout.hide_labels(state, held_out):
        if entry.search_settings:
            # The page sends the selected values back, so the next trial skips the search.
            settings = entry.search_settings(GraphSnapshot.from_state(state).build_matrices(), settings)
        if entry.streaming and entry.streaming.prepare_fit:
            if (key := (entry.name, held_out.tobytes())) not in prepared_fits:
                prepared_fits.clear()
                prepared_fits[key] = entry.streaming.prepare_fit(GraphSnapshot.from_state(state).build_training_data())
            prediction = collect_batch_prediction(Engine(state, prepared_fits[key](settings, 1)))
        else:
            prediction = predict_batch(request.model, state, settings)
        return _ModelRun(prediction, settings, len(state.labels), time.perf_counter() - start_time)


def _compute_scores(run: _ModelRun, state: GraphState, scored: Longs, classes: list[str]) -> trial_schema.TrialScores:
    """Score `run` on the nodes `scored`. The classes of `state` are a subset of `classes`."""
    class_columns = {name: column for column, name in enumerate(classes)}
    truth = np.array([class_columns[state.labels[node]] for node in scored.tolist()], np.int32)
    probabilities = np.zeros((len(scored), len(classes)), np.float32)
    probabilities[:, [class_columns[name] for name in select_classes(state)]] = run.prediction.probabilities[scored]
    evaluation = EvaluationRun(truth, probabilities, run.prediction.has_evidence[scored], run.seconds)
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusion, (truth, evaluation.decide_classes(classes, run.settings)), 1)
    metrics, bins = compute_run_metrics(evaluation, classes, run.settings), compute_calibration_bins(evaluation)
    return trial_schema.TrialScores(
        known=run.training_label_count,
        held_out=len(scored),
        accuracy=metrics.accuracy,
        macro_f1=metrics.macro_f1,
        calibration_error=metrics.calibration_error,
        confusion=confusion.tolist(),
        calibration=[trial_schema.TrialCalibrationBin(item.confidence, item.accuracy, item.count) for item in bins],
        seconds=run.seconds,
    )


def _build_predictions(
    prediction: BatchPrediction, state: GraphState, node_ids: list[str], held_out: set[int]
) -> dict[str, TrialPrediction]:
    nodes, results = find_node_indices(state, node_ids), {}
    nodes = nodes[state.classified[nodes]]
    predicted_labels = choose_labels(prediction.probabilities[nodes], select_classes(state), state.settings)
    entropies = compute_normalized_entropies(prediction.probabilities[nodes])
    for node, predicted, entropy in zip(nodes.tolist(), predicted_labels, entropies, strict=True):
        label = state.labels.get(node)
        if label is not None and node not in held_out:
            results[state.nodes.ids[node]] = TrialPrediction(label, 0.0, True, None)
        else:
            # The scores count the prior's class as the prediction of a held-out node without evidence.
            has_prediction = prediction.has_evidence[node] or node in held_out
            results[state.nodes.ids[node]] = TrialPrediction(
                predicted if has_prediction else None, entropy, False, label
            )
    return results
