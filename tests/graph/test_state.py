"""The graph state and its indexes, against a reference in dicts."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_harness import assert_same_graph
from rsm_stream.engine.emitter import DictProbabilityEncoder, JsonProbabilityEncoder, SparseProbabilities
from rsm_stream.graph import index as index_module
from rsm_stream.graph.index import fingerprint_ids
from rsm_stream.graph.queries import gather_slots
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.settings import GraphSettings
from streams import generate_churn, make_edge, make_node, make_node_deletion, split_into_batches


def build_state(batches):
    state = GraphState(GraphSettings())
    for batch in batches:
        state.apply_events(EventDecoder().decode_objects(batch).events)
    return state


@pytest.mark.parametrize(("ids", "size"), [(5, 7), (60, 1), (60, 5000), (400, 100)])
def test_edits_match_the_reference_graph(ids, size):
    events = generate_churn([f"n{n}" for n in range(ids)], 5000, seed=ids)
    assert_same_graph(build_state(split_into_batches(events, size)), events)


@pytest.mark.parametrize("earlier_event_count", [0, 1500, 2990, 3000])
def test_a_copy_does_not_depend_on_the_buffer_size(earlier_event_count):
    events = generate_churn([f"n{n}" for n in range(400)], 3000, seed=0)
    buffer, state = build_state([events[:earlier_event_count]]).adjacency.allocate_copy_buffer(), build_state([events])
    copy, expected = (
        state.adjacency.copy_neighbours(state.row_count, buffer),
        state.adjacency.copy_neighbours(state.row_count),
    )
    assert (copy.blocks.tolist(), copy.slots.tolist()) == (expected.blocks.tolist(), expected.slots.tolist())
    assert np.shares_memory(copy.slots, buffer) == (earlier_event_count > 1500)


@pytest.mark.parametrize("id_format", ["n{}", "{} and then the same long suffix", "{:\0>15}", "é{}"])
def test_ids_with_colliding_hashes_are_distinct(monkeypatch, id_format):
    monkeypatch.setattr(
        index_module,
        "fingerprint_ids",
        lambda ids: (real := fingerprint_ids(ids))._replace(hashes=real.hashes % np.uint64(5)),
    )
    events = generate_churn([id_format.format(n) for n in range(40)], 3000, seed=0)
    assert_same_graph(build_state(split_into_batches(events, 9)), events)


@given(st.lists(st.text("\0\1aÿ", max_size=3).map(lambda start: start + "a" * 13) | st.text("\0\1a", max_size=3)))
def test_short_ids_have_unique_fingerprints(ids):
    _, suffixes, is_truncated = fingerprint_ids(ids)
    assert is_truncated.tolist() == [len(node_id.encode()) > 15 for node_id in ids]
    assert len({*map(tuple, suffixes[~is_truncated].tolist())}) == len({i for i in ids if len(i.encode()) <= 15})


def test_rows_and_columns_of_deleted_nodes_are_reused():
    lifetimes = [
        [make_node(n, {"token": f"t{n}", "vector": [n, 1]}), make_edge(n, n - 1), make_node_deletion(n - 50)]
        for n in range(1, 40_000)
    ]
    events = [event for lifetime in lifetimes for event in lifetime]
    state = build_state(split_into_batches(events, 300))
    assert state.row_count < 200
    assert len(state.features.create_snapshot().columns) < 11_000
    assert_same_graph(state, events[-600:])


@given(
    classes=st.lists(st.text(), min_size=1, max_size=5, unique=True),
    lengths=st.lists(st.integers(0, 5), max_size=6),
    seed=st.integers(),
)
def test_json_and_dict_probability_encoders_agree(classes, lengths, seed):
    rng = random.Random(seed)
    rows = [rng.sample(range(len(classes)), min(length, len(classes))) for length in lengths]
    flat = np.array([index for row in rows for index in row], np.int64)
    values = np.array(
        [rng.choice([0, 1, 0.5, 1e-6, round(rng.random(), 4), round(rng.random(), 6)]) for _ in flat], float
    )
    probabilities = SparseProbabilities(np.array(list(map(len, rows)), np.int64), flat, values)
    assert [
        json.loads(bytes(raw)) for raw in JsonProbabilityEncoder(classes).encode_rows(probabilities)
    ] == DictProbabilityEncoder(classes).encode_rows(probabilities)


@pytest.mark.parametrize("max_degree", [None, 2])
def test_gathered_slots_equal_the_slots_of_each_node(max_degree):
    state = build_state([generate_churn([f"n{n}" for n in range(30)], 300, seed=0)])
    graph, nodes = state.adjacency.neighbours, np.array([7, 0, 7, 12])
    node_indices, slots = gather_slots(graph, nodes, max_degree)
    expected = [
        (index, slot) for index, node in enumerate(nodes) for slot in graph.get_slots(node)[:max_degree].tolist()
    ]
    assert list(zip(node_indices.tolist(), slots.tolist(), strict=True)) == expected != []
