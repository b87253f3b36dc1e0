"""Structural node features: degree, core number and graphlet counts.

A graphlet is a connected induced subgraph of three or four nodes, and each column counts one orbit of one graphlet.
Kernels count triangles, cycles and cliques. The other counts follow from those and the degrees, so the billions of
paths and stars around a hub are never visited.

Nodes are numbered by ascending degree, and an `upward` list holds a node's higher-numbered neighbours. A hub has few
of those, so each of its edges is handled from its lower-degree endpoint.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.numeric.arrays import Doubles, Hashes, Ints, Longs
from rsm_stream.numeric.jit import inline_kernel, kernel

_ONE = np.uint64(1)
STRUCTURAL_FEATURE_NAMES = (
    "degree",
    "triangles",
    "core",
    "wedge_end",
    "wedge_centre",
    "path_end",
    "path_inner",
    "star_leaf",
    "star_centre",
    "cycle",
    "tailed_triangle_tip",
    "tailed_triangle_base",
    "tailed_triangle_joint",
    "diamond_side",
    "diamond_spine",
    "clique",
)
DEGREE_COLUMN, TRIANGLES_COLUMN = range(2)
# Graphlets are counted on this many of a node's edges to higher-degree nodes, which bounds the work per edge.
MAX_HIGHER_DEGREE_NEIGHBOURS = 512


class CsrPattern(NamedTuple):
    """A sorted list of nodes per row."""

    starts: Longs
    nodes: Ints

    @classmethod
    def from_matrix(cls, matrix: sp.csr_array) -> CsrPattern:
        return cls(matrix.indptr.astype(np.int64, copy=False), matrix.indices.astype(np.int32, copy=False))


@kernel
def compute_core_numbers(graph: CsrPattern, degrees: Longs, starts: Longs, order: Longs, indices: Longs) -> None:
    """Turn `degrees` into core numbers. `order` stays bucket-sorted by remaining degree (Batagelj and Zaversnik)."""
    for rank in range(len(order)):
        node = order[rank]
        for other in graph.nodes[graph.starts[node] : graph.starts[node + 1]]:
            if degrees[other] > degrees[node]:
                front, index = starts[degrees[other]], indices[other]
                displaced = order[front]
                order[front], order[index] = other, displaced
                indices[displaced], indices[other] = index, front
                starts[degrees[other]] += 1
                degrees[other] -= 1


@inline_kernel
def _index_edges(upward: CsrPattern, node: int, indices: Longs) -> None:
    for edge in range(upward.starts[node], upward.starts[node + 1]):
        indices[upward.nodes[edge]] = edge


@inline_kernel
def _set_bit(row: Hashes, bit: Any) -> None:
    row[bit >> 6] |= _ONE << np.uint64(bit & 63)


@inline_kernel
def _count_common_bits(first: Hashes, second: Hashes, word_count: int) -> int:
    count = 0
    for word in range(word_count):
        bits = first[word] & second[word]
        while bits:  # compiles to one instruction
            bits &= bits - _ONE
            count += 1
    return count


@kernel
def count_triangles_and_cliques(
    upward: CsrPattern, indices: Longs, bitsets: Hashes, per_edge: Doubles, cliques: Doubles
) -> None:
    """Count triangles per edge and 4-cliques per node. `bitsets` holds the edges among one node's neighbours."""
    for node in range(len(cliques)):
        first, last = upward.starts[node], upward.starts[node + 1]
        word_count = (last - first) // 64 + 1
        _index_edges(upward, node, indices)
        for edge in range(first, last):
            middle = upward.nodes[edge]
            for far in range(upward.starts[middle], upward.starts[middle + 1]):
                closing = indices[upward.nodes[far]]
                if first <= closing < last:
                    per_edge[edge] += 1
                    per_edge[far] += 1
                    per_edge[closing] += 1
                    _set_bit(bitsets[edge - first], closing - first)
                    _set_bit(bitsets[closing - first], edge - first)
        # A clique whose lowest node is `node` is a triangle in `bitsets`, which is visited once per edge.
        visit_count = 0
        for row in range(last - first):
            for other in range(row):
                if bitsets[row, other >> 6] >> np.uint64(other & 63) & _ONE:
                    shared = _count_common_bits(bitsets[row], bitsets[other], word_count)
                    cliques[upward.nodes[first + row]] += shared / 2
                    cliques[upward.nodes[first + other]] += shared / 2
                    visit_count += shared
        cliques[node] += visit_count // 3
        for row in range(last - first):
            for word in range(word_count):
                bitsets[row, word] = 0


@kernel
def count_diamond_sides(upward: CsrPattern, indices: Longs, per_edge: Doubles, diamonds: Doubles) -> None:
    """For each vertex of each triangle, count the other triangles on the opposite edge."""
    for node in range(len(diamonds)):
        first, last = upward.starts[node], upward.starts[node + 1]
        _index_edges(upward, node, indices)
        for edge in range(first, last):
            middle = upward.nodes[edge]
            for far in range(upward.starts[middle], upward.starts[middle + 1]):
                closing = indices[upward.nodes[far]]
                if first <= closing < last:
                    diamonds[node] += per_edge[far] - 1
                    diamonds[middle] += per_edge[closing] - 1
                    diamonds[upward.nodes[far]] += per_edge[edge] - 1


@kernel
def count_cycles(graph: CsrPattern, path_counts: Doubles, cycles: Doubles) -> None:
    """Count 4-cycles per node, with or without chords. Each is two paths from its highest node to the opposite one."""
    for node in range(len(cycles)):
        for phase in range(3):  # count the paths, credit the cycles, clear the counts
            for middle in graph.nodes[graph.starts[node] : graph.starts[node + 1]]:
                if middle >= node:
                    break
                for far in graph.nodes[graph.starts[middle] : graph.starts[middle + 1]]:
                    if far >= node:
                        break
                    if phase == 0:
                        cycles[node] += path_counts[far]
                        cycles[far] += path_counts[far]
                        path_counts[far] += 1
                    elif phase == 1:
                        cycles[middle] += path_counts[far] - 1
                    else:
                        path_counts[far] = 0


def structural_features(adjacency: sp.csr_array) -> tuple[list[str], Doubles]:
    """Return the column names, and a row of counts per node.

    Args:
        adjacency: A symmetric matrix. Weights and self-loops are ignored.
    """
    if not adjacency.shape[0]:
        return list(STRUCTURAL_FEATURE_NAMES), np.zeros((0, len(STRUCTURAL_FEATURE_NAMES)))
    entries = sp.coo_array(adjacency)
    kept = (entries.row < entries.col) & (entries.data != 0)
    graph = _build_symmetric(entries.row[kept], entries.col[kept], adjacency.shape[0])
    order = np.argsort(np.diff(graph.indptr), kind="stable")
    graph = graph[order][:, order]
    graph.sort_indices()

    columns = _count_graphlets(_cap_degrees(graph)) | {"degree": np.diff(graph.indptr), "core": _compute_cores(graph)}
    table = np.empty((len(order), len(STRUCTURAL_FEATURE_NAMES)))
    for position, name in enumerate(STRUCTURAL_FEATURE_NAMES):
        table[order, position] = np.maximum(columns[name], 0)  # counts past 2 ** 53 are rounded
    return list(STRUCTURAL_FEATURE_NAMES), table


def _build_symmetric(rows: Longs, columns: Longs, node_count: int) -> sp.csr_array:
    endpoints = (np.concatenate((rows, columns)), np.concatenate((columns, rows)))
    return sp.csr_array((np.ones(len(endpoints[0]), np.bool_), endpoints), shape=(node_count, node_count))


def _cap_degrees(graph: sp.csr_array) -> sp.csr_array:
    upward = sp.csr_array(sp.triu(graph))
    counts = np.diff(upward.indptr)
    if counts.max() <= MAX_HIGHER_DEGREE_NEIGHBOURS:
        return graph
    rows = np.repeat(np.arange(len(counts)), counts)
    kept = np.arange(upward.nnz) - upward.indptr[rows] < MAX_HIGHER_DEGREE_NEIGHBOURS
    return _build_symmetric(rows[kept], upward.indices[kept].astype(np.int64), len(counts))


def _compute_cores(graph: sp.csr_array) -> Longs:
    degrees = np.diff(graph.indptr).astype(np.int64)
    starts = np.searchsorted(degrees, np.arange(degrees[-1] + 1))
    order = np.arange(len(degrees))
    compute_core_numbers(CsrPattern.from_matrix(graph), degrees, starts, order, order.copy())
    return degrees


def _count_graphlets(graph: sp.csr_array) -> dict[str, Doubles]:
    """Count each pattern as a non-induced subgraph, then subtract the denser graphlets that contain it."""
    node_count, upward = graph.shape[0], sp.csr_array(sp.triu(graph))
    per_edge, (diamonds, clique, cycle) = np.zeros(upward.nnz), np.zeros((3, node_count))
    max_degree = int(np.diff(upward.indptr).max())
    indices, bitsets = np.full(node_count, -1, np.int64), np.zeros((max_degree, max_degree // 64 + 1), np.uint64)
    count_triangles_and_cliques(CsrPattern.from_matrix(upward), indices, bitsets, per_edge, clique)
    count_diamond_sides(CsrPattern.from_matrix(upward), indices, per_edge, diamonds)
    count_cycles(CsrPattern.from_matrix(graph), np.zeros(node_count), cycle)

    def sum_edges(weights: Doubles, neighbour_values: Doubles) -> Doubles:
        half = sp.csr_array((weights, upward.indices, upward.indptr), shape=upward.shape)
        return np.asarray(half @ neighbour_values + half.T @ neighbour_values)

    degree, node_ones, edge_ones = np.diff(graph.indptr).astype(np.float64), np.ones(node_count), np.ones(upward.nnz)
    triangles = sum_edges(per_edge, node_ones) / 2
    two_steps = sum_edges(edge_ones, degree - 1)
    spine = sum_edges(_count_pairs(per_edge), node_ones) - 3 * clique
    side = diamonds - 3 * clique
    joint = triangles * (degree - 2) - 2 * spine - 3 * clique
    base = sum_edges(per_edge, degree - 2) - 2 * side - 2 * spine - 6 * clique
    tip = sum_edges(edge_ones, triangles) - 2 * triangles - 2 * side - 3 * clique
    cycle -= side + spine + 3 * clique
    in_any_path = 2 * triangles + 2 * cycle + base + 2 * side + 2 * spine + 6 * clique
    return {
        "triangles": triangles,
        "wedge_end": two_steps - 2 * triangles,
        "wedge_centre": _count_pairs(degree) - triangles,
        "path_end": sum_edges(edge_ones, two_steps) - 2 * _count_pairs(degree) - in_any_path - 2 * tip - 2 * side,
        "path_inner": (degree - 1) * two_steps - in_any_path - 2 * joint - 2 * spine,
        "star_leaf": sum_edges(edge_ones, _count_pairs(degree - 1)) - tip - base - 2 * side - spine - 3 * clique,
        "star_centre": _count_pairs(degree) * (degree - 2) / 3 - joint - spine - clique,
        "cycle": cycle,
        "tailed_triangle_tip": tip,
        "tailed_triangle_base": base,
        "tailed_triangle_joint": joint,
        "diamond_side": side,
        "diamond_spine": spine,
        "clique": clique,
    }


def _count_pairs(counts: Doubles) -> Doubles:
    return counts * (counts - 1) / 2
