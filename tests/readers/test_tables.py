"""Exported and hand-typed tables give the correct events, or an error that names the cause."""

import gzip
import io

import pytest

from rsm_stream.errors import RsmError
from rsm_stream.predictions import Prediction
from rsm_stream.readers.output import write_predictions

EDGES = "src,dst,weight\n007,b,1.5\nb,c,2\nc,d,1234.25\n"
EDGE_EVENTS = [
    {"op": "edge", "src": "007", "dst": "b", "weight": 1.5},
    {"op": "edge", "src": "b", "dst": "c", "weight": 2},
    {"op": "edge", "src": "c", "dst": "d", "weight": 1234.25},
]
RING = "src,dst\n" + "".join(f"n{n},n{(n + 1) % 30}\n" for n in range(30))
BODY = EDGES.partition("\n")[2]


def get_node_fields(events, field):
    return {event["id"]: event[field] for event in events if field in event and event["op"] == "node"}


EQUIVALENT_TABLES = {
    "clean": EDGES,
    "tabs": EDGES.replace(",", "\t"),
    "spaces": EDGES.replace(",", " "),
    "space after the separator": EDGES.replace(",", ", "),
    "decimal commas": EDGES.replace(",", ";").replace(".", ","),
    "decimal commas and no header": BODY.replace(",", ";").replace(".", ","),
    "thousands": EDGES.replace("1234.25", '"1,234.25"'),
    "thousands points": EDGES.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "from Windows": "\ufeff" + EDGES.replace("\n", "\r\n"),
    "mixed line ends": EDGES.replace("\n", "\r\n", 2),
    "other names": " Source ,TARGET,Weight\n" + BODY,
    "unusual names": "Kunde,Konto,weight\n" + BODY,
    "other order": "weight,dst,src\n1.5,b,007\n2,c,b\n1234.25,d,c\n",
    "row numbers": ",src,dst,weight\n0,007,b,1.5\n1,b,c,2\n2,c,d,1234.25\n",
    "no header": BODY,
    "empty rows": EDGES.replace("\nb", "\n\n,,\n  \nb") + ",,\n\n",
    "trailing separators": EDGES.replace("\n", ",\n"),
    "title": "Payments of May\n\n" + EDGES,
    "title in a spreadsheet": "Payments,,\nExported,today,\n,,\n" + EDGES,
    "comments": "# Exported: today, by me, from the shop\n# Source: shop\n" + BODY,
    "aligned": "  007   b\t1.5\n  b \t c  2 # twice\n\nc d 1234.25 \n",
    "spaces and decimal commas": BODY.replace(",", " ").replace(".", ","),
    "from networkx": "007 b {'weight': 1.5}\nb c {'colour': 'red', 'weight': 2}\nc d {'weight': np.float64(1234.25)}\n",
    "comments within": EDGES.replace("\nb", "\n# more, of them\n% and\nb"),
    "header as a comment": "# " + EDGES,
    "two files joined": EDGES.replace("\nb", "\nsrc,dst,weight\nb"),
    "Markdown": "| src | dst | weight |\n|---|---|--:|\n" + "".join(f"|{r.replace(',', '|')}|\n" for r in BODY.split()),
    "all in quotes": "".join('"' + row.replace(",", '","') + '"\n' for row in EDGES.split()),
    "JSON rows": '[["007", "b", 1.5], ["b", "c", 2], ["c", "d", 1234.25]]',
    "gzip": gzip.compress(EDGES.encode()),
    "separator line": "sep=,\n" + EDGES,
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_each_dialect_gives_the_same_edges(read, text):
    assert read(text) == EDGE_EVENTS


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("ann,bob\nbob,cy\n", "ann"),
        ("n1,n2\nn3,n4\n", "n1"),
        ("#python,ann\n#rust,ann\n", "#python"),
        ("customer,device\nann,phone\nbob,phone\n", "ann"),
    ],
)
def test_first_data_row_is_distinguished_from_a_header(read, text, first):
    assert [event["src"] for event in read(text)][::2] == [first]


def test_hash_starts_a_comment_when_ids_are_numeric(read):
    assert [event["src"] for event in read("1 2\n#another one\n2 3\n#4 5\n3 4\n")] == ["1", "2", "3"]


def test_dst_prefix_separates_id_namespaces(read):
    events = read("customer,merchant\n1,1\n2,1\n", dst_prefix="shop:", dst_type="shop")
    assert get_node_fields(events, "type") == {"1": "node", "2": "node", "shop:1": "shop"}
    assert [(event["src"], event["dst"]) for event in events[3:]] == [("1", "shop:1"), ("2", "shop:1")]


def test_directed_type_implies_direction(read):
    read("Source,Target,Type\na,b,Directed\nb,c,Undirected\n")
    assert read.files.implied_settings == {"directed_types": ("Directed",)}


def test_labels_need_no_header(read):
    assert get_node_fields(read("ann,bob\nbob,cy\n", labels="ann,fraud\ncy,ok\n"), "label") == {
        "ann": "fraud",
        "cy": "ok",
    }


def test_type_and_key_distinguish_parallel_edges(read):
    events = read("from,to,type,key,note\na,b,pays,t1,x\na,b,pays,,y\n")
    assert [(event["type"], event.get("key")) for event in events] == [("pays", "t1"), ("pays", None)]
    assert "not used: 'note'" in read.notes


def test_columns_become_numbers_or_categories(read):
    nodes = "ID,age,zip,vip,land,note,Label\n007,31,10115,TRUE,DE,x,fraud\nb,n/a,75001,false,NA,y,\n"
    events = read(EDGES, nodes, categorical=("ZIP",), ignore=("note",))
    assert get_node_fields(events, "features") == {
        "007": {"age": 31, "zip": "10115", "vip": "true", "land": "DE"},
        "b": {"age": None, "zip": "75001", "vip": "false", "land": "NA"},
    }
    assert get_node_fields(events, "label") == {"007": "fraud"}


@pytest.mark.parametrize("header", ["id,age,label\n", "id,age,outcome\n", ""])
def test_a_column_of_labels_is_never_an_attribute(read, header):
    events = read(EDGES, header + "007,1,x\nb,2,y\n", "id,outcome\n007,x\n")
    assert [list(features.values()) for features in get_node_fields(events, "features").values()] == [[1], [2]]
    assert get_node_fields(events, "label") == {"007": "x"}


def test_decimal_comma_past_the_sample_is_detected(read):
    text = "src;dst;weight\n" + "".join(f"a;n{n};2\n" for n in range(30_000)) + "a;z;2,5\n"
    assert [event["weight"] for event in read(text)] == [2] * 30_000 + [2.5]


@pytest.mark.parametrize(("mark", "weight"), [("point", 1234), ("comma", 1.234)])
def test_decimal_mark_resolves_an_ambiguous_comma(read, mark, weight):
    assert read("src;dst;weight\na;b;1,234\n", decimal_mark=mark)[0]["weight"] == weight


def test_column_name_is_not_executed_as_sql(read):
    name = "x'); DROP TABLE t; --"
    assert read(f"note,{name},b\n1,p,q\n", src_column=name, dst_column="3") == [{"op": "edge", "src": "p", "dst": "q"}]


def test_near_duplicate_and_null_like_classes_get_a_warning(read):
    read(EDGES, labels="id,label\n007,Fraud\nb,fraud\nc,NA\nd,NA\n")
    assert "'Fraud', 'fraud' in column 'label' look alike" in read.notes
    assert "'NA' is read as a class" in read.notes


def test_null_marker_is_not_a_class(read):
    labels = "id,label\n007,1\nb,NA\nc,unknown\nd,null\n"
    assert get_node_fields(read(EDGES, labels=labels), "label") == {"007": "1"}
    events = read(EDGES, labels=labels.replace("1", "EU"), unknown_label=("unknown",))
    assert get_node_fields(events, "label") == {"007": "EU", "b": "NA"}


def test_attributes_tags_and_labels_come_from_several_files(read):
    people, tags = "id,type,joined,likes\n007,user,31 Jan 1970,a|b\n007,user,,c\n", '{"007": [5, 9], "b": [9]}'
    events = read(EDGES, [people, "node,label\nb,x\n", tags], tags=("likes",))
    assert [event["features"] for event in events if "features" in event] == [
        {"type": "user", "joined": 30, "likes": None},
        {"type": "user", "joined": None, "likes": ["a", "b", "c"]},
        {"values": ["5", "9"]},
        {"values": ["9"]},
    ]
    assert (get_node_fields(events, "label"), get_node_fields(events, "type")) == ({"b": "x"}, {"007": "user"})


def test_sparse_zeros_are_omitted_except_for_a_topic(read):
    rows = "".join(f"n{n},{','.join(str(int(c == n)) for c in range(120))},c{n % 2}\n" for n in range(30))
    assert get_node_fields(read(RING, rows), "features")["n3"] == {"5": 1}
    assert len(get_node_fields(read(RING, rows, purpose="topic"), "features")["n3"]) == 120


@pytest.mark.parametrize(
    ("cell", "number"),
    [("$1,234.50", 1234.5), ("(12.5)", -12.5), ("12.5-", -12.5), ("\u22123", -3), ("1 234,5 EUR", 1234.5), ("7%", 7)],
)
def test_formatted_numbers_are_parsed(read, cell, number):
    assert get_node_fields(read(EDGES, f"id\tsum\tlabel\nb\t{cell}\tx\n"), "features") == {"b": {"sum": number}}


PEOPLE = "id,name,account,team\n" + "".join(f"{900 + n},name {n},n{n},t{n % 3}\n" for n in range(30))
INVALID_INPUTS = [
    ({"edges": ""}, "is empty"),
    ({"edges": "src,dst\n"}, "no edges"),
    ({"edges": "a\nb\n"}, "needs two columns"),
    ({"edges": "src,dst\na,caf\xe9\n".encode("latin-1")}, "not UTF-8"),
    ({"edges": EDGES + "Total,,9\n"}, "row 5 .* no node id in column 'dst'"),
    ({"edges": EDGES + "d,e,2,5\n"}, "row 5 .* more than the table's 3 columns"),
    ({"edges": EDGES + "d,e,-1\n"}, "row 5 .* a weight is from 0"),
    ({"edges": EDGES + "d,e,heavy\n"}, "'heavy' among the numbers of column 'weight'"),
    ({"edges": EDGES + 'd,e,"2,5"\n'}, "mixes decimal points"),
    ({"edges": 'src,dst\na,"b\nc,d\n'}, "row 2 .* opens a quote"),
    ({"edges": "src;dst;weight\na;b;1.234\n"}, "decimals or between thousands"),
    ({"edges": "src,dst,amount\na,b,$5\nb,c,€6\n"}, "mixes '.', '€'"),
    ({"edges": EDGES.encode("utf-16")}, "UTF-16"),
    ({"edges": gzip.compress(RING.encode())[:-20]}, "cannot read .* ended"),
    ({"edges": "a b c d\nb c\nc a e\n"}, "adjacency list"),
    ({"edges": b"PK\x03\x04"}, "spreadsheet"),
    ({"edges": f"src,dst\na,{'b' * 1025}\n"}, "row 2 .* an id of over 1,024"),
    ({"edges": "src;dst;weight\na;b;1,234\n"}, "--decimal-mark"),
    ({"edges": "day,customer,shop\nmon,a,b\ntue,c,b\n"}, "--src-column and --dst-column"),
    ({"edges": EDGES, "weight_column": "wieght"}, "Did you mean 'weight'"),
    ({"edges": EDGES, "nodes": "id,age,label\n007,1,x\nb,2,y\nc,about 3,\n"}, "'about 3' among the numbers"),
    ({"edges": EDGES, "nodes": "id,age,label\n007,1,x\nb,2,y\nTotal,3,\n"}, "looks like a sum"),
    ({"edges": RING, "labels": "id,label\nN1,x\nN2,y\n"}, "barely match"),
    ({"edges": RING, "nodes": PEOPLE}, "barely match.*--id-column 'account'"),
    ({"edges": RING, "nodes": PEOPLE, "id_column": "account"}, "which column.*--label-column 'team'"),
    ({"edges": RING, "nodes": PEOPLE, "id_column": "3", "label_column": "name"}, "different.*--label-column 'team'"),
    ({"edges": '{"op": "node", "id": "a"}\n', "labels": "a,x\n"}, "holds events"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_INPUTS, ids=[message for _, message in INVALID_INPUTS])
def test_invalid_input_error_names_the_cause(read, arguments, message):
    with pytest.raises(RsmError, match=message):
        read(**arguments)


def test_most_nodes_may_have_no_edge(read):
    labels = "id,label\n" + "".join(f"alone{n},x\n" for n in range(2_000)) + "007,y\nb,y\n"
    assert len(get_node_fields(read(EDGES, labels=labels), "label")) == 2_002


def test_output_escapes_formulas_and_has_unique_column_names():
    out, probabilities = io.BytesIO(), {"@a": 0.75, "label": 0.25}
    ids = ["=1+1", "-5", "007", "a\r=b"]
    write_predictions(
        out, [Prediction(id, "@a", 0.75, probabilities, "predicted", 0, 1, 0) for id in ids], list(probabilities)
    )
    header, *rows = out.getvalue().decode().split("\n")[:-1]
    assert header == "id,label,confidence,basis,'@a,label_"
    assert rows == [f"{cell},'@a,0.75,predicted,0.75,0.25" for cell in ("'=1+1", "-5", "007", '"a\r=b"')]
