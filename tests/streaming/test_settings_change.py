"""A takeover by a worker whose settings differ from the stored ones."""

import pytest
from msgspec.structs import replace

from rsm_stream.settings import Source
from rsm_stream.streaming import admin
from rsm_stream.streaming.preconditions import RETENTION_FIELD
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import TaskHarness, use_virtual_time
from streams import make_edge, make_node_deletion

START_S = 1_600_000_000


async def start_harness(edge_ttl):
    harness = TaskHarness(replace(SETTINGS, edge_ttl=edge_ttl))
    harness.broker.add_source(Source(topic="other"))
    harness.send_events(
        make_node_deletion("gone"), *(make_edge("hub", hour, ts=START_S + 3600 * hour) for hour in range(50))
    )
    harness.start_worker()
    await harness.wait_until_at_rest()
    return harness


async def take_over(harness, **settings):
    await harness.kill_worker()
    harness.settings = replace(harness.settings, **settings)
    harness.start_worker()


@pytest.mark.parametrize(("stored", "stored_text"), [("30d", "(30d)"), (None, "(unlimited)")])
@use_virtual_time
async def test_a_shorter_edge_ttl_is_refused_until_it_is_confirmed(stored, stored_text):
    harness = await start_harness(stored)
    await take_over(harness, edge_ttl=30)
    message = await harness.wait_for_non_retriable_error()
    assert all(part in message for part in ("edge_ttl=30s", stored_text, "50 edges", "rsm resume --graph shop"))
    assert len(harness.database.tables["edges"]) == 50

    assert (await admin.confirm_retention(harness.store)).edge_ttl == 30
    harness.send_events(*(make_edge("hub", f"new{index}", ts=START_S + 3600 * 50) for index in range(60)))
    await harness.wait_until_at_rest()
    assert len(harness.database.tables["edges"]) == 60


@use_virtual_time
async def test_a_corrected_setting_needs_no_confirmation_and_leaves_none_pending():
    harness = await start_harness("30d")
    await take_over(harness, edge_ttl=30)
    await harness.wait_for_non_retriable_error()
    await take_over(harness, edge_ttl="30d")
    await harness.wait_until_at_rest()
    assert await admin.confirm_retention(harness.store) is None
    assert len(harness.database.tables["edges"]) == 50


@use_virtual_time
async def test_a_shorter_deletion_ttl_is_refused():
    harness = await start_harness(None)
    harness.broker.deletion_ttl_s = 7
    await take_over(harness)
    assert "deletion_ttl=7s is shorter than the stored value (1h)" in await harness.wait_for_non_retriable_error()


async def rebuild_without_worker(harness):
    await harness.kill_worker()
    await admin.rebuild_graph(GRAPH_NAME, harness.log, harness.store, accept_loss=False)


@pytest.mark.parametrize("has_retention_field", [True, False])  # format 1 has none
@use_virtual_time
async def test_a_shorter_edge_ttl_is_refused_after_rebuilds_until_it_is_confirmed(has_retention_field):
    harness = await start_harness("30d")
    if not has_retention_field:
        harness.database.write({"meta": {RETENTION_FIELD: None}}, {})
    for _ in range(2):
        await rebuild_without_worker(harness)
    await take_over(harness, edge_ttl=30)
    assert "edge_ttl=30s is shorter than the stored value (30d)" in await harness.wait_for_non_retriable_error()

    assert (await admin.confirm_retention(harness.store)).edge_ttl == 30
    await harness.wait_until_at_rest()
    assert 0 < len(harness.database.tables["edges"]) < 50


@use_virtual_time
async def test_a_rebuild_keeps_the_deletion_ttl_and_accepts_the_stored_retention():
    harness = await start_harness("30d")
    await rebuild_without_worker(harness)
    harness.broker.deletion_ttl_s = 7
    await take_over(harness)
    assert "deletion_ttl=7s is shorter than the stored value (1h)" in await harness.wait_for_non_retriable_error()
    harness.broker.deletion_ttl_s = 3600
    await harness.wait_until_at_rest()
    assert len(harness.database.tables["edges"]) == 50


@use_virtual_time
async def test_a_graph_that_never_held_data_accepts_a_shorter_edge_ttl():
    harness = TaskHarness()
    harness.start_worker()
    await harness.wait_until_at_rest()
    await take_over(harness, edge_ttl=30)
    await harness.wait_until_at_rest()
    assert harness.metrics.failure_count == 0


@use_virtual_time
async def test_a_setting_that_deletes_nothing_is_logged_once(caplog):
    harness = await start_harness("30d")
    for _ in range(2):
        await take_over(harness, edge_ttl="60d", min_confidence=0.5)
        await harness.wait_until_at_rest()
    assert [message for message in caplog.messages if "differs" in message] == [
        "the setting edge_ttl=5184000.0 differs from the stored value 2592000.0, and replaces it",
        "the setting min_confidence=0.5 differs from the stored value 0.0, and replaces it",
    ]
