"""The batch loop of one graph, from recovery until the first error, with its background refits and crash isolation."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from rsm_stream.backends.base import EventLog
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.engine.tolerance import MIN_PUSH_TOLERANCE, compute_load_tolerance
from rsm_stream.errors import RsmError, UnavailableError
from rsm_stream.ingest.records import Partition, RecordBatch
from rsm_stream.streaming.committer import CheckpointCommitter
from rsm_stream.streaming.metrics import GraphMetrics
from rsm_stream.streaming.preconditions import build_repeated_crash_error, require_same_partitions
from rsm_stream.streaming.processor import BatchProcessor, BatchResult, RefitResult
from rsm_stream.streaming.runtime import Runtime

MAX_BATCH_RECORD_COUNT = 100_000
_IDLE_AFTER_S = 0.25
_POLL_TIMEOUT_S = 0.1
_LOAD_DECAY_S = 0.1
_CHECK_INTERVAL_S = 1.0
_BATCH_SHRINK_FACTOR = 320  # each reduction costs a reload, and two reduce the largest batch to one record
_REFIT_DUTY_CYCLE = 0.25  # while events are arriving
_REFIT_GROWTH_FACTOR = 3  # this much growth skips the cooldown, which can happen only logarithmically often
_FIRST_MODEL_TIMEOUT_S = 0.5  # per batch

type SnapshotQueryRunner = Callable[[Callable[[Engine], GraphSnapshot]], Awaitable[GraphSnapshot]]


class EngineCrashError(Exception):
    """An unexpected exception while processing `batch`, the first batch after the checkpoint at `offsets`."""

    def __init__(self, offsets: Mapping[Partition, int], batch: RecordBatch) -> None:
        super().__init__("the engine crashed")
        self.offsets, self.end_offsets, self.record_count = offsets, batch.next_offsets, len(batch.values)
        # Counted in offsets, which include transaction markers.
        self.skip_counts = {
            partition: batch.offsets[-1] + 1 - offsets[partition] for partition in batch.partitions[-1:]
        }


class PoisonRecordIsolator:
    """Shrinks the batches after a crash until one record causes it, so that an operator skips only that record."""

    def __init__(self) -> None:
        self._offsets: list[Mapping[Partition, int]] = []
        self._end_offsets: Mapping[Partition, int] = {}
        self._skip_counts: Mapping[Partition, int] = {}
        self._record_count = 0

    def record_crash(self, crash: EngineCrashError) -> None:
        # The error itself is not kept: its traceback holds the whole engine.
        self._offsets = [*self._offsets[-1:], crash.offsets]
        self._end_offsets, self._record_count, self._skip_counts = (
            crash.end_offsets,
            crash.record_count,
            crash.skip_counts,
        )

    def get_batch_limit(self, offsets: Mapping[Partition, int]) -> int | None:
        """Return the maximum record count per batch, or None once `offsets` are past the batch that crashed."""
        if any(offsets.get(partition, end) < end for partition, end in self._end_offsets.items()):
            return max(self._record_count // _BATCH_SHRINK_FACTOR, 1)
        return None

    def require_no_repeated_crash(self, graph: str, offsets: Mapping[Partition, int]) -> None:
        if self._offsets == [offsets] * 2 and self._record_count <= 1:
            raise build_repeated_crash_error(graph, offsets, self._skip_counts)


class BackgroundRefitter:
    """Runs refits concurrently with the batch loop, within a duty cycle of one core."""

    def __init__(self, engine: Engine, run_query: SnapshotQueryRunner, runtime: Runtime, metrics: GraphMetrics) -> None:
        self._engine, self._run_query, self._runtime, self._metrics = engine, run_query, runtime, metrics
        self._get_time_s = asyncio.get_running_loop().time
        self._refit_task: asyncio.Task[RefitResult] | None = None
        self._started_at = self._cooldown_ends_at = 0.0
        self._duty_cycle, self._refit_at_size = _REFIT_DUTY_CYCLE, 0

    @property
    def is_running(self) -> bool:
        return self._refit_task is not None

    def start_if_due(self, is_idle: bool) -> None:
        engine = self._engine
        is_cooled_down = is_idle or self._get_time_s() >= self._cooldown_ends_at or not engine.model.classes
        size = len(engine.state.labels) + engine.state.adjacency.edge_count
        if not self.is_running and (is_cooled_down or size >= self._refit_at_size) and engine.is_refit_due(is_idle):
            self._started_at, self._duty_cycle = self._get_time_s(), 1.0 if is_idle else _REFIT_DUTY_CYCLE
            self._refit_at_size = _REFIT_GROWTH_FACTOR * size
            self._refit_task = asyncio.create_task(self._run_refit())

    async def wait_for_first_model(self) -> None:
        """Wait briefly: without a model, draining a backlog emits only empty predictions, and starves the fit."""
        if self._refit_task is not None and not self._engine.model.classes:
            await asyncio.wait([self._refit_task], timeout=_FIRST_MODEL_TIMEOUT_S)

    def get_result(self) -> RefitResult | None:
        """Return the completed refit, until `record_swap` is called."""
        return self._refit_task.result() if self._refit_task is not None and self._refit_task.done() else None

    def record_swap(self) -> None:
        duration_s, self._refit_task = self._get_time_s() - self._started_at, None
        self._cooldown_ends_at = self._started_at + duration_s / self._duty_cycle
        self._metrics.refit_s += duration_s

    def cancel(self) -> None:
        if self._refit_task is not None:
            self._refit_task.cancel()

    async def _run_refit(self) -> RefitResult:
        fit, model_id = RefitResult.from_snapshot, self._engine.model.id + 1
        return await self._runtime.run_fit(fit, await self._create_snapshot(), model_id)

    async def _create_snapshot(self) -> GraphSnapshot:
        buffer = await self._runtime.run_compute(self._engine.state.adjacency.allocate_copy_buffer)
        return await self._run_query(lambda engine: engine.create_snapshot(buffer))


class StreamTask:
    """Processes each batch while the previous one is committed and, under a backlog, the next one is fetched.

    It never waits for a batch to fill.

    Args:
        graph: The graph's name, for error messages.
        processor: Processes the batches.
        event_log: Provides the batches.
        committer: Publishes and stores the results.
        runtime: Runs computation outside the event loop.
        metrics: Updated after each checkpoint.
    """

    def __init__(
        self,
        graph: str,
        processor: BatchProcessor,
        event_log: EventLog,
        committer: CheckpointCommitter,
        runtime: Runtime,
        metrics: GraphMetrics,
    ) -> None:
        self._graph, self._processor, self._event_log, self._committer = graph, processor, event_log, committer
        self._runtime, self._metrics = runtime, metrics
        self._refitter = BackgroundRefitter(processor.engine, self.run_query, runtime, metrics)
        self._get_time_s = asyncio.get_running_loop().time
        self._commit_task: asyncio.Task[None] | None = None
        self._next_batch: asyncio.Task[RecordBatch] | None = None
        self._engine_lock, self._has_ended = asyncio.Lock(), False
        self._offsets = committer.checkpoint.offsets
        self._last_event_at = self._checked_at = self._get_time_s()
        self._lag, self._is_idle, self._at_rest = 1, False, False
        self._load, self._load_at = 0.0, self._get_time_s()  # an exponentially decaying event count

    async def run(self, stop: asyncio.Event, isolator: PoisonRecordIsolator, interval_multiplier: float) -> None:
        """Process batches until `stop` is set or an error is raised.

        Args:
            stop: Ends the loop after the current batch is committed.
            isolator: Limits the batch size after a crash.
            interval_multiplier: Scales the interval of the topic checks, and the poll timeout of a graph at rest.
        """
        try:
            while not stop.is_set():
                max_record_count = isolator.get_batch_limit(self._offsets) or MAX_BATCH_RECORD_COUNT
                await self._run_iteration(max_record_count, interval_multiplier)
            await self._wait_for_commit()
        finally:
            self._has_ended = True
            self._refitter.cancel()
            tasks = [task for task in (self._commit_task, self._next_batch) if task is not None]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def run_query[Result](self, query: Callable[[Engine], Result]) -> Result:
        """Run `query` on the engine between two batches. It blocks events, so it must be short and read-only."""

        async def run_locked() -> Result:
            async with self._engine_lock:
                if self._has_ended:  # a cancelled batch may still be running on its thread
                    raise UnavailableError(f"this worker has just stopped running graph {self._graph}")
                return await self._runtime.run_compute(query, self._processor.engine)

        return await asyncio.shield(run_locked())  # the thread continues if the caller is cancelled

    async def _run_iteration(self, max_record_count: int, interval_multiplier: float) -> None:
        if not self._lag:
            await self._wait_for_commit()  # so that events that arrive during the commit join this batch
        else:
            await self._refitter.wait_for_first_model()
        # Under load, the next events trigger the next iteration, so pending work does not skip the poll timeout.
        is_low_load = self._is_idle or compute_load_tolerance(int(self._load)) <= MIN_PUSH_TOLERANCE
        skips_wait = self._processor.has_work(self._is_idle) and not self._lag and is_low_load
        timeout_s = (
            interval_multiplier * _POLL_TIMEOUT_S if self._at_rest else _POLL_TIMEOUT_S
        )  # an event ends the wait at once
        batch = await (self._next_batch or self._event_log.poll(max_record_count, 0 if skips_wait else timeout_s))
        should_prefetch = batch.lag > len(batch.values) > 0
        self._next_batch = (
            asyncio.create_task(self._event_log.poll(max_record_count, _POLL_TIMEOUT_S)) if should_prefetch else None
        )
        async with self._engine_lock:
            result = await self._process_batch(batch)
        self._offsets = batch.next_offsets
        if is_check_due := self._get_time_s() - self._checked_at >= interval_multiplier * _CHECK_INTERVAL_S:
            self._checked_at = self._get_time_s()
        if (
            batch.values
            or result.output.keys
            or any(result.writes.values())
            or result.at_rest != self._at_rest
            or is_check_due
        ):
            self._at_rest = result.at_rest
            await self._wait_for_commit()
            self._commit_task = asyncio.create_task(self._commit_result(result, is_check_due))

    async def _process_batch(self, batch: RecordBatch) -> BatchResult:
        self._lag = self._metrics.lag = batch.lag
        if batch.values or batch.lag:
            self._last_event_at, self._metrics.at_rest = self._get_time_s(), False
        decayed_load = self._load * math.exp((self._load_at - self._get_time_s()) / _LOAD_DECAY_S)
        self._load, self._load_at = len(batch.values) + decayed_load, self._get_time_s()
        is_input_idle = self._get_time_s() - self._last_event_at >= _IDLE_AFTER_S
        async with self._attribute_errors_to(RecordBatch()):  # a failed fit is not caused by this batch
            refit = self._refitter.get_result()
        async with self._attribute_errors_to(batch):
            # Converging the scores is wasted work while a refit is due or running.
            self._is_idle = (
                is_input_idle and not self._refitter.is_running and not self._processor.engine.is_refit_due(idle=True)
            )
            if batch.values or refit or self._processor.has_work(self._is_idle):
                result = await self._runtime.run_compute(
                    self._processor.process_batch, batch, self._is_idle, refit, int(self._load)
                )
            else:
                result = self._processor.add_engine_state(BatchResult(batch))
            if "model" in result.writes:
                self._refitter.record_swap()
                del refit  # it holds a copy of the graph
            self._refitter.start_if_due(is_input_idle)
        result.at_rest = self._is_idle and not self._refitter.is_running and not self._processor.has_work(is_idle=True)
        return result

    async def _commit_result(self, result: BatchResult, is_check_due: bool) -> None:
        result.stage_timer.end_stage("wait")
        await self._committer.commit_checkpoint(result)
        result.stage_timer.end_stage("store")
        self._metrics.record_batch(result, self._runtime.get_time_ms())
        self._metrics.at_rest = result.at_rest and self._is_idle
        if is_check_due:
            require_same_partitions(self._graph, self._committer.checkpoint, await self._event_log.fetch_input_ranges())
            await self._committer.require_exclusive_producer()

    async def _wait_for_commit(self) -> None:
        if self._commit_task is not None:
            await self._commit_task
            self._commit_task = None

    @asynccontextmanager
    async def _attribute_errors_to(self, batch: RecordBatch) -> AsyncIterator[None]:
        try:
            yield
        except RsmError:
            raise
        except Exception as error:
            await self._wait_for_commit()  # so that the next attempt starts at this batch
            raise EngineCrashError(self._committer.checkpoint.offsets, batch) from error
