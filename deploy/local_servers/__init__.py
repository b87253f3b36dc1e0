"""Real Kafka and Redis servers on loopback, for development and tests."""

from local_servers.errors import ServerError
from local_servers.kafka import LocalKafka
from local_servers.ports import find_free_port
from local_servers.redis import LocalRedis
from local_servers.temporary import (
    run_temporary_kafka,
    run_temporary_kafka_cluster,
    run_temporary_prometheus,
    run_temporary_redis,
)

__all__ = [
    "LocalKafka",
    "LocalRedis",
    "ServerError",
    "find_free_port",
    "run_temporary_kafka",
    "run_temporary_kafka_cluster",
    "run_temporary_prometheus",
    "run_temporary_redis",
]
