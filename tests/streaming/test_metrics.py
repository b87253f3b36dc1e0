"""Metric values, and the bound on their label cardinality."""

import json

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rsm_stream import limits
from rsm_stream.engine.emitter import JsonProbabilityEncoder
from rsm_stream.engine.engine import Engine
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.ingestor import Ingestor
from rsm_stream.ingest.records import Partition, RecordBatch
from rsm_stream.settings import GraphSettings, Source
from rsm_stream.storage.checkpoint import Checkpoint
from rsm_stream.streaming.metrics import MAX_CLASS_LABEL_COUNT, OTHER_CLASSES_LABEL, GraphMetrics, render_metrics
from rsm_stream.streaming.processor import BatchProcessor

NOW_MS = 1_700_000_000_000
TOPIC = "payments"


class MetricsHarness:
    def __init__(self, sources=(), **settings):
        self.engine = Engine(GraphState(GraphSettings(**settings)), encoder_type=JsonProbabilityEncoder)
        self._processor = BatchProcessor(self.engine, Ingestor(self.engine.state, self.engine.apply_events, sources))
        self.begin_ownership()

    def begin_ownership(self):
        self.metrics = GraphMetrics()
        self.metrics.begin_ownership(Checkpoint(accuracy=self.engine.live_accuracy.counts), NOW_MS, NOW_MS)

    def send_events(self, events, age_ms=0):
        values = [event if isinstance(event, bytes) else json.dumps(event).encode() for event in events]
        count = len(values)
        batch = RecordBatch(values, [NOW_MS - age_ms] * count, list(range(count)), [Partition(TOPIC, 0)] * count)
        self.metrics.record_batch(self._processor.process_batch(batch, True, None, len(batch.values)), NOW_MS)

    def add_cliques(self, names):
        """For each class, four linked nodes of which the first two have its label."""
        edges = [{"op": "edge", "src": f"{n}{a}", "dst": f"{n}{b}"} for n in names for a in range(4) for b in range(a)]
        self.send_events(
            edges + [{"op": "label", "id": f"{name}{a}", "label": name} for name in names for a in range(2)]
        )
        self.engine.refit_model()
        self.send_events([])

    def read_metric(self, name, label="graph"):
        page = render_metrics({"g": self.metrics}).decode()
        samples = [sample for f in text_string_to_metric_families(page) for sample in f.samples]
        return {sample.labels[label]: sample.value for sample in samples if sample.name == name}


@pytest.mark.parametrize(
    ("code", "event"),
    [
        ("malformed", b"{oops"),
        ("malformed", b"[1]"),
        ("malformed", b'"\xff"'),
        ("malformed", b"[" * 100_000),
        ("too_large", b"x" * (limits.MAX_EVENT_BYTES + 1)),
        ("unknown_op", {"op": "upsert", "id": "a"}),
        ("unknown_op", {"id": "a"}),
        ("invalid_field", {"op": "edge", "src": "a"}),
        ("invalid_field", {"op": "node", "id": "a", "ts": "malformed JSON"}),
        ("graph_limit", {"op": "label", "id": "c", "label": "a\nthird"}),
        ("graph_limit", {"op": "node", "id": "c", "features": [1] * (limits.MAX_COLUMNS_PER_NODE + 1)}),
        ("graph_limit", {"op": "edge", "src": "a", "dst": "b", "type": "one more"}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rejections_are_counted_by_code(code, event):
    graph = MetricsHarness(max_classes=2)
    graph.send_events([{"op": "label", "id": name, "label": name} for name in "ab"])
    graph.send_events(
        [{"op": "edge", "src": "a", "dst": "b", "type": number} for number in range(limits.MAX_EDGE_TYPE_COUNT)]
    )
    before = graph.read_metric("rsm_rejects_by_reason_total", "reason")
    graph.send_events([event])
    assert graph.read_metric("rsm_rejects_by_reason_total", "reason") == before | {code: before[code] + 1}
    assert graph.read_metric("rsm_rejected_events_total") == {"g": sum(before.values()) + 1}


def test_class_names_are_escaped_and_their_nodes_are_counted():
    graph, names = MetricsHarness(), ['say "hi"\n', "back\\slash} é"]
    graph.add_cliques(names)
    assert graph.read_metric("rsm_predicted_nodes", "class") == dict.fromkeys(names, 2)
    assert graph.read_metric("rsm_published_nodes", "outcome") == {
        "predicted": 4,
        "given": 4,
        "abstained": 0,
        "none": 0,
    }
    assert sum(graph.read_metric("rsm_confidence_nodes", "up_to").values()) == 4


def test_class_label_cardinality_is_bounded_under_churn():
    graph, label_values = MetricsHarness(), set()
    for generation in range(3):
        names = [f"class {generation}.{number}." for number in range(MAX_CLASS_LABEL_COUNT - 2)]
        graph.add_cliques(names)
        counts = graph.read_metric("rsm_predicted_nodes", "class")
        assert sum(counts.values()) == 2 * len(names)
        label_values |= counts.keys()
        graph.send_events([{"op": "delete_node", "id": f"{name}{a}"} for name in names for a in range(4)])
    assert len(label_values - {OTHER_CLASSES_LABEL}) == MAX_CLASS_LABEL_COUNT


def test_a_thresholded_class_is_named_however_many_classes_precede_it():
    graph = MetricsHarness(thresholds={"rare": 0.5})
    graph.add_cliques([f"class {number}." for number in range(MAX_CLASS_LABEL_COUNT)])
    assert len(graph.read_metric("rsm_predicted_nodes", "class")) == MAX_CLASS_LABEL_COUNT
    graph.add_cliques(["rare", "other"])
    assert graph.read_metric("rsm_predicted_nodes", "class").keys() & {"rare", "other"} == {"rare"}


@pytest.mark.parametrize(("max_scores", "expected_count"), [(1, 4), (1_000_000, 0)])
def test_classes_past_max_scores_are_counted(max_scores, expected_count):
    graph = MetricsHarness(max_scores=max_scores)
    graph.add_cliques([f"class {number}." for number in range(20)])
    assert graph.read_metric("rsm_excluded_classes") == {"g": expected_count}


def test_each_worker_counts_only_the_labels_that_it_checked():
    graph = MetricsHarness()
    graph.add_cliques("ab")
    graph.send_events([{"op": "label", "id": node, "label": "a"} for node in ("a2", "b2")])
    assert (graph.read_metric("rsm_live_labels_total"), graph.read_metric("rsm_live_correct_labels_total")) == (
        {"g": 2},
        {"g": 1},
    )
    assert graph.read_metric("rsm_live_recall_ratio", "class") == {"a": 0.5}
    assert graph.read_metric("rsm_live_precision_ratio", "class") == {"a": 1, "b": 0}
    graph.begin_ownership()
    graph.send_events([{"op": "label", "id": "a3", "label": "a"}])
    assert (graph.read_metric("rsm_live_labels_total"), graph.read_metric("rsm_live_correct_labels_total")) == (
        {"g": 1},
        {"g": 1},
    )
    assert graph.read_metric("rsm_live_accuracy_ratio") == {"g": pytest.approx(2 / 3)}


def test_the_stages_add_up_to_the_latency_and_work_is_counted():
    graph = MetricsHarness()
    graph.send_events([{"op": "node", "id": number} for number in range(20)], age_ms=1_000_000)
    stages = graph.read_metric("rsm_event_stage_seconds_total", "stage")
    assert sum(stages.values()) == pytest.approx(graph.read_metric("rsm_event_latency_seconds_sum")["g"]) == 20_000
    assert min(stages["queue"], stages["apply"], stages["spread"], stages["score"]) > 0
    batches = graph.read_metric("rsm_batch_events_bucket", "le")
    assert (batches["10.0"], batches["100.0"], batches["+Inf"]) == (0, 1, 1)
    assert (graph.read_metric("rsm_scored_nodes_total"), graph.read_metric("rsm_pending_nodes")) == (
        {"g": 20},
        {"g": 0},
    )


def test_a_watermark_jump_is_counted_once():
    graph, now_s = MetricsHarness(edge_ttl=100), NOW_MS // 1000
    for ts, expected_count in [(now_s - 900, 0), (now_s - 1, 1), (now_s - 1, 1)]:
        graph.send_events([{"op": "edge", "src": ts, "dst": index, "ts": ts} for index in range(100)])
        assert graph.read_metric("rsm_watermark_jumps_total") == {"g": expected_count}


def test_worker_keeps_counters_and_clears_gauges_after_losing_the_graph():
    graph = MetricsHarness()
    graph.add_cliques("ab")
    graph.metrics.is_owned = False
    assert (graph.read_metric("rsm_events_total"), graph.read_metric("rsm_nodes")) == ({"g": 16}, {"g": 0})
    assert graph.read_metric("rsm_predicted_nodes") == graph.read_metric("rsm_checkpoint_timestamp_seconds") == {}


@pytest.mark.parametrize(
    ("code", "source", "message"),
    [
        ("decoder", {"decoder": "json:loads"}, b"{oops"),
        ("malformed", {"label": [{"id": "{id}", "label": "{label}"}]}, b"[1]"),
        ("too_large", {"decoder": "json:loads"}, b"1" * (limits.MAX_EVENT_BYTES + 1)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_source_rejections_are_counted_by_code(code, source, message):
    graph = MetricsHarness([msgspec.convert({"topic": TOPIC, **source}, Source)])
    graph.send_events([message])
    assert graph.read_metric("rsm_rejects_by_reason_total", "reason")[code] == 1
