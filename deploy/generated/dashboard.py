"""The Grafana dashboard. The first row summarises one graph's latency and accuracy; the others give details."""

from collections.abc import Sequence
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, DatasourceVariable, QueryVariable, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableRefresh, VariableSort

from generated.panels import DATA_SOURCE, build_stat_panel, build_time_series_panel

# The labels that identify a graph. If the series lack a label, its variable is empty and still matches.
IDENTITY_LABELS = ("job", "cluster", "namespace", "graph")


def build_selector(labels: Sequence[str]) -> str:
    return "{" + ", ".join(f'{label}="${label}"' for label in labels) + "}" if labels else ""


GRAPH_SELECTOR = build_selector(IDENTITY_LABELS)


def query_rate(counter: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}(rate({counter}{GRAPH_SELECTOR}[$__rate_interval]))"


def query_gauge(gauge: str, by: str = "") -> str:
    return f"max{by and f' by ({by}) '}({gauge}{GRAPH_SELECTOR})"


def query_increase(counter: str) -> str:
    return f"round(sum(increase({counter}{GRAPH_SELECTOR}[5m])))"


def query_quantile(probability: float, histogram: str) -> str:
    return f"histogram_quantile({probability}, {query_rate(f'{histogram}_bucket', 'le')})"


def query_fractions(gauge: str, by: str) -> str:
    return f"{query_gauge(gauge, by)} / scalar(sum({query_gauge(gauge, by)}))"


def filter_by_graph_workers(expression: str) -> str:
    return f"{expression} and on (job, cluster, namespace, instance) rsm_owned{GRAPH_SELECTOR}"


EVENT_RATE = query_rate("rsm_event_latency_seconds_count")
GREEN, AMBER, RED, NEUTRAL = "green", "orange", "red", "blue"

SUMMARY_PANELS = [
    build_stat_panel(
        "Owners",
        "Workers that run this graph. It should be 1.",
        "none",
        f"sum(rsm_owned{GRAPH_SELECTOR}) or vector(0)",
        [(None, RED), (1, GREEN), (2, AMBER)],
    ),
    build_stat_panel(
        "Last checkpoint",
        "The owner checkpoints after each batch, and also while idle. This includes the age of the last scrape.",
        "s",
        f"time() - {query_gauge('rsm_checkpoint_timestamp_seconds')}",
        [(None, GREEN), (60, AMBER), (120, RED)],
    ),
    build_stat_panel(
        "Latency, p99",
        "From an event's Kafka timestamp to the checkpoint of its batch. Empty while no events arrive.",
        "s",
        f"{query_quantile(0.99, 'rsm_event_latency_seconds')} >= 0",
        [(None, GREEN), (1, AMBER), (10, RED)],
    ),
    build_stat_panel(
        "Lag",
        "Events not yet consumed.",
        "short",
        query_gauge("rsm_consumer_lag_events"),
        [(None, GREEN), (10_000, AMBER)],
    ),
    build_stat_panel(
        "Rejected",
        "The fraction of events written to the rejected topic.",
        "percentunit",
        f"{query_rate('rsm_rejected_events_total')} / clamp_min({EVENT_RATE}, 1e-9)",
        [(None, GREEN), (0.001, AMBER), (0.01, RED)],
    ),
    build_stat_panel(
        "Live accuracy",
        "Recent labels compared with the prediction published before each. The attainable value depends on the graph.",
        "percentunit",
        query_gauge("rsm_live_accuracy_ratio"),
        [(None, NEUTRAL)],
    ),
]

LATENCY_PANELS = [
    build_time_series_panel(
        "Throughput",
        "Counted once checkpointed.",
        "suffix:/s",
        {"events": query_rate("rsm_events_total"), "predictions": query_rate("rsm_predictions_total")},
    ),
    build_time_series_panel(
        "Latency",
        "From an event's Kafka timestamp to the checkpoint of its batch.",
        "s",
        {f"p{percent}": query_quantile(percent / 100, "rsm_event_latency_seconds") for percent in (50, 90, 99)},
    ),
    build_time_series_panel(
        "Mean latency by stage",
        "docs/runbook.md defines the stages.",
        "s",
        {"{{stage}}": f"{query_rate('rsm_event_stage_seconds_total', 'stage')} / scalar({EVENT_RATE})"},
        stacked=True,
    ),
    build_time_series_panel(
        "Work to do",
        "Nodes are pending mostly after a refit. New events have priority over them.",
        "short",
        {"events not read": query_gauge("rsm_consumer_lag_events"), "nodes to score": query_gauge("rsm_pending_nodes")},
    ),
    build_time_series_panel(
        "Batch size",
        "Batches grow with the backlog.",
        "short",
        {"mean": f"{query_rate('rsm_batch_events_sum')} / {query_rate('rsm_batch_events_count')}"},
    ),
    build_time_series_panel(
        "Work per event",
        "A prediction is published only if its change exceeds the threshold.",
        "short",
        {
            "nodes scored": f"{query_rate('rsm_scored_nodes_total')} / ({EVENT_RATE} > 0)",
            "predictions published": f"{query_rate('rsm_predictions_total')} / ({EVENT_RATE} > 0)",
        },
    ),
]

ACCURACY_PANELS = [
    build_time_series_panel(
        "Live accuracy and recall",
        "Recent labels compared with the prediction published before each. Recall exposes errors on rare classes.",
        "percentunit",
        {
            "accuracy": query_gauge("rsm_live_accuracy_ratio"),
            "recall of {{class}}": query_gauge("rsm_live_recall_ratio", "class"),
        },
    ),
    build_time_series_panel(
        "Live precision",
        "The fraction of a class's recent predictions that a later label confirmed.",
        "percentunit",
        {"{{class}}": query_gauge("rsm_live_precision_ratio", "class")},
    ),
    build_time_series_panel(
        "Predicted classes",
        "A shift here shows drift before any label does.",
        "percentunit",
        {"{{class}}": query_fractions("rsm_predicted_nodes", "class")},
        stacked=True,
    ),
    build_time_series_panel(
        "Confidence",
        "Predicted nodes by confidence, in bins of 0.1.",
        "percentunit",
        {"up to {{up_to}}": query_fractions("rsm_confidence_nodes", "up_to")},
        stacked=True,
    ),
    build_time_series_panel(
        "Coverage",
        "Nodes that are predicted, below the confidence threshold, labelled, or without evidence.",
        "percentunit",
        {"{{outcome}}": query_fractions("rsm_published_nodes", "outcome")},
        stacked=True,
    ),
    build_time_series_panel(
        "Bad input",
        "The rejected topic has each event, with its exact reason.",
        "suffix:/s",
        {
            "{{reason}}": query_rate("rsm_rejects_by_reason_total", "reason"),
            "unknown fields": query_rate("rsm_unknown_fields_total"),
        },
    ),
]

MODEL_PANELS = [
    build_time_series_panel(
        "Model age",
        "Since its owner fitted or loaded it. A graph that does not change needs no new model.",
        "s",
        {"age": f"time() - {query_gauge('rsm_model_timestamp_seconds')}"},
    ),
    build_time_series_panel(
        "Changes since the last fit",
        "Changes affect predictions immediately. A refit starts when they reach a fraction of the graph's size.",
        "short",
        {"{{kind}}": query_gauge("rsm_unfitted_changes", "kind")},
    ),
    build_time_series_panel(
        "Time per refit",
        "Refits run concurrently with event processing.",
        "s",
        {
            "mean over 15 minutes": f"sum(rate(rsm_refit_seconds_total{GRAPH_SELECTOR}[15m]))"
            f" / sum(rate(rsm_refits_total{GRAPH_SELECTOR}[15m]))"
        },
    ),
]

WORKER_PANELS = [
    build_time_series_panel(
        "Graph size",
        "As of the last checkpoint.",
        "short",
        {
            "nodes": query_gauge("rsm_nodes"),
            "edges": query_gauge("rsm_edges"),
            "labels": query_gauge("rsm_labelled_nodes"),
            "classes past max_scores": query_gauge("rsm_excluded_classes"),
        },
    ),
    build_time_series_panel(
        "Memory",
        "Resident memory of each worker process that is this graph's owner or standby.",
        "bytes",
        {"{{instance}}": filter_by_graph_workers("process_resident_memory_bytes")},
    ),
    build_time_series_panel(
        "Cores in use",
        "CPU usage of each worker process.",
        "short",
        {"{{instance}}": filter_by_graph_workers("rate(process_cpu_seconds_total[$__rate_interval])")},
    ),
    build_time_series_panel(
        "Owner", "The worker that runs the graph.", "none", {"{{instance}}": f"rsm_owned{GRAPH_SELECTOR}"}, stacked=True
    ),
    build_time_series_panel(
        "Loads, failures and refits",
        "In the last five minutes. Any error stops the graph's task, and the graph is reloaded.",
        "short",
        {
            "loads": query_increase("rsm_ownerships_total"),
            "failures": query_increase("rsm_ownership_failures_total"),
            "refits": query_increase("rsm_refits_total"),
        },
    ),
    build_time_series_panel(
        "Checkpoints", "One per batch.", "suffix:/s", {"checkpoints": query_rate("rsm_checkpoints_total")}
    ),
]


def render_dashboard() -> str:
    builder = (
        Dashboard("rsm-stream")
        .uid("rsm-stream")
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("source").type("prometheus"))
    )
    for index, label in enumerate(IDENTITY_LABELS):
        builder.with_variable(
            QueryVariable(label)
            .datasource(DATA_SOURCE)
            .query(f"label_values(rsm_owned{build_selector(IDENTITY_LABELS[:index])}, {label})")
            .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(VariableSort.ALPHABETICAL_ASC)
        )
    rows: dict[str, list[Any]] = {
        "Now": SUMMARY_PANELS,
        "Are predictions fresh?": LATENCY_PANELS,
        "Are they right?": ACCURACY_PANELS,
        "The model": MODEL_PANELS,
        "Workers": WORKER_PANELS,
    }
    for title, panels in rows.items():
        builder.with_row(Row(title))
        for panel in panels:
            builder.with_panel(panel)
    dashboard = builder.build()
    for panel_id, built_panel in enumerate(dashboard.panels or (), 1):
        built_panel.id_val = panel_id
    return JSONEncoder(sort_keys=True, indent=2).encode(dashboard) + "\n"
