"""The one path from records to graph changes: deserialize, check limits, order deletions, apply."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Literal, cast

import numpy as np

from rsm_stream.errors import RejectionCode
from rsm_stream.events import DeleteEdge, DeleteNode, Event, Rejection
from rsm_stream.graph.adjacency import EdgeTagIndex
from rsm_stream.graph.capacity import find_over_limit_records
from rsm_stream.graph.state import GraphDelta, GraphState, compute_edge_tag
from rsm_stream.ingest.decoder import DecodedBatch
from rsm_stream.ingest.deletions import DeletionTracker, OriginTracker, get_event_origins
from rsm_stream.ingest.deserializer import RecordDeserializer
from rsm_stream.ingest.mapping import MappedEvent, RowEdges
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.numeric.arrays import Records
from rsm_stream.settings import Source

# "applied" includes the "late" events, which were outside the window or older than a deletion of their node.
type CounterName = Literal["applied", "late", "self_loops", "unknown_fields", "watermark_jumps"] | RejectionCode
type ApplyCallback = Callable[[Sequence[Event], Sequence[int] | int], GraphDelta]
type DeltaListener = Callable[[Sequence[Event], GraphDelta], object]
type _EdgeIdentity = tuple[str, str, str]  # src, dst and type

# The engine ignores an empty batch, so expiry without events needs this no-op. No node has the empty id.
_NO_OP_EVENTS = (DeleteEdge(src="", dst=""),)


@dataclass
class IngestResult:
    event_count: int  # decoded events; one record may produce several
    rejections: list[Rejection]  # sorted by record index
    counts: Counter[CounterName]


class Ingestor:
    """Applies batches of records or events to one graph.

    Args:
        state: The graph. The ingestor only reads it.
        apply: Applies events to `state`, given their record timestamps, or 0 if they have none.
        sources: The topics whose records may need a mapping or a decoder.
        deletions: Orders deletions across partitions, together with `origins`. Both are None for a graph that has
            only ever had one partition, where the record order decides.
        origins: See `deletions`.
    """

    def __init__(
        self,
        state: GraphState,
        apply: ApplyCallback,
        sources: Sequence[Source] = (),
        deletions: DeletionTracker | None = None,
        origins: OriginTracker | None = None,
    ) -> None:
        self._state, self._apply, self.deletions, self.origins = state, apply, deletions, origins
        self.deserializer, self._row_edges = RecordDeserializer(sources), RowEdgeResolver(state)
        self._reported_totals = Counter[CounterName]()

    @property
    def has_work(self) -> bool:
        """Whether an empty batch would change the graph, by expiring edges."""
        return self._state.window is not None and self._state.window.has_expired_edges

    def ingest_batch(self, batch: RecordBatch, on_applied: DeltaListener | None = None) -> IngestResult:
        """Deserialize and apply `batch`.

        Args:
            batch: The records. Their timestamps may be omitted if the ingestor has no `origins`.
            on_applied: Called with each chunk of events and its delta, before the next chunk changes the graph.
        """
        mapped = self.deserializer.deserialize_batch(batch)
        decoded = self._resolve_events(mapped) if self.deserializer.has_mapped_sources else cast(DecodedBatch, mapped)
        return self.ingest_events(decoded, batch, on_applied)

    def ingest_events(
        self, decoded: DecodedBatch, batch: RecordBatch | None = None, on_applied: DeltaListener | None = None
    ) -> IngestResult:
        """Apply the `decoded` events. `batch`, if they came from records, and `on_applied` are as in `ingest_batch`."""
        batch, rejections = batch or RecordBatch(), list(decoded.rejections)
        counts = Counter[CounterName]({"applied": len(decoded.events)})
        for chunk, origins in self._iter_chunks(decoded, batch, counts):
            times_ms = batch.timestamps_ms
            if times_ms and chunk.record_indices != range(len(times_ms)):
                times_ms = [times_ms[index] for index in chunk.record_indices]
            delta = self._apply(chunk.events or (_NO_OP_EVENTS if self.has_work else ()), times_ms or 0)
            self._row_edges.apply_changes(delta.edge_changes)
            if self.origins is not None and origins is not None:
                self.origins.record_events(chunk.events, origins, delta)
            if on_applied is not None:
                on_applied(chunk.events, delta)
            rejections += (item.with_position(chunk.record_indices[item.position]) for item in delta.rejections)
            counts.update(applied=-len(delta.rejections), self_loops=delta.self_loop_count, late=delta.late_count)
        counts.update(rejection.code for rejection in rejections)
        self._add_total_increments(counts)
        return IngestResult(len(decoded.events), sorted(rejections), counts)

    def _resolve_events(self, mapped: DecodedBatch[MappedEvent]) -> DecodedBatch:
        """Reject the records that exceed a graph limit, and replace each `RowEdges` with edge deletions."""
        events, indices = mapped.events, mapped.record_indices
        if over_limit := find_over_limit_records(events, indices, self._state):
            rejected_indices = {rejection.position for rejection in over_limit}
            is_accepted = [index not in rejected_indices for index in indices]
            events, indices = list(compress(events, is_accepted)), list(compress(indices, is_accepted))
        return DecodedBatch(*self._row_edges.resolve_row_edges(events, indices), mapped.rejections + over_limit)

    def _iter_chunks(
        self, decoded: DecodedBatch, batch: RecordBatch, counts: Counter[CounterName]
    ) -> Iterator[tuple[DecodedBatch, Records | None]]:
        """Split before each late deletion. Its expansion reads the graph, so apply each chunk before the next."""
        if self.deletions is None or self.origins is None:
            yield decoded, None
            return
        origins = get_event_origins(decoded.events, decoded.record_indices, batch)
        decoded, origins, counts["late"] = self.deletions.filter_events(decoded, origins, batch)
        late_indices = self.origins.find_late_deletions(decoded.events, origins)
        for start, stop in pairwise([-1, *late_indices, len(decoded.events)]):
            events, indices = decoded.events[start + 1 : stop], list(range(start + 1, stop))
            if start >= 0:
                expanded = self.origins.expand_deletion(cast(DeleteNode, decoded.events[start]), origins[start])
                events, indices = expanded + events, [start] * len(expanded) + indices
            yield DecodedBatch(events, [decoded.record_indices[index] for index in indices]), origins[indices]

    def _add_total_increments(self, counts: Counter[CounterName]) -> None:
        """Add the growth of the decoder's and the window's running totals since the previous batch."""
        jump_count = 0 if self._state.window is None else self._state.window.jump_count
        unknown_field_count = self.deserializer.decoder.unknown_field_count
        totals = Counter[CounterName]({"unknown_fields": unknown_field_count, "watermark_jumps": jump_count})
        counts.update(totals - self._reported_totals)
        self._reported_totals = totals


class RowEdgeResolver:
    """Finds the edges that a changed or deleted row no longer has. A change often holds only the old row's key."""

    def __init__(self, state: GraphState) -> None:
        self._state = state
        self._index: EdgeTagIndex | None = None  # built on first use, since it takes memory for every edge

    def apply_changes(self, changes: Records) -> None:
        if self._index is not None:
            self._index.apply_changes(changes)

    def resolve_row_edges(
        self, items: Sequence[MappedEvent], record_indices: Sequence[int]
    ) -> tuple[list[Event], list[int]]:
        """Return `items` with each `RowEdges` replaced by edge deletions, and their record indices."""
        edges_by_key = self._find_stored_edges([item for item in items if isinstance(item, RowEdges)])
        events, indices = list[Event](), list[int]()
        for item, record_index in zip(items, record_indices, strict=True):
            if not isinstance(item, RowEdges):
                events.append(item)
                indices.append(record_index)
                continue
            current = [self._normalise_edge(str(edge.src), str(edge.dst), str(edge.type or "")) for edge in item.edges]
            for src, dst, type_name in edges_by_key.get(item.key, ()):
                if (src, dst, type_name) not in current:
                    events.append(DeleteEdge(src=src, dst=dst, type=type_name or None, key=item.key))
                    indices.append(record_index)
            edges_by_key[item.key] = current
        return events, indices

    def _find_stored_edges(self, rows: Sequence[RowEdges]) -> dict[str, list[_EdgeIdentity]]:
        if not rows:
            return {}
        state = self._state
        self._index = self._index or EdgeTagIndex(state.adjacency)
        queries = list(dict.fromkeys((name, row.key) for row in rows for name in row.types or state.edge_types.by_name))
        tags = np.array([compute_edge_tag(*query) for query in queries], np.uint64)
        edges, query_indices = self._index.find_edges(tags)
        edge_records, edges_by_key = state.adjacency.edge_records.take(edges), dict[str, list[_EdgeIdentity]]()
        endpoints = (state.nodes.ids[edge_records[endpoint]].tolist() for endpoint in ("src", "dst"))
        for query_index, src, dst in zip(query_indices.tolist(), *endpoints, strict=True):
            type_name, key = queries[query_index]
            edges_by_key.setdefault(key, []).append(self._normalise_edge(src, dst, type_name))
        return edges_by_key

    def _normalise_edge(self, src: str, dst: str, type_name: str) -> _EdgeIdentity:
        is_ordered = src <= dst or type_name in self._state.edge_types.directed_types
        return (src, dst, type_name) if is_ordered else (dst, src, type_name)
