"""`rsm send` with the file formats that `rsm classify` accepts."""

import gzip
import json

PAYMENTS = "payer;payee;amount;date;card\nann;bob;2,50;31.01.2024;c1\nann;bob;4;30.01.2024;\n"


def read_sent_events(deployment, graph):
    return [json.loads(message.value()) for message in deployment.broker.read_messages(graph.events_topic)]


def test_a_table_becomes_events_in_time_order(deployment, graph, tmp_path):
    (cases := tmp_path / "cases.txt").write_text("bob\n")
    result = graph.run_rsm("send", "-", "--labels", str(cases), "--link-column", "card", "--directed", stdin=PAYMENTS)
    assert result.returncode == 0, result.stderr
    assert "--directed-types directed --predict-types node --background-label other" in result.stderr
    payment = {"op": "edge", "src": "ann", "dst": "bob", "type": "directed"}
    assert read_sent_events(deployment, graph) == [
        {"op": "node", "id": "ann", "type": "node"},
        {"op": "node", "id": "bob", "type": "node"},
        {"op": "node", "id": "card:c1", "type": "card"},
        {"op": "node", "id": "bob", "label": "flagged"},
        {**payment, "weight": 4, "ts": 1706572800, "key": "1706572800/4/1"},
        {**payment, "weight": 2.5, "ts": 1706659200, "key": "1706659200/2.5/1"},
        {"op": "edge", "src": "ann", "dst": "card:c1", "type": "card", "weight": 3.25, "ts": 1706659200},
    ]


def test_invalid_table_sends_no_events(deployment, graph):
    result = graph.run_rsm("send", "-", stdin=PAYMENTS + "ann;;1;31.01.2024;\n")
    assert result.returncode == 1
    assert "stdin, row 4" in result.stderr
    assert graph.events_topic not in deployment.broker.list_topics()


def test_gzipped_events_are_sent_unchanged(deployment, graph, tmp_path):
    (path := tmp_path / "events.gz").write_bytes(gzip.compress(b'{"op": "node", "id": 7, "note": 1}\n'))
    assert graph.run_rsm("send", str(path)).returncode == 0
    assert read_sent_events(deployment, graph) == [{"op": "node", "id": 7, "note": 1}]
