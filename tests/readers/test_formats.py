"""One graph gives the same events in every format."""

import gzip
import io
import json

import duckdb
import networkx as nx
import pytest
import scipy.io
import scipy.sparse as sp

from rsm_stream.errors import RsmError

EDGES = [{"src": "007", "dst": "Zoë", "weight": 1.5}, {"src": "Zoë", "dst": "c", "weight": 2.0}]
NODES = [{"id": "007", "age": 31, "team": "red"}, {"id": "Zoë", "age": 4.5, "team": "blue"}, {"id": "c", "age": 7}]
EVENTS = [
    {"op": "node", "id": "007", "features": {"age": 31}, "label": "red"},
    {"op": "node", "id": "Zoë", "features": {"age": 4.5}, "label": "blue"},
    {"op": "node", "id": "c", "features": {"age": 7}},
    *({"op": "edge", **edge} for edge in EDGES),
]
WRITERS = [nx.write_graphml, nx.write_gexf, nx.write_gml]


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_graph(graph_type=nx.Graph):
    graph = graph_type()
    for node in NODES:
        graph.add_node(node["id"], **{name: value for name, value in node.items() if name != "id"})
        graph.nodes[node["id"]]["age"] += 0.0
    graph.add_weighted_edges_from(edge.values() for edge in EDGES)
    return graph


def write_to_bytes(write, graph):
    write(graph, out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize(
    "serialise", [to_json_lines, json.dumps, lambda rows: f"```json\n{json.dumps(rows, indent=2)}\n```"]
)
def test_json_tables(read, serialise):
    assert read(serialise(EDGES), serialise(NODES), label_column="team") == EVENTS


def test_parquet(read, tmp_path):
    def to_parquet(records):
        (tmp_path / "table.jsonl").write_text(to_json_lines(records))
        duckdb.read_json(str(tmp_path / "table.jsonl")).write_parquet(str(tmp_path / "table"))
        return (tmp_path / "table").read_bytes()

    assert read(to_parquet(EDGES), to_parquet(NODES), label_column="team") == EVENTS
    typed = [{"src": 1.0, "dst": 2, "time": "2024-01-31 10:00:00"}]
    edge, nodes = to_parquet(typed), to_parquet([{"id": 1, "tags": ["a"], "position": [0.5, 1], "label": True}])
    assert read(edge, nodes) == [
        {"op": "node", "id": "1", "features": {"tags": ["a"], "position": [0.5, 1]}, "label": "True"},
        {"op": "edge", "src": "1", "dst": "2", "ts": 1706695200, "key": "1706695200/1"},
    ]


@pytest.mark.parametrize("write", WRITERS)
def test_graph_files(read, write):
    assert read(write_to_bytes(write, build_graph()), label_column="team") == EVENTS
    assert read(gzip.compress(write_to_bytes(write, build_graph())), label_column="team") == EVENTS


@pytest.mark.parametrize("write", WRITERS)
def test_a_graph_file_keeps_direction_and_parallel_edges(read, write):
    graph = nx.MultiDiGraph([("a", "b"), ("a", "b"), ("b", "a")])
    graph.add_node("alone")
    events = read(write_to_bytes(write, graph))
    edges = {(event["src"], event["type"], event.get("key")) for event in events if event["op"] == "edge"}
    assert len(edges) == 3
    assert {"op": "node", "id": "alone"} in events
    assert read.files.implied_settings == {"directed_types": ("directed",)}


def test_node_link_json(read):
    assert read(json.dumps(nx.node_link_data(build_graph(), edges="links")), label_column="team") == EVENTS


def test_json_adjacency_lists_and_id_lists(read):
    assert read('{"1": [2, 3], "2": []}', labels="[3, 1]") == [
        *({"op": "node", "id": node_id, "label": "flagged"} for node_id in "31"),
        *({"op": "edge", "src": "1", "dst": node_id} for node_id in "23"),
    ]


def test_gzipped_events(read):
    assert read(gzip.compress(to_json_lines(EVENTS).encode())) == EVENTS


@pytest.mark.parametrize(
    ("rows", "edges"),
    [
        ([[0, 2, 0], [2, 0, 0], [0, 0, 0]], [("1", "2", 2, None)]),
        ([[0, 0, 0], [2, 0, 0], [0, 0, 0]], [("1", "2", 2, None)]),
        ([[0, 2, 0], [3, 0, 0], [0, 0, 0]], [("1", "2", 2, "directed"), ("2", "1", 3, "directed")]),
    ],
)
def test_matrix_market(read, rows, edges):
    isolated_node, *edge_events = read(
        write_to_bytes(lambda matrix, out: scipy.io.mmwrite(out, matrix), sp.coo_array(rows))
    )
    assert isolated_node == {"op": "node", "id": "3"}
    assert [(edge["src"], edge["dst"], edge["weight"], edge.get("type")) for edge in edge_events] == edges


BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BANNER + "2 3 1\n1 2 1\n", "square"),
        (BANNER + "2 2 1\n1 2 -1\n", "holds -1"),
        (BANNER + "2 2 5\n1 2 1\n", "cannot read .* as Matrix Market"),
        (write_to_bytes(nx.write_graphml, build_graph())[:-30], "cannot read .* as GraphML"),
        (write_to_bytes(nx.write_gml, build_graph())[:-30], "cannot read .* as GML"),
        (json.dumps(EVENTS, indent=2), "one to a line"),
        (to_json_lines(EDGES) + "{oops\n", "line 3"),
        (to_json_lines(EDGES) + '{"src": "a"}\n', "row 3 .* no node id in column 'dst'"),
        ('{"src": ' + "[" * 100_000, "nested too deeply"),
        (b"PAR1\x15\x00 and no more", "cannot read"),
    ],
    ids=lambda value: "" if len(value) > 40 else None,
)
def test_corrupt_file_error_names_the_cause(read, text, message):
    with pytest.raises(RsmError, match=message):
        read(text)
