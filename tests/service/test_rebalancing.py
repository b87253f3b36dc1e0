import asyncio
from collections import Counter
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from polling import wait_until
from rsm_stream.backends.kafka.backend import KafkaRedisBackend
from rsm_stream.backends.kafka.cluster import KafkaCluster
from rsm_stream.backends.kafka.group import assign_topics
from rsm_stream.settings import ConnectionSettings, ServiceSettings
from service.streams import generate_events

MEMBERS, TOPICS = st.sampled_from("wxyz"), st.lists(st.sampled_from("abcdefghi"), unique=True)


def group_by_member(owners):
    return {member: [topic for topic in owners if owners[topic] == member] for member in owners.values()}


@given(subscriptions=st.dictionaries(MEMBERS, TOPICS), previous=st.dictionaries(MEMBERS, TOPICS))
@example(subscriptions={"x": ["a"], "w": ["a", "b"], "y": ["b", "c"]}, previous={})
def test_every_topic_is_assigned_to_a_subscriber_and_assignment_is_stable(subscriptions, previous):
    owners = assign_topics(subscriptions, previous)
    assert owners.keys() == {topic for topics in subscriptions.values() for topic in topics}
    assert all(topic in subscriptions[member] for topic, member in owners.items())
    assert assign_topics(subscriptions, group_by_member(owners)) == owners


@given(members=st.sets(MEMBERS, min_size=1), topics=TOPICS, previous=st.dictionaries(MEMBERS, TOPICS))
def test_identical_subscriptions_get_balanced_assignments(members, topics, previous):
    load = Counter(assign_topics(dict.fromkeys(members, topics), previous).values())
    assert max(load[member] for member in members) - min(load[member] for member in members) <= 1


def test_new_member_receives_only_enough_topics_to_balance_load():
    assert assign_topics({"old": ["a"], "new": ["a"]}, {"old": ["a"]}) == {"a": "old"}
    owners = assign_topics(dict.fromkeys(["x", "y", "new"], "abcdef"), {"x": "abc", "y": "def"})
    assert sum(member == "new" for member in owners.values()) == 2
    assert all(topic in {"x": "abc", "y": "def", "new": "abcdef"}[member] for topic, member in owners.items())


def count_graphs_per_worker(workers, graphs):
    """Return the workers' sorted graph counts, or None unless every graph has exactly one owner."""
    owned = [[worker.is_owner_of(graph.name) for graph in graphs] for worker in workers]
    return sorted(map(sum, owned)) if all(sum(owners) == 1 for owners in zip(*owned, strict=True)) else None


def test_graphs_are_balanced_and_reassigned_after_stop_or_crash(deployment):
    graphs = [deployment.create_graph() for _ in range(6)]
    workers = [deployment.start_worker(*graphs, flags=["--session-timeout-s", 4]) for _ in range(3)]
    for stop_method, expected in (("kill", [2, 2, 2]), ("stop", [3, 3]), (None, [6])):
        wait_until(lambda: count_graphs_per_worker(workers, graphs) == expected, f"graph counts of {expected}")  # noqa: B023
        for graph in graphs:
            graph.send_events(generate_events(100, seed=len(workers)))
        if stop_method:
            getattr(workers.pop(), stop_method)()
    for graph in graphs:
        graph.assert_consistent()


def test_standby_is_ready_serves_lookups_and_takes_over(deployment, graph):
    owner = deployment.start_worker(graph, flags=["--session-timeout-s", 4]).wait_until_ready()
    graph.send_events([*generate_events(), {"op": "node", "id": "a"}])
    standby = deployment.start_worker(graph).wait_until_ready()
    graph.wait_until_at_rest()
    assert (owner.is_owner_of(graph.name), standby.is_owner_of(graph.name)) == (True, False)
    assert owner.log.count("running, from") == 1  # the standby's join did not restart its task
    assert standby.request(f"/v1/graphs/{graph.name}/nodes/a").status == 200

    owner.kill()
    graph.send_events(generate_events(seed=1))
    graph.assert_consistent()
    assert standby.is_owner_of(graph.name)


def test_joining_opens_one_admin_client_and_never_scans_all_tasks(deployment, kafka, redis_server):
    graphs = [deployment.create_graph() for _ in range(4)]
    connections = ConnectionSettings(
        graph=tuple(graph.name for graph in graphs), kafka=kafka.address, redis=redis_server.url
    )

    async def join_group():
        backend = KafkaRedisBackend(connections, ServiceSettings(group=deployment.group))
        assignments = backend.watch_assignments()
        with (
            mock.patch.object(
                KafkaCluster, "open_admin_client", autospec=True, side_effect=KafkaCluster.open_admin_client
            ) as admin,
            mock.patch.object(asyncio, "all_tasks", side_effect=asyncio.all_tasks) as all_tasks,
        ):
            assert await anext(assignments) == set(connections.graph)
        await asyncio.gather(assignments.aclose(), backend.close())
        return admin.call_count, all_tasks.call_count

    assert asyncio.run(join_group()) == (1, 0)
    assert {graph.rejected_topic for graph in graphs} <= deployment.broker.list_topics().keys()
