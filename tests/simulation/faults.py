"""Injects faults at any call: workers crash, freeze or disconnect, and servers fail or lose writes."""

import asyncio
from collections import Counter
from contextlib import suppress

from rsm_stream.errors import OwnershipLostError, RsmError, UnavailableError
from rsm_stream.settings import GraphSettings
from rsm_stream.streaming import admin
from rsm_stream.streaming.metrics import GraphMetrics
from rsm_stream.streaming.supervisor import TaskSupervisor
from simulation.adapters import InMemoryBackend, Transport, VirtualRuntime
from simulation.clock import get_time_s
from simulation.streams import DIRECTED_TYPES

GRAPH_NAME = "shop"
SETTINGS = GraphSettings(directed_types=DIRECTED_TYPES)
FAULTS = ("crash", "downtime", "freeze", "stall", "stop", "error", "outage", "lost_writes", "compaction", "rebuild")
# The relative fault rate of each call, by default 1. Polls and reads are frequent, and writes matter most.
DEFAULT_FAULT_WEIGHTS = {
    "log.poll": 0.1,
    "compute": 0.3,
    "store.scan": 0.4,
    "store.write": 1.5,
    "log.send": 2,
    "log.commit": 4,
}
COMMIT_FAULT_WEIGHTS = DEFAULT_FAULT_WEIGHTS | {"log.send": 1, "log.commit": 8, "store.write": 0.5}


class SimulatedWorker(Transport):
    """One worker, from its start until it crashes or stops."""

    def __init__(self, cluster):
        super().__init__(cluster.rng)
        self._cluster = cluster
        self.is_killed = self.has_stale_assignment = False
        self.frozen_until_s = 0.0
        self.metrics = GraphMetrics()
        self.supervisor = TaskSupervisor(
            GRAPH_NAME, cluster.settings, cluster.create_backend(self), VirtualRuntime(self), self.metrics
        )
        self.task = asyncio.create_task(self.supervisor.run())

    async def call(self, name, effect):
        if await self._should_fail(name):
            if self.rng.random() < 0.5:
                self._cluster.call_later(
                    self.rng.choice([0.01, 0.3, 1]), _apply_timed_out_call, effect
                )  # a delayed request
            raise UnavailableError(f"{name} timed out")
        if get_time_s() < self._cluster.down_until_s.get(name.partition(".")[0], 0):
            raise UnavailableError(f"{name} failed: the server is down")
        result = effect()
        if await self._should_fail(name):
            raise UnavailableError(f"the response to {name} was lost")
        return result

    async def confirm_ownership(self):
        await super().confirm_ownership()
        if self._cluster.assigned_worker is not self and not self.has_stale_assignment:
            raise OwnershipLostError("the graph is another worker's")

    def choose_chunk_size(self, count):
        return self.rng.randint(1, count) if count and self.rng.random() < 0.4 else count

    def get_fit_duration_s(self):
        return self.rng.choice([0.01, 0.1, 0.5, 1.5]) * self.rng.random()

    def kill(self):
        self.is_killed = True
        self.task.cancel()

    async def _should_fail(self, name):
        """Advance the clock, possibly inject a fault, and return whether the call `name` fails."""
        if not self.is_killed and self.rng.random() < 0.3:
            await asyncio.sleep(self.rng.expovariate(200))
        fault = None if self.is_killed else self._cluster.inject_fault(self, name)
        while not self.is_killed and get_time_s() < self.frozen_until_s:
            await asyncio.sleep(self.frozen_until_s - get_time_s() + 1e-6)
        if self.is_killed:
            raise asyncio.CancelledError
        return fault == "error" and name != "compute"


class SimulatedCluster:
    """The servers, the worker that the consumer group has assigned, and the remaining fault budget."""

    def __init__(self, rng, broker, database, faults, settings=SETTINGS):
        self.settings = settings
        self.rng, self.broker, self.database = rng, broker, database
        self.down_until_s = {}
        self.workers, self.assigned_worker = [], None
        self.trace, self.fault_counts = [], Counter()
        self.faults_end_at_s = 0.0
        self._enabled_faults = rng.sample(faults, rng.randint(min(2, len(faults)), len(faults)))
        self._fault_rate, self._remaining_fault_count, self._fault_weights = (
            rng.choice([0.03, 0.06, 0.12]),
            0,
            DEFAULT_FAULT_WEIGHTS,
        )
        self._operator_tasks = []

    def create_backend(self, transport):
        return InMemoryBackend({GRAPH_NAME: (self.broker, self.database)}, transport)

    def start_worker(self):
        self.assigned_worker = SimulatedWorker(self)
        self.workers.append(self.assigned_worker)

    def allow_faults(self, count, weights=DEFAULT_FAULT_WEIGHTS):
        self._remaining_fault_count, self._fault_weights = count, weights

    def call_later(self, delay_s, action, *arguments):
        self.faults_end_at_s = max(self.faults_end_at_s, get_time_s() + delay_s)
        asyncio.get_running_loop().call_later(delay_s, action, *arguments)

    def inject_fault(self, worker, step):
        if (
            not self._remaining_fault_count
            or not self._enabled_faults
            or self.rng.random() >= self._fault_rate * self._fault_weights.get(step, 1)
        ):
            return None
        self._remaining_fault_count -= 1
        fault = self.rng.choice(self._enabled_faults)
        self.fault_counts[fault] += 1
        self.trace.append(f"{get_time_s():8.3f} s  worker {self.workers.index(worker)}: {fault} at {step}")
        getattr(self, f"_inject_{fault}")(worker)
        return fault

    def _replace_worker(self, worker, after_s):
        if self.assigned_worker is worker:
            self.assigned_worker = None
            self.call_later(after_s, self.start_worker)

    def _inject_crash(self, worker):
        worker.kill()
        self._replace_worker(worker, self.rng.uniform(0, 0.3))

    def _inject_downtime(self, worker):
        worker.kill()
        self.call_later(3.9, self.broker.compact)
        self._replace_worker(worker, 4)

    def _inject_freeze(self, worker):
        """The worker resumes after a takeover, and learns of the takeover only later."""
        frozen_s = self.rng.choice([0.1, 0.4, 1.5]) * self.rng.uniform(0.5, 1)
        worker.frozen_until_s = get_time_s() + frozen_s
        worker.has_stale_assignment = self.rng.random() < 0.5
        self._replace_worker(worker, self.rng.uniform(0, frozen_s))
        self.call_later(frozen_s + self.rng.uniform(0, 1), worker.supervisor.stop_event.set)
        if "lost_writes" in self._enabled_faults and self.rng.random() < 0.5:
            # The store loses the successor's token, just before the worker resumes or a few calls after.
            self.call_later(
                frozen_s + self.rng.uniform(-0.01, 0.03), self._lose_writes_after, len(self.database.history)
            )

    def _inject_stall(self, worker):
        stalled_s = self.rng.uniform(0, 1.5)
        worker.frozen_until_s = get_time_s() + stalled_s
        self.faults_end_at_s = max(self.faults_end_at_s, worker.frozen_until_s)

    def _inject_stop(self, worker):
        worker.supervisor.stop_event.set()
        self._replace_worker(worker, self.rng.uniform(0, 0.1))

    def _inject_error(self, worker):
        """`SimulatedWorker.call` raises the error itself."""

    def _inject_outage(self, worker):
        server, down_s = self.rng.choice(["store", "log"]), self.rng.uniform(0, 2)
        self.down_until_s[server] = get_time_s() + down_s
        self.faults_end_at_s = max(self.faults_end_at_s, get_time_s() + down_s)

    def _inject_lost_writes(self, worker):
        self.database.lose_writes(self.rng.choice([1, 1, 2, 3, 5, 8, 1000]))

    def _lose_writes_after(self, count):
        self.trace.append(f"{get_time_s():8.3f} s  the store loses every write since the freeze")
        self.database.lose_writes(len(self.database.history) - count)

    def _inject_compaction(self, worker):
        self.broker.compact()

    def _inject_rebuild(self, worker):
        backend = self.create_backend(Transport(self.rng))
        rebuild = admin.rebuild_graph(
            GRAPH_NAME, backend.get_event_log(GRAPH_NAME), backend.get_state_store(GRAPH_NAME), accept_loss=False
        )
        self._operator_tasks.append(asyncio.create_task(rebuild))
        self.faults_end_at_s = max(self.faults_end_at_s, get_time_s() + 0.1)


def _apply_timed_out_call(effect):
    with suppress(RsmError):
        effect()
