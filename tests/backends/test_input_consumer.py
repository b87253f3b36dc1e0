"""The input consumer's memory bound, on compressed backlogs in a real broker."""

import asyncio
from itertools import pairwise

import pytest

from polling import TIMEOUT_S
from rsm_stream.backends.kafka import consumer
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.ingest.records import Partition
from rsm_stream.settings import ConnectionSettings
from service.broker import BrokerClient

RECORD_COUNT, MAX_BUFFERED_BYTES = 40_000, 1 << 20
RECORD_BYTES = 100 + consumer._RECORD_OVERHEAD_BYTES
START_MS = 1_700_000_000_000


@pytest.mark.parametrize(
    "choose_partition",
    [
        lambda index: 0,
        lambda index: index % 20,
        lambda index: index // 2000,
        lambda index: 0 if index % 50 else index % 7,
    ],
    ids=["single", "interleaved", "sequential", "skewed"],
)
@pytest.mark.parametrize("idle_partition_count", [0, 2])
def test_a_backlog_is_read_in_order_within_the_buffer_limit(
    kafka, graph_name, monkeypatch, choose_partition, idle_partition_count
):
    monkeypatch.setattr(consumer, "_MAX_BUFFERED_BYTES", MAX_BUFFERED_BYTES)
    monkeypatch.setattr(consumer, "_YIELD_INTERVAL_BYTES", 200 * RECORD_BYTES)
    monkeypatch.setattr(consumer, "_MAX_DECODED_RECORD_COUNT", 100)
    monkeypatch.setattr(consumer, "_MAX_FETCH_BYTES", 16 << 10)  # several fetches per partition
    # A fetch of the idle partitions alone would now block the backlog past the test's timeout.
    monkeypatch.setattr(consumer, "_MERGED_FETCH_MAX_WAIT_MS", 25_000)
    partition_count = max(map(choose_partition, range(RECORD_COUNT))) + 1 + idle_partition_count
    broker = BrokerClient(kafka.address)
    broker.create_topic(graph_name, partition_count, {"retention.ms": "-1"})
    producer = broker.create_producer({"compression.type": "gzip", "batch.num.messages": 500})
    expected = [b"%0100d" % index for index in range(RECORD_COUNT)]
    for index, value in enumerate(expected):
        producer.produce(graph_name, value, partition=choose_partition(index), timestamp=START_MS + index)
    assert producer.flush(TIMEOUT_S) == 0
    values, buffered_counts, decoded_counts = [], [], []

    async def sample_each_loop_iteration(merger):
        while True:
            buffered_counts.append(sum(map(len, merger.buffers.values())))
            decoded_counts.append(sum(merger.fetch_offsets.values()))
            await asyncio.sleep(0)

    async def read_backlog():
        offsets = {Partition(graph_name, number): 0 for number in range(partition_count)}
        reader = consumer.InputConsumer(KafkaCluster(ConnectionSettings(kafka=kafka.address)), offsets)
        sampler = asyncio.create_task(sample_each_loop_iteration(reader._merger))
        try:
            await reader.start()
            async with asyncio.timeout(20):
                while len(values) < RECORD_COUNT:
                    values.extend((await reader.poll(700, 0.1)).values)
        finally:
            sampler.cancel()
            await reader.close()

    asyncio.run(read_backlog())
    assert values == expected
    assert max(buffered_counts) <= MAX_BUFFERED_BYTES // RECORD_BYTES + partition_count
    assert max(later - earlier for earlier, later in pairwise(decoded_counts)) <= 200 + 100
