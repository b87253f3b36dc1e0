"""Contract tests for every StateStore and EventLog, which also validate the simulation's in-memory servers."""

import asyncio
import functools
from contextlib import asynccontextmanager
from typing import NamedTuple

import pytest
from aiokafka import AIOKafkaProducer

from rsm_stream.backends.base import OffsetRange, OutputBatch
from rsm_stream.backends.kafka.backend import KafkaRedisBackend
from rsm_stream.backends.redis import RedisClient, RedisStore
from rsm_stream.backends.sqlite import SqliteBackend
from rsm_stream.errors import OwnershipLostError
from rsm_stream.ingest.records import Partition, RecordBatch, compute_record_digest
from rsm_stream.settings import ConnectionSettings, ServiceSettings
from simulation.adapters import InMemoryBackend, Transport
from simulation.servers import InMemoryBroker, InMemoryDatabase, Transaction

for_each_store = pytest.mark.parametrize("backend_name", ["memory", "redis", "sqlite"])
for_each_log = pytest.mark.parametrize("backend_name", ["memory", "kafka", "sqlite"])
for_each_log_with_topics = pytest.mark.parametrize("backend_name", ["memory", "kafka"])


class BackendHarness:
    """A backend with one graph, and methods that write to its topics as external clients do."""

    def __init__(self, backend, graph):
        self.backend, self.graph, self.partition = backend, graph, Partition(f"{graph}.events", 0)
        self.clients = []

    async def open_fenced_log(self):
        self.clients.append(log := self.backend.get_event_log(self.graph))
        await log.fence_producers()
        return log

    async def send_events(self, *events):
        await self.backend.send_events(self.graph, events)

    async def close(self):
        for client in self.clients:
            await client.close()
        await self.backend.close()


class MemoryHarness(BackendHarness):
    def __init__(self, graph):
        self._broker = InMemoryBroker()
        super().__init__(InMemoryBackend({graph: (self._broker, InMemoryDatabase())}, Transport()), graph)

    async def send_in_transaction(self, event, outcome):
        self._broker.send([event], outcome=outcome)

    async def leave_transaction_open(self, key):
        self._broker.produce(self._broker.init_producer(), Transaction(), [(key, b"unfinished")])


class KafkaHarness(BackendHarness):
    def __init__(self, graph, address, url):
        self._address = address
        super().__init__(
            KafkaRedisBackend(ConnectionSettings(graph=(graph,), kafka=address, redis=url), ServiceSettings()), graph
        )

    async def send_in_transaction(self, event, outcome):
        async with self._begin_transaction(f"producer.{self.graph}") as producer:
            await producer.send_and_wait(self.partition.topic, event)
            await (producer.commit_transaction() if outcome == "committed" else producer.abort_transaction())

    async def leave_transaction_open(self, key):
        async with self._begin_transaction(f"rsm-stream.{self.graph}") as producer:
            await producer.send_and_wait(f"{self.graph}.predictions", b"unfinished", key)

    @asynccontextmanager
    async def _begin_transaction(self, name):
        async with AIOKafkaProducer(bootstrap_servers=self._address, transactional_id=name) as producer:
            await producer.begin_transaction()
            yield producer


class RedisOnlyBackend(NamedTuple):
    server: RedisClient

    def get_state_store(self, graph):
        return RedisStore(self.server, graph)

    async def close(self):
        self.server.close()


@pytest.fixture
def create_harness(backend_name, graph_name, tmp_path, request):
    if backend_name == "memory":
        return lambda: MemoryHarness(graph_name)
    if backend_name == "sqlite":
        return lambda: BackendHarness(SqliteBackend(tmp_path, [graph_name]), graph_name)
    url = request.getfixturevalue("redis_server").url
    if backend_name == "redis":
        return lambda: BackendHarness(RedisOnlyBackend(RedisClient(url, 30)), graph_name)
    return functools.partial(KafkaHarness, graph_name, request.getfixturevalue("kafka").address, url)


def use_harness(test):
    def run(create_harness):
        async def run_and_close():
            harness = create_harness()
            try:
                await test(harness)
            finally:
                await harness.close()

        asyncio.run(run_and_close())

    return run


def use_store(test):
    return for_each_store(use_harness(lambda harness: test(harness.backend.get_state_store(harness.graph))))


async def read_table(store, table):
    return {name: value async for page in store.scan_table(table) for name, value in page.items()}


async def read_until(log, end, max_record_count=100):
    """Return all records below the offset `end` as one batch."""
    combined = RecordBatch()
    async with asyncio.timeout(60):
        while list(combined.next_offsets.values()) != [end]:
            batch = await log.poll(max_record_count, 0.1)
            assert len(batch.values) <= max_record_count
            for name in ("values", "offsets", "timestamps_ms", "partitions"):
                getattr(combined, name).extend(getattr(batch, name))
            combined.next_offsets, combined.lag = batch.next_offsets, batch.lag
    return combined


async def wait_for_end_offsets(log, expected):
    """A transaction's marker is written a moment after its commit returns."""
    async with asyncio.timeout(60):
        while (ends := await log.fetch_output_end_offsets()) < expected:
            await asyncio.sleep(0.02)
    return ends


@use_store
async def test_a_new_store_is_durable_and_empty(store):
    await store.require_durability()
    assert await store.get_field("meta", b"owner") is None
    assert [page async for page in store.scan_table("nodes")] == []


@use_store
async def test_a_write_sets_replaces_and_deletes_fields_table_by_table(store):
    await store.write_changes({"nodes": {b"a": b"1", b"b": b"2", b"\x00\xff": b""}, "labels": {b"a": b"x"}}, {})
    await store.write_changes({"nodes": {b"a": b"3", b"b": None, b"absent": None}, "edges": {}}, {})
    assert await read_table(store, "nodes") == {b"a": b"3", b"\x00\xff": b""}
    assert await store.get_field("labels", b"a") == b"x"


@use_store
async def test_a_write_applies_only_if_all_expected_values_match(store):
    await store.write_changes({"meta": {b"owner": b"me"}, "labels": {b"a": b"x"}}, {b"owner": None})
    for expected in ({b"owner": b"you"}, {b"owner": None}, {b"owner": b"me", b"checkpoint": b"1"}):
        with pytest.raises(OwnershipLostError):
            await store.write_changes({"nodes": {b"a": b"1"}}, expected, clear=["labels"])
    assert (await read_table(store, "nodes"), await read_table(store, "labels")) == ({}, {b"a": b"x"})
    await store.write_changes({"nodes": {b"a": b"1"}}, {b"owner": b"me", b"checkpoint": None})
    assert await store.get_field("nodes", b"a") == b"1"


@use_store
async def test_exactly_one_of_concurrent_conditional_writes_succeeds(store):
    writes = [store.write_changes({"meta": {b"owner": b"%d" % writer}}, {b"owner": None}) for writer in range(8)]
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert sum(isinstance(outcome, OwnershipLostError) for outcome in outcomes) == 7
    assert await store.get_field("meta", b"owner") == b"%d" % outcomes.index(None)


@use_store
async def test_clearing_comes_before_the_fields_of_the_same_write(store):
    await store.write_changes({"nodes": {b"old": b"1"}, "labels": {b"kept": b"x"}}, {})
    await store.write_changes({"nodes": {b"new": b"2"}}, {}, clear=["nodes", "edges"])
    assert (await read_table(store, "nodes"), await read_table(store, "labels")) == ({b"new": b"2"}, {b"kept": b"x"})


@use_store
async def test_a_scan_gives_all_of_a_large_table(store):
    fields = {b"%d" % number: b"%d" % -number for number in range(45_000)}
    await store.write_changes({"edges": fields}, {})
    assert await read_table(store, "edges") == fields


@for_each_log
@use_harness
async def test_poll_returns_events_in_order_from_the_seek_offset(harness):
    log = await harness.open_fenced_log()
    assert await log.fetch_input_ranges() == {harness.partition: OffsetRange(0, 0)}
    await harness.send_events(b"0", b"1", b"2", b"3", b"4")
    assert await log.fetch_input_ranges() == {harness.partition: OffsetRange(0, 5)}
    await log.seek({harness.partition: 1})
    first = await read_until(log, 2, max_record_count=1)
    rest = await read_until(log, 5, max_record_count=2)
    assert (first.values, first.lag) == ([b"1"], 3)
    assert (rest.values, rest.offsets, rest.lag) == ([b"2", b"3", b"4"], [2, 3, 4], 0)
    assert rest.partitions == [harness.partition] * 3


@for_each_log
@use_harness
async def test_an_empty_poll_keeps_its_offset_and_a_later_event_arrives(harness):
    log = await harness.open_fenced_log()
    await log.seek({harness.partition: 0})
    assert await log.poll(10, 0.05) == RecordBatch(next_offsets={harness.partition: 0})
    batch, _ = await asyncio.gather(read_until(log, 1), harness.send_events(b"late"))
    assert batch.values == [b"late"]


@for_each_log
@use_harness
async def test_a_new_task_rereads_unacknowledged_events(harness):
    log = await harness.open_fenced_log()
    await harness.send_events(b"0", b"1")
    await log.seek({harness.partition: 0})
    await read_until(log, 2)
    await log.acknowledge_offsets({harness.partition: 1})
    successor = await harness.open_fenced_log()
    await successor.seek({harness.partition: 1})
    assert (await read_until(successor, 2)).values == [b"1"]


@for_each_log_with_topics
@use_harness
async def test_aborted_events_and_markers_take_offsets_and_are_not_read(harness):
    log = await harness.open_fenced_log()
    await harness.send_in_transaction(b"aborted", "aborted")
    await harness.send_in_transaction(b"committed", "committed")
    await log.seek({harness.partition: 0})
    batch = await read_until(log, 4)
    assert (batch.values, batch.offsets, batch.lag) == ([b"committed"], [2], 0)
    assert await log.fetch_record_digest(harness.partition, 2) == compute_record_digest(
        b"committed", batch.timestamps_ms[0]
    )
    assert await log.fetch_record_digest(harness.partition, 1) is None


@for_each_log_with_topics
@use_harness
async def test_publishing_returns_the_offset_before_its_marker(harness):
    log = await harness.open_fenced_log()
    assert (await log.fetch_output_end_offsets(), await log.fetch_compaction_lag_ms()) == ([0], 3_600_000)
    assert await log.publish_batch(OutputBatch([b"a", b"b"], [b"1", b"2"])) == {0: 2}
    assert await log.publish_batch(OutputBatch(rejects=[b"bad"])) == {}
    assert await log.publish_batch(OutputBatch([b"a", b"c", b"c"], [None, None, b"3"])) == {0: 6}
    assert await wait_for_end_offsets(log, [7]) == [7]
    assert await log.read_latest_predictions() == {b"b": b"2", b"c": b"3"}
    assert await log.read_output_keys([1], [4]) == {b"b", b"a"}
    assert await log.read_output_keys([6], [7]) == set()


@for_each_log_with_topics
@use_harness
async def test_a_fenced_producer_cannot_publish(harness):
    old = await harness.open_fenced_log()
    await old.publish_batch(OutputBatch([b"a"], [b"before"]))
    new = await harness.open_fenced_log()
    with pytest.raises(OwnershipLostError):
        await old.publish_batch(OutputBatch([b"a"], [b"after"]))
    assert await new.fetch_output_end_offsets() == [2]
    assert await new.read_latest_predictions() == {b"a": b"before"}


@for_each_log_with_topics
@use_harness
async def test_fencing_aborts_an_open_transaction_and_its_keys_stay_readable(harness):
    await harness.open_fenced_log()
    await harness.leave_transaction_open(b"uncommitted")
    log = await harness.open_fenced_log()
    assert await log.fetch_output_end_offsets() == [2]
    assert await log.read_output_keys([0], [2]) == {b"uncommitted"}
    assert await log.read_latest_predictions() == {}
