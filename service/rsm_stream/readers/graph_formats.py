"""Converts a networkx graph, or a GraphML, GEXF, GML or node-link JSON file, to an edge table and a node table."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

lazy import networkx as nx

from rsm_stream.errors import RsmError
from rsm_stream.readers.features import MIN_CELL_COUNT_FOR_DUPLICATES, is_nearly_unique
from rsm_stream.readers.formats import InputFile
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import RawTable
from rsm_stream.readers.structured import create_table_from_records

_DRAWING_ATTRIBUTES = {"viz", "graphics", "LabelGraphics"}
_DECLARED_LABEL = "Label"  # networkx would write a GEXF node's caption over an attribute called "label"


class GraphTables(NamedTuple):
    edges: RawTable
    nodes: RawTable
    is_directed: bool


def convert_networkx_graph(graph: Any, name: str, layout: str, ids: Mapping[Any, Any]) -> GraphTables:
    """Convert `graph`, whose nodes `ids` maps to node ids. Parallel edges get distinct keys, so their weights sum."""
    pair_counts: Counter[object] = Counter()
    sources, targets, keys, records = [], [], [], []
    for src, dst, attributes in graph.edges(data=True):
        sources.append(ids[src])
        targets.append(ids[dst])
        records.append(attributes)
        pair_counts[src, dst] += 1
        keys.append(pair_counts[src, dst] if pair_counts[src, dst] > 1 else None)
    key_column = {"key": keys} if any(keys) else {}
    edges = create_table_from_records(name, f"{layout} edges", records, src=sources, dst=targets, **key_column)
    nodes = create_table_from_records(name, f"{layout} nodes", graph.nodes.values(), id=[ids[node] for node in graph])
    return GraphTables(edges, nodes, graph.is_directed())


def read_networkx_file(file: InputFile, options: ReadOptions) -> GraphTables:
    """Read a GraphML, GEXF or GML `file`, without its drawing attributes. `options` may select `id` or `label`."""
    graph = _parse_graph_file(file)
    for attributes in (*graph.nodes.values(), *graph.edges.values()):
        for name in _DRAWING_ATTRIBUTES.intersection(attributes):
            del attributes[name]
    for attributes in graph.edges.values():
        attributes.pop("id", None)
    for kind, items in (("node", graph.nodes), ("edge", graph.edges)):
        if defaults := graph.graph.get(f"{kind}_default"):  # networkx does not apply them
            for attributes in items.values():
                attributes.update(defaults | attributes)
    if file.format == "GEXF":
        _drop_default_labels(graph)
    ids = {node: node for node in graph}
    # In these formats `label` is a node's display caption. If the captions are nearly unique, they are not classes.
    captions = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    distinct_count = len(set(captions.values()))
    if file.format == "GML" and options.id_column != "id" and distinct_count == len(graph):
        ids = captions  # as networkx reads and writes them
    has_enough_captions = len(captions) >= min(MIN_CELL_COUNT_FOR_DUPLICATES, len(graph))
    if has_enough_captions and is_nearly_unique(distinct_count, len(captions)) and options.label_column != "label":
        for node in captions:
            del graph.nodes[node]["label"]
    return convert_networkx_graph(graph, file.name, file.format, ids)


def _drop_default_labels(graph: Any) -> None:
    """GEXF writers default a node's label to its id. A declared attribute named "label" takes precedence."""
    is_declared = any(_DECLARED_LABEL in attributes for attributes in graph.nodes.values())
    label_counts = Counter(label for _, label in graph.nodes(data="label"))
    # If each label that equals its node's id is also on another node, they are numeric classes, not default labels.
    has_default_labels = any(label == node and label_counts[label] == 1 for node, label in graph.nodes(data="label"))
    for node, attributes in graph.nodes.items():
        if is_declared or attributes.get("label") in (None, node if has_default_labels else None):
            attributes.pop("label", None)


def parse_node_link_document(name: str, document: Any) -> GraphTables | None:
    """Return the tables of `document`, or None if it is not in the node-link format of networkx and D3."""
    if not isinstance(document, dict):
        return None
    nodes, edges = document.get("nodes"), document.get("edges", document.get("links"))
    if not all(isinstance(rows, list) and all(isinstance(row, dict) for row in rows) for rows in (nodes, edges)):
        return None
    assert nodes is not None
    assert edges is not None
    uses_indices = not any("id" in node for node in nodes) and all(type(edge.get("source")) is int for edge in edges)
    id_column = {"id": range(len(nodes))} if uses_indices else {}  # D3 links refer to nodes by index
    edge_table = create_table_from_records(name, "JSON edges", edges)
    node_table = create_table_from_records(name, "JSON nodes", nodes, **id_column)
    return GraphTables(edge_table, node_table, is_directed=bool(document.get("directed")))


def _parse_graph_file(file: InputFile) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # attributes with no declared type are read as text
            if file.format == "GML":
                # Files with parallel edges seldom declare them.
                text = re.sub(r"(?m)^\s*graph\s*\[", r"\g<0> multigraph 1 ", file.read_text(), count=1)
                return nx.parse_gml(text, label=None)
            if file.format == "GEXF":
                title = rb"""(<attribute\s[^<>]*\btitle=["'])label(?=["'])"""
                data = re.sub(title, rb"\1" + _DECLARED_LABEL.encode(), file.path.read_bytes())
                return nx.read_gexf(io.BytesIO(data))
            with file.path.open("rb") as stream:
                return nx.read_graphml(stream)
    # An XML error is a SyntaxError. networkx propagates the others if a value does not match its declared type.
    except (nx.NetworkXException, SyntaxError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as e:
        raise RsmError(f"cannot read {file.name} as {file.format}: {e}") from None
