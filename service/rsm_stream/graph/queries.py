"""Read access to neighbour lists, for Python and for kernels. Other packages do not depend on the block layout."""

from typing import Any

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.numeric.arrays import Ints, Longs, Records
from rsm_stream.numeric.jit import inline_kernel, prefetch, view_kernel


def gather_slots(graph: NeighbourLists, nodes: Ints | Longs, max_degree: int | None = None) -> tuple[Longs, Records]:
    """Return the slots of `nodes`, at most `max_degree` each, after each slot's index in `nodes`."""
    blocks = graph.blocks[nodes]
    counts = blocks["degree"] if max_degree is None else np.minimum(blocks["degree"], max_degree)
    node_indices = np.repeat(np.arange(len(nodes)), counts)
    offsets = blocks["start"] - np.cumsum(counts) + counts
    return node_indices, graph.slots.take(offsets[node_indices] + np.arange(len(node_indices)))


@view_kernel
def get_slots(graph: NeighbourLists, node: Any) -> Records:
    """Return the slots of `node`. Python code calls `NeighbourLists.get_slots`."""
    block = graph.blocks[node]
    return graph.slots[block.start : block.start + block.degree]


@inline_kernel
def get_slot_range(graph: NeighbourLists, node: Any) -> tuple[Any, Any]:
    """Return the start and stop of the slots of `node` in `graph.slots`."""
    block = graph.blocks[node]
    return block.start, block.start + block.degree


@inline_kernel
def prefetch_neighbours(graph: NeighbourLists, next_node: Any, later_node: Any) -> None:
    """Prefetch the slots of `next_node` and the block of `later_node`, which a later call gets as `next_node`."""
    prefetch(graph.blocks, later_node)
    prefetch(graph.slots, graph.blocks[next_node].start)
