"""The kernel that computes a node's features (see `models.rsm.model`) from its aggregate, and mixes the channels."""

import math
from typing import Any, NamedTuple

import numpy as np

from rsm_stream.models.base import FULL_EVIDENCE_THRESHOLD, UNBOUNDED
from rsm_stream.models.common.label_propagation import BELIEF_MASS_SMOOTHING, DAMPING
from rsm_stream.models.rsm import message_passing
from rsm_stream.models.rsm.message_passing import MessageParameters, MessageState, get_class_block, get_segment
from rsm_stream.models.rsm.model import CHANNEL_COUNT, ONE_HOP_BLOCK, OWN_BLOCK, STRUCTURAL_FEATURE_COUNT, TWO_HOP_BLOCK
from rsm_stream.numeric.arrays import Floats, Ints
from rsm_stream.numeric.jit import inline_kernel, kernel, prefetch

# Above this emit threshold a node is so confident that only a loss of confidence can change its emitted prediction.
CONFIDENT_EMIT_THRESHOLD = 0.7
_MIN_STABLE_MARGIN = 2.0


class Readout(NamedTuple):
    nodes: Ints
    features: Floats  # (nodes, features) the channel logits, then the context features
    logits: Floats  # (nodes, classes) without the corrections
    evidence: Floats  # (nodes,) the belief's mass, plus the share of nodes within two hops that have features


@inline_kernel
def _compute_channel_logits(
    state: MessageState, params: MessageParameters, node: Any, row: Floats, logits: Floats
) -> float:
    """Write the channel logits to `row` and their weighted sum to `logits`, and return the amount of evidence."""
    projected, aggregate = state.projected_features[node], state.aggregate[node]
    norm, inv_degree = message_passing.compute_normalisers(state.node_states[node])
    own_logits = get_class_block(params, projected, OWN_BLOCK)
    one_hop = get_class_block(params, projected, ONE_HOP_BLOCK)
    two_hop = get_class_block(params, projected, TWO_HOP_BLOCK)
    first_hop = get_segment(params, aggregate, message_passing.FIRST_HOP_SEGMENT)
    second_hop = get_segment(params, aggregate, message_passing.SECOND_HOP_SEGMENT)
    neighbourhood, collective = get_class_block(params, row, 1), get_class_block(params, row, 2)
    for c in range(len(logits)):
        row[c] = own_logits[c]
    for c in range(len(logits)):
        self_term = message_passing.compute_self_term(norm, first_hop[c], two_hop[c], one_hop[c])
        neighbourhood[c] = norm * (second_hop[c] + self_term)
    incoming, mass = get_segment(params, aggregate, message_passing.BELIEF_SEGMENT), 0.0
    for c in range(len(logits)):
        mass += DAMPING * inv_degree * incoming[c]
    for c in range(len(logits)):
        collective[c] = (DAMPING * inv_degree * incoming[c] - mass * params.prior[c]) / (mass + BELIEF_MASS_SMOOTHING)
    w0, w1, w2 = params.channel_weights[0], params.channel_weights[1], params.channel_weights[2]
    for c in range(len(logits)):
        logits[c] = params.bias[c] + w0 * own_logits[c] + w1 * neighbourhood[c] + w2 * collective[c]
    flags = get_segment(params, aggregate, message_passing.FEATURE_FLAG_SEGMENT)
    has_edge_evidence = params.has_informative_edges and inv_degree > 0
    return float(mass + projected[-1] + inv_degree * (flags[0] + flags[1]) + has_edge_evidence)


@inline_kernel
def _compute_context_features(state: MessageState, params: MessageParameters, node: Any, context: Floats) -> None:
    record, aggregate = state.node_states[node], state.aggregate[node]
    _, inv_degree = message_passing.compute_normalisers(record)
    degree = get_segment(params, aggregate, message_passing.DEGREE_SEGMENT)
    context[0] = math.log1p(record.weighted_degree)
    context[1], context[2] = inv_degree * degree[0], inv_degree * degree[1]
    projected = state.projected_features[node, 4 * len(params.prior) : -1]
    attributes = context[STRUCTURAL_FEATURE_COUNT:]
    for c in range(len(projected)):
        attributes[c] = projected[c]
    for hops, segment in ((1, message_passing.ATTRIBUTE_SEGMENT), (2, message_passing.MEAN_ATTRIBUTE_SEGMENT)):
        incoming, hop_means = get_segment(params, aggregate, segment), attributes[hops * len(projected) :]
        for c in range(len(incoming)):
            hop_means[c] = inv_degree * incoming[c]


@inline_kernel
def _find_top_class(logits: Floats) -> tuple[int, float]:
    """Return the top class and its margin over the next."""
    top_class, max_logit, second_logit = 0, np.float32(-UNBOUNDED), np.float32(-UNBOUNDED)
    for c in range(len(logits)):
        top_class = c if logits[c] > max_logit else top_class
        max_logit, second_logit = max(max_logit, logits[c]), max(second_logit, min(max_logit, logits[c]))
    return top_class, float(max_logit - second_logit)


@kernel
def fill_readout(state: MessageState, params: MessageParameters, out: Readout, is_scoring: bool) -> int:
    """Fill `out` for those of `out.nodes` that need a full score, moving them to the front, and return their count.

    If `is_scoring`, it updates the node states, and skips a confident node whose margin has shrunk by less than its
    emit threshold. That saves computing its corrections.
    """
    count = 0
    for index in range(len(out.nodes)):
        node, upcoming = out.nodes[index], out.nodes[min(index + 2, len(out.nodes) - 1)]
        prefetch(state.node_states, upcoming)
        prefetch(state.projected_features, upcoming)
        prefetch(state.aggregate, upcoming)
        record, row = state.node_states[node], out.features[count]
        evidence = _compute_channel_logits(state, params, node, row, out.logits[count])
        if is_scoring:
            record.is_dirty = False
            top_class, margin = _find_top_class(out.logits[count])
            min_margin = max(record.margin - record.emit_threshold, _MIN_STABLE_MARGIN)
            is_stable = top_class == record.top_class and margin > min_margin
            if record.emit_threshold > CONFIDENT_EMIT_THRESHOLD and is_stable and evidence > FULL_EVIDENCE_THRESHOLD:
                record.logit_drift_bound = CONFIDENT_EMIT_THRESHOLD
                continue
            record.logit_drift_bound, record.top_class, record.margin = 0, top_class, margin
        if len(row) > CHANNEL_COUNT * len(params.prior):
            _compute_context_features(state, params, node, row[CHANNEL_COUNT * len(params.prior) :])
        out.nodes[count], out.evidence[count] = node, evidence
        count += 1
    return count
