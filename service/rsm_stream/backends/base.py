"""The storage and messaging interfaces of a worker. Kafka with Redis implements them, and so does SQLite."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from rsm_stream.ingest.records import Partition, RecordBatch
from rsm_stream.settings import Source

# Fields of the meta table: the last task's topics, and the topic that `synced_output_offsets` refers to.
TOPICS_FIELD, SYNCED_TOPIC_FIELD = b"topics", b"marked_topic"

TableName = Literal[
    "meta", "model", "nodes", "labels", "edges", "edge_types", "predictions", "window", "deletions", "origins"
]
TableWrites = dict[TableName, dict[bytes, bytes | None]]  # None deletes the field


class GraphTopics(NamedTuple):
    events: str
    predictions: str
    rejected: str
    sources: tuple[str, ...] = ()  # external topics, which are only read

    @classmethod
    def from_graph_name(cls, graph: str) -> GraphTopics:
        return cls(f"{graph}.events", f"{graph}.predictions", f"{graph}.rejected")


class Topology(NamedTuple):
    """A graph's topics, and how they are read."""

    topics: GraphTopics
    sources: Sequence[Source] = ()
    deletion_ttl_s: float = 0


class OffsetRange(NamedTuple):
    """The offsets that a partition still holds."""

    start: int
    end: int


@dataclass
class OutputBatch:
    """The records of one transaction."""

    keys: list[bytes] = field(default_factory=list)
    predictions: list[bytes | None] = field(default_factory=list)  # None is a tombstone
    rejects: list[bytes] = field(default_factory=list)


class StateStore(Protocol):
    """One graph's key-value tables."""

    async def require_durability(self) -> None:
        """Raise NonRetriableError if the store is configured to evict data."""

    async def get_field(self, table: TableName, name: bytes) -> bytes | None: ...

    def scan_table(self, table: TableName) -> AsyncIterator[dict[bytes, bytes]]:
        """Yield all fields of `table`, in pages. A field may be repeated."""

    async def write_changes(
        self, writes: TableWrites, expected: Mapping[bytes, bytes | None], clear: Sequence[TableName] = ()
    ) -> None:
        """Atomically empty the tables in `clear` and apply `writes`, if the meta table has the `expected` values.

        Raises OwnershipLostError if it does not. After any other error the write may or may not have happened.
        """


class EventLog(Protocol):
    """One graph's topics, for the lifetime of one task."""

    topology: Topology

    async def fence_producers(self) -> None:
        """Become the only producer of the output topics. After this returns, no earlier producer can commit."""

    async def fetch_input_ranges(self) -> dict[Partition, OffsetRange]: ...

    async def is_only_compacted(self, topic: str) -> bool:
        """Return whether only compaction deletes from `topic`, so that a start offset above 0 loses no key."""

    async def fetch_record_digest(self, partition: Partition, offset: int) -> int | None:
        """Return `compute_record_digest` of the record at `offset`, or None if there is none."""

    async def seek(self, offsets: Mapping[Partition, int]) -> None:
        """Read from `offsets`. Records with equal timestamps are merged in the order of its partitions."""

    async def poll(self, max_record_count: int, timeout_s: float) -> RecordBatch:
        """Return up to `max_record_count` committed records in timestamp order. Wait `timeout_s` if there is none."""

    async def fetch_output_end_offsets(self) -> list[int]:
        """Return the end offset of each partition of the predictions topic."""

    async def fetch_compaction_lag_ms(self) -> int:
        """Return the minimum age at which the predictions topic compacts a record."""

    async def read_output_keys(self, start_offsets: Sequence[int], end_offsets: Sequence[int]) -> set[bytes]:
        """Return the keys of the predictions in these offset ranges, one per partition, committed or not."""

    async def publish_batch(self, output: OutputBatch) -> dict[int, int]:
        """Send `output` in one transaction. Return the offset after the last prediction of each partition written."""

    async def acknowledge_offsets(self, offsets: Mapping[Partition, int]) -> None:
        """Report that `offsets` are checkpointed. Correctness does not depend on the report's delivery."""

    async def close(self) -> None: ...


class Backend(Protocol):
    """The servers that a worker runs on."""

    def get_state_store(self, graph: str) -> StateStore: ...

    def get_event_log(self, graph: str) -> EventLog: ...

    def watch_assignments(self) -> AsyncIterator[frozenset[str]]:
        """Yield the graphs assigned to this worker after each rebalance. After an error, call it again."""

    async def confirm_assignment(self, graph: str) -> None:
        """Raise unless `graph` is still assigned to this worker, which may have missed a rebalance while suspended."""

    async def check_health(self) -> None:
        """Raise unless every server responds."""

    async def send_events(self, graph: str, events: Sequence[bytes]) -> None:
        """Append `events` to the events topic of `graph`, and return once they are durable."""

    async def close(self) -> None: ...
