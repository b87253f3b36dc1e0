"""Opens a TLS or SASL connection to whichever broker responds first.

aiokafka tries addresses in turn, each for the whole request timeout.
"""

import asyncio
import random
import ssl
from asyncio.staggered import staggered_race
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from rsm_stream.errors import NonRetriableError, RsmError, UnavailableError
from rsm_stream.settings import ConnectionSettings, is_loopback

_ATTEMPT_DELAY_S = 0.25  # before the next address is tried in parallel, as in RFC 8305
_MAX_CONNECT_TIMEOUT_S = 10.0  # the Java client's socket.connection.setup.timeout.ms
_TIMEOUT_AFTER_AUTH_ERROR_S = 2.0  # for the other addresses, once a login or a certificate has failed
_LOGIN_ERRORS = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError)

type BrokerAddress = tuple[str, int]


def build_security_options(connections: ConnectionSettings) -> dict[str, Any]:
    """Return aiokafka's TLS and SASL options for `connections`."""
    options: dict[str, Any] = {}
    if connections.kafka_key_file and not connections.kafka_cert_file:
        raise RsmError("--kafka-key-file needs --kafka-cert-file.")
    if uses_tls := _uses_tls(connections):
        try:
            context = options["ssl_context"] = ssl.create_default_context(cafile=connections.kafka_ca_file)
            if connections.kafka_cert_file:
                # With no password at all, OpenSSL would wait for one on the terminal.
                context.load_cert_chain(connections.kafka_cert_file, connections.kafka_key_file, password="")
        except OSError as error:
            raise RsmError(f"cannot load --kafka-ca-file, --kafka-cert-file or --kafka-key-file: {error}") from None
    if (connections.kafka_username is None) != (connections.kafka_password is None):
        raise RsmError("--kafka-username and --kafka-password go together.")
    if connections.kafka_username is None:
        return options | {"security_protocol": "SSL" if uses_tls else "PLAINTEXT"}
    return options | {
        "security_protocol": "SASL_SSL" if uses_tls else "SASL_PLAINTEXT",
        "sasl_mechanism": connections.kafka_sasl_mechanism,
        "sasl_plain_username": connections.kafka_username,
        "sasl_plain_password": connections.kafka_password,
    }


def require_protected_password(connections: ConnectionSettings, host: str) -> None:
    """Refuse a login to `host` that would put the password on the network unencrypted, unless the user opted in."""
    uses_plain = connections.kafka_password is not None and connections.kafka_sasl_mechanism == "PLAIN"
    if uses_plain and not (_uses_tls(connections) or connections.kafka_allow_cleartext_password or is_loopback(host)):
        raise NonRetriableError(
            f"SASL PLAIN without TLS would send --kafka-password unencrypted to {host}. "
            "Set --kafka-tls, or on a trusted network, --kafka-allow-cleartext-password."
        )


def _uses_tls(connections: ConnectionSettings) -> bool:
    return bool(connections.kafka_tls or connections.kafka_ca_file or connections.kafka_cert_file)


class BrokerConnection(NamedTuple):
    connection: AIOKafkaConnection
    metadata: Any  # the broker's response, with no topics

    @property
    def address(self) -> BrokerAddress:
        return self.connection.host, self.connection.port

    @property
    def node_ids(self) -> dict[BrokerAddress, int]:
        """The node id of each live broker, by its advertised address."""
        return {(host, port): node_id for node_id, host, port, *_ in self.metadata.brokers}


class BrokerConnector:
    """Tries the broker that last responded, then the bootstrap addresses, then the other advertised brokers."""

    def __init__(self, connections: ConnectionSettings) -> None:
        self.name = f"Kafka at {connections.kafka}"
        self.connect_timeout_s = min(connections.io_timeout_s, _MAX_CONNECT_TIMEOUT_S)
        self.options = {
            "client_id": "rsm-stream",
            "request_timeout_ms": int(1000 * connections.io_timeout_s),
            **build_security_options(connections),
        }
        self._settings = connections
        self._bootstrap_addresses = self._addresses = _parse_addresses(connections.kafka or "")
        for host, _ in self._addresses:
            self.check_host(host)
        random.shuffle(self._addresses)

    def check_host(self, host: str) -> None:
        require_protected_password(self._settings, host)

    async def connect(self, existing: BrokerConnection | None = None, **options: Any) -> BrokerConnection:
        """Return a connection to an advertised broker that has just responded. `existing` is returned or closed."""
        broker = await self._race_connections(self._addresses, existing, self.name, options)
        advertised = random.sample(list(broker.node_ids), len(broker.node_ids))
        if broker.address not in advertised:  # a load balancer, or another name of a broker
            broker.connection.close()
            names = ", ".join(f"{host}:{port}" for host, port in advertised)
            broker = await self._race_connections(advertised, None, f"{self.name}, which advertises {names}", options)
        self._addresses = list(dict.fromkeys([broker.address, *self._bootstrap_addresses, *advertised]))
        return broker

    async def _race_connections(
        self, addresses: Sequence[BrokerAddress], existing: BrokerConnection | None, name: str, options: dict[str, Any]
    ) -> BrokerConnection:
        opened = [existing.connection] if existing else []
        auth_errors: list[NonRetriableError] = []
        winner: BrokerConnection | None = None

        async def open_connection(host: str, port: int) -> BrokerConnection:
            try:
                opened.append(connection := await create_conn(host, port, **self.options, **options))
            except (*_LOGIN_ERRORS, ssl.SSLCertVerificationError) as error:
                auth_errors.append(self._build_auth_error(error))
                if len(auth_errors) == 1 and not timeout.expired():
                    timeout.reschedule(asyncio.get_running_loop().time() + _TIMEOUT_AFTER_AUTH_ERROR_S)
                raise
            return await _fetch_metadata(connection)

        attempts = [partial(_fetch_metadata, connection) for connection in opened]
        attempts += [partial(open_connection, *address) for address in addresses]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.connect_timeout_s) as timeout:
                    winner, _, _ = await staggered_race(attempts, _ATTEMPT_DELAY_S)
            if winner is None:
                advice = "Check that it is up, the address, and the TLS and SASL settings."
                raise auth_errors[0] if auth_errors else UnavailableError(f"cannot connect to {name}. {advice}")
            for host, _ in winner.node_ids:
                self.check_host(host)
            opened.remove(winner.connection)
            return winner
        finally:
            for connection in opened:
                connection.close()

    def _build_auth_error(self, error: Exception) -> NonRetriableError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return NonRetriableError(
                f"cannot trust the certificate of {self.name} ({error.verify_message}). "
                "Give its CA in --kafka-ca-file, and use a host name that the certificate has."
            )
        return NonRetriableError(
            f"{self.name} did not accept --kafka-username, --kafka-password and --kafka-sasl-mechanism."
        )


async def _fetch_metadata(connection: AIOKafkaConnection) -> BrokerConnection:
    metadata = await connection.send(MetadataRequest([]))
    if not metadata.brokers:
        raise errors.BrokerNotAvailableError
    return BrokerConnection(connection, metadata)


def _parse_addresses(servers: str) -> list[BrokerAddress]:
    addresses = []
    for address in servers.split(","):
        host, _, port = address.strip().rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535 or "/" in host or "@" in host:
            raise RsmError("--kafka takes HOST:PORT, or several with commas between, such as 127.0.0.1:9092.")
        addresses.append((host.strip("[]"), int(port)))
    return addresses
