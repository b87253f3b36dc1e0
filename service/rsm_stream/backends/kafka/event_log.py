"""Reads and writes a graph's Kafka topics. Records are sent in batches, at a tenth of the cost of single sends."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.partitioner import murmur2
from aiokafka.producer.message_accumulator import BatchBuilder

from rsm_stream.backends.base import GraphTopics, OffsetRange, OutputBatch, Topology
from rsm_stream.backends.kafka import topics, workarounds
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.consumer import InputConsumer
from rsm_stream.errors import RecordTooLargeError, UnavailableError
from rsm_stream.ingest.records import Partition, RecordBatch, compute_record_digest

log = logging.getLogger(__name__)

_NO_COMPRESSION = 0
_BATCH_OVERHEAD_BYTES = 72  # the header of a batch, and the fields of one keyless record under 1 MiB
_TRUNCATED_REASON_CHARACTERS = 100

type AcknowledgeCallback = Callable[[Mapping[Partition, int]], Awaitable[None]]
type StoredTopicsReader = Callable[[], Awaitable[GraphTopics | None]]

_hash_key = lru_cache(1 << 20)(murmur2)


class KafkaEventLog:
    """An `EventLog` on Kafka. Before `fence_producers` it is read-only, and prefers the stored topics to `topology`."""

    def __init__(
        self,
        cluster: KafkaCluster,
        graph: str,
        topology: Topology,
        read_stored_topics: StoredTopicsReader,
        acknowledge: AcknowledgeCallback,
    ):
        self.topology = topology
        self._cluster, self._graph, self._topics = cluster, graph, topology.topics
        self._read_stored_topics, self._acknowledge = read_stored_topics, acknowledge
        self._producer: AIOKafkaProducer | None = None
        self._metadata_client: AIOKafkaConsumer | None = None
        self._consumer: InputConsumer | None = None
        self._output_partition_count = 0

    async def fence_producers(self) -> None:
        self._topics = self.topology.topics
        await topics.prepare_topics(self._cluster, self._topics)
        self._producer = self._cluster.create_producer(transactional_id=f"rsm-stream.{self._graph}")
        async with self._cluster.enforce_timeout():
            await self._producer.start()
            self._output_partition_count = len(await self._producer.partitions_for(self._topics.predictions))

    async def fetch_input_ranges(self) -> dict[Partition, OffsetRange]:
        await self._load_stored_topics()
        async with self._cluster.enforce_timeout():
            client = await self._get_metadata_client()
            partitions = await self._fetch_partitions(self._topics.events, *self._topics.sources)
            starts, ends = await client.beginning_offsets(partitions), await client.end_offsets(partitions)
        return {Partition(*partition): OffsetRange(starts[partition], ends[partition]) for partition in partitions}

    async def is_only_compacted(self, topic: str) -> bool:
        return topic in self._topics.sources and await topics.is_only_compacted(self._cluster, topic)

    async def fetch_record_digest(self, partition: Partition, offset: int) -> int | None:
        async for records in self._read_records("read_uncommitted", TopicPartition(*partition), offset, offset + 1):
            if records[0].offset == offset:
                return compute_record_digest(records[0].value, records[0].timestamp)
        return None

    async def seek(self, offsets: Mapping[Partition, int]) -> None:
        if self._consumer is not None:
            await self._consumer.close()
        self._consumer = InputConsumer(self._cluster, offsets)
        await self._consumer.start()

    async def poll(self, max_record_count: int, timeout_s: float) -> RecordBatch:
        assert self._consumer is not None, "poll() requires seek()"
        return await self._consumer.poll(max_record_count, timeout_s)

    async def fetch_output_end_offsets(self) -> list[int]:
        await self._load_stored_topics()
        async with self._cluster.enforce_timeout():
            partitions = await self._fetch_partitions(self._topics.predictions)
            ends = await (await self._get_metadata_client()).end_offsets(partitions)
        return [ends[partition] for partition in partitions]

    async def find_configuration_problems(self) -> list[str]:
        await self._load_stored_topics()
        return await topics.find_configuration_problems(self._cluster, self._topics)

    async def fetch_compaction_lag_ms(self) -> int:
        return await topics.fetch_compaction_lag_ms(self._cluster, self._topics.predictions)

    async def read_output_keys(self, start_offsets: Sequence[int], end_offsets: Sequence[int]) -> set[bytes]:
        keys: set[bytes] = set()
        for number, (start, end) in enumerate(zip(start_offsets, end_offsets, strict=True)):
            partition = TopicPartition(self._topics.predictions, number)
            async for records in self._read_records("read_uncommitted", partition, start, end):
                keys.update(record.key for record in records if record.key)
        return keys

    async def read_latest_predictions(self) -> dict[bytes, bytes]:
        """Return the last committed value of each key, without tombstones."""
        latest: dict[bytes, bytes | None] = {}
        for number, end in enumerate(await self.fetch_output_end_offsets()):
            async for records in self._read_records(
                "read_committed", TopicPartition(self._topics.predictions, number), 0, end
            ):
                latest.update((record.key, record.value) for record in records)
        return {key: value for key, value in latest.items() if value is not None}

    async def publish_batch(self, output: OutputBatch) -> dict[int, int]:
        assert self._producer is not None, "publish_batch() requires fence_producers()"
        producer, end_offsets = self._producer, {}
        async with self._cluster.enforce_timeout():
            await producer.begin_transaction()
            for number, (keys, values) in self._group_by_partition(output).items():
                end_offsets[number] = await send_records(
                    self._cluster, producer, self._topics.predictions, number, keys, values
                )
            if output.rejects:
                await send_rejects(self._cluster, producer, self._topics.rejected, output.rejects)
            await producer.commit_transaction()
        return end_offsets

    async def acknowledge_offsets(self, offsets: Mapping[Partition, int]) -> None:
        await self._acknowledge(offsets)

    async def close(self) -> None:
        clients = [client for client in (self._metadata_client, self._producer) if client is not None]
        await asyncio.gather(
            *map(workarounds.close_client, clients), *([self._consumer.close()] if self._consumer else [])
        )

    async def _load_stored_topics(self) -> None:
        if self._producer is None:
            self._topics = await self._read_stored_topics() or self._topics

    def _group_by_partition(self, output: OutputBatch) -> Mapping[int, tuple[list[bytes], list[bytes | None]]]:
        if self._output_partition_count == 1:
            return {0: (output.keys, output.predictions)} if output.keys else {}
        groups: dict[int, tuple[list[bytes], list[bytes | None]]] = defaultdict(lambda: ([], []))
        for key, value in zip(output.keys, output.predictions, strict=True):
            keys, values = groups[
                (_hash_key(key) & 0x7FFFFFFF) % self._output_partition_count
            ]  # as Kafka's own clients do
            keys.append(key)
            values.append(value)
        return groups

    async def _get_metadata_client(self) -> AIOKafkaConsumer:
        """Return the client for metadata and offsets, which reads no records."""
        if self._metadata_client is None:
            self._metadata_client = self._cluster.create_consumer(
                consumer_timeout_ms=int(1000 * self._cluster.timeout_s),  # or an idle fetcher wakes five times a second
                metadata_max_age_ms=300_000,  # an error refreshes it, and so does each check of the partitions
            )
            await self._metadata_client.start()
        return self._metadata_client

    async def _fetch_partitions(self, *names: str) -> list[TopicPartition]:
        client = await self._get_metadata_client()
        await workarounds.refresh_metadata(client, names)
        partitions: list[TopicPartition] = []
        for topic in names:
            if not (numbers := client.partitions_for_topic(topic)):
                hint = ", or denies access to it. A source is never created: check its name, or start its producer"
                raise UnavailableError(
                    f"{self._cluster.name} has no topic {topic}{hint if topic in self._topics.sources else ''}"
                )
            partitions += (TopicPartition(topic, number) for number in sorted(numbers))
        return partitions

    async def _read_records(
        self, isolation_level: str, partition: TopicPartition, start: int, end: int
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """Yield the retained records with offsets from `start` to `end`. The timeout applies to each fetch."""
        if start >= end:
            return
        reader = self._cluster.create_consumer(isolation_level=isolation_level, fetch_max_wait_ms=20)
        try:
            async with self._cluster.enforce_timeout():
                await reader.start()
                reader.assign([partition])
                position = max(start, (await reader.beginning_offsets([partition]))[partition])
                reader.seek(partition, position)
            while position < end:
                async with self._cluster.enforce_timeout():
                    records: list[ConsumerRecord] = []
                    while not records and await reader.position(partition) == position:
                        records = (await reader.getmany(timeout_ms=20)).get(partition, [])
                    position = await reader.position(partition)
                if records := [record for record in records if record.offset < end]:
                    yield records
        finally:
            await workarounds.close_client(reader)


async def send_records(
    cluster: KafkaCluster,
    producer: AIOKafkaProducer,
    topic: str,
    partition: int,
    keys: Iterable[bytes | None],
    values: Sequence[bytes | None],
) -> int:
    """Send one or more `values` to `partition`, await every acknowledgement, and return the offset after the last.

    Raises:
        RecordTooLargeError: Before anything is sent, if a record exceeds the topic's known `max.message.bytes`.
    """
    is_transactional = workarounds.is_transactional_producer(producer)
    batches = _build_batches(keys, values, cluster.size_limits.get_batch_limit(topic), is_transactional)
    largest_bytes, limit_bytes = max(batch.size() for batch in batches), cluster.size_limits.get_configured_limit(topic)
    if limit_bytes is not None and largest_bytes > limit_bytes:
        raise RecordTooLargeError(
            f"a record of {largest_bytes:,} bytes exceeds max.message.bytes={limit_bytes} of topic {topic}. "
            "Raise that setting."
        )
    sends = []
    try:
        for batch in batches:
            sends.append(await producer.send_batch(batch, topic, partition=partition))
        # A flush or a commit returns normally after a failed send, so await the send futures.
        acknowledgements = await asyncio.gather(*sends)
    except errors.MessageSizeTooLargeError:
        cluster.size_limits.reduce_batch_limit(topic, largest_bytes)
        raise UnavailableError(
            f"a record batch of {largest_bytes:,} bytes exceeds max.message.bytes of topic {topic}. "
            "If this repeats, raise that setting, or grant DescribeConfigs on the topic so that batches fit it."
        ) from None
    finally:
        for send in sends:
            send.cancel()
    return int(acknowledgements[-1].offset + batches[-1].record_count())


async def send_rejects(cluster: KafkaCluster, producer: AIOKafkaProducer, topic: str, rejects: Sequence[bytes]) -> None:
    """Truncate or log the records that `topic` cannot hold, since a bad event must not block the events after it."""
    max_value_bytes = cluster.size_limits.get_batch_limit(topic) - _BATCH_OVERHEAD_BYTES
    values = [reject if len(reject) <= max_value_bytes else _truncate_reject(reject) for reject in rejects]
    if oversized := [value for value in values if len(value) > max_value_bytes]:
        message = "a reject record was not written (%d in all), since it exceeds max.message.bytes of topic %s: %s"
        log.warning(message, len(oversized), topic, oversized[0].decode())
        values = [value for value in values if len(value) <= max_value_bytes]
    if values:
        await send_records(cluster, producer, topic, 0, repeat(None), values)


def _truncate_reject(reject: bytes) -> bytes:
    """Drop the quoted event, which the record's topic, partition and offset still locate."""
    record = msgspec.json.decode(reject)
    record.pop("event_base64", None)
    reason = record["reason"][:_TRUNCATED_REASON_CHARACTERS]
    return msgspec.json.encode(record | {"reason": reason, "event": "", "truncated": True})


def _build_batches(
    keys: Iterable[bytes | None], values: Sequence[bytes | None], max_batch_bytes: int, is_transactional: bool
) -> list[BatchBuilder]:
    """Only a batch of one record can exceed `max_batch_bytes`. The producer's own builders all have one size."""
    now_ms = time.time_ns() // 1_000_000
    batches = [batch := BatchBuilder(max_batch_bytes, _NO_COMPRESSION, is_transactional=is_transactional)]
    for key, value in zip(keys, values, strict=False):
        # An empty batch accepts a record of any size, so this loops at most once.
        while batch.append(timestamp=now_ms, key=key, value=value) is None:
            batches.append(batch := BatchBuilder(max_batch_bytes, _NO_COMPRESSION, is_transactional=is_transactional))
    return batches


class EventSender:
    """Appends to events topics, always to partition 0, so that events apply in the order sent."""

    def __init__(self, cluster: KafkaCluster) -> None:
        self._cluster = cluster
        self._producer: AIOKafkaProducer | None = None
        self._prepared_graphs: set[str] = set()
        self._lock = asyncio.Lock()

    async def send_events(self, graph: str, events: Sequence[bytes]) -> None:
        async with self._cluster.enforce_timeout(), self._lock:
            if graph not in self._prepared_graphs:
                await topics.prepare_events_topic(self._cluster, graph)
                self._prepared_graphs.add(graph)
            try:
                if self._producer is None:
                    self._producer = self._cluster.create_producer()
                    await self._producer.start()
                if events:
                    await send_records(
                        self._cluster,
                        self._producer,
                        GraphTopics.from_graph_name(graph).events,
                        0,
                        repeat(None),
                        events,
                    )
            except BaseException:
                self._prepared_graphs.discard(graph)  # the topic's configuration may have changed
                await self.close()  # after an outage, a producer's sequence numbers can stay invalid
                raise

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await workarounds.close_client(producer)
