"""A temporary Kafka and Redis for benchmarks, a bulk producer, and worker memory readings."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from confluent_kafka import Producer

from local_servers import run_temporary_kafka, run_temporary_redis
from processes import WorkerProcess
from service.driver import Deployment, GraphClient


@contextmanager
def run_deployment() -> Iterator[Deployment]:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_temporary_kafka(short_lived=False) as kafka,
        run_temporary_redis() as redis,
    ):
        deployment = Deployment(kafka, redis, Path(directory))
        try:
            yield deployment
        finally:
            with redirect_stdout(None):  # suppresses the workers' logs
                deployment.__exit__()


def produce_lines(deployment: Deployment, graph: GraphClient, lines: Iterable[bytes]) -> None:
    producer = Producer({"bootstrap.servers": deployment.kafka_address, "linger.ms": 20})
    for index, line in enumerate(lines):
        producer.produce(graph.events_topic, line)
        if index % 50_000 == 0:
            producer.flush()
    producer.flush()


def read_memory_mb(worker: WorkerProcess, field: str) -> int:
    lines = Path(f"/proc/{worker.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) // 1024
