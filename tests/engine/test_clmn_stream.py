"""The copula model between refits."""

import numpy as np
import pytest

from engine_harness import apply_in_batches, assert_equals_recomputation, build_fitted_engine, run_to_convergence
from streams import (
    generate_churn,
    generate_planted_graph,
    make_edge,
    make_edge_deletion,
    make_label,
    make_node_deletion,
)


def build_clmn_engine(events):
    return build_fitted_engine(events, model="clmn")


@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize("features", [0, 4])
def test_scores_after_churn_equal_a_recomputation(count, features):
    events, truth = generate_planted_graph(nodes=400, features=features)
    engine, view = build_clmn_engine([*events, *(make_edge("hub", node_id) for node_id in truth)])
    apply_in_batches(engine, view, generate_churn([*truth, "hub"], count, seed=0))
    assert_equals_recomputation(engine, view)


@pytest.mark.parametrize("features", [0, 4])
def test_new_nodes_are_classified_almost_as_well_as_after_a_refit(features):
    events, truth = generate_planted_graph(nodes=2000, features=features, homophily=0.8)
    new_ids = set(list(truth)[::10])
    initial_events, later_events = [], []
    for event in events:
        (later_events if new_ids & {event.get(end) for end in ("id", "src", "dst")} else initial_events).append(event)
    engine, view = build_clmn_engine(initial_events)

    def measure_accuracy():
        run_to_convergence(engine, view)
        return np.mean([view[node_id].label == truth[node_id] for node_id in new_ids if view[node_id].basis != "given"])

    apply_in_batches(engine, view, later_events)
    before = measure_accuracy()
    engine.refit_model()
    assert 0.7 < before > measure_accuracy() - 0.05


def test_a_label_affects_its_neighbours_without_a_refit_until_it_is_removed():
    engine, view = build_clmn_engine(
        [*generate_planted_graph(nodes=300, features=0)[0], make_label("old", "c1"), make_edge("old", "friend")]
    )

    def apply_and_converge(*events):
        apply_in_batches(engine, view, events)
        return run_to_convergence(engine, view)

    assert apply_and_converge(make_edge("x", "y"), make_label("y", "c2"))["x"].label == "c2"
    assert apply_and_converge(make_label("y", "c0"))["x"].label == "c0"
    assert apply_and_converge(make_edge_deletion("x", "y"))["x"].basis == "none"
    assert view["friend"].label == "c1"
    assert apply_and_converge(make_label("old", "c3"))["friend"].label == "c3"
    assert apply_and_converge(make_label("old", None))["friend"].basis == "none"
    assert apply_and_converge(make_label("old", "c1"), make_node_deletion("old"))["friend"].basis == "none"
