"""Drives an engine through a stream, and compares its converged state with a recomputation."""

from collections import Counter

import numpy as np

import reference
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.tolerance import MAX_PUSH_TOLERANCE
from rsm_stream.graph.adjacency import to_csr_matrix
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models.registry import deserialise_model, serialise_model
from rsm_stream.settings import GraphSettings
from streams import split_into_batches, update_view


def apply_in_batches(engine, view, events, batch_size=40):
    for batch in split_into_batches(events, batch_size):
        engine.apply_events(EventDecoder().decode_objects(batch).events)
        engine.propagate(MAX_PUSH_TOLERANCE, MAX_PUSH_TOLERANCE, visit_budget=0)
        update_view(view, engine.emit_predictions())


def run_to_convergence(engine, view):
    engine.propagate_until_converged()
    return update_view(view, engine.emit_predictions())


def build_fitted_engine(events, **options):
    engine, view = Engine(GraphState(GraphSettings(**options))), {}
    apply_in_batches(engine, view, events, batch_size=10**6)
    engine.refit_model()
    return engine, run_to_convergence(engine, view)


def assert_equals_recomputation(engine, view):
    run_to_convergence(engine, view)
    stored, _ = deserialise_model(serialise_model(engine.model, engine.state.settings))
    expected = {prediction.id: prediction for prediction in Engine(engine.state, stored).predict_all()}
    for actual, tolerance in (
        (view, 0.023),
        ({prediction.id: prediction for prediction in engine.predict_all()}, 0.003),
    ):
        assert actual.keys() == expected.keys()
        for node_id, exact in expected.items():
            left, right = actual[node_id].probabilities, exact.probabilities
            assert actual[node_id].basis == exact.basis
            assert all(abs(left.get(c, 0) - right.get(c, 0)) < tolerance for c in left | right), node_id


def assert_same_graph(state, events):
    expected = reference.build_graph(events, state.edge_types.directed_types)
    ids = sorted(expected.features)
    rows = state.nodes.find_nodes(ids)
    assert sorted(rows) == np.flatnonzero(state.alive).tolist()
    assert (len(state.nodes), state.adjacency.edge_count) == (len(ids), len(expected.edges))
    matrix = to_csr_matrix(state.adjacency.copy_neighbours(state.row_count)).toarray()
    assert np.array_equal(matrix[np.ix_(rows, rows)], reference.build_weight_matrix(expected, ids))
    assert {state.nodes.ids[row]: name for row, name in state.labels.items()} == expected.labels
    assert state.class_sizes == Counter(expected.labels.values())
    starts, column_ids, values, columns = state.features.select_rows(rows.tolist())
    for index, node_id in enumerate(ids):
        stored = {columns[column_ids[entry]]: values[entry] for entry in range(*starts[index : index + 2])}
        assert stored == reference.encode_features(expected.features[node_id])
