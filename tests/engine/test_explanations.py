"""Explanations are consistent with the model's scores, and detect wrong labels."""

import math
import random
from functools import cache

import numpy as np
import pytest

import synthetic_graphs
from rsm_stream import Classifier
from streams import generate_planted_graph, generate_role_graph, make_edge, make_label, make_node, make_node_deletion

TWO_LABELS = [make_label("bad", "fraud"), make_label("good", "ok")]
GRAPHS = {
    "features": lambda: generate_planted_graph(nodes=400, features=40, known=0.2)[0],
    "roles": lambda: generate_role_graph()[0],
    "relations": lambda: synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_signed_graph(400), labelled_fraction=0.3
    )[0],
}


def build_converged_classifier(events, **settings):
    classifier = Classifier(**settings)
    classifier.apply(events)
    classifier.settle()
    return classifier


@cache
def get_cached_classifier(name):
    return build_converged_classifier(GRAPHS[name]())


def sum_weights(reasons):
    return sum(reason.weight for reason in reasons)


def sum_channel_weights(explanation, *names):
    return sum_weights(channel for channel in explanation.channels if channel.name in names)


@pytest.mark.parametrize(
    ("graph", "channel"), [("features", "own"), ("roles", "similarity"), ("relations", "relations")]
)
def test_channel_weights_sum_to_the_emitted_log_odds(graph, channel):
    classifier, uncertain_count = get_cached_classifier(graph), 0
    for prediction in list(classifier.predictions().values())[::3]:
        explanation = classifier.explain(prediction.id)
        assert (explanation.basis, channel in {c.name for c in explanation.channels}) == (prediction.basis, True)
        assert sum(c.share for c in explanation.channels) == pytest.approx(1, abs=1e-4)
        if prediction.basis == "predicted":
            assert explanation.label == prediction.label
            assert explanation.probabilities == pytest.approx(
                dict.fromkeys(explanation.probabilities, 0) | prediction.probabilities, abs=1e-3
            )
        if explanation.probabilities[explanation.versus] > 1e-3:
            log_odds = math.log(
                explanation.probabilities[explanation.favoured] / explanation.probabilities[explanation.versus]
            )
            assert explanation.baseline + sum_weights(explanation.channels) == pytest.approx(log_odds, abs=2e-3)
            uncertain_count += 1
    assert uncertain_count > 10


def test_neighbours_and_own_features_add_up_to_the_linear_channels():
    events, truth = generate_planted_graph(nodes=300, features=40, known=0.2)
    featured_ids = {event["id"] for event in events if event["op"] == "node"} - {"n0", "n1", "n2"}
    classifier = build_converged_classifier(events)
    classifier.apply([make_node("bare"), *(make_edge("bare", other) for other in sorted(featured_ids)[:5])])
    classifier.apply([make_node("alone", [1.0] * 40), make_label("bare", truth["n0"])])
    classifier.settle()
    featureless, isolated = (classifier.explain(node_id, most=1000) for node_id in ("bare", "alone"))
    assert sum_weights(featureless.neighbours) == pytest.approx(
        sum_channel_weights(featureless, "neighbourhood", "collective"), abs=1e-3
    )
    assert [neighbour.edge_weight for neighbour in featureless.neighbours] == [1] * 5
    assert sum_weights(isolated.features) == pytest.approx(
        sum_channel_weights(isolated, "own", "neighbourhood"), abs=1e-3
    )


def test_the_features_of_a_new_pair_add_up_to_the_linear_channels():
    classifier, rng = build_converged_classifier(GRAPHS["features"]()), random.Random(0)
    pair = [make_node(name, [rng.gauss(0, 1) for _ in range(40)]) for name in "ab"]
    classifier.apply([*pair, make_edge("a", "b", weight=3), make_edge("a", "b", key="again")])
    classifier.settle()
    explanation = classifier.explain("a", most=1000)
    assert sum_weights(explanation.features) == pytest.approx(
        sum_channel_weights(explanation, "own", "neighbourhood"), abs=1e-3
    )
    values = {(feature.of, feature.name): feature.value for feature in explanation.features}
    assert values["neighbours", "features[7]"] == pytest.approx(pair[1]["features"][7], rel=1e-4)


def test_explanation_lists_the_informative_feature_neighbour_and_similar_nodes():
    rng, events = random.Random(0), []
    for index in range(200):
        is_fraud = index % 2
        features = {"country": "XX" if is_fraud else rng.choice(["DE", "FR"]), "age": rng.gauss(40, 9)}
        events += [make_node(index, features, "fraud" if is_fraud else "ok"), make_edge(index, (index + 2) % 200)]
    classifier = build_converged_classifier(
        [*events, make_node("new", {"country": "XX", "age": 41}), make_edge("new", 1), make_edge("new", "nobody")]
    )
    explanation = classifier.explain("new", most=3)
    assert (explanation.label, explanation.versus, explanation.degree) == ("fraud", "ok", 2)
    assert (explanation.features[0].name, explanation.features[0].value) == ("country=XX", 1)
    assert explanation.features[0].weight > 0
    assert (explanation.neighbours[0].id, explanation.neighbours[0].label, explanation.neighbours[0].given) == (
        "1",
        "fraud",
        True,
    )
    assert [similar.label for similar in explanation.similar] == ["fraud"] * 3


def test_the_most_similar_landmarks_share_the_role_of_the_node():
    classifier, (_, truth) = get_cached_classifier("roles"), generate_role_graph()
    for node_id in ("r57.0", "r58.0", "r59.0"):
        assert {truth[similar.id] for similar in classifier.explain(node_id, most=3).similar} == {truth[node_id]}


def test_neighbour_weights_depend_on_the_edge_type():
    events, truth = synthetic_graphs.generate_signed_graph(400)
    types = {frozenset((str(event["src"]), str(event["dst"]))): event["type"] for event in events}
    sign_matches = []
    for explanation in map(get_cached_classifier("relations").explain, list(truth)[:100]):
        for other in explanation.neighbours:
            expected = (other.label == explanation.favoured) == (
                types[frozenset((explanation.id, other.id))] == "friend"
            )
            sign_matches.append((other.weight > 0) == expected)
    assert np.mean(sign_matches) > 0.9


def test_leave_one_out_equals_the_prediction_before_the_label():
    classifier = build_converged_classifier(
        generate_planted_graph(nodes=1500, degree=3, features=0, homophily=0.9, known=0.2)[0]
    )
    before = [p for p in classifier.predictions().values() if p.basis == "predicted"][:15]
    model_id = classifier.engine.model.id
    for prediction in before:
        classifier.apply([make_label(prediction.id, "c0" if prediction.label != "c0" else "c1")])
        classifier.engine.propagate_until_converged()
        explanation = classifier.explain(prediction.id)
        assert {name: explanation.probabilities[name] for name in prediction.probabilities} == pytest.approx(
            prediction.probabilities, abs=0.01
        )
        assert (explanation.basis, explanation.versus, explanation.model_id) == (
            "given",
            explanation.given_label,
            model_id,
        )
        classifier.apply([make_label(prediction.id, None)])


def test_self_influence_is_not_evidence():
    classifier = build_converged_classifier(
        [*TWO_LABELS, make_edge("bad", "a"), make_edge("a", "b"), make_edge("b", "c"), make_edge("c", "a")]
    )
    explanation = classifier.explain("bad")
    assert (explanation.label, explanation.channels, explanation.note) == (
        None,
        [],
        "No evidence bears on this node but its own label.",
    )
    assert classifier.doubtful_labels() == []


@pytest.mark.parametrize(("model", "features", "min_recall"), [("rsm", 0, 0.8), ("rsm", 100, 0.8), ("clmn", 0, 0.4)])
def test_flipped_labels_are_found(model, features, min_recall):
    """One label in 20 is wrong. The last model has only the vote of the labelled neighbours."""
    events, truth = generate_planted_graph(nodes=1000, features=features, homophily=0.7, known=0)
    known = random.Random(0).sample(sorted(truth), 400)
    flipped = {node_id: "c0" if truth[node_id] != "c0" else "c1" for node_id in known[:20]}
    classifier = build_converged_classifier(
        [*events, *(make_label(name, flipped.get(name, truth[name])) for name in known)], model=model
    )
    doubtful_labels = classifier.doubtful_labels(20)
    assert (
        sum(doubtful.id in flipped and doubtful.label == truth[doubtful.id] for doubtful in doubtful_labels)
        >= min_recall * 20
    )
    assert [doubtful.given_probability for doubtful in doubtful_labels] == sorted(
        doubtful.given_probability for doubtful in doubtful_labels
    )
    assert sum(classifier.explain(node_id).label == truth[node_id] for node_id in flipped) >= min_recall * 20


def test_generic_explainer_returns_the_emitted_prediction_with_a_note():
    classifier = build_converged_classifier(
        [*TWO_LABELS, make_edge("bad", "a"), make_edge("a", "b", weight=0.5), make_edge("b", "good")], model="rsm-plain"
    )
    prediction, explanation = classifier.predictions()["a"], classifier.explain("a")
    assert (explanation.label, explanation.probabilities, explanation.channels) == (
        prediction.label,
        prediction.probabilities,
        [],
    )
    assert [(other.id, other.edge_weight, other.weight) for other in explanation.neighbours] == [
        ("bad", 1, None),
        ("b", 0.5, None),
    ]
    assert "is not additive" in explanation.note


def test_a_hub_is_explained_by_its_labelled_neighbours_first():
    classifier = build_converged_classifier(
        [*TWO_LABELS, *(make_edge("hub", leaf) for leaf in range(30_000)), make_edge("hub", "bad")]
    )
    explanation = classifier.explain("hub")
    assert (explanation.degree, explanation.note) == (
        30_001,
        "Of its 30,001 neighbours, 20,000 were considered for the list.",
    )
    assert "bad" in {neighbour.id for neighbour in explanation.neighbours}


def test_an_unknown_node_or_invalid_list_length_is_rejected():
    classifier = build_converged_classifier([*TWO_LABELS, make_node("a"), make_node_deletion("a")])
    with pytest.raises(LookupError, match="there is no node 'a'"):
        classifier.explain("a")
    with pytest.raises(ValueError, match="from 0 to 1,000"):
        classifier.doubtful_labels(-1)


def test_explanation_uses_out_of_fold_scores():
    rng, words = random.Random(0), [f"w{index}" for index in range(3000)]
    truth = {index: "ab"[index % 2] for index in range(200)}
    given = {index: "ba"[index % 2] if index < 20 else name for index, name in truth.items()}
    tags = {n: [*rng.sample(words, 30), *(f"{name}{rng.randrange(60)}" for _ in range(6))] for n, name in truth.items()}
    classifier = build_converged_classifier([make_node(index, {"tags": tags[index]}, given[index]) for index in truth])
    assert sum(classifier.explain(index).label == truth[index] for index in range(20)) >= 16
