"""Future, mistyped and absent timestamps do not advance the watermark; real gaps and record timestamps do."""

import json
import random
import struct
import time

import numpy as np
import pytest
from click.testing import CliRunner

from engine_harness import assert_same_graph
from rsm_stream import Classifier
from rsm_stream.cli.replay import replay
from rsm_stream.graph.adjacency import PUT_EDGE
from rsm_stream.graph.state import GraphState
from rsm_stream.graph.watermark import NO_TIMESTAMP, Watermark, get_max_valid_timestamp_ms
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.settings import GraphSettings
from streams import make_edge

TTL_S, YEAR_S = 1_000, 365 * 86_400
HISTORY_S, PRESENT_S, YEAR_2099_S = 1_500_000_000, 1_700_000_000, 4_070_908_800


def make_edges(timestamps, prefix="n"):
    return [make_edge(f"{prefix}{index}", f"{prefix}{index}'", ts=ts) for index, ts in enumerate(timestamps)]


def make_state(ttl_s=TTL_S):
    return GraphState(GraphSettings(edge_ttl=ttl_s))


def apply_events(state, events, record_s=0):
    record_ms = np.full(len(events), 1000 * np.array(record_s)).tolist()
    return state.apply_events(EventDecoder().decode_objects(events).events, record_ms)


def select_retained_edges(state, edges):
    return [event for event in edges if state.nodes.find_nodes([event["src"]])[0] >= 0]


BACKFILL = make_edges(range(HISTORY_S, HISTORY_S + 3 * TTL_S))


@pytest.mark.parametrize("index", [0, 1, 1_000])
@pytest.mark.parametrize("bad_count", [3, 5_000])
@pytest.mark.parametrize("record_clock_is_wrong", [False, True])
def test_edges_stamped_two_hours_ahead_keep_a_live_window(index, bad_count, record_clock_is_wrong):
    state, now_s = make_state(3_600), int(time.time())
    correct, future = make_edges([now_s - 1] * 2_000), make_edges([now_s + 7_200] * bad_count, "future")
    apply_events(state, correct[:index], now_s)
    apply_events(state, future, now_s + 7_200 * record_clock_is_wrong)
    apply_events(state, correct[index:], now_s)
    assert_same_graph(state, correct + future)


@pytest.mark.parametrize("index", [0, 1, 1_500, 3_000])
@pytest.mark.parametrize("bad_count", [3, 100, 5_000])
@pytest.mark.parametrize("bad_ts", [YEAR_2099_S, None])
@pytest.mark.parametrize("record_s", [0, PRESENT_S])
def test_future_or_absent_timestamps_keep_the_window_of_a_backfill(index, bad_count, bad_ts, record_s):
    state = make_state()
    apply_events(state, [*BACKFILL[:index], *make_edges([bad_ts] * bad_count, "bad"), *BACKFILL[index:]], record_s)
    assert select_retained_edges(state, BACKFILL) == BACKFILL[-TTL_S:]


def test_absent_timestamps_keep_the_window_of_a_backfill_whose_records_have_event_time():
    state, events = make_state(), [*BACKFILL[:1_500], *make_edges([None] * 100, "untimed"), *BACKFILL[1_500:]]
    apply_events(state, events, [event["ts"] or PRESENT_S for event in events])
    assert select_retained_edges(state, BACKFILL) == BACKFILL[-TTL_S:]


def test_absent_timestamps_keep_the_window_of_a_backfill_that_takes_longer_than_edge_ttl():
    state, untimed = make_state(), make_edges([None] * 30, "untimed")
    for index, event in enumerate(untimed):
        apply_events(state, [event, *BACKFILL[100 * index : 100 * index + 100]], PRESENT_S + 2 * TTL_S * index)
    assert select_retained_edges(state, BACKFILL) == BACKFILL[-TTL_S:]


@pytest.mark.parametrize(("index", "bad_count"), [(0, 1), (0, 9), (1, 3), (2_500, 1), (2_500, 50), (3_000, 50)])
@pytest.mark.parametrize("error_s", [TTL_S + 200, YEAR_S])
@pytest.mark.parametrize("record_s", [0, PRESENT_S])
def test_mistyped_past_dates_keep_the_window_of_a_backfill(index, bad_count, error_s, record_s):
    state, mistyped = make_state(), make_edges([HISTORY_S + index + error_s] * bad_count, "mistyped")
    apply_events(state, [*BACKFILL[:index], *mistyped, *BACKFILL[index:]], record_s)
    assert select_retained_edges(state, BACKFILL) == BACKFILL[-TTL_S:]


@pytest.mark.parametrize("period", [3, 30])
def test_scattered_outliers_do_not_accumulate(period):
    state, rng = make_state(), random.Random(0)
    for index in range(0, len(BACKFILL), period):
        outlier = make_edges([HISTORY_S + YEAR_S + rng.randrange(TTL_S)], f"outlier{index}.")
        apply_events(state, BACKFILL[index : index + period] + outlier)
    assert select_retained_edges(state, BACKFILL) == BACKFILL[-TTL_S:]


@pytest.mark.parametrize("outlier_fraction", [0.002, 0.01, 0.1])
def test_dates_mistyped_by_any_amount_do_not_ratchet_the_watermark(outlier_fraction):
    ttl_s, rng = 30 * 86_400, random.Random(0)
    timestamps = range(HISTORY_S, HISTORY_S + 2 * ttl_s, 200)
    errors_s = [rng.randrange(YEAR_S) if rng.random() < outlier_fraction else 0 for _ in timestamps]
    events = make_edges(map(sum, zip(timestamps, errors_s, strict=True)))
    delta = apply_events(state := make_state(ttl_s), events)
    assert delta.late_count == 0
    assert 0 <= state.window.watermark.time_ms / 1000 - timestamps[-10] < 0.05 * ttl_s


def test_evenly_spaced_outliers_do_not_lead_the_watermark_away():
    state, outliers = make_state(), make_edges([HISTORY_S + 1_500 + 450 * step for step in (1, 2, 3)], "outlier")
    apply_events(state, [*BACKFILL[:1_500], *outliers, *BACKFILL[1_500:1_600]])
    assert select_retained_edges(state, BACKFILL) == BACKFILL[600:1_600]


def test_a_future_dated_edge_expires_as_one_without_ts(caplog):
    state = make_state()
    apply_events(state, [*BACKFILL[:500], *make_edges([YEAR_2099_S] * 2, "future"), *BACKFILL[500:]])
    assert_same_graph(state, BACKFILL[-TTL_S:])
    assert caplog.text.count("2099-01-01T00:00:00.000Z, is more than 60 s in the future") == 1


def test_the_watermark_does_not_pass_the_record_timestamp_or_the_wall_clock():
    state = make_state(10)
    apply_events(state, make_edges([PRESENT_S + 60] * 200), PRESENT_S)
    assert state.window.watermark.time_ms == 1000 * PRESENT_S
    apply_events(state, make_edges([time.time() + 30] * 200, "m"))
    assert 1000 * PRESENT_S < state.window.watermark.time_ms <= 1000 * time.time()
    assert get_max_valid_timestamp_ms(1000 * PRESENT_S) == 1000 * (PRESENT_S + 60)


@pytest.mark.parametrize("ts", [None, YEAR_2099_S])
@pytest.mark.parametrize("backfill", [[], BACKFILL], ids=["no backfill", "backfill"])
def test_live_edges_without_a_valid_ts_expire_by_record_timestamp(ts, backfill):
    state, live = make_state(), make_edges([ts] * (TTL_S + 5), "live")
    apply_events(state, backfill, PRESENT_S)
    apply_events(state, live, range(PRESENT_S, PRESENT_S + len(live)))
    assert_same_graph(state, live[-TTL_S:])


def test_a_constant_placeholder_ts_does_not_stop_expiry_by_record_timestamp():
    state, live = make_state(), make_edges([None, 86_400] * 2 * TTL_S + [None], "live")
    apply_events(state, live, range(PRESENT_S, PRESENT_S + len(live)))
    assert_same_graph(state, live[1 - TTL_S :: 2])


@pytest.mark.parametrize("batch_size", [1, 10_000])
def test_a_real_gap_advances_the_watermark_and_is_reported_once(batch_size, caplog):
    classifier, after_gap = Classifier(edge_ttl=TTL_S), make_edges([HISTORY_S + YEAR_S] * 51, "m")
    events = BACKFILL[:1_200] + after_gap
    for start in range(0, len(events), batch_size):
        classifier.apply(events[start : start + batch_size])
    assert_same_graph(classifier.engine.state, after_gap)
    assert classifier.engine.state.window.jump_count == 1
    assert caplog.messages == [
        "the watermark jumped from 2017-07-14T02:59:59.000Z to 2018-07-14T02:40:00.000Z, "
        "which expires 1000 of 1051 edges (edge_ttl=1000 s)"
    ]


def test_a_sparse_stream_expires_without_reporting_every_gap(caplog):
    state, events = make_state(), make_edges(range(HISTORY_S, HISTORY_S + 1_000 * TTL_S, 2 * TTL_S))
    apply_events(state, events)
    assert_same_graph(state, events[-51:])
    assert (state.window.jump_count, caplog.messages) == (0, [])


def test_replay_survives_future_dates_and_logs_a_jump(caplog):
    future, after_gap = make_edges([YEAR_2099_S] * 100, "future"), make_edges([HISTORY_S + YEAR_S] * 60, "m")
    lines = "\n".join(map(json.dumps, BACKFILL[:500] + future + after_gap))
    result = CliRunner().invoke(replay, ["-", "--edge-ttl", "30d", "--final"], input=lines)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 120)
    assert "expires 600 of 651 edges" in caplog.text


def encode_format_1(watermark_ms, origin_ms, waiting_count=0):
    entry = struct.pack("<iiQqqq", 0, 1, 0, 1000 * YEAR_2099_S, 400, 0)
    return struct.pack("<6q", watermark_ms, origin_ms, 500, 500, 500, waiting_count) + waiting_count * entry


def restore_state(stored_watermark, edges):
    """A state with `edges` restored at their own ts, as from the store."""
    state, windowless = make_state(), GraphState(GraphSettings())
    edits = apply_events(windowless, edges).edge_edits
    state.nodes = windowless.nodes
    state.reserve_nodes()
    state.window.watermark = Watermark.from_bytes(stored_watermark)
    state.window.restore_edges(edits[edits["op"] == PUT_EDGE])
    return state


@pytest.mark.parametrize("waiting_count", [0, 1, 20, 99])
def test_a_format_1_watermark_keeps_its_watermark_and_origin(waiting_count):
    watermark = Watermark.from_bytes(encode_format_1(9_000, 2_000, waiting_count))
    assert (watermark.time_ms, watermark.origin_ms) == (9_000, 2_000)


def test_a_format_1_watermark_advances_with_the_next_edge():
    state = restore_state(encode_format_1(1000 * (HISTORY_S + TTL_S - 1), 1000 * HISTORY_S), BACKFILL[:TTL_S])
    apply_events(state, [BACKFILL[TTL_S]])
    assert_same_graph(state, BACKFILL[1 : TTL_S + 1])


def test_an_unstarted_format_1_watermark_is_unstarted():
    watermark = Watermark.from_bytes(encode_format_1(NO_TIMESTAMP, NO_TIMESTAMP, 2))
    assert (watermark.time_ms, watermark.state["sampled_count"][0]) == (NO_TIMESTAMP, 0)


def test_a_format_1_watermark_in_the_future_is_reset_and_its_edges_expire(caplog):
    future = make_edges([YEAR_2099_S] * 100, "future")
    state = restore_state(encode_format_1(1000 * YEAR_2099_S, 1000 * HISTORY_S), future)
    assert "2099-01-01T00:00:00.000Z is in the future" in caplog.text
    delta = apply_events(state, BACKFILL[:500])
    assert_same_graph(state, future + BACKFILL[:500])
    stored_times_ms = delta.edge_edits["time_ms"][delta.edge_changes["edit"]]
    assert np.count_nonzero(stored_times_ms == NO_TIMESTAMP) == len(future)
    apply_events(state, BACKFILL[500:])
    assert_same_graph(state, BACKFILL[-TTL_S:])


def test_a_truncated_watermark_is_refused():
    with pytest.raises(ValueError, match="831 bytes, expected 832"):
        Watermark.from_bytes(Watermark.create_unset().to_bytes()[:-1])
