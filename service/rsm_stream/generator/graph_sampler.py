"""Samples a graph from a `GraphSpec`: first the nodes, then the edges.

A structural model (FCL, TCL or KPGM) proposes edges, and AGM's accept-reject step keeps those that give the mixing
matrix. FCL and TCL follow Pfeiffer et al., 2012.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import least_squares

from rsm_stream.errors import RsmError
from rsm_stream.generator import graph
from rsm_stream.generator.graph import GraphSpec, Random, SimpleGraph, apportion_counts, count_prior_occurrences
from rsm_stream.generator.options import GraphSamplingOptions
from rsm_stream.numeric.arrays import Doubles, Longs

# For each round of `fill_remaining_quotas`, how many of an edge's endpoints must be below their target degree.
_STUB_COUNT_BY_ROUND = (2, 2, 2, 2, 1, 1, 1, 0, 0, 0)
_UNIFORM_ROUND_COUNT = 8
_EXTRA_SAMPLE_COUNT = 4096

_CLOSURE_ROUND_COUNT = 16
# Clustering peaks near 0.6 in a sparse graph, which then has few paths to close, and near 1 in a dense one.
_FRACTION_GRID = (0.0, 0.3, 0.6, 0.9, 0.98, 0.995)
_REFINEMENT_COUNT = 3
_CLUSTERING_TOLERANCE = 0.03  # relative to the target clustering coefficient

_KPGM_ROUND_COUNT = 12
_PROPOSALS_PER_EDGE = 2  # in a round
_MIN_PROPOSAL_COUNT = 100_000
_LEVELS_PER_TABLE = 4
_TABLE_ENTRIES = 1 << 16
_INITIAL_GUESSES = ((0.9, 0.5, 0.2), (0.9, 0.2, 0.7), (0.6, 0.6, 0.5))
_MOMENT_WEIGHTS = np.array([10.0, 3.0, 1.0])  # an exact fit of all three moments is rare, and degrees matter most

MAX_GENERATED_NODE_COUNT, MAX_GENERATED_EDGE_COUNT = 100_000_000, 200_000_000
_TRIAL_EDGE_COUNT = 200_000


class EdgeSampler:
    """A graph under construction. Each pair of groups is a cell, with a quota of edges."""

    def __init__(self, groups: Longs, degrees: Longs, mixing: Doubles, rng: Random) -> None:
        self.degrees, self._free_degrees, self.rng = degrees, degrees.copy(), rng
        self.edges = SimpleGraph(len(groups), np.zeros(0, np.int64))
        self._groups, self._members = groups, graph.GroupSampler(groups, len(mixing))
        self._group_count = len(mixing)
        sizes = self._members.sizes
        pairs = np.triu(np.outer(sizes, sizes), 1) + np.diag(sizes * (sizes - 1) // 2)
        quotas = apportion_counts(mixing * (pairs > 0), int(degrees.sum()) // 2, rng)
        self._quotas = np.minimum(quotas, pairs.ravel())
        self._reserved = np.zeros_like(self._quotas)

    @property
    def remaining_edge_count(self) -> int:
        return int(self._quotas.sum())

    def reserve_quota(self, fraction: float) -> None:
        """Withhold `fraction` of every quota until `release_quota`."""
        self._reserved = apportion_counts(self._quotas, round(fraction * self.remaining_edge_count), self.rng)
        self._quotas -= self._reserved

    def release_quota(self) -> None:
        self._quotas += self._reserved
        self._reserved[:] = 0

    def set_target_degrees(self, degrees: Longs) -> None:
        """Replace the target degrees. Call it before any edge is added."""
        self.degrees, self._free_degrees = degrees, degrees.copy()

    def get_free_stubs(self) -> Longs:
        """Return each node repeated by its remaining degree."""
        return np.repeat(np.arange(len(self._free_degrees)), self._free_degrees.clip(0))

    def filter_by_free_degree(self, src: Longs, dst: Longs) -> tuple[Longs, Longs]:
        """Return the new edges among `src` and `dst` that keep every node within its target degree."""
        free = (self._free_degrees[src] > 0) & (self._free_degrees[dst] > 0)
        src, dst = np.divmod(self._filter_new_keys(src[free], dst[free]), self.edges.node_count)
        endpoints = np.stack((src, dst), axis=1).ravel()
        fits = count_prior_occurrences(endpoints) < self._free_degrees[endpoints]
        both_fit = fits[::2] & fits[1::2]
        return src[both_fit], dst[both_fit]

    def accept_proposals(self, src: Longs, dst: Longs) -> None:
        """Accept each proposal with probability quota / proposal count of its cell."""
        cells = self._get_cells(src, dst)
        acceptance = self._quotas / np.bincount(cells, minlength=len(self._quotas)).clip(1)
        accepted = self.rng.random(len(cells)) < acceptance[cells]
        self._add_edges(src[accepted], dst[accepted])

    def fill_remaining_quotas(self) -> None:
        """Fill the cells that are rarely proposed, for which rejection sampling has no bounded cost.

        An accepted Chung-Lu proposal is a node from each of its cell's groups, by degree. Those are sampled directly.
        """
        for stub_count in _STUB_COUNT_BY_ROUND:
            if self.remaining_edge_count:
                groups = self._sample_missing_cells()
                endpoints = np.empty_like(groups)
                stubs = self._sample_free_stubs(groups[:stub_count].ravel())
                endpoints[:stub_count] = stubs.reshape(stub_count, groups.shape[1])
                endpoints[stub_count:] = self._sample_by_degree(groups[stub_count:])
                self._add_edges(*endpoints)
        # In the remaining cells the high-degree nodes are all adjacent already, so sample uniformly.
        for _ in range(_UNIFORM_ROUND_COUNT):
            if self.remaining_edge_count:
                groups = np.tile(self._sample_missing_cells(), 2 + _EXTRA_SAMPLE_COUNT // self.remaining_edge_count)
                self._add_edges(*self._members.sample_members(groups, self.rng))

    def _get_cells(self, src: Longs, dst: Longs) -> Longs:
        return graph.encode_pairs(self._groups[src], self._groups[dst], self._group_count)

    def _filter_new_keys(self, src: Longs, dst: Longs) -> Longs:
        """Return the keys of the distinct edges that the graph lacks, in random order."""
        keys = np.sort(self.edges.encode_edges(src, dst)[src != dst])  # `has_edges` is much faster on sorted keys
        return self.rng.permutation(keys[graph.mark_run_starts(keys) & ~self.edges.has_edges(keys)])

    def _add_edges(self, src: Longs, dst: Longs) -> None:
        """Add the edges that are new and within their cell's quota."""
        keys = self._filter_new_keys(src, dst)
        cells = self._get_cells(*np.divmod(keys, self.edges.node_count))
        fits = count_prior_occurrences(cells) < self._quotas[cells]
        new = SimpleGraph(self.edges.node_count, np.sort(keys[fits]))
        self._quotas -= np.bincount(cells[fits], minlength=len(self._quotas))
        self._free_degrees -= new.degrees
        # A stable sort merges two sorted runs in one pass.
        self.edges = SimpleGraph(new.node_count, np.sort(np.concatenate((self.edges.keys, new.keys)), kind="stable"))

    def _sample_missing_cells(self) -> Longs:
        """Return (2, remaining_edge_count) endpoint groups of the missing edges, in random order and orientation."""
        cells = np.flatnonzero(self._quotas)
        endpoints = np.stack(np.divmod(self.rng.permutation(np.repeat(cells, self._quotas[cells])), self._group_count))
        return np.where(self.rng.random(endpoints.shape[1]) < 0.5, endpoints, endpoints[::-1])

    def _sample_free_stubs(self, groups: Longs) -> Longs:
        """Sample a free stub from each of `groups` without replacement, then by degree once a group has none."""
        members = self._members.items
        pool = np.repeat(members, self._free_degrees[members].clip(0))
        sizes = np.bincount(self._groups, self._free_degrees.clip(0), self._group_count).astype(np.int64)
        starts = np.cumsum(sizes) - sizes
        for start, size in zip(starts[sizes > 1].tolist(), sizes[sizes > 1].tolist(), strict=True):
            self.rng.shuffle(pool[start : start + size])
        endpoints, ranks = np.empty_like(groups), count_prior_occurrences(groups)
        has_stub = ranks < sizes[groups]
        endpoints[has_stub] = pool[(starts[groups] + ranks)[has_stub]]
        endpoints[~has_stub] = self._sample_by_degree(groups[~has_stub])
        return endpoints

    def _sample_by_degree(self, groups: Longs) -> Longs:
        # One binary search in the cumulative degrees samples from any group.
        members = self._members
        cumulative_degrees = np.append(0, np.cumsum(self.degrees[members.items] + 1e-3))
        first, last = members.starts[groups], (members.starts + members.sizes - 1)[groups]
        draws = self.rng.uniform(cumulative_degrees[first], cumulative_degrees[last + 1])
        indices = np.searchsorted(cumulative_degrees, draws, "right") - 1
        return members.items.take(np.asarray(indices.clip(first, last)))


def sample_fcl_edges(sampler: EdgeSampler) -> None:
    """Add fast Chung-Lu (FCL) edges to `sampler`: both endpoints are sampled in proportion to degree.

    Sampling without replacement keeps each proposal's probability and preserves the degrees: with replacement, 37% of
    the nodes of degree 1 would get no edge.
    """
    endpoints = sampler.rng.permutation(sampler.get_free_stubs())
    half = len(endpoints) // 2
    sampler.accept_proposals(endpoints[:half], endpoints[half : 2 * half])
    sampler.fill_remaining_quotas()


def sample_tcl_edges(sampler: EdgeSampler, transitive_fraction: float) -> None:
    """Add transitive Chung-Lu (TCL) edges to `sampler`. Up to `transitive_fraction` of them close a triangle."""
    sampler.reserve_quota(transitive_fraction)
    sample_fcl_edges(sampler)
    sampler.release_quota()
    for _ in range(_CLOSURE_ROUND_COUNT):
        edges, src = sampler.edges, sampler.get_free_stubs()
        src = src[edges.degrees[src] > 0]
        dst = edges.sample_neighbours(edges.sample_neighbours(src, sampler.rng), sampler.rng)
        sampler.accept_proposals(*sampler.filter_by_free_degree(src, dst))
    sampler.fill_remaining_quotas()


def fit_transitive_fraction(clustering: float, create_sampler: Callable[[], EdgeSampler]) -> float:
    """Return the fraction whose trial graph, from `create_sampler`, has the coefficient nearest to `clustering`."""
    errors: dict[float, float] = {}

    def measure_error(fraction: float) -> float:
        sampler = create_sampler()
        sample_tcl_edges(sampler, fraction)
        return errors.setdefault(fraction, sampler.edges.estimate_clustering() - clustering)

    if high := next((fraction for fraction in _FRACTION_GRID if measure_error(fraction) >= 0), None):
        low = _FRACTION_GRID[_FRACTION_GRID.index(high) - 1]
        for _ in range(_REFINEMENT_COUNT):
            fraction = float(np.interp(0, (errors[low], errors[high]), (low, high)))
            if abs(error := measure_error(fraction)) < _CLUSTERING_TOLERANCE * clustering:
                break
            low, high = (fraction, high) if error < 0 else (low, fraction)
    return min(errors, key=lambda fraction: abs(errors[fraction]))


class KroneckerModel(NamedTuple):
    """The Kronecker product graph model (KPGM), with a symmetric 2 by 2 initiator.

    A node has an index of `level_count` bits. An edge's probability is the product, over the levels, of the initiator's
    entry at the bits of its two nodes.
    """

    initiator: Doubles  # [[a, b], [b, c]]
    level_count: int

    def compute_moments(self) -> Doubles:
        """The expected numbers of edges, wedges and triangles. The negative terms take out self-loops."""
        theta, k = self.initiator, self.level_count
        loops, rows, squares = np.diag(theta), theta.sum(1), (theta**2).sum(1)
        edges = theta.sum() ** k - loops.sum() ** k
        wedges = (rows @ rows) ** k - 2 * (loops @ rows) ** k - squares.sum() ** k + 2 * (loops @ loops) ** k
        triangles = np.trace(theta @ theta @ theta) ** k - 3 * (loops @ squares) ** k + 2 * (loops**3).sum() ** k
        return np.array([edges / 2, wedges / 2, triangles / 6])

    def compute_expected_degrees(self) -> Doubles:
        """Return the expected degree of each Kronecker index."""
        return _compute_kronecker_power(self.initiator.sum(1), self.level_count)

    def sample_pairs(self, count: int, rng: Random) -> tuple[Longs, Longs]:
        """Sample `count` index pairs in proportion to edge probability. One table lookup covers several levels."""
        packed = np.zeros(count, np.int64)
        for level in range(0, self.level_count, _LEVELS_PER_TABLE):
            probabilities = _compute_kronecker_power(self.initiator, min(_LEVELS_PER_TABLE, self.level_count - level))
            rows, columns = np.divmod(np.arange(probabilities.size), len(probabilities))
            table = np.repeat((rows << 32 | columns) << level, apportion_counts(probabilities, _TABLE_ENTRIES, rng))
            packed |= table.take(rng.integers(_TABLE_ENTRIES, size=count, dtype=np.uint16))
        return packed >> 32, packed & 0xFFFFFFFF


def _compute_kronecker_power(factor: Doubles, exponent: int) -> Doubles:
    return reduce(lambda product, _: np.asarray(np.kron(product, factor), np.float64), range(exponent - 1), factor)


def fit_kronecker_model(
    node_count: int, edge_count: float, wedge_count: float, triangle_count: float
) -> KroneckerModel:
    """Fit the initiator to the edge, wedge and triangle counts of a graph that uses `node_count` indices."""
    level_count = max(1, math.ceil(math.log2(node_count)))
    used_fractions = (node_count / 2**level_count) ** np.array([2, 3, 3])
    log_targets = np.log1p([edge_count, wedge_count, triangle_count])

    def create_model(entries: Doubles) -> KroneckerModel:
        return KroneckerModel(entries[[[0, 1], [1, 2]]], level_count)

    def compute_residuals(entries: Doubles) -> Doubles:
        moments = used_fractions * create_model(entries).compute_moments().clip(0)
        return np.asarray(_MOMENT_WEIGHTS * (np.log1p(moments) - log_targets))

    fits = (least_squares(compute_residuals, start, bounds=(0.01, 1)) for start in _INITIAL_GUESSES)
    return create_model(min(fits, key=lambda result: result.cost).x)


def sample_kpgm_edges(sampler: EdgeSampler, triangle_count: float) -> None:
    """Add edges to `sampler` from a Kronecker model fitted to its degrees and to `triangle_count`."""
    degrees, rng, edge_count = sampler.degrees, sampler.rng, sampler.remaining_edge_count
    model = fit_kronecker_model(len(degrees), edge_count, float(degrees @ (degrees - 1)) / 2, triangle_count)
    # Kronecker indices span the range of expected degrees and map to nodes by rank, so hubs keep their groups.
    popularity = model.compute_expected_degrees()
    ranked = np.lexsort((rng.random(len(popularity)), popularity.astype(np.float32)))
    indices = ranked[apportion_counts(np.ones(len(ranked)), len(degrees), rng) > 0]
    nodes = np.argsort(degrees, kind="stable")
    nodes_by_index = np.full(len(popularity), -1)
    nodes_by_index[indices] = nodes
    expected = np.empty(len(degrees))
    expected[nodes] = popularity[indices]
    sampler.set_target_degrees(rng.multinomial(2 * edge_count, expected / expected.sum()))
    for _ in range(_KPGM_ROUND_COUNT):
        if sampler.remaining_edge_count:
            pairs = model.sample_pairs(max(_PROPOSALS_PER_EDGE * edge_count, _MIN_PROPOSAL_COUNT), rng)
            src, dst = nodes_by_index[pairs[0]], nodes_by_index[pairs[1]]
            used = (src >= 0) & (dst >= 0) & (src != dst)
            sampler.accept_proposals(src[used], dst[used])
    sampler.fill_remaining_quotas()


class RandomStream(IntEnum):
    """Each purpose has an independent generator, so that an option such as --known does not change the graph."""

    SPEC = 0
    GRAPH = 1
    FEATURES = 2
    LABELS = 3
    TIMES = 4
    RELATIONS = 5

    def create_rng(self, seed: int, epoch: int = 0) -> Random:
        return np.random.default_rng([seed, self, epoch])


@dataclass(frozen=True)
class GeneratedGraph:
    """Nodes are numbered in their order of arrival."""

    spec: GraphSpec
    seed: int
    groups: Longs
    edges: SimpleGraph

    @property
    def classes(self) -> Longs:
        return self.spec.group_classes[self.groups]


def validate_graph_size(node_count: float, edge_count: float) -> None:
    if node_count > MAX_GENERATED_NODE_COUNT or edge_count > MAX_GENERATED_EDGE_COUNT:
        raise RsmError(
            f"that is {node_count:,.0f} nodes and {edge_count:,.0f} edges, and the generator holds at most "
            f"{MAX_GENERATED_NODE_COUNT:,} and {MAX_GENERATED_EDGE_COUNT:,}. "
            "For a longer stream over a smaller graph, use --endless."
        )


def sample_graph(spec: GraphSpec, options: GraphSamplingOptions, use_rejection_sampling: bool = True) -> GeneratedGraph:
    """Sample a graph.

    Args:
        spec: The distribution to sample from.
        options: The structural model, scale and seed.
        use_rejection_sampling: If false, edges come from the structural model alone and ignore the nodes' groups.
    """
    rng, edge_count = RandomStream.GRAPH.create_rng(options.seed), int(spec.degrees.sum()) / 2
    validate_graph_size(options.scale * len(spec.degrees), options.scale * edge_count)

    def create_sampler(scale: float) -> tuple[Longs, EdgeSampler]:
        groups, degrees = _sample_nodes(spec, scale, rng)
        if use_rejection_sampling:
            return groups, EdgeSampler(groups, degrees, spec.mixing_matrix, rng)
        return groups, EdgeSampler(np.zeros_like(groups), degrees, np.ones((1, 1)), rng)

    groups, sampler = create_sampler(options.scale)
    if options.structure == "tcl":
        trial_scale = min(options.scale, _TRIAL_EDGE_COUNT / max(edge_count, 1))
        fraction = fit_transitive_fraction(spec.clustering_coefficient, lambda: create_sampler(trial_scale)[1])
        sample_tcl_edges(sampler, fraction)
    elif options.structure == "kpgm":
        sample_kpgm_edges(sampler, spec.triangle_count * options.scale)
    else:
        sample_fcl_edges(sampler)
    return GeneratedGraph(spec, options.seed, groups, sampler.edges)


def _sample_nodes(spec: GraphSpec, scale: float, rng: Random) -> tuple[Longs, Longs]:
    """Return groups and degrees. Systematic sampling of sorted nodes keeps each class, group and degree share."""
    node_count = max(2, round(scale * len(spec.degrees)))
    order = np.lexsort((spec.degrees, spec.groups, spec.group_classes[spec.groups]))
    templates = rng.permutation(np.repeat(order, apportion_counts(np.ones(len(order)), node_count, rng)))
    # A small sample may have too few or too many hubs, so its degrees are rescaled to the expected total.
    stub_count = round(int(spec.degrees.sum()) * node_count / len(order))
    return spec.groups[templates], apportion_counts(spec.degrees[templates], stub_count, rng).clip(max=node_count - 1)
