"""Ambiguous files give the correct events, or an error that names the cause."""

import io
import json

import duckdb
import networkx as nx
import pandas as pd
import pytest

from rsm_stream.errors import RsmError

NUMBERED = "src,dst\n" + "".join(f"{n},{(n + 1) % 30}\n" for n in range(30))
FRAME = pd.DataFrame({"src": ["a", "b", "c"], "dst": ["b", "c", "d"]})
EDGES = [{"op": "edge", **row} for row in FRAME.to_dict("records")]


def get_labels(events):
    return {event["id"]: event["label"] for event in events if "label" in event}


def write_to_bytes(write, graph):
    write(graph, out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize("write", [nx.write_gexf, nx.write_graphml])
@pytest.mark.parametrize("known", [{0: "red", 5: "blue"}, {2: "0", 3: "0", 4: "1"}, dict(enumerate("010101"))], ids=str)
def test_unlabelled_graph_file_nodes_stay_unlabelled(read, write, known):
    nx.set_node_attributes(graph := nx.path_graph(6), known, "label")
    assert get_labels(read(write_to_bytes(write, graph))) == {str(node): label for node, label in known.items()}


def test_a_caption_does_not_hide_an_attribute_called_label(read):
    nx.set_node_attributes(graph := nx.path_graph(3), {0: "red", 2: "blue"}, "team")
    assert get_labels(read(write_to_bytes(nx.write_gexf, graph).replace(b'"team"', b'"label"'))) == {
        "0": "red",
        "2": "blue",
    }


def test_gexf_needs_no_captions(read):
    nx.set_node_attributes(graph := nx.Graph(["ab"]), {"a": "red"}, "team")
    text = write_to_bytes(nx.write_gexf, graph).replace(b' label="a"', b"").replace(b' label="b"', b"")
    assert get_labels(read(text)) == {"a": "red"}


def test_nearly_unique_captions_are_not_labels(read):
    graph = nx.path_graph(30)
    nx.set_node_attributes(graph, {node: {"label": f"name {node % 29}", "team": f"t{node % 2}"} for node in graph})
    assert set(get_labels(read(write_to_bytes(nx.write_graphml, graph))).values()) == {"t0", "t1"}


def test_an_edge_has_the_default_weight_of_its_file(read):
    graph = nx.Graph([("a", "b", {"weight": 5.0}), ("b", "c")], edge_default={"weight": 2.0})
    assert [edge["weight"] for edge in read(write_to_bytes(nx.write_graphml, graph)) if "src" in edge] == [5, 2]


def test_d3_links_refer_to_nodes_by_index(read):
    nodes = [{"name": name, "group": group} for name, group in zip("abc", (1, 1, 0), strict=True)]
    text = json.dumps({"nodes": nodes, "links": [{"source": 0, "target": 1}, {"source": 1, "target": 2}]})
    assert get_labels(read(text, label_column="group")) == {"0": "1", "1": "1", "2": "0"}


@pytest.mark.parametrize("orient", ["columns", "split", "table", "records", "values"])
def test_reads_each_pandas_json_orientation(read, orient):
    nodes = pd.DataFrame({"id": ["a", "d"], "label": ["x", "y"]})
    events = read(FRAME.to_json(orient=orient), labels=nodes.to_json(orient=orient))
    assert (get_labels(events), events[2:]) == ({"a": "x", "d": "y"}, EDGES)


def test_json_rows_may_be_wrapped(read):
    assert read(json.dumps({"count": 3, "results": FRAME.to_dict("records")})) == EDGES


def test_a_struct_in_parquet_is_flattened_as_in_json(read, tmp_path):
    query = "SELECT 'a' AS id, {age: 3, 'it''s': 'b'} AS bio, 'x' AS label"
    duckdb.sql(query).write_parquet(str(tmp_path / "nodes"))
    assert read("src,dst\na,b\n", (tmp_path / "nodes").read_bytes())[0]["features"] == {"bio.age": 3, "bio.it's": "b"}


def test_parquet_may_hold_text_as_bytes(read, tmp_path):
    duckdb.sql("SELECT encode('Zoë') AS src, unhex('FF') AS dst").write_parquet(str(tmp_path / "edges"))
    assert read((tmp_path / "edges").read_bytes()) == [{"op": "edge", "src": "Zoë", "dst": r"\xFF"}]


def test_hash_sign_may_name_the_row_number_column(read):
    assert read("#,Kunde,Konto\n1,a,b\n2,b,c\n3,c,d\n") == EDGES


def test_last_column_may_be_epoch_milliseconds(read):
    assert read("1 2 1706659200000\n")[0]["ts"] == 1706659200


def test_code_with_long_numbers_is_not_parsed_as_a_date(read):
    assert read("src,dst\na,b\n", "id,order,label\na,12-99999999999-2020,x\n")[0]["features"] == {
        "order": "12-99999999999-2020"
    }


def test_list_column_may_have_missing_values(read):
    events = read("src,dst\na,b\n", "id\tposition\tlabel\na\t[0.5, 1]\tx\nb\tNULL\ty\n")
    assert [event["features"] for event in events[:2]] == [{"position": [0.5, 1]}, {"position": None}]


def test_null_marker_is_an_id_among_non_numeric_ids(read):
    assert read("src,dst\nNA,ZA\n")[0]["src"] == "NA"


PEOPLE = "user,age,label\n" + "".join(f"u{n},{n % 9},c{n % 2}\n" for n in range(30))
MATRIX = "".join(",".join(str(int(abs(row - column) == 1)) for column in range(6)) + "\n" for row in range(6))
MATRIX_MARKET_TEXT = "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n"
INVALID_INPUTS = [
    ({"edges": NUMBERED, "nodes": PEOPLE}, "column 'user' .* barely match"),
    ({"edges": MATRIX_MARKET_TEXT, "labels": "0,x\n1,x\n2,y\n"}, "count from 1"),
    ({"edges": NUMBERED, "labels": "1\n2\n3\n" * 10}, "classes with no ids"),
    ({"edges": "src,dst\nZo\u00eb,b\n", "labels": "id,label\nZoe\u0308,x\nb,y\n"}, "accents of the id"),
    ({"edges": MATRIX}, "adjacency matrix"),
    ({"edges": "p1,ann,bob\np2,bob,cy\np3,cy,bob\n"}, "--src-column and --dst-column"),
    ({"edges": NUMBERED + "7,NULL\n"}, "row 32 .* no node id in column 'dst'"),
    ({"edges": "src,dst\na1,a2\nNA,a3\n"}, "row 3 .* no node id in column 'src'"),
    ({"edges": NUMBERED + "7,4.01289E+15\n"}, "row 32 .* a spreadsheet has rounded"),
    (
        {"edges": NUMBERED, "labels": "id,label\n" + "".join(f"{n},n{n % 29}\n" for n in range(30))},
        "nearly every label",
    ),
    ({"edges": '{"a": {"b": {}, "c": {}}, "b": {"a": {}}}'}, "layout that is not read"),
    ({"edges": '{"nodes": [1, 2, 3], "edges": [[1, 2], [2, 3]]}'}, "an object per row"),
    ({"edges": NUMBERED, "nodes": json.dumps({n: {f"w{n}": 1} for n in range(8_000)})}, "too sparse"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_INPUTS, ids=[message for _, message in INVALID_INPUTS])
def test_ambiguous_input_error_names_the_cause(read, arguments, message):
    with pytest.raises(RsmError, match=message):
        read(**arguments)
