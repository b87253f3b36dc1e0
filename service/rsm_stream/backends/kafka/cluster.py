"""The handle of one Kafka cluster: creates its clients, and applies a timeout to every call.

With a broker down, aiokafka's own calls can hang.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors

from rsm_stream import limits
from rsm_stream.backends.kafka.connector import BrokerConnection, BrokerConnector
from rsm_stream.backends.kafka.workarounds import AdminClient, FailoverClient, close_client, patch_aiokafka
from rsm_stream.errors import NonRetriableError, OwnershipLostError, UnavailableError
from rsm_stream.settings import ConnectionSettings

_MAX_BATCH_BYTES = limits.MAX_EVENT_BYTES // 2  # well inside a broker's default limit
_UNKNOWN_LIMIT_BATCH_BYTES = 64 << 10
_AUTHORIZATION_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)


class MessageSizeLimits:
    """Each topic's `max.message.bytes`, which limits a whole record batch and not only one record."""

    def __init__(self) -> None:
        self._configured_bytes: dict[str, int | None] = {}
        self._reduced_bytes: dict[str, int] = {}

    def set_configured_limit(self, topic: str, limit_bytes: int | None) -> None:
        """`limit_bytes` is None if the topic's configuration cannot be read."""
        if limit_bytes != self._configured_bytes.get(topic):
            self._reduced_bytes.pop(topic, None)
        self._configured_bytes[topic] = limit_bytes

    def get_configured_limit(self, topic: str) -> int | None:
        return self._configured_bytes.get(topic)

    def get_batch_limit(self, topic: str) -> int:
        limit_bytes = self._configured_bytes.get(topic) or _UNKNOWN_LIMIT_BATCH_BYTES
        return min(limit_bytes, self._reduced_bytes.get(topic, limit_bytes), _MAX_BATCH_BYTES)

    def reduce_batch_limit(self, topic: str, refused_bytes: int) -> None:
        """Halve the batch size that the broker refused, so that retries converge on a limit that cannot be read."""
        self._reduced_bytes[topic] = min(self.get_batch_limit(topic), refused_bytes // 2)


class KafkaCluster:
    """Creates clients with the addresses, credentials and `io_timeout_s` of `connections`."""

    def __init__(self, connections: ConnectionSettings) -> None:
        patch_aiokafka()
        self._connector = BrokerConnector(connections)
        self.name, self.timeout_s = self._connector.name, connections.io_timeout_s
        self.size_limits = MessageSizeLimits()
        self._options = self._connector.options
        self._ping_connection: BrokerConnection | None = None

    def create_consumer(self, **options: Any) -> AIOKafkaConsumer:
        # By default, an offset out of range would silently jump to the end.
        defaults = {"auto_offset_reset": "none", "enable_auto_commit": False, "metadata_max_age_ms": 10_000}
        consumer = AIOKafkaConsumer(**(self._options | defaults | options))
        FailoverClient.install(consumer, self._connector)
        return consumer

    def create_producer(self, transactional_id: str | None = None) -> AIOKafkaProducer:
        producer = AIOKafkaProducer(**self._options, enable_idempotence=True, transactional_id=transactional_id)
        FailoverClient.install(producer, self._connector)
        return producer

    @asynccontextmanager
    async def open_admin_client(self) -> AsyncIterator[AdminClient]:
        admin = AdminClient(**self._options)
        FailoverClient.install(admin, self._connector)
        try:
            async with self.enforce_timeout():
                await admin.start()
                yield admin
        finally:
            await close_client(admin)

    async def ping(self) -> None:
        """Succeeds if any broker responds. Keeps its connection, since a login costs far more than the request."""
        existing, self._ping_connection = self._ping_connection, None
        broker = await self._connector.connect(existing)
        await self.close()  # the connection of a concurrent call
        self._ping_connection = broker

    async def close(self) -> None:
        broker, self._ping_connection = self._ping_connection, None
        if broker is not None:
            broker.connection.close()

    @asynccontextmanager
    async def enforce_timeout(self, extra_s: float = 0) -> AsyncIterator[None]:
        """Limit the enclosed calls to `timeout_s` plus `extra_s`, and translate their errors to `RsmError`s."""
        try:
            async with asyncio.timeout(self.timeout_s + extra_s):
                yield
        except TimeoutError:
            raise UnavailableError(f"{self.name} did not answer within {self.timeout_s:g} s") from None
        except asyncio.CancelledError:
            # aiokafka propagates the cancellation of its own tasks, which would silently end the caller's.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise UnavailableError(f"a call to {self.name} was cancelled by the client library") from None
        except (errors.KafkaConnectionError, errors.NodeNotReadyError) as error:
            raise UnavailableError(f"a broker of {self.name} is unreachable: {error}") from None
        except _AUTHORIZATION_ERRORS as error:
            raise NonRetriableError(
                f"{self.name} denied access: {error}. docs/security.md lists the rights needed."
            ) from None
        except errors.ProducerFenced:
            raise OwnershipLostError("another worker took the graph, or a Kafka transaction timed out") from None
        except (errors.KafkaError, OSError) as error:
            raise UnavailableError(f"{self.name}: {error!r}") from None
