"""Failure handling of the stream task that is hard to reproduce on real servers."""

import asyncio
import re
from functools import partial
from itertools import pairwise

import pytest

from rsm_stream.engine import scheduler
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.errors import RsmError, UnavailableError
from rsm_stream.storage.checkpoint import FENCING_TOKEN_FIELD
from rsm_stream.streaming import admin
from rsm_stream.streaming.worker import Worker
from simulation.adapters import InMemoryBackend, Transport, VirtualRuntime
from simulation.clock import get_time_s, wait_until
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import (
    ScriptedTransport,
    TaskHarness,
    generate_path_graph,
    start_converged_harness,
    use_virtual_time,
)
from simulation.servers import PartitionLog
from streams import make_edge, make_label

POISON = {"op": "node", "id": "poison"}


@pytest.fixture
def crash_on_poison(monkeypatch):
    apply = Engine.apply_events

    def apply_or_crash(engine, events, times_ms):
        if any(getattr(event, "id", None) == "poison" for event in events):
            raise ZeroDivisionError
        return apply(engine, events, times_ms)

    monkeypatch.setattr(Engine, "apply_events", apply_or_crash)


@pytest.mark.usefixtures("crash_on_poison")
@pytest.mark.parametrize(("neighbour_count", "outcome"), [(0, None), (0, "committed"), (5, None), (400, "committed")])
@use_virtual_time
async def test_a_second_crash_is_refused_and_the_advised_skip_loses_only_its_event(neighbour_count, outcome):
    harness = await start_converged_harness()
    harness.send_events(*(make_edge("n1", f"before{number % 9}") for number in range(neighbour_count)), outcome=outcome)
    harness.broker.send([b"never committed"], outcome="aborted")
    harness.send_events(POISON, *(make_edge("n2", f"after{number % 9}") for number in range(neighbour_count)))
    advice = re.search(r"crashed twice .* --skip (\d+)", await harness.wait_for_non_retriable_error())

    await admin.resume_graph(GRAPH_NAME, harness.log, harness.store, skip_count=int(advice[1]))
    await harness.wait_until_at_rest()
    harness.events.remove(POISON)
    harness.assert_invariants()
    assert harness.supervisor.non_retriable_error is None


@use_virtual_time
async def test_a_skip_moves_one_partition_only():
    harness = TaskHarness()
    harness.broker.events.append(PartitionLog())
    for partition in (0, 1):
        harness.broker.send([b"{}"] * 3, partition)
    assert list(
        (await admin.resume_graph(GRAPH_NAME, harness.log, harness.store, skip_count=2, skipped_partition=1)).values()
    ) == [0, 2]


@use_virtual_time
async def test_a_rebuild_refuses_a_newer_format():
    harness = TaskHarness()
    await harness.store.write_changes({"meta": {b"checkpoint": b'{"version": 999}'}, "labels": {b"a": b"x"}}, {})
    with pytest.raises(RsmError, match="Upgrade"):
        await admin.rebuild_graph(GRAPH_NAME, harness.log, harness.store, accept_loss=True)
    assert await harness.store.get_field("labels", b"a") == b"x"


@use_virtual_time
async def test_a_crash_in_a_fit_is_not_attributed_to_an_event(monkeypatch):
    monkeypatch.setattr(GraphSnapshot, "fit", lambda *_, **__: 1 / 0)
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4))
    harness.start_worker()
    assert "skipping will not help" in await harness.wait_for_non_retriable_error()
    assert len(harness.predictions) == 4


@use_virtual_time
async def test_backoff_grows_to_its_maximum_and_the_graph_recovers():
    attempts_s = []

    async def fail_during_outage(name):
        if get_time_s() < 600:
            attempts_s.append(get_time_s())
            raise UnavailableError("down")

    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4))
    harness.start_worker(ScriptedTransport(fail_during_outage))
    await asyncio.sleep(599)
    waits_s = [later - earlier for earlier, later in pairwise(attempts_s)]
    assert waits_s[0] <= 0.2
    assert all(5 <= wait_s <= 10 for wait_s in waits_s[6:])
    assert harness.supervisor.readiness_error == "down"
    await wait_until(lambda: harness.metrics.at_rest, timeout_s=15)
    harness.assert_invariants()


@pytest.mark.parametrize("pause_s", [0.01, 0.26, 0.3, 0.6, 1.1])
@use_virtual_time
async def test_at_rest_means_that_counted_events_have_taken_full_effect(monkeypatch, pause_s):
    monkeypatch.setattr(scheduler, "_SCORED_NODE_COUNT", 1)
    monkeypatch.setattr(scheduler, "_SCORED_NODES_PER_EVENT", 1)
    monkeypatch.setattr(scheduler, "_IDLE_SCORED_NODE_COUNT", 1)
    harness, checked = TaskHarness(), set()

    async def check_before_call(name):
        if harness.metrics.at_rest:
            assert_full_effect()
        if name == "store.write":
            await asyncio.sleep(0.05)  # so that events arrive while a checkpoint is under way

    def assert_full_effect():
        state = harness.metrics.event_count, harness.checkpoint.revision
        if state not in checked:
            harness.assert_invariants(harness.events[: harness.metrics.event_count])
            checked.add(state)

    harness.start_worker(ScriptedTransport(check_before_call, fit_duration_s=0.1))
    for number, event in enumerate(
        [*generate_path_graph(6), make_label("n2", "C"), make_edge("n1", "n4"), make_label("n2", None)]
    ):
        harness.send_events(event)
        await asyncio.sleep(pause_s * (1 + number % 2))
    await harness.wait_until_at_rest()
    assert_full_effect()
    assert (harness.metrics.failure_count, harness.metrics.event_count) == (0, len(harness.events))


@use_virtual_time
async def test_events_are_checkpointed_while_a_fit_is_stuck():
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4))
    harness.start_worker(ScriptedTransport(fit_duration_s=60))
    await asyncio.sleep(1)
    harness.send_events(make_edge("n1", "late"))
    await wait_until(lambda: "late" in harness.predictions, timeout_s=1)
    await asyncio.sleep(50)
    assert (harness.checkpoint.model_id, harness.checkpoint.at_rest, harness.metrics.at_rest) == (0, False, False)
    await harness.wait_until_at_rest()
    harness.assert_invariants()


@use_virtual_time
async def test_one_refused_graph_does_not_stop_the_others():
    good, bad = TaskHarness(), TaskHarness()
    bad.send_events(*generate_path_graph(4))
    bad.broker.events[0].delete_records_before(2)
    backend = InMemoryBackend({"bad": (bad.broker, bad.database), "good": (good.broker, good.database)}, Transport())
    worker, stop = Worker(["bad", "good"], SETTINGS, backend, VirtualRuntime(Transport())), asyncio.Event()
    running = asyncio.create_task(worker.run(stop))
    await asyncio.sleep(30)
    good.send_events(*generate_path_graph(4))
    await wait_until(lambda: worker.metrics["good"].event_count and worker.metrics["good"].at_rest)
    good.assert_invariants()
    assert list(worker.get_readiness_errors()) == ["graph bad"]
    assert "rsm resume --graph bad" in worker.get_readiness_errors()["graph bad"]
    stop.set()
    await running


@pytest.mark.parametrize("commit_count", range(1, 12))
@use_virtual_time
async def test_reconciliation_survives_a_new_model_and_a_second_crash(monkeypatch, commit_count):
    harness = await start_converged_harness(12)
    harness.send_events(
        make_edge("n3", "n4"), make_label("n5", "A"), make_label("n5", None)
    )  # makes a refit due that changes nothing
    await wait_until(lambda: harness.metrics.event_count == len(harness.events))
    await harness.kill_worker()
    for key, value in harness.database.tables["predictions"].items():
        harness.broker.predictions[0].append(key, None if b"predicted" in value else b'{"seq": -1}')
    harness.broker.predictions[0].history.clear()
    monkeypatch.setattr(scheduler, "_SCORED_NODE_COUNT", 1)
    monkeypatch.setattr(scheduler, "_SCORED_NODES_PER_EVENT", 1)
    monkeypatch.setattr(scheduler, "_IDLE_SCORED_NODE_COUNT", 1)
    monkeypatch.setattr(scheduler, "_SWEEP_VISIT_COUNT", 0)

    write_count = len(harness.database.history)
    harness.start_worker(ScriptedTransport(fit_duration_s=0))
    await wait_until(lambda: len(harness.database.history) >= write_count + 3 + commit_count, poll_interval_s=0.001)
    await harness.kill_worker()
    harness.start_worker()
    await harness.wait_until_at_rest()
    harness.assert_invariants()


@pytest.mark.parametrize("node_id", ["n0", "new"])
@use_virtual_time
async def test_a_load_neither_keeps_nor_refuses_writes_that_the_store_then_loses(node_id, caplog):
    harness = await start_converged_harness()
    await harness.kill_worker()
    scan_count = 0

    async def interfere(name):
        nonlocal scan_count
        scan_count += name == "store.scan"
        if name == "store.scan" and scan_count == 1:  # frozen, while a successor stores an event
            successor = TaskHarness()
            successor.broker, successor.database = harness.broker, harness.database
            harness.send_events({"op": "node", "id": node_id, "features": {"size": 1.0}})
            successor.start_worker()
            await wait_until(lambda: successor.metrics.event_count)
            await successor.kill_worker()
        if name == "store.scan" and scan_count == 3:  # the nodes are read by now
            harness.database.lose_writes(len(harness.database.history) - write_count - 2)

    write_count = len(harness.database.history)
    harness.start_worker(ScriptedTransport(interfere))
    await harness.wait_until_at_rest()
    harness.assert_invariants()
    assert "is corrupt" not in caplog.text


def recreate_events(harness):
    harness.broker.events[0] = PartitionLog()
    harness.broker.send([b'{"op": "node", "id": "n0"}'] * 20)


def drop_unread_events(harness):
    harness.broker.send([b'{"op": "node", "id": "dropped"}'])
    harness.broker.events[0].delete_records_before(harness.broker.events[0].end_offset)


@pytest.mark.parametrize(
    ("inject_fault", "cause", "command"),
    [
        (recreate_events, "was recreated", "resume"),
        (drop_unread_events, "out of range", "resume"),
        (lambda harness: harness.broker.events.append(PartitionLog()), "now has 2", "resume"),
        (lambda harness: harness.database.write({"nodes": {b"n2": None}}, {}), "is corrupt", "rebuild"),
    ],
)
@use_virtual_time
async def test_a_non_retriable_error_names_a_command_that_resolves_it(inject_fault, cause, command):
    harness = await start_converged_harness()
    await harness.kill_worker()
    inject_fault(harness)
    harness.start_worker()
    assert re.search(f"{cause}.*'rsm {command} --graph", await harness.wait_for_non_retriable_error())
    repair = {
        "resume": partial(admin.resume_graph, skip_count=0),
        "rebuild": partial(admin.rebuild_graph, accept_loss=False),
    }
    await repair[command](GRAPH_NAME, harness.log, harness.store)
    harness.send_events(make_edge("n1", "later"))
    await harness.wait_until_at_rest()
    harness.assert_invariants()


@pytest.mark.parametrize("new_node_count", [0, 1, 40])
@use_virtual_time
async def test_a_predictions_topic_recreated_under_a_running_task_is_republished(new_node_count):
    harness = await start_converged_harness()
    old, harness.broker.predictions[0] = harness.broker.predictions[0], PartitionLog()
    harness.broker.predictions[0].history = old.history  # seq must keep increasing
    harness.send_events(*({"op": "node", "id": f"new{number}"} for number in range(new_node_count)))
    await harness.wait_until_at_rest()
    harness.assert_invariants()


@use_virtual_time
async def test_seq_increases_although_the_store_loses_a_rebuild():
    harness = await start_converged_harness()
    for name in "ABABAB":  # uses up more seq than the rebuild will
        harness.send_events(make_label("n2", name))
        await harness.wait_until_at_rest()
    write_count = len(harness.database.history)
    await admin.rebuild_graph(GRAPH_NAME, harness.log, harness.store, accept_loss=False)
    await harness.wait_until_at_rest()
    harness.database.lose_writes(len(harness.database.history) - write_count)
    await harness.wait_until_at_rest()
    harness.assert_invariants()


@use_virtual_time
async def test_resume_works_while_a_refused_worker_retries():
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4))
    harness.broker.events[0].delete_records_before(2)

    async def replace_token(name):
        harness.database.write({"meta": {FENCING_TOKEN_FIELD: b"a refused worker"}}, {})

    store = InMemoryBackend(
        {GRAPH_NAME: (harness.broker, harness.database)}, ScriptedTransport(replace_token)
    ).get_state_store(GRAPH_NAME)
    assert list((await admin.resume_graph(GRAPH_NAME, harness.log, store, skip_count=0)).values()) == [2]


@use_virtual_time
async def test_verify_waits_for_a_worker_that_has_stored_nothing_yet():
    async def read_topic():
        return dict(await anext(harness.store.scan_table("predictions")))

    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4))
    asyncio.get_running_loop().call_later(15, harness.start_worker)
    result = await admin.verify_predictions(
        GRAPH_NAME, harness.log, harness.store, VirtualRuntime(Transport()), read_topic, timeout_s=60
    )
    assert (result.node_count, result.mismatches) == (4, [])


@use_virtual_time
async def test_verify_reports_mismatches_and_requires_a_graph_at_rest():
    harness = await start_converged_harness()
    await harness.kill_worker()

    def verify():
        runtime = VirtualRuntime(Transport())
        return admin.verify_predictions(
            GRAPH_NAME, harness.log, harness.store, runtime, harness.log.read_latest_predictions, timeout_s=1
        )

    assert (await verify()).mismatches == []
    harness.broker.predictions[0].append(b"n1", None)
    wrong = harness.database.tables["predictions"][b"n4"].replace(b'"n4"', b'"n2"')
    harness.broker.predictions[0].append(b"n2", wrong)
    harness.database.write({"predictions": {b"n2": wrong}}, {})
    recomputed, topic = (await verify()).mismatches
    assert topic.startswith("b'n1': the topic has None")
    assert recomputed.startswith("'n2': stored as")
    harness.send_events(make_edge("n1", "n3"))
    with pytest.raises(RsmError, match="did not come to rest"):
        await verify()


@use_virtual_time
async def test_a_graph_comes_to_rest_although_one_sweep_takes_many_batches(monkeypatch):
    monkeypatch.setattr(scheduler, "_SWEEP_VISIT_COUNT", 10)
    monkeypatch.setattr(scheduler, "_IDLE_VISIT_COUNT", 10)
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4), *({"op": "node", "id": f"alone{number}"} for number in range(300)))
    harness.start_worker()
    await harness.wait_until_at_rest()
    harness.assert_invariants()
