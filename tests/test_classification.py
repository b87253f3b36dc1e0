"""`rsm_stream.classify` on graphs, dataframes and matrices."""

import csv
import doctest
import io
import sys

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from click.testing import CliRunner

from rsm_stream import RsmError, classification, classify
from rsm_stream.cli import rsm

GRAPH = nx.planted_partition_graph(2, 30, 0.3, 0.02, seed=1)
TRUTH = {node: f"block {node // 30}" for node in GRAPH}
KNOWN = {node: TRUTH[node] for node in range(0, 60, 6)}
EDGES = {"source": [src for src, _ in GRAPH.edges], "target": [dst for _, dst in GRAPH.edges]}


def build_labelled_graph(graph_type=nx.Graph):
    graph = graph_type(list(GRAPH.edges))
    nx.set_node_attributes(graph, KNOWN, "team")
    return graph


def approximate_probabilities(predictions):
    return {node: pytest.approx(prediction.probabilities, abs=1e-3) for node, prediction in predictions.items()}


@pytest.fixture(scope="module")
def expected():
    return {
        node: prediction.probabilities for node, prediction in classify(build_labelled_graph(), label="team").items()
    }


def test_the_docstring_runs():
    assert doctest.testmod(classification) == (0, 4)


@pytest.mark.parametrize("graph_type", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_graph_is_classified_and_not_mutated(graph_type):
    graph = build_labelled_graph(graph_type)
    predictions = classify(graph, label="team")
    assert list(predictions) == list(graph)
    assert sum(predictions[node].label == TRUTH[node] for node in graph) >= 57
    assert {node for node in graph if predictions[node].basis == "given"} == set(KNOWN)
    assert nx.utils.graphs_equal(graph, build_labelled_graph(graph_type))


def test_any_hashable_is_a_node():
    opaque_node = object()
    graph = nx.Graph([(1, (0, 1)), ("1", opaque_node), (1, ""), ("1", " 1"), (1, frozenset("a")), ("1", "x" * 5000)])
    predictions = classify(graph, labels={1: "number", "1": "text"})
    assert {node: prediction.label for node, prediction in predictions.items()} == {
        **dict.fromkeys([1, (0, 1), "", frozenset("a")], "number"),
        **dict.fromkeys(["1", opaque_node, " 1", "x" * 5000], "text"),
    }


def test_parallel_edge_weights_sum():
    graph = nx.MultiGraph([("x", "a")] * 3 + [("x", "b")])
    assert classify(graph, labels={"a": "a", "b": "b"}, model="wvrn")["x"].confidence == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    "value",
    [lambda block: block + 0.5, lambda block: np.full(3, block + 1.0), lambda block: {f"t{block}", "all"}, bool],
    ids=["number", "vector", "tags", "flag"],
)
def test_features_alone_predict_the_class(value):
    graph = nx.empty_graph(60)
    nx.set_node_attributes(graph, {node: value(node // 30) for node in graph}, "sign")
    assert {node: prediction.label for node, prediction in classify(graph, labels=KNOWN).items()} == TRUTH


def test_pandas_input_matches_networkx(expected):
    nodes = pd.DataFrame({"team": KNOWN})
    assert (
        approximate_probabilities(classify(pd.DataFrame([(*ends, 1) for ends in GRAPH.edges]), labels=KNOWN))
        == expected
    )
    assert approximate_probabilities(classify(pd.DataFrame(EDGES), labels=nodes["team"])) == expected
    assert (
        approximate_probabilities(classify(pd.DataFrame(EDGES).astype({"target": float}), "team", nodes=nodes))
        == expected
    )


def test_polars_input_matches_networkx(expected):
    nodes = pl.DataFrame({"id": list(KNOWN), "team": list(KNOWN.values())})
    assert approximate_probabilities(classify(pl.DataFrame(EDGES), "team", nodes=nodes)) == expected


def test_matrix_input_matches_networkx(expected):
    matrix = nx.to_scipy_sparse_array(GRAPH, range(60))
    assert approximate_probabilities(classify(matrix, labels=[KNOWN.get(node) for node in range(60)])) == expected


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, sp.csr_matrix, sp.coo_array])
def test_feature_matrix_predicts_the_class(convert):
    blocks = np.arange(60) // 30
    labels = np.where(np.arange(60) % 6, -1, blocks)
    predictions = classify(sp.csr_array((60, 60)), labels=labels, features=convert(np.eye(2)[blocks]))
    assert [int(prediction.label) for prediction in predictions.values()] == blocks.tolist()


def test_command_matches_the_python_api(expected, tmp_path):
    nx.write_graphml(build_labelled_graph(), path := tmp_path / "graph.graphml")
    rows = csv.DictReader(io.StringIO(CliRunner().invoke(rsm, ["classify", str(path)]).stdout))
    by_command = {row["id"]: float(row["block 0"]) for row in rows}
    assert by_command == pytest.approx({str(n): p.get("block 0", 0) for n, p in expected.items()}, abs=1e-3)
    assert {id: prediction.probabilities.get("block 0", 0) for id, prediction in classify(path).items()} == by_command


def test_as_frame_returns_a_dataframe(expected):
    frame = classify(build_labelled_graph(), label="team", as_frame=True)
    assert list(frame.columns) == ["label", "confidence", "basis", "block 0", "block 1"]
    assert frame["block 1"].to_dict() == {node: row.get("block 1", 0) for node, row in expected.items()}


def test_labels_may_be_a_column():
    predictions = classify(sp.csr_array(([1], ([0], [1])), shape=(3, 3)), labels=np.array([[0], [-1], [1]]))
    assert [prediction.label for prediction in predictions.values()] == ["0", "0", "1"]


@pytest.mark.parametrize(
    "convert", [lambda v: pd.cut(v, 2), pd.arrays.SparseArray, lambda v: pd.PeriodIndex.from_ordinals(v, freq="M")]
)
def test_pandas_extension_dtypes_are_read(convert):
    nodes = pd.DataFrame({"sign": convert(np.arange(60) // 30)})
    before = nodes.copy()
    predictions = classify(sp.csr_array((60, 60)), nodes=nodes, labels=KNOWN)
    assert {node: prediction.label for node, prediction in predictions.items()} == TRUTH
    assert nodes.equals(before)


def test_classes_and_columns_may_be_named_by_numbers():
    edges = pd.DataFrame([("x", "a", "b"), ("y", "c", "d")])
    options = {"src_column": 1, "dst_column": 2, "unknown_label": 9, "thresholds": {1: 0.01}, "background_label": 0}
    predictions = classify(edges, labels={"a": 1, "c": 0, "d": 9}, **options)
    assert (predictions["b"].label, predictions["d"].basis, list(predictions["d"].probabilities)) == (
        "1",
        "predicted",
        ["0", "1"],
    )


def test_as_frame_without_pandas_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        classify(build_labelled_graph(), label="team", as_frame=True)


def test_an_empty_graph_has_no_predictions():
    assert classify(nx.Graph()) == {}


@pytest.mark.parametrize(
    ("graph", "options", "error", "message"),
    [
        (build_labelled_graph(), {"label": "teem"}, RsmError, "label='teem' names no column.*Did you mean 'team'"),
        (build_labelled_graph(), {"labels": {"0": "a"}}, RsmError, "'0' is not a node"),
        (build_labelled_graph(), {"labels": ["a"]}, RsmError, "one for each"),
        (build_labelled_graph(), {"colour": 1}, TypeError, "colour is not an option"),
        (build_labelled_graph(), {"features": np.ones((3, 2))}, RsmError, "a row for each of 60"),
        (sp.csr_array([[0, np.nan], [1, 0]]), {}, RsmError, "holds nan"),
        (pl.LazyFrame(EDGES), {}, TypeError, "not .*LazyFrame"),
        (nx.to_pandas_adjacency(GRAPH), {}, RsmError, "adjacency matrix"),
        ([("a", "b")], {}, TypeError, "takes a networkx graph"),
    ],
)
def test_invalid_input_error_names_the_cause(graph, options, error, message):
    with pytest.raises(error, match=message):
        classify(graph, **options)
