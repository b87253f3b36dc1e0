"""The model uses edge weights, directions and types, and learns a rare class from positive labels alone."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import synthetic_graphs
from rsm_stream import Classifier
from streams import make_edge, make_label


def run_classifier(events, **settings):
    classifier = Classifier(**settings)
    classifier.apply(events)
    return classifier.predictions(), classifier.engine.model


def compute_accuracy(events, hidden, **settings):
    predictions, _ = run_classifier(events, **settings)
    return np.mean([node in predictions and predictions[node].label == name for node, name in hidden.items()])


def drop_field(field, events):
    return [{name: value for name, value in event.items() if name != field} for event in events]


@pytest.mark.parametrize(
    "graph", [synthetic_graphs.generate_sender_receiver_graph, synthetic_graphs.generate_class_cycle_graph]
)
def test_classes_are_learned_from_direction_alone(graph):
    events, hidden = synthetic_graphs.add_label_sample(*graph())
    assert compute_accuracy(events, hidden, directed_types=["pays"]) > 0.9
    assert compute_accuracy(events, hidden) < 0.6


@pytest.mark.parametrize(
    "graph", [synthetic_graphs.generate_signed_graph, synthetic_graphs.generate_type_preference_graph]
)
def test_classes_are_learned_from_edge_type_alone(graph):
    events, hidden = synthetic_graphs.add_label_sample(*graph())
    assert compute_accuracy(events, hidden) > 0.9
    assert compute_accuracy(drop_field("type", events), hidden) < 0.6


def test_classes_are_learned_from_weight_alone():
    events, hidden = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_weighted_graph(
            lambda rng, is_same_class: rng.lognormvariate(2 * is_same_class, 0.5), 0.5
        )
    )
    assert compute_accuracy(events, hidden) > 0.9
    assert compute_accuracy(drop_field("weight", events), hidden) < 0.6


def test_uninformative_heavy_tailed_weights_do_not_reduce_accuracy():
    events, hidden = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_weighted_graph(lambda rng, _: rng.lognormvariate(3, 2.5), 0.75)
    )
    assert compute_accuracy(events, hidden) > compute_accuracy(drop_field("weight", events), hidden) - 0.02


def test_weights_are_not_transformed_with_few_labels():
    events = [make_label("a", "x"), make_label("b", "y"), make_edge("a", "c", type="pays", weight=10)]
    predictions, _ = run_classifier(
        [*events, make_edge("b", "c"), make_edge("b", "c", key=2), make_edge("a", "d"), make_edge("b", "e")]
    )
    assert predictions["c"].label == "x"


def test_predictions_are_invariant_to_edge_type_order():
    events, _ = synthetic_graphs.add_label_sample(*synthetic_graphs.generate_signed_graph(node_count=500))
    forwards, backwards = run_classifier(events)[0], run_classifier(events[::-1])[0]
    for node, prediction in forwards.items():
        assert prediction.confidence == pytest.approx(backwards[node].confidence, abs=0.01)


@pytest.mark.parametrize("settings", [{}, {"background_label": "ok"}], ids=["both classes", "positives only"])
def test_average_precision_is_high_at_one_positive_in_400(settings):
    events, hidden = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_fraud_ring_graph(4000, 10, 1),
        labelled_fraction=0.3,
        only_class="fraud" if settings else None,
    )
    predictions, _ = run_classifier(events, **settings)
    hidden = {node: name for node, name in hidden.items() if node in predictions}
    scores = [predictions[node].probabilities["fraud"] for node in hidden]
    assert average_precision_score([name == "fraud" for name in hidden.values()], scores) > 0.7


def test_positive_only_labels_detect_rings_with_high_precision():
    events, hidden = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_fraud_ring_graph(4000, 20, 5), labelled_fraction=0.25, only_class="fraud"
    )
    predictions, _ = run_classifier([*events, make_edge("far", "away")], background_label="ok")
    flagged = [name for node, name in hidden.items() if node in predictions and predictions[node].label == "fraud"]
    assert flagged.count("fraud") > max(0.7 * len(flagged), 35)
    assert (predictions["far"].label, predictions["far"].basis) == ("ok", "predicted")
    assert sum(prediction.basis == "given" for prediction in predictions.values()) == 25


def test_indistinguishable_positives_cause_no_false_positives():
    events, truth = synthetic_graphs.generate_fraud_ring_graph(2000, 20, 5)
    events, hidden = synthetic_graphs.add_label_sample(events[:8000], truth, labelled_fraction=0.3, only_class="fraud")
    predictions, _ = run_classifier(events, background_label="ok")
    assert {predictions[node].label for node in hidden if node in predictions} == {"ok"}


@pytest.mark.parametrize("model", ["rsm", "rsm-plain"])
def test_background_class_works_with_one_positive_label(model):
    classifier = Classifier(background_label="ok", model=model)
    classifier.apply([make_label("a", "fraud")])
    classifier.apply([make_edge("a", "b"), *(make_edge(f"p{n}", f"p{n + 1}") for n in range(20))])
    predictions = classifier.predictions()
    assert predictions["b"].probabilities["fraud"] > predictions["p3"].probabilities.get("fraud", 0)
    classifier.apply([make_label("a", None)])
    assert classifier.predictions()["b"].basis == "none"
