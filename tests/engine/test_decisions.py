"""Which nodes are emitted, and with which label: predict_types, thresholds, min_confidence and rare classes."""

import random

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from rsm_stream import Classifier, Tombstone
from rsm_stream.engine.decisions import choose_labels
from rsm_stream.settings import GraphSettings
from streams import (
    generate_churn,
    generate_planted_graph,
    make_edge,
    make_edge_deletion,
    make_label,
    make_node,
    make_node_deletion,
    split_into_batches,
    update_view,
)

TWO_LABELS = [make_label("bad", "fraud"), make_label("good", "ok")]


def make_typed_node(node_id, name):
    return {"op": "node", "id": node_id, "type": name}


def choose_reference_label(probabilities, thresholds=None, min_confidence=0.0):
    thresholds = thresholds or {}
    reached = [name for name, threshold in thresholds.items() if probabilities[name] >= threshold]
    candidates = [
        name for name, probability in probabilities.items() if name not in thresholds and probability >= min_confidence
    ]
    candidates = [name for name in candidates if probabilities[name] >= 0.001]
    return max(reached or candidates, key=probabilities.get, default=None)


@pytest.mark.parametrize("model", ["rsm", "rsm-plain", "clmn"])
def test_other_types_link_nodes_and_are_not_classified(model):
    classifier = Classifier(model=model, predict_types=["account"])
    accounts = [make_typed_node(name, "account") for name in ("bad", "good", "a", "b")]
    cards = [
        make_edge("bad", "card"),
        make_edge("a", "card"),
        make_edge("good", "untyped"),
        make_edge("b", "untyped"),
        make_typed_node("card", "card"),
    ]
    view = update_view({}, classifier.apply([*accounts, *TWO_LABELS, *cards]))
    assert {name: prediction.label for name, prediction in view.items()} == {
        "bad": "fraud",
        "a": "fraud",
        "good": "ok",
        "b": "ok",
    }
    assert classifier.apply([make_label("card", "fraud"), make_label("card", None)]) == []
    assert classifier.predictions().keys() == view.keys()
    assert {suggestion.id for suggestion in classifier.worth_labelling()} == {"a", "b"}
    with pytest.raises(LookupError, match="its type is not one of predict_types"):
        classifier.explain("card")


def test_a_type_change_emits_a_prediction_or_a_tombstone():
    events, truth = generate_planted_graph(nodes=150, features=4, known=0.3)
    classifier, rng, types, view = Classifier(predict_types=["a", "b"]), random.Random(0), {}, {}
    update_view(view, classifier.apply(events))
    for _ in range(40):
        batch = [
            rng.choice([make_typed_node(name, rng.choice("abc"))] * 9 + [make_node_deletion(name)])
            for name in rng.choices(list(truth)[:30], k=6)
        ]
        types |= {event["id"]: event.get("type") for event in batch}
        updates = classifier.apply(batch)
        deleted = {event["id"] for event in batch if event["op"] == "delete_node"}
        assert {update.id for update in updates if isinstance(update, Tombstone)} <= view.keys() | deleted
        assert update_view(view, updates).keys() == {name for name, kind in types.items() if kind in ("a", "b")}


@pytest.mark.parametrize(
    "settings",
    [
        {"thresholds": {"c0": 0.05}},
        {"thresholds": {"c0": 0.999, "c1": 0.0004}},
        {"thresholds": dict.fromkeys(["c0", "c1", "c2"], 0.6)},
        {"thresholds": {"c0": 0.2, "c1": 0.1}, "min_confidence": 0.8},
        {"min_confidence": 0.99},
    ],
    ids=str,
)
def test_labels_match_the_emitted_probabilities_and_every_threshold_crossing_is_emitted(settings):
    events, truth = generate_planted_graph(nodes=200, classes=3, features=4, known=0.2, seed=2)
    classifier, exact_classifier, view = Classifier(**settings), Classifier(**settings), {}
    thresholds = settings.get("thresholds", {})
    for batch in [events, *split_into_batches(generate_churn(truth, 60, seed=3), 2)]:
        update_view(update_view(view, classifier.apply(batch)), classifier.settle())
        exact_classifier.apply(batch)
        for exact in (
            prediction for prediction in exact_classifier.predictions().values() if prediction.basis == "predicted"
        ):
            emitted = view[exact.id]
            expected = choose_reference_label(emitted.probabilities, **settings)
            assert emitted.probabilities.get(emitted.label) == emitted.probabilities.get(expected)
            assert emitted.confidence == emitted.probabilities.get(expected, max(emitted.probabilities.values()))
            for name, threshold in thresholds.items():
                if abs(exact.probabilities[name] - threshold) > 2e-3 * threshold * (1 - threshold) + 1e-6:
                    assert (emitted.probabilities[name] >= threshold) == (exact.probabilities[name] >= threshold)
    assert any(
        prediction.label != max(prediction.probabilities, key=prediction.probabilities.get)
        for prediction in view.values()
        if prediction.basis == "predicted"
    )


def test_a_tiny_threshold_crossing_is_emitted_in_both_directions():
    start = [
        *TWO_LABELS,
        make_edge("bad", "a", weight=95),
        make_edge("good", "a", weight=100),
        *(make_edge(n, -n, weight=100) for n in range(1, 200)),
    ]
    small_change, unthresholded = make_edge("bad", "a", key="more", weight=0.1), Classifier()
    unthresholded.apply(start)
    low = unthresholded.predictions()["a"].probabilities["fraud"]
    assert unthresholded.apply([small_change]) == []
    high = unthresholded.predictions()["a"].probabilities["fraud"]

    classifier = Classifier(thresholds={"fraud": (low + high) / 2})
    assert update_view({}, classifier.apply(start))["a"].label == "ok"
    assert [(update.id, update.label) for update in classifier.apply([small_change])] == [("a", "fraud")]
    assert [(update.id, update.label) for update in classifier.apply([make_edge_deletion("bad", "a", key="more")])] == [
        ("a", "ok")
    ]


def test_abstaining_keeps_the_basis_and_the_probabilities():
    classifier = Classifier(min_confidence=0.6)
    view = update_view(
        {}, classifier.apply([*TWO_LABELS, make_edge("bad", "a"), make_edge("good", "a"), make_node("alone")])
    )
    assert (view["a"].label, view["a"].basis, view["a"].confidence) == (None, "predicted", 0.5)
    assert (view["alone"].label, view["alone"].basis, view["alone"].confidence) == (None, "none", 0)
    assert (classifier.explain("a").label, classifier.explain("a").favoured) == (None, "fraud")


def test_choose_labels_matches_the_reference_rule():
    probabilities, classes = np.random.default_rng(0).dirichlet([0.5] * 3, 300).round(2), ["a", "b", "c"]
    for settings in ({}, {"thresholds": {"a": 0.07, "b": 0.9}, "min_confidence": 0.55}):
        expected = [choose_reference_label(dict(zip(classes, row, strict=True)), **settings) for row in probabilities]
        assert choose_labels(probabilities, classes, GraphSettings(**settings)) == expected


def test_a_misspelt_type_or_class_logs_one_warning(caplog):
    classifier = Classifier(predict_types=["acount"], thresholds={"Fraud": 0.2, "ok": 0.5})
    for batch in split_into_batches(
        [make_typed_node(n, "account") | {"label": ["fraud", "ok"][n % 2]} for n in range(1500)], 50
    ):
        classifier.apply(batch)
    class_warning, type_warning = caplog.messages
    assert ("names 'Fraud', which" in class_warning, "'fraud', 'ok'" in class_warning) == (True, True)
    assert ("'acount'" in type_warning, "Their types are: 'account'" in type_warning) == (True, True)


def test_a_small_graph_is_checked_for_unmatched_settings_when_the_input_is_complete(caplog):
    for name, warning_count in (("fraud", 0), ("Fraud", 2)):
        classifier = Classifier(predict_types=[name], thresholds={name: 0.2})
        classifier.apply([*TWO_LABELS, make_typed_node("bad", "fraud")])
        assert not caplog.messages
        classifier.predictions()
        assert len(caplog.messages) == warning_count


@pytest.mark.parametrize(("name", "warning_count"), [("pays", 0), ("pay", 1)])
def test_a_misspelt_directed_type_logs_a_warning(caplog, name, warning_count):
    classifier = Classifier(directed_types=[name])
    classifier.apply([make_edge("a", "b", type="pays")])
    classifier.predictions()
    assert ["The types are: 'pays'" in message for message in caplog.messages] == [True] * warning_count


@pytest.mark.parametrize("common", [["ok"], ["shop", "person"]], ids=str)
def test_emitted_probabilities_preserve_the_ranking_of_a_rare_class(common):
    rng, nodes = random.Random(0), range(12_000)
    truth = ["fraud" if n % 400 == 0 else rng.choice(common) for n in nodes]
    members = {name: [n for n in nodes if truth[n] == name] for name in set(truth)}
    edges = [
        make_edge(n, rng.choice(members[truth[n]] if rng.random() < 0.6 else nodes)) for n in nodes for _ in range(3)
    ]
    rng.shuffle(edges)
    classifier, view, hidden = Classifier(), {}, [n for n in nodes if n // 400 % 2]
    labels = [make_label(n, truth[n]) for n in nodes if n // 400 % 2 == 0]
    for batch in [[*map(make_node, nodes), *labels, *edges[:28_000]], *split_into_batches(edges[28_000:], 1000)]:
        update_view(view, classifier.apply(batch))
    update_view(view, classifier.settle())

    exact, is_fraud = classifier.predictions(), [truth[n] == "fraud" for n in hidden]
    emitted, converged = (np.array([source[str(n)].probabilities["fraud"] for n in hidden]) for source in (view, exact))
    assert roc_auc_score(is_fraud, emitted) > max(roc_auc_score(is_fraud, converged) - 0.02, 0.9)
    assert np.abs(np.log2(np.maximum(emitted, 1e-4) / np.maximum(converged, 1e-4))).max() < 1.02


def test_features_rank_a_rare_class_beside_two_common_ones():
    rng, nodes, classifier = random.Random(0), range(12_000), Classifier()
    truth, hidden = ["fraud" if n % 400 == 0 else rng.choice("ab") for n in nodes], [n for n in nodes if n // 400 % 2]
    events = [make_node(n, [rng.gauss(3 * (truth[n] == "fraud"), 1), rng.gauss(truth[n] == "a", 1)]) for n in nodes]
    classifier.apply([*events, *(make_label(n, truth[n]) for n in nodes if n // 400 % 2 == 0)])
    predictions = classifier.predictions()
    scores = [predictions[str(n)].probabilities["fraud"] for n in hidden]
    assert roc_auc_score([truth[n] == "fraud" for n in hidden], scores) > 0.9
