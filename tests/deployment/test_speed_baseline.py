"""The workload and the GraphSAGE baseline of benchmarks/speed, on which the README's speed ratios depend."""

from importlib import import_module

import numpy as np
import pytest

from generated import ROOT


@pytest.fixture
def workload(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = import_module("speed.workload")
    return module.generate_workload(module.GraphShape(node_count=300, edge_count=1_500, class_count=4), seed=0)


def test_stream_has_distinct_edges_and_each_node_once_before_its_first_edge(workload):
    node_ids, edges = set(), set()
    for event in workload.iter_events():
        if event["op"] == "node":
            assert event["id"] not in node_ids
            node_ids.add(event["id"])
        else:
            endpoints = frozenset((event["src"], event["dst"]))
            assert len(endpoints & node_ids) == 2
            edges.add(endpoints)
    assert (len(node_ids), len(edges)) == (workload.count_connected_nodes(), len(workload.edges))


def test_incremental_graphsage_equals_a_full_forward_pass(workload):
    adjacency = np.zeros((len(workload.classes),) * 2)
    adjacency[*workload.edges.T] = adjacency[*workload.edges.T[::-1]] = 1
    degrees = adjacency.sum(axis=1).astype(int)
    model = import_module("speed.graphsage").IncrementalGraphSage(degrees, class_count=4)
    for batch in np.array_split(workload.edges, 50):
        model.apply_edges(batch)

    mean = adjacency / np.maximum(degrees, 1)[:, None]
    hidden = np.maximum(model.hidden_layer.root + mean @ model.hidden_layer.message, 0)
    root, message = np.hsplit(hidden @ model.output_weights, 2)
    expected = (root + mean @ message).argmax(axis=1)
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(model.predicted_classes[degrees > 0], expected[degrees > 0])
