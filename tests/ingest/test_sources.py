"""Field mappings and decoders, from rsm.toml to the graph that they give."""

import json
import random
import tomllib
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner

import debezium_messages
from debezium_messages import encode_decimal, make_change, make_payment_change, wrap_with_schema
from engine_harness import assert_same_graph
from rsm_stream import limits
from rsm_stream.backends.kafka.backend import build_validated_topologies
from rsm_stream.cli import rsm
from rsm_stream.cli.options import parse_source_tables
from rsm_stream.errors import RsmError, UnavailableError
from rsm_stream.events import to_timestamp_ms
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.ingestor import Ingestor
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.settings import GraphSettings, ServiceSettings, Source
from simulation.streams import encode_message
from streams import make_edge, make_label

PLAIN = """
[[source]]
topic = "payments"
ts = "{at}"
[[source.edge]]
src = "{payer}"
dst = "{payee}"
type = "pays"
key = "{id}"
weight = "{amount}"
[[source.edge]]
src = "{payer}"
dst = "device:{device.id}"
dst_type = "device"
optional = true
[[source.node]]
id = "{payer}"
features = ["country"]
label = "{chargeback}"
classes = { true = "fraud" }
"""
ACCOUNTS = """
[[source]]
topic = "accounts"
format = "debezium"
primary_key = "id"
[[source.node]]
id = "{id}"
features = ["balance", "bio"]
label = "{status}"
"""
CASES = ACCOUNTS.partition("[[source.node]]")[0] + '[[source.label]]\nid = "{account}"\nlabel = "fraud"'
RECORD = {"id": 1, "payer": 7, "payee": "007", "amount": "12.5", "at": "2024-03-01 10:00:00", "chargeback": False}
TIMESTAMP_MS = 1_709_287_200_000


def parse_source(text):
    (source,) = parse_source_tables(tomllib.loads(text)["source"], Path("rsm.toml"))
    return source


class SourceHarness:
    def __init__(self, source, **settings):
        self.source = parse_source(source) if isinstance(source, str) else source
        self.state = GraphState(GraphSettings(**settings))
        self._ingestor = Ingestor(self.state, self.state.apply_events, [self.source])

    def ingest(self, *messages, tombstone_key=None):
        """Return the reasons of the rejections."""
        batch = RecordBatch.from_lines(list(map(encode_message, messages)), self.source.topic)
        batch.tombstone_keys, self.events = {0: tombstone_key}, []
        self.result = self._ingestor.ingest_batch(batch, lambda events, _: self.events.extend(events))
        return [reason for _, reason in self.result.rejections]

    def assert_graph(self, *events):
        assert_same_graph(self.state, events)


def make_feature_node(node_id, **features):
    return {"op": "node", "id": node_id, "features": features}


def test_one_record_gives_several_events():
    harness = SourceHarness(PLAIN)
    assert harness.ingest(RECORD | {"device": {"id": 3}, "country": "DE", "chargeback": True}) == []
    harness.assert_graph(
        make_edge(7, "007", weight=12.5),
        make_edge(7, "device:3"),
        make_feature_node(7, country="DE"),
        make_label(7, "fraud"),
    )
    assert list(harness.state.node_types.values()) == ["device"]
    assert {to_timestamp_ms(event.ts) for event in harness.events} == {TIMESTAMP_MS}


@pytest.mark.parametrize("device", [{}, {"device": None}, {"device": {"id": ""}}])
def test_rule_with_a_null_node_id_produces_no_event(device):
    harness = SourceHarness(PLAIN)
    assert harness.ingest(RECORD | device, None, b" ") == []
    harness.assert_graph(make_edge(7, "007", weight=12.5))


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"Payer": 1} | {name: RECORD[name] for name in RECORD.keys() - {"payer"}}, "payer: the record has no such"),
        (RECORD | {"amount": "12,5"}, "amount: '12,5' is not a number"),
        (RECORD | {"amount": -1}, "{amount}: Expected `float` >= 0"),
        (RECORD | {"amount": "nan"}, "{amount}: weight holds nan"),
        (RECORD | {"amount": encode_decimal(1250)}, "give its scale"),
        (RECORD | {"at": "yesterday"}, "at: 'yesterday' is not a time"),
        (RECORD | {"payee": [1]}, "payee: [1] is not text"),
        (RECORD | {"device": {"id": "x" * 2000}}, "device:{device.id}: Expected `str` of length"),
        (RECORD | {"country": {"code": 1}}, "country: {'code': 1} is an object"),
        (RECORD | {"country": 1e39}, "features.country"),
        (json.dumps(RECORD | {"country": "\ud800"}).encode(), "Unicode"),
        (make_payment_change("c", 1), 'set format = "debezium"'),
        (b"[1]", "not list"),
        (b"{", "malformed JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * limits.MAX_EVENT_BYTES + b"{}", "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_is_rejected_atomically_and_other_records_apply(message, reason):
    harness = SourceHarness(PLAIN)
    (actual_reason,) = harness.ingest(message, RECORD | {"payer": "a", "payee": "b"})
    assert reason in actual_reason
    harness.assert_graph(make_edge("a", "b", weight=12.5))


def test_record_that_exceeds_a_graph_limit_changes_nothing(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EDGE_TYPE_COUNT", 1)
    monkeypatch.setattr(limits, "MAX_COLUMNS_PER_NODE", 3)
    rules = PLAIN.replace('classes = { true = "fraud" }', "").replace('"pays"', '"{kind}"')
    harness, valid_record = (
        SourceHarness(rules.replace('"country"', '"x", "y"'), max_classes=2),
        RECORD | {"kind": "pays"},
    )
    assert harness.ingest(valid_record | {"x": [1, 2]}, valid_record | {"x": [3, 4], "chargeback": True}) == []
    excesses = [{"chargeback": "third"}, {"kind": "lends", "chargeback": None}, {"y": [1, 2], "chargeback": None}]
    reasons = harness.ingest(
        valid_record | {"payer": 8}, *(valid_record | {"payee": "new"} | excess for excess in excesses)
    )
    assert all(word in reason for word, reason in zip(["max_classes", "edge types", "values"], reasons, strict=True))
    assert harness.result.counts["graph_limit"] == 3
    pair = [make_edge(payer, "007", weight=12.5) for payer in (7, 8)]
    harness.assert_graph(*pair, make_feature_node(7, x=[3, 4]), make_label(7, "true"), make_label(8, "false"))


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_row_edges_are_updated_from_changes_that_hold_only_the_key(is_one_batch):
    harness = SourceHarness(debezium_messages.PAYMENTS_SOURCE, directed_types=("pays",))
    messages = [
        make_payment_change("r", 1, "a", "b"),
        make_payment_change("c", 2, "a", "b", 2),
        make_payment_change("c", 3, "a", "b", 4),
    ]
    messages += [
        make_payment_change("u", 1, "a", "c"),
        make_payment_change("u", 1, "d", "a", 8),
        make_payment_change("d", 2),
        None,
        make_payment_change("d", 99),
    ]
    for batch in [messages] if is_one_batch else [[message] for message in messages]:
        assert harness.ingest(*batch) == []
    harness.assert_graph(make_edge("a", "b", weight=4), make_edge("a", "d", weight=8), make_feature_node("c"))


@pytest.mark.parametrize("seed", range(10))
def test_any_changes_leave_an_edge_for_each_row_of_the_table(seed):
    rng, harness, table = random.Random(seed), SourceHarness(debezium_messages.PAYMENTS_SOURCE), {}
    for _ in range(30):
        messages = []
        for row_id in rng.choices(range(150), k=rng.choice([1, 5, 80])):
            table[row_id] = rng.sample("abcdef", 2) if rng.random() < 0.7 else None
            messages.append(
                make_payment_change("u", row_id, *table[row_id]) if table[row_id] else make_payment_change("d", row_id)
            )
        assert harness.ingest(*messages) == []
    harness.assert_graph(
        *map(make_feature_node, "abcdef"),
        *(make_edge(*endpoints, key=row_id) for row_id, endpoints in table.items() if endpoints),
    )


def test_update_with_same_endpoints_deletes_nothing_and_a_new_key_replaces_the_row():
    harness, row = SourceHarness(debezium_messages.PAYMENTS_SOURCE), {"id": 1, "payer": "b", "payee": "a", "amount": 1}
    harness.ingest(make_change("c", after=row))
    harness.ingest(make_change("u", row, row | {"amount": 3}))
    assert [type(event).__name__ for event in harness.events] == ["Edge", "Node"]
    harness.ingest(make_change("u", row, row | {"id": 2}))
    harness.assert_graph(make_edge("a", "b"))


def test_a_rows_edge_is_found_whatever_type_it_had():
    harness = SourceHarness(
        ACCOUNTS.partition("[[source.node]]")[0] + 'edge = {src = "{a}", dst = "{b}", type = "{kind}"}'
    )
    for kind in ("pays", "lends"):
        harness.ingest(make_change("u", after={"id": 1, "a": "a", "b": "b", "kind": kind}))
    harness.assert_graph(make_edge("a", "b"))
    harness.ingest(make_change("d", {"id": 1}))
    harness.assert_graph(make_feature_node("a"), make_feature_node("b"))


@pytest.mark.parametrize("key", [b'{"id": 1}', b'{"schema": {"fields": []}, "payload": {"id": 1}}', b"1"])
def test_a_tombstone_deletes_the_row_whose_delete_was_compacted_away(key):
    harness = SourceHarness(debezium_messages.PAYMENTS_SOURCE)
    harness.ingest(make_payment_change("c", 1, "a", "b"))
    assert harness.ingest(None, tombstone_key=key) == []
    harness.assert_graph(make_feature_node("a"), make_feature_node("b"))


def test_a_flattened_change_can_delete_its_row():
    harness = SourceHarness(ACCOUNTS.replace("debezium", "json"))
    rows = [{"id": name, "status": None, "__deleted": "false"} for name in "ab"]
    assert harness.ingest(*rows, {"id": "a", "__deleted": "true"}) == []
    harness.assert_graph(make_feature_node("b"))


def test_node_reflects_updates_and_deletion_of_its_row():
    harness, row = SourceHarness(ACCOUNTS), {"id": "a", "balance": 5, "bio": "long", "status": "fraud"}
    harness.ingest(make_change("r", after=row))
    harness.assert_graph(make_feature_node("a", balance=5, bio="long"), make_label("a", "fraud"))
    harness.ingest(
        make_change("u", after=row | {"balance": None, "bio": "__debezium_unavailable_value", "status": None})
    )
    harness.assert_graph(make_feature_node("a", bio="long"))
    harness.ingest(make_change("d", {"id": "a"}, ts=1_700_000_005))
    harness.assert_graph()
    assert harness.events[0].ts == 1_700_000_005_000


def test_an_update_of_one_of_a_nodes_rows_retracts_only_a_label_that_it_is_known_to_have_given():
    harness = SourceHarness(ACCOUNTS.replace('"{id}"', '"{payer}"').replace('"balance", "bio"', ""))
    disputed, other = {"id": 1, "payer": "a", "status": "fraud"}, {"id": 2, "payer": "a", "status": None}
    moved = make_change("u", other | {"payer": "b", "status": "ok"}, other)
    assert harness.ingest(make_change("c", after=disputed), make_change("u", after=other), moved) == []
    harness.assert_graph(make_label("a", "fraud"))
    harness.ingest(make_change("u", disputed, disputed | {"status": None}))
    harness.assert_graph(make_feature_node("a"))


def test_deleted_label_row_retracts_its_label_or_is_rejected():
    harness, row = SourceHarness(CASES), {"id": 1, "account": "a"}
    harness.ingest(make_change("c", after=row), make_change("u", row, row := row | {"account": "b"}))
    harness.assert_graph(make_feature_node("a"), make_label("b", "fraud"))
    assert "REPLICA IDENTITY FULL" in harness.ingest(make_change("d", {"id": 1, "account": None}))[0]
    assert harness.ingest(make_change("d", row)) == harness.ingest(None, tombstone_key=b'{"id": 1}') == []
    harness.assert_graph(make_feature_node("a"), make_feature_node("b"))


def test_messages_without_a_row_are_skipped_or_rejected():
    reasons = SourceHarness(ACCOUNTS).ingest(
        make_change("t"), make_change("m"), {"schema": None, "payload": None}, {"id": 1}
    )
    assert [reason[:16] for reason in reasons] == ["op: a truncate d", "the message has "]


DECIMAL = {"field": "balance", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


@pytest.mark.parametrize(
    ("feature", "value", "schema"),
    [
        ("balance", encode_decimal(-1250), DECIMAL),
        ("balance", -12.5, DECIMAL),
        ("balance:decimal(2)", encode_decimal(-1250), None),
        ("balance", {"scale": 1, "value": encode_decimal(-125)}, None),
        ("balance:number", "-12.50", None),
    ],
)
def test_decimals_in_each_of_debeziums_encodings(feature, value, schema):
    harness = SourceHarness(ACCOUNTS.replace('"balance", "bio"', f'"{feature}"'))
    message = make_change("c", after={"id": "a", "balance": value, "status": None})
    assert harness.ingest(wrap_with_schema(message, schema) if schema else message) == []
    harness.assert_graph(make_feature_node("a", balance=-12.5))


def test_decimal_of_unknown_scale_is_rejected():
    (reason,) = SourceHarness(ACCOUNTS).ingest(
        make_change("c", after={"id": "a", "balance": encode_decimal(1250), "status": None})
    )
    assert "{balance:decimal(2)}" in reason


@pytest.mark.parametrize(
    ("value", "name", "expected_ms"),
    [
        *((TIMESTAMP_MS * factor, name, TIMESTAMP_MS) for factor, name in [(1, "Timestamp"), (1000, "MicroTimestamp")]),
        *(
            (value, None, TIMESTAMP_MS)
            for value in (TIMESTAMP_MS // 1000, str(TIMESTAMP_MS), TIMESTAMP_MS * 1000, TIMESTAMP_MS * 10**6)
        ),
        ("2024-03-01T11:00:00.000000+01:00", "ZonedTimestamp", TIMESTAMP_MS),
        (19_783, "Date", TIMESTAMP_MS - 36_000_000),
        ("20240301", None, TIMESTAMP_MS - 36_000_000),
        (9_223_372_036_825_200_000, "MicroTimestamp", 253_402_300_800_000),  # infinity
        (None, "Timestamp", 1_700_000_000_000),  # the change's own time
    ],
)
def test_times_in_each_of_debeziums_encodings(value, name, expected_ms):
    harness = SourceHarness(ACCOUNTS.replace("[[source.node]]", 'ts = "{at}"\n[[source.node]]'))
    message = make_change("c", after={"id": "a", "at": value, "status": None})
    column = {"field": "at", "name": f"io.debezium.time.{name}"}
    assert harness.ingest(wrap_with_schema(message, column) if name else message) == []
    assert to_timestamp_ms(harness.events[0].ts) == expected_ms


def decode_events(message):
    for pair in message.decode().split():
        src, dst = pair.split("-")
        yield {"op": "edge", "src": src, "dst": dst}


def decode_record(message):
    if message == b"later":
        raise UnavailableError("the registry is down")
    return RECORD | {"amount": Decimal(message.decode()), "at": datetime(2024, 3, 1, tzinfo=UTC), "payer": Decimal(70)}


def test_a_decoder_gives_events_and_a_message_that_it_fails_on_changes_nothing():
    harness = SourceHarness(Source(topic="pairs", decoder=f"{__name__}:decode_events"))
    reasons = harness.ingest(b"a-b b-c", b"x-y z", b"x-y z-", b" ")
    assert ":decode_events raised ValueError" in reasons[0]
    assert "`dst`" in reasons[1]
    harness.assert_graph(make_edge("a", "b"), make_edge("b", "c"))


def test_decoder_can_feed_a_mapping_and_request_a_retry():
    harness = SourceHarness(PLAIN.replace("ts =", f'decoder = "{__name__}:decode_record"\nts ='))
    assert harness.ingest(b"2.5") == []
    harness.assert_graph(make_edge(70, "007", weight=2.5))
    with pytest.raises(UnavailableError):
        harness.ingest(b"later")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace('"{payee}"', '"payee"'), 'in edge rule 1, dst = "payee" names no field'),
        (PLAIN.replace("{payee}", "{payee"), 'dst = "{payee"'),
        (PLAIN.replace("{amount}", "{amount:money}"), "not one of the formats"),
        (PLAIN.replace("weight", "wieght"), "Did you mean weight"),
        (PLAIN + 'edge_ttl = "1d"', "other settings go above"),
        (PLAIN.replace('"payments"', '"pay ments"'), "a topic's name"),
        (PLAIN.replace('"payments"', '"shop.predictions"'), "shop.predictions twice"),
        (PLAIN.replace("ts =", 'primary_key = "id"\nts ='), "remove key"),
        (ACCOUNTS.replace('primary_key = "id"', ""), "need the table's key"),
        (ACCOUNTS.partition("[[source.node]]")[0], "need a \\[\\[source.edge"),
        ('[source]\ntopic = "t"\ndecoder = "no_such_module:decode"', "cannot load the decoder"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_source_is_reported_at_startup(text, message):
    with pytest.raises(RsmError, match=message):
        build_validated_topologies(["shop"], ServiceSettings(source=(parse_source(text),)))


def test_sources_must_name_their_graph_when_there_are_several():
    sources = (Source(topic="both", graph=("a", "b")), Source(topic="one", graph="b"))
    topologies = build_validated_topologies(
        ["a", "b"], ServiceSettings(source=sources, predictions_topic="risk.{graph}")
    )
    assert [(topology.topics.predictions, topology.topics.sources) for topology in topologies.values()] == [
        ("risk.a", ("both",)),
        ("risk.b", ("both", "one")),
    ]
    for settings in (ServiceSettings(source=("loose",)), ServiceSettings(predictions_topic="risk")):
        with pytest.raises(RsmError, match="graph"):
            build_validated_topologies(["a", "b"], settings)


def test_replay_applies_a_mapping_to_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rsm.toml").write_text('edge_ttl = "30d"\n' + PLAIN)
    lines = "\n".join(json.dumps(RECORD | overrides) for overrides in ({"chargeback": True}, {"amount": "?"}))

    def run_replay(*flags, text=lines):
        return CliRunner().invoke(rsm, ["replay", "-", *flags], input=text, catch_exceptions=False)

    def parse_labels(result):
        return {prediction["id"]: prediction["label"] for prediction in map(json.loads, result.stdout.splitlines())}

    assert "add --source payments" in run_replay().stderr
    mapped, events = run_replay("--source", "payments", "--final"), run_replay("--source", "payments", "--events")
    assert (mapped.exit_code, mapped.stderr.splitlines()[0]) == (1, "line 2: rejected: amount: '?' is not a number")
    assert (
        parse_labels(mapped) == parse_labels(run_replay("--final", text=events.stdout)) == {"7": "fraud", "007": None}
    )
