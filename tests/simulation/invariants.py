"""The consistency guarantees, checked on the servers' raw contents against a reference graph."""

import json
from itertools import pairwise

import reference
from rsm_stream.models.registry import create_empty_model, deserialise_model
from simulation.streams import DIRECTED_TYPES
from stored_tables import decode_stored_graph

TOLERANCE = 0.025


class InvariantViolationError(AssertionError):
    """The servers' contents violate a consistency guarantee."""


def assert_invariants(broker, database, events, invalid_positions=()):
    """`events` are the valid events in order, and `invalid_positions` the (partition, offset) of the others.

    A position in a source topic is (topic, partition, offset).
    """
    graph, tables = reference.build_graph(events, DIRECTED_TYPES), database.tables
    _assert_equal("stored graph", _normalise_stored_graph(tables), _normalise_graph(graph))
    _assert_equal("topic against table", broker.read_latest_predictions(), tables["predictions"])
    _assert_matches_recomputation(graph, tables)
    _assert_seq_increases(broker)
    rejects = [json.loads(record.value) for record in broker.rejected.records if record.is_committed]
    positions = {(reject["topic"], reject["partition"], reject["offset"]) for reject in rejects}
    _assert_equal(
        "rejects",
        {position if position[0] in broker.source_topics else position[1:] for position in positions},
        set(invalid_positions),
    )


def _assert_equal(subject, actual, expected):
    if actual != expected:
        raise InvariantViolationError(f"{subject}: got {actual}, expected {expected}")


def _normalise_graph(graph):
    edges = [
        (*_order_endpoints(src, dst, edge_type), edge_type, weight)
        for (src, dst, edge_type, _), weight in graph.edges.items()
    ]
    return graph.features, graph.labels, sorted(edges)


def _order_endpoints(src, dst, edge_type):
    return (src, dst) if edge_type in DIRECTED_TYPES else sorted((src, dst))


def _normalise_stored_graph(tables):
    features, labels, edges = decode_stored_graph(tables)
    return features, labels, sorted((*_order_endpoints(*edge[:3]), *edge[2:]) for edge in edges)


def _assert_matches_recomputation(graph, tables):
    model = deserialise_model(tables["model"][b"current"])[0] if tables["model"] else create_empty_model()
    classes = sorted(set(graph.labels.values()))
    _assert_equal("the model's classes", model.classes, classes if len(classes) > 1 else [])
    stored = {name.decode(): json.loads(value) for name, value in tables["predictions"].items()}
    _assert_equal("nodes with a prediction", set(stored), set(graph.features))
    given = {node_id: actual["label"] for node_id, actual in stored.items() if actual["basis"] == "given"}
    _assert_equal("given labels", given, graph.labels)
    for node_id, exact in reference.compute_probabilities(graph, model).items():
        actual = stored[node_id]["probabilities"]
        if any(abs(actual.get(label, 0) - exact.get(label, 0)) > TOLERANCE for label in actual | exact):
            raise InvariantViolationError(f"recomputation: {node_id} is stored as {actual}, and is {exact}")


def _assert_seq_increases(broker):
    seqs_by_key = {}
    for partition in broker.predictions:
        for record in partition.history:
            if record.is_committed and record.value is not None:
                seqs_by_key.setdefault(record.key, []).append(json.loads(record.value)["seq"])
    for key, seqs in seqs_by_key.items():
        if any(later <= earlier for earlier, later in pairwise(seqs)):
            raise InvariantViolationError(f"seq: {key} went {seqs}")
