"""One graph on in-memory servers, for tests that arrange each fault themselves."""

import asyncio
import functools
import json

from rsm_stream.storage.checkpoint import CHECKPOINT_FIELD, decode_checkpoint
from rsm_stream.streaming.metrics import GraphMetrics
from rsm_stream.streaming.supervisor import TaskSupervisor
from simulation.adapters import InMemoryBackend, Transport, VirtualRuntime
from simulation.clock import run_in_virtual_time, wait_until
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.invariants import assert_invariants
from simulation.servers import InMemoryBroker, InMemoryDatabase
from simulation.streams import encode_message
from streams import make_edge, make_label


def use_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        run_in_virtual_time(test(*arguments, **fixtures))

    return run


class ScriptedTransport(Transport):
    """Awaits `before_call(name)` before each call, which may sleep, raise or inspect the state."""

    def __init__(self, before_call=None, fit_duration_s=0.01):
        super().__init__()
        self.before_call, self.fit_duration_s = before_call, fit_duration_s

    async def call(self, name, effect):
        if self.before_call:
            await self.before_call(name)
        return await super().call(name, effect)

    def get_fit_duration_s(self):
        return self.fit_duration_s


class TaskHarness:
    def __init__(self, settings=SETTINGS):
        self.settings = settings
        self.broker, self.database = InMemoryBroker(), InMemoryDatabase()
        self.events = []
        self.store = self._create_backend(Transport()).get_state_store(GRAPH_NAME)  # for operator commands
        self.supervisor = self.metrics = self.task = None  # of the worker started last

    def start_worker(self, transport=None):
        transport, self.metrics = transport or Transport(), GraphMetrics()
        self.supervisor = TaskSupervisor(
            GRAPH_NAME, self.settings, self._create_backend(transport), VirtualRuntime(transport), self.metrics
        )
        self.task = asyncio.create_task(self.supervisor.run())

    async def kill_worker(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def send_events(self, *events, outcome=None):
        self.events += events
        self.broker.send(map(encode_message, events), outcome=outcome)

    @property
    def log(self):
        return self._create_backend(Transport()).get_event_log(GRAPH_NAME)

    @property
    def checkpoint(self):
        return decode_checkpoint(self.database.tables["meta"][CHECKPOINT_FIELD], GRAPH_NAME)

    @property
    def predictions(self):
        return {key.decode(): json.loads(value) for key, value in self.database.tables["predictions"].items()}

    async def wait_until_at_rest(self):
        await asyncio.sleep(3)  # an idle task checks both servers every second
        await wait_until(lambda: self.metrics.at_rest)

    async def wait_for_non_retriable_error(self):
        await wait_until(lambda: self.supervisor.non_retriable_error)
        return str(self.supervisor.non_retriable_error)

    def assert_invariants(self, events=None):
        assert_invariants(self.broker, self.database, self.events if events is None else events)

    def _create_backend(self, transport):
        return InMemoryBackend({GRAPH_NAME: (self.broker, self.database)}, transport)


def generate_path_graph(length):
    """A path with a class at each end."""
    edges = [make_edge(f"n{number}", f"n{number + 1}") for number in range(length - 1)]
    return [*edges, make_label("n0", "A"), make_label(f"n{length - 1}", "B")]


async def start_converged_harness(length=6):
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(length))
    harness.start_worker()
    await harness.wait_until_at_rest()
    return harness
