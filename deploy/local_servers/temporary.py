"""Context managers that run servers on free ports, and delete them with their data on exit."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from local_servers.kafka import KafkaSettings, LocalKafka
from local_servers.ports import LOOPBACK, find_free_port
from local_servers.prometheus import LocalPrometheus
from local_servers.redis import LocalRedis, RedisSettings
from local_servers.runners import ProcessRunner, Runner, TemporaryContainerRunner, should_use_docker
from local_servers.server import Server


@contextmanager
def run_temporary_kafka(
    settings: KafkaSettings | None = None, *, native: bool = False, short_lived: bool = True
) -> Iterator[LocalKafka]:
    """Yield a running Kafka. Set `native` if `settings` refer to additional ports or to host files."""
    with _create_temporary_runner(native) as runner:
        kafka = LocalKafka(runner, find_free_port(), find_free_port(), settings, short_lived=short_lived)
        with _run_server(kafka):
            yield kafka


@contextmanager
def run_temporary_kafka_cluster(settings: KafkaSettings | None = None) -> Iterator[list[LocalKafka]]:
    """Run three native brokers, with node ids 1 to 3, that replicate every topic and tolerate the loss of one."""
    controller_ports = {node_id: find_free_port() for node_id in (1, 2, 3)}
    voters = ",".join(f"{node_id}@{LOOPBACK}:{port}" for node_id, port in controller_ports.items())
    shared_settings: KafkaSettings = {
        "controller.quorum.voters": voters,
        "controller.quorum.bootstrap.servers": "",
        # Each node is a controller too. A request forwarded to a suspended one would wait for the default 30 s.
        "controller.socket.timeout.ms": 3000,
        "default.replication.factor": 3,
        "min.insync.replicas": 2,
        "offsets.topic.replication.factor": 3,
        "transaction.state.log.replication.factor": 3,
        "transaction.state.log.min.isr": 2,
        "log.cleaner.dedupe.buffer.size": 4 << 20,  # the default would take half of the heap
        **(settings or {}),
    }
    with ExitStack() as stack:
        brokers = []
        for node_id, controller_port in controller_ports.items():
            runner = stack.enter_context(_create_temporary_runner(native=True))
            node_settings = {**shared_settings, "node.id": node_id}
            broker = LocalKafka(
                runner, find_free_port(), controller_port, node_settings, short_lived=True, max_heap_mb=256
            )
            stack.callback(broker.kill)
            brokers.append(broker)
        with ThreadPoolExecutor() as executor:  # no node is ready before a majority of the quorum runs
            list(executor.map(LocalKafka.start, brokers))
        yield brokers


@contextmanager
def run_temporary_redis(settings: RedisSettings | None = None, *, native: bool = False) -> Iterator[LocalRedis]:
    """Yield a running Redis. Set `native` if `settings` refer to additional ports or to host files."""
    with (
        _create_temporary_runner(native) as runner,
        _run_server(redis := LocalRedis(runner, find_free_port(), settings)),
    ):
        yield redis


@contextmanager
def run_temporary_prometheus(worker_address: str) -> Iterator[LocalPrometheus]:
    with (
        _create_temporary_runner(native=True) as runner,
        _run_server(server := LocalPrometheus(runner, find_free_port(), worker_address)),
    ):
        yield server


@contextmanager
def _create_temporary_runner(native: bool) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="server-", ignore_cleanup_errors=True) as name:
        directory = Path(name).resolve()
        yield ProcessRunner(directory) if native or not should_use_docker() else TemporaryContainerRunner(directory)


@contextmanager
def _run_server(server: Server) -> Iterator[None]:
    try:
        server.start()
        yield
    finally:
        server.kill()  # The data is about to be deleted, so a clean stop would only cost time.
