"""The embedded backend: one SQLite file per graph in place of Kafka and Redis, for a single worker."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from rsm_stream.backends.base import GraphTopics, OffsetRange, OutputBatch, TableName, TableWrites, Topology
from rsm_stream.errors import OwnershipLostError, RsmError, UnavailableError
from rsm_stream.ingest.records import Partition, RecordBatch

# The exclusive lock excludes a second process, and a full sync makes an acknowledged event survive a power failure.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA cache_size = -65536;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS fields (tbl TEXT, name BLOB, value BLOB, PRIMARY KEY (tbl, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS events (number INTEGER PRIMARY KEY AUTOINCREMENT, time_ms INTEGER, value BLOB);
CREATE TABLE IF NOT EXISTS rejected (record BLOB);
COMMIT;
"""
_MAX_REJECT_COUNT = 100_000
_MAX_BATCH_BYTES = 8 << 20
_UNLIMITED_LAG_MS = 2**62


class SqliteGraphStore:
    """A graph's `StateStore` and `EventLog`. An event's offset is its number minus 1. It is kept until checkpointed."""

    def __init__(self, path: Path, graph: str, executor: ThreadPoolExecutor) -> None:
        self._path, self._executor = path, executor
        self.topology = Topology(GraphTopics.from_graph_name(graph))
        self._partition = Partition(self.topology.topics.events, 0)
        self._position = 0
        self._events_available = asyncio.Event()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise RsmError(
                f"cannot open {path}: {error}. Stop the other service that uses it, or choose another --data-dir."
            ) from None
        self._end_offset: int = self._db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0]

    async def append_events(self, events: Sequence[bytes]) -> None:
        def insert_events() -> None:
            now_ms = time.time_ns() // 1_000_000
            with self._db:
                self._db.executemany("INSERT INTO events VALUES (NULL, ?, ?)", ((now_ms, event) for event in events))
            self._end_offset += len(events)

        await self._run_transaction(insert_events)
        self._events_available.set()

    def close_database(self) -> None:
        self._db.close()

    # StateStore

    async def require_durability(self) -> None:
        """SQLite evicts nothing."""

    async def get_field(self, table: TableName, name: bytes) -> bytes | None:
        return await self._run_transaction(self._select_field, table, name)

    async def scan_table(self, table: TableName) -> AsyncIterator[dict[bytes, bytes]]:
        query, start = "SELECT name, value FROM fields WHERE tbl = ? AND name >= ? ORDER BY name LIMIT 20000", b""
        while rows := await self._execute_query(query, table, start):
            yield dict(rows)
            start = rows[-1][0] + b"\0"  # the smallest name after this page

    async def write_changes(
        self, writes: TableWrites, expected: Mapping[bytes, bytes | None], clear: Sequence[TableName] = ()
    ) -> None:
        def write_all() -> None:
            if any(self._select_field("meta", name) != value for name, value in expected.items()):
                raise OwnershipLostError(f"{self._path} no longer holds the last checkpoint")
            self._db.executemany("DELETE FROM fields WHERE tbl = ?", ((table,) for table in clear))
            for table, fields in writes.items():
                deleted = ((table, name) for name, value in fields.items() if value is None)
                updated = ((table, name, value) for name, value in fields.items() if value is not None)
                self._db.executemany("DELETE FROM fields WHERE tbl = ? AND name = ?", deleted)
                self._db.executemany("REPLACE INTO fields VALUES (?, ?, ?)", updated)

        await self._run_transaction(write_all)

    # EventLog. Predictions are read from the store, so there is no topic to publish to or to reconcile.

    async def fence_producers(self) -> None:
        """The exclusive file lock already excludes other producers."""

    async def fetch_input_ranges(self) -> dict[Partition, OffsetRange]:
        ((start,),) = await self._execute_query("SELECT min(number) - 1 FROM events")
        return {self._partition: OffsetRange(self._end_offset if start is None else start, self._end_offset)}

    async def is_only_compacted(self, topic: str) -> bool:
        return False

    async def fetch_record_digest(self, partition: Partition, offset: int) -> int | None:
        return None

    async def seek(self, offsets: Mapping[Partition, int]) -> None:
        self._position = offsets[self._partition]

    async def poll(self, max_record_count: int, timeout_s: float) -> RecordBatch:
        self._events_available.clear()
        if self._position == self._end_offset:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._events_available.wait(), timeout_s)
        batch = (
            await self._run_transaction(self._read_events, max_record_count)
            if self._position < self._end_offset
            else RecordBatch()
        )
        self._position += len(batch.values)
        batch.next_offsets, batch.lag = {self._partition: self._position}, self._end_offset - self._position
        return batch

    async def fetch_output_end_offsets(self) -> list[int]:
        return []

    async def fetch_compaction_lag_ms(self) -> int:
        return _UNLIMITED_LAG_MS

    async def read_output_keys(self, start_offsets: Sequence[int], end_offsets: Sequence[int]) -> set[bytes]:
        return set()

    async def publish_batch(self, output: OutputBatch) -> dict[int, int]:
        def insert_rejects() -> None:
            self._db.executemany("INSERT INTO rejected VALUES (?)", ((record,) for record in output.rejects))
            delete_oldest = "DELETE FROM rejected WHERE rowid <= (SELECT max(rowid) FROM rejected) - ?"
            self._db.execute(delete_oldest, (_MAX_REJECT_COUNT,))

        if output.rejects:
            await self._run_transaction(insert_rejects)
        return {}

    async def acknowledge_offsets(self, offsets: Mapping[Partition, int]) -> None:
        await self._execute_query("DELETE FROM events WHERE number <= ?", offsets[self._partition])

    async def close(self) -> None:
        """The connection outlives a task; `close_database` closes it."""

    def _select_field(self, table: TableName, name: bytes) -> bytes | None:
        row = self._db.execute("SELECT value FROM fields WHERE tbl = ? AND name = ?", (table, name)).fetchone()
        return None if row is None else bytes(row[0])

    def _read_events(self, max_record_count: int) -> RecordBatch:
        batch, size_bytes = RecordBatch(), 0
        query = "SELECT time_ms, value FROM events WHERE number > ? ORDER BY number LIMIT ?"
        for time_ms, value in self._db.execute(query, (self._position, max_record_count)):
            batch.timestamps_ms.append(time_ms)
            batch.values.append(value)
            if (size_bytes := size_bytes + len(value)) > _MAX_BATCH_BYTES:
                break
        batch.offsets = list(range(self._position, self._position + len(batch.values)))
        batch.partitions = [self._partition] * len(batch.values)
        return batch

    async def _execute_query(self, query: str, *parameters: object) -> list[Any]:
        return await self._run_transaction(lambda: self._db.execute(query, parameters).fetchall())

    async def _run_transaction[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        def run() -> Result:
            with self._db:
                return function(*arguments)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, run)
        except sqlite3.Error as error:
            raise UnavailableError(f"{self._path}: {error}") from None


class SqliteBackend:
    """A `Backend` with one file in `data_directory` for each of `graphs`."""

    def __init__(self, data_directory: Path, graphs: Sequence[str]) -> None:
        self._executor = ThreadPoolExecutor(1, "sqlite")
        self._stores = {
            graph: SqliteGraphStore(data_directory / f"{graph}.sqlite", graph, self._executor) for graph in graphs
        }

    def get_state_store(self, graph: str) -> SqliteGraphStore:
        return self._stores[graph]

    get_event_log = get_state_store

    async def watch_assignments(self) -> AsyncIterator[frozenset[str]]:
        yield frozenset(self._stores)
        await asyncio.Event().wait()

    async def confirm_assignment(self, graph: str) -> None:
        """There is no other worker."""

    async def check_health(self) -> None:
        """There is no server."""

    async def send_events(self, graph: str, events: Sequence[bytes]) -> None:
        await self._stores[graph].append_events(events)

    async def close(self) -> None:
        self._executor.shutdown()
        for store in self._stores.values():
            store.close_database()
