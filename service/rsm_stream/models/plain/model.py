"""Fits the plain model. Its last iteration is frozen, so that it can be repeated for any node of a changed graph."""

from typing import Any

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from rsm_stream.graph.structure import TRIANGLES_COLUMN
from rsm_stream.models.plain import algorithm
from rsm_stream.models.plain.algorithm import InferenceResult, InitialBeliefs, PreparedGraph
from rsm_stream.models.plain.attributes import AttributeEncoder
from rsm_stream.models.plain.features import FeatureNormaliser
from rsm_stream.models.plain.sampling import NodeSample
from rsm_stream.models.plain.search import search_hyperparameters
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.numeric.arrays import Flags, Floats, Hashes, Ints
from rsm_stream.numeric.parallel import fill_in_chunks
from rsm_stream.settings import GraphSettings


class IterationSnapshot(Struct, frozen=True):
    """Each node's input to the last iteration. The final row is the default for nodes added later."""

    id_hashes: Hashes = field(name="id_hashes")  # sorted, and one shorter than the rest
    beliefs: NDArray[np.float16] = field(name="beliefs")
    belief_ratios: NDArray[np.float16] = field(name="leans")  # beliefs over priors: the earlier iterations' effect
    hard_labels: Ints = field(name="votes")  # the class of a promoted node, or -1
    sample_indices: Ints = field(name="places")  # in the sample, or -1
    graphlet_counts: Floats = field(name="counts")  # excluding the triangles that can be counted locally


class PlainModel(Struct, frozen=True):
    id: int = field(name="id")
    classes: list[str] = field(name="classes")
    prior: Floats = field(name="prior")
    settings: GraphSettings = field(name="settings")  # with the values that the search chose
    iteration_count: int = field(name="iterations")  # that ran
    attribute_encoder: AttributeEncoder = field(name="attributes")
    normaliser: FeatureNormaliser = field(name="normalisation")
    sample: NodeSample = field(name="sample")
    last_iteration: IterationSnapshot = field(name="memory")


def predict_plain(data: MatrixTrainingData, settings: GraphSettings) -> tuple[Floats, Flags]:
    """Return each row's probabilities, and whether it has evidence. A row without evidence gets the class prior."""
    if len(data.classes) < 2 or not data.alive.any():
        return np.ones((len(data.alive), len(data.classes)), np.float32), np.zeros_like(data.alive)
    result = _run_inference(data, settings)[2]
    return result.probabilities, result.has_evidence


def fit_plain_model(data: MatrixTrainingData, settings: GraphSettings, model_id: int) -> PlainModel:
    """Fit on `data`, which must have at least two classes, searching the fields of `settings` that are None."""
    graph, initial, result = _run_inference(data, settings)
    return PlainModel(
        id=model_id,
        classes=data.classes,
        prior=initial.class_prior,
        settings=result.last_iteration.settings,
        iteration_count=result.iteration_count,
        attribute_encoder=graph.attributes,
        normaliser=result.normalisation,
        sample=result.last_iteration.sample,
        last_iteration=_build_snapshot(graph, initial, result),
    )


def _run_inference(
    data: MatrixTrainingData, settings: GraphSettings
) -> tuple[PreparedGraph, InitialBeliefs, InferenceResult]:
    graph = PreparedGraph(data, settings)
    initial = InitialBeliefs.from_labels(graph, data.labels)
    return graph, initial, algorithm.run_iterations(graph, initial, search_hyperparameters(graph, initial, settings))


def _build_snapshot(graph: PreparedGraph, initial: InitialBeliefs, result: InferenceResult) -> IterationSnapshot:
    nodes, state, settings = graph.nodes, result.last_iteration.state, result.last_iteration.settings
    beliefs, hard_labels = state.beliefs[nodes], state.hard_labels[nodes]
    ratios = beliefs / algorithm.compute_priors(initial.propagated_beliefs[nodes], initial.class_prior, settings)
    # Labels are read from the live graph, so one that is retracted must leave no trace here.
    is_given = initial.labels[nodes] >= 0
    beliefs[is_given], ratios[is_given], hard_labels[is_given] = initial.class_prior, 1, -1
    counts = np.zeros((len(nodes), 0), np.float32)
    if settings.graphlets:
        counts = graph.graphlet_counts[nodes]
        local, count_triangles = np.empty(len(nodes), np.float32), graph.graph.count_non_hub_triangles
        counts[:, TRIANGLES_COLUMN] -= fill_in_chunks(local, nodes, count_triangles, settings.threads)
    return IterationSnapshot(
        id_hashes=graph.id_hashes,
        beliefs=_append_row(beliefs, initial.class_prior).astype(np.float16),
        belief_ratios=_append_row(ratios / ratios.max(1, keepdims=True), 1).astype(np.float16),
        hard_labels=_append_row(hard_labels, -1),
        sample_indices=_append_row(result.last_iteration.sample_indices[nodes], -1),
        graphlet_counts=_append_row(counts, 0),
    )


def _append_row(table: NDArray[Any], last_row: Floats | int) -> NDArray[Any]:
    return np.concatenate([table, np.full((1, *table.shape[1:]), last_row, table.dtype)])
