"""In-memory models of Redis and Kafka for one graph, including lost writes, retention and compaction."""

import asyncio
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rsm_stream.errors import OwnershipLostError
from simulation.clock import get_time_ms


class InMemoryDatabase:
    def __init__(self):
        self.tables = defaultdict(dict)
        self.history = []  # the tables before each write

    def write(self, writes, expected, clear=()):
        if not self.has_expected_meta(expected):
            raise OwnershipLostError("the meta table does not have the expected values")
        self.history.append(self.tables)
        self.tables = self.tables.copy()
        for table in clear:
            self.tables[table] = {}
        for table, fields in writes.items():
            merged = self.tables[table] | fields
            self.tables[table] = {name: value for name, value in merged.items() if value is not None}

    def has_expected_meta(self, expected):
        return all(self.tables["meta"].get(name) == value for name, value in expected.items())

    def lose_writes(self, count):
        for _ in range(min(count, len(self.history))):
            self.tables = self.history.pop()


@dataclass(eq=False)
class Transaction:
    state: str = "open"
    partitions: list = field(default_factory=list)

    def end(self, state):
        if self.state == "open":
            self.state = state
            for partition in self.partitions:
                partition.end_offset += 1  # the marker


_NO_TRANSACTION = Transaction("committed")


class Record(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    timestamp: int
    transaction: Transaction

    @property
    def is_committed(self):
        return self.transaction.state == "committed"


class PartitionLog:
    def __init__(self):
        self.start_offset = self.end_offset = 0
        self.records = []
        self.history = []  # every record, whatever compaction has dropped

    def append(self, key, value, transaction=_NO_TRANSACTION, timestamp=None):
        if transaction is not _NO_TRANSACTION and self not in transaction.partitions:
            transaction.partitions.append(self)
        record = Record(self.end_offset, key, value, timestamp or get_time_ms(), transaction)
        self.records.append(record)
        self.history.append(record)
        self.end_offset += 1
        return record.offset

    def read_range(self, start, end):
        return [record for record in self.records if start <= record.offset < end]

    @property
    def last_stable_offset(self):
        """A reader of committed records stops at the first open transaction."""
        return next((record.offset for record in self.records if record.transaction.state == "open"), self.end_offset)

    def delete_records_before(self, offset):
        self.start_offset, self.records = offset, self.read_range(offset, self.end_offset)

    def compact(self, up_to_ms):
        """Of the records that are old enough, keep only each key's last committed one, unless it is a tombstone."""
        old = [record for record in self.read_range(0, self.last_stable_offset) if record.timestamp <= up_to_ms]
        last = {record.key: record for record in old if record.is_committed}
        kept = [record for record in old if last.get(record.key) is record and record.value is not None]
        self.records = kept + self.records[len(old) :]


class InMemoryBroker:
    def __init__(self, input_partitions=1, output_partitions=1, uncompacted_ms=3_600_000):
        self.events = [PartitionLog() for _ in range(input_partitions)]
        self.source_topics, self.compacted_topics = {}, set()  # source_topics: name -> partitions
        self.sources, self.deletion_ttl_s, self.topic_overrides = [], 3600, {}  # the next task's settings
        self.predictions = [PartitionLog() for _ in range(output_partitions)]
        self.rejected = PartitionLog()
        self.uncompacted_ms = uncompacted_ms
        self.records_available = asyncio.Event()
        self._epoch = 0
        self._transactions = []

    def add_source(self, source, partitions=1):
        self.sources = [*self.sources, source]
        self.source_topics.setdefault(source.topic, [PartitionLog() for _ in range(partitions)])

    def send(self, values, partition=0, outcome=None, topic=None, key=None, timestamp=None):
        """Append events, in a transaction if it is given an `outcome`. Returns their offsets."""
        transaction = Transaction() if outcome else _NO_TRANSACTION
        log = (self.source_topics[topic] if topic else self.events)[partition]
        offsets = [log.append(key, value, transaction, timestamp) for value in values]
        transaction.end(outcome)
        self.records_available.set()
        return offsets

    def init_producer(self):
        self.abort_open_transactions()
        self._epoch += 1
        return self._epoch

    def abort_open_transactions(self):
        while self._transactions:
            self._transactions.pop().end("aborted")

    def check_epoch(self, epoch):
        if epoch != self._epoch:
            raise OwnershipLostError("the producer is fenced")

    def produce(self, epoch, transaction, messages):
        """Append (key, value) pairs; those with no key are rejects. Returns the end of each partition written."""
        self.check_epoch(epoch)
        self._transactions.append(transaction)
        ends = {}
        for key, value in messages:
            if key is None:
                self.rejected.append(key, value, transaction)
            else:
                number = zlib.crc32(key) % len(self.predictions)
                ends[number] = self.predictions[number].append(key, value, transaction) + 1
        return ends

    def commit(self, epoch, transaction):
        self.check_epoch(epoch)
        transaction.end("committed")

    def compact(self):
        for partition in self.predictions:
            partition.compact(get_time_ms() - self.uncompacted_ms)

    def read_latest_predictions(self):
        """Return the last committed value of each key, without tombstones."""
        records = (
            record for partition in self.predictions for record in partition.read_range(0, partition.last_stable_offset)
        )
        latest = {record.key: record.value for record in records if record.is_committed}
        return {key: value for key, value in latest.items() if value is not None}
