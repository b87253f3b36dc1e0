"""Checks whole records against the graph's limits, so that a record with several events is applied atomically."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from rsm_stream import limits
from rsm_stream.events import Edge, Label, Node, Rejection
from rsm_stream.graph.features import UNNAMED_VECTOR
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import EDGE_TYPE_LIMIT_MESSAGE, GraphState, format_class_limit_error

type _FeatureWidths = dict[str, int]  # the value count of each feature of one node


def find_over_limit_records(
    events: Sequence[object], record_indices: Sequence[int], state: GraphState
) -> list[Rejection]:
    """Return a rejection for each record with an event that `state` would reject.

    Capacity that the batch itself frees, by retracting a class or deleting a node, is not counted.

    Args:
        events: The batch's events. Items of other types are ignored.
        record_indices: The record of each event, in ascending order.
        state: The graph before the batch.
    """
    classes, edge_types = set(state.class_sizes), set(state.edge_types.by_name)
    max_classes, max_type_count = state.settings.max_classes, limits.MAX_EDGE_TYPE_COUNT + 1  # with the untyped one
    widths_by_node = _find_overflow_candidates(events, state)
    class_count, type_count = len(classes | _get_labels(events)), len(edge_types | _get_edge_types(events))
    if not widths_by_node and class_count <= max_classes and type_count <= max_type_count:
        return []

    rejections = []
    for record_index, pairs in groupby(zip(record_indices, events, strict=True), itemgetter(0)):
        record = [event for _, event in pairs]
        new_classes, new_types = _get_labels(record) - classes, _get_edge_types(record) - edge_types
        new_widths: dict[str, _FeatureWidths] = {}
        for node_id, widths in _get_widths_by_event(record):
            if node_id in widths_by_node:
                new_widths[node_id] = new_widths.get(node_id, widths_by_node[node_id]) | widths
        if new_classes and len(classes) + len(new_classes) > max_classes:
            reason = format_class_limit_error(max(new_classes), max_classes)
        elif len(edge_types) + len(new_types) > max_type_count:
            reason = EDGE_TYPE_LIMIT_MESSAGE
        elif any(sum(widths.values()) > limits.MAX_COLUMNS_PER_NODE for widths in new_widths.values()):
            reason = f"the node would have more than {limits.MAX_COLUMNS_PER_NODE:,} feature values, which is the limit"
        else:
            classes |= new_classes
            edge_types |= new_types
            widths_by_node |= new_widths
            continue
        rejections.append(Rejection(record_index, reason, "graph_limit"))
    return rejections


def _get_labels(events: Iterable[object]) -> set[str]:
    return {str(event.label) for event in events if isinstance(event, Node | Label) and event.label is not None}


def _get_edge_types(events: Iterable[object]) -> set[str]:
    return {str(event.type) for event in events if type(event) is Edge and event.type is not None}


def _get_widths_by_event(events: Iterable[object]) -> list[tuple[str, _FeatureWidths]]:
    return [(str(event.id), _get_widths(event.features)) for event in events if type(event) is Node and event.features]


def _get_widths(features: Any) -> _FeatureWidths:
    named = {UNNAMED_VECTOR: features} if isinstance(features, list) else features
    return {
        name: len(value) // 4 if type(value) is bytes else len(value) if type(value) is list else value is not None
        for name, value in named.items()
    }


def _find_overflow_candidates(events: Sequence[object], state: GraphState) -> dict[str, _FeatureWidths]:
    """Return the current widths of each node whose stored and new values together exceed the limit."""
    added_counts = Counter[str]()
    for node_id, widths in _get_widths_by_event(events):
        added_counts[node_id] += sum(widths.values())
    if not added_counts:
        return {}
    nodes, stored_counts = state.nodes.find_nodes(list(added_counts)), np.zeros(len(added_counts), np.int64)
    is_known = nodes != UNKNOWN_NODE
    stored_counts[is_known] = np.diff(state.features.select_rows(nodes[is_known].tolist()).indptr)
    return {
        node_id: {} if node == UNKNOWN_NODE else _get_widths(state.features.get_features(node))
        for node_id, node, stored_count in zip(added_counts, nodes.tolist(), stored_counts.tolist(), strict=True)
        if stored_count + added_counts[node_id] > limits.MAX_COLUMNS_PER_NODE
    }
