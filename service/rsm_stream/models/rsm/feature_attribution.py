"""The parts of a default-model explanation that come from features: attributions and similar nodes."""

from typing import Literal

import numpy as np
import scipy.sparse as sp

from rsm_stream.explanations import Feature, SimilarNode
from rsm_stream.graph.features import FeatureColumn, FeatureRows
from rsm_stream.graph.state import GraphState
from rsm_stream.models.common.scaling import find_column_indices
from rsm_stream.models.rsm.model import CHANNEL_COUNT, STRUCTURAL_FEATURE_COUNT, RsmModel
from rsm_stream.models.rsm.scorer import MessagePassingScorer
from rsm_stream.numeric.arrays import Floats, Longs, find_top_indices, round_to_float32_precision

_MAX_NEIGHBOUR_COUNT = 1_000
_MAX_CANDIDATE_COUNT = 1_000
_SOURCES: tuple[Literal["node"], Literal["neighbours"]] = ("node", "neighbours")


def compute_feature_attributions(
    state: GraphState,
    scorer: MessagePassingScorer,
    node: int,
    edges: sp.csr_array,
    readout: Floats,
    contrast: Floats,
    max_count: int,
) -> list[Feature]:
    """Return up to `max_count` features of `node` or its neighbours, by absolute contribution.

    `edges` is the node's row of transformed weights, and `readout` its readout features. `contrast` maps logits to the
    log odds to explain.
    """
    model, degrees = scorer.model, scorer.node_states["weighted_degree"]
    if not model.scaler.columns:
        return []
    sampled = find_top_indices(edges.data, _MAX_NEIGHBOUR_COUNT)
    neighbours, edge_weights = edges.indices[sampled], edges.data[sampled].astype(np.float64)
    rows = state.features.select_rows([node, *neighbours.tolist()])
    scaled = model.scaler.transform(rows)

    # Each row's coefficient after one hop of smoothing, and after two hops through this node or through itself.
    norms = (degrees[[node, *neighbours]] + 1) ** -0.5
    one_hop = norms[0] * norms * np.append(1, edge_weights)
    two_hops = one_hop * (one_hop[0] + norms**2)
    two_hops[0] = one_hop[0] ** 2 + np.square(edges.data * norms[0]) @ (1 / (degrees[edges.indices] + 1))
    w0, w1, w2 = (model.projection.reshape(-1, 3, len(contrast)) @ contrast).T
    own_weight, hop_weight, _ = model.channel_weights
    node_weights = own_weight * w0 + hop_weight * (one_hop[0] * w1 + two_hops[0] * w2)
    neighbour_weights = hop_weight * (one_hop[1:] @ scaled[1:] * w1 + two_hops[1:] @ scaled[1:] * w2)
    # Extrapolate from the sampled neighbours to all.
    neighbour_weights = neighbour_weights * edges.data.sum() / (edge_weights.sum() or 1)
    weights = np.stack([scaled[:1].toarray()[0] * node_weights, neighbour_weights])
    weights[:, : model.kernel_attribute_count] += _compute_kernel_attributions(model, readout, contrast)

    top = find_top_indices(np.abs(weights).ravel(), min(max_count, int(np.count_nonzero(weights))))
    sources, column_ids = np.divmod(top, weights.shape[1])
    column_ids, indices = np.unique(column_ids, return_inverse=True)
    columns = [model.scaler.columns[column_id] for column_id in column_ids.tolist()]
    raw_values = _gather_raw_values(rows, columns)
    values = raw_values[0], edge_weights @ raw_values[1:] / (edge_weights.sum() or 1)
    names = list(map(_format_column_name, columns))
    return [
        Feature(names[index], _SOURCES[source], *map(round_to_float32_precision, (values[source][index], weight)))
        for source, index, weight in zip(sources.tolist(), indices.tolist(), weights.ravel()[top], strict=True)
    ]


def _format_column_name(column: FeatureColumn) -> str:
    name, part = column
    if part is None:
        return name
    return f"{name}={part}" if isinstance(part, str) else f"{name or 'features'}[{part}]"


def _compute_kernel_attributions(model: RsmModel, readout: Floats, contrast: Floats) -> Floats:
    """Return (2, attributes): the loss in log odds if the node's value, or its neighbours', were the centre."""
    attribute_count = model.kernel_attribute_count
    if model.kernel_expansion is None or not attribute_count:
        return np.zeros((2, 0), np.float32)
    columns = CHANNEL_COUNT * len(contrast) + STRUCTURAL_FEATURE_COUNT + np.arange(2 * attribute_count)
    perturbed = np.repeat(readout, len(columns), axis=0)
    perturbed[np.arange(len(columns)), columns] = model.kernel_expansion.landmarks.centre[columns]
    differences = model.kernel_expansion.compute_logits(readout) - model.kernel_expansion.compute_logits(perturbed)
    return (differences @ contrast).reshape(2, attribute_count)


def _gather_raw_values(rows: FeatureRows, columns: list[FeatureColumn]) -> Floats:
    """Return the unscaled values as (rows, columns), with 0 for a missing one."""
    indices = find_column_indices(rows, {column: index for index, column in enumerate(columns)})
    entries = np.flatnonzero(indices[rows.indices] >= 0)
    values = np.zeros((len(rows.indptr) - 1, len(columns)), np.float32)
    values[np.searchsorted(rows.indptr, entries, "right") - 1, indices[rows.indices[entries]]] = rows.values[entries]
    return values


def find_similar_nodes(
    state: GraphState, model: RsmModel, node: int, readout: Floats, max_count: int
) -> list[SimilarNode]:
    """Return up to `max_count` labelled nodes that are most similar to `node`.

    Only the similarity is reported. The kernel coefficients are solved jointly, and those of similar landmarks are
    large and cancel, so a single one would mislead.
    """
    candidates, id_hashes = np.flatnonzero(state.labelled[: state.row_count]), state.nodes.id_hashes
    candidates = candidates[candidates != node]
    if model.kernel_expansion:
        landmarks = model.kernel_expansion.landmarks
        candidates = candidates[np.isin(id_hashes[candidates], landmarks.id_hashes)]
        indices = (id_hashes[candidates, None] == landmarks.id_hashes).argmax(1)
        similarities = landmarks.compute_similarities(readout)[0, indices]
    else:
        candidates = candidates[find_top_indices(id_hashes[candidates].astype(np.float64), _MAX_CANDIDATE_COUNT)]
        cosines = _compute_cosines(state, model, node, candidates)
        candidates, similarities = candidates[cosines > 0], cosines[cosines > 0]
    top = find_top_indices(similarities, max_count)
    return [
        SimilarNode(state.nodes.ids[candidate], state.labels[candidate], round_to_float32_precision(similarity))
        for candidate, similarity in zip(candidates[top].tolist(), similarities[top], strict=True)
    ]


def _compute_cosines(state: GraphState, model: RsmModel, node: int, candidates: Longs) -> Floats:
    scaled = model.scaler.transform(state.features.select_rows([node, *candidates.tolist()]))
    norms = np.sqrt((scaled * scaled).sum(1)) + 1e-12
    return np.asarray(scaled[1:] @ scaled[:1].toarray()[0] / (norms[1:] * norms[0]), np.float32)
