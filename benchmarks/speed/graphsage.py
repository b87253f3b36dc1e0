"""The engine's baseline: two-layer GraphSAGE with mean aggregation, kept exact by propagating message deltas.

It is a cost model that favours the baseline: random weights, insertions only, preallocated adjacency, and no
event decoding, duplicate check, training or softmax.
"""

import time
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from speed.workload import BATCH_SIZE, TIMED_BATCH_COUNT

_HIDDEN_SIZE = 128

type Floats = NDArray[np.float32]
type Indices = NDArray[np.int32]


class Adjacency(NamedTuple):
    start: NDArray[np.int64]  # (node_count + 1,) CSR offsets of the final graph
    degree: Indices  # (node_count,) neighbours inserted so far
    neighbour: Indices


class Layer(NamedTuple):
    """A node's output is `root + aggregate / degree`. Each array is (node_count, output_size)."""

    root: Floats  # the node's input times the root weights
    message: Floats  # the node's input times the neighbour weights
    aggregate: Floats  # sum of the neighbours' `message`


class IncrementalGraphSage:
    """Maintains `predicted_classes` while edges are inserted.

    Args:
        final_degrees: (node_count,) each node's degree after all insertions, to preallocate the adjacency.
        class_count: Size of the output layer.
    """

    def __init__(self, final_degrees: NDArray[np.int64], class_count: int) -> None:
        rng, node_count = np.random.default_rng(0), len(final_degrees)
        start = np.cumulative_sum(final_degrees, include_initial=True)
        self.adjacency = Adjacency(start, np.zeros(node_count, np.int32), np.zeros(start[-1], np.int32))
        self.hidden_layer, self.output_layer = (
            Layer(*rng.standard_normal((2, node_count, size), np.float32), np.zeros((node_count, size), np.float32))
            for size in (_HIDDEN_SIZE, class_count)
        )
        self.output_weights = rng.standard_normal((_HIDDEN_SIZE, 2 * class_count), np.float32)  # root, then neighbour
        self.predicted_classes = np.zeros(node_count, np.int32)
        self._is_dirty, self._dirty_nodes = np.zeros(node_count, np.bool_), np.zeros(node_count, np.int32)

    def insert_edges(self, edges: Indices) -> None:
        """Add `edges` to the adjacency and to both layers' aggregates, without propagating."""
        _insert_edges(self.adjacency, self.hidden_layer, self.output_layer, edges)

    def apply_edges(self, edges: Indices) -> None:
        """Insert `edges`, recompute their endpoints' embeddings, and predict those and their neighbours again."""
        self.insert_edges(edges)
        nodes, hidden = np.unique(edges), self.hidden_layer
        degrees = self.adjacency.degree[nodes, None].astype(np.float32)
        projections = np.maximum(hidden.root[nodes] + hidden.aggregate[nodes] / degrees, 0) @ self.output_weights
        # An endpoint is the other endpoint's neighbour, so the dirty nodes include `nodes`.
        count = _push_deltas(self.adjacency, self.output_layer, nodes, projections, self._is_dirty, self._dirty_nodes)
        _predict(self.adjacency, self.output_layer, self._dirty_nodes[:count], self._is_dirty, self.predicted_classes)


@numba.njit(fastmath=True, inline="always")
def _add_vector(target: Floats, source: Floats) -> None:
    for column in range(len(target)):
        target[column] += source[column]


@numba.njit(fastmath=True)
def _insert_edges(adjacency: Adjacency, hidden: Layer, output: Layer, edges: Indices) -> None:
    for row in range(len(edges)):
        for node, neighbour in ((edges[row, 0], edges[row, 1]), (edges[row, 1], edges[row, 0])):
            adjacency.neighbour[adjacency.start[node] + adjacency.degree[node]] = neighbour
            adjacency.degree[node] += 1
            _add_vector(hidden.aggregate[node], hidden.message[neighbour])
            _add_vector(output.aggregate[node], output.message[neighbour])


@numba.njit(fastmath=True)
def _push_deltas(
    adjacency: Adjacency, layer: Layer, nodes: Indices, projections: Floats, is_dirty: NDArray, dirty_nodes: Indices
) -> int:
    """Store the `projections` of `nodes`, update their neighbours' aggregates, and return the dirty node count."""
    size, dirty_count = layer.root.shape[1], 0
    delta = np.empty(size, np.float32)
    for row, node in enumerate(nodes):
        for column in range(size):
            layer.root[node, column] = projections[row, column]
            delta[column] = projections[row, size + column] - layer.message[node, column]
            layer.message[node, column] = projections[row, size + column]
        start = adjacency.start[node]
        for neighbour in adjacency.neighbour[start : start + adjacency.degree[node]]:
            _add_vector(layer.aggregate[neighbour], delta)
            if not is_dirty[neighbour]:
                is_dirty[neighbour] = True
                dirty_nodes[dirty_count] = neighbour
                dirty_count += 1
    return dirty_count


@numba.njit(fastmath=True)
def _predict(adjacency: Adjacency, layer: Layer, nodes: Indices, is_dirty: NDArray, predicted_classes: Indices) -> None:
    for node in nodes:
        inverse_degree = np.float32(1 / adjacency.degree[node])
        best_class, max_logit = 0, np.finfo(np.float32).min
        for column in range(layer.root.shape[1]):
            logit = layer.root[node, column] + inverse_degree * layer.aggregate[node, column]
            if logit > max_logit:
                best_class, max_logit = column, logit
        predicted_classes[node], is_dirty[node] = best_class, False


def measure_graphsage_rate(edges: Indices, classes: NDArray[np.int64]) -> float:
    """Return edges per second of CPU time on one thread, over the last `TIMED_BATCH_COUNT` batches of `edges`."""
    model = IncrementalGraphSage(np.bincount(edges.ravel(), minlength=len(classes)), classes.max() + 1)
    untimed_count = len(edges) - (TIMED_BATCH_COUNT + 1) * BATCH_SIZE
    warm_up_batch, *timed_batches = edges[untimed_count:].reshape(TIMED_BATCH_COUNT + 1, BATCH_SIZE, 2)
    with threadpool_limits(1):
        model.insert_edges(edges[:untimed_count])
        model.apply_edges(warm_up_batch)  # compiles the kernels
        start_s = time.thread_time()
        for batch in timed_batches:
            model.apply_edges(batch)
        return TIMED_BATCH_COUNT * BATCH_SIZE / (time.thread_time() - start_s)
