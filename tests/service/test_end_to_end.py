import base64
import json
import subprocess
from collections import defaultdict
from urllib.parse import quote

import confluent_kafka
import pytest

from local_servers.programs import PROMTOOL
from polling import TIMEOUT_S, wait_until
from processes import RSM_COMMAND, to_json_lines
from service.driver import Deployment
from service.streams import generate_events


@pytest.fixture(scope="module")
def shared_worker(kafka, redis_server, tmp_path_factory):
    """One worker for the tests that leave it running, with an unused graph for each."""
    with Deployment(kafka, redis_server, tmp_path_factory.mktemp("basics")) as deployment:
        graphs = [deployment.create_graph() for _ in range(9)]
        yield deployment, deployment.start_worker(*graphs).wait_until_ready(), graphs


@pytest.fixture
def running_graph(shared_worker):
    deployment, worker, unused_graphs = shared_worker
    return deployment, worker, unused_graphs.pop()


def test_topics_are_created_with_their_settings(running_graph):
    deployment, _, graph = running_graph
    broker = deployment.broker
    assert [
        broker.list_partitions(topic) for topic in (graph.events_topic, graph.predictions_topic, graph.rejected_topic)
    ] == [[0]] * 3
    assert broker.get_topic_config(graph.events_topic)["retention.ms"] == "-1"
    assert broker.get_topic_config(graph.predictions_topic)["cleanup.policy"] == "compact"
    assert broker.get_topic_config(graph.predictions_topic)["min.compaction.lag.ms"] == "3600000"


def test_sent_events_appear_in_topic_redis_status_metrics_and_group_offsets(running_graph):
    deployment, worker, graph = running_graph
    graph.sent_events = generate_events()
    assert graph.run_rsm("send", "-", stdin=to_json_lines(graph.sent_events)).returncode == 0
    graph.assert_verified()

    status = json.loads(graph.run_rsm("status", "--json").stdout)
    sizes = [len(graph.read_table(table)) for table in ("nodes", "edges", "labels")]
    assert [status[name] for name in ("lag", "at_rest", "classes")] == [0, True, 3]
    assert [status[name] for name in ("nodes", "edges", "labels")] == sizes
    wait_until(lambda: worker.get_metric("rsm_at_rest", graph.name) == 1, "rsm_at_rest")
    assert worker.get_metric("rsm_events_total", graph.name) == 300
    assert worker.get_metric("rsm_event_latency_seconds_count", graph.name) == 300
    assert worker.get_metric("rsm_predictions_total", graph.name) == len(
        deployment.broker.read_messages(graph.predictions_topic)
    )
    assert worker.get_metric("rsm_ownership_failures_total", graph.name) == 0
    wait_until(
        lambda: deployment.broker.get_group_offsets(deployment.group, graph.events_topic) == [300], "group offsets"
    )


def test_public_hashes_hold_prediction_and_label_until_node_deletion(running_graph):
    deployment, _, graph = running_graph
    graph.send_events([{"op": "label", "id": "a", "label": "fraud"}])
    graph.assert_consistent()
    assert deployment.redis.hget(graph.get_redis_key("labels"), "a") == b"fraud"
    prediction = json.loads(deployment.redis.hget(graph.get_redis_key("predictions"), "a"))
    assert (prediction["id"], prediction["label"], prediction["basis"]) == ("a", "fraud", "given")

    graph.send_events([{"op": "delete_node", "id": "a"}, {"op": "delete_node", "id": "never-seen"}])
    graph.assert_consistent()
    tombstones = [
        message.key() for message in deployment.broker.read_messages(graph.predictions_topic) if message.value() is None
    ]
    assert sorted(tombstones) == [b"a", b"never-seen"]


def test_keys_are_ignored_and_a_null_value_is_skipped(running_graph):
    deployment, _, graph = running_graph
    graph.send_events([{"op": "node", "id": "unkeyed"}], key=None)
    graph.send_events([{"op": "node", "id": "keyed"}], key=b"\xff")
    deployment.broker.produce(graph.events_topic, [None], key=b"keyed")
    graph.assert_consistent()
    assert deployment.broker.read_messages(graph.rejected_topic) == []


def test_invalid_events_are_rejected_and_adjacent_events_apply(running_graph):
    deployment, worker, graph = running_graph
    invalid_events = [b"{broken", b'{"op": "edge", "src": "a", "dst": "z", "weight": -1}', b"\xff\xfe", b"x" * 900_000]
    graph.sent_events = [{"op": "node", "id": str(index)} for index in range(len(invalid_events))]
    deployment.broker.produce(
        graph.events_topic, [event for pair in zip(graph.sent_events, invalid_events, strict=True) for event in pair]
    )
    graph.assert_consistent()

    rejects = [json.loads(message.value()) for message in deployment.broker.read_messages(graph.rejected_topic)]
    assert [(reject["topic"], reject["partition"], reject["offset"]) for reject in rejects] == [
        (graph.events_topic, 0, offset) for offset in (1, 3, 5, 7)
    ]
    assert all(reject["reason"] for reject in rejects)
    assert "weight" in rejects[1]["reason"]
    assert [reject["event"].encode() for reject in rejects[:2]] == invalid_events[:2]
    assert base64.b64decode(rejects[2]["event_base64"]) == invalid_events[2]
    assert (rejects[3]["event"], rejects[3]["truncated"]) == ("x" * 4096, True)
    wait_until(lambda: worker.get_metric("rsm_rejected_events_total", graph.name) == 4, "the count of rejects")


def test_compressed_events_apply(running_graph):
    deployment, _, graph = running_graph
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        graph.send_events(
            generate_events(100, prefix=codec), producer=deployment.broker.create_producer({"compression.type": codec})
        )
    graph.assert_consistent()


def test_aborted_events_are_skipped_and_graph_reaches_rest(running_graph):
    deployment, worker, graph = running_graph
    producer = deployment.broker.create_producer({"transactional.id": graph.name})
    producer.init_transactions(TIMEOUT_S)
    for round_index in range(2):
        producer.begin_transaction()
        graph.send_events(generate_events(50, seed=round_index), producer=producer)
        producer.commit_transaction(TIMEOUT_S)
        producer.begin_transaction()
        deployment.broker.produce(graph.events_topic, generate_events(50, prefix="aborted"), producer)
        producer.abort_transaction(TIMEOUT_S)
    wait_until(lambda: deployment.broker.get_end_offsets(graph.events_topic) == [204], "the last transaction's marker")
    graph.assert_verified()
    wait_until(lambda: worker.get_metric("rsm_at_rest", graph.name) == 1, "rsm_at_rest")
    assert worker.get_metric("rsm_consumer_lag_events", graph.name) == 0
    wait_until(
        lambda: deployment.broker.get_group_offsets(deployment.group, graph.events_topic) == [204], "group offsets"
    )


def test_node_lookup_supports_special_characters_in_ids(running_graph):
    _, worker, graph = running_graph
    ids = [
        "a/b",
        "/",
        "a b",
        "{a}",
        "Zoë 東京",
        "50%",
        "%2F",
        "a?b#c",
        "a+b",
        "..",
        "a\nb",
        "x/explanation",
        "東" * 1024,
    ]
    graph.send_events([{"op": "node", "id": node_id} for node_id in ids])
    graph.wait_until_at_rest()
    responses = [worker.request(f"/v1/graphs/{graph.name}/nodes/{quote(node_id, safe='')}") for node_id in ids]
    assert [response.text.encode() for response in responses] == [
        graph.read_table("predictions")[node_id.encode()] for node_id in ids
    ]
    assert worker.request(f"/v1/graphs/{graph.name}/nodes/absent").status == 404
    assert "no-such" in worker.request("/v1/graphs/no-such/nodes/a").json()["error"]


def test_posted_events_are_produced_to_kafka(running_graph):
    deployment, worker, graph = running_graph
    graph.sent_events = generate_events(20)
    response = worker.request(f"/v1/graphs/{graph.name}/events", to_json_lines(graph.sent_events) + "\nnonsense\n")
    assert (response.status, response.json()["accepted"], response.json()["rejections"][0]["line"]) == (202, 20, 22)
    assert deployment.broker.get_end_offsets(graph.events_topic) == [21]
    graph.assert_consistent()
    assert len(deployment.broker.read_messages(graph.rejected_topic)) == 1


def test_health_is_reported_and_metrics_pass_promtool(shared_worker):
    _, worker, _ = shared_worker
    assert worker.request("/healthz").status == 200
    assert worker.request("/readyz").json() == {"ready": True, "problems": {}}
    exposition = worker.request("/metrics").text
    assert "rsm_event_latency_seconds_bucket{" in exposition
    result = subprocess.run(
        [PROMTOOL.ensure_installed(), "check", "metrics"], input=exposition, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_existing_topics_keep_their_partitions(deployment, graph):
    broker = deployment.broker
    for topic in (graph.events_topic, graph.predictions_topic, graph.rejected_topic):
        broker.create_topic(topic, partitions=3)
    deployment.start_worker(graph)
    for partition in range(3):
        graph.send_events(generate_events(100, prefix=f"p{partition}-"), partition=partition)
    graph.assert_verified()
    wait_until(lambda: broker.get_group_offsets(deployment.group, graph.events_topic) == [100] * 3, "group offsets")

    # Keys are partitioned as by Kafka's default partitioner, so the topic is co-partitioned for joins.
    key_partitions = {(message.key(), message.partition()) for message in broker.read_messages(graph.predictions_topic)}
    producer = broker.create_producer({"partitioner": "murmur2"})
    for key, _ in key_partitions:
        producer.produce(graph.rejected_topic, b"", key)
    producer.flush(TIMEOUT_S)
    assert key_partitions == {
        (message.key(), message.partition()) for message in broker.read_messages(graph.rejected_topic)
    }


def test_auto_created_predictions_topic_becomes_compacted(deployment, graph):
    options = {"bootstrap.servers": deployment.broker.address, "group.id": "early", "allow.auto.create.topics": True}
    subscriber = confluent_kafka.Consumer(options)
    subscriber.list_topics(graph.predictions_topic, TIMEOUT_S)
    subscriber.close()
    wait_until(lambda: deployment.broker.list_partitions(graph.predictions_topic), "the broker to create the topic")
    assert deployment.broker.get_topic_config(graph.predictions_topic)["cleanup.policy"] == "delete"
    deployment.start_worker(graph).wait_until_ready()
    wait_until(
        lambda: deployment.broker.get_topic_config(graph.predictions_topic)["cleanup.policy"] == "compact", "compaction"
    )


def test_worker_restarts_from_redis_alone_and_seq_is_monotonic(deployment, graph):
    for round_index, stop_method in enumerate(("stop", "kill", "stop")):
        worker = deployment.start_worker(graph, flags=["--session-timeout-s", 3]).wait_until_ready()
        graph.send_events(generate_events(seed=round_index))
        graph.assert_consistent()
        getattr(worker, stop_method)()
        deployment.broker.delete_records_before(graph.events_topic, len(graph.sent_events))
    assert worker.log.endswith("stopped\n")
    assert not any(word in worker.log for word in ("WARNING", "ERROR", "Traceback"))
    graph.assert_verified()

    seqs = defaultdict(list)
    for message in deployment.broker.read_messages(graph.predictions_topic):
        if message.value() is not None:
            seqs[message.key()].append(json.loads(message.value())["seq"])
    assert all(node_seqs == sorted(set(node_seqs)) for node_seqs in seqs.values())


def test_send_reports_invalid_lines_and_sends_valid_ones(deployment, graph):
    oversized = json.dumps({"op": "node", "id": "a", "type": "x" * 1_000_000})
    result = graph.run_rsm("send", "-", stdin=f'{{"op": "node", "id": "a"}}\nnonsense\n{oversized}\n')
    assert result.returncode == 1
    assert "1 events sent" in result.stderr
    assert "2 rejected" in result.stderr
    assert deployment.broker.get_end_offsets(graph.events_topic) == [2]


def test_send_flushes_events_from_an_idle_pipe(deployment, graph):
    command = [*RSM_COMMAND, "send", "-", "--kafka", deployment.broker.address, "--graph", graph.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as sender:
        print(to_json_lines(generate_events(3)), end="", file=sender.stdin, flush=True)
        wait_until(lambda: graph.events_topic in deployment.broker.list_topics(), "the topic")
        wait_until(lambda: len(deployment.broker.read_messages(graph.events_topic)) == 3, "the events so far")
        assert "line 4" in sender.communicate("nonsense\n", TIMEOUT_S)[1]


@pytest.mark.parametrize("command", [["status"], ["verify"], ["resume"], ["rebuild", "--yes"]])
def test_command_on_unknown_graph_fails_and_creates_nothing(deployment, graph, command):
    result = graph.run_rsm(*command)
    assert result.returncode == 1
    assert graph.name in result.stderr
    assert graph.events_topic not in deployment.broker.list_topics()
    assert deployment.redis.keys(graph.get_redis_key("*")) == []
