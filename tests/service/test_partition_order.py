"""With several partitions, a backlog, a recovery and a rebuild reproduce the live run's state."""

import time

from polling import wait_until
from streams import make_edge, make_edge_deletion, make_label

PADDING = "x" * 200  # so that a partition takes several fetches, and one that is ahead gets paused


def test_corrections_on_the_events_topic_survive_a_rebuild(deployment, graph):
    source = f"{graph.name}-labels"
    deployment.broker.create_topic(source)
    deployment.start_worker(graph, flags=["--source", source]).wait_until_ready()
    deployment.broker.produce(source, [make_label(f"{PADDING}{index % 500}", "ok") for index in range(40_000)])
    deployment.broker.produce(graph.events_topic, [make_label(f"{PADDING}{index}", "fraud") for index in range(100)])
    graph.wait_until_at_rest(source)
    live_labels = graph.read_table("labels")
    assert list(live_labels.values()).count(b"fraud") == 100

    assert graph.run_rsm("rebuild", "--yes").returncode == 0
    graph.wait_until_at_rest(source)
    assert graph.read_table("labels") == live_labels


def test_deletions_follow_their_edges_in_a_backlog_of_three_partitions(deployment, graph):
    deployment.broker.create_topic(graph.events_topic, partitions=3)
    pairs = [(f"a{index % 150}", f"b{index // 150}") for index in range(15_000)]
    for partition, build_event in ((2, make_edge), (0, make_edge_deletion)):
        deployment.broker.produce(
            graph.events_topic, [build_event(*pair, key=PADDING) for pair in pairs], partition=partition
        )
        time.sleep(0.002)  # record timestamps are in milliseconds
    deployment.broker.produce(graph.events_topic, [make_edge(*pair, key=PADDING) for pair in pairs[:7]], partition=1)
    deployment.start_worker(graph)
    graph.wait_until_at_rest()
    assert len(graph.read_table("edges")) == 7


def test_an_open_transaction_in_one_partition_does_not_block_the_others(deployment, graph):
    deployment.broker.create_topic(graph.events_topic, partitions=2)
    producer = deployment.broker.create_producer({"transactional.id": graph.name})
    producer.init_transactions()
    producer.begin_transaction()
    deployment.broker.produce(graph.events_topic, [make_edge("a", "b")], producer=producer, partition=0)
    deployment.broker.produce(graph.events_topic, [make_edge("c", "d")], partition=1)
    deployment.start_worker(graph)
    wait_until(lambda: graph.read_table("nodes").keys() == {b"c", b"d"}, "the committed edge", timeout_s=50)
    producer.commit_transaction()
    graph.wait_until_at_rest()
    assert len(graph.read_table("edges")) == 2
