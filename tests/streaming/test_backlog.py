"""What a worker keeps correct, and what it defers, under a backlog."""

import asyncio
import json

import numpy as np
import pytest

from engine_harness import build_fitted_engine
from rsm_stream.engine import scheduler
from rsm_stream.engine.engine import Engine
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models.base import CONVERGENCE_TOLERANCE
from rsm_stream.storage.tables import load_stored_graph
from rsm_stream.streaming.processor import BatchProcessor
from simulation.adapters import Transport, VirtualRuntime
from simulation.clock import wait_until
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import ScriptedTransport, TaskHarness, generate_path_graph, use_virtual_time
from streams import generate_planted_graph, make_edge, update_view


def create_chunked_transport(size, **script):
    transport = ScriptedTransport(**script)
    # A fetch returns one record fewer than the chunk size, so that it can be empty.
    transport.choose_chunk_size = lambda count: min(count, size + 1)
    return transport


async def converge_and_stop(events):
    """Converge on `events` and stop the worker, so that the next events form a backlog."""
    harness = TaskHarness()
    harness.send_events(*events)
    harness.start_worker()
    await harness.wait_until_at_rest()
    await harness.kill_worker()
    return harness


@pytest.fixture
def batch_results(monkeypatch):
    results, process_batch = [], BatchProcessor.process_batch

    def record_result(*arguments):
        results.append(process_batch(*arguments))
        return results[-1]

    monkeypatch.setattr(BatchProcessor, "process_batch", record_result)
    return results


@use_virtual_time
async def test_backlog_waits_for_the_first_model():
    harness = TaskHarness()
    harness.send_events(*generate_path_graph(4), *(make_edge("n1", f"late{number}") for number in range(100)))
    harness.start_worker(create_chunked_transport(5, fit_duration_s=2))
    await wait_until(lambda: harness.metrics.event_count == 105)
    assert harness.predictions["late99"]["basis"] == "predicted"


@use_virtual_time
async def test_labels_match_a_recomputation_under_an_early_model(monkeypatch):
    monkeypatch.setattr(scheduler, "_SCORED_NODE_COUNT", 100)
    events, _ = generate_planted_graph(nodes=8_000, classes=20, features=8, homophily=0.65)
    harness = await converge_and_stop(events[:3_000])
    harness.send_events(*events[3_000:])
    harness.start_worker(create_chunked_transport(2_000, fit_duration_s=1_000))
    await wait_until(lambda: harness.metrics.event_count > 35_000, poll_interval_s=0.001)
    await harness.kill_worker()

    assert harness.metrics.lag > scheduler.BACKLOG_EVENT_COUNT
    loaded = await load_stored_graph(
        harness.store, harness.checkpoint, GRAPH_NAME, SETTINGS, VirtualRuntime(Transport()).run_compute
    )
    published, exact = harness.predictions, loaded.engine.predict_all()
    assert published.keys() == {prediction.id for prediction in exact}
    assert np.mean([published[prediction.id]["label"] == prediction.label for prediction in exact]) > 0.99


@pytest.mark.parametrize("is_killed", [False, True])
@use_virtual_time
async def test_probability_updates_are_deferred_until_the_backlog_ends(monkeypatch, batch_results, is_killed):
    monkeypatch.setattr(scheduler, "BACKLOG_EVENT_COUNT", 1)
    events, _ = generate_planted_graph(nodes=200, features=0, known=0.3)
    harness = await converge_and_stop(events)
    monkeypatch.setattr(Engine, "is_refit_due", lambda *_, **__: False)  # a new model would rescore them all anyway
    before, batch_results[:] = harness.predictions, []
    harness.send_events(
        *(make_edge(f"n{n}", f"n{n + 100}", key="more") for n in range(60)), *[make_edge("far", "away")] * 60
    )
    harness.start_worker(create_chunked_transport(20))
    await wait_until(lambda: harness.metrics.event_count >= 80, poll_interval_s=0.001)
    if is_killed:
        await harness.kill_worker()
        harness.start_worker()
    await harness.wait_until_at_rest()

    labels, probability_update_counts = (
        {node_id: prediction["label"] for node_id, prediction in before.items()},
        {True: 0, False: 0},
    )
    for result in batch_results:
        for prediction in map(json.loads, result.output.predictions):
            probability_update_counts[result.batch.lag > 0] += (
                prediction["id"] in labels and labels[prediction["id"]] == prediction["label"]
            )
            labels[prediction["id"]] = prediction["label"]
    assert probability_update_counts[True] <= 1  # a task's first batch always publishes something
    assert probability_update_counts[False] > 10
    harness.assert_invariants()


def test_deferred_updates_are_emitted_without_a_further_score_change():
    events, truth = generate_planted_graph(nodes=200, features=0, known=0.3)
    engine, view = build_fitted_engine(events)
    known = {prediction.label: prediction.id for prediction in view.values() if prediction.basis == "given"}
    heavy_edges = [make_edge(node_id, known[view[node_id].label], key="tie", weight=20) for node_id in truth]
    engine.apply_events(EventDecoder().decode_objects(heavy_edges).events)
    for _ in range(2):
        engine.propagate_until_converged()
        update_view(view, engine.emit_predictions(labels_only=True))
    assert not engine.is_converged(CONVERGENCE_TOLERANCE)

    deferred = engine.emit_predictions()
    assert len(deferred) > 20
    update_view(view, deferred)
    exact = {prediction.id: prediction.confidence for prediction in engine.predict_all()}
    assert {node_id: prediction.confidence for node_id, prediction in view.items()} == pytest.approx(exact, abs=0.023)


@pytest.mark.parametrize("model", ["rsm", "clmn"])
def test_scoring_is_bounded_when_no_prediction_changes(model):
    engine, _ = build_fitted_engine(generate_planted_graph(nodes=500, features=0)[0], model=model)
    engine.scorer.force_rescore(np.arange(500, dtype=np.int32))
    assert engine.emit_predictions(max_node_count=50, labels_only=True) == []
    assert engine.dirty_count == 300


@use_virtual_time
async def test_a_new_model_reaches_the_nodes_that_no_event_names(monkeypatch):
    monkeypatch.setattr(scheduler, "BACKLOG_EVENT_COUNT", 1)
    events, truth = generate_planted_graph(nodes=200, features=0, known=0.3)
    harness = TaskHarness()
    harness.send_events(*events, *[make_edge("far", "away")] * 8_000)
    harness.start_worker(create_chunked_transport(2_000, fit_duration_s=0.2))
    await wait_until(lambda: harness.metrics.event_count >= 6_000, poll_interval_s=0.001)
    assert harness.metrics.lag
    assert "none" not in {harness.predictions[node_id]["basis"] for node_id in truth}


@use_virtual_time
async def test_rapid_growth_skips_the_refit_cooldown():
    async def delay_writes(name):
        await asyncio.sleep(0.1 * (name == "store.write"))

    events, _ = generate_planted_graph(nodes=1_000, features=0, known=0.3)
    harness = TaskHarness()
    harness.send_events(*events)
    # A fit lasts 20 batches and its cooldown 60, which together exceed the stream.
    harness.start_worker(create_chunked_transport(len(events) // 70, before_call=delay_writes, fit_duration_s=2))
    await wait_until(lambda: harness.metrics.event_count == len(events))
    assert harness.checkpoint.model_id >= 3


@use_virtual_time
async def test_the_next_batch_is_read_while_this_one_is_computed():
    computing, overlaps = [], []

    async def record_overlap(name):
        if name == "compute":
            computing.append(name)
            await asyncio.sleep(0.05)
            computing.pop()
        if name == "log.poll":
            await asyncio.sleep(0.01)
            overlaps.append(bool(computing))

    harness = TaskHarness()
    harness.send_events(*(make_edge("hub", f"n{number}") for number in range(100)))
    harness.start_worker(create_chunked_transport(10, before_call=record_overlap))
    await harness.wait_until_at_rest()
    assert overlaps[:10] == [False, *[True] * 8, False]
    harness.assert_invariants()
