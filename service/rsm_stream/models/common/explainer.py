"""The explainer that works for any model, and the parts that explainers share."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from rsm_stream.explanations import Neighbour
from rsm_stream.graph.adjacency import extract_csr_rows
from rsm_stream.models.base import ExplainerContext, LeaveOneOutPrediction, build_class_indices, encode_labels
from rsm_stream.numeric.arrays import Ints, find_top_indices, round_to_float32_precision

_MAX_EDGE_COUNT = 20_000  # read per node


class NeighbourVoteExplainer:
    """Explains a model whose score is not additive, and which does not score labelled nodes."""

    def __init__(self, context: ExplainerContext) -> None:
        self._context, self._state = context, context.state

    def predict_leave_one_out(self, nodes: Ints, approximate: bool = False) -> LeaveOneOutPrediction:
        emitted, is_labelled = self._context.emitted, self._state.labelled[nodes]
        result = LeaveOneOutPrediction(emitted.probabilities[nodes], emitted.is_predicted(nodes))
        result.probabilities[is_labelled], result.has_evidence[is_labelled] = self._count_votes(nodes[is_labelled])
        return result

    def explain_prediction(self, node: int, favoured: int, versus: int, max_reason_count: int) -> dict[str, Any]:
        name, labelled = self._state.settings.model, self._state.labelled
        edges = self._gather_rows(np.array([node]))
        priorities = edges.data / (edges.data.max(initial=0) or 1) + labelled[edges.indices]
        top = find_top_indices(priorities, max_reason_count)
        return {
            "neighbours": build_neighbour_reasons(self._context, node, edges.indices[top], [None] * len(top)),
            "note": f"{name} does not score labelled nodes, so this prediction is the labelled neighbours' vote."
            if labelled[node]
            else f"The score of {name} is not additive, so neighbours are listed by edge weight, labelled first.",
        }

    def _gather_rows(self, nodes: Ints) -> sp.csr_array:
        graph = self._state.adjacency.neighbours
        return extract_csr_rows(graph, nodes.astype(np.int64), self._state.row_count, _MAX_EDGE_COUNT)

    def _count_votes(self, nodes: Ints) -> LeaveOneOutPrediction:
        """Each labelled neighbour votes with its edge weight, and the prior has one vote of the mean weight."""
        model, edges = self._context.model, self._gather_rows(nodes).tocoo()
        classes = encode_labels(edges.col, self._state.labels, build_class_indices(model.classes))
        rows, weights, classes = edges.row[classes >= 0], edges.data[classes >= 0], classes[classes >= 0]
        votes = np.zeros((len(nodes), len(model.classes)))
        np.add.at(votes, (rows, classes), weights)
        counts = np.bincount(rows, minlength=len(nodes))[:, None]
        probabilities = (counts * votes / np.maximum(votes.sum(1, keepdims=True), 1e-30) + model.prior) / (counts + 1)
        return LeaveOneOutPrediction(probabilities.astype(np.float32), counts[:, 0] > 0)


class NonRelationalExplainer(NeighbourVoteExplainer):
    """The variant for a model that reads no neighbours."""

    def explain_prediction(self, node: int, favoured: int, versus: int, max_reason_count: int) -> dict[str, Any]:
        if self._state.labelled[node]:
            return super().explain_prediction(node, favoured, versus, max_reason_count)
        name = self._state.settings.model
        return {"note": f"{name} reads no neighbours, and its score is not additive over features."}


def build_neighbour_reasons(
    context: ExplainerContext, node: int, neighbours: Ints, weights: list[float] | list[None]
) -> list[Neighbour]:
    """Describe the `neighbours` of `node`, whose contributions to the explained log odds are `weights`."""
    ids, labels = context.state.nodes.ids, context.state.labels
    slots = context.state.adjacency.neighbours.get_slots(node)
    slots = slots[np.isin(slots["neighbour"], neighbours)]
    reasons, predicted_labels = [], context.emitted.get_labels(neighbours)
    for other, predicted, weight in zip(neighbours.tolist(), predicted_labels, weights, strict=True):
        edge_weight = round_to_float32_precision(slots["weight"][slots["neighbour"] == other].sum(dtype=np.float64))
        reasons.append(Neighbour(ids[other], labels.get(other, predicted), other in labels, edge_weight, weight))
    return reasons
