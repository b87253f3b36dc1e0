"""The sliding window, which keeps the edges of the last `edge_ttl` of event time. docs/topics.md states the rules."""

import logging
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rsm_stream.graph import watermark
from rsm_stream.graph.adjacency import DELETE_EDGE, PUT_EDGE, REMOVED, Adjacency
from rsm_stream.graph.watermark import MAX_SKEW_MS, NO_TIMESTAMP, Watermark, advance_watermark, format_timestamp
from rsm_stream.numeric.arrays import Ints, Longs, Records, ensure_capacity
from rsm_stream.numeric.jit import inline_kernel, kernel

log = logging.getLogger(__name__)

# A jump is reported if it expires at least this fraction of the window's edges, and at least this many.
_REPORTED_FRACTION, _MIN_REPORTED_EDGE_COUNT = 0.25, 10


class ExpiryHeap(NamedTuple):
    """An indexed binary min-heap of edges by time, so that a renewal or removal leaves no stale entry."""

    times_ms: Longs  # by edge number
    heap_indices: Ints  # by edge number: its index in `heap`, or 0
    heap: Ints  # its size, then edge numbers with the oldest first

    @classmethod
    def create_empty(cls) -> ExpiryHeap:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(1, np.int32))

    def ensure_capacity(self, edge_count: int) -> ExpiryHeap:
        return ExpiryHeap(*(ensure_capacity(array, edge_count + 1) for array in self))  # type: ignore[arg-type]

    def has_edges_until(self, time_ms: int) -> bool:
        return bool(self.heap[0] and self.times_ms[self.heap[1]] <= time_ms)

    def count_edges_after(self, time_ms: int) -> int:
        return int(np.count_nonzero(self.times_ms[self.heap[1 : self.heap[0] + 1]] > time_ms))


@inline_kernel
def _sift_edge(expiry: ExpiryHeap, edge: Any, start: Any) -> None:
    """Sift `edge` up or down from the vacant heap index `start`."""
    times, indices, heap = expiry
    index = np.int64(start)
    while True:
        other = index // 2
        if not other or times[heap[other]] <= times[edge]:
            other = 2 * index
            if other < heap[0] and times[heap[other + 1]] < times[heap[other]]:
                other += 1
            if other > heap[0] or times[heap[other]] >= times[edge]:
                break
        heap[index] = heap[other]
        indices[heap[index]] = index
        index = other
    heap[index], indices[edge] = edge, index


@inline_kernel
def _remove_edge(expiry: ExpiryHeap, edge: Any) -> None:
    last, index = expiry.heap[expiry.heap[0]], expiry.heap_indices[edge]
    expiry.heap[0] -= 1
    expiry.heap_indices[edge] = 0
    if last != edge:
        _sift_edge(expiry, last, index)


@kernel
def update_expiry_heap(expiry: ExpiryHeap, changes: Records, edits: Records, renew: bool) -> None:
    """Apply `changes`. With `renew`, an existing edge and its edit get the later of their two times."""
    for change in changes:
        edge = change.edge
        if change.edit == REMOVED:
            _remove_edge(expiry, edge)
            continue
        edit = edits[change.edit]
        if not expiry.heap_indices[edge]:
            expiry.heap[0] += 1
            expiry.heap_indices[edge] = expiry.heap[0]
        elif renew:
            edit.time_ms = max(edit.time_ms, expiry.times_ms[edge])
        expiry.times_ms[edge] = edit.time_ms
        _sift_edge(expiry, edge, expiry.heap_indices[edge])


@kernel
def pop_expired_edges(expiry: ExpiryHeap, time_ms: int, edges: Ints) -> int:
    """Move the oldest edges up to `time_ms` into `edges`, until that is full. Returns their number."""
    count = 0
    while count < len(edges) and expiry.heap[0] and expiry.times_ms[expiry.heap[1]] <= time_ms:
        edges[count] = expiry.heap[1]
        _remove_edge(expiry, edges[count])
        count += 1
    return count


class WindowUpdate(NamedTuple):
    edits: Records  # those that were given, then the window's own
    changes: Records
    late_count: int  # edges that had expired when they arrived


class SlidingWindow:
    def __init__(self, graph: Adjacency, ttl_s: float) -> None:
        self.watermark = Watermark.create_unset()
        self.expiry_budget = sys.maxsize
        """The number of edges that one call may expire, plus two per edit. Later calls expire the rest."""
        self._graph, self._ttl_ms = graph, round(1000 * ttl_s)
        self._expiry = ExpiryHeap.create_empty()
        self.jump_count = 0
        """Watermark jumps that expired much of the window, since this object was created."""
        self._unstored_edits: list[Records] = []  # restored edges whose stored time is in the future
        self._logged_warnings: set[str] = set()

    @property
    def has_expired_edges(self) -> bool:
        """Whether the graph holds expired edges."""
        return self._expiry.has_edges_until(self.watermark.time_ms - self._ttl_ms)

    def apply_edits(self, edits: Records, record_timestamps_ms: Sequence[int] | int) -> WindowUpdate:
        """Apply `edits`, then expire edges. An absent time is NO_TIMESTAMP in an edit, and 0 for a record."""
        record_ms = np.full(len(edits), record_timestamps_ms, np.int64)
        arrival_ms, has_record = watermark.get_arrival_ms(record_ms), record_ms > 0
        edge_count = np.count_nonzero(edits["op"] == PUT_EDGE)
        self._clear_invalid_times(edits, record_ms, arrival_ms)

        all_edits, changes = [edits], []
        if self._unstored_edits:
            all_edits.append(_concatenate_records(self._unstored_edits))
            changes.append(self._apply_and_index(all_edits[1], len(edits), renew=False))
            self._unstored_edits.clear()
        start, expiry_budget = 0, self.expiry_budget + 2 * len(edits)
        while True:
            stop, previous_ms = advance_watermark(self.watermark, edits, arrival_ms, has_record, start, self._ttl_ms)
            changes.append(self._apply_and_index(edits[start:stop], start, renew=True))
            if previous_ms != self.watermark.time_ms:
                self._assign_first_watermark()
                self._report_jump(previous_ms)
            changes.append(self._expire_edges(expiry_budget))
            start, expiry_budget = stop, expiry_budget - len(changes[-1])
            if start == len(edits):
                break
        late_count = int(edge_count - np.count_nonzero(edits["op"] == PUT_EDGE))
        return WindowUpdate(_concatenate_records(all_edits), _concatenate_records(changes), late_count)

    def restore_edges(self, edits: Records) -> None:
        """Insert stored edges, after the watermark is restored. A time in the future is replaced by the watermark."""
        edits["time_ms"][edits["time_ms"] == NO_TIMESTAMP] = self.watermark.origin_ms
        # An accepted ts can be MAX_SKEW_MS past a record timestamp that is itself at the wall clock's horizon.
        is_future = edits["time_ms"] > watermark.get_max_valid_timestamp_ms(0) + MAX_SKEW_MS
        if is_future.any():
            edits["time_ms"][is_future] = self.watermark.time_ms
            self._unstored_edits.append(edits[is_future])
        self._apply_and_index(edits, 0, renew=False)

    def _clear_invalid_times(self, edits: Records, record_ms: Longs, arrival_ms: Longs) -> None:
        """Set the time of each future-dated edge to NO_TIMESTAMP."""
        times_ms, is_edge = edits["time_ms"], edits["op"] == PUT_EDGE
        if is_edge.any() and self.watermark.time_ms == NO_TIMESTAMP == times_ms.max() and record_ms.max() <= 0:
            self._warn_once("edge_ttl is set, and these edges have no ts: nothing expires until some edges have one")
        is_future = is_edge & (times_ms > arrival_ms + MAX_SKEW_MS)
        if is_future.any():
            message = "an edge's ts, %s, is more than %d s in the future; every such ts is treated as absent"
            self._warn_once(message, format_timestamp(int(times_ms[is_future][0])), MAX_SKEW_MS // 1000)
            times_ms[is_future] = NO_TIMESTAMP

    def _warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning(message, *arguments)

    def _report_jump(self, previous_ms: int) -> None:
        """Log and count the jump from `previous_ms` to the current watermark, if it expires much of the window."""
        edge_count = self._expiry.count_edges_after(previous_ms - self._ttl_ms)
        expired_count = edge_count - self._expiry.count_edges_after(self.watermark.time_ms - self._ttl_ms)
        if expired_count >= max(_REPORTED_FRACTION * edge_count, _MIN_REPORTED_EDGE_COUNT):
            self.jump_count += 1
            message = "the watermark jumped from %s to %s, which expires %d of %d edges (edge_ttl=%.10g s)"
            times = map(format_timestamp, (previous_ms, self.watermark.time_ms))
            log.warning(message, *times, expired_count, edge_count, self._ttl_ms / 1000)

    def _apply_and_index(self, edits: Records, first: int, renew: bool) -> Records:
        changes = self._graph.apply_edits(edits)
        self._expiry = self._expiry.ensure_capacity(len(self._graph.edge_records))
        update_expiry_heap(self._expiry, changes, edits, renew)
        changes["edit"][changes["edit"] != REMOVED] += first
        return changes

    def _assign_first_watermark(self) -> None:
        """Give edges without a time the first watermark. Their stored time stays NO_TIMESTAMP."""
        if self._expiry.has_edges_until(NO_TIMESTAMP):
            edges = np.flatnonzero((self._expiry.times_ms == NO_TIMESTAMP) & (self._expiry.heap_indices > 0))
            self.restore_edges(self._graph.build_edits(edges, PUT_EDGE, NO_TIMESTAMP))

    def _expire_edges(self, max_edge_count: int) -> Records:
        edges = np.empty(min(max_edge_count, self._graph.edge_count) if self.has_expired_edges else 0, np.int32)
        count = pop_expired_edges(self._expiry, self.watermark.time_ms - self._ttl_ms, edges)
        return self._graph.apply_edits(self._graph.build_edits(edges[:count], DELETE_EDGE))


def _concatenate_records(parts: list[Records]) -> Records:
    # NumPy copies records field by field, and plain bytes far faster.
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
