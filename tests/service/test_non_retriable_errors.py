"""Each non-retriable error, and the remediation that its message names.

A worker exits if all its graphs fail with such an error. Otherwise it runs the others and retries the failed graph.
Each function in `FAULTS` returns the expected message fragment and the remediation command.
"""

import json

import pytest

from local_servers import run_temporary_redis
from polling import wait_until
from service.driver import Deployment
from service.streams import generate_events
from streams import make_edge


def recreate_events_topic(deployment, graph, event_count):
    deployment.broker.delete_topic(graph.events_topic)
    wait_until(lambda: graph.events_topic not in deployment.broker.list_topics(), "the topic's deletion")
    deployment.broker.create_topic(graph.events_topic)
    graph.send_events(generate_events(event_count, seed=1))


def recreate_topic_with_fewer_events(deployment, graph):
    recreate_events_topic(deployment, graph, 50)
    return "recreated", ["resume"]


def recreate_topic_with_more_events(deployment, graph):
    graph.sent_events = []
    recreate_events_topic(deployment, graph, 500)
    return "recreated", ["rebuild", "--yes"]


def delete_unconsumed_events(deployment, graph):
    deployment.broker.produce(graph.events_topic, generate_events(20, prefix="dropped"))
    deployment.broker.delete_records_before(graph.events_topic, 320)
    return "out of range", ["resume"]


def flush_redis_after_retention(deployment, graph):
    deployment.redis.delete(*deployment.redis.keys(graph.get_redis_key("*")))
    deployment.broker.delete_records_before(graph.events_topic, 200)
    graph.sent_events = graph.sent_events[200:]
    return "nothing is stored", ["resume"]


def add_events_partition(deployment, graph):
    deployment.broker.increase_partitions(graph.events_topic, 2)
    graph.send_events(generate_events(50, prefix="second"), partition=1)
    return "had 1 partitions and now has 2", ["resume"]


def delete_table(deployment, graph, table="edges"):
    assert deployment.redis.delete(graph.get_redis_key(table)) == 1
    return "is corrupt", ["rebuild", "--yes"]


def delete_model(deployment, graph):
    return delete_table(deployment, graph, "model")


FAULTS = (
    recreate_topic_with_fewer_events,
    recreate_topic_with_more_events,
    delete_unconsumed_events,
    flush_redis_after_retention,
    add_events_partition,
    delete_table,
    delete_model,
)


def populate_graphs(deployment, *graphs):
    worker = deployment.start_worker(*graphs).wait_until_ready()
    for graph in graphs:
        graph.send_events(generate_events())
    for graph in graphs:
        graph.wait_until_at_rest()
    worker.stop()


def get_readiness_error(worker, graph):
    response = worker.request("/readyz")
    return response.json()["problems"].get(f"graph {graph.name}", "") if response.status else ""


def apply_remediation(graph, command):
    result = graph.run_rsm(*command)
    assert result.returncode == 0, result.stderr
    graph.send_events(generate_events(50, seed=2))


@pytest.fixture(scope="module")
def faulty_deployment(kafka, redis_server, tmp_path_factory):
    """A worker that started on one healthy graph, and one graph for each fault."""
    with Deployment(kafka, redis_server, tmp_path_factory.mktemp("faults")) as deployment:
        healthy, graphs = (
            deployment.create_graph(),
            {inject_fault: deployment.create_graph() for inject_fault in FAULTS},
        )
        populate_graphs(deployment, *graphs.values())
        cases = {inject_fault: (graph, *inject_fault(deployment, graph)) for inject_fault, graph in graphs.items()}
        yield deployment.start_worker(healthy, *graphs.values()), healthy, cases


@pytest.mark.parametrize("inject_fault", FAULTS)
def test_failed_graph_is_isolated_and_runs_after_remediation(faulty_deployment, inject_fault):
    worker, healthy, cases = faulty_deployment
    graph, cause, command = cases[inject_fault]
    wait_until(lambda: cause in get_readiness_error(worker, graph), f"the error {cause!r}")
    assert f"rsm {command[0]} --graph {graph.name}" in get_readiness_error(worker, graph)
    healthy.send_events(generate_events(20))
    apply_remediation(graph, command)
    healthy.assert_consistent()
    graph.assert_consistent()


def test_worker_exits_if_all_graphs_fail_and_remediations_work_offline(deployment):
    graphs = {inject_fault: deployment.create_graph() for inject_fault in FAULTS}
    populate_graphs(deployment, *graphs.values())
    cases = [(graph, *inject_fault(deployment, graph)) for inject_fault, graph in graphs.items()]
    failed_worker = deployment.start_worker(*graphs.values())
    assert failed_worker.wait_for_exit() == 1
    assert "Traceback" not in failed_worker.log
    for graph, cause, command in cases:
        assert any(graph.name in line and cause in line for line in failed_worker.log.splitlines())
        apply_remediation(graph, command)
    deployment.start_worker(*graphs.values())
    for graph in graphs.values():
        graph.assert_consistent()
    verify_result = graph.run_rsm("verify", *(f"--graph={graph.name}" for graph in graphs.values()))
    assert verify_result.returncode == 0, verify_result.stdout + verify_result.stderr


def test_running_worker_detects_topic_changes(deployment):
    repartitioned, deleted, unpublished, healthy = graphs = [deployment.create_graph() for _ in range(4)]
    worker = deployment.start_worker(*graphs).wait_until_ready()
    for graph in graphs:
        graph.send_events(generate_events())
    for graph in graphs:
        graph.wait_until_at_rest()
    add_events_partition(deployment, repartitioned)
    deployment.broker.delete_topic(deleted.events_topic)
    deployment.broker.delete_topic(unpublished.predictions_topic)

    wait_until(lambda: "now has 2" in get_readiness_error(worker, repartitioned), "the partition count error")
    apply_remediation(repartitioned, ["resume"])
    wait_until(lambda: "recreated" in get_readiness_error(worker, deleted), "the recreated topic error")
    assert deployment.broker.get_topic_config(deleted.events_topic)["retention.ms"] == "-1"
    apply_remediation(deleted, ["resume"])
    wait_until(
        lambda: unpublished.read_published_predictions() == unpublished.read_table("predictions"),
        "all predictions to be republished",
    )
    assert healthy.run_rsm("rebuild", "--yes").returncode == 0
    for graph in graphs:
        graph.assert_consistent()


def test_added_predictions_partitions_fail_until_topic_is_recreated(deployment, graph):
    populate_graphs(deployment, graph)
    deployment.broker.increase_partitions(graph.predictions_topic, 2)
    failed_worker = deployment.start_worker(graph)
    assert failed_worker.wait_for_exit() == 1
    assert "Delete the topic and create it again" in failed_worker.log.splitlines()[-1]
    deployment.broker.delete_topic(graph.predictions_topic)
    deployment.broker.create_topic(graph.predictions_topic, 2)
    deployment.start_worker(graph).wait_until_ready()
    graph.assert_consistent()


def test_newer_storage_format_is_not_modified(deployment, graph):
    deployment.broker.create_topic(graph.events_topic)
    deployment.redis.hset(graph.get_redis_key("meta"), "checkpoint", json.dumps({"version": 999}))
    original_meta = graph.read_table("meta")
    failed_worker = deployment.start_worker(graph)
    assert failed_worker.wait_for_exit() == 1
    assert "Upgrade rsm-stream" in failed_worker.log.splitlines()[-1]
    for command in (["status"], ["resume"]):
        result = graph.run_rsm(*command)
        assert (result.returncode, "Upgrade rsm-stream" in result.stderr) == (1, True)
        assert graph.read_table("meta") == original_meta


def test_eviction_policy_is_rejected_at_startup_and_at_runtime(kafka, tmp_path):
    with run_temporary_redis({"maxmemory": "100mb"}) as server, Deployment(kafka, server, tmp_path) as deployment:
        graph = deployment.create_graph()
        worker = deployment.start_worker(graph).wait_until_ready()
        deployment.redis.config_set("maxmemory-policy", "allkeys-lru")
        worker.wait_until_unready("maxmemory-policy noeviction")
        failed_worker = deployment.start_worker(deployment.create_graph())
        assert failed_worker.wait_for_exit() == 1
        assert "maxmemory-policy noeviction" in failed_worker.log.splitlines()[-1]
        deployment.redis.config_set("maxmemory-policy", "noeviction")
        worker.wait_until_ready()


def test_verify_detects_tampering_and_rebuild_repairs_it(deployment):
    in_hash, in_topic, in_both, missing = graphs = [deployment.create_graph() for _ in range(4)]
    populate_graphs(deployment, *graphs)
    for graph in graphs:
        key, value = next(item for item in graph.read_table("predictions").items() if b'"predicted"' in item[1])
        forged = json.dumps(json.loads(value) | {"label": "forged", "probabilities": {"forged": 1.0}})
        if graph in (in_hash, in_both):
            deployment.redis.hset(graph.get_redis_key("predictions"), key, forged)
        if graph in (in_topic, in_both):
            deployment.broker.produce(graph.predictions_topic, [forged], key=key)
        if graph is missing:
            deployment.redis.delete(graph.get_redis_key("predictions"))
    graph_flags = [f"--graph={graph.name}" for graph in graphs[1:]]
    result = in_hash.run_rsm("verify", *graph_flags)
    assert result.returncode == 1
    assert all(f"graph {graph.name} has" in result.stderr for graph in graphs)
    assert "forged" in result.stdout

    assert in_hash.run_rsm("rebuild", "--yes", *graph_flags).returncode == 0
    deployment.start_worker(*graphs)
    assert in_hash.run_rsm("verify", *graph_flags).returncode == 0


def test_rebuild_requires_confirmation_of_data_loss(deployment, graph):
    populate_graphs(deployment, graph)
    deployment.broker.delete_records_before(graph.events_topic, 100)
    assert graph.run_rsm("rebuild", "--accept-loss", stdin="n\n").returncode == 1
    result = graph.run_rsm("rebuild", "--yes")
    assert (result.returncode, "--accept-loss" in result.stderr) == (1, True)
    graph.assert_consistent()

    assert graph.run_rsm("rebuild", "--yes", "--accept-loss").returncode == 0
    graph.sent_events = graph.sent_events[100:]
    deployment.start_worker(graph)
    graph.assert_consistent()


def test_a_standby_with_a_shorter_edge_ttl_deletes_nothing_until_it_is_confirmed(deployment, graph):
    graph.send_events([make_edge("hub", hour, ts=1_700_000_000 + 3600 * hour) for hour in range(200)])
    worker = deployment.start_worker(graph, flags=["--edge-ttl", "30d"])
    graph.wait_until_at_rest()
    worker.stop()
    worker = deployment.start_worker(graph, flags=["--edge-ttl", "30"])
    assert worker.wait_for_exit() == 1
    assert "edge_ttl=30s is shorter than the stored value (30d)" in worker.log
    assert len(graph.read_table("edges")) == 200

    assert "confirmed edge_ttl=30s" in graph.run_rsm("resume").stdout
    deployment.start_worker(graph, flags=["--edge-ttl", "30"])
    wait_until(lambda: len(graph.read_table("edges")) == 1, "the edges to expire")
