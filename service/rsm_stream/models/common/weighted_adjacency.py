"""Edge weight transforms for kernels, and the weighted adjacency matrix as an operator over the graph's slots."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.graph.adjacency import SLOT_DTYPE, NeighbourLists
from rsm_stream.graph.queries import get_slot_range, get_slots
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs, Records
from rsm_stream.numeric.jit import add_scaled, inline_kernel, kernel, prefetch

PREFETCH_DISTANCE = 16
_MAX_WEIGHT = 1e30
_UNSCALED = np.zeros(0, np.float32)


class EdgeScales(NamedTuple):
    factors: Doubles  # by relation
    exponent: float  # 1, 0.5, 0.25 or 0

    def transform_slots(self, slots: Records) -> Floats:
        weights = np.empty(len(slots), np.float32)
        _transform_slots(self, slots, weights)
        return weights


@inline_kernel
def transform_weight(scales: EdgeScales, weight: Any, relation: Any) -> float:
    damped = float(np.float64(weight))
    if scales.exponent < 1:
        damped = math.sqrt(damped)
        if scales.exponent < 0.5:
            damped = math.sqrt(damped) if scales.exponent > 0 else 1.0 * (damped > 0)
    return float(damped * scales.factors[relation])


@inline_kernel
def transform_slot_weight(scales: EdgeScales, slot: Any) -> Any:
    return np.float32(min(transform_weight(scales, slot.weight, slot.relation), _MAX_WEIGHT))


@kernel
def _transform_slots(scales: EdgeScales, slots: Records, weights: Floats) -> None:
    for index in range(len(slots)):
        weights[index] = transform_slot_weight(scales, slots[index])


@dataclass(frozen=True)
class WeightedAdjacency:
    """The matrix A of transformed edge weights. It is never materialised: products read the slots."""

    graph: NeighbourLists  # with no gaps between blocks
    scales: EdgeScales

    @classmethod
    def from_matrix(cls, matrix: sp.csr_array) -> WeightedAdjacency:
        slots = np.zeros(matrix.nnz, SLOT_DTYPE)
        slots["neighbour"], slots["weight"] = matrix.indices, matrix.data
        return cls(NeighbourLists.from_indptr(matrix.indptr, slots), EdgeScales(np.ones(1), 1.0))

    def __len__(self) -> int:
        return len(self.graph.degrees)

    def __matmul__(self, table: Floats) -> Floats:
        return self.aggregate_neighbours(table, _UNSCALED)

    def aggregate_neighbours(self, table: Floats, norms: Floats) -> Floats:
        """Return A @ `table`, or s (A + I) s @ `table` if `norms` holds s. Fusing these saves four passes."""
        sums = np.empty(table.shape, np.float32)
        if sums.size:
            _sum_neighbours(self.graph, self.scales, norms, np.ascontiguousarray(table, np.float32), sums)
        return sums

    def __getitem__(self, nodes: Longs) -> sp.csr_array:
        """Return the rows of `nodes`, with a separate entry for each parallel edge."""
        starts = np.append(0, np.cumsum(self.graph.degrees[nodes]))
        neighbours, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
        _gather_rows(self.graph, self.scales, nodes, neighbours, weights)
        starts = starts.astype(sp.get_index_dtype(maxval=starts[-1]))
        return sp.csr_array((weights, neighbours, starts), shape=(len(nodes), len(self)))

    @cached_property
    def weighted_degrees(self) -> Doubles:
        degrees = np.empty(len(self))
        _sum_weights(self.graph, self.scales, degrees)
        return degrees


@dataclass(frozen=True)
class SmoothingOperator:
    """The symmetrically normalised adjacency with self-loops, s (A + I) s, where s is `inverse_sqrt_degrees`."""

    adjacency: WeightedAdjacency
    inverse_sqrt_degrees: Floats  # (nodes, 1)

    @property
    def T(self) -> SmoothingOperator:  # noqa: N802
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.inverse_sqrt_degrees), len(self.inverse_sqrt_degrees)

    @property
    def size(self) -> int:
        return len(self.adjacency.graph.slots) + len(self.inverse_sqrt_degrees)

    def __matmul__(self, table: Floats) -> Floats:
        return self.adjacency.aggregate_neighbours(table, self.inverse_sqrt_degrees.ravel())

    def __getitem__(self, nodes: Longs) -> sp.csr_array:
        ones = np.ones(len(nodes), np.float32)
        self_loops = sp.csr_array((ones, (np.arange(len(nodes)), nodes)), (len(nodes), self.shape[1]))
        rows = scale_rows(self.adjacency[nodes] + self_loops, self.inverse_sqrt_degrees[nodes, 0])
        rows.data *= self.inverse_sqrt_degrees[rows.indices, 0]
        return rows


def scale_rows(matrix: sp.csr_array, row_scales: Floats) -> sp.csr_array:
    values = matrix.data * np.repeat(row_scales, np.diff(matrix.indptr))
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


@kernel
def _sum_neighbours(graph: NeighbourLists, scales: EdgeScales, norms: Floats, table: Floats, sums: Floats) -> None:
    slots, is_smoothing = graph.slots, len(norms) > 0
    for node in range(len(sums)):
        total, own, (start, stop) = sums[node], table[node], get_slot_range(graph, node)
        own_weight = norms[node] * norms[node] if is_smoothing else np.float32(0)
        for c in range(len(total)):
            total[c] = own_weight * own[c]
        for index in range(start, stop):
            next_node = slots[min(index + PREFETCH_DISTANCE, len(slots) - 1)].neighbour
            neighbour = slots[index].neighbour
            prefetch(table, next_node)
            weight = transform_slot_weight(scales, slots[index])
            if is_smoothing:
                prefetch(norms, next_node)
                weight *= norms[node] * norms[neighbour]
            add_scaled(total, weight, table[neighbour])


@kernel
def _sum_weights(graph: NeighbourLists, scales: EdgeScales, weighted_degrees: Doubles) -> None:
    for node in range(len(weighted_degrees)):
        weighted_degrees[node] = 0
        for slot in get_slots(graph, node):
            weighted_degrees[node] += transform_slot_weight(scales, slot)


@kernel
def _gather_rows(graph: NeighbourLists, scales: EdgeScales, nodes: Longs, neighbours: Ints, weights: Floats) -> None:
    entry = 0
    for node in nodes:
        for slot in get_slots(graph, node):
            neighbours[entry], weights[entry] = slot.neighbour, transform_slot_weight(scales, slot)
            entry += 1
