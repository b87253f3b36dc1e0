"""edge_ttl: what expires and when, whatever the batches. test_watermark.py covers bad timestamps."""

import random

import pytest

import reference
from engine_harness import assert_same_graph
from reference_window import apply_window
from rsm_stream import Classifier
from rsm_stream.graph.state import GraphState
from rsm_stream.graph.watermark import Watermark
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.settings import GraphSettings, parse_duration_s
from streams import make_edge, make_label

START, YEAR_S = 1_500_000_000, 365 * 86_400


def make_edges(times, prefix="n"):
    """An edge between two new nodes at each of these seconds from the start."""
    return [make_edge(f"{prefix}{number}", f"{prefix}{number}'", ts=START + ts) for number, ts in enumerate(times)]


def build_state(*batches, ttl=100):
    state = GraphState(GraphSettings(edge_ttl=ttl))
    for batch in batches:
        assert not state.apply_events(EventDecoder().decode_objects(batch).events).rejections
    return state


def has_node(state, node_id):
    return state.nodes.find_nodes([node_id])[0] >= 0


def test_an_edge_expires_exactly_its_ttl_after_its_ts():
    assert has_node(build_state(make_edges([0, 50, 99.999])), "n0")
    assert not has_node(build_state(make_edges([0, 50, 100])), "n0")


def test_sending_an_edge_again_renews_it_and_an_older_copy_does_not_age_it():
    again = [make_edge("n0", "n0'", ts=START + 60), make_edge("n0", "n0'", ts=START + 10)]
    assert has_node(build_state(make_edges([0, 30, 60]), again, make_edges([150], "m")), "n0")
    assert not has_node(build_state(make_edges([0, 30, 60]), again, make_edges([150, 160], "m")), "n0")


def test_an_edge_that_arrives_expired_adds_nothing():
    classifier = Classifier(edge_ttl=100)
    classifier.apply(make_edges(range(200, 220)))
    late = [make_edge("x", "y", ts=START), make_edge("n0", "n0'", ts=START, weight=9)]
    assert classifier.apply([*late, {"op": "node", "id": "x", "type": "card", "transient": True}]) == []
    assert_same_graph(classifier.engine.state, make_edges(range(200, 220)))


def test_edges_in_any_order_leave_the_last_ttl():
    events = make_edges(range(0, 30_000, 5))
    assert_same_graph(build_state(random.Random(0).sample(events, len(events))), events[-20:])


def test_an_edge_with_no_ts_takes_the_streams_time(caplog):
    batches = [[make_edge("a", "b")], make_edges([*[20] * 20, *[60] * 21]), [make_edge("c", "d")]]
    for until, left in [(110, "ac"), (120, "c"), (160, "")]:
        state = build_state(*batches, make_edges([until] * 42, "m"))
        assert "".join(node_id for node_id in "ac" if has_node(state, node_id)) == left
    assert "no ts" in caplog.text


def test_a_node_leaves_with_its_last_edge_unless_an_event_of_its_own_named_it():
    classifier = Classifier(edge_ttl="100s")
    classifier.apply([make_label("n0", "A"), make_label("z", "B"), {"op": "node", "id": "n1"}, *make_edges([0, 1, 2])])
    classifier.apply([{"op": "node", "id": "n2", "type": "card", "transient": True}])
    assert classifier.predictions()["n0'"].label == "A"
    deleted_ids = {update.id for update in classifier.apply(make_edges([60, 120], "m")) if update.deleted}
    assert deleted_ids == {"n0'", "n1'", "n2", "n2'"}


def test_a_call_expires_no_more_than_its_budget():
    state = build_state(make_edges([0] * 500))
    state.window.expiry_budget = 100
    state.apply_events(EventDecoder().decode_objects(make_edges([900] * 60, "m")).events)
    assert (state.adjacency.edge_count, state.window.has_expired_edges) == (340, True)
    for _ in range(4):
        state.apply_events([])
    assert (state.adjacency.edge_count, len(state.nodes), state.window.has_expired_edges) == (60, 120, False)


def test_memory_is_bounded_by_the_window():
    events = make_edges(range(20_000))
    state = build_state(*(events[start : start + 100] for start in range(0, len(events), 100)))
    assert state.row_count <= 400
    assert len(state.adjacency.edge_records) <= 1000


def generate_stream(rng):
    now, ids = START, [f"n{number}" for number in range(rng.choice([4, 12, 40]))]
    for _ in range(rng.choice([6, 40, 900])):
        now += rng.choices([0, 1, 30, 500], [30, 60, 1, 0.1])[0]
        ts = rng.choices([now, now - rng.randrange(150), now + 70, now + YEAR_S, 9e10, None], [70, 9, 1, 1, 1, 3])
        src, dst = rng.choice(ids), rng.choice(ids)
        edge = make_edge(src, dst, ts=ts[0], weight=rng.randint(1, 4), type=rng.choice([None, "pays"]))
        others = [{"op": "delete_node", "id": src}, make_label(src, rng.choice("AB")), {"op": "node", "id": src}]
        yield rng.choices([edge, edge | {"op": "delete_edge"}, *others], [40, 4, 1, 0.3, 0.3])[0]


@pytest.mark.parametrize("has_records", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_any_batches_and_restarts_match_the_reference_window(seed, has_records):
    rng = random.Random(seed)
    events, record_timestamps = list(generate_stream(rng)), None
    if has_records:
        delay_s, untimed_start = rng.choice([0.5, 2 * YEAR_S]), rng.randrange(len(events))
        record_timestamps = [START + delay_s + index for index in range(len(events))]
        for event in events[untimed_start : untimed_start + rng.choice([0, 300])]:
            event["ts"] = None
    state, size = GraphState(GraphSettings(edge_ttl=100, directed_types=("pays",))), rng.choice([1, 7, 1000])
    for start in range(0, len(events), size):
        record_ms = [round(1000 * ts) for ts in record_timestamps[start : start + size]] if has_records else 0
        state.apply_events(EventDecoder().decode_objects(events[start : start + size]).events, record_ms)
        state.window.watermark = Watermark.from_bytes(state.window.watermark.to_bytes())
    assert_same_graph(state, apply_window(events, 100, ("pays",), record_timestamps))


def test_predictions_at_rest_are_those_of_the_graph_that_is_left():
    rng, classifier = random.Random(1), Classifier(edge_ttl=40)
    events = [make_label(f"n{number}", "AB"[number % 2]) for number in range(6)]
    events += [make_edge(f"n{rng.randrange(40)}", f"n{rng.randrange(40)}", ts=START + ts) for ts in range(200)]
    for start in range(0, len(events), 9):
        classifier.apply(events[start : start + 9])
    predictions = classifier.predictions()
    expected = reference.compute_probabilities(reference.build_graph(apply_window(events, 40)), classifier.engine.model)
    assert predictions.keys() == expected.keys()
    for node_id, probabilities in expected.items():
        assert predictions[node_id].probabilities.get("A", 0) == pytest.approx(probabilities.get("A", 0), abs=0.005)


@pytest.mark.parametrize(
    ("text", "duration_s"), [("30d", 2_592_000), ("12H", 43_200), ("1h30m", 5400), ("1.5 days", 129_600), ("90", 90)]
)
def test_duration_formats(text, duration_s):
    assert parse_duration_s(text) == duration_s


@pytest.mark.parametrize("text", ["", "0", -5, "nan", "inf", "6M", "1y", "d", "1,5h", "1h30"])
def test_an_invalid_duration_is_rejected(text):
    with pytest.raises(ValueError, match="duration"):
        Classifier(edge_ttl=text)
