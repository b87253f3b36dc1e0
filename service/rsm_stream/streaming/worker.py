"""A worker: runs a supervisor for each graph that it is assigned, and tracks its readiness."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from rsm_stream.backends.base import Backend
from rsm_stream.engine.classifier import compile_kernels
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import NonRetriableError, RsmError, UnavailableError
from rsm_stream.settings import GraphSettings
from rsm_stream.streaming.metrics import GraphMetrics
from rsm_stream.streaming.runtime import Runtime
from rsm_stream.streaming.supervisor import Backoff, TaskSupervisor, TaskThrottle

log = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 1.0
_PROBE_TIMEOUT_S = 5.0
_SHUTDOWN_TIMEOUT_S = 10.0
_PROBE_TIMEOUT_MESSAGE = (
    f"Kafka or Redis did not answer within {_PROBE_TIMEOUT_S:g} s. "
    "Check that both are up, and that --kafka and --redis name the right ports."
)


class Worker:
    """Runs those of `graphs` that `backend` assigns to it, all with the same `settings` and `runtime`."""

    def __init__(self, graphs: Sequence[str], settings: GraphSettings, backend: Backend, runtime: Runtime) -> None:
        self.backend = backend
        self.metrics = {graph: GraphMetrics() for graph in graphs}
        self._settings, self._runtime, self._throttle = settings, runtime, TaskThrottle(len(graphs))
        self._supervisors: dict[str, tuple[TaskSupervisor, asyncio.Task[None]]] = {}
        self._stop_tasks: set[asyncio.Task[None]] = set()
        self._errors: dict[str, str | None] = {"worker": "compiling kernels", "servers": None}
        self._servers_healthy = asyncio.Event()

    def get_readiness_errors(self) -> dict[str, str]:
        """Return the error of each component that is not ready. A standby with no graphs is ready."""
        graph_errors = {
            f"graph {graph}": supervisor.readiness_error for graph, (supervisor, _) in self._supervisors.items()
        }
        return {component: message for component, message in (self._errors | graph_errors).items() if message}

    async def run_query[Result](self, graph: str, query: Callable[[Engine], Result]) -> Result:
        """Run `query` as `StreamTask.run_query` does. Raise UnavailableError unless this worker runs `graph`."""
        if graph not in self._supervisors:
            raise UnavailableError(f"this worker does not run graph {graph} now; ask the one whose rsm_owned is 1")
        supervisor, _ = self._supervisors[graph]
        if supervisor.task is None:
            raise UnavailableError(f"graph {graph} is not running: {supervisor.readiness_error}")
        return await supervisor.task.run_query(query)

    async def run(self, stop: asyncio.Event) -> None:
        """Run until `stop` is set. Raise NonRetriableError if every graph has such an error."""
        tasks = [
            asyncio.create_task(coroutine)
            for coroutine in (stop.wait(), self._follow_assignments(stop), self._monitor_health())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._errors["worker"] = "stopping"
            self._stop_graphs(list(self._supervisors))
            await asyncio.gather(*self._stop_tasks)  # before leaving the group, so the successor reconciles nothing
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow_assignments(self, stop: asyncio.Event) -> None:
        await self._runtime.run_compute(compile_kernels, self._settings.model)
        self._errors["worker"] = "connecting"
        await self._servers_healthy.wait()  # or it would take graphs from workers that can reach the servers
        self._errors["worker"] = "joining the consumer group"
        backoff, has_joined = Backoff(), False
        while not stop.is_set():
            try:
                async for graphs in self.backend.watch_assignments():
                    has_joined = True
                    if not stop.is_set():
                        self._apply_assignment(graphs)
                        self._set_error("worker", None)
            except RsmError as error:
                if isinstance(error, NonRetriableError) and not has_joined:
                    raise
                self._set_error("worker", str(error))
            self._stop_graphs(list(self._supervisors))
            await backoff.wait(stop)

    def _apply_assignment(self, graphs: frozenset[str]) -> None:
        self._stop_graphs([graph for graph in self._supervisors if graph not in graphs])
        for graph in sorted(graphs - self._supervisors.keys()):
            supervisor = TaskSupervisor(graph, self._settings, self.backend, self._runtime, self.metrics[graph])
            self._supervisors[graph] = supervisor, asyncio.create_task(self._run_supervisor(supervisor))
        log.info(
            "this worker has %d of its %d graphs%s", len(graphs), len(self.metrics), "" if graphs else ": standing by"
        )

    async def _run_supervisor(self, supervisor: TaskSupervisor) -> None:
        """Wait for the stopping supervisors first, since one of them may have the same graph."""
        if self._stop_tasks:
            await asyncio.wait(self._stop_tasks)
        await supervisor.run(self._throttle)

    def _stop_graphs(self, graphs: Sequence[str]) -> None:
        for graph in graphs:
            supervisor, task = self._supervisors.pop(graph)
            can_finish = not supervisor.readiness_error and not self._errors["servers"]
            stop_task = asyncio.create_task(
                _stop_supervisor(supervisor, task, _SHUTDOWN_TIMEOUT_S if can_finish else 0)
            )
            self._stop_tasks.add(stop_task)
            stop_task.add_done_callback(self._stop_tasks.discard)

    async def _monitor_health(self) -> None:
        while True:
            if ended := [graph for graph, (_, task) in self._supervisors.items() if task.done()]:
                # The graph would stay assigned to this worker, so no other would run it.
                raise RsmError(f"graph {ended[0]} stopped for no known reason. Please report this, with the log.")
            fatal_errors = [
                supervisor.non_retriable_error
                for supervisor, _ in self._supervisors.values()
                if supervisor.non_retriable_error
            ]
            if len(fatal_errors) == len(self.metrics):
                raise (
                    NonRetriableError("no graph can run; the log above says why")
                    if len(fatal_errors) > 1
                    else fatal_errors[0]
                )
            try:
                await asyncio.wait_for(self.backend.check_health(), _PROBE_TIMEOUT_S)
                self._set_error("servers", None)
                self._servers_healthy.set()
            except TimeoutError:
                self._set_error("servers", _PROBE_TIMEOUT_MESSAGE)
            except RsmError as error:
                if isinstance(error, NonRetriableError) and not self._servers_healthy.is_set():
                    raise  # at startup, it is a configuration error
                self._set_error("servers", str(error))
            await asyncio.sleep(_PROBE_INTERVAL_S)

    def _set_error(self, component: str, message: str | None) -> None:
        if message and message not in self._errors.values():
            log.warning("%s", message)
        self._errors[component] = message


async def _stop_supervisor(supervisor: TaskSupervisor, task: asyncio.Task[None], timeout_s: float) -> None:
    """Allow `timeout_s` for a last checkpoint. Cancelling is safe too: the next task replays the batch."""
    supervisor.stop_event.set()
    await asyncio.wait([task], timeout=timeout_s)
    task.cancel()
    await asyncio.wait([task])
