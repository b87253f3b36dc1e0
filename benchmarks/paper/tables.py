"""Tables I to IV, as Markdown. The paper's value follows ours in brackets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paper import published
from paper.experiments import FIXED_SETTINGS, NO_SEARCH_SETTINGS, ExperimentRunner, format_markdown_table
from rsm_stream.engine.refit import GraphSnapshot
from rsm_stream.evaluation.report import ModelMetrics
from rsm_stream.graph.state import GraphState

_SPLIT_COUNT = 20  # as in the paper
_REDUCED_SPLIT_COUNT = 3


def build_homophily_table(runner: ExperimentRunner) -> str:
    return _build_comparison_table(
        runner, published.ACCURACY, _SPLIT_COUNT, lambda metrics: 100 * metrics.accuracy, "{:.1f}".format
    )


def build_heterophily_table(runner: ExperimentRunner) -> str:
    return _build_comparison_table(
        runner, published.F1, _REDUCED_SPLIT_COUNT, lambda metrics: metrics.macro_f1, "{:.3f}".format
    )


def build_accuracy_gap_table(runner: ExperimentRunner) -> str:
    """Tabulate Table I's accuracies under alternative interpretations of its protocol."""
    columns = []
    for graph, (paper_value, *_) in published.ACCURACY.items():
        report = runner.evaluate_models(graph, ["rsm"], _SPLIT_COUNT)
        metrics, label_count = report.models["rsm"], len(runner.load_graph(graph).labels)
        values = {
            "The paper's RSM": paper_value / 100,
            f"`rsm`, mean of {_SPLIT_COUNT} splits": metrics.accuracy,
            "Its standard deviation": metrics.accuracy_sd,
            "Its best split": max(run.accuracy for run in metrics.runs),
            "Counting known labels as right": 1 - (1 - metrics.accuracy) * report.scored / label_count,
            **{
                f"With {k:.0%} of labels known": runner.evaluate_model(graph, "rsm", _SPLIT_COUNT, k).accuracy
                for k in (0.5, 0.9)
            },
            "Label consistency in the paper": published.LABEL_CONSISTENCY[graph] / 100,
            "Label consistency of our copy": _compute_label_consistency(runner.load_graph(graph)),
        }
        columns.append([f"{100 * value:.1f}" for value in values.values()])
    return format_markdown_table(["Percent", *published.ACCURACY], zip(values, *columns, strict=True))


def build_time_per_node_table(runner: ExperimentRunner) -> str:
    rows = []
    for graph, (paper_label_count, paper_value) in published.TIMES.items():
        report = runner.evaluate_models(graph, ["rsm", "rsm-plain"], _REDUCED_SPLIT_COUNT)
        fixed_metrics = runner.evaluate_model(graph, "rsm-plain", _REDUCED_SPLIT_COUNT, **NO_SEARCH_SETTINGS)
        times_ms = [
            1000 * metrics.seconds / report.scored for metrics in (fixed_metrics, *reversed(report.models.values()))
        ]
        labels = f"{len(runner.load_graph(graph).labels) - report.scored} ({paper_label_count})"
        rows.append(
            [graph, labels, f"{times_ms[0]:.3f} ({paper_value:.2f})", *(f"{time_ms:.3f}" for time_ms in times_ms[1:])]
        )
    return format_markdown_table(
        ["Graph", "Known labels", "`rsm-plain`, settings given", "`rsm-plain`, with search", "`rsm`"], rows
    )


def build_normalisation_table(runner: ExperimentRunner) -> str:
    def measure_cell(feature_norm: str, node_norm: str, paper_value: float) -> str:
        settings: dict[str, Any] = FIXED_SETTINGS | {
            "feature_norm": feature_norm,
            "node_norm": node_norm,
            "graphlets": True,
        }
        metrics = runner.evaluate_model("DD68", "rsm-plain", _REDUCED_SPLIT_COUNT, **settings)
        return f"{metrics.macro_f1:.3f} ({paper_value:.3f})"

    norms = published.F1_BY_NORM
    rows = [
        [norm, *(measure_cell(norm, *pair) for pair in zip(norms, row, strict=True))] for norm, row in norms.items()
    ]
    return format_markdown_table(["Feature-wise", *(f"Node-wise {norm}" for norm in norms)], rows)


def _build_comparison_table(
    runner: ExperimentRunner,
    paper_values: Mapping[str, Sequence[float]],
    split_count: int,
    get_metric: Callable[[ModelMetrics], float],
    format_value: Callable[[float], str],
) -> str:
    rows = []
    for graph, values in paper_values.items():
        report = runner.evaluate_models(graph, ["rsm", *published.MODELS], split_count)
        default, *measured = (format_value(get_metric(metrics)) for metrics in report.models.values())
        pairs = zip(measured, map(format_value, values), strict=True)
        rows.append([graph, default, *(f"{value} ({paper_value})" for value, paper_value in pairs)])
    return format_markdown_table(["Graph", *(f"`{model}`" for model in ("rsm", *published.MODELS))], rows)


def _compute_label_consistency(state: GraphState) -> float:
    training_data = GraphSnapshot.from_state(state).build_matrices()
    src, dst = training_data.adjacency.nonzero()
    return float(np.mean(training_data.labels[src] == training_data.labels[dst]))
