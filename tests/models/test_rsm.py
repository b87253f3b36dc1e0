"""The default model's solvers against direct solutions, and the behaviour of its channels."""

import random

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import softmax

import reference
from rsm_stream import Classifier
from rsm_stream.graph.features import FeatureStore
from rsm_stream.models.common import label_propagation
from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.scaling import fit_feature_scaler
from rsm_stream.models.rsm import fitting, ridge
from rsm_stream.models.rsm.stacking import fit_logit_correction
from streams import generate_planted_graph, generate_role_graph, make_edge, make_label, make_node


def predict_unlabelled(events):
    classifier = Classifier()
    classifier.apply(events)
    return [prediction for prediction in classifier.predictions().values() if prediction.basis != "given"]


def compute_accuracy(predictions, truth):
    return np.mean([prediction.label == truth[prediction.id] for prediction in predictions if prediction.id in truth])


@pytest.mark.parametrize("path", ["exact", "lanczos"])
def test_ridge_equals_a_direct_solution_in_every_fold(path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((60, 12), np.float32)
    folds = StratifiedFolds.from_labels(rows[:, :3].argmax(1).astype(np.int32), 3)
    targets, centred = folds.one_hot - folds.one_hot.mean(0), rows - rows.mean(0)
    if path == "exact":
        solver = ridge._ExactSolver(rows, targets, folds)
    else:
        solver = ridge._LanczosSolver([sp.csr_array(rows)], targets, folds)

    def solve_directly(trained):
        part = centred[trained]
        return np.linalg.solve(part.T @ part + np.eye(12) / solver._gram_scale, part.T @ targets[trained])

    expected = np.stack(
        [solve_directly(folds.build_training_mask()[:, split, 0] > 0) for split in range(folds.split_count)], axis=1
    )
    assert solver.compute_weights(np.equal(ridge._PENALTIES, 1).astype(np.float32)) == pytest.approx(expected, abs=1e-3)
    assert solver.predict_out_of_fold(1.0) == pytest.approx(
        folds.select_out_of_fold(np.tensordot(centred, expected, 1)), abs=1e-3
    )


def test_label_propagation_reaches_the_fixed_point():
    half = sp.random_array((80, 80), density=0.03, rng=0, dtype=np.float32)
    adjacency = (half + half.T).tocsr()
    labelled, one_hot = np.arange(6), np.eye(3, dtype=np.float32)[[0, 1, 2, 0, 1, 0]]
    mean = adjacency.toarray() / np.maximum(adjacency.sum(1), 1e-30)[:, None]
    expected = reference.solve_label_propagation(mean, np.arange(80) < 6, np.vstack([one_hot, np.zeros((74, 3))]))
    assert label_propagation.propagate_labels(adjacency, labelled, one_hot, tolerance=1e-6) == pytest.approx(
        expected, abs=1e-4
    )


def test_logit_correction_recovers_the_residual_logits():
    rng = np.random.default_rng(0)
    rows = rng.normal(3, 1, (3000, 2)).astype(np.float32)
    true_logits = np.stack([rows[:, 0] - rows[:, 1] + 1, np.zeros(3000)], axis=1)
    classes = (rng.random(3000) > softmax(true_logits, axis=1)[:, 0]).astype(np.int32)
    given = np.stack([rows[:, 0], np.zeros(3000, np.float32)], axis=1)
    correction = fit_logit_correction(np.array([rows] * 6), given, StratifiedFolds.from_labels(classes, 2))
    corrected = given + rows @ correction.weights + correction.intercept
    assert np.abs(softmax(corrected, axis=1) - softmax(true_logits, axis=1)).mean() < 0.02


def test_kernel_expansion_separates_structural_roles(monkeypatch):
    events, truth = generate_role_graph()
    kernel_accuracy = compute_accuracy(predict_unlabelled(events), truth)
    monkeypatch.setattr(fitting._Fitter, "_select_kernel_head", lambda *_: None)
    assert kernel_accuracy > 0.95 > compute_accuracy(predict_unlabelled(events), truth) + 0.1


def test_new_label_propagates_when_features_explain_the_training_labels():
    events, truth = generate_planted_graph(nodes=2000, features=0)
    classifier = Classifier()
    classifier.apply([*events, *(make_node(node_id, {"tell": name}) for node_id, name in truth.items())])
    for name in ("c0", "c1", "c2", "c3"):
        emitted = {
            prediction.id: prediction
            for prediction in classifier.apply([make_edge(f"x{name}", f"y{name}"), make_label(f"y{name}", name)])
        }
        assert (emitted[f"x{name}"].label, emitted[f"x{name}"].model_id) == (name, 1)
        assert emitted[f"x{name}"].confidence > 0.5


def test_confidence_decays_with_distance_from_a_single_label():
    chain = {
        prediction.id: prediction
        for prediction in predict_unlabelled(
            [make_label(0, "A"), make_label("z", "B"), *(make_edge(n, n + 1) for n in range(10))]
        )
    }
    assert {prediction.label for prediction in chain.values()} == {"A"}
    assert chain["1"].confidence > max(chain["5"].confidence, 0.75)
    assert chain["1"].confidence > chain["2"].confidence - 0.01


@pytest.mark.parametrize("labels_per_class", [2, 3, 4, 6, 10, 20])
def test_class_between_two_others_is_predicted(labels_per_class):
    centres = {"A": 0, "B": 5, "C": 10}
    known = [
        make_node(f"{name}{n}", {"v": point + n / 10}, name)
        for name, point in centres.items()
        for n in range(labels_per_class)
    ]
    predictions = predict_unlabelled(known + [make_node(name, {"v": point + 0.05}) for name, point in centres.items()])
    assert [prediction.label for prediction in predictions] == [prediction.id for prediction in predictions]


@pytest.mark.parametrize("large", [[9000], [9000, 9100]])
def test_scaling_preserves_large_gaps_between_values(large):
    known = [*(make_node(n, {"v": n}, "A") for n in range(10, 20)), *(make_node(n, {"v": n}, "B") for n in large)]
    predictions = predict_unlabelled([*known, make_node("A", {"v": 40}), make_node("B", {"v": 8000})])
    assert [prediction.label for prediction in predictions] == [prediction.id for prediction in predictions]


def test_xor_of_features_is_learned():
    corners = {"00": "even", "01": "odd", "10": "odd", "11": "even"}
    known = [
        make_node(f"{point}.{n}", list(map(int, point)), name) for point, name in corners.items() for n in range(3)
    ]
    assert (
        compute_accuracy(
            predict_unlabelled(known + [make_node(point, list(map(int, point))) for point in corners]), corners
        )
        == 1
    )


def test_feature_absent_from_labelled_nodes_is_not_evidence():
    known = [make_node("a", {"c": "DE"}, "A"), make_node("b", {"c": "FR"}, "B")]
    predictions = predict_unlabelled([*known, make_node("x", {"c": "US"}), make_node("y", {"other": 3})])
    assert [prediction.basis for prediction in predictions] == ["none", "none"]


def test_adding_and_removing_a_class_emits_only_affected_nodes():
    classifier = Classifier()
    classifier.apply(generate_planted_graph(nodes=2000, known=0.3)[0])
    for event in (make_label("typo", "cc"), make_label("typo", None)):
        assert len(classifier.apply([event])) < 1500


def test_heterophily_is_learned():
    rng = random.Random(0)
    events = [
        {"op": "edge", "src": f"buyer{rng.randrange(300)}", "dst": f"shop{rng.randrange(300)}"} for _ in range(2500)
    ]
    truth = {f"{kind}{n}": kind for kind in ("buyer", "shop") for n in range(300)}
    assert (
        compute_accuracy(predict_unlabelled(events + [make_label(*item) for item in list(truth.items())[::10]]), truth)
        > 0.95
    )


def test_random_labels_give_low_confidence():
    events, truth = generate_planted_graph(nodes=2000, known=0)
    rng = random.Random(0)
    predictions = predict_unlabelled(
        events + [make_label(node_id, rng.choice("abcd")) for node_id in list(truth)[:400]]
    )
    assert np.mean([prediction.confidence for prediction in predictions]) < 0.33


def test_confidence_is_calibrated():
    events, truth = generate_planted_graph(nodes=4000, degree=6, homophily=0.4)
    predictions = predict_unlabelled(events)
    assert np.mean([prediction.confidence for prediction in predictions]) == pytest.approx(
        compute_accuracy(predictions, truth), abs=0.04
    )


def test_units_and_outliers_of_a_column_do_not_matter():
    values = np.random.default_rng(0).standard_normal((400, 2))
    truth = {str(n): "high" if first > 0 else "low" for n, (first, _) in enumerate(values)}
    skewed = [{"amount": float(np.exp(9 * first)), "noise": 1e20 * second} for first, second in values.tolist()]
    events = [make_node(n, features, truth[str(n)] if n < 80 else None) for n, features in enumerate(skewed)]
    assert compute_accuracy(predict_unlabelled(events), truth) > 0.9


def test_unique_labels_do_not_displace_frequent_classes(caplog):
    events, truth = generate_planted_graph(nodes=1000)
    classifier = Classifier(max_scores=200_000)
    classifier.apply(events + [make_label(f"x{n}", f"id{n}") for n in range(100)])
    predictions = classifier.predictions()
    assert classifier.engine.model.classes == ["c0", "c1", "c2", "c3"]
    assert (predictions["x7"].label, predictions["x7"].basis) == ("id7", "given")
    assert compute_accuracy(predictions.values(), truth) > 0.85
    assert "max_scores" in caplog.text


def test_feature_with_a_unique_value_per_node_is_dropped(monkeypatch):
    monkeypatch.setattr("rsm_stream.models.common.scaling.MAX_SCALED_COLUMN_COUNT", 100)
    events, truth = generate_planted_graph(nodes=1000)
    classifier = Classifier()
    classifier.apply(events + [make_node(node_id, {"session": f"s-{node_id}"}) for node_id in truth])
    assert len(classifier.engine.model.scaler.columns) == 16
    assert compute_accuracy(classifier.predictions().values(), truth) > 0.85


WIDE_FEATURES = {
    "vector": {"wide": [2.0] * 50_000},
    "numbers": {f"wide{index}": 2.0 for index in range(50_000)},
    "tags": {"wide": [f"tag{index}" for index in range(50_000)]},
}


@pytest.mark.parametrize("form", WIDE_FEATURES)
def test_one_wide_node_adds_no_columns_to_a_model_with_many_classes(form):
    classifier = Classifier()
    classifier.apply([make_node(f"n{index}", {"group": f"g{index % 64}"}, f"c{index % 64}") for index in range(320)])
    classifier.apply([make_node("wide", WIDE_FEATURES[form], "c0"), make_node("unlabelled", {"group": "g7"})])
    assert classifier.predictions()["unlabelled"].label == "c7"
    assert {name for name, _ in classifier.engine.model.scaler.columns} == {"group"}


@pytest.mark.parametrize(("node_count", "class_count", "expected"), [(1, 40, 50_000), (1, 41, 0), (64, 64, 50_000)])
def test_the_weight_budget_has_a_minimum_and_grows_with_the_input(node_count, class_count, expected):
    table = FeatureStore()
    table.reserve_nodes(node_count)
    for index in range(node_count):
        table.merge_features(index, [1.0] * 50_000)
    scaler = fit_feature_scaler(table.create_snapshot(), np.ones(node_count, bool), np.arange(node_count), class_count)
    assert len(scaler.columns) == expected
