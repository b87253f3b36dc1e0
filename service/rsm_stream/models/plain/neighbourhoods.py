"""Multi-hop neighbourhoods, local triangle counts and neighbour means.

Rows are bare arrays, since building a SciPy matrix costs more than scoring a few nodes, and holds the interpreter lock.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.queries import get_slots
from rsm_stream.graph.structure import CsrPattern
from rsm_stream.numeric.arrays import Flags, Floats, Ints, Longs
from rsm_stream.numeric.jit import add_scaled, inline_kernel, kernel, prefetch

HUB_DEGREE = 256  # no path leads through a node with more neighbours than this
_PREFETCH_DISTANCE = np.uint64(8)
_MAX_SCALAR_WIDTH = 3  # up to this many columns are summed faster one at a time, in a register


class CsrRows(NamedTuple):
    """Some rows of a weight matrix: sorted, with no repeats and no zeros."""

    starts: Longs
    nodes: Ints
    weights: Floats

    @classmethod
    def from_matrix(cls, matrix: sp.csr_array) -> CsrRows:
        return cls(*CsrPattern.from_matrix(matrix), matrix.data)

    @classmethod
    def allocate_rows(cls, lengths: Ints | Longs) -> CsrRows:
        entry_count = int(lengths.sum())
        starts = np.zeros(len(lengths) + 1, np.int64)
        return cls(starts, np.empty(entry_count, np.int32), np.empty(entry_count, np.float32))

    @property
    def lengths(self) -> Longs:
        return self.starts[1:] - self.starts[:-1]

    def slice_rows(self, rows: slice) -> CsrRows:
        """Return a view of `rows`. It shares all entries, so use `get_entry_range` to find its own."""
        return CsrRows(self.starts[rows.start : rows.stop + 1], self.nodes, self.weights)

    def drop_entries(self, dropped: Flags) -> CsrRows:
        starts = np.concatenate(([0], (~dropped).cumsum()))[self.starts]
        return CsrRows(starts, self.nodes[~dropped], self.weights[~dropped])


class NeighbourhoodView(NamedTuple):
    """Row access to a graph, backed by a matrix or by the live neighbour lists."""

    get_rows: Callable[[Longs], CsrRows]
    degrees: Ints  # (nodes,)

    @classmethod
    def from_rows(cls, matrix: CsrRows) -> NeighbourhoodView:
        lengths = matrix.lengths
        return cls(partial(select_rows, matrix, lengths), lengths.astype(np.int32))

    def find_neighbours_within(self, nodes: Longs, hops: int) -> CsrRows:
        """A row of neighbours per node: their edges' weights for one hop, and 1 for each when there are more."""
        reached, shape = self.get_rows(nodes), (len(nodes), len(self.degrees))
        for _ in range(hops - 1):
            frontier = reached.drop_entries(self.degrees[reached.nodes] > HUB_DEGREE)
            next_rows = self.get_rows(frontier.nodes.astype(np.int64))
            next_hop = sp.csr_array((next_rows.weights, next_rows.nodes, next_rows.starts[frontier.starts]), shape)
            next_hop.sum_duplicates()
            current = sp.csr_array((reached.weights, reached.nodes, reached.starts), shape)
            reached = CsrRows.from_matrix(current + next_hop)
            reached = reached.drop_entries(reached.nodes == nodes.repeat(reached.lengths))
            reached.weights[:] = 1
        return reached

    def count_non_hub_triangles(self, nodes: Longs) -> Floats:
        """Count each node's triangles that contain no hub, which are cheap to recompute."""
        is_non_hub, counts = self.degrees[nodes] <= HUB_DEGREE, np.zeros(len(nodes), np.float32)
        rows = self.get_rows(nodes[is_non_hub])
        rows = rows.drop_entries(self.degrees[rows.nodes] > HUB_DEGREE)
        neighbours, row_indices = np.unique(rows.nodes.astype(np.int64), return_inverse=True)
        shared_counts = np.zeros(len(rows.lengths), np.int64)
        _count_shared_neighbours(rows, self.get_rows(neighbours), row_indices, shared_counts)
        counts[is_non_hub] = shared_counts // 2
        return counts


@inline_kernel
def get_entry_range(rows: CsrRows, row: int) -> range:
    """Return the entries of `row`. Indices are unsigned, which avoids numba's check for negative indices."""
    return range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1]))


@inline_kernel
def get_neighbour(rows: CsrRows, entry: int) -> Any:
    return np.uint32(rows.nodes[entry])


@inline_kernel
def get_prefetch_neighbour(rows: CsrRows, entry: int) -> Any:
    """Return the node whose row to prefetch while `entry` is processed."""
    return rows.nodes[min(entry + _PREFETCH_DISTANCE, np.uint64(len(rows.nodes) - 1))]


def gather_adjacency_rows(graph: NeighbourLists, nodes: Longs) -> CsrRows:
    """Return the rows of `nodes` in the live `graph`, with parallel edges summed."""
    rows = CsrRows.allocate_rows(graph.degrees[nodes])
    keys, weights = np.empty(len(rows.nodes), np.int64), np.empty(len(rows.nodes), np.float32)
    _write_slot_keys(graph, nodes, keys, weights)
    count = _merge_duplicates(keys, weights, keys.argsort(), rows)
    return CsrRows(rows.starts, rows.nodes[:count], rows.weights[:count])


def select_rows(matrix: CsrRows, lengths: Longs, nodes: Longs) -> CsrRows:
    _copy_rows(matrix, nodes, rows := CsrRows.allocate_rows(lengths[nodes]))
    return rows


@kernel
def _copy_rows(matrix: CsrRows, nodes: Longs, rows: CsrRows) -> None:
    count = np.uint64(0)
    for row, node in enumerate(nodes):
        for entry in get_entry_range(matrix, node):
            rows.nodes[count], rows.weights[count] = matrix.nodes[entry], matrix.weights[entry]
            count += np.uint64(1)
        rows.starts[row + 1] = count


@kernel
def _write_slot_keys(graph: NeighbourLists, nodes: Longs, keys: Longs, weights: Floats) -> None:
    """A key holds the row in its upper half, and the neighbour in its lower."""
    count = 0
    for row, node in enumerate(nodes):
        for slot in get_slots(graph, node):
            keys[count], weights[count] = row << 32 | slot.neighbour, slot.weight
            count += 1


@kernel
def _merge_duplicates(keys: Longs, weights: Floats, order: Longs, rows: CsrRows) -> int:
    count, last = 0, -1
    for entry in order:
        if keys[entry] == last:
            rows.weights[count - 1] += weights[entry]
        elif weights[entry] > 0:
            last = keys[entry]
            rows.nodes[count], rows.weights[count] = last & 0xFFFFFFFF, weights[entry]
            rows.starts[(last >> 32) + 1] += 1
            count += 1
    for row in range(1, len(rows.starts)):
        rows.starts[row] += rows.starts[row - 1]
    return count


@kernel
def write_neighbour_means(rows: CsrRows, table: Floats, means: Floats, first_column: int) -> None:
    """Write the weighted mean of `table` over each of `rows` to that row of `means`, from `first_column` on."""
    for row in range(len(means)):
        mean, degree = means[row][first_column : first_column + table.shape[1]], 1e-300
        for entry in get_entry_range(rows, row):
            degree += rows.weights[entry]
        if len(mean) <= _MAX_SCALAR_WIDTH:
            for c in range(len(mean)):
                total = 0.0
                for entry in get_entry_range(rows, row):
                    total += np.float64(rows.weights[entry]) * table[get_neighbour(rows, entry), c]
                mean[c] = total / degree
            continue
        for c in range(len(mean)):
            mean[c] = 0
        for entry in get_entry_range(rows, row):
            prefetch(table, get_prefetch_neighbour(rows, entry))
            add_scaled(mean, rows.weights[entry] / degree, table[get_neighbour(rows, entry)])


@kernel
def _count_shared_neighbours(rows: CsrRows, next_rows: CsrRows, row_indices: Longs, shared_counts: Longs) -> None:
    """For each of `rows`, sum its intersection sizes with `next_rows[row_indices[entry]]` over its entries."""
    for row in range(len(shared_counts)):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            left, right = rows.starts[row], next_rows.starts[row_indices[entry]]
            while left < rows.starts[row + 1] and right < next_rows.starts[row_indices[entry] + 1]:
                first, second = rows.nodes[left], next_rows.nodes[right]
                shared_counts[row] += first == second
                left += first <= second
                right += second <= first
