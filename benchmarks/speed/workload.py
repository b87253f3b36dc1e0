"""The synthetic graphs and event streams of the comparison. They do not depend on the package's generator."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BATCH_SIZE = 1_000
TIMED_BATCH_COUNT = 40

_INTRA_CLASS_PROBABILITY = 0.65
_RANK_OFFSET, _RANK_EXPONENT = 10, -0.6  # a node's expected degree is proportional to (rank + offset) ** exponent
_FEATURE_COUNT = 32
_CENTROID_SCALE = 0.3  # standard deviation of the class centroids; the noise has 1
_LABELLED_FRACTION = 0.1


class GraphShape(NamedTuple):
    node_count: int
    edge_count: int  # before self-loops and duplicates are dropped
    class_count: int


SHAPES = {
    "small": GraphShape(20_000, 300_000, 4),  # several service batches: the first is not timed
    "arxiv": GraphShape(169_343, 1_166_243, 40),  # the sizes of ogbn-arxiv
    "million": GraphShape(1_000_000, 10_000_000, 8),
}


class Workload(NamedTuple):
    edges: NDArray[np.int32]  # (edge_count, 2) distinct undirected edges, in stream order
    classes: NDArray[np.int64]  # (node_count,)
    seed: int

    def count_connected_nodes(self) -> int:
        """Count the nodes that have an edge. Only these appear in the stream."""
        return int(np.count_nonzero(np.bincount(self.edges.ravel())))

    def iter_events(self) -> Iterator[dict[str, Any]]:
        """Yield the edge events, each preceded by a node event for any endpoint that is new."""
        rng = np.random.default_rng(self.seed)
        centroids = rng.normal(scale=_CENTROID_SCALE, size=(self.classes.max() + 1, _FEATURE_COUNT))
        is_emitted = bytearray(len(self.classes))

        def make_node_event(node: int) -> dict[str, Any]:
            is_emitted[node] = True
            features = rng.normal(centroids[self.classes[node]]).round(2).tolist()
            event = {"op": "node", "id": f"n{node}", "features": features}
            return event | {"label": f"c{self.classes[node]}"} if rng.random() < _LABELLED_FRACTION else event

        for start in range(0, len(self.edges), BATCH_SIZE):  # in chunks, to bound the memory of `tolist`
            for src, dst in self.edges[start : start + BATCH_SIZE].tolist():
                yield from (make_node_event(node) for node in (src, dst) if not is_emitted[node])
                yield {"op": "edge", "src": f"n{src}", "dst": f"n{dst}"}


def generate_workload(shape: GraphShape, seed: int) -> Workload:
    """Sample a homophilous Chung-Lu graph with a power-law degree distribution, and shuffle its edges."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(shape.class_count, size=shape.node_count)
    weights = (rng.permutation(shape.node_count) + _RANK_OFFSET) ** _RANK_EXPONENT

    def sample_nodes(candidates: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        return rng.choice(candidates, count, p=weights[candidates] / weights[candidates].sum())

    edges = sample_nodes(np.arange(shape.node_count), 2 * shape.edge_count).reshape(2, -1).T
    is_intra_class = rng.random(shape.edge_count) < _INTRA_CLASS_PROBABILITY
    target_classes = np.where(is_intra_class, classes[edges[:, 0]], -1)
    for class_index in range(shape.class_count):
        rows = np.flatnonzero(target_classes == class_index)
        edges[rows, 1] = sample_nodes(np.flatnonzero(classes == class_index), len(rows))
    low, high = edges.min(axis=1), edges.max(axis=1)
    edge_keys = rng.permutation(np.unique((low * shape.node_count + high)[low != high]))
    return Workload(np.column_stack(np.divmod(edge_keys, shape.node_count)).astype(np.int32), classes, seed)
