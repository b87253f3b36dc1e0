"""The propagation that one event causes is spread over batches, and later events do not wait for it."""

import pytest

from engine_harness import assert_equals_recomputation, build_fitted_engine
from rsm_stream.engine.tolerance import MIN_PUSH_TOLERANCE
from rsm_stream.ingest.decoder import EventDecoder
from streams import generate_planted_graph, make_edge, make_label, update_view


@pytest.fixture
def engine_with_pending_pushes():
    """An engine whose last batch labelled a hub and added an edge to a new node."""
    events, truth = generate_planted_graph(nodes=500, features=0, degree=4)
    engine, view = build_fitted_engine([*events, *(make_edge("hub", node_id) for node_id in truth)])
    engine.apply_events(EventDecoder().decode_objects([make_label("hub", "c0"), make_edge("new", "n1")]).events)
    return engine, view


def test_propagation_past_the_visit_limit_continues_in_later_calls(engine_with_pending_pushes):
    engine, view = engine_with_pending_pushes
    call_count = 1
    while not engine.propagate(MIN_PUSH_TOLERANCE, MIN_PUSH_TOLERANCE, visit_budget=0, max_visit_count=200):
        update_view(view, engine.emit_predictions())
        call_count += 1
    assert call_count > 5
    assert_equals_recomputation(engine, view)


def test_nodes_named_by_events_are_scored_before_their_neighbours(engine_with_pending_pushes):
    engine, view = engine_with_pending_pushes
    assert engine.propagate(MIN_PUSH_TOLERANCE, MIN_PUSH_TOLERANCE, visit_budget=0)
    assert engine.dirty_count > 100
    updates = engine.emit_predictions(max_node_count=3)
    assert {"hub", "new"} <= {update.id for update in updates}
    assert_equals_recomputation(engine, update_view(view, updates))
