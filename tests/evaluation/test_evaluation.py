"""Baselines, metrics, and the holdout and progressive protocols. No hidden label may leak to a model."""

import random

import msgspec
import numpy as np
import pytest

from rsm_stream.errors import RsmError
from rsm_stream.evaluation import holdout, progressive
from rsm_stream.evaluation.options import HoldoutOptions, LabelDelay
from rsm_stream.evaluation.predictors import iter_predictions, predict_batch
from rsm_stream.evaluation.progressive import PredictionQuery, delay_labels
from rsm_stream.evaluation.report import EvaluationRun, compute_run_metrics
from rsm_stream.events import Event
from rsm_stream.graph.state import GraphState
from rsm_stream.models import registry
from rsm_stream.settings import GraphSettings
from streams import generate_planted_graph, generate_role_graph, make_edge, make_label, make_node, make_node_deletion

SETTINGS = GraphSettings()
MODEL_NAMES = registry.get_model_names()


def to_events(events):
    return msgspec.convert(events, list[Event])


def build_state(events, settings=SETTINGS):
    state = GraphState(settings)
    state.apply_events(to_events(events))
    return state


def predict_by_id(model, events, settings=SETTINGS):
    state = build_state(events, settings)
    return {prediction.id: prediction for prediction in iter_predictions(predict_batch(model, state, settings), state)}


def compute_accuracy(model, events):
    return (
        holdout.evaluate_holdout(build_state(events), [model], HoldoutOptions(known=0.5, splits=1), SETTINGS)
        .models[model]
        .accuracy
    )


def append_labels(events, truth):
    return [*events, *(make_label(*pair) for pair in truth.items())]


def shuffle_labels(truth):
    return dict(zip(truth, random.Random(0).sample(list(truth.values()), len(truth)), strict=True))


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_true_labels_are_learned_and_shuffled_labels_are_not(model):
    events, truth = (
        generate_role_graph()
        if model in ("svm-g", "rsm-iid")
        else generate_planted_graph(nodes=720, classes=3, homophily=0.8, known=0)
    )
    assert compute_accuracy(model, append_labels(events, truth)) > (
        0.5 if model == "lr" else 0.8
    )  # the attributes are noisy
    assert compute_accuracy(model, append_labels(events, shuffle_labels(truth))) == pytest.approx(1 / 3, abs=0.08)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_node_without_evidence_gets_no_label(model):
    known = [
        make_label("a", "x"),
        make_label("z", "y"),
        make_edge("a", "b"),
        make_edge("z", "y"),
        make_node("gone"),
        make_node_deletion("gone"),
    ]
    predictions = predict_by_id(model, [*known, make_node("alone"), make_edge("far", "off")])
    assert {node_id: prediction.basis for node_id, prediction in predictions.items()} == {
        **dict.fromkeys("az", "given"),
        **dict.fromkeys("by", "predicted"),
        **dict.fromkeys(["alone", "far", "off"], "none"),
    }
    assert (predictions["far"].label, predictions["far"].probabilities) == (None, {"x": 0.5, "y": 0.5})
    assert sum(predictions["b"].probabilities.values()) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_one_class_is_too_few_to_predict(model):
    prediction = predict_by_id(model, [make_label("a", "x"), make_edge("a", "b")])["b"]
    assert (prediction.basis, prediction.probabilities) == ("none", {})


def test_logistic_regression_reads_attributes_and_no_edges():
    known = [make_node("a", [0], "x"), make_node("z", [9], "y")]
    predictions = predict_by_id("lr", [*known, make_node("b", [8]), make_edge("a", "b"), make_edge("a", "bare")])
    assert (predictions["b"].label, predictions["bare"].probabilities) == ("y", {"x": 0.5, "y": 0.5})


def test_gaussian_markov_network_returns_the_posterior_mean():
    predictions = predict_by_id(
        "gmn", [make_label("a", "x"), make_edge("a", "b", weight=2), make_edge("b", "c"), make_label("c", "y")]
    )
    assert predictions["b"].probabilities["x"] == pytest.approx(0.5 + 0.9 * (2 * 0.5 - 0.5) / 3, abs=1e-3)


def test_the_copula_beats_logistic_regression_under_homophily():
    events, truth = generate_planted_graph(nodes=2000, classes=3, homophily=0.7, degree=3, features=2, known=0)
    assert (
        compute_accuracy("clmn", append_labels(events, truth))
        > compute_accuracy("lr", append_labels(events, truth)) + 0.2
    )


def test_wvrn_converges_to_the_weighted_mean_of_neighbours():
    path = [
        make_label("a", "x"),
        make_edge("a", "b", weight=2),
        make_edge("b", "c"),
        make_edge("c", "d", weight=2),
        make_label("d", "y"),
    ]
    predictions = predict_by_id("wvrn", path)
    assert [predictions[node_id].probabilities["x"] for node_id in "bc"] == pytest.approx([0.75, 0.25], abs=1e-3)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_only_classified_nodes_are_output_and_scored(model):
    events, truth = generate_planted_graph(nodes=120, classes=2, known=0)
    users = {node_id for node_id in truth if int(node_id[1:]) % 3 == 0}
    events = append_labels([*events, *(make_node(node_id) | {"type": "user"} for node_id in users)], truth)
    settings = GraphSettings(predict_types=("user",))
    assert predict_by_id(model, events, settings).keys() == users
    report = holdout.evaluate_holdout(
        build_state(events, settings), [model], HoldoutOptions(known=0.5, splits=1), settings
    )
    assert report.scored == pytest.approx(len(users) / 2, abs=1)


@pytest.mark.parametrize(
    ("options", "expected_label", "confidence"),
    [({}, "x", 0.75), ({"thresholds": {"y": 0.2}}, "y", 0.25), ({"min_confidence": 0.8}, None, 0.75)],
)
def test_baseline_label_follows_the_decision_settings(options, expected_label, confidence):
    events = [make_label("a", "x"), make_label("c", "y"), make_edge("a", "b", weight=3), make_edge("b", "c")]
    prediction = predict_by_id("wvrn", events, GraphSettings(**options))["b"]
    assert (prediction.label, prediction.basis, prediction.confidence) == (
        expected_label,
        "predicted",
        pytest.approx(confidence, abs=1e-3),
    )


@pytest.mark.parametrize(
    ("options", "expected_accuracy", "answered"),
    [({}, 0.5, 1), ({"thresholds": {"y": 0.3}}, 1, 1), ({"min_confidence": 0.7}, 0.5, 0.5)],
)
def test_scores_follow_the_decision_settings(options, expected_accuracy, answered):
    run = EvaluationRun(np.array([0, 1]), np.float32([[0.9, 0.1], [0.6, 0.4]]), np.ones(2, bool), 0)
    metrics = compute_run_metrics(run, ["x", "y"], GraphSettings(**options))
    assert (metrics.accuracy, metrics.answered) == (expected_accuracy, answered)


def test_split_keeps_a_label_per_class_and_restores_all_labels():
    sizes = {"common": 20, "pair": 2, "single": 1}
    events = [make_label(f"{name}{n}", name) for name, size in sizes.items() for n in range(size)]
    state = build_state(events)
    before = dict(state.labels)
    report = holdout.evaluate_holdout(state, ["wvrn"], HoldoutOptions(), SETTINGS)
    assert report.classes == {"common": 4, "pair": 1, "single": 0}
    assert state.labels == before


def test_hiding_labels_may_leave_fewer_classes_to_predict():
    events, truth = generate_planted_graph(nodes=200, classes=2, homophily=0.9, known=0)
    pairs = [make_label(f"lone{n}", f"a{n // 2}") for n in range(40)]
    settings = GraphSettings(max_scores=30 * 240)
    state = build_state([*append_labels(events, truth), *pairs], settings)
    precision = (
        holdout.evaluate_holdout(state, ["wvrn"], HoldoutOptions(splits=1), settings).models["wvrn"].average_precision
    )
    assert min(precision["c0"], precision["c1"]) > 0.9


@pytest.mark.parametrize("model", ["wvrn", "gmn"])
def test_pseudo_negatives_are_still_predicted(model):
    neighbour_ids = [f"suspect{n}" for n in range(10)]
    events = [
        make_label("case", "fraud"),
        *(make_edge("case", node_id) for node_id in neighbour_ids),
        make_edge("far", "off"),
    ]
    predictions = predict_by_id(model, events, GraphSettings(background_label="ok"))
    assert {predictions[node_id].label for node_id in neighbour_ids} == {"fraud"}


def test_splits_do_not_depend_on_the_order_of_events():
    events = [make_label(f"n{n}", n % 2) for n in range(40)]
    states = build_state(events), build_state(events[::-1])
    first, second = (set(s.nodes.ids[holdout.sample_test_nodes(s, 0.5, np.random.default_rng(0))]) for s in states)
    assert first == second


def test_metrics_match_their_definitions():
    table = np.array([[0.9, 0.1], [0.9, 0.1], [0.25, 0.75], [0, 0]], np.float32)
    metrics = compute_run_metrics(EvaluationRun(np.array([0, 1, 1, 0]), table, table.any(1), 0), ["x", "y"], SETTINGS)
    assert (metrics.accuracy, metrics.answered) == (0.5, 0.75)
    assert metrics.macro_f1 == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert metrics.calibration_error == pytest.approx((2 * 0.4 + 0.25) / 4)
    assert metrics.average_precision["y"] == pytest.approx((1 + 2 / 3) / 2)


def format_schedule(events, delay):
    """Return ?id for each query, !id for each delivered label, and a dot for any other event."""
    return "".join(
        f"?{step.node_id}"
        if isinstance(step, PredictionQuery)
        else f"!{step.id}"
        if getattr(step, "label", None)
        else "."
        for step in delay_labels(to_events(events), delay)
    )


FILLER = make_edge("p", "q")


@pytest.mark.parametrize(
    ("events", "delay", "expected"),
    [
        ([make_node("a", [1], "x"), FILLER], LabelDelay(), ".?a!a."),
        ([make_label("a", "x"), *[FILLER] * 3], LabelDelay(2), ".?a..!a."),
        ([make_label("a", "x"), make_label("a", "y"), FILLER], LabelDelay(), ".?a!a.!a."),
        ([make_label("a", "x"), make_node_deletion("a"), *[FILLER] * 3], LabelDelay(2), ".?a...."),
        ([make_label("a", "x"), make_label("a", None), *[FILLER] * 3], LabelDelay(2), ".?a...."),
        (
            [make_label("a", "x") | {"ts": 0}, FILLER | {"ts": 59}, FILLER | {"ts": 60}],
            LabelDelay(60, "seconds"),
            ".?a.!a.",
        ),
    ],
)
def test_label_is_queried_once_and_delivered_after_its_delay(events, delay, expected):
    assert format_schedule(events, delay) == expected


def test_time_delay_requires_timestamps():
    with pytest.raises(RsmError, match="before any ts"):
        format_schedule([make_label("a", "x")], LabelDelay(60, "seconds"))


@pytest.mark.parametrize("model", ["rsm", "rsm-plain", "clmn", "wvrn"])
def test_progressive_validation_uses_only_earlier_events(model):
    events, truth = generate_planted_graph(nodes=200, classes=3, homophily=0.9, features=0, known=0)

    def compute_progressive_accuracy(stream, delay=0):
        return (
            progressive.evaluate_progressive(to_events(stream), [model], LabelDelay(delay), SETTINGS)
            .models[model]
            .accuracy
        )

    assert compute_progressive_accuracy(append_labels(events, truth)) > 0.8
    assert compute_progressive_accuracy(append_labels(events, shuffle_labels(truth))) < 0.45
    assert compute_progressive_accuracy([*append_labels([], truth), *events]) < 0.45
    assert compute_progressive_accuracy(append_labels(events, truth), delay=1_000) == 0


def test_on_a_stream_only_labels_of_the_predicted_types_are_scored():
    events, truth = generate_planted_graph(nodes=200, classes=2, homophily=0.9, features=0, known=0)
    users = [node_id for node_id in truth if int(node_id[1:]) % 4 == 0]
    deletion_events = [make_node_deletion(users[0]), make_label(users[0], "c0")]  # deletion also removes the type
    stream = [
        *events,
        *(make_node(node_id) | {"type": "user"} for node_id in users),
        *deletion_events,
        *append_labels([], truth),
    ]
    report = progressive.evaluate_progressive(
        to_events(stream), ["rsm", "wvrn"], LabelDelay(), GraphSettings(predict_types=("user",))
    )
    assert report.scored == len(users) - 1
    assert "151 labels came on a node with none of the --predict-types" in report.protocol
    assert min(summary.accuracy for summary in report.models.values()) > 0.8
    with pytest.raises(RsmError, match="200 labels came on a node with none"):
        progressive.evaluate_progressive(
            to_events(stream), ["wvrn"], LabelDelay(), GraphSettings(predict_types=("usr",))
        )


@pytest.mark.parametrize("model", ["rsm", "wvrn"])
def test_query_for_an_expired_node_is_unanswered(model):
    stream = [make_label("a", "x"), make_label("b", "y"), make_node("c", label="x") | {"transient": True}]
    report = progressive.evaluate_progressive(to_events(stream), [model], LabelDelay(), GraphSettings(edge_ttl=60))
    assert (report.scored, report.models[model].answered) == (3, 0)


def test_online_wvrn_ignores_neighbours_of_unselected_classes():
    common = [make_label(f"n{n}", "xy"[n % 2]) for n in range(4)]
    stream = [
        *common,
        *(make_label(f"lone{n}", f"a{n}") for n in range(20)),
        make_edge("new", "lone0"),
        make_label("new", "x"),
    ]
    assert (
        progressive.evaluate_progressive(to_events(stream), ["wvrn"], LabelDelay(), GraphSettings(max_scores=1)).scored
        == 25
    )
