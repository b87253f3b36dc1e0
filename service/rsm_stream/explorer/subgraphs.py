"""Subgraph sampling, extraction and statistics. A query blocks event processing, so it reads a bounded edge count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from msgspec import Struct
from scipy.sparse.csgraph import connected_components

from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.queries import gather_slots
from rsm_stream.graph.state import GraphState
from rsm_stream.graph.structure import structural_features
from rsm_stream.numeric.arrays import Ints, Longs, Records

# `src` and `dst` are indices into `Subgraph.ids`, and `type` is an index into `Subgraph.edge_types`.
SUBGRAPH_EDGE_DTYPE = np.dtype([("src", "i4"), ("dst", "i4"), ("type", "i4"), ("weight", "f8")])

MAX_RANKED_NEIGHBOUR_COUNT = 10_000
_MAX_FANOUT = 32  # so that a hub's leaves do not fill a sample
_SEEDS_PER_CLASS = 2
_MIN_NODES_PER_ROUND = 64  # bounds the number of rounds on a long path


class Subgraph(NamedTuple):
    ids: list[str]
    edges: Records  # SUBGRAPH_EDGE_DTYPE; the weights of parallel edges of one type are summed
    edge_types: list[tuple[str, bool]]  # each edge type's name, and whether it is directed
    is_complete: bool  # False if edges may have been omitted

    def to_adjacency_matrix(self) -> sp.csr_array:
        endpoints, size = (self.edges["src"], self.edges["dst"]), len(self.ids)
        directed = sp.csr_array((np.ones(len(self.edges)), endpoints), shape=(size, size))
        return sp.csr_array(directed + directed.T)


def find_node_indices(state: GraphState, node_ids: Sequence[str]) -> Longs:
    """Return the distinct node indices of `node_ids`, skipping unknown ids."""
    nodes = state.nodes.find_nodes(node_ids)
    return concatenate_unique(nodes[nodes != UNKNOWN_NODE].astype(np.int64))


def concatenate_unique(*parts: Longs) -> Longs:
    """Concatenate `parts`, keeping the first occurrence of each node."""
    nodes = np.concatenate(parts)
    return nodes[np.sort(np.unique(nodes, return_index=True)[1])]


def extract_subgraph(state: GraphState, nodes: Longs, max_edge_count: int, max_visit_count: int) -> Subgraph:
    """Extract the subgraph that `nodes` induce.

    Args:
        state: The live graph.
        nodes: Distinct node indices.
        max_edge_count: Above this number, edges are sampled uniformly.
        max_visit_count: The number of adjacency slots to read at most. An edge is visible from either endpoint, so
            edges between two hubs are omitted first.
    """
    degrees = state.adjacency.neighbours.degrees[nodes]
    max_degree = _compute_degree_cap(degrees, max_visit_count)
    sources, slots = gather_slots(state.adjacency.neighbours, nodes, max_degree)
    order = np.argsort(nodes)
    targets = order[np.minimum(np.searchsorted(nodes[order], slots["neighbour"]), len(nodes) - 1)]
    internal = np.flatnonzero(nodes[targets] == slots["neighbour"])
    internal = internal[np.unique(slots["edge"][internal], return_index=True)[1]]
    sources, targets, slots = sources[internal], targets[internal], slots[internal]

    types = [(name, edge_type.directed) for name, edge_type in state.edge_types.by_name.items()]
    type_indices, is_incoming = np.divmod(slots["relation"].astype(np.int64), 2)
    shape = (len(nodes), len(nodes), len(types))
    endpoints = np.where(is_incoming, (targets, sources), (sources, targets))
    keys, edge_indices = np.unique(np.ravel_multi_index((*endpoints, type_indices), shape), return_inverse=True)
    edges = np.empty(len(keys), SUBGRAPH_EDGE_DTYPE)
    edges["src"], edges["dst"], edges["type"] = np.unravel_index(keys, shape)
    edges["weight"] = np.bincount(edge_indices, slots["weight"], len(keys))
    complete = len(edges) <= max_edge_count and np.count_nonzero(degrees > max_degree) <= 1
    if len(edges) > max_edge_count:
        edges = edges[np.random.default_rng(0).permutation(len(edges))[:max_edge_count]]
    return Subgraph(state.nodes.ids[nodes].tolist(), edges, types, bool(complete))


def rank_neighbours(state: GraphState, node: int, max_visit_count: int) -> Longs:
    """Rank up to `max_visit_count` neighbours of `node`: labelled ones first, then by descending edge weight."""
    _, slots = gather_slots(state.adjacency.neighbours, np.array([node]), max_visit_count)
    order = np.lexsort((-slots["weight"], ~state.labelled[slots["neighbour"]]))
    return concatenate_unique(slots["neighbour"][order].astype(np.int64))


def get_live_nodes(state: GraphState) -> Longs:
    return np.flatnonzero(state.alive[: state.row_count])


def sample_nodes(state: GraphState, required_nodes: Longs, size: int, seed_count: int) -> Longs:
    """Sample up to `size` nodes deterministically, starting from `required_nodes` and `seed_count` labelled nodes.

    A uniform sample of a large graph has almost no edges, so each round adds the nodes with most edges to the sample.
    """
    if len(required_nodes) >= size:
        return required_nodes
    nodes = concatenate_unique(required_nodes, _sample_labelled_seeds(state, seed_count))[:size]
    candidate_pool, frontier, fallback_nodes = np.zeros(0, np.int64), nodes, None
    while (growth_count := min(max(len(nodes) // 2, _MIN_NODES_PER_ROUND), size - len(nodes))) > 0:
        _, slots = gather_slots(state.adjacency.neighbours, frontier, _MAX_FANOUT)
        candidate_pool = np.append(candidate_pool, slots["neighbour"])
        candidate_pool = candidate_pool[~np.isin(candidate_pool, nodes, kind="sort")]
        candidates, first_indices, edge_counts = np.unique(candidate_pool, return_index=True, return_counts=True)
        frontier = candidates[np.lexsort((first_indices, -edge_counts))[:growth_count]]
        if (missing_count := min(growth_count, len(nodes) // 16 + 1) - len(frontier)) > 0:
            if fallback_nodes is None:
                fallback_nodes = _select_by_hash(state, get_live_nodes(state), size)
            unsampled = fallback_nodes[~np.isin(fallback_nodes, nodes, kind="sort")]
            frontier = concatenate_unique(frontier, unsampled[:missing_count])
        if not len(frontier):
            break
        nodes = np.append(nodes, frontier)
    return nodes


def _sample_labelled_seeds(state: GraphState, count: int) -> Longs:
    """Sample `count` labelled nodes uniformly, preceded by `_SEEDS_PER_CLASS` per class from a larger sample."""
    sampled = _select_by_hash(state, np.flatnonzero(state.labelled[: state.row_count]), max(count, 2_000))
    nodes_by_class: dict[str, list[int]] = {}
    for node in sampled.tolist():
        nodes_by_class.setdefault(state.labels[node], []).append(node)
    class_seeds = [node for nodes in nodes_by_class.values() for node in nodes[:_SEEDS_PER_CLASS]]
    return concatenate_unique(np.array(class_seeds, np.int64), sampled[:count])


def _select_by_hash(state: GraphState, nodes: Longs, count: int) -> Longs:
    if len(nodes) > count:
        nodes = nodes[np.argpartition(state.nodes.id_hashes[nodes], count)[:count]]
    return nodes[np.argsort(state.nodes.id_hashes[nodes])]


def _compute_degree_cap(degrees: Ints, max_visit_count: int) -> int:
    """The largest cap on each degree that keeps their sum within `max_visit_count`."""
    sorted_degrees = np.sort(degrees).astype(np.int64)
    caps = (max_visit_count - np.cumsum(sorted_degrees) + sorted_degrees) // np.arange(len(sorted_degrees), 0, -1)
    return int(next(iter(caps[caps < sorted_degrees]), max_visit_count))


class NodeStatistics(Struct):
    """A node's core number and triangle count within the subgraph."""

    core: int
    triangles: int


class SubgraphStatistics(Struct):
    """Statistics of an induced subgraph. Direction, weights and parallel edges are ignored."""

    nodes: int
    edges: int
    components: int
    density: float
    mean_degree: float
    max_degree: int
    max_core: int
    triangles: int
    clustering: float
    complete: bool
    places: dict[str, NodeStatistics]


def compute_subgraph_statistics(subgraph: Subgraph) -> SubgraphStatistics:
    adjacency, nodes = subgraph.to_adjacency_matrix(), len(subgraph.ids)
    names, table = structural_features(adjacency)
    degrees, cores, triangles = (table[:, names.index(name)].astype(int) for name in ("degree", "core", "triangles"))
    degree_sum, wedges = int(degrees.sum()), int((degrees * (degrees - 1)).sum()) // 2
    node_statistics = map(NodeStatistics, cores.tolist(), triangles.tolist(), strict=True)
    return SubgraphStatistics(
        nodes=nodes,
        edges=degree_sum // 2,
        components=int(connected_components(adjacency, directed=False)[0]),
        density=degree_sum / max(nodes * (nodes - 1), 1),
        mean_degree=degree_sum / max(nodes, 1),
        max_degree=int(degrees.max(initial=0)),
        max_core=int(cores.max(initial=0)),
        triangles=int(triangles.sum()) // 3,
        clustering=int(triangles.sum()) / max(wedges, 1),
        complete=subgraph.is_complete,
        places=dict(zip(subgraph.ids, node_statistics, strict=True)),
    )
