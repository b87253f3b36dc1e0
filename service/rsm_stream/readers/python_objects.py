"""Converts Python graphs, dataframes, matrices and mappings to the tables that files are read into."""

import os
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from rsm_stream import limits
from rsm_stream.errors import RsmError
from rsm_stream.predictions import Prediction
from rsm_stream.readers import structured
from rsm_stream.readers.edge_list import EdgeList
from rsm_stream.readers.formats import open_input_file
from rsm_stream.readers.graph_files import read_graph_file
from rsm_stream.readers.graph_formats import GraphTables, convert_networkx_graph
from rsm_stream.readers.matrices import convert_matrix_to_edges
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import ObjectArray, RawTable
from rsm_stream.readers.structured import create_table_from_dataframe, create_table_from_rows, to_cell_text


@dataclass
class GraphInput:
    graph: RawTable | GraphTables | EdgeList
    ids: Mapping[Any, str] = field(default_factory=dict)
    """The id of each of the caller's node objects, in order. It is empty for a table, whose cells are the ids."""
    frame: Any = None

    def get_node_id(self, node: Any) -> str:
        if not self.ids:
            return to_cell_text(node)
        if node not in self.ids:
            raise RsmError(f"{node!r} is not a node of the graph.")
        return self.ids[node]

    def get_ordered_ids(self) -> ObjectArray:
        if not self.ids:
            raise RsmError("a table's nodes have no order to match rows to. Give a table with a column of ids.")
        return np.array(list(self.ids.values()), object)

    def map_predictions_to_nodes(
        self, predictions: Iterable[Prediction], edges: EdgeList | None
    ) -> dict[Any, Prediction]:
        by_id = {prediction.id: prediction for prediction in predictions}
        by_node = {node: by_id.pop(node_id) for node, node_id in self.ids.items() if node_id in by_id}
        if self.frame is None or edges is None:
            return by_node | by_id
        values = (value for column in edges.endpoint_columns for value in _get_distinct_values(self.frame, column))
        nodes = {to_cell_text(value): value for value in values}
        # A node that occurs only in another table gets the same Python type as these.
        convert = _parse_integer_id if all(type(node) is int for node in nodes.values()) else str
        return {nodes[key] if key in nodes else convert(key): prediction for key, prediction in by_id.items()}


def create_graph_input(graph: Any, options: ReadOptions) -> GraphInput:
    """Convert `graph`, a path, networkx graph, sparse matrix or dataframe of edges, according to `options`."""
    if isinstance(graph, str | os.PathLike):
        with open_input_file(Path(graph)) as file:
            return GraphInput(read_graph_file(file, options))
    if hasattr(graph, "is_multigraph"):
        ids = _assign_node_ids(graph)
        return GraphInput(convert_networkx_graph(graph, "the graph", "networkx", ids), ids)
    if sp.issparse(graph):
        edges = convert_matrix_to_edges("the matrix", graph, 0, options)
        return GraphInput(edges, dict(enumerate(edges.ids.tolist())))
    if _is_dataframe(graph):
        return GraphInput(create_table_from_dataframe("the dataframe", graph, is_node_table=False), frame=graph)
    raise TypeError(
        f"classify takes a networkx graph, a dataframe of edges, a SciPy sparse matrix or a path, not {type(graph)}"
    )


def convert_node_input(name: str, node_data: Any, source: GraphInput, is_label_input: bool = False) -> RawTable | Path:
    """Convert `node_data`, the argument called `name`: a path, a dataframe or a mapping by node of `source`.

    If `is_label_input`, it may also be a set of nodes, or a sequence in node order.
    """
    if isinstance(node_data, str | os.PathLike):
        return Path(node_data)
    if _is_dataframe(node_data):
        return create_table_from_dataframe(name, node_data, is_node_table=True)
    if is_label_input and isinstance(node_data, Set):
        rows = sorted([source.get_node_id(node)] for node in node_data)
        return create_table_from_rows(name, "a set", ["id"], rows, id=0)
    if hasattr(node_data, "items"):
        pairs = [(source.get_node_id(node), value) for node, value in node_data.items()]
    elif is_label_input and isinstance(node_data, Collection):
        pairs = _pair_labels_with_ids(node_data, source)
    else:
        raise TypeError(f"{name} is a dataframe, a path or a mapping by node, not {type(node_data)}")
    if is_label_input:
        return create_table_from_rows(name, "by node", ["id", "label"], pairs, id=0)
    return structured.create_table_from_mapping(name, "by node", dict(pairs))


def _pair_labels_with_ids(labels: Collection[Any], source: GraphInput) -> list[tuple[str, Any]]:
    if isinstance(labels, np.ndarray) and labels.ndim > 1:
        labels = np.ravel(labels)  # some collections store labels as a column vector
    if len(labels) != len(source.ids):
        raise RsmError(
            f"labels is a sequence of {len(labels):,}, and needs one for each row of a matrix or node of a graph. "
            "Give a mapping from nodes to labels, or a set of the nodes of one class."
        )
    # As in scikit-learn, -1 is unknown.
    pairs = zip(source.ids.values(), labels, strict=True)
    return [(node_id, None if to_cell_text(label) == "-1" else label) for node_id, label in pairs]


def _assign_node_ids(nodes: Iterable[Any]) -> dict[Any, str]:
    """An id is the node's text, so that results equal those for a file. A duplicate gets a numeric suffix."""
    ids: dict[Any, str] = {}
    used_ids = {""}
    for index, node in enumerate(nodes):
        # str() of most other objects contains their address, which would make results differ between runs.
        text = to_cell_text(node) if isinstance(node, str | int | float | np.generic) else f"node {index}"
        node_id = text[: limits.MAX_ID_LENGTH // 2].encode(errors="replace").decode()
        while node_id in used_ids:
            node_id += f" #{index}"
        ids[node] = node_id
        used_ids.add(node_id)
    return ids


def _get_distinct_values(frame: Any, name: str) -> list[Any]:
    """Return the distinct values of a pandas, Polars or Arrow column, or none if `name` is a pandas index."""
    for column in getattr(frame, "column_names", frame.columns):
        if str(column) == name:
            distinct = frame[column].unique()
            method = next(method for method in ("tolist", "to_pylist", "to_list") if hasattr(distinct, method))
            return list(getattr(distinct, method)())
    return []


def _parse_integer_id(node_id: str) -> int | str:
    try:
        return int(node_id) if str(int(node_id)) == node_id else node_id
    except ValueError:
        return node_id


def _is_dataframe(value: Any) -> bool:
    return hasattr(type(value), "columns") and (hasattr(value, "reset_index") or hasattr(value, "__arrow_c_stream__"))
