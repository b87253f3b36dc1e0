"""Existing topics as sources, on real Kafka and Redis, across a worker crash."""

import json

import debezium_messages
from processes import to_json_lines
from streams import make_label

SETTINGS = """
edge_ttl = "1h"
predictions_topic = "risk.{graph}"
rejected_topic = "dead.{graph}"

[[source]]
topic = "NAME.payments"
format = "debezium"
primary_key = "id"
edge = [{ src = "{payer}", dst = "{payee}", type = "pays", weight = "{amount}", src_type = "account" }]

[[source]]
topic = "NAME.closures"
decoder = "closures:decode"
"""
DECODER = """
def decode(message):
    return {"op": "delete_node", "id": int.from_bytes(message[1:]), "ts": 1_700_000_010 // message[0]}
"""
START_S = 1_700_000_000


def test_graph_consumes_existing_topics_without_modifying_them(deployment, tmp_path):
    graph, broker = deployment.create_graph(), deployment.broker
    payments, closures = f"{graph.name}.payments", f"{graph.name}.closures"
    graph.predictions_topic = f"risk.{graph.name}"
    (tmp_path / "sources.toml").write_text(SETTINGS.replace("NAME", graph.name))
    (tmp_path / "closures.py").write_text(DECODER)
    worker_options = {"flags": ["--config", tmp_path / "sources.toml", "--session-timeout-s", 3]}
    producer = broker.create_producer({"compression.type": "zstd"})

    def produce_payment(row_id, message):
        broker.produce(payments, [message], producer, partition=row_id % 2, key=debezium_messages.encode_key(row_id))

    def read_ids_at_rest():
        graph.wait_until_at_rest(payments, closures)
        assert graph.read_published_predictions() == graph.read_table("predictions")
        return {key.decode() for key in graph.read_published_predictions()}

    broker.create_topic(payments, partitions=2, settings={"cleanup.policy": "delete"})
    settings = broker.get_topic_config(payments)
    for row_id, (payer, payee) in enumerate(["yz", "ab", "bc", "cd", "de"]):
        produce_payment(row_id, debezium_messages.make_payment_change("r", row_id, payer, payee))
    broker.delete_records_before(payments, 1)
    worker = deployment.start_worker(graph, **worker_options)
    worker.wait_until_unready(f"no topic {closures}")
    broker.create_topic(closures)
    broker.produce(closures, [b"\x01\x07", b"\x00\x08"])
    assert (
        graph.run_rsm("send", "-", stdin=to_json_lines([make_label("a", "fraud"), make_label("e", "ok")])).returncode
        == 0
    )
    assert read_ids_at_rest() == set("abcde")
    assert "has dropped its first messages" in worker.log
    worker.kill()

    produce_payment(1, debezium_messages.make_payment_change("u", 1, "a", "f"))
    produce_payment(2, None)
    produce_payment(5, debezium_messages.make_payment_change("c", 5, "a", 7))
    assert json.loads(graph.run_rsm("status", "--json").stdout)["lag"] == 3  # without the settings file
    deployment.start_worker(graph, **worker_options)
    assert read_ids_at_rest() == set("acdef")
    assert graph.run_rsm("verify").returncode == 0
    for row_id in range(6, 26):
        produce_payment(row_id, debezium_messages.make_payment_change("c", row_id, "g", "h", ts=START_S + 7200))
    assert read_ids_at_rest() == set("aegh")

    (reject,) = (json.loads(message.value()) for message in broker.read_messages(f"dead.{graph.name}"))
    assert (reject["topic"], reject["offset"], "ZeroDivisionError" in reject["reason"]) == (closures, 1, True)
    assert (broker.get_topic_config(payments), sum(broker.get_end_offsets(payments))) == (settings, 28)
    assert not {f"{graph.name}.predictions", graph.rejected_topic} & broker.list_topics().keys()
    assert payments in graph.run_rsm("rebuild", "--yes").stderr


PAIR_DECODER = """
def decode(message):
    if message != b"heartbeat":
        src, dst = message.decode().split("-")
        return {"op": "edge", "src": src, "dst": dst}
"""


def test_posted_lines_are_validated_by_the_events_topic_decoder(deployment, graph, tmp_path):
    (tmp_path / "pairs.py").write_text(PAIR_DECODER)
    worker = deployment.start_worker(graph, flags=["--decoder", "pairs:decode"])
    path = f"/v1/graphs/{graph.name}/events"
    rejected_response = worker.wait_until_ready().request(path, to_json_lines([make_label("a", "fraud")]))
    assert (
        rejected_response.status,
        "is read with pairs:decode" in rejected_response.json()["rejections"][0]["reason"],
    ) == (400, True)
    result = worker.request(path, "a-b\n\nheartbeat\n").json()
    assert (result["accepted"], [rejection["line"] for rejection in result["rejections"]]) == (1, [3])
    graph.wait_until_at_rest()
    assert graph.read_table("predictions").keys() == {b"a", b"b"}
