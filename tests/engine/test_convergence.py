"""After any events, the default model's converged scores equal those of the reference implementation."""

import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import synthetic_graphs
from engine_harness import apply_in_batches
from rsm_stream import Classifier
from rsm_stream.engine.engine import Engine
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.settings import GraphSettings
from streams import (
    build_event_strategy,
    generate_churn,
    generate_planted_graph,
    generate_role_graph,
    make_edge,
    make_edge_deletion,
    make_label,
    split_into_batches,
    update_view,
)

EXACT_TOLERANCE = 0.002  # classes under 0.001 are not listed
EMITTED_TOLERANCE = 0.02 + EXACT_TOLERANCE


def assert_close(predictions, expected, tolerance):
    assert predictions.keys() == expected.keys()
    for node_id, probabilities in expected.items():
        actual = dict.fromkeys(probabilities, 0) | predictions[node_id].probabilities
        assert actual == pytest.approx(probabilities, abs=tolerance), node_id


def assert_engine_matches(engine, view, events):
    engine.propagate_until_converged()
    update_view(view, engine.emit_predictions())
    expected = reference.compute_probabilities(
        reference.build_graph(events, engine.state.edge_types.directed_types), engine.model
    )
    assert_close(view, expected, EMITTED_TOLERANCE)
    assert_close({prediction.id: prediction for prediction in engine.predict_all()}, expected, EXACT_TOLERANCE)


def build_refitted_engine(events, **options):
    engine, view = Engine(GraphState(GraphSettings(**options))), {}
    apply_in_batches(engine, view, events, batch_size=10**6)
    engine.refit_model()
    return engine, view


@settings(max_examples=150)
@given(batches=st.lists(st.lists(build_event_strategy(), min_size=1, max_size=12), min_size=1, max_size=6))
def test_converged_classifier_equals_recomputation(batches):
    classifier, view = Classifier(directed_types=["pays"]), {}
    for batch in batches:
        update_view(view, classifier.apply(batch))
        assert not classifier.rejected
    update_view(view, classifier.settle())
    assert_engine_matches(classifier.engine, view, list(chain.from_iterable(batches)))


@settings(max_examples=150)
@given(events=st.lists(build_event_strategy(), min_size=10, max_size=60), size=st.integers(1, 20))
def test_incremental_path_alone_equals_recomputation(events, size):
    start = [make_label("a", "x"), make_label("b", "y"), make_edge("a", "c"), make_edge("b", "d")]
    start += [{"op": "node", "id": node_id, "features": {"p": n, "q": "uv"[n % 2]}} for n, node_id in enumerate("abcd")]
    engine, view = build_refitted_engine(start, directed_types=("pays",))
    apply_in_batches(engine, view, events, size)
    assert_engine_matches(engine, view, start + events)


@pytest.mark.parametrize("seed", range(3))
def test_every_channel_stays_exact_through_churn(seed):
    structure, truth = generate_role_graph(seed=seed)
    events = structure + generate_planted_graph(nodes=200, classes=3, features=4, seed=seed)[0]
    engine, view = build_refitted_engine(events)
    assert engine.model.kernel_expansion is not None
    assert engine.model.kernel_attribute_count == 4

    changes = generate_churn([*truth, *(f"n{n}" for n in range(200))], 1500, seed)
    apply_in_batches(engine, view, changes)
    assert_engine_matches(engine, view, events + changes)


@pytest.mark.parametrize("background", [None, "c0"])
@pytest.mark.parametrize("swapped", [False, True])
def test_types_directions_and_damped_weights_stay_exact(background, swapped):
    rng, (events, truth) = random.Random(0), synthetic_graphs.generate_signed_graph(node_count=400)
    events += synthetic_graphs.generate_sender_receiver_graph(node_count=400)[0][:1000]
    events = [event | {"weight": rng.lognormvariate(3, 3)} for event in events]
    events, _ = synthetic_graphs.add_label_sample(events, truth, labelled_fraction=0.4, only_class=background and "c1")
    engine, view = build_refitted_engine(events, directed_types=("pays",), background_label=background)
    assert engine.model.relation_channel is not None
    assert engine.model.edge_weight_transform.exponent < 1

    snapshot = engine.create_snapshot()
    changes = generate_churn(truth, 800, seed=0, types=["friend", "pays", "unknown"])
    changes += [make_label(node, "c1") for node in rng.sample(sorted(truth), 20)]
    apply_in_batches(engine, view, changes)
    if swapped:
        engine.swap_model(snapshot, snapshot.fit(model_id=9))
    assert_engine_matches(engine, view, events + changes)


def test_channel_logits_sum_to_the_score():
    events, _ = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_signed_graph(node_count=400), labelled_fraction=0.3
    )
    engine, _ = build_refitted_engine(events)
    scorer, nodes = engine.create_snapshot().fit(model_id=2), np.arange(400, dtype=np.int32)
    assert sum(scorer.compute_channel_logits(nodes).values()) == pytest.approx(scorer.score_nodes(nodes)[1], abs=1e-4)


def test_wide_sparse_features_stay_exact():
    events, truth = generate_planted_graph(nodes=300, features=0)
    for index, (node_id, name) in enumerate(truth.items()):
        tags = [f"{name}.{index % 11}", f"noise{index % 37}"]
        events.append({"op": "node", "id": node_id, "features": {"tags": tags, "age": index, f"w{index % 9}": -3.5}})
    engine, view = build_refitted_engine(events)
    assert engine.model.scaler.ranked_column_count == 1
    changes = generate_churn(truth, 500, seed=0)
    apply_in_batches(engine, view, changes)
    assert_engine_matches(engine, view, events + changes)


def test_swap_model_applies_the_changes_since_the_snapshot():
    events, truth = generate_planted_graph(nodes=300, features=4)
    engine, view = build_refitted_engine(events)
    snapshot = engine.create_snapshot()
    changes = generate_churn(truth, 800, seed=1)
    apply_in_batches(engine, view, changes)
    engine.swap_model(snapshot, snapshot.fit(model_id=9))

    assert engine.model.id == 9
    assert engine.unfitted_changes.edge_count > 0
    assert_engine_matches(engine, view, events + changes)


def test_sync_scorer_finishes_when_changes_exceed_its_limit():
    events, truth = generate_planted_graph(nodes=300, features=4)
    engine, view = build_refitted_engine(events)
    scorer = (snapshot := engine.create_snapshot()).fit(model_id=9)
    changes = split_into_batches(generate_churn(truth, 3000, seed=1), 100)
    for batch_count, batch in enumerate(changes, 1):
        apply_in_batches(engine, view, batch)
        if batch_count > 5 and engine.sync_scorer(scorer, max_node_count=30):
            break
    assert 7 < batch_count < 20
    engine.swap_model(snapshot, scorer)
    apply_in_batches(engine, view, changes[batch_count])
    assert_engine_matches(engine, view, events + list(chain.from_iterable(changes[: batch_count + 1])))


def test_deleting_a_huge_weight_leaves_no_rounding_error():
    events, _ = generate_planted_graph(nodes=100, features=4)
    engine, view = build_refitted_engine(events)
    changes = [make_edge("n0", f"n{n}", key="k", weight=1e15) for n in range(1, 30)]
    changes += [make_edge_deletion("n0", f"n{n}", key="k") for n in range(1, 30)]
    apply_in_batches(engine, view, changes, batch_size=3)
    assert_engine_matches(engine, view, events)


def test_a_hub_is_exact_despite_tiny_residuals_at_its_leaves():
    events, _ = generate_planted_graph(nodes=200, features=4)
    leaves = [make_edge("hub", f"leaf{n}") for n in range(60_000)]
    engine, view = build_refitted_engine([*events, {"op": "node", "id": "hub", "features": [1, 0, 0, 0]}, *leaves])
    engine.propagate_until_converged()
    apply_in_batches(
        engine,
        view,
        [{"op": "node", "id": "hub", "features": [0.8, 0, 0, 0]}, *({**e, "op": "delete_edge"} for e in leaves[:9000])],
    )
    (streamed,) = (prediction for prediction in engine.predict_all() if prediction.id == "hub")
    (recomputed,) = (
        prediction for prediction in Engine(engine.state, engine.model).predict_all() if prediction.id == "hub"
    )
    assert streamed.probabilities == pytest.approx(recomputed.probabilities, abs=2e-4)


@pytest.mark.parametrize("similarity", ["linear", "polynomial", "sigmoid", "cauchy"])
def test_streamed_scores_equal_bulk_scores_for_every_similarity(similarity):
    events, truth = generate_role_graph()
    engine, view = build_refitted_engine(events, similarity=similarity)
    assert engine.model.kernel_expansion.landmarks.similarity.name == similarity
    apply_in_batches(engine, view, generate_churn(truth, 300, seed=0))
    engine.propagate_until_converged()
    recomputed = {
        prediction.id: prediction.probabilities for prediction in Engine(engine.state, engine.model).predict_all()
    }
    for node_id, prediction in update_view(view, engine.emit_predictions()).items():
        for name in prediction.probabilities.keys() | recomputed[node_id].keys():
            assert prediction.probabilities.get(name, 0) == pytest.approx(
                recomputed[node_id].get(name, 0), abs=EMITTED_TOLERANCE
            )


def test_an_event_rescores_only_the_nodes_that_it_affects():
    path_events = [make_edge(n, n + 1) for n in range(3000)] + [make_label(n, n // 500 % 2) for n in range(0, 3000, 10)]
    engine, _ = build_refitted_engine(path_events)
    engine.propagate_until_converged()
    engine.emit_predictions()

    engine.apply_events(EventDecoder().decode_objects([make_label(1505, 0)]).events)
    engine.propagate_until_converged()
    assert 3 <= engine.dirty_count <= 30
    assert {int(update.id) for update in engine.emit_predictions()} <= set(range(1501, 1510))
