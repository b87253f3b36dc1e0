"""A graph's tables as Redis hashes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rsm_stream.backends.base import TableName, TableWrites
from rsm_stream.errors import NonRetriableError, OwnershipLostError, RsmError, UnavailableError

_FIELDS_PER_COMMAND = 5_000
_THREAD_COUNT = 16


class _CommandPacker:
    """redis-py's default packer inspects each argument in Python, which costs a fifth of the time of a backlog."""

    def pack(self, name: str | bytes, *arguments: Any) -> list[bytes]:
        return [hiredis.pack_command((*name.split(), *arguments))]


class RedisClient:
    """Runs the blocking client on threads: it packs commands in C, and the async one does not."""

    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("the start of the password would be taken for the host and port")
            # A retried transaction can apply twice, so every failure goes to the caller.
            self.client = redis.Redis.from_url(
                url,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=timeout_s,
                socket_connect_timeout=min(timeout_s, 5),
                command_packer=_CommandPacker(),
            )
            self.client.connection_pool.make_connection()  # checks the URL's options, and does not connect
        except ValueError, TypeError, redis.RedisError:
            # The library's message could quote part of a password.
            raise RsmError(
                "--redis is not a URL such as redis://HOST:PORT or rediss://USER:PASSWORD@HOST:PORT/0. "
                "Percent-encode any punctuation in the password."
            ) from None
        options = self.client.connection_pool.connection_kwargs
        address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.name, self.timeout_s = f"Redis at {address}", timeout_s
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "redis")

    async def run_command[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)
        except redis.AuthenticationError:
            raise NonRetriableError(f"{self.name} did not accept the user name and password in --redis.") from None
        except redis.exceptions.NoPermissionError:
            raise NonRetriableError(
                f"{self.name} denied a command to the user in --redis. docs/security.md lists the rights it needs."
            ) from None
        except redis.OutOfMemoryError:
            raise UnavailableError(f"{self.name} is out of memory. Raise its maxmemory.") from None
        except redis.WatchError:
            raise OwnershipLostError(f"{self.name} reports that the graph changed, or the connection broke") from None
        except redis.ReadOnlyError, redis.exceptions.MasterDownError:
            self._reset_connections()
            raise self._build_replica_error() from None
        except (redis.RedisError, OSError) as error:
            self._reset_connections()  # or each pooled connection to a dead primary would time out in turn
            if "CERTIFICATE_VERIFY_FAILED" in str(error) and isinstance(error, redis.ConnectionError):
                raise NonRetriableError(
                    f"cannot trust the certificate of {self.name}. Add ?ssl_ca_certs=FILE with its CA to --redis, "
                    "and use a host name that the certificate has."
                ) from None
            # For a failed transaction the library puts the command, with users' data, before the cause.
            cause = str(error).rpartition("caused error: ")[2]
            is_unreachable = isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.InvalidResponse)
            advice = ". Check that it is up, and the address and TLS scheme in --redis." if is_unreachable else ""
            raise UnavailableError(f"{self.name}: {cause[:200].rstrip('.')}{advice}") from None

    async def require_primary(self) -> None:
        replication: Any = await self.run_command(self.client.info, "replication")
        if replication.get("role") == "slave":
            self._reset_connections()
            raise self._build_replica_error()

    async def require_no_eviction(self) -> None:
        memory: Any = await self.run_command(self.client.info, "memory")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy")) != "noeviction":
            raise NonRetriableError(
                f"{self.name} has maxmemory-policy {policy}, so it may discard graph state when it fills. "
                "Set 'maxmemory-policy noeviction' in its configuration, or give --redis another server."
            )

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.client.close()

    def _reset_connections(self) -> None:
        """After a failover, only a new connection follows the proxy or the DNS name to the new primary."""
        self.client.connection_pool.update_active_connections_for_reconnect()
        self.client.connection_pool.disconnect(inuse_connections=False)

    def _build_replica_error(self) -> UnavailableError:
        return UnavailableError(f"{self.name} is a replica. Reconnecting until --redis leads to a primary.")


class RedisStore:
    """A `StateStore` on `server`, with the hash `rsm:{graph}:table` for each table."""

    def __init__(self, server: RedisClient, graph: str) -> None:
        self._server, self._client = server, server.client
        self._prefix = f"rsm:{{{graph}}}:"

    async def require_durability(self) -> None:
        await self._server.require_no_eviction()

    async def get_field(self, table: TableName, name: bytes) -> bytes | None:
        try:
            # The socket timeout does not cover the wait for a thread, and any number of lookups may be queued.
            async with asyncio.timeout(self._server.timeout_s):
                value: Any = await self._server.run_command(self._client.hget, self._prefix + table, name)
        except TimeoutError:
            raise UnavailableError(f"{self._server.name} did not answer within {self._server.timeout_s:g} s") from None
        return value  # type: ignore[no-any-return]

    async def scan_table(self, table: TableName) -> AsyncIterator[dict[bytes, bytes]]:
        cursor = None
        while cursor != 0:
            page: Any = await self._server.run_command(
                self._client.hscan, self._prefix + table, cursor or 0, None, 20_000
            )
            cursor, fields = page
            if fields:
                yield fields

    async def write_changes(
        self, writes: TableWrites, expected: Mapping[bytes, bytes | None], clear: Sequence[TableName] = ()
    ) -> None:
        await self._server.run_command(self._execute_transaction, writes, expected, clear)

    def _execute_transaction(
        self, writes: TableWrites, expected: Mapping[bytes, bytes | None], clear: Sequence[TableName]
    ) -> None:
        with self._client.pipeline() as transaction:
            if expected:
                transaction.watch(self._prefix + "meta")  # type: ignore[no-untyped-call]
                if transaction.hmget(self._prefix + "meta", list(expected)) != list(expected.values()):
                    raise OwnershipLostError("another worker took the graph, or Redis lost its last writes")
                transaction.multi()
            for table in clear:
                transaction.unlink(self._prefix + table)
            for table, fields in writes.items():
                deleted = [name for name, value in fields.items() if value is None] if None in fields.values() else []
                updated = (field for field in fields.items() if field[1] is not None) if deleted else fields.items()
                for command, arguments in (("HDEL", iter(deleted)), ("HSET", chain.from_iterable(updated))):
                    while chunk := list(islice(arguments, 2 * _FIELDS_PER_COMMAND)):
                        transaction.execute_command(command, self._prefix + table, *chunk)  # type: ignore[no-untyped-call]
            transaction.execute()
