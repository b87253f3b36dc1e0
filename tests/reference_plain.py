"""Algorithm 1 with loops and no sampling, written from the paper's equations. It shares no code with the model."""

import math
from types import SimpleNamespace

import networkx as nx
import numpy as np

SIMILARITY_FORMULAS = {
    "rbf": lambda x, y, s: math.exp(-(math.dist(x, y) ** 2) / (2 * s.sigma**2)),
    "linear": lambda x, y, s: x @ y / s.sigma**2,
    "polynomial": lambda x, y, s: (x @ y / s.sigma**2 + s.offset) ** s.degree,
    "sigmoid": lambda x, y, s: math.tanh(x @ y / s.sigma**2 + s.offset),
    "cauchy": lambda x, y, s: 1 / (1 + math.dist(x, y) ** 2 / s.sigma**2),
}


def compute_similarity(x, y, settings):
    parameters = SimpleNamespace(
        sigma=settings.sigma, degree=settings.polynomial_degree, offset=settings.similarity_offset
    )
    return SIMILARITY_FORMULAS[settings.similarity](x, y, parameters)


def normalise_vector(vector, norm):
    if norm == "none":
        return vector
    if norm == "min-max":
        vector = vector - vector.min()
    size = {"l1": np.abs(vector).sum(), "l2": math.hypot(*vector), "min-max": vector.max()}[norm]
    return vector / size if size else vector


def compute_neighbour_mean(graph, node, table):
    weights = {other: edge["weight"] for other, edge in graph[node].items()}
    return sum(weight * table[other] for other, weight in weights.items()) / sum(weights.values())


def compute_priors(graph, labels, k, settings):
    one_hot = {node: np.eye(k)[label] for node, label in labels.items()}
    sizes = normalise_vector(sum(one_hot.values()) + 1, "l1")
    beliefs = {node: one_hot.get(node, np.zeros(k)) for node in graph}
    for _ in range(200 if settings.prior == "propagated" else 0):
        beliefs = {node: 0.9 * compute_neighbour_mean(graph, node, beliefs) for node in graph} | one_hot
    return {node: normalise_vector(beliefs[node] + 0.02 * sizes, "l1") for node in graph} | one_hot


def build_features(graph, attributes, p, settings):
    rows = []
    for node in graph:
        row = [*attributes[node], *(p[node] if settings.feedback else [])]
        row += list(compute_neighbour_mean(graph, node, p)) if settings.inference in ("ci", "rci") else []
        row += list(compute_neighbour_mean(graph, node, attributes)) if settings.inference in ("ri", "rci") else []
        rows.append(row)
    columns = [normalise_vector(column, settings.feature_norm) for column in np.array(rows, float).T]
    return [normalise_vector(row, settings.node_norm) for row in np.array(columns).T]


def update_node(graph, i, z, p, classes, settings):
    neighbours = nx.single_source_shortest_path_length(graph, i, settings.hops) if settings.model != "rsm-iid" else {}
    w_r, w_i, m_r, m_i = np.zeros((4, len(p[i])))
    for j in set(graph) - {i}:
        s = max(compute_similarity(z[i], z[j], settings), 0)
        s *= graph[i][j]["weight"] if j in neighbours and settings.hops == 1 else 1
        if j in classes:
            (w_r if j in neighbours else w_i)[classes[j]] += p[i][classes[j]] * s
        elif settings.semi_supervised:
            (m_r if j in neighbours else m_i)[:] += s * p[i] * p[j]
    w = settings.alpha * normalise_vector(w_r, "l1") + (1 - settings.alpha) * normalise_vector(w_i, "l1")
    m = settings.beta * normalise_vector(m_r, "l1") + (1 - settings.beta) * normalise_vector(m_i, "l1")
    return normalise_vector(w + m + p[i], "l1")


def compute_probabilities(graph, attributes, labels, k, settings):
    """For a connected, weighted graph on the nodes 0, 1, 2 and so on."""
    p, promoted = compute_priors(graph, labels, k, settings), []
    for _ in range(settings.iterations):
        z = build_features(graph, attributes, p, settings)
        classes = labels | {node: p[node].argmax() for node in promoted}
        p = p | {node: update_node(graph, node, z, p, classes, settings) for node in graph if node not in labels}
        remaining = sorted(set(graph) - set(classes), key=lambda node: -p[node] @ np.log(p[node]))
        promoted += remaining[: math.ceil(settings.promoted_share * len(remaining))]
    return np.array([p[node] for node in graph])
