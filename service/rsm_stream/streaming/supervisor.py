"""Keeps one graph running: any error ends its task, and the next task recovers from the store after a backoff."""

import asyncio
import logging
import random
from contextlib import suppress

from rsm_stream.backends.base import Backend
from rsm_stream.errors import NonRetriableError, RsmError
from rsm_stream.logs import current_graph
from rsm_stream.settings import GraphSettings
from rsm_stream.streaming.metrics import GraphMetrics
from rsm_stream.streaming.processor import BatchProcessor
from rsm_stream.streaming.recovery import recover_graph
from rsm_stream.streaming.runtime import Runtime
from rsm_stream.streaming.task import EngineCrashError, PoisonRecordIsolator, StreamTask

log = logging.getLogger(__name__)

_INITIAL_DELAY_S, _MAX_DELAY_S = 0.2, 10.0
_MAX_UNTHROTTLED_GRAPH_COUNT = 10
_MAX_INTERVAL_MULTIPLIER = 30.0
_MAX_CONCURRENT_RECOVERIES = 8


class TaskThrottle:
    """Limits the load that the `graph_count` supervisors of one worker put on it and on its servers."""

    def __init__(self, graph_count: int = 1) -> None:
        # Scales each task's idle intervals, so that the idle load does not grow with `graph_count`.
        self.interval_multiplier = min(max(graph_count / _MAX_UNTHROTTLED_GRAPH_COUNT, 1), _MAX_INTERVAL_MULTIPLIER)
        # Hundreds of concurrent recoveries would all time out, and all restart.
        self.recovery_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_RECOVERIES)


class Backoff:
    """Exponential backoff with jitter."""

    def __init__(self) -> None:
        self._delay_s = _INITIAL_DELAY_S
        self._clock = asyncio.get_running_loop().time
        self._last_retry_s = self._clock()

    async def wait(self, stop: asyncio.Event) -> None:
        if self._clock() - self._last_retry_s > 6 * _MAX_DELAY_S:
            self._delay_s = _INITIAL_DELAY_S  # the last attempt ran long enough to count as a success
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), self._delay_s * random.uniform(0.5, 1))
        self._delay_s, self._last_retry_s = min(2 * self._delay_s, _MAX_DELAY_S), self._clock()


class TaskSupervisor:
    """Recovers and runs `graph` on `backend` with `settings`, and reports its state in `metrics`."""

    def __init__(self, graph: str, settings: GraphSettings, backend: Backend, runtime: Runtime, metrics: GraphMetrics):
        self.readiness_error: str | None = "loading"  # None while the graph is running
        self.non_retriable_error: NonRetriableError | None = None
        self.task: StreamTask | None = None  # while the graph is running
        self.stop_event = asyncio.Event()
        self._graph, self._settings, self._backend = graph, settings, backend
        self._runtime, self._metrics = runtime, metrics
        self._isolator = PoisonRecordIsolator()

    async def run(self, throttle: TaskThrottle | None = None) -> None:
        """Run until `stop_event` is set. Non-retriable errors are retried too, so a fix needs no restart."""
        current_graph.set(self._graph)
        backoff, throttle = Backoff(), throttle or TaskThrottle()
        while not self.stop_event.is_set():
            try:
                await self._run_task(throttle)
            except EngineCrashError as crash:
                log.exception("the engine crashed")
                self._isolator.record_crash(crash)
                self._record_failure(RsmError(str(crash)))
            except RsmError as error:
                self._record_failure(error)
            except Exception as error:
                log.exception("unexpected error")
                self._record_failure(RsmError(f"unexpected {type(error).__name__}"))
            await backoff.wait(self.stop_event)

    async def _run_task(self, throttle: TaskThrottle) -> None:
        event_log, store = self._backend.get_event_log(self._graph), self._backend.get_state_store(self._graph)
        try:
            async with throttle.recovery_semaphore:
                start_ms = self._runtime.get_time_ms()
                await self._backend.confirm_assignment(self._graph)
                engine, ingestor, committer = await recover_graph(
                    self._graph, self._settings, event_log, store, self._runtime
                )
            self._isolator.require_no_repeated_crash(self._graph, committer.checkpoint.offsets)
            sizes = committer.checkpoint.sizes
            log.info("running, from %d nodes and %d edges", sizes.node_count, sizes.edge_count)
            self.readiness_error = self.non_retriable_error = None
            self._metrics.begin_ownership(committer.checkpoint, start_ms, self._runtime.get_time_ms())
            self.task = StreamTask(
                self._graph, BatchProcessor(engine, ingestor), event_log, committer, self._runtime, self._metrics
            )
            await self.task.run(self.stop_event, self._isolator, throttle.interval_multiplier)
        finally:
            self.readiness_error, self.task = self.readiness_error or "stopping", None
            self._metrics.is_owned = self._metrics.at_rest = False
            await event_log.close()

    def _record_failure(self, error: RsmError) -> None:
        # A copy, because the traceback holds the whole engine.
        self.non_retriable_error = NonRetriableError(str(error)) if isinstance(error, NonRetriableError) else None
        self._metrics.failure_count += 1
        if str(error) != self.readiness_error:
            log.log(logging.ERROR if self.non_retriable_error else logging.WARNING, "%s", error)
        self.readiness_error = str(error)
