"""Orders node deletions against the events of other partitions.

`DeletionTracker` retains recent deletions, so that an older event from another partition does not recreate a node.
`OriginTracker` records the time and partition of the last write to each edge, label and feature, so that a deletion
that arrives after newer events of its node keeps their data.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh32_intdigest

from rsm_stream import limits
from rsm_stream.events import DeleteEdge, DeleteNode, Edge, Event, Label, Node, to_timestamp_ms
from rsm_stream.graph.adjacency import REMOVED
from rsm_stream.graph.features import UNNAMED_VECTOR
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import EdgeTag, GraphDelta, GraphState, PartialDelete
from rsm_stream.graph.watermark import get_arrival_ms
from rsm_stream.ingest.decoder import DecodedBatch
from rsm_stream.ingest.records import Partition, RecordBatch
from rsm_stream.numeric.arrays import Flags, Records, ensure_capacity

# An event's time and partition. A graph with several partitions stores it with each edge.
ORIGIN_DTYPE = np.dtype([("time_ms", "<i8"), ("partition_hash", "<u4")])

_MAX_EXPIRED_PER_BATCH = 20_000
_LABEL = None  # represents the label among the feature names that an event wrote


class NodeDeletion(NamedTuple):
    """Stored by position."""

    time_ms: int  # the event's
    read_at_ms: int
    partition: Partition
    # True if a non-tombstone record deleted the node, and `partition` has not written the node since.
    expects_tombstone: bool = False


class _AttributeOrigin(NamedTuple):
    """Stored by position."""

    time_ms: int
    partition_hash: int
    names: list[str | None]


_decode_attribute_origins = msgspec.msgpack.Decoder(list[_AttributeOrigin]).decode


@cache
def hash_partition(partition: Partition) -> int:
    return xxh32_intdigest(f"{partition.topic}:{partition.number}".encode())


def get_event_origins(events: Sequence[Event], record_indices: Sequence[int], batch: RecordBatch) -> Records:
    """Return an ORIGIN_DTYPE per event. Its time is the smaller of the event's `ts` and its record timestamp."""
    origins = np.empty(len(events), ORIGIN_DTYPE)
    origins["partition_hash"] = [hash_partition(batch.partitions[index]) for index in record_indices]
    origins["time_ms"] = [batch.timestamps_ms[index] for index in record_indices]
    if times_ms := {index: to_timestamp_ms(event.ts) for index, event in enumerate(events) if event.ts is not None}:
        record_times_ms = origins["time_ms"][list(times_ms)]
        # A record with no timestamp is bounded by its arrival time.
        max_times_ms = np.where(record_times_ms > 0, record_times_ms, get_arrival_ms(record_times_ms))
        origins["time_ms"][list(times_ms)] = np.minimum(list(times_ms.values()), max_times_ms)
    return origins


class DeletionTracker:
    """The recent node deletions of one graph.

    Args:
        by_node_id: The stored deletions.
        ttl_s: How long a deletion is retained after it was read.
        get_time_ms: Returns the current epoch time.
    """

    def __init__(self, by_node_id: dict[str, NodeDeletion], ttl_s: float, get_time_ms: Callable[[], int]) -> None:
        self.by_node_id = OrderedDict(sorted(by_node_id.items(), key=lambda item: (item[1].read_at_ms, item[0])))
        self._ttl_ms, self._get_time_ms = round(1000 * ttl_s), get_time_ms
        self._changes: dict[str, NodeDeletion | None] = {}

    def filter_events(
        self, decoded: DecodedBatch, origins: Records, batch: RecordBatch
    ) -> tuple[DecodedBatch, Records, int]:
        """Drop the `decoded` events that are older than a deletion of their node, and retain the new deletions.

        Returns the remaining events, their `origins`, and the number of dropped events.
        """
        if not self.by_node_id and DeleteNode not in map(type, decoded.events):
            return decoded, origins, 0
        deletions, events, indices, late_count = self.by_node_id, list[Event](), list[int](), 0
        times_ms, now_ms = origins["time_ms"], self._get_time_ms()

        def admit_event(node_id: str, index: int) -> bool:
            """Return False if the event is older than the node's deletion. Otherwise record that it was written."""
            if (deletion := deletions.get(node_id)) is None:
                return True
            if deletion.partition != batch.partitions[decoded.record_indices[index]]:
                return bool(times_ms[index] >= deletion.time_ms)
            if deletion.expects_tombstone and not isinstance(decoded.events[index], DeleteNode):
                deletions[node_id] = self._changes[node_id] = deletion._replace(expects_tombstone=False)
            return True

        for index, event in enumerate(decoded.events):
            if isinstance(event, Edge):
                if str(event.src) in deletions or str(event.dst) in deletions:
                    endpoints = [node_id for node_id in (event.src, event.dst) if admit_event(str(node_id), index)]
                    if len(endpoints) < 2:
                        # In time order, the edge would have created its other endpoint.
                        events += (Node(id=node_id, transient=True) for node_id in endpoints)
                        indices += (index for _ in endpoints)
                        late_count += 1
                        continue
            elif not isinstance(event, DeleteEdge):
                if not admit_event(str(event.id), index):
                    late_count += 1
                    continue
                if isinstance(event, DeleteNode):
                    record_index = decoded.record_indices[index]
                    partition, has_value = batch.partitions[record_index], bool(batch.values[record_index])
                    deletion = NodeDeletion(int(times_ms[index]), now_ms, partition, expects_tombstone=has_value)
                    times_ms[index] = self._record_deletion(str(event.id), deletion)
            events.append(event)
            indices.append(index)
        # With a backlog, the older events may not have been read yet.
        self._expire_deletions(0 if batch.lag else now_ms - self._ttl_ms)
        record_indices = [decoded.record_indices[index] for index in indices]
        return DecodedBatch(events, record_indices, decoded.rejections), origins[indices], late_count

    def take_changes(self) -> dict[str, NodeDeletion | None]:
        """Return the deletions that changed since the previous call. None marks an expired one."""
        changes, self._changes = self._changes, {}
        return changes

    def _record_deletion(self, node_id: str, deletion: NodeDeletion) -> int:
        """Return the time at which the node counts as deleted."""
        if (previous := self.by_node_id.pop(node_id, None)) is not None:
            is_tombstone = not deletion.expects_tombstone
            if is_tombstone and previous.expects_tombstone and previous.partition == deletion.partition:
                # The tombstone repeats its row's delete, and has only the time at which the connector sent it.
                deletion = previous._replace(read_at_ms=deletion.read_at_ms)
            else:
                deletion = deletion._replace(time_ms=max(deletion.time_ms, previous.time_ms))
        self.by_node_id[node_id] = self._changes[node_id] = deletion
        return deletion.time_ms

    def _expire_deletions(self, read_before_ms: int) -> None:
        for _ in range(len(self.by_node_id) - limits.MAX_RETAINED_DELETION_COUNT):
            self._remove_oldest()
        for _ in range(min(len(self.by_node_id), _MAX_EXPIRED_PER_BATCH)):
            if next(iter(self.by_node_id.values())).read_at_ms >= read_before_ms:
                break
            self._remove_oldest()

    def _remove_oldest(self) -> None:
        self._changes[self.by_node_id.popitem(last=False)[0]] = None


class OriginTracker:
    """The origins of one graph's data. Data with no origin counts as older than any deletion.

    Args:
        state: The graph.
        edges: An ORIGIN_DTYPE by edge number.
        attributes: By node id, the packed origins of its features and label.
    """

    def __init__(self, state: GraphState, edges: Records, attributes: dict[str, bytes]) -> None:
        self.edge_origins = ensure_capacity(edges, len(state.adjacency.edge_records))
        self._state, self._attributes = state, attributes
        self._changes: dict[str, bytes | None] = {}

    def record_events(self, events: Sequence[Event], origins: Records, delta: GraphDelta) -> None:
        """Record the `origins` of `events`, which were the last to be applied."""
        self.edge_origins = ensure_capacity(self.edge_origins, len(self._state.adjacency.edge_records))
        edits = delta.edge_changes["edit"]
        puts = delta.edge_changes[(edits != REMOVED) & (edits < len(events))]
        self.edge_origins[puts["edge"]] = origins[puts["edit"]]

        rejected_indices, written_ids = {rejection.position for rejection in delta.rejections}, []
        indices = [index for index, event in enumerate(events) if _has_attribute_origin(event)]
        for index, (time_ms, partition_hash) in zip(indices, origins[indices].tolist(), strict=True):
            if index not in rejected_indices:
                written_ids.append(self._record_attributes(events[index], time_ms, partition_hash))
        # A window deletes nodes too, including those that these events created.
        node_ids = [*delta.deleted_ids, *written_ids] if self._state.window else []
        for index in np.flatnonzero(self._state.nodes.find_nodes(node_ids) == UNKNOWN_NODE).tolist():
            self._remove_attributes(node_ids[index])

    def take_changes(self) -> dict[str, bytes | None]:
        """Return the packed attribute origins that changed since the previous call. None marks a removal."""
        changes, self._changes = self._changes, {}
        return changes

    def find_late_deletions(self, events: Sequence[Event], origins: Records) -> list[int]:
        """Return the indices of the deletions whose node has newer data, in the graph or earlier in `events`."""
        write_indices: dict[str, list[int]] = {str(event.id): [] for event in events if type(event) is DeleteNode}
        late_indices = []
        for index, event in enumerate(events if write_indices else ()):
            if isinstance(event, DeleteNode):
                node_id, deletion = str(event.id), origins[index]
                if is_newer(origins[write_indices[node_id]], deletion).any() or self.has_newer_data(node_id, deletion):
                    late_indices.append(index)
                else:
                    write_indices[node_id].clear()
            elif not isinstance(event, DeleteEdge):
                for node_id in map(str, (event.src, event.dst) if isinstance(event, Edge) else (event.id,)):
                    if node_id in write_indices:
                        write_indices[node_id].append(index)
        return late_indices

    def has_newer_data(self, node_id: str, deletion: np.void) -> bool:
        """Whether another partition wrote to the node at a later time than the `deletion` origin."""
        return bool(
            self._find_newer_attributes(node_id, deletion)
            or is_newer(self.edge_origins[self._get_slots(node_id)["edge"]], deletion).any()
        )

    def expand_deletion(self, event: DeleteNode, deletion: np.void) -> list[Event]:
        """Return the events that delete all of a node's data that is not newer than the `deletion`."""
        state, node_id = self._state, str(event.id)
        if not self.has_newer_data(node_id, deletion):
            return [event]
        type_names = {edge_type.number: name for name, edge_type in state.edge_types.by_name.items()}
        slots = self._get_slots(node_id)
        slots = slots[~is_newer(self.edge_origins[slots["edge"]], deletion)]
        edges, ids = state.adjacency.edge_records[slots["edge"]], state.nodes.ids
        events: list[Event] = [
            DeleteEdge(src=ids[src], dst=ids[dst], type=type_names[relation >> 1] or None, key=EdgeTag(tag))
            for (src, dst, tag), relation in zip(edges[["src", "dst", "tag"]].tolist(), slots["relation"], strict=True)
        ]
        (node,) = state.nodes.find_nodes([node_id]).tolist()
        newer_origins = self._find_newer_attributes(node_id, deletion)
        retained_names = {name for origin in newer_origins for name in origin.names}
        features = [name for name in state.features.get_features(node) if name not in retained_names]
        return [*events, PartialDelete(node_id, features, _LABEL not in retained_names, is_transient=not newer_origins)]

    def _get_slots(self, node_id: str) -> Records:
        (node,), neighbours = self._state.nodes.find_nodes([node_id]).tolist(), self._state.adjacency.neighbours
        return neighbours.slots[:0] if node == UNKNOWN_NODE else neighbours.get_slots(node)

    def _get_attribute_origins(self, node_id: str) -> list[_AttributeOrigin]:
        return _decode_attribute_origins(packed) if (packed := self._attributes.get(node_id)) else []

    def _find_newer_attributes(self, node_id: str, deletion: np.void) -> list[_AttributeOrigin]:
        time_ms, partition_hash = deletion.item()
        origins = self._get_attribute_origins(node_id)
        return [origin for origin in origins if origin.time_ms > time_ms and origin.partition_hash != partition_hash]

    def _record_attributes(self, event: Event, time_ms: int, partition_hash: int) -> str:
        """Return the id of the node that `event` wrote."""
        assert not isinstance(event, Edge | DeleteEdge)
        node_id = str(event.id)
        if isinstance(event, DeleteNode):
            self._remove_attributes(node_id)
            return node_id
        names: dict[str | None, None] = {_LABEL: None} if isinstance(event, Label) or event.label is not None else {}
        if isinstance(event, Node) and event.features is not None:
            names |= dict.fromkeys([UNNAMED_VECTOR] if isinstance(event.features, list) else event.features)
        origins = [
            (*origin[:2], remaining)
            for origin in self._get_attribute_origins(node_id)
            if (remaining := [name for name in origin.names if name not in names])
        ]
        packed = msgspec.msgpack.encode([*origins, (time_ms, partition_hash, list(names))])
        self._attributes[node_id] = self._changes[node_id] = packed
        return node_id

    def _remove_attributes(self, node_id: str) -> None:
        if self._attributes.pop(node_id, None) is not None:
            self._changes[node_id] = None


def is_newer(origins: Records | np.void, deletion: np.void) -> Flags:
    """Compare `origins` with `deletion`. Within one partition, record order decides instead of time."""
    newer: Flags = (origins["time_ms"] > deletion["time_ms"]) & (
        origins["partition_hash"] != deletion["partition_hash"]
    )
    return newer


def _has_attribute_origin(event: Event) -> bool:
    """A transient node event that only gives a type accompanies an edge, which has an origin of its own."""
    if isinstance(event, Node):
        return not event.transient or event.features is not None or event.label is not None
    return type(event) in (Label, DeleteNode)
