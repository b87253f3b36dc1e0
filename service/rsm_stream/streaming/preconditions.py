"""Refuses to run a graph in a state that would lose events or leave wrong predictions. Each error names the fix."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct, field

from rsm_stream.backends.base import EventLog, OffsetRange, StateStore
from rsm_stream.errors import NonRetriableError
from rsm_stream.graph.state import EdgeTypeRegistry
from rsm_stream.ingest.records import Partition
from rsm_stream.settings import GraphSettings, parse_duration_s
from rsm_stream.storage.checkpoint import FENCING_TOKEN_FIELD, Checkpoint, InputPosition

log = logging.getLogger(__name__)

# Fields of the meta table: the retention in effect, and the one that was last refused.
RETENTION_FIELD, REFUSED_RETENTION_FIELD = b"retention", b"refused_retention"


class Retention(Struct, frozen=True):
    """The settings that delete stored data, in seconds. None is no limit."""

    edge_ttl: float | None = field(name="edge_ttl")
    deletion_ttl: float = field(name="deletion_ttl")

    def __str__(self) -> str:
        return f"edge_ttl={_format_ttl(self.edge_ttl)} and deletion_ttl={_format_ttl(self.deletion_ttl)}"


async def find_truncated_partitions(ranges: Mapping[Partition, OffsetRange], event_log: EventLog) -> list[Partition]:
    """Return the partitions of `ranges` whose first events were deleted, other than by compaction."""
    truncated = [partition for partition, offsets in ranges.items() if offsets.start > 0]
    compacted = {
        topic for topic in {partition.topic for partition in truncated} if await event_log.is_only_compacted(topic)
    }
    return [partition for partition in truncated if partition.topic not in compacted]


async def require_complete_input(
    graph: str, ranges: Mapping[Partition, OffsetRange], has_published: bool, event_log: EventLog
) -> None:
    """Check a graph without a checkpoint. Only one that has never published may start from a truncated source."""
    for partition in await find_truncated_partitions(ranges, event_log):
        if has_published or partition.topic not in event_log.topology.topics.sources:
            raise NonRetriableError(
                f"nothing is stored for graph {graph}, and {partition.topic} has dropped its first "
                f"{ranges[partition].start:,} offsets, so the graph would be incomplete. Check --redis or restore it "
                f"from a backup; or run 'rsm resume --graph {graph}' to start from the events that are left."
            )


def require_same_partitions(graph: str, checkpoint: Checkpoint, ranges: Mapping[Partition, OffsetRange]) -> None:
    stored = Counter(position.topic for position in checkpoint.inputs)
    for topic, count in Counter(partition.topic for partition in ranges).items():
        if count != stored[topic]:
            raise NonRetriableError(
                f"the events topic {topic} of graph {graph} had {stored[topic]} partitions and now has {count}, so "
                f"a node's events may apply out of order. Run 'rsm resume --graph {graph}' to accept that."
            )


async def require_same_events(
    graph: str, checkpoint: Checkpoint, ranges: Mapping[Partition, OffsetRange], event_log: EventLog
) -> None:
    require_same_partitions(graph, checkpoint, ranges)
    positions = checkpoint.positions
    for partition, offsets in ranges.items():
        position = positions[partition]
        if await is_partition_recreated(position, offsets, event_log):
            raise NonRetriableError(
                f"{partition.topic} was recreated or cut short: it does not hold the events that graph {graph} read "
                f"up to offset {position.offset:,}. Run 'rsm resume --graph {graph}' to keep the graph and read the "
                f"topic from its start, or 'rsm rebuild --graph {graph}' to make the graph from this topic alone."
            )
        if position.offset < offsets.start:
            raise NonRetriableError(
                f"graph {graph} stopped at offset {position.offset:,}, which is out of range: {partition.topic} now "
                f"starts at {offsets.start:,}, so events were dropped unread. Run 'rsm resume --graph {graph}' to "
                "continue without them, then send them again and lengthen the topic's retention."
            )


async def is_partition_recreated(position: InputPosition, offsets: OffsetRange, event_log: EventLog) -> bool:
    if position.offset > offsets.end:
        return True
    if position.last_record_digest is None or position.last_record_digest[0] < offsets.start:
        return False
    offset, digest = position.last_record_digest
    return await event_log.fetch_record_digest(Partition(position.topic, position.partition), offset) not in (
        None,
        digest,
    )


def require_same_output_partitions(graph: str, synced_offsets: Sequence[int], end_offsets: Sequence[int]) -> None:
    if synced_offsets and len(synced_offsets) != len(end_offsets) and any(end_offsets):
        raise NonRetriableError(
            f"the predictions topic of graph {graph} had {len(synced_offsets)} partitions and now has "
            f"{len(end_offsets)}, so nodes would keep stale predictions in their previous partitions. Delete the topic "
            "and create it again with the new partition count; every prediction is then republished."
        )


def require_same_directions(graph: str, edge_types: EdgeTypeRegistry) -> None:
    for name, edge_type in edge_types.by_name.items():
        if edge_type.directed != (name in edge_types.directed_types):
            raise NonRetriableError(
                f"graph {graph} stored edges of type {name!r} as {'' if edge_type.directed else 'un'}directed, and "
                f"directed_types now says otherwise. Change it back, or run 'rsm rebuild --graph {graph}'."
            )


def build_repeated_crash_error(
    graph: str, offsets: Mapping[Partition, int], skip: Mapping[Partition, int]
) -> NonRetriableError:
    location = ", ".join(f"{offset:,} of {topic}[{number}]" for (topic, number), offset in offsets.items())
    remediation = "No new event caused it, so skipping will not help. Restart the worker to try again."
    for partition, count in skip.items():
        command = f"rsm resume --graph {graph} --skip {count} --partition {list(offsets).index(partition)}"
        remediation = f"To go on without the event that it was given, run '{command}'."
    return NonRetriableError(
        f"the engine crashed twice on graph {graph} at offset {location}. Please report the traceback in the log. "
        + remediation
    )


async def accept_settings(
    graph: str, settings: GraphSettings, deletion_ttl_s: float, checkpoint: Checkpoint, store: StateStore, token: bytes
) -> None:
    """Log each of `settings` that differs from those of `checkpoint`, and store the retention under `token`.

    Raises:
        NonRetriableError: If the retention is shorter than the stored one, and the graph has ever held data.
    """
    retention, expected = Retention(_get_edge_ttl_s(settings), deletion_ttl_s), {FENCING_TOKEN_FIELD: token}
    stored = await read_effective_retention(store, checkpoint, deletion_ttl_s) or retention
    encoded = msgspec.json.encode(retention)
    # A rebuild resets the sizes and keeps the revision, and a shorter retention would drop the replayed events.
    if checkpoint.revision and (loss := _describe_loss(retention, stored, checkpoint.sizes.edge_count)):
        await store.write_changes({"meta": {REFUSED_RETENTION_FIELD: encoded}}, expected)
        raise NonRetriableError(
            f"graph {graph}: {loss}. Restore the setting (a bare number is seconds), "
            f"or confirm the change with 'rsm resume --graph {graph}'."
        )
    await store.write_changes({"meta": {RETENTION_FIELD: encoded, REFUSED_RETENTION_FIELD: None}}, expected)
    if checkpoint.sizes.node_count:
        old = msgspec.structs.asdict(checkpoint.settings) | {"deletion_ttl": stored.deletion_ttl}
        for name, value in (msgspec.structs.asdict(settings) | {"deletion_ttl": deletion_ttl_s}).items():
            if value != old[name]:
                message = "the setting %s=%r differs from the stored value %r, and replaces it"
                log.warning(message, name, value, old[name])


async def read_retention(store: StateStore, name: bytes) -> Retention | None:
    """Return the retention in the meta field `name`, or None if the field is missing or corrupt."""
    try:
        return msgspec.json.decode(await store.get_field("meta", name) or b"null", type=Retention | None)
    except msgspec.DecodeError:
        return None


async def read_effective_retention(
    store: StateStore, checkpoint: Checkpoint, default_deletion_ttl_s: float
) -> Retention | None:
    """Return the stored retention, if there is one. Format 1 stored only `edge_ttl`, in `checkpoint.settings`."""
    retention = await read_retention(store, RETENTION_FIELD)
    if retention is None and checkpoint.sizes.node_count:
        return Retention(_get_edge_ttl_s(checkpoint.settings), default_deletion_ttl_s)
    return retention


def _describe_loss(retention: Retention, stored: Retention, edge_count: int) -> str | None:
    if (retention.edge_ttl or math.inf) < (stored.edge_ttl or math.inf):
        effect = f"permanently delete up to {edge_count:,} edges" if edge_count else "drop older edges as they are read"
        return (
            f"edge_ttl={_format_ttl(retention.edge_ttl)} is shorter than the stored value "
            f"({_format_ttl(stored.edge_ttl)}), and would {effect}"
        )
    if retention.deletion_ttl < stored.deletion_ttl:
        return (
            f"deletion_ttl={_format_ttl(retention.deletion_ttl)} is shorter than the stored value "
            f"({_format_ttl(stored.deletion_ttl)}), and would drop remembered deletions, so their nodes could return"
        )
    return None


def _get_edge_ttl_s(settings: GraphSettings) -> float | None:
    return None if settings.edge_ttl is None else parse_duration_s(settings.edge_ttl)


def _format_ttl(ttl_s: float | None) -> str:
    if ttl_s is None:
        return "unlimited"
    unit, unit_s = next((pair for pair in (("d", 86_400), ("h", 3600), ("m", 60)) if ttl_s % pair[1] == 0), ("s", 1))
    return f"{ttl_s / unit_s:.12g}{unit}"
