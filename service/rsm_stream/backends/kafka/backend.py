"""The backend of Kafka and Redis, and the topics that it assigns to each graph."""

import logging
from collections.abc import AsyncIterator, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from rsm_stream.backends.base import TOPICS_FIELD, GraphTopics, StateStore, Topology
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.event_log import EventSender, KafkaEventLog
from rsm_stream.backends.kafka.group import GroupMembership
from rsm_stream.backends.redis import RedisClient, RedisStore
from rsm_stream.errors import RsmError
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.ingest.deserializer import SourceDeserializer
from rsm_stream.settings import (
    ConnectionSettings,
    ServiceSettings,
    Source,
    TopicName,
    parse_duration_s,
    to_name_sequence,
)

log = logging.getLogger(__name__)


class KafkaRedisBackend:
    """A `Backend` on the servers of `connections`, with the topics and the consumer group of `settings`."""

    def __init__(self, connections: ConnectionSettings, settings: ServiceSettings) -> None:
        if connections.kafka is None or connections.redis is None:
            raise RsmError(
                "give both --kafka and --redis, such as --kafka 127.0.0.1:9092 --redis redis://127.0.0.1:6379"
            )
        self._topologies = build_validated_topologies(connections.graph, settings)
        self._cluster = KafkaCluster(connections)
        self._redis = RedisClient(connections.redis, connections.io_timeout_s)
        self._membership = GroupMembership(
            self._cluster, {graph: topology.topics for graph, topology in self._topologies.items()}, settings
        )
        self._sender = EventSender(self._cluster)

    def get_state_store(self, graph: str) -> RedisStore:
        return RedisStore(self._redis, graph)

    def get_event_log(self, graph: str) -> KafkaEventLog:
        read_topics = partial(read_stored_topics, self.get_state_store(graph))
        return KafkaEventLog(
            self._cluster, graph, self._topologies[graph], read_topics, self._membership.acknowledge_offsets
        )

    def watch_assignments(self) -> AsyncIterator[frozenset[str]]:
        return self._membership.watch_assignments()

    async def confirm_assignment(self, graph: str) -> None:
        await self._membership.confirm_assignment(graph)

    async def check_health(self) -> None:
        await self._redis.require_primary()
        await self._redis.require_no_eviction()
        await self._cluster.ping()

    async def send_events(self, graph: str, events: Sequence[bytes]) -> None:
        await self._sender.send_events(graph, events)

    async def close(self) -> None:
        await self._sender.close()
        await self._cluster.close()
        self._redis.close()


def build_topology(graph: str, settings: ServiceSettings) -> Topology:
    events = GraphTopics.from_graph_name(graph).events
    sources = [
        replace(source, decoder=source.decoder or settings.decoder)
        for source in _get_sources(settings) or [Source(topic=events)]
        if not source.graph or graph in to_name_sequence(source.graph)
    ]
    topics = GraphTopics(
        events,
        settings.predictions_topic.replace("{graph}", graph),
        settings.rejected_topic.replace("{graph}", graph),
        tuple(source.topic for source in sources if source.topic != events),
    )
    return Topology(topics, sources, parse_duration_s(settings.deletion_ttl))


def build_validated_topologies(graphs: Sequence[str], settings: ServiceSettings) -> dict[str, Topology]:
    """Return the topology of each of `graphs`. Raise `RsmError` if the topics or sources in `settings` are invalid."""
    if len(graphs) > 1 and (unassigned := [source.topic for source in _get_sources(settings) if not source.graph]):
        raise RsmError(f'with several graphs, say which reads {unassigned[0]}: add graph = "NAME" to its [[source]].')
    topologies = {graph: build_topology(graph, settings) for graph in graphs}
    if len({topology.topics.predictions for topology in topologies.values()}) < len(graphs):
        raise RsmError("each graph needs a predictions topic of its own: put {graph} in --predictions-topic.")
    for source in _get_sources(settings):
        if source.graph and not set(to_name_sequence(source.graph)) & set(graphs):
            log.warning("not reading %s: it is for a graph that this worker does not have", source.topic)
    for graph, (topics, sources, _) in topologies.items():
        for source in sources:
            SourceDeserializer(source, EventDecoder())  # checks the rules, and imports the decoder
        names = [topics.predictions, topics.rejected, topics.events, *topics.sources]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise RsmError(f"graph {graph} names the topic {repeated[0]} twice. Give each topic one use.")
        try:
            msgspec.convert(names, list[TopicName])
        except msgspec.ValidationError:
            raise RsmError(
                "--predictions-topic and --rejected-topic take up to 249 letters, digits, dots, dashes and "
                "underscores, and {graph} for the graph's name."
            ) from None
    return topologies


async def read_stored_topics(store: StateStore) -> GraphTopics | None:
    """Return the topics that the graph's last task stored, which the operator commands use."""
    try:
        return msgspec.json.decode(await store.get_field("meta", TOPICS_FIELD) or b"null", type=GraphTopics | None)
    except msgspec.DecodeError:
        return None  # the next task rewrites it


def _get_sources(settings: ServiceSettings) -> list[Source]:
    return [Source(topic=source) if isinstance(source, str) else source for source in settings.source]
