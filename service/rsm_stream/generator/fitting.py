"""Fits a `GraphSpec` to a real graph, and compares a generated graph with it.

AGM matches how often each pair of attribute values occurs on an edge. A node has too many attributes for a table of all
pairs, so nodes are clustered by attributes and neighbours, and a group is one class in one cluster.
"""

import math
import string
import warnings
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.cluster.vq import kmeans2, vq

from rsm_stream import limits
from rsm_stream.errors import RsmError
from rsm_stream.generator import feature_resampler
from rsm_stream.generator.feature_codec import FeatureCodec, round_to_float32_digits
from rsm_stream.generator.feature_resampler import FeatureCodeGetter, FeatureResampler, NodeGrouping
from rsm_stream.generator.graph import NO_CLASS, GraphSpec, Random, RelationSampler, SimpleGraph, encode_pairs
from rsm_stream.generator.graph_sampler import GeneratedGraph, RandomStream
from rsm_stream.generator.options import GraphSamplingOptions
from rsm_stream.graph.queries import gather_slots
from rsm_stream.graph.state import GraphState
from rsm_stream.numeric.arrays import Doubles, Floats, Longs, Records
from rsm_stream.numeric.solvers import find_principal_subspace

_NODES_PER_CLUSTER, _MAX_CLUSTER_COUNT = 50, 64
_MAX_GROUP_COUNT = 1500  # the mixing matrix is quadratic in it
_COMPONENT_COUNT = 24
_NODE_SAMPLE_COUNT = 20_000


class FittedGraph(NamedTuple):
    edges: SimpleGraph
    classes: Longs
    feature_codec: FeatureCodec
    feature_resampler: FeatureResampler
    spec: GraphSpec


def fit_graph(state: GraphState, options: GraphSamplingOptions) -> FittedGraph:
    """Fit a spec to the graph in `state`, using the seed and scale in `options`."""
    rng, rows = RandomStream.SPEC.create_rng(options.seed), np.flatnonzero(state.alive[: state.row_count])
    if len(rows) < 2:
        raise RsmError(f"--like needs a graph of at least two nodes, and this has {len(rows)}.")
    edges, relations = _extract_edges(state, rows)
    is_plain = (relations["weight"] == 1).all() and not relations["type"].any()
    edge_types = [name or None for name in state.edge_types.by_name]
    class_names, classes = _factorize_texts([state.labels.get(row) for row in rows.tolist()])
    type_names, types = _factorize_texts([state.node_types.get(row) for row in rows.tolist()])
    ids = set(state.nodes.ids[rows].tolist())
    codec = FeatureCodec(state.features.select_rows(rows.tolist()), ids, rng)

    strata = np.unique((types + 1) * (len(class_names) + 1) + classes + 1, return_inverse=True)[1]
    if (stratum_count := int(strata.max()) + 1) > _MAX_GROUP_COUNT:
        raise RsmError(
            f"the graph has {stratum_count:,} combinations of class and node type, and --like imitates at most "
            f"{_MAX_GROUP_COUNT:,}. Are some of them ids?"
        )
    # A scaled-down graph gets fewer clusters, so that its groups have enough node pairs for their edges.
    scaled_node_count = int(len(rows) * min(options.scale, 1))
    cluster_count = min(scaled_node_count // _NODES_PER_CLUSTER, _MAX_CLUSTER_COUNT, _MAX_GROUP_COUNT // stratum_count)
    clusters = np.zeros_like(strata)
    if cluster_count > 1:
        clusters = _compute_clusters(_embed_nodes(edges, classes, codec.codes, rng), cluster_count, rng)
    group_keys = strata * _MAX_CLUSTER_COUNT + clusters
    _, first_indices, groups = np.unique(group_keys, return_index=True, return_inverse=True)
    typed_clusters = (types + 1) * _MAX_CLUSTER_COUNT + clusters
    grouping = NodeGrouping(groups, classes[first_indices], typed_clusters[first_indices])
    resampler = FeatureResampler(codec, edges, grouping, rng)
    spec = GraphSpec(
        groups=groups,
        degrees=edges.degrees,
        mixing_matrix=_compute_mixing_matrix(edges, groups, len(first_indices)),
        group_classes=grouping.classes,
        group_types=[type_names[number] if number >= 0 else None for number in types[first_indices].tolist()],
        class_names=class_names,
        feature_sampler=resampler,
        id_prefix=_find_unused_prefix(ids),
        clustering_coefficient=edges.estimate_clustering(),
        triangle_count=edges.estimate_triangle_count(),
        relation_sampler=None if is_plain else RelationSampler.fit(edges, relations, groups, edge_types),
    )
    return FittedGraph(edges, classes, codec, resampler, spec)


def _extract_edges(state: GraphState, rows: Longs) -> tuple[SimpleGraph, Records]:
    """Merge parallel edges into one, with the sum of their weights and the type of one of them."""
    sources, slots = gather_slots(state.adjacency.neighbours, rows)
    indices = np.cumsum(state.alive[: state.row_count]) - 1
    is_upper = rows[sources] < slots["neighbour"]
    slots = slots[is_upper]
    pairs = encode_pairs(sources[is_upper], indices[slots["neighbour"]], len(rows))
    keys, first_indices, pair_indices = np.unique(pairs, return_index=True, return_inverse=True)
    relations = np.empty(len(keys), RelationSampler.DTYPE)
    weights = np.bincount(pair_indices, slots["weight"], len(keys))
    relations["weight"] = round_to_float32_digits(weights.clip(max=limits.MAX_EDGE_WEIGHT))
    relations["type"], at_dst = np.divmod(slots["relation"][first_indices], 2)
    relations["upward"] = at_dst == 0
    return SimpleGraph(len(rows), keys), relations


def _factorize_texts(texts: list[str | None]) -> tuple[list[str], Longs]:
    """Return the sorted distinct texts, and each text's index among them. None has the index -1."""
    names = sorted({text for text in texts if text is not None})
    indices: dict[str | None, int] = {None: NO_CLASS, **{name: index for index, name in enumerate(names)}}
    return names, np.array([indices[text] for text in texts], np.int64)


def _find_unused_prefix(ids: set[str]) -> str:
    used_prefixes = {node_id.rstrip(string.digits) for node_id in ids}
    return next(prefix for length in range(1, len(used_prefixes) + 2) if (prefix := "g" * length) not in used_prefixes)


def _compute_mixing_matrix(edges: SimpleGraph, groups: Longs, group_count: int) -> Doubles:
    cells = encode_pairs(groups[edges.endpoints[0]], groups[edges.endpoints[1]], group_count)
    return np.bincount(cells, minlength=group_count**2).reshape(group_count, group_count).astype(np.float64)


def _embed_nodes(edges: SimpleGraph, classes: Longs, codes: sp.csr_array, rng: Random) -> Floats:
    """Return a vector per node: principal components of its features, its neighbours', and nearby classes."""
    degrees = edges.degrees.clip(1).astype(np.float32)[:, None]

    def average_neighbours(values: Floats) -> Floats:
        return np.asarray(edges.adjacency_matrix @ values / degrees)

    labelled = np.flatnonzero(classes != NO_CLASS)
    shape = (edges.node_count, classes.max() + 1)
    one_hot = sp.csr_array((np.ones(len(labelled)), (labelled, classes[labelled])), shape)
    one_hop = average_neighbours(_compute_principal_components(one_hot, rng))
    two_hop, components = average_neighbours(one_hop), _compute_principal_components(codes, rng)
    views = [components, average_neighbours(components), one_hop + two_hop + average_neighbours(two_hop)]
    return np.hstack([view / np.linalg.norm(view, axis=1, keepdims=True).clip(1e-9) for view in views])


def _compute_principal_components(matrix: sp.csr_array, rng: Random) -> Floats:
    """Project the centred rows on their leading principal components, computed by subspace iteration."""
    sample = matrix[rng.permutation(matrix.shape[0])[:_NODE_SAMPLE_COUNT]]
    mean = sample.sum(0) / sample.shape[0]
    basis = rng.standard_normal((matrix.shape[1], min(_COMPONENT_COUNT, matrix.shape[1])))
    basis = find_principal_subspace(lambda vectors: sample.T @ (sample @ vectors - mean @ vectors), basis, 4)
    return np.asarray(matrix @ basis - mean @ basis, np.float32)


def _compute_clusters(points: Floats, cluster_count: int, rng: Random) -> Longs:
    if not points.shape[1]:
        return np.zeros(len(points), np.int64)
    sample = points[rng.permutation(len(points))[:_NODE_SAMPLE_COUNT]]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster is harmless
        centres, _ = kmeans2(sample, sample[:cluster_count], minit="matrix")
    return vq(points, centres)[0].astype(np.int64)


class GraphSummary(NamedTuple):
    """A statistic is NaN if it is undefined for the graph."""

    nodes: int
    edges: int
    isolated_nodes: int
    mean_degree: float
    median_degree: int
    largest_degree: int
    clustering: float
    homophily: float
    attribute_correlation_across_edges: float
    attribute_correlation_with_class: float


class FidelityReport(NamedTuple):
    original: GraphSummary
    generated: GraphSummary
    degree_distance: float

    def to_text(self) -> str:
        rows = [("", "original", "generated")]
        for name, *values in zip(GraphSummary._fields, self.original, self.generated, strict=True):
            rows.append((name.replace("_", " "), _format_statistic(values[0]), _format_statistic(values[1])))
        rows.append(("distance between degree distributions", "", _format_statistic(self.degree_distance)))
        return "\n".join(f"{name:<38}{original:>12}{generated:>12}" for name, original, generated in rows)


def compare_graphs(original: FittedGraph, graph: GeneratedGraph) -> FidelityReport:
    """Compute the same statistics for `original` and for `graph`, which was sampled from its spec."""
    resampler, codes = original.feature_resampler, original.feature_codec.codes
    rng = RandomStream.FEATURES.create_rng(graph.seed)  # as in the stream's first epoch
    get_codes = resampler.sample_codes(graph.groups, graph.edges, rng)
    observed = _summarise_graph(original.edges, original.classes, codes.__getitem__, resampler.correlation_sample_count)
    generated = _summarise_graph(graph.edges, graph.classes, get_codes, resampler.correlation_sample_count)
    return FidelityReport(observed, generated, compute_degree_distance(original.edges.degrees, graph.edges.degrees))


def compute_degree_distance(first: Longs, second: Longs) -> float:
    """Return the Kolmogorov-Smirnov distance between the degree distributions of `first` and `second`."""
    size = max(first.max(), second.max()) + 1
    gaps = np.bincount(first, minlength=size) / len(first) - np.bincount(second, minlength=size) / len(second)
    return float(np.abs(np.cumsum(gaps)).max())


def _summarise_graph(edges: SimpleGraph, classes: Longs, get_codes: FeatureCodeGetter, max_count: int) -> GraphSummary:
    degrees, (low, high) = edges.degrees, edges.endpoints
    labelled = (classes[low] != NO_CLASS) & (classes[high] != NO_CLASS)
    return GraphSummary(
        nodes=edges.node_count,
        edges=len(edges),
        isolated_nodes=int(np.count_nonzero(degrees == 0)),
        mean_degree=float(degrees.mean()),
        median_degree=int(np.median(degrees)),
        largest_degree=int(degrees.max()),
        clustering=edges.estimate_clustering(),
        homophily=float((classes[low] == classes[high])[labelled].mean()) if labelled.any() else math.nan,
        attribute_correlation_across_edges=feature_resampler.compute_edge_correlation(get_codes, edges, max_count),
        attribute_correlation_with_class=feature_resampler.compute_class_correlation(get_codes, classes, max_count),
    )


def _format_statistic(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if math.isnan(value) else f"{value:.3f}"
