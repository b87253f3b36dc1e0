"""Planted partition graphs: neighbours tend to share a class, and features are Gaussian around a class mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from rsm_stream.events import Event
from rsm_stream.generator.graph import GeneratedFeatures, GraphSpec, Random, SimpleGraph
from rsm_stream.generator.graph_sampler import RandomStream, sample_graph, validate_graph_size
from rsm_stream.generator.options import GraphSamplingOptions, PlantedGraphOptions, StreamOptions
from rsm_stream.generator.stream import StreamGenerator
from rsm_stream.numeric.arrays import Doubles, Longs

_ID_PREFIX = "n"
_CLUSTERING_COEFFICIENT = 0.2  # the target of tcl and kpgm, typical of social networks
_VALUES_PER_BATCH = 100_000


def format_node_id(node: int) -> str:
    return f"{_ID_PREFIX}{node}"


def format_class_name(label: int) -> str:
    return f"c{label}"


@dataclass(frozen=True)
class _GaussianFeatureSampler:
    centres: Doubles  # (class_count, feature_count)

    @property
    def batch_size(self) -> int:
        return _VALUES_PER_BATCH // max(self.centres.shape[1], 10)

    def sample_features(self, groups: Longs, edges: SimpleGraph, rng: Random) -> Iterator[GeneratedFeatures]:
        for start in range(0, len(groups), self.batch_size):
            vectors = rng.normal(self.centres[groups[start : start + self.batch_size]]).round(2).tolist()
            yield from (vector or None for vector in vectors)


def create_planted_spec(options: PlantedGraphOptions) -> GraphSpec:
    """Return the spec of a graph with the size, classes and homophily in `options`."""
    rng = RandomStream.SPEC.create_rng(options.seed)
    edge_count = round(options.nodes * min(options.degree, options.nodes - 1) / 2)
    validate_graph_size(options.nodes, edge_count)
    centres = rng.standard_normal((options.classes, options.features)) * 0.3
    classes = np.arange(options.nodes) % options.classes
    popularity = rng.permutation((np.arange(options.nodes) + 10.0) ** -0.5)
    popularity /= popularity.sum()
    degrees = rng.multinomial(2 * edge_count, popularity)
    class_weights = np.bincount(classes, popularity, options.classes)
    random_mixing = (1 - options.homophily) * np.outer(class_weights, class_weights)
    return GraphSpec(
        groups=classes,
        degrees=degrees,
        mixing_matrix=np.diag(options.homophily * class_weights) + np.triu(random_mixing) + np.triu(random_mixing, 1),
        group_classes=np.arange(options.classes),
        group_types=[None] * options.classes,
        class_names=list(map(format_class_name, range(options.classes))),
        feature_sampler=_GaussianFeatureSampler(centres),
        id_prefix=_ID_PREFIX,
        clustering_coefficient=_CLUSTERING_COEFFICIENT,
        triangle_count=_CLUSTERING_COEFFICIENT * edge_count * max(options.degree - 1, 0) / 3,
    )


class PlantedGraph:
    """A planted stream, with every node's true class for scoring predictions. A label is part of its node event."""

    def __init__(self, options: PlantedGraphOptions) -> None:
        graph = sample_graph(create_planted_spec(options), GraphSamplingOptions(seed=options.seed))
        self.labels = graph.classes
        self._stream = StreamGenerator(graph, StreamOptions(known=options.known, label_delay=0))

    def iter_events(self) -> Iterator[Event]:
        return chain.from_iterable(self._stream.iter_batches())
