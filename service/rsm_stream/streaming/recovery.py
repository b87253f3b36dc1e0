"""Restores a graph from its last checkpoint, and reconciles the predictions topic with the stored predictions."""

import logging

import msgspec
import numpy as np
from msgspec.structs import replace

from rsm_stream.backends.base import SYNCED_TOPIC_FIELD, TOPICS_FIELD, EventLog, OffsetRange, StateStore
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import CorruptStateError
from rsm_stream.ingest.ingestor import Ingestor
from rsm_stream.ingest.records import Partition
from rsm_stream.settings import GraphSettings
from rsm_stream.storage.checkpoint import (
    CHECKPOINT_FIELD,
    FENCING_TOKEN_FIELD,
    FORMAT_VERSION,
    Checkpoint,
    InputPosition,
    decode_checkpoint,
    read_checkpoint,
)
from rsm_stream.storage.tables import LoadedGraph, load_stored_graph
from rsm_stream.streaming import preconditions
from rsm_stream.streaming.committer import CheckpointCommitter
from rsm_stream.streaming.processor import build_ingestor
from rsm_stream.streaming.runtime import Runtime

log = logging.getLogger(__name__)


async def recover_graph(
    graph: str, settings: GraphSettings, event_log: EventLog, store: StateStore, runtime: Runtime
) -> tuple[Engine, Ingestor, CheckpointCommitter]:
    """Fence the previous task of `graph`, load its state from `store`, and seek `event_log` to the checkpoint.

    Raises:
        NonRetriableError: If a precondition fails, such as `settings` that conflict with the stored graph.
    """
    await store.require_durability()
    await read_checkpoint(store, graph)  # raises for a newer format, before anything is written
    token, topology = runtime.create_fencing_token(), event_log.topology
    await store.write_changes(
        {"meta": {FENCING_TOKEN_FIELD: token, TOPICS_FIELD: msgspec.json.encode(topology.topics)}}, expected={}
    )
    await event_log.fence_producers()

    stored, ranges = await store.get_field("meta", CHECKPOINT_FIELD), await event_log.fetch_input_ranges()
    end_offsets = await event_log.fetch_output_end_offsets()
    if stored is None:
        await preconditions.require_complete_input(graph, ranges, any(end_offsets), event_log)
    checkpoint = Checkpoint() if stored is None else decode_checkpoint(stored, graph)
    checkpoint = await _add_new_topics(graph, checkpoint, ranges, event_log)
    await preconditions.require_same_events(graph, checkpoint, ranges, event_log)
    await preconditions.accept_settings(graph, settings, topology.deletion_ttl_s, checkpoint, store, token)
    predictions_topic = topology.topics.predictions.encode()
    if is_new_topic := await store.get_field("meta", SYNCED_TOPIC_FIELD) != predictions_topic:
        checkpoint = replace(checkpoint, synced_output_offsets=())
    preconditions.require_same_output_partitions(graph, checkpoint.synced_output_offsets, end_offsets)
    checkpoint = replace(_align_output_offsets(end_offsets, checkpoint), version=FORMAT_VERSION)
    committer = CheckpointCommitter(event_log, store, runtime, token, stored)
    await committer.write_initial_checkpoint(checkpoint, end_offsets)
    if is_new_topic:
        await store.write_changes({"meta": {SYNCED_TOPIC_FIELD: predictions_topic}}, {FENCING_TOKEN_FIELD: token})

    async def load_fenced() -> LoadedGraph:
        try:
            loaded = await load_stored_graph(store, checkpoint, graph, settings, runtime.run_compute)
        except CorruptStateError:
            # This write raises OwnershipLostError instead if another task wrote during the load.
            await committer.write_initial_checkpoint(checkpoint, end_offsets)
            raise
        await committer.write_initial_checkpoint(checkpoint, end_offsets)  # also if the loaded state looks consistent
        return loaded

    try:
        loaded = await load_fenced()
    except CorruptStateError:
        # A store that lost the other task's writes lost its token too. Real corruption is raised again.
        loaded = await load_fenced()
    engine = loaded.engine
    preconditions.require_same_directions(graph, engine.state.edge_types)
    committer.restore_counters(engine)

    # A replay batches events differently, so a prediction sent before a crash might otherwise never be replaced.
    unreconciled_ids = await find_unreconciled_ids(event_log, checkpoint, end_offsets)
    compaction_lag_ms = await event_log.fetch_compaction_lag_ms()
    may_be_compacted = runtime.get_time_ms() - checkpoint.synced_at_ms >= compaction_lag_ms
    unreconciled_ids.update(loaded.orphan_ids)
    keys = await runtime.run_compute(_schedule_republish, engine, unreconciled_ids, may_be_compacted)
    committer.set_unreconciled_keys(keys)
    # The graph's own topic holds corrections, so it comes last among equal timestamps.
    partitions = sorted(ranges, key=lambda partition: (partition.topic == topology.topics.events, partition))
    offsets = checkpoint.offsets
    await event_log.seek({partition: offsets[partition] for partition in partitions})
    return engine, build_ingestor(loaded, topology, checkpoint, runtime.get_time_ms), committer


async def _add_new_topics(
    graph: str, checkpoint: Checkpoint, ranges: dict[Partition, OffsetRange], event_log: EventLog
) -> Checkpoint:
    """Add positions for new topics. A topic that is no longer read keeps its position, in case it is added again."""
    known_topics = {position.topic for position in checkpoint.inputs}
    new_ranges = {partition: offsets for partition, offsets in ranges.items() if partition.topic not in known_topics}
    truncated = await preconditions.find_truncated_partitions(new_ranges, event_log)
    for topic in sorted({partition.topic for partition in truncated}):
        log.warning("graph %s: %s has dropped its first messages, so the graph lacks their events", graph, topic)
    added = (InputPosition(*partition, offsets.start) for partition, offsets in new_ranges.items())
    return replace(checkpoint, inputs=(*checkpoint.inputs, *added))


async def find_unreconciled_ids(event_log: EventLog, checkpoint: Checkpoint, end_offsets: list[int]) -> set[str]:
    """Return the ids whose last record in the predictions topic may differ from the stored prediction."""
    keys = await event_log.read_output_keys(checkpoint.synced_output_offsets, end_offsets)
    return {key.decode(errors="replace") for key in keys}


def _schedule_republish(engine: Engine, node_ids: set[str], every_node: bool) -> set[bytes]:
    """Make `engine` emit `node_ids`, or all nodes with `every_node`, and return their keys."""
    engine.force_emit(sorted(node_ids))
    keys = set(map(str.encode, node_ids))
    if every_node:
        engine.force_emit_all()
        keys.update(map(str.encode, engine.state.nodes.ids[np.flatnonzero(engine.state.classified)]))
    return keys


def _align_output_offsets(end_offsets: list[int], checkpoint: Checkpoint) -> Checkpoint:
    """Reset `synced_output_offsets` if they do not fit `end_offsets`, so that every prediction is republished."""
    # Each seq uses an offset, so seq_base changes only for a new topic, and lost store writes cannot lower it.
    seq_base = max(checkpoint.seq_base, checkpoint.next_seq - sum(end_offsets))
    checkpoint = replace(checkpoint, at_rest=False, seq_base=seq_base)
    synced = checkpoint.synced_output_offsets
    if len(synced) == len(end_offsets) and all(offset <= end for offset, end in zip(synced, end_offsets, strict=True)):
        return checkpoint
    return replace(checkpoint, synced_output_offsets=(0,) * len(end_offsets), synced_at_ms=0)
