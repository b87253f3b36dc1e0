"""Reads the committed records of a graph's input partitions, merged by record timestamp as in Kafka Streams.

The next record is always the first unread one of the partition where that has the lowest timestamp. So each partition
keeps its order, and the merged order depends only on the records, not on how they were fetched or where a read began.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from operator import attrgetter
from typing import Protocol

import numpy as np
from aiokafka import TopicPartition

from rsm_stream.backends.kafka import workarounds
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.ingest.records import Partition, RecordBatch

_REFETCH_TIMEOUT_S = 0.003
_BACKLOG_FETCH_TIMEOUT_S = 0.1
_MERGED_FETCH_MAX_WAIT_MS = 500
_METADATA_MAX_AGE_MS = 300_000  # an error refreshes the metadata earlier
_MAX_FETCH_BYTES = 2 << 20  # per partition, undecoded; with less, aiokafka can raise RecordTooLargeError
_MAX_BATCH_BYTES = 24 << 20
_MAX_BUFFERED_BYTES = 64 << 20  # decoded records, divided equally among the partitions
_MAX_PARTITION_BUFFERED_BYTES = 16 << 20
_RECORD_OVERHEAD_BYTES = 320  # the Python objects of one decoded record
_MAX_DECODED_RECORD_COUNT = 2_000  # per call of getmany
_YIELD_INTERVAL_BYTES = 4 << 20

_get_offset = attrgetter("offset")


class FetchedRecord(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class PartitionMerger:
    """Buffers fetched records until no partition can still deliver an earlier one.

    Args:
        offsets: The offset at which each partition is read. Equal timestamps go by the order of this mapping.
    """

    def __init__(self, offsets: Mapping[Partition, int]) -> None:
        self.fetch_offsets = dict(offsets)
        self.buffers: dict[Partition, list[FetchedRecord]] = {partition: [] for partition in offsets}
        self.buffered_bytes = dict.fromkeys(offsets, 0)

    @property
    def next_offsets(self) -> dict[Partition, int]:
        """The offset of each partition's first record that is not merged yet."""
        return self.fetch_offsets | {
            partition: records[0].offset for partition, records in self.buffers.items() if records
        }

    def add_records(self, partition: Partition, records: Sequence[FetchedRecord], fetch_offset: int) -> None:
        """Buffer `records`, which are all that `partition` has up to `fetch_offset`."""
        self.buffers[partition] += records
        self.buffered_bytes[partition] += _estimate_size_bytes(records)
        self.fetch_offsets[partition] = fetch_offset

    def merge_into(self, batch: RecordBatch, end_offsets: Mapping[Partition, int], max_record_count: int) -> None:
        """Move records below `end_offsets` to `batch`, until it has `max_record_count` or a partition needs a fetch."""
        record_count = max_record_count - len(batch.values)
        runs = {
            partition: records[: min(record_count, bisect_left(records, end_offsets[partition], key=_get_offset))]
            for partition, records in self.buffers.items()
        }
        incomplete = {partition for partition, end in end_offsets.items() if self.fetch_offsets[partition] < end}
        if any(runs.values()) and all(runs[partition] for partition in incomplete):
            if incomplete and len(runs) > 1:
                # The merge stops at the end of an incomplete run at the latest, so later records need no sorting.
                first_run = min(map(runs.__getitem__, incomplete), key=lambda run: run[-1].timestamp)
                max_timestamp = max(record.timestamp for record in first_run)
                for partition, run in runs.items():
                    runs[partition] = list(takewhile(lambda record: record.timestamp <= max_timestamp, run))
                    if len(runs[partition]) < len(run):
                        incomplete.discard(partition)
            runs = {partition: run for partition, run in runs.items() if run}
            self._merge_runs(batch, runs, incomplete, record_count)
        batch.next_offsets = self.next_offsets
        batch.lag = sum(
            max(end, self.fetch_offsets[partition]) - batch.next_offsets[partition]
            for partition, end in end_offsets.items()
        )

    def _merge_runs(
        self,
        batch: RecordBatch,
        runs: dict[Partition, list[FetchedRecord]],
        incomplete: set[Partition],
        record_count: int,
    ) -> None:
        partitions, run_lengths = list(runs), list(map(len, runs.values()))
        # A stable sort by each run's running maximum equals a merge by the runs' first records.
        sort_keys = [np.maximum.accumulate([record.timestamp for record in run]) for run in runs.values()]
        order = np.concatenate(sort_keys).argsort(kind="stable")
        # An unfetched record may belong directly after the last buffered one of its partition.
        run_ends = np.cumsum(run_lengths)[[partition in incomplete for partition in partitions]]
        order = order[: np.min(order.argsort(kind="stable")[run_ends - 1] + 1, initial=record_count)]

        run_indices = np.repeat(np.arange(len(runs)), run_lengths)[order]
        records = list(map(list(chain.from_iterable(runs.values())).__getitem__, order.tolist()))
        values = [record.value for record in records]
        if None in values:
            indexed = enumerate(records, len(batch.values))
            batch.tombstone_keys |= {
                index: record.key for index, record in indexed if record.value is None and record.key
            }
        batch.values += values
        batch.timestamps_ms += [record.timestamp for record in records]
        batch.offsets += [record.offset for record in records]
        batch.partitions += map(partitions.__getitem__, run_indices.tolist())
        for partition, merged_count in zip(partitions, np.bincount(run_indices, minlength=len(runs)), strict=True):
            buffer = self.buffers[partition]
            if 2 * merged_count > len(buffer):  # estimate the size of the shorter slice only
                self.buffered_bytes[partition] = _estimate_size_bytes(buffer[merged_count:])
            else:
                self.buffered_bytes[partition] -= _estimate_size_bytes(buffer[:merged_count])
            del buffer[:merged_count]


def _estimate_size_bytes(records: Sequence[FetchedRecord]) -> int:
    payload_bytes = sum(len(record.value or b"") + len(record.key or b"") for record in records)
    return payload_bytes + _RECORD_OVERHEAD_BYTES * len(records)


class InputConsumer:
    """Decodes a partition's fetch response only as far as its buffer has capacity, which bounds the memory.

    Args:
        cluster: The cluster to read from.
        offsets: The offset at which each partition is read. Equal timestamps go by the order of this mapping.
    """

    def __init__(self, cluster: KafkaCluster, offsets: Mapping[Partition, int]) -> None:
        self._cluster, self._merger = cluster, PartitionMerger(offsets)
        self._partitions = {TopicPartition(*partition): partition for partition in offsets}
        self._end_offsets = dict(offsets)
        self._is_merging = len(offsets) > 1
        self._capacity_bytes = min(_MAX_BUFFERED_BYTES // len(offsets), _MAX_PARTITION_BUFFERED_BYTES)
        self._mean_record_bytes = dict.fromkeys(offsets, self._capacity_bytes)  # of the records decoded last
        self._bytes_since_yield = 0
        # A fetch returns as soon as it has records, so a long wait only saves requests on an idle graph. But a
        # resumed partition has to wait for the fetch that is in flight to its broker.
        max_wait_ms = _MERGED_FETCH_MAX_WAIT_MS if self._is_merging else int(1000 * cluster.timeout_s / 3)
        options = {
            "isolation_level": "read_committed",
            "consumer_timeout_ms": int(1000 * cluster.timeout_s),  # or an idle fetcher wakes five times a second
            "metadata_max_age_ms": _METADATA_MAX_AGE_MS,
        }
        self._consumer = cluster.create_consumer(
            max_partition_fetch_bytes=_MAX_FETCH_BYTES, fetch_max_wait_ms=max_wait_ms, **options
        )
        # On the same connection, a request for end offsets would wait behind the fetch.
        self._offset_client = cluster.create_consumer(**options) if self._is_merging else self._consumer

    async def start(self) -> None:
        async with self._cluster.enforce_timeout():
            for client in {self._consumer, self._offset_client}:
                await client.start()
            workarounds.disable_partial_fetches(self._consumer)
            self._consumer.assign(list(self._partitions))
            for topic_partition, partition in self._partitions.items():
                self._consumer.seek(topic_partition, self._merger.fetch_offsets[partition])
            await self._request_end_offsets()

    async def poll(self, max_record_count: int, timeout_s: float) -> RecordBatch:
        """Return up to `max_record_count` records, waiting up to `timeout_s` if there is none."""
        batch, size_bytes = RecordBatch(), 0
        async with self._cluster.enforce_timeout(timeout_s):
            # What is prefetched dates from the last poll, and more has arrived while that batch was processed.
            await self._fetch(0)
            await self._fetch(_REFETCH_TIMEOUT_S if any(self._merger.buffers.values()) else timeout_s)
            if self._is_merging and any(self._merger.buffers.values()):
                await self._request_end_offsets()
            else:
                self._update_end_offsets()
            # Combine several fetches of a backlog, since a node is published at most once per batch.
            has_fetched = True
            while True:
                merged_count = len(batch.values)
                self._merger.merge_into(batch, self._end_offsets, max_record_count)
                size_bytes += sum(map(len, filter(None, batch.values[merged_count:])))
                self._pause_partitions()
                is_full = len(batch.values) == max_record_count or size_bytes > _MAX_BATCH_BYTES
                if is_full or not has_fetched or not self._find_lagging_partitions():
                    return batch
                has_fetched = await self._fetch(_BACKLOG_FETCH_TIMEOUT_S)

    async def close(self) -> None:
        await asyncio.gather(*map(workarounds.close_client, {self._consumer, self._offset_client}))

    async def _fetch(self, timeout_s: float) -> bool:
        """Refill the low buffers, waiting up to `timeout_s` for a first record. Return whether there was any."""
        low = [key for key, partition in self._partitions.items() if self._is_buffer_low(partition)]
        has_fetched = bool(timeout_s and low) and await self._decode_records(low, 1, timeout_s)
        for topic_partition in workarounds.get_unread_partitions(self._consumer).intersection(low):
            partition = self._partitions[topic_partition]
            while (free_bytes := self._capacity_bytes - self._merger.buffered_bytes[partition]) > 0:
                record_count = min(free_bytes // self._mean_record_bytes[partition] + 1, _MAX_DECODED_RECORD_COUNT)
                if not await self._decode_records([topic_partition], record_count):
                    break
                has_fetched = True
        self._pause_partitions()
        return has_fetched

    async def _decode_records(self, partitions: list[TopicPartition], record_count: int, timeout_s: float = 0) -> bool:
        """Buffer up to `record_count` records of `partitions`, and return whether there was any."""
        fetched = await self._consumer.getmany(*partitions, timeout_ms=1000 * timeout_s, max_records=record_count)
        for topic_partition in partitions:
            partition, records = self._partitions[topic_partition], fetched.get(topic_partition, ())
            previous_bytes = self._merger.buffered_bytes[partition]
            self._merger.add_records(partition, records, await self._consumer.position(topic_partition))
            if size_bytes := self._merger.buffered_bytes[partition] - previous_bytes:
                self._mean_record_bytes[partition] = size_bytes // len(records)
                self._bytes_since_yield += size_bytes
        if self._bytes_since_yield > _YIELD_INTERVAL_BYTES:  # getmany does not suspend while it has records
            self._bytes_since_yield = 0
            self._pause_partitions()
            await asyncio.sleep(0)
        return bool(fetched)

    def _is_buffer_low(self, partition: Partition) -> bool:
        return self._merger.buffered_bytes[partition] <= self._capacity_bytes // 2

    async def _request_end_offsets(self) -> None:
        """Fetch responses are of different ages, so a merge up to their end offsets could skip an earlier record."""
        end_offsets = await self._offset_client.end_offsets(list(self._partitions))
        self._end_offsets = {partition: end_offsets[key] for key, partition in self._partitions.items()}

    def _update_end_offsets(self) -> None:
        for topic_partition, partition in self._partitions.items():
            last_stable_offset = self._consumer.last_stable_offset(topic_partition) or 0
            self._end_offsets[partition] = max(self._end_offsets[partition], last_stable_offset)

    def _find_lagging_partitions(self) -> set[Partition]:
        return {
            partition for partition, end in self._end_offsets.items() if self._merger.fetch_offsets[partition] < end
        }

    def _pause_partitions(self) -> None:
        """Exclude full buffers from fetches, and meanwhile idle partitions, on which alone a fetch would block."""
        full = {key for key, partition in self._partitions.items() if not self._is_buffer_low(partition)}
        is_excluding = workarounds.allow_fetches_without(self._consumer, full) or bool(full)
        lagging, unread = self._find_lagging_partitions(), workarounds.get_unread_partitions(self._consumer)
        for key, partition in self._partitions.items():
            # aiokafka discards the unread records of a paused partition.
            is_active = not is_excluding or key in unread or (partition in lagging and key not in full)
            (self._consumer.resume if is_active else self._consumer.pause)(key)
