"""`rsm generate` through the command line."""

import json
import re
import subprocess
import sys

import networkx as nx
import pytest

from processes import run_rsm
from service.broker import BrokerClient

TABLES = ("--like", "edges.csv", "--nodes", "people.csv", "--labels", "clubs.csv")


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = nx.planted_partition_graph(2, 30, 0.3, 0.02, seed=0)
    (tmp_path / "edges.csv").write_text("src,dst\n" + "".join(f"p{a},p{b}\n" for a, b in graph.edges))
    (tmp_path / "people.csv").write_text("id,age,zip\n" + "".join(f"p{n},{20 + n},{900 + n % 3}\n" for n in graph))
    (tmp_path / "clubs.csv").write_text("id,club\n" + "".join(f"p{n},{'ab'[n // 30]}\n" for n in graph))
    return graph


def test_like_prints_a_report_and_a_replayable_stream(tables):
    arguments = ("generate", *TABLES, "--categorical", "zip", "--scale", "2", "--known", "0.5", "--structure", "tcl")
    result = run_rsm(*arguments, env={"PYTHONHASHSEED": "1"})
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert re.search(rf"\nedges +{len(tables.edges)} +{2 * len(tables.edges)}\n", result.stderr), result.stderr
    assert {event["features"]["zip"] for event in events if event["op"] == "node"} == {"900", "901", "902"}
    assert sum(event["op"] == "label" for event in events) == 60
    assert run_rsm(*arguments, env={"PYTHONHASHSEED": "2"}).stdout == result.stdout
    replayed = run_rsm("replay", "--final", "-", stdin=result.stdout)
    assert (replayed.returncode, len(replayed.stdout.splitlines())) == (0, 120)


def test_several_tables_of_nodes_and_directions_are_imitated(tmp_path):
    (tmp_path / "visits.csv").write_text("src,dst\n" + "".join(f"p{n},shop{n % 6}\n" for n in range(60)))
    (tmp_path / "shops.csv").write_text("id,floor\n" + "".join(f"shop{n},{n}\n" for n in range(6)))
    nodes = ("--nodes", "shops.csv", "--nodes", "people.csv", "--labels", "clubs.csv")
    result = run_rsm("generate", "--like", "visits.csv", *nodes, "--directed")
    events = [json.loads(line) for line in result.stdout.splitlines()]
    labelled = {event["id"] for event in events if event["op"] == "label"}
    assert "implies --directed-types" in result.stderr
    assert {(e["src"] in labelled, e["dst"] in labelled) for e in events if e["op"] == "edge"} == {(True, False)}
    assert {name for event in events for name in event.get("features", ())} == {"age", "zip", "floor"}


def test_only_the_flag_sends_to_kafka(kafka, graph_name):
    variables = {"RSM_KAFKA": kafka.address, "RSM_GRAPH": graph_name}
    printed = run_rsm("generate", "--nodes", "50", env=variables).stdout.splitlines()
    sent = run_rsm("generate", "--nodes", "50", "--kafka", kafka.address, env=variables)
    assert (sent.returncode, sent.stdout) == (0, "")
    assert [
        message.value().decode() for message in BrokerClient(kafka.address).read_messages(f"{graph_name}.events")
    ] == printed
    assert len(printed) > 300


def test_throttled_stream_is_flushed_and_exits_silently_on_broken_pipe():
    # At this rate, an unflushed buffer would outlast the test's time limit.
    command = [sys.executable, "-m", "rsm_stream", "generate", "--features", "0", "--rate", "0.3", "--endless"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["id"] == "n0"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--labels", "clubs.csv"], "--labels is for reading the graph of --like"),
        (["--nodes", "people.csv"], "needs --like"),
        (["--like", "edges.csv", "--nodes", "absent.csv"], "absent.csv"),
        ([*TABLES, "--homophily", "0.9"], "--homophily shapes the planted graph"),
        (["--graph", "shop"], "takes the flag --kafka"),
        (["--scale", "0"], "--scale"),
        (["--nodes", "90000000", "--degree", "100"], "at most"),
    ],
)
def test_invalid_input_error_names_the_cause(arguments, message):
    result = run_rsm("generate", *arguments)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
