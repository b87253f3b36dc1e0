"""Creates a graph's topics, and checks and corrects their configuration."""

import asyncio
import logging
from functools import cache
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from rsm_stream.backends.base import GraphTopics
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.errors import NonRetriableError

log = logging.getLogger(__name__)

_DEFAULT_REPLICATION_FACTOR = -1
# Kafka rejects a.b if a_b exists, and a cluster may have a policy for new topics.
_NON_RETRIABLE_CREATE_CODES = (errors.InvalidTopicError.errno, errors.PolicyViolationError.errno)
_DYNAMIC_TOPIC_CONFIG = 1  # a ConfigSource value in Kafka's protocol
# A rebuild needs every event, so retention is unlimited unless an operator overrides it.
_EVENTS_CONFIG = {"retention.ms": "-1", "retention.bytes": "-1"}
# Recovery reads the predictions since the last checkpoint. Once those may be compacted, it must republish all.
_PREDICTIONS_CONFIG = {"cleanup.policy": "compact", "min.compaction.lag.ms": str(3_600_000)}


class _TopicConfig(NamedTuple):
    effective: dict[str, str]
    overrides: dict[str, str]  # set on the topic itself

    def find_missing(self, expected: dict[str, str]) -> dict[str, str]:
        """The entries of `expected` for which the topic inherits another value from the broker."""
        return {
            name: value
            for name, value in expected.items()
            if name not in self.overrides and self.effective.get(name, value) != value
        }


async def create_topics(cluster: KafkaCluster, *graphs: GraphTopics) -> None:
    """Create the missing events, predictions and rejected topics of `graphs`, and wait until they are usable."""
    async with cluster.open_admin_client() as admin:
        await _create_missing_topics(cluster, admin, _get_expected_configs(*graphs))


async def prepare_topics(cluster: KafkaCluster, topics: GraphTopics) -> None:
    """Create or configure the graph's own topics, and read their limits into `cluster.size_limits`."""
    await _configure_topics(cluster, _get_expected_configs(topics))


async def prepare_events_topic(cluster: KafkaCluster, graph: str) -> None:
    """As `prepare_topics`, for the events topic only: a sender does not know the worker's output topics."""
    await _configure_topics(cluster, {GraphTopics.from_graph_name(graph).events: _EVENTS_CONFIG})


async def find_configuration_problems(cluster: KafkaCluster, topics: GraphTopics) -> list[str]:
    """Return a message for each of the graph's own topics whose configuration is wrong or unreadable."""
    expected_configs = {topic: expected for topic, expected in _get_expected_configs(topics).items() if expected}
    async with cluster.open_admin_client() as admin:
        missing_topics = await _find_missing_topics(admin, list(expected_configs))
        problems = [
            _describe_problem(topic, await _read_config(admin, topic), expected)
            for topic, expected in expected_configs.items()
            if topic not in missing_topics
        ]
    return list(filter(None, problems))


async def is_only_compacted(cluster: KafkaCluster, topic: str) -> bool:
    """Return whether `topic` has `cleanup.policy=compact`, without `delete`."""
    async with cluster.open_admin_client() as admin:
        if (config := await _read_config(admin, topic)) is None:
            raise errors.TopicAuthorizationFailedError(f"cannot read the settings of {topic}")
    return config.effective["cleanup.policy"] == "compact"


async def fetch_compaction_lag_ms(cluster: KafkaCluster, topic: str) -> int:
    """Return `min.compaction.lag.ms` of `topic`, or 0 if it is unknown, so that recovery republishes every node."""
    async with cluster.open_admin_client() as admin:
        config = await _read_config(admin, topic)
    if config is None or config.effective["cleanup.policy"] != "compact":
        return 0
    return int(config.effective.get("min.compaction.lag.ms", 0))


def _get_expected_configs(*graphs: GraphTopics) -> dict[str, dict[str, str]]:
    expected_configs: dict[str, dict[str, str]] = {}
    for topics in graphs:
        expected_configs |= {
            topics.events: _EVENTS_CONFIG,
            topics.predictions: _PREDICTIONS_CONFIG,
            topics.rejected: {},
        }
    return expected_configs


async def _configure_topics(cluster: KafkaCluster, expected_configs: dict[str, dict[str, str]]) -> None:
    """An existing topic may have been auto-created with the broker's defaults, under which records expire."""
    async with cluster.open_admin_client() as admin:
        await _create_missing_topics(cluster, admin, expected_configs)
        for topic, expected in expected_configs.items():
            config = await _read_config(admin, topic)
            limit = config.effective.get("max.message.bytes") if config else None
            cluster.size_limits.set_configured_limit(topic, int(limit) if limit else None)
            if problem := _describe_problem(topic, config, expected):
                if config is None:
                    _warn_once(problem)
                elif failure := await _apply_missing_config(admin, topic, config, expected):
                    _warn_once(f"{problem} AlterConfigs failed: {failure}")


async def _apply_missing_config(
    admin: AIOKafkaAdminClient, topic: str, config: _TopicConfig, expected: dict[str, str]
) -> str | None:
    """Return the broker's error, or None on success."""
    missing = config.find_missing(expected)
    # AlterConfigs replaces all of a topic's overrides.
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, config.overrides | missing)
    (response,) = await admin.alter_configs([resource])
    ((code, message, *_),) = response.resources
    if code:
        return str(message or errors.for_code(code).__name__)
    log.info("set %s on topic %s", _format_config(missing), topic)
    while (updated := await _read_config(admin, topic)) and updated.find_missing(missing):
        await asyncio.sleep(0.05)  # brokers apply the controller's change asynchronously
    return None


def _describe_problem(topic: str, config: _TopicConfig | None, expected: dict[str, str]) -> str | None:
    if not (missing := config.find_missing(expected) if config else expected):
        return None
    if config is None:
        return (
            f"cannot check that topic {topic} has {_format_config(missing)}, without which its records may expire. "
            "Grant DescribeConfigs on it."
        )
    inherited = {name: config.effective[name] for name in missing}
    return (
        f"topic {topic} inherits {_format_config(inherited)} from the broker, so its records may be deleted early. "
        f"Set {_format_config(missing)} on it, or grant AlterConfigs on it and restart the worker."
    )


def _format_config(config: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


async def _create_missing_topics(
    cluster: KafkaCluster, admin: AIOKafkaAdminClient, configs: dict[str, dict[str, str]]
) -> None:
    if not (missing_topics := await _find_missing_topics(admin, list(configs))):
        return
    response = await admin.create_topics(
        [NewTopic(name, 1, _DEFAULT_REPLICATION_FACTOR, {}, configs[name]) for name in missing_topics]
    )
    for name, code, message in response.topic_errors:
        if code in _NON_RETRIABLE_CREATE_CODES:
            raise NonRetriableError(
                f"{cluster.name} will not create {name}: {message}. Create it, or rename the graph."
            )
        if code != errors.TopicAlreadyExistsError.errno:
            _raise_for_error_code(code, f"cannot create {name}: {message}")
    while await _find_missing_topics(admin, missing_topics):
        await asyncio.sleep(0.05)


async def _find_missing_topics(admin: AIOKafkaAdminClient, names: list[str]) -> list[str]:
    """Describe only `names`: listing all topics would make a worker's startup quadratic in its graph count."""
    return sorted(topic["topic"] for topic in await admin.describe_topics(names) if topic["error_code"])


async def _read_config(admin: AIOKafkaAdminClient, topic: str) -> _TopicConfig | None:
    """None if DescribeConfigs is denied."""
    (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    ((code, _, _, _, entries),) = response.resources
    if code == errors.TopicAuthorizationFailedError.errno:
        return None
    _raise_for_error_code(code, f"cannot read the settings of {topic}")
    overrides = {name: value for name, value, _, source, *_ in entries if source == _DYNAMIC_TOPIC_CONFIG}
    return _TopicConfig({name: value for name, value, *_ in entries}, overrides)


def _raise_for_error_code(code: int, message: str) -> None:
    if code:
        raise errors.for_code(code)(message)
