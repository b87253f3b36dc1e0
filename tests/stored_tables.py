"""Decodes the stored graph tables independently of the package's own decoder."""

import struct

import msgspec

GRAPH_TABLES = ("nodes", "labels", "edges", "edge_types")


def decode_stored_graph(tables):
    """Return features by node id, labels by node id, and a list of (src, dst, type, weight).

    `tables` maps each of `GRAPH_TABLES` to its fields, as bytes. A dangling node or type reference decodes as "?".
    """
    nodes = {field.decode(): msgspec.msgpack.decode(value)[:3] for field, value in tables["nodes"].items()}
    node_ids = {row: node_id for node_id, (row, _, _) in nodes.items()}
    type_names = {msgspec.msgpack.decode(value)[0]: field.decode() for field, value in tables["edge_types"].items()}
    type_names.setdefault(0, "")
    edges = []
    for field, value in tables["edges"].items():
        (src, dst, _), (weight, type_index, _) = struct.unpack("<IIQ", field), struct.unpack_from("<fHq", value)
        edges.append((node_ids.get(src, "?"), node_ids.get(dst, "?"), type_names.get(type_index, "?"), weight))
    labels = {field.decode(): value.decode() for field, value in tables["labels"].items()}
    return {node_id: features for node_id, (_, _, features) in nodes.items()}, labels, edges
