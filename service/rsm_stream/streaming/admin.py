"""The operator commands on a stored graph, all safe while a worker runs it.

Status and verification only read. Rebuild and resume replace the fencing token, which ends the running task.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import msgspec
import numpy as np
from msgspec.structs import replace

from rsm_stream.backends.base import TOPICS_FIELD, EventLog, StateStore, TableName
from rsm_stream.engine.decisions import choose_labels
from rsm_stream.engine.live_accuracy import Accuracy
from rsm_stream.errors import CorruptStateError, RsmError
from rsm_stream.ingest.records import Partition
from rsm_stream.predictions import Prediction
from rsm_stream.settings import GraphSettings
from rsm_stream.storage.checkpoint import (
    CHECKPOINT_FIELD,
    FENCING_TOKEN_FIELD,
    Checkpoint,
    InputPosition,
    decode_checkpoint,
    encode_checkpoint,
    read_checkpoint,
)
from rsm_stream.storage.tables import decode_prediction, load_stored_graph
from rsm_stream.streaming import preconditions
from rsm_stream.streaming.preconditions import REFUSED_RETENTION_FIELD, RETENTION_FIELD, Retention
from rsm_stream.streaming.runtime import Runtime

VERIFICATION_TOLERANCE = 0.025
_ROUNDING_TOLERANCE = 1e-4
_POLL_INTERVAL_S = 0.25
_OPERATOR_TOKEN = b"operator"


@dataclass
class CheckpointStatus:
    graph: str
    lag: int
    at_rest: bool
    checkpoint_age_s: float | None  # an idle task writes one every 1 to 30 s, so a greater age means no task
    nodes: int
    edges: int
    labels: int
    classes: int
    model_id: int
    accuracy: Accuracy
    excluded_classes: tuple[str, ...]  # by max_scores
    topic_warnings: Sequence[str] = ()  # own topics that lack the documented configuration


@dataclass
class VerificationResult:
    node_count: int
    max_difference: float
    mismatches: list[str]


async def read_status(graph: str, event_log: EventLog, store: StateStore, runtime: Runtime) -> CheckpointStatus:
    """Return the status of `graph` from its checkpoint in `store` and the end offsets of `event_log`."""
    return await _build_status(graph, await _require_checkpoint(graph, store), event_log, runtime)


async def verify_predictions(
    graph: str,
    event_log: EventLog,
    store: StateStore,
    runtime: Runtime,
    read_topic: Callable[[], Awaitable[dict[bytes, bytes]]],
    timeout_s: float,
) -> VerificationResult:
    """Wait up to `timeout_s` for rest, then compare the stored predictions with `read_topic()` and a recomputation."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout_s
    # A worker that has just started has stored nothing yet. A misspelt graph has no events either.
    while clock() < deadline and await read_checkpoint(store, graph) is None and await _has_events(event_log):
        await asyncio.sleep(_POLL_INTERVAL_S)
    while True:
        before = await _require_checkpoint(graph, store)
        status = await _build_status(graph, before, event_log, runtime)
        if status.at_rest:
            try:
                result = await _compare_predictions(graph, before, store, runtime, await read_topic())
            except CorruptStateError as error:
                result = VerificationResult(0, 0.0, [str(error)])
            after = await _require_checkpoint(graph, store)
            if after.revision == before.revision and (await _build_status(graph, after, event_log, runtime)).at_rest:
                return result
        if clock() > deadline:
            raise RsmError(
                f"graph {graph} did not come to rest within {timeout_s:g} s (lag {status.lag:,}). "
                "Check that a worker runs it and pause its producers, or give a longer --wait-s."
            )
        await asyncio.sleep(_POLL_INTERVAL_S)


async def _has_events(event_log: EventLog) -> bool:
    try:
        return any(bounds.end for bounds in (await event_log.fetch_input_ranges()).values())
    except RsmError:
        return False


async def _require_checkpoint(graph: str, store: StateStore) -> Checkpoint:
    if (checkpoint := await read_checkpoint(store, graph)) is None:
        raise RsmError(f"nothing is stored for graph {graph}. Check --graph and --redis, or start 'rsm serve' for it.")
    return checkpoint


async def _build_status(graph: str, checkpoint: Checkpoint, event_log: EventLog, runtime: Runtime) -> CheckpointStatus:
    offsets, sizes = checkpoint.offsets, checkpoint.sizes
    ranges = await event_log.fetch_input_ranges()
    lag = sum(max(bounds.end - offsets.get(partition, 0), 0) for partition, bounds in ranges.items())
    age_s = round((runtime.get_time_ms() - checkpoint.synced_at_ms) / 1000, 1) if checkpoint.synced_at_ms else None
    at_rest = checkpoint.at_rest and not lag
    counts = (sizes.node_count, sizes.edge_count, sizes.label_count, sizes.class_count)
    return CheckpointStatus(
        graph, lag, at_rest, age_s, *counts, checkpoint.model_id, checkpoint.accuracy, checkpoint.excluded_classes
    )


async def _compare_predictions(
    graph: str, checkpoint: Checkpoint, store: StateStore, runtime: Runtime, topic: Mapping[bytes, bytes]
) -> VerificationResult:
    stored = {key: value async for fields in store.scan_table("predictions") for key, value in fields.items()}
    mismatches = [
        f"{key!r:.80}: the topic has {topic.get(key)!r:.300}, and the store {stored.get(key)!r:.300}"
        for key in topic.keys() | stored.keys()
        if topic.get(key) != stored.get(key)
    ]
    loaded = await load_stored_graph(store, checkpoint, graph, checkpoint.settings, runtime.run_compute)
    mismatches += [f"{node_id!r}: has a prediction, but is not a classified node" for node_id in loaded.orphan_ids]
    max_difference, predicted = 0.0, []
    for exact in map(decode_prediction, map(msgspec.json.encode, await runtime.run_compute(loaded.engine.predict_all))):
        if (value := stored.get(exact.id.encode())) is None:
            mismatches.append(f"{exact.id!r}: is in the graph, and has no prediction")
            continue
        if (prediction := decode_prediction(value)).basis == "predicted":
            predicted.append(prediction)
        difference = _compute_difference(prediction, exact, checkpoint.settings.thresholds)
        max_difference = max(max_difference, difference)
        if difference > VERIFICATION_TOLERANCE:
            mismatches.append(f"{exact.id!r}: stored as {value!r:.300}, and recomputed as {exact!r:.300}")
    mismatches += await runtime.run_compute(
        _find_wrong_labels, predicted, loaded.engine.model.classes, checkpoint.settings
    )
    return VerificationResult(len(stored), max_difference, sorted(mismatches))


def _find_wrong_labels(predictions: list[Prediction], classes: list[str], settings: GraphSettings) -> list[str]:
    """Describe each label that does not follow from its probabilities. Either of two tied classes is accepted."""
    probabilities = np.zeros((len(predictions), len(classes)), np.float32)
    for column, name in enumerate(classes):
        probabilities[:, column] = [prediction.probabilities.get(name, 0) for prediction in predictions]
    return [
        f"{stored.id!r}: stored as {stored!r:.300}, whose probabilities make the label {expected!r}"
        for stored, expected in zip(predictions, choose_labels(probabilities, classes, settings), strict=True)
        if abs(stored.probabilities.get(expected or "", -1) - stored.probabilities.get(stored.label or "", -1))
        > _ROUNDING_TOLERANCE
    ]


def _compute_difference(stored: Prediction, exact: Prediction, thresholds: Mapping[str, float]) -> float:
    if (stored.basis == "given") != (exact.basis == "given"):
        return 1.0
    actual, expected = stored.probabilities, exact.probabilities
    differences = [abs(actual.get(label, 0) - expected.get(label, 0)) for label in actual.keys() | expected.keys()]
    if stored.label is not None and exact.label is not None and not {stored.label, exact.label} & thresholds.keys():
        differences.append(exact.confidence - expected.get(stored.label, 0))  # two labels may differ only near a tie
    return max(differences, default=0.0)


async def rebuild_graph(graph: str, event_log: EventLog, store: StateStore, accept_loss: bool) -> int:
    """Drop the stored graph but not its retention, so that the next task replays it. Return the offset count to read.

    Raises:
        RsmError: If an input topic has lost its first events, unless `accept_loss` is set.
    """
    try:
        old = await read_checkpoint(store, graph) or Checkpoint()
    except CorruptStateError:
        old = Checkpoint()  # unreadable, which is a reason to rebuild
    ranges = await event_log.fetch_input_ranges()
    offset_count = sum(bounds.end - bounds.start for bounds in ranges.values())
    is_emptied = old.sizes.node_count and not offset_count
    if not accept_loss and (
        truncated := list(ranges) if is_emptied else await preconditions.find_truncated_partitions(ranges, event_log)
    ):
        raise RsmError(
            f"the events topic {truncated[0].topic} of graph {graph} no longer holds its first events, so a rebuilt "
            "graph would lack them. Nothing was changed. Add --accept-loss to rebuild from the events that are left."
        )
    inputs = tuple(InputPosition(*partition, bounds.start) for partition, bounds in ranges.items())
    empty = Checkpoint(revision=old.revision + 1, inputs=inputs, next_seq=old.next_seq, seq_base=old.seq_base)
    retention = await preconditions.read_effective_retention(store, old, default_deletion_ttl_s=0)
    meta = {
        FENCING_TOKEN_FIELD: _OPERATOR_TOKEN,
        CHECKPOINT_FIELD: encode_checkpoint(empty),
        TOPICS_FIELD: await store.get_field("meta", TOPICS_FIELD),
        RETENTION_FIELD: None if retention is None else msgspec.json.encode(retention),
    }
    await store.write_changes({"meta": meta}, {}, clear=get_args(TableName))
    return offset_count


async def confirm_retention(store: StateStore) -> Retention | None:
    """Apply and return the retention that was last refused, if there is one."""
    if (retention := await preconditions.read_retention(store, REFUSED_RETENTION_FIELD)) is not None:
        await store.write_changes(
            {"meta": {RETENTION_FIELD: msgspec.json.encode(retention), REFUSED_RETENTION_FIELD: None}}, {}
        )
    return retention


async def resume_graph(
    graph: str, event_log: EventLog, store: StateStore, skip_count: int, skipped_partition: int = 0
) -> dict[Partition, int]:
    """Keep the stored graph, and continue from each partition's first retained unread event. Return the new offsets.

    `skip_count` more offsets are skipped in `skipped_partition`, an index into all partitions of the checkpoint.
    """
    # Fail before anything is written, for a misspelt name or a format that this release cannot read.
    await event_log.fetch_input_ranges()
    await read_checkpoint(store, graph)
    await store.write_changes({"meta": {FENCING_TOKEN_FIELD: _OPERATOR_TOKEN}}, {})
    stored = await store.get_field("meta", CHECKPOINT_FIELD)
    checkpoint = Checkpoint() if stored is None else decode_checkpoint(stored, graph)
    ranges = await event_log.fetch_input_ranges()
    skip_target = dict(enumerate(checkpoint.positions or ranges)).get(skipped_partition)
    inputs = []
    for partition, bounds in ranges.items():
        position = checkpoint.positions.get(partition)
        if (
            position is None
            or position.offset < bounds.start
            or await preconditions.is_partition_recreated(position, bounds, event_log)
        ):
            position = InputPosition(*partition, bounds.start)
        skipped = skip_count if partition == skip_target else 0
        inputs.append(replace(position, offset=min(position.offset + skipped, bounds.end)))
    input_topics = {partition.topic for partition in ranges}
    inputs += (position for position in checkpoint.inputs if position.topic not in input_topics)
    resumed = replace(checkpoint, inputs=tuple(inputs), at_rest=False)
    # A worker that retries a non-retriable error replaces the token, and leaves the checkpoint unchanged.
    await store.write_changes(
        {"meta": {FENCING_TOKEN_FIELD: _OPERATOR_TOKEN, CHECKPOINT_FIELD: encode_checkpoint(resumed)}},
        {CHECKPOINT_FIELD: stored},
    )
    return {partition: resumed.offsets[partition] for partition in ranges}
