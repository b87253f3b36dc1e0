"""Decomposes the default model's score. The formulas in `models.rsm.model` are sums, so the contributions add up."""

from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from rsm_stream.explanations import Channel, ChannelName
from rsm_stream.graph.queries import gather_slots
from rsm_stream.graph.state import GraphState
from rsm_stream.models import base
from rsm_stream.models.common import label_propagation
from rsm_stream.models.common.explainer import build_neighbour_reasons
from rsm_stream.models.common.id_tables import look_up_rows
from rsm_stream.models.common.label_propagation import BELIEF_MASS_SMOOTHING, DAMPING, propagate_labels
from rsm_stream.models.rsm.feature_attribution import compute_feature_attributions, find_similar_nodes
from rsm_stream.models.rsm.message_passing import BELIEF_SEGMENT, FIRST_HOP_SEGMENT, SECOND_HOP_SEGMENT
from rsm_stream.models.rsm.relations import build_relation_index
from rsm_stream.models.rsm.scorer import MessagePassingScorer
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs, find_top_indices, round_to_float32_precision

_MAX_NEIGHBOUR_COUNT = 20_000  # for a hub: the labelled ones, then those with the largest edge weights
_MAX_EDGE_COUNT, _MAX_HOP_COUNT = 20_000, 12  # bound the subgraph in which self-influence is computed
_PROPAGATION_TOLERANCE = 1e-5
_SAFETY_FACTOR = 1.01  # overestimates self-influence, so that no rounding remainder counts as evidence
_IN_SAMPLE_NOTE = "The model may have been fitted with this label, which makes it slower to doubt it."
_OUT_OF_FOLD_NOTE = (
    "Its own and neighbourhood channels are as the last fit scored them without this label; its features are not."
)


class _Score(NamedTuple):
    """The scores of nodes, with the influence of each one's own label removed from its neighbours' beliefs."""

    logits: dict[str, Floats]  # (nodes, classes) by channel
    features: Floats
    evidence: Floats
    belief_gains: Doubles  # collective logits per unit of a neighbour's belief and of edge weight
    is_out_of_fold: Flags  # whether the fit's out-of-fold logits replace the current ones
    self_logits: Floats  # (nodes, classes) what that replacement removed from the neighbourhood channel


class RsmExplainer:
    def __init__(self, context: base.ExplainerContext, scorer: MessagePassingScorer) -> None:
        self._context, self._state, self._scorer, self._model = context, context.state, scorer, scorer.model
        self._self_influence, self._k = SelfInfluence(context.state, scorer), len(scorer.model.classes)
        self._get_edges_and_influences = cache(self._compute_edges_and_influences)

    def predict_leave_one_out(self, nodes: Ints, approximate: bool = False) -> base.LeaveOneOutPrediction:
        if approximate:
            edges = self._self_influence.gather_weighted_rows(nodes)
            edges.data *= self._self_influence.compute_one_hop(edges)
            total_influence = edges.sum(1)
        else:
            rows = map(self._get_edges_and_influences, nodes.tolist())
            total_influence = np.array([edges.data @ influences for edges, influences in rows])
        score = self._compute_score(nodes, total_influence)
        probabilities = np.asarray(sum(score.logits.values()), np.float32)
        base.to_probabilities(probabilities, np.log(self._model.prior), score.evidence)
        return base.LeaveOneOutPrediction(probabilities, score.evidence.astype(np.float64) > base.NO_EVIDENCE_THRESHOLD)

    def explain_prediction(self, node: int, favoured: int, versus: int, max_reason_count: int) -> dict[str, Any]:
        model, (edges, influences) = self._model, self._get_edges_and_influences(node)
        score = self._compute_score(np.array([node], np.int32), np.array([edges.data @ influences]))
        odds = np.zeros(self._k, np.float32)
        odds[[favoured, versus]] = 1, -1
        contrast = base.compute_evidence_weight(float(score.evidence[0])) * odds  # low evidence shrinks to the prior
        weights = {name: float(logits[0] @ contrast) for name, logits in score.logits.items()}
        baseline = weights.pop("bias") + float(np.log(model.prior) @ (odds - contrast))
        if model.kernel_expansion:
            # It is fitted with an intercept, so only its difference from the mean over the landmarks is meaningful.
            landmarks = model.kernel_expansion.landmarks
            gram = landmarks.similarity.compute_pairwise(landmarks.descriptors, landmarks.descriptors)
            mean_logits = gram.mean(0) @ model.kernel_expansion.coefficients
            weights["similarity"] -= float(mean_logits @ contrast)
            baseline += float(mean_logits @ contrast)

        priorities = edges.data / edges.data.max(initial=1e-30) + self._state.labelled[edges.indices]
        sampled = find_top_indices(priorities, _MAX_NEIGHBOUR_COUNT)
        neighbours, edge_weights = edges.indices[sampled], edges.data[sampled]
        belief_gain = float(score.belief_gains[0])
        contributions = edge_weights * self._attribute_to_messages(
            neighbours, node, influences[sampled], belief_gain, contrast
        )
        contributions += self._attribute_to_relations(neighbours, node, contrast)
        # The node's own label returns over each edge in proportion to the squared weight.
        squared_norm = np.square(edges.data, dtype=float).sum() or 1
        contributions -= (score.self_logits[0] @ contrast) * edge_weights**2 / squared_norm
        top = find_top_indices(np.abs(contributions), max_reason_count)
        label_note = _OUT_OF_FOLD_NOTE if score.is_out_of_fold[0] else _IN_SAMPLE_NOTE
        notes = [label_note] if self._state.labelled[node] else []
        if len(sampled) < edges.nnz:
            notes.append(f"Of its {edges.nnz:,} neighbours, {len(sampled):,} were considered for the list.")
        rounded = list(map(round_to_float32_precision, contributions[top]))
        return {
            "baseline": round_to_float32_precision(baseline),
            "channels": _build_channels(weights),
            "neighbours": build_neighbour_reasons(self._context, node, neighbours[top], rounded),
            "similar": find_similar_nodes(self._state, model, node, score.features, max_reason_count),
            "features": compute_feature_attributions(
                self._state, self._scorer, node, edges, score.features, contrast, max_reason_count
            ),
            "note": " ".join(notes) or None,
        }

    def _compute_edges_and_influences(self, node: int) -> tuple[sp.csr_array, Floats]:
        edges = self._self_influence.gather_weighted_rows(np.array([node]))
        if (label := self._scorer.node_states["label"][node]) < 0:
            return edges, np.zeros(edges.nnz, np.float32)
        beliefs = self._scorer.message_state.last_message[:, self._scorer.get_segment_slice(BELIEF_SEGMENT)]
        return edges, np.minimum(self._self_influence.compute_multi_hop(node, edges), beliefs[edges.indices, label])

    def _compute_score(self, nodes: Ints, total_influence: Doubles) -> _Score:
        """`total_influence` is the part of each node's aggregated belief that comes from its own label."""
        model, scorer, records = self._model, self._scorer, self._scorer.node_states[nodes]
        logits = scorer.compute_channel_logits(nodes)
        _, features, _, evidence = scorer.compute_readout(nodes)
        damped_mean = DAMPING / np.where(records["weighted_degree"] > 1e-30, records["weighted_degree"], np.inf)
        beliefs = damped_mean[:, None] * scorer.message_state.aggregate[nodes, scorer.get_segment_slice(BELIEF_SEGMENT)]
        evidence -= beliefs.sum(1)
        own_class = np.arange(len(nodes)), records["label"]
        beliefs[own_class] -= np.minimum(damped_mean * total_influence, beliefs[own_class])
        # Without its label, the node's own belief would feed back along the same paths.
        gains = 1 / (1 - damped_mean * total_influence)
        beliefs *= gains[:, None]
        evidence += beliefs.sum(1)
        collective = label_propagation.compute_collective_logits(beliefs.astype(np.float32), model.prior)
        features[:, 2 * self._k : 3 * self._k] = collective
        logits["collective"] = model.channel_weights[2] * collective
        id_hashes = self._state.nodes.id_hashes[nodes]
        out_of_fold = look_up_rows(model.out_of_fold_hashes, model.out_of_fold_logits, id_hashes)
        is_out_of_fold, in_sample = out_of_fold.any(1) & (records["label"] >= 0), logits["neighbourhood"]
        features[is_out_of_fold, : 2 * self._k] = out_of_fold[is_out_of_fold]
        for channel, name in enumerate(("own", "neighbourhood")):
            logits[name] = model.channel_weights[channel] * features[:, channel * self._k : (channel + 1) * self._k]
        if model.kernel_expansion:
            logits["similarity"] = model.kernel_expansion.compute_logits(features)
        belief_gains = gains * damped_mean / (beliefs.sum(1) + BELIEF_MASS_SMOOTHING)
        return _Score(logits, features, evidence, belief_gains, is_out_of_fold, in_sample - logits["neighbourhood"])

    def _attribute_to_messages(
        self, neighbours: Ints, node: int, influences: Floats, belief_gain: float, contrast: Floats
    ) -> Floats:
        """Return the contribution of each neighbour's message to the log odds, per unit of edge weight."""
        model, scorer, segments = self._model, self._scorer, (FIRST_HOP_SEGMENT, SECOND_HOP_SEGMENT, BELIEF_SEGMENT)
        record, messages = scorer.node_states[node], scorer.message_state.last_message[neighbours]
        first_hop, second_hop, beliefs = (messages[:, scorer.get_segment_slice(segment)] for segment in segments)
        norm = (record["weighted_degree"] + 1) ** -0.5
        smoothed = norm * second_hop + norm**3 * first_hop
        beliefs[:, record["label"]] -= influences
        collective = belief_gain * (beliefs - beliefs.sum(1, keepdims=True) * model.prior)
        logits = model.channel_weights[1] * smoothed + model.channel_weights[2] * collective
        return np.asarray(logits @ contrast, np.float32)

    def _attribute_to_relations(self, neighbours: Ints, node: int, contrast: Floats) -> Floats:
        """Return the contribution of each neighbour's class through the relation channel, without the edge counts."""
        state = self._state
        if (channel := self._model.relation_channel) is None:
            return np.zeros(len(neighbours), np.float32)
        slots = state.adjacency.neighbours.get_slots(node)
        columns = build_relation_index(channel.relations, state.edge_types.by_name).indices[slots["relation"]]
        is_used = (columns >= 0) & (slots["weight"] > 0)
        entries = np.ones(is_used.sum(), np.float32), (slots["neighbour"][is_used], columns[is_used])
        edges = sp.csr_array(entries, shape=(state.row_count, len(channel.relations)))
        labels = self._scorer.node_states["label"][neighbours]
        messages = channel.compute_messages(state.nodes.id_hashes[neighbours], labels, self._model.prior)
        weights = channel.coefficients[:, -self._k :] @ contrast / np.sqrt(edges.sum(0) + 1)[:, None]
        return np.asarray((edges[neighbours] @ weights * messages).sum(1), np.float32)


def _build_channels(weights: dict[str, float]) -> list[Channel]:
    total = sum(map(abs, weights.values())) or 1
    ordered = sorted(weights.items(), key=lambda item: -abs(item[1]))
    return [
        Channel(cast(ChannelName, name), *map(round_to_float32_precision, (weight, abs(weight) / total)))
        for name, weight in ordered
    ]


class SelfInfluence:
    """Computes how much of the beliefs of a labelled node's neighbours comes from the node's own label."""

    def __init__(self, state: GraphState, scorer: MessagePassingScorer) -> None:
        self._state, self._node_states = state, scorer.node_states
        self._scales = scorer.model.edge_weight_transform.build_scales(state.edge_types.by_name)

    def gather_weighted_rows(self, nodes: Ints | Longs) -> sp.csr_array:
        """Return the rows of `nodes` in the matrix of transformed edge weights."""
        row_indices, slots = gather_slots(self._state.adjacency.neighbours, nodes)
        indptr = np.searchsorted(row_indices, np.arange(len(nodes) + 1))
        arrays = (self._scales.transform_slots(slots), np.ascontiguousarray(slots["neighbour"]), indptr)
        edges = sp.csr_array(arrays, shape=(len(nodes), self._state.row_count))
        edges.sum_duplicates()
        return edges

    def compute_one_hop(self, edges: sp.csr_array) -> Floats:
        """For each entry in the rows `edges` of labelled nodes, return the belief that flowed directly along it."""
        degrees, labels = self._node_states["weighted_degree"][edges.indices], self._node_states["label"][edges.indices]
        return np.where(labels < 0, DAMPING * edges.data / np.maximum(degrees, 1e-30), 0).astype(np.float32)

    def compute_multi_hop(self, node: int, edges: sp.csr_array) -> Floats:
        """Like `compute_one_hop` for one `node`, but over all paths within a bounded subgraph around it."""
        nearby = self._find_nearby_unlabelled(edges.indices)
        rows = self.gather_weighted_rows(nearby)
        # The last two columns are the node itself and a sink for all other path ends.
        columns = np.where(rows.indices == node, len(nearby), len(nearby) + 1).astype(np.int32)
        is_inside = np.isin(rows.indices, nearby)
        columns[is_inside] = np.searchsorted(nearby, rows.indices[is_inside])
        indptr = np.append(rows.indptr, [rows.nnz] * 2).astype(np.int32)
        local = sp.csr_array((rows.data, columns, indptr), shape=(len(nearby) + 2,) * 2)
        clamped_nodes, clamped_values = len(nearby) + np.arange(2), np.array([[1], [0]], np.float32)
        beliefs = propagate_labels(local, clamped_nodes, clamped_values, _PROPAGATION_TOLERANCE)[:, 0]
        influences, is_nearby = self.compute_one_hop(edges), np.isin(edges.indices, nearby)
        influences[is_nearby] = _SAFETY_FACTOR * beliefs[np.searchsorted(nearby, edges.indices[is_nearby])]
        return influences

    def _find_nearby_unlabelled(self, frontier: Ints) -> Ints:
        """Return sorted nodes. Those of low degree have priority, since they return the most influence."""
        degrees, visited, edge_budget = self._state.adjacency.neighbours.degrees, frontier[:0], _MAX_EDGE_COUNT
        for _ in range(_MAX_HOP_COUNT):
            frontier = frontier[:_MAX_EDGE_COUNT]
            frontier = np.setdiff1d(frontier[self._node_states["label"][frontier] < 0], visited)
            frontier = frontier[np.argsort(degrees[frontier], kind="stable")]
            if not len(frontier := frontier[np.cumsum(degrees[frontier]) <= edge_budget]):
                break
            visited, edge_budget = np.append(visited, frontier), edge_budget - int(degrees[frontier].sum())
            frontier = self.gather_weighted_rows(frontier).indices
        return np.sort(visited)
