"""The retention and `max.message.bytes` of a graph's own topics."""

import asyncio
import json

import pytest

from polling import wait_until
from processes import to_json_lines
from rsm_stream.backends.base import GraphTopics, OutputBatch
from rsm_stream.backends.kafka.backend import KafkaRedisBackend
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.topics import find_configuration_problems
from rsm_stream.errors import RsmError
from rsm_stream.settings import ConnectionSettings, ServiceSettings
from service.streams import generate_events


@pytest.fixture
def connections(kafka, redis_server, graph):
    return ConnectionSettings(graph=(graph.name,), kafka=kafka.address, redis=redis_server.url)


def publish_batch(connections, batch):
    async def run_scenario():
        backend = KafkaRedisBackend(connections, ServiceSettings())
        log = backend.get_event_log(*connections.graph)
        try:
            await log.fence_producers()
            await log.publish_batch(batch)
        finally:
            await log.close()
            await backend.close()

    asyncio.run(run_scenario())


def read_values(deployment, topic):
    return [message.value() for message in deployment.broker.read_messages(topic)]


@pytest.mark.parametrize("command", ["serve", "send"])
def test_existing_events_topic_gets_unlimited_retention_and_keeps_other_overrides(deployment, graph, command):
    broker, source = deployment.broker, f"{graph.name}-source"
    broker.create_topic(graph.events_topic, settings={"segment.ms": "600000"})
    broker.create_topic(source)
    source_config = broker.get_topic_config(source)
    if command == "serve":
        worker = deployment.start_worker(graph, flags=["--source", source]).wait_until_ready()
        assert worker.is_owner_of(graph.name)
    else:
        assert graph.run_rsm("send", "-", stdin=to_json_lines(generate_events())).returncode == 0
    config = broker.get_topic_config(graph.events_topic)
    assert (config["retention.ms"], config["segment.ms"]) == ("-1", "600000")
    assert broker.get_topic_config(source) == source_config


def test_each_override_is_kept_and_each_missing_setting_is_reported_until_applied(deployment, graph, connections):
    def find_problems():
        return asyncio.run(
            find_configuration_problems(KafkaCluster(connections), GraphTopics.from_graph_name(graph.name))
        )

    broker = deployment.broker
    assert find_problems() == []
    assert graph.events_topic not in broker.list_topics()
    broker.create_topic(graph.events_topic, settings={"retention.ms": "86400000"})
    broker.create_topic(graph.predictions_topic, settings={"min.compaction.lag.ms": "5000"})
    (problem,) = find_problems()
    assert graph.predictions_topic in problem
    assert "cleanup.policy=compact" in problem
    assert broker.get_topic_config(graph.predictions_topic)["cleanup.policy"] == "delete"
    publish_batch(connections, OutputBatch([b"a"], [b"1"]))
    config = broker.get_topic_config(graph.predictions_topic)
    assert (config["cleanup.policy"], config["min.compaction.lag.ms"]) == ("compact", "5000")
    assert broker.get_topic_config(graph.events_topic)["retention.ms"] == "86400000"
    assert find_problems() == []


@pytest.mark.parametrize("max_message_bytes", [262_144, 2_000])
def test_batches_fit_max_message_bytes(deployment, graph, connections, max_message_bytes):
    for topic in (graph.events_topic, graph.predictions_topic, graph.rejected_topic):
        deployment.broker.create_topic(topic, settings={"max.message.bytes": str(max_message_bytes)})
    events = [{"op": "node", "id": f"{index:0300}"} for index in range(2_000)]
    values = [line.encode() for line in to_json_lines(events).splitlines()]
    publish_batch(connections, OutputBatch([b"key"] * len(values), values, values))
    assert read_values(deployment, graph.predictions_topic) == read_values(deployment, graph.rejected_topic) == values
    result = graph.run_rsm("send", "-", stdin=to_json_lines(events))
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, read_values(deployment, graph.events_topic))) == events


def test_prediction_at_the_limit_is_sent_and_one_byte_more_names_topic_and_setting(deployment, graph, connections):
    deployment.broker.create_topic(graph.predictions_topic, settings={"max.message.bytes": "1000"})
    largest_value = b"x" * 929  # the batch header, the record's fields and the key take 71 bytes
    publish_batch(connections, OutputBatch([b"a"], [largest_value]))
    with pytest.raises(RsmError, match=rf"1,001 bytes.*max\.message\.bytes=1000 of topic {graph.predictions_topic}"):
        publish_batch(connections, OutputBatch([b"a"], [largest_value + b"x"]))
    assert read_values(deployment, graph.predictions_topic) == [largest_value]


def test_oversized_event_fails_its_whole_request_until_the_limit_is_raised(deployment, graph):
    deployment.broker.create_topic(graph.events_topic, settings={"max.message.bytes": "1000"})
    worker, path = deployment.start_worker(graph).wait_until_ready(), f"/v1/graphs/{graph.name}/events"
    events = [*generate_events(), {"op": "node", "id": "x" * 1000}]
    response = worker.request(path, to_json_lines(events))
    assert response.status >= 400
    assert f"max.message.bytes=1000 of topic {graph.events_topic}" in response.text
    assert deployment.broker.get_end_offsets(graph.events_topic) == [0]
    deployment.broker.set_config(graph.events_topic, "max.message.bytes", 2000)
    assert worker.request(path, to_json_lines(events)).status == 202
    graph.sent_events = events
    graph.assert_consistent()


@pytest.mark.parametrize(("max_message_bytes", "expected_offsets"), [(1000, [0]), (100, [])])
def test_oversized_reject_does_not_block_the_worker(deployment, graph, max_message_bytes, expected_offsets):
    worker = deployment.start_worker(graph).wait_until_ready()
    # The worker has already read the previous limit.
    deployment.broker.set_config(graph.rejected_topic, "max.message.bytes", max_message_bytes)
    deployment.broker.produce(graph.events_topic, [b"\xff" * 3000])
    graph.send_events(generate_events())
    wait_until(graph.read_stored_offsets, "a checkpoint")
    graph.assert_consistent()
    rejects = list(map(json.loads, read_values(deployment, graph.rejected_topic)))
    assert [reject["offset"] for reject in rejects] == expected_offsets
    assert all(reject["reason"] and reject["truncated"] for reject in rejects)
    assert "max.message.bytes" in worker.log
    assert ("was not written" in worker.log) == (not expected_offsets)
