"""Queues of nodes that await work: a ring buffer for kernels, and a stack for vectorised code."""

from typing import Any, NamedTuple

import numpy as np

from rsm_stream.numeric.arrays import Flags, Ints, Longs, ensure_capacity
from rsm_stream.numeric.jit import inline_kernel, kernel

_HEAD, _LENGTH = range(2)


class RingQueue(NamedTuple):
    """A FIFO queue with one slot per node. The caller ensures that no node is in it twice."""

    nodes: Ints
    counters: Longs  # indexed by _HEAD and _LENGTH

    @classmethod
    def create_empty(cls) -> RingQueue:
        return cls(np.zeros(0, np.int32), np.zeros(2, np.int64))

    @property
    def length(self) -> int:
        return int(self.counters[_LENGTH])

    def ensure_capacity(self, node_count: int) -> RingQueue:
        nodes = ensure_capacity(np.roll(self.nodes, -self.counters[_HEAD]), node_count)
        return RingQueue(nodes, np.array([0, self.length], np.int64))


@inline_kernel
def has_nodes(queue: RingQueue) -> Any:
    return queue.counters[_LENGTH] > 0


@inline_kernel
def push_node(queue: RingQueue, node: Any) -> None:
    tail = queue.counters[_HEAD] + queue.counters[_LENGTH]
    queue.nodes[tail if tail < len(queue.nodes) else tail - len(queue.nodes)] = node
    queue.counters[_LENGTH] += 1


@inline_kernel
def pop_node(queue: RingQueue) -> Any:
    head = queue.counters[_HEAD]
    queue.counters[_HEAD] = head + 1 if head + 1 < len(queue.nodes) else 0
    queue.counters[_LENGTH] -= 1
    return queue.nodes[head]


@inline_kernel
def peek_node(queue: RingQueue, offset: int) -> Any:
    """Return the node `offset` slots after the head, for prefetching. It may be one that is no longer queued."""
    return queue.nodes[min(queue.counters[_HEAD] + offset, len(queue.nodes) - 1)]


class NodeWorklist:
    """A stack that holds a node at most once. Last in, first out, so that live events overtake older work."""

    def __init__(self) -> None:
        self._nodes, self._is_member, self._count = np.zeros(0, np.int64), np.zeros(0, np.bool_), 0

    def __len__(self) -> int:
        return self._count

    def ensure_capacity(self, node_count: int) -> None:
        self._nodes = ensure_capacity(self._nodes, node_count)
        self._is_member = ensure_capacity(self._is_member, node_count)

    def add(self, nodes: Ints | Longs) -> Longs:
        """Push `nodes`, and return those that were not members already."""
        start = self._count
        self._count = _push_distinct_nodes(nodes.astype(np.int64), self._is_member, self._nodes, start)
        self._nodes[start : self._count].sort()  # for sequential memory access
        return self._nodes[start : self._count].copy()

    def pop_nodes(self, max_node_count: int) -> Longs:
        stop, self._count = self._count, max(self._count - max_node_count, 0)
        nodes = self._nodes[self._count : stop].copy()
        self._is_member[nodes] = False
        return nodes

    def pop_within_budget(self, visit_budget: int, degrees: Ints) -> Longs:
        """Pop at least one node, and no more than it takes to reach `visit_budget` edge visits."""
        top_nodes = self._nodes[max(self._count - visit_budget, 0) : self._count][::-1]
        return self.pop_nodes(int((degrees[top_nodes] + 1).cumsum().searchsorted(visit_budget)) + 1)


@kernel
def _push_distinct_nodes(nodes: Longs, is_member: Flags, stack: Longs, count: int) -> int:
    for node in nodes:
        if not is_member[node]:
            is_member[node], stack[count] = True, node
            count += 1
    return count
