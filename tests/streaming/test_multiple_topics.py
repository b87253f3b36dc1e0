"""Existing topics on in-memory servers: deletions across partitions, and topics that are added and removed."""

import asyncio
import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import debezium_messages
import reference
from rsm_stream import limits
from rsm_stream.engine import scheduler
from rsm_stream.errors import RsmError
from rsm_stream.settings import NodeRule, Source
from rsm_stream.streaming import admin
from simulation.clock import run_in_virtual_time
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import TaskHarness, generate_path_graph, start_converged_harness, use_virtual_time
from simulation.servers import PartitionLog
from simulation.streams import encode_message, generate_messages
from streams import make_edge, make_label, make_node

START_S = 1_600_000_000


def create_harness(*topics):
    harness = TaskHarness()
    for topic in topics:
        harness.broker.add_source(Source(topic=topic))
    return harness


async def apply_events(harness, topic, *events):
    """Send `events`, wait until they are applied, and return the ids that have a prediction."""
    harness.broker.send(map(encode_message, events), topic=topic)
    await harness.wait_until_at_rest()
    return set(harness.predictions)


async def restart_worker(harness):
    await harness.kill_worker()
    harness.start_worker()
    await harness.wait_until_at_rest()


def make_deletion(node_id, ts=START_S):
    return {"op": "delete_node", "id": node_id, "ts": ts}


@use_virtual_time
async def test_older_events_from_another_partition_do_not_recreate_a_node_after_a_restart():
    harness = create_harness("other")
    harness.start_worker()
    await apply_events(harness, None, make_edge(7, "b"), make_deletion(7))
    await restart_worker(harness)
    older = [make_edge("c", 7), make_label(7, "A"), {"op": "node", "id": "7"}]
    assert await apply_events(harness, "other", *(event | {"ts": START_S - 1} for event in older)) == {"b", "c"}
    assert await apply_events(harness, "other", make_edge(7, "d", ts=START_S)) == {"7", "b", "c", "d"}
    await apply_events(harness, "other", make_edge(7, "b", ts=START_S - 1), make_deletion(7, START_S - 5))
    assert harness.checkpoint.sizes.edge_count == 1


@pytest.mark.parametrize("topics", [(), ("other",)])
@use_virtual_time
async def test_within_a_partition_order_decides_and_not_ts(topics):
    harness = create_harness(*topics)
    harness.start_worker()
    assert await apply_events(harness, None, make_deletion("a"), make_edge("a", "b", ts=START_S - 1)) == {"a", "b"}
    assert len(harness.database.tables["deletions"]) == len(topics)


@pytest.mark.parametrize("restarts", [False, True])
@use_virtual_time
async def test_a_late_deletion_removes_only_what_is_older(restarts):
    harness = create_harness("other")
    harness.start_worker()
    older = [
        make_node("a", {"age": 3.0, "size": 1.0}, "A"),
        make_edge("a", "b", type="pays", key="k"),
        make_edge("c", "a"),
        make_label("z", "A"),
    ]
    newer = [make_node("a", {"size": 2.0}), make_edge("a", "d"), make_label("z", "B")]
    older, newer = [event | {"ts": START_S - 1} for event in older], [event | {"ts": START_S + 1} for event in newer]
    await apply_events(harness, "other", *older, *newer)
    if restarts:
        await restart_worker(harness)
    await apply_events(harness, None, make_deletion("a"), make_deletion("z"), make_deletion("c"))
    harness.assert_invariants([*older, make_deletion("a"), make_deletion("z"), make_deletion("c"), *newer])
    await apply_events(harness, None, make_deletion("a", START_S + 2), make_deletion("z", START_S + 2))
    assert (set(harness.predictions), harness.database.tables["origins"]) == ({"b", "d"}, {})


@pytest.mark.parametrize("topic", [None, "other"])
@use_virtual_time
async def test_a_deletion_removes_newer_data_of_its_own_partition_and_future_data_of_any(topic):
    harness = create_harness("other")
    harness.start_worker()
    ts = START_S + 1 if topic is None else "2099-01-01T00:00:00Z"
    await apply_events(harness, topic, make_edge("a", "b", ts=ts), make_label("a", "A") | {"ts": ts})
    assert await apply_events(harness, None, make_deletion("a", START_S if topic is None else None)) == {"b"}


@settings(max_examples=60)
@given(seed=st.integers(), deletions_first=st.booleans(), pause_s=st.sampled_from([0.002, 3]))
def test_the_arrival_order_of_deletions_does_not_change_the_graph(seed, deletions_first, pause_s):
    messages = generate_messages(random.Random(seed), 30, list("abcd"), "AB")
    events = [message | {"ts": START_S + index} for index, message in enumerate(messages) if isinstance(message, dict)]
    # A deleted edge leaves no origin, so it cannot show that its endpoints are newer than a late deletion.
    events = [event for event in events if event["op"] != "delete_edge"]
    last_deletions = {event["id"]: event for event in events if event["op"] == "delete_node"}
    events = [event for event in events if event["op"] != "delete_node" or event is last_deletions[event["id"]]]
    expected = reference.build_graph(events, SETTINGS.directed_types)

    async def run_scenario():
        harness = create_harness("other")
        harness.start_worker()
        sends = [
            (None, last_deletions.values()),
            ("other", [event for event in events if event["op"] != "delete_node"]),
        ]
        for topic, chunk in sends if deletions_first else sends[::-1]:
            harness.broker.send(map(encode_message, chunk), topic=topic)
            await asyncio.sleep(pause_s)
        await harness.wait_until_at_rest()
        # Nodes that are left with nothing depend on the order in which both endpoints of an edge were deleted.
        featureless_ids = [node_id for node_id, features in expected.features.items() if not features]
        await apply_events(
            harness, "other", *(make_node(node_id) | {"ts": START_S + 99} for node_id in featureless_ids)
        )
        harness.assert_invariants(events)

    run_in_virtual_time(run_scenario())


@use_virtual_time
async def test_deletion_with_an_outlier_ts_uses_its_record_timestamp():
    harness = create_harness("other")
    harness.start_worker()
    await apply_events(harness, None, make_deletion("a", "5000-01-01T00:00:00Z"))
    assert await apply_events(harness, "other", make_edge("a", "b")) == {"a", "b"}


@use_virtual_time
async def test_a_tombstone_does_not_postpone_the_deletion_that_it_follows():
    harness = TaskHarness()
    harness.broker.add_source(
        Source(topic="accounts", format="debezium", primary_key="id", node=(NodeRule(id="{id}"),))
    )
    harness.start_worker()
    messages = [encode_message(debezium_messages.make_change("d", {"id": "a"}, ts=START_S)), None]
    harness.broker.send(messages, topic="accounts", key=debezium_messages.encode_key("a"))
    await harness.wait_until_at_rest()
    assert await apply_events(harness, None, make_edge("a", "b", ts=START_S - 1)) == {"b"}
    assert await apply_events(harness, None, make_edge("a", "b", ts=START_S + 1)) == {"a", "b"}


@use_virtual_time
async def test_deletions_are_retained_for_a_bounded_time_and_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RETAINED_DELETION_COUNT", 2)
    harness = create_harness("other")
    harness.broker.deletion_ttl_s = 20
    harness.start_worker()
    await apply_events(harness, None, *map(make_deletion, "abc"))
    assert harness.database.tables["deletions"].keys() == {b"b", b"c"}
    await asyncio.sleep(20)
    await apply_events(harness, None, make_deletion("d"))
    assert harness.database.tables["deletions"].keys() == {b"d"}
    assert await apply_events(harness, "other", make_edge("c", "d", ts=START_S - 1)) == {"c"}


@use_virtual_time
async def test_added_topic_keeps_its_offsets_while_it_is_not_read():
    harness = await start_converged_harness()
    harness.broker.add_source(Source(topic="other"))
    harness.broker.send([encode_message(make_edge("x", "y"))], topic="other")
    await restart_worker(harness)
    assert "x" in harness.predictions

    sources, harness.broker.sources = harness.broker.sources, []
    await restart_worker(harness)
    await admin.resume_graph(GRAPH_NAME, harness.log, harness.store, skip_count=0)
    await apply_events(harness, None, {"op": "delete_node", "id": "x"})
    assert "z" not in await apply_events(harness, "other", make_edge("y", "z"))
    harness.broker.sources = sources
    await restart_worker(harness)
    assert harness.predictions.keys() & set("xyz") == set("yz")


@pytest.mark.parametrize("compacted", [False, True])
@use_virtual_time
async def test_truncated_topic_is_accepted_for_a_new_graph_but_not_after_state_loss(compacted, caplog):
    harness = create_harness("other")
    harness.broker.compacted_topics = {"other"} if compacted else set()
    harness.broker.send(map(encode_message, [make_edge("a", "b"), make_edge("c", "d")]), topic="other")
    harness.broker.source_topics["other"][0].delete_records_before(1)
    harness.start_worker()
    await harness.wait_until_at_rest()
    assert (set(harness.predictions), "dropped its first" in caplog.text) == ({"c", "d"}, not compacted)

    if compacted:
        await admin.rebuild_graph(GRAPH_NAME, harness.log, harness.store, accept_loss=False)
    else:
        with pytest.raises(RsmError, match="other of graph shop no longer holds"):
            await admin.rebuild_graph(GRAPH_NAME, harness.log, harness.store, accept_loss=False)
    harness.database.lose_writes(10_000)
    if not compacted:
        assert "other has dropped its first 1 offsets" in await harness.wait_for_non_retriable_error()
        await admin.resume_graph(GRAPH_NAME, harness.log, harness.store, skip_count=0)
    await harness.wait_until_at_rest()
    assert set(harness.predictions) == {"c", "d"}


@use_virtual_time
async def test_resume_skips_in_one_partition_of_one_topic():
    harness = create_harness("other")
    harness.start_worker()
    await harness.wait_until_at_rest()
    await harness.kill_worker()
    harness.send_events(make_edge("a", "b"))
    harness.broker.send([encode_message(make_edge("c", "d"))], topic="other")
    await admin.resume_graph(GRAPH_NAME, harness.log, harness.store, skip_count=1, skipped_partition=1)
    await restart_worker(harness)
    assert set(harness.predictions) == {"a", "b"}


@use_virtual_time
async def test_another_predictions_topic_gets_every_node_even_if_it_is_longer():
    harness = await start_converged_harness()
    await harness.kill_worker()
    end, harness.broker.predictions = harness.broker.predictions[0].end_offset, [PartitionLog()]
    for _ in range(end + 5):
        harness.broker.predictions[0].append(b"foreign", b'{"seq": 0}')
    harness.broker.topic_overrides = {"predictions": "risk"}
    await restart_worker(harness)
    assert harness.broker.read_latest_predictions() == harness.database.tables["predictions"]


@use_virtual_time
async def test_a_row_can_be_deleted_by_its_key_after_a_restart():
    harness = TaskHarness()
    harness.broker.add_source(debezium_messages.PAYMENTS_SOURCE)
    harness.start_worker()
    await apply_events(
        harness,
        debezium_messages.PAYMENTS_SOURCE.topic,
        debezium_messages.make_payment_change("c", 1, "a", "b"),
        debezium_messages.make_change("t"),
    )
    await restart_worker(harness)
    await apply_events(harness, debezium_messages.PAYMENTS_SOURCE.topic, debezium_messages.make_payment_change("d", 1))
    assert (harness.checkpoint.sizes.node_count, harness.checkpoint.sizes.edge_count) == (2, 0)
    assert [json.loads(record.value)["topic"] for record in harness.broker.rejected.records] == [
        debezium_messages.PAYMENTS_SOURCE.topic
    ]


@use_virtual_time
async def test_watermark_jump_expires_edges_in_bounded_batches_without_further_events(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_EXPIRED_EDGE_COUNT", 10)
    harness = TaskHarness(replace(SETTINGS, edge_ttl=60))
    harness.start_worker()
    await apply_events(harness, None, *(event | {"ts": START_S} for event in generate_path_graph(200)))
    writes_before = len(harness.database.history)
    await apply_events(harness, None, *(make_edge("hub", number, ts=START_S + 900) for number in range(41)))
    remaining_ids = await apply_events(
        harness, None, *(make_edge("hub", number, ts=START_S + 900) for number in range(41, 51))
    )
    assert remaining_ids == {"n0", "n199", "hub", *map(str, range(51))}
    sizes = [len(tables["edges"]) for tables in harness.database.history[writes_before:]]
    assert max(before - after for before, after in pairwise(sizes)) <= 30
