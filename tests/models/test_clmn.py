"""The copula model against Monte Carlo samples from its dense definition."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import ndtr, ndtri

from rsm_stream import Classifier
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.models.clmn import inference
from rsm_stream.models.clmn.inference import compute_dependences, compute_thresholds, run_expectation_propagation
from rsm_stream.models.clmn.model import fit_marginals
from streams import generate_planted_graph, make_edge, make_label, make_node

TREES = {"tree": nx.balanced_tree(2, 3), "star": nx.star_graph(9), "path": nx.path_graph(8)}
LOOPY = {
    "ring": nx.cycle_graph(12),
    "grid": nx.grid_2d_graph(4, 4),
    "clique": nx.complete_graph(6),
    "barbell": nx.barbell_graph(5, 1),
    "karate": nx.karate_club_graph(),  # weighted
    "parts": nx.disjoint_union_all([nx.wheel_graph(7), nx.path_graph(3), nx.empty_graph(1)]),
}


def to_adjacency(graph):
    return sp.csr_array(nx.to_scipy_sparse_array(graph, dtype=np.float32))


def sample_classes(adjacency, marginals, draw_count, rng):
    """Return (draws, nodes) class indicators: a Gaussian field, standardised and thresholded at each marginal."""
    scales = np.sqrt(compute_dependences(adjacency) / np.maximum(adjacency.sum(1), 1e-9))
    covariance = np.linalg.inv(np.eye(len(scales)) - scales[:, None] * adjacency.toarray() * scales)
    values = rng.multivariate_normal(np.zeros(len(scales)), covariance, draw_count, method="cholesky")
    return values / np.sqrt(np.diag(covariance)) > ndtri(1 - marginals)


def infer_posteriors(adjacency, marginals, labels):
    thresholds = compute_thresholds(marginals)
    means, variances, prior_variances = run_expectation_propagation(
        adjacency, compute_dependences(adjacency), thresholds, labels
    )
    return ndtr((means + thresholds * np.sqrt(prior_variances)[:, None]) / np.sqrt(variances))


def get_probability_table(classifier, ids):
    predictions, classes = classifier.predictions(), classifier.engine.model.classes
    return np.array([[predictions[node_id].probabilities.get(name, 0) for name in classes] for node_id in ids])


@pytest.mark.parametrize("name", TREES | LOOPY)
def test_posteriors_match_monte_carlo(name):
    adjacency, rng = to_adjacency((TREES | LOOPY)[name]), np.random.default_rng(0)
    marginals = rng.dirichlet([6, 6, 6], adjacency.shape[0]).astype(np.float32)
    labels = np.full(len(marginals), -1, np.int32)
    labels[known := rng.permutation(len(labels))[:3]] = [0, 0, 1]
    sampled = np.zeros_like(marginals)
    for c in range(3):
        draws = sample_classes(adjacency, marginals[:, c], 300_000, rng)
        sampled[:, c] = draws[(draws[:, known] == (labels[known] == c)).all(1)].mean(0)
    errors = np.abs(infer_posteriors(adjacency, marginals, labels) - sampled)[labels < 0]
    print(f"{name}: mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    assert errors.max() < (0.012 if name in TREES else 0.03)
    assert errors.mean() < 0.2 * np.abs(marginals - sampled)[labels < 0].mean()


def test_posteriors_equal_marginals_without_labels():
    graph = nx.barabasi_albert_graph(500, 2, seed=0)
    graph.add_node("alone")
    marginals = np.random.default_rng(0).dirichlet([1, 1, 1], len(graph)).astype(np.float32)
    assert infer_posteriors(to_adjacency(graph), marginals, np.full(len(graph), -1, np.int32)) == pytest.approx(
        marginals, abs=1e-4
    )


def test_nodes_unreachable_from_labels_get_the_marginals():
    classifier = Classifier(model="clmn")
    known = [make_node(f"k{n}", [n % 3 + n / 30], n % 3) for n in range(30)]
    star = [*(make_edge("hub", n) for n in range(400)), *(make_edge(n, n + 1) for n in range(1, 50))]
    classifier.apply(
        [*known, *star, *(make_node(node_id, [1.2]) for node_id in ("hub", 0, 5, "alone")), make_node(1, [2.9])]
    )
    state = classifier.engine.state
    regression = fit_marginals(GraphSnapshot.from_state(state).build_matrices())[1][
        state.nodes.find_nodes(["alone"])[0]
    ]
    assert regression.max() > 0.4
    assert get_probability_table(classifier, ["hub", "0", "5", "alone"]) == pytest.approx(
        np.tile(regression, (4, 1)), abs=1e-3
    )


@pytest.mark.parametrize("classes", [2, 40])
def test_emitted_predictions_match_expectation_propagation(classes):
    events, truth = generate_planted_graph(nodes=600, classes=classes, features=4, degree=5)
    hub = [make_edge("n0", f"n{n}", weight=1 + n % 7) for n in range(1, 400)]
    classifier = Classifier(model="clmn")
    classifier.apply([*events, *hub, make_node("alone", [1, 2, 3, 4])])
    ids = [node_id for node_id, prediction in classifier.predictions().items() if prediction.basis == "predicted"]
    data = GraphSnapshot.from_state(classifier.engine.state).build_matrices()
    expected = infer_posteriors(data.adjacency, fit_marginals(data)[1], data.labels)
    expected = expected[classifier.engine.state.nodes.find_nodes(ids)]
    assert len(ids) > 0.8 * len(truth)
    assert get_probability_table(classifier, ids) == pytest.approx(expected / expected.sum(1, keepdims=True), abs=2e-3)


def test_class_batch_size_does_not_change_posteriors(monkeypatch):
    adjacency = to_adjacency(LOOPY["karate"])
    marginals, labels = np.full((34, 3), 1 / 3, np.float32), np.array([0, 1, *[-1] * 31, 2], np.int32)
    batched = infer_posteriors(adjacency, marginals, labels)
    monkeypatch.setattr(inference, "_MAX_MESSAGE_BYTES", 1)
    assert infer_posteriors(adjacency, marginals, labels) == pytest.approx(batched, abs=1e-3)


@pytest.mark.parametrize("unit", [1e-20, 1, 1e14])
def test_heavier_edge_has_more_influence_at_any_weight_scale(unit):
    classifier = Classifier(model="clmn")
    classifier.apply(
        [
            make_label("a", "x"),
            make_label("b", "y"),
            make_edge("a", "c", weight=3 * unit),
            make_edge("b", "c", weight=unit),
        ]
    )
    assert 0.55 < classifier.predictions()["c"].probabilities["x"] < 0.7
