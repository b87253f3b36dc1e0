"""Arriving labels are checked against the last emitted prediction."""

import random
from collections import Counter

import msgspec
import numpy as np

from rsm_stream import Classifier
from rsm_stream.engine.emitter import CONFIDENCE_BOUNDS
from rsm_stream.engine.live_accuracy import RECENT_CHECK_COUNT, Accuracy, ClassAccuracy, HitCounts
from streams import (
    generate_churn,
    generate_planted_graph,
    make_edge,
    make_label,
    make_node_deletion,
    split_into_batches,
    update_view,
)

TWO_LABELS = [make_label("bad", "fraud"), make_label("good", "ok")]


def compute_accuracy(*batches, **settings):
    classifier = Classifier(**settings)
    for batch in batches:
        classifier.apply(batch)
    return classifier.engine.live_accuracy.counts


def test_counts_equal_those_of_a_subscriber():
    events, truth = generate_planted_graph(nodes=500, features=4, homophily=0.4, seed=3)
    classifier, view, expected = Classifier(min_confidence=0.5), {}, Counter()
    update_view(view, classifier.apply(events))
    for name in set(truth.values()):
        expected[name, "unpredicted"] = sum(p.basis == "given" and p.label == name for p in view.values())
    for batch in split_into_batches([node_id for node_id in truth if view[node_id].basis != "given"], 7):
        for node_id in batch:
            name, predicted = truth[node_id], view[node_id].label
            expected[name, "labels" if predicted else "abstained"] += 1
            expected[predicted, "predictions"] += 1
            expected[name, "correct"] += predicted == name
        update_view(view, classifier.apply([make_label(node_id, truth[node_id]) for node_id in batch]))

    counts = classifier.engine.live_accuracy.counts
    assert counts.classes.keys() == set(truth.values())
    for name, stats in counts.classes.items():
        actual = (
            stats.recall.checked,
            stats.precision.checked,
            stats.recall.correct,
            stats.abstained,
            stats.unpredicted,
        )
        assert actual == tuple(
            expected[name, kind] for kind in ("labels", "predictions", "correct", "abstained", "unpredicted")
        )
        assert stats.precision.correct == stats.recall.correct < stats.recall.checked
    assert counts.overall.correct == sum(expected[name, "correct"] for name in counts.classes)


def test_a_prediction_is_checked_once_and_only_against_its_own_node():
    start = [*TWO_LABELS, *(make_edge("bad", name) for name in "abc")]
    counts = compute_accuracy(
        start,
        [make_label("a", "fraud")],
        [make_label("a", "fraud")],  # a repeat
        [make_label("a", "ok")],  # a correction
        [make_node_deletion("b"), make_label("b", "ok")],  # a new node with the same id
        [make_label("c", "ok"), make_label("c", None)],
    )
    assert counts.overall == HitCounts(1, 1, 1)
    assert counts.classes["ok"] == ClassAccuracy(unpredicted=3)


def test_a_stale_prediction_is_checked_exactly_once():
    classifier = Classifier()
    classifier.apply([*TWO_LABELS, make_edge("bad", "a")])
    classifier.engine.force_emit_all()
    for name in ("ok", "fraud"):
        classifier.apply_decoded(classifier._decoder.decode_objects([make_label("a", name)]))
    assert classifier.engine.live_accuracy.counts.overall == HitCounts(1, 0, 0)


def test_recent_accuracy_follows_event_order():
    names = [f"n{index}" for index in range(5 * RECENT_CHECK_COUNT)]
    start = [*TWO_LABELS, *(make_edge("bad", name) for name in names)]
    random.Random(0).shuffle(names)
    labels = [
        make_label(name, "fraud" if index < 4 * RECENT_CHECK_COUNT + 50 else "ok") for index, name in enumerate(names)
    ]
    counts = compute_accuracy(start, labels)
    precision = counts.classes["fraud"].precision
    assert (precision.share, precision.recent_share) == (0.85, 0.25)
    assert counts.classes["fraud"].recall.recent_share == 1
    assert msgspec.json.decode(msgspec.json.encode(counts), type=Accuracy) == counts


def test_unused_classes_are_evicted_past_max_classes():
    counts = compute_accuracy(TWO_LABELS, *([make_label("a", f"class {index}")] for index in range(9)), max_classes=3)
    assert counts.classes.keys() == {"fraud", "ok", "class 8"}


def test_prediction_counts_match_the_emitted_predictions():
    events, truth = generate_planted_graph(nodes=200, features=4, known=0.2, seed=1)
    classifier, view = Classifier(min_confidence=0.6), {}
    new_class = [make_label("n1", "new"), {"op": "node", "id": "alone"}], [make_label("n1", None)]
    for batch in [events, *new_class, *split_into_batches(generate_churn(truth, 200, seed=2), 20)]:
        update_view(view, classifier.apply(batch))
        counts = classifier.engine.emitter.get_prediction_counts()
        kinds = Counter((p.basis, p.label) for p in view.values())
        assert counts.counts_by_class == {name: kinds["predicted", name] for name in counts.classes}
        assert (counts.abstained_count, counts.no_evidence_count) == (kinds["predicted", None], kinds["none", None])
        assert counts.given_count == len(classifier.engine.state.labels)
        bins = np.searchsorted(CONFIDENCE_BOUNDS, [p.confidence for p in view.values() if p.basis == "predicted"])
        assert counts.counts_by_confidence == np.bincount(bins, minlength=len(CONFIDENCE_BOUNDS)).tolist()
    assert counts.abstained_count
