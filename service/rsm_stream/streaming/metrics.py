"""Per-graph metrics: the values that each batch updates, their definitions, and the Prometheus exposition.

The table in docs/runbook.md is generated from `METRIC_DEFINITIONS`.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from rsm_stream.engine.emitter import CONFIDENCE_BOUNDS, PredictionCounts
from rsm_stream.engine.live_accuracy import Accuracy
from rsm_stream.errors import RejectionCode
from rsm_stream.ingest.ingestor import CounterName
from rsm_stream.numeric.arrays import Longs
from rsm_stream.storage.checkpoint import Checkpoint, GraphSizes
from rsm_stream.streaming.processor import BatchResult, Stage

_LATENCY_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 3600.0)
_BATCH_BOUNDS = (1.0, 10.0, 100.0, 1_000.0, 10_000.0)
MAX_CLASS_LABEL_COUNT, OTHER_CLASSES_LABEL = 32, "(other)"

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.sum = bounds, 0.0
        self.counts: Longs = np.zeros(len(bounds) + 1, np.int64)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def observe_all(self, values: np.typing.NDArray[np.float64]) -> None:
        self.counts += np.bincount(np.searchsorted(self.bounds, values), minlength=len(self.counts))
        self.sum += float(values.sum())


@dataclass
class GraphMetrics:
    # Counters, for the lifetime of the worker.
    counts: Counter[CounterName] = field(default_factory=Counter)
    prediction_count: int = 0
    scored_count: int = 0
    checkpoint_count: int = 0
    refit_count: int = 0
    refit_s: float = 0.0
    ownership_count: int = 0
    failure_count: int = 0
    checked_label_count: int = 0
    correct_label_count: int = 0
    stage_s: dict[Stage, float] = field(default_factory=lambda: dict.fromkeys(get_args(Stage), 0.0))
    latency_s: Histogram = field(default_factory=lambda: Histogram(_LATENCY_BOUNDS_S))
    batch_sizes: Histogram = field(default_factory=lambda: Histogram(_BATCH_BOUNDS))
    # Never pruned, because each distinct label value creates a time series in Prometheus.
    named_classes: set[str] = field(default_factory=set)

    # Gauges, valid while `is_owned`.
    is_owned: bool = False
    at_rest: bool = False
    lag: int = 0
    dirty_count: int = 0
    load_s: float = 0.0
    checkpoint_at_ms: int = 0
    model_at_ms: int = 0
    checkpoint: Checkpoint = field(default_factory=Checkpoint)  # only the engine's fields are current
    prediction_counts: PredictionCounts = field(default_factory=PredictionCounts.create_empty)

    @property
    def event_count(self) -> int:
        return self.counts["applied"]

    @property
    def rejection_counts(self) -> dict[RejectionCode, int]:
        return {code: self.counts[code] for code in get_args(RejectionCode)}

    @property
    def sizes(self) -> GraphSizes:
        return self.checkpoint.sizes

    @property
    def accuracy(self) -> Accuracy:
        return self.checkpoint.accuracy

    def begin_ownership(self, checkpoint: Checkpoint, began_ms: int, now_ms: int) -> None:
        """Record that the graph was loaded at `checkpoint`, between `began_ms` and `now_ms`."""
        self.is_owned, self.ownership_count, self.load_s = True, self.ownership_count + 1, (now_ms - began_ms) / 1000
        self.checkpoint, self.checkpoint_at_ms, self.model_at_ms = checkpoint, now_ms, now_ms

    def record_batch(self, result: BatchResult, now_ms: int) -> None:
        """Count `result`, whose checkpoint was written at `now_ms`."""
        self.counts.update(result.counts)
        self.prediction_count += len(result.output.keys)
        self.scored_count += result.scored_count
        self.checkpoint_count += 1
        # The stored totals span all of the graph's workers, and each must report only its own increments.
        self.checked_label_count += result.checkpoint.accuracy.overall.checked - self.accuracy.overall.checked
        self.correct_label_count += result.checkpoint.accuracy.overall.correct - self.accuracy.overall.correct
        self.checkpoint, self.checkpoint_at_ms = result.checkpoint, now_ms
        self.dirty_count, self.prediction_counts = result.dirty_count, result.prediction_counts
        if "model" in result.writes:
            self.refit_count, self.model_at_ms = self.refit_count + 1, now_ms
        if result.batch.timestamps_ms:
            self._record_latency(result, now_ms)

    def count_nodes_by_class(self) -> dict[str, int]:
        """Return the predicted node count of each class in `named_classes`, and the sum for all other classes."""
        predicted, counts = Counter(self.prediction_counts.counts_by_class), Counter[str]()
        # Configuration bounds the thresholded classes, so they are named even past MAX_CLASS_LABEL_COUNT.
        self.named_classes |= self.checkpoint.settings.thresholds.keys() & predicted.keys()
        for name, node_count in predicted.most_common():
            if len(self.named_classes) < MAX_CLASS_LABEL_COUNT:
                self.named_classes.add(name)
            counts[name if name in self.named_classes else OTHER_CLASSES_LABEL] += node_count
        return counts

    def _record_latency(self, result: BatchResult, now_ms: int) -> None:
        event_count, elapsed_s, previous_sum_s = (
            len(result.batch.timestamps_ms),
            result.stage_timer.elapsed_s,
            self.latency_s.sum,
        )
        self.batch_sizes.observe(event_count)
        self.latency_s.observe_all(np.maximum(now_ms - np.array(result.batch.timestamps_ms), 0) / 1000)
        for stage, seconds in elapsed_s.items():
            self.stage_s[stage] += event_count * seconds
        self.stage_s["queue"] += max(self.latency_s.sum - previous_sum_s - event_count * sum(elapsed_s.values()), 0)


MetricSample = tuple[str, dict[str, str], float]  # name, labels, value


class MetricDefinition(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    # A number, a number for each value of `label`, a Histogram, or None if there is nothing to report.
    get_value: Callable[[GraphMetrics], Any]
    label: str = ""

    def collect_samples(self, metrics: GraphMetrics) -> Iterator[MetricSample]:
        if (value := self.get_value(metrics)) is None:
            return
        if self.kind == "histogram":
            yield from _iter_histogram_samples(self.name, value)
        elif self.label:
            yield from ((self.name, {self.label: key}, float(number)) for key, number in value.items())
        else:
            yield self.name, {}, float(value)


def _iter_histogram_samples(name: str, histogram: Histogram) -> Iterator[MetricSample]:
    totals = histogram.counts.cumsum().tolist()
    for bound, total in zip((*map(str, histogram.bounds), "+Inf"), totals, strict=True):
        yield f"{name}_bucket", {"le": bound}, float(total)
    yield f"{name}_count", {}, float(totals[-1])
    yield f"{name}_sum", {}, histogram.sum


def _define_counter(
    name: str, description: str, get_value: Callable[[GraphMetrics], Any], label: str = ""
) -> MetricDefinition:
    return MetricDefinition(name, "counter", description, get_value, label)


def _define_gauge(name: str, description: str, get_value: Callable[[GraphMetrics], float]) -> MetricDefinition:
    """Define a gauge that is 0 on a worker that does not own the graph."""
    return MetricDefinition(name, "gauge", description, lambda metrics: metrics.is_owned and get_value(metrics))


def _define_owned_gauge(
    name: str, description: str, get_value: Callable[[GraphMetrics], Any], label: str = ""
) -> MetricDefinition:
    """Define a gauge that only the worker that owns the graph reports, because 0 would mislead."""
    return MetricDefinition(
        name, "gauge", description, lambda metrics: get_value(metrics) if metrics.is_owned else None, label
    )


def _count_by_outcome(metrics: GraphMetrics) -> Mapping[str, int]:
    counts = metrics.prediction_counts
    predicted_count = sum(counts.counts_by_class.values())
    return {
        "predicted": predicted_count,
        "abstained": counts.abstained_count,
        "given": counts.given_count,
        "none": counts.no_evidence_count,
    }


def _count_by_confidence(metrics: GraphMetrics) -> Mapping[str, int]:
    return dict(zip(map(str, CONFIDENCE_BOUNDS), metrics.prediction_counts.counts_by_confidence, strict=True))


def _make_recent_share_getter(measure: Literal["recall", "precision"]) -> Callable[[GraphMetrics], Mapping[str, float]]:
    def get_value(metrics: GraphMetrics) -> Mapping[str, float]:
        classes = metrics.accuracy.classes
        shares = {name: getattr(classes[name], measure).recent_share for name in metrics.named_classes & classes.keys()}
        return {name: share for name, share in shares.items() if share is not None}

    return get_value


METRIC_DEFINITIONS = (
    # Flow.
    _define_counter("rsm_events_total", "Events applied and checkpointed.", lambda m: m.event_count),
    _define_counter(
        "rsm_rejected_events_total", "Events sent to the rejected topic.", lambda m: sum(m.rejection_counts.values())
    ),
    _define_counter(
        "rsm_rejects_by_reason_total", "The same, by the kind of reason.", lambda m: m.rejection_counts, "reason"
    ),
    _define_counter("rsm_self_loops_total", "Edge events from a node to itself.", lambda m: m.counts["self_loops"]),
    _define_counter(
        "rsm_unknown_fields_total", "Event fields that were ignored.", lambda m: m.counts["unknown_fields"]
    ),
    _define_counter(
        "rsm_late_events_total", "Events past the window, or older than a deletion.", lambda m: m.counts["late"]
    ),
    _define_counter(
        "rsm_watermark_jumps_total",
        "Watermark jumps that expired a quarter of the window or more.",
        lambda m: m.counts["watermark_jumps"],
    ),
    _define_counter("rsm_scored_nodes_total", "Nodes rescored, whether or not they changed.", lambda m: m.scored_count),
    _define_counter("rsm_predictions_total", "Predictions and tombstones published.", lambda m: m.prediction_count),
    MetricDefinition("rsm_batch_events", "histogram", "Messages read in one batch.", lambda m: m.batch_sizes),
    # Freshness.
    _define_gauge("rsm_consumer_lag_events", "Events not read yet.", lambda m: m.lag),
    _define_gauge("rsm_pending_nodes", "Nodes that wait to be scored, as after a refit.", lambda m: m.dirty_count),
    _define_gauge("rsm_at_rest", "1 when every event so far has taken full effect.", lambda m: m.at_rest),
    MetricDefinition(
        "rsm_event_latency_seconds",
        "histogram",
        "From an event's Kafka timestamp to the checkpoint of its batch.",
        lambda m: m.latency_s,
    ),
    _define_counter(
        "rsm_event_stage_seconds_total", "That latency summed over events, by stage.", lambda m: m.stage_s, "stage"
    ),
    _define_counter("rsm_checkpoints_total", "Checkpoints written.", lambda m: m.checkpoint_count),
    _define_owned_gauge(
        "rsm_checkpoint_timestamp_seconds", "When the last was written.", lambda m: m.checkpoint_at_ms / 1e3
    ),
    # The model.
    _define_counter("rsm_refits_total", "Models fitted and put to use.", lambda m: m.refit_count),
    _define_counter("rsm_refit_seconds_total", "Time that those fits took.", lambda m: m.refit_s),
    _define_owned_gauge(
        "rsm_model_timestamp_seconds", "When this worker fitted or loaded the model.", lambda m: m.model_at_ms / 1e3
    ),
    _define_owned_gauge(
        "rsm_unfitted_changes",
        "Changes of labels, features and edges that the model has not seen.",
        lambda m: dict(zip(("labels", "features", "edges"), m.checkpoint.unfitted_changes, strict=True)),
        "kind",
    ),
    # Predictions.
    _define_owned_gauge(
        "rsm_published_nodes", "Nodes by what was last published of them.", _count_by_outcome, "outcome"
    ),
    _define_owned_gauge(
        "rsm_predicted_nodes", "Nodes by their predicted class.", lambda m: m.count_nodes_by_class(), "class"
    ),
    _define_owned_gauge(
        "rsm_confidence_nodes", "Predicted nodes in each tenth of confidence.", _count_by_confidence, "up_to"
    ),
    _define_counter(
        "rsm_live_labels_total", "Labels that arrived for a predicted node.", lambda m: m.checked_label_count
    ),
    _define_counter(
        "rsm_live_correct_labels_total", "Those that agreed with its prediction.", lambda m: m.correct_label_count
    ),
    _define_owned_gauge(
        "rsm_live_accuracy_ratio",
        "The share that agreed, among the latest of those labels.",
        lambda m: m.accuracy.overall.recent_share,
    ),
    _define_owned_gauge(
        "rsm_live_recall_ratio",
        "The same, among the latest labels of a class.",
        _make_recent_share_getter("recall"),
        "class",
    ),
    _define_owned_gauge(
        "rsm_live_precision_ratio",
        "The same, among the latest predictions of a class.",
        _make_recent_share_getter("precision"),
        "class",
    ),
    # Ownership and size.
    _define_gauge("rsm_owned", "1 while this worker runs the graph.", lambda m: m.is_owned),
    _define_counter(
        "rsm_ownerships_total", "Times that this worker loaded the graph and ran it.", lambda m: m.ownership_count
    ),
    _define_counter(
        "rsm_ownership_failures_total", "Attempts to run the graph that failed.", lambda m: m.failure_count
    ),
    _define_owned_gauge("rsm_load_seconds", "How long this worker took to load the graph.", lambda m: m.load_s),
    _define_gauge("rsm_nodes", "Nodes in the graph.", lambda m: m.sizes.node_count),
    _define_gauge("rsm_edges", "Edges in the graph.", lambda m: m.sizes.edge_count),
    _define_gauge("rsm_labelled_nodes", "Nodes with a given label.", lambda m: m.sizes.label_count),
    _define_gauge("rsm_classes", "Classes among those labels.", lambda m: m.sizes.class_count),
    _define_gauge(
        "rsm_excluded_classes",
        "Those that max_scores excludes from prediction.",
        lambda m: len(m.checkpoint.excluded_classes),
    ),
)


def render_metrics(graphs: Mapping[str, GraphMetrics]) -> bytes:
    """Render the metrics of `graphs`, by graph name, in Prometheus's text format.

    prometheus_client validates every name of every sample, which takes most of a second for a thousand graphs.
    """
    lines = []
    for metric in METRIC_DEFINITIONS:
        lines.append(f"# HELP {metric.name} {metric.description}\n# TYPE {metric.name} {metric.kind}\n")
        for graph, metrics in graphs.items():  # a graph's name needs no escaping
            for name, labels, value in metric.collect_samples(metrics):
                extra_labels = ""
                for label, text in labels.items():
                    extra_labels += f',{label}="{text.translate(_ESCAPES)}"'
                lines.append(f'{name}{{graph="{graph}"{extra_labels}}} {value}\n')
    return "".join(lines).encode()
