"""Accuracy checks on public graphs. They are skipped unless GRAPH_DATA_DIR is set."""

import numpy as np

from public_graphs import load_public_graph, requires_public_graphs
from rsm_stream import Classifier
from rsm_stream.models.rsm import fitting
from streams import make_edge, make_label, make_node

pytestmark = requires_public_graphs


def compute_airports_accuracy(seed):
    graph = load_public_graph("airports_usa")
    truth = graph.classes.tolist()
    known = np.random.default_rng(seed).permutation(len(truth))[: len(truth) // 10].tolist()
    classifier = Classifier()
    classifier.apply([*map(make_node, range(len(truth))), *(make_edge(*pair) for pair in graph.edges.tolist())])
    classifier.apply([make_label(airport, truth[airport]) for airport in known])
    predictions = [prediction for prediction in classifier.predictions().values() if prediction.basis != "given"]
    return 100 * np.mean([prediction.label == str(truth[int(prediction.id)]) for prediction in predictions])


def test_sampled_non_neighbours_add_four_points_on_airports(monkeypatch):
    with_kernel = np.mean([compute_airports_accuracy(seed) for seed in range(10)])
    monkeypatch.setattr(fitting._Fitter, "_select_kernel_head", lambda *_: None)
    without_kernel = np.mean([compute_airports_accuracy(seed) for seed in range(10)])
    print(f"airports_usa: {with_kernel:.1f}% with the sampled similarity, {without_kernel:.1f}% without")
    assert with_kernel >= without_kernel + 4
