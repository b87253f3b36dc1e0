"""Decoding of JSON lines and dicts, and the reasons and codes of their rejections."""

import json
import pickle
from datetime import UTC, datetime

import pytest

from fuzzing import run_fuzzer
from rsm_stream import limits
from rsm_stream.events import Edge, Node, Rejection, to_timestamp_ms
from rsm_stream.ingest.decoder import EventDecoder

VALID_LINE = b'{"op": "node", "id": "good"}'
INVALID_LINES = [
    (b'{"op": "node", "id": ', "malformed JSON"),
    (b"id,label", "malformed JSON"),
    (b'{"op": "node", "id": "\xff"}', "Unicode"),
    (b'{"op": "node", "id": "\\ud800"}', "Unicode"),
    (b'["node", "a"]', "JSON object"),
    (b"null", "JSON object"),
    (b'{"id": "a"}', "no op"),
    (b'{"op": "upsert", "id": "a"}', "unknown op 'upsert'"),
    (b'{"op": ["node"], "id": "a"}', "unknown op"),
    (b'{"op": "node"}', "`id`"),
    (b'{"op": "node", "id": "a", "ID": "b"}', "differ only in case"),
    (b'{"op": "node", "id": ""}', "`id`"),
    (b'{"op": "node", "id": true}', "`id`"),
    (b'{"op": "node", "id": 7.5}', "`id`"),
    (b'{"op": "node", "id": null}', "`id`"),
    (b'{"op": "node", "id": "%s"}' % (b"x" * 1025), "1024"),
    (b'{"op": "label", "id": "a"}', "`label`"),
    (b'{"op": "label", "id": "a", "label": ["x"]}', "`label`"),
    (b'{"op": "edge", "src": "a"}', "`dst`"),
    (b'{"op": "edge", "src": "a", "dst": "b", "weight": -1}', "weight"),
    (b'{"op": "edge", "src": "a", "dst": "b", "weight": "1"}', "weight"),
    (b'{"op": "edge", "src": "a", "dst": "b", "weight": NaN}', "weight holds nan"),
    (b'{"op": "edge", "src": "a", "dst": "b", "weight": 1e999}', "weight holds inf"),
    (b'{"op": "edge", "src": "a", "dst": "b", "ts": "01/02/2024"}', "ISO 8601"),
    (b'{"op": "edge", "src": "a", "dst": "b", "ts": 1700000000000000}', "ts"),
    (b'{"op": "node", "id": "a", "features": [1, -Infinity]}', "features holds -inf"),
    (b'{"op": "node", "id": "a", "features": {"age": NaN}}', "features.age holds nan"),
    (b'{"op": "node", "id": "a", "features": {"age": 1e300}}', "features"),
    (b'{"op": "node", "id": "a", "features": [1, "x"]}', "features"),
    (b'{"op": "node", "id": "a", "features": {"v": [1, "x"]}}', "'v' mixes"),
    (b'{"op": "node", "id": "a", "features": {"address": {"city": "A"}}}', "features.address"),
    (b'{"op": "node", "id": "a", "extra": %s}' % (b"[" * 100_000), "nested too deeply"),
    (b'{"op": "node", "id": "a"}'.ljust(limits.MAX_EVENT_BYTES + 1), "larger than"),
]


@pytest.mark.parametrize(("line", "cause"), INVALID_LINES, ids=lambda value: repr(value)[:60])
def test_invalid_line_is_rejected_with_its_cause_and_adjacent_lines_are_kept(line, cause):
    decoded = EventDecoder().decode_lines([VALID_LINE, line, VALID_LINE])
    assert (decoded.events, list(decoded.record_indices)) == ([Node(id="good")] * 2, [0, 2])
    ((position, reason),) = decoded.rejections
    assert position == 1
    assert cause in reason


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_python_callers_cannot_pass_what_json_could_not(number):
    invalid_events = [
        {"op": "edge", "src": "a", "dst": "b", "weight": number},
        {"op": "edge", "src": "a", "dst": "b", "ts": number},
        {"op": "node", "id": "a", "features": [number]},
        {"op": "node", "id": "a", "features": {"x": number}},
        {"op": "node", "id": "\ud800"},
        {"op": "node", "id": object()},
        "node",
    ]
    for event in invalid_events:
        assert len(EventDecoder().decode_objects([event]).rejections) == 1, event


def test_null_and_blank_messages_are_skipped_and_a_byte_order_mark_is_ignored():
    decoded = EventDecoder().decode_lines([None, b"", b" \r", b"\xef\xbb\xbf" + VALID_LINE])
    assert (decoded.events, decoded.record_indices, decoded.rejections) == ([Node(id="good")], [3], [])


def test_the_case_of_field_names_and_ops_does_not_matter_but_that_of_values_does():
    decoder = EventDecoder()
    assert decoder.decode_lines([b'{"Op": " NODE", "ID": "A", "Label ": "Ok"}']).events == [Node(id="A", label="Ok")]
    assert decoder.unknown_field_count == 0


def test_unknown_fields_are_counted_and_warned_of_once(caplog):
    decoder = EventDecoder()
    decoded = decoder.decode_lines([b'{"op": "edge", "src": "a", "dst": "b", "wieght": 2}'] * 3)
    assert decoded.events == [Edge(src="a", dst="b")] * 3
    assert (decoder.unknown_field_count, caplog.text.count("wieght")) == (3, 1)


@pytest.mark.parametrize(
    "ts",
    [1704153600, 1704153600000, "2024-01-02", "2024-01-02T00:00:00Z", "2024-01-02 01:00:00+01:00", "20240102T0000"],
)
def test_all_timestamp_formats_give_the_same_time(ts):
    (event,) = EventDecoder().decode_lines([json.dumps({"op": "node", "id": "a", "ts": ts}).encode()]).events
    assert to_timestamp_ms(event.ts) == 1000 * datetime(2024, 1, 2, tzinfo=UTC).timestamp()


def test_rejection_is_a_pair_that_also_has_a_code():
    (rejection,) = EventDecoder().decode_lines([VALID_LINE, b"{"]).rejections
    assert rejection == (1, rejection.reason) == Rejection(1, rejection.reason)
    assert (
        rejection.code == rejection.with_position(5).code == pickle.loads(pickle.dumps(rejection)).code == "malformed"
    )


def test_mutated_events_are_either_applied_or_rejected():
    applied_count, rejected_count = run_fuzzer(input_count=20_000, seed=0)
    assert min(applied_count, rejected_count) > 2_000
