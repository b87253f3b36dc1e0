"""Loads public graphs, which are not part of the project, from the directory in the variable GRAPH_DATA_DIR.

A graph is one NAME.npz. The directory's `files/` holds some graphs in the formats that their sources publish.
"""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.typing import NDArray

DATA_DIRECTORY: Path | None = Path(value) if (value := os.environ.get("GRAPH_DATA_DIR")) else None
requires_public_graphs = pytest.mark.skipif(DATA_DIRECTORY is None, reason="GRAPH_DATA_DIR is not set")


class PublicGraph(NamedTuple):
    edges: NDArray[np.integer]  # (edge_count, 2) node indices, in time order if the graph has times
    classes: NDArray[np.integer]  # (node_count,) class index, or -1 if unknown
    features: list[list[float] | dict[str, float] | None]  # per node: dense, sparse by column index, or none
    edge_times: NDArray[np.integer] | None
    node_times: NDArray[np.integer] | None

    def to_events(self, label_prefix: str = "c", *, labelled: bool = True) -> list[dict[str, Any]]:
        """Return a node event per node, then an edge event per edge. A node's id is its index as text.

        Args:
            label_prefix: Text that precedes the class index in a label.
            labelled: Whether nodes of known class carry their label.
        """
        events: list[dict[str, Any]] = []
        for node, (features, class_index) in enumerate(zip(self.features, self.classes.tolist(), strict=True)):
            events.append({"op": "node", "id": str(node)})
            if features is not None:
                events[-1]["features"] = features
            if labelled and class_index >= 0:
                events[-1]["label"] = f"{label_prefix}{class_index}"
        return events + [{"op": "edge", "src": str(src), "dst": str(dst)} for src, dst in self.edges.tolist()]


def get_data_path(relative_path: str) -> Path:
    """Return `relative_path` under GRAPH_DATA_DIR, or raise FileNotFoundError."""
    if DATA_DIRECTORY is None:
        raise FileNotFoundError(f"Set GRAPH_DATA_DIR to the directory that contains {relative_path}.")
    return (DATA_DIRECTORY / relative_path).resolve(strict=True)


def load_public_graph(name: str) -> PublicGraph:
    """Load `name`.npz from GRAPH_DATA_DIR."""
    with np.load(get_data_path(f"{name}.npz")) as arrays:
        classes = arrays["y"].astype(int)
        if "x_data" in arrays:
            columns, values = list(map(str, arrays["x_indices"].tolist())), arrays["x_data"].astype(float).tolist()
            row_ranges = pairwise(arrays["x_indptr"].tolist())
            features: list[Any] = [dict(zip(columns[a:b], values[a:b], strict=True)) for a, b in row_ranges]
        else:
            features = arrays["x"].tolist() if "x" in arrays else [None] * len(classes)
        return PublicGraph(arrays["edges"], classes, features, arrays.get("edge_time"), arrays.get("node_time"))
