"""A table of payments and a list of confirmed cases, as an analyst has them."""

import csv
import io
import json
import logging
import random
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from rsm_stream.cli import rsm
from rsm_stream.errors import RsmError
from rsm_stream.graph.adjacency import to_csr_matrix
from rsm_stream.graph.state import GraphState
from rsm_stream.readers.graph_files import build_graph_files
from rsm_stream.readers.loading import iter_events_by_time, load_graph_files
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.structured import create_table_from_rows
from rsm_stream.settings import GraphSettings

ACCOUNTS = [f"{number:04}" for number in range(300)]
RING, CONFIRMED = ACCOUNTS[::12], ACCOUNTS[::24]
OPTIONS = ("--labels", "confirmed.txt", "--listed-as", "fraud", "--link-column", "device", "--directed")


def generate_payments():
    rng, rows = random.Random(0), [["payment_id", "payer", "payee", "amount", "time", "type", "device"]]
    for number in range(1500):
        payer = rng.choice(ACCOUNTS)
        payee = rng.choice(RING if payer in RING and rng.random() < 0.8 else ACCOUNTS)
        device = f"shared{rng.randrange(4)}" if payer in RING else f"own{payer}"
        time = datetime(2024, 1, 1) + timedelta(minutes=37 * number)
        rows.append([f"p{number}", payer, payee, rng.lognormvariate(5, 1), time, rng.choice(["card", "wire"]), device])
    return rows


def format_payments(separator=",", amount="{:.2f}".format, time="%Y-%m-%d %H:%M:%S"):
    header, *rows = generate_payments()
    rows = [[*row[:3], amount(row[3]), row[4].strftime(time), *row[5:]] for row in rows]
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


CLEAN = format_payments()
GERMAN = format_payments(";", lambda amount: f"{amount:,.2f} €".translate({44: 46, 46: 44}), "%d.%m.%Y %H:%M")
HEADER, _, BODY = CLEAN.partition("\n")
FORMAT_VARIANTS = {
    "semicolons and decimal commas": GERMAN,
    "dollars and month first": format_payments(",", "${:,.2f}".format, "%m/%d/%Y %I:%M %p"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and blank rows": "Payments, January\n\n" + CLEAN.replace("\np7", "\n\n,,,,,,\np7"),
    "other header case": f"{HEADER.replace('_', ' ').title()}\n{BODY}",
    "all at once": "\ufeffExport 1.2.2024;;;\r\n\r\n"
    + GERMAN.replace("payer;payee", "PAYER;PAYEE").replace("\n", "\r\n"),
}


def run_command(*arguments):
    return CliRunner().invoke(rsm, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("payments.csv").write_text(CLEAN)
    Path("confirmed.txt").write_text("\n".join(CONFIRMED))


def test_unlabelled_ring_members_rank_highest():
    result = run_command("classify", "payments.csv", *OPTIONS)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert list(rows[0]) == ["id", "label", "confidence", "basis", "fraud", "other"]
    assert [row["id"] for row in rows] == ACCOUNTS
    suspects = sorted((row for row in rows if row["basis"] != "given"), key=lambda row: -float(row["fraud"]))
    assert len({row["id"] for row in suspects[:12]}.intersection(RING)) >= 10
    assert "--predict-types node --background-label other" in result.stderr
    assert "warning" not in result.stderr


def test_predictions_are_independent_of_csv_dialect():
    clean = run_command("classify", "payments.csv", *OPTIONS).stdout
    Path("payments.csv").write_bytes(FORMAT_VARIANTS["all at once"].encode())
    assert run_command("classify", "payments.csv", *OPTIONS).stdout == clean


@pytest.mark.parametrize("text", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_events_are_independent_of_csv_dialect(read, text):
    assert read(text) == read(CLEAN)
    assert "tip: --link-column 'device'" in read.notes


def test_output_formats_contain_equal_predictions():
    for name in ("out.csv", "out.parquet", "out.jsonl.gz"):
        assert run_command("classify", "payments.csv", *OPTIONS, "--output", name).stdout == ""
    table = duckdb.sql("SELECT id, label, confidence, basis, fraud FROM 'out.parquet'").fetchall()
    assert len(table) == len(ACCOUNTS)
    assert duckdb.sql("SELECT id, label, confidence, basis, fraud FROM 'out.csv'").fetchall() == table
    lines = "SELECT id, label, confidence, basis, probabilities.fraud FROM 'out.jsonl.gz'"
    assert duckdb.sql(lines).fetchall() == table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "payments.csv"], "would overwrite an input"),
        (["-o", "missing/out.csv"], "directory is missing"),
        (["-o", "out.xlsx"], "give --format"),
        (["--predict-types", "account"], "no node has a type .* --node-type"),
    ],
)
def test_invalid_input_error_names_the_cause(options, message):
    with pytest.raises(RsmError, match=message):
        run_command("classify", "payments.csv", *options)
    assert Path("payments.csv").read_text() == CLEAN


def test_evaluate_replays_a_table_in_time_order():
    Path("labels.csv").write_text("".join(f"{id},{'fraud' if id in RING else 'ok'}\n" for id in ACCOUNTS[:120]))
    options = ("--labels", "labels.csv", "--ts-column", "time", "--model", "wvrn", "--json")
    assert json.loads(run_command("evaluate", "payments.csv", *options).stdout)["scored"] == 120
    assert "Random splits" in run_command("evaluate", "payments.csv", *options, "--final").stdout


@pytest.mark.parametrize(
    ("options", "scored", "background_count"), [(["--splits", "1"], 60, 57), (["--ts-column", "time"], 300, 287)]
)
def test_positive_only_labels_are_scored_against_the_background_class(options, scored, background_count):
    result = run_command("evaluate", "payments.csv", *OPTIONS, *options, "--model", "wvrn", "--json")
    assert json.loads(result.stdout)["scored"] == scored
    assert f" {background_count} nodes with no label count as 'other'" in result.output


def test_time_ordered_replay_does_not_leak_future_events(read):
    edges = "src,dst,date\nc,d,2024-01-03\na,b,2024-01-01\na,c,2024-01-01\n"
    read(edges, "id,age\nd,3\n", "id,label,confirmed\na,x,\nb,y,2024-01-02\nd,y,\n", purpose="timeline")
    events = iter_events_by_time(read.files)
    order = [(event.src + event.dst if hasattr(event, "src") else event.label or event.id.upper()) for event in events]
    assert order == ["A", "B", "ab", "ac", "x", "y", "D", "D", "cd", "y"]


@pytest.mark.parametrize(
    "text",
    [
        "0007\n0012\n",
        "account\n0007\n0012",
        "Confirmed cases\n\nAccount No\n0007\n\n0012\n",
        "id,on\n0007,1/2/24\n0012,\n",
    ],
)
def test_labels_may_be_a_list_of_ids(read, text):
    events = read(CLEAN, labels=text)
    assert {event["id"]: event["label"] for event in events if "label" in event} == {
        "0007": "flagged",
        "0012": "flagged",
    }
    assert read.files.merge_settings(GraphSettings()).background_label == "other"
    assert read.files.merge_settings(GraphSettings(background_label="ok")).background_label == "ok"


def test_warning_notes_have_the_warning_level(read):
    read("src,dst,warning: x\na,b,1\n", labels="id,label\na,Fraud\nb,fraud\n")
    assert [note.level for note in read.files.get_notes()] == [logging.INFO, logging.INFO, logging.WARNING]


def test_a_list_of_names_is_not_split_at_spaces(read):
    events = read("src,dst\nAnn Lee,Bo Li\nBo Li,Cy\n", labels="Ann Lee\nBo Li\n")
    assert [event["id"] for event in events if "label" in event] == ["Ann Lee", "Bo Li"]


def test_bulk_edge_loading_matches_applying_events(read):
    read(CLEAN, link_column=("device",))
    by_columns, by_events = (GraphState(GraphSettings(directed_types=("wire",))) for _ in range(2))
    load_graph_files(read.files, by_columns, by_columns)
    for batch in read.files.iter_batches():
        by_events.apply_events(batch.events)

    def get_edges(state):
        names = {kind.number: name for name, kind in state.edge_types.by_name.items()}
        edits = state.adjacency.build_edits(state.adjacency.get_live_edges(), 0)[
            ["src", "dst", "type", "tag", "weight"]
        ].tolist()
        ordered = {"wire": list}
        return sorted(
            (ordered.get(names[t], sorted)(state.nodes.ids[[s, d]]), names[t], *rest) for s, d, t, *rest in edits
        )

    assert get_edges(by_columns) == get_edges(by_events)
    assert by_columns.node_types.keys() == set(range(len(by_events.nodes)))


def load_weights(*tables, names=("src", "dst", "amount", "ts")):
    state = GraphState(GraphSettings())
    for rows in tables:
        table = create_table_from_rows("edges", "", names[: len(rows[0])], rows)
        load_graph_files(build_graph_files(table, [], None, ReadOptions()), state, state)
    entries, ids = to_csr_matrix(state.adjacency.copy_neighbours(state.row_count)).todok().items(), state.nodes.ids
    return {ids[src] + ids[dst]: weight for (src, dst), weight in entries if ids[src] < ids[dst]}


def test_duplicate_pairs_are_one_edge():
    assert load_weights([("a", "b"), ("b", "a"), ("a", "b")]) == {"ab": 1}


def test_reloading_is_idempotent_and_new_rows_accumulate():
    today, tomorrow = [("a", "b", 5, 1), ("a", "b", 5, 1)], [("a", "b", 5, 2)]
    assert load_weights(today, today, tomorrow) == {"ab": 15}


@settings(deadline=None, max_examples=25, derandomize=True)
@given(
    rows=st.lists(st.tuples(*[st.sampled_from("abc")] * 2, *[st.integers(1, 2)] * 2), min_size=1, max_size=12),
    width=st.sampled_from([3, 4]),
)
def test_parallel_rows_sum_except_reversed_duplicates(rows, width):
    counts, expected = Counter(row[:width] for row in rows), Counter()
    for (src, dst, *attributes), count in (
        counts | Counter({(d, s, *f): n for (s, d, *f), n in counts.items()})
    ).items():
        if src < dst:
            expected[src + dst] += count * attributes[0]
    assert load_weights([row[:width] for row in rows]) == expected
