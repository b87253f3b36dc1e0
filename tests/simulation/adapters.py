"""The backend interfaces on the in-memory servers. Every call goes through a `Transport`, which can inject faults."""

import asyncio
import random
from contextlib import suppress
from functools import partial

from rsm_stream.backends.base import GraphTopics, OffsetRange, Topology
from rsm_stream.backends.kafka.consumer import PartitionMerger
from rsm_stream.ingest.records import Partition, RecordBatch, compute_record_digest
from simulation.clock import get_time_ms
from simulation.servers import Transaction


class Transport:
    """A worker's connection to the servers, without faults."""

    def __init__(self, rng=None):
        self.rng = rng or random.Random(0)

    async def call(self, name, effect):
        await asyncio.sleep(0.001)
        return effect()

    def choose_chunk_size(self, count):
        """Return how many of `count` items are transferred in one call."""
        return count

    def get_fit_duration_s(self):
        return 0.01

    async def confirm_ownership(self):
        await self.call("log.confirm", lambda: None)


class InMemoryStateStore:
    def __init__(self, database, transport):
        self._database, self._transport = database, transport

    async def require_durability(self):
        await self._transport.call("store.check", lambda: None)

    async def get_field(self, table, name):
        return await self._transport.call("store.get", lambda: self._database.tables[table].get(name))

    async def scan_table(self, table):
        """Like HSCAN: in any order, with repeats, and each page read at a different time."""
        seen, remaining_count = set(), True

        def read_page():
            fields = self._database.tables[table]
            names = sorted(fields.keys() - seen)
            self._transport.rng.shuffle(names)
            page_names = names[: self._transport.choose_chunk_size(len(names))]
            repeated = sorted(fields.keys() & seen)[: self._transport.rng.randrange(3)]
            return {name: fields[name] for name in page_names + repeated}, len(names) - len(page_names)

        while remaining_count:
            page, remaining_count = await self._transport.call("store.scan", read_page)
            seen.update(page)
            if page:
                yield page

    async def write_changes(self, writes, expected, clear=()):
        await self._transport.call("store.write", partial(self._database.write, writes, expected, clear))


class InMemoryEventLog:
    def __init__(self, broker, graph, transport):
        self._broker, self._transport = broker, transport
        source_topics = tuple(source.topic for source in broker.sources)
        topics = GraphTopics.from_graph_name(graph)._replace(sources=source_topics, **broker.topic_overrides)
        self.topology = Topology(topics, broker.sources, broker.deletion_ttl_s)
        self._epoch = None
        self._merger = None

    async def fence_producers(self):
        self._epoch = await self._transport.call("log.fence", self._broker.init_producer)

    async def fetch_input_ranges(self):
        def get_ranges():
            return {
                partition: OffsetRange(log.start_offset, log.end_offset)
                for partition, log in self._get_input_logs().items()
            }

        return await self._transport.call("log.input_spans", get_ranges)

    async def is_only_compacted(self, topic):
        return await self._transport.call("log.keeps_every_key", lambda: topic in self._broker.compacted_topics)

    async def fetch_record_digest(self, partition, offset):
        read = partial(self._get_input_logs()[partition].read_range, offset, offset + 1)
        records = await self._transport.call("log.digest_at", read)
        return compute_record_digest(records[0].value, records[0].timestamp) if records else None

    async def seek(self, offsets):
        await self._transport.call("log.seek", lambda: None)
        self._merger = PartitionMerger(offsets)

    async def poll(self, max_record_count, timeout_s):
        if timeout_s and not self._get_lag():
            self._broker.records_available.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._broker.records_available.wait()
        return await self._transport.call("log.poll", partial(self._fetch, max_record_count))

    async def fetch_output_end_offsets(self):
        return await self._transport.call(
            "log.output_ends", lambda: [log.end_offset for log in self._broker.predictions]
        )

    async def fetch_compaction_lag_ms(self):
        return await self._transport.call("log.uncompacted_ms", lambda: self._broker.uncompacted_ms)

    async def read_output_keys(self, start_offsets, end_offsets):
        def read_keys():
            ranges = zip(self._broker.predictions, start_offsets, end_offsets, strict=True)
            return {record.key for log, start, end in ranges for record in log.read_range(start, end)}

        return await self._transport.call("log.keys_between", read_keys)

    async def read_latest_predictions(self):
        return await self._transport.call("log.latest_predictions", self._broker.read_latest_predictions)

    async def publish_batch(self, output):
        transaction, ends = Transaction(), {}
        unsent = [*zip(output.keys, output.predictions, strict=True), *((None, r) for r in output.rejects)]
        while unsent:
            count = self._transport.choose_chunk_size(len(unsent))
            send = partial(self._broker.produce, self._epoch, transaction, unsent[:count])
            ends |= await self._transport.call("log.send", send)
            del unsent[:count]
        await self._transport.call("log.commit", partial(self._broker.commit, self._epoch, transaction))
        return ends

    async def acknowledge_offsets(self, offsets):
        await self._transport.call("log.acknowledge", lambda: None)

    async def close(self):
        """An open transaction stays open, as it does when the broker cannot be reached."""

    def _get_input_logs(self):
        own_topics = {self.topology.topics.events: self._broker.events}
        topics = own_topics | {topic: self._broker.source_topics[topic] for topic in self.topology.topics.sources}
        return {Partition(topic, number): log for topic, logs in topics.items() for number, log in enumerate(logs)}

    def _get_end_offsets(self):
        return {partition: self._get_input_logs()[partition].last_stable_offset for partition in self._merger.buffers}

    def _get_lag(self):
        return sum(self._get_end_offsets().values()) - sum(self._merger.next_offsets.values())

    def _fetch(self, max_record_count):
        """Fetch any number of records from each partition, as Kafka may, and merge them as production does."""
        for partition, offset in self._merger.fetch_offsets.items():
            log = self._get_input_logs()[partition]
            available = [record for record in log.read_range(offset, log.last_stable_offset) if record.is_committed]
            fetched = available[: self._transport.choose_chunk_size(len(available) + 1) - 1]
            next_offset = log.last_stable_offset if len(fetched) == len(available) else available[len(fetched)].offset
            self._merger.add_records(partition, fetched, next_offset)
        batch = RecordBatch()
        self._merger.merge_into(batch, self._get_end_offsets(), max_record_count)
        return batch


class InMemoryBackend:
    def __init__(self, servers, transport):
        self._servers, self._transport = servers, transport  # graph -> (broker, database)

    def get_state_store(self, graph):
        return InMemoryStateStore(self._servers[graph][1], self._transport)

    def get_event_log(self, graph):
        return InMemoryEventLog(self._servers[graph][0], graph, self._transport)

    async def watch_assignments(self):
        yield frozenset(self._servers)
        await asyncio.Event().wait()

    async def confirm_assignment(self, graph):
        await self._transport.confirm_ownership()

    async def check_health(self):
        await self._transport.call("store.ping", lambda: None)

    async def send_events(self, graph, events):
        await self._transport.call("log.append", partial(self._servers[graph][0].send, events))

    async def close(self):
        """It holds no connection."""


class VirtualRuntime:
    """Computes on the loop's own thread, taking virtual time."""

    def __init__(self, transport):
        self._transport = transport

    def run_compute(self, function, *arguments):
        return self._transport.call("compute", partial(function, *arguments))

    def run_fit(self, function, *arguments):
        async def run_delayed():
            await asyncio.sleep(self._transport.get_fit_duration_s())
            return function(*arguments)

        return asyncio.create_task(run_delayed())

    def get_time_ms(self):
        return get_time_ms()

    def create_fencing_token(self):
        return self._transport.rng.randbytes(8).hex().encode()
