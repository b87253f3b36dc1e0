"""Resamples features for generated nodes, and measures feature correlations with edges and classes.

The columns are split into a few partitions. A generated node copies each partition from a different donor, a real node
of its group, so every column keeps its frequency in the group. Continuous values then get noise in rank space.

A correlation is pooled over all columns, and is NaN if their variance is zero.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.generator.feature_codec import NORMAL_SCORE_SCALE, FeatureCodec
from rsm_stream.generator.graph import NO_CLASS, GeneratedFeatures, GroupSampler, Random, SimpleGraph
from rsm_stream.numeric.arrays import Flags, Floats, Ints, Longs

FeatureCodeGetter = Callable[[Longs], sp.csr_array]  # maps node indices to their rows of feature codes


_PARTITION_COUNT = 8
_NOISE_SCALE = 0.2  # as a fraction of a continuous value's normal score
_CLUSTER_DONOR_WEIGHT = 4
_ENTRIES_PER_BATCH, _MAX_BATCH_SIZE = 500_000, 10_000
_CORRELATION_BATCH_COUNT = 5
_BISECTION_STEP_COUNT = 5
_MAX_CLASS_CORRELATION_GAIN = 0.005


def compute_edge_correlation(get_codes: FeatureCodeGetter, edges: SimpleGraph, max_sample_count: int) -> float:
    """Return Pearson's correlation between the endpoints of up to `max_sample_count` edges."""
    if not (count := len(indices := _sample_indices(len(edges), max_sample_count))):
        return math.nan
    first, second = (get_codes(end[indices]) for end in edges.endpoints)
    mean = (first.sum(0) + second.sum(0)) / (2 * count)
    variance = (first.data @ first.data + second.data @ second.data) / (2 * count) - mean @ mean
    return _divide_by_variance(first.multiply(second).sum() / count - mean @ mean, variance)


def compute_class_correlation(get_codes: FeatureCodeGetter, classes: Longs, max_sample_count: int) -> float:
    """Return the correlation ratio (the square root of the between-class share of variance) over up to
    `max_sample_count` labelled nodes.
    """
    labelled = np.flatnonzero(classes != NO_CLASS)
    if not (count := len(indices := labelled[_sample_indices(len(labelled), max_sample_count)])):
        return math.nan
    rows, classes = get_codes(indices), classes[indices]
    sums = (sp.csr_array((np.bincount(classes)[classes] ** -0.5, (classes, np.arange(count)))) @ rows).data
    total = rows.sum(0)
    centre = total @ total / count
    return math.sqrt(_divide_by_variance(max(sums @ sums - centre, 0), rows.data @ rows.data - centre))


def _sample_indices(count: int, max_count: int) -> Longs:
    return np.random.default_rng(0).choice(count, min(count, max_count), replace=False)


def _divide_by_variance(numerator: float, variance: float) -> float:
    return float(numerator / variance) if variance > 1e-9 else math.nan


class NodeGrouping(NamedTuple):
    groups: Longs  # by real node
    classes: Longs  # by group
    clusters: Longs  # by group


class FeatureResampler:
    def __init__(self, codec: FeatureCodec, edges: SimpleGraph, grouping: NodeGrouping, rng: Random) -> None:
        groups, self._group_classes, self._group_clusters = grouping
        self._codec = codec
        self._groups = GroupSampler(groups, len(self._group_clusters))
        self._clusters = GroupSampler(self._group_clusters[groups], int(self._group_clusters.max()) + 1)
        column_groups, group_indices = np.unique(codec.column_groups, return_inverse=True)
        column_partitions = (rng.permutation(len(column_groups)) % _PARTITION_COUNT)[group_indices]
        partition_count = min(_PARTITION_COUNT, max(len(column_groups), 1))
        self._partitions = [_mask_columns(codec.codes, column_partitions == index) for index in range(partition_count)]
        batch_size = _ENTRIES_PER_BATCH * len(groups) // max(codec.codes.nnz, 1)
        self.batch_size = int(np.clip(batch_size, 1, _MAX_BATCH_SIZE))
        self.correlation_sample_count = _CORRELATION_BATCH_COUNT * self.batch_size  # nodes or edges
        self._correlation = compute_edge_correlation(codec.codes.__getitem__, edges, self.correlation_sample_count)

    def sample_features(self, groups: Longs, edges: SimpleGraph, rng: Random) -> Iterator[GeneratedFeatures]:
        get_codes = self.sample_codes(groups, edges, rng)
        for start in range(0, len(groups), self.batch_size):
            nodes = np.arange(start, min(start + self.batch_size, len(groups)))
            yield from self._codec.decode_features(get_codes(nodes))

    def sample_codes(self, groups: Longs, edges: SimpleGraph, rng: Random) -> FeatureCodeGetter:
        """Assign donors to every node of a generated graph, and return a function from nodes to their codes.

        Real neighbours are often more similar than their groups explain, so a node may inherit a donor from a neighbour
        in its group. The inheritance rate is bisected to match the original's correlation across edges.
        """
        donors = np.stack([self._sample_donors(groups, rng).astype(np.int32) for _ in self._partitions])
        parents = np.stack([_sample_parents(groups, edges, rng) for _ in self._partitions])
        draws = rng.random(donors.shape, np.float32)

        def create_getter(rate: float) -> FeatureCodeGetter:
            return lambda nodes: self._assemble_codes(_resolve_donors(donors, parents, draws, rate, nodes), rng)

        sample_count, classes = self.correlation_sample_count, self._group_classes[groups]

        def is_below_target(rate: float) -> bool:
            return compute_edge_correlation(create_getter(rate), edges, sample_count) < self._correlation

        def measure_class_correlation(rate: float) -> float:
            return compute_class_correlation(create_getter(rate), classes, sample_count)

        low, high = 0.0, 1.0
        if is_below_target(low):
            # At a high rate a group descends from a few donors, whose features would then reveal its class.
            max_class_correlation = measure_class_correlation(low) + _MAX_CLASS_CORRELATION_GAIN
            for _ in range(_BISECTION_STEP_COUNT):
                rate = (low + high) / 2
                is_too_high = not is_below_target(rate) or measure_class_correlation(rate) > max_class_correlation
                low, high = (low, rate) if is_too_high else (rate, high)
        return create_getter(low)

    def _sample_donors(self, groups: Longs, rng: Random) -> Longs:
        """A small group also uses donors from its cluster, or its generated nodes would copy its few real ones."""
        sizes = self._groups.sizes[groups]
        uses_group = rng.random(len(groups)) < sizes / (sizes + _CLUSTER_DONOR_WEIGHT)
        group_donors = self._groups.sample_members(groups, rng)
        return np.where(uses_group, group_donors, self._clusters.sample_members(self._group_clusters[groups], rng))

    def _assemble_codes(self, donors: Ints, rng: Random) -> sp.csr_array:
        parts = [partition[indices].tocoo() for partition, indices in zip(self._partitions, donors, strict=True)]
        triplets = ((part.data, part.row, part.col) for part in parts)
        values, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
        is_continuous = self._codec.is_continuous[columns]
        noise = _NOISE_SCALE * NORMAL_SCORE_SCALE * rng.standard_normal(np.count_nonzero(is_continuous))
        values[is_continuous] = math.sqrt(1 - _NOISE_SCALE**2) * values[is_continuous] + noise
        codes = sp.csr_array((values, (rows, columns)), shape=parts[0].shape)
        codes.sort_indices()
        return codes


def _mask_columns(codes: sp.csr_array, columns: Flags) -> sp.csr_array:
    """Keep the entries in `columns`, including explicit zeros: a zero is not a missing value."""
    kept = columns[codes.indices]
    starts = np.append(0, np.cumsum(kept))[codes.indptr]
    return sp.csr_array((codes.data[kept], codes.indices[kept], starts), shape=codes.shape)


def _sample_parents(groups: Longs, edges: SimpleGraph, rng: Random) -> Ints:
    """Return for each node a random earlier neighbour in its group, or the node itself if there is none."""
    low, high = edges.endpoints
    intra_group_edges = rng.permutation(np.flatnonzero(groups[low] == groups[high]))
    parents = np.arange(len(groups), dtype=np.int32)
    parents[high[intra_group_edges]] = low[intra_group_edges]
    return parents


def _resolve_donors(donors: Ints, parents: Ints, draws: Floats, rate: float, nodes: Longs) -> Ints:
    """Return (partition_count, len(nodes)) donors. A node whose draw is below `rate` inherits its parent's,
    recursively.
    """
    partitions, ancestors = np.arange(len(donors))[:, None], np.tile(nodes, (len(donors), 1))
    while True:
        next_ancestors = np.where(draws[partitions, ancestors] < rate, parents[partitions, ancestors], ancestors)
        if np.array_equal(ancestors, next_ancestors):
            return donors[partitions, ancestors]
        ancestors = next_ancestors
