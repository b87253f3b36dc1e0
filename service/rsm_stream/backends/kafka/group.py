"""Assigns graphs to workers through a consumer group. Its members fetch no records: each task has its own consumer."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from rsm_stream.backends.base import GraphTopics
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.topics import create_topics
from rsm_stream.backends.kafka.workarounds import close_client
from rsm_stream.errors import NonRetriableError, OwnershipLostError, RsmError
from rsm_stream.ingest.records import Partition
from rsm_stream.settings import ServiceSettings

_COMMIT_INTERVAL_S = 1.0
_GRAPHS_PER_CREATE_REQUEST = 25  # their topics must all exist within one call's timeout
_LEAVE_TIMEOUT_S = 2.0  # after a LeaveGroup, the other members need not wait for the session timeout


def assign_topics(subscriptions: Mapping[str, Sequence[str]], previous: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return a member for each topic. A move reloads the graph, so a topic moves only to balance the load.

    Args:
        subscriptions: The topics that each member subscribes to.
        previous: The topics that each member has now.
    """
    candidates: dict[str, list[str]] = {}
    for member in sorted(subscriptions):
        for topic in subscriptions[member]:
            candidates.setdefault(topic, []).append(member)
    owners = {
        topic: member
        for member in sorted(previous)
        for topic in previous[member]
        if member in candidates.get(topic, ())
    }
    load = Counter(owners.values())
    has_changed = True
    while has_changed:  # each move lowers the sum of the squared loads, so this terminates
        has_changed = False
        for topic in sorted(candidates, key=lambda topic: (topic in owners, len(candidates[topic]), topic)):
            least_loaded, owner = min(candidates[topic], key=load.__getitem__), owners.get(topic)
            if owner is None or load[owner] > load[least_loaded] + 1:
                owners[topic], has_changed = least_loaded, True
                load.update({least_loaded: 1, **({owner: -1} if owner else {})})
    return owners


class GroupMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    """One worker's membership of `settings.group`. `topics` has the topics of each graph that it can run."""

    def __init__(self, cluster: KafkaCluster, topics: Mapping[str, GraphTopics], settings: ServiceSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._topics = topics
        # The group subscribes to each graph's own events topic, so several graphs may share a source topic.
        self._graph_by_topic = {names.events: graph for graph, names in topics.items()}
        self._consumer: AIOKafkaConsumer | None = None
        self._assigned_topics: frozenset[str] = frozenset()
        self._denied_graphs: set[str] = set()  # their topics cannot be created, so the subscription omits them
        self._has_new_assignment = False
        self._uncommitted_offsets: dict[TopicPartition, int] = {}

    async def watch_assignments(self) -> AsyncIterator[frozenset[str]]:
        """Yield each assignment plus the denied graphs, so that a supervisor reports and retries their errors."""
        await self._create_topics()
        timeout_ms = int(1000 * self._settings.session_timeout_s)
        self._consumer = consumer = self._cluster.create_consumer(
            group_id=self._settings.group,
            partition_assignment_strategy=[_create_assignor(lambda: self._assigned_topics)],
            auto_offset_reset="latest",
            consumer_timeout_ms=timeout_ms,  # the interval at which its fetcher scans the paused partitions
            session_timeout_ms=timeout_ms,
            heartbeat_interval_ms=min(timeout_ms // 4, 1000),
            request_timeout_ms=timeout_ms + int(1000 * self._cluster.timeout_s),  # a join awaits dead members
        )
        self._subscribe(consumer)
        try:
            async with self._cluster.enforce_timeout(self._settings.session_timeout_s):
                await consumer.start()
            clock, committed_at_s = asyncio.get_running_loop().time, -math.inf
            while True:
                if self._has_new_assignment:
                    self._has_new_assignment = False
                    yield (
                        frozenset(self._graph_by_topic[topic] for topic in self._assigned_topics) | self._denied_graphs
                    )
                if clock() - committed_at_s > _COMMIT_INTERVAL_S:
                    committed_at_s = clock()
                    await self._commit_offsets(consumer)
                async with self._cluster.enforce_timeout(self._settings.session_timeout_s):
                    await consumer.getmany(timeout_ms=100)  # resets the poll timer, and raises the group's errors
        finally:
            self._consumer = None
            await close_client(consumer, _LEAVE_TIMEOUT_S)

    async def confirm_assignment(self, graph: str) -> None:
        """Only a member of the group's current generation can commit, so committing proves the assignment."""
        await create_topics(self._cluster, self._topics[graph])  # a commit to a deleted topic would only time out
        consumer, partition = self._consumer, TopicPartition(self._topics[graph].events, 0)
        if consumer is not None and graph in self._denied_graphs:
            self._denied_graphs.discard(graph)
            self._subscribe(consumer)
        if consumer is None or partition not in consumer.assignment():
            raise OwnershipLostError("the consumer group has not given this worker the graph")
        async with self._cluster.enforce_timeout():
            await consumer.commit({partition: await consumer.committed(partition) or 0})

    async def acknowledge_offsets(self, offsets: Mapping[Partition, int]) -> None:
        self._uncommitted_offsets.update((TopicPartition(*partition), offset) for partition, offset in offsets.items())

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Tasks keep running through a rebalance: most keep their graphs, and fencing stops the rest."""

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        if self._consumer is not None:
            self._consumer.pause(*assigned)
        self._assigned_topics, self._has_new_assignment = frozenset(partition.topic for partition in assigned), True

    async def _create_topics(self) -> None:
        graphs, errors = list(self._topics), dict[str, NonRetriableError]()
        for start in range(0, len(graphs), _GRAPHS_PER_CREATE_REQUEST):
            errors |= await self._try_create_topics(graphs[start : start + _GRAPHS_PER_CREATE_REQUEST])
        if len(errors) == len(graphs):
            raise next(iter(errors.values()))
        self._denied_graphs = set(errors)

    async def _try_create_topics(self, graphs: Sequence[str]) -> dict[str, NonRetriableError]:
        errors: dict[str, NonRetriableError] = {}
        try:
            await create_topics(self._cluster, *(self._topics[graph] for graph in graphs))
        except NonRetriableError as error:
            if len(graphs) == 1:
                return {graphs[0]: error}
            for graph in graphs:
                errors |= await self._try_create_topics([graph])
        return errors

    def _subscribe(self, consumer: AIOKafkaConsumer) -> None:
        consumer.subscribe(
            [topic for topic, graph in self._graph_by_topic.items() if graph not in self._denied_graphs], listener=self
        )

    async def _commit_offsets(self, consumer: AIOKafkaConsumer) -> None:
        """Commit for lag monitoring only: recovery reads its offsets from the checkpoint."""
        assigned = consumer.assignment()
        offsets = {
            partition: offset for partition, offset in self._uncommitted_offsets.items() if partition in assigned
        }
        self._uncommitted_offsets = {}
        if offsets:
            # A short timeout, since a new assignment is not yielded meanwhile.
            with suppress(RsmError):
                async with self._cluster.enforce_timeout(), asyncio.timeout(_COMMIT_INTERVAL_S):
                    await consumer.commit(offsets)


def _create_assignor(get_assigned_topics: Callable[[], Iterable[str]]) -> type:
    """aiokafka takes a class, so each member needs its own to report its current assignment."""

    class WholeGraphAssignor(AbstractPartitionAssignor):  # type: ignore[misc]
        name = "rsm-whole-graphs"

        @classmethod
        def metadata(cls, topics: Iterable[str]) -> Any:
            return ConsumerProtocolMemberMetadata(0, list(topics), msgspec.json.encode(sorted(get_assigned_topics())))

        @classmethod
        def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
            subscriptions = {member: metadata.subscription for member, metadata in members.items()}
            previous = {member: msgspec.json.decode(metadata.user_data) for member, metadata in members.items()}
            assignments: dict[str, list[tuple[str, list[int]]]] = {member: [] for member in members}
            for topic, member in assign_topics(subscriptions, previous).items():
                assignments[member].append((topic, sorted(cluster.partitions_for_topic(topic) or [0])))
            return {
                member: ConsumerProtocolMemberAssignment(0, partitions, b"")
                for member, partitions in assignments.items()
            }

        @classmethod
        def on_assignment(cls, assignment: Any) -> None:
            """The rebalance listener handles it."""

    return WholeGraphAssignor
