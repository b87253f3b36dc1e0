"""A worker with many graphs, in virtual time."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from unittest import mock

from rsm_stream.backends.kafka.workarounds import close_client
from rsm_stream.streaming.worker import Worker
from simulation.adapters import InMemoryBackend, VirtualRuntime
from simulation.clock import wait_until
from simulation.faults import SETTINGS
from simulation.harness import ScriptedTransport, TaskHarness, generate_path_graph, use_virtual_time


@asynccontextmanager
async def run_worker(count, before_call):
    harnesses, transport = {f"g{number}": TaskHarness() for number in range(count)}, ScriptedTransport(before_call)
    backend = InMemoryBackend(
        {name: (harness.broker, harness.database) for name, harness in harnesses.items()}, transport
    )
    worker, stop = Worker(list(harnesses), SETTINGS, backend, VirtualRuntime(transport)), asyncio.Event()
    task = asyncio.create_task(worker.run(stop))
    await wait_until(lambda: all(metrics.at_rest for metrics in worker.metrics.values()), timeout_s=600)
    yield worker, harnesses
    stop.set()
    await task


async def count_idle_calls(graph_count):
    calls = Counter()

    async def count_call(name):
        calls[name] += 1

    async with run_worker(graph_count, count_call) as (worker, harnesses):
        calls.clear()
        await asyncio.sleep(20)
        total = calls.total()
        harnesses["g0"].send_events(*generate_path_graph(4))
        await wait_until(lambda: worker.metrics["g0"].event_count, timeout_s=0.3)  # an event ends an idle poll
    return total


@use_virtual_time
async def test_ten_times_the_idle_graphs_make_no_more_calls():
    assert 0 < await count_idle_calls(100) < 1.2 * await count_idle_calls(10)


@use_virtual_time
async def test_concurrent_recoveries_are_limited():
    active_count, max_active_count = 0, 0

    async def delay_fencing(name):
        nonlocal active_count, max_active_count
        if name == "log.fence":
            active_count += 1
            max_active_count = max(max_active_count, active_count)
            await asyncio.sleep(1)
            active_count -= 1

    async with run_worker(40, delay_fencing):
        assert 1 < max_active_count <= 8


class StuckClient:
    def __init__(self):
        self.task = asyncio.create_task(self.stop())

    async def stop(self):
        await asyncio.Event().wait()


@use_virtual_time
async def test_clients_that_close_together_share_one_task_scan():
    open_client, *clients = (StuckClient() for _ in range(200))
    with mock.patch.object(asyncio, "all_tasks", wraps=asyncio.all_tasks) as all_tasks_mock:
        await asyncio.gather(*map(close_client, clients))
    assert all(client.task.cancelled() for client in clients)
    assert not open_client.task.done()
    assert 0 < all_tasks_mock.call_count < 5
