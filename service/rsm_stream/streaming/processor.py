"""The compute step of the batch loop: ingest a batch, propagate, score, and return the output and table writes.

It does no I/O.
"""

import base64
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from time import perf_counter
from typing import Literal, Self

import msgspec

from rsm_stream import limits
from rsm_stream.backends.base import OutputBatch, TableWrites, Topology
from rsm_stream.engine import scheduler
from rsm_stream.engine.emitter import PredictionCounts
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot, find_excluded_classes
from rsm_stream.engine.tolerance import MIN_PUSH_TOLERANCE
from rsm_stream.events import Event, Rejection
from rsm_stream.graph.state import GraphDelta
from rsm_stream.ingest.deletions import DeletionTracker, OriginTracker
from rsm_stream.ingest.ingestor import CounterName, Ingestor
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.models.base import CONVERGENCE_TOLERANCE, Scorer
from rsm_stream.models.registry import serialise_model
from rsm_stream.predictions import PredictionUpdate
from rsm_stream.storage import tables
from rsm_stream.storage.checkpoint import Checkpoint
from rsm_stream.streaming.runtime import trim_heap

# In the order that an event passes through them. "queue" is the event's latency minus the other stages.
Stage = Literal["queue", "apply", "spread", "score", "wait", "publish", "store"]

_encode_json = msgspec.json.Encoder().encode


class StageTimer:
    def __init__(self) -> None:
        self.elapsed_s: dict[Stage, float] = {}
        self._stage_start_s = perf_counter()

    def end_stage(self, stage: Stage) -> None:
        """Attribute the time since the previous call to `stage`."""
        start_s, self._stage_start_s = self._stage_start_s, perf_counter()
        self.elapsed_s[stage] = self.elapsed_s.get(stage, 0.0) + self._stage_start_s - start_s


@dataclass
class RefitResult:
    snapshot: GraphSnapshot
    scorer: Scorer
    model_bytes: bytes

    @classmethod
    def from_snapshot(cls, snapshot: GraphSnapshot, model_id: int) -> Self:
        trim_heap()
        scorer = snapshot.fit(model_id, on_fitted=trim_heap)
        return cls(snapshot, scorer, serialise_model(scorer.model, snapshot.settings))


@dataclass
class BatchResult:
    """The outcome of one batch. It copies the engine's state, which changes again before the checkpoint is written."""

    batch: RecordBatch
    output: OutputBatch = field(default_factory=OutputBatch)
    writes: TableWrites = field(default_factory=dict)
    counts: Counter[CounterName] = field(default_factory=Counter)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)  # the engine's fields; the committer adds the offsets
    at_rest: bool = False
    prediction_counts: PredictionCounts = field(default_factory=PredictionCounts.create_empty)
    scored_count: int = 0
    dirty_count: int = 0  # nodes that remain to be scored
    stage_timer: StageTimer = field(default_factory=StageTimer)


def build_ingestor(
    loaded: tables.LoadedGraph, topology: Topology, checkpoint: Checkpoint, get_time_ms: Callable[[], int]
) -> Ingestor:
    """Return the ingestor of the `loaded` graph. It tracks deletions if `checkpoint` has several input partitions."""
    state, deletions, origins = loaded.engine.state, None, None
    if len(checkpoint.inputs) > 1:
        deletions = DeletionTracker(loaded.deletions, topology.deletion_ttl_s, get_time_ms)
        origins = OriginTracker(state, loaded.edge_origins, loaded.attribute_origins)
    return Ingestor(state, loaded.engine.apply_events, topology.sources, deletions, origins)


class BatchProcessor:
    """Processes one graph's batches with `engine`, and with an `ingestor` that applies events to that engine."""

    def __init__(self, engine: Engine, ingestor: Ingestor) -> None:
        self.engine, self._ingestor, self._has_published = engine, ingestor, False
        self._scheduler = scheduler.WorkScheduler(engine)
        if engine.state.window is not None:
            engine.state.window.expiry_budget = scheduler.MAX_EXPIRED_EDGE_COUNT

    def has_work(self, is_idle: bool) -> bool:
        tolerance = CONVERGENCE_TOLERANCE if is_idle else MIN_PUSH_TOLERANCE
        return self._ingestor.has_work or not self.engine.is_converged(tolerance)

    def process_batch(self, batch: RecordBatch, is_idle: bool, refit: RefitResult | None, load: int) -> BatchResult:
        """Apply `batch`, and do one batch's budget of propagation and scoring.

        Args:
            batch: The records, possibly none.
            is_idle: Whether no event has arrived recently, which raises the budgets.
            refit: A new model, which is swapped in once its scorer is in sync with the graph.
            load: The event count of `batch`, plus a decayed count of the preceding events.
        """
        engine, result = self.engine, BatchResult(batch)
        # Swap first, or the nodes that this batch makes dirty would queue behind all those that the swap does.
        if refit and engine.sync_scorer(refit.scorer, scheduler.get_sync_budget(len(batch.values))):
            engine.swap_model(refit.snapshot, refit.scorer)
            result.writes["model"] = {tables.MODEL_FIELD: refit.model_bytes}
        if changes_graph := bool(batch.values) or self._ingestor.has_work:
            self._ingest_batch(result)
        result.stage_timer.end_stage("apply")

        event_count, has_backlog = result.counts["applied"], batch.lag >= scheduler.BACKLOG_EVENT_COUNT
        self._scheduler.propagate_batch(event_count, load + batch.lag, is_idle, has_backlog)
        result.stage_timer.end_stage("spread")

        dirty_count = engine.dirty_count
        updates = engine.emit_predictions(scheduler.get_scoring_budget(event_count, is_idle), labels_only=has_backlog)
        result.scored_count = dirty_count - engine.dirty_count
        self._has_published |= bool(updates or result.output.rejects)
        if changes_graph and not self._has_published:
            updates = self._emit_fencing_probe(has_backlog)
        result.output.keys = [update.id.encode() for update in updates]
        result.output.predictions = [None if update.deleted else _encode_json(update) for update in updates]
        result.writes["predictions"] = dict(zip(result.output.keys, result.output.predictions, strict=True))
        result.stage_timer.end_stage("score")
        return self.add_engine_state(result)

    def add_engine_state(self, result: BatchResult) -> BatchResult:
        engine = self.engine
        result.dirty_count, result.prediction_counts = engine.dirty_count, engine.emitter.get_prediction_counts()
        result.checkpoint = Checkpoint(
            next_seq=engine.emitter.next_seq,
            sizes=tables.get_graph_sizes(engine.state),
            model_id=engine.model.id,
            excluded_classes=find_excluded_classes(engine.state, engine.model.classes),
            unfitted_changes=astuple(engine.unfitted_changes),
            accuracy=engine.live_accuracy.counts,
            settings=engine.state.settings,
        )
        return result

    def _ingest_batch(self, result: BatchResult) -> None:
        ingestor = self._ingestor
        ingested = ingestor.ingest_batch(result.batch, partial(self._add_table_writes, result.writes))
        if ingestor.deletions is not None and ingestor.origins is not None:
            result.writes |= tables.build_tracker_writes(ingestor.deletions, ingestor.origins)
        result.counts = ingested.counts
        result.output.rejects = [_encode_rejection(result.batch, rejection) for rejection in ingested.rejections]

    def _add_table_writes(self, writes: TableWrites, _events: Sequence[Event], delta: GraphDelta) -> None:
        edge_origins = None if self._ingestor.origins is None else self._ingestor.origins.edge_origins
        for table, fields in tables.build_table_writes(delta, self.engine.state, edge_origins).items():
            writes.setdefault(table, fields).update(fields)

    def _emit_fencing_probe(self, has_backlog: bool) -> list[PredictionUpdate]:
        """Repeat one prediction: a task must publish before it stores any event, to detect that it is fenced.

        A fenced task may have loaded its successor's writes, which the store may have lost since.
        """
        state = self.engine.state
        if len(state.nodes):
            nodes = state.classified if state.classified.any() else state.alive  # an unclassified one emits a tombstone
            self.engine.force_emit([state.nodes.ids[nodes.argmax()]])
        updates = self.engine.emit_predictions(labels_only=has_backlog)
        self._has_published = bool(updates)
        return updates


def _encode_rejection(batch: RecordBatch, rejection: Rejection) -> bytes:
    value, partition = batch.values[rejection.position] or b"", batch.partitions[rejection.position]
    quoted = value[: limits.MAX_QUOTED_EVENT_BYTES]
    record = {
        "reason": rejection.reason,
        "topic": partition.topic,
        "partition": partition.number,
        "offset": batch.offsets[rejection.position],
        "event": (text := quoted.decode(errors="replace")),
        "truncated": len(quoted) < len(value),
    }
    if text.encode() != quoted:
        record["event_base64"] = base64.b64encode(quoted).decode()
    return _encode_json(record)
