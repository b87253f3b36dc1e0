"""The input of a fit, with a row per node. Rows that are not `alive` are empty."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
lazy from scipy.sparse.csgraph import connected_components

from rsm_stream.graph.adjacency import NeighbourLists, to_csr_matrix
from rsm_stream.graph.features import FeatureRows, FeatureSnapshot
from rsm_stream.numeric.arrays import Flags, Hashes, Ints, Longs

_PSEUDO_NEGATIVES_PER_POSITIVE, _MIN_PSEUDO_NEGATIVES, _MAX_PSEUDO_NEGATIVES = 10, 1_000, 20_000


class TypedEdges(NamedTuple):
    """The individual edges with their types. The adjacency matrix has only their summed weights."""

    graph: NeighbourLists  # with no gaps between blocks
    types: Mapping[str, tuple[int, bool]]  # name -> (type index, is_directed)

    @property
    def degrees(self) -> Ints:
        return self.graph.degrees

    def is_homogeneous(self) -> bool:
        """Return whether all edges are undirected and have the same type and weight."""
        slots = self.graph.slots
        if not len(slots):
            return True
        lowest, highest = slots["relation"].min() >> 1, slots["relation"].max() >> 1
        return bool(lowest == highest and (lowest, True) not in self.types.values() and not np.ptp(slots["weight"]))


class PseudoNegatives(NamedTuple):
    """Unlabelled nodes that a fit treats as examples of `background_label`."""

    nodes: Longs
    background_class: int  # an index into the classes
    population_size: int  # the number of unlabelled nodes that they were sampled from


def sample_pseudo_negatives(unlabelled: Flags, id_hashes: Hashes, positive_count: int) -> Longs:
    """Return the `unlabelled` nodes with the lowest `id_hashes`: at most half of them, rounded up."""
    candidates, max_count = np.flatnonzero(unlabelled), max(_MAX_PSEUDO_NEGATIVES, 2 * positive_count)
    count = int(np.clip(_PSEUDO_NEGATIVES_PER_POSITIVE * positive_count, _MIN_PSEUDO_NEGATIVES, max_count))
    return candidates[np.argsort(id_hashes[candidates])[: min(count, -(-len(candidates) // 2))]]


class MatrixTrainingData(NamedTuple):
    """Training data as sparse matrices."""

    adjacency: sp.csr_array
    features: FeatureRows
    alive: Flags
    id_hashes: Hashes
    labels: Ints  # an index into `classes`, or -1; pseudo-negatives have the background class
    classes: list[str]
    pseudo_negatives: PseudoNegatives | None = None

    def compute_evidence_mask(self, attribute_hops: int | None) -> Flags:
        """Flag the nodes that are connected to a label, or within `attribute_hops` (unless None) of an attribute."""
        _, components = connected_components(self.adjacency, directed=False)
        is_reachable = np.isin(components, components[self.labels >= 0])
        if attribute_hops is None:
            return is_reachable
        has_attributes = np.diff(self.features.indptr) > 0
        for _ in range(attribute_hops):
            has_attributes |= self.adjacency @ has_attributes.astype(np.float32) > 0
        return is_reachable | has_attributes


@dataclass(frozen=True)
class TrainingData:
    """Training data in the engine's layout. A model that reads it directly avoids a second copy of the graph."""

    edges: TypedEdges
    features: FeatureSnapshot
    alive: Flags
    id_hashes: Hashes
    labels: Ints
    classes: list[str]
    pseudo_negatives: PseudoNegatives | None

    @cached_property
    def matrices(self) -> MatrixTrainingData:
        adjacency, features = to_csr_matrix(self.edges.graph), self.features.to_rows()
        return MatrixTrainingData(
            adjacency, features, self.alive, self.id_hashes, self.labels, self.classes, self.pseudo_negatives
        )


def get_given_labels(data: MatrixTrainingData | TrainingData) -> Ints:
    """Return the labels of `data`, with -1 for the pseudo-negatives."""
    labels = data.labels.copy()
    if data.pseudo_negatives:
        labels[data.pseudo_negatives.nodes] = -1
    return labels
