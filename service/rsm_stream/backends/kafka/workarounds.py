"""Every patch of aiokafka, and every use of its private attributes. Check each when upgrading aiokafka."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cache, partial
from typing import Any

import aiokafka.admin.client
import aiokafka.client
import aiokafka.producer.sender
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.protocol.metadata import MetadataRequest

from rsm_stream.backends.kafka.connector import BrokerConnector
from rsm_stream.errors import NonRetriableError

type _TasksByInstanceId = dict[int, list[asyncio.Task[Any]]]

_MAX_IDLE_MS = 540_000  # aiokafka's default
_COMPONENT_ATTRIBUTES = ("client", "_client", "_coordinator", "_fetcher", "_sender", "_message_accumulator")
_MAX_CANCEL_ATTEMPTS = 10  # some aiokafka tasks treat the first cancellation as a request to finish their work
_close_tasks: set[asyncio.Task[None]] = set()
_pending_task_scans: dict[asyncio.AbstractEventLoop, asyncio.Task[_TasksByInstanceId]] = {}


@cache
def patch_aiokafka() -> None:
    """Apply the module-level patches, once per process. aiokafka has no option for any of them."""
    # Otherwise a metadata request makes the broker create a missing topic, with defaults under which events expire.
    aiokafka.client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)
    aiokafka.admin.client.MetadataRequest = aiokafka.client.MetadataRequest
    # The retry delay after CONCURRENT_TRANSACTIONS. The default of 20 ms would limit the commit rate.
    aiokafka.producer.sender.BACKOFF_OVERRIDE = 0.002
    # aiokafka continues a call that has timed out here, and asyncio would log its failure with a traceback.
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))
    )


class AdminClient(AIOKafkaAdminClient):  # type: ignore[misc]
    async def _send_to_controller(self, request: Any) -> Any:
        """Send CreateTopics to the connected broker, which forwards it in KRaft mode.

        The metadata's controller is then only a random broker, and aiokafka would wait for it even if it is dead.
        """
        response = await self._send_request(request)
        if any(code == errors.NotControllerError.errno for _, code, *_ in response.topic_errors):
            return await super()._send_to_controller(request)  # ZooKeeper mode
        return response


class FailoverClient(AIOKafkaClient):  # type: ignore[misc]
    """The network layer of a consumer, producer or admin client, bootstrapped by a `BrokerConnector`."""

    _connector: BrokerConnector

    @classmethod
    def install(cls, client: Any, connector: BrokerConnector) -> None:
        """Convert the network layer of `client` in place: aiokafka's constructors accept neither it nor its class."""
        network = client.client if isinstance(client, AIOKafkaProducer) else client._client
        network.__class__, network._connector = cls, connector

    async def bootstrap(self) -> None:
        broker = await self._connector.connect(max_idle_ms=_MAX_IDLE_MS)
        # Unlike aiokafka, keep the connection: this broker is known to respond.
        broker.connection._on_close_cb = self._on_connection_closed
        self._conns[broker.node_ids.get(broker.address), ConnectionGroup.DEFAULT] = broker.connection
        self.cluster.update_metadata(broker.metadata)
        self._sync_task = asyncio.create_task(self._md_synchronizer())

    def get_random_node(self) -> Any:
        """Prefer a connected broker. A dead one stays in the metadata until its session has expired."""
        connected = [
            node_id
            for (node_id, _), connection in self._conns.items()
            if connection.connected() and self.cluster.broker_metadata(node_id)
        ]
        return random.choice(connected) if connected else super().get_random_node()

    async def _get_conn(self, node_id: Any, **options: Any) -> Any:
        try:
            if broker := self.cluster.broker_metadata(node_id):
                self._connector.check_host(broker.host)  # it may have joined after the bootstrap
            async with asyncio.timeout(self._connector.connect_timeout_s):
                return await super()._get_conn(node_id, **options)
        except TimeoutError, NonRetriableError:
            self.force_metadata_update()  # as aiokafka does after any other failure to connect
            return None


def is_transactional_producer(producer: AIOKafkaProducer) -> bool:
    return producer._txn_manager.transactional_id is not None


async def refresh_metadata(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> None:
    """Refresh the metadata of `topics`. The public calls refresh either every topic of the cluster or none."""
    for topic in topics:
        consumer._client.add_topic(topic)
    await consumer._client.force_metadata_update()


def disable_partial_fetches(consumer: AIOKafkaConsumer) -> None:
    """Send no fetch to a broker while one of its partitions has unread records.

    By default aiokafka leaves such a partition out after 100 ms. That fetch would wait on the idle partitions alone,
    and block the connection for `fetch_max_wait_ms`.
    """
    consumer._fetcher._prefetch_backoff = 1e9


def allow_fetches_without(consumer: AIOKafkaConsumer, partitions: Container[TopicPartition]) -> bool:
    """Exempt the unread records of `partitions` from `disable_partial_fetches`. Return whether any are exempt now."""
    fetcher = consumer._fetcher
    for partition, response in fetcher._records.items():
        if response._backoff and partition in partitions:
            response._backoff = 0
            fetcher._notify(fetcher._wait_consume_future)
    return not all(response._backoff for response in fetcher._records.values())


def get_unread_partitions(consumer: AIOKafkaConsumer) -> set[TopicPartition]:
    """Return the partitions with a fetch response that `getmany` has not read to its end."""
    return set(consumer._fetcher._records)


async def close_client(client: Any, grace_s: float = 0.1) -> None:
    """Free the tasks and sockets of a consumer, producer or admin client, even if the caller is cancelled.

    aiokafka's own `stop`, which gets `grace_s` to finish, can hang in an outage, raise CancelledError or leak tasks.
    """
    close_task = asyncio.create_task(_stop_or_abort(client, grace_s))
    _close_tasks.add(close_task)
    close_task.add_done_callback(_close_tasks.discard)
    await asyncio.shield(close_task)


async def _stop_or_abort(client: Any, grace_s: float) -> None:
    is_admin = isinstance(client, AIOKafkaAdminClient)
    stop_task = asyncio.create_task(client.close() if is_admin else client.stop())
    stop_task.add_done_callback(_discard_exception)
    await asyncio.wait([stop_task], timeout=grace_s)
    components = [client, *filter(None, (getattr(client, name, None) for name in _COMPONENT_ATTRIBUTES))]
    # The scan covers the tasks of every graph. An admin client has one task, which a successful close ends.
    is_closed = is_admin and stop_task.done() and not stop_task.cancelled() and stop_task.exception() is None
    for _ in range(0 if is_closed else _MAX_CANCEL_ATTEMPTS):
        if not (tasks := await _find_tasks(components)):
            break
        for task in tasks:
            task.add_done_callback(_discard_exception)
            task.cancel()
        await asyncio.wait(tasks, timeout=0.05)
    for component in components:
        for connection in getattr(component, "_conns", {}).values():
            if connection._writer is not None:
                connection._writer.transport.abort()  # a close would wait to send what is buffered
            connection.close()


async def _find_tasks(components: list[object]) -> set[asyncio.Task[Any]]:
    """Return the tasks that run a method of one of `components`. aiokafka keeps no reference to most.

    Clients that close together share one scan, or shutdown would be quadratic in the graph count.
    """
    if (loop := asyncio.get_running_loop()) not in _pending_task_scans or _pending_task_scans[loop].cancelled():
        _pending_task_scans[loop] = loop.create_task(_scan_tasks())
    tasks_by_id = await asyncio.shield(_pending_task_scans[loop])
    return {task for component in components for task in tasks_by_id.get(id(component), ())}


async def _scan_tasks() -> _TasksByInstanceId:
    del _pending_task_scans[asyncio.get_running_loop()]
    tasks_by_id: _TasksByInstanceId = defaultdict(list)
    for task in asyncio.all_tasks():
        for frame in task.get_stack(limit=1):
            tasks_by_id[id(frame.f_locals.get("self"))].append(task)
    return tasks_by_id


def _discard_exception(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()  # or asyncio logs it
