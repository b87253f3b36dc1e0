"""Live accuracy, and the settings that decide what is published, as the service stops and starts."""

import json

from msgspec.structs import replace

from rsm_stream.cli.operate import format_status_json, format_status_text
from rsm_stream.streaming import admin
from simulation.adapters import Transport, VirtualRuntime
from simulation.clock import wait_until
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import (
    ScriptedTransport,
    TaskHarness,
    generate_path_graph,
    start_converged_harness,
    use_virtual_time,
)
from streams import make_label


async def restart_worker(harness, **settings):
    """Restart with `settings`, and return the ids that were republished."""
    if harness.task:
        await harness.kill_worker()
    harness.settings, before = replace(SETTINGS, **settings), harness.broker.read_latest_predictions()
    harness.start_worker()
    await harness.wait_until_at_rest()
    assert (await verify_predictions(harness)).mismatches == []
    after = harness.broker.read_latest_predictions()
    return {key.decode() for key in before | after if before.get(key) != after.get(key)}


async def verify_predictions(harness):
    async def read_topic():
        return harness.broker.read_latest_predictions()

    return await admin.verify_predictions(
        GRAPH_NAME, harness.log, harness.store, VirtualRuntime(Transport()), read_topic, timeout_s=5
    )


def format_labels(harness):
    return "".join(prediction["label"] or "-" for _, prediction in sorted(harness.predictions.items()))


@use_virtual_time
async def test_a_label_counts_once_although_its_batch_is_replayed():
    harness, stalled = await start_converged_harness(), []
    harness.send_events(make_label("n1", "A"))
    await harness.wait_until_at_rest()
    await harness.kill_worker()

    async def stall_once_published(name):
        if name == "store.write" and json.loads(harness.broker.read_latest_predictions()[b"n2"])["basis"] == "given":
            stalled.append(name)
            await wait_until(lambda: False)

    harness.send_events(make_label("n2", "B"))
    harness.start_worker(ScriptedTransport(stall_once_published))
    await wait_until(lambda: stalled)
    await harness.kill_worker()
    harness.start_worker()
    await harness.wait_until_at_rest()

    status = await admin.read_status(GRAPH_NAME, harness.log, harness.store, VirtualRuntime(Transport()))
    accuracy = json.loads(format_status_json(status))["accuracy"]
    assert (accuracy["checked"], accuracy["correct"], accuracy["classes"]["A"]["precision"]["share"]) == (2, 1, 0.5)
    assert format_status_text(status).splitlines()[-4:] == [
        "  accuracy    50.0% of 2",
        "    class  recall       precision   abstained  unpredicted",
        "    A      100.0% of 1  50.0% of 2  0          1",
        "    B      0.0% of 1    -           0          1",
    ]


@use_virtual_time
async def test_other_thresholds_republish_just_what_they_change():
    harness = await start_converged_harness()
    assert format_labels(harness) == "AAABBB"
    probabilities = {
        node_id: prediction["probabilities"].get("A") for node_id, prediction in harness.predictions.items()
    }
    assert await restart_worker(harness, thresholds={"A": probabilities["n3"] - 0.001}) == {"n3"}
    assert format_labels(harness) == "AAAABB"
    assert await restart_worker(harness, min_confidence=probabilities["n2"] + 0.001) == {"n2", "n3"}
    assert format_labels(harness) == "AA--BB"
    assert await restart_worker(harness, min_confidence=probabilities["n2"] + 0.001) == set()
    assert await restart_worker(harness) == {"n2", "n3"}
    assert harness.checkpoint.model_id == 1


@use_virtual_time
async def test_verify_finds_a_label_that_the_thresholds_do_not_give():
    harness = await start_converged_harness()
    await restart_worker(harness, thresholds={"A": 0.0})
    stored = json.dumps(harness.predictions["n4"] | {"label": "B"}).encode()
    harness.database.tables["predictions"][b"n4"] = stored
    assert any(
        "whose probabilities make the label 'A'" in mismatch
        for mismatch in (await verify_predictions(harness)).mismatches
    )


@use_virtual_time
async def test_other_predict_types_withdraw_and_publish_nodes():
    harness = TaskHarness()
    harness.send_events(
        *generate_path_graph(4), *({"op": "node", "id": f"n{n}", "type": "xy"[n % 2]} for n in range(4))
    )
    await restart_worker(harness, predict_types=("x",))
    assert harness.predictions.keys() == {"n0", "n2"}
    await restart_worker(harness, predict_types=("y",))
    assert harness.broker.read_latest_predictions().keys() == {b"n1", b"n3"}
    harness.broker.uncompacted_ms = 0  # so that recovery publishes every node
    await restart_worker(harness, predict_types=("y",))
    assert (
        await admin.read_status(GRAPH_NAME, harness.log, harness.store, VirtualRuntime(Transport()))
    ).checkpoint_age_s < 2
    await restart_worker(harness)
    assert len(harness.predictions) == 4
