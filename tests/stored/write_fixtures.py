"""Writes graphs in the current stored format, for every later release to open. Existing fixtures are never rewritten.

From the root of the checkout: PYTHONPATH=deploy:tests python tests/stored/write_fixtures.py
"""

import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import get_args

import synthetic_graphs
from local_servers import run_temporary_kafka, run_temporary_redis
from polling import wait_until
from processes import WorkerProcess, to_json_lines
from rsm_stream.backends.base import TableName
from rsm_stream.storage.checkpoint import FORMAT_VERSION
from service.driver import Deployment, GraphClient
from streams import (
    generate_churn,
    generate_planted_graph,
    generate_role_graph,
    make_edge,
    make_label,
    make_node,
    make_node_deletion,
)

OUTPUT_DIRECTORY = Path(__file__).parent / f"format-{FORMAT_VERSION}"
START_S, DAY_S = 1_700_000_000, 86_400


def write_embedded_fixture(model):
    structure, _ = generate_role_graph(ring_count=12)
    events, truth = generate_planted_graph(nodes=60, degree=4, classes=2, features=4, known=0.4)
    events += structure + generate_churn(truth, 60, seed=0)
    events += [
        make_node("zoë/7", {"age": 31.5, "country": "DE", "tags": ["x", "y"], "ok": True, "text": [0.25, -1]})
        | {"type": "user"},
        make_edge("zoë/7", "hub", type="pays", key="tx-1", weight=2.5, ts=START_S),
        make_edge("hub", "zoë/7", type="pays", key="tx-1", weight=0.5),
        make_edge("hub", "zoë/7", type="knows"),
    ]
    (OUTPUT_DIRECTORY / "events.jsonl").write_text(to_json_lines(events))
    with tempfile.TemporaryDirectory() as directory:
        with WorkerProcess(Path(directory), "--graph", model, "--model", model, "--directed-types", "pays") as worker:
            worker.wait_until_ready().request(f"/v1/graphs/{model}/events", to_json_lines(events))
            worker.wait_until_at_rest(model, len(events))
            worker.stop()
        shutil.copy(Path(directory, "rsm-data", f"{model}.sqlite"), OUTPUT_DIRECTORY)


def run_votes_graph(deployment, graph):
    """A model with sampled-similarity votes, and live accuracy counts."""
    events, truth = generate_role_graph(ring_count=30)
    graph.send_events(events + generate_planted_graph(nodes=60, degree=4, classes=2, features=4)[0])
    worker = deployment.start_worker(graph, flags=["--similarity", "cauchy"])
    graph.wait_until_at_rest()
    graph.send_events([make_label(node_id, truth[node_id]) for node_id in ("r20.0", "r21.0", "r22.0")])
    return worker


def run_relations_graph(deployment, graph):
    """A model with relations, transformed edge weights and a background class."""
    rng, (events, truth) = random.Random(0), synthetic_graphs.generate_signed_graph(node_count=200)
    events += synthetic_graphs.generate_sender_receiver_graph(node_count=200)[0][:500]
    events = [event | {"weight": float(2 ** rng.randrange(12))} for event in events]
    graph.send_events(synthetic_graphs.add_label_sample(events, truth, labelled_fraction=0.4, only_class="c1")[0])
    flags = ["--directed-types", "pays", "--background-label", "c0", "--thresholds", "c1=0.4"]
    return deployment.start_worker(graph, flags=flags)


def run_window_graph(deployment, graph):
    """A window with expired and future edges, a source of two partitions, remembered deletions and three outputs."""
    deployment.broker.create_topic(graph.predictions_topic, partitions=3)
    deployment.broker.create_topic("transfers", partitions=2)
    deployment.broker.produce(graph.events_topic, [make_edge("old", f"old{index}", ts=START_S) for index in range(5)])
    recent = [
        make_edge(f"n{index}", f"n{index + 1}", ts=START_S + 20 * DAY_S + index * DAY_S // 2) for index in range(40)
    ]
    graph.send_events(
        [*recent, make_edge("n3", "early", ts=START_S + 70 * DAY_S), make_label("n0", "A"), make_label("n40", "B")]
    )
    graph.send_events([make_node("n5", {"age": 3}) | {"transient": True}])
    worker = deployment.start_worker(graph, flags=["--edge-ttl", "30d", "--source", "transfers"])
    wait_until(lambda: graph.read_checkpoint().get("at_rest") and graph.read_table("labels"), "rest")
    for partition, node_id in enumerate(["n10", "n20"]):
        deletion = make_node_deletion(node_id) | {"ts": START_S + 40 * DAY_S}
        deployment.broker.produce("transfers", [deletion], partition=partition)
        graph.sent_events.append(deletion)
    return worker


def write_redis_fixture(deployment, name, run_graph):
    """Copy the graph's Redis hashes to the `fields` table of a SQLite file, beside the events that it still holds."""
    graph = GraphClient(deployment, name)
    worker = run_graph(deployment, graph)
    assert graph.run_rsm("verify").returncode == 0
    worker.stop()
    with closing(sqlite3.connect(OUTPUT_DIRECTORY / f"{name}.sqlite")) as database, database:
        database.execute("CREATE TABLE fields (tbl TEXT, name BLOB, value BLOB, PRIMARY KEY (tbl, name)) WITHOUT ROWID")
        for table in get_args(TableName):
            rows = [(table, *field) for field in graph.read_table(table).items()]
            database.executemany("INSERT INTO fields VALUES (?, ?, ?)", rows)
    (OUTPUT_DIRECTORY / f"{name}.jsonl").write_text(to_json_lines(graph.sent_events))


def is_missing(name):
    return not (OUTPUT_DIRECTORY / f"{name}.sqlite").exists()


OUTPUT_DIRECTORY.mkdir(exist_ok=True)
for model in filter(is_missing, ("rsm", "rsm-plain", "clmn")):
    write_embedded_fixture(model)
REDIS_GRAPHS = {"votes": run_votes_graph, "relations": run_relations_graph, "window": run_window_graph}
with (
    run_temporary_kafka() as kafka,
    run_temporary_redis() as redis_server,
    tempfile.TemporaryDirectory() as directory,
    Deployment(kafka, redis_server, Path(directory)) as deployment,
):
    for name in filter(is_missing, REDIS_GRAPHS):
        write_redis_fixture(deployment, name, REDIS_GRAPHS[name])
