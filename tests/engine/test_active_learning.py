"""Active learning: labelling the suggested nodes improves accuracy more than labelling random ones."""

import random

import numpy as np

from rsm_stream import Classifier
from streams import generate_planted_graph, make_edge, make_label


def measure_accuracy(select_nodes, seed):
    events, truth = generate_planted_graph(
        nodes=1500, classes=6, degree=6, features=0, homophily=0.85, known=0.02, seed=seed
    )
    classifier = Classifier()
    classifier.apply(events)
    for _ in range(3):
        classifier.settle()
        classifier.apply([make_label(node_id, truth[node_id]) for node_id in select_nodes(classifier, 20)])
    return np.mean([p.label == truth[p.id] for p in classifier.predictions().values() if p.basis != "given"])


def select_suggested(classifier, count):
    return [suggestion.id for suggestion in classifier.worth_labelling(count)]


def select_random(classifier, count):
    return random.Random(0).sample(sorted(p.id for p in classifier.predictions().values() if p.basis != "given"), count)


def test_labelling_the_suggested_nodes_beats_labelling_at_random():
    gains = [measure_accuracy(select_suggested, seed) - measure_accuracy(select_random, seed) for seed in range(3)]
    assert min(gains) > 0
    assert np.mean(gains) > 0.01


def test_suggestions_cover_the_centre_of_each_unlabelled_component_first():
    stars = [make_edge(f"centre{star}", f"leaf{star}.{leaf}") for star in range(3) for leaf in range(9 - 2 * star)]
    classifier = Classifier()
    classifier.apply([make_label("bad", "fraud"), make_label("good", "ok"), make_edge("bad", "sure"), *stars])
    assert select_suggested(classifier, 3) == ["centre0", "centre1", "centre2"]
    assert sorted(select_suggested(classifier, 1000)) == sorted(classifier.predictions().keys() - {"bad", "good"})


def test_without_labels_the_highest_degree_node_is_suggested():
    classifier = Classifier()
    assert classifier.worth_labelling() == []
    classifier.apply([make_edge("a", "b"), make_edge("b", "c")])
    assert select_suggested(classifier, 1) == ["b"]
