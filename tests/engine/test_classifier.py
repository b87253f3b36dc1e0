"""What events mean, and what is published, as a user of `Classifier` sees it."""

import random

import networkx as nx
import numpy as np
import pytest

import rsm_stream
from rsm_stream import Tombstone, limits
from streams import (
    generate_planted_graph,
    make_edge,
    make_edge_deletion,
    make_label,
    make_node,
    make_node_deletion,
    split_into_batches,
    update_view,
)

SEED_LABELS = [make_label("bad", "fraud"), make_label("good", "ok")]


_model_settings = {}


@pytest.fixture(autouse=True, params=["rsm", "rsm-plain"])
def select_model(request):
    _model_settings["model"] = request.param


def create_classifier(**options):
    return rsm_stream.Classifier(**_model_settings, **options)


def predict_converged(events, **options):
    classifier = create_classifier(**options)
    classifier.apply(events)
    assert not classifier.rejected
    return classifier.predictions()


def flatten_probabilities(predictions):
    return {
        (node_id, name): probability
        for node_id, prediction in predictions.items()
        for name, probability in prediction.probabilities.items()
    }


def compute_accuracy(predictions, truth):
    return np.mean(
        [
            prediction.label == truth[node_id]
            for node_id, prediction in predictions.items()
            if prediction.basis != "given"
        ]
    )


def test_two_labels_suffice_for_accurate_predictions():
    club = nx.karate_club_graph()
    truth = {str(member): name for member, name in club.nodes(data="club")}
    predictions = predict_converged(
        [*(make_edge(*pair) for pair in club.edges), make_label(0, truth["0"]), make_label(33, truth["33"])]
    )
    assert compute_accuracy(predictions, truth) > 0.9


def test_an_edge_may_come_before_its_nodes():
    classifier = create_classifier()
    view = update_view({}, classifier.apply([make_edge("a", "bad")]))
    assert {node_id: prediction.basis for node_id, prediction in view.items()} == {"a": "none", "bad": "none"}
    update_view(view, classifier.apply(SEED_LABELS))
    assert (view["a"].label, view["a"].basis) == ("fraud", "predicted")
    assert (view["bad"].basis, view["bad"].confidence, view["bad"].probabilities) == ("given", 1, {"fraud": 1})


@pytest.mark.parametrize(
    ("fraud", "ok"),
    [
        ([5, 0], [0, 5]),
        ([0, 0], [1, 1]),
        ({"age": 19, "city": None}, {"age": 60}),
        ({"country": "XX"}, {"country": "DE"}),
        ({"verified": False}, {"verified": True}),
        ({"tags": ["new", "vpn"]}, {"tags": ["old"]}),
        ({"text": [0.1, 0.9]}, {"text": [0.8, 0.2]}),
        (np.array([3, 1], np.float32), np.array([1, 3])),
    ],
)
def test_features_alone_classify_a_node_with_no_edges(fraud, ok):
    predictions = predict_converged(
        [make_node("f", fraud, "fraud"), make_node("o", ok, "ok"), make_node("x", fraud), make_node("y", ok)]
    )
    assert (predictions["x"].label, predictions["y"].label) == ("fraud", "ok")


def test_features_merge_by_name_and_null_removes():
    known = [make_node("f", {"vpn": True, "age": 20}, "fraud"), make_node("o", {"vpn": False, "age": 50}, "ok")]
    merged = [make_node("x", {"vpn": True, "age": 70}), make_node("x"), make_node("x", {"age": None, "city": "A"})]
    assert flatten_probabilities(predict_converged(known + merged)) == flatten_probabilities(
        predict_converged([*known, make_node("x", {"vpn": True, "city": "A"})])
    )


def test_one_reversed_deletion_removes_a_repeated_undirected_edge():
    predictions = predict_converged(
        [*SEED_LABELS, make_edge("a", "bad"), make_edge("a", "bad"), make_edge_deletion("bad", "a")]
    )
    assert predictions["a"].basis == "none"


def test_reversed_deletion_keeps_a_directed_edge():
    events = [*SEED_LABELS, make_edge("a", "bad", type="pays"), make_edge_deletion("bad", "a", type="pays")]
    assert predict_converged(events, directed_types=["pays"])["a"].label == "fraud"
    assert predict_converged(events)["a"].label is None


def test_parallel_edges_add_up_and_a_repeat_replaces():
    base = [*SEED_LABELS, make_edge("a", "good", weight=2)]
    parallel = [
        make_edge("a", "bad", key=1, weight=9),
        make_edge("a", "bad", key="1", weight=1),
        make_edge("a", "bad", type="t", weight=2),
    ]
    predictions = predict_converged(base + parallel)
    assert predictions["a"].label == "fraud"
    assert flatten_probabilities(predictions) == pytest.approx(
        flatten_probabilities(predict_converged([*base, make_edge("a", "bad", weight=3)])), abs=1e-3
    )


def test_the_unit_of_weights_does_not_matter():
    events, _ = generate_planted_graph(nodes=300)
    in_cents = [event | {"weight": 100} if event["op"] == "edge" else event for event in events]
    assert flatten_probabilities(predict_converged(in_cents)) == pytest.approx(
        flatten_probabilities(predict_converged(events)), abs=2e-3
    )


@pytest.mark.parametrize("size", [1, 10])
def test_recreated_node_has_no_previous_state(size):
    classifier, updates = create_classifier(), []
    events = [*SEED_LABELS, make_edge("a", "bad"), make_node("a", [1.0], "ok"), make_node_deletion("a"), make_node("a")]
    for batch in split_into_batches(events, size):
        updates += classifier.apply(batch)
    tombstone, last = [item for item in updates if item.id == "a"][-2:]
    assert (tombstone, last.basis) == (Tombstone("a"), "none")


def test_deleting_what_is_absent_creates_nothing():
    classifier = create_classifier()
    assert classifier.apply([make_edge_deletion("a", "b"), make_node_deletion("c")]) == [Tombstone("c")]
    assert classifier.predictions() == {}


def test_a_self_loop_creates_its_node_and_no_edge():
    classifier = create_classifier()
    assert [prediction.id for prediction in classifier.apply([make_edge("a", "a")])] == ["a"]
    assert classifier.engine.state.adjacency.edge_count == 0


def test_numeric_ids_and_labels_equal_their_text():
    predictions = predict_converged(
        [make_label(7, 3), make_node("7"), make_node(7.0), make_label("07", 900), make_edge("x", 7), make_node(10**30)]
    )
    assert predictions.keys() == {"7", "07", "x", str(10**30)}
    assert predictions["x"].probabilities.keys() == {"3", "900"}
    assert predictions["x"].label == "3"


@pytest.mark.parametrize("labels", [[], [make_label("b", "fraud")], [*SEED_LABELS, make_label("good", None)]])
def test_no_label_is_predicted_with_fewer_than_two_classes(labels):
    prediction = predict_converged([make_edge("a", "b"), make_edge("a", "bad"), make_node("a", [1.0]), *labels])["a"]
    assert (prediction.label, prediction.basis, prediction.confidence, prediction.probabilities) == (
        None,
        "none",
        0,
        {},
    )


def test_component_without_a_labelled_node_gets_the_prior():
    classifier = create_classifier()
    view = update_view(
        {},
        classifier.apply(
            [*SEED_LABELS, make_label("fine", "ok"), make_edge("i", "j"), make_edge("j", "k"), make_edge("k", "i")]
        ),
    )
    assert (view["i"].label, view["i"].basis) == (None, "none")
    assert view["i"].probabilities == pytest.approx({"fraud": 0.4, "ok": 0.6})
    assert update_view(view, classifier.apply([make_edge("k", "bad")]))["i"].label == "fraud"
    assert update_view(view, classifier.apply([make_edge_deletion("k", "bad")]))["i"].basis == "none"


def test_a_class_and_a_column_may_appear_later():
    events, _ = generate_planted_graph(nodes=400, features=0)
    classifier = create_classifier()
    view = update_view({}, classifier.apply(events))
    bots = [make_node(f"bot{n}", {"headless": True}, "bot" if n < 10 else None) for n in range(20)]
    update_view(view, classifier.apply(bots))
    assert {view[f"bot{n}"].label for n in range(20)} == {"bot"}


def test_a_label_acts_before_any_refit():
    events, _ = generate_planted_graph(nodes=1000, features=0)
    classifier = create_classifier()
    view = update_view({}, classifier.apply([*events, make_edge("x", "y")]))
    model_id = view["x"].model_id
    update_view(view, classifier.apply([make_label("y", "c2")]))
    assert (view["x"].label, view["x"].model_id) == ("c2", model_id)


def test_repeating_events_publishes_nothing():
    events, _ = generate_planted_graph(nodes=300)
    classifier = create_classifier()
    classifier.apply(events)
    classifier.settle()
    assert classifier.apply(events) == classifier.settle() == []


def test_a_rare_class_is_published_when_it_doubles():
    rng = random.Random(0)
    events = [make_node(n, [rng.gauss(2 * (n % 50 == 0), 1)], "rare" if n % 50 == 0 else "usual") for n in range(2000)]
    classifier = rsm_stream.Classifier()  # the plain model's probabilities are not calibrated
    classifier.apply(events)
    (before,) = classifier.apply([make_node("x", [-1.0])])
    (after,) = classifier.apply([make_node("x", [0.5])])
    assert 2 * before.probabilities["rare"] <= after.probabilities["rare"] < before.probabilities["rare"] + 0.02


def test_order_of_arrival_does_not_change_the_result():
    events, _ = generate_planted_graph(nodes=500)
    shuffled = random.Random(0).sample(events, len(events))
    actual, expected = (
        flatten_probabilities(predict_converged(shuffled)),
        flatten_probabilities(predict_converged(events)),
    )
    unlisted = dict.fromkeys(actual | expected, 0)  # a class is omitted below probability 0.001
    assert unlisted | actual == pytest.approx(unlisted | expected, abs=5e-3)


def test_a_stream_is_classified_as_it_arrives():
    events, truth = generate_planted_graph(nodes=3000)
    classifier, view = create_classifier(), {}
    for batch in split_into_batches(events, 500):
        update_view(view, classifier.apply(batch))
    assert compute_accuracy(view, truth) > 0.88


def test_invalid_events_are_listed_and_change_nothing(caplog):
    classifier = create_classifier(max_classes=2)
    too_wide = {"op": "node", "id": "wide", "features": [1.0] * (limits.MAX_COLUMNS_PER_NODE + 1), "label": "ok"}
    updates = classifier.apply(
        [*SEED_LABELS, make_edge("a", "b", weight=-1), make_node("c", [1], "third"), too_wide, make_node("d")]
    )
    assert {prediction.id for prediction in updates} == {"bad", "good", "d"}
    assert [rejection.position for rejection in classifier.rejected] == [2, 3, 4]
    assert all(cause in caplog.text for cause in ("weight", "max_classes", "50,000"))
    assert classifier.apply([]) == classifier.rejected == []


def test_a_class_can_be_renamed_at_the_limit():
    assert predict_converged([*SEED_LABELS, make_label("good", "fine")], max_classes=2)["good"].label == "fine"


def test_edge_types_are_limited():
    classifier = create_classifier()
    classifier.apply(
        [*(make_edge("a", "b", type=n) for n in range(limits.MAX_EDGE_TYPE_COUNT)), make_edge("c", "d", type="extra")]
    )
    assert [rejection.position for rejection in classifier.rejected] == [limits.MAX_EDGE_TYPE_COUNT]
    assert classifier.predictions().keys() == {"a", "b"}


def test_one_event_outside_a_list_is_a_clear_error():
    with pytest.raises(TypeError, match="list of event dicts"):
        create_classifier().apply(make_node("a"))
