"""Reference implementations of the graph state and scorer. They share no code with them, and read only model fields."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest


@dataclass
class ReferenceGraph:
    features: dict = field(default_factory=dict)  # id -> name -> value, for every live node
    labels: dict = field(default_factory=dict)
    edges: dict = field(default_factory=dict)  # (src, dst, type, key) -> weight


def build_graph(events, directed_types=()):
    """The graph that a list of valid event dicts describes."""
    graph = ReferenceGraph()
    for event in events:
        op = event["op"]
        if op in ("edge", "delete_edge"):
            ends = str(event["src"]), str(event["dst"])
            edge_type, key = (str(event[name]) if event.get(name) is not None else "" for name in ("type", "key"))
            identity = (*(ends if edge_type in directed_types else sorted(ends)), edge_type, key)
            graph.edges.pop(identity, None)
            if op == "edge":
                for node in ends:
                    graph.features.setdefault(node, {})
                if ends[0] != ends[1]:
                    graph.edges[identity] = 1.0 if event.get("weight") is None else event["weight"]
            continue
        node = str(event["id"])
        if op == "delete_node":
            graph.features.pop(node, None)
            graph.labels.pop(node, None)
            graph.edges = {identity: weight for identity, weight in graph.edges.items() if node not in identity[:2]}
            continue
        given = event.get("features") if op == "node" else None
        merged = graph.features.get(node, {}) | ({"": given} if isinstance(given, list) else given or {})
        graph.features[node] = {name: value for name, value in merged.items() if value is not None and value != []}
        if event.get("label") is not None:
            graph.labels[node] = str(event["label"])
        elif op == "label":
            graph.labels.pop(node, None)
    return graph


def encode_features(features):
    columns = {}
    for name, value in features.items():
        for position, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(item, bool | str):
                columns[name, str(item).lower() if isinstance(item, bool) else item] = 1.0
            else:
                columns[name, position] = float(np.float32(item))
    return columns


def scale_features(features, model):
    """Return a node's scaled attributes, and whether any of them has a non-zero model weight."""
    scaler, is_informative = model.scaler, np.abs(model.projection).max(1) > 1e-5
    is_informative[: model.kernel_attribute_count] = True
    encoded = encode_features(features)
    row, has_evidence = np.zeros(len(scaler.columns)), False
    for index, column in enumerate(scaler.columns):
        if column in encoded and index < scaler.ranked_column_count:
            row[index], has_evidence = (
                np.interp(encoded[column], scaler.knots[index], scaler.knot_scores[index]),
                has_evidence or is_informative[index],
            )
        elif encoded.get(column):
            damped = math.copysign(math.log1p(abs(encoded[column])), encoded[column])
            row[index], has_evidence = (
                damped * scaler.idf[index - scaler.ranked_column_count],
                has_evidence or is_informative[index],
            )
    unranked = row[scaler.ranked_column_count :]
    unranked /= np.linalg.norm(unranked) or 1
    return row, has_evidence


def build_weight_matrix(graph, ids, transform=None):
    index_by_id = {node: row for row, node in enumerate(ids)}
    matrix = np.zeros((len(ids), len(ids)))
    for (src, dst, edge_type, _), weight in graph.edges.items():
        if transform and weight:
            weight = weight**transform.exponent * transform.type_factors.get(edge_type, transform.default_factor)
        matrix[index_by_id[src], index_by_id[dst]] += weight
    return matrix + matrix.T


def solve_label_propagation(mean, clamped, one_hot):
    """Return the fixed point of label propagation, by a direct solve."""
    return np.linalg.solve(np.eye(len(mean)) - 0.9 * mean * ~clamped[:, None], one_hot)


def compute_relation_logits(graph, node, model):
    channel, k = model.relation_channel, len(model.classes)
    soft_labels = dict(zip(channel.soft_label_hashes.tolist(), channel.soft_labels.astype(float), strict=True))

    def get_message(other):
        if graph.labels.get(other) in model.classes:
            return np.eye(k)[model.classes.index(graph.labels[other])] - model.prior
        return soft_labels.get(xxh3_64_intdigest(other.encode()), np.zeros(k))

    edges_by_relation = [[] for _ in channel.relations]
    for (src, dst, edge_type, _), weight in graph.edges.items():
        if node in (src, dst) and weight:
            direction, other = ("out", dst) if node == src else ("in", src)
            for edges, relation in zip(edges_by_relation, channel.relations, strict=True):
                if relation.type == edge_type and relation.direction in (direction, "both"):
                    edges.append([math.log(weight / relation.median_weight), *get_message(other)])
    logits, total = channel.intercept.astype(float), sum(map(len, edges_by_relation))
    for edges, table in zip(edges_by_relation, channel.coefficients, strict=True):
        if count := len(edges):
            sums = np.sum(edges, axis=0)
            logits += [math.log1p(count), count / total, sums[0] / count, *sums[1:] / math.sqrt(count + 1)] @ table
    return logits


def compute_probabilities(graph, model):
    """id -> class -> probability, by dense matrix algebra on the whole graph."""
    ids, k = sorted(graph.features), len(model.classes)
    result = {node: {graph.labels[node]: 1.0} if node in graph.labels else {} for node in ids}
    if not k:
        return result
    weights = build_weight_matrix(graph, ids, model.edge_weight_transform)
    degrees = weights.sum(1, keepdims=True)
    mean, norms = weights / np.where(degrees > 0, degrees, 1), (degrees + 1) ** -0.5
    smooth = norms * (weights + np.eye(len(ids))) * norms.T

    rows, has_features = map(np.array, zip(*(scale_features(graph.features[node], model) for node in ids), strict=True))
    own, one_hop, two_hop = np.hsplit(rows @ model.projection, 3)
    shared_weights = defaultdict(
        lambda: np.zeros(k),
        zip(model.shared_neighbour_hashes.tolist(), model.shared_neighbour_weights.astype(float), strict=True),
    )
    shared = np.array([shared_weights[xxh3_64_intdigest(node.encode())] for node in ids])
    neighbourhood = smooth @ (one_hop + smooth @ two_hop) + norms * (weights @ shared)
    one_hot = np.array([[graph.labels.get(node) == label for label in model.classes] for node in ids], float)
    aggregates = 0.9 * mean @ solve_label_propagation(mean, one_hot.any(1), one_hot)
    mass = aggregates.sum(1, keepdims=True)
    channels = [own, neighbourhood, (aggregates - mass * model.prior) / (mass + 0.02)]
    logits = model.bias + sum(weight * channel for weight, channel in zip(model.channel_weights, channels, strict=True))

    if model.kernel_expansion is not None:
        attributes, landmarks = rows[:, : model.kernel_attribute_count], model.kernel_expansion.landmarks
        structure = [np.log1p(degrees), mean @ np.log1p(degrees), mean @ (1 / np.maximum(degrees, 1))]
        descriptors = (
            np.hstack([*channels, *structure, attributes, mean @ attributes, mean @ mean @ attributes])
            - landmarks.centre
        ) * landmarks.scale
        distances = ((descriptors[:, None] - landmarks.descriptors) ** 2).sum(2)
        logits = logits + np.exp(-distances / 2) @ model.kernel_expansion.coefficients

    if model.relation_channel is not None:
        logits = logits + [compute_relation_logits(graph, node, model) for node in ids]

    evidence = mass[:, 0] + has_features + mean @ has_features + mean @ (mean @ has_features > 1e-6)
    if model.relation_channel is not None or model.background_label is not None:
        evidence += degrees[:, 0] > 0
    evidence_weight = np.clip((evidence - 1e-4) / (2e-3 - 1e-4), 0, 1)[:, None]
    logits = np.log(model.prior) + evidence_weight * (logits - np.log(model.prior))
    odds = np.exp(logits - logits.max(1, keepdims=True))
    for node, row in zip(ids, odds / odds.sum(1, keepdims=True), strict=True):
        if node not in graph.labels:
            result[node] = dict(zip(model.classes, row.tolist(), strict=True))
    return result
