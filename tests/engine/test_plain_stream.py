"""The plain model on a stream: its converged scores equal a recomputation from the graph and the stored model."""

import msgspec
import numpy as np
import pytest

from engine_harness import apply_in_batches, assert_equals_recomputation, build_fitted_engine
from rsm_stream import Classifier
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models.plain.model import PlainModel, predict_plain
from rsm_stream.models.plain.neighbourhoods import HUB_DEGREE, CsrRows, gather_adjacency_rows
from rsm_stream.models.registry import deserialise_model, serialise_model
from streams import generate_churn, generate_planted_graph, make_edge, make_edge_deletion, make_label

FIXED_SETTINGS = {
    "alpha": 0.6,
    "beta": 0.5,
    "sigma": 0.4,
    "prior": "propagated",
    "feature_norm": "min-max",
    "node_norm": "none",
}


def build_plain_engine(events, **options):
    return build_fitted_engine(events, **{"model": "rsm-plain", "graphlets": True, **FIXED_SETTINGS, **options})


OPTIONS = [{}, {"hops": 2, "feedback": True}, {"inference": "none", "graphlets": False}, {"model": "rsm-iid"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_refit_equals_the_batch_algorithm(options):
    engine, view = build_plain_engine(generate_planted_graph(nodes=400, features=4)[0], **options)
    expected = predict_plain(GraphSnapshot.from_state(engine.state).build_matrices(), engine.state.settings)[0]
    for node_id, prediction in view.items():
        row = [prediction.probabilities.get(name, 0) for name in engine.model.classes]
        assert row == pytest.approx(expected[engine.state.nodes.find_nodes([node_id])[0]], abs=0.003)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("count", [3, 400])
def test_scores_after_churn_equal_a_recomputation(options, count):
    events, truth = generate_planted_graph(nodes=400, features=4)
    engine, view = build_plain_engine(events, **options)
    apply_in_batches(engine, view, generate_churn(truth, count, seed=0))
    assert_equals_recomputation(engine, view)


@pytest.mark.parametrize("hops", [1, 2])
def test_scores_stay_exact_when_a_degree_crosses_hub_degree(hops):
    spokes = [("hub", f"n{n}") for n in range(HUB_DEGREE + 1)]
    engine, view = build_plain_engine(
        [*generate_planted_graph(nodes=400)[0], *(make_edge(*pair) for pair in spokes[1:])], hops=hops
    )
    for change in (make_edge, make_edge_deletion):
        apply_in_batches(engine, view, [change(*spokes[0])])
        assert_equals_recomputation(engine, view)


def test_gathered_rows_equal_the_rows_of_the_weight_matrix():
    events, truth = generate_planted_graph(nodes=60, features=0)
    engine, _ = build_plain_engine(
        [*events, *generate_churn(truth, 400, seed=2), make_edge("n1", "n2", weight=0, key="nothing")]
    )
    nodes = np.arange(engine.state.row_count)[::-1].copy()
    expected = CsrRows.from_matrix(GraphSnapshot.from_state(engine.state).build_matrices().adjacency[nodes])
    for actual_array, expected_array in zip(
        gather_adjacency_rows(engine.state.adjacency.neighbours, nodes), expected, strict=True
    ):
        assert actual_array == pytest.approx(expected_array)


def test_an_event_rescores_only_the_nodes_that_it_affects():
    engine, _ = build_plain_engine(
        [make_edge(n, n + 1) for n in range(3000)] + [make_label(n, n // 500 % 2) for n in range(0, 3000, 10)]
    )
    engine.apply_events(EventDecoder().decode_objects([make_label(1505, 0)]).events)
    engine.propagate_until_converged()
    assert 3 <= engine.dirty_count <= 15


@pytest.mark.parametrize(
    ("change", "is_due"), [({}, False), ({"threads": 3}, False), ({"hops": 2}, True), ({"model": "rsm"}, True)]
)
def test_changed_settings_after_a_restart_trigger_a_refit(change, is_due):
    events, _ = generate_planted_graph(nodes=100)
    old, _ = build_plain_engine(events)
    model, fitted_with = deserialise_model(serialise_model(old.model, old.state.settings))
    classifier = Classifier(**msgspec.structs.asdict(fitted_with) | change)
    classifier.apply(events)
    state = classifier.engine.state
    state.change_counts = old.unfitted_changes
    engine = Engine(state, model, model_settings=fitted_with)
    assert engine.is_refit_due(idle=False) == is_due
    engine.refit_model()
    assert not engine.is_refit_due(idle=True)
    assert isinstance(engine.model, PlainModel) == (state.settings.model != "rsm")
