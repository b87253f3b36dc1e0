"""Graphs that any release stored still load without loss."""

import asyncio
import json
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from engine_harness import assert_same_graph
from polling import wait_until
from rsm_stream.backends.redis import RedisClient, RedisStore
from rsm_stream.backends.sqlite import SqliteBackend
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models.registry import deserialise_model, serialise_model
from rsm_stream.settings import GraphSettings
from rsm_stream.storage.checkpoint import FORMAT_VERSION, decode_checkpoint, encode_checkpoint, read_checkpoint
from rsm_stream.storage.tables import load_stored_graph
from service.driver import Deployment
from simulation.adapters import Transport, VirtualRuntime
from simulation.harness import TaskHarness, use_virtual_time
from streams import make_edge, make_edge_deletion, make_node_deletion

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored"
FIXTURE_FILES = sorted(FIXTURE_DIRECTORY.glob("format-*/*.sqlite"))
START_S, DAY_S = 1_700_000_000, 86_400
SETTINGS = {
    **{model: GraphSettings(model=model, directed_types=("pays",)) for model in ("rsm", "rsm-plain", "clmn")},
    "votes": GraphSettings(similarity="cauchy"),
    "relations": GraphSettings(directed_types=("pays",), background_label="c0", thresholds={"c1": 0.4}),
    "window": GraphSettings(edge_ttl="30d"),
}


def for_each_fixture(name="*"):
    files = [file for file in FIXTURE_FILES if file.match(f"{name}.sqlite")]
    return pytest.mark.parametrize("file", files, ids=lambda file: f"{file.parent.name}/{file.stem}")


def read_tables(file):
    tables = defaultdict(dict)
    with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        for table, name, value in database.execute("SELECT tbl, name, value FROM fields"):
            tables[table][name] = value
    return tables


def read_events(file):
    path = file.with_suffix(".jsonl") if file.with_suffix(".jsonl").exists() else file.with_name("events.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


async def load_graph(store, graph):
    compute = VirtualRuntime(Transport()).run_compute
    return await load_stored_graph(store, await read_checkpoint(store, graph), graph, SETTINGS[graph], compute)


async def assert_opens(store, file):
    engine, events = (await load_graph(store, file.stem)).engine, read_events(file)
    assert_same_graph(engine.state, events)
    assert list(engine.state.node_types.values()) == [e["type"] for e in events if "id" in e and e.get("type")]

    assert not engine.is_refit_due(idle=False)
    engine.propagate_until_converged()
    assert engine.emit_predictions() == []  # every stored prediction still holds under the stored model

    last_edges = [event for event in events if event["op"] == "edge"][-3:]
    deletions = [make_edge_deletion(e["src"], e["dst"], type=e.get("type"), key=e.get("key")) for e in last_edges]
    edge_count = engine.state.adjacency.edge_count
    engine.apply_events(EventDecoder().decode_objects(deletions).events)
    assert engine.state.adjacency.edge_count == edge_count - 3
    if engine.state.window is None:
        assert_same_graph(engine.state, events + deletions)


def assert_contains(actual, expected):
    """`actual` equals `expected`, apart from the keys that a later format added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def test_every_format_has_every_fixture():
    expected = {(f"format-{version}", name) for version in range(1, FORMAT_VERSION + 1) for name in SETTINGS}
    assert {(file.parent.name, file.stem) for file in FIXTURE_FILES} == expected


@for_each_fixture()
def test_an_embedded_graph_opens(file, tmp_path):
    async def run():
        backend = SqliteBackend(tmp_path, [file.stem])
        await assert_opens(backend.get_state_store(file.stem), file)
        await backend.close()

    shutil.copy(file, tmp_path)
    asyncio.run(run())


@for_each_fixture()
def test_a_graph_in_redis_opens(file, redis_server, graph_name):
    server = RedisClient(redis_server.url, timeout_s=30)
    for table, fields in read_tables(file).items():
        server.client.hset(f"rsm:{{{graph_name}}}:{table}", mapping=fields)
    asyncio.run(assert_opens(RedisStore(server, graph_name), file))
    server.close()


@for_each_fixture()
def test_every_stored_field_survives_decoding(file):
    """A field whose stored name changed would otherwise take its default, silently."""
    tables = read_tables(file)
    checkpoint, model = tables["meta"][b"checkpoint"], tables["model"][b"current"]
    assert_contains(json.loads(encode_checkpoint(decode_checkpoint(checkpoint, file.stem))), json.loads(checkpoint))
    assert_contains(msgspec.msgpack.decode(serialise_model(*deserialise_model(model))), msgspec.msgpack.decode(model))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_fixtures_hold_every_optional_part(version):
    tables = {name: read_tables(FIXTURE_DIRECTORY / f"format-{version}" / f"{name}.sqlite") for name in SETTINGS}
    models = {name: msgspec.msgpack.decode(tables[name]["model"][b"current"]) for name in SETTINGS}
    assert models["votes"]["votes"]["sample"]["similarity"]["name"] == "cauchy"
    assert models["relations"]["relations"]["relations"]
    assert models["relations"]["background"] == "c0"
    assert len(json.loads(tables["window"]["meta"][b"checkpoint"])["marks"]) == 3
    assert tables["window"]["deletions"].keys() == {b"n10", b"n20"}


@for_each_fixture("window")
@use_virtual_time
async def test_a_stored_window_goes_on_expiring_and_keeps_its_deletions(file):
    harness = TaskHarness()
    harness.database.tables = read_tables(file)
    engine = (await load_graph(harness.store, "window")).engine
    engine.apply_events(EventDecoder().decode_objects([make_edge("late", "n1", ts=START_S + 9 * DAY_S)]).events)
    assert (engine.state.adjacency.edge_count, len(engine.state.nodes)) == (37, 40)
    engine.apply_events(
        EventDecoder()
        .decode_objects([make_edge("n0", "n40", ts=START_S + day * DAY_S) for day in range(41, 76)])
        .events
    )
    assert (engine.state.adjacency.edge_count, len(engine.state.nodes)) == (2, 4)  # this edge, and the one of day 70

    deletions = (await load_graph(harness.store, "window")).deletions
    assert {node_id: (time_ms, *partition) for node_id, (time_ms, _, partition, _) in deletions.items()} == {
        "n10": (1000 * (START_S + 40 * DAY_S), "transfers", 0),
        "n20": (1000 * (START_S + 40 * DAY_S), "transfers", 1),
    }


@for_each_fixture("window")
def test_a_worker_takes_over_a_stored_graph_and_marks_it_with_the_current_format(file, kafka, redis_server, tmp_path):
    with Deployment(kafka, redis_server, tmp_path) as deployment:
        graph = deployment.create_graph()
        for table, fields in read_tables(file).items():
            deployment.redis.hset(graph.get_redis_key(table), mapping=fields)
        # The fixture's topics do not exist here, so the graph goes on with a new one.
        worker = deployment.start_worker(graph, flags=["--edge-ttl", "30d"]).wait_until_ready()
        graph.send_events(
            [make_node_deletion("n30") | {"ts": START_S + 41 * DAY_S}, make_edge("n0", "n40", ts=START_S + 41 * DAY_S)]
        )
        wait_until(
            lambda: b"n30" not in graph.read_table("nodes") and graph.read_checkpoint()["at_rest"], "the deletion"
        )
        assert (graph.read_checkpoint()["version"], len(graph.read_table("edges"))) == (FORMAT_VERSION, 36)
        worker.stop()
        assert graph.run_rsm("verify").returncode == 0
