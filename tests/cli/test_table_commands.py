"""`rsm classify` and `rsm evaluate` through the command line."""

import csv
import io
import json
import sys

import pytest
from click.testing import CliRunner

from rsm_stream.cli import rsm
from rsm_stream.errors import RsmError
from rsm_stream.models import registry
from streams import generate_planted_graph

TABLES = ("edges.csv", "--nodes", "nodes.csv")
# Class names with matplotlib mathtext and a terminal escape sequence.
CLASSES = {"c0": "$5 to $\\frac", "c1": "plain", "c2": "two\x1b[2Jlines"}


def run_command(*arguments, stdin=None):
    return CliRunner().invoke(rsm, arguments, stdin, catch_exceptions=False)


def parse_rows(result):
    return {row["id"]: row for row in csv.DictReader(io.StringIO(result.stdout))}


@pytest.fixture(autouse=True)
def graph_files(tmp_path, monkeypatch):
    """One graph, as two tables and as events."""
    monkeypatch.chdir(tmp_path)
    events, _ = generate_planted_graph(nodes=300, classes=3, features=2, homophily=0.8, known=0.3)
    nodes, edges = [["id", "x", "y", "label"]], [["src", "dst", "weight"]]
    for number, event in enumerate(events):
        if event["op"] == "node":
            event |= {
                "features": dict(zip("xy", event["features"], strict=True)),
                "label": CLASSES.get(event.get("label")),
            }
            nodes.append([event["id"], *event["features"].values(), event["label"]])
        else:
            event["weight"] = 0.5 + number % 3
            edges.append([event["src"], event["dst"], event["weight"]])
    for name, table in (("nodes.csv", nodes), ("edges.csv", edges)):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(table)
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))


def test_classify_equals_replay():
    result = run_command("classify", *TABLES)
    predictions, replayed = parse_rows(result), run_command("replay", "--final", "events.jsonl").stdout.splitlines()
    assert list(predictions["n0"]) == ["id", "label", "confidence", "basis", *sorted(CLASSES.values())]
    assert len(predictions) == len(replayed) == 300
    for expected in map(json.loads, replayed):
        row, probabilities = predictions[expected["id"]], expected["probabilities"]
        assert (row["label"], row["basis"]) == (expected["label"] or "", expected["basis"])
        assert {name: float(row[name]) for name in probabilities} == pytest.approx(probabilities, abs=2e-4)
    assert "id = 'id', label = 'label'; numbers: 'x', 'y'" in result.stderr


@pytest.mark.parametrize("model", registry.get_model_names())
def test_classify_takes_any_model_and_a_pipe(tmp_path, model):
    (tmp_path / "labels.csv").write_text("id,label\n007,fraud\nz,ok\n7,\n")
    predictions = parse_rows(
        run_command("classify", "-", "--labels", "labels.csv", "--model", model, stdin="src,dst\n007,b\nz,y\n")
    )
    bases = {node_id: row["basis"] for node_id, row in predictions.items()}
    assert bases == {"007": "given", "z": "given", "b": "predicted", "y": "predicted", "7": "none"}
    assert (predictions["007"]["label"], predictions["7"]["label"]) == ("fraud", "")


def test_classify_without_labels_warns():
    result = run_command("classify", "edges.csv")
    assert {row["basis"] for row in parse_rows(result).values()} == {"none"}
    assert "two classes" in result.stderr


def test_evaluate_compares_every_model_and_plots(tmp_path):
    text = run_command("evaluate", *TABLES, "--splits", "2", "--plots", "out/plots").stdout
    assert [line.split()[0] for line in text.split("\n\n")[1].splitlines()] == ["model", *registry.get_model_names()]
    assert "\x1b" not in text
    plots = {path.name: path.read_bytes()[1:4] for path in (tmp_path / "out/plots").iterdir()}
    assert plots == dict.fromkeys(["scores.png", "calibration.png", "average-precision.png"], b"PNG")


def test_tables_and_final_stream_score_equally():
    options = ("--model", "wvrn,rpt", "--json")
    tables, stream = (
        json.loads(run_command("evaluate", *files, *options).stdout) for files in (TABLES, ("events.jsonl", "--final"))
    )
    assert list(tables["models"]) == ["wvrn", "rpt"]
    assert len(tables["models"]["wvrn"]["runs"]) == 5
    assert tables["models"]["wvrn"]["accuracy"] == stream["models"]["wvrn"]["accuracy"] > 0.8


def test_evaluate_scores_a_stream_and_reports_its_bad_lines(tmp_path):
    stream = (tmp_path / "events.jsonl").read_text()
    result = run_command("evaluate", "-", "--label-delay", "20", "--json", stdin="{oops\n" + stream)
    report = json.loads(result.stdout)
    assert list(report["models"]) == ["rsm", "wvrn"]
    assert report["scored"] == stream.count('"label": "')
    assert result.exit_code == 1
    assert "stdin, line 1: malformed JSON" in result.stderr


@pytest.mark.parametrize(("delay", "expected_text"), [("1h30m", "5,400 seconds later"), ("0s", "straight after")])
def test_label_delay_accepts_durations(delay, expected_text):
    stream = "".join(json.dumps({"op": "label", "id": n, "label": n, "ts": n}) + "\n" for n in range(2))
    assert expected_text in run_command("evaluate", "-", "--model", "wvrn", "--label-delay", delay, stdin=stream).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "edges.csv"], "needs labels of two classes"),
        (["evaluate", *TABLES, "--label-delay", "5"], "no times .* --ts-column"),
        (["evaluate", "events.jsonl", "--known", "0.1"], "add --final"),
        (["evaluate", "events.jsonl", "--model", "rpt"], "cannot follow a stream"),
        (["classify", *TABLES, "--max-classes", "2"], "nodes.csv, node .* max_classes"),
    ],
)
def test_invalid_input_error_names_the_cause(arguments, message):
    with pytest.raises(RsmError, match=message):
        run_command(*arguments)


def test_plots_without_matplotlib_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(RsmError, match=r"pip install '\.\[plots\]'"):
        run_command("evaluate", *TABLES, "--plots", "out")
