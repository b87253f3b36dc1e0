"""Read-only queries on an engine: explanations, doubtful labels and active-learning suggestions."""

from typing import Any

import numpy as np

from rsm_stream.engine.decisions import choose_labels
from rsm_stream.engine.engine import Engine
from rsm_stream.explanations import DoubtfulLabel, Explanation, NotClassifiedError, Suggestion
from rsm_stream.graph.adjacency import extract_csr_rows
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.models import registry
from rsm_stream.models.base import Explainer, ExplainerContext, build_class_indices, encode_labels
from rsm_stream.numeric.arrays import find_top_indices, round_to_float32_precision

MAX_LIST_LENGTH = 1_000
_SCREENING_CHUNK_SIZE = 4_096
_MAX_CANDIDATE_COUNT = 5_000
_MAX_EDGE_COUNT = 200  # read per candidate
_NEIGHBOUR_DISCOUNT = 0.3  # the fraction of a node's uncertainty that remains once a neighbour is suggested


def explain_node(engine: Engine, node_id: str, max_reason_count: int = 10) -> Explanation:
    """Explain the current prediction of `node_id`, with up to `max_reason_count` reasons of each kind.

    Raises:
        NotClassifiedError: If there is no such node, or its type is not in `predict_types`.
    """
    validate_list_length(max_reason_count)
    state, classes = engine.state, engine.model.classes
    nodes = state.nodes.find_nodes([node_id])
    if (node := int(nodes[0])) == UNKNOWN_NODE:
        raise NotClassifiedError(f"there is no node {node_id!r:.200}")
    if not state.classified[node]:
        raise NotClassifiedError(f"node {node_id!r:.200} is not classified: its type is not one of predict_types")

    given, label, probabilities, has_evidence = state.labels.get(node), None, {}, False
    reasons: dict[str, Any] = {"note": "Fewer than two classes are known."}
    if classes:
        explainer = _create_explainer(engine)
        matrix, (has_evidence,) = explainer.predict_leave_one_out(nodes)
        probabilities = dict(zip(classes, matrix[0].astype(float).round(6).tolist(), strict=True))
        reasons = {"note": "No evidence bears on this node" + ("." if given is None else " but its own label.")}
    if has_evidence:
        (label,) = choose_labels(matrix, classes, state.settings)
        favoured = label or classes[matrix[0].argmax()]
        alternatives = [given] if given in probabilities and given != favoured else set(classes) - {favoured}
        versus = max(sorted(alternatives), key=lambda name: matrix[0, classes.index(name)])
        reasons = explainer.explain_prediction(node, classes.index(favoured), classes.index(versus), max_reason_count)
        reasons |= {"favoured": favoured, "versus": versus}
    return Explanation(
        id=node_id,
        basis="given" if given is not None else "predicted" if has_evidence else "none",
        given_label=given,
        label=label,
        probabilities=probabilities,
        degree=int(state.adjacency.neighbours.degrees[node]),
        model_id=engine.model.id,
        **reasons,
    )


def find_doubtful_labels(engine: Engine, n: int = 10) -> list[DoubtfulLabel]:
    """Return up to `n` labelled nodes for which the model predicts another class, least probable label first."""
    validate_list_length(n)
    state, classes, explainer = engine.state, engine.model.classes, _create_explainer(engine)
    nodes = np.flatnonzero(state.labelled[: state.row_count] & state.classified[: state.row_count]).astype(np.int32)
    given = encode_labels(nodes, state.labels, build_class_indices(classes))
    nodes, given = nodes[given >= 0], given[given >= 0]
    given_probabilities, top_classes, confidences = np.ones(len(nodes)), given.copy(), np.ones(len(nodes))
    for start in range(0, len(nodes), _SCREENING_CHUNK_SIZE):
        chunk = nodes[start : start + _SCREENING_CHUNK_SIZE]
        matrix, has_evidence = explainer.predict_leave_one_out(chunk, approximate=True)
        matrix, indices = matrix[has_evidence], start + np.flatnonzero(has_evidence)
        given_probabilities[indices] = matrix[np.arange(len(matrix)), given[indices]]
        top_classes[indices], confidences[indices] = matrix.argmax(1), matrix.max(1)
    doubtful = np.flatnonzero(given_probabilities < confidences)
    return [
        DoubtfulLabel(
            id=state.nodes.ids[nodes[index]],
            given_label=classes[given[index]],
            given_probability=round_to_float32_precision(given_probabilities[index]),
            label=classes[top_classes[index]],
            confidence=round_to_float32_precision(confidences[index]),
        )
        for index in doubtful[find_top_indices(-given_probabilities[doubtful], n)]
    ]


def _create_explainer(engine: Engine) -> Explainer:
    context = ExplainerContext(engine.state, engine.model, engine.emitter)
    spec = registry.get_spec_of_model(engine.model, engine.state.settings.model)
    return spec.create_explainer(context, engine.scorer)


def suggest_nodes_to_label(engine: Engine, n: int = 10) -> list[Suggestion]:
    """Return up to `n` unlabelled nodes whose labels would be most informative, best first.

    Each is uncertain, has uncertain neighbours, and is far from the earlier suggestions. Only emitted predictions are
    read, so this works for every model.
    """
    validate_list_length(n)
    state, row_count = engine.state, engine.state.row_count
    is_candidate = state.classified[:row_count] & ~state.labelled[:row_count]
    degrees = state.adjacency.neighbours.degrees[:row_count]
    uncertainties = np.where(is_candidate, 1 - engine.emitter.probabilities[:row_count].max(1, initial=0), 0)
    candidates = np.flatnonzero(is_candidate)
    priorities = uncertainties[candidates] * np.log(2 + degrees[candidates], dtype=np.float32)
    nodes = candidates[find_top_indices(priorities, _MAX_CANDIDATE_COUNT)]

    edges = extract_csr_rows(state.adjacency.neighbours, nodes, row_count, _MAX_EDGE_COUNT)
    # One edge has little influence on a node of high degree.
    edges.data = 1 / np.sqrt(degrees[edges.indices], dtype=np.float32)
    remaining, is_selected, suggestions = uncertainties.copy(), np.zeros(len(nodes), np.bool_), []
    for _ in range(min(n, len(nodes))):
        scores = remaining[nodes] * (1 + edges @ remaining)
        best = int(np.where(is_selected, -1, scores).argmax())
        node, is_selected[best] = int(nodes[best]), True
        remaining[node] = 0
        remaining[edges.indices[edges.indptr[best] : edges.indptr[best + 1]]] *= _NEIGHBOUR_DISCOUNT
        (label,) = engine.emitter.get_labels(nodes[best : best + 1])
        values = round(float(uncertainties[node]), 6), int(degrees[node]), round(float(scores[best]), 6)
        suggestions.append(Suggestion(state.nodes.ids[node], label, *values))
    return suggestions


def validate_list_length(count: int) -> None:
    if not 0 <= count <= MAX_LIST_LENGTH:
        raise ValueError(f"a list can have from 0 to {MAX_LIST_LENGTH:,} entries, not {count}")
