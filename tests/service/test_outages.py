import asyncio
import gc
import logging
import socket
import weakref
from contextlib import contextmanager

import pytest
from aiokafka.client import AIOKafkaClient

from local_servers import find_free_port, run_temporary_kafka, run_temporary_redis
from polling import TIMEOUT_S, wait_until
from processes import run_rsm, to_json_lines
from rsm_stream.backends.base import OutputBatch
from rsm_stream.backends.kafka.backend import KafkaRedisBackend
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.cli.serve import open_worker
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import RsmError, UnavailableError
from rsm_stream.settings import ConnectionSettings, GraphSettings, ServiceSettings
from service.broker import FAST_RESTART_CONFIG
from service.driver import Deployment
from service.streams import generate_events

SHORT_TIMEOUT_FLAGS = ("--io-timeout-s", 2, "--session-timeout-s", 3)


@pytest.fixture(scope="module")
def servers():
    with run_temporary_kafka(FAST_RESTART_CONFIG) as kafka, run_temporary_redis() as redis_server:
        yield {"Kafka": kafka, "Redis": redis_server}


@pytest.fixture
def deployment(servers, tmp_path):
    with Deployment(servers["Kafka"], servers["Redis"], tmp_path) as deployment:
        yield deployment


@contextmanager
def kill_temporarily(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def suspend_temporarily(server):
    return server.suspend_process()


@pytest.mark.parametrize("outage", [kill_temporarily, suspend_temporarily])
@pytest.mark.parametrize("name", ["Kafka", "Redis"])
def test_workers_recover_from_outage_and_handle_sigterm_during_it(servers, deployment, name, outage):
    graph, late_graph = deployment.create_graph(), deployment.create_graph()
    running = deployment.start_worker(graph, flags=SHORT_TIMEOUT_FLAGS)
    long_timeout_worker = deployment.start_worker(
        deployment.create_graph(), flags=["--io-timeout-s", 600]
    ).wait_until_ready()
    running.wait_until_ready()
    graph.send_events(generate_events())
    with outage(servers[name]):
        late_worker = deployment.start_worker(late_graph, flags=SHORT_TIMEOUT_FLAGS)
        for worker in (running, long_timeout_worker, late_worker):
            worker.wait_until_unready(name)
            assert worker.request("/healthz").status == 200
        long_timeout_worker.stop()
        path = f"/v1/graphs/{graph.name}"
        response = running.request(f"{path}/events", "{}") if name == "Kafka" else running.request(f"{path}/nodes/n1")
        assert (response.status, name in response.text) == (503, True)
        wait_until(lambda: running.get_metric("rsm_ownership_failures_total", graph.name), "the ownership to end")
        assert running.get_metric("rsm_at_rest", graph.name) == 0
    for worker, worker_graph in ((running, graph), (late_worker, late_graph)):
        worker.wait_until_ready()
        events = generate_events(seed=1)
        assert worker.request(f"/v1/graphs/{worker_graph.name}/events", to_json_lines(events)).status == 202
        worker_graph.sent_events += events
        worker_graph.assert_consistent()
    assert not any(
        word in worker.log
        for worker in (running, long_timeout_worker, late_worker)
        for word in ("Traceback", "asyncio")
    )


def test_commands_fail_if_servers_are_unreachable():
    unused_address = f"127.0.0.1:{find_free_port()}"
    for command, cause in ((["send", "-"], "Kafka at"), (["status"], "Redis at")):
        result = run_rsm(*command, "--kafka", unused_address, "--redis", f"redis://{unused_address}")
        assert result.returncode == 1
        assert [f"{cause} {unused_address}" in line for line in result.stderr.splitlines()] == [True]


def test_cancellation_inside_kafka_client_raises_unavailable_error():
    async def await_cancelled_future():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        async with KafkaCluster(ConnectionSettings(kafka="127.0.0.1:1")).enforce_timeout():
            await future

    with pytest.raises(UnavailableError):
        asyncio.run(await_cancelled_future())


def count_live_resources():
    """Return the tasks, and the socket and client counts, that a retry could leak in this process."""
    gc.collect()
    objects = gc.get_objects()
    return {
        "tasks": sorted(task.get_coro().__qualname__ for task in asyncio.all_tasks()),
        "sockets": sum(type(instance) is socket.socket and instance.fileno() != -1 for instance in objects),
        "clients": sum(issubclass(type(instance), AIOKafkaClient) for instance in objects),
    }


async def fail_in_every_call(connections, outage):
    """Open every kind of Kafka client, and interrupt each one's calls with `outage`."""
    (name,) = connections.graph
    backend = KafkaRedisBackend(connections, ServiceSettings(group=name, session_timeout_s=3))
    assignments, log = backend.watch_assignments(), backend.get_event_log(name)
    await anext(assignments)
    await log.fence_producers()
    await log.seek(dict.fromkeys(await log.fetch_input_ranges(), 0))
    await log.publish_batch(OutputBatch([b"a"], [b"1"]))
    await backend.send_events(name, [b"{}"])
    with outage:
        for _ in range(2):
            retry = backend.get_event_log(name)
            calls = [
                log.publish_batch(OutputBatch([b"a"], [b"2"])),
                log.fetch_input_ranges(),
                log.read_output_keys([0], [1]),
                backend.send_events(name, [b"{}"]),
                backend.confirm_assignment(name),
                backend.check_health(),
                retry.fence_producers(),
            ]
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert isinstance(results[-1], UnavailableError)
            assert all(isinstance(result, RsmError) for result in results[1:]), results
            await retry.close()
        await asyncio.gather(log.close(), assignments.aclose(), backend.close())


@pytest.mark.parametrize("outage", [kill_temporarily, suspend_temporarily])
def test_failed_calls_terminate_and_leak_no_task_socket_or_client(servers, graph_name, outage, caplog):
    caplog.set_level(logging.CRITICAL, "aiokafka")  # pytest keeps log records, and they refer to the clients
    kafka, redis_server = servers.values()
    connections = ConnectionSettings(graph=(graph_name,), kafka=kafka.address, redis=redis_server.url, io_timeout_s=3)

    async def run_scenario():
        baseline = count_live_resources()
        async with asyncio.timeout(TIMEOUT_S):
            await fail_in_every_call(connections, outage(kafka))
        await asyncio.sleep(0.1)  # a closed transport releases its socket in a later event loop iteration
        assert count_live_resources() == baseline

    asyncio.run(run_scenario())


def test_reloading_a_graph_frees_the_previous_engine(servers, deployment, graph, caplog):
    caplog.set_level(logging.CRITICAL, "rsm_stream")
    connections = ConnectionSettings(graph=(graph.name,), kafka=servers["Kafka"].address, redis=servers["Redis"].url)

    def find_live_engines():
        return weakref.WeakSet(instance for instance in gc.get_objects() if type(instance) is Engine)

    async def run_scenario():
        baseline, stop = find_live_engines(), asyncio.Event()
        service = ServiceSettings(group=graph.name, http="127.0.0.1:0")
        async with open_worker(connections, service, GraphSettings()) as (worker, _):
            running, metrics = asyncio.create_task(worker.run(stop)), worker.metrics[graph.name]
            await asyncio.to_thread(wait_until, lambda: metrics.is_owned, "the graph to run")
            first_engines = find_live_engines() - baseline
            assert len(first_engines) >= 1
            deployment.redis.hset(graph.get_redis_key("meta"), "owner", "another-fencing-token")
            await asyncio.to_thread(
                wait_until, lambda: metrics.failure_count and metrics.is_owned, "the graph to run again"
            )
            await asyncio.to_thread(wait_until, lambda: not first_engines, "the first engine to be freed")
            stop.set()
            await running

    gc.collect()
    gc.disable()  # the service runs the cyclic collector rarely, so reference counting must free the engine
    try:
        asyncio.run(run_scenario())
    finally:
        gc.enable()
