"""Figures 2, 5 and 6, as PNG files. Each function returns the Markdown that shows its figure."""

import os
from collections.abc import Mapping, Sequence

from paper.experiments import FIXED_SETTINGS, NO_SEARCH_SETTINGS, ExperimentRunner
from rsm_stream.evaluation.plots import open_figure

_LABELLED_FRACTIONS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_ITERATION_COUNTS = (1, 2, 3, 5, 10, 20)


def plot_parallel_scaling(runner: ExperimentRunner) -> str:
    core_count = os.cpu_count() or 1
    thread_counts = sorted({core_count, *(2**power for power in range(core_count.bit_length()))})

    def measure_speedups(graph: str) -> list[float]:
        runs = (
            runner.evaluate_model(graph, "rsm-plain", 3, **NO_SEARCH_SETTINGS, threads=count).runs
            for count in thread_counts
        )
        durations_s = [min(run.seconds for run in results) for results in runs]
        return [durations_s[0] / duration_s for duration_s in durations_s]

    series = {graph: measure_speedups(graph) for graph in ("cora", "DD6", "political_retweet")}
    return _plot_lines(runner, 2, thread_counts, series, "Threads", "Speedup of a whole run")


def plot_feature_classes(runner: ExperimentRunner) -> str:
    def measure_accuracies(inference: str) -> list[float]:
        settings = FIXED_SETTINGS | {"inference": inference}
        return [
            runner.evaluate_model("terroristrel_colleague", "rsm-plain", 10, k, **settings).accuracy
            for k in _LABELLED_FRACTIONS
        ]

    baseline_accuracies = measure_accuracies("none")
    series = {
        inference.upper(): [
            100 * (accuracy - baseline)
            for accuracy, baseline in zip(measure_accuracies(inference), baseline_accuracies, strict=True)
        ]
        for inference in ("ci", "ri", "rci")
    }
    return _plot_lines(
        runner, 5, _LABELLED_FRACTIONS, series, "Share of labels known", "Accuracy over no relational features, points"
    )


def plot_outer_iterations(runner: ExperimentRunner) -> str:
    def measure_gains(graph: str) -> list[float]:
        baseline = runner.evaluate_model(graph, "wvrn", 3).accuracy
        results = (
            runner.evaluate_model(graph, "rsm-plain", 3, **FIXED_SETTINGS, iterations=iteration_count, stop_below=0)
            for iteration_count in _ITERATION_COUNTS
        )
        return [100 * (metrics.accuracy - baseline) for metrics in results]

    series = {graph: measure_gains(graph) for graph in ("cora", "terroristrel_colleague")}
    return _plot_lines(runner, 6, _ITERATION_COUNTS, series, "Outer iterations", "Accuracy over wvrn, points")


def _plot_lines(
    runner: ExperimentRunner,
    figure_number: int,
    x_values: Sequence[float],
    series: Mapping[str, Sequence[float]],
    x_label: str,
    y_label: str,
) -> str:
    name = f"paper-figure-{figure_number}.png"
    with open_figure(runner.docs_directory / name, 5.5, 3.8) as figure:
        axes = figure.subplots()
        for label, values in series.items():
            axes.plot(x_values, values, "o-", label=label)
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log")
        axes.set_xticks(x_values, [f"{x:g}" for x in x_values])
        axes.minorticks_off()
        axes.legend(frameon=False)
    return f"![{y_label}, against {x_label.lower()}]({name})"
