"""The generator's data types (`SimpleGraph`, `GraphSpec`) and its shared sampling routines."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from rsm_stream.numeric.arrays import Doubles, Flags, Ints, Longs, Records

Random = np.random.Generator


NO_CLASS = -1
_WEDGE_SAMPLE_COUNT = 200_000  # gives a standard error of about 0.001


GeneratedFeatures = list[float] | dict[str, Any] | None


def apportion_counts(weights: ArrayLike, total: int, rng: Random) -> Longs:
    """Return integers proportional to `weights` that sum to `total`, by systematic sampling.

    The sum of any contiguous range is within 1 of its exact share.
    """
    cumulative = np.cumsum(weights, dtype=np.float64)
    if not cumulative[-1]:
        return np.zeros(len(cumulative), np.int64)
    boundaries = np.floor(cumulative / cumulative[-1] * total + rng.uniform(0.001, 0.999))
    return np.asarray(np.diff(boundaries, prepend=0), np.int64)


def mark_run_starts(sorted_values: Longs | Ints) -> Flags:
    """Whether each entry differs from the one before it."""
    starts = np.ones(len(sorted_values), np.bool_)
    starts[1:] = sorted_values[1:] != sorted_values[:-1]
    return starts


def count_prior_occurrences(values: Longs) -> Longs:
    """Return how many earlier entries equal each entry of `values`, which must be in [0, 2**31)."""
    indices = np.arange(len(values))
    packed = np.sort(values << 32 | indices)  # several times faster than a stable argsort
    counts = np.empty(len(values), np.int64)
    counts[packed & 0xFFFFFFFF] = indices - np.maximum.accumulate(indices * mark_run_starts(packed >> 32))
    return counts


class GroupSampler:
    """Indexes items by group, to sample from many groups at once."""

    def __init__(self, groups: Longs, group_count: int) -> None:
        self.items = np.argsort(groups, kind="stable")
        self.sizes = np.bincount(groups, minlength=group_count)
        self.starts = np.cumsum(self.sizes) - self.sizes

    def sample_members(self, groups: Longs, rng: Random) -> Longs:
        """Return a random member of each of `groups`, which must not be empty."""
        return self.items[self.starts[groups] + rng.integers(self.sizes[groups])]


def encode_pairs(first: Longs, second: Longs, size: int) -> Longs:
    """Return each unordered pair's flat index in the upper triangle of a `size` by `size` matrix."""
    return np.asarray(np.minimum(first, second) * size + np.maximum(first, second))


@dataclass(frozen=True)
class SimpleGraph:
    """An undirected graph without self-loops or parallel edges, with nodes numbered from 0."""

    node_count: int
    keys: Longs  # sorted results of `encode_pairs`

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def endpoints(self) -> tuple[Longs, Longs]:
        return np.divmod(self.keys, self.node_count)

    @cached_property
    def degrees(self) -> Longs:
        low, high = self.endpoints
        return np.bincount(low, minlength=self.node_count) + np.bincount(high, minlength=self.node_count)

    @cached_property
    def adjacency_matrix(self) -> sp.csr_array:
        low, high = self.endpoints
        neighbours = np.sort(np.concatenate((self.keys, high * self.node_count + low))) % self.node_count
        parts = (np.ones(len(neighbours), np.float32), neighbours, np.append(0, np.cumsum(self.degrees)))
        return sp.csr_array(parts, shape=(self.node_count, self.node_count))

    def encode_edges(self, src: Longs, dst: Longs) -> Longs:
        return encode_pairs(src, dst, self.node_count)

    def has_edges(self, keys: Longs) -> Flags:
        if not len(self):
            return np.zeros(len(keys), np.bool_)
        return np.equal(self.keys.take(np.searchsorted(self.keys, keys), mode="clip"), keys)

    def sample_neighbours(self, nodes: Longs, rng: Random) -> Longs:
        """A random neighbour of each node, which must have one."""
        return self._get_neighbours(nodes, rng.integers(self.degrees[nodes]))

    def estimate_clustering(self) -> float:
        """The mean local clustering coefficient, which is 0 at a node with under two neighbours."""
        return self._estimate_closed_wedges((self.degrees > 1).astype(np.int64)) / self.node_count

    def count_wedges(self) -> Longs:
        """Return the number of neighbour pairs of each node."""
        return self.degrees * (self.degrees - 1) // 2

    def estimate_triangle_count(self) -> float:
        return self._estimate_closed_wedges(self.count_wedges()) / 3

    def _get_neighbours(self, nodes: Longs, indices: Longs) -> Longs:
        return np.asarray(self.adjacency_matrix.indices[self.adjacency_matrix.indptr[nodes] + indices], np.int64)

    def _estimate_closed_wedges(self, weights: Longs) -> float:
        """Estimate the weighted sum of local clustering coefficients. An exact count is quadratic in the degree."""
        if not (total := int(weights.sum())):
            return 0.0
        rng = np.random.default_rng(0)
        centres = np.repeat(np.arange(self.node_count), rng.multinomial(_WEDGE_SAMPLE_COUNT, weights / total))
        degrees = self.degrees[centres]
        first = rng.integers(degrees)
        second = (first + rng.integers(1, degrees)) % degrees
        keys = self.encode_edges(self._get_neighbours(centres, first), self._get_neighbours(centres, second))
        return total * float(self.has_edges(np.sort(keys)).mean())


@dataclass(frozen=True)
class RelationSampler:
    """Gives a generated edge the type, weight and direction of an observed edge between the same two groups."""

    # `upward` is whether an edge runs from its lower node index to its higher.
    DTYPE = np.dtype([("weight", np.float64), ("type", np.uint16), ("upward", np.bool_)])

    type_names: list[str | None]
    group_count: int
    group_pairs: Longs  # sorted; each observed edge's pair of groups
    observed_relations: Records  # DTYPE, with `upward` relative to the group indices

    @classmethod
    def fit(cls, edges: SimpleGraph, observed: Records, groups: Longs, type_names: list[str | None]) -> RelationSampler:
        low, high, count = groups[edges.endpoints[0]], groups[edges.endpoints[1]], int(groups.max()) + 1
        order = np.argsort(cells := encode_pairs(low, high, count), kind="stable")
        observed = observed[order]
        observed["upward"] ^= (low > high)[order]
        return cls(type_names, count, cells[order], observed)

    def sample_relations(self, edges: SimpleGraph, groups: Longs, rng: Random) -> Records:
        """Return a `RelationSampler.DTYPE` record for each of `edges`."""
        low, high = groups[edges.endpoints[0]], groups[edges.endpoints[1]]
        starts = np.searchsorted(self.group_pairs, np.arange(self.group_count**2 + 1))
        cells = encode_pairs(low, high, self.group_count)
        indices = rng.uniform(starts[cells], starts[cells + 1]).astype(np.int64)
        sampled = self.observed_relations.take(indices, mode="clip")
        sampled["upward"] ^= np.where(low == high, rng.random(len(low)) < 0.5, low > high)
        return sampled


class FeatureSampler(Protocol):
    @property
    def batch_size(self) -> int:
        """How many nodes' features fit in a batch."""

    def sample_features(self, groups: Longs, edges: SimpleGraph, rng: Random) -> Iterator[GeneratedFeatures]:
        """Yield features for each node of a generated graph, in node order."""


@dataclass(frozen=True, kw_only=True)
class GraphSpec:
    """The distribution that graphs are sampled from.

    The nodes of a group have the same class, and the same distributions of features and neighbours.
    """

    # A generated node copies its group and its degree from one of these template nodes.
    groups: Longs
    degrees: Longs
    mixing_matrix: Doubles  # (group_count, group_count) upper triangular: relative edge frequencies
    group_classes: Longs  # NO_CLASS for nodes that never get a label
    group_types: list[str | None]
    class_names: list[str]
    feature_sampler: FeatureSampler
    id_prefix: str
    clustering_coefficient: float
    triangle_count: float
    relation_sampler: RelationSampler | None = None  # None if no edge has a type or a weight
