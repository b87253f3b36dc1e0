"""Failures of one server among several: a bootstrap address, a broker or a Redis primary."""

import asyncio
import socket
from contextlib import closing

import pytest
import redis

from local_servers import run_temporary_kafka_cluster, run_temporary_redis
from polling import TIMEOUT_S, wait_until
from processes import to_json_lines
from rsm_stream.backends.base import GraphTopics
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.topics import create_topics
from rsm_stream.settings import ConnectionSettings
from service.broker import FAST_RESTART_CONFIG, BrokerClient
from service.driver import Deployment
from service.proxy import run_proxy
from service.streams import generate_events


@pytest.fixture
def unresponsive_address():
    """A listening socket that completes TCP handshakes, but never reads or replies."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("index", [0, 1])
def test_unresponsive_bootstrap_address_blocks_no_client(kafka, deployment, graph, unresponsive_address, index):
    addresses = [kafka.address]
    addresses.insert(index, unresponsive_address)
    # A client that waited for the address to time out would exceed every deadline of this test.
    deployment.flags += ["--kafka", ",".join(addresses), "--io-timeout-s", 600]
    worker = deployment.start_worker(graph).wait_until_ready()
    graph.sent_events = generate_events()
    assert graph.run_rsm("send", "-", stdin=to_json_lines(graph.sent_events)).returncode == 0
    graph.assert_consistent()
    assert graph.run_rsm("status").returncode == 0
    assert "WARNING" not in worker.log


def test_worker_follows_a_redis_failover_behind_one_address(kafka, tmp_path):
    with (
        run_temporary_redis({"repl-diskless-sync-delay": 0}, native=True) as old_server,
        run_temporary_redis({"replicaof": f"127.0.0.1 {old_server.port}"}, native=True) as new_server,
        closing(redis.Redis.from_url(old_server.url)) as old_primary,
        run_proxy(old_server.port) as proxy,
        Deployment(kafka, new_server, tmp_path) as deployment,
    ):
        graph, flags = deployment.create_graph(), ["--redis", f"redis://127.0.0.1:{proxy.server_address[1]}"]
        workers = [deployment.start_worker(graph, flags=flags).wait_until_ready() for _ in ("owner", "standby")]
        graph.send_events(generate_events())
        graph.wait_until_at_rest()
        deployment.redis.replicaof("NO", "ONE")
        old_primary.replicaof("127.0.0.1", new_server.port)
        graph.send_events(generate_events(seed=1))
        for worker in workers:
            worker.wait_until_unready("is a replica")
        proxy.target_port = new_server.port
        for worker in workers:
            worker.wait_until_ready()
        graph.assert_consistent()


@pytest.fixture(scope="module")
def brokers():
    with run_temporary_kafka_cluster(FAST_RESTART_CONFIG) as brokers:
        yield brokers


def test_health_check_passes_whichever_broker_is_frozen(brokers):
    async def run_scenario():
        # The other two brokers are known only from metadata.
        cluster = KafkaCluster(ConnectionSettings(kafka=brokers[0].address))
        try:
            await cluster.ping()
            for broker in brokers:
                with broker.suspend_process():
                    for _ in range(10):
                        await asyncio.wait_for(cluster.ping(), 5)
        finally:
            await cluster.close()

    asyncio.run(run_scenario())


@pytest.mark.parametrize("frozen_index", range(3))
def test_topics_are_created_while_a_frozen_broker_is_still_in_the_metadata(brokers, graph_name, frozen_index):
    address = brokers[frozen_index - 1].address

    async def run_scenario():
        cluster = KafkaCluster(ConnectionSettings(kafka=address))
        # Each metadata response names a random broker as the controller, so several calls are routed to the frozen one.
        await asyncio.gather(
            *(create_topics(cluster, GraphTopics.from_graph_name(f"{graph_name}-{index}")) for index in range(10))
        )

    observer = BrokerClient(address)
    wait_until(lambda: len(observer.admin.list_topics(timeout=TIMEOUT_S).brokers) == 3, "three live brokers")
    with brokers[frozen_index].suspend_process():
        asyncio.run(run_scenario())
    wait_until(lambda: sum(topic.startswith(graph_name) for topic in observer.list_topics()) == 30, "30 topics")


def test_killing_a_partition_leader_loses_nothing_and_leaves_a_standby_ready(brokers, redis_server, tmp_path):
    with Deployment(brokers[0], redis_server, tmp_path) as deployment:
        addresses = ",".join(broker.address for broker in brokers)
        deployment.broker = BrokerClient(addresses)
        deployment.flags += ["--kafka", addresses]
        graph = deployment.create_graph()
        owner, standby = (deployment.start_worker(graph).wait_until_ready() for _ in range(2))
        graph.send_events(generate_events())
        graph.wait_until_at_rest()
        leader_id = deployment.broker.list_topics()[graph.predictions_topic].partitions[0].leader
        graph.send_events(generate_events(2_000, seed=1))
        brokers[leader_id - 1].kill()
        events = generate_events(seed=2)
        result = graph.run_rsm("send", "-", stdin=to_json_lines(events))
        assert result.returncode == 0, result.stderr
        graph.sent_events += events
        wait_until(
            lambda: deployment.broker.list_topics()[graph.predictions_topic].partitions[0].leader != leader_id,
            "a leader",
        )
        graph.assert_verified()
        for worker in (owner, standby):
            worker.wait_until_ready()
            assert "cannot connect" not in worker.log
            assert "Kafka or Redis did not answer" not in worker.log
